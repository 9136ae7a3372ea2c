"""Planning every chain of declared steps in a graph."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from time import perf_counter
from typing import Any

from dask_hybrid.graph.view import placement_of, spread
from dask_hybrid.optimizer.lineage import Lineage
from dask_hybrid.optimizer.mutable_graph import MutableGraph, TooLarge
from dask_hybrid.optimizer.passes.reordering import reorder
from dask_hybrid.optimizer.stages import Stage, Stages
from dask_hybrid.pipeline.ops import rules_for
from dask_hybrid.pipeline.planning.costs import Prices, Rule
from dask_hybrid.pipeline.planning.planner import ChainPlan
from dask_hybrid.pipeline.planning.search import segments
from dask_hybrid.pipeline.profiling.jobs import LARGEST_SAMPLE, ProfilingJob, SampleSource
from dask_hybrid.pipeline.profiling.profiler import Profiler
from dask_hybrid.pipeline.profiling.survey import Findings, decide

logger = logging.getLogger(__name__)

_LONGEST = 256  # steps that are planned together
_NOTICEABLE = 0.05  # seconds for a fingerprint, beyond what `Prices` allows for


@dataclass
class Decision:
    """The plan for one chain of stages, which are as written."""

    stages: Sequence[Stage]
    plan: ChainPlan
    findings: Findings
    #: A survey for the real run to take, and the stage whose input it needs.
    owed: tuple[Stage, ProfilingJob] | None = None
    wants_times: bool = False  # from the real run, to place a cache point next time

    @property
    def points(self) -> list[Stage]:
        return [self.stages[self.plan.order[count - 1]] for count in self.plan.cached]


class Planning:
    """The decisions for a graph, upstream first.

    `thorough` also measures steps about which there is nothing to decide, for `explain`.
    """

    def __init__(
        self,
        stages: Stages,
        device: Callable[[Stage], str | None],
        surveyor: Profiler,
        *,
        reorder: bool,
        cache: bool,
        thorough: bool,
    ) -> None:
        self.stages, self.surveyor = stages, surveyor
        self.lineage = Lineage(stages)
        self.decisions: list[Decision] = []
        self._device = device
        self._options: dict[str, Any] = {"reorder": reorder, "cache": cache}
        self._thorough = thorough
        self._by_end: dict[Stage, Decision] = {}
        chains = {chain[-1]: chain for run in stages.runs() for chain in _chains(run)}
        for stage in stages.all:
            if stage in chains:
                self.decisions.append(self._decide(chains[stage]))
                self._by_end[stage] = self.decisions[-1]

    def reorder(self, draft: MutableGraph, extra: Decision | None = None) -> set[Stage]:
        """Reorder `draft`, and say which of its stages are cache points."""
        keys: dict[Stage, list[Any]] = defaultdict(list)
        for key, stage in draft.stage.items():
            keys[stage].append(key)
        decisions = [self._by_end[stage] for stage in keys if stage in self._by_end]
        points: set[Stage] = set()
        for decision in [*decisions, *filter(None, [extra])]:
            if decision.plan.moved:
                reorder(draft, decision.stages, decision.plan.order, keys[decision.stages[-1]])
            points.update(decision.points)
        return points

    def _decide(self, chain: Sequence[Stage]) -> Decision:
        lineage, options = self.lineage, dict(self._options)
        rules = self._rules(chain)
        findings = Findings([None] * len(chain))
        owed, wants_times = None, False
        if self._thorough or _has_choice(rules, **options):
            names = [lineage.name(stage) for stage in chain]
            rules = self._rules(chain)  # naming shows what has no fingerprint
            findings = self.surveyor.findings(
                [stage.op for stage in chain],
                rules,
                names,
                lambda start, head: self._source(chain, start, head),
                options,
            )
            if self.surveyor.owed and self.surveyor.budget:
                start, job = self.surveyor.owed
                if _has_choice(rules[start:], options["reorder"], cache=False):
                    owed = chain[start], job
                else:  # Timing the real tasks will do, and repeats nothing.
                    wants_times = options["cache"] and not any(
                        rule.blocks_cache for rule in rules[: start + 1]
                    )
        decision = Decision(chain, decide(rules, findings, **options), findings, owed, wants_times)
        if decision.plan.cached:
            decision.plan = self._check_cache(decision, rules)
        for stage, profile in zip(chain, findings.profiles, strict=True):
            if profile and profile.drew:
                lineage.discovered.setdefault(stage, f"{stage.op.name} calls dh.rng()")
        wanted = [s for s, rule in zip(chain, rules, strict=True) if rule.cache]
        if options["cache"] and not self._thorough and not set(wanted) <= set(decision.points):
            refusals = [r.text for r in decision.plan.reasons if r.topic == "cache" and not r.made]
            logger.warning("cache=True cannot be honoured: %s", "; ".join(refusals))
        return decision

    def _rules(self, chain: Sequence[Stage]) -> list[Rule]:
        lineage = self.lineage
        rules = rules_for([stage.op for stage in chain], check=False)
        above = lineage.obstacle_above(chain[0])  # It binds whichever step ends up first.
        for i, stage in enumerate(chain):
            obstacle = above or lineage.own_obstacle(stage)
            fixed = rules[i].fixed_because
            if lineage.feeds_shuffle(stage):
                fixed = "it feeds a P2P rechunk or shuffle, whose keys cannot change"
            rules[i] = replace(rules[i], blocks_cache=obstacle, fixed_because=fixed)
        return rules

    def _source(
        self, chain: Sequence[Stage], start: int, head: ChainPlan | None
    ) -> SampleSource | None:
        """The input of ``chain[start]``, made as the real run will make it, cache and all."""
        first, graph = chain[start], self.stages.graph
        if not all(map(self.lineage.can_rerun, first.inputs)):
            return None
        count = _partitions_to_sample(chain[start:])
        keys = spread(first.keys(), count) if count > 1 else [first.key]
        needs = [list(graph.task(key).dependencies) for key in keys]  # type: ignore[union-attr]
        wanted = [need for each in needs for need in each]
        try:
            draft = MutableGraph(self.stages, wanted, LARGEST_SAMPLE)
        except TooLarge:
            return None
        stages = set(draft.stage.values())
        # The sample of a reduction is all of its input, which many partitions share.
        share = (
            sum(stage.size for stage in stages) * len(keys) / first.size / (len(draft.tasks) or 1)
        )
        placement = placement_of(stage.annotations for stage in (*stages, *chain[start:]))
        so_far = Decision(chain[:start], head, Findings([])) if head else None
        if points := self.reorder(draft, so_far):
            from dask_hybrid.optimizer.passes.caching import Caching

            Caching(draft, points, lambda stage: None, self.lineage.fingerprinter)
            share = 0
        picks = [each[0] if len(each) == 1 else each for each in needs]
        hybrids = tuple({each: None for stage in stages for each in stage.callees.hybrids})
        # A second pass over the same input leaves out what only a first call costs.
        picks *= 2 if len(picks) == 1 and any(s.op.kind == "block" for s in chain[start:]) else 1
        return SampleSource(draft.tasks, picks, min(share, 1.0), placement, hybrids)

    def _check_cache(self, decision: Decision, rules: Sequence[Rule]) -> ChainPlan:
        """The plan, once a real fingerprint has shown whether, and at what price, it can be had."""
        from dask_hybrid.optimizer.passes.caching import Fingerprints
        from dask_hybrid.resultcache.fingerprint import Fingerprinter, Unfingerprintable

        point = decision.points[-1]
        last = decision.stages[-1]
        try:
            draft = MutableGraph(self.stages, [last.key], LARGEST_SAMPLE)
        except TooLarge:
            return decision.plan
        self.reorder(draft, decision)
        key = next(key for key in reversed(draft.tasks) if draft.stage[key] is point)
        options: dict[str, Any] = dict(self._options)
        try:
            for _ in range(2):  # The first also imports and looks up libraries.
                start = perf_counter()
                Fingerprints(draft.tasks, Fingerprinter(), likely=[key]).of(key)
                if (seconds := perf_counter() - start) < _NOTICEABLE:
                    return decision.plan
            usual = Prices()
            # A task takes the fingerprint, checks it, and checks it again before it stores.
            seconds *= min(1, len(decision.stages) * 4 / len(draft.tasks))
            options["prices"] = Prices(
                read_overhead=usual.read_overhead + seconds,
                write_overhead=usual.write_overhead + 1.5 * seconds,
            )
        except Unfingerprintable as refusal:
            obstacle = f"it cannot be fingerprinted: {refusal}"
            self.lineage.discovered[point] = f"{point.op.name} cannot be fingerprinted: {refusal}"
            rules = [replace(rule, blocks_cache=obstacle) for rule in rules]
        return decide(rules, decision.findings, **options)


def _chains(run: Sequence[Stage]) -> Iterator[Sequence[Stage]]:
    """The stretches of trusted stages in `run`, each from its first step to its last."""
    for trusted, group in groupby(run, lambda stage: stage.op.trusted and not stage.rigid):
        stages = list(group)
        steps = [i for i, stage in enumerate(stages) if stage.callees.steps and not stage.is_data]
        if trusted and steps:
            for start in range(steps[0], steps[-1] + 1, _LONGEST):
                yield stages[start : min(start + _LONGEST, steps[-1] + 1)]


def _has_choice(rules: Sequence[Rule], reorder: bool, cache: bool) -> bool:
    runs = segments([rule.movable and not rule.fixed_because for rule in rules])
    return (reorder and any(len(run) > 1 for run in runs)) or (cache and not rules[0].blocks_cache)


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
