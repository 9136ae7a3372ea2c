"""Adaptive scaling, which `HybridCluster.adapt` starts.

At every check, `backlog` gives the work that is left with its cost in each pool, also in one that
is empty. `pool_sizes` says how large each pool should be for that. `PoolAdaptive` resizes them, and
chooses the units that leave so that no result is lost.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from time import monotonic, time
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed import Adaptive
from distributed.core import Status

from dask_hybrid.core import config
from dask_hybrid.core.config import whole_number
from dask_hybrid.deploy.options import PoolOptions
from dask_hybrid.deploy.pooled_cluster import PooledCluster, unit_load
from dask_hybrid.devices.current import is_gpu_resource
from dask_hybrid.scheduler.plugin import active_plugin
from dask_hybrid.scheduler.policy.cluster import UNKNOWN_SPEEDUP
from dask_hybrid.scheduler.policy.plan import POOLS, Demand, FreeSlots, solve

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import WorkerState

    from dask_hybrid.core.durations import Durations, Signature
    from dask_hybrid.scheduler.manager import Manager

MIN_GPU_SPEEDUP = 2.0  # the speedup below which a core does the same for less
MIN_SAVING = 0.01  # the part of the remaining time that a step must save

UNKNOWN_SECONDS = 0.5  # as Dask guesses
SHORTEST = 0.001
SAMPLE = 100  # of Dask's own queue

BACK_OFF = 30.0  # seconds for which a pool does not grow after a unit failed to start
GROW_ABOVE_MEMORY = 0.6  # of the workers' limits, as with Dask's Adaptive
SHRINK_BELOW_MEMORY = 0.5  # of the limits of the workers that would stay

Ranges = dict[str, tuple[int, float]]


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


def manager_of(scheduler: Scheduler) -> Manager | None:
    plugin = active_plugin(scheduler)
    return plugin.manager if plugin else None


def backlog(scheduler: Scheduler, emulated: bool) -> list[Work]:
    manager = manager_of(scheduler)
    return [*(_managed(manager, emulated) if manager else ()), *_unmanaged(scheduler, manager)]


def _managed(manager: Manager, emulated: bool) -> Iterator[Work]:
    state, now = manager.policy.state, monotonic()
    elapsed: dict[tuple[Signature, str], float] = {}
    for worker in state.workers.values():
        for task in worker.running:
            what = task.kind.signature, worker.pool
            elapsed[what] = max(elapsed.get(what, 0.0), now - task.start)
    tasks: Counter[tuple[Signature, str | None]] = Counter()
    for job in state.queue.jobs:
        for kind, task_set in job.task_sets.items():
            # Later stages count too: a GPU is not given back between two iterations.
            tasks[kind.signature, kind.pool] += task_set.left
    for (model, only), count in (+tasks).items():
        known = _measured(state.durations, model, emulated)
        if not known:
            guesses = elapsed.get((model, "cpu"), 0.0), elapsed.get((model, "gpu"), 0.0)
            known = {"cpu": max(UNKNOWN_SECONDS, 2 * max(guesses))}
        speedup = UNKNOWN_SPEEDUP if model.functions else 1.0
        cpu = known.get("cpu") or max(known["gpu"] * speedup, elapsed.get((model, "cpu"), 0.0))
        seconds = {"cpu": cpu, "gpu": known.get("gpu") or cpu / speedup}
        yield Work(count, {only: seconds[only]} if only else seconds)


def _measured(durations: Durations, model: Signature, emulated: bool) -> dict[str, float]:
    nbytes = durations.typical_size(model)
    known: dict[str, float] = {}
    for hardware, curve in durations.curves.get(model, {}).items():
        seconds = curve.predict(nbytes)
        if seconds is not None and (hardware.emulated == emulated or not model.functions):
            known[hardware.pool] = max(min(known.get(hardware.pool, seconds), seconds), SHORTEST)
    return known


def _unmanaged(scheduler: Scheduler, manager: Manager | None) -> Iterator[Work]:
    """What Dask places itself. Only a GPU resource or a GPU-only function ties it to GPUs."""
    records = manager.records if manager else {}
    placed = (ts for worker in scheduler.workers.values() for ts in worker.processing)
    weight = max(len(scheduler.queued) / SAMPLE, 1.0)
    tasks: dict[tuple[str, str], float] = {}
    for ts, count in chain(
        ((ts, 1.0) for ts in chain(placed, scheduler.unrunnable)),
        ((ts, weight) for ts in islice(scheduler.queued, SAMPLE)),
    ):
        if (record := records.get(ts.key)) and record.task:
            continue
        on_gpu = any(map(is_gpu_resource, ts.resource_restrictions or ()))
        pool = "gpu" if on_gpu or (record and record.kind.pool == "gpu") else "cpu"
        tasks[ts.prefix.name, pool] = tasks.get((ts.prefix.name, pool), 0.0) + count
    for (name, pool), count in tasks.items():
        prefix = scheduler.task_prefixes[name]
        guess = max(UNKNOWN_SECONDS, 2 * prefix.max_exec_time)
        seconds = prefix.duration_average if prefix.duration_average >= 0 else guess
        yield Work(count, {pool: max(seconds, SHORTEST)})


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
            whole_number(low, name),
            math.inf if high in (None, math.inf) else whole_number(high, name),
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
        """One check. The timer waits for it to end before it begins the next."""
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
