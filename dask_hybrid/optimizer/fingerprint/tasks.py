"""Dask's task objects, without the keys that Dask gave them."""

from __future__ import annotations

from typing import Any

from dask._task_spec import GraphNode, _execute_subgraph

from dask_hybrid.optimizer.fingerprint import objects
from dask_hybrid.optimizer.fingerprint.walker import Walker


def add_task(walker: Walker, task: Any) -> None:
    if task.func is _execute_subgraph:
        _add_subgraph(walker, *task.args)
        return
    walker.tag(f"task {len(task.args)} {len(task.kwargs)}")
    walker.add(task.func)
    for argument in task.args:
        walker.add(argument)
    for name, value in task.kwargs.items():
        walker.tag(name)
        objects.add_keyword(walker, name, _literal(value) if name == "storage_options" else value)


def add_data(walker: Walker, node: Any) -> None:
    walker.tag("data")
    walker.add(node.value)


def add_alias(walker: Walker, alias: Any) -> None:
    _add_key(walker, alias.target)


def add_reference(walker: Walker, reference: Any) -> None:
    _add_key(walker, reference.key)


def _add_key(walker: Walker, key: Any) -> None:
    if key not in walker.scope:
        walker.tag(f"key {key!r}")
        return
    if not isinstance(walker.scope[key], bytes):
        walker.scope[key] = walker.digest_of(Walker.add, walker.scope[key][0])
    walker.raw(walker.scope[key])


def _add_subgraph(
    walker: Walker, inner: dict[Any, Any], output: Any, keys: tuple[Any, ...], *values: Any
) -> None:
    """The names inside a fused task, and the order of its inputs, differ from run to run."""
    scope: dict[Any, Any] = {key: [node] for key, node in inner.items()}
    for key, value in zip(keys, values, strict=True):
        scope[key] = walker.digest_of(Walker.add, value)
    outer, walker.scope = walker.scope, scope
    try:
        walker.tag("subgraph")
        _add_key(walker, output)
    finally:
        walker.scope = outer


def _literal(value: Any) -> Any:
    """Dask wraps the dicts among a task's arguments in tasks that build them."""
    return value() if isinstance(value, GraphNode) and not value.dependencies else value
