"""One call of the optimizer: screen, plan, and then run the passes in their order."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid import config
from dask_hybrid._compat import Expr, Task, TaskRef
from dask_hybrid.graph.subgraph import toposort
from dask_hybrid.graph.view import Graph
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.passes.fusion import Fusion
from dask_hybrid.optimizer.passes.hints import skip_the_queue
from dask_hybrid.optimizer.passes.preference import Preference
from dask_hybrid.optimizer.planning import Planning
from dask_hybrid.optimizer.rebuilding import Rebuilder
from dask_hybrid.optimizer.screening import may_gain, miniature
from dask_hybrid.optimizer.stages import Stage, Stages, check_after
from dask_hybrid.pipeline.callees import PurityScanner
from dask_hybrid.pipeline.profiling.jobs import Observed
from dask_hybrid.pipeline.profiling.profiler import Profiler

if TYPE_CHECKING:
    from dask_hybrid.optimizer.frames import Frames
    from dask_hybrid.optimizer.passes.caching import Caching
    from dask_hybrid.pipeline.planning.costs import Profile

Key = Hashable
_MOST_WATCHED = 64  # stages that measure themselves in one run: those with the most tasks


class Passes:
    """Optimizes `collections`; `results` are the new ones, or the same where nothing changed.

    `thorough` looks at graphs, and measures steps, from which there is nothing to gain.
    """

    def __init__(
        self, collections: Sequence[Any], switches: Mapping[str, Any], *, thorough: bool = False
    ) -> None:
        self.on = {
            name: config.get(f"optimizer.{name}", value, argument=name)
            for name, value in switches.items()
        }
        self.results = list(collections)
        self.frames: Frames | None = None
        self.planning: Planning | None = None
        self.caching: Caching | None = None
        self.draft: MutableGraph | None = None
        scanner = self._scanner = PurityScanner()
        graphs, places = self._gather(scanner)
        if not graphs:
            return
        graph = HighLevelGraph.merge(*graphs)
        ours = [collections[i] for i in places]
        delayed = {each.key: None for each in ours if isinstance(each, Delayed)}
        framed: list[Key] = self.frames.keys if self.frames else []
        if not (thorough or framed or may_gain(graph, delayed, scanner, fuse=self.on["fuse"])):
            return
        self._surveyor = Profiler()
        if not (thorough or framed or delayed) and (small := miniature(graph, scanner)):
            self._plan(Graph(*small, scanner), [], thorough)
            if not self._is_worthwhile(keeps_annotations=False):
                return
        others = [each for each in ours if not isinstance(each, Delayed)]
        requested = [*delayed, *flatten([each.__dask_keys__() for each in others]), *framed]
        self._plan(Graph(graph, requested, scanner), list(delayed), thorough)
        keeps = any(type(each).__module__.startswith("dask") for each in others)
        if self._is_worthwhile(keeps_annotations=keeps):
            self._rewrite(requested, places)

    def _gather(self, scanner: PurityScanner) -> tuple[list[Any], list[int]]:
        """The graphs, and the positions of the collections that are not dataframes."""
        graphs: dict[int, Any] = {}
        places, self._frame_places = [], []
        for i, collection in enumerate(self.results):
            if not isinstance(collection, Delayed) and (expr := _expression(collection)):
                if type(expr[0]).__module__.startswith(
                    ("dask.dataframe", "dask_hybrid", "dask_cudf")
                ):
                    self._frame_places.append(i)
            elif isinstance(graph := collection.__dask_graph__(), Mapping):
                graphs[id(graph)] = graph
                places.append(i)
        if self._frame_places:
            from dask_hybrid.optimizer.frames import Frames

            self.frames = Frames([self.results[i] for i in self._frame_places], scanner)
            if self.frames.graph is not None:
                graphs[id(self.frames)] = self.frames.graph
        return list(graphs.values()), places

    def _plan(self, graph: Graph, delayed: Sequence[Key], thorough: bool) -> None:
        self.stages = stages = Stages(graph, self._scanner)
        check_after(stages.all)
        self.device = Preference().device
        self.planning = Planning(
            stages,
            self.device,
            self._surveyor,
            reorder=self.on["reorder"],
            cache=self.on["cache"],
            thorough=thorough,
        )
        roots = [stages.of(key) for key in delayed if graph.task(key) is not None]
        self.loose = set(toposort(roots, lambda stage: stage.inputs))
        self._watched = self._stages_to_watch()
        self.profiles = self._known_profiles()
        self._seconds = {stage: profile.seconds for stage, profile in self.profiles.items()}
        self.fusion = Fusion(graph, self.device, self.loose, self._seconds)

    def _stages_to_watch(self) -> dict[Stage, str]:
        """The stages that only a real run can measure, with their names in the ledger."""
        assert self.planning
        lineage = self.planning.lineage
        stages = [s for s in self.stages.all if not (s.op.trusted or s.rigid or s.is_data)]
        stages += [
            stage
            for decision in self.planning.decisions
            for stage, profile in zip(decision.stages, decision.findings.profiles, strict=True)
            if profile is None and not decision.owed
        ]
        stages.sort(key=lambda stage: -stage.size)
        return {stage: lineage.name(stage) for stage in stages[:_MOST_WATCHED]}

    def _known_profiles(self) -> dict[Stage, Profile]:
        assert self.planning
        ledger = self.planning.surveyor.ledger
        found = {stage: ledger.get(name).profile for stage, name in self._watched.items()}
        for decision in self.planning.decisions:
            for stage, profile in zip(decision.stages, decision.findings.profiles, strict=True):
                found[stage] = profile or found.get(stage)
        return {stage: profile for stage, profile in found.items() if profile}

    def _is_worthwhile(self, *, keeps_annotations: bool) -> bool:
        assert self.planning
        decisions = self.planning.decisions
        if any(d.plan.moved or d.plan.cached or d.owed or d.wants_times for d in decisions):
            return True
        return self.on["fuse"] and self.fusion.gains(
            self.stages.all, keeps_annotations=keeps_annotations
        )

    def _rewrite(self, requested: Sequence[Key], places: Sequence[int]) -> None:
        assert self.planning
        planning, graph = self.planning, self.stages.graph
        self.draft = draft = MutableGraph(self.stages, requested)
        if points := planning.reorder(draft):
            from dask_hybrid.optimizer.passes.caching import Caching

            self.caching = Caching(draft, points, self.device, planning.lineage.fingerprinter)
            self.caching.skip_upstream_of_hits(planning.surveyor.client)
        self._observe(draft)
        groups = self.fusion.apply(draft, only_restore=not self.on["fuse"])
        if self.on["fuse"] and planning.surveyor.client:
            delayed = {k: stages for k, stages in groups.items() if stages[0] in self.loose}
            skip_the_queue(draft, delayed, self._seconds, planning.surveyor.client)
        token = uuid.uuid4().hex
        if self.frames:
            draft.changed.update(self.frames.keys)
        renames = draft.rename(token)
        if places:
            rebuilder = Rebuilder(draft, graph.futures, renames, token, finished=self.on["fuse"])
            for i in places:
                self.results[i] = rebuilder.rebuild(self.results[i])
        if self.frames and self.frames.keys:
            frames = self.frames.rebuild({**graph.futures, **draft.tasks}, renames)
            for i, frame in zip(self._frame_places, frames, strict=True):
                self.results[i] = frame

    def _observe(self, draft: MutableGraph) -> None:
        """Have one task of each stage that could not be measured ahead measure itself."""
        assert self.planning
        surveyor = self.planning.surveyor
        owed = [decision.owed for decision in self.planning.decisions if decision.owed]
        jobs = dict(sorted(owed, key=lambda each: -each[0].size)[:_MOST_WATCHED])
        names = {stage: name for stage, name in self._watched.items() if stage not in self.profiles}
        if not surveyor.budget or not (jobs or names):
            return
        for key, task in draft.tasks.items():
            stage = draft.stage[key]
            if (stage in jobs or stage in names) and key not in draft.changed:
                inputs = tuple(task.dependencies)
                name, job = names.pop(stage, ""), jobs.pop(stage, None)
                observed = Observed(
                    task, inputs, name, surveyor.ledger.folder, job, surveyor.budget
                )
                references = map(TaskRef, inputs)
                draft.tasks[key] = Task(
                    key, observed, *references, _data_producer=task.data_producer
                )
        if surveyor.client:
            surveyor.ledger.listen(surveyor.client)


def _expression(collection: Any) -> list[Expr]:
    # A dataframe or a dataset would take `.expr` for the name of a column.
    if hasattr(type(collection), "expr") and isinstance(collection.expr, Expr):
        return [collection.expr]
    return []
