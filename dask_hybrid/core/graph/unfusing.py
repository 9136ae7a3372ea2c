"""Opening up the tasks that Dask has already fused, where steps are hidden in them.

That is the state of a collection that was passed to `delayed`, as xarray's ``to_zarr`` does.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

from dask.bag.core import reify
from dask.utils import key_split

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, Task, TaskRef, _execute_subgraph
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.reading import by_element, rewired


def unwrapped(task: GraphNode) -> GraphNode:
    """`task` without the identity function in which `delayed` wraps a collection's tasks."""
    while (
        type(task) is Task and getattr(task.func, "__qualname__", "") == "ProhibitReuse._identity"
    ):
        inner = task.args[0]
        inner = Alias(inner.key) if isinstance(inner, TaskRef) else inner
        task = rewired(
            inner if isinstance(inner, GraphNode) else DataNode(None, inner), task.key, {}
        )
    return task


def is_fused(task: GraphNode) -> bool:
    return type(task) is Task and task.func is _execute_subgraph


def unfuse(key: Key, task: Any) -> Iterator[tuple[Key, GraphNode]]:
    """The tasks inside a fused one, under keys that are unique in the graph. The last has `key`."""
    inner, output, names = task.args[:3]
    family, place = (key[0], key[1:]) if type(key) is tuple else ("", (key,))
    renames: dict[Any, Any] = {}
    for number, name in enumerate(inner):
        label = name[0] if type(name) is tuple else name
        # Equal for the same part of every chunk's task, so that they form one stage.
        origin = (family, label if family else key_split(label))
        mark = hashlib.md5(repr(origin).encode(), usedforsecurity=False).hexdigest()
        renames[name] = (f"{key_split(label)}-{mark}", *place, number)
    renames[output] = key
    for name, value in zip(names, task.args[3:], strict=True):
        if isinstance(value, TaskRef | Alias):
            renames[name] = value.key if isinstance(value, TaskRef) else value.target
        elif isinstance(value, GraphNode) and not isinstance(value, DataNode):
            renames[name] = (f"argument-{family}", *place, len(renames))
            yield renames[name], rewired(value, renames[name], {})
        else:
            renames[name] = value if isinstance(value, DataNode) else DataNode(None, value)
    for name in sorted(inner, key=lambda name: name == output):
        part = unwrapped(rewired(inner[name], renames[name], renames))
        if is_fused(part):
            yield from unfuse(renames[name], part)
        elif type(part) is Task and by_element(part):  # Dask made it lazy
            yield renames[name], Task(renames[name], reify, part)
        else:
            yield renames[name], part
