"""The files behind a result, and asking again whether they changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dask_hybrid import config
from dask_hybrid.resultcache.fingerprint import local, remote
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Input:
    """A file, folder or glob, as it was at one moment.

    Attributes
    ----------
    url : str
        An absolute path, or a URL without its credentials.
    version : str or None
        Opaque. None means that nothing was there.
    """

    url: str
    version: str | None
    # The path as it was written: a worker resolves a relative one in its own folder.
    path: str = field(default="", repr=False)
    filesystem: Any = field(default=None, repr=False, compare=False)  # None is the local one
    skip: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def current_version(self) -> str | None:
        if self.filesystem is None:
            return local.version(self.path or self.url, self.skip)
        return remote.version(self.filesystem, self.path)


@dataclass(frozen=True)
class Absent:
    """Names that might have been files and were not."""

    paths: tuple[str, ...]
    remote: tuple[Input, ...]
    skip: tuple[str, ...]

    def change(self) -> str | None:
        here = [Input(path, None, skip=self.skip) for path in self.paths]
        return _first_difference([*here, *self.remote])


def revalidate(inputs: Iterable[Input]) -> bool:
    """Whether every input, asked afresh, still has its version. False if one cannot be asked."""
    return first_change(tuple(inputs)) is None


def first_change(inputs: Sequence[Input]) -> str | None:
    """Why `revalidate` would say no, or None."""
    if reason := _first_difference(inputs):
        return reason
    paths = [each.url for each in inputs if each.filesystem is None]
    if paths and (old := local.replaced_while_open(paths)):
        return f"{old} was replaced, and process {os.getpid()} still has the old file open"
    return None


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item. The first failure is raised, and cancels what has not begun."""
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(min(len(items), config.get("cache.connections")), "fingerprint")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _first_difference(inputs: Sequence[Input]) -> str | None:
    here = (each for each in inputs if each.filesystem is None)
    there = [each for each in inputs if each.filesystem is not None]
    reason = next(filter(None, map(_difference, here)), None)
    return reason or next(filter(None, concurrently(_difference, there)), None)


def _difference(each: Input) -> str | None:
    try:
        now = each.current_version()
    except Unfingerprintable as refusal:
        return str(refusal)
    if now == each.version:
        return None
    return f"{each.url} {'appeared' if each.version is None else 'changed' if now else 'is gone'}"
