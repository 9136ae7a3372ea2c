"""The store's folder, its SQLite index and its journal of reads. `store` is their only user.

On the disk they are::

    <directory>/ssdcache-v1-<uid>/     private to the user; nothing outside it is ever deleted
        current -> g-<random>
        g-<random>/                    one generation:
            index                      SQLite, with a row for each entry
            reads                      a journal, so that the end of a read takes no lock
            claims                     see `locks.Claims`
            <id>, <id>.map             see `copies`
        owners/<id>/                   see `locks.Owner`
        node -> <host>                 whose all that is; see `_root_of_this_node`
        node-<host>/                   the same again, for each further node

A generation is replaced whole when its index is lost, so that a process which still has the old
index open can never mistake a new file for one that it knows.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import socket
import sqlite3
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from sqlite3 import Connection

from dask_hybrid.core.display import warn_once
from dask_hybrid.core.storage import CacheFullError, StoreUnavailableError, eviction, logger, mounts
from dask_hybrid.core.storage.copies import COMPLETE, DISK_BLOCK, DOOMED, WRITING, seal
from dask_hybrid.core.storage.locks import Claims, SharedDescriptor
from dask_hybrid.core.storage.sql import for_rows

FORMAT = 1

# Flags of a read in the journal. CONSUMED ends the object's prefetch requests.
HIT, MISS, CONSUMED = 1, 2, 4

# Version 0.1 may share an index, so any change but an addition needs a new FORMAT.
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
    overtaken INTEGER DEFAULT 0, reached INTEGER DEFAULT 0      -- see eviction.py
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
# What takes an index from each `user_version` to the next. A new one goes through them all.
_UPGRADES = (
    f"UPDATE entries SET charged = (charged + {DISK_BLOCK - 1}) / {DISK_BLOCK} * {DISK_BLOCK};",
    """
    ALTER TABLE entries ADD identity BLOB;          -- see `copies.Entry`
    ALTER TABLE entries ADD opened REAL DEFAULT 0;  -- when a reader last checked it for itself
    CREATE TABLE writes (key BLOB PRIMARY KEY, at REAL) WITHOUT ROWID;  -- see `Store.outdate`
    CREATE INDEX writes_by_age ON writes (at);
    CREATE TABLE vouchers (                         -- see vouchers.py
        entry INTEGER, owner INTEGER, rank INTEGER, job INTEGER, asked REAL, uses INTEGER,
        PRIMARY KEY (entry, owner)
    ) WITHOUT ROWID;
    CREATE INDEX vouchers_by_owner ON vouchers (owner, asked);
    CREATE TRIGGER void AFTER DELETE ON entries BEGIN
        DELETE FROM vouchers WHERE entry = old.id;
    END;
    """,
)

_METADATA_FILES = ("index", "reads", "claims")
_RECORD = struct.Struct("<16sdqq")  # of the journal: key, time, flags, bytes fetched
_JOURNAL_LIMIT = 2048 * _RECORD.size
_BACKLOG = 256  # records that one process may leave unapplied
_WRITEBACK = 120  # seconds within which the kernel has put written data on the disk


class Index:
    """One process's connection to the index. A disk failure raises `StoreUnavailableError`."""

    def __init__(self, directory: str) -> None:
        #: The folder of this node's generations, once there has been a connection.
        self.root = self._shared_root = f"{directory}/ssdcache-v{FORMAT}-{os.getuid()}"
        #: The folder of the generation in use; "" while there is no connection.
        self.home = ""
        self.claims = Claims()
        self.lock = threading.RLock()
        #: What the present transaction calls once it is committed, and never if it fails.
        self.on_commit: list[Callable[[], None]] = []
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
                if _is_damage(error):
                    with suppress(OSError):  # The next connection then starts a new generation.
                        os.unlink(os.path.join(self.home, "index"))
                raise StoreUnavailableError(str(error)) from error

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Exclusive access, with every process's reads applied."""
        with self.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            try:
                self._apply_journal(db)
                yield db
                db.execute("COMMIT")
                for call in self.on_commit:
                    call()
            except CacheFullError:
                db.execute("COMMIT")  # What has been cleared up on the way is kept.
                raise
            finally:
                self.on_commit.clear()
                if db.in_transaction:
                    db.execute("ROLLBACK")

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
            return os.stat(f"{self.root}/current/index").st_ino != self._inode
        except OSError:
            return True

    def _connect(self) -> Connection:
        self.root = _root_of_this_node(self._shared_root)
        with _locked_root(self.root):
            home = _current_generation(self.root)
            db = home and _resume_index(home)
            if not home or not db:
                home = _new_generation(self.root)
                db = _create_index(home)
                os.symlink(os.path.basename(home), os.path.join(self.root, "current"))
            self._inode = os.stat(f"{home}/index").st_ino
            if home != self.home:
                journal = os.open(os.path.join(home, "reads"), os.O_RDWR | os.O_APPEND)
                self._journal = SharedDescriptor(journal)
                self.claims = Claims(os.path.join(home, "claims"))
                self.home = home
        return db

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
            for_rows(
                db,
                "UPDATE entries SET used = (SELECT at FROM given WHERE key = entries.key)"
                " WHERE key IN (SELECT key FROM given)",
                list({key: when for key, when, _, _ in records}.items()),
                "key, at",
            )
            for _, _, flags, size in records:
                hits += bool(flags & HIT)
                misses += bool(flags & MISS)
                fetched += size
            eviction.consume(db, {key: when for key, when, flags, _ in records if flags & CONSUMED})
        if torn or (length > _JOURNAL_LIMIT and self.journal_length() == length):
            # A record appended at this instant is lost, which can cost a hit but not a byte.
            os.ftruncate(self._journal.number, 0)
            length = 0
        db.execute(
            "UPDATE totals SET applied = ?, hits = hits + ?, misses = misses + ?,"
            " fetched = fetched + ?, seen = ?",
            (length, hits, misses, fetched, time.time()),
        )


