"""The disk store: copies by key, within a size limit, shared by every process on the node.

The file cache keeps remote objects here, and the result cache, through `Blobs`, its values. The
store knows nothing of the network. On the disk it is::

    <directory>/ssdcache-v1-<uid>/     private to the user; nothing outside it is ever deleted
        current -> g-<random>
        g-<random>/                    one generation:
            index                      SQLite, with a row for each entry
            reads                      a journal, so that a hit need not write to the index
            claims                     see `locks.Claims`
            <id>                       an entry's bytes, at their own offsets
            <id>.map                   while it is partial, one byte for each block
        owners/<id>/                   see `locks.Owner`

A generation is replaced whole when its index is lost, so that a process which still has the old
index open can never mistake a new file for one that it knows. Whoever has a copy open holds a
shared ``flock`` on its file, which is deleted only under an exclusive one.

From the bottom up, `Copy` is one open entry, `Index` is the connection to the index and the
journal, and `Store` is what other modules use.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import shutil
import sqlite3
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from sqlite3 import Connection
from typing import NamedTuple

from dask_hybrid.core.storage import eviction, mounts, prefetch_requests
from dask_hybrid.core.storage.errors import (
    CacheFullError,
    CorruptEntryError,
    StoreUnavailableError,
    warn_once,
)
from dask_hybrid.core.storage.locks import Claims, Owner, SharedDescriptor, reap_dead_owners
from dask_hybrid.core.storage.prefetch_requests import PrefetchRequest
from dask_hybrid.core.storage.versions import Version

FORMAT = 1
BLOCK = 128 * 1024  # the unit in which a partial copy is filled
DISK_BLOCK = 4096  # the unit in which a file takes up the disk

# States of an entry. WRITING has one writer and dies with it; PARTIAL has a map of its blocks,
# and anyone may add to it; DOOMED has lost its key and waits for its last reader to leave.
WRITING, PARTIAL, COMPLETE, DOOMED = range(4)

# Kinds of entry.
FILE, BLOB = range(2)

# States of a block. RESERVED has its space in the index and on the disk, but not its bytes.
ABSENT, RESERVED, PRESENT = b"\0", b"\1", b"\2"

# Flags of a read in the journal. CONSUMED ends the object's prefetch requests.
HIT, MISS, CONSUMED = 1, 2, 4

Buffer = bytes | bytearray | memoryview

# A change to the tables needs a new FORMAT.
_SCHEMA = f"""
CREATE TABLE totals (
    boot TEXT, seen REAL DEFAULT 0,     -- the boot and the time of its last use
    applied INTEGER DEFAULT 0,          -- bytes of the journal of reads that have been applied
    bytes INTEGER DEFAULT 0, entries INTEGER DEFAULT 0, evictions INTEGER DEFAULT 0,
    hits INTEGER DEFAULT 0, misses INTEGER DEFAULT 0, fetched INTEGER DEFAULT 0
);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,   -- in hexadecimal, the name of its file
    key BLOB UNIQUE, kind INTEGER, state INTEGER,
    size INTEGER, charged INTEGER,      -- of the object, and of the disk that is set aside for it
    tag TEXT, checked REAL,             -- its version, and when the source last confirmed that
    written REAL, used REAL,
    prior REAL, horizon REAL,           -- see eviction.py
    wanted INTEGER, held INTEGER DEFAULT 0      -- its prefetch requests, and its pins
);
CREATE INDEX spare ON entries (used) WHERE wanted = 0 AND held = 0;
CREATE INDEX loose ON entries (state) WHERE state IN ({WRITING}, {DOOMED});
CREATE TABLE ghosts (id INTEGER PRIMARY KEY, key BLOB UNIQUE, used REAL, prior REAL);
CREATE TABLE owners (
    id INTEGER PRIMARY KEY, active REAL,
    overtaken INTEGER DEFAULT 0, reached INTEGER DEFAULT 0      -- see prefetch_requests.py
);
CREATE TABLE wants (
    owner INTEGER, rank INTEGER, key BLOB, ready INTEGER DEFAULT 0, PRIMARY KEY (owner, rank)
) WITHOUT ROWID;
CREATE INDEX wants_by_key ON wants (key);
CREATE TABLE holds (owner INTEGER, entry INTEGER, PRIMARY KEY (owner, entry)) WITHOUT ROWID;

