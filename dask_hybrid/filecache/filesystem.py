"""The ``ssdcache`` filesystem, which fsspec finds through an entry point."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import fsspec
from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.implementations.chained import ChainedFileSystem
from fsspec.utils import isfilelike, stringify_path

from dask_hybrid.core import config
from dask_hybrid.core.storage import StoreUnavailableError
from dask_hybrid.core.storage.copies import FILE, is_intact
from dask_hybrid.filecache import freshness, jobs, writes
from dask_hybrid.filecache.prefetch import Prefetch, start_prefetch
from dask_hybrid.filecache.reader import CachedFile, Reader, local_file, read_at_hand
from dask_hybrid.filecache.settings import parse_options
from dask_hybrid.filecache.sources.base import reconnected, thread_pool
from dask_hybrid.filecache.sources.generic import is_archive_by_url
from dask_hybrid.filecache.target import PREFIX, Target, has_wildcards, without_prefix

T = TypeVar("T")
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# The keywords of a call that are known to have no bearing on which bytes it returns.
_HARMLESS_KEYWORDS = frozenset[str]().union(
    {"block_size", "cache_type", "cache_options", "default_cache", "fill_cache", "size"},
    {"batch_size", "chunk_size", "concurrency", "max_concurrency", "timeout", "callback"},
    {"start", "end", "refresh", "detail", "maxdepth", "withdirs"},
)


class _Instances(type(AbstractFileSystem)):  # type: ignore[misc]
    """fsspec's reuse of instances, to which the URL that is opened makes no difference."""

    @property
    def _defaults(cls) -> str:
        # fsspec reuses an instance whose token is the same, so the settings must be part of it.
        return repr(config.cache_settings())

    def __call__(cls, *args: Any, fo: str | None = None, **kwargs: Any) -> Any:
        fs = super().__call__(*args, **kwargs)
        if not fs._target.source.reusable:
            cls._cache.pop(fs._fs_token, None)
        jobs.listen()
        return fs


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: SSDCacheFileSystem, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._target.call(name, without_prefix(path), *args, **kwargs)

    method.__name__, method.__doc__ = name, getattr(AbstractFileSystem, name).__doc__
    return method


def _awaitable(name: str) -> Callable[..., Any]:
    async def method(self: SSDCacheFileSystem, *args: Any, **kwargs: Any) -> Any:
        return await _without_blocking(getattr(self, name), *args, **kwargs)

    method.__name__, method.__doc__ = f"_{name}", f"`{name}` as a coroutine."
    return method


def _asked(name: str) -> Callable[..., Any]:
    def method(self: SSDCacheFileSystem, path: Any, **kwargs: Any) -> Any:
        if _selects(kwargs):
            return self._target.call(name, without_prefix(path), **kwargs)
        return self._target.ask(name, path, **kwargs)

    method.__name__, method.__doc__ = name, getattr(AbstractFileSystem, name).__doc__
    return method


