"""The plan of a stream: the order of its steps, what is cached, and where each step runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from dask_hybrid import config
from dask_hybrid.functions.find import hybrids_in
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.pipeline.chain import plan_for
from dask_hybrid.pipeline.ops import Op, rules_for
from dask_hybrid.pipeline.planning.planner import ChainPlan
from dask_hybrid.pipeline.profiling.survey import Findings, decide
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.sources.dataset import Dataset
from dask_hybrid.stream.sources.readahead import reads_of
from dask_hybrid.stream.stages.blocks import Costs
from dask_hybrid.stream.stages.runner import StageOptions
from dask_hybrid.stream.stages.stage import PipelineStage

CONSUMER, POOL, HYBRID = "consumer", "cpu", "hybrid"
_REVALIDATION = 0.25  # seconds to ask a remote store about the files of a piece
_MARGIN = 0.8  # of the transfer time saved, the most that the consumer may spend on steps


@dataclass(frozen=True)
class Route:
    """Steps are named by their position as written. Only `order` can change a sample's value."""

    order: tuple[int, ...]
    cached: tuple[int, ...] = ()  # the result of order[:n] is cached, for each n
    near: int = 0  # this many of the last steps run next to the consumer
    #: Where steps could not be profiled ahead: None until an epoch has found their best order.
    next_order: tuple[int, ...] | None = None


def first_route(dataset: Dataset, options: StreamOptions, speed: float) -> Route:
    """From profiles. `speed` is the bytes a second at which results reach the consumer."""
    written = tuple(range(len(dataset.ops)))
    if not options.optimize or not dataset.count:
        return Route(written, next_order=written)
    reorder = config.get("optimizer.reorder")
    route, measured = Route(written), 0
    if any(op.step for op in takewhile(lambda op: op.trusted, dataset.ops)):
        plan, findings = plan_for(
            dataset.for_profiling(), reorder=reorder, cache=config.get("optimizer.cache")
        )
        route = Route(plan.order, _cache_points(plan, dataset))
        measured = len(list(takewhile(bool, findings.profiles)))
        if measured == len(written) and (first := findings.profiles[0]):
            costs, size = Costs(), first.size_in
            for index, (seconds, after) in zip(plan.order, plan.predicted, strict=True):
                costs.add(Costs({index: seconds}, {index: size}, {index: after}))
                size = after
            route = placed(route, dataset, costs, speed)
    unmeasured = reorder and measured < len(written) and _surveyed_from(route, dataset.ops)
    return route if unmeasured else replace(route, next_order=route.order)


def _cache_points(plan: ChainPlan, dataset: Dataset) -> tuple[int, ...]:
    """The forced points, and the best. Earlier ones would only guard against edits."""
    steps = [dataset.ops[index].step for index in plan.order]
    points = {n for n in plan.cached if getattr(steps[n - 1], "cache", None)}
    if plan.cached:
        # The profile saw cold reads, which ssdcache saves anyway and a hit must revalidate.
        computing = plan.predicted[dataset.elements is not None : plan.cached[-1]]
        if sum(seconds for seconds, _ in computing) > _REVALIDATION or not reads_of(dataset, [0]):
            points.add(plan.cached[-1])
    return tuple(sorted(points))


def placed(route: Route, dataset: Dataset, costs: Costs, speed: float) -> Route:
    """`route`, with those last steps next to the consumer that take less time than they save."""
    best, gain, seconds = 0, 0.0, 0.0
    free = () if dataset.placement else route.order[max(route.cached, default=0) :]
    for count, index in enumerate(reversed(free), 1):
        op = dataset.ops[index]
        # An undeclared function may need something that only the workers have.
        if not op.trusted or op.kind not in ("map", "block") or _hybrids(op):
            break
        if index not in costs.bytes_in:
            return route
        seconds += costs.seconds[index]
        saved = (costs.bytes_out[free[-1]] - costs.bytes_in[index]) / speed
        if saved * _MARGIN > seconds and saved - seconds > gain:
            best, gain = count, saved - seconds
    return replace(route, near=best)


