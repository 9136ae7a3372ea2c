"""The files of one entry in the store, which the store makes and the caches read and fill.

``<id>`` holds an entry's bytes at their own offsets, and ``<id>.map``, while it is partial, one
byte for each block. Whoever has a copy open holds a shared ``flock`` on its file, which is deleted
only under an exclusive one.

After each of its own writes, the cache *seals* the file: it gives it a time of modification in
whole seconds. Anything else that writes there leaves a fraction, and so is noticed.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from dask_hybrid.core.storage import CorruptEntryError, StoreUnavailableError
from dask_hybrid.core.storage.versions import Version

BLOCK = 128 * 1024  # the unit in which a partial copy is filled
DISK_BLOCK = 4096  # the unit in which a file takes up the disk

# States of an entry. WRITING has one writer and dies with it; PARTIAL has a map of its blocks,
# and anyone may add to it; DOOMED has lost its key and waits for its last reader to leave.
WRITING, PARTIAL, COMPLETE, DOOMED = range(4)

# Kinds of entry. MISSING has no file: it records that the source has no such object.
FILE, BLOB, LISTING, MISSING = range(4)

# States of a block. RESERVED has its space in the index and on the disk, but not its bytes.
ABSENT, RESERVED, PRESENT = b"\0", b"\1", b"\2"

Buffer = bytes | bytearray | memoryview

# A file that is there already was left by a process that died before its entry was committed.
_CREATE = os.O_RDWR | os.O_CREAT | os.O_TRUNC


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def size_on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK


class Entry(NamedTuple):
    """A row of the index. An id is never used twice, so its file only ever holds one version.

    One that has no id yet describes an object that the store is to enter.
    """

    key: bytes
    kind: int
    state: int
    size: int
    tag: str | None
    checked: float  # when the question was sent that its source last confirmed it to
    identity: bytes | None  # of the credentials that asked; None for a copy from version 0.1
    id: int = 0
    path: str = ""

    @property
    def version(self) -> Version:
        return Version(self.tag, self.size)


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
                self.verify()
        except BaseException as error:
            self.close()
            if isinstance(error, FileNotFoundError):
                raise CorruptEntryError(str(error)) from None
            if isinstance(error, OSError):
                raise StoreUnavailableError(str(error)) from None
            raise

    def verify(self) -> None:
        """Raise `CorruptEntryError` if anything but the cache has changed the file."""
        if _is_sealed(os.fstat(self.fd), self.entry):
            return
        if self._map >= 0:
            try:
                fcntl.flock(self._map, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return  # Another is in the middle of `_changing` it, and has looked first.
            try:
                if _is_sealed(os.fstat(self.fd), self.entry):
                    return
            finally:
                fcntl.flock(self._map, fcntl.LOCK_UN)
        raise CorruptEntryError(f"{self.entry.path} was changed behind the cache's back")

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
        if self._map >= 0:
            _write_at(self._map, first_block, [states])

    def read(self, start: int, stop: int) -> bytes:
        data = _read(self.fd, start, stop - start)
        self.verify()
        return data

    def read_into(self, start: int, view: memoryview) -> None:
        while view:
            try:
                count = os.preadv(self.fd, [view], start)
            except OSError as error:
                raise CorruptEntryError(str(error)) from None
            if not count:
                raise CorruptEntryError(f"{self.entry.path} was truncated")
            start, view = start + count, view[count:]
        self.verify()

    def write(self, start: int, buffers: Sequence[Buffer]) -> int:
        """Add bytes that follow on from the start of their block, and say where they end."""
        stop = start + sum(map(len, buffers))
        with self._changing():
            _write_at(self.fd, start, buffers)
        whole = blocks_in(stop) if stop == self.entry.size else stop // BLOCK
        self.mark(start // BLOCK, PRESENT * (whole - start // BLOCK))
        return stop

    def reserve(self, start: int, stop: int) -> None:
        """Take the space for absent blocks of a partial copy."""
        with self._changing():
            _allocate(self.fd, start, stop)
        self.mark(start // BLOCK, RESERVED * blocks_in(stop - start))

    def resize(self, size: int) -> None:
        """Cut a copy that is WRITING, or take the space for more of it."""
        with self._changing():
            os.ftruncate(self.fd, size)
            start, self.entry = self.entry.size, self.entry._replace(size=size)
            _allocate(self.fd, start, size)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self.verify()  # or sealing would hide the harm
        if is_shared := self._map >= 0:
            fcntl.flock(self._map, fcntl.LOCK_SH)
        try:
            yield
        except OSError as error:
            raise StoreUnavailableError(str(error)) from None
        finally:
            seal(self.fd)
            if is_shared:
                fcntl.flock(self._map, fcntl.LOCK_UN)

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


def is_intact(entry: Entry) -> bool:
    """Whether all that `entry` stands for is on the disk, as the cache left it."""
    with suppress(OSError):
        if entry.state == COMPLETE:
            return entry.kind == MISSING or _is_sealed(os.stat(entry.path), entry)
    return False


def _is_sealed(status: os.stat_result, entry: Entry) -> bool:
    return status.st_size == entry.size and not status.st_mtime_ns % 1_000_000_000


def seal(file: int | str) -> None:
    now = int(time.time())
    with suppress(OSError):  # It then counts as damaged.
        os.utime(file, (now, now))


def _allocate(fd: int, start: int, stop: int) -> None:
    """Take the space now, so that every process sees it gone from the disk's free space."""
    if stop > start and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, start, stop - start)


def _write_at(fd: int, offset: int, buffers: Iterable[Buffer]) -> None:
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


def create_whole(path: str, data: Buffer) -> None:
    """Make the file of a complete entry, without holding it open."""
    fd = os.open(path, _CREATE, 0o600)
    try:
        _write_at(fd, 0, [data])
        seal(fd)
    finally:
        os.close(fd)


def create_files(entry: Entry, head: Buffer, reserved: int) -> Copy:
    """Make the files of a new entry that starts with `head`, with space for `reserved` bytes."""
    copy = Copy(entry, _CREATE)
    try:
        _write_at(copy.fd, 0, [head])
        if len(head) < entry.size:
            os.ftruncate(copy.fd, entry.size)
            _allocate(copy.fd, len(head), reserved)
        if entry.state == PARTIAL:
            rest = RESERVED if reserved == entry.size else ABSENT
            copy.mark(0, (PRESENT * (len(head) // BLOCK)).ljust(blocks_in(entry.size), rest))
        seal(copy.fd)
    except BaseException:
        copy.close()
        delete_if_unused(entry.path)
        raise
    return copy


@contextmanager
def lock_if_unused(path: str) -> Iterator[bool]:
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


def delete_if_unused(path: str) -> bool:
    with lock_if_unused(path) as unused:
        if unused:
            for name in (path, f"{path}.old", f"{path}.map"):
                with suppress(FileNotFoundError):
                    os.unlink(name)
    return unused
