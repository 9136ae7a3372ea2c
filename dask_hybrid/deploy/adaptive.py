"""Adaptive scaling by pool: `sizing` says how many units are wanted, and this says which go."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from distributed import Adaptive
from distributed.core import Status

from dask_hybrid import config
from dask_hybrid.deploy.backlog import backlog, manager_of
from dask_hybrid.deploy.options import PoolOptions, whole
from dask_hybrid.deploy.sizing import Offer, needs_gpu, sizes

if TYPE_CHECKING:
    from distributed.scheduler import WorkerState

    from dask_hybrid.deploy.pooled import PooledCluster

BACK_OFF = 30.0  # seconds for which a pool does not grow after a unit failed to start
FULL = 0.6  # of the workers' memory, above which the cluster grows, as with Dask's Adaptive
ROOMY = 0.5  # what the results may fill of the memory that stays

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
    PoolOptions("adapt", options).allow({"interval", "target_duration", "wait_count"}, hint)
    _range("(minimum, maximum)", (minimum, maximum))
    if all(value is None for value in given.values()):
        return {name: (0, pool.usual_maximum) for name, pool in cluster.pools.items()}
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
        low, high = whole(name, low), math.inf if high in (None, math.inf) else whole(name, high)
        if low <= high:
            return low, high
    except ValueError:
        pass
    raise ValueError(f"{name} is {value!r}; it must be a minimum and a maximum, such as (0, 4).")


class PoolAdaptive(Adaptive):
    """Dask's timer and log, around decisions by pool."""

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
        offers = {}
        for name, pool in cluster.pools.items():
            fixed = len(cluster.units(name))
            offers[name] = Offer(pool.slots, *self.ranges.get(name, (fixed, fixed)))
        wanted = sizes(work, self._with_floors(offers), self.target_duration, self.maximum)
        if not any(wanted.values()) and any(w.has_what for w in cluster.scheduler.workers.values()):
            # Results need a home, and the cheapest is a CPU worker.
            homes = [pool for pool in sorted(offers) if offers[pool].high]
            wanted |= dict.fromkeys(homes[:1], 1)

        spare = self._spare(wanted, gpus_are_useless=not any(map(needs_gpu, work)))
        self._unwanted = Counter({name: self._unwanted[name] + 1 for name in spare})
        if leaving := {name for name in spare if self._unwanted[name] >= self.wait_count}:
            self.log.append((time(), {"status": "down", "workers": sorted(leaving)}))
            cluster.give_back(leaving)
        for name, count in wanted.items():
            room = self.maximum - sum(len(cluster.units(pool)) for pool in cluster.pools)
            have = len(cluster.units(name))
            count = int(min(count, have + room, have + cluster.room(name)))
            if count > have and monotonic() > cluster.failed_at.get(name, -math.inf) + BACK_OFF:
                self.log.append((time(), {"status": "up", "pool": name, "n": count}))
                cluster.resize(name, count)
                await cluster._correct_state()

    def _with_floors(self, offers: dict[str, Offer]) -> dict[str, Offer]:
        """Raise the minimums to the total's, and to what the results in memory need."""
        workers = self.cluster.scheduler.workers.values()
        used, limit = sum(w.nbytes for w in workers), sum(w.memory_limit or 0 for w in workers)
        members = self.cluster.members()
        is_full = used > FULL * limit > 0
        for pool in sorted(offers):  # CPUs first
            offer = offers[pool]
            floor = self.minimum - sum(other.low for p, other in offers.items() if p != pool)
            if is_full and offer.high:
                connected = sum(bool(members[name]) for name in self.cluster.units(pool))
                floor, is_full = max(floor, 1, 2 * connected), False
            offers[pool] = offer._replace(low=int(min(max(offer.low, floor), offer.high)))
        return offers

    def _spare(self, wanted: Mapping[str, int], gpus_are_useless: bool) -> list[str]:
        """The units beyond those wanted that can go now; those still queued come first."""
        cluster = self.cluster
        members = cluster.members()
        workers = cluster.scheduler.workers.values()
        used = sum(worker.nbytes for worker in workers)
        has_results = any(worker.has_what for worker in workers)
        staying = {worker for worker in workers if worker.status == Status.running}
        spare = []
        for pool in sorted(wanted, reverse=True):  # GPUs first
            units = cluster.units(pool)
            excess = len(units) - wanted[pool]
            too_many = len(units) - self.ranges.get(pool, (0, math.inf))[1]
            for name in sorted(units, key=lambda name: _load(members[name])):
                own = members[name]
                rest = staying - set(own)
                is_busy = any(worker.processing for worker in own)
                # Plain tasks keep any worker busy, but are no reason to hold on to a GPU.
                may_stop = not is_busy or too_many > 0 or (pool == "gpu" and gpus_are_useless)
                room = sum(worker.memory_limit or math.inf for worker in rest)
                fits = (bool(rest) and used <= ROOMY * room) or not (has_results or is_busy)
                if excess > 0 and (not own or (may_stop and fits and self._is_movable(own))):
                    spare.append(name)
                    staying, excess, too_many = rest, excess - 1, too_many - 1
        return spare

    def _is_movable(self, workers: list[WorkerState]) -> bool:
        manager = manager_of(self.cluster.scheduler)
        on_device = manager.on_device if manager else ()
        return not any(
            worker.actors
            or worker.long_running
            or (on_device and any(ts.key in on_device for ts in worker.has_what))
            for worker in workers
        )


def _load(workers: list[WorkerState]) -> tuple[bool, int, int]:
    return bool(workers), sum(len(w.processing) for w in workers), sum(w.nbytes for w in workers)