CREATE TRIGGER added AFTER INSERT ON entries BEGIN
    UPDATE totals SET bytes = bytes + new.charged, entries = entries + 1, seen = new.written;
END;
CREATE TRIGGER grown AFTER UPDATE OF charged ON entries BEGIN
    UPDATE totals SET bytes = bytes + new.charged - old.charged;
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    UPDATE totals SET bytes = bytes - old.charged, entries = entries - 1;
END;
CREATE TRIGGER want AFTER INSERT ON wants BEGIN
    UPDATE entries SET wanted = wanted + 1 WHERE key = new.key;
END;
CREATE TRIGGER unwant AFTER DELETE ON wants BEGIN
    UPDATE entries SET wanted = wanted - 1 WHERE key = old.key;
END;
CREATE TRIGGER hold AFTER INSERT ON holds BEGIN
    UPDATE entries SET held = held + 1 WHERE id = new.entry;
END;
CREATE TRIGGER unhold AFTER DELETE ON holds BEGIN
    UPDATE entries SET held = held - 1 WHERE id = old.entry;
END;
"""
# Takes key, kind, state, size, charged, tag, checked and the time. 9e999 is infinity.
_INSERT = """
INSERT INTO entries (
    key, kind, state, size, charged, tag, checked, written, used, prior, horizon, wanted
)
SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?8, coalesce(used, 0), coalesce(prior, 9e999),
    (SELECT count(*) FROM wants WHERE key = ?1)
FROM (SELECT 1) LEFT JOIN ghosts ON key = ?1
"""
# The index's `user_version`. At 0, entries were charged their bytes and not their disk blocks.
_REVISION = 1

_METADATA_FILES = ("index", "reads", "claims")
_RECORD = struct.Struct("<16sdqq")  # of the journal: key, time, flags, bytes fetched
_JOURNAL_LIMIT = 2048 * _RECORD.size
_BACKLOG = 256  # records that one process may leave unapplied
_WRITEBACK = 120  # seconds within which the kernel has put written data on the disk
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_STORES_KEPT_OPEN = 16
# A file that is there already was left by a process that died before its entry was committed.
_CREATE = os.O_RDWR | os.O_CREAT | os.O_TRUNC


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def size_on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK


class SpaceBudget(NamedTuple):
    """The limits within which space is asked for, and on whose behalf."""

    max_size: int | None
    min_free: int
    request: PrefetchRequest | None = None  # None for a read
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


def _format_bytes(size: int) -> str:
    from dask.utils import format_bytes  # slow to import, and only errors need it

    return format_bytes(size)


# An entry's files


class Entry(NamedTuple):
    """A row of the index. An id is never used twice, so its file only ever holds one version."""

    id: int
    path: str
    state: int
    size: int
    tag: str | None
    checked: float

    @property
    def version(self) -> Version:
        return Version(self.tag, self.size)


class PrefetchedFile(NamedTuple):
    """A whole object that is yet to be stored."""

    key: bytes
    tag: str | None
    checked: float
    data: bytes
    request: PrefetchRequest


class Copy:
    """An entry that is open, and so safe from eviction. `flags` are those of `os.open`."""

    __slots__ = ("_map", "_pid", "entry", "fd")

    def __init__(self, entry: Entry, flags: int = os.O_RDONLY) -> None:
        self.entry = entry
        self.fd = self._map = -1
        self._pid = os.getpid()
        try:
            if entry.state == PARTIAL:
                self._map = os.open(f"{entry.path}.map", flags, 0o600)
            self.fd = os.open(entry.path, flags, 0o600)
            fcntl.flock(self.fd, fcntl.LOCK_SH)
            if not flags & os.O_CREAT:
                self.check_size()
        except BaseException as error:
            self.close()
            if isinstance(error, FileNotFoundError):
                raise CorruptEntryError(str(error)) from None
            if isinstance(error, OSError):
                raise StoreUnavailableError(str(error)) from None
            raise

    def check_size(self) -> None:
        if os.fstat(self.fd).st_size != self.entry.size:
            raise CorruptEntryError(f"{self.entry.path} was truncated")

    def states(self, blocks: range) -> bytes:
        """The state of each of these blocks."""
        if self._map < 0:
            return PRESENT * len(blocks)
        return _read(self._map, blocks.start, len(blocks))

    def has(self, start: int, stop: int) -> bool:
        """Whether these bytes are on the disk."""
        if self._map < 0:
            return True
        states = self.states(range(start // BLOCK, blocks_in(stop)))
        return states.count(PRESENT) == len(states)

    def mark(self, first_block: int, states: bytes) -> None:
        write_at(self._map, first_block, [states])

    def read(self, start: int, stop: int) -> bytes:
        return _read(self.fd, start, stop - start)

    def read_into(self, start: int, view: memoryview) -> None:
        while view:
            try:
                count = os.preadv(self.fd, [view], start)
            except OSError as error:
                raise CorruptEntryError(str(error)) from None
            if not count:
                raise CorruptEntryError(f"{self.entry.path} was truncated")
            start, view = start + count, view[count:]

    def allocate(self, start: int, stop: int) -> None:
        """Take the space now, so that every process sees it gone from the disk's free space."""
        if stop > start and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.fd, start, stop - start)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            if self._pid == os.getpid():
                # A child that was forked meanwhile shares the lock, and may never close it.
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)
        fd, self._map = self._map, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


