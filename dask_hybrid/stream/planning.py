"""The plan of a source: the order of its steps, what is cached, and where each step runs.

`Stream` asks for a plan before the first epoch, and reviews it after each.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from tlz import identity

from dask_hybrid.core import config
from dask_hybrid.core._compat import DataNode
from dask_hybrid.core.graph.view import specimens, spread
from dask_hybrid.functions.hybrid import Hybrid, hybrids_in
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op, rules_for
from dask_hybrid.optimizer.pipeline.planner import ChainPlan, Findings, decide
from dask_hybrid.optimizer.planning import ChainDecision, plan_steps
from dask_hybrid.stream.datasets import has_batched_lookup
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order import VERSION
from dask_hybrid.stream.seeding import global_generators_restored
from dask_hybrid.stream.sources.source import Pieces, Source, reads_by_piece
from dask_hybrid.stream.stage import Costs, PipelineStage, PlacedStep, StageOptions, SurveyPoint

CONSUMER, POOL, HYBRID = "consumer", "cpu", "hybrid"
_CACHE_LAYOUT = "stream-1"  # a piece's ids and values
_REVALIDATION = 0.25  # seconds to ask a remote store about the files of a piece
_MARGIN = 0.8  # of the transfer time saved, the most that the consumer may spend on steps
_PROFILED_PIECES = 8


@dataclass(frozen=True)
class StreamPlan:
    """Steps are named by their position as written. `cached` and `near` change no sample.

    Attributes
    ----------
    cached
        The result of ``order[:n]`` is cached, for each n here.
    near
        This many of the last steps run next to the consumer.
    next_order
        For the next epoch. None until a run has profiled the steps that could not be ahead.
    own_seed
        Stands for the seeds of the user's generators, as they were before anything had run. It is
        in hexadecimal, since many JSON readers round a 64-bit number.
    version
        Of the run's first state. Its later epochs keep that release's pieces and lookups.
    """

    order: tuple[int, ...]
    cached: tuple[int, ...] = ()
    near: int = 0
    next_order: tuple[int, ...] | None = None
    own_seed: str = "0"
    version: int = VERSION


class PlacedStages(NamedTuple):
    on_workers: list[PipelineStage]
    on_consumer: PipelineStage | None


def as_written(source: Source) -> StreamPlan:
    order = tuple(range(len(source.ops)))
    return StreamPlan(order, next_order=order)


def may_be_cached(source: Source) -> bool:
    """Whether the declarations allow a cache point, whatever the profiles and the settings say."""
    steps = (step for op in _trusted_start(source.ops) for step in op.inner)
    return any(not step.random and step.cache is not False for step in steps)


def fused(source: Source) -> Source:
    """`source`, with the same samples from faster tasks, if Dask's own array operations make it."""
    if source.arrays is None:
        return source
    from dask_hybrid.optimizer.arrays.rewriting import LeftToDask, rewrite  # slow to import

    graph, keys, inputs, steps = source.arrays
    # What a user's function draws depends on the tasks around it.
    scanner = PurityScanner()
    if any(scanner.has_user_code(*specimens(name, graph.layers[name])) for name in inputs):
        return source
    try:
        tasks: Any = rewrite(graph, keys, separately=True).tasks
    except LeftToDask:
        return source
    layers = HighLevelGraph.from_collections("source", tasks)
    partitions = [Delayed(key, layers, layer="source") for key in keys]
    # The steps keep their numbers, which seed the later ones.
    ops = [replace(op, call=identity) if i < steps else op for i, op in enumerate(source.ops)]
    return replace(source, graph=replace(source.graph, partitions=partitions, tasks=tasks), ops=ops)


