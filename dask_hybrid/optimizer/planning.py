"""The one way to plan: the order and the cache points of each chain of steps, and what to fuse.

`optimize` and `explain` call `plan_graph`. A stream runs its steps itself, and calls `plan_steps`.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from tlz import groupby

from dask_hybrid.core._compat import DataNode, GraphNode, Task, TaskRef
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.view import Annotations, placement_of, spread
from dask_hybrid.core.graph.walking import start_of
from dask_hybrid.core.hashing.code import code_digest
from dask_hybrid.optimizer.mutable_graph import MutableGraph, TooLargeError
from dask_hybrid.optimizer.passes.fusion import Fusion
from dask_hybrid.optimizer.pipeline import measurement
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op, order_error, rules_for, without_keys
from dask_hybrid.optimizer.pipeline.planner import (
    ChainPlan,
    Findings,
    Rule,
    decide,
    obstacles_in,
    segments,
)
from dask_hybrid.optimizer.pipeline.profiler import Job, ProfiledTask, Profiler, Sample
from dask_hybrid.optimizer.stages import Stage, Stages

if TYPE_CHECKING:
    from dask_hybrid.optimizer.passes.caching import CacheLayout, Device
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

logger = logging.getLogger(__name__)

_MOST_TIMED = 64  # stages that measure themselves in one run: those with the most tasks
_LONGEST = 256  # steps that are planned together
_LARGEST_SAMPLE = 1000  # tasks that may be run to get one
_NOTICEABLE = 0.005  # seconds for a fingerprint, beyond what `CostModel` allows for
_ON_CLUSTER = "its input is held by the cluster and has no fingerprint; optimize before persist"
_FEEDS_SHUFFLE = "it feeds a P2P rechunk or shuffle, whose keys cannot change"
_SCALARS = frozenset({int, float, str})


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
    timed
        The stages that a real run has yet to measure, with the names of their profiles.
    """

    def __init__(self, stages: Stages, *, reorder: bool, cache: bool | str) -> None:
        self.stages, self.lineage, self.fusion = stages, Lineage(stages), Fusion(stages.graph)
        self.options: dict[str, Any] = {"reorder": reorder, "cache": cache}
        self.profiler = Profiler(**self.options)
        self.decisions: dict[Stage, ChainDecision] = {}
        self.timed: dict[Stage, str] = {}

    def is_worthwhile(self, *, fuse: bool, keeps_annotations: bool) -> bool:
        chains = self.decisions.values()
        if any(d.plan.moved or d.plan.cached or d.pending or d.wants_times for d in chains):
            return True
        return fuse and self.fusion.gains(self.stages.all, keeps_annotations=keeps_annotations)

    def decide(
        self, chain: Sequence[Stage], *, thorough: bool, streamed: Sequence[Key] = ()
    ) -> ChainDecision:
        """Plan a chain, once those upstream are planned. `thorough` measures it in any case.

        A stream's steps have no tasks, and are applied to the keys that are `streamed`.
        """
        reorder, cache = self.options["reorder"], self.options["cache"]
        rules, findings, job = self.lineage.rules(chain), Findings([None] * len(chain)), None
        if thorough or _has_choice(rules, reorder, cache):
            names = [self.lineage.name(stage) for stage in chain]
            rules = self.lineage.rules(chain)  # Naming has shown what has no fingerprint.
            sample_at = partial(self._sample, chain, streamed)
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

    def _sample(
        self, chain: Sequence[Stage], streamed: Sequence[Key], start: int, known: Findings
    ) -> Sample | None:
        """The input of ``chain[start:]``, made as the real run will make it.

        The steps before `start` go through the cache, so editing a later one does not run them.
        """
        steps, first, count = chain[start:], chain[start], _partitions_to_sample(chain[start:])
        if (streamed and start) or not self.lineage.unsafe.isdisjoint(first.inputs):
            return None
        if streamed:
            needs, size = [[key] for key in spread(streamed, count)], len(streamed)
        else:
            keys = spread(first.keys(), count) if count > 1 else [first.key]
            tasks: Iterable[Any] = map(self.stages.graph.task, keys)
            needs, size = [list(task.dependencies) for task in tasks], first.size
        try:
            graph = MutableGraph(self.stages, [k for each in needs for k in each], _LARGEST_SAMPLE)
        except TooLargeError:
            return None
        stages = dict.fromkeys(graph.stage.values())
        # The sample of a reduction is all of its input, which many partitions share.
        share = sum(stage.size for stage in stages) * len(needs) / size / (len(graph.tasks) or 1)
        earlier = [each for each in self.decisions.values() if each.stages[-1] in stages]
        if start:
            rules = self.lineage.rules(chain[:start])
            head = Findings(known.profiles[:start], known.source_seconds)
            plan = decide(rules, head, **self.options)
            earlier.append(ChainDecision(chain[:start], rules, plan, head))
        if carry_out(graph, earlier, lambda stage: None):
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
        jobs: dict[Stage, Job | str] = dict(self.timed)
        jobs.update(sorted(pending, key=lambda each: -each[0].size)[:_MOST_TIMED])
        if not (jobs and self.profiler.budget):
            return
        for key, task in graph.tasks.items():
            if (stage := graph.stage[key]) in jobs and key not in graph.changed:
                inputs, store = tuple(task.dependencies), self.profiler.store
                function = ProfiledTask(task, inputs, stage.callees.steps, jobs.pop(stage), store)
                references, reads = map(TaskRef, inputs), task.data_producer
                graph.tasks[key] = Task(key, function, *references, _data_producer=reads)
        self.profiler.listen()


