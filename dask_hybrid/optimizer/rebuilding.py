"""Which collections can be rewritten, and making them anew from tasks that Dask leaves alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from dask.bag.core import Bag, Item
from dask.blockwise import Blockwise
from dask.core import flatten
from dask.delayed import Delayed, DelayedLeaf
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from dask_hybrid.core._compat import Expr
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.optimizer.mutable_graph import MutableGraph

# The packages whose collections can be rebuilt from new tasks. Any other comes back as it is.
_KNOWN = ("dask", "dask_cudf", "dask_hybrid", "xarray")


def sort_collections(collections: Sequence[Any]) -> tuple[list[int], list[int]]:
    """The positions of those that are graphs of tasks, and of those that are dataframes."""
    places, frame_places = [], []
    for i, collection in enumerate(collections):
        if isinstance(collection, Delayed):
            places.append(i)
        elif not any(cls.__module__.partition(".")[0] in _KNOWN for cls in _kinds(collection)):
            continue
        # A dataframe or a dataset would take `.expr` for the name of a column.
        elif not (hasattr(type(collection), "expr") and isinstance(collection.expr, Expr)):
            places += [i] if isinstance(collection.__dask_graph__(), Mapping) else []
        elif not type(collection.expr).__module__.startswith("dask.array"):
            frame_places.append(i)
    return places, frame_places


def _kinds(collection: Any) -> list[type]:
    """Its classes that define a collection, which Dask's mixins and protocols do not."""
    classes = type(collection).__mro__
    return [c for c in classes if "__dask_keys__" in vars(c) and c.__module__ != "dask.typing"][:1]


class Finished(MaterializedLayer):
    """The layer of a result that has been fused here. Its tasks are in the layers below."""


class StandIn(Finished):
    """Takes the place of a layer that other collections read too, whose keys are `written`."""

    written: Set[Key]


def written_keys(layer: Layer) -> Set[Key]:
    """Those of a layer that Dask could fuse into another collection; otherwise none."""
    if isinstance(layer, StandIn):
        return layer.written
    return layer.get_output_keys() if isinstance(layer, Blockwise) else set()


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


def _optimized_array(*arguments: Any) -> Any:
    return _array_class()(*arguments)


@cache
def _array_class() -> type:
    from dask.array.core import Array  # slow to import

    class OptimizedArray(Array):
        __slots__ = ()

        @property
        def __dask_optimize__(self) -> UnlessFinished:  # type: ignore[override]
            return UnlessFinished(Array.__dask_optimize__)

        def __reduce__(self) -> tuple[Any, ...]:
            return _optimized_array, super().__reduce__()[1]

    return OptimizedArray


@dataclass(frozen=True)
class ByKey:
    """An annotation that differs between the tasks of a layer."""

    values: dict[Key, Any]
    default: Any = 0

    def __call__(self, key: Key) -> Any:
        return self.values.get(key, self.default)


@dataclass
class Layers:
    """The rewritten tasks as the layers of a `HighLevelGraph`, which all the collections share."""

    layers: dict[str, MaterializedLayer] = field(default_factory=dict)
    dependencies: dict[str, set[str]] = field(default_factory=dict)
    layer_of: dict[Key, str] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)
    _graphs: dict[str, HighLevelGraph] = field(default_factory=dict)

    def add(self, name: str, tasks: dict[Any, Any], annotations: Any) -> None:
        needs = (need for task in tasks.values() for need in getattr(task, "dependencies", ()))
        self.dependencies[name] = {self.layer_of[need] for need in needs if need in self.layer_of}
        self.layers[name] = MaterializedLayer(tasks)
        self.layers[name].annotations = annotations  # not those of an enclosing dask.annotate
        self.layer_of.update(dict.fromkeys(tasks, name))

    def name_shared(self, shared: Mapping[str, Layer]) -> None:
        """Add an empty layer for each of the written ones that other collections read too.

        Dask would otherwise see only one reader, and fuse the layer's functions into that as well.
        In a joint graph it may take the written layer's place, so all its keys must be here.
        """
        for name, layer in shared.items():
            if (keys := written_keys(layer)) and self.layer_of.keys() >= keys:
                self.layers[name] = stand_in = StandIn({})
                stand_in.annotations, stand_in.written = None, keys
                self.dependencies[name] = {self.layer_of[key] for key in keys}
                self.shared.add(name)

    def graph_up_to(self, name: str) -> HighLevelGraph:
        if name not in self._graphs:
            self._graphs[name] = HighLevelGraph(self.layers, self.dependencies).cull_layers([name])
        return self._graphs[name]


def build_layers(graph: MutableGraph, token: str) -> Layers:
    built = Layers()
    built.add(f"held-{token}", dict(graph.futures), None)
    # A layer has one set of annotations. Levels keep the layers free of cycles.
    groups: dict[tuple[int, str], dict[Key, Any]] = defaultdict(dict)
    place: dict[Key, tuple[int, str]] = {}
    for key, task in graph.tasks.items():
        notes = graph.annotations.get(key)
        kind = repr([(k, k == "priority" or v) for k, v in notes.items()]) if notes else ""
        above = (place[need] for need in task.dependencies if need in place)
        place[key] = max((level + (other != kind) for level, other in above), default=0), kind
        groups[place[key]][key] = task
    for number, (_, tasks) in enumerate(sorted(groups.items())):
        notes = dict(graph.annotations.get(next(iter(tasks)), {}))
        if "priority" in notes:
            priorities = {key: graph.annotations[key]["priority"] for key in tasks}
            if len(set(priorities.values())) > 1:
                notes["priority"] = ByKey(priorities)
        built.add(f"optimized-{number}-{token}", tasks, notes or None)
    return built


def rebuild(collection: Any, built: Layers, renames: Mapping[Key, Key], *, finished: bool) -> Any:
    """`collection`, made of the new tasks. `finished` keeps Dask from fusing them again."""
    if isinstance(collection, DelayedLeaf):  # a constant, or a function that is yet to be called
        return collection
    keys = list(flatten(collection.__dask_keys__()))
    new = [renames.get(key, key) for key in keys]
    if not all(key in built.layer_of for key in new):  # It only names results on the cluster.
        return collection
    if isinstance(collection, Delayed):
        layer = built.layer_of[new[0]]
        return Delayed(new[0], built.graph_up_to(layer), collection._length, layer)

    names = dict(zip(map(family, keys), map(family, new), strict=True))
    layers, dependencies = dict(built.layers), dict(built.dependencies)
    below = getattr(collection.__dask_graph__(), "dependencies", {}) if built.shared else {}
    for old, name in names.items():
        layers[name] = (Finished if finished else MaterializedLayer)({})
        behind = toposort(below.get(old, ()), lambda each: below.get(each, ()))
        layers[name].annotations, dependencies[name] = None, built.shared.intersection(behind)
    for key in new:
        dependencies[family(key)].add(built.layer_of[key])
    graph = HighLevelGraph(layers, dependencies).cull_layers(names.values())
    if type(collection) in (Bag, OptimizedBag):
        return OptimizedBag(graph, family(new[0]), collection.npartitions)
    if type(collection) in (Item, OptimizedItem):
        return OptimizedItem(graph, new[0], layer=family(new[0]))
    make, arguments = collection.__dask_postpersist__()
    changed = {old: name for old, name in names.items() if old != name}
    result = make(graph, *arguments, **({"rename": changed} if changed else {}))
    if type(result).__module__ == "dask.array.core":
        return _optimized_array(graph, result.name, result.chunks, result.dtype, result._meta)
    return result
