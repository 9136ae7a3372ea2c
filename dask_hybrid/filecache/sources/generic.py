"""The sources whose calls block: a mounted filesystem, FTP, an archive, and any other.

But for the first, their replies carry no version, and their files may share one position or one
connection. So an object is read as one stream, with its version asked for before and after, and
only a filesystem that is known to allow it reads several objects at once.
"""

from __future__ import annotations

import errno
import ftplib
import os
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import IO, Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop, sync

from dask_hybrid.core.storage.versions import Version, file_version, open_file, version_of_open_file
from dask_hybrid.filecache.sources.base import (
    PIECE,
    SETTLING_TIME,
    TAG_FIELDS,
    TIME_FIELDS,
    FileSource,
    ObjectChangedError,
    Reply,
    Span,
    class_names,
    in_thread,
    info_tag,
    reconnected,
    thread_pool,
)

T = TypeVar("T")

_IN_ONE_CALL = 8 << 20  # bytes up to which `cat_file` is used, which is often one request
_THREAD_SAFE = frozenset(
    {"ArrowFSWrapper", "HfFileSystem", "LocalFileSystem", "MemoryFileSystem", "WebHDFS"}
    | {"SSDCacheFileSystem"}
)


class MountSource(FileSource):
    """A path on this node, usually of a network filesystem."""

    interruptible = is_remote = False

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, "file")

    async def version(self, path: str) -> Version:
        return await in_thread(file_version, path)

    async def get(self, path: str, span: Span | None) -> Reply:
        file, version = await in_thread(open_file, path)
        assert version.size is not None
        at, stop = span or (0, version.size)
        stop = min(stop, version.size)

        def read() -> bytes:
            nonlocal at
            data = os.pread(file.fileno(), min(PIECE, stop - at), at)
            # Unlike an object in a store, a file can be rewritten under its reader.
            if version_of_open_file(file.fileno()) != version:
                raise ObjectChangedError
            at += len(data)
            return data

        async def next_piece() -> bytes:
            return await in_thread(read) if at < stop else b""

        return Reply(version, span and Span(at, stop), next_piece, file.close)

    def retry_after(self, error: Exception) -> float | None:
        if type(error) is OSError and error.errno in (errno.ESTALE, errno.EIO):
            return 0
        return super().retry_after(error)


class GenericSource(FileSource):
    """Any filesystem, through its `info`, `cat_file` and `open`."""

    interruptible = has_ranges = False
    # The filesystem may itself read through ssdcache, which must then find a connection free.
    shares_connections = False

    def __init__(self, fs: AbstractFileSystem) -> None:
        # Version 0.1 read these in parallel and stored wrong bytes, with `fs` alone as namespace.
        super().__init__(fs, ["stream", fs])
        self.reusable = fs.cachable
        if not _is_thread_safe(fs):
            self.max_connections, self.lock = 1, threading.RLock()

    async def version(self, path: str) -> Version:
        return await in_thread(self._locked, self._version, path)

    async def get(self, path: str, span: Span | None) -> Reply:
        return await in_thread(self._locked, self._get, path)

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        if info.get("type") == "directory":
            return Version(None, None)
        if "MemoryFileSystem" in class_names(self.fs):  # A write in place moves none of its times.
            file = self.fs.store.get(info.get("name"))
            tag = file and f"created={info.get('created')},crc={zlib.crc32(file.getvalue())}"
            return Version(tag, info.get("size"))
        trusted = any(map(info.get, TAG_FIELDS)) or any(
            map(_is_settled, map(info.get, TIME_FIELDS))
        )
        return Version(info_tag(info) if trusted else None, info.get("size"))

    def forget_listings(self) -> None:
        for fs in _layers(self.fs):
            fs.invalidate_cache()

    def _locked(self, function: Callable[..., T], *args: Any) -> T:
        with self.lock:
            return function(*args)

    def _version(self, path: str) -> Version:
        self.forget_listings()
        return self.listed_version(self.fs.info(path))

    def _get(self, path: str) -> Reply:
        version = self._version(path)
        if version.size is None or version.size > _IN_ONE_CALL:
            return self._stream(path, version, _pieces(self.fs.open(path, "rb")))
        data = bytes(self.fs.cat_file(path))
        self._check_unchanged(path, version)
        return Reply(version._replace(size=len(data)), None, arrived=data)

    def _stream(self, path: str, version: Version, pieces: Generator[bytes, None, None]) -> Reply:
        def read() -> bytes:
            if not (data := next(pieces, b"")):
                self._check_unchanged(path, version)
            return data

        def close() -> None:
            thread_pool("close", 4, os.getpid()).submit(self._locked, pieces.close)

        # Without a tag, nothing says that the size is that of the bytes to come.
        announced = version if version.tag else Version(None, None)
        return Reply(announced, None, lambda: in_thread(self._locked, read), close)

    def _check_unchanged(self, path: str, version: Version) -> None:
        if version.tag and self._version(path) != version:
            raise ObjectChangedError


