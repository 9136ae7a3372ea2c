"""Which objects are yet to be read, as every process on the node sees it.

A prefetch announces its objects as *wants*, ranked in the order of reading. A want is *ready* once
its object has been given room, and it ends when any process reads the object. The ready wants are
the window ahead of the reader.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from sqlite3 import Connection

# Reads in a row beyond the window after which the files in it count as skipped.
_OVERTAKEN = 8


def announce(db: Connection, owner: int, ranked: Iterable[tuple[int, bytes]], asked: float) -> None:
    """Add wants, except for objects that a quick reader has had since they were `asked` for."""
    db.execute(
        "INSERT INTO owners (id, active) VALUES (?, ?)"
        " ON CONFLICT (id) DO UPDATE SET active = excluded.active",
        (owner, time.time()),
    )
    db.executemany(
        "INSERT INTO wants (owner, rank, key) SELECT ?, ?, ? WHERE NOT EXISTS"
        " (SELECT 1 FROM entries WHERE key = ? AND used > ? AND used != written)",
        ((owner, rank, key, key, asked) for rank, key in ranked),
    )


def make_ready(db: Connection, owner: int, rank: int) -> None:
    db.execute("UPDATE wants SET ready = 1 WHERE owner = ? AND rank = ?", (owner, rank))


def stands(db: Connection, owner: int, rank: int) -> bool:
    """Whether the object is still to be read."""
    sql = "SELECT 1 FROM wants WHERE owner = ? AND rank = ?"
    return db.execute(sql, (owner, rank)).fetchone() is not None


def withdraw(db: Connection, owner: int, ranks: Iterable[int]) -> None:
    db.executemany("DELETE FROM wants WHERE owner = ? AND rank = ?", ((owner, r) for r in ranks))


def consume(db: Connection, key: bytes, when: float) -> None:
    """End the wants that one read of `key` satisfies: not those of a later pass."""
    rows = db.execute(
        "SELECT owner, rank, ready FROM wants WHERE key = ? ORDER BY owner, rank", (key,)
    )
    previous = None
    for owner, rank, ready in rows.fetchall():
        if owner != previous:
            db.execute(
                "UPDATE owners SET active = ?, reached = ?,"
                " overtaken = CASE WHEN ? THEN 0 ELSE overtaken + 1 END WHERE id = ?",
                (when, rank, ready, owner),
            )
        if owner != previous or ready:
            withdraw(db, owner, [rank])
        previous = owner


def drop_skipped(db: Connection) -> None:
    """End the wants that readers have left behind, or they would block the window for ever."""
    sql = "SELECT id, reached FROM owners WHERE overtaken >= ?"
    for owner, reached in db.execute(sql, (_OVERTAKEN,)).fetchall():
        db.execute("DELETE FROM wants WHERE owner = ? AND rank < ?", (owner, reached))
        db.execute("UPDATE owners SET overtaken = 0 WHERE id = ?", (owner,))
