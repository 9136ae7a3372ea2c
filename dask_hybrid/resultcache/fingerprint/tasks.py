"""Dask's task objects, without the keys that Dask gave them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dask_hybrid._compat import (
    Alias,
    DataNode,
    Dict,
    NestedContainer,
    TaskRef,
    _execute_subgraph,
)
from dask_hybrid.graph.files import chunk_keys, zarr_behind
from dask_hybrid.resultcache.fingerprint import objects, storage
from dask_hybrid.resultcache.fingerprint.record import Fingerprint
from dask_hybrid.resultcache.fingerprint.walker import Walker


def add_task(walker: Walker, task: Any) -> None:
    if task.func is _execute_subgraph:
        _add_subgraph(walker, *task.args)
        return
    arguments, keywords = task.args, list(task.kwargs.items())
    if isinstance(task, Dict):
        arguments, keywords = (), list(zip(arguments[::2], arguments[1::2], strict=True))
    walker.tag(f"task {isinstance(task, Dict)} {len(arguments)} {len(keywords)}")
    walker.add(task.func)
    for argument in arguments[_add_chunks(walker, task) :]:
        walker.add(argument)
    for name, value in keywords:
        walker.add(name)
        is_options = isinstance(name, str) and name == "storage_options"
        objects.add_keyword(walker, name, _literal(value) if is_options else value)


def add_data(walker: Walker, node: Any) -> None:
    walker.tag("data")
    walker.add(node.value)


def add_alias(walker: Walker, alias: Any) -> None:
    _add_key(walker, alias.target)


def add_reference(walker: Walker, reference: Any) -> None:
    _add_key(walker, reference.key)


def _add_chunks(walker: Walker, task: Any) -> bool:
    """If `task` slices a zarr array, add its first argument, and watch only that slice."""
    if len(task.args) < 2 or getattr(task.func, "__module__", None) != "dask.array.core":
        return False
    if getattr(task.func, "__name__", None) not in ("getter", "getter_inline", "getter_nofancy"):
        return False
    view = _known(walker, task.args[0])
    # Were each task to watch the whole array, a run would take time quadratic in its chunks.
    array = zarr_behind(view)
    keys = None if array is None else chunk_keys(array, _known(walker, task.args[1]))
    if keys is None:
        return False
    walker.add_quietly(view)
    storage.add_zarr_chunks(walker, array, keys)
    return True


def _known(walker: Walker, value: Any) -> Any:
    """The value of an argument, where that takes no computing."""
    if isinstance(value, TaskRef | Alias):
        inner = walker.scope.get(value.key if isinstance(value, TaskRef) else value.target)
        if inner is None:
            return None
        with _within(walker, inner.scope):
            return _known(walker, inner.node)
    if isinstance(value, NestedContainer):
        return tuple(_known(walker, each) for each in value.args)
    if isinstance(value, Fingerprint):
        return _known(walker, value.subject)
    return _known(walker, value.value) if isinstance(value, DataNode) else value


@dataclass
class _Inner:
    """What a key inside a fused task stands for, and the scope in which to read that."""

    node: Any
    scope: dict[Any, Any]
    digest: bytes | None = None


def _add_key(walker: Walker, key: Any) -> None:
    if key not in walker.scope:
        walker.tag(f"key {key!r}")
        return
    inner = walker.scope[key]
    if inner.digest is None:
        with _within(walker, inner.scope):
            inner.digest = walker.digest_of(Walker.add, inner.node)
    walker.raw(inner.digest)


def _add_subgraph(
    walker: Walker, inner: dict[Any, Any], output: Any, keys: tuple[Any, ...], *values: Any
) -> None:
    """The names inside a fused task, and the order of its inputs, differ from run to run."""
    scope: dict[Any, Any] = {}
    scope.update((key, _Inner(node, scope)) for key, node in inner.items())
    scope.update((k, _Inner(value, walker.scope)) for k, value in zip(keys, values, strict=True))
    with _within(walker, scope):
        walker.tag("subgraph")
        _add_key(walker, output)


@contextmanager
def _within(walker: Walker, scope: dict[Any, Any]) -> Iterator[None]:
    outer, walker.scope = walker.scope, scope
    try:
        yield
    finally:
        walker.scope = outer


def _literal(value: Any) -> Any:
    """Dask wraps the dicts among a task's arguments in tasks that build them."""
    if isinstance(value, Dict):
        return dict(zip(value.args[::2], map(_literal, value.args[1::2]), strict=True))
    return value.value if isinstance(value, DataNode) else value
