"""Finding room within the limits, and deleting copies. Call these inside a transaction."""

from __future__ import annotations

import os
import time
from contextlib import closing
from sqlite3 import Connection
from typing import NamedTuple

from dask_hybrid.storage import eviction, owners, prefetch_requests
from dask_hybrid.storage.entry import hide, idle
from dask_hybrid.storage.errors import CacheFullError, StoreUnavailableError
from dask_hybrid.storage.index import Index
from dask_hybrid.storage.schema import DOOMED, PARTIAL, WRITING


class SpaceBudget(NamedTuple):
    """The terms on which room is asked for."""

    max_size: int | None
    min_free: int
    want: tuple[int, int] | None = None  # owner and rank, for a prefetch; None for a read
    headroom: int = 0  # bytes that must be left over without evicting anything

    def check_fits(self, size: int) -> None:
        if self.max_size is not None and size > self.max_size:
            raise StoreUnavailableError(
                f"an object of {_spelt(size)} is larger than max_size, {_spelt(self.max_size)}"
            )


def make_room(index: Index, db: Connection, size: int, room: SpaceBudget, horizon: float) -> bool:
    """Evict until `size` more bytes are within the limits; False if what is in use prevents it.

    Raises `StoreUnavailableError` if even an empty cache would not do.
    """
    if _shortfall(index, db, size + room.headroom, room)[0] <= 0:
        return True
    if room.headroom:
        return False
    sweep(index, db)
    prefetch_requests.drop_skipped(db)
    needed, total = _shortfall(index, db, size, room)
    if needed > total:
        room.check_fits(size)
        raise StoreUnavailableError(
            f"the disk would have less than min_free, {_spelt(room.min_free)}"
        )

    # Choose first, so that nothing is evicted in vain.
    chosen: dict[int, int] = {}
    left = needed
    candidates = eviction.victims(db, horizon, time.time(), room.want and room.want[0])
    with closing(candidates):
        while left > 0:
            if (victim := next(candidates, None)) is None:
                return False
            if victim[0] not in chosen and idle(index.path(victim[0])):
                chosen[victim[0]] = victim[1]
                left -= victim[1]
    for entry_id, charged in chosen.items():
        if idle(index.path(entry_id), delete=True):
            eviction.leave_ghost(db, entry_id)
            db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
            db.execute("UPDATE totals SET evictions = evictions + 1")
            needed -= charged
    return needed <= 0


def crowded() -> CacheFullError:
    return CacheFullError("the cache is full of files that are in use or yet to be read")


def _shortfall(index: Index, db: Connection, size: int, room: SpaceBudget) -> tuple[int, int]:
    """The bytes that must go to admit `size` more, and the bytes in the cache."""
    (total,) = db.execute("SELECT bytes FROM totals").fetchone()
    disk = os.statvfs(index.home)
    needed = room.min_free + size - disk.f_bavail * disk.f_frsize
    if room.max_size is not None:
        needed = max(needed, total + size - room.max_size)
    return needed, total


def remove(index: Index, db: Connection, entry_id: int) -> bool:
    """Delete a copy, or, if it is in use, hide it until it can be. Whether it has gone."""
    row = db.execute("SELECT held FROM entries WHERE id = ?", (entry_id,)).fetchone()
    if row is None:
        return True
    if not row[0] and idle(index.path(entry_id), delete=True):
        db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
        return True
    hide(index.path(entry_id))
    db.execute(
        "UPDATE entries SET key = NULL, wanted = 0, state = ? WHERE id = ?", (DOOMED, entry_id)
    )
    return False


def sweep(index: Index, db: Connection) -> None:
    """Clear what dead processes left behind, and replaced copies whose readers have left."""
    known = {owner for (owner,) in db.execute("SELECT id FROM owners")}
    leftovers = []
    for owner in owners.reap_dead_owners(index.root, known):
        leftovers += db.execute(
            "SELECT id FROM wants CROSS JOIN entries USING (key)"
            " WHERE owner = ? AND ready AND state = ?",
            (owner, PARTIAL),
        ).fetchall()
        db.execute("DELETE FROM wants WHERE owner = ?", (owner,))
        db.execute("DELETE FROM holds WHERE owner = ?", (owner,))
        db.execute("DELETE FROM owners WHERE id = ?", (owner,))
    leftovers += db.execute(
        f"SELECT id FROM entries WHERE state IN ({WRITING}, {DOOMED}) AND held = 0"
    ).fetchall()
    # A process that died while adding an entry left a file under the next id.
    leftovers += db.execute("SELECT seq + 1 FROM sqlite_sequence").fetchall()
    for (entry_id,) in leftovers:
        if idle(index.path(entry_id), delete=True):
            db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))


def _spelt(size: int) -> str:
    from dask.utils import format_bytes  # slow to import, and only errors need it

    return format_bytes(size)
