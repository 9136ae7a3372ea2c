"""The array rewrites for `optimize`, in a graph that no other pass has changed."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core.graph.sharing import shared_names
from dask_hybrid.core.graph.view import specimens
from dask_hybrid.optimizer.arrays.layers import layer_order
from dask_hybrid.optimizer.arrays.rewriting import LeftToDask, Rewritten, rewrite
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.rebuilding import Layers, rebuild


def rewrite_arrays(arrays: Sequence[Any], scanner: PurityScanner) -> Rewritten | None:
    """None if the tasks must remain Dask's."""
    graph = HighLevelGraph.merge(*(each.__dask_graph__() for each in arrays))
    if any(layer.annotations for layer in graph.layers.values()):
        return None
    once: set[str] = set()  # the layers that must not run a second time
    for name in layer_order(graph):
        follows = not once.isdisjoint(graph.dependencies.get(name, ()))
        if follows or scanner.has_user_code(*specimens(name, graph.layers[name])):
            once.add(name)
    keys = list(flatten([each.__dask_keys__() for each in arrays]))
    try:
        return rewrite(graph, keys, separately=True, shared=once and once & shared_names(graph))
    except LeftToDask:
        return None


def rebuilt(arrays: Sequence[Any], rewritten: Rewritten) -> list[Any]:
    layers, token = Layers(), uuid.uuid4().hex
    if futures := rewritten.futures:
        layers.add(f"held-{token}", futures, None)
    layers.add(f"optimized-{token}", rewritten.tasks, None)
    return [rebuild(each, layers, {}, finished=True) for each in arrays]
