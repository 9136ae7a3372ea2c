"""Finding the ``ssdcache::`` files that pieces will read, and copying them ahead."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from dask.delayed import Delayed

from dask_hybrid._compat import DataNode, Task
from dask_hybrid.functions.bodies import closed_over

if TYPE_CHECKING:
    from dask_hybrid.stream.sources.dataset import Dataset

#: Paths, each with the filesystem that reads it, or for a whole URL the options to open it with.
Reads = list[tuple[Any, str]]
_PREFIX = "ssdcache::"
_DEPTH, _BREADTH = 12, 64
_PROBED = 8  # pieces in which to look for a file before giving up
_PATHLIKE = re.compile(r"[^\n]*(/[^\n/]+|\.\w{1,8})")
_OPAQUE = ("numpy", "pandas", "torch", "builtins", "distributed", "logging", "threading")


def reads_of(dataset: Dataset, pieces: Sequence[int]) -> list[tuple[int, Reads]]:
    """What each of `pieces` reads through the cache, as far as its data and tasks show it."""
    around = list(_leaves([op.call for op in dataset.ops]))
    found: list[tuple[int, Reads]] = []
    for count, index in enumerate(pieces):
        if count == _PROBED and not found:
            break
        if dataset.elements is not None:
            leaves = [
                leaf
                for place in dataset.places(index).tolist()
                for leaf in _leaves(dataset.elements[place], 3)
            ]
        else:
            piece = dataset.piece(index)
            hubs = (key for key in piece.inputs if key in dataset.upstream.hubs)
            graphs = [piece.tasks, *(dataset.upstream.recipe(key)[0] for key in hubs)]
            leaves = [leaf for tasks in graphs for t in tasks.values() for leaf in _leaves(t)]
        if reads := _reads(leaves, around):
            found.append((index, reads))
    return found


def _reads(leaves: list[Any], around: list[Any]) -> Reads:
    setting = [leaf for leaf in (*leaves, *around) if not isinstance(leaf, str | tuple)]
    options = next((leaf for leaf in setting if isinstance(leaf, dict)), {})
    filesystem = next((leaf for leaf in setting if not isinstance(leaf, dict)), None)
    reads: dict[str, Any] = {}
    for leaf in leaves:
        if isinstance(leaf, tuple):
            reads[leaf[1]] = leaf[0]
        elif isinstance(leaf, str) and leaf.startswith(_PREFIX):
            reads[leaf] = filesystem or options
        elif isinstance(leaf, str) and filesystem and _is_path_on(filesystem, leaf):
            reads.setdefault(leaf, filesystem)
    return [(reader, path) for path, reader in reads.items()]


def _is_path_on(filesystem: Any, text: str) -> bool:
    protocols = filesystem.fs.protocol
    protocols = (protocols,) if isinstance(protocols, str) else protocols
    scheme, has_scheme, _ = text.partition("://")
    if "http" in protocols or "https" in protocols:
        return bool(has_scheme) and scheme in ("http", "https")
    if has_scheme:
        return scheme in protocols
    return "/" in text and len(text) < 1024 and bool(_PATHLIKE.fullmatch(text))


def _leaves(value: Any, depth: int = _DEPTH, seen: set[int] | None = None) -> Iterator[Any]:
    """Strings, cache filesystems, their options (dicts) and their open files (pairs)."""
    if isinstance(value, str):
        yield value
        return
    seen = set() if seen is None else seen
    if not depth or id(value) in seen or isinstance(value, int | float | bytes | type | ModuleType):
        return
    seen.add(id(value))
    module = sys.modules.get("dask_hybrid.filecache.filesystem")
    cache = module.SSDCacheFileSystem if module else ()
    if isinstance(value, cache):
        yield value
    elif type(value).__name__ == "OpenFile":
        if isinstance(value.fs, cache):
            yield value.fs, value.path
    else:
        if isinstance(value, dict) and isinstance(value.get("ssdcache"), dict):
            yield value
        for part in _parts(value):
            yield from _leaves(part, depth - (not isinstance(value, Task)), seen)


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, Task):
        return [value.func, *value.args, *value.kwargs.values()]
    if isinstance(value, DataNode):
        return [value.value]
    if isinstance(value, list | tuple):
        return value if value and isinstance(value[0], str) else value[:_BREADTH]
    if isinstance(value, dict):
        return list(itertools.islice(value.values(), _BREADTH))
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, FunctionType):
        if (value.__module__ or "").startswith(("dask.", "fsspec", *_OPAQUE)):
            return []
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*closed_over(value), *(value.__defaults__ or ()), *named]
    if type(value).__module__.startswith(_OPAQUE) or isinstance(value, Delayed):
        return []
    return list(itertools.islice(getattr(value, "__dict__", {}).values(), _BREADTH))


def copy_ahead(reads: Reads) -> Callable[[], None]:
    """Start copying to this node, in order. Returns a function that stops it."""
    from fsspec.core import url_to_fs

    filesystems: dict[tuple[int, str], Any] = {}

    def filesystem_of(read: tuple[Any, str]) -> Any:
        reader, path = read
        if not isinstance(reader, dict):
            return reader
        key = id(reader), path.partition("://")[0]
        if key not in filesystems:
            filesystems[key] = url_to_fs(path, **reader)[0]
        return filesystems[key]

    handles = [
        filesystem.prefetch([path.removeprefix(_PREFIX) for _, path in run])
        for filesystem, run in itertools.groupby(reads, filesystem_of)
    ]

    def stop() -> None:
        for handle in handles:
            handle.cancel()

    return stop
