"""The half of the filesystem that is its target's: names, listings and writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.chained import ChainedFileSystem
from fsspec.utils import stringify_path

PREFIXES = ("ssdcache::", "ssdcache://")


def _forward(name: str) -> Callable[..., Any]:
    def method(self: PassThrough, path: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.fs, name)(bare(path), *args, **kwargs)

    method.__name__, method.__doc__ = name, getattr(AbstractFileSystem, name).__doc__
    return method


def _forward_and_drop(name: str) -> Callable[..., Any]:
    def method(self: PassThrough, path: Any, *args: Any, **kwargs: Any) -> Any:
        with self._dropping([path]):
            return getattr(self.fs, name)(bare(path), *args, **kwargs)

    method.__name__, method.__doc__ = name, getattr(AbstractFileSystem, name).__doc__
    return method


def bare(path: Any) -> Any:
    """`path` without the cache's prefix. A trailing slash, which has a meaning, stays."""
    if type(path) is not str:
        if isinstance(path, list | tuple):
            return [bare(item) for item in path]
        path = stringify_path(path)
    return path.removeprefix(PREFIXES[0]).removeprefix(PREFIXES[1])


class DryRun:
    """Stands in for a filesystem in fsspec's `get`, `put` or `copy`, and notes what they copy."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs = fs
        self.pairs: list[tuple[str, str]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)

    def cp_file(self, source: str, destination: str, **kwargs: Any) -> None:
        self.pairs.append((source, destination))

    get_file = put_file = cp_file


class PassThrough(ChainedFileSystem):
    """Hands everything but reading to `fs`, and tells `_drop` of each path that is written."""

    @property
    def fs(self) -> AbstractFileSystem:
        raise NotImplementedError

    def _drop(self, paths: Iterable[str]) -> None:
        raise NotImplementedError

    def _adopt_paths_of(self, target: AbstractFileSystem) -> None:
        # On the class these are fsspec's own, which is how it parses a chained URL.
        strip, parent = target._strip_protocol, target._parent
        self._strip_protocol = lambda path: (
            [strip(p) for p in bare(path)] if isinstance(path, list) else strip(bare(path))
        )
        self._parent = lambda path: parent(bare(path))
        self.root_marker, self.sep = target.root_marker, target.sep

    def unstrip_protocol(self, name: str) -> str:
        name = bare(name)
        return PREFIXES[0] + (name if "://" in name else self.fs.unstrip_protocol(name))

    ls, walk, find, glob, du = map(_forward, ("ls", "walk", "find", "glob", "du"))
    exists, lexists, isdir, isfile = map(_forward, ("exists", "lexists", "isdir", "isfile"))
    checksum, ukey, sign = map(_forward, ("checksum", "ukey", "sign"))
    created, modified, expand_path = map(_forward, ("created", "modified", "expand_path"))
    mkdir, makedirs, rmdir = map(_forward, ("mkdir", "makedirs", "rmdir"))
    pipe_file, touch, rm_file = map(_forward_and_drop, ("pipe_file", "touch", "rm_file"))

    def invalidate_cache(self, path: str | None = None) -> None:
        self.fs.invalidate_cache(path and bare(path))

    def pipe(self, path: Any, value: bytes | None = None, **kwargs: Any) -> Any:
        values = path if isinstance(path, dict) else {path: value}
        with self._dropping(values):
            return self.fs.pipe({self._strip_protocol(p): v for p, v in values.items()}, **kwargs)

    def put_file(self, lpath: Any, rpath: Any, *args: Any, **kwargs: Any) -> Any:
        with self._dropping([rpath]):
            return self.fs.put_file(lpath, bare(rpath), *args, **kwargs)

    def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> Any:
        with self._dropping([path2]):
            return self.fs.cp_file(bare(path1), bare(path2), **kwargs)

    def put(self, lpath: Any, rpath: Any, recursive: bool = False, **kwargs: Any) -> Any:
        lpath = os.fspath(lpath) if isinstance(lpath, os.PathLike) else lpath
        pairs = self._pairs(AbstractFileSystem.put, lpath, bare(rpath), recursive, kwargs)
        with self._dropping(destination for _, destination in pairs):
            return self.fs.put(lpath, bare(rpath), recursive=recursive, **kwargs)

    def copy(self, path1: Any, path2: Any, recursive: bool = False, **kwargs: Any) -> Any:
        path1, path2 = bare(path1), bare(path2)
        pairs = self._pairs(AbstractFileSystem.copy, path1, path2, recursive, kwargs)
        with self._dropping(destination for _, destination in pairs):
            return self.fs.copy(path1, path2, recursive=recursive, **kwargs)

    def mv(self, path1: Any, path2: Any, recursive: bool = False, **kwargs: Any) -> Any:
        path1, path2 = bare(path1), bare(path2)
        # A local move takes a whole folder even when it is not asked to.
        pairs = self._pairs(AbstractFileSystem.copy, path1, path2, True, kwargs)
        with self._dropping(path for pair in pairs for path in pair):
            return self.fs.mv(path1, path2, recursive=recursive, **kwargs)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> Any:
        path = bare(path)
        paths = list(path) if isinstance(path, list) else [path]
        with suppress(FileNotFoundError):
            paths += self.fs.expand_path(path, recursive=recursive, maxdepth=maxdepth)
        with self._dropping(paths):
            return self.fs.rm(path, recursive=recursive, maxdepth=maxdepth)

    def _pairs(
        self, method: Any, source: Any, destination: Any, recursive: bool, kwargs: dict[str, Any]
    ) -> list[tuple[str, str]]:
        """The files that `method` is about to copy. The target does it, as it may be faster."""
        dry = DryRun(self.fs)
        method(dry, source, destination, recursive=recursive, maxdepth=kwargs.get("maxdepth"))
        return dry.pairs

    @contextmanager
    def _dropping(self, paths: Iterable[str]) -> Iterator[None]:
        try:
            yield
        finally:  # A write that failed may have been partly done.
            self._drop(paths)
