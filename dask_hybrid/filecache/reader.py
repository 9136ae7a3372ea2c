"""Reading one version of an object: from its copy, or from its source where that fails.

Every read of the filesystem has a `Reader`. The file objects and local paths that the filesystem
hands out are made of one.
"""

from __future__ import annotations

import errno
import io
import operator
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from fsspec import AbstractFileSystem

from dask_hybrid.core.display import warn_once
from dask_hybrid.core.storage import (
    CacheFullError,
    CorruptEntryError,
    StoreUnavailableError,
    logger,
)
from dask_hybrid.core.storage.copies import BLOCK, COMPLETE, Copy, Entry
from dask_hybrid.core.storage.index import CONSUMED, HIT, MISS
from dask_hybrid.core.storage.versions import Version, file_version
from dask_hybrid.filecache import freshness, offline
from dask_hybrid.filecache.downloader import SHORTEST_REQUEST, OpenObject, get_downloader
from dask_hybrid.filecache.settings import RemoteFile, temporary_folder
from dask_hybrid.filecache.sources.base import ObjectChangedError, Span, is_strong
from dask_hybrid.filecache.transfer import READ, READ_AHEAD, Priority

_FURTHEST_AHEAD = 64 << 20
_LARGEST_BUFFER = 16 << 20  # read ahead into memory, where there is no copy
_CHUNK = 8 << 20
_GLANCE = 512 << 10  # A read of less, such as a header or a footer, leaves the file yet to be read.
_FOOTER = 64 << 10
_SEQUENTIAL = 3  # adjacent reads; a buffered file makes two out of one
_REOPENINGS = 3
_AT_HAND = 1 << 20  # bytes that take less time to read than to pass to a thread and back

_BUFFER = 32 * 1024
_LONGEST_NAME = 255  # bytes
_REMEDY = "For a real file, use `with fs.local_path(url) as path`, or fsspec.open_local."


def read_at_hand(remote: RemoteFile) -> bytes | None:
    """All of a small object, if that needs no request. It is quick enough for an event loop."""
    if not (copy := freshness.trusted_copy(remote, _AT_HAND)):
        return None
    with closing(copy), suppress(CorruptEntryError):
        data = copy.read(0, copy.entry.size)
        remote.store.index.record_read(remote.key, HIT | CONSUMED)
        remote.store.index.apply_backlog()
        return data
    return None


def _mounted_copy(remote: RemoteFile) -> Copy | None:
    """Open the copy of a mounted file if it is current, without a trip to the event loop."""
    if remote.source.is_remote or not (entry := remote.stored_entry()):
        return None
    entry = entry._replace(checked=time.time(), identity=remote.source.identity)
    with suppress(OSError):
        if file_version(remote.path).matches(entry.version):
            freshness.record_own_check(remote, entry)
            return remote.store.open(entry)
    return None


