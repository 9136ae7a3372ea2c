"""One call of the optimizer: screen the graph, plan it, and then run the passes in their order."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from dask.blockwise import Blockwise
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_hybrid.core import config
from dask_hybrid.core._compat import GraphNode, Task
from dask_hybrid.core.display import listing
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.core.graph.view import shared_names, specimens
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.passes.fusion import LEAST_SAVED
from dask_hybrid.optimizer.pipeline.callees import Callees, PurityScanner
from dask_hybrid.optimizer.pipeline.planner import PlanReason
from dask_hybrid.optimizer.planning import GraphPlan, carry_out, plan_graph
from dask_hybrid.optimizer.rebuilding import (
    Layers,
    StandIn,
    build_layers,
    rebuild,
    sort_collections,
    written_keys,
)
from dask_hybrid.optimizer.stages import Stages

if TYPE_CHECKING:
    from dask_hybrid.optimizer.arrays.rewriting import Rewritten
    from dask_hybrid.optimizer.frames import LoweredFrames
    from dask_hybrid.optimizer.passes.caching import CacheLayout


class Optimization:
    """Optimizes `collections`. `thorough` also measures graphs that have nothing to gain.

    Attributes
    ----------
    results
        The new collections, or the same where nothing changed.
    notes
        Reasons that concern the graph as a whole.
    rewritten, arrays
        What the passes over steps made of the graph, or else the array rewrites, if anything.
    """

    def __init__(self, collections: Sequence[Any], *, thorough: bool = False, **given: Any) -> None:
        self.switches = {k: config.get(f"optimizer.{k}", v, argument=k) for k, v in given.items()}
        self.results, self._scanner = list(collections), PurityScanner()
        self._places, self._frame_places = sort_collections(collections)
        self._shared_names: dict[frozenset[str], set[Any]] = {}  # by a graph's layers
        self.notes: list[PlanReason] = []
        self.plan: GraphPlan | None = None
        self.cache_layout: CacheLayout | None = None
        self.rewritten: MutableGraph | None = None
        self.arrays: Rewritten | None = None
        arrays = [i for i in self._places if self.switches["fuse"] and _is_array(collections[i])]
        self._run_step_passes(tiles=bool(arrays), thorough=thorough)
        if arrays and not self.rewritten:
            self._run_array_rewrites(arrays)

    def _run_step_passes(self, *, tiles: bool, thorough: bool) -> None:
        ours, on, frames = [self.results[i] for i in self._places], self.switches, None
        graphs = [each.__dask_graph__() for each in ours]
        if tables := [self.results[i] for i in self._frame_places]:
            from dask_hybrid.optimizer.frames import lower_frames

            frames, self.notes = lower_frames(tables, self._scanner)
        graphs = [each for each in (*graphs, frames and frames.graph) if isinstance(each, Mapping)]
        if not graphs:
            return

        graph = HighLevelGraph.merge(*{id(each): each for each in graphs}.values())
        delayed = {each.key: None for each in ours if isinstance(each, Delayed)}
        if not (thorough or frames or _may_gain(graph, delayed, self._scanner, on)):
            return

        others = [each for each in ours if not isinstance(each, Delayed)]
        requested = [*delayed, *flatten([each.__dask_keys__() for each in others])]
        requested += frames.keys if frames else []
        asked = set(requested) - (frames.inner_keys if frames else set())
        kept: dict[str, Layer] = {}
        if any(isinstance(layer, Blockwise | StandIn) for layer in graph.layers.values()):
            kept = self._shared_layers(graph, lambda callees: callees.may_vary)
        if kept:  # A stand-in needs all its keys. Those that nobody computes are culled then.
            used = set(graph.cull(requested))
            requested += [key for x in kept.values() for key in written_keys(x) if key not in used]
        tiled, notes = _tiled(graph, [*requested, *kept]) if tiles else (graph, [])
        stages = Stages(tiled, requested, self._scanner, kept)
        plan = self.plan = plan_graph(
            stages, list(delayed), reorder=on["reorder"], cache=on["cache"], thorough=thorough
        )
        keeps = any(type(each).__module__.startswith("dask") for each in others)
        if plan.is_worthwhile(fuse=on["fuse"], keeps_annotations=keeps):
            self.notes += notes
            self.rewritten = MutableGraph(stages, requested)
            shared = self._rewrite(self.rewritten, plan, graph, frames, asked)
            self._rebuild(self.rewritten, frames, kept, shared)

    def _shared_layers(
        self, graph: HighLevelGraph, counts: Callable[[Callees], bool]
    ) -> dict[str, Layer]:
        """The layers that a live collection ends in or reads, at or after a function that `counts`.

        Fusing one away would run that function again.
        """
        from dask_hybrid.optimizer.arrays.layers import layer_order

        layers, once = graph.layers, set[str]()
        for name in layer_order(graph):
            follows = not once.isdisjoint(graph.dependencies.get(name, ()))
            if follows or counts(self._scanner.scan(*specimens(name, layers[name]))):
                once.add(name)
        names = once & self._names_in_use(graph) if once else set()
        return {name: x for name, x in layers.items() if name in names or isinstance(x, StandIn)}

    def _names_in_use(self, graph: HighLevelGraph) -> set[Any]:
        """`shared_names`, asked once, since it searches all of the process's objects."""
        if (layers := frozenset(graph.layers)) not in self._shared_names:
            self._shared_names[layers] = shared_names(graph)
        return self._shared_names[layers]

    def _rewrite(
        self,
        graph: MutableGraph,
        plan: GraphPlan,
        written: HighLevelGraph,
        frames: LoweredFrames | None,
        asked: set[Key],
    ) -> set[Key]:
        """Run the passes, and give the keys beyond the `asked` that other collections need."""
        self.cache_layout = carry_out(graph, plan.decisions.values(), plan.fusion.device)
        if self.cache_layout:
            from dask_hybrid.optimizer.passes.caching import skip_upstream_of_hits

            skip_upstream_of_hits(graph, self.cache_layout, plan.lineage.fingerprinter)
        plan.measure_in_the_run(graph)
        varying = {key for key in graph.tasks if graph.stage[key] in plan.lineage.varying}
        once = varying - graph.changed - asked
        shared = once and _shared_keys(graph, once, self._names_in_use(written), written, frames)
        if shared:
            ends = listing(sorted({graph.stage[key].op.name for key in shared}))
            why = "another collection may hold the result, and must not run its functions again"
            self.notes.append(PlanReason("fuse", False, f"a task ends at {ends}: {why}"))
        graph.changed.update(frames.keys if frames else ())
        graph.spread_changes()
        plan.fusion.apply(
            graph, shared, plan.profiler.client, only_restore=not self.switches["fuse"]
        )
        return shared

    def _rebuild(
        self,
        graph: MutableGraph,
        frames: LoweredFrames | None,
        kept: Mapping[str, Layer],
        shared: Collection[Key],
    ) -> None:
        results, token = self.results, uuid.uuid4().hex
        renames = graph.rename(token, shared)
        if self._places:
            layers = build_layers(graph, token)
            layers.name_shared(kept)
            for i in self._places:
                results[i] = rebuild(results[i], layers, renames, finished=self.switches["fuse"])
        if frames:
            rebuilt = frames.rebuild(graph.futures | graph.tasks, renames)
            for i, frame in zip(self._frame_places, rebuilt, strict=True):
                results[i] = frame

    def _run_array_rewrites(self, places: Sequence[int]) -> None:
        """For a graph that no other pass has changed."""
        from dask_hybrid.optimizer.arrays.rewriting import LeftToDask, rewrite

        arrays = [self.results[i] for i in places]
        graph = HighLevelGraph.merge(*(each.__dask_graph__() for each in arrays))
        keys, rewritten = list(flatten([each.__dask_keys__() for each in arrays])), None
        if not any(layer.annotations for layer in graph.layers.values()):
            with suppress(LeftToDask):
                shared = self._shared_layers(graph, lambda callees: callees.has_user_code)
                keys += [key for layer in shared.values() for key in written_keys(layer)]
                rewritten = rewrite(graph, keys, separately=True, shared=shared)
        if rewritten is None:
            why = "a graph with annotations or a P2P rechunk is left to Dask"
            self.notes.append(PlanReason("arrays", False, why))
            return
        self.notes += (reasons := rewritten.reasons())
        if any(reason.made for reason in reasons):
            self.arrays, layers, token = rewritten, Layers(), uuid.uuid4().hex
            layers.add(f"held-{token}", rewritten.futures, None)
            layers.add(f"optimized-{token}", rewritten.tasks, None)
            layers.name_shared(shared)
            for i in places:
                self.results[i] = rebuild(self.results[i], layers, {}, finished=True)


def _shared_keys(
    graph: MutableGraph,
    once: set[Key],
    names: set[Any],
    written: HighLevelGraph,
    frames: LoweredFrames | None,
) -> set[Key]:
    """Those that others may ask for too, of the results that must be made only `once`."""
    # Who shares a dataframe's tasks, or those of an earlier call, cannot be told from the layers.
    unseen = set(frames.graph if frames else ())
    unseen.update(*(x for name, x in written.layers.items() if str(name).startswith("optimized-")))
    shared = {key for key in once if family(key) in names}
    for key in once & unseen:
        callees = graph.stage[key].callees
        # Hybrid functions in a row must still be fused, so that the data stays on the GPU.
        if callees.may_vary and (key in graph.requested or not callees.hybrids):
            shared.add(key)
    return shared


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
