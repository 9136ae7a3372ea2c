"""How large each pool should be for the work that is left. `adaptive` asks at every check."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_hybrid.scheduler.policy.plan import POOLS, Demand, FreeSlots, solve

MIN_GPU_SPEEDUP = 2.0  # the speedup below which a core does the same for less
MIN_SAVING = 0.01  # the part of the remaining time that a step must save


class Work(NamedTuple):
    """Equal tasks. A pool that cannot run them is missing from `seconds`."""

    tasks: float
    seconds: Mapping[str, float]


class PoolRange(NamedTuple):
    """How many units a pool may have, and the slots that each adds to either pool."""

    slots: Mapping[str, int]
    minimum: int
    maximum: float


def pool_sizes(
    work: Sequence[Work],
    ranges: Mapping[str, PoolRange],
    target: float,
    max_total: float = math.inf,
) -> dict[str, int]:
    """Units for each pool: enough to finish in `target` seconds, if more units still help.

    Each step goes to the pool in which a unit brings the plan's finish forward most.
    """
    chosen = {pool: bounds.minimum for pool, bounds in ranges.items()}
    possible = [pool for pool, bounds in ranges.items() if bounds.maximum]
    demands = _demands(work, possible)
    spare_cores = ranges["gpu"].slots.get("cpu", 0) if "gpu" in ranges else 0

    def has_a_slot(demand: Demand) -> bool:
        on_gpu_jobs = "cpu" in demand.cost and spare_cores * chosen.get("gpu", 0)
        return bool(on_gpu_jobs) or any(chosen[pool] for pool in demand.cost)

    for demand in sorted(demands, key=lambda demand: "cpu" in demand.cost):
        if not has_a_slot(demand) and sum(chosen.values()) < max_total:
            chosen["cpu" if "cpu" in demand.cost else "gpu"] = 1
    demands = list(filter(has_a_slot, demands))

    def horizon(units: Mapping[str, int], gpu_units: int) -> float:
        slots = {p: units[p] * ranges[p].slots[p] if p in ranges else 0 for p in POOLS}
        slots["cpu"] += gpu_units * spare_cores
        for pool in POOLS:
            tasks = sum(demand.tasks for demand in demands if pool in demand.cost)
            slots[pool] = min(slots[pool], math.ceil(tasks))
        usable = [
            demand._replace(cost={p: s for p, s in demand.cost.items() if slots[p]})
            for demand in demands
        ]
        return solve(usable, {pool: FreeSlots([0.0] * slots[pool]) for pool in POOLS}).horizon

    while demands and (now := horizon(chosen, chosen.get("gpu", 0))) > target:
        gains = []
        # Where each pool has work of its own that ends last, only growing both helps.
        for pools in [*([pool] for pool in possible), possible]:
            room = max_total - sum(chosen.values())
            steps = {
                pool: int(min(max(chosen[pool] // 8, 1), ranges[pool].maximum - chosen[pool], room))
                for pool in pools
            }
            grown = {pool: units + steps.get(pool, 0) for pool, units in chosen.items()}
            # A GPU job's spare cores count once it is there, but are no reason to ask for it.
            saved = now - horizon(grown, chosen.get("gpu", 0))
            if 0 < sum(steps.values()) <= room and saved > MIN_SAVING * now:
                gains.append((saved / sum(steps.values()), grown))
        if not gains:
            break
        chosen = max(gains, key=lambda gain: gain[0])[1]
    return chosen


def needs_gpu(work: Work) -> bool:
    """Whether a GPU is needed for it, or does it much faster than a core."""
    seconds = work.seconds
    return "gpu" in seconds and seconds.get("cpu", math.inf) >= MIN_GPU_SPEEDUP * seconds["gpu"]


def _demands(work: Sequence[Work], possible: Sequence[str]) -> list[Demand]:
    demands = []
    for name, part in enumerate(work):
        wanted = {p: s for p, s in part.seconds.items() if p == "cpu" or needs_gpu(part)}
        cost = {pool: seconds for pool, seconds in wanted.items() if pool in possible}
        if not cost and "gpu" in possible:  # its workers take any task while they are alone
            cost = {"gpu": min(part.seconds.values())}
        if cost and part.tasks:
            demands.append(Demand(name, part.tasks, cost, cost))
    return demands
