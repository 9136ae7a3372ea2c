"""Splitting work between two pools so that they finish together: a fractional knapsack."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

POOLS = ("cpu", "gpu")


class FreeSlots:
    """Slots that become free at given times, in seconds from now."""

    def __init__(self, free_in: Iterable[float]) -> None:
        self.free_in = sorted(free_in)
        self.slots = len(self.free_in)
        self._sums = [0.0, *accumulate(self.free_in)]

    def room(self, until: float) -> float:
        """Slot-seconds available before `until`."""
        free = bisect_right(self.free_in, until)
        return free * until - self._sums[free]

    def time_for(self, work: float) -> float:
        """When `work` slot-seconds of divisible work would be done."""
        used = bisect_right(self.free_in, work, key=self.room)
        return (work + self._sums[used]) / used if used else math.inf

    def whole_tasks(self, until: float, seconds: float) -> float:
        """How many tasks of `seconds` each would be done by `until`."""
        rounds = int((until - self.free_in[0]) / seconds)
        if rounds > 16:
            return self.room(until - seconds / 2) / seconds
        return sum(bisect_right(self.free_in, until - (i + 1) * seconds) for i in range(rounds))


class Demand(NamedTuple):
    """Equal tasks. A pool that cannot run them is missing from `cost`."""

    name: Hashable
    tasks: float
    cost: Mapping[str, float]  # slot-seconds for one task
    soonest: Mapping[str, float]  # when the pool could first have finished one


@dataclass
class PoolSplit:
    horizon: float  # seconds until all is done
    share: dict[tuple[Hashable, str], float]  # tasks, by demand and pool
    load: dict[str, float]  # slot-seconds, by pool


def solve(demands: Sequence[Demand], pools: Mapping[str, FreeSlots]) -> PoolSplit:
    """The earliest finish. GPUs take the work with the highest speedup first.

    A pool takes no work of which it could not finish even one task by then.
    """
    ordered = sorted(demands, key=lambda d: d.cost.get("gpu", 1) / d.cost.get("cpu", 1))
    # Tasks are whole, so a pool ends about half of one later than divisible work would.
    ragged = dict.fromkeys(POOLS, 0.0)
    for pool, favourites in (("gpu", ordered), ("cpu", reversed(ordered))):
        if favourite := next((demand for demand in favourites if pool in demand.cost), None):
            used = min(pools[pool].slots, max(favourite.tasks, 1))
            ragged[pool] = favourite.cost[pool] * (used - 1) / pools[pool].slots / 2

    def split(horizon: float) -> PoolSplit | None:
        room = {pool: pools[pool].room(horizon - ragged[pool]) for pool in POOLS}
        result = PoolSplit(horizon, {}, dict.fromkeys(POOLS, 0.0))

        def give(demand: Demand, pool: str, tasks: float) -> None:
            if tasks > 0:
                result.share[demand.name, pool] = tasks
                result.load[pool] += tasks * demand.cost[pool]

        flexible = []
        for demand in ordered:
            fitting = [pool for pool in demand.cost if demand.soonest[pool] <= horizon]
            if not fitting:
                return None
            if len(fitting) == 1:
                give(demand, fitting[0], demand.tasks)
            else:
                flexible.append(demand)
        if result.load["gpu"] > room["gpu"]:
            return None
        for demand in flexible:
            spare = room["gpu"] - result.load["gpu"]
            tasks = min(demand.tasks, spare / demand.cost["gpu"]) if spare > 1e-9 else 0.0
            if tasks < min(0.5, demand.tasks):
                tasks = 0.0  # each new plan would round such a sliver up to a whole task
            give(demand, "gpu", tasks)
            give(demand, "cpu", demand.tasks - tasks)
        return result if result.load["cpu"] <= room["cpu"] else None

    low = max((min(demand.soonest.values()) for demand in demands), default=0.0)
    result = split(earliest(lambda horizon: split(horizon) is not None, low))
    assert result is not None
    return result


def earliest(enough: Callable[[float], bool], low: float) -> float:
    """The first time from `low` on at which `enough` holds, as it must from some time on."""
    if enough(low):
        return low
    high = max(4 * low, 1e-3)
    while not enough(high):
        low, high = high, 8 * high
    while high - low > 1e-3 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
