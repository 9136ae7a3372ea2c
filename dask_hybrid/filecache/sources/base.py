"""What the downloader needs from a source, and the helpers that sources share."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import os
import re
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar

from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop
from fsspec.core import OpenFile
from fsspec.utils import isfilelike

from dask_hybrid.core.storage.versions import Version

T = TypeVar("T")

PIECE = 1 << 20  # the most that is taken from a blocking body at once
# Starts the tag of a version that shows an object to be unchanged, but not byte for byte.
_WEAK = "weak:"
#: Seconds after which a time of modification in whole seconds is sure to move at the next write.
SETTLING_TIME = 2.0

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")
_RATE_LIMIT = re.compile(r";\s*r=0\s*;\s*t=(\d+)")  # nothing remains for this many seconds
_ADDRESS = re.compile(r"^<.* at 0x[0-9a-f]+")  # as in the default `repr`
_unique_names: dict[int, str] = {}  # by `id`, of objects that are alive

#: The options of every filesystem that have no bearing on which bytes a path has.
HARMLESS_OPTIONS = frozenset(
    {"asynchronous", "loop", "batch_size", "use_listings_cache", "listings_expiry_time"}
    | {"max_paths", "skip_instance_cache"}
)

# What filesystems call a version in `info`, and failing that, a time of modification.
TAG_FIELDS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "hex", "CRC")
TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "modified", "modify")


class Span(NamedTuple):
    """The bytes of an object from `start` up to `stop`."""

    start: int
    stop: int

    @property
    def header(self) -> str:
        return f"bytes={self.start}-{self.stop - 1}"


async def _nothing() -> bytes:
    return b""


class Reply(NamedTuple):
    """A body that is on its way, and the version that it belongs to."""

    version: Version
    span: Span | None  # the bytes that it holds; None if it is not a range, but all
    #: The next piece, or nothing at the end.
    read: Callable[[], Awaitable[bytes]] = _nothing
    close: Callable[[], object] = lambda: None
    #: Whether `read` can tell the body's end from a connection that was cut.
    shows_cuts: bool = True
    #: What has come with the reply, if that is all of the body. `read` then gives nothing.
    arrived: bytes | None = None


class IncompleteReplyError(ConnectionError):
    """A body ended early, or was not the one asked for."""


class ObjectChangedError(OSError):
    """The object is no longer the version that was opened.

    With `same_size`, it may be that only the tag differs, as between a server's mirrors.
    """

    def __init__(self, what: str = "The object changed", *, same_size: bool = False) -> None:
        super().__init__(errno.ESTALE, f"{what} while it was being read; open it again.")
        self.same_size = same_size

    def __reduce__(self) -> tuple:
        return OSError, self.args


class FileSource(ABC):
    """One filesystem. Its coroutines run on fsspec's event loop and make one attempt each.

    Parameters
    ----------
    fs
        The filesystem.
    namespace
        Whatever, beside its path, decides which object is meant.
    """

    #: Whether a request may be abandoned for being silent.
    interruptible = True
    #: Whether it can send a part of an object.
    has_ranges = True
    #: Whether it has `versions`.
    lists_versions = False
    #: Whether its ``find`` gives every file or fails, and never passes over a folder.
    lists_all = False
    #: Whether it stays current, and so may serve later openings of its URL.
    reusable = True
    #: The most requests that it can have in flight, if it has a limit.
    max_connections: int | None = None
    #: Whether its requests count against the process's limit, and not one of their own.
    shares_connections = True
    #: False where its paths are this node's own, so that asking is quick and needs no client.
    is_remote = True
    #: What shows that a copy has the `info_tag` which version 0.1 gave those from this source.
    former_tag: str | None = None
    #: Held during every blocking call to `fs`.
    lock: AbstractContextManager[Any] = nullcontext()

    def __init__(self, fs: AbstractFileSystem, namespace: Any) -> None:
        self.fs = fs
        #: A digest of all its options. Other credentials may be refused what these were shown.
        self.identity = _digest(_describe(fs.storage_options))
        self._namespace = _digest(_describe(namespace))
        #: The size of the last object opened, as a guess at the next.
        self.typical_size = 0
        #: Whether the last object had to be taken in one request.
        self.sent_whole = False
        #: Until when, by the monotonic clock, each host is taken to be down. See `offline`.
        self.down_until: dict[str, float] = {}

    def key(self, path: str) -> bytes:
        """The object's name in the store: a hash, since URLs and options may hold secrets."""
        return _digest(path, self._namespace)

    @abstractmethod
    async def version(self, path: str) -> Version:
        """Ask afresh."""

    @abstractmethod
    async def get(self, path: str, span: Span | None) -> Reply:
        """Ask for a range, or for all. The reply may be all, or a range that ends sooner."""

    async def get_more(self, path: str, span: Span) -> Reply:
        """`get` a further range of an object that has been opened."""
        return await self.get(path, span)

    async def is_current(self, path: str, version: Version) -> bool:
        """Whether the object still has this version of a stored copy."""
        if self.former_tag and self.former_tag in str(version.tag):
            self.forget_listings()
            info = await in_thread(self.fs.info, path)
            return version.matches(Version(info_tag(info), info.get("size")))
        return version.matches(await self.version(path))

    def listed_version(self, info: Mapping[str, Any]) -> Version:
        """The version in what the filesystem's `info` or `ls` says of an object."""
        return Version(None, info.get("size"))

    def listed_digest(self, method: str, info: Mapping[str, Any]) -> Any:
        """What the filesystem's own ``checksum`` or ``ukey`` would give, if `info` tells."""
        return None

    def quick_answer(self, method: str, path: str) -> bool | None:
        """What ``exists``, ``isfile`` or ``isdir`` would give, if there is a cheaper way to it."""
        return None

    def versions(self, paths: Sequence[str]) -> AsyncIterator[Mapping[str, Version]]:
        """The versions of whichever of `paths` can be had sooner from listings, page by page."""
        raise NotImplementedError

    def forget_listings(self) -> None:
        """Have `fs` answer its next questions afresh. It may block."""
        self.fs.invalidate_cache()

    def retry_after(self, error: Exception) -> float | None:
        """The least time to wait before another attempt; None if that would be futile."""
        return 0 if isinstance(error, TimeoutError | ConnectionError) else None


