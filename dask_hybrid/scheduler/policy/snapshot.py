"""One moment's view of the work left and the slots free, and the plan that follows from it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from dask_hybrid.core.durations.curves import Hardware, Signature
from dask_hybrid.scheduler.policy.job_queue import urgency
from dask_hybrid.scheduler.policy.split import POOLS, Demand, FreeSlots, PoolSplit, solve
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import Job, SizeBucket, TaskSet
from dask_hybrid.scheduler.policy.timing import SpeedClass, Timing, Timings, setup_seconds
from dask_hybrid.scheduler.policy.workers import WorkerModel

FASTER = 0.95  # a device is faster than another if it needs less than this part of its time
YIELD = 2.0  # a job leaves a pool to jobs that gain more there, unless that slows it this much
OWN_PLANS = 4  # jobs at the head of the queue that are planned for their own finish

# A plan's cost is bounded. Each limit holds apart for each set of workers that tasks may use, so
# that work which cannot run now never takes the place of work that can.
RANKED_JOBS = 128  # at each end of a long queue: the oldest outrank all between by their age
MOST_JOBS = 32  # or as many more as it takes to fill the slots
MOST_KINDS = 200
FEW_KINDS = 12  # planned at once, in a job whose kinds have only a few tasks each
FEW_TASKS = 8


@dataclass
class WorkerGroup:
    """The workers of one speed that can run some kind of task."""

    speed: SpeedClass
    workers: list[WorkerModel]
    capacity: FreeSlots

    @property
    def pool(self) -> str:
        return self.speed.hardware.pool


@dataclass
class Plan:
    """A `PoolSplit`, and what has been sent since it was made."""

    split: PoolSplit
    demands: dict[SizeBucket, Demand]
    sent: Counter[tuple[SizeBucket, str]] = field(default_factory=Counter)

    def share(self, bucket: SizeBucket, pool: str) -> float:
        return self.split.share.get((bucket, pool), 0.0) - self.sent[bucket, pool]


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
        self.timings = Timings(state, _elapsed(state, now))
        self.speeds: dict[WorkerModel, SpeedClass] = {}
        self._free_in: dict[WorkerModel, list[float]] = {}
        self._groups: dict[Hashable, list[WorkerGroup]] = {}
        self._plans: dict[Job, Plan] = {}
        self._paths: dict[Job, float] = {}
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
        self._unplanned: dict[Job, Demand] = {}
        self._choose_work()
        self.overall = self._plan(self.demands)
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
                assert task.bucket
                if task.loading is None:
                    timing = self.timings.of(task.bucket, speed)
                    task.expected = timing.slot
                    # A guess must not lend other tasks slack that may not be there.
                    left = task.start - now + task.expected if timing.is_measured else 0.0
                    self._extend_path(task.job, left + task.tail)
            self._free_in[worker] = worker.free_in(now)
            for task in filter(lambda task: task.tail, (*worker.queued, *worker.fetching)):
                self._extend_path(task.job, min(self._free_in[worker]) + task.tail)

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
            has_room = len(self.jobs) < MOST_JOBS and len(self.demands) < MOST_KINDS
            constraints = job.ready_buckets.by_constraint
            if has_room or any(planned[constraint] < enough for constraint in constraints):
                self._add(job, planned, enough)
        self.is_partial |= len(self.jobs) < len(state.queue.jobs)

    def _candidates(self) -> Collection[Job]:
        state = self.state
        if len(state.queue.jobs) <= 2 * RANKED_JOBS:
            return state.queue.jobs
        jobs: dict[Job, None] = {}
        for waiting in state.ready_buckets.by_constraint.values():
            if self.groups(next(iter(waiting))):
                ends = *self._first(waiting, RANKED_JOBS), *islice(reversed(waiting), RANKED_JOBS)
                jobs.update((bucket.task_set.job, None) for bucket in ends)
        return jobs

    def _first(self, buckets: Iterable[SizeBucket], most: int) -> Iterable[SizeBucket]:
        if self.state.has_priorities:
            buckets = sorted(buckets, key=lambda bucket: urgency([bucket]))
        return islice(buckets, most)

    def _add(self, job: Job, planned: Counter[Hashable], enough: int) -> None:
        self.jobs.append(job)
        if job.planned_at is None and job.ready:
            job.planned_at = self.at
        self.buckets[job] = []
        task_sets = self._task_sets(job, enough)
        for task_set in task_sets:
            for bucket, tasks in self._expected(task_set, task_set.waiting).items():
                if demand := self._demand(bucket, tasks):
                    self.demands[bucket] = demand
                    self.buckets[job].append(bucket)
                    planned[bucket.kind.constraint] += bucket.ready
                    longest = task_set.tails[-1] if task_set.tails else 0.0
                    self._extend_path(job, self.fastest(bucket).slot + longest)
        if len(task_sets) < len(job.task_sets):
            self.is_partial = True
            if demands := [self.demands[bucket] for bucket in self.buckets[job]]:
                # The rest is supposed to be like these, so that the job's end does not seem near.
                rest = job.left - sum(task_set.left for task_set in task_sets)
                self._unplanned[job] = demands[len(demands) // 2]._replace(name=job, tasks=rest)

    def _task_sets(self, job: Job, enough: int) -> Collection[TaskSet]:
        """All of a job's, or of very many those that will run next."""
        kinds = len(job.task_sets)
        most = MOST_KINDS if job.left > FEW_TASKS * kinds else FEW_KINDS
        if kinds <= max(most, 2 * FEW_KINDS):
            return job.task_sets.values()
        chosen: dict[TaskSet, None] = {}
        for waiting in job.ready_buckets.by_constraint.values():
            ready = 0
            for number, bucket in enumerate(self._first(waiting, len(waiting))):
                if (number >= most and ready >= enough) or not self.groups(bucket):
                    break
                chosen[bucket.task_set] = None
                ready += bucket.ready
        return chosen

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
        total, sample = 0.0, list(islice(job.task_sets.values(), 2 * FEW_KINDS))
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

    def _plan(self, demands: dict[SizeBucket, Demand]) -> Plan:
        jobs = {bucket.task_set.job for bucket in demands} if self._unplanned else ()
        rest = [demand for job, demand in self._unplanned.items() if job in jobs]
        return Plan(solve([*demands.values(), *rest], self.pools), demands)

    def plan(self, job: Job) -> Plan:
        """The plan that finishes `job`, and those ahead of it, soonest."""
        if job not in self._plans:
            rank = self.jobs.index(job)
            plan = self.overall
            if rank < min(OWN_PLANS, len(self.jobs) - 1):
                buckets = [b for ahead in self.jobs[: rank + 1] for b in self.buckets[ahead]]
                alone = self._plan({bucket: self.demands[bucket] for bucket in buckets})
                plan = self._plan({b: self._where_it_gains(self.demands[b]) for b in buckets})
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

    def record(self, bucket: SizeBucket, speed: SpeedClass) -> None:
        """Count a task that was sent after `at`."""
        self._sent[bucket][speed] += 1
        for plan in {id(plan): plan for plan in (self.overall, *self._plans.values())}.values():
            plan.sent[bucket, speed.hardware.pool] += 1

    def fastest(self, bucket: SizeBucket) -> Timing:
        if bucket not in self._fastest:
            timings = (self.timings.of(bucket, group.speed) for group in self.groups(bucket))
            self._fastest[bucket] = min(timings, key=lambda timing: timing.interval)
        return self._fastest[bucket]

    def estimates(self, bucket: SizeBucket) -> dict[str, float | None]:
        """The best duration in each pool that could run `bucket`; None where it is a guess."""
        timings = [(self.timings.of(bucket, g.speed), g.pool) for g in self.groups(bucket)]
        timings.sort(key=lambda pair: -pair[0].slot)
        return {pool: timing.slot if timing.is_measured else None for timing, pool in timings}

    # Deadlines

    def _extend_path(self, job: Job, seconds: float) -> None:
        self._paths[job] = max(self._paths.get(job, 0.0), seconds)

    def critical_path(self, job: Job) -> float:
        """When the job's longest chain of tasks could end, with the fastest device for each."""
        return self._paths.get(job, 0.0)

    def finish(self, job: Job) -> float:
        return max(self.plan(job).split.horizon, self.critical_path(job))

    def finishes(self) -> dict[str, float]:
        """When each pool that has workers will be done."""
        load = self.overall.split.load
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
        if end + tail <= self.critical_path(job):
            return True
        plan, sent = self.plan(job), self._sent[bucket]
        demand, part = plan.demands[bucket], self._part_ahead(bucket, tail)
        left = demand.tasks * part - sent.total()
        for group in self.groups(bucket, loaded=True):
            pool, theirs = group.pool, self.timings.of(bucket, group.speed)
            if theirs.interval >= FASTER * interval or pool not in demand.cost:
                continue
            if bucket.place in (None, "device") and (claimed := bucket.task_set.claimed):
                left -= claimed.total() - claimed[pool]
            own = plan.split.share.get((bucket, pool), 0.0) * demand.cost[pool] * part
            others = (self._load_ahead(plan, tail)[pool] - own) / self.pools[pool].slots
            # Only an input that the plan has it fetch is on its way while it does the other work.
            fetch = theirs.latency - theirs.interval
            is_planned = own >= demand.cost[pool] * part or not theirs.network
            start = max(others, fetch) if is_planned else others + fetch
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
            return plan.split.load
        if (id(plan), tail) not in self._loads:
            load = self._loads[id(plan), tail] = dict.fromkeys(POOLS, 0.0)
            for bucket, demand in plan.demands.items():
                part = self._part_ahead(bucket, tail)
                for pool, cost in demand.cost.items():
                    load[pool] += part * cost * plan.split.share.get((bucket, pool), 0.0)
        return self._loads[id(plan), tail]


def _elapsed(state: PolicyState, now: float) -> dict[tuple[Signature, int, Hardware], float]:
    """The longest that a task of each kind and size has been running on each device."""
    elapsed: dict[tuple[Signature, int, Hardware], float] = {}
    for worker in state.workers.values():
        for task in worker.running:
            if task.loading is None and task.bucket:
                what = task.kind.signature, task.bucket.size, worker.hardware
                elapsed[what] = max(elapsed.get(what, 0.0), now - task.start)
    return elapsed