def first_plan(pieces: Pieces, bandwidth: float, cache: bool | str) -> StreamPlan:
    """From profiles. `bandwidth` is the bytes a second at which results reach the consumer."""
    source = pieces.source
    if not (source.ops and len(pieces)):
        return as_written(source)
    reorder = config.get("optimizer.reorder")
    plan, measured = StreamPlan(as_written(source).order), 0
    trusted = list(_trusted_start(source.ops))
    if any(op.step for op in trusted):
        decision = _decision(pieces, trusted, reorder, cache)
        best, findings = decision.plan, decision.findings
        plan = StreamPlan(best.order + plan.order[len(trusted) :], _cache_points(best, pieces))
        measured = len(list(takewhile(bool, findings.profiles)))
        if measured == len(source.ops) and (first := findings.profiles[0]):
            plan = placed(plan, source, _predicted_costs(best, first.size_in), bandwidth)
    if reorder and measured < len(source.ops) and _survey_start(plan, source.ops) is not None:
        return plan
    return replace(plan, next_order=plan.order)


def placed(plan: StreamPlan, source: Source, costs: Costs, bandwidth: float) -> StreamPlan:
    """`plan`, with those last steps next to the consumer that take less time than they save."""
    best, gain, seconds = 0, 0.0, 0.0
    free = () if source.graph.placement else plan.order[max(plan.cached, default=0) :]
    for count, index in enumerate(reversed(free), 1):
        if not _may_run_on_consumer(source.ops[index]):
            break
        if index not in costs.bytes_in:
            return plan
        seconds += costs.seconds[index]
        saved = (costs.bytes_out[free[-1]] - costs.bytes_in[index]) / bandwidth
        if saved * _MARGIN > seconds and saved - seconds > gain:
            best, gain = count, saved - seconds
    return replace(plan, near=best)


def with_findings(plan: StreamPlan, ops: Sequence[Op], findings: Findings) -> StreamPlan:
    """`plan`, with the order that a survey during the run calls for from the next epoch on."""
    start = _survey_start(plan, ops) or 0
    order = decide(rules_for(ops[start:], check=False), findings, cache=False).order
    return replace(plan, next_order=(*plan.order[:start], *(start + n for n in order)))


def places_of(plan: StreamPlan, ops: Sequence[Op]) -> list[str]:
    """Where each step of ``plan.order`` runs."""
    places = [HYBRID if hybrids_of(ops[index]) else POOL for index in plan.order]
    return places[: len(places) - plan.near] + [CONSUMER] * plan.near


def stages_for(
    plan: StreamPlan, source: Source, options: StreamOptions, *, separate_hybrids: bool
) -> PlacedStages:
    steps = [PlacedStep(index, source.ops[index]) for index in plan.order]
    ops = [step.op for step in steps]
    hybrids = list(map(hybrids_of, ops))
    # One task holds all that is cached, and so must be able to run on one worker.
    points = tuple(n for n in plan.cached if len(_pools_of(hybrids[:n])) < 2)
    cached, on_workers = max(points, default=0), len(ops) - plan.near

    def place(n: int) -> tuple[bool, frozenset[str]]:
        together = (hybrids[:cached] if n < cached else [hybrids[n]]) if separate_hybrids else []
        return any(together), _pools_of(together)

    runs = [list(run) for _, run in groupby(range(on_workers), place)]
    if not runs or (place(0)[0] and not cached and source.elements is None):
        runs.insert(0, [])  # Reading must not occupy a GPU.
    if plan.near:
        runs.append(list(range(on_workers, len(ops))))

    # Only single lookups tell which sample to skip.
    may_batch = plan.version > 2 and options.on_error == "raise"
    common = StageOptions(
        by_rows=source.by_rows,
        stacked=options.collate is None,
        skip_failures=options.on_error == "skip",
        retries=source.graph.retries,
        own_seed=int(plan.own_seed, 16),
        has_dataset=source.dataset is not None,
        batched_lookups=may_batch and has_batched_lookup(source.dataset),
        items_apart=options.items_apart,
    )
    regrouped = [n + 1 for n, op in enumerate(ops) if op.kind in ("flatten", "block")]
    select_at = None if source.by_rows else max([cached, *regrouped])
    survey_at = _survey_start(plan, source.ops) if plan.next_order is None else None
    stages = []
    for run in runs:
        all_hybrid = bool(run) and all(hybrids[n] for n in run)
        stage = PipelineStage(
            [steps[n] for n in run], common, on_device=separate_hybrids and all_hybrid
        )
        if select_at in run:
            stage.select_at = run.index(select_at)
        if survey_at in run:
            budget = config.get("optimizer.profile-budget")
            stage.survey = SurveyPoint(run.index(survey_at), source.ops[survey_at:], budget)
        stages.append(stage)
    stages[0].is_first = stages[-1].is_last = True
    if points:
        from dask_hybrid.optimizer.pipeline.caching import ChainCache

        stages[0].cache = ChainCache(ops[:cached], points, _CACHE_LAYOUT, source.name)
    return PlacedStages(stages[:-1], stages[-1]) if plan.near else PlacedStages(stages, None)