def write_at(fd: int, offset: int, buffers: Iterable[Buffer]) -> None:
    try:
        for buffer in buffers:
            view = memoryview(buffer)
            while view:
                count = os.pwrite(fd, view, offset)
                offset, view = offset + count, view[count:]
    except OSError as error:
        raise StoreUnavailableError(str(error)) from None


def _read(fd: int, start: int, count: int) -> bytes:
    try:
        data = os.pread(fd, count, start)
        while len(data) < count:  # One call reads at most 2 GB.
            if not (more := os.pread(fd, count - len(data), start + len(data))):
                raise CorruptEntryError("A copy was truncated")
            data += more
    except OSError as error:
        raise CorruptEntryError(str(error)) from None
    return data


def _create_files(entry: Entry, head: Buffer, reserved: int) -> Copy:
    """Make the files of a new entry that starts with `head`, with space for `reserved` bytes."""
    copy = Copy(entry, _CREATE)
    try:
        write_at(copy.fd, 0, [head])
        if len(head) < entry.size:
            os.ftruncate(copy.fd, entry.size)
            copy.allocate(len(head), reserved)
        if entry.state == PARTIAL:
            rest = RESERVED if reserved == entry.size else ABSENT
            copy.mark(0, (PRESENT * (len(head) // BLOCK)).ljust(blocks_in(entry.size), rest))
    except BaseException:
        copy.close()
        _delete_if_unused(entry.path)
        raise
    return copy


@contextmanager
def _lock_if_unused(path: str) -> Iterator[bool]:
    """Keep a copy from being opened, and yield True, unless somebody has it open."""
    with ExitStack() as stack:
        unused = True
        for name in (path, f"{path}.old"):
            try:
                fd = os.open(name, os.O_RDONLY)
                stack.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except FileNotFoundError:
                continue
            except BlockingIOError:
                unused = False
            break
        yield unused


def _delete_if_unused(path: str) -> bool:
    with _lock_if_unused(path) as unused:
        if unused:
            for name in (path, f"{path}.old", f"{path}.map"):
                with suppress(FileNotFoundError):
                    os.unlink(name)
    return unused


# The index and the journal


class Index:
    """One process's connection to the index. A disk failure raises `StoreUnavailableError`."""

    def __init__(self, root: str) -> None:
        self.root = root
        #: The folder of the generation in use; "" while there is no connection.
        self.home = ""
        self.claims = Claims()
        self.lock = threading.RLock()
        self._current = os.path.join(root, "current", "index")
        self._db: Connection | None = None
        self._inode = 0
        self._journal: SharedDescriptor | None = None
        self._unapplied = self._fetched = 0

    def path(self, entry_id: int) -> str:
        return f"{self.home}/{entry_id:x}"

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Access for reading."""
        with self.lock:
            try:
                yield self._connected()
            except (OSError, sqlite3.Error) as error:
                raise self._failure(error) from error

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Exclusive access, with every process's reads applied."""
        with self.lock:
            try:
                db = self._connected()
                db.execute("BEGIN IMMEDIATE")
                try:
                    self._apply_journal(db)
                    yield db
                    db.execute("COMMIT")
                finally:
                    if db.in_transaction:
                        db.execute("ROLLBACK")
            except (OSError, sqlite3.Error) as error:
                raise self._failure(error) from error

    def record_read(self, key: bytes, flags: int) -> None:
        """Append to the journal. It takes no lock, so a finalizer may call it."""
        fetched, self._fetched = self._fetched, 0
        self._unapplied += 1
        try:
            if journal := self._journal:
                os.write(journal.number, _RECORD.pack(key, time.time(), flags, fetched))
        except OSError:
            pass

    def count_fetched(self, size: int) -> None:
        """Count bytes from a source. They are recorded with the next read or transaction."""
        self._fetched += size

    def journal_length(self) -> int:
        """A number that moves whenever a process on the node finishes a read."""
        return os.fstat(journal.number).st_size if (journal := self._journal) else 0

    def apply_backlog(self) -> None:
        """Keep the journal short in a process that has nothing but hits."""
        if self._unapplied > _BACKLOG:
            self._unapplied = 0
            with suppress(StoreUnavailableError), self.transaction():
                pass

    def disconnect(self) -> None:
        if self._db is not None:
            db, self._db = self._db, None
            db.close()

    def close(self) -> None:
        """Close every file. They are opened again when they are next needed."""
        with self.lock:
            self.disconnect()
            self.claims, self._journal, self.home = Claims(), None, ""
            self._unapplied = _BACKLOG + 1

    def _connected(self) -> Connection:
        if self._db is None or self._was_replaced():
            self.disconnect()
            self._db = self._connect()
        return self._db

    def _was_replaced(self) -> bool:
        try:
            return os.stat(self._current).st_ino != self._inode
        except OSError:
            return True

    def _connect(self) -> Connection:
        with _locked_root(self.root):
            home = _current_generation(self.root)
            db = home and _resume_index(home)
            if not home or not db:
                home = _new_generation(self.root)
                db = _create_index(home)
                os.symlink(os.path.basename(home), os.path.join(self.root, "current"))
            self._inode = os.stat(self._current).st_ino
            if home != self.home:
                journal = os.open(os.path.join(home, "reads"), os.O_RDWR | os.O_APPEND)
                self._journal = SharedDescriptor(journal)
                self.claims = Claims(os.path.join(home, "claims"))
                self.home = home
        return db

    def _failure(self, error: Exception) -> StoreUnavailableError:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPT:
            with suppress(OSError):  # The next connection then starts a new generation.
                os.unlink(os.path.join(self.home, "index"))
        return StoreUnavailableError(str(error))

    def _apply_journal(self, db: Connection) -> None:
        if self._fetched:
            fetched, self._fetched = self._fetched, 0
            db.execute("UPDATE totals SET fetched = fetched + ?", (fetched,))
        self._unapplied = 0
        length = self.journal_length()
        if not length or not self._journal:
            return
        (start,) = db.execute("SELECT applied FROM totals").fetchone()
        if start == length:
            return
        start = start if start < length else 0
        data = os.pread(self._journal.number, length - start, start)
        hits = misses = fetched = 0
        # A full disk can leave a torn record, and then nothing after it can be parsed.
        if not (torn := len(data) % _RECORD.size):
            records = list(_RECORD.iter_unpack(data))
            reads = [(when, key) for key, when, _, _ in records]
            db.executemany("UPDATE entries SET used = ? WHERE key = ?", reads)
            prefetching = prefetch_requests.any_at_all(db)
            for key, when, flags, size in records:
                hits += bool(flags & HIT)
                misses += bool(flags & MISS)
                fetched += size
                if prefetching and flags & CONSUMED:
                    prefetch_requests.consume(db, key, when)
        if torn or (length > _JOURNAL_LIMIT and self.journal_length() == length):
            # A record appended at this instant is lost, which can cost a hit but not a byte.
            os.ftruncate(self._journal.number, 0)
            length = 0
        db.execute(
            "UPDATE totals SET applied = ?, hits = hits + ?, misses = misses + ?,"
            " fetched = fetched + ?, seen = ?",
            (length, hits, misses, fetched, time.time()),
        )


@contextmanager
def _locked_root(root: str) -> Iterator[None]:
    """Make `root` if need be, check that it is private, and keep other processes out of it."""
    os.makedirs(os.path.dirname(root), mode=0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.mkdir(root, 0o700)
    fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{root} belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:
            os.fchmod(fd, 0o700)
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _current_generation(root: str) -> str | None:
    """The folder of the generation in use, or None if there is none or it has lost a file."""
    try:
        home = os.path.join(root, os.readlink(os.path.join(root, "current")))
    except OSError:
        return None
    intact = all(os.path.exists(os.path.join(home, name)) for name in _METADATA_FILES)
    return home if intact else None


def _new_generation(root: str) -> str:
    """Delete every generation, and return the folder of an empty one that is not yet current."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(root, "current"))
    for name in os.listdir(root):
        if re.fullmatch("g-[0-9a-f]{16}", name):
            shutil.rmtree(os.path.join(root, name), ignore_errors=True)
    home = os.path.join(root, f"g-{os.urandom(8).hex()}")
    os.mkdir(home, 0o700)
    for name in _METADATA_FILES:
        os.close(os.open(os.path.join(home, name), os.O_CREAT | os.O_WRONLY, 0o600))
    return home


def _open_index(home: str) -> Connection:
    db = sqlite3.connect(
        os.path.join(home, "index"), timeout=10, isolation_level=None, check_same_thread=False
    )
    try:
        db.executescript(
            "PRAGMA synchronous = OFF; PRAGMA temp_store = MEMORY;"
            "PRAGMA wal_autocheckpoint = 400; PRAGMA journal_size_limit = 262144;"
        )
    except BaseException:
        db.close()
        raise
    return db


def _create_index(home: str) -> Connection:
    db = _open_index(home)
    # Ids start at random, so that one from an earlier generation names nothing in this one.
    first = int.from_bytes(os.urandom(7))
    db.executescript(
        f"PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA}"
        f"INSERT INTO sqlite_sequence VALUES ('entries', {first});"
        f"PRAGMA user_version = {_REVISION}; COMMIT;"
    )
    db.execute("INSERT INTO totals (boot) VALUES (?)", (_boot_id(),))
    return db


def _resume_index(home: str) -> Connection | None:
    """Connect to an existing index; None if it is beyond use."""
    try:
        with ExitStack() as stack:
            db = stack.enter_context(closing(_open_index(home)))
            boot, last_use = db.execute("SELECT boot, seen FROM totals").fetchone()
            if boot != _boot_id() and not _recover_from_reboot(db, home, last_use):
                return None
            if db.execute("PRAGMA user_version").fetchone() == (0,):
                db.executescript(
                    f"BEGIN IMMEDIATE; UPDATE entries SET charged ="
                    f" (charged + {DISK_BLOCK - 1}) / {DISK_BLOCK} * {DISK_BLOCK};"
                    f"PRAGMA user_version = {_REVISION}; COMMIT;"
                )
            stack.pop_all()
            return db
    except sqlite3.DatabaseError as error:
        # SQLITE_ERROR is "no such table", from an index that was truncated to nothing.
        if error.sqlite_errorcode & 0xFF in (*_CORRUPT, sqlite3.SQLITE_ERROR):
            return None
        raise


def _recover_from_reboot(db: Connection, home: str, last_use: float) -> bool:
    """Drop what a power cut could have spoilt, as nothing here is ever fsynced."""
    if db.execute("PRAGMA quick_check").fetchone() != ("ok",):
        return False
    db.execute("BEGIN IMMEDIATE")
    db.execute(
        "DELETE FROM entries WHERE state != ? OR written > ?", (COMPLETE, last_use - _WRITEBACK)
    )
    kept = {f"{entry_id:x}" for (entry_id,) in db.execute("SELECT id FROM entries")}
    for name in os.listdir(home):
        if name not in kept and not name.startswith(_METADATA_FILES):
            os.unlink(os.path.join(home, name))
    db.execute("UPDATE totals SET boot = ?", (_boot_id(),))
    db.execute("COMMIT")
    return True


def _boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


# The store


class Store:
    """One cache folder, for any number of threads. Get it from `store_at`.

    Its methods raise `StoreUnavailableError` where the disk or the limits forbid what they ask.
    Those that only remove or confirm something never raise.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.index = Index(os.path.join(directory, f"ssdcache-v{FORMAT}-{os.getuid()}"))
        self.owner = Owner(self.index.root)
        self._used_before = False

    def lookup(self, key: bytes) -> Entry | None:
        self._prepare()
        with self.index.connection() as db:
            row = db.execute(
                "SELECT id, state, size, tag, checked FROM entries WHERE key = ? AND state != ?",
                (key, WRITING),
            ).fetchone()
            if row is None:
                return None
            entry_id, state, size, tag, checked = row
            return Entry(entry_id, self.index.path(entry_id), state, size, tag, checked)

    def keys_among(self, keys: Sequence[bytes]) -> set[bytes]:
        """Those of `keys` that have an entry."""
        self._prepare()
        with self.index.connection() as db:
            found = db.execute(f"SELECT key FROM entries WHERE {_is_one_of(keys)}", keys)
            return {key for (key,) in found}

    def open(self, key: bytes, entry: Entry) -> Copy | None:
        """Open `entry`. None if it has gone; if it is damaged, it goes."""
        try:
            return Copy(entry)
        except CorruptEntryError:
            now = self.lookup(key)
            if now and now.id == entry.id and now.state != entry.state:
                return self.open(key, now)  # It was completed, and so lost its map.
            self.remove(entry)
            return None

    def last_written(self, key: bytes) -> float:
        """When the file under `key`, even an unfinished one, was last written to; 0 without one."""
        with suppress(StoreUnavailableError), self.index.connection() as db:
            if row := db.execute("SELECT id FROM entries WHERE key = ?", (key,)).fetchone():
                return os.path.getmtime(self.index.path(row[0]))
        return 0

    def add(
        self, key: bytes, version: Version, checked: float, head: Buffer, budget: SpaceBudget
    ) -> Copy:
        """Enter an object of which `head` is all, or the first whole blocks.

        A prefetch is given space for the whole object, and a read for `head` alone.
        """
        assert version.size is not None
        budget.check_fits(version.size)
        state = COMPLETE if len(head) == version.size else PARTIAL
        reserved = version.size if budget.request else len(head)
        with self.index.transaction() as db:
            if entry := self._insert(db, key, FILE, state, version, checked, reserved, budget):
                return _create_files(entry, head, reserved)
        raise CacheFullError  # Outside the transaction, so that its clearing up is kept.

    def add_many(self, files: Sequence[PrefetchedFile], budget: SpaceBudget) -> list[Entry]:
        """Enter whole objects, if that needs no eviction; otherwise enter none.

        For a small object, a transaction of its own would cost more than its download.
        """
        needed = sum(size_on_disk(len(file.data)) for file in files) + budget.headroom
        with self.index.transaction() as db:
            if self._shortfall(db, needed, budget) > 0:
                return []
            keys = [file.key for file in files]
            self._remove_where(db, _is_one_of(keys), *keys)
            first_id, now, entries, rows = _next_id(db), time.time(), [], []
            for entry_id, (key, tag, checked, data, _) in enumerate(files, first_id):
                path, size = self.index.path(entry_id), len(data)
                fd = os.open(path, _CREATE, 0o600)
                try:
                    write_at(fd, 0, [data])
                finally:
                    os.close(fd)
                entries.append(Entry(entry_id, path, COMPLETE, size, tag, checked))
                rows.append((key, FILE, COMPLETE, size, size_on_disk(size), tag, checked, now))
            db.executemany(_INSERT, rows)
            prefetch_requests.mark_ready(db, [file.request for file in files])
        return entries

    def begin(self, key: bytes, kind: int, size: int, budget: SpaceBudget) -> Copy:
        """Enter an object that one writer fills from start to end, and then must `finish`."""
        with self.index.transaction() as db:
            if entry := self._insert(db, key, kind, WRITING, Version(None, size), 0, size, budget):
                return _create_files(entry, b"", size)
        raise CacheFullError

    def extend(self, copy: Copy, start: int, stop: int, budget: SpaceBudget) -> None:
        """Find space for these further bytes of an object that was begun too short."""
        budget.check_fits(stop)
        with self.index.transaction() as db:
            if self._charge(db, copy, size_on_disk(stop) - size_on_disk(start), budget):
                return copy.allocate(start, stop)
        raise CacheFullError

    def reserve(self, copy: Copy, blocks: range, budget: SpaceBudget) -> None:
        """Find space for these blocks of a copy, and bring it into a prefetch's window."""
        if not budget.request and ABSENT not in copy.states(blocks):
            return
        with self.index.transaction() as db:
            # Only absent blocks are touched: the others may be arriving.
            runs = [run.span() for run in re.finditer(ABSENT + b"+", copy.states(blocks))]
            spans = [
                ((blocks.start + i) * BLOCK, min((blocks.start + j) * BLOCK, copy.entry.size))
                for i, j in runs
            ]
            needed = sum(size_on_disk(stop - start) for start, stop in spans)
            if not needed or self._charge(db, copy, needed, budget):
                for start, stop in spans:
                    copy.allocate(start, stop)
                    copy.mark(start // BLOCK, RESERVED * blocks_in(stop - start))
                if budget.request:
                    prefetch_requests.mark_ready(db, [budget.request])
                return
        raise CacheFullError

    def evict_for(self, size: int, budget: SpaceBudget) -> None:
        """Make space for an object of about `size` that has yet to be asked for."""
        with self.index.transaction() as db:
            if self._make_space(db, size_on_disk(size), budget, horizon=0):
                return
        raise CacheFullError

    def finish(self, entry: Entry) -> Entry:
        """Record that all of `entry` is on the disk."""
        with self.index.transaction() as db:
            db.execute(
                "UPDATE entries SET state = :state, size = :size, charged = :charged, tag = :tag,"
                " written = :now, used = :now, checked = max(checked, :checked)"
                " WHERE id = :id AND key IS NOT NULL",
                entry._asdict()
                | {"state": COMPLETE, "charged": size_on_disk(entry.size), "now": time.time()},
            )
        with suppress(OSError):
            os.unlink(f"{entry.path}.map")
        return entry._replace(state=COMPLETE)

    def confirm(self, entry: Entry, when: float) -> None:
        """Record that the source still had this version at `when`."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            db.execute("UPDATE entries SET checked = ? WHERE id = ?", (when, entry.id))

    def remove(self, entry: Entry) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._remove_where(db, "id = ?", entry.id)

    def discard(self, keys: Iterable[bytes]) -> None:
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            for key in keys:
                self._remove_where(db, "key = ?", key)

    def discard_files(self, checked_before: float) -> None:
        """Remove the copies of files that their sources last confirmed before this time."""
        with suppress(StoreUnavailableError), self.index.transaction() as db:
            self._remove_where(db, f"kind = {FILE} AND checked < ?", checked_before)

    def request_prefetch(self, keys: Iterable[tuple[int, bytes]], asked: float) -> None:
        """Keep the object of each ``(rank, key)``, once it is here, until it has been read."""
        with self.index.transaction() as db:
            self._register_owner(db)
            prefetch_requests.add(db, self.owner.id, keys, asked)

    def pin(self, entry: Entry, name: str) -> str:
        """A path, ending in `name`, to an open and complete copy.

        It lasts until `unpin` has been called as often as this, or until this process ends.
        """
        path = os.path.join(self.owner.folder, f"{entry.id:x}", name)
        with self.index.transaction() as db:
            self._register_owner(db)
            db.execute("INSERT OR IGNORE INTO holds VALUES (?, ?)", (self.owner.id, entry.id))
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
        count_bytes = "SELECT coalesce(sum(min(size, charged)), 0) FROM entries"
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
                        total(min(size, charged)) AS bytes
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
                self.directory,
                "bypass",
                f"The cache in {self.directory} is being bypassed: {problem}. Results are still "
                "right, but slower. See hybrid.cache.directory, max-size and min-free.",
            )

    def _prepare(self) -> None:
        if not self._used_before:
            self._used_before = True
            self._warn_if_on_network()
            with self.index.transaction() as db:
                self._sweep(db)

    def _warn_if_on_network(self) -> None:
        if mounts.is_network(self.directory):
            warn_once(
                self.directory,
                "network",
                f"The cache folder {self.directory} is on a network filesystem "
                f"({mounts.filesystem(self.directory)}), where it is slow and must not be shared "
                "between nodes. Set hybrid.cache.directory to a local disk.",
            )

    def _register_owner(self, db: Connection) -> None:
        self.owner.register()
        db.execute(
            "INSERT INTO owners (id, active) VALUES (?, ?)"
            " ON CONFLICT (id) DO UPDATE SET active = excluded.active",
            (self.owner.id, time.time()),
        )

    def _insert(
        self,
        db: Connection,
        key: bytes,
        kind: int,
        state: int,
        version: Version,
        checked: float,
        reserved: int,
        budget: SpaceBudget,
    ) -> Entry | None:
        """A new entry in place of any under `key`; None if what is in use leaves no space."""
        self._remove_where(db, "key = ?", key)
        charged = size_on_disk(reserved)
        if not self._make_space(db, charged, budget, eviction.horizon(db, key)):
            return None
        tag, size = version
        row = key, kind, state, size, charged, tag, checked, time.time()
        entry_id = db.execute(_INSERT, row).lastrowid
        assert entry_id is not None and size is not None
        if budget.request:
            prefetch_requests.mark_ready(db, [budget.request])
        return Entry(entry_id, self.index.path(entry_id), state, size, tag, checked)

    def _charge(self, db: Connection, copy: Copy, size: int, budget: SpaceBudget) -> bool:
        row = db.execute("SELECT horizon FROM entries WHERE id = ?", (copy.entry.id,)).fetchone()
        if row is None:
            raise CorruptEntryError(f"{copy.entry.path} was purged")
        if not self._make_space(db, size, budget, horizon=row[0]):
            return False
        db.execute("UPDATE entries SET charged = charged + ? WHERE id = ?", (size, copy.entry.id))
        return True

    def _make_space(self, db: Connection, size: int, budget: SpaceBudget, horizon: float) -> bool:
        """Evict until `size` more bytes are within the limits; False if what is in use prevents it.

        Raises `StoreUnavailableError` if even an empty cache would not do.
        """
        if self._shortfall(db, size + budget.headroom, budget) <= 0:
            return True
        if budget.headroom:
            return False
        self._sweep(db)
        prefetch_requests.drop_skipped(db)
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
                    return False
                entry_id, charged = victim
                with _lock_if_unused(self.index.path(entry_id)) as unused:
                    if unused and entry_id not in chosen:
                        chosen[entry_id] = charged
                        left -= charged
        for entry_id, charged in chosen.items():
            if _delete_if_unused(self.index.path(entry_id)):
                eviction.leave_ghost(db, entry_id)
                db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
                db.execute("UPDATE totals SET evictions = evictions + 1")
                needed -= charged
        return needed <= 0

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
            if not pinned and _delete_if_unused(path):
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
            db.execute("DELETE FROM wants WHERE owner = ?", (owner,))
            db.execute("DELETE FROM holds WHERE owner = ?", (owner,))
            db.execute("DELETE FROM owners WHERE id = ?", (owner,))
        leftovers += db.execute(
            f"SELECT id FROM entries WHERE state IN ({WRITING}, {DOOMED}) AND held = 0"
        ).fetchall()
        for (entry_id,) in leftovers:
            if _delete_if_unused(self.index.path(entry_id)):
                db.execute("DELETE FROM entries WHERE id = ?", (entry_id,))
        # A process that died while adding entries left files under the next ids.
        next_paths = map(self.index.path, itertools.count(_next_id(db)))
        for path in itertools.takewhile(os.path.exists, next_paths):
            _delete_if_unused(path)


def _is_one_of(keys: Sequence[bytes]) -> str:
    return f"key IN ({','.join('?' * len(keys))})"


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
            store.owner = Owner(store.index.root)
        store.index.lock.release()
    _stores_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(child=False),
    after_in_child=lambda: _after_fork(child=True),
)