def _root_of_this_node(shared: str) -> str:
    """`shared`, unless it is on a network filesystem and another node was there first.

    SQLite's log needs shared memory, so two nodes with one index would give out the same ids and
    overwrite each other's copies. On a local disk the host's name is ignored, as a laptop's or a
    container's may change.
    """
    host, marker = socket.gethostname(), os.path.join(shared, "node")
    with _locked_root(shared), suppress(FileExistsError):
        os.symlink(host, marker)  # Making a link is atomic on NFS too.
    if not mounts.is_network(shared):
        return shared
    directory = os.path.dirname(shared)
    warn_once(
        logger,
        f"The cache folder {directory} is on a network filesystem ({mounts.filesystem(shared)}), "
        "where it is slow, and each node keeps copies of its own. Set hybrid.cache.directory to a "
        "local disk.",
    )
    return shared if os.readlink(marker) == host else f"{marker}-{host}"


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
        f"INSERT INTO totals (boot) VALUES ('{_boot_id()}');"
        f"{''.join(_UPGRADES)} PRAGMA user_version = {len(_UPGRADES)}; COMMIT;"
    )
    return db


def _resume_index(home: str) -> Connection | None:
    """Connect to an existing index; None if it is beyond use."""
    try:
        with ExitStack() as stack:
            db = stack.enter_context(closing(_open_index(home)))
            if not (totals := db.execute("SELECT boot, seen FROM totals").fetchone()):
                return None  # Its log was cut off.
            boot, last_use = totals
            if boot != _boot_id() and not _recover_from_reboot(db, home, last_use):
                return None
            _upgrade(db, home)
            stack.pop_all()
            return db
    except sqlite3.DatabaseError as error:
        # SQLITE_ERROR is "no such table", from an index that was truncated to nothing.
        if _is_damage(error) or error.sqlite_errorcode == sqlite3.SQLITE_ERROR:
            return None
        raise


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)
    is_cut = code == sqlite3.SQLITE_IOERR_SHORT_READ  # the log, while a process had it open
    return is_cut or code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _upgrade(db: Connection, home: str) -> None:
    (revision,) = db.execute("PRAGMA user_version").fetchone()
    if revision < len(_UPGRADES):
        for (entry_id,) in db.execute("SELECT id FROM entries").fetchall():
            seal(f"{home}/{entry_id:x}")  # Version 0.1 sealed nothing.
        steps = "".join(_UPGRADES[revision:])
        db.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {len(_UPGRADES)}; COMMIT")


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
