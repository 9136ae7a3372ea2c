"""The disk store: copies by key, within a size limit, shared by every process on the node.

The file cache keeps remote objects here, and the result cache, through `Blobs`, its values. The
store knows nothing of the network. It keeps its books in `index`, and an entry's bytes in `copies`.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from sqlite3 import Connection
from typing import BinaryIO, NamedTuple

from dask_hybrid.core import config
from dask_hybrid.core.display import warn_once
from dask_hybrid.core.storage import (
    CacheFullError,
    CorruptEntryError,
    StoreUnavailableError,
    copies,
    eviction,
    logger,
)
from dask_hybrid.core.storage.copies import (
    ABSENT,
    BLOB,
    BLOCK,
    COMPLETE,
    DISK_BLOCK,
    DOOMED,
    FILE,
    LISTING,
    MISSING,
    PARTIAL,
    WRITING,
    Buffer,
    Copy,
    Entry,
    delete_if_unused,
    size_on_disk,
)
from dask_hybrid.core.storage.index import HIT, Index
from dask_hybrid.core.storage.locks import Owner, reap_dead_owners
from dask_hybrid.core.storage.sql import for_keys, for_rows
from dask_hybrid.core.storage.vouchers import ANYONE, Request, Vouchers

#: The identity of an entry that is to be checked at its next read, whatever the setting.
DOUBTED = b""
_WRITES_KEPT = 24 * 3600  # seconds; no request that is still in flight is older
_STORES_KEPT_OPEN = 16

_BYTES = f"min(size, charged) * (kind != {LISTING})"  # of an entry, as users are told
_FIELDS = "key, kind, state, size, tag, checked, identity, id"  # of an `Entry`, but for its path
_SELECT = f"SELECT {_FIELDS} FROM entries WHERE state != {WRITING} AND"
# 9e999 is infinity.
_INSERT = f"""
INSERT INTO entries ({_FIELDS}, charged, opened, written, used, prior, horizon, wanted)
SELECT key, kind, state, size, tag, checked,
    CASE WHEN (SELECT at FROM writes WHERE key = given.key) >= checked THEN x'' ELSE identity END,
    given.id, charged, opened, now, now, coalesce(used, 0), coalesce(prior, 9e999),
    (SELECT count(*) FROM wants WHERE key = given.key)
