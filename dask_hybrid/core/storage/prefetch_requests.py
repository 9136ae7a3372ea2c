"""Which objects are yet to be read, as every process on the node sees it.

A prefetch makes a request for each of its objects, ranked in the order of reading; they are the
rows of the table ``wants``. A request is *ready* once its object has been given space, and it ends
when any process reads the object. The ready requests are the window ahead of the reader.

The store and the prefetcher call these functions inside a transaction.
"""

from __future__ import annotations

from collections.abc import Iterable
from sqlite3 import Connection
from typing import NamedTuple

# Reads in a row beyond the window after which the files in it count as skipped.
_SKIPPED_AFTER = 8


class PrefetchRequest(NamedTuple):
    owner: int
    rank: int


def add(db: Connection, owner: int, keys: Iterable[tuple[int, bytes]], asked: float) -> None:
    """Request each ``(rank, key)``, unless a quick reader has had it since it was `asked` for."""
    db.executemany(
        "INSERT INTO wants (owner, rank, key) SELECT ?, ?, ? WHERE NOT EXISTS"
        " (SELECT 1 FROM entries WHERE key = ? AND used > ? AND used != written)",
        ((owner, rank, key, key, asked) for rank, key in keys),
    )


def mark_ready(db: Connection, requests: Iterable[PrefetchRequest]) -> None:
    db.executemany("UPDATE wants SET ready = 1 WHERE owner = ? AND rank = ?", requests)


def is_pending(db: Connection, request: PrefetchRequest) -> bool:
    """Whether the object is still to be read."""
    found = db.execute("SELECT 1 FROM wants WHERE owner = ? AND rank = ?", request)
    return found.fetchone() is not None


def any_at_all(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM wants LIMIT 1").fetchone() is not None


def any_for(db: Connection, key: bytes) -> bool:
    return db.execute("SELECT 1 FROM wants WHERE key = ? LIMIT 1", (key,)).fetchone() is not None


def withdraw(db: Connection, owner: int, ranks: Iterable[int]) -> None:
    db.executemany("DELETE FROM wants WHERE owner = ? AND rank = ?", ((owner, r) for r in ranks))


def consume(db: Connection, key: bytes, when: float) -> None:
    """End the requests that one read of `key` satisfies, which leaves those of a later pass."""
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
    """End the requests that readers have left behind, or they would block the window for ever."""
    sql = "SELECT id, reached FROM owners WHERE overtaken >= ?"
    for owner, reached in db.execute(sql, (_SKIPPED_AFTER,)).fetchall():
        db.execute("DELETE FROM wants WHERE owner = ? AND rank < ?", (owner, reached))
        db.execute("UPDATE owners SET overtaken = 0 WHERE id = ?", (owner,))
