"""The ``ssdcache::`` files that a task will read, as far as its arguments show.

The schedulers and the stream announce them. This is a forecast; the result cache records
what a task did read.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fsspec.core import OpenFile

from dask_hybrid.core._compat import Alias, DataNode, NestedContainer, Task, TaskRef
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.walking import (
    BREADTH,
    SCALARS,
    InnerTasks,
    TaskWalker,
    held_by,
    inner_tasks,
    is_users,
    reachable_from,
    start_of,
)

PREFIX = "ssdcache::"
_GLANCE = 8  # A long list with no file this early is data.
_MOST_CHUNKS = 65536
_PROBED = 8  # tasks of one name without a file, after which the others are not searched
_SLICERS = frozenset({"getter", "getter_nofancy", "getter_inline", "getitem"})
_PATH_LIKE = re.compile(r"[^\n]*(/[^\n/]+|\.\w{1,8})")
# xarray's lazy wrappers that map each element to itself.
_ELEMENTWISE = {
    "BooleanTypeArray",
    "CopyOnWriteArray",
    "ImplicitToExplicitIndexingAdapter",
    "LazilyIndexedArray",
    "MemoryCachedArray",
    "NativeEndiannessArray",
    "_ElementwiseFunctionArray",
}


class Read(NamedTuple):
    fs: Any  # None if `path` is a whole URL
    path: str
    is_partial: bool = False  # the task wants only some columns of it
    options: tuple[tuple[str, Any], ...] = ()  # a URL's storage_options=
    #: How often the task opens it. 0 if that comes after other work, which may change the file.
    uses: int = 1

    @property
    def name(self) -> tuple[str | None, str]:
        """Equal for reads of one object."""
        return self.fs and self.fs._fs_token, self.path


class Opener(NamedTuple):
    """How a pipeline's functions open the paths that they are given."""

    fs: Any = None
    options: tuple[tuple[str, Any], ...] = ()


def reads_of(task: Any, lookup: Callable[[Any], Any], opener: Opener | None = None) -> list[Read]:
    """URL arguments, the files of Dask's readers, and zarr chunks, each once.

    Parameters
    ----------
    task
        A task, or a list of elements.
    lookup
        Gives the graph's node for a key, or None.
    opener
        From `opener_of`. With it, plain paths on its filesystem count too.
    """
    if type(task) is DataNode:  # The task that is given the data reads the files.
        return []
    finder = _ReadFinder(lookup, opener)
    finder.walk((task,))
    if len(finder.reads) < 2:
        return finder.reads
    merged: dict[Any, Read] = {}
    for read in finder.reads:
        if known := merged.get(read.name):
            # The same argument may be met by several ways, but each slice is a read of its own.
            uses = known.uses + read.uses if read.name in finder.sliced else 1
            read = read._replace(uses=uses if known.uses and read.uses else 0)
        merged[read.name] = read
    return list(merged.values())


def first_reads(
    first: Iterable[Key], later: Iterable[Key], lookup: Callable[[Any], Any]
) -> dict[Key, list[Read]]:
    """The files that a job may have checked as it starts, for each of the `first` tasks.

    Those wait for nothing. One of the `later` tasks must see whatever was written before it.
    """
    found: dict[Key, list[Read]] = {}
    fruitless: Counter[Any] = Counter()
    for key in first:
        name = key[0] if type(key) is tuple else str(key).partition("-")[0]
        if fruitless[name] < _PROBED:
            if reads := reads_of(lookup(key), lookup):
                found[key] = reads
            else:
                fruitless[name] += 1
    if all(read.fs for reads in found.values() for read in reads):
        return found
    # A task that is given a URL may write it, and never use the check that a later one then would.
    late = {read.name for key in later for read in reads_of(lookup(key), lookup)}
    return {key: [read for read in found[key] if read.name not in late] for key in found}


def is_data(node: Any) -> bool:
    return type(node) is DataNode


def opener_of(functions: Iterable[Any]) -> Opener:
    """The ``ssdcache`` filesystem, or the options for one, that `functions` hold or name."""
    finder = _OpenerFinder()
    finder.walk(functions)
    return finder.opener


def zarr_slices(task: Any, lookup: Callable[[Any], Any]) -> list[tuple[Any, list[str]]]:
    """The zarr arrays that a task slices, on any filesystem, each with the keys of its chunks."""
    finder = _ReadFinder(lookup, None)
    finder.walk((task,))
    return [(array, list(_chunk_keys(array, index) or [""])) for array, index in finder.slices]


