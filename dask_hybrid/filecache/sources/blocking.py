"""Sources whose calls block, and so run in threads: mounted filesystems, and all the rest."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from fsspec import AbstractFileSystem

from dask_hybrid.filecache.sources.base import PIECE, Reply, Source, Version
from dask_hybrid.storage.errors import ObjectChangedError
from dask_hybrid.storage.versions import file_version, open_file, version_of_open_file

T = TypeVar("T")

# What filesystems call a version in `info`, and failing that, a time of modification.
_TAGS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "hex", "CRC")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modified", "modify")


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    # The loop's default pool has too few threads for calls that only wait.
    return ThreadPoolExecutor(256, thread_name_prefix="ssdcache")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(_threads(os.getpid()).submit(function, *args))


class MountSource(Source):
    """A path on this node, usually of a network filesystem."""

    interruptible = False

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, "file")

    async def version(self, path: str) -> Version:
        return await in_thread(file_version, path)

    async def get(self, path: str, span: tuple[int, int] | None) -> Reply:
        file, version = await in_thread(open_file, path)
        at, stop = span or (0, version.size or 0)
        stop = min(stop, version.size or 0)

        def read() -> bytes:
            nonlocal at
            data = os.pread(file.fileno(), max(0, min(PIECE, stop - at)), at)
            # Unlike an object in a store, a file can be rewritten under its reader.
            if version_of_open_file(file.fileno()) != version:
                raise ObjectChangedError
            at += len(data)
            return data

        async def next_piece() -> bytes:
            return await in_thread(read) if at < stop else b""

        return Reply(version, span and (at, stop), next_piece, file.close)

    def retry_after(self, error: Exception) -> float | None:
        if type(error) is OSError and error.errno in (errno.ESTALE, errno.EIO):
            return 0
        return super().retry_after(error)


class AnySource(Source):
    """Any other filesystem. Its replies carry no version, so that is asked for around each."""

    interruptible = False

    def __init__(self, fs: AbstractFileSystem) -> None:
        super().__init__(fs, fs)

    async def version(self, path: str) -> Version:
        return await in_thread(self._version, path)

    async def get(self, path: str, span: tuple[int, int] | None) -> Reply:
        version = await self.version(path)
        if span is None or version.tag is None or version.size is None:
            file = await in_thread(self.fs.open, path, "rb")

            def read() -> bytes:
                data = file.read(PIECE)
                if not data and version.tag and self._version(path) != version:
                    raise ObjectChangedError
                return data

            return Reply(version, None, lambda: in_thread(read), file.close)

        start, stop = span[0], min(span[1], version.size)
        pieces = [await in_thread(self._range, path, start, stop, version)]

        async def only_piece() -> bytes:
            return pieces.pop() if pieces else b""

        return Reply(version, (start, stop), only_piece, pieces.clear)

    def _range(self, path: str, start: int, stop: int, version: Version) -> bytes:
        data = self.fs.cat_file(path, start=start, end=stop) if start < stop else b""
        if self._version(path) != version:
            raise ObjectChangedError
        return data

    def _version(self, path: str) -> Version:
        self.fs.invalidate_cache(path)
        self.fs.invalidate_cache(self.fs._parent(path))
        return self.listed_version(self.fs.info(path))

    def listed_version(self, info: dict[str, Any]) -> Version:
        if info.get("type") == "directory":
            return Version(None, None)
        names = [*_TAGS, *_TIMES]
        if "memory" in self.fs.protocol:  # There, each write creates the file anew.
            names.append("created")
        stamps = [f"{name}={info[name]}" for name in names if info.get(name)]
        return Version(",".join(stamps) or None, info.get("size"))
