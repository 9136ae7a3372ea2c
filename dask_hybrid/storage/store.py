"""The disk store: copies by key, shared by every process on the node. It knows no network."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from dask_hybrid.storage import eviction, folder, prefetch_requests, space
from dask_hybrid.storage.entry import (
    ABSENT,
    BLOCK,
    PRESENT,
    RESERVED,
    Buffer,
    Copy,
    Entry,
    allocate,
    blocks_in,
    create,
    idle,
)
from dask_hybrid.storage.errors import (
    CacheFullError,
    CorruptEntryError,
    StoreUnavailableError,
    warn_once,
)
from dask_hybrid.storage.index import Index
from dask_hybrid.storage.owners import Owner
from dask_hybrid.storage.schema import BLOB, COMPLETE, FILE, PARTIAL, WRITING
from dask_hybrid.storage.space import SpaceBudget


class Store:
    """One cache folder. Get it from `store_at`. Its methods may raise `StoreUnavailableError`."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.index = Index(folder.root_in(directory))
        self.owner = Owner(self.index.root)
        self._swept = False

    def lookup(self, key: bytes) -> Entry | None:
        if not self._swept:
            self._swept = True
            folder.warn_if_remote(self.directory)
            with self.index.transaction() as db:
                space.sweep(self.index, db)
        with self.index.connection() as db:
            row = db.execute(
                "SELECT id, state, size, tag, checked FROM entries WHERE key = ?", (key,)
            ).fetchone()
            if row is None or row[1] == WRITING:
                return None
            return Entry(row[0], self.index.path(row[0]), *row[1:])

    def open(self, key: bytes, entry: Entry | None) -> Copy | None:
        """Open `entry`. None if it has gone; if it is damaged, it goes."""
        if entry is None:
            return None
        try:
            return Copy(entry)
        except CorruptEntryError:
            now = self.lookup(key)
            if now and now.id == entry.id and now.state != entry.state:
                return self.open(key, now)  # It was completed, and so lost its map.
            self.remove(entry.id)
            return None

    def add(
        self,
        key: bytes,
        size: int,
        tag: str | None,
        checked: float,
        head: Buffer,
        room: SpaceBudget,
    ) -> Copy:
        """Enter an object of which `head` is all, or the first whole blocks.

        A prefetch is given room for the whole object, and a read for `head` alone.
        """
        room.check_fits(size)
        state = COMPLETE if len(head) == size else PARTIAL
        charged = size if room.want else len(head)
        with self.index.transaction() as db:
            if entry := self._insert(db, key, FILE, state, size, charged, tag, checked, room):
                create(entry.path, size, head)
                if state == PARTIAL:
                    states = PRESENT * (len(head) // BLOCK)
                    states = states.ljust(blocks_in(size), RESERVED if room.want else ABSENT)
                    create(f"{entry.path}.map", len(states), states)
                return _open_new(entry, len(head), charged)
        raise space.crowded()

    def begin(self, key: bytes, kind: int, size: int, room: SpaceBudget) -> Copy:
        """Enter an object that one writer fills from start to end, and then must `finish`."""
        with self.index.transaction() as db:
            if entry := self._insert(db, key, kind, WRITING, size, size, None, 0, room):
                create(entry.path, size)
                return _open_new(entry, 0, size)
        raise space.crowded()

    def extend(self, copy: Copy, start: int, stop: int, room: SpaceBudget) -> None:
        """Find room for these further bytes of an object that was begun too short."""
        room.check_fits(stop)
        with self.index.transaction() as db:
            if self._charge(db, copy, stop - start, room):
                return allocate(copy.fd, start, stop)
        raise space.crowded()

    def reserve(self, copy: Copy, first: int, stop: int, room: SpaceBudget) -> None:
        """Find room for these blocks of a partial copy, and bring it into a prefetch's window."""
        if not room.want and ABSENT not in copy.states(first, stop):
            return
        with self.index.transaction() as db:
            states = copy.states(first, stop)
            size = states.count(ABSENT) * BLOCK
            if stop * BLOCK > copy.entry.size and states.endswith(ABSENT):
                size -= stop * BLOCK - copy.entry.size
            if not size or self._charge(db, copy, size, room):
                at = states.find(ABSENT)
                while at >= 0:  # Only absent blocks are touched: others may be arriving.
                    count = len(states) - at - len(states[at:].lstrip(ABSENT))
                    end = min((first + at + count) * BLOCK, copy.entry.size)
                    allocate(copy.fd, (first + at) * BLOCK, end)
                    copy.mark(first + at, RESERVED * count)
                    at = states.find(ABSENT, at + count)
                if room.want:
                    prefetch_requests.make_ready(db, *room.want)
                return
        raise space.crowded()

    def clear_room(self, size: int, room: SpaceBudget) -> None:
        """Evict for an object of about `size` that has yet to be asked for."""
        with self.index.transaction() as db:
            if space.make_room(self.index, db, size, room, 0):
                return
        raise space.crowded()

    def finish(self, entry: Entry) -> Entry:
        """Record that all of `entry` is on the disk."""
        with self.index.transaction() as db:
            db.execute(
                "UPDATE entries SET state = :state, size = :size, charged = :size, tag = :tag,"
                " written = :now, used = :now, checked = max(checked, :checked)"
                " WHERE id = :id AND key IS NOT NULL",
                {**entry._asdict(), "state": COMPLETE, "now": time.time()},
            )
        with suppress(OSError):
            os.unlink(f"{entry.path}.map")
        return entry._replace(state=COMPLETE)

    def confirm(self, entry: Entry, when: float) -> None:
        """Record that the source still had this version at `when`."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            db.execute("UPDATE entries SET checked = ? WHERE id = ?", (when, entry.id))

    def remove(self, entry_id: int) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            space.remove(self.index, db, entry_id)

    def discard(self, keys: list[bytes]) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            for key in keys:
                self._discard(db, key)

    def hold(self, entry: Entry, name: str) -> str:
        """A path, ending in `name`, to an open and complete copy; it lasts as this process does."""
        path = os.path.join(self.owner.folder, f"{entry.id:x}", name)
        with self.index.transaction() as db:
            self.owner.appear()
            prefetch_requests.announce(db, self.owner.id, [], 0)
            db.execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", (self.owner.id, entry.id))
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
                os.chmod(entry.path, 0o400)
                os.link(entry.path, path)
        return path

    def clear(self) -> tuple[int, int]:
        """Empty the cache. The bytes freed, and those that go when their readers have left."""
        with self.index.transaction() as db:
            (before,) = db.execute("SELECT bytes FROM totals").fetchone()
            space.sweep(self.index, db)
            for (entry_id,) in db.execute("SELECT id FROM entries").fetchall():
                space.remove(self.index, db, entry_id)
            db.execute("DELETE FROM ghosts")
            db.execute("UPDATE totals SET hits = 0, misses = 0, fetched = 0, evictions = 0")
            (after,) = db.execute("SELECT bytes FROM totals").fetchone()
        return before - after, after

    def stats(self) -> dict[str, Any]:
        with self.index.transaction() as db:
            space.sweep(self.index, db)
            row = db.execute(
                f"""SELECT total(kind = {FILE} AND state = {COMPLETE}), total(state = {PARTIAL}),
                    total(kind = {BLOB} AND state = {COMPLETE}), total(charged * (kind = {BLOB}))
                    FROM entries"""
            ).fetchone()
            row += db.execute(
                "SELECT bytes, hits, misses, fetched, evictions FROM totals"
            ).fetchone()
        names = "files partial_files results result_bytes bytes hits misses bytes_fetched evictions"
        return dict(zip(names.split(), map(int, row), strict=True))

    def warn(self, problem: StoreUnavailableError) -> None:
        """Say, once, that the cache is being bypassed, unless that mends itself."""
        if not isinstance(problem, CacheFullError | CorruptEntryError):
            warn_once(
                self.directory,
                "bypass",
                f"The cache in {self.directory} is being bypassed: {problem}. Results are still "
                "right, but slower. See hybrid.cache.directory, max-size and min-free.",
            )

    def _discard(self, db: Connection, key: bytes) -> None:
        for (entry_id,) in db.execute("SELECT id FROM entries WHERE key = ?", (key,)).fetchall():
            space.remove(self.index, db, entry_id)

    def _insert(
        self,
        db: Connection,
        key: bytes,
        kind: int,
        state: int,
        size: int,
        charged: int,
        tag: str | None,
        checked: float,
        room: SpaceBudget,
    ) -> Entry | None:
        self._discard(db, key)
        prior, horizon = eviction.history(db, key)
        if not space.make_room(self.index, db, charged, room, horizon):
            return None
        now = time.time()
        entry_id = db.execute(
            "INSERT INTO entries (key, kind, state, size, charged, tag, checked, written, used,"
            " prior, horizon, wanted) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,"
            " (SELECT count(*) FROM wants WHERE key = ?))",
            (key, kind, state, size, charged, tag, checked, now, now, prior, horizon, key),
        ).lastrowid
        assert entry_id is not None
        if room.want:
            prefetch_requests.make_ready(db, *room.want)
        return Entry(entry_id, self.index.path(entry_id), state, size, tag, checked)

    def _charge(self, db: Connection, copy: Copy, size: int, room: SpaceBudget) -> bool:
        row = db.execute("SELECT horizon FROM entries WHERE id = ?", (copy.entry.id,)).fetchone()
        if row is None:
            raise CorruptEntryError(f"{copy.entry.path} was purged")
        if not space.make_room(self.index, db, size, room, row[0]):
            return False
        db.execute("UPDATE entries SET charged = charged + ? WHERE id = ?", (size, copy.entry.id))
        return True


def _open_new(entry: Entry, start: int, stop: int) -> Copy:
    copy = Copy(entry, write=True)
    try:
        allocate(copy.fd, start, stop)
    except BaseException:
        copy.close()
        idle(entry.path, delete=True)
        raise
    return copy
