"""One view of the graphs of several collections, in which blockwise layers stay unbuilt."""

from __future__ import annotations

import gc
import uuid
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

from dask.blockwise import Blockwise, optimize_blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, Task, TaskRef, convert_legacy_task
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.core.graph.reading import is_fused, unfuse, unwrapped

Annotations = Mapping[str, Any]
#: The origin of tasks from blockwise layers, which Dask fuses also where they have several inputs.
BLOCKWISE = "blockwise"
#: The annotations that say where a task runs, each with the value that says nothing.
PLACEMENT: dict[str, Any] = {"resources": {}, "workers": (), "allow_other_workers": False}


class Declarations(Protocol):
    """What the user has declared about functions, of which this package knows nothing."""

    def has_declared(self, *items: Any) -> bool:
        """Whether these tasks call a step or a hybrid function."""

    def has_user_code(self, *items: Any) -> bool:
        """Whether these tasks call anything but Dask's pure operations."""

    def is_movable(self, function: Any) -> bool: ...


class Elementwise(MaterializedLayer):
    """The tasks of a dataframe's blockwise expression."""


class Graph:
    """The tasks behind `requested`.

    Attributes
    ----------
    tasks
        Those that are built. `task` builds a single one of a layer in `unbuilt`.
    annotations
        By key, or by name for a blockwise layer.
    origins
        For a task taken out of a fused one, the key of that; or else `BLOCKWISE`, or nothing.
    futures
        Results that a cluster already holds.
    """

    def __init__(
        self, graph: HighLevelGraph, requested: Collection[Key], declarations: Declarations
    ) -> None:
        self.requested = set(requested)
        self._declarations = declarations
        self.tasks: dict[Key, GraphNode] = {}
        self.unbuilt: dict[str, Blockwise] = {}
        self.annotations: dict[Key, Annotations] = {}
        self.origins: dict[Key, Key] = {}
        self.futures: dict[Key, Any] = {}
        graph = _fuse_pure_layers(graph, requested, declarations)
        for layer in graph.layers.values():
            if _can_wait(layer):
                self.unbuilt[layer.output] = layer  # type: ignore[attr-defined, assignment]
            else:
                for key, task in getattr(layer, "mapping", layer).items():
                    self._add(key, task, layer, graph)

    def _add(self, key: Key, task: Any, layer: Layer, graph: HighLevelGraph) -> None:
        if isinstance(task, TaskRef) and task.key == key:
            self.futures[key] = task
            return
        if not isinstance(task, GraphNode):
            task = as_node(key, task, graph.get_all_external_keys())
        if isinstance(task, Alias) and task.target == key:
            return
        if isinstance(layer, Blockwise | Elementwise):
            self.origins[key] = BLOCKWISE
        task = unwrapped(task)
        parts = [(key, task)]
        if is_fused(task) and self._declarations.has_declared(task):
            parts = list(unfuse(key, task))
        elif _takes_literal(key, task) and self._declarations.is_movable(task.func):
            parts = _split_input(key, task)
        if len(parts) > 1:
            self.origins.update((part, key) for part, _ in parts)
        self.tasks.update(parts)
        if layer.annotations:
            values = resolve(layer.annotations, key)
            self.annotations.update((part, values) for part, _ in parts)

    def layer_of(self, key: Key) -> Blockwise | None:
        """The unbuilt layer that makes `key`, if one does."""
        return self.unbuilt.get(key[0]) if type(key) is tuple and key else None

    def task(self, key: Key, *, build_layer: bool = False) -> GraphNode | None:
        """The task that makes `key`; None if it is outside the graph."""
        if (layer := self.layer_of(key)) is None:
            return self.tasks.get(key)
        if not build_layer and not layer.is_materialized():
            layer = layer.cull({key}, ())[0]  # type: ignore[assignment]
        return layer[key]  # type: ignore[index]

    def origin(self, key: Key) -> Key | None:
        return BLOCKWISE if self.layer_of(key) is not None else self.origins.get(key)

    def annotations_of(self, key: Key) -> Annotations | None:
        if (layer := self.layer_of(key)) is None:
            return self.annotations.get(key)
        return layer.annotations and resolve(layer.annotations, key)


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


def _takes_literal(key: Key, task: Any) -> bool:
    """Whether this is ``delayed(function)(data)``."""
    is_call = type(key) is not tuple and type(task) is Task and not task.dependencies
    return is_call and bool(task.args) and not isinstance(task.args[0], GraphNode)


def _split_input(key: Key, task: Task) -> list[tuple[Key, GraphNode]]:
    """Give the first argument a key of its own, so that the function can move."""
    data, *others = task.args
    name = f"input-{uuid.uuid4().hex}"
    call = Task(key, task.func, TaskRef(name), *others, **task.kwargs)
    return [(name, DataNode(name, data)), (key, call)]


def _can_wait(layer: Layer) -> bool:
    return (
        isinstance(layer, Blockwise)
        and layer.output_blocks is None
        and not any(each.produces_keys for each in layer.io_deps.values())
        and not any(
            isinstance(value, GraphNode) and value.dependencies for value, _ in layer.indices
        )
        and all(isinstance(k, str) and k.startswith("__dask") for k in layer.task.dependencies)
        and len(layer) > 0
    )


def _fuse_pure_layers(
    graph: HighLevelGraph, requested: Collection[Key], declarations: Declarations
) -> HighLevelGraph:
    """Let Dask fuse the blockwise layers that hold nothing of the user's, as it would anyway."""
    blockwise = {name: it for name, it in graph.layers.items() if isinstance(it, Blockwise)}
    if len(blockwise) < 2:
        return graph
    keep = {key[0] if type(key) is tuple else key for key in requested}
    for name, layer in blockwise.items():
        if layer.annotations or declarations.has_user_code(*specimens(name, layer)):
            keep |= {name, *graph.dependencies[name]}
    fused = optimize_blockwise(graph, keys=list(keep))
    for name, layer in fused.layers.items():
        if name in blockwise and layer is not blockwise[name]:
            layer.annotations = None  # a new layer takes those of an enclosing dask.annotate
    return fused


def specimens(name: Any, layer: Layer) -> Iterable[Any]:
    """Enough of a layer to tell which functions it calls, without building it."""
    if isinstance(layer, Blockwise):
        return [layer.task, *(value for value, index in layer.indices if index is None)]
    if not layer.is_materialized():
        return ()  # Dask's own, such as an overlap
    mapping = getattr(layer, "mapping", layer)
    if len(mapping) == 1:
        return map(_as_specimen, mapping.values())
    return map(_as_specimen, _one_of_each(name, mapping))


def _one_of_each(name: Any, mapping: Mapping[Any, Any]) -> Iterator[Any]:
    first = list(islice(mapping, 1))
    if isinstance(mapping, dict) and first:
        ends = first[0], next(reversed(mapping))
        if all(type(key) is tuple and key[0] == name for key in ends):
            return (mapping[key] for key in ends)
    families = {key[0] if type(key) is tuple else key: task for key, task in mapping.items()}
    return iter(families.values())


def _as_specimen(task: Any) -> Any:
    return DataNode("", task) if type(task) is list else task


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
