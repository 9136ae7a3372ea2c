"""What `HybridCluster.adapt` starts: it resizes each pool to what `sizing` asks for.

It also chooses the units that leave, so that no result is lost.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from distributed import Adaptive
from distributed.core import Status

from dask_hybrid.core import config
from dask_hybrid.deploy.options import PoolOptions, whole_number
from dask_hybrid.deploy.pooled_cluster import PooledCluster, unit_load
from dask_hybrid.deploy.scaling.backlog import backlog, manager_of
from dask_hybrid.deploy.scaling.sizing import PoolRange, needs_gpu, pool_sizes

if TYPE_CHECKING:
    from distributed.scheduler import WorkerState

BACK_OFF = 30.0  # seconds for which a pool does not grow after a unit failed to start
GROW_ABOVE_MEMORY = 0.6  # of the workers' limits, as with Dask's Adaptive
SHRINK_BELOW_MEMORY = 0.5  # of the limits of the workers that would stay

Ranges = dict[str, tuple[int, float]]


def read_ranges(
    cluster: PooledCluster,
    given: Mapping[str, Any],
    minimum: int,
    maximum: float,
    options: Mapping[str, Any],
) -> Ranges:
    """Check the arguments of ``adapt``, and give the range of each pool that adapts."""
    hint = " Give each pool's limits as cpu=(minimum, maximum) and gpu=(minimum, maximum)."
    PoolOptions("adapt", options).reject_unknown(
        {"interval", "target_duration", "wait_count"}, hint
    )
    _range("(minimum, maximum)", (minimum, maximum))
    if all(value is None for value in given.values()):
        return {name: (0, pool.default_maximum) for name, pool in cluster.pools.items()}
    ranges = {pool: _range(pool, value) for pool, value in given.items() if value is not None}
    for pool, (low, high) in ranges.items():
        cluster.check_size(pool, low if pool in cluster.pools else high > 0)
    return {
        pool: (low, min(high, cluster.pools[pool].limit))
        for pool, (low, high) in ranges.items()
        if pool in cluster.pools
    }


def _range(name: str, value: Any) -> tuple[int, float]:
    try:
        low, high = value if isinstance(value, tuple | list) else (0, value)
        low, high = (
            whole_number(name, low),
            math.inf if high in (None, math.inf) else whole_number(name, high),
        )
        if low <= high:
            return low, high
    except ValueError:
        pass
    raise ValueError(f"{name} is {value!r}; it must be a minimum and a maximum, such as (0, 4).")


class PoolAdaptive(Adaptive):
    """Uses the timer and the log of Dask's `Adaptive`, but decides for each pool on its own."""

    cluster: PooledCluster

    def __init__(self, cluster: PooledCluster, ranges: Ranges, **options: Any) -> None:
        self.ranges = ranges
        self._emulated = config.get("emulate-gpu")
        self._unwanted: Counter[str] = Counter()  # checks in a row that could do without a unit
        super().__init__(cluster, **options)

    async def adapt(self) -> None:
        if self._adapting:
            return
        self._adapting = True
        try:
            await self._adapt()
        finally:
            self._adapting = False

    async def _adapt(self) -> None:
        cluster = self.cluster
        work = backlog(cluster.scheduler, self._emulated)
        pools = {}
        for name, pool in cluster.pools.items():
            fixed = len(cluster.units(name))
            pools[name] = PoolRange(pool.slots, *self.ranges.get(name, (fixed, fixed)))
        wanted = pool_sizes(
            work, self._with_raised_minimums(pools), self.target_duration, self.maximum
        )
        if not any(wanted.values()) and any(w.has_what for w in cluster.scheduler.workers.values()):
            # Some worker must hold the results, and the cheapest is a CPU worker.
            candidates = [pool for pool in sorted(pools) if pools[pool].maximum]
            wanted |= dict.fromkeys(candidates[:1], 1)

        removable = self._removable_units(wanted, gpus_are_useless=not any(map(needs_gpu, work)))
        self._unwanted = Counter({name: self._unwanted[name] + 1 for name in removable})
        if leaving := {name for name in removable if self._unwanted[name] >= self.wait_count}:
            self.log.append((time(), {"status": "down", "workers": sorted(leaving)}))
            cluster.release(leaving)
        for name, count in wanted.items():
            room = self.maximum - sum(len(cluster.units(pool)) for pool in cluster.pools)
            have = len(cluster.units(name))
            count = int(min(count, have + room, have + cluster.free_units(name)))
            if count > have and monotonic() > cluster.failed_at.get(name, -math.inf) + BACK_OFF:
                self.log.append((time(), {"status": "up", "pool": name, "n": count}))
                cluster.resize(name, count)
                await cluster._correct_state()

    def _with_raised_minimums(self, pools: dict[str, PoolRange]) -> dict[str, PoolRange]:
        """Raise the minimums to the total's, and to what the results in memory need."""
        workers = self.cluster.scheduler.workers.values()
        used, limit = sum(w.nbytes for w in workers), sum(w.memory_limit or 0 for w in workers)
        members = self.cluster.members()
        is_full = used > GROW_ABOVE_MEMORY * limit > 0
        for pool in sorted(pools):  # CPUs first
            bounds = pools[pool]
            floor = self.minimum - sum(other.minimum for p, other in pools.items() if p != pool)
            if is_full and bounds.maximum:
                connected = sum(bool(members[name]) for name in self.cluster.units(pool))
                floor, is_full = max(floor, 1, 2 * connected), False
            pools[pool] = bounds._replace(
                minimum=int(min(max(bounds.minimum, floor), bounds.maximum))
            )
        return pools

    def _removable_units(self, wanted: Mapping[str, int], gpus_are_useless: bool) -> list[str]:
        """The units beyond those wanted that can go now; those still queued come first."""
        cluster = self.cluster
        members = cluster.members()
        workers = cluster.scheduler.workers.values()
        used = sum(worker.nbytes for worker in workers)
        has_results = any(worker.has_what for worker in workers)
        staying = {worker for worker in workers if worker.status == Status.running}
        removable = []
        for pool in sorted(wanted, reverse=True):  # GPUs first
            units = cluster.units(pool)
            excess = len(units) - wanted[pool]
            too_many = len(units) - self.ranges.get(pool, (0, math.inf))[1]
            for name in sorted(units, key=lambda name: unit_load(members[name])):
                own = members[name]
                rest = staying - set(own)
                is_busy = any(worker.processing for worker in own)
                # Plain tasks keep any worker busy, but are no reason to hold on to a GPU.
                may_stop = not is_busy or too_many > 0 or (pool == "gpu" and gpus_are_useless)
                room = sum(worker.memory_limit or math.inf for worker in rest)
                has_room = bool(rest) and used <= SHRINK_BELOW_MEMORY * room
                fits = has_room or not (has_results or is_busy)
                if excess > 0 and (not own or (may_stop and fits and self._is_movable(own))):
                    removable.append(name)
                    staying, excess, too_many = rest, excess - 1, too_many - 1
        return removable

    def _is_movable(self, workers: list[WorkerState]) -> bool:
        manager = manager_of(self.cluster.scheduler)
        on_device = manager.on_device if manager else ()
        return not any(
            worker.actors
            or worker.long_running
            or (on_device and any(ts.key in on_device for ts in worker.has_what))
            for worker in workers
        )
