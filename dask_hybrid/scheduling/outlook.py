"""One moment's view of the work left and the slots free, and the plan that follows from it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_hybrid.scheduling.books import Cluster
from dask_hybrid.scheduling.durations import Hardware, Model, size_class
from dask_hybrid.scheduling.plan import POOLS, Capacity, Demand, Split, solve
from dask_hybrid.scheduling.work import Job, Kind, Lot
from dask_hybrid.scheduling.workers import OVERHEAD, Worker

# Guesses that stand in until there is a measurement.
UNKNOWN_SECONDS = {"gpu": 0.1, "cpu": 0.13}
UNKNOWN_SPEEDUP = 3.0

FASTER = 0.95  # a device is faster than another if it needs less than this part of its time
YIELD = 2.0  # a job leaves a pool to jobs that gain more there, unless that slows it this much
MOST_LOTS = 200  # planned at once; the rest wait their turn
MOST_JOBS = 32  # or as many more as it takes to fill the slots
OWN_PLANS = 4  # jobs at the head of the queue that are planned for their own finish


class Group(NamedTuple):
    """Workers that are equally fast."""

    hardware: Hardware
    pace: float


@dataclass
class Crew:
    """A group's workers that can run some kind of task."""

    group: Group
    workers: list[Worker]
    capacity: Capacity


@dataclass
class Plan:
    """A `Split`, and what has been sent since it was made."""

    split: Split
    demands: dict[Lot, Demand]
    sent: Counter[tuple[Lot, str]] = field(default_factory=Counter)
    _lots: dict[tuple[Job, str], list[tuple[Lot, bool]]] = field(default_factory=dict)

    def lots_for(self, job: Job, pool: str) -> list[tuple[Lot, bool]]:
        """The job's lots, each with whether `pool` has a share of it; those that it has first."""
        if (job, pool) not in self._lots:
            lots = [lot for lot in self.demands if lot.batch.job is job]
            marked = [(lot, (lot, pool) in self.split.share) for lot in lots]
            self._lots[job, pool] = sorted(marked, key=lambda pair: not pair[1])
        return self._lots[job, pool]

    def share(self, lot: Lot, pool: str) -> float:
        return self.split.share.get((lot, pool), 0.0) - self.sent[lot, pool]


