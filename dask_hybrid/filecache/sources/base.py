"""What the downloader needs from a source."""

from __future__ import annotations

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop

from dask_hybrid.storage.versions import Version

PIECE = 1 << 20  # the most that is taken from a body at once


class Reply(NamedTuple):
    """A body that is on its way, and the version that it belongs to."""

    version: Version
    span: tuple[int, int] | None  # the bytes that it holds; None if it is not a range, but all
    read: Callable[[], Awaitable[bytes]]  # the next piece, or nothing at the end
    close: Callable[[], object]


class CutOff(ConnectionError):
    """A body ended early, or was not the one asked for."""


class Source(ABC):
    """One filesystem. Its coroutines run on fsspec's event loop and make one attempt each."""

    #: Whether a request may be abandoned for being silent.
    interruptible = True

    def __init__(self, fs: AbstractFileSystem, namespace: Any) -> None:
        """`namespace` is whatever, beside its path, decides which object is meant."""
        self.fs = fs
        self.viewer = _digest(_describe(fs.storage_options))
        self._namespace = _digest(_describe(namespace))
        #: The size of the last object opened, as a guess at the next.
        self.typical_size = 0
        #: Whether the last object had to be taken in one request.
        self.all_or_nothing = False

    def key(self, path: str) -> bytes:
        """The object's name in the store: a hash, since URLs and options may hold secrets."""
        return _digest(path, self._namespace)

    @abstractmethod
    async def version(self, path: str) -> Version:
        """Ask afresh."""

    @abstractmethod
    async def get(self, path: str, span: tuple[int, int] | None) -> Reply:
        """Ask for a range, or for all. The reply may be all, or a range that ends sooner."""

    def listed_version(self, info: dict[str, Any]) -> Version:
        """The version in what the filesystem's `info` or `ls` says of an object."""
        return Version(info.get("ETag"), info.get("size"))

    def retry_after(self, error: Exception) -> float | None:
        """The least time to wait before another attempt; None if that would be futile."""
        return 0 if isinstance(error, TimeoutError | ConnectionError) else None


def on_shared_loop(fs: AbstractFileSystem, **changes: Any) -> AbstractFileSystem:
    """`fs` with these options changed, in a form that this process's shared loop can drive."""
    foreign = fs.async_impl and (fs._pid != os.getpid() or fs.loop is not get_loop())
    if not foreign and not changes:
        return fs
    options = {k: v for k, v in fs.storage_options.items() if k not in ("asynchronous", "loop")}
    return type(fs)(*fs.storage_args, **{**options, **changes})


def ranged(content_range: str) -> tuple[tuple[int, int], int | None]:
    """The span and the whole size in a Content-Range header."""
    if not (parts := re.fullmatch(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", content_range.strip())):
        raise CutOff(f"The server sent a bad Content-Range: {content_range!r}")
    return (int(parts[1]), int(parts[2]) + 1), None if parts[3] == "*" else int(parts[3])


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return repr(sorted((str(k), _describe(v)) for k, v in value.items()))
    if isinstance(value, list | tuple):
        return repr([_describe(item) for item in value])
    if isinstance(value, AbstractFileSystem):
        return _describe([type(value).__name__, value.storage_args, value.storage_options])
    return repr(value)


def _digest(text: str, salt: bytes = b"") -> bytes:
    data = text.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, salt=salt).digest()
