"""A quick look at a graph's layers, so that one with nothing to gain costs almost nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from dask._task_spec import DataNode
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.optimizer.graph import specimens
from dask_hybrid.optimizer.trust import Scanner


def may_gain(
    graph: HighLevelGraph, delayed: Collection[object], scanner: Scanner, *, fuse: bool
) -> bool:
    """False if no pass can do anything. `delayed` are the keys of the delayed objects asked for."""
    for name, layer in graph.layers.items():
        traits = scanner.scan(*specimens(name, layer))
        if traits.steps or (fuse and (traits.hybrids or layer.annotations)):
            return True
    return fuse and bool(delayed) and _may_have_chain(graph, delayed)


def _may_have_chain(graph: HighLevelGraph, requested: Collection[object]) -> bool:
    layers, dependencies = graph.layers, graph.dependencies
    if any(len(layer) != 1 for layer in layers.values()):
        return True
    uses = Counter(name for names in dependencies.values() for name in names)
    for names in dependencies.values():
        private = [
            name
            for name in names
            if uses[name] == 1
            and name not in requested
            and not (name in layers and isinstance(layers[name].get(name), DataNode))
        ]
        if len(private) == 1:
            return True
    return False
