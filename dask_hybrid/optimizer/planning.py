"""Planning a graph: the order and the cache points of each chain of steps, and what to fuse."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import toposort
from dask_hybrid.core.graph.view import Graph, placement_of, spread
from dask_hybrid.optimizer.lineage import Lineage
from dask_hybrid.optimizer.mutable_graph import MutableGraph, TooLargeError
from dask_hybrid.optimizer.passes.device_choice import Preference
from dask_hybrid.optimizer.passes.fusion import Fusion
from dask_hybrid.optimizer.passes.reordering import reorder
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import rules_for
from dask_hybrid.optimizer.pipeline.planning.costs import Prices, Profile, Rule
from dask_hybrid.optimizer.pipeline.planning.planner import ChainPlan, obstacle_in
from dask_hybrid.optimizer.pipeline.planning.search import segments
from dask_hybrid.optimizer.pipeline.profiling.jobs import LARGEST_SAMPLE, ProfilingJob, SampleSource
from dask_hybrid.optimizer.pipeline.profiling.profiler import Profiler, warn_of_obstacles
from dask_hybrid.optimizer.pipeline.profiling.survey import Findings, decide
from dask_hybrid.optimizer.stages import Stage, Stages, check_after

logger = logging.getLogger(__name__)

_MOST_TIMED = 64  # stages that measure themselves in one run: those with the most tasks
_LONGEST = 256  # steps that are planned together
_NOTICEABLE = 0.005  # seconds for a fingerprint, beyond what `Prices` allows for


@dataclass
class ChainDecision:
    """The plan for one chain of stages, which are as written."""

    stages: Sequence[Stage]
    plan: ChainPlan
    findings: Findings
    #: A survey for the real run to take, and the stage whose input it needs.
    pending: tuple[Stage, ProfilingJob] | None = None
    wants_times: bool = False  # from the real run, to place a cache point next time

    @property
    def points(self) -> list[Stage]:
        return [self.stages[self.plan.order[count - 1]] for count in self.plan.cached]


@dataclass
class GraphPlan:
    """All that was decided about a graph, and all that is known of its costs.

    Attributes
    ----------
    decisions
        Upstream first.
    delayed
        The stages that Dask would not fuse: those of delayed objects.
    timed
        The stages that only a real run can measure, with the names of their profiles.
    seconds
        The time of one task, for the stages that have a profile.
    """

    stages: Stages
    lineage: Lineage
    profiler: Profiler
    device: Callable[[Stage], str | None]
    delayed: set[Stage]
    decisions: list[ChainDecision] = field(default_factory=list)
    timed: dict[Stage, str] = field(default_factory=dict)
    profiles: dict[Stage, Profile] = field(default_factory=dict)
    seconds: dict[Stage, float] = field(default_factory=dict)

    @property
    def fusion(self) -> Fusion:
        return Fusion(self.stages.graph, self.device, self.delayed, self.seconds)

    @property
    def untimed(self) -> dict[Stage, str]:
        """Those of `timed` that have no profile yet."""
        return {stage: name for stage, name in self.timed.items() if stage not in self.profiles}

    @property
    def pending_jobs(self) -> dict[Stage, ProfilingJob]:
        """The surveys that the real run is to take, by the stage whose input each needs."""
        pending = [decision.pending for decision in self.decisions if decision.pending]
        return dict(sorted(pending, key=lambda each: -each[0].size)[:_MOST_TIMED])

    def is_worthwhile(self, *, fuse: bool, keeps_annotations: bool) -> bool:
        if any(d.plan.moved or d.plan.cached or d.pending or d.wants_times for d in self.decisions):
            return True
        return fuse and self.fusion.gains(self.stages.all, keeps_annotations=keeps_annotations)


def plan_graph(
    graph: Graph,
    scanner: PurityScanner,
    profiler: Profiler,
    delayed: Sequence[Key],
    switches: Mapping[str, Any],
    *,
    thorough: bool,
) -> GraphPlan:
    """Plan `graph`, in which `delayed` are the keys of the delayed objects that were asked for.

    `thorough` also measures steps about which there is nothing to decide, and warns of nothing.
    """
    stages = Stages(graph, scanner)
    check_after(stages.all)
    roots = [stages.of(key) for key in delayed if graph.task(key) is not None]
    loose = set(toposort(roots, lambda stage: stage.inputs))
    plan = GraphPlan(stages, Lineage(stages), profiler, Preference().device, loose)
    options = {"reorder": switches["reorder"], "cache": switches["cache"]}
    chains = {chain[-1]: chain for run in stages.runs() for chain in _chains(run)}
    by_end: dict[Stage, ChainDecision] = {}
    for end in filter(chains.__contains__, stages.all):
        by_end[end] = _decide(plan, by_end, chains[end], options, thorough)
    plan.decisions += by_end.values()
    _gather_profiles(plan)
    return plan


def apply_orders(graph: MutableGraph, decisions: Iterable[ChainDecision]) -> set[Stage]:
    """Reorder `graph`, and say which of its stages are cache points."""
    keys: dict[Stage, list[Key]] = defaultdict(list)
    for key, stage in graph.stage.items():
        keys[stage].append(key)
    points: set[Stage] = set()
    for decision in decisions:
        if decision.plan.moved:
            reorder(graph, decision.stages, decision.plan.order, keys[decision.stages[-1]])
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


def _decide(
    plan: GraphPlan,
    earlier: Mapping[Stage, ChainDecision],
    chain: Sequence[Stage],
    options: dict[str, Any],
    thorough: bool,
) -> ChainDecision:
    lineage, profiler = plan.lineage, plan.profiler
    rules = _rules(lineage, chain)
    findings, pending = Findings([None] * len(chain)), None
    if thorough or _has_choice(rules, **options):
        names = [lineage.name(stage) for stage in chain]
        rules = _rules(lineage, chain)  # Naming has shown what has no fingerprint.
        source = partial(_sample_source, plan, earlier, chain)
        ops = [stage.op for stage in chain]
        findings, pending = profiler.findings(ops, rules, names, source, options)
    decision = ChainDecision(chain, decide(rules, findings, **options), findings)
    if pending and profiler.budget:
        start, job = pending
        if _has_choice(rules[start:], options["reorder"], cache=False):
            decision.pending = chain[start], job
        elif options["cache"] == "auto":  # Timing the real tasks will do, and repeats nothing.
            decision.wants_times = not any(rule.blocks_cache for rule in rules[: start + 1])
    if decision.plan.cached and options["cache"] == "auto":
        decision.plan = _with_price_of_fingerprint(plan, decision, rules, options)
    for stage, profile in zip(chain, findings.profiles, strict=True):
        if obstacle := obstacle_in(profile, rules, options["cache"]):
            lineage.discovered.setdefault(stage, obstacle)
    if options["cache"] and not thorough:
        _warn(decision, rules, options["cache"])
    return decision


def _warn(decision: ChainDecision, rules: Sequence[Rule], cache: bool | str) -> None:
    forced = {stage for stage, rule in zip(decision.stages, rules, strict=True) if rule.cache}
    if forced or cache == "auto":
        warn_of_obstacles(decision.findings)
    refusals = [r.text for r in decision.plan.reasons if r.topic == "cache" and not r.made]
    seen = (profile.obstacle for profile in decision.findings.profiles if profile)
    if not forced <= set(decision.points) and not any(seen):
        logger.warning("cache=True cannot be honoured: %s", "; ".join(refusals))


def _rules(lineage: Lineage, chain: Sequence[Stage]) -> list[Rule]:
    rules = rules_for([stage.op for stage in chain], check=False)
    above = lineage.obstacle_above(chain[0])  # It binds whichever step ends up first.
    for i, stage in enumerate(chain):
        obstacle = above or lineage.own_obstacle(stage)
        fixed = rules[i].fixed_because
        if lineage.feeds_shuffle(stage):
            fixed = "it feeds a P2P rechunk or shuffle, whose keys cannot change"
        rules[i] = replace(rules[i], blocks_cache=obstacle, fixed_because=fixed)
    return rules


def _has_choice(rules: Sequence[Rule], reorder: bool, cache: bool | str) -> bool:
    runs = segments([rule.movable and not rule.fixed_because for rule in rules])
    may_store = cache == "auto" and not rules[0].blocks_cache
    return may_store or (reorder and any(len(run) > 1 for run in runs))


def _sample_source(
    plan: GraphPlan,
    earlier: Mapping[Stage, ChainDecision],
    chain: Sequence[Stage],
    start: int,
    head: ChainPlan | None,
) -> SampleSource | None:
    """The input of ``chain[start]``, made as the real run will make it, cache and all."""
    first, graph = chain[start], plan.stages.graph
    if not all(map(plan.lineage.can_rerun, first.inputs)):
        return None
    count = _partitions_to_sample(chain[start:])
    keys = spread(first.keys(), count) if count > 1 else [first.key]
    needs = [list(graph.task(key).dependencies) for key in keys]  # type: ignore[union-attr]
    try:
        upstream = MutableGraph(
            plan.stages, [key for each in needs for key in each], LARGEST_SAMPLE
        )
    except TooLargeError:
        return None
    stages = dict.fromkeys(upstream.stage.values())
    # The sample of a reduction is all of its input, which many partitions share.
    share = (
        sum(stage.size for stage in stages) * len(keys) / first.size / (len(upstream.tasks) or 1)
    )
    placement = placement_of(stage.annotations for stage in (*stages, *chain[start:]))
    decisions = [earlier[stage] for stage in stages if stage in earlier]
    decisions += [ChainDecision(chain[:start], head, Findings([]))] if head else []
    if points := apply_orders(upstream, decisions):
        from dask_hybrid.optimizer.passes.caching import insert_cache_points, points_of

        insert_cache_points(upstream, points_of(upstream, points), lambda stage: None)
        share = 0
    picks = [each[0] if len(each) == 1 else each for each in needs]
    hybrids = tuple({each: None for stage in stages for each in stage.callees.hybrids})
    # A second pass over the same input leaves out what only a first call costs.
    picks *= 2 if len(picks) == 1 and any(s.op.kind == "block" for s in chain[start:]) else 1
    return SampleSource(upstream.tasks, picks, min(share, 1.0), placement, hybrids)


def _partitions_to_sample(chain: Sequence[Stage]) -> int:
    """How many partitions the first task's operations are valid for, and are worth looking at."""
    kinds = {stage.op.kind for stage in chain}
    if "block" not in kinds:
        return 32 if "filter" in kinds else 5
    alike = all(
        stage.op.kind != "block"
        or (stage.layer is not None and not stage.layer.io_deps and not stage.op.fixed_because)
        for stage in chain
    )
    return 2 if alike else 1


def _with_price_of_fingerprint(
    plan: GraphPlan, decision: ChainDecision, rules: Sequence[Rule], options: dict[str, Any]
) -> ChainPlan:
    """The chain's plan, given how long each task will take to hash its steps and its data."""
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

    first = decision.stages[0]
    sources = [stage.task for stage in first.inputs if stage.is_data]
    tasks = [*sources, *(stage.task for stage in decision.stages[: decision.plan.cached[-1]])]
    began = perf_counter()
    Fingerprinter().of(*tasks)  # Naming the stages has done the importing.
    seconds = perf_counter() - began
    if seconds < _NOTICEABLE * len(tasks):
        return decision.plan
    usual = Prices()
    prices = replace(
        usual,
        read_overhead=usual.read_overhead + seconds,
        write_overhead=usual.write_overhead + seconds,
    )
    return decide(rules, decision.findings, prices=prices, **options)


def _gather_profiles(plan: GraphPlan) -> None:
    sampled = {
        stage: profile
        for decision in plan.decisions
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
    plan.seconds.update((stage, profile.seconds) for stage, profile in plan.profiles.items())
