"""Which ready task, if any, a worker should take."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from dask_hybrid.scheduling.outlook import Group, Outlook, Plan
from dask_hybrid.scheduling.window import Window
from dask_hybrid.scheduling.work import Job, Lot, Task
from dask_hybrid.scheduling.workers import Worker

REPAY = 0.5  # a further worker loads only if it then has work for this part of the setup's time
PATIENCE = 0.1  # seconds that a new job's first measurements are worth waiting for


class Reason(IntEnum):
    """Why a task went to a worker. Among a job's tasks, the lowest reason goes first."""

    def __str__(self) -> str:
        return _WORDS[self]

    TRIAL = 0
    PROBE = 1
    LAST_CHANCE = 2
    FEEDS = 3
    PLANNED = 4
    LOCAL = 5
    SHARED = 6
    GUESSED = 7
    SPARE = 8


_WORDS = {
    Reason.TRIAL: "to measure it on this device",
    Reason.PROBE: "to check that its duration on this device still holds",
    Reason.LAST_CHANCE: "the plan gives it to this pool, and a later start would end too late",
    Reason.FEEDS: "the plan gives it to this pool, and the other pool waits for what it feeds",
    Reason.PLANNED: "the plan gives its kind to this pool",
    Reason.LOCAL: "its input is here, and moving that would take longer than running it",
    Reason.SHARED: "the plan shares its kind between the pools, so that they finish together",
    Reason.GUESSED: "the slot was free, and the first measurement on this device had not come in",
    Reason.SPARE: "the slot had no planned work, and no faster one would have finished it sooner",
}


class Choice(NamedTuple):
    task: Task
    reason: Reason
    seconds: float  # in the slot, setup aside
    transfer: float = 0.0
    loading: float | None = None


@dataclass
class Effort:
    """Work done in one round, in units of about what it takes to weigh one task."""

    spent: int = 0


