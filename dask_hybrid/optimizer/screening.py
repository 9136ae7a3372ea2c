"""A quick look at a graph's layers, so that one with nothing to gain costs almost nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from itertools import chain
from typing import Any

from dask.core import get_dependencies
from dask.highlevelgraph import HighLevelGraph
from dask.utils import ensure_dict

from dask_hybrid.core._compat import GraphNode, Task
from dask_hybrid.core.graph.protocols import family
from dask_hybrid.core.graph.subgraph import toposort
from dask_hybrid.core.graph.view import specimens, spread
from dask_hybrid.optimizer.passes.fusion import LEAST_SAVED
from dask_hybrid.optimizer.pipeline.callees import PurityScanner

_FEW = 32  # partitions; a filter's sample takes this many


def may_gain(
    graph: HighLevelGraph, delayed: Collection[object], scanner: PurityScanner, *, fuse: bool
) -> bool:
    """False if no pass can do anything. `delayed` are the keys of the delayed objects asked for."""
    if fuse and delayed and _may_have_chain(graph, delayed):
        return True
    for name, layer in graph.layers.items():
        callees = scanner.scan(*specimens(name, layer))
        if callees.steps or (fuse and (callees.hybrids or layer.annotations)):
            return True
    return False


def miniature(
    graph: HighLevelGraph, scanner: PurityScanner
) -> tuple[HighLevelGraph, list[Any]] | None:
    """A few partitions of a large bag's steps, and their keys, if steps are all that can gain.

    Reading all of a bag's tasks costs a quarter of running them, if they are tiny. Where the
    miniature has nothing to gain, neither has the whole.
    """
    names = []
    for name, layer in graph.layers.items():
        callees = scanner.scan(*specimens(name, layer))
        if callees.hybrids or layer.annotations:
            return None
        if callees.steps:
            if not layer.is_materialized() or len(layer) < 8 * _FEW or (name, 0) not in layer:
                return None
            names.append(name)
    earlier = [each for name in names for each in graph.dependencies[name]]
    inner = set(toposort(earlier, lambda name: graph.dependencies.get(name, ())))
    last = [name for name in names if name not in inner]
    keys = [key for name in last for key in spread(list(graph.layers[name]), _FEW)]
    tasks = ensure_dict(graph.cull_layers(last))
    needed = toposort(keys, lambda key: get_dependencies(tasks, key) if key in tasks else ())
    if not keys or len(needed) > len(tasks) / 4:
        return None
    few = {key: tasks[key] for key in needed if key in tasks}
    return HighLevelGraph({"miniature": few}, {"miniature": set()}), keys


def _may_have_chain(graph: HighLevelGraph, requested: Collection[object]) -> bool:
    """Whether enough delayed tasks feed just one other, which has no second such input."""
    tasks: dict[Any, Any] = {}
    unfused = 0
    for name, layer in graph.layers.items():
        if len(layer) > 1 and (not layer.is_materialized() or family(next(iter(layer))) == name):
            unfused += 1  # a collection's own layer
        else:
            tasks.update(getattr(layer, "mapping", layer))
    needs = [task.dependencies for task in tasks.values() if isinstance(task, GraphNode)]
    if unfused > 1 or any(type(task) is tuple for task in tasks.values()):
        return True
    uses = Counter(chain.from_iterable(needs))
    # Dask has already fused the tasks of collections, whose keys are tuples.
    private = {
        key
        for key, count in uses.items()
        if count == 1
        and type(key) is not tuple
        and key not in requested
        and isinstance(tasks.get(key), Task)
    }
    links = sum(len(each & private) == 1 for each in needs) if private else 0
    return links > LEAST_SAVED * len(tasks) / 2