class SSDCacheFileSystem(ChainedFileSystem, metaclass=_Instances):
    """Reads another filesystem through a cache on this node's disk, which all processes share.

    Put ``ssdcache::`` before a URL, or make one with ``fsspec.filesystem("ssdcache", ...)``.

    Parameters
    ----------
    target_protocol, target_options
        The filesystem to read. Or give one as `fs`.
    cache_storage : path
        The cache's folder, or ``"TMP"`` for one that goes when this process does. By default
        ``hybrid.cache.directory``.
    max_size, min_free, check, connections, retries, timeout
        By default, the settings of these names under ``hybrid.cache``.
    check_files, expiry_time, cache_check
        As for fsspec's ``filecache``. The first two stand for values of `check`.
    asynchronous : bool
        Whether to declare itself asynchronous, for callers that await ``_cat_file`` and the like.
    **options
        Further options for the target, such as ``anon=True``.

    Examples
    --------
    >>> fs = fsspec.filesystem("ssdcache", target_protocol="s3", max_size="200GB")  # doctest: +SKIP
    >>> fs.prefetch("bucket/images/*.jpg")  # doctest: +SKIP
    >>> fs.cat_file("bucket/images/0.jpg")  # doctest: +SKIP
    """

    protocol = "ssdcache"
    local_file = True  # fsspec.open_local works
    _extra_tokenize_attributes = ("_defaults",)

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: dict[str, Any] | None = None,
        fs: AbstractFileSystem | None = None,
        *,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        if (target_protocol is None) == (fs is None):
            raise ValueError(
                "ssdcache needs one filesystem to read: a URL such as ssdcache::s3://bucket/key, "
                "or either target_protocol= or fs=."
            )
        settings, options = parse_options(options)
        options |= target_options or {}
        for name in ("asynchronous", "loop"):  # The target always runs on fsspec's own loop.
            options.pop(name, None)
        if fs is None:
            fs = fsspec.filesystem(target_protocol, **options)
        elif options:
            raise ValueError(
                f"{', '.join(options)} cannot be applied to the filesystem given as fs."
            )
        elif is_archive_by_url(fs):  # It may have been replaced since it was opened.
            fs = reconnected(fs)
        self._target = Target(fs, settings)
        super().__init__()
        self.async_impl = self.asynchronous = asynchronous
        # On the class these are fsspec's own, which is how it parses a chained URL.
        self._strip_protocol = self._target.strip
        self._parent = lambda path: fs._parent(without_prefix(path))
        self.root_marker, self.sep = fs.root_marker, fs.sep

    @property
    def fs(self) -> AbstractFileSystem:
        """The target."""
        return self._target.source.fs

    def unstrip_protocol(self, name: str) -> str:
        name = without_prefix(name)
        return PREFIX + (name if "://" in name else self.fs.unstrip_protocol(name))

    # The cache

    def prefetch(self, paths: Paths) -> Prefetch:
        """Start copying files, globs or folders, in this order and after any earlier prefetch.

        It returns at once. If they do not all fit, it keeps ahead of whichever processes on the
        node read them, and evicts none that it has copied before it is read. Copies that are here
        already are checked, so that the next open of each file makes no request.
        """
        return start_prefetch(self._target, _as_list(paths, "prefetch"))

    @contextmanager
    def local_path(self, paths: Paths) -> Iterator[Any]:
        """A read-only local path to a file, for the length of a ``with`` block.

        For a glob or a list, it gives a list. Unlike those of ``fsspec.open_local``, the files may
        be evicted once the block has ended.

        Examples
        --------
        >>> with fs.local_path("bucket/scene.tif") as path:  # doctest: +SKIP
        ...     image = tifffile.imread(path)
        """
        names = _as_list(paths, "local_path")
        one = isinstance(paths, str | os.PathLike)
        if (
            one
            and has_wildcards(names[0])
            and (found := self._target.files_in(names[0])) is not None
        ):
            names, one = found, False
            if not names:
                raise FileNotFoundError(paths)
        with ExitStack() as stack:
            if len(names) > 1:
                stack.callback(start_prefetch(self._target, names, [1] * len(names)).cancel)
            local = []
            for name in names:
                with closing(self._reader(name)) as reader:
                    local.append(local_file(reader, stack))
            yield local[0] if one else local

    def is_cached(self, path: str | os.PathLike[str]) -> bool:
        """Whether this node holds a whole copy. It does not ask the source if that is current."""
        entry = self._target.locate(path).stored_entry()
        return entry is not None and entry.kind == FILE and is_intact(entry)

    def stats(self) -> dict[str, Any]:
        """What the node's cache holds, and how it has done since it was last cleared."""
        store, budget = self._target.settings.store, self._target.settings.budget
        try:
            return {"directory": store.directory, "max_size": budget.max_size, **store.stats()}
        except StoreUnavailableError as problem:
            raise OSError(f"The cache in {store.directory} cannot be used: {problem}") from None

    def cache_size(self) -> int:
        """The bytes that the node's cache holds."""
        return self.stats()["bytes"]

    def pop_from_cache(self, path: str | os.PathLike[str]) -> None:
        """Delete the copy of one file."""
        self._target.outdate([os.fspath(path)])

    def clear_cache(self) -> None:
        """Delete the copies of all files in the cache's folder. Stored results stay."""
        self._target.settings.store.discard_files(checked_before=math.inf)

    def clear_expired_cache(self, expiry_time: float | str | None = None) -> None:
        """Delete the copies that have not been checked for this long, by default `check`."""
        settings = self._target.settings
        age = config.get("cache.check", expiry_time or settings.check, argument="expiry_time")
        if not isinstance(age, float):
            raise ValueError("clear_expired_cache needs an expiry_time, in seconds.")
        settings.store.discard_files(checked_before=time.time() - age)

    # Names and sizes

    info, exists, isdir, isfile = map(_asked, ("info", "exists", "isdir", "isfile"))
    checksum, ukey = map(_asked, ("checksum", "ukey"))
    lexists, sign, walk, du = map(_forwarded, ("lexists", "sign", "walk", "du"))
    created, modified = map(_forwarded, ("created", "modified"))
    mkdir, makedirs = map(_forwarded, ("mkdir", "makedirs"))

    def ls(self, path: Any, detail: bool | None = None, **kwargs: Any) -> Any:
        if _selects(kwargs):
            given = {} if detail is None else {"detail": detail}
            return self._target.call("ls", without_prefix(path), **given, **kwargs)
        if detail is None:  # Filesystems differ in this.
            default = inspect.signature(self.fs.ls).parameters.get("detail")
            detail = bool(default and default.default)
        found = self._target.listing("ls", path, **kwargs)
        return found if detail else sorted(info["name"] for info in found)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **kwargs: Any,
    ) -> Any:
        options = {"maxdepth": maxdepth, "withdirs": withdirs, **kwargs}
        if _selects(kwargs):
            return self._target.call("find", without_prefix(path), detail=detail, **options)
        found = self._target.listing("find", path, **options)
        return found if detail else sorted(found)

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        if _selects(kwargs):
            return self._target.call("glob", without_prefix(path), maxdepth=maxdepth, **kwargs)
        detail = kwargs.pop("detail", False)
        found = self._target.glob(path, maxdepth=maxdepth, **kwargs)
        return found if detail else list(found)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        found: set[str] = set()
        for name in without_prefix(_as_list(path, "expand_path")):
            if not (pattern := self._target.pattern(name)):
                if recursive:
                    found.update(self.find(name, maxdepth, withdirs=True, **kwargs))
                if not recursive or self.exists(name):
                    found.add(self._strip_protocol(name))
                continue
            matches = self._target.listing("glob", pattern, maxdepth=maxdepth, **kwargs)
            found.update(matches)
            # Not by the target's `expand_path`, which may take each match for a pattern again.
            for match in matches if recursive and maxdepth != 1 else ():
                depth = maxdepth and maxdepth - 1
                found.update(self._target.call("find", match, depth, withdirs=True, **kwargs))
        if not found:
            raise FileNotFoundError(path)
        return sorted(found)

    def invalidate_cache(self, path: str | None = None) -> None:
        """Forget what earlier calls of `prefetch` have checked ahead."""
        freshness.distrust_prefetches()

    # Reading

    def _reader(self, path: Any) -> Reader:
        return Reader(self._target.locate, path)

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        path = self._strip_protocol(path)
        if _selects(kwargs):
            return self._target.call("cat_file", path, start=start, end=end, **kwargs)
        with closing(self._reader(path)) as reader:
            return reader.read(start, end)

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        """The bytes of each range. All those of one path are of one version."""
        if not isinstance(paths, list):
            raise TypeError("paths must be a list.")
        paths = self._strip_protocol(paths)
        starts, ends = (x if isinstance(x, Iterable) else [x] * len(paths) for x in (starts, ends))
        ranges = list(zip(paths, starts, ends, strict=True))
        return _read_ranges(self, ranges, on_error, kwargs)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any
    ) -> Any:
        if _selects(kwargs):
            path = without_prefix(path)
            return self._target.call("cat", path, recursive=recursive, on_error=on_error, **kwargs)
        paths = self.expand_path(path, recursive=recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], **kwargs)
        values = self.cat_ranges(
            paths,
            kwargs.get("start"),
            kwargs.get("end"),
            on_error="raise" if on_error == "raise" else "return",
        )
        return {
            name: value
            for name, value in zip(paths, values, strict=True)
            if on_error == "return" or not isinstance(value, Exception)
        }

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        rpath, lpath = stringify_path(rpath), lpath if outfile is None else outfile
        if _selects(kwargs):
            rpath = self._strip_protocol(rpath)
            return self._target.call("get_file", rpath, lpath, callback=callback, **kwargs)
        if rpath.endswith("/") and not isfilelike(lpath):
            return os.makedirs(lpath, exist_ok=True)
        try:
            reader = self._reader(rpath)
        except (FileNotFoundError, IsADirectoryError):
            if isfilelike(lpath) or not self.isdir(rpath):
                raise
            return os.makedirs(lpath, exist_ok=True)
        with closing(reader), ExitStack() as stack:
            callback.set_size(reader.version.size)
            if not isfilelike(lpath):
                if _is_same_file(reader.remote.path, lpath):
                    raise shutil.SameFileError(f"{rpath} and {lpath} are the same file.")
                os.makedirs(os.path.dirname(os.path.abspath(lpath)), exist_ok=True)
                lpath = stack.enter_context(open(lpath, "wb"))
            for data in reader.chunks():
                lpath.write(data)
                callback.relative_update(len(data))

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        if isfilelike(lpath):
            return self.get_file(rpath, lpath, **kwargs)
        rpath = without_prefix(rpath)
        lpath = lpath if isinstance(lpath, list) else stringify_path(lpath)
        options = {"recursive": recursive, "maxdepth": maxdepth}
        if _selects(kwargs):
            return self._target.call("get", rpath, lpath, callback=callback, **options, **kwargs)
        pairs = writes.planned_copies("get", self, rpath, lpath, **options)
        # Two threads would mix their bytes in one file. The last stays, as if they took turns.
        pairs = list({pair[1]: pair for pair in pairs}.values())
        callback.set_size(len(pairs))

        def get_one(pair: tuple[str, str]) -> None:
            with callback.branched(*pair) as child:
                self.get_file(*pair, callback=child)
            callback.relative_update(1)

        _map_in_threads(get_one, pairs, min(self._target.settings.connections, 16))

    def open_many(self, files: Any) -> list[Any]:
        """fsspec's hook for entering ``open_files``, which is how ``open_local`` opens."""
        opened = [file.__enter__() for file in files]
        cached = [f.fobjects[0] for f in files if isinstance(f.fobjects[0], CachedFile)]
        paths = [file.path for file in cached[1:]]

        @cache
        def copy_the_rest() -> None:
            if paths:
                start_prefetch(self._target, paths, [0] * len(paths))  # They are open already.

        for file in cached:
            file.on_name = copy_the_rest
        return opened

    def commit_many(self, files: Any) -> None:
        """fsspec's hook for leaving ``open_files``. Closing them has done everything."""

    def open(self, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        if mode == "rb" and not (args or kwargs):  # the usual call, by the shortest way
            return CachedFile(self, self._reader(path))
        return super().open(path, mode, *args, **kwargs)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        if mode == "rb":
            if _selects(kwargs):
                return self._target.call("open", path, mode, **kwargs)
            return CachedFile(self, self._reader(path))
        kind = writes.WriteThroughFile if autocommit else writes.StagedFile
        return kind(self._target, path, mode, kwargs)

    # Writing

    def pipe_file(self, path: Any, value: bytes, *args: Any, **kwargs: Any) -> Any:
        value = bytes(value) if self._intrans else value  # The caller may reuse its buffer.
        return self._write([path], "pipe_file", without_prefix(path), value, *args, **kwargs)

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> Any:
        given = path if isinstance(path, dict) else {path: value}
        if self._intrans:
            return super().pipe(given, **kwargs)
        values = {self._strip_protocol(name): data for name, data in given.items()}
        return self._write(values, "pipe", values, **kwargs)

    def touch(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._write([path], "touch", without_prefix(path), *args, **kwargs)

    def put_file(self, lpath: Any, rpath: Any, *args: Any, **kwargs: Any) -> Any:
        if self._intrans:  # The local file may be gone by the commit.
            return super().put_file(lpath, rpath, *args, **kwargs)
        return self._write([rpath], "put_file", lpath, without_prefix(rpath), *args, **kwargs)

    def put(self, lpath: Any, rpath: Any, recursive: bool = False, **kwargs: Any) -> Any:
        lpath = os.fspath(lpath) if isinstance(lpath, str | os.PathLike) else _as_list(lpath, "put")
        rpath = without_prefix(rpath)
        if not self._intrans:
            return writes.transfer(self, "put", lpath, rpath, recursive, kwargs)
        options = {"recursive": recursive, "maxdepth": kwargs.get("maxdepth")}
        pairs = writes.planned_copies("put", self, lpath, rpath, **options)
        return super().put([pair[0] for pair in pairs], [pair[1] for pair in pairs], **kwargs)

    def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> Any:
        return self._write([path2], "cp_file", *without_prefix([path1, path2]), **kwargs)

    def copy(self, path1: Any, path2: Any, recursive: bool = False, **kwargs: Any) -> Any:
        paths = without_prefix([path1, path2])
        return self._in_turn(writes.transfer, self, "copy", *paths, recursive, kwargs)

    def mv(self, path1: Any, path2: Any, recursive: bool = False, **kwargs: Any) -> Any:
        paths = without_prefix([path1, path2])
        return self._in_turn(writes.transfer, self, "mv", *paths, recursive, kwargs)

    def rm_file(self, path: Any) -> Any:
        return self._write([path], "rm_file", without_prefix(path))

    def rmdir(self, path: Any) -> Any:
        return self._write([], "rmdir", without_prefix(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> Any:
        return self._in_turn(writes.remove, self, without_prefix(path), recursive, maxdepth)

    def _write(self, changed: Iterable[str], method: str, *args: Any, **kwargs: Any) -> Any:
        return self._in_turn(partial(self._target.write, changed, method, *args, **kwargs))

    def _in_turn(self, write: Callable[..., Any], *args: Any) -> Any:
        """Call `write` now, or when the transaction ends and its earlier writes have been made."""
        if self._intrans:
            return self.transaction.files.append(writes.DeferredWrite(partial(write, *args)))
        return write(*args)

    # The same as coroutines, under the names that fsspec gives them

    async def _cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        is_whole = start is None and end is None and not kwargs
        if is_whole and (data := read_at_hand(self._target.locate(path))) is not None:
            return data
        return await _without_blocking(self.cat_file, path, start, end, **kwargs)

    _cat, _cat_ranges = map(_awaitable, ("cat", "cat_ranges"))
    _get_file, _get, _put_file, _put = map(_awaitable, ("get_file", "get", "put_file", "put"))
    _info, _size, _sizes, _du = map(_awaitable, ("info", "size", "sizes", "du"))
    _exists, _isdir, _isfile = map(_awaitable, ("exists", "isdir", "isfile"))
    _ls, _find, _glob, _expand_path = map(_awaitable, ("ls", "find", "glob", "expand_path"))
    _pipe_file, _pipe, _mkdir, _makedirs = map(
        _awaitable, ("pipe_file", "pipe", "mkdir", "makedirs")
    )
    _cp_file, _copy, _mv_file = map(_awaitable, ("cp_file", "copy", "mv"))
    _rm_file, _rm = map(_awaitable, ("rm_file", "rm"))

    async def _walk(self, path: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        levels = await _without_blocking(self.walk, path, *args, **kwargs)
        while level := await _without_blocking(next, levels, None):
            yield level

    async def open_async(self, path: Any, mode: str = "rb", **kwargs: Any) -> AsyncFile:
        return AsyncFile(await _without_blocking(self.open, path, mode, **kwargs))


class AsyncFile:
    """An open file whose `read`, `write` and `close` are coroutines."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    async def read(self, length: int = -1) -> bytes:
        return await _without_blocking(self._file.read, length)

    async def write(self, data: bytes) -> int:
        return await _without_blocking(self._file.write, data)

    async def close(self) -> None:
        await _without_blocking(self._file.close)

    async def __aenter__(self) -> AsyncFile:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _selects(keywords: dict[str, Any]) -> bool:
    """Whether the keywords of one call may choose other bytes than its path alone does."""
    return any(
        name not in _HARMLESS_KEYWORDS and value is not None for name, value in keywords.items()
    )


def _as_list(paths: Paths, method: str) -> list[str]:
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    if isinstance(paths, bytes) or not isinstance(names, Iterable):
        raise TypeError(f"{method} takes a path or a list of them, not {paths!r}.")
    return [os.fspath(name) for name in names]


def _read_ranges(
    fs: SSDCacheFileSystem, ranges: list[tuple[str, Any, Any]], on_error: str, kwargs: Any
) -> list[Any]:
    """The bytes of each ``(path, start, end)``, or with ``on_error="return"`` its exception."""
    results: list[Any] = [None] * len(ranges)
    versions: dict[str, set[Any]] = {path: set() for path, _, _ in ranges}

    def read(path: str, indices: list[int]) -> None:
        try:
            if _selects(kwargs):  # Not by the target's `cat_ranges`, which may drop the keywords.
                results[indices[0]] = fs.cat_file(*ranges[indices[0]], **kwargs)
                return
            with closing(fs._reader(path)) as reader:
                for index in indices:
                    _, start, end = ranges[index]
                    results[index] = reader.read(start, end)
                # Without a tag, no two opens are known to have had the same.
                versions[path].add(reader.version.text or indices[0])
        except Exception as error:
            if on_error == "raise":
                raise
            for index in indices:
                results[index] = error

    connections = fs._target.settings.connections
    _map_in_threads(lambda i: read(ranges[i][0], [i]), range(len(ranges)), connections)
    for path in [path for path, seen in versions.items() if len(seen) > 1]:
        # One reader stays with one version.
        read(path, [index for index, (name, _, _) in enumerate(ranges) if name == path])
    return results


def _map_in_threads(function: Callable[[T], None], items: Sequence[T], threads: int) -> None:
    if len(items) == 1:
        return function(items[0])
    with ThreadPoolExecutor(threads, thread_name_prefix="ssdcache") as pool:
        list(pool.map(function, items))


async def _without_blocking(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    # Not the loop's default pool, whose few threads would limit the reads in flight.
    call = partial(contextvars.copy_context().run, function, *args, **kwargs)
    return await asyncio.wrap_future(thread_pool("async", 64, os.getpid()).submit(call))


def _is_same_file(path: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.isabs(path) and os.path.samefile(path, other)
    return False