def hybrids_of(op: Op) -> tuple[Hybrid, ...]:
    return hybrids_in(op.function or op.call)


def _pools_of(hybrids: Iterable[Iterable[Hybrid]]) -> frozenset[str]:
    return frozenset(each.pool for of_step in hybrids for each in of_step if each.pool)


def _trusted_start(ops: Sequence[Op]) -> Iterable[Op]:
    return takewhile(lambda op: op.trusted, ops)


def _may_run_on_consumer(op: Op) -> bool:
    """An undeclared step may need what only workers have, and a random one their generators."""
    is_random = any(step.random for step in op.inner)
    return op.trusted and op.kind in ("map", "block") and not (is_random or hybrids_of(op))


def _decision(pieces: Pieces, ops: Sequence[Op], reorder: bool, cache: bool | str) -> ChainDecision:
    graph = pieces.source.graph
    tasks, keys = graph.tasks, graph.keys
    if pieces.source.elements is not None:  # Its pieces are not the graph's partitions.
        picks = enumerate(spread(range(len(pieces)), _PROFILED_PIECES))
        tasks = {("pieces", n): DataNode(("pieces", n), pieces[index].data) for n, index in picks}
        keys = list(tasks)
    with global_generators_restored():  # Without a cluster, the sample runs in this process.
        return plan_steps(tasks, keys, ops, graph.placement, reorder=reorder, cache=cache)


def _cache_points(best: ChainPlan, pieces: Pieces) -> tuple[int, ...]:
    """The forced points, and the best. Earlier ones would only guard against edits."""
    source = pieces.source
    steps = [source.ops[index].step for index in best.order]
    points = {n for n in best.cached if getattr(steps[n - 1], "cache", None)}
    if best.cached:
        # The profile saw cold reads, which ssdcache saves anyway and a hit must revalidate.
        after_reading = best.predicted[source.elements is not None : best.cached[-1]]
        computing = sum(seconds for seconds, _ in after_reading)
        if computing > _REVALIDATION or not reads_by_piece(pieces, [0]):
            points.add(best.cached[-1])
    return tuple(sorted(points))


def _predicted_costs(best: ChainPlan, source_bytes: float) -> Costs:
    costs, size = Costs(), source_bytes
    for index, (seconds, size_after) in zip(best.order, best.predicted, strict=True):
        costs.add(Costs({index: seconds}, {index: size}, {index: size_after}))
        size = size_after
    return costs


def _survey_start(plan: StreamPlan, ops: Sequence[Op]) -> int | None:
    """Where the last run of declared steps starts, if another order is possible in it."""
    start = len(ops)
    while start > max(plan.cached, default=0):
        op = ops[start - 1]
        if not op.trusted or hybrids_of(op) or plan.order[start - 1] != start - 1:
            break
        start -= 1
    movable = sum(bool(op.step and op.step.movable) for op in ops[start:])
    return start if movable > 1 else None