class _ReadFinder(TaskWalker):
    ignored = SCALARS | {type}

    def __init__(self, lookup: Callable[[Key], Any], opener: Opener | None) -> None:
        self.reads: list[Read] = []
        self.sliced: set[Any] = set()  # the names of those that are zarr chunks
        self.slices: list[tuple[Any, Any]] = []  # zarr arrays on any filesystem, with their indices
        self._lookup, self._opener = lookup, opener
        self._scope: Mapping[Key, Any] = {}  # the data that is known inside a fused task

    def visit_task(self, task: Task, depth: int) -> None:
        if inner := inner_tasks(task):
            self._visit_fused(inner, depth)
            return
        function, args = task.func, [self._known(arg) for arg in task.args]
        name = getattr(function, "__name__", type(function).__name__)
        if name in _SLICERS and len(args) > 1:
            if (array := _zarr_behind(args[0])) is not None:
                self._visit_slice(array, _literal(args[1]))
        elif name == "ParquetFunctionWrapper" and args:
            self.reads += _parquet_reads(function, _literal(args[0]))
        first, keywords = len(self.reads), task.kwargs
        if isinstance(function, partial):
            args += function.args
            keywords = function.keywords | keywords
        self.walk((*args, *keywords.values()), depth)
        if len(self.reads) > first and isinstance(
            options := _literal(keywords.get("storage_options")), dict
        ):
            self._amend(first, options=tuple(options.items()))

    def _visit_slice(self, array: Any, index: Any) -> None:
        self.slices.append((array, index))
        fs = getattr(array.store, "fs", None)
        if _is_cache(fs := getattr(fs, "sync_fs", fs)):
            folder = "/".join(filter(None, [array.store.path.rstrip("/"), array.path]))
            for key, uses in (_chunk_keys(array, index) or {}).items():
                self.reads.append(read := Read(fs, f"{folder}/{key}", uses=uses))
                self.sliced.add(read.name)

    def visit_items(self, items: Iterable[Any], depth: int) -> None:
        # With an opener, the caller is a stream, whose few lists are worth a longer look.
        before, count = len(self.reads), 2 * BREADTH if self._opener else _GLANCE
        self.walk(start_of(items, count), depth)
        if len(self.reads) > before:
            self.walk(list(items)[count:], depth)

    def visit(self, item: Any, depth: int) -> None:
        if isinstance(item, str):
            opener = self._opener
            if item.startswith(PREFIX):
                if "*" not in item:
                    fs, options = opener or Opener()
                    self.reads.append(Read(fs, item, options=options))
            elif opener and opener.fs is not None and _is_path_on(opener.fs, item):
                self.reads.append(Read(opener.fs, item))
        elif not depth:
            return
        elif isinstance(item, (TaskRef, Alias)):
            self.walk((self._known(item),), depth - 1)
        elif isinstance(item, partial):
            self.walk(held_by(item), depth - 1)
        elif isinstance(item, OpenFile):
            if "r" in item.mode and _is_cache(item.fs):
                self.reads.append(Read(item.fs, item.path))
        elif self._opener and not callable(item) and is_users(type(item).__module__):
            self.walk(held_by(item), depth - 1)  # a record, such as a dataclass

    def _visit_fused(self, inner: InnerTasks, depth: int) -> None:
        scope = dict(zip(inner.names, map(self._known, inner.arguments), strict=False))
        scope |= {key: node.value for key, node in inner.tasks.items() if type(node) is DataNode}
        outer, self._scope = self._scope, scope
        for key, node in inner.tasks.items():
            if type(node) is Alias:
                scope[key] = self._known(node)
        for node in inner.tasks.values():
            first = len(self.reads)
            self.walk((node,), depth)
            # Is it given anything that another of these tasks computes?
            if len(self.reads) > first and any(
                isinstance(inner.tasks.get(key), Task) for key in node.dependencies
            ):
                self._amend(first, uses=0)
        self._scope = outer

    def _known(self, value: Any) -> Any:
        """What a reference stands for if that is data; None if it has yet to be computed."""
        kind = type(value)
        if kind is TaskRef or kind is Alias:
            key = value.target if kind is Alias else value.key
            if key in self._scope:
                return self._scope[key]
            value = self._lookup(key)
            return value.value if type(value) is DataNode else None
        return value.value if kind is DataNode else value

    def _amend(self, first: int, **fields: Any) -> None:
        self.reads[first:] = [read._replace(**fields) for read in self.reads[first:]]


