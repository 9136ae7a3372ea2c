"""The one way to plan: the order and the cache points of each chain of steps, and what to fuse.

`optimize` and `explain` call `plan_graph`. A stream runs its steps itself, and calls `plan_steps`.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core._compat import GraphNode, Task, TaskRef
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.view import Annotations, Graph, placement_of, spread
from dask_hybrid.optimizer.mutable_graph import MutableGraph, TooLargeError
from dask_hybrid.optimizer.passes.fusion import Fusion, Preference
from dask_hybrid.optimizer.pipeline import measurement
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op, rules_for
from dask_hybrid.optimizer.pipeline.planner import (
    ChainPlan,
    Findings,
    Prices,
    Profile,
    Rule,
    decide,
    obstacles_in,
    segments,
)
from dask_hybrid.optimizer.pipeline.profiler import Job, ProfiledTask, Profiler, Sample
from dask_hybrid.optimizer.stages import Lineage, Stage, Stages, check_after

logger = logging.getLogger(__name__)

_MOST_TIMED = 64  # stages that measure themselves in one run: those with the most tasks
_LONGEST = 256  # steps that are planned together
_LARGEST_SAMPLE = 1000  # tasks that may be run to get one
_NOTICEABLE = 0.005  # seconds for a fingerprint, beyond what `Prices` allows for


@dataclass
class ChainDecision:
    """The plan for one chain of stages, which are as written."""

    stages: Sequence[Stage]
    rules: Sequence[Rule]
    plan: ChainPlan
    findings: Findings
    pending: Job | None = None  # a survey for the real run to take
    wants_times: bool = False  # from the real run, to place a cache point next time

    @property
    def points(self) -> list[Stage]:
        return [self.stages[self.plan.order[count - 1]] for count in self.plan.cached]


class GraphPlan:
    """All that was decided about a graph, and all that is known of its costs.

    Attributes
    ----------
    decisions
        By the last stage of their chain, upstream first.
    delayed
        The stages that Dask would not fuse: those of delayed objects.
    timed
        The stages that only a real run can measure, with the names of their profiles.
    """

    def __init__(self, stages: Stages, *, reorder: bool, cache: bool | str) -> None:
        self.stages, self.lineage, self.device = stages, Lineage(stages), Preference().device
        self.options: dict[str, Any] = {"reorder": reorder, "cache": cache}
        self.profiler = Profiler(**self.options)
        self.decisions: dict[Stage, ChainDecision] = {}
        self.delayed: set[Stage] = set()
        self.timed: dict[Stage, str] = {}
        self.profiles: dict[Stage, Profile] = {}

    @property
    def fusion(self) -> Fusion:
        seconds = {stage: profile.seconds for stage, profile in self.profiles.items()}
        return Fusion(self.stages.graph, self.device, self.delayed, seconds)

    def is_worthwhile(self, *, fuse: bool, keeps_annotations: bool) -> bool:
        chains = self.decisions.values()
        if any(d.plan.moved or d.plan.cached or d.pending or d.wants_times for d in chains):
            return True
        return fuse and self.fusion.gains(self.stages.all, keeps_annotations=keeps_annotations)

    def decide(
        self,
        chain: Sequence[Stage],
        sample_at: Callable[[int, Findings], Sample | None],
        *,
        thorough: bool,
    ) -> ChainDecision:
        """Plan a chain, once those upstream are planned. `thorough` measures it in any case."""
        reorder, cache = self.options["reorder"], self.options["cache"]
        rules, findings, job = self.rules(chain), Findings([None] * len(chain)), None
        if thorough or _has_choice(rules, reorder, cache):
            names = [self.lineage.name(stage) for stage in chain]
            rules = self.rules(chain)  # Naming has shown what has no fingerprint.
            findings, job = self.profiler.findings([s.op for s in chain], rules, names, sample_at)
        decision = ChainDecision(chain, rules, decide(rules, findings, **self.options), findings)
        if job and self.profiler.budget:
            if _has_choice(rules[job.start :], reorder, cache=False):
                decision.pending = job
            elif cache == "auto":  # Timing the real tasks will do, and repeats nothing.
                decision.wants_times = not any(each.blocks_cache for each in rules[: job.start + 1])
        obstacles = obstacles_in(findings.profiles, rules, cache)
        for stage, obstacle in zip(chain, obstacles, strict=True):
            if obstacle:
                self.lineage.discovered.setdefault(stage, obstacle)
        self.decisions[chain[-1]] = decision
        return decision

    def rules(self, chain: Sequence[Stage]) -> list[Rule]:
        rules = rules_for([stage.op for stage in chain], check=False)
        above = self.lineage.obstacle_above(chain[0])  # It binds whichever step ends up first.
        for i, stage in enumerate(chain):
            obstacle, fixed = above or self.lineage.own_obstacle(stage), rules[i].fixed_because
            if self.lineage.feeds_shuffle(stage):
                fixed = "it feeds a P2P rechunk or shuffle, whose keys cannot change"
            rules[i] = replace(rules[i], blocks_cache=obstacle, fixed_because=fixed)
        return rules

    def sample(
        self,
        steps: Sequence[Stage],
        needs: list[list[Key]],
        size: int,
        earlier: Iterable[ChainDecision] = (),
    ) -> Sample | None:
        """The input of `steps`, made as the real run will make it after the `earlier` decisions.

        `needs` are the keys of the inputs of some of their `size` partitions.
        """
        if not all(map(self.lineage.can_rerun, steps[0].inputs)):
            return None
        try:
            graph = MutableGraph(self.stages, [k for each in needs for k in each], _LARGEST_SAMPLE)
        except TooLargeError:
            return None
        stages = dict.fromkeys(graph.stage.values())
        # The sample of a reduction is all of its input, which many partitions share.
        share = sum(stage.size for stage in stages) * len(needs) / size / (len(graph.tasks) or 1)
        if points := apply_orders(graph, [each for each in earlier if each.stages[-1] in stages]):
            from dask_hybrid.optimizer.passes.caching import insert_cache_points, points_of

            insert_cache_points(graph, points_of(graph, points), lambda stage: None)
            share = 0
        placement = placement_of(stage.annotations for stage in (*stages, *steps))
        hybrids = tuple({each: None for stage in stages for each in stage.callees.hybrids})
        if len(needs) == 1 and any(stage.op.kind == "block" for stage in steps):
            needs = needs * 2  # A second pass leaves out what only a first call costs.
        return Sample(graph.tasks, needs, min(share, 1.0), placement, hybrids)

    def measure_in_the_run(self, graph: MutableGraph) -> None:
        """Have one task of each stage measure what could not be sampled, for the next plan."""
        pending = [
            (d.stages[d.pending.start], d.pending) for d in self.decisions.values() if d.pending
        ]
        jobs: dict[Stage, Job | str] = {
            s: n for s, n in self.timed.items() if s not in self.profiles
        }
        jobs.update(sorted(pending, key=lambda each: -each[0].size)[:_MOST_TIMED])
        if not (jobs and self.profiler.budget):
            return
        for key, task in graph.tasks.items():
            if (stage := graph.stage[key]) in jobs and key not in graph.changed:
                inputs, folder = tuple(task.dependencies), self.profiler.store.path
                function = ProfiledTask(task, inputs, stage.callees.steps, jobs.pop(stage), folder)
                references, reads = map(TaskRef, inputs), task.data_producer
                graph.tasks[key] = Task(key, function, *references, _data_producer=reads)
        if self.profiler.client:
            self.profiler.store.listen(self.profiler.client)


def plan_graph(
    stages: Stages, delayed: Sequence[Key], *, reorder: bool, cache: bool | str, thorough: bool
) -> GraphPlan:
    """Plan a graph, in which `delayed` are the keys of the delayed objects that were asked for.

    `thorough` also measures steps about which there is nothing to decide, and warns of nothing.
    """
    check_after(stages.all)
    plan = GraphPlan(stages, reorder=reorder, cache=cache)
    roots = [stages.of(key) for key in delayed if stages.graph.task(key) is not None]
    plan.delayed.update(toposort(roots, lambda stage: stage.inputs))
    chains = {chain[-1]: chain for run in stages.runs() for chain in _chains(run)}
    for chain in filter(None, map(chains.get, stages.all)):
        decision = plan.decide(chain, partial(_sample_in_graph, plan, chain), thorough=thorough)
        if decision.plan.cached and cache == "auto":
            _price_fingerprint(decision, plan.options)
        if not thorough:
            _warn(decision, cache)
    _gather_profiles(plan)
    return plan


def plan_steps(
    tasks: Mapping[Key, GraphNode],
    keys: Sequence[Key],
    ops: Sequence[Op],
    placement: Annotations | None,
    *,
    reorder: bool,
    cache: bool | str,
) -> ChainDecision:
    """Plan trusted `ops` that follow each of `keys`, which `tasks` make or the cluster holds."""
    scanner, layers = PurityScanner(), HighLevelGraph({"source": tasks}, {"source": set()})  # type: ignore[dict-item]
    stages = Stages(Graph(layers, keys, scanner), scanner)
    chain = stages.extend(ops, placement)
    plan = GraphPlan(stages, reorder=reorder, cache=cache)

    def sample_at(start: int, _: Findings) -> Sample | None:
        needs = [[key] for key in spread(keys, _partitions_to_sample(chain))]
        return None if start else plan.sample(chain, needs, len(keys))

    decision = plan.decide(chain, sample_at, thorough=True)
    _warn(decision, cache)
    return decision


def apply_orders(graph: MutableGraph, decisions: Iterable[ChainDecision]) -> set[Stage]:
    """Reorder `graph`, and say which of its stages are cache points."""
    keys: dict[Stage, list[Key]] = defaultdict(list)
    for key, stage in graph.stage.items():
        keys[stage].append(key)
    points: set[Stage] = set()
    for decision in decisions:
        if decision.plan.moved:
            graph.reorder(decision.stages, decision.plan.order, keys[decision.stages[-1]])
        points.update(decision.points)
    return points


def _chains(run: Sequence[Stage]) -> Iterator[Sequence[Stage]]:
    """The stretches of trusted stages in `run`, each from its first step to its last."""
    for trusted, group in groupby(run, lambda stage: stage.op.trusted and not stage.rigid):
        stages = list(group)
        steps = [i for i, stage in enumerate(stages) if stage.callees.steps and not stage.is_data]
        if trusted and steps:
            for start in range(steps[0], steps[-1] + 1, _LONGEST):
                yield stages[start : min(start + _LONGEST, steps[-1] + 1)]


def _has_choice(rules: Sequence[Rule], reorder: bool, cache: bool | str) -> bool:
    runs = segments([rule.movable and not rule.fixed_because for rule in rules])
    may_store = cache == "auto" and not rules[0].blocks_cache
    return may_store or (reorder and len(runs) < len(rules))


def _warn(decision: ChainDecision, cache: bool | str) -> None:
    """Say why a result that was asked for is not stored."""
    pairs = zip(decision.stages, decision.rules, strict=True)
    forced = {stage for stage, rule in pairs if cache and rule.cache}
    seen = list(filter(None, obstacles_in(decision.findings.profiles, decision.rules, cache)))
    if seen and (forced or cache == "auto"):
        from dask_hybrid.optimizer.resultcache.cache import warn_once

        for obstacle in seen:
            warn_once(obstacle)
    elif not forced <= set(decision.points):
        refusals = [r.text for r in decision.plan.reasons if r.topic == "cache" and not r.made]
        logger.warning("cache=True cannot be honoured: %s", "; ".join(refusals))


def _sample_in_graph(
    plan: GraphPlan, chain: Sequence[Stage], start: int, known: Findings
) -> Sample | None:
    """The steps before `start` go through the cache, so editing a later one does not run them."""
    first, count = chain[start], _partitions_to_sample(chain[start:])
    keys = spread(first.keys(), count) if count > 1 else [first.key]
    needs = [list(plan.stages.graph.task(key).dependencies) for key in keys]  # type: ignore[union-attr]
    earlier = list(plan.decisions.values())
    if start:
        rules = plan.rules(chain[:start])
        head = Findings(known.profiles[:start], known.source_seconds)
        earlier.append(
            ChainDecision(chain[:start], rules, decide(rules, head, **plan.options), head)
        )
    return plan.sample(chain[start:], needs, first.size, earlier)


def _partitions_to_sample(chain: Sequence[Stage]) -> int:
    """How many partitions the first task's operations are valid for, and are worth looking at."""
    if not (blocks := [stage for stage in chain if stage.op.kind == "block"]):
        return 32 if any(stage.op.kind == "filter" for stage in chain) else 5
    differ = (s.members or s.op.fixed_because or getattr(s.layer, "io_deps", ()) for s in blocks)
    return 1 if any(differ) else 2


