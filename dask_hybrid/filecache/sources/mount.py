"""A path on this node, usually of a network filesystem."""

from __future__ import annotations

import errno
import os

from fsspec import AbstractFileSystem

from dask_hybrid.core.storage.versions import Version, file_version, open_file, version_of_open_file
from dask_hybrid.filecache.sources.base import (
    PIECE,
    FileSource,
    ObjectChangedError,
    Reply,
    Span,
    in_thread,
)


class MountSource(FileSource):
    interruptible = False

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
