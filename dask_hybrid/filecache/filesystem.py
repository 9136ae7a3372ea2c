"""The ``ssdcache`` filesystem."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import isfilelike, stringify_path

from dask_hybrid import config
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.bulk import read_ranges, save, side_by_side
from dask_hybrid.filecache.file import CachedFile, PassingFile
from dask_hybrid.filecache.passthrough import PassThrough, bare
from dask_hybrid.filecache.prefetch.handle import Prefetch
from dask_hybrid.filecache.prefetch.planner import planner_for
from dask_hybrid.filecache.reader import Reader
from dask_hybrid.filecache.settings import Remote, Settings
from dask_hybrid.filecache.sources import source_for
from dask_hybrid.filecache.sources.base import Source, on_shared_loop
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.schema import COMPLETE
from dask_hybrid.storage.space import SpaceBudget
from dask_hybrid.storage.stores import store_at

_OPTIONS = ("cache_storage", "max_size", "min_free", "check", "connections", "retries", "timeout")


class _Configured(type(AbstractFileSystem)):  # type: ignore[misc]
    @property
    def _defaults(cls) -> str:
        # fsspec reuses an instance whose token is the same, so the settings must be part of it.
        return repr(config.cache_settings())


class SSDCacheFileSystem(PassThrough, metaclass=_Configured):
    """Reads another filesystem through a cache on this node's disk, which all processes share.

    Put ``ssdcache::`` before a URL, or make one with ``fsspec.filesystem("ssdcache", ...)``.

    Parameters
    ----------
    target_protocol, target_options
        The filesystem to read. Or give one as `fs`.
    cache_storage : path
        The cache's folder. By default ``hybrid.cache.directory``.
    max_size, min_free, check, connections, retries, timeout
        By default, the settings of these names under ``hybrid.cache``.
    **kwargs
        Further options for the target, such as ``anon=True``.

    Examples
    --------
    >>> fs = fsspec.filesystem("ssdcache", target_protocol="s3", max_size="200GB")  # doctest: +SKIP
    >>> fs.prefetch("bucket/images/*.jpg")  # doctest: +SKIP
    >>> fs.cat_file("bucket/images/0.jpg")  # doctest: +SKIP
    """

    protocol = "ssdcache"
    local_file = True  # fsspec.open_local works
    _strip_tokenize_options = ("fo",)
    _extra_tokenize_attributes = ("_defaults",)

    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: dict[str, Any] | None = None,
        fs: AbstractFileSystem | None = None,
        *,
        cache_storage: str | os.PathLike[str] | None = None,
        max_size: int | str | None = None,
        min_free: int | str | None = None,
        check: str | float | None = None,
        connections: int | None = None,
        retries: int | None = None,
        timeout: str | float | None = None,
        fo: str | None = None,
        asynchronous: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if (target_protocol is None) == (fs is None):
            raise ValueError(
                "ssdcache needs one filesystem to read: a URL such as ssdcache::s3://bucket/key, "
                "or either target_protocol= or fs=."
            )
        for name in kwargs:
            if close := difflib.get_close_matches(name, _OPTIONS, n=1, cutoff=0.8):
                raise TypeError(
                    f"ssdcache has no option {name}. Did you mean {close[0]}? "
                    "If it is the target's, put it in target_options."
                )
        directory = config.get("cache.directory", cache_storage, argument="cache_storage")
        self._settings = Settings(
            store_at(directory or config.cache_directory()),
            SpaceBudget(
                config.get("cache.max-size", max_size, argument="max_size"),
                config.get("cache.min-free", min_free, argument="min_free"),
            ),
            config.get("cache.check", check, argument="check"),
            config.get("cache.connections", connections, argument="connections"),
            config.get("cache.retries", retries, argument="retries"),
            config.get("cache.timeout", timeout, argument="timeout"),
        )
        options = {**kwargs, **(target_options or {})}
        options.pop("asynchronous", None)
        if fs is None:
            fs = fsspec.filesystem(target_protocol, **options)
        elif options:
            raise ValueError(
                f"{', '.join(options)} cannot be applied to the filesystem given as fs."
            )
        self._connect(fs)
        self._adopt_paths_of(fs)

    @property
    def fs(self) -> AbstractFileSystem:
        """The target."""
        if self._connected_in != os.getpid():
            self._connect(self._target)
        return self._target

    def prefetch(
        self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
    ) -> Prefetch:
        """Start copying files, globs or folders, in this order and after any earlier prefetch.

        It returns at once. If they do not all fit, it keeps ahead of whichever processes on the
        node read them, and evicts none that it has copied before it is read.
        """
        names = [paths] if isinstance(paths, str | os.PathLike) else paths
        if isinstance(paths, bytes) or not isinstance(names, Iterable):
            raise TypeError(f"prefetch takes a path or a list of them, not {paths!r}.")
        planner = planner_for(self._settings.store)
        return planner.submit(
            self._locate, [os.fspath(name) for name in names], self._settings.timeout
        )

    def is_cached(self, path: str | os.PathLike[str]) -> bool:
        """Whether this node holds a whole copy. It does not ask the source if that is current."""
        remote = self._locate(path)
        with suppress(StoreUnavailableError, OSError):
            if (entry := remote.settings.store.lookup(remote.key)) and entry.state == COMPLETE:
                return os.path.getsize(entry.path) == entry.size
        return False

    def stats(self) -> dict[str, Any]:
        """What the node's cache holds, and how it has done since it was last cleared."""
        store, room = self._settings[:2]
        try:
            return {"directory": store.directory, "max_size": room.max_size, **store.stats()}
        except StoreUnavailableError as problem:
            raise OSError(f"The cache in {store.directory} cannot be used: {problem}") from None

    def info(self, path: Any, **kwargs: Any) -> dict[str, Any]:
        remote = self._locate(path)
        info = self.fs.info(remote.path, **kwargs)
        # Readers plan by this size, so it must not be that of a newer version than they will get.
        if seen := freshness.last_seen(remote.key):
            size, tag = info.get("size"), info.get("ETag")
            if size not in (None, seen.size) or (tag and seen.tag and tag not in seen.tag):
                freshness.invalidate(remote.key)
        return info

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        if _selects(kwargs):
            return self.fs.cat_file(self._strip_protocol(path), start=start, end=end, **kwargs)
        with closing(Reader(self._locate, path)) as reader:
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
        if not isinstance(paths, list):
            raise TypeError("paths must be a list.")
        if _selects(kwargs):
            return self.fs.cat_ranges(bare(paths), starts, ends, on_error=on_error, **kwargs)
        starts, ends = (x if isinstance(x, Iterable) else [x] * len(paths) for x in (starts, ends))
        return read_ranges(self._locate, list(zip(paths, starts, ends, strict=True)), on_error)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any
    ) -> Any:
        if _selects(kwargs):
            return self.fs.cat(bare(path), recursive=recursive, on_error=on_error, **kwargs)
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
        if _selects(kwargs):
            return self.fs.get_file(self._strip_protocol(rpath), lpath, callback=callback, **kwargs)
        save(self, stringify_path(rpath), lpath if outfile is None else outfile, callback)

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
        lpath = lpath if isinstance(lpath, list) else stringify_path(lpath)
        pairs = self._pairs(
            AbstractFileSystem.get, bare(rpath), lpath, recursive, {"maxdepth": maxdepth}
        )
        callback.set_size(len(pairs))

        def get_one(pair: tuple[str, str]) -> None:
            with callback.branched(*pair) as child:
                self.get_file(*pair, callback=child, **kwargs)
            callback.relative_update(1)

        side_by_side(get_one, pairs, min(self._settings.connections, 16))

    def open_many(self, files: Any) -> list[Any]:
        """fsspec's hook for entering ``open_files``, which is how ``open_local`` opens."""
        opened = [file.__enter__() for file in files]
        cached = [f.fobjects[0] for f in files if isinstance(f.fobjects[0], CachedFile)]
        paths = [file.path for file in cached[1:]]

        @cache
        def copy_the_rest() -> None:
            if paths:
                self.prefetch(paths)

        for file in cached:
            file.on_name = copy_the_rest
        return opened

    def commit_many(self, files: Any) -> None:
        """fsspec's hook for leaving ``open_files``. Closing them has done everything."""

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> Any:
        if mode == "rb" and not _selects(kwargs):
            return CachedFile(self, path)
        file = self.fs._open(path, mode=mode, **kwargs)
        return file if mode == "rb" else PassingFile(file, lambda: self._drop([path]))

    def _connect(self, target: AbstractFileSystem) -> None:
        self._target = on_shared_loop(target)
        self._source: Source = source_for(self._target, self._settings.connections)
        self._connected_in = os.getpid()

    def _locate(self, path: Any) -> Remote:
        if self._connected_in != os.getpid():
            self._connect(self._target)
        path = self._strip_protocol(path)
        return Remote(self._source, path, self._source.key(path), self._settings)

    def _drop(self, paths: Iterable[str]) -> None:
        keys = [self._locate(path).key for path in paths]
        for key in keys:
            freshness.invalidate(key)
        self._settings.store.discard(keys)


def _selects(options: dict[str, Any]) -> bool:
    """Whether the options of one call may choose other bytes than its path alone does."""
    return any(map(options.get, ("version_id", "headers", "params", "auth", "cookies")))