def plan_graph(
    stages: Stages, delayed: Sequence[Key], *, reorder: bool, cache: bool | str, thorough: bool
) -> GraphPlan:
    """Plan a graph, in which `delayed` are the keys of the delayed objects that were asked for.

    `thorough` also measures steps about which there is nothing to decide, and warns of nothing.
    """
    check_after(stages.all)
    plan = GraphPlan(stages, reorder=reorder, cache=cache)
    roots = [stages.of(key) for key in delayed if stages.graph.task(key) is not None]
    for stage in toposort(roots, lambda stage: stage.inputs):
        stage.is_delayed = True
    chains = {chain[-1]: chain for run in stages.runs() for chain in _chains(run)}
    for chain in filter(None, map(chains.get, stages.all)):
        decision = plan.decide(chain, thorough=thorough)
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
    layers = HighLevelGraph({"source": tasks}, {"source": set()})  # type: ignore[dict-item]
    stages = Stages(layers, keys, PurityScanner())
    chain = stages.extend(ops, placement)
    plan = GraphPlan(stages, reorder=reorder, cache=cache)
    decision = plan.decide(chain, thorough=True, streamed=keys)
    _warn(decision, cache)
    return decision


def carry_out(
    graph: MutableGraph, decisions: Iterable[ChainDecision], device: Device
) -> CacheLayout | None:
    """Reorder `graph`, and insert its cache points, if it has any."""
    keys = groupby(graph.stage.__getitem__, graph.stage)
    points: set[Stage] = set()
    for decision in decisions:
        if decision.plan.moved:
            graph.reorder(decision.stages, decision.plan.order, keys.get(decision.stages[-1], []))
        points.update(decision.points)
    if not (names := {key: each.op.name for key, each in graph.stage.items() if each in points}):
        return None
    from dask_hybrid.optimizer.passes.caching import insert_cache_points  # slow to import

    return insert_cache_points(graph, names, device)


def _chains(run: Sequence[Stage]) -> Iterator[Sequence[Stage]]:
    """The stretches of trusted stages in `run`, each from its first step to its last."""
    for trusted, group in itertools.groupby(
        run, lambda stage: stage.op.trusted and not stage.rigid
    ):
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
        decision.findings.hashing = seconds
        decision.plan = decide(decision.rules, decision.findings, **options)


def _gather_profiles(plan: GraphPlan) -> None:
    """Give each stage its profile from a sample, or else from an earlier run."""
    unsampled = [s for s in plan.stages.all if not (s.op.trusted or s.rigid or s.is_data)]
    for decision in plan.decisions.values():
        for stage, profile in zip(decision.stages, decision.findings.profiles, strict=True):
            stage.profile = profile
            if not (profile or decision.pending):
                unsampled.append(stage)
    for stage in sorted(unsampled, key=lambda stage: -stage.size)[:_MOST_TIMED]:
        name = plan.lineage.name(stage)
        stage.profile = plan.profiler.store.get(name).profile
        if stage.profile is None:
            plan.timed[stage] = name


def check_after(stages: Sequence[Stage]) -> None:
    """Raise ValueError if a step is upstream of one that it must follow, and downstream of none."""
    if not any(step.after for stage in stages for step in stage.callees.steps):
        return
    functions = [
        stage.op.function if stage.op.step or not stage.callees.steps else stage.callees.steps[0]
        for stage in stages
    ]
    found: dict[int, set[Stage]] = {}
    for stage, function in zip(stages, functions, strict=True):
        for predecessor in (each for step in stage.callees.steps[:1] for each in step.after):
            if id(predecessor) not in found:
                found[id(predecessor)] = {stages[i] for i in predecessor.find(functions)}
            named = found[id(predecessor)]
            if not named or _nearest(stage.inputs, "inputs", named):
                continue
            if late := _nearest([stage], "consumers", named):
                raise order_error(function, functions[stages.index(late)], functions)


def _nearest(start: Iterable[Stage], direction: str, wanted: set[Stage]) -> Stage | None:
    queue = list(start)
    seen = set(queue)
    for stage in queue:
        if stage in wanted:
            return stage
        further = [each for each in getattr(stage, direction) if each not in seen]
        seen.update(further)
        queue += further
    return None


