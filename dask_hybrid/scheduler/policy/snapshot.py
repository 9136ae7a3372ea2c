"""One moment's view of the work left and the slots free, and the plan that follows from it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_hybrid.durations.curves import Hardware, Signature, size_class
from dask_hybrid.scheduler.policy.split import POOLS, Capacity, Demand, Split, solve
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import Job, SizeBucket, TaskKind
from dask_hybrid.scheduler.policy.workers import OVERHEAD, WorkerModel

# Guesses that stand in until there is a measurement.
UNKNOWN_SECONDS = {"gpu": 0.1, "cpu": 0.13}
UNKNOWN_SPEEDUP = 3.0

FASTER = 0.95  # a device is faster than another if it needs less than this part of its time
YIELD = 2.0  # a job leaves a pool to jobs that gain more there, unless that slows it this much
MOST_BUCKETS = 200  # planned at once; the rest wait their turn
MOST_JOBS = 32  # or as many more as it takes to fill the slots
OWN_PLANS = 4  # jobs at the head of the queue that are planned for their own finish


class SpeedClass(NamedTuple):
    """Workers that are equally fast."""

    hardware: Hardware
    pace: float


@dataclass
class WorkerGroup:
    """A speed's workers that can run some kind of task."""

    speed: SpeedClass
    workers: list[WorkerModel]
    capacity: Capacity


@dataclass
class Plan:
    """A `Split`, and what has been sent since it was made."""

    split: Split
    demands: dict[SizeBucket, Demand]
    sent: Counter[tuple[SizeBucket, str]] = field(default_factory=Counter)
    _buckets: dict[tuple[Job, str], list[tuple[SizeBucket, bool]]] = field(default_factory=dict)

    def buckets_for(self, job: Job, pool: str) -> list[tuple[SizeBucket, bool]]:
        """The job's buckets, each with whether `pool` has a share of it; those first."""
        if (job, pool) not in self._buckets:
            buckets = [bucket for bucket in self.demands if bucket.batch.job is job]
            marked = [(bucket, (bucket, pool) in self.split.share) for bucket in buckets]
            self._buckets[job, pool] = sorted(marked, key=lambda pair: not pair[1])
        return self._buckets[job, pool]

    def share(self, bucket: SizeBucket, pool: str) -> float:
        return self.split.share.get((bucket, pool), 0.0) - self.sent[bucket, pool]


