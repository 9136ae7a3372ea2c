"""`dh.cache`: a collection whose chunks go through the result cache.

The new collection has one layer, which holds the old graph. Each time that Dask asks for its tasks,
the cache pass makes them afresh, so whatever is stored by then has nothing upstream in the graph.
"""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, TypeVar

import dask
from dask.base import is_dask_collection, unpack_collections
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import key_split
from tlz import dissoc

from dask_hybrid.core import config
from dask_hybrid.core._compat import Task, TaskRef
from dask_hybrid.core.graph.fused import upstream
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.core.graph.reading import rewired
from dask_hybrid.core.graph.view import PLACEMENT
from dask_hybrid.functions.step import Inputs, Step, checked_inputs
from dask_hybrid.optimizer.mutable_graph import MutableGraph, renamed
from dask_hybrid.optimizer.passes import caching
from dask_hybrid.optimizer.passes.caching import facts_of
from dask_hybrid.optimizer.passes.fusion import Preference
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.rebuilding import ByKey, Layers, rebuild, sort_collections
from dask_hybrid.optimizer.resultcache.cache import Declaration, declaration_of, logger, warn_once
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
from dask_hybrid.optimizer.resultcache.reach import declared_inputs
from dask_hybrid.optimizer.stages import Stages

T = TypeVar("T")

_MOST_NAMED = 3  # columns or variables in a default name


def cache(collection: T, *, inputs: Inputs = None, name: str | None = None) -> T:
    """Keep a collection's chunks on disk, for this process and for later ones.

    When a chunk is computed, it is loaded if the code, the arguments and the files behind it are
    unchanged, and nothing upstream runs. Otherwise it is computed and stored. Asking is your word
    that the functions behind it depend only on their arguments and on what they read. This call
    computes nothing, but for the quantiles that Dask needs to plan a dataframe's sort.

    Parameters
    ----------
    collection : Dask array, dataframe, bag or delayed object, or a chunked xarray object
        Each node of a ``DataTree`` is cached apart.
    inputs : path, glob, URL, function without arguments, or a list of them
        The files that your functions read out of Python's sight, as OpenCV, HDF5 and SQLite do.
        A change to any makes every chunk stale. ``inputs=[]`` says that the compiled packages
        which the cache does not know read none. Dask's and xarray's own readers need none.
    name : str, optional
        What messages and ``dask-hybrid cache`` call it. By default it is named after its own name,
        its columns or variables, or the last of your functions.

    Returns
    -------
    A collection of the same kind, with the same values.

    Examples
    --------
    >>> climate = dh.cache(temperature.groupby("time.month").mean(), name="climate")
    >>> climate.compute()  # slow once
    >>> print(dh.explain(climate))  # how many chunks are stored, and why the others are not
    """
    if not (name is None or (isinstance(name, str) and name.strip())):
        raise TypeError(f"name= takes a string that is not empty, not {name!r}.")
    given = checked_inputs(inputs, "dh.cache")
    declared = None if given is None else declared_inputs(given, (), {})
    lazy: Any = collection
    is_tree = hasattr(type(lazy), "map_over_datasets")
    if is_tree and any(is_dask_collection(n.dataset) for n in lazy.subtree):
        each = partial(cache, inputs=declared, name=name)
        return lazy.map_over_datasets(lambda data: each(data) if is_dask_collection(data) else data)
    places, frames = sort_collections([lazy]) if is_dask_collection(lazy) else ([], [])
    if not (places or frames):
        raise TypeError(
            "dh.cache takes one lazy collection, such as a Dask array or a chunked xarray object."
            f" This {type(collection).__name__} is not one; call dh.cache before compute()."
        )
    request = _Request([], name or _name_of(lazy), declared)
    if frames:
        return _cached_frames([lazy], request, name)[0]
    layer = CachedLayer(lazy.__dask_graph__(), list(flatten(lazy.__dask_keys__())), request, name)
    if layer.obstacle:
        warn_once(layer.obstacle)
        return collection
    layer_of = dict.fromkeys(layer.renames.values(), layer.name)
    built = Layers({layer.name: layer}, {layer.name: set()}, layer_of)  # type: ignore[dict-item]
    return rebuild(lazy, built, layer.renames, finished=True)


def _cached_frames(frames: Sequence[Any], request: _Request, name: str | None) -> Sequence[Any]:
    from dask_hybrid.optimizer.frames import frame_from_layer, lower_whole

    def compute(*quantiles: Any) -> Sequence[Any]:
        return dask.compute(*_cached_frames(quantiles, request, name))

    exprs, graph = lower_whole(frames, compute)
    keys = [expr.__dask_keys__() for expr in exprs]
    layer = CachedLayer(graph, list(flatten(keys)), request, name)
    if layer.obstacle:
        warn_once(layer.obstacle)
        return frames
    tasks = layer if len(frames) == 1 else layer.mapping  # One plan shares what is upstream.
    new_keys = ([layer.renames[key] for key in each] for each in keys)
    return list(map(partial(frame_from_layer, tasks), exprs, new_keys))


