"""The file objects that `open` returns."""

from __future__ import annotations

import atexit
import errno
import io
import operator
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.reader import Reader
from dask_hybrid.filecache.sources.base import PIECE, Version
from dask_hybrid.storage.entry import BLOCK
from dask_hybrid.storage.errors import ObjectChangedError, StoreUnavailableError

if TYPE_CHECKING:
    from dask_hybrid.filecache.filesystem import SSDCacheFileSystem

_BUFFER = 32 * 1024


class _Raw(io.RawIOBase):
    mode = "rb"

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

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

    def __init__(self, fs: SSDCacheFileSystem, path: str) -> None:
        self.fs, self.path = fs, path
        self._reader = Reader(fs._locate, path)
        super().__init__(_Raw(self._reader), _BUFFER)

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
            raise AttributeError("Only the files of fsspec.open_local have a local name.")
        self.on_name()
        try:
            return self._local_path()
        except ObjectChangedError:
            if self._reader.committed:
                raise
        freshness.invalidate(self.fs._locate(self.path).key)
        with CachedFile(self.fs, self.path) as fresh:
            return fresh._local_path()

    def __repr__(self) -> str:
        return f"<CachedFile {self.full_name}>"

    def __reduce_ex__(self, protocol: Any) -> tuple:
        version = tuple(self._reader.found.version) if self._reader.committed else None
        return _reopen, (self.fs, self.path, self.tell(), version)

    def __reduce__(self) -> tuple:
        return self.__reduce_ex__(None)

    def _local_path(self) -> str:
        store = self.fs._locate(self.path).settings.store
        # Many readers go by the extension. A query may hold a secret, so it stays off the disk.
        name = os.path.basename(self.path.partition("?")[0].partition("#")[0].rstrip("/"))
        name = name[-60:] if name.strip(".") and "@" not in name else "file"
        try:
            return store.hold(self._reader.complete_copy(), name)
        except StoreUnavailableError as problem:
            store.warn(problem)
        path = os.path.join(tempfile.mkdtemp(dir=_overflow(os.getpid())), name)
        with open(path, "wb") as file:
            while data := self._reader.read(file.tell(), file.tell() + 8 * PIECE):
                file.write(data)
        return path


def _reopen(
    fs: SSDCacheFileSystem, path: str, position: int, version: tuple[str | None, int] | None
) -> CachedFile:
    file = CachedFile(fs, path)
    if version and Version(*version) != file._reader.found.version:
        file.close()
        freshness.invalidate(fs._locate(path).key)  # It may be this node's copy that is behind.
        file = CachedFile(fs, path)
        if Version(*version) != file._reader.found.version:
            file.close()
            raise ObjectChangedError(f"{path} has changed since it was opened")
    file._reader.committed = version is not None
    file.seek(position)
    return file


@cache
def _overflow(pid: int) -> str:
    """A temporary folder, until this process exits, for local paths that the cache cannot hold."""
    path = tempfile.mkdtemp(prefix="ssdcache-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:
            shutil.rmtree(path, ignore_errors=True)

    return path


class PassingFile(io.BufferedIOBase):
    """The target's own file, open for writing. The copy is dropped whenever the write may land."""

    def __init__(self, file: Any, drop: Callable[[], None]) -> None:
        self._file, self._drop = file, drop

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_file"), name)

    def readable(self) -> bool:
        return self._file.readable()

    def writable(self) -> bool:
        return self._file.writable()

    def seekable(self) -> bool:
        return self._file.seekable()

    def read(self, size: int | None = -1) -> bytes:
        return self._file.read(size)

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(size)

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()

    def close(self) -> None:
        if not self.closed:
            try:
                self._file.__exit__(None, None, None)  # Unlike `close`, some commit only here.
            finally:
                self._drop()
                super().close()

    def commit(self) -> None:
        try:
            self._file.commit()
        finally:
            self._drop()
