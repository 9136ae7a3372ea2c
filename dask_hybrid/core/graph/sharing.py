"""Which of a graph's results the program can still ask for by other means.

`optimize` must not fuse such a result away, or a function behind it would run a second time.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core.graph.protocols import family


def shared_names(graph: HighLevelGraph) -> set[Any]:
    """The names of the keys that another live collection ends in, or reads.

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