def result_of_step(step: Step, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a step with ``cache=True`` returns for lazy arguments: its `result`, cached."""
    if not config.get("optimizer.cache"):
        return result
    collections, repack = unpack_collections(result)
    if not collections:
        warn_once(f"{step.__name__} computes its lazy argument itself; return a lazy result")
        return result
    inputs = None if step.inputs is None else declared_inputs(step.inputs, args, kwargs)
    return repack([cache(each, inputs=inputs, name=step.__name__) for each in collections])[0]


def keep(value: Any, identity: int) -> Any:
    """The task whose result is stored. `identity` brings ``name=`` and ``inputs=`` into its key."""
    return value


class _Request(NamedTuple):
    """One call of `cache`."""

    keys: list[Key]
    name: str | None  # None: after the last of the user's functions
    inputs: Sequence[str] | None


class CachedLayer(Layer):
    """The tasks that load or compute the results of `keys`, under the keys in `renames`.

    Attributes
    ----------
    written
        The graph with a `keep` task after each of `keys`, and with no layer of this kind.
    requests
        Those of the layers of this kind that were upstream, and then its own.
    """

    has_legacy_tasks = False

    def __init__(
        self, graph: Mapping[Any, Any], keys: Sequence[Key], request: _Request, name: str | None
    ) -> None:
        super().__init__()
        self.annotations = None  # not those of an enclosing dask.annotate
        token = uuid.uuid4().hex  # Under its old key, a persisted result would be used.
        self.name = f"cached-{token}"
        self.renames: dict[Any, Any] = {key: renamed(key, token) for key in keys}
        identity = int(hashlib.sha256(ascii((name, request.inputs)).encode()).hexdigest(), 16)
        ends = {new: Task(new, keep, TaskRef(old), identity) for old, new in self.renames.items()}
        layers, below, self.requests = _unfolded(graph)
        below[self.name], layers[self.name] = set(layers), MaterializedLayer(ends)
        layers[self.name].annotations = None
        self.written = HighLevelGraph(layers, below)
        self._stages = Stages(self.written, list(ends), PurityScanner())
        stages = (each for each in reversed(self._stages.all) if not each.requested)  # not `keep`
        users = (stage.op.name for stage in stages if stage.callees.has_user_code)
        title = request.name or next(users, None) or key_split(family(keys[0]))
        self.requests.append(request._replace(keys=list(ends), name=title))

    @property
    def obstacle(self) -> str | None:
        """Why nothing of it can be stored, if the graph already shows that."""
        for stage in self._stages.all:
            if iscoroutinefunction(getattr(stage.task, "func", None)):
                return f"{stage.op.name} is an async function, whose reads cannot be recorded"
            for step in stage.callees.steps:
                if step.forbids_caching:
                    return f"{step.forbids_caching}; call dh.cache on what comes before it"
        return None

    def laid_out(self, keys: Collection[Key]) -> tuple[MutableGraph, caching.CacheLayout]:
        """The tasks behind `keys` after the cache pass, as if nothing were stored."""
        graph = MutableGraph(self._stages, keys)
        points: dict[Key, str] = {}
        declared: dict[Key, Declaration] = {}
        _rename_shuffles(graph)
        for request in reversed(self.requests):  # The nearest one's inputs= cover a task.
            own = [key for key in request.keys if key in graph.tasks]
            points.update(dict.fromkeys(own, str(request.name)))
            if request.inputs is not None:
                declared |= dict.fromkeys(
                    upstream(graph.tasks, own), declaration_of(request.inputs)
                )
            elif declared:  # Its entries would outlive a correction of a later inputs=.
                declared = dissoc(declared, *upstream(graph.tasks, own))
        return graph, caching.insert_cache_points(graph, points, Preference().device, declared)

    def planned(self, keys: Collection[Key] | None = None) -> MaterializedLayer:
        """The tasks that `keys`, or else all its results, need as things are now."""
        graph, layout = self.laid_out(self.get_output_keys() if keys is None else keys)
        fingerprinter = Fingerprinter()
        if logger.isEnabledFor(logging.INFO):
            for line in facts_of([layout], fingerprinter).lines:
                logger.info("%s", line)
        caching.skip_upstream_of_hits(graph, layout, fingerprinter)
        layer = MaterializedLayer(graph.futures | graph.tasks)
        layer.annotations = _by_key(graph) or None
        return layer

    def get_output_keys(self) -> Any:
        return dict.fromkeys(self.renames.values()).keys()

    def cull(self, keys: Any, all_hlg_keys: Any) -> tuple[Layer, Mapping[Any, set[Any]]]:
        wanted = [key for key in self.renames.values() if key in keys]
        layer = self.planned(wanted) if wanted else MaterializedLayer({})
        return layer, {key: set() for key in wanted}

    def __reduce__(self) -> tuple[Any, ...]:
        # It is on its way to a scheduler, which must not hash the user's code.
        layer = self.planned()
        return MaterializedLayer, (layer.mapping, layer.annotations)

    # What reads it as a mapping gets one plan. That stays right, since each task checks its entry.
    @cached_property
    def mapping(self) -> Mapping[Any, Any]:
        return self.planned().mapping

    def is_materialized(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        return self.mapping[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.mapping)

    def __len__(self) -> int:
        return len(self.mapping)


def cached_layers(collections: Iterable[Any]) -> list[CachedLayer]:
    """The layers that `cache` made, in the graphs of `collections`."""
    collections, found = list(collections), list[Any]()
    places, frames = sort_collections(collections)
    for i in places:
        found += getattr(collections[i].__dask_graph__(), "layers", {}).values()
    for i in frames:
        found += (operand for expr in collections[i].expr.walk() for operand in expr.operands)
    return list({each.name: each for each in found if isinstance(each, CachedLayer)}.values())


def _name_of(collection: Any) -> str | None:
    """What the user calls the data of a table or an xarray object."""
    kind = type(collection).__name__.removesuffix("View")  # as a tree's node is
    if kind in ("DataArray", "Series") and isinstance(collection.name, str):
        return collection.name
    if kind in ("Dataset", "DataFrame"):
        names = list(collection.columns if kind == "DataFrame" else collection.data_vars)
        return "+".join(map(str, names[:_MOST_NAMED])) + "+..." * (len(names) > _MOST_NAMED)
    return None


def _unfolded(graph: Any) -> tuple[dict[str, Any], dict[str, set[str]], list[_Request]]:
    """The layers and dependencies of `graph` as it was written, and the requests in it."""
    if not isinstance(graph, HighLevelGraph):
        graph = HighLevelGraph.from_collections(f"graph-{uuid.uuid4().hex}", dict(graph))
    layers, below = dict(graph.layers), dict(graph.dependencies)
    requests: list[_Request] = []
    for name, layer in graph.layers.items():
        if isinstance(layer, CachedLayer):
            layers[name], below[name] = MaterializedLayer({}), {layer.name}
            layers.update(layer.written.layers)
            below.update(layer.written.dependencies)
            requests += layer.requests
    return layers, below, requests


def _rename_shuffles(graph: MutableGraph) -> None:
    """Give each P2P shuffle a new id and new keys, and its inputs too.

    The scheduler knows a shuffle by them, and may hold an older run of it on older files.
    """
    tasks: dict[Any, Any] = graph.tasks
    if not (shuffling := caching.tasks_of_shuffles(tasks)):
        return
    from dask_hybrid.core._compat import barrier_key

    token = uuid.uuid4().hex
    barriers = {key: tasks[key].spec for key in shuffling if hasattr(tasks[key], "spec")}
    ids = {spec.id: uuid.uuid4().hex for spec in barriers.values()}
    inputs = (need for key in shuffling for need in tasks[key].dependencies if need in tasks)
    renames = {key: renamed(key, token) for key in (*shuffling, *inputs)}
    renames |= {key: barrier_key(ids[spec.id]) for key, spec in barriers.items()}
    graph.tasks = {}
    for key, task in tasks.items():
        new = renames.get(key, key)
        if key in shuffling:
            values = (getattr(each, "value", each) for each in task.args)
            args = [
                ids.get(value, each) if type(value) is str else each
                for each, value in zip(task.args, values, strict=True)
            ]
            spec = barriers.get(key)
            extra = {"spec": dataclasses.replace(spec, id=ids[spec.id])} if spec else {}
            task = type(task)(key, task.func, *args, **task.kwargs, **extra)
        is_touched = key in renames or not renames.keys().isdisjoint(task.dependencies)
        graph.tasks[new] = rewired(task, new, renames) if is_touched else task
        graph.stage[new] = graph.stage[key]
        if key in graph.annotations:
            graph.annotations[new] = graph.annotations.pop(key)


def _by_key(graph: MutableGraph) -> dict[str, ByKey]:
    """The annotations of the tasks, as those of one layer."""
    values: dict[str, dict[Key, Any]] = {}
    for key, notes in graph.annotations.items():
        for name, value in notes.items():
            values.setdefault(name, {})[key] = value
    return {name: ByKey(each, PLACEMENT.get(name, 0)) for name, each in values.items()}