class _OpenerFinder(TaskWalker):
    def __init__(self) -> None:
        self.opener = Opener()
        self._seen: dict[int, Any] = {}

    def walk(self, items: Iterable[Any], depth: int = 12) -> None:
        items = list(items)
        for item in items:
            if isinstance(item, dict) and isinstance(item.get("ssdcache"), dict):
                self.opener = self.opener._replace(options=tuple(item.copy().items()))
        super().walk(items, depth)

    def visit(self, item: Any, depth: int) -> None:
        if _is_cache(item):
            self.opener = self.opener._replace(fs=item)
        elif _is_cache(owner := getattr(item, "__self__", None) if callable(item) else None):
            self.opener = self.opener._replace(fs=owner)
        elif depth and id(item) not in self._seen:
            self._seen[id(item)] = item
            if isinstance(item, partial):
                self.walk((item.func, item.args, item.keywords), depth - 1)
            elif callable(item):
                self.walk(reachable_from(item), depth - 1)
            elif is_users(type(item).__module__):
                self.walk(held_by(item), depth - 1)


def _is_cache(fs: Any) -> bool:
    return getattr(type(fs), "protocol", None) == "ssdcache"


def _is_path_on(fs: Any, text: str) -> bool:
    protocols = fs.fs.protocol
    protocols = (protocols,) if isinstance(protocols, str) else protocols
    scheme, has_scheme, _ = text.partition("://")
    if "http" in protocols or "https" in protocols:
        return bool(has_scheme) and scheme in ("http", "https")
    if has_scheme:
        return scheme in protocols
    return "/" in text and len(text) < 1024 and bool(_PATH_LIKE.fullmatch(text))


def _literal(value: Any) -> Any:
    """A literal that Dask wrapped in one of its containers."""
    return value() if isinstance(value, NestedContainer) and _is_literal(value) else value


def _is_literal(container: Task) -> bool:
    nested = (arg for arg in container.args if isinstance(arg, Task))
    return not container.dependencies and all(
        isinstance(arg, NestedContainer) and _is_literal(arg) for arg in nested
    )


def _parquet_reads(reader: Any, parts: Any) -> list[Read]:
    if not _is_cache(reader.fs):
        return []
    schema = reader.common_kwargs.get("schema")
    is_partial = bool(schema and reader.columns and 2 * len(reader.columns) < len(schema.names) - 1)
    pieces = [
        part.get("piece")
        for part in (parts if isinstance(parts, list) else [parts])
        if isinstance(part, dict)
    ]
    return [Read(reader.fs, piece[0], is_partial) for piece in pieces if isinstance(piece, tuple)]


def _zarr_behind(value: Any) -> Any:
    """The zarr array of which `value` is an element-by-element view, or None."""
    while type(value).__module__.startswith("xarray."):
        name = type(value).__name__
        if name == "ZarrArrayWrapper":
            value = value.get_array()
        elif name not in _ELEMENTWISE or (name == "LazilyIndexedArray" and not _is_whole(value)):
            return None
        else:
            value = value.array
    is_zarr = (type(value).__module__, type(value).__name__) == ("zarr.core.array", "Array")
    return value if is_zarr else None


def _chunk_keys(array: Any, index: Any) -> dict[str, int] | None:
    """The keys, within a zarr array's folder, that `index` reads, each with its number of reads.

    None if that is not plain.
    """
    index = index if isinstance(index, tuple) else (index,)
    index = [slice(each, each + 1 or None) if type(each) is int else each for each in index]
    if len(index) != array.ndim or not all(isinstance(each, slice) for each in index):
        return None
    try:
        chunks, shards = array.chunks, array.shards
    except NotImplementedError:  # chunks of several sizes
        return None
    spans = []  # of chunks, along each axis
    for each, length, size in zip(index, array.shape, chunks, strict=True):
        span = range(*each.indices(length))
        low, high = sorted((span[0], span[-1])) if span else (size, 0)
        spans.append(range(low // size, high // size + 1))
    if math.prod(map(len, spans)) > _MOST_CHUNKS:
        return None
    key_of, positions = array.metadata.encode_chunk_key, itertools.product(*spans)
    if not shards:
        return dict.fromkeys(map(key_of, positions), 1)
    shape = [shard // chunk for shard, chunk in zip(shards, chunks, strict=True)]
    taken = Counter(tuple(map(operator.floordiv, position, shape)) for position in positions)
    # For part of a shard, zarr reads its index and then each chunk.
    return {key_of(at): 1 if n == math.prod(shape) else 1 + n for at, n in taken.items()}


def _is_whole(lazy: Any) -> bool:
    return all(isinstance(each, slice) and each == slice(None) for each in lazy.key.tuple)