def with_findings(route: Route, ops: Sequence[Op], findings: Findings) -> Route:
    """`route`, with the order that a survey during the run calls for from the next epoch on."""
    (start,) = _surveyed_from(route, ops)
    order = decide(rules_for(ops[start:], check=False), findings, cache=False).order
    return replace(route, next_order=(*route.order[:start], *(start + n for n in order)))


def _surveyed_from(route: Route, ops: Sequence[Op]) -> tuple[int, ...]:
    """Where the last run of declared steps starts, if another order is possible in it."""
    start = len(ops)
    while start > max(route.cached, default=0):
        op = ops[start - 1]
        if not op.trusted or _hybrids(op) or route.order[start - 1] != start - 1:
            break
        start -= 1
    return (start,) if sum(bool(op.step and op.step.movable) for op in ops[start:]) > 1 else ()


def places_of(route: Route, ops: Sequence[Op]) -> list[str]:
    """Where each step of ``route.order`` runs."""
    places = [HYBRID if _hybrids(ops[index]) else POOL for index in route.order]
    return places[: len(places) - route.near] + [CONSUMER] * route.near


def legs_for(
    route: Route, dataset: Dataset, options: StreamOptions, *, apart: bool
) -> tuple[list[PipelineStage], PipelineStage | None]:
    """The workers' legs and the consumer's. `apart` gives hybrid steps their own."""
    ops = dataset.ops
    steps = [(index, ops[index]) for index in route.order]
    far = len(steps) - route.near
    # One task holds all that is cached, and so must be able to run on one worker.
    points = tuple(n for n in route.cached if len(_pools(ops[i] for i in route.order[:n])) < 2)
    cached = max(points, default=0)

    def group(n: int) -> tuple[bool, frozenset[str]]:
        these = [op for _, op in (steps[:cached] if n < cached else steps[n : n + 1])]
        return apart and any(map(_hybrids, these)), _pools(these if apart else ())

    runs = [(key[0], list(run)) for key, run in groupby(range(far), group)]
    # Reading must not occupy a GPU.
    if not runs or (runs[0][0] and not cached and dataset.elements is None):
        runs.insert(0, (False, []))
    runs += [(False, list(range(far, len(steps))))] if route.near else []

    by_rows = dataset.kind != "bag"
    manner = StageOptions(
        by_rows, options.collate is None, options.on_error == "skip", dataset.retries
    )
    regroups = [n + 1 for n, (_, op) in enumerate(steps) if op.kind in ("flatten", "block")]
    select_at = None if by_rows else max([cached, *regroups])
    survey_at = _surveyed_from(route, ops) if route.next_order is None else ()
    legs = []
    for on_device, run in runs:
        mixed = not all(_hybrids(steps[n][1]) for n in run)
        leg = PipelineStage([steps[n] for n in run], manner, on_device=on_device and not mixed)
        if select_at in run:
            leg.select_at = run.index(select_at)
        if survey_at and survey_at[0] in run:
            budget = config.get("optimizer.profile-budget")
            leg.survey = run.index(survey_at[0]), ops[survey_at[0] :], budget
        legs.append(leg)
    legs[0].first = legs[-1].last = True
    if points:
        from dask_hybrid.pipeline.caching import ChainCache
        from dask_hybrid.stream.stages.caching import LAYOUT

        legs[0].memo = ChainCache([op for _, op in steps[:cached]], points, LAYOUT)
    return (legs[:-1], legs[-1]) if route.near else (legs, None)


def _hybrids(op: Op) -> tuple[Hybrid, ...]:
    return hybrids_in(op.function or op.call)


def _pools(ops: Iterable[Op]) -> frozenset[str]:
    return frozenset(each.pool for op in ops for each in _hybrids(op) if each.pool)
