"""The ``ssdcache::`` objects that a task will read, as far as its arguments show."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fsspec.core import OpenFile

from dask_hybrid._compat import Alias, DataNode, GraphNode, Task, TaskRef, _execute_subgraph
from dask_hybrid.graph import zarr_chunks

PREFIX = "ssdcache::"
_DEPTH = 5
_GLANCE = 8  # a long list with no URL this early is data
_INERT = frozenset({int, float, bool, bytes, slice, type, type(None)})


class Read(NamedTuple):
    fs: Any  # None if `path` is a whole URL
    path: str
    is_partial: bool = False  # the task wants only some columns of it
    options: tuple[tuple[str, Any], ...] = ()  # a URL's storage_options=

    @property
    def name(self) -> tuple[str | None, str]:
        """Equal for reads of one object."""
        return self.fs and self.fs._fs_token, self.path


def reads_of(task: GraphNode, lookup: Callable[[Any], Any]) -> list[Read]:
    """URL arguments, the files of Dask's readers, and zarr chunks, each once.

    `lookup` gives the graph's node for a key, or None.
    """
    search = _Search(lookup)
    if isinstance(task, Task):
        search.task(task, {})
    return list({read.name: read for read in search.reads}.values())


class _Search:
    def __init__(self, lookup: Callable[[Any], Any]) -> None:
        self.lookup = lookup
        self.reads: list[Read] = []

    def task(self, task: Task, scope: Mapping[Any, Any]) -> None:
        if task.func is _execute_subgraph:
            inner, _, names, *inputs = task.args
            self.subgraph(inner, names, inputs, scope)
            return
        # The optimizer's fused tasks. Its cached ones have none to show, as a hit reads nothing.
        if hasattr(type(task.func), "subgraph"):
            inner, names = task.func.subgraph()  # type: ignore[attr-defined]
            self.subgraph(inner, names, task.args, scope)
            return
        args = [self.known(arg, scope) for arg in task.args]
        name = getattr(task.func, "__name__", type(task.func).__name__)
        if name in ("getter", "getter_nofancy", "getter_inline", "getitem") and len(args) > 1:
            self.reads += _zarr_chunks(args[0], args[1])
        elif name == "ParquetFunctionWrapper" and args:
            self.reads += _parquet_files(task.func, _plain(args[0]))
        first = len(self.reads)
        for arg in (*args, *task.kwargs.values()):
            self.value(arg, scope, _DEPTH)
        if isinstance(task.func, partial):
            self.value(task.func, scope, _DEPTH)
        if len(self.reads) == first:
            return
        keywords = (
            task.func.keywords | task.kwargs if isinstance(task.func, partial) else task.kwargs
        )
        if isinstance(options := _plain(keywords.get("storage_options")), dict):
            given_options = tuple(options.items())
            self.reads[first:] = [
                read._replace(options=given_options) for read in self.reads[first:]
            ]

    def subgraph(
        self, tasks: Mapping[Any, Any], names: Any, inputs: Any, scope: Mapping[Any, Any]
    ) -> None:
        given = {name: self.known(value, scope) for name, value in zip(names, inputs, strict=True)}
        given |= {key: node.value for key, node in tasks.items() if isinstance(node, DataNode)}
        for part in tasks.values():
            self.value(part, given, _DEPTH)

    def known(self, value: Any, scope: Mapping[Any, Any]) -> Any:
        """What a reference stands for if that is data; None if it has yet to be computed."""
        if isinstance(value, TaskRef | Alias):
            key = value.target if isinstance(value, Alias) else value.key
            if key in scope:
                return scope[key]
            value = self.lookup(key)
            return value.value if isinstance(value, DataNode) else None
        return value.value if isinstance(value, DataNode) else value

    def value(self, value: Any, scope: Mapping[Any, Any], depth: int) -> None:
        if type(value) in _INERT or not depth:
            return
        if isinstance(value, str):
            if value.startswith(PREFIX) and "*" not in value:
                self.reads.append(Read(None, value))
        elif isinstance(value, Task):
            self.task(value, scope)
        elif isinstance(value, TaskRef | GraphNode):
            self.value(self.known(value, scope), scope, depth - 1)
        elif isinstance(value, OpenFile):
            if "r" in value.mode and _is_cache(value.fs):
                self.reads.append(Read(value.fs, value.path))
        elif isinstance(value, partial):
            self.value([*value.args, *value.keywords.values()], scope, depth)
        elif isinstance(value, list | tuple | dict):
            before = len(self.reads)
            for i, item in enumerate(value.values() if isinstance(value, dict) else value):
                if i == _GLANCE and len(self.reads) == before:
                    break
                self.value(item, scope, depth - 1)


def _is_cache(fs: Any) -> bool:
    return getattr(type(fs), "protocol", None) == "ssdcache"


def _plain(value: Any) -> Any:
    """A literal that Dask wrapped in one of its containers."""
    is_container = isinstance(value, Task) and value.func is getattr(value, "to_container", None)
    return value() if is_container and not value.dependencies and _is_literal(value) else value


def _is_literal(container: Task) -> bool:
    return all(
        not isinstance(arg, Task) or (hasattr(arg, "to_container") and _is_literal(arg))
        for arg in container.args
    )


def _parquet_files(reader: Any, parts: Any) -> list[Read]:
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


def _zarr_chunks(source: Any, index: Any) -> list[Read]:
    if (array := zarr_chunks.zarr_behind(source)) is None:
        return []
    fs = getattr(array.store, "fs", None)
    if not _is_cache(fs := getattr(fs, "sync_fs", fs)):
        return []
    folder = "/".join(filter(None, [array.store.path.rstrip("/"), array.path]))
    return [Read(fs, f"{folder}/{key}") for key in zarr_chunks.keys(array, _plain(index)) or ()]
