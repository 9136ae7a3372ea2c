"""One copy on the disk.

Its file holds the object's bytes at their own offsets. While it is partial, a second file,
``<name>.map``, has one byte for each block. Whoever has a copy open holds a shared ``flock`` on
it, and it is deleted only under an exclusive one.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from dask_hybrid.storage.errors import CorruptEntryError, StoreUnavailableError
from dask_hybrid.storage.schema import PARTIAL

BLOCK = 128 * 1024

# States of a block. RESERVED has its room in the books and on the disk, but not its bytes.
ABSENT, RESERVED, PRESENT = b"\0", b"\1", b"\2"

Buffer = bytes | bytearray | memoryview


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


class Entry(NamedTuple):
    """A row of the index. An id is never used twice, so its file only ever holds one version."""

    id: int
    path: str
    state: int
    size: int
    tag: str | None
    checked: float


class Copy:
    """An entry that is open, and so safe from eviction."""

    __slots__ = ("_map", "_pid", "entry", "fd")

    def __init__(self, entry: Entry, *, write: bool = False) -> None:
        self.entry = entry
        self.fd = self._map = -1
        self._pid = os.getpid()
        mode = os.O_RDWR if write else os.O_RDONLY
        try:
            if entry.state == PARTIAL:
                self._map = os.open(f"{entry.path}.map", mode)
            self.fd = os.open(entry.path, mode)
            fcntl.flock(self.fd, fcntl.LOCK_SH)
            self.check()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                kind = (
                    CorruptEntryError
                    if isinstance(error, FileNotFoundError)
                    else StoreUnavailableError
                )
                raise kind(str(error)) from None
            raise

    def check(self) -> None:
        if os.fstat(self.fd).st_size != self.entry.size:
            raise CorruptEntryError(f"{self.entry.path} was truncated")

    def states(self, first: int, stop: int) -> bytes:
        """The state of each block from `first` up to `stop`."""
        if self._map < 0:
            return PRESENT * (stop - first)
        return _read(self._map, first, stop - first)

    def has(self, start: int, stop: int) -> bool:
        """Whether these bytes are on the disk."""
        if self._map < 0:
            return True
        states = self.states(start // BLOCK, blocks_in(stop))
        return states.count(PRESENT) == len(states)

    def mark(self, first: int, states: bytes) -> None:
        write(self._map, first, [states])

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


def write(fd: int, offset: int, buffers: Iterable[Buffer]) -> None:
    try:
        for buffer in buffers:
            view = memoryview(buffer)
            while view:
                count = os.pwrite(fd, view, offset)
                offset, view = offset + count, view[count:]
    except OSError as error:
        raise StoreUnavailableError(str(error)) from None


def create(path: str, length: int, data: Buffer = b"") -> None:
    """Make a file of `length` bytes that starts with `data`."""
    # What is there already was left by a process that died before its entry was committed.
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        write(fd, 0, [data])
        if length > len(data):
            os.ftruncate(fd, length)
    except BaseException:
        os.unlink(path)
        raise
    finally:
        os.close(fd)


def allocate(fd: int, start: int, stop: int) -> None:
    """Take the room now, so that every process sees it gone from the disk's free space."""
    if stop > start and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, start, stop - start)


def hide(path: str) -> None:
    """Keep a copy that is in use from being opened again by those who remember its name."""
    with suppress(FileNotFoundError):
        os.rename(path, f"{path}.old")


def idle(path: str, *, delete: bool = False) -> bool:
    """Whether nobody has the copy open; if so, and with `delete`, delete it."""
    with ExitStack() as stack:
        for found in (path, f"{path}.old"):
            try:
                fd = os.open(found, os.O_RDONLY)
                stack.callback(os.close, fd)
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except FileNotFoundError:
                continue
            except BlockingIOError:
                return False
        for name in (found, f"{path}.map") if delete else ():
            with suppress(FileNotFoundError):
                os.unlink(name)
    return True