def etag_version(etag: str | None, size: int | None) -> Version:
    return Version(_WEAK + etag if etag and etag.startswith("W/") else etag or None, size)


def is_strong(version: Version) -> bool:
    """Whether ranges that have this version may be joined."""
    return (
        version.tag is not None and version.size is not None and not version.tag.startswith(_WEAK)
    )


def info_tag(info: Mapping[str, Any]) -> str:
    """All that a filesystem's `info` says of an object's version."""
    return ",".join(f"{name}={info[name]}" for name in TAG_FIELDS + TIME_FIELDS if info.get(name))


def namespace_of(fs: AbstractFileSystem, credential: str) -> list[Any]:
    """All the options of `fs`. If the one named `credential` is an object, any other is as good."""
    options = dict(fs.storage_options)
    if not isinstance(options.get(credential), str | Mapping | None):
        options[credential] = "an object"
    return [type(fs).__name__, fs.storage_args, options]


def class_names(fs: AbstractFileSystem) -> set[str]:
    return {cls.__name__ for cls in type(fs).__mro__}


def reconnected(fs: AbstractFileSystem, **changes: Any) -> AbstractFileSystem:
    """A filesystem like `fs` but for these options, for this process and its shared event loop."""
    options = {k: v for k, v in fs.storage_options.items() if k not in ("asynchronous", "loop")}
    return type(fs)(*fs.storage_args, **{**options, **changes})


def on_shared_loop(fs: AbstractFileSystem) -> AbstractFileSystem:
    """`fs`, unless it belongs to another event loop or process; then one like it."""
    foreign = fs.async_impl and (fs._pid != os.getpid() or fs.loop is not get_loop())
    return reconnected(fs) if foreign else fs


@cache
def thread_pool(name: str, size: int, pid: int) -> ThreadPoolExecutor:
    """This process's pool of that name. A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(size, thread_name_prefix=f"ssdcache-{name}")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    # The loop's default pool has too few threads for calls that only wait.
    return await asyncio.wrap_future(
        thread_pool("source", 256, os.getpid()).submit(function, *args)
    )


def parse_content_range(header: str) -> tuple[Span, int | None]:
    """The span of a reply, and the size of the whole object."""
    if not (parts := _CONTENT_RANGE.fullmatch(header.strip())):
        raise IncompleteReplyError(f"The server sent a bad Content-Range: {header!r}")
    return Span(int(parts[1]), int(parts[2]) + 1), None if parts[3] == "*" else int(parts[3])


def http_retry_after(status: int, headers: Mapping[str, str]) -> float | None:
    """`FileSource.retry_after` for an HTTP error. `headers` must answer to names in lower case."""
    if not (status in (408, 429) or (status >= 500 and status not in (501, 505))):
        return None
    if status == 429 and (limit := _RATE_LIMIT.search(headers.get("ratelimit", ""))):
        return float(limit[1])
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    # A date is by the server's clock, which may differ from this node's.
    now = http_time(headers.get("date", "")) or time.time()
    return max(0, (http_time(asked) or now) - now)


def http_time(date: str) -> float | None:
    with suppress(ValueError, TypeError):
        parsed = parsedate_to_datetime(date)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return None


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return repr(sorted((str(k), _describe(v)) for k, v in value.items()))
    if isinstance(value, list | tuple):
        return repr([_describe(item) for item in value])
    if isinstance(value, AbstractFileSystem):
        return _describe([type(value).__name__, value.storage_args, value.storage_options])
    if isinstance(value, OpenFile):
        return _describe([value.fs, value.path])
    text = repr(value)
    # Another object may come to have the same address, or be open on a file of the same name.
    return _unique_name(value) if isfilelike(value) or _ADDRESS.search(text) else text


def _unique_name(value: object) -> str:
    """A name that no other object has had, in any process."""
    if not (name := _unique_names.get(id(value))):
        name = os.urandom(16).hex()
        with suppress(TypeError):  # If its end cannot be seen, it gets a new name each time.
            weakref.finalize(value, _unique_names.pop, id(value), None)
            _unique_names[id(value)] = name
    return name


def _digest(text: str, salt: bytes = b"") -> bytes:
    data = text.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, salt=salt).digest()
