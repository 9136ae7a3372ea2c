"""Looking at Dask's layers without building them: their tasks, annotations and other readers."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, TaskRef, convert_legacy_task
from dask_hybrid.core.graph.protocols import Key, family

Annotations = Mapping[str, Any]
#: The annotations that say where a task runs, each with the value that says nothing.
PLACEMENT: dict[str, Any] = {"resources": {}, "workers": (), "allow_other_workers": False}


def as_node(key: Key, task: Any, keys: Container[Any]) -> GraphNode:
    """A graph's entry of any form, old or new, as a task, an alias or data."""
    if not isinstance(task, GraphNode | TaskRef):
        task = convert_legacy_task(key, task, keys)  # type: ignore[arg-type]
    if isinstance(task, TaskRef):
        return Alias(key, task.key)  # type: ignore[arg-type]
    return task if isinstance(task, GraphNode) else DataNode(key, task)


def tasks_of(graph: Mapping[Any, Any]) -> dict[Key, GraphNode]:
    """All the tasks of a graph, built. Results that a cluster already holds are left out."""
    graph = dict(graph)
    nodes = {key: as_node(key, task, graph) for key, task in graph.items()}
    return {key: node for key, node in nodes.items() if getattr(node, "target", None) != key}


def spread(keys: Sequence[Any], most: int) -> list[Any]:
    """Some of `keys`, from all over: the first, the last, and then those between."""
    shares = (0, 1, *(i * 0.618 % 1 for i in range(1, 2 * most)))
    return list(dict.fromkeys(keys[round(share * (len(keys) - 1))] for share in shares))[:most]


def resolve(annotations: Annotations, key: Key) -> Annotations:
    """The annotations of one task. A layer's may be functions of the key."""
    if not any(map(callable, annotations.values())):
        return annotations
    return {name: value(key) if callable(value) else value for name, value in annotations.items()}


def placement_of(annotations: Iterable[Annotations | None]) -> dict[str, Any] | None:
    """Where one task must run that does the work of all these; None if they disagree."""
    found: dict[str, Any] = {}
    for each in annotations:
        if each and (each.get("resources") or each.get("workers")):
            wanted = {name: each[name] for name in PLACEMENT if name in each}
            if found and wanted != found:
                return None
            found = wanted
    return found


def specimens(name: Any, layer: Layer) -> Iterable[Any]:
    """Enough of a layer to tell which functions it calls, without building it."""
    if isinstance(layer, Blockwise):
        return [layer.task, *(value for value, index in layer.indices if index is None)]
    if not layer.is_materialized():
        return ()  # Dask's own, such as an overlap
    tasks = _one_of_each(name, getattr(layer, "mapping", layer))
    return (DataNode("", task) if type(task) is list else task for task in tasks)


def _one_of_each(name: Any, mapping: Mapping[Any, Any]) -> Iterable[Any]:
    if isinstance(mapping, dict) and len(mapping) > 1:
        ends = next(iter(mapping)), next(reversed(mapping))
        if all(type(key) is tuple and key[0] == name for key in ends):
            return [mapping[key] for key in ends]
    return {family(key): task for key, task in mapping.items()}.values()


def shared_names(graph: HighLevelGraph) -> set[Any]:
    """The names of the keys that another live collection ends in, or reads.

    `optimize` must not fuse such a result away, or a function behind it would run a second time.
    Every collection holds a graph, and Dask lists them nowhere, so the garbage collector is asked.
    """
    ours = set(graph.layers)
    for name, layer in graph.layers.items():
        ours.update(map(family, _delayed_tasks(name, layer)))
    seen = set(map(id, graph.layers.values()))
    shared: set[Any] = set()
    for other in gc.get_referrers(HighLevelGraph):
        if type(other) is not HighLevelGraph:
            continue
        shared |= other.layers.keys() - set().union(*other.dependencies.values())
        for name, layer in other.layers.items():
            if id(layer) not in seen:
                seen.add(id(layer))
                if name not in ours:
                    shared.update(other.dependencies.get(name, ()))
                for key, task in _delayed_tasks(name, layer).items():
                    if family(key) not in ours:
                        shared.update(map(family, getattr(task, "dependencies", ())))
    return shared & ours


def _delayed_tasks(name: Any, layer: Any) -> Mapping[Any, Any]:
    """A delayed object's layer. Passed in a list, it holds all that is upstream too."""
    tasks = getattr(layer, "mapping", {})
    return tasks if name in tasks else {}
