"""The collections that `optimize` returns, which Dask does not fuse again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dask.bag.core import Bag, Item
from dask.core import flatten
from dask.highlevelgraph import MaterializedLayer

from dask_hybrid.core.graph.protocols import family


class Finished(MaterializedLayer):
    """The top layer of a collection that has been fused here. Its tasks are in the layers below."""


class UnlessFinished:
    """Dask's own optimizer for a kind of collection, which leaves a finished graph alone.

    Dask would fuse that again and drop its annotations; after a further operation it is needed.
    """

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        layers = getattr(graph, "layers", {})
        ends = list(flatten([keys]))
        # `compute` asks for a last task that joins the chunks.
        joins = [key for key in ends if type(key) is str and key.startswith("finalize-")]
        chunks = [need for key in joins for need in graph[key].dependencies]
        names = set(map(family, (*ends, *chunks))).difference(joins)
        if all(isinstance(layers.get(name), Finished) for name in names):
            return graph.cull([keys])
        return self.stock(graph, keys, **options)

    # `dask.compute` groups collections by their optimizer and returns the results group by group.
    # With an optimizer of our own, compute(fast, plain, fast) would swap its last two results.
    def __eq__(self, other: object) -> bool:
        return self.stock == getattr(other, "stock", other)

    def __hash__(self) -> int:
        return hash(self.stock)


class OptimizedBag(Bag):
    @property
    def __dask_optimize__(self) -> UnlessFinished:  # type: ignore[override]
        return UnlessFinished(Bag.__dask_optimize__)


class OptimizedItem(Item):
    @property
    def __dask_optimize__(self) -> UnlessFinished:  # type: ignore[override]
        return UnlessFinished(Item.__dask_optimize__)
