"""FTP, with one transfer for each object.

fsspec's FTP files abort a transfer after every block, and its `info` lists the whole folder.
"""

from __future__ import annotations

import errno
import ftplib
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from fsspec import AbstractFileSystem

from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.sources.base import PIECE, Reply, reconnected
from dask_hybrid.filecache.sources.generic import GenericSource


class FTPSource(GenericSource):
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
