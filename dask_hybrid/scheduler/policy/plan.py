"""The plan: how the work that is left divides between the pools, and by when each task is needed.

`solve` splits work so that the pools finish together. `PlanningSnapshot` gives it one moment's
work and slots, and answers `placement`'s questions. `quotas` splits data that is read again and
again.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from dask_hybrid.core.durations import Hardware
from dask_hybrid.scheduler.policy.cluster import (
    OVERHEAD,
    PolicyState,
    SpeedClass,
    Timing,
    Timings,
    WorkerModel,
    learned,
    setup_seconds,
)
from dask_hybrid.scheduler.policy.work import (
    Job,
    ReadyBuckets,
    SizeBucket,
    TaskKind,
    TaskSet,
    urgency,
)

POOLS = ("cpu", "gpu")
FASTER = 0.95  # a device is faster than another if it needs less than this part of its time
# A core may need this many times the guess, which matters if other tasks wait for it. Without it,
# a cold `lu-7` takes a quarter longer.
CAUTION = 10
YIELD = 2.0  # a job leaves a pool to jobs that gain more there, unless that slows it this much
OWN_PLANS = 4  # jobs at the head of the queue that are planned for their own finish
# The jobs and the kinds in one plan, or as many more as it takes to fill the slots. It holds apart
# for each set of workers that tasks may use, so work that cannot run never displaces work that can.
MOST_PLANNED = 64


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
class Plan:
    """How some work divides between the pools."""

    horizon: float  # seconds until all is done
    demands: Mapping[Any, Demand]  # by name
    share: dict[tuple[Hashable, str], float]  # tasks, by demand and pool
    load: dict[str, float]  # slot-seconds, by pool


def solve(demands: Sequence[Demand], pools: Mapping[str, FreeSlots]) -> Plan:
    """The earliest finish. GPUs take the work with the highest speedup first.

    A pool takes no work of which it could not finish even one task by then.
    """
    ordered = sorted(demands, key=lambda d: d.cost.get("gpu", 1) / d.cost.get("cpu", 1))
    by_name = {demand.name: demand for demand in demands}
    # Tasks are whole, so a pool ends about half of one later than divisible work would (mixed, 3%).
    ragged = dict.fromkeys(POOLS, 0.0)
    for pool, favourites in (("gpu", ordered), ("cpu", reversed(ordered))):
        if favourite := next((demand for demand in favourites if pool in demand.cost), None):
            used = min(pools[pool].slots, max(favourite.tasks, 1))
            ragged[pool] = favourite.cost[pool] * (used - 1) / pools[pool].slots / 2

    def split(horizon: float) -> Plan | None:
        room = {pool: pools[pool].room(horizon - ragged[pool]) for pool in POOLS}
        result = Plan(horizon, by_name, {}, dict.fromkeys(POOLS, 0.0))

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


@dataclass
class WorkerGroup:
    """The workers of one speed that can run some kind of task."""

    speed: SpeedClass
    workers: list[WorkerModel]
    capacity: FreeSlots

    @property
    def pool(self) -> str:
        return self.speed.hardware.pool


class PlanningSnapshot:
    """Its times are seconds after `at`.

    Attributes
    ----------
    jobs, buckets
        The jobs that are planned, in the order to serve them, and the planned buckets of each.
    is_partial
        Whether there is work that it leaves for later plans.
    """

    def __init__(self, state: PolicyState, now: float) -> None:
        self.state = state
        self.at = now
        self.timings = Timings(state, now)
        self.speeds: dict[WorkerModel, SpeedClass] = {}
        self._free_in: dict[WorkerModel, list[float]] = {}
        self._groups: dict[Hashable, list[WorkerGroup]] = {}
        self._plans: dict[Job, Plan] = {}
        self._paths: dict[Job, float] = {}
        self._estimates: dict[SizeBucket, dict[str, float | None]] = {}
        self._fastest: dict[SizeBucket, Timing] = {}
        self._loads: dict[tuple[int, float], dict[str, float]] = {}
        self._sent: dict[SizeBucket, Counter[SpeedClass]] = defaultdict(Counter)
        self._look_at_workers(now)
        self.everyone = self._grouped(state.workers.values())
        self.pools = {pool: self._pool_capacity(pool) for pool in POOLS}
        self.jobs: list[Job] = []
        self.buckets: dict[Job, list[SizeBucket]] = {}
        self.demands: dict[SizeBucket, Demand] = {}
        self.is_partial = False
        self._choose_work()
        self.overall = solve(list(self.demands.values()), self.pools)
        kinds = {bucket.kind for bucket in self.demands}
        # The kinds that tell a group's workers apart.
        self.choosy = [kind for kind in kinds if kind.restriction is not None or kind.setups]

    # The workers

    def _look_at_workers(self, now: float) -> None:
        for worker in self.state.workers.values():
            worker.update_pace()
            speed = SpeedClass(worker.hardware, worker.pace, worker.threads, worker.overlap)
            self.speeds[worker] = speed
            for task in worker.running:
                if task.loading is None and task.bucket:
                    timing = self.timings.of(task.bucket, speed)
                    task.expected = timing.slot
                    # A guess must not lend other tasks slack (cholesky-8 with noise, 15%).
                    left = task.start - now + timing.slot if timing.is_measured else 0.0
                    if not task.has_lost:
                        self._extend_path(task.job, left + task.tail)
            self._free_in[worker] = worker.free_in(now)

    def _grouped(self, workers: Iterable[WorkerModel]) -> list[WorkerGroup]:
        members = defaultdict(list)
        for worker in workers:
            if worker in self.speeds:
                members[self.speeds[worker]].append(worker)
        return [
            WorkerGroup(speed, group, FreeSlots(free for w in group for free in self._free_in[w]))
            for speed, group in members.items()
        ]

    def _pool_capacity(self, pool: str) -> FreeSlots:
        groups = [group for group in self.everyone if group.pool == pool]
        serves = groups and pool == self.state.plain_pool
        plain = self.state.unplaced / self.state.slots[pool] if serves else 0.0
        return FreeSlots(free + plain for group in groups for free in group.capacity.free_in)

    def groups(self, bucket: SizeBucket, *, loaded: bool = False) -> list[WorkerGroup]:
        """Who may run `bucket`; with `loaded`, only those that need no setup first."""
        state, kind = self.state, bucket.kind
        key = kind, bucket.size, loaded and bool(kind.setups)
        if key not in self._groups:
            groups = self.everyone
            if kind.restriction is not None or kind.setups:
                groups = self._grouped(
                    worker
                    for worker in state.workers.values()
                    if state.allows(kind, worker) and (not loaded or state.has_loaded(kind, worker))
                )
            groups = [group for group in groups if state.suits(kind, group.speed.hardware)]
            fitting = [g for g in groups if not self._too_large(bucket, g.speed.hardware)]
            self._groups[key] = fitting or groups
        return self._groups[key]

    def _too_large(self, bucket: SizeBucket, hardware: Hardware) -> bool:
        curve = self.state.durations.find(bucket.kind.signature, hardware)
        return curve is not None and curve.too_large(bucket.size, self.state.clock)

    # The work

    def _choose_work(self) -> None:
        state, enough = self.state, 4 * self.state.slots.total()
        planned: Counter[Hashable] = Counter()  # ready tasks, by constraint
        for job in state.queue.ranked(self._candidates(), self.work_left, state.has_priorities):
            has_room = max(len(self.jobs), len(self.demands)) < MOST_PLANNED
            if has_room or any(planned[each] < enough for each in job.ready_buckets.by_constraint):
                self._add(job, planned)
        self.is_partial |= len(self.jobs) < len(state.queue.jobs)

    def _candidates(self) -> Collection[Job]:
        """Of a long queue only its ends, as the oldest jobs outrank all between by their age."""
        state = self.state
        if len(state.queue.jobs) <= 4 * MOST_PLANNED:
            return state.queue.jobs
        oldest = self._oldest(state.ready_buckets)
        newest = (
            bucket
            for waiting in state.ready_buckets.by_constraint.values()
            for bucket in islice(reversed(waiting), MOST_PLANNED)
        )
        return {bucket.task_set.job: None for bucket in (*oldest, *newest)}

    def _oldest(self, ready: ReadyBuckets) -> Iterator[SizeBucket]:
        """For each set of workers, the first buckets that can run, and enough to fill the slots."""
        most = max(MOST_PLANNED, self.state.slots.total())
        for waiting in ready.by_constraint.values():
            if self.groups(next(iter(waiting))):
                by_priority = self.state.has_priorities and sorted(
                    waiting, key=lambda b: urgency([b])
                )
                yield from islice(by_priority or waiting, most)

    def _add(self, job: Job, planned: Counter[Hashable]) -> None:
        self.jobs.append(job)
        if job.planned_at is None and job.ready:
            job.planned_at = self.at
        self.buckets[job] = []
        task_sets: Iterable[TaskSet] = job.task_sets.values()
        if len(job.task_sets) > MOST_PLANNED:
            self.is_partial = True
            task_sets = {bucket.task_set: None for bucket in self._oldest(job.ready_buckets)}
        for task_set in task_sets:
            for bucket, tasks in self._expected(task_set, task_set.waiting).items():
                if demand := self._demand(bucket, tasks):
                    self.demands[bucket] = demand
                    self.buckets[job].append(bucket)
                    planned[bucket.kind.constraint] += bucket.ready
                    longest = task_set.tails[-1] if task_set.tails else 0.0
                    self._extend_path(job, self.fastest(bucket).slot + longest)

    def _expected(self, task_set: TaskSet, later: int) -> dict[SizeBucket, float]:
        if task_set.kind.rearranges:
            later = 0  # they will follow their inputs, and take no time worth planning
        elif later and not task_set.buckets:
            task_set.bucket(self.state.durations.typical_size(task_set.kind.signature))
        return task_set.demand(later)

    def _demand(self, bucket: SizeBucket, tasks: float) -> Demand | None:
        state, kind = self.state, bucket.kind
        rate: dict[str, float] = {}
        soonest: dict[str, float] = {}
        for group in self.groups(bucket):
            pool, timing = group.pool, self.timings.of(bucket, group.speed)
            first = max(group.capacity.free_in[0] + timing.slot, timing.latency)
            if kind.setups and not any(state.has_loaded(kind, w) for w in group.workers):
                first += setup_seconds(state, kind, group.speed.hardware) or 0.0
            rate[pool] = rate.get(pool, 0.0) + group.capacity.slots / timing.interval
            soonest[pool] = min(soonest.get(pool, math.inf), first)
        cost = {pool: self.pools[pool].slots / rate[pool] for pool in rate}
        return Demand(bucket, tasks, cost, soonest) if cost else None

    def work_left(self, job: Job) -> float:
        """Seconds that `job` would need with the cluster to itself, roughly."""
        total, sample = 0.0, list(islice(job.task_sets.values(), MOST_PLANNED // 2))
        for task_set in sample:
            for bucket, tasks in self._expected(
                task_set, task_set.waiting + task_set.parked
            ).items():
                rate = sum(
                    group.capacity.slots / self.timings.of(bucket, group.speed).interval
                    for group in self.groups(bucket)
                )
                total += tasks / rate if rate else 0.0
        return total * len(job.task_sets) / max(len(sample), 1)

    # The plan

    def plan(self, job: Job) -> Plan:
        """The plan that finishes `job`, and those ahead of it, soonest."""
        if job not in self._plans:
            rank = self.jobs.index(job)
            plan = self.overall
            if rank < min(OWN_PLANS, len(self.jobs) - 1):
                jobs = self.jobs[: rank + 1]
                demands = [self.demands[bucket] for each in jobs for bucket in self.buckets[each]]
                alone = solve(demands, self.pools)
                plan = solve(list(map(self._where_it_gains, demands)), self.pools)
                if plan.horizon > YIELD * alone.horizon:
                    plan = alone
            self._plans[job] = plan
        return self._plans[job]

    def _where_it_gains(self, demand: Demand) -> Demand:
        """`demand` without a pool that the overall plan keeps for work that suits it better."""
        if len(demand.cost) < 2:
            return demand
        speedup = demand.cost["cpu"] / demand.cost["gpu"]
        kept = dict(demand.cost)
        for pool, sign in (("gpu", 1), ("cpu", -1)):
            if (demand.name, pool) not in self.overall.share and not any(
                sign * math.log(other.cost["cpu"] / other.cost["gpu"] / speedup) < 0.2
                for other in self.demands.values()
                if len(other.cost) == 2 and (other.name, pool) in self.overall.share
            ):
                del kept[pool]
        return demand._replace(cost=kept, soonest={pool: demand.soonest[pool] for pool in kept})

    def record(self, bucket: SizeBucket, speed: SpeedClass) -> None:
        """Count a task that was sent after `at`."""
        self._sent[bucket][speed] += 1

    def unsent(self, plan: Plan, bucket: SizeBucket, pool: str) -> float:
        """How many more tasks of `bucket` the plan gives to `pool`."""
        sent = sum(n for speed, n in self._sent[bucket].items() if speed.hardware.pool == pool)
        return plan.share.get((bucket, pool), 0.0) - sent

    def fastest(self, bucket: SizeBucket) -> Timing:
        if bucket not in self._fastest:
            timings = (self.timings.of(bucket, group.speed) for group in self.groups(bucket))
            self._fastest[bucket] = min(timings, key=lambda timing: timing.interval)
        return self._fastest[bucket]

    def is_slower(self, bucket: SizeBucket, timing: Timing) -> bool:
        """Whether other workers get through `bucket` faster than at `timing`."""
        return self.fastest(bucket).interval < FASTER * timing.interval

    def estimates(self, bucket: SizeBucket) -> dict[str, float | None]:
        """The best duration in each pool that could run `bucket`; None where it is a guess."""
        if bucket not in self._estimates:
            timings = [(self.timings.of(bucket, g.speed), g.pool) for g in self.groups(bucket)]
            timings.sort(key=lambda pair: -pair[0].slot)
            self._estimates[bucket] = {p: t.slot if t.is_measured else None for t, p in timings}
        return self._estimates[bucket]

    # Deadlines

    def _extend_path(self, job: Job, seconds: float) -> None:
        self._paths[job] = max(self._paths.get(job, 0.0), seconds)

    def finish(self, job: Job) -> float:
        """When its work could be done, or its longest chain of tasks if that is later."""
        return max(self.plan(job).horizon, self._paths.get(job, 0.0))

    def finishes(self) -> dict[str, float]:
        """When each pool that has workers will be done."""
        load = self.overall.load
        finishes = {
            pool: max(slots.time_for(load[pool]), slots.free_in[-1])
            for pool, slots in self.pools.items()
            if slots.slots
        }
        if finishes and self._paths:
            last = max(finishes, key=lambda pool: (load[pool] > 0, pool == "gpu"))
            finishes[last] = max(finishes[last], *self._paths.values())
        return finishes

    def is_in_time(self, bucket: SizeBucket, tail: float, end: float, interval: float) -> bool:
        """Whether nothing would wait for a task of `bucket` that a slow slot ends at `end`.

        What follows it, which takes `tail`, is needed at the later of two times: when its slack
        against the critical path runs out, and when the devices that beat `interval` would come
        to it, working in order of the longest path.
        """
        job = bucket.task_set.job
        if end + tail <= self._paths.get(job, 0.0):
            return True
        plan, sent = self.plan(job), self._sent[bucket]
        demand, part = plan.demands[bucket], self._part_ahead(bucket, tail)
        left = demand.tasks * part - sent.total()
        for group in self.groups(bucket, loaded=True):
            pool, theirs = group.pool, self.timings.of(bucket, group.speed)
            if theirs.interval >= FASTER * interval or pool not in demand.cost:
                continue
            own = plan.share.get((bucket, pool), 0.0) * demand.cost[pool] * part
            others = (self._load_ahead(plan, tail)[pool] - own) / self.pools[pool].slots
            start = max(others, theirs.latency - theirs.interval)  # its input comes meanwhile
            done = group.capacity.whole_tasks(end - start, theirs.interval)
            left -= max(0.0, done - sent[group.speed])
            if left <= 0 and done > 0:
                return False
        return True

    def _part_ahead(self, bucket: SizeBucket, tail: float) -> float:
        """The part of a bucket that comes before a successor whose path takes `tail`."""
        return bucket.task_set.part_ahead(tail - self.fastest(bucket).slot)

    def _load_ahead(self, plan: Plan, tail: float) -> dict[str, float]:
        """The slot-seconds that `plan` gives each pool before such a successor."""
        if not tail:
            return plan.load
        if (id(plan), tail) not in self._loads:
            load = self._loads[id(plan), tail] = dict.fromkeys(POOLS, 0.0)
            for bucket, demand in plan.demands.items():
                part = self._part_ahead(bucket, tail)
                for pool, cost in demand.cost.items():
                    load[pool] += part * cost * plan.share.get((bucket, pool), 0.0)
        return self._loads[id(plan), tail]


class ChunkRate(NamedTuple):
    """How fast one worker gets through the chunks that it holds.

    Once it has moved, a chunk is free to read where it is. So only durations without copies count.
    """

    threads: int
    seconds: float  # for each chunk
    resident: float = math.inf  # chunks that fit on its device
    uploading: float = 0.0  # seconds for each further one
    most: float = math.inf  # chunks that fit in its memory

    def time_for(self, chunks: int) -> float:
        kept = min(chunks, self.resident)
        waves = math.ceil(kept / self.threads)
        return waves * self.seconds + (chunks - kept) * self.uploading / self.threads

    def chunks_by(self, time: float) -> int:
        chunks = self.threads * int(time / self.seconds)
        if chunks > self.resident:
            left = time - self.time_for(int(self.resident))
            chunks = int(self.resident) + int(left * self.threads / self.uploading)
        return int(min(chunks, self.most))


def chunk_rates(
    state: PolicyState, kinds: Mapping[TaskKind, float], nbytes: float
) -> dict[str, ChunkRate]:
    """Of the workers that can run all of `kinds`, which are weighted by how often each reads."""
    able = (w for w in state.workers.values() if all(state.can_run_on(k, w) for k in kinds))
    return {worker.address: _chunk_rate(state, worker, kinds, nbytes) for worker in able}


def _chunk_rate(
    state: PolicyState, worker: WorkerModel, kinds: Mapping[TaskKind, float], nbytes: float
) -> ChunkRate:
    total = 0.0
    for kind, weight in kinds.items():
        duration = learned(state, kind, nbytes, worker.hardware)
        is_doubtful = worker.pool == "cpu" and not duration.is_measured
        total += weight * duration.seconds * (CAUTION / 2 if is_doubtful else 1)
    seconds = total / sum(kinds.values()) * worker.pace + OVERHEAD
    threads, most = worker.threads, max(worker.host_room // max(nbytes, 1), 1)
    if worker.pool != "gpu":
        return ChunkRate(threads, seconds, most=most)
    uploading = (seconds + nbytes / state.link_rate) * threads / (threads + worker.overlap)
    resident = worker.device_room // max(nbytes, 1)
    return ChunkRate(threads, seconds, resident, max(seconds, uploading), most)


def quotas(rates: Mapping[str, ChunkRate], chunks: int) -> dict[str, int]:
    """The most chunks that each worker should hold, for the shortest round."""
    if sum(rate.most for rate in rates.values()) < chunks:  # they will spill, whoever has them
        rates = {address: rate._replace(most=math.inf) for address, rate in rates.items()}
    least = min(rate.seconds for rate in rates.values())
    time = earliest(lambda t: sum(rate.chunks_by(t) for rate in rates.values()) >= chunks, least)
    return {address: rate.chunks_by(time) for address, rate in rates.items()}
