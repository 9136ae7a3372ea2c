"""One view of the graphs of several collections, in which blockwise layers stay unbuilt."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from dask.blockwise import Blockwise, optimize_blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from dask_hybrid._compat import Alias, DataNode, GraphNode, TaskRef, convert_legacy_task
from dask_hybrid.graph.purity import NOTHING, PurityScanner
from dask_hybrid.graph.unfusing import is_fused, split_input, unfuse, unwrapped

Key = Hashable
Annotations = Mapping[str, Any]
#: The origin of tasks from blockwise layers, which Dask fuses also where they have several inputs.
BLOCKWISE = "blockwise"
#: The annotations that say where a task runs, each with the value that says nothing.
PLACEMENT: dict[str, Any] = {"resources": {}, "workers": (), "allow_other_workers": False}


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
        self, graph: HighLevelGraph, requested: Collection[Key], scanner: PurityScanner
    ) -> None:
        self.requested = set(requested)
        self.scanner = scanner
        self.tasks: dict[Key, GraphNode] = {}
        self.unbuilt: dict[str, Blockwise] = {}
        self.annotations: dict[Key, Annotations] = {}
        self.origins: dict[Key, Key] = {}
        self.futures: dict[Key, Any] = {}
        graph = _fuse_pure_layers(graph, requested, scanner)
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
            task = convert_legacy_task(key, task, graph.get_all_external_keys())  # type: ignore[arg-type]
            task = task if isinstance(task, GraphNode) else DataNode(key, task)
        if isinstance(task, Alias) and task.target == key:
            return
        if isinstance(layer, Blockwise | Elementwise):
            self.origins[key] = BLOCKWISE
        task = unwrapped(task)
        parts = [(key, task)]
        if is_fused(task) and any(self.scanner.scan(task)[:2]):
            parts = list(unfuse(key, task))
        elif not task.dependencies and type(key) is not tuple:
            parts = list(split_input(key, task))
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
    graph: HighLevelGraph, requested: Collection[Key], scanner: PurityScanner
) -> HighLevelGraph:
    """Let Dask fuse the blockwise layers that hold nothing of the user's, as it would anyway."""
    blockwise = {name: it for name, it in graph.layers.items() if isinstance(it, Blockwise)}
    if len(blockwise) < 2:
        return graph
    keep = {key[0] if type(key) is tuple else key for key in requested}
    for name, layer in blockwise.items():
        if layer.annotations or scanner.scan(*specimens(name, layer))[:3] != NOTHING[:3]:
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
        return map(_as_node, mapping.values())
    return map(_as_node, _one_of_each(name, mapping))


def _one_of_each(name: Any, mapping: Mapping[Any, Any]) -> Iterator[Any]:
    first = list(islice(mapping, 1))
    if isinstance(mapping, dict) and first:
        ends = first[0], next(reversed(mapping))
        if all(type(key) is tuple and key[0] == name for key in ends):
            return (mapping[key] for key in ends)
    families = {key[0] if type(key) is tuple else key: task for key, task in mapping.items()}
    return iter(families.values())


def _as_node(task: Any) -> Any:
    return DataNode("", task) if type(task) is list else task