class FTPSource(GenericSource):
    """One transfer for each object.

    fsspec's FTP files abort a transfer after every block, and its `info` lists the whole folder.
    """

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs)
        # Connections of its own, as that of `fs` may be asked for a listing during a transfer.
        self._idle: list[AbstractFileSystem] = []

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        return super().listed_version({name: info.get(name) for name in ("type", "size", "modify")})

    def retry_after(self, error: Exception) -> float | None:
        # An idle connection that the server has closed gives either.
        return 0 if isinstance(error, ftplib.error_temp | EOFError) else super().retry_after(error)

    def _version(self, path: str) -> Version:
        info: dict[str, Any] = {}
        # A server may lack these commands. If it lacks the file, the transfer says so.
        with self._connection() as ftp, suppress(ftplib.error_perm):
            info["size"] = ftp.size(path)
            info["modify"] = ftp.voidcmd(f"MDTM {path}").split()[1]
        return self.listed_version(info)

    def _get(self, path: str) -> Reply:
        version = self._version(path)
        return self._stream(path, version, self._retrieve(path, exists=version.size is not None))

    def _retrieve(self, path: str, exists: bool) -> Generator[bytes, None, None]:
        with self._connection() as ftp:
            try:
                socket = ftp.transfercmd(f"RETR {path}")
            except ftplib.error_perm as error:
                raise OSError(errno.EACCES if exists else errno.ENOENT, str(error), path) from error
            with socket, socket.makefile("rb") as body:
                while piece := body.read(PIECE):
                    yield piece
                if hasattr(socket, "unwrap"):  # TLS
                    socket.unwrap()
            ftp.voidresp()

    @contextmanager
    def _connection(self) -> Iterator[ftplib.FTP]:
        """A connection that nobody else uses. After a failure, it is not used again."""
        if self._idle:
            fs = self._idle.pop()
        else:
            fs = reconnected(self.fs, skip_instance_cache=True)
            fs.ftp.voidcmd("TYPE I")
        yield fs.ftp
        self._idle.append(fs)


class ArchiveSource(GenericSource):
    """The members of the tar or zip file at `path` in the source `container`.

    A member's header may stay the same when its bytes change, so the archive's version is part of
    the member's. When the archive has changed, it is opened again.
    """

    def __init__(self, fs: AbstractFileSystem, container: FileSource, path: str) -> None:
        super().__init__(fs)
        self._container, self._path = container, path
        self._first_fs = fs  # Sources are found by its id, which must not be reissued.
        self._opened_version = self._archive_version()
        self.reusable = self._opened_version.tag is not None
        self.max_connections, self.lock = 1, threading.RLock()

    def forget_listings(self) -> None:
        if (version := self._archive_version()) != self._opened_version:
            self.fs, self._opened_version = reconnected(self.fs), version

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        if info.get("CRC"):
            return super().listed_version(info)
        archive = self._opened_version.text
        return Version(archive and f"{archive},{info_tag(info)}", info.get("size"))

    def _archive_version(self) -> Version:
        return sync(get_loop(), self._container.version, self._path)


def is_archive_by_url(fs: AbstractFileSystem) -> bool:
    """Whether `fs` reads a tar or zip file that it can open again."""
    if "AbstractArchiveFileSystem" not in class_names(fs) or not hasattr(fs, "of"):
        return False
    given = fs.storage_args[0] if fs.storage_args else fs.storage_options.get("fo")
    return isinstance(given, str | os.PathLike) and fs.of.mode == "rb"


def _pieces(file: IO[bytes]) -> Generator[bytes, None, None]:
    with file:
        while piece := file.read(PIECE):
            yield piece


def _layers(fs: AbstractFileSystem) -> list[AbstractFileSystem]:
    """`fs`, and the filesystems to which it hands its calls."""
    names = class_names(fs)
    if "ReferenceFileSystem" in names:
        inner = list(fs.fss.values())
    elif "DirFileSystem" in names:
        inner = [fs.fs]
    else:
        inner = [fs.sync_fs] if "AsyncFileSystemWrapper" in names else []
    return [fs, *(layer for each in inner for layer in _layers(each))]


def _is_thread_safe(fs: AbstractFileSystem) -> bool:
    return all(
        layer.async_impl or not class_names(layer).isdisjoint(_THREAD_SAFE) for layer in _layers(fs)
    )


def _is_settled(modified: Any) -> bool:
    """Whether a time of modification is so long past that a further write would move it."""
    if isinstance(modified, str):
        with suppress(ValueError):
            # FTP leaves out the "T" of ISO 8601.
            text = f"{modified[:8]}T{modified[8:]}" if modified[:14].isdecimal() else modified
            modified = datetime.fromisoformat(text)
    if isinstance(modified, datetime):
        modified = modified.replace(tzinfo=modified.tzinfo or UTC).timestamp()
    return isinstance(modified, int | float) and 0 < modified < time.time() - SETTLING_TIME
