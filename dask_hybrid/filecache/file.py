"""What the filesystem hands out for reading: file objects, and local paths."""

from __future__ import annotations

import errno
import io
import operator
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from dask_hybrid.core.storage.copies import BLOCK
from dask_hybrid.core.storage.errors import CacheFullError, StoreUnavailableError, warn_once
from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.reader import Reader
from dask_hybrid.filecache.settings import RemoteFile, temporary_folder
from dask_hybrid.filecache.sources.base import ObjectChangedError

_BUFFER = 32 * 1024
_LONGEST_NAME = 255  # bytes
_REMEDY = "For a real file, use `with fs.local_path(url) as path`, or fsspec.open_local."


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
        return local_file(self._reader).path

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


class LocalFile(NamedTuple):
    """A whole object under a local path. It lasts until `release`, or as long as this process."""

    path: str
    release: Callable[[], None]


def local_file(reader: Reader) -> LocalFile:
    """The reader's object as a local file: its copy if it can be, and else a temporary file."""
    store, name = reader.remote.store, _local_name(reader.remote)
    try:
        entry = reader.complete_copy()
        return LocalFile(store.pin(entry, name), partial(store.unpin, entry))
    except CacheFullError:
        warn_once(
            store.directory,
            "local paths",
            f"The cache in {store.directory} is full of files that are in use, so further local "
            f"paths are copies in {tempfile.gettempdir()}. A path from open_local stays until its "
            "process exits. To release each sooner, use `with fs.local_path(url) as path`; to hold "
            "more, raise max_size.",
        )
    except StoreUnavailableError as problem:
        store.warn_of_bypass(problem)
    folder = tempfile.mkdtemp(dir=temporary_folder(os.getpid()))
    local = LocalFile(os.path.join(folder, name), partial(shutil.rmtree, folder, True))
    try:
        with open(local.path, "wb") as file:
            file.writelines(reader.chunks())
    except BaseException:
        local.release()
        raise
    return local


def _local_name(remote: RemoteFile) -> str:
    """The object's own name, as many readers go by it. A URL's secrets stay off the disk."""
    path = remote.path
    if "://" in path:
        path = path.partition("?")[0].partition("#")[0].partition("://")[2].partition("/")[2]
    name = os.path.basename(path.rstrip("/"))
    return os.fsdecode(os.fsencode(name)[-_LONGEST_NAME:]) if name.strip(".") else "file"
