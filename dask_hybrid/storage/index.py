"""The node's books: an SQLite index, and a journal that keeps hits out of it."""

from __future__ import annotations

import os
import sqlite3
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from dask_hybrid.storage import folder, prefetch_requests
from dask_hybrid.storage.claims import Claims
from dask_hybrid.storage.descriptor import Descriptor
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.schema import COMPLETE, SCHEMA

# Flags of a record in the journal.
HIT, MISS, CONSUMED = 1, 2, 4

_RECORD = struct.Struct("<16sdqq")  # key, time, flags, bytes fetched
_JOURNAL_LIMIT = 2048 * _RECORD.size
_BACKLOG = 256  # records that one process may leave unapplied
_WRITEBACK = 120  # seconds within which the kernel has put written data on the disk
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Index:
    """One process's connection to the index. A disk failure raises `StoreUnavailableError`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.home = ""
        self.claims = Claims()
        self.lock = threading.RLock()
        self._current = os.path.join(root, "current", "index")
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._journal: Descriptor | None = None
        self._noted = 0

    def path(self, entry_id: int) -> str:
        return f"{self.home}/{entry_id:x}"

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self.connection() as db:
            return db.execute(sql, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Exclusive access to books that are up to date with every process's reads."""
        with self.connection() as db:
            db.execute("BEGIN IMMEDIATE")
            try:
                self._apply_journal(db)
                yield db
                db.execute("COMMIT")
            finally:
                if db.in_transaction:
                    db.execute("ROLLBACK")

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                if self._db is None or self._replaced():
                    self.disconnect()
                    self._db = self._connect()
                yield self._db
            except (OSError, sqlite3.Error) as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPT:
                    with suppress(OSError):
                        os.unlink(os.path.join(self.home, "index"))
                raise StoreUnavailableError(str(error)) from error

    def note(self, key: bytes, flags: int, fetched: int = 0) -> None:
        """Record a use of `key`. It takes no lock, so a finalizer may call it."""
        self._noted += 1
        try:
            if journal := self._journal:
                os.write(journal.number, _RECORD.pack(key, time.time(), flags, fetched))
        except OSError:
            pass

    def count_fetched(self, size: int) -> None:
        self.note(b"", 0, size)

    def journal_length(self) -> int:
        """A number that moves whenever a process on the node finishes a read."""
        return os.fstat(journal.number).st_size if (journal := self._journal) else 0

    def catch_up(self) -> None:
        """Keep the journal short in a process that has nothing but hits."""
        if self._noted > _BACKLOG:
            self._noted = 0
            with suppress(StoreUnavailableError), self.transaction():
                pass

    def disconnect(self) -> None:
        if self._db is not None:
            db, self._db = self._db, None
            db.close()

    def release(self) -> None:
        """Close every file. They are opened again when they are next needed."""
        with self.lock:
            self.disconnect()
            self.claims, self._journal, self.home = Claims(), None, ""
            self._noted = _BACKLOG + 1

    def _replaced(self) -> bool:
        try:
            return os.stat(self._current).st_ino != self._inode
        except OSError:
            return True

    def _connect(self) -> sqlite3.Connection:
        with folder.locked(self.root):
            home = folder.current_generation(self.root)
            db = home and _resume(home)
            if not home or not db:
                home = folder.new_generation(self.root)
                db = _create(home)
                folder.make_current(home)
            self._inode = os.stat(self._current).st_ino
            if home != self.home:
                self._journal = Descriptor(os.path.join(home, "reads"), os.O_RDWR | os.O_APPEND)
                self.claims = Claims(os.path.join(home, "claims"))
                self.home = home
        return db

    def _apply_journal(self, db: sqlite3.Connection) -> None:
        self._noted = 0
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
            for key, when, flags, size in _RECORD.iter_unpack(data):
                hits += bool(flags & HIT)
                misses += bool(flags & MISS)
                fetched += size
                if flags:
                    db.execute("UPDATE entries SET used = ? WHERE key = ?", (when, key))
                if flags & CONSUMED:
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


def _open(home: str) -> sqlite3.Connection:
    db = sqlite3.connect(
        os.path.join(home, "index"), timeout=10, isolation_level=None, check_same_thread=False
    )
    try:
        db.executescript(
            "PRAGMA synchronous = OFF; PRAGMA temp_store = MEMORY;"
            "PRAGMA wal_autocheckpoint = 128; PRAGMA journal_size_limit = 262144;"
        )
    except BaseException:
        db.close()
        raise
    return db


def _create(home: str) -> sqlite3.Connection:
    db = _open(home)
    # Ids start at random, so that one from an earlier generation names nothing in this one.
    first = int.from_bytes(os.urandom(7))
    db.executescript(
        f"PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; BEGIN; {SCHEMA}"
        f"INSERT INTO sqlite_sequence VALUES ('entries', {first}); COMMIT;"
    )
    db.execute("INSERT INTO totals (boot) VALUES (?)", (folder.boot_id(),))
    return db


def _resume(home: str) -> sqlite3.Connection | None:
    """Connect to an existing index; None if it is beyond use."""
    try:
        with ExitStack() as stack:
            db = stack.enter_context(closing(_open(home)))
            boot, seen = db.execute("SELECT boot, seen FROM totals").fetchone()
            if boot != folder.boot_id() and not _recover(db, home, seen):
                return None
            stack.pop_all()
            return db
    except sqlite3.DatabaseError as error:
        # SQLITE_ERROR is "no such table", from an index that was truncated to nothing.
        if error.sqlite_errorcode & 0xFF in (*_CORRUPT, sqlite3.SQLITE_ERROR):
            return None
        raise


def _recover(db: sqlite3.Connection, home: str, seen: float) -> bool:
    """After a reboot, drop what a power cut could have spoilt: nothing here is ever fsynced."""
    if db.execute("PRAGMA quick_check").fetchone() != ("ok",):
        return False
    db.execute("BEGIN IMMEDIATE")
    db.execute("DELETE FROM entries WHERE state != ? OR written > ?", (COMPLETE, seen - _WRITEBACK))
    kept = {f"{entry_id:x}" for (entry_id,) in db.execute("SELECT id FROM entries")}
    for name in os.listdir(home):
        if name not in kept and not name.startswith(folder.BOOKS):
            os.unlink(os.path.join(home, name))
    db.execute("UPDATE totals SET boot = ?", (folder.boot_id(),))
    db.execute("COMMIT")
    return True
