"""Which copies are kept, and which make way for a new one. The store asks, inside a transaction.

An object that is new to the cache displaces the least recently used, so a new data set replaces an
old one in a single pass. An object that was evicted and has come back is a sign of passes over
more than fits, where that rule would evict each file just before its turn. It displaces the *most*
recently used instead, which keeps the rest of the cache still, except that it first takes copies
which have lain unused since its own last stay but one. That time is its *horizon*, worked out from
the *ghost* that eviction leaves behind.

A prefetch makes a request for each of its objects, ranked in the order of reading; they are the
rows of the table ``wants``. A request is *ready* once its object has been given space, and it ends
when any process reads the object. The ready requests are the window ahead of the reader.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from sqlite3 import Connection

from dask_hybrid.core.storage.sql import for_keys, for_rows

_UNUSED_AFTER = 24 * 3600  # seconds without a read after which any copy gives way
_ABANDONED_AFTER = 600  # seconds without a reader after which a prefetch gives way to reads
_WINDOW_SHARE = 0.1  # the part of the cache that a prefetch may take from its own later files
_SKIPPED_AFTER = 8  # reads in a row beyond the window, after which its files count as skipped

Victim = tuple[int, int]  # id and bytes


def horizon(db: Connection, key: bytes) -> float:
    ghost = db.execute("SELECT prior FROM ghosts WHERE key = ?", (key,)).fetchone()
    return ghost[0] if ghost else math.inf


def leave_ghost(db: Connection, entry_id: int) -> None:
    """Remember when an entry was used in this stay, and in the one before: its next horizon."""
    db.execute(
        "INSERT OR REPLACE INTO ghosts (key, used, prior)"
        " SELECT key, used, prior FROM entries WHERE id = ? AND key IS NOT NULL",
        (entry_id,),
    )
    db.execute(
        "DELETE FROM ghosts WHERE id <"
        " (SELECT max(id) FROM ghosts) - (SELECT max(4096, 16 * entries) FROM totals)"
    )


def victims(
    db: Connection, horizon: float, now: float, owner: int | None
) -> Generator[Victim, None, None]:
    """Candidates, best first, to make space for a read or for the prefetch of `owner`."""
    horizon = max(horizon, now - _UNUSED_AFTER)
    spare = "SELECT id, charged FROM entries WHERE wanted = 0 AND held = 0"
    yield from _rows(db, f"{spare} AND used < ? ORDER BY used", horizon)
    yield from _rows(db, f"{spare} AND used >= ? ORDER BY used DESC", horizon)

    requested = (
        "SELECT id, charged FROM wants AS w CROSS JOIN entries USING (key)"
        " WHERE owner = ? AND held = 0"
    )
    if owner is None:
        for (idle,) in db.execute(
            "SELECT id FROM owners WHERE active < ?", (now - _ABANDONED_AFTER,)
        ).fetchall():
            yield from _rows(db, f"{requested} ORDER BY rank DESC", idle)
    elif _window_is_narrow(db, owner):
        # The cache is full of files from the far end of this very pass.
        unreached = "NOT EXISTS (SELECT 1 FROM wants WHERE key = w.key AND ready)"
        yield from _rows(db, f"{requested} AND {unreached} ORDER BY rank DESC", owner)


def want(db: Connection, owner: int, keys: Iterable[tuple[int, bytes]], asked: float) -> None:
    """Request each ``(rank, key)``, unless a quick reader has had it since it was `asked` for."""
    for_rows(
        db,
        f"INSERT INTO wants (owner, rank, key) SELECT {owner}, rank, key FROM given"
        " WHERE NOT EXISTS (SELECT 1 FROM entries"
        f" WHERE key = given.key AND used > {asked} AND used != written)",
        list(keys),
        "rank, key",
    )


def mark_ready(db: Connection, owner: int, ranks: Iterable[int]) -> None:
    _for_ranks(db, "UPDATE wants SET ready = 1", owner, ranks)


def wanted(db: Connection, owner: int, ranks: Iterable[int]) -> set[int]:
    return {rank for (rank,) in _for_ranks(db, "SELECT rank FROM wants", owner, ranks)}


def withdraw(db: Connection, owner: int, ranks: Iterable[int]) -> None:
    _for_ranks(db, "DELETE FROM wants", owner, ranks)


def consume(db: Connection, reads: Mapping[bytes, float]) -> None:
    """End the requests that a read of each key satisfies, which leaves those of a later pass."""
    if not reads or not db.execute("SELECT 1 FROM wants LIMIT 1").fetchone():
        return
    requests: dict[tuple[bytes, int], list[tuple[int, int]]] = defaultdict(list)
    sql = "SELECT key, owner, rank, ready FROM wants WHERE key IN"
    for key, owner, rank, ready in sorted(for_keys(db, sql, reads)):
        requests[key, owner].append((rank, ready))
    for owner in {owner for _, owner in requests}:
        row = db.execute("SELECT overtaken FROM owners WHERE id = ?", (owner,)).fetchone()
        overtaken, ended = row[0] if row else 0, []
        for key, when in reads.items():
            if (key, owner) in requests:
                (reached, was_ready), *others = requests[key, owner]
                active, overtaken = when, 0 if was_ready else overtaken + 1
                ended += [reached, *(rank for rank, ready in others if ready)]
        db.execute(
            "UPDATE owners SET active = ?, reached = ?, overtaken = ? WHERE id = ?",
            (active, reached, overtaken, owner),
        )
        withdraw(db, owner, ended)


def drop_skipped(db: Connection) -> None:
    """End the requests that readers have left behind, or they would block the window for ever."""
    sql = "SELECT id, reached FROM owners WHERE overtaken >= ?"
    for owner, reached in db.execute(sql, (_SKIPPED_AFTER,)).fetchall():
        db.execute("DELETE FROM wants WHERE owner = ? AND rank < ?", (owner, reached))
        db.execute("UPDATE owners SET overtaken = 0 WHERE id = ?", (owner,))


def _for_ranks(db: Connection, sql: str, owner: int, ranks: Iterable[int]) -> list[tuple[int]]:
    rows = [(rank,) for rank in ranks]
    return for_rows(db, f"{sql} WHERE owner = {owner} AND rank IN given", rows, "rank")


def _window_is_narrow(db: Connection, owner: int) -> bool:
    (left,) = db.execute("SELECT bytes * ? FROM totals", (_WINDOW_SHARE,)).fetchone()
    sql = (
        "SELECT ready, coalesce(charged, 0) FROM wants LEFT JOIN entries USING (key)"
        " WHERE owner = ? ORDER BY rank"
    )
    for ready, charged in _rows(db, sql, owner):
        left -= charged if ready else 0
        if not ready or left <= 0:
            break
    return left > 0


def _rows(db: Connection, sql: str, value: float) -> Iterator[tuple[int, int]]:
    with closing(db.execute(sql, (value,))) as rows:
        yield from rows