FROM given LEFT JOIN ghosts USING (key)
"""


class SpaceBudget(NamedTuple):
    """The limits within which space is asked for, and on whose behalf."""

    max_size: int | None
    min_free: int
    request: Request | None = None  # None for a read
    headroom: int = 0  # bytes that must be left over without evicting anything

    @property
    def capacity(self) -> int:
        """The size of the largest object that `max_size` allows."""
        return sys.maxsize if self.max_size is None else self.max_size // DISK_BLOCK * DISK_BLOCK

    def check_fits(self, size: int) -> None:
        if self.max_size is not None and size > self.capacity:
            raise StoreUnavailableError(
                f"an object that takes {_format_bytes(size_on_disk(size))} is larger than "
                f"max_size, {_format_bytes(self.max_size)}"
            )


class Arrival(NamedTuple):
    """A whole object that a prefetch has yet to store."""

    entry: Entry
    data: bytes
    budget: SpaceBudget


def _format_bytes(size: int) -> str:
    from dask.utils import format_bytes  # slow to import, and only errors need it

    return format_bytes(size)


class Store:
    """One cache folder, for any number of threads. Get it from `store_at`.

    Its methods raise `StoreUnavailableError` where the disk or the limits forbid what they ask.
    Those that only find, open, remove or confirm something never raise.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.index = Index(directory)
        self.owner = Owner()
        self.vouchers = Vouchers(self.index, self.owner)
        self._used_before = False

    def lookup(self, key: bytes) -> Entry | None:
        with suppress(StoreUnavailableError):
            self._sweep_once()
            with self.index.connection() as db:
                row = db.execute(f"{_SELECT} key = ?", (key,)).fetchone()
                return row and self._entry(row)
        return None

    def lookup_many(self, keys: Iterable[bytes]) -> dict[bytes, Entry]:
        with suppress(StoreUnavailableError):
            self._sweep_once()
            with self.index.connection() as db:
                entries = map(self._entry, for_keys(db, f"{_SELECT} key IN", keys))
                return {entry.key: entry for entry in entries if entry}
        return {}

    def open(self, entry: Entry) -> Copy | None:
        """Open `entry`. None if that fails; if it is damaged, it goes."""
        try:
            return Copy(entry)
        except CorruptEntryError:
            now = self.lookup(entry.key)
            if now and now.id == entry.id and now.state != entry.state:
                return self.open(entry._replace(state=now.state))  # It has lost its map.
            self.remove(entry)
        except StoreUnavailableError:
            pass
        return None

    def last_written(self, key: bytes) -> float:
        """When the file under `key`, even an unfinished one, was last written to; 0 without one."""
        with suppress(StoreUnavailableError), self.index.connection() as db:
            if row := db.execute("SELECT id FROM entries WHERE key = ?", (key,)).fetchone():
                return os.path.getctime(self.index.path(row[0]))  # Sealing rounds the mtime.
        return 0

    def add(self, new: Entry, head: Buffer, budget: SpaceBudget, *, for_all: bool = False) -> Copy:
        """Enter an object that starts with `head`, in place of any under its key.

        A PARTIAL one is given space for the whole blocks of `head` alone, or `for_all` of it. One
        that is WRITING has one writer, who fills it from start to end and then must `finish`.
        """
        budget.check_fits(new.size)
        reserved = new.size
        if new.state == PARTIAL:
            head = memoryview(head)[: len(head) // BLOCK * BLOCK]
            reserved = new.size if for_all else len(head)
        with self.index.transaction() as db:
            self._remove_where(db, "key = ?", new.key)
            self._make_space(db, size_on_disk(reserved), budget, eviction.horizon(db, new.key))
            (entry,) = self._insert(db, [(new, reserved, budget.request)])
            return copies.create_files(entry, head, reserved)

    def add_many(self, arrivals: Sequence[Arrival], headroom: int) -> None:
        """Enter whole objects, if they and `headroom` need no eviction; otherwise enter none.

        For a small object, a transaction of its own would cost more than its download.
        """
        needed = sum(size_on_disk(each.entry.size) for each in arrivals) + headroom
        with self.index.transaction() as db:
            if self._shortfall(db, needed, arrivals[0].budget) > 0:
                raise CacheFullError
            self._remove_keys(db, [each.entry.key for each in arrivals])
            new = [(entry, entry.size, budget.request) for entry, _, budget in arrivals]
            for entry, arrival in zip(self._insert(db, new), arrivals, strict=True):
                copies.create_whole(entry.path, arrival.data)

    def add_missing(self, asked: Entry, request: Request | None) -> None:
        """Record that the source had no such object when it was `asked`, in place of any copy."""
        missing = asked._replace(kind=MISSING, state=COMPLETE, size=0, tag=None)
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._remove_where(db, "key = ?", asked.key)
            # A user who has been told of the miss may well mend it, and then read the file.
            self._insert(db, [(missing, 0, request if request and request.job != ANYONE else None)])

    def put(self, key: bytes, kind: int, buffers: Sequence[Buffer], budget: SpaceBudget) -> None:
        """Store a value that has no source, in place of any earlier one."""
        new = Entry(key, kind, WRITING, sum(map(len, buffers)), None, time.time(), DOUBTED)
        try:
            with closing(self.add(new, b"", budget)) as copy:
                copy.write(0, buffers)
                self.finish(copy.entry)
        except StoreUnavailableError:
            self.discard([key])
            raise

    def extend(self, copy: Copy, size: int, budget: SpaceBudget) -> None:
        """Find space for this larger `size` of an object that was begun too short."""
        budget.check_fits(size)
        with self.index.transaction() as db:
            self._charge(db, copy, size_on_disk(size) - size_on_disk(copy.entry.size), budget)
            copy.resize(size)

    def reserve(self, copy: Copy, blocks: range, budget: SpaceBudget) -> None:
        """Find space for these blocks of a copy."""
        if ABSENT not in copy.states(blocks):
            return
        with self.index.transaction() as db:
            # Only absent blocks are touched: the others may be arriving.
            runs = [run.span() for run in re.finditer(ABSENT + b"+", copy.states(blocks))]
            spans = [
                ((blocks.start + i) * BLOCK, min((blocks.start + j) * BLOCK, copy.entry.size))
                for i, j in runs
            ]
            if needed := sum(size_on_disk(stop - start) for start, stop in spans):
                self._charge(db, copy, needed, budget)
            for start, stop in spans:
                copy.reserve(start, stop)

    def evict_for(self, size: int, budget: SpaceBudget) -> None:
        """Make space for an object of about `size` that has yet to be asked for."""
        with self.index.transaction() as db:
            self._make_space(db, size_on_disk(size), budget, horizon=0)

    def finish(self, entry: Entry) -> Entry:
        """Record that all of `entry` is on the disk."""
        with self.index.transaction() as db:
            db.execute(
                "UPDATE entries SET state = :state, size = :size, charged = :charged, tag = :tag,"
                " written = :now, used = :now WHERE id = :id AND key IS NOT NULL",
                entry._asdict()
                | {"state": COMPLETE, "charged": size_on_disk(entry.size), "now": time.time()},
            )
        with suppress(OSError):
            os.unlink(f"{entry.path}.map")
        return entry._replace(state=COMPLETE)

    def confirm(self, entries: Sequence[Entry]) -> None:
        """Record the checks that `entries` name, at which their sources still had them."""
        if entries:
            with suppress(StoreUnavailableError), self.index.transaction() as db:
                self._confirm(db, entries)

    def doubt(self, keys: Iterable[bytes]) -> None:
        """Have the next read of each ask its source, whatever the setting."""
        for key in keys:
            with suppress(StoreUnavailableError), self.index.transaction() as db:
                db.execute("UPDATE entries SET identity = ? WHERE key = ?", (DOUBTED, key))
                self.vouchers.own.pop(key, None)

    def vouch(self, checked: Sequence[tuple[Entry, Request]]) -> None:
        """`confirm` entries for a prefetch, bring them into its window, and give each a voucher."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._confirm(db, [entry for entry, _ in checked])
            self._vouch(db, checked)

    def mark_opened(self, entry: Entry) -> None:
        """`confirm` an entry for a reader that has had no voucher."""
        with suppress(StoreUnavailableError), self.index.connection() as db:
            sql = "UPDATE entries SET checked = ?, identity = ?, opened = ? WHERE id = ?"
            db.execute(sql, (entry.checked, entry.identity, time.time(), entry.id))

    def remove(self, entry: Entry) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._remove_where(db, "id = ?", entry.id)

    def discard(self, keys: Sequence[bytes]) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._remove_keys(db, keys)

    def outdate(self, keys: Sequence[bytes]) -> None:
        """Discard the copies of objects that have just changed, and doubt any still on its way."""
        now = time.time()
        self.vouchers.use_up(keys)  # That of a missing object has no file whose going would end it.
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            db.execute("DELETE FROM writes WHERE at < ?", (now - _WRITES_KEPT,))
            db.executemany("INSERT OR REPLACE INTO writes VALUES (?, ?)", ((k, now) for k in keys))
            self._remove_keys(db, keys)

    def discard_files(self, checked_before: float) -> None:
        """Forget whatever its source last confirmed before this time."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._remove_where(db, f"kind != {BLOB} AND checked < ?", checked_before)

    def request_prefetch(self, keys: Iterable[tuple[int, bytes]], asked: float) -> None:
        """Keep the object of each ``(rank, key)``, once it is here, until it has been read."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._register_owner(db)
            eviction.want(db, self.owner.id, keys, asked)

    def withdraw(self, ranks: Iterable[int]) -> None:
        """Let the objects of these prefetch requests be evicted like any others."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            eviction.withdraw(db, self.owner.id, ranks)

    def pending(self, ranks: Iterable[int]) -> set[int]:
        """Those of this process's prefetch requests whose objects are yet to be read."""
        with self.index.transaction() as db:
            return eviction.wanted(db, self.owner.id, ranks)

    def pin(self, entry: Entry, name: str) -> str:
        """A path, ending in `name`, to an open and complete copy.

        It lasts until `unpin` has been called as often as this, or until this process ends.
        """
        with self.index.transaction() as db:
            self._register_owner(db)
            db.execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", (self.owner.id, entry.id))
            path = os.path.join(self.owner.folder, f"{entry.id:x}", name)
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
                os.chmod(entry.path, 0o400)
                os.link(entry.path, path)
            self.owner.pins[entry.id] += 1
        return path

    def unpin(self, entry: Entry) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self.owner.pins[entry.id] -= 1
            if self.owner.pins[entry.id] <= 0:
                del self.owner.pins[entry.id]
                shutil.rmtree(os.path.join(self.owner.folder, f"{entry.id:x}"), ignore_errors=True)
                db.execute(
                    "DELETE FROM holds WHERE owner = ? AND entry = ?", (self.owner.id, entry.id)
                )

    def clear(self) -> tuple[int, int]:
        """Empty the cache. The bytes freed, and those that go when their readers have left."""
        count_bytes = f"SELECT coalesce(sum({_BYTES}), 0) FROM entries"
        with self.index.transaction() as db:
            (before,) = db.execute(count_bytes).fetchone()
            self._sweep(db)
            self._remove_where(db, "true")
            db.execute("DELETE FROM ghosts")
            db.execute("UPDATE totals SET hits = 0, misses = 0, fetched = 0, evictions = 0")
            (after,) = db.execute(count_bytes).fetchone()
        return before - after, after

    def stats(self) -> dict[str, int]:
        with self.index.transaction() as db:
            self._sweep(db)
            found = db.execute(
                f"""SELECT * FROM (
                    SELECT total(kind = {FILE} AND state = {COMPLETE}) AS files,
                        total(state = {PARTIAL}) AS partial_files,
                        total(kind = {BLOB} AND state = {COMPLETE}) AS results,
                        total(size * (kind = {BLOB})) AS result_bytes,
                        total({_BYTES}) AS bytes
                    FROM entries
                ), (
                    SELECT bytes AS disk_bytes, hits, misses, fetched AS bytes_fetched, evictions
                    FROM totals
                )"""
            )
            columns = zip(found.description, found.fetchone(), strict=True)
            return {name: int(value) for (name, *_), value in columns}

    def warn_of_bypass(self, problem: StoreUnavailableError) -> None:
        """Say, once, that the cache is being bypassed, unless the problem mends itself."""
        if not isinstance(problem, CacheFullError | CorruptEntryError):
            warn_once(
                logger,
                f"The cache in {self.directory} is being bypassed: {problem}. Results are still "
                "right, but slower. See hybrid.cache.directory, max-size and min-free.",
                topic=(self.directory, "bypass"),
            )

    def _sweep_once(self) -> None:
        if not self._used_before:
            self._used_before = True
            with self.index.transaction() as db:
                self._sweep(db)

    def _entry(self, row: tuple) -> Entry | None:
        """The entry in a row of `_FIELDS`, unless it is of no use."""
        entry = Entry._make((*row, self.index.path(row[-1])))
        # Version 0.1 joined ranges under a weak ETag. Now such tags are stored with a prefix.
        if entry.size > BLOCK and str(entry.tag).startswith("W/"):
            self.remove(entry)
            return None
        return entry

    def _confirm(self, db: Connection, entries: Sequence[Entry]) -> None:
        for_rows(
            db,
            "UPDATE entries SET (checked, identity) ="
            " (SELECT checked, identity FROM given WHERE id = entries.id)"
            " WHERE id IN (SELECT id FROM given)",
            [(entry.id, entry.checked, entry.identity) for entry in entries],
            "id, checked, identity",
        )

    def _vouch(self, db: Connection, checked: Sequence[tuple[Entry, Request]]) -> None:
        self.vouchers.grant(db, checked)
        eviction.mark_ready(db, self.owner.id, (request.rank for _, request in checked))

    def _remove_keys(self, db: Connection, keys: Sequence[bytes]) -> None:
        for (entry_id,) in for_keys(db, "SELECT id FROM entries WHERE key IN", keys):
            self._remove_where(db, "id = ?", entry_id)

    def _register_owner(self, db: Connection) -> None:
        self.owner.register(self.index.root)
        db.execute(
            "INSERT INTO owners (id, active) VALUES (?, ?)"
            " ON CONFLICT (id) DO UPDATE SET active = excluded.active",
            (self.owner.id, time.time()),
        )

    def _insert(
        self, db: Connection, new: Sequence[tuple[Entry, int, Request | None]]
    ) -> list[Entry]:
        """Give each entry its id, so many bytes of space, and a voucher if it has a request."""
        now, entries, rows, requested = time.time(), [], [], []
        for entry_id, (entry, reserved, request) in enumerate(new, _next_id(db)):
            entries.append(entry := entry._replace(id=entry_id, path=self.index.path(entry_id)))
            rows.append((*entry[:-1], size_on_disk(reserved), 0 if request else now, now))
            if request:
                requested.append((entry, request))
        for_rows(db, _INSERT, rows, f"{_FIELDS}, charged, opened, now")
        if requested:
            self._vouch(db, requested)
        return entries

    def _charge(self, db: Connection, copy: Copy, size: int, budget: SpaceBudget) -> None:
        row = db.execute("SELECT horizon FROM entries WHERE id = ?", (copy.entry.id,)).fetchone()
        if row is None:
            raise CorruptEntryError(f"{copy.entry.path} was purged")
        self._make_space(db, size, budget, horizon=row[0])
        db.execute("UPDATE entries SET charged = charged + ? WHERE id = ?", (size, copy.entry.id))

    def _make_space(self, db: Connection, size: int, budget: SpaceBudget, horizon: float) -> None:
        """Evict until `size` more bytes are within the limits.

        Raises `CacheFullError` if what is in use prevents it, and `StoreUnavailableError` if even
        an empty cache would not do.
        """
        if self._shortfall(db, size + budget.headroom, budget) <= 0:
            return
        if budget.headroom:
            raise CacheFullError
        self._sweep(db)
        eviction.drop_skipped(db)
        needed = self._shortfall(db, size, budget)
        if needed > _total_charged(db):
            budget.check_fits(size)
            raise StoreUnavailableError(
                f"the disk would have less than min_free, {_format_bytes(budget.min_free)}"
            )

        # Choose first, so that nothing is evicted in vain.
        chosen: dict[int, int] = {}
        left = needed
        owner = budget.request.owner if budget.request else None
        with closing(eviction.victims(db, horizon, time.time(), owner)) as candidates:
            while left > 0:
                if (victim := next(candidates, None)) is None:
                    raise CacheFullError
                entry_id, charged = victim
                with copies.lock_if_unused(self.index.path(entry_id)) as unused:
                    if unused and entry_id not in chosen:
                        chosen[entry_id] = charged
                        left -= charged
        for entry_id, charged in chosen.items():
            if delete_if_unused(self.index.path(entry_id)):
                eviction.leave_ghost(db, entry_id)
                db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
                db.execute("UPDATE totals SET evictions = evictions + 1")
                needed -= charged
        if needed > 0:
            raise CacheFullError

    def _shortfall(self, db: Connection, size: int, budget: SpaceBudget) -> int:
        """The bytes that must go to admit `size` more."""
        disk = os.statvfs(self.index.home)
        needed = budget.min_free + size - disk.f_bavail * disk.f_frsize
        if budget.max_size is not None:
            needed = max(needed, _total_charged(db) + size - budget.max_size)
        return needed

    def _remove_where(self, db: Connection, condition: str, *values: object) -> None:
        """Delete these entries. One that is in use is hidden until it can be deleted."""
        rows = db.execute(f"SELECT id, held FROM entries WHERE {condition}", values)
        for entry_id, pinned in rows.fetchall():
            path = self.index.path(entry_id)
            if not pinned and delete_if_unused(path):
                db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
                continue
            with suppress(FileNotFoundError):  # Processes remember its name.
                os.rename(path, f"{path}.old")
            db.execute(
                "UPDATE entries SET key = NULL, wanted = 0, state = ? WHERE id = ?",
                (DOOMED, entry_id),
            )

    def _sweep(self, db: Connection) -> None:
        """Clear what dead processes left behind, and replaced copies whose readers have left."""
        known = {owner for (owner,) in db.execute("SELECT id FROM owners")}
        leftovers = []
        for owner in reap_dead_owners(self.index.root, known):
            leftovers += db.execute(
                "SELECT id FROM wants CROSS JOIN entries USING (key)"
                " WHERE owner = ? AND ready AND state = ?",
                (owner, PARTIAL),
            ).fetchall()
            for table in ("wants", "holds", "vouchers"):
                db.execute(f"DELETE FROM {table} WHERE owner = ?", (owner,))
            db.execute("DELETE FROM owners WHERE id = ?", (owner,))
        leftovers += db.execute(
            f"SELECT id FROM entries WHERE state IN ({WRITING}, {DOOMED}) AND held = 0"
        ).fetchall()
        for (entry_id,) in leftovers:
            if delete_if_unused(self.index.path(entry_id)):
                db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
        # A process that died while adding entries left files under the next ids.
        next_paths = map(self.index.path, itertools.count(_next_id(db)))
        for path in itertools.takewhile(os.path.exists, next_paths):
            delete_if_unused(path)


def _next_id(db: Connection) -> int:
    return db.execute("SELECT seq + 1 FROM sqlite_sequence").fetchone()[0]


def _total_charged(db: Connection) -> int:
    return db.execute("SELECT bytes FROM totals").fetchone()[0]


_stores: dict[str, Store] = {}
_stores_lock = threading.Lock()


def store_at(directory: str | os.PathLike[str]) -> Store:
    """This process's one `Store` for `directory`. Nothing is made on the disk until it is used."""
    real = os.path.realpath(directory)
    with _stores_lock:
        if real not in _stores:
            # A process that goes through many temporary folders must not run out of descriptors.
            connected = [store for store in _stores.values() if store.index.home]
            for old in connected[:-_STORES_KEPT_OPEN]:
                old.index.close()
            _stores[real] = Store(real)
        return _stores[real]


def stores_in_use() -> list[Store]:
    """The stores that this process has opened."""
    return list(_stores.values())


def _before_fork() -> None:
    # An SQLite connection must not cross a fork. Each side reconnects when it next needs to.
    _stores_lock.acquire()
    for store in _stores.values():
        store.index.lock.acquire()
        store.index.disconnect()


def _after_fork(*, child: bool) -> None:
    for store in _stores.values():
        if child:
            store.index._fetched = 0  # The parent records them.
            store.owner.close()
            store.owner = Owner()
            store.vouchers = Vouchers(store.index, store.owner)
        store.index.lock.release()
    _stores_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(child=False),
    after_in_child=lambda: _after_fork(child=True),
)


