"""One call of the optimizer: screen the graph, plan it, and then run the passes in their order."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core import config
from dask_hybrid.core._compat import GraphNode, Task
from dask_hybrid.core.display import listing
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.core.graph.view import shared_names, specimens
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.passes.fusion import LEAST_SAVED
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.planner import PlanReason
from dask_hybrid.optimizer.planning import GraphPlan, apply_orders, plan_graph
from dask_hybrid.optimizer.rebuilding import Layers, build_layers, rebuild, sort_collections
from dask_hybrid.optimizer.stages import Stages

if TYPE_CHECKING:
    from dask_hybrid.optimizer.arrays.rewriting import Rewritten
    from dask_hybrid.optimizer.frames import LoweredFrames
    from dask_hybrid.optimizer.passes.caching import CacheLayout


@dataclass
class Outcome:
    """The new collections, or the same where nothing changed, and how they came about."""

    results: list[Any]
    switches: dict[str, Any]
    places: list[int]  # of the collections that are graphs of tasks
    frame_places: list[int]  # and of those that are dataframes
    notes: list[PlanReason] = field(default_factory=list)  # about the graph as a whole
    plan: GraphPlan | None = None
    rewritten: MutableGraph | None = None  # if anything was rewritten
    cache_layout: CacheLayout | None = None
    arrays: Rewritten | None = None  # if the array rewrites were all that changed anything


def run_passes(
    collections: Sequence[Any], switches: Mapping[str, Any], *, thorough: bool = False
) -> Outcome:
    """Optimize `collections`. `thorough` also measures graphs that have nothing to gain."""
    on = {name: config.get(f"optimizer.{name}", v, argument=name) for name, v in switches.items()}
    outcome, scanner = (
        Outcome(list(collections), on, *sort_collections(collections)),
        PurityScanner(),
    )
    arrays = [i for i in outcome.places if on["fuse"] and _is_array(collections[i])]
    _run_step_passes(outcome, scanner, tiles=bool(arrays), thorough=thorough)
    if arrays and not outcome.rewritten:
        _run_array_rewrites(outcome, scanner, arrays)
    return outcome


def _run_step_passes(
    outcome: Outcome, scanner: PurityScanner, *, tiles: bool, thorough: bool
) -> None:
    ours, on, frames = [outcome.results[i] for i in outcome.places], outcome.switches, None
    graphs = [each.__dask_graph__() for each in ours]
    if tables := [outcome.results[i] for i in outcome.frame_places]:
        from dask_hybrid.optimizer.frames import lower_frames

        frames, outcome.notes = lower_frames(tables, scanner)
    graphs = [each for each in (*graphs, frames and frames.graph) if isinstance(each, Mapping)]
    if not graphs:
        return

    graph = HighLevelGraph.merge(*{id(each): each for each in graphs}.values())
    delayed = {each.key: None for each in ours if isinstance(each, Delayed)}
    if not (thorough or frames or _may_gain(graph, delayed, scanner, on)):
        return

    others = [each for each in ours if not isinstance(each, Delayed)]
    requested = [*delayed, *flatten([each.__dask_keys__() for each in others])]
    requested += frames.keys if frames else []
    tiled, notes = _tiled(graph, requested) if tiles else (graph, [])
    stages = Stages(tiled, requested, scanner)
    plan = outcome.plan = plan_graph(
        stages, list(delayed), reorder=on["reorder"], cache=on["cache"], thorough=thorough
    )
    keeps = any(type(each).__module__.startswith("dask") for each in others)
    if plan.is_worthwhile(fuse=on["fuse"], keeps_annotations=keeps):
        outcome.notes += notes
        _rebuild(outcome, _rewrite(outcome, plan, requested, graph), frames)


def _is_array(collection: Any) -> bool:
    """Or an xarray object."""
    optimizer = getattr(collection.__dask_optimize__, "stock", collection.__dask_optimize__)
    return getattr(optimizer, "__module__", None) == "dask.array.optimization"


def _tiled(
    graph: HighLevelGraph, requested: Sequence[Key]
) -> tuple[HighLevelGraph, list[PlanReason]]:
    """The one array rewrite that leaves a task for each chunk, as the other passes need."""
    from dask_hybrid.optimizer.arrays.layers import fuse_formulas
    from dask_hybrid.optimizer.arrays.rewriting import tile_reasons

    formulas = fuse_formulas(graph, set(map(family, requested)))
    why = "small tasks and selections stay as they are in a graph that the other passes change"
    return formulas.graph, [*tile_reasons(formulas), PlanReason("arrays", False, why)]


def _run_array_rewrites(outcome: Outcome, scanner: PurityScanner, places: Sequence[int]) -> None:
    """For a graph that no other pass has changed."""
    from dask_hybrid.optimizer.arrays.layers import layer_order
    from dask_hybrid.optimizer.arrays.rewriting import LeftToDask, rewrite

    arrays = [outcome.results[i] for i in places]
    graph = HighLevelGraph.merge(*(each.__dask_graph__() for each in arrays))
    once: set[str] = set()  # the layers that must not run a second time
    for name in layer_order(graph):
        follows = not once.isdisjoint(graph.dependencies.get(name, ()))
        if follows or scanner.has_user_code(*specimens(name, graph.layers[name])):
            once.add(name)
    keys, rewritten = list(flatten([each.__dask_keys__() for each in arrays])), None
    if not any(layer.annotations for layer in graph.layers.values()):
        with suppress(LeftToDask):
            shared = once and once & shared_names(graph)
            rewritten = rewrite(graph, keys, separately=True, shared=shared)
    if rewritten is None:
        why = "a graph with annotations or a P2P rechunk is left to Dask"
        outcome.notes.append(PlanReason("arrays", False, why))
        return
    outcome.notes += (reasons := rewritten.reasons())
    if any(reason.made for reason in reasons):
        outcome.arrays, layers, token = rewritten, Layers(), uuid.uuid4().hex
        if futures := rewritten.futures:
            layers.add(f"held-{token}", futures, None)
        layers.add(f"optimized-{token}", rewritten.tasks, None)
        for i in places:
            outcome.results[i] = rebuild(outcome.results[i], layers, {}, finished=True)


def _rewrite(
    outcome: Outcome, plan: GraphPlan, requested: Sequence[Key], written: HighLevelGraph
) -> MutableGraph:
    rewritten = outcome.rewritten = MutableGraph(plan.stages, requested)
    if points := apply_orders(rewritten, plan.decisions.values()):
        # A graph with no cache point is rewritten without the time that this takes to import.
        from dask_hybrid.optimizer.passes import caching

        layout = outcome.cache_layout = caching.insert_cache_points(
            rewritten, points, plan.fusion.device
        )
        caching.skip_upstream_of_hits(rewritten, layout, plan.lineage.fingerprinter)
    plan.measure_in_the_run(rewritten)
    shared = _shared(rewritten, plan, written)
    if shared:
        names = listing(sorted({rewritten.stage[key].op.name for key in shared}))
        why = "another collection holds the result, and must not run its functions again"
        outcome.notes.append(PlanReason("fuse", False, f"a task ends at {names}: {why}"))
    only_restore = not outcome.switches["fuse"]
    plan.fusion.apply(rewritten, shared, plan.profiler.client, only_restore=only_restore)
    return rewritten


def _shared(graph: MutableGraph, plan: GraphPlan, written: HighLevelGraph) -> set[Key]:
    """The results that others may ask for too, and that could differ if they were made twice."""
    once = [key for key, stage in graph.stage.items() if not plan.lineage.is_repeatable(stage)]
    names = shared_names(written) if once else ()
    return {key for key in once if family(key) in names and key not in graph.requested}


def _rebuild(outcome: Outcome, rewritten: MutableGraph, frames: LoweredFrames | None) -> None:
    results, token = outcome.results, uuid.uuid4().hex
    rewritten.changed.update(frames.keys if frames else ())
    renames = rewritten.rename(token)
    if outcome.places:
        layers = build_layers(rewritten, token)
        for i in outcome.places:
            results[i] = rebuild(results[i], layers, renames, finished=outcome.switches["fuse"])
    if frames:
        rebuilt = frames.rebuild(rewritten.futures | rewritten.tasks, renames)
        for i, frame in zip(outcome.frame_places, rebuilt, strict=True):
            results[i] = frame


def _may_gain(
    graph: HighLevelGraph, delayed: Collection[Key], scanner: PurityScanner, on: Mapping[str, Any]
) -> bool:
    """A quick look at the layers, so that a graph with nothing to gain costs almost nothing."""
    if on["fuse"] and delayed and _may_have_chain(graph, delayed):
        return True
    for name, layer in graph.layers.items():
        callees = scanner.scan(*specimens(name, layer))
        if on["fuse"] and (callees.hybrids or layer.annotations):
            return True
        if any(on["cache"] == "auto" or s.movable or s.cache or s.after for s in callees.steps):
            return True
    return False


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