class Reader:
    """One open object. Not for several threads at once.

    If the object turns out to have changed, the reader moves to the new version as long as that
    agrees with all that its user has learnt. Otherwise it raises `ObjectChangedError`.

    Parameters
    ----------
    locate, path
        The object is ``locate(path)``. That is called anew for each request, since this may by
        then be a forked child, which needs its own connections.
    """

    #: Whether its user has learnt anything of this version.
    committed = False
    _missed = False
    _served = _last_stop = 0
    _streak = _streak_start = _requested_until = 0
    _buffer_start, _buffer = 0, b""

    def __init__(self, locate: Callable[[str], RemoteFile], path: str) -> None:
        self._locate = locate
        self.remote = remote = locate(path)
        #: Checksums of what was read outside the copy. None: some of that is no longer known.
        self._checksums: dict[Span, int] | None = {}
        remote.settings.store.index.apply_backlog()
        if copy := freshness.trusted_copy(remote) or _mounted_copy(remote) or offline.copy(remote):
            self._object = OpenObject.of(copy)
        else:
            self._adopt(self._open(whole=False))

    @property
    def version(self) -> Version:
        return self._object.entry.version

    @property
    def size(self) -> int:
        self.committed = True
        return self._object.entry.size

    def read(self, start: int | None, stop: int | None) -> bytes:
        """The bytes of ``[start:stop]``."""
        reopenings = 0
        while True:
            first, last, _ = slice(start, stop).indices(self._object.entry.size)
            try:
                data = self._read(first, last) if first < last else b""
            except ObjectChangedError as change:
                self._reopen(change, reopenings := reopenings + 1)
            else:
                self._count(first, len(data))
                return data

    def read_into(self, start: int, view: memoryview) -> int:
        copy, count = self._object.copy, min(len(view), self._object.entry.size - start)
        if copy and count > 0 and copy.entry.state == COMPLETE:
            with suppress(CorruptEntryError):  # `read` deals with that.
                copy.read_into(start, view[:count])
                self._count(start, count)
                return count
        data = self.read(start, start + len(view))
        view[: len(data)] = data
        return len(data)

    def chunks(self) -> Iterator[bytes]:
        """All of the object, a few megabytes at a time."""
        at = 0
        while data := self.read(at, at + _CHUNK):
            yield data
            at += len(data)

    def complete_copy(self) -> Entry:
        """Bring all of the object into the cache, or raise `StoreUnavailableError`."""
        reopenings = 0
        while copy := self._object.copy:
            try:
                self._fill(copy, 0, copy.entry.size)
            except ObjectChangedError as change:
                self._reopen(change, reopenings := reopenings + 1)
            else:
                self._served = copy.entry.size
                return copy.entry
        raise self._object.problem or StoreUnavailableError("it could not be stored")

    def close(self) -> None:
        self._object.close()
        flags = MISS if self._missed else HIT
        if self._served >= min(self._object.entry.size // 2, _GLANCE):
            flags |= CONSUMED
        self.remote.settings.store.index.record_read(self.remote.key, flags)

    def _open(self, whole: bool) -> OpenObject:
        downloader, since = get_downloader(), time.time()
        found = downloader.run(downloader.open(self._locate(self.remote.path), since, whole))
        self._missed |= found.fetched
        return found

    def _adopt(self, found: OpenObject) -> None:
        self._object = found
        self._buffer_start, self._buffer = 0, found.head
        self._checksums = {Span(0, len(found.head)): zlib.crc32(found.head)}

    def _reopen(self, change: ObjectChangedError, attempt: int) -> None:
        """Move to the version that the source has now, or raise."""
        error = ObjectChangedError(f"{self.remote.path} changed")
        if not change.same_size:
            self.remote.store.doubt([self.remote.key])
        if attempt > _REOPENINGS or (self.committed and not change.same_size):
            raise error from None
        # Where only the tag differs, ranges may be coming from mirrors that each have their own.
        found = self._open(whole=change.same_size)
        if self.committed and not self._agrees_with(found):
            found.close()
            raise error from None
        self._object.close()
        self._adopt(found)

    def _agrees_with(self, whole: OpenObject) -> bool:
        """Whether `whole` has all the bytes that this reader may have returned."""
        if is_strong(self.version) and self.version == whole.entry.version:
            return True
        checksums = self._known_checksums()
        if checksums is None or whole.entry.size != self._object.entry.size:
            return False
        return all(zlib.crc32(whole.read(*span)) == crc for span, crc in checksums.items())

    def _known_checksums(self) -> dict[Span, int] | None:
        """Checksums of every byte that this reader has had; None if some have been lost."""
        copy, size = self._object.copy, self._object.entry.size
        if not copy or self._checksums is None:
            return self._checksums
        blocks = (Span(at, min(at + BLOCK, size)) for at in range(0, size, BLOCK))
        try:
            stored = {span: zlib.crc32(copy.read(*span)) for span in blocks if copy.has(*span)}
        except CorruptEntryError:
            return None
        return stored | self._checksums

    def _count(self, start: int, count: int) -> None:
        self.committed = True
        if start != self._last_stop and start + count < self._object.entry.size - _FOOTER:
            self._served += _GLANCE  # It has picked something out, such as a column.
        self._served, self._last_stop = self._served + count, start + count

    def _read(self, start: int, stop: int) -> bytes:
        copy = self._object.copy
        if copy and copy.entry.state == COMPLETE:
            try:
                return copy.read(start, stop)
            except CorruptEntryError as problem:
                self._give_up_copy(copy, problem)
                copy = None
        if self._object.spooled:
            return self._object.read(start, stop)
        ahead = self._predict_ahead(start, stop)
        offset = start - self._buffer_start
        if offset >= 0 and offset + stop - start <= len(self._buffer):
            return self._buffer[offset : offset + stop - start]
        if copy:
            try:
                if ahead:
                    self._read_ahead(copy, stop, ahead)
                self._fill(copy, start, stop)
                return copy.read(start, stop)
            except CacheFullError:
                pass
            except StoreUnavailableError as problem:
                self._give_up_copy(copy, problem)
        return self._read_through(start, stop, ahead)

    def _give_up_copy(self, copy: Copy, problem: StoreUnavailableError) -> None:
        self.remote.store.warn_of_bypass(problem)
        if self.committed:
            self._checksums = self._known_checksums()
        copy.close()
        self._object = self._object._replace(copy=None, problem=problem)
        if isinstance(problem, CorruptEntryError):
            self.remote.store.remove(copy.entry)

    def _fill(self, copy: Copy, start: int, stop: int) -> None:
        if copy.has(start, stop):
            return
        self._missed = True
        downloader, span = get_downloader(), Span(start, stop)
        try:
            downloader.run(
                downloader.fill(self._locate(self.remote.path), copy.entry, span, Priority(READ))
            )
        except StoreUnavailableError:
            if not copy.has(start, stop):  # Another process may have completed it meanwhile.
                raise

    def _predict_ahead(self, start: int, stop: int) -> int:
        """How far beyond this read the next ones are likely to go."""
        if start != self._last_stop:
            self._streak, self._streak_start, self._requested_until = 0, start, 0
        self._streak += 1
        if self._streak < _SEQUENTIAL:
            return 0
        max_size = self.remote.settings.budget.max_size
        limit = min(_FURTHEST_AHEAD, max_size // 4) if max_size else _FURTHEST_AHEAD
        return min(max(stop - self._streak_start, SHORTEST_REQUEST), limit)

    def _read_ahead(self, copy: Copy, start: int, count: int) -> None:
        if self._requested_until - start > count // 2:
            return
        span = Span(max(start, self._requested_until), min(start + count, copy.entry.size))
        self._requested_until = span.stop
        if span.start < span.stop and not copy.has(*span):
            self._missed = True
            downloader, remote, entry = get_downloader(), self._locate(self.remote.path), copy.entry

            async def fill() -> None:
                with suppress(Exception):  # The read that gets there will meet it again.
                    await downloader.fill(remote, entry, span, Priority(READ_AHEAD))

            downloader.loop.call_soon_threadsafe(lambda: downloader.spawn(fill()))

    def _read_through(self, start: int, stop: int, ahead: int) -> bytes:
        self._missed = True
        known = self._buffer[start - self._buffer_start :] if self._buffer_start <= start else b""
        start += len(known)
        end = max(stop + min(ahead, _LARGEST_BUFFER), start + BLOCK)
        span, downloader = Span(start, min(end, self._object.entry.size)), get_downloader()
        data = downloader.run(
            downloader.read_through(self._locate(self.remote.path), self.version, span)
        )
        if self._checksums is not None:
            self._checksums[span] = zlib.crc32(data)
        self._buffer_start, self._buffer = stop, data[stop - start :]
        return known + data[: stop - start]


class _RawFile(io.RawIOBase):
    mode = "rb"

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def fileno(self) -> int:
        raise io.UnsupportedOperation(f"This file has no fileno. {_REMEDY}")

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = operator.index(offset)
        if whence != os.SEEK_SET:
            position += self._position if whence == os.SEEK_CUR else self.reader.size
        if position < 0:
            # As a real file does: zipfile and others probe the ends of short files this way.
            raise OSError(errno.EINVAL, "Seek before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        data = self.reader.read(self._position, None)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if len(view) <= _BUFFER:  # Filling the buffer must not wait for a further block.
            view = view[: BLOCK - self._position % BLOCK]
        count = self.reader.read_into(self._position, view)
        self._position += count
        return count

    def close(self) -> None:
        if not self.closed:
            super().close()
            self.reader.close()


class CachedFile(io.BufferedReader):
    """One version of an object, open for reading. It pickles as its URL and position."""

    #: Set for the files of ``open_local``; called before the first of them is copied whole.
    on_name: Callable[[], None] | None = None

    def __init__(self, fs: AbstractFileSystem, reader: Reader) -> None:
        self.fs, self.path = fs, reader.remote.path
        self._reader = reader
        super().__init__(_RawFile(reader), _BUFFER)

    @property
    def size(self) -> int:
        return self._reader.size

    @property
    def full_name(self) -> str:
        return self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        # ``open_local`` has no other way to ask for a local path. But gzip, pandas and others look
        # at any file's name, and that must not copy a whole object.
        if self.on_name is None:
            raise AttributeError(f"This file has no local name. {_REMEDY}")
        self.on_name()
        with ExitStack() as stack:
            path = local_file(self._reader, stack)
            stack.pop_all()  # Nothing tells when its user has done with it.
        return path

    def __repr__(self) -> str:
        return f"<CachedFile {self.full_name}>"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        version = tuple(self._reader.version) if self._reader.committed else None
        return _reopen, (self.fs, self.path, self.tell(), version)

    def __reduce__(self) -> tuple:
        return self.__reduce_ex__(None)


def _reopen(
    fs: AbstractFileSystem, path: str, position: int, version: tuple[str | None, int] | None
) -> CachedFile:
    file = fs.open(path)
    if version and _differs(file._reader.version, Version(*version)):
        file.close()
        remote = file._reader.remote
        remote.store.doubt([remote.key])  # It may be this node's copy that is behind.
        file = fs.open(path)
        if _differs(file._reader.version, Version(*version)):
            file.close()
            raise ObjectChangedError(f"{path} has changed")
    file._reader.committed = version is not None
    file.seek(position)
    return file


def _differs(now: Version, then: Version) -> bool:
    # An object that had only just been written gets its tag later.
    return now.size != then.size or then.tag not in (None, now.tag)


def local_file(reader: Reader, stack: ExitStack) -> str:
    """A path to the reader's object: its copy if it can be, and else a temporary file.

    It lasts until `stack` is closed, or as long as this process.
    """
    store, name = reader.remote.store, _local_name(reader.remote)
    try:
        entry = reader.complete_copy()
        path = store.pin(entry, name)
        stack.callback(store.unpin, entry)
        return path
    except CacheFullError:
        warn_once(
            logger,
            f"The cache in {store.directory} is full of files that are in use, so further local "
            f"paths are copies in {tempfile.gettempdir()}. A path from open_local stays until its "
            "process exits. To release each sooner, use `with fs.local_path(url) as path`; to hold "
            "more, raise max_size.",
        )
    except StoreUnavailableError as problem:
        store.warn_of_bypass(problem)
    folder = tempfile.mkdtemp(dir=temporary_folder(os.getpid()))
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    with open(path := os.path.join(folder, name), "wb") as file:
        file.writelines(reader.chunks())
    return path


def _local_name(remote: RemoteFile) -> str:
    """The object's own name, as many readers go by it. A URL's secrets stay off the disk."""
    path = remote.path
    if "://" in path:
        path = path.partition("?")[0].partition("#")[0].partition("://")[2].partition("/")[2]
    name = os.path.basename(path.rstrip("/"))
    return os.fsdecode(os.fsencode(name)[-_LONGEST_NAME:]) if name.strip(".") else "file"
