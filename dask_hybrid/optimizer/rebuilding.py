"""From rewritten tasks back to collections of the kinds that came in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from dask.bag.core import Bag, Item
from dask.core import flatten
from dask.delayed import Delayed, DelayedLeaf
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_hybrid.optimizer.mutable_graph import MutableGraph, family

Key = Hashable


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
        if all(isinstance(layers.get(family(key)), Finished) for key in flatten([keys])):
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


@dataclass(frozen=True)
class ByKey:
    """An annotation that differs between the tasks of a layer."""

    values: dict[Key, Any]

    def __call__(self, key: Key) -> Any:
        return self.values.get(key, 0)


class Rebuilder:
    """Makes the collections. `finished` keeps Dask from fusing them again."""

    def __init__(
        self,
        draft: MutableGraph,
        futures: Mapping[Key, Any],
        renames: Mapping[Key, Key],
        token: str,
        *,
        finished: bool,
    ) -> None:
        self._renames, self._finished = renames, finished
        self._layers: dict[str, MaterializedLayer] = {}
        self._below: dict[str, set[str]] = {}
        self._home: dict[Key, str] = {}
        self._graphs: dict[str, HighLevelGraph] = {}
        if futures:
            self._add(f"held-{token}", dict(futures), None, set())
        # A layer has one set of annotations. Levels keep the layers free of cycles.
        groups: dict[tuple[int, str], dict[Key, Any]] = defaultdict(dict)
        place: dict[Key, tuple[int, str]] = {}
        for key, task in draft.tasks.items():
            notes = draft.annotations.get(key)
            kind = repr([(k, k == "priority" or v) for k, v in notes.items()]) if notes else ""
            above = (place[need] for need in task.dependencies if need in place)
            place[key] = max((level + (other != kind) for level, other in above), default=0), kind
            groups[place[key]][key] = task
        for number, (_, tasks) in enumerate(sorted(groups.items())):
            notes = dict(draft.annotations.get(next(iter(tasks)), {}))
            if "priority" in notes:
                ranks = {key: draft.annotations[key]["priority"] for key in tasks}
                notes["priority"] = (
                    ByKey(ranks) if len(set(ranks.values())) > 1 else notes["priority"]
                )
            needs = (need for task in tasks.values() for need in task.dependencies)
            below = {self._home[need] for need in needs if need in self._home}
            self._add(f"optimized-{number}-{token}", tasks, notes or None, below)

    def _add(self, name: str, tasks: dict[Key, Any], notes: Any, below: set[str]) -> None:
        self._layers[name] = MaterializedLayer(tasks)
        self._layers[name].annotations = notes  # not those of an enclosing dask.annotate
        self._below[name] = below
        self._home.update(dict.fromkeys(tasks, name))

    def rebuild(self, collection: Any) -> Any:
        if isinstance(
            collection, DelayedLeaf
        ):  # a constant, or a function that is yet to be called
            return collection
        keys = list(flatten(collection.__dask_keys__()))
        new = [self._renames.get(key, key) for key in keys]
        if not all(key in self._home for key in new):  # it only names results on the cluster
            return collection
        if isinstance(collection, Delayed):
            layer = self._home[new[0]]
            if layer not in self._graphs:
                self._graphs[layer] = HighLevelGraph(self._layers, self._below).cull_layers([layer])
            return Delayed(new[0], self._graphs[layer], collection._length, layer)

        names = dict(zip(map(family, keys), map(family, new), strict=True))
        layers, below = dict(self._layers), dict(self._below)
        for key in new:
            if (name := family(key)) not in layers:
                layers[name] = (Finished if self._finished else MaterializedLayer)({})
                layers[name].annotations, below[name] = None, set()
            below[name].add(self._home[key])
        graph = HighLevelGraph(layers, below).cull_layers(names.values())
        if type(collection) in (Bag, OptimizedBag):
            return OptimizedBag(graph, family(new[0]), collection.npartitions)
        if type(collection) in (Item, OptimizedItem):
            return OptimizedItem(graph, new[0], layer=family(new[0]))
        rebuild, arguments = collection.__dask_postpersist__()
        renames = {old: name for old, name in names.items() if old != name}
        result = rebuild(graph, *arguments, **({"rename": renames} if renames else {}))
        if type(result).__module__ == "dask.array.core":
            from dask_hybrid.optimizer.optimized_array import OptimizedArray

            return OptimizedArray(graph, result.name, result.chunks, result.dtype, result._meta)
        return result