class Outlook:
    """Its times are seconds after `at`."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster = cluster
        self.at = now
        self._seconds: dict[tuple[Model, int, Hardware], tuple[float, bool]] = {}
        self._occupies: dict[tuple[Lot, Group], float] = {}
        self._crews: dict[Hashable, list[Crew]] = {}
        self._rates: dict[tuple[Kind, int], float] = {}
        self._plans: dict[Job, Plan] = {}
        self._sent: dict[Lot, Counter[Group]] = defaultdict(Counter)
        self.elapsed: dict[tuple[Model, int, Hardware], float] = {}  # the longest still running
        self.groups: dict[Worker, Group] = {}
        self._free_in: dict[Worker, list[float]] = {}
        self._survey_workers(now)
        self.everyone = self._muster(cluster.workers.values())
        self.pools = {pool: self._pool_capacity(pool) for pool in POOLS}
        self.jobs: list[Job] = []
        self.lots: dict[Job, list[Lot]] = {}
        self.demands: dict[Lot, Demand] = {}
        ready, enough = 0, 4 * cluster.slots.total()
        for job in cluster.queue.ranked(self.work_left, cluster.has_priorities):
            if len(self.jobs) >= MOST_JOBS and ready >= enough:
                break
            if len(self.demands) < MOST_LOTS * (2 if job.ready else 1):
                self._add(job)
                ready += sum(lot.ready for lot in self.lots[job])
        self.overall = self._plan(self.demands)
        kinds = {lot.kind for lots in self.lots.values() for lot in lots}
        # The kinds that tell a group's workers apart.
        self.choosy = [kind for kind in kinds if kind.restriction is not None or kind.setups]

    def _survey_workers(self, now: float) -> None:
        running = [task for worker in self.cluster.workers.values() for task in worker.running]
        for task in running:
            assert task.lot and task.worker
            if task.loading is None:
                what = task.lot.kind.model, task.lot.size, task.worker.hardware
                self.elapsed[what] = max(self.elapsed.get(what, 0.0), now - task.start)
        for worker in self.cluster.workers.values():
            worker.update_pace()
            group = self.groups[worker] = Group(worker.hardware, worker.pace)
            for task in worker.running:
                assert task.lot
                if task.loading is None:
                    task.expected = self.seconds(task.lot, group)
            self._free_in[worker] = worker.free_in(now)

    def _muster(self, workers: Iterable[Worker]) -> list[Crew]:
        members = defaultdict(list)
        for worker in workers:
            if worker in self.groups:
                members[self.groups[worker]].append(worker)
        return [
            Crew(group, crew, Capacity(free for w in crew for free in self._free_in[w]))
            for group, crew in members.items()
        ]

    def _pool_capacity(self, pool: str) -> Capacity:
        crews = [crew for crew in self.everyone if crew.group.hardware.pool == pool]
        slots = self.cluster.slots
        serves = crews and pool == self.cluster.plain_pool
        plain = self.cluster.unplaced / slots[pool] if serves else 0.0
        return Capacity(free + plain for crew in crews for free in crew.capacity.free_in)

    def _add(self, job: Job) -> None:
        self.jobs.append(job)
        self.lots[job] = []
        for batch in job.batches.values():
            if batch.waiting and not batch.lots:
                batch.lot(self.cluster.durations.typical_size(batch.kind.model))
            for lot, tasks in batch.demand():
                # Ready work must get its turn, however much work waits on it.
                full = len(self.demands) >= MOST_LOTS * (2 if lot.ready else 1)
                if not full and (demand := self._demand(lot, tasks)):
                    self.demands[lot] = demand
                    self.lots[job].append(lot)

    def _demand(self, lot: Lot, tasks: float) -> Demand | None:
        rate: dict[str, float] = {}
        soonest: dict[str, float] = {}
        for crew in self.crews(lot):
            pool, seconds = crew.group.hardware.pool, self.seconds(lot, crew.group)
            first = crew.capacity.free_in[0] + seconds
            if lot.kind.setups and not any(
                self.cluster.has_loaded(lot.kind, w) for w in crew.workers
            ):
                first += self.setup(lot.kind, crew.group.hardware) or 0.0
            rate[pool] = rate.get(pool, 0.0) + crew.capacity.slots / seconds
            soonest[pool] = min(soonest.get(pool, math.inf), first)
        cost = {pool: self.pools[pool].slots / rate[pool] for pool in rate}
        return Demand(lot, tasks, cost, soonest) if cost else None

    def _plan(self, demands: dict[Lot, Demand]) -> Plan:
        return Plan(solve(list(demands.values()), self.pools), demands)

    def plan(self, job: Job) -> Plan:
        """The plan that finishes `job`, and those ahead of it, soonest."""
        if job not in self._plans:
            rank = self.jobs.index(job)
            plan = self.overall
            if rank < min(OWN_PLANS, len(self.jobs) - 1):
                lots = [lot for ahead in self.jobs[: rank + 1] for lot in self.lots[ahead]]
                alone = self._plan({lot: self.demands[lot] for lot in lots})
                plan = self._plan({lot: self._where_it_gains(self.demands[lot]) for lot in lots})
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

    def crews(self, lot: Lot, *, loaded: bool = False) -> list[Crew]:
        """Who may run `lot`; with `loaded`, only those that need no setup first."""
        cluster, kind = self.cluster, lot.kind
        key = kind, lot.size, loaded and bool(kind.setups)
        if key not in self._crews:
            crews = self.everyone
            if kind.restriction is not None or kind.setups:
                crews = self._muster(
                    worker
                    for worker in cluster.workers.values()
                    if cluster.allows(kind, worker)
                    and (not loaded or cluster.has_loaded(kind, worker))
                )
            crews = [crew for crew in crews if cluster.suits(kind, crew.group.hardware)]
            fitting = [crew for crew in crews if not self._too_large(lot, crew.group.hardware)]
            self._crews[key] = fitting or crews
        return self._crews[key]

    def _too_large(self, lot: Lot, hardware: Hardware) -> bool:
        curve = self.cluster.durations.find(lot.kind.model, hardware)
        return curve is not None and curve.too_large(lot.size, self.cluster.clock)

    def seconds(self, lot: Lot, group: Group) -> float:
        """How long one of `lot`'s tasks occupies a slot."""
        if (seconds := self._occupies.get((lot, group))) is None:
            seconds = self._estimate(lot, group.hardware)[0] * group.pace + OVERHEAD
            self._occupies[lot, group] = seconds
        return seconds

    @property
    def has_guesses(self) -> bool:
        return not all(measured for _, measured in self._seconds.values())

    def is_measured(self, lot: Lot, hardware: Hardware) -> bool:
        return self._estimate(lot, hardware)[1]

    def _estimate(self, lot: Lot, hardware: Hardware) -> tuple[float, bool]:
        what = lot.kind.model, lot.size, hardware
        if what not in self._seconds:
            curve = self.cluster.durations.find(lot.kind.model, hardware)
            seconds = curve.predict(lot.nbytes) if curve else None
            if curve and seconds is not None and curve.knows(lot.size):
                point = curve.points.get(size_class(lot.nbytes))
                self._seconds[what] = seconds + (point.stall if point else 0.0), True
            else:
                guess = self._guess(lot, hardware) if seconds is None else seconds
                self._seconds[what] = max(guess, 2 * self.elapsed.get(what, 0.0)), False
        return self._seconds[what]

    def _guess(self, lot: Lot, hardware: Hardware) -> float:
        if not lot.kind.model.functions:
            return UNKNOWN_SECONDS["cpu"]
        curves = self.cluster.durations.models.get(lot.kind.model, {})
        for other in sorted(curves, key=lambda other: other.pool != hardware.pool):
            seconds = curves[other].predict(lot.nbytes)
            if seconds is not None and other.emulated == hardware.emulated:
                direction = (hardware.pool == "cpu") - (other.pool == "cpu")
                return seconds * UNKNOWN_SPEEDUP**direction
        return UNKNOWN_SECONDS[hardware.pool]

    def setup(self, kind: Kind, hardware: Hardware) -> float | None:
        """Seconds to load there, or failing that on another device; None if never measured."""
        curves = self.cluster.durations.models.get(kind.model, {})
        alike = [other for other in curves if other.emulated == hardware.emulated]
        times = [curves[h].setup for h in sorted(alike, key=lambda other: other != hardware)]
        return next((seconds for seconds in times if seconds is not None), None)

    def fastest(self, lot: Lot) -> float:
        return min((self.seconds(lot, crew.group) for crew in self.crews(lot)), default=math.inf)

    def estimates(self, lot: Lot) -> dict[str, float | None]:
        """The best duration in each pool that could run `lot`; None where it is a guess."""
        best: dict[str, float | None] = {}
        for crew in sorted(self.crews(lot), key=lambda crew: -self.seconds(lot, crew.group)):
            measured = self.is_measured(lot, crew.group.hardware)
            best[crew.group.hardware.pool] = self.seconds(lot, crew.group) if measured else None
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
            lots = list(batch.lots.values()) or [Lot(batch, 0)]
            seen = sum(lot.seen for lot in lots)
            for lot in lots:
                later = (batch.waiting + batch.parked) * (lot.seen / seen if seen else 1)
                if (rate := self._rates.get((lot.kind, lot.size))) is None:
                    rate = self._rates[lot.kind, lot.size] = sum(
                        crew.capacity.slots / self.seconds(lot, crew.group)
                        for crew in self.crews(lot)
                    )
                total += (lot.ready + later) / rate if rate else 0.0
        return total

    def is_in_time(self, lot: Lot, end: float, seconds: float, plan: Plan | None) -> bool:
        """Whether, at `end`, the devices that beat `seconds` a task would still be at `lot`.

        If they would be done by then, a task ending at `end` would only delay the job. With a
        plan, that is all of the lot, behind their other work; without, only what is ready.
        """
        sent = self._sent[lot]
        left = lot.ready if plan is None else plan.demands[lot].tasks - sent.total()
        for crew in self.crews(lot, loaded=True):
            pool, theirs = crew.group.hardware.pool, self.seconds(lot, crew.group)
            if theirs >= FASTER * seconds or (plan and pool not in plan.demands[lot].cost):
                continue
            ahead = 0.0
            if plan is not None:
                own = plan.split.share.get((lot, pool), 0.0) * plan.demands[lot].cost[pool]
                ahead = (plan.split.load[pool] - own) / self.pools[pool].slots
            left -= max(0.0, crew.capacity.whole_tasks(end - ahead, theirs) - sent[crew.group])
            if left <= 0:
                return False
        return True

    def record(self, lot: Lot, group: Group) -> None:
        """Count a task that was sent after `at`."""
        self._sent[lot][group] += 1
        for plan in {id(plan): plan for plan in (self.overall, *self._plans.values())}.values():
            plan.sent[lot, group.hardware.pool] += 1