class Lineage:
    """What follows for a stage from all that is upstream, or downstream.

    Attributes
    ----------
    unsafe
        The stages that must not run an extra time, as they or some upstream may have side effects.
    varying
        Those, and the stages for which an extra run may give other values.
    discovered
        Obstacles to caching that only a fingerprint or a sample shows.
    """

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._names: dict[Stage, str] = {}
        self._obstacles: dict[Stage, str | None] = {}
        self.unsafe: set[Stage] = set()
        self.varying: set[Stage] = set()
        self.discovered: dict[Stage, str] = {}
        for stage in stages.all:
            if not self.unsafe.isdisjoint(stage.inputs) or not stage.op.trusted or stage.rigid:
                self.unsafe.add(stage)
            is_random = any(step.random for step in stage.callees.steps)
            if is_random or stage in self.unsafe or not self.varying.isdisjoint(stage.inputs):
                self.varying.add(stage)
        fed = (each for stage in stages.all if stage.is_shuffle for each in stage.inputs)
        self._before_shuffle = set(toposort(fed, lambda stage: stage.inputs))

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        # A graph with no step is planned without the time that this takes to import.
        from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

        return Fingerprinter()

    def rules(self, chain: Sequence[Stage]) -> list[Rule]:
        """The planner's rules for a chain. Ask once those upstream are planned."""
        for each in _unknown(chain[0].inputs, self._obstacles):
            self._obstacles[each] = self._obstacle(each, each)
        rules = rules_for([stage.op for stage in chain], check=False)
        for i, stage in enumerate(chain):
            fixed = _FEEDS_SHUFFLE if stage in self._before_shuffle else rules[i].fixed_because
            # What is above the chain binds whichever step ends up first.
            obstacle = self._obstacle(stage, chain[0])
            rules[i] = replace(rules[i], blocks_cache=obstacle, fixed_because=fixed)
        return rules

    def _obstacle(self, stage: Stage, place: Stage) -> str | None:
        """Why the results of `stage` cannot be cached, if it runs on the inputs of `place`."""
        above = next(filter(None, map(self._obstacles.get, place.inputs)), None)
        own = stage.op.cache_obstacle or self.discovered.get(stage)
        return above or (_ON_CLUSTER if place.external else own)

    def name(self, stage: Stage) -> str:
        """The name of the stage's profile. It changes with its code, arguments and input."""
        for each in _unknown([stage], self._names):
            inputs = sorted(self._names[above] for above in each.inputs)
            parts = self._digest(each), inputs
            self._names[each] = hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
        return self._names[stage]

    def _digest(self, stage: Stage) -> bytes | str:
        if stage in self._exact:
            digest, _, refusal = self.fingerprinter.of(without_keys(self._representative(stage)))
            if digest:
                return digest
            self.discovered[stage] = f"{stage.op.name} cannot be fingerprinted: {refusal}"
        return stage.op.name + code_digest(*stage.callees.unknown, *stage.callees.steps)

    @cached_property
    def _exact(self) -> set[Stage]:
        """The steps, and what is trusted on the way to them. Only the code of the rest counts.

        An undeclared function's state may change with every call, and data is slow to hash.
        """
        steps = (stage for stage in self._stages.all if stage.callees.steps and stage.op.trusted)
        return set(toposort(steps, lambda stage: [s for s in stage.inputs if s.op.trusted]))

    def _representative(self, stage: Stage) -> GraphNode:
        """The same task of the stage in every process, though keys and their order are random."""
        tasks = self._stages.graph.tasks
        if len(stage.members) < 2:
            return stage.task
        keys: list[Any] = stage.members
        if all(type(key) is tuple and all(type(i) is int for i in key[1:]) for key in keys):
            return tasks[min(keys, key=lambda key: key[1:])]
        return min(map(tasks.__getitem__, keys), key=_sort_key)


def _unknown(stages: Iterable[Stage], known: Container[Stage]) -> list[Stage]:
    """`stages` and those upstream, each after its inputs, as far as they are not `known`."""
    roots = [stage for stage in stages if stage not in known]
    return toposort(roots, lambda each: [above for above in each.inputs if above not in known])


def _sort_key(value: Any, depth: int = 4) -> str:
    """A quick description of a task's arguments, which mostly tells it from its like."""
    if type(value) is Task and _SCALARS.issuperset(map(type, value.args)) and not value.kwargs:
        return repr(value.args)
    if isinstance(value, str | bytes):
        return repr(value[:200])
    if isinstance(value, int | float | PurePath | slice):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return repr((value.shape, value.flat[:: max(1, value.size // 16)].tobytes()))
    if isinstance(value, Task):
        value = [*value.args, *value.kwargs.values()]
    elif isinstance(value, dict):
        value = start_of(value.values(), 8)
    elif hasattr(type(value), "iloc"):
        return repr(np.asarray(value.iloc[:1]).tolist())
    elif isinstance(value, DataNode):
        value = [value.value]
    elif not isinstance(value, list | tuple):
        value = [] if callable(value) else start_of(getattr(value, "__dict__", {}).values(), 8)
    return ",".join(_sort_key(part, depth - 1) for part in value[:8]) if depth else ""