class Blob(NamedTuple):
    digest: bytes
    path: str  # It may be evicted at any time.
    size: int
    used: float


class Blobs:
    """Immutable values on this node's disk, shared by all its processes and threads.

    A full, read-only or purged disk never raises: values are merely not stored, or not found.

    Parameters
    ----------
    directory, max_size
        By default ``hybrid.cache.directory`` and ``hybrid.cache.max-size``.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, max_size: int | str | None = None
    ) -> None:
        self._arguments = directory, max_size
        chosen = config.get("cache.directory", directory, argument="directory")
        self._store = store_at(chosen or config.cache_directory())
        self._budget = SpaceBudget(
            config.get("cache.max-size", max_size, argument="max_size"),
            config.get("cache.min-free"),
        )

    def __reduce__(self) -> tuple:
        return Blobs, self._arguments  # The defaults are those of the node where it lands.

    def open(self, key: str) -> BinaryIO | None:
        """A real file of just the value, or None. It is not evicted while open or mapped."""
        if (copy := self._open(key)) is None:
            return None
        self._store.index.record_read(copy.entry.key, HIT)
        self._store.index.apply_backlog()
        fd, copy.fd = copy.fd, -1
        return open(fd, "rb", buffering=0)

    def put(self, key: str, buffers: Sequence[bytes | memoryview]) -> bool:
        """Store the buffers, joined, in place of any earlier value. Whether they were stored."""
        views = [memoryview(buffer) for buffer in buffers]
        flat = [v.cast("B") if v.c_contiguous else v.tobytes() for v in views if v.nbytes]
        try:
            self._store.put(_digest(key), BLOB, flat, self._budget)
        except StoreUnavailableError as problem:
            self._store.warn_of_bypass(problem)
            return False
        return True

    def discard(self, key: str) -> None:
        """Forget `key`, if it is there. Files that are open stay valid."""
        self._store.discard([_digest(key)])

    def listing(self) -> list[Blob]:
        """All that is stored, the last used first. Raises `StoreUnavailableError`."""
        sql = "SELECT key, id, size, used FROM entries WHERE kind = ? AND state = ? ORDER BY -used"
        with self._store.index.transaction() as db:
            rows = db.execute(sql, (BLOB, COMPLETE)).fetchall()
            return [Blob(key, self._store.index.path(id_), *rest) for key, id_, *rest in rows]

    def remove(self, blobs: Sequence[Blob]) -> None:
        self._store.discard([blob.digest for blob in blobs])

    def __contains__(self, key: str) -> bool:
        if (copy := self._open(key)) is None:
            return False
        copy.close()
        return True

    def _open(self, key: str) -> Copy | None:
        entry = self._store.lookup(_digest(key))
        return self._store.open(entry) if entry else None


def _digest(key: str) -> bytes:
    data = key.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, person=b"blob").digest()