class PlanningSnapshot:
    """Its times are seconds after `at`."""

    def __init__(self, state: PolicyState, now: float) -> None:
        self.state = state
        self.at = now
        self._seconds: dict[tuple[Signature, int, Hardware], tuple[float, bool]] = {}
        self._occupies: dict[tuple[SizeBucket, SpeedClass], float] = {}
        self._groups: dict[Hashable, list[WorkerGroup]] = {}
        self._rates: dict[tuple[TaskKind, int], float] = {}
        self._plans: dict[Job, Plan] = {}
        self._sent: dict[SizeBucket, Counter[SpeedClass]] = defaultdict(Counter)
        self.elapsed: dict[tuple[Signature, int, Hardware], float] = {}  # the longest still running
        self.speeds: dict[WorkerModel, SpeedClass] = {}
        self._free_in: dict[WorkerModel, list[float]] = {}
        self._survey_workers(now)
        self.everyone = self._muster(state.workers.values())
        self.pools = {pool: self._pool_capacity(pool) for pool in POOLS}
        self.jobs: list[Job] = []
        self.buckets: dict[Job, list[SizeBucket]] = {}
        self.demands: dict[SizeBucket, Demand] = {}
        ready, enough = 0, 4 * state.slots.total()
        for job in state.queue.ranked(self.work_left, state.has_priorities):
            if len(self.jobs) >= MOST_JOBS and ready >= enough:
                break
            if len(self.demands) < MOST_BUCKETS * (2 if job.ready else 1):
                self._add(job)
                ready += sum(bucket.ready for bucket in self.buckets[job])
        self.overall = self._plan(self.demands)
        kinds = {bucket.kind for buckets in self.buckets.values() for bucket in buckets}
        # The kinds that tell a speed's workers apart.
        self.choosy = [kind for kind in kinds if kind.restriction is not None or kind.setups]

    def _survey_workers(self, now: float) -> None:
        running = [task for worker in self.state.workers.values() for task in worker.running]
        for task in running:
            assert task.bucket and task.worker
            if task.loading is None:
                what = task.bucket.kind.model, task.bucket.size, task.worker.hardware
                self.elapsed[what] = max(self.elapsed.get(what, 0.0), now - task.start)
        for worker in self.state.workers.values():
            worker.update_pace()
            speed = self.speeds[worker] = SpeedClass(worker.hardware, worker.pace)
            for task in worker.running:
                assert task.bucket
                if task.loading is None:
                    task.expected = self.seconds(task.bucket, speed)
            self._free_in[worker] = worker.free_in(now)

    def _muster(self, workers: Iterable[WorkerModel]) -> list[WorkerGroup]:
        members = defaultdict(list)
        for worker in workers:
            if worker in self.speeds:
                members[self.speeds[worker]].append(worker)
        return [
            WorkerGroup(speed, group, Capacity(free for w in group for free in self._free_in[w]))
            for speed, group in members.items()
        ]

    def _pool_capacity(self, pool: str) -> Capacity:
        groups = [group for group in self.everyone if group.speed.hardware.pool == pool]
        slots = self.state.slots
        serves = groups and pool == self.state.plain_pool
        plain = self.state.unplaced / slots[pool] if serves else 0.0
        return Capacity(free + plain for group in groups for free in group.capacity.free_in)

    def _add(self, job: Job) -> None:
        self.jobs.append(job)
        self.buckets[job] = []
        for batch in job.batches.values():
            if batch.waiting and not batch.buckets:
                batch.bucket(self.state.durations.typical_size(batch.kind.model))
            for bucket, tasks in batch.demand():
                # Ready work must get its turn, however much work waits on it.
                full = len(self.demands) >= MOST_BUCKETS * (2 if bucket.ready else 1)
                if not full and (demand := self._demand(bucket, tasks)):
                    self.demands[bucket] = demand
                    self.buckets[job].append(bucket)

    def _demand(self, bucket: SizeBucket, tasks: float) -> Demand | None:
        rate: dict[str, float] = {}
        soonest: dict[str, float] = {}
        for group in self.groups(bucket):
            pool, seconds = group.speed.hardware.pool, self.seconds(bucket, group.speed)
            first = group.capacity.free_in[0] + seconds
            if bucket.kind.setups and not any(
                self.state.has_loaded(bucket.kind, w) for w in group.workers
            ):
                first += self.setup(bucket.kind, group.speed.hardware) or 0.0
            rate[pool] = rate.get(pool, 0.0) + group.capacity.slots / seconds
            soonest[pool] = min(soonest.get(pool, math.inf), first)
        cost = {pool: self.pools[pool].slots / rate[pool] for pool in rate}
        return Demand(bucket, tasks, cost, soonest) if cost else None

    def _plan(self, demands: dict[SizeBucket, Demand]) -> Plan:
        return Plan(solve(list(demands.values()), self.pools), demands)

    def plan(self, job: Job) -> Plan:
        """The plan that finishes `job`, and those ahead of it, soonest."""
        if job not in self._plans:
            rank = self.jobs.index(job)
            plan = self.overall
            if rank < min(OWN_PLANS, len(self.jobs) - 1):
                buckets = [
                    bucket for ahead in self.jobs[: rank + 1] for bucket in self.buckets[ahead]
                ]
                alone = self._plan({bucket: self.demands[bucket] for bucket in buckets})
                plan = self._plan(
                    {bucket: self._where_it_gains(self.demands[bucket]) for bucket in buckets}
                )
                if plan.split.horizon > YIELD * alone.split.horizon:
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
            if (demand.name, pool) not in self.overall.split.share and not any(
                sign * math.log(other.cost["cpu"] / other.cost["gpu"] / speedup) < 0.2
                for other in self.demands.values()
                if len(other.cost) == 2 and (other.name, pool) in self.overall.split.share
            ):
                del kept[pool]
        return demand._replace(cost=kept, soonest={pool: demand.soonest[pool] for pool in kept})

    def groups(self, bucket: SizeBucket, *, loaded: bool = False) -> list[WorkerGroup]:
        """Who may run `bucket`; with `loaded`, only those that need no setup first."""
        state, kind = self.state, bucket.kind
        key = kind, bucket.size, loaded and bool(kind.setups)
        if key not in self._groups:
            groups = self.everyone
            if kind.restriction is not None or kind.setups:
                groups = self._muster(
                    worker
                    for worker in state.workers.values()
                    if state.allows(kind, worker) and (not loaded or state.has_loaded(kind, worker))
                )
            groups = [group for group in groups if state.suits(kind, group.speed.hardware)]
            fitting = [
                group for group in groups if not self._too_large(bucket, group.speed.hardware)
            ]
            self._groups[key] = fitting or groups
        return self._groups[key]

    def _too_large(self, bucket: SizeBucket, hardware: Hardware) -> bool:
        curve = self.state.durations.find(bucket.kind.model, hardware)
        return curve is not None and curve.too_large(bucket.size, self.state.clock)

    def seconds(self, bucket: SizeBucket, speed: SpeedClass) -> float:
        """How long one of `bucket`'s tasks occupies a slot."""
        if (seconds := self._occupies.get((bucket, speed))) is None:
            seconds = self._estimate(bucket, speed.hardware)[0] * speed.pace + OVERHEAD
            self._occupies[bucket, speed] = seconds
        return seconds

    @property
    def has_guesses(self) -> bool:
        return not all(measured for _, measured in self._seconds.values())

    def is_measured(self, bucket: SizeBucket, hardware: Hardware) -> bool:
        return self._estimate(bucket, hardware)[1]

    def _estimate(self, bucket: SizeBucket, hardware: Hardware) -> tuple[float, bool]:
        what = bucket.kind.model, bucket.size, hardware
        if what not in self._seconds:
            curve = self.state.durations.find(bucket.kind.model, hardware)
            seconds = curve.predict(bucket.nbytes) if curve else None
            if curve and seconds is not None and curve.knows(bucket.size):
                point = curve.points.get(size_class(bucket.nbytes))
                self._seconds[what] = seconds + (point.stall if point else 0.0), True
            else:
                guess = self._guess(bucket, hardware) if seconds is None else seconds
                self._seconds[what] = max(guess, 2 * self.elapsed.get(what, 0.0)), False
        return self._seconds[what]

    def _guess(self, bucket: SizeBucket, hardware: Hardware) -> float:
        if not bucket.kind.model.functions:
            return UNKNOWN_SECONDS["cpu"]
        curves = self.state.durations.models.get(bucket.kind.model, {})
        for other in sorted(curves, key=lambda other: other.pool != hardware.pool):
            seconds = curves[other].predict(bucket.nbytes)
            if seconds is not None and other.emulated == hardware.emulated:
                direction = (hardware.pool == "cpu") - (other.pool == "cpu")
                return seconds * UNKNOWN_SPEEDUP**direction
        return UNKNOWN_SECONDS[hardware.pool]

    def setup(self, kind: TaskKind, hardware: Hardware) -> float | None:
        """Seconds to load there, or failing that on another device; None if never measured."""
        curves = self.state.durations.models.get(kind.model, {})
        alike = [other for other in curves if other.emulated == hardware.emulated]
        times = [curves[h].setup for h in sorted(alike, key=lambda other: other != hardware)]
        return next((seconds for seconds in times if seconds is not None), None)

    def fastest(self, bucket: SizeBucket) -> float:
        return min(
            (self.seconds(bucket, group.speed) for group in self.groups(bucket)), default=math.inf
        )

    def estimates(self, bucket: SizeBucket) -> dict[str, float | None]:
        """The best duration in each pool that could run `bucket`; None where it is a guess."""
        best: dict[str, float | None] = {}
        for group in sorted(
            self.groups(bucket), key=lambda group: -self.seconds(bucket, group.speed)
        ):
            measured = self.is_measured(bucket, group.speed.hardware)
            best[group.speed.hardware.pool] = (
                self.seconds(bucket, group.speed) if measured else None
            )
        return best

    def finishes(self) -> dict[str, float]:
        """When each pool that has workers will be done with the running stage."""
        load = self.overall.split.load
        return {
            pool: max(slots.time_for(load[pool]), slots.free_in[-1])
            for pool, slots in self.pools.items()
            if slots.slots
        }

    def work_left(self, job: Job) -> float:
        """Seconds that `job` would need with the cluster to itself, roughly."""
        total = 0.0
        for batch in job.batches.values():
            buckets = list(batch.buckets.values()) or [SizeBucket(batch, 0)]
            seen = sum(bucket.seen for bucket in buckets)
            for bucket in buckets:
                later = (batch.waiting + batch.parked) * (bucket.seen / seen if seen else 1)
                if (rate := self._rates.get((bucket.kind, bucket.size))) is None:
                    rate = self._rates[bucket.kind, bucket.size] = sum(
                        group.capacity.slots / self.seconds(bucket, group.speed)
                        for group in self.groups(bucket)
                    )
                total += (bucket.ready + later) / rate if rate else 0.0
        return total

    def is_in_time(self, bucket: SizeBucket, end: float, seconds: float, plan: Plan | None) -> bool:
        """Whether, at `end`, the devices that beat `seconds` a task would still be at `bucket`.

        If they would be done by then, a task ending at `end` would only delay the job. With a
        plan, that is all of the bucket, behind their other work; without, only what is ready.
        """
        sent = self._sent[bucket]
        left = bucket.ready if plan is None else plan.demands[bucket].tasks - sent.total()
        for group in self.groups(bucket, loaded=True):
            pool, theirs = group.speed.hardware.pool, self.seconds(bucket, group.speed)
            if theirs >= FASTER * seconds or (plan and pool not in plan.demands[bucket].cost):
                continue
            ahead = 0.0
            if plan is not None:
                own = plan.split.share.get((bucket, pool), 0.0) * plan.demands[bucket].cost[pool]
                ahead = (plan.split.load[pool] - own) / self.pools[pool].slots
            left -= max(0.0, group.capacity.whole_tasks(end - ahead, theirs) - sent[group.speed])
            if left <= 0:
                return False
        return True

    def record(self, bucket: SizeBucket, speed: SpeedClass) -> None:
        """Count a task that was sent after `at`."""
        self._sent[bucket][speed] += 1
        for plan in {id(plan): plan for plan in (self.overall, *self._plans.values())}.values():
            plan.sent[bucket, speed.hardware.pool] += 1
