"""Which ready task, if any, a worker should take."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.snapshot import Plan, PlanningSnapshot, SpeedClass
from dask_hybrid.scheduler.policy.tasks import Job, SizeBucket, Task
from dask_hybrid.scheduler.policy.workers import WorkerModel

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

    def __init__(
        self, snapshot: PlanningSnapshot, window: Backpressure, now: float, effort: Effort
    ) -> None:
        self.effort = effort
        self.snapshot = snapshot
        self.state = snapshot.state
        self.window = window
        self.now = now
        self.age = now - snapshot.at
        self.homed = [
            bucket for buckets in snapshot.buckets.values() for bucket in buckets if bucket.ready_at
        ]

    def choose(self, worker: WorkerModel, wait: float, *, local: bool) -> Choice | None:
        """The best task for `worker`; with `local`, only among those whose input it has."""
        best: tuple[tuple[object, ...], Choice] | None = None
        for rank, job in enumerate(self.snapshot.jobs):
            if not job.ready:
                continue
            for bucket, planned in self.snapshot.plan(job).buckets_for(job, worker.pool):
                if best and not planned and not bucket.ready_at and self._outranks(best[1], bucket):
                    continue
                if bucket.ready and (choice := self._offer(bucket, worker, wait)):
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
    def _outranks(choice: Choice, unplanned: SizeBucket) -> bool:
        first = unplanned.peek()
        return choice.reason is not Reason.SPARE and not (
            first and first.priority[0] < choice.task.priority[0]
        )

    def has_inputs(self, worker: WorkerModel) -> bool:
        """Whether some ready task's input is on `worker` or its node."""
        return any(
            bucket.ready_at[worker.address] or bucket.ready_at[worker.node] for bucket in self.homed
        )

    def likeness(self, worker: WorkerModel) -> Hashable:
        """Equal for workers that differ only in when they are free."""
        if self.has_inputs(worker):
            return worker
        state, snapshot = self.state, self.snapshot
        rights = [(state.allows(k, worker), state.has_loaded(k, worker)) for k in snapshot.choosy]
        return snapshot.speeds[worker], *rights

    def experiment(self, bucket: SizeBucket, worker: WorkerModel, reason: Reason) -> Choice | None:
        """A task to run on `worker` whatever the plan says, unless it would cost a known setup."""
        if not self.state.allows(bucket.kind, worker) or self._loading(bucket, worker):
            return None
        task, seconds = (
            self._head(bucket, worker),
            self.snapshot.seconds(bucket, self.snapshot.speeds[worker]),
        )
        transfer = self.state.transfer(task, worker) if task.homes else 0.0
        if transfer > max(PATIENCE, self.snapshot.overall.split.horizon / 2):
            return None
        return Choice(task, reason, seconds, transfer, self._loading(bucket, worker))

    def _head(self, bucket: SizeBucket, worker: WorkerModel) -> Task:
        """The bucket's first task, preferring one whose input the worker has."""
        first = bucket.peek()
        assert first is not None
        near = bucket.peek(worker.address) or bucket.peek(worker.node)
        return near if near and near.priority[0] <= first.priority[0] else first

    def _loading(self, bucket: SizeBucket, worker: WorkerModel) -> float | None:
        """Seconds of setup that `worker` would pay first; None if it has loaded already."""
        if not bucket.kind.setups or self.state.has_loaded(bucket.kind, worker):
            return None
        return self.snapshot.setup(bucket.kind, worker.hardware) or 0.0

    def _offer(self, bucket: SizeBucket, worker: WorkerModel, wait: float) -> Choice | None:
        snapshot, speed = self.snapshot, self.snapshot.speeds[worker]
        self.effort.spent += 1
        if not self._may_run(bucket, worker, speed):
            return None
        task = self._head(bucket, worker)
        if self._runs_ahead(task, worker) or self._awaits_trials(bucket, speed):
            return None
        seconds = snapshot.seconds(bucket, speed)
        loading = self._loading(bucket, worker)
        at_home = worker.address in task.homes or worker.node in task.homes
        transfer = self.state.transfer(task, worker) if task.homes else 0.0
        finish = max(wait, transfer) + (loading or 0.0) + seconds
        if loading is not None and not self._worth_loading(bucket, worker, finish):
            return None
        if task.homes and not at_home and self._better_at_home(task, worker, transfer, finish):
            return None
        saved = self.state.transfer(task, None) - transfer if at_home else 0.0
        reason = self._reason(task, worker, seconds, finish, saved)
        return None if reason is None else Choice(task, reason, seconds, transfer, loading)

    def _reason(
        self, task: Task, worker: WorkerModel, seconds: float, finish: float, saved: float
    ) -> Reason | None:
        """`saved` is the transfer that the task would need to run anywhere else."""
        snapshot, bucket, pool = self.snapshot, task.bucket, worker.pool
        assert bucket is not None
        job = task.batch.job
        plan = snapshot.plan(job)
        end = self.age + finish
        if plan.share(bucket, pool) > 0:
            steps = task.height - task.batch.least_height
            after = steps * snapshot.fastest(bucket) if steps else 0.0
            # Far from the end there is nothing to protect, and no need to ask the rivals.
            far = 2 * (end + after) <= plan.split.horizon
            if far or snapshot.is_in_time(bucket, end + after - saved, seconds, plan):
                return self._rank(task, worker, plan, end + seconds)
        if saved >= seconds:
            return Reason.LOCAL
        # Work meant for this pool may be about to become ready. Waiting as long as this task
        # would take at most doubles the loss, whichever was right.
        waited = self.now - max(worker.planned_until, job.arrived)
        if waited < seconds and self._expects_work(pool, bucket, plan):
            return None
        return Reason.SPARE if snapshot.is_in_time(bucket, end - saved, seconds, None) else None

    def _rank(self, task: Task, worker: WorkerModel, plan: Plan, next_end: float) -> Reason:
        """How urgent a task is that the plan gives to this pool."""
        bucket, pool = task.bucket, worker.pool
        assert bucket is not None
        if not self.snapshot.is_measured(bucket, worker.hardware):
            return Reason.GUESSED
        if next_end >= plan.split.horizon and plan.share(bucket, pool) >= 0.5:
            return Reason.LAST_CHANCE
        other = "cpu" if pool == "gpu" else "gpu"
        if task.height and self.window.is_light(task) and self._expects_work(other, bucket, plan):
            return Reason.FEEDS
        # Work that both pools share goes last, where it can even out their finish.
        return Reason.SHARED if (bucket, other) in plan.split.share else Reason.PLANNED

    def _expects_work(self, pool: str, besides: SizeBucket, plan: Plan) -> bool:
        """Whether the plan gives `pool` tasks of the same job that still wait for their inputs."""
        return any(
            bucket.batch.waiting and plan.share(bucket, pool) >= 1
            for bucket in self.snapshot.buckets[besides.batch.job]
            if bucket is not besides
        )

    def _may_run(self, bucket: SizeBucket, worker: WorkerModel, speed: SpeedClass) -> bool:
        speeds = [group.speed for group in self.snapshot.groups(bucket)]
        return speed in speeds and self.state.allows(bucket.kind, worker)

    def _runs_ahead(self, task: Task, worker: WorkerModel) -> bool:
        window, slots = self.window, self.state.slots.total()
        if not worker.idle and window.is_unsized(task):
            return True
        if not window.is_full(task, slots):
            return False
        if not worker.idle:
            return True
        # It waits only behind a task that does not wait itself, so the job always goes on.
        others = (bucket.peek() for bucket in self.snapshot.buckets[task.batch.job])
        return any(
            other.priority < task.priority or (other.consumes and not window.is_full(other, slots))
            for other in others
            if other and other.batch is not task.batch
        ) and not window.is_awaited(task)

    def _awaits_trials(self, bucket: SizeBucket, speed: SpeedClass) -> bool:
        """Whether to wait a moment rather than guess which of several new kinds belongs here."""
        job: Job = bucket.batch.job
        return (
            self.now - job.arrived < PATIENCE
            and len(self.snapshot.demands[bucket].cost) > 1
            and bool(bucket.kind.model.functions)
            and not self.snapshot.is_measured(bucket, speed.hardware)
            and sum(other.ready > 0 for other in self.snapshot.buckets[job]) > 1
        )

    def _worth_loading(self, bucket: SizeBucket, worker: WorkerModel, finish: float) -> bool:
        snapshot, state = self.snapshot, self.state
        if worker.pool == "cpu" and snapshot.setup(bucket.kind, worker.hardware) is None:
            # Its cost is unknown, so risk it on a few workers only.
            cpus = sum(len(c.workers) for c in snapshot.everyone if c.speed.hardware.pool == "cpu")
            few = max(4, cpus // 8)
            return not state.slots["gpu"] or state.cpu_copies(bucket.kind) < few
        plan = snapshot.plan(bucket.batch.job)
        loaded = {group.speed.hardware.pool for group in snapshot.groups(bucket, loaded=True)}
        if worker.pool == "cpu" and "gpu" not in loaded and plan.share(bucket, "gpu") >= 1:
            return False  # until a GPU has it, every CPU would seem to be needed
        repaid = finish + REPAY * (snapshot.setup(bucket.kind, worker.hardware) or 0.0)
        return snapshot.is_in_time(bucket, self.age + repaid, math.inf, plan)

    def _better_at_home(
        self, task: Task, worker: WorkerModel, transfer: float, finish: float
    ) -> bool:
        """Whether the workers that have the task's input would get through their backlog sooner."""
        if (
            worker.idle
            and self.now - max(worker.progress_at, task.batch.job.arrived) > 2 * transfer
        ):
            return False  # they are evidently busy with something else
        bucket = task.bucket
        assert bucket is not None
        for home in task.homes[:4]:
            holders = [
                (holder, self.snapshot.seconds(bucket, speed))
                for holder in self.state.places.get(home, ())
                if (speed := self.snapshot.speeds.get(holder))
                and self._may_run(bucket, holder, speed)
                and self._loading(bucket, holder) is None
            ]
            if holders:
                rate = sum(holder.threads / seconds for holder, seconds in holders)
                first = min(holder.wait(self.now) + seconds for holder, seconds in holders)
                if first + (bucket.ready_at[home] - 1) / rate <= finish:
                    return True
        return False
