"""Measuring, planning and trying a chain in one go, where its data is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from dask_hybrid.core.display.formatting import abridged
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.planning.costs import Profile, Rule
from dask_hybrid.optimizer.pipeline.planning.planner import ChainPlan, plan_chain
from dask_hybrid.optimizer.pipeline.planning.reasons import PlanReason
from dask_hybrid.optimizer.pipeline.planning.search import segments
from dask_hybrid.optimizer.pipeline.profiling.measurement import Measurement, measure
from dask_hybrid.optimizer.pipeline.profiling.trials import try_order

Order = tuple[int, ...]
UNTRIED = "it has not been tried on a sample yet"


@dataclass
class Findings:
    """What a sample showed about a chain. It is small, and holds none of the data."""

    profiles: list[Profile | None]
    source_seconds: float = 0.0
    #: The orders that were tried, each with what was wrong with it, or None.
    trials: dict[Order, str | None] = field(default_factory=dict)
    problem: str | None = None  # why some profiles are missing


def survey(
    ops: Sequence[Op],
    rules: Sequence[Rule],
    partitions: Iterable[Any],
    budget: float,
    *,
    progress: Measurement | None = None,
    known: Sequence[Profile | None] = (),
    also_try: Order | None = None,
    finish_one: bool = False,
    source_share: float = 1.0,
    **options: Any,
) -> Findings:
    """Measure `ops` on a sample of `partitions`, and try the orders that `decide` will ask about.

    Parameters
    ----------
    ops, rules
        A chain of trusted operations, and ``rules_for(ops)``.
    budget
        Seconds. No measurement starts later, but a call that has started runs to its end.
    progress
        Filled in as it goes, for a caller that may stop waiting.
    known
        Earlier profiles, which win over the new ones, so that plans and cache entries stay put.
    also_try
        An order to try whatever the plan.
    finish_one
        As for `measure`.
    source_share
        How much of the time that a partition of the sample took to arrive a cache hit saves.
    **options
        As for `plan_chain`.
    """
    began = perf_counter()
    found = measure(ops, partitions, budget, finish_one=finish_one, into=progress)
    profiles = list(found.profiles)
    for index, old in enumerate(known):
        if old and (old.finished or not profiles[index]):
            profiles[index] = old
    findings = Findings(profiles, found.source_seconds * source_share, {}, found.problem)

    def trial(order: Order) -> str | None:
        left = budget - (perf_counter() - began)
        findings.trials[order] = try_order(ops, order, found.samples, left)
        return findings.trials[order]

    if also_try and found.samples:
        trial(also_try)
    decide(rules, findings, trial=trial if found.samples else None, **options)
    return findings


def decide(
    rules: Sequence[Rule],
    findings: Findings,
    *,
    trial: Callable[[Order], str | None] | None = None,
    **options: Any,
) -> ChainPlan:
    """The best plan whose order passed its trial.

    A run of movable steps whose new order fails falls back to the order as written. So does one
    that is not in ``findings.trials``, unless `trial` can try it now.
    `options` are those of `plan_chain`.
    """

    def fault(order: Order) -> str | None:
        if order in findings.trials:
            return findings.trials[order]
        return trial(order) if trial else UNTRIED

    options.setdefault("source_seconds", findings.source_seconds)
    pinned: set[int] = set()
    refusals: list[PlanReason] = []
    while True:
        plan = plan_chain(rules, findings.profiles, pinned=pinned, **options)
        if not plan.moved or not (whole := fault(plan.order)):
            return replace(plan, reasons=(*refusals, *plan.reasons))
        runs = segments([rule.movable for rule in rules])
        moved = [run for run in runs if plan.order[run.start : run.stop] != tuple(run)]
        faults = {run: fault(_only(plan.order, run)) for run in moved}
        for run in [run for run in moved if faults[run]] or moved:
            pinned.update(run)
            names = abridged([rules[i].name for i in plan.order[run.start : run.stop]])
            why = faults[run] or whole
            refusals.append(PlanReason("reorder", False, f"the order {names} is refused: {why}"))


def _only(order: Order, run: range) -> Order:
    return (*range(run.start), *order[run.start : run.stop], *range(run.stop, len(order)))