def _price_fingerprint(decision: ChainDecision, options: dict[str, Any]) -> None:
    """Plan again if each task will take long to hash its steps and its data."""
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

    sources = [stage for stage in decision.stages[0].inputs if stage.is_data]
    tasks = [stage.task for stage in (*sources, *decision.stages[: decision.plan.cached[-1]])]
    tables: Any = {}  # These are hashed only once in a run.
    began = measurement.clock()
    Fingerprinter(tables).of(*tasks)  # Naming the stages has done the importing.
    if (seconds := measurement.clock() - began) > _NOTICEABLE * len(tasks) and not tables:
        decision.plan = decide(decision.rules, decision.findings, prices=Prices(seconds), **options)


def _gather_profiles(plan: GraphPlan) -> None:
    sampled = {
        stage: profile
        for decision in plan.decisions.values()
        for stage, profile in zip(decision.stages, decision.findings.profiles, strict=True)
        if profile or not decision.pending
    }
    unsampled = [s for s in plan.stages.all if not (s.op.trusted or s.rigid or s.is_data)]
    unsampled += [stage for stage, profile in sampled.items() if profile is None]
    unsampled.sort(key=lambda stage: -stage.size)
    plan.timed.update((stage, plan.lineage.name(stage)) for stage in unsampled[:_MOST_TIMED])
    timed = {stage: plan.profiler.store.get(name).profile for stage, name in plan.timed.items()}
    for found in (timed, sampled):
        plan.profiles.update((stage, profile) for stage, profile in found.items() if profile)