class Chooser:
    """Decides for one round of dispatch."""

    def __init__(self, outlook: Outlook, window: Window, now: float, effort: Effort) -> None:
        self.effort = effort
        self.outlook = outlook
        self.cluster = outlook.cluster
        self.window = window
        self.now = now
        self.age = now - outlook.at
        self.homed = [lot for lots in outlook.lots.values() for lot in lots if lot.ready_at]

    def choose(self, worker: Worker, wait: float, *, local: bool) -> Choice | None:
        """The best task for `worker`; with `local`, only among those whose input it has."""
        best: tuple[tuple[object, ...], Choice] | None = None
        for rank, job in enumerate(self.outlook.jobs):
            if not job.ready:
                continue
            for lot, planned in self.outlook.plan(job).lots_for(job, worker.pool):
                if best and not planned and not lot.ready_at and self._outranks(best[1], lot):
                    continue
                if lot.ready and (choice := self._offer(lot, worker, wait)):
                    priority, reason = choice.task.priority, choice.reason
                    key = (
                        priority[0],
                        reason is Reason.SPARE,
                        rank,
                        Reason.PLANNED if reason is Reason.LOCAL else reason,
                        -choice.seconds if reason is Reason.LAST_CHANCE else 0,
                        priority,
                    )
                    if best is None or key < best[0]:
                        best = key, choice
            if best and best[1].reason is not Reason.SPARE:
                break
        if best is None:
            return None
        choice = best[1]
        at_home = worker.address in choice.task.homes or worker.node in choice.task.homes
        return choice if at_home or not local else None

    @staticmethod
    def _outranks(choice: Choice, unplanned: Lot) -> bool:
        first = unplanned.peek()
        return choice.reason is not Reason.SPARE and not (
            first and first.priority[0] < choice.task.priority[0]
        )

    def has_inputs(self, worker: Worker) -> bool:
        """Whether some ready task's input is on `worker` or its node."""
        return any(lot.ready_at[worker.address] or lot.ready_at[worker.node] for lot in self.homed)

    def likeness(self, worker: Worker) -> Hashable:
        """Equal for workers that differ only in when they are free."""
        if self.has_inputs(worker):
            return worker
        cluster, outlook = self.cluster, self.outlook
        rights = [
            (cluster.allows(k, worker), cluster.has_loaded(k, worker)) for k in outlook.choosy
        ]
        return outlook.groups[worker], *rights

    def experiment(self, lot: Lot, worker: Worker, reason: Reason) -> Choice | None:
        """A task to run on `worker` whatever the plan says, unless it would cost a known setup."""
        if not self.cluster.allows(lot.kind, worker) or self._loading(lot, worker):
            return None
        task, seconds = (
            self._head(lot, worker),
            self.outlook.seconds(lot, self.outlook.groups[worker]),
        )
        transfer = self.cluster.transfer(task, worker) if task.homes else 0.0
        if transfer > max(PATIENCE, self.outlook.overall.split.horizon / 2):
            return None
        return Choice(task, reason, seconds, transfer, self._loading(lot, worker))

    def _head(self, lot: Lot, worker: Worker) -> Task:
        """The lot's first task, preferring one whose input the worker has."""
        first = lot.peek()
        assert first is not None
        near = lot.peek(worker.address) or lot.peek(worker.node)
        return near if near and near.priority[0] <= first.priority[0] else first

    def _loading(self, lot: Lot, worker: Worker) -> float | None:
        """Seconds of setup that `worker` would pay first; None if it has loaded already."""
        if not lot.kind.setups or self.cluster.has_loaded(lot.kind, worker):
            return None
        return self.outlook.setup(lot.kind, worker.hardware) or 0.0

    def _offer(self, lot: Lot, worker: Worker, wait: float) -> Choice | None:
        outlook, group = self.outlook, self.outlook.groups[worker]
        self.effort.spent += 1
        if not self._may_run(lot, worker, group):
            return None
        task = self._head(lot, worker)
        if self._runs_ahead(task, worker) or self._awaits_trials(lot, group):
            return None
        seconds = outlook.seconds(lot, group)
        loading = self._loading(lot, worker)
        at_home = worker.address in task.homes or worker.node in task.homes
        transfer = self.cluster.transfer(task, worker) if task.homes else 0.0
        finish = max(wait, transfer) + (loading or 0.0) + seconds
        if loading is not None and not self._worth_loading(lot, worker, finish):
            return None
        if task.homes and not at_home and self._better_at_home(task, worker, transfer, finish):
            return None
        saved = self.cluster.transfer(task, None) - transfer if at_home else 0.0
        reason = self._reason(task, worker, seconds, finish, saved)
        return None if reason is None else Choice(task, reason, seconds, transfer, loading)

    def _reason(
        self, task: Task, worker: Worker, seconds: float, finish: float, saved: float
    ) -> Reason | None:
        """`saved` is the transfer that the task would need to run anywhere else."""
        outlook, lot, pool = self.outlook, task.lot, worker.pool
        assert lot is not None
        job = task.batch.job
        plan = outlook.plan(job)
        end = self.age + finish
        if plan.share(lot, pool) > 0:
            steps = task.height - task.batch.least_height
            after = steps * outlook.fastest(lot) if steps else 0.0
            # Far from the end there is nothing to protect, and no need to ask the rivals.
            far = 2 * (end + after) <= plan.split.horizon
            if far or outlook.is_in_time(lot, end + after - saved, seconds, plan):
                return self._rank(task, worker, plan, end + seconds)
        if saved >= seconds:
            return Reason.LOCAL
        # Work meant for this pool may be about to become ready. Waiting as long as this task
        # would take at most doubles the loss, whichever was right.
        waited = self.now - max(worker.planned_until, job.arrived)
        if waited < seconds and self._expects_work(pool, lot, plan):
            return None
        return Reason.SPARE if outlook.is_in_time(lot, end - saved, seconds, None) else None

    def _rank(self, task: Task, worker: Worker, plan: Plan, next_end: float) -> Reason:
        """How urgent a task is that the plan gives to this pool."""
        lot, pool = task.lot, worker.pool
        assert lot is not None
        if not self.outlook.is_measured(lot, worker.hardware):
            return Reason.GUESSED
        if next_end >= plan.split.horizon and plan.share(lot, pool) >= 0.5:
            return Reason.LAST_CHANCE
        other = "cpu" if pool == "gpu" else "gpu"
        if task.height and self.window.is_light(task) and self._expects_work(other, lot, plan):
            return Reason.FEEDS
        # Work that both pools share goes last, where it can even out their finish.
        return Reason.SHARED if (lot, other) in plan.split.share else Reason.PLANNED

    def _expects_work(self, pool: str, besides: Lot, plan: Plan) -> bool:
        """Whether the plan gives `pool` tasks of the same job that still wait for their inputs."""
        return any(
            lot.batch.waiting and plan.share(lot, pool) >= 1
            for lot in self.outlook.lots[besides.batch.job]
            if lot is not besides
        )

    def _may_run(self, lot: Lot, worker: Worker, group: Group) -> bool:
        groups = [crew.group for crew in self.outlook.crews(lot)]
        return group in groups and self.cluster.allows(lot.kind, worker)

    def _runs_ahead(self, task: Task, worker: Worker) -> bool:
        window, slots = self.window, self.cluster.slots.total()
        if not worker.idle and window.is_unsized(task):
            return True
        if not window.is_full(task, slots):
            return False
        if not worker.idle:
            return True
        # It waits only behind a task that does not wait itself, so the job always goes on.
        others = (lot.peek() for lot in self.outlook.lots[task.batch.job])
        return any(
            other.priority < task.priority or (other.consumes and not window.is_full(other, slots))
            for other in others
            if other and other.batch is not task.batch
        ) and not window.is_awaited(task)

    def _awaits_trials(self, lot: Lot, group: Group) -> bool:
        """Whether to wait a moment rather than guess which of several new kinds belongs here."""
        job: Job = lot.batch.job
        return (
            self.now - job.arrived < PATIENCE
            and len(self.outlook.demands[lot].cost) > 1
            and bool(lot.kind.model.functions)
            and not self.outlook.is_measured(lot, group.hardware)
            and sum(other.ready > 0 for other in self.outlook.lots[job]) > 1
        )

    def _worth_loading(self, lot: Lot, worker: Worker, finish: float) -> bool:
        outlook, cluster = self.outlook, self.cluster
        if worker.pool == "cpu" and outlook.setup(lot.kind, worker.hardware) is None:
            # Its cost is unknown, so risk it on a few workers only.
            cpus = sum(len(c.workers) for c in outlook.everyone if c.group.hardware.pool == "cpu")
            few = max(4, cpus // 8)
            return not cluster.slots["gpu"] or cluster.cpu_copies(lot.kind) < few
        plan = outlook.plan(lot.batch.job)
        loaded = {crew.group.hardware.pool for crew in outlook.crews(lot, loaded=True)}
        if worker.pool == "cpu" and "gpu" not in loaded and plan.share(lot, "gpu") >= 1:
            return False  # until a GPU has it, every CPU would seem to be needed
        repaid = finish + REPAY * (outlook.setup(lot.kind, worker.hardware) or 0.0)
        return outlook.is_in_time(lot, self.age + repaid, math.inf, plan)

    def _better_at_home(self, task: Task, worker: Worker, transfer: float, finish: float) -> bool:
        """Whether the workers that have the task's input would get through their backlog sooner."""
        if (
            worker.idle
            and self.now - max(worker.progress_at, task.batch.job.arrived) > 2 * transfer
        ):
            return False  # they are evidently busy with something else
        lot = task.lot
        assert lot is not None
        for home in task.homes[:4]:
            holders = [
                (holder, self.outlook.seconds(lot, group))
                for holder in self.cluster.places.get(home, ())
                if (group := self.outlook.groups.get(holder))
                and self._may_run(lot, holder, group)
                and self._loading(lot, holder) is None
            ]
            if holders:
                rate = sum(holder.threads / seconds for holder, seconds in holders)
                first = min(holder.wait(self.now) + seconds for holder, seconds in holders)
                if first + (lot.ready_at[home] - 1) / rate <= finish:
                    return True
        return False
