"""Which ready task, if any, a worker should take."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import NamedTuple

from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.balance import pace_of, quotas
from dask_hybrid.scheduler.policy.critical_path import HANDOVER
from dask_hybrid.scheduler.policy.snapshot import FASTER, PlanningSnapshot
from dask_hybrid.scheduler.policy.split import FreeSlots
from dask_hybrid.scheduler.policy.suspicious_tasks import may_queue
from dask_hybrid.scheduler.policy.tasks import Job, SizeBucket, Task
from dask_hybrid.scheduler.policy.timing import CAUTION, Timing, setup_seconds
from dask_hybrid.scheduler.policy.workers import WorkerModel

REPAY = 0.5  # a further worker loads only if it then has work for this part of the setup's time
PATIENCE = 0.1  # seconds that a new job's first measurements are worth waiting for
RISK = 0.1  # the part of a job's time that a first measurement may cost


class Reason(Enum):
    """Why a task went to a worker."""

    def __str__(self) -> str:
        return self.value

    TRIAL = "to measure it on this device"
    PROBE = "to check that its duration on this device still holds"
    CRITICAL = "a long path waits for it, and a slower device would have held that up"
    PLANNED = "the plan gives its kind to this pool"
    SHARED = "the plan shares its kind between the pools, so that they finish together"
    GUESSED = "the slot was free, and the first measurement on this device had not come in"
    SPARE = "the slot had no planned work, and nothing would have to wait for it there"
    FEEDS = "the task that reads its result will run here, which saves moving that"
    MOVED = "its data is read round after round, and suits this worker better"
    LOCAL = "it only slices or joins its input, which is here"


class Choice(NamedTuple):
    task: Task
    reason: Reason
    timing: Timing
    transfer: float = 0.0  # until its inputs will have come
    source: str | None = None  # the worker that its main input comes from
    loading: float | None = None
    urgency: float = 0.0  # the path from its sending to the job's end, where that matters
    claim: tuple[Task, float] | None = None  # its consumer, and that one's seconds here


@dataclass
class Effort:
    """Work done in one round, in units of about what it takes to weigh one task."""

    spent: int = 0


class Chooser:
    """Decides for one round of dispatch."""

    def __init__(
        self, snapshot: PlanningSnapshot, backpressure: Backpressure, now: float, effort: Effort
    ) -> None:
        self.effort = effort
        self.snapshot = snapshot
        self.state = snapshot.state
        self.backpressure = backpressure
        self.now = now
        self.age = now - snapshot.at
        self._quotas: dict[SizeBucket, dict[str, int]] = {}
        self.homed = [bucket for bucket in snapshot.demands if bucket.tasks_at]

    def choose(self, worker: WorkerModel, wait: float, *, local: bool) -> Choice | None:
        """The best task for `worker`; with `local`, only if it has that task's input."""
        best: tuple[tuple[object, ...], Choice] | None = None
        for rank, job in enumerate(self.snapshot.jobs):
            for bucket in self.snapshot.buckets[job] if job.ready else ():
                if bucket.ready and (choice := self._offer(bucket, worker, wait)):
                    task, is_spare = choice.task, choice.reason is Reason.SPARE
                    slowdown = choice.timing.interval / self.snapshot.fastest(bucket).interval
                    key = (
                        task.priority[0],
                        is_spare,
                        rank,
                        slowdown * is_spare,
                        -choice.urgency,
                        # Work that both pools share goes last, where it can even out their finish.
                        slowdown * (choice.reason in (Reason.SHARED, Reason.GUESSED)),
                        task.priority,
                    )
                    if best is None or key < best[0]:
                        best = key, choice
            if best and best[1].reason is not Reason.SPARE:
                break
        if best is None or self._keeps_slot_free(worker, wait, best[1]):
            return None
        return best[1] if not local or worker.has_input_of(best[1].task) else None

    def has_inputs(self, worker: WorkerModel) -> bool:
        """Whether some ready task's input is on `worker` or its node."""
        return any(worker.address in b.tasks_at or worker.node in b.tasks_at for b in self.homed)

    def likeness(self, worker: WorkerModel) -> Hashable:
        """Equal for workers that differ only in when they are free."""
        if (
            self.has_inputs(worker)
            or worker.claims
            or any(t.tail or t.suspect for t in worker.running)
        ):
            return worker
        state, snapshot = self.state, self.snapshot
        rights = [(state.allows(k, worker), state.has_loaded(k, worker)) for k in snapshot.choosy]
        return snapshot.speeds[worker], worker.idle, *rights

    def experiment(self, bucket: SizeBucket, worker: WorkerModel, reason: Reason) -> Choice | None:
        """A task to run on `worker` whatever the plan says, unless that would cost too much."""
        snapshot, timing = self.snapshot, self._timing(bucket, worker)
        if not self.state.allows(bucket.kind, worker) or self._loading(bucket, worker):
            return None
        tasks, source = self._candidates(bucket, worker)
        task, finish = tasks[0], snapshot.finish(bucket.task_set.job)
        if task.tail and self._is_slower(bucket, timing):
            task = tasks[self._same_priority(tasks) - 1]  # the one with the most slack
            if not self._can_risk(task, timing):
                return None
        transfer = self._transfer(task, worker, source)
        if transfer > max(PATIENCE, finish / 2) or not may_queue(task, worker):
            return None
        return Choice(task, reason, timing, transfer, source, self._loading(bucket, worker))

    def _can_risk(self, task: Task, timing: Timing) -> bool:
        """Whether measuring a slow device with `task` could delay its job only a little."""
        snapshot, bucket = self.snapshot, task.bucket
        assert bucket is not None
        risk = RISK * snapshot.finish(task.job)
        feared = timing.latency * (1 if timing.is_measured else CAUTION)
        if snapshot.is_in_time(bucket, task.tail, self.age + feared - risk, timing.interval):
            return True
        # A chain of one kind never has slack, and would never find out.
        is_uniform = all(other.kind == task.kind for other in snapshot.buckets[task.job])
        return is_uniform and timing.latency <= risk

    # One bucket's offer

    def _offer(self, bucket: SizeBucket, worker: WorkerModel, wait: float) -> Choice | None:
        self.effort.spent += 1
        if not self._may_run(bucket, worker):
            return None
        timing, loading = self._timing(bucket, worker), self._loading(bucket, worker)
        tasks, source = self._candidates(bucket, worker)
        task = tasks[0]
        if self.backpressure.is_full(task, self.state.width):
            task = bucket.first_for_dask()
            tasks = [task]
        if self._runs_ahead(task, worker) or self._awaits_trials(bucket, timing):
            return None
        transfer = self._transfer(task, worker, source)
        if (
            timing.network > timing.slot
            and not timing.is_measured
            and self._is_slower(bucket, timing)
        ):
            return None  # a guess is no ground for a long transfer
        if source and worker.link_wait(source, self.now) > transfer / 2 + wait:
            return None  # a transfer is waiting for that link already
        finish = max(wait, transfer + timing.copies) + (loading or 0.0) + timing.slot
        if loading is not None and not self._worth_loading(bucket, worker, finish):
            return None
        if source and self._better_at_home(task, worker, transfer, finish):
            return None
        choice = Choice(task, Reason.PLANNED, timing, transfer, source, loading)
        if (consumer := self._tied_consumer(task, timing)) is not None:
            return self._as_producer(choice, consumer, worker, finish)
        if (index := self._first_in_time(bucket, tasks, timing, finish)) is None:
            return None
        if index:
            task = tasks[index]
            choice = choice._replace(task=task, transfer=self._transfer(task, worker, source))
        if (reason := self._reason(task, worker, timing)) is None:
            return None
        snapshot = self.snapshot
        urgency = task.tail + snapshot.fastest(bucket).slot if task.tail else 0.0
        # A later start would end too late for this pool to do its share.
        is_last_chance = self.age + finish + timing.slot + task.tail >= snapshot.finish(task.job)
        if is_last_chance and snapshot.plan(task.job).share(bucket, worker.pool) >= 0.5:
            urgency = task.tail + timing.slot
        return choice._replace(reason=reason, urgency=urgency + (transfer if source else 0.0))

    def _timing(self, bucket: SizeBucket, worker: WorkerModel) -> Timing:
        return self.snapshot.timings.of(bucket, self.snapshot.speeds[worker])

    def _age_of(self, job: Job) -> float:
        return 0.0 if job.planned_at is None else self.now - job.planned_at

    def _is_slower(self, bucket: SizeBucket, timing: Timing) -> bool:
        return self.snapshot.fastest(bucket).interval < FASTER * timing.interval

    def _may_run(self, bucket: SizeBucket, worker: WorkerModel) -> bool:
        speed = self.snapshot.speeds[worker]
        is_able = any(group.speed == speed for group in self.snapshot.groups(bucket))
        return is_able and self.state.allows(bucket.kind, worker)

    def _candidates(
        self, bucket: SizeBucket, worker: WorkerModel
    ) -> tuple[Sequence[Task], str | None]:
        """The tasks to choose from, most urgent first, and where their input would come from."""
        first = bucket.first()
        near = bucket.tasks_at.get(worker.address) or bucket.tasks_at.get(worker.node)
        if near and near[0].priority[0] <= first.priority[0]:
            # A task on a longer path is worth fetching for, unless the fetch takes longer still.
            longer = first.tail - near[0].tail
            if longer <= 0 or longer <= self.state.transfer(first, worker):
                return near, None
        if not first.inputs.homes or worker.has_input_of(first):
            return bucket.tasks, None
        as_urgent = (
            (worker.link_wait(home, self.now), -len(tasks), home)
            for home, tasks in islice(bucket.tasks_at.items(), 16)
            if tasks[0].priority[0] <= first.priority[0] and tasks[0].tail >= first.tail
        )
        *_, home = min(as_urgent, default=(first.inputs.homes[0],))
        return bucket.tasks_at[home], home

    def _transfer(self, task: Task, worker: WorkerModel, source: str | None) -> float:
        if not task.inputs.homes:
            return 0.0
        seconds = self.state.transfer(task, worker)
        if source and task.inputs.place == "device":
            seconds += task.inputs.own_bytes / self.state.link_rate
        return seconds + (worker.link_wait(source, self.now) if source else 0.0)

    # Deadlines

    @staticmethod
    def _same_priority(tasks: Sequence[Task]) -> int:
        """How many at the head have the first one's priority from the user."""
        if (first := tasks[0].priority[0]) == tasks[-1].priority[0]:
            return len(tasks)
        return bisect_left(tasks, True, key=lambda task: task.priority[0] > first)

    def _first_in_time(
        self, bucket: SizeBucket, tasks: Sequence[Task], timing: Timing, finish: float
    ) -> int | None:
        """The position of the most urgent task that nothing would wait for, if it ends then."""
        if not self._is_slower(bucket, timing):
            return 0

        def is_in_time(task: Task) -> bool:
            self.effort.spent += 1
            return self._is_in_time(bucket, task.tail, timing, finish)

        last = self._same_priority(tasks) - 1
        if not is_in_time(tasks[last]):
            return None
        if tasks[0].tail == tasks[last].tail:
            return 0
        return bisect_left(tasks, True, hi=last, key=is_in_time)

    def _is_in_time(self, bucket: SizeBucket, tail: float, timing: Timing, finish: float) -> bool:
        slot = timing.slot * (CAUTION if tail and not timing.is_measured else 1)
        snapshot, end = self.snapshot, self.age + finish + slot - timing.slot
        # Its result must go back to the faster pool, unless the whole path could keep to this one.
        slowed = tail * slot / snapshot.fastest(bucket).slot
        if end + slowed > snapshot.finish(bucket.task_set.job):
            end += snapshot.timings.way_back(bucket) if tail else 0.0
        return snapshot.is_in_time(bucket, tail, end, timing.interval)

    def _reason(self, task: Task, worker: WorkerModel, timing: Timing) -> Reason | None:
        """Why `worker` should run a task that it would end in time, or None if it should not."""
        bucket, pool, plan = task.bucket, worker.pool, self.snapshot.plan(task.job)
        assert bucket is not None
        if task.tail and self._only_here_in_time(task, timing):
            return Reason.CRITICAL
        if plan.share(bucket, pool) > 0:
            if not timing.is_measured:
                return Reason.GUESSED
            other = "cpu" if pool == "gpu" else "gpu"
            return Reason.SHARED if (bucket, other) in plan.split.share else Reason.PLANNED
        # Work meant for this pool may be about to become ready. Waiting as long as this task
        # would take at most doubles the loss, whichever was right.
        waited = min(self.now - worker.planned_until, self._age_of(task.job))
        expects_work = any(
            other.task_set.waiting and plan.share(other, pool) >= 1
            for other in self.snapshot.buckets[task.job]
            if other.task_set is not task.task_set
        )
        return None if waited < timing.slot and expects_work else Reason.SPARE

    def _only_here_in_time(self, task: Task, timing: Timing) -> bool:
        """Whether there are slower workers, and each of them would hold up what follows `task`."""
        bucket, snapshot = task.bucket, self.snapshot
        assert bucket is not None
        if self._is_slower(bucket, timing):
            return False
        others = [(g, snapshot.timings.of(bucket, g.speed)) for g in snapshot.groups(bucket)]
        slower = [(group, theirs) for group, theirs in others if self._is_slower(bucket, theirs)]
        return bool(slower) and not any(
            self._is_in_time(
                bucket,
                task.tail,
                theirs,
                max(group.capacity.free_in[0] - self.age, 0) + theirs.latency,
            )
            for group, theirs in slower
        )

    def _keeps_slot_free(self, worker: WorkerModel, wait: float, choice: Choice) -> bool:
        """Whether `worker` should queue nothing behind what it runs."""
        if worker.idle:
            return False
        if not may_queue(choice.task, worker):
            return True
        # The successor of a task on the critical path must find the slot free.
        finish = self.snapshot.finish(choice.task.job) - self.age
        return any(
            task.tail > choice.urgency and wait + choice.timing.slot + task.tail > finish
            for task in worker.running
            if task.job is choice.task.job
        )

    # Producers

    def _runs_ahead(self, task: Task, worker: WorkerModel) -> bool:
        backpressure, width = self.backpressure, self.state.width
        if not worker.idle and backpressure.is_unsized(task):
            return True
        if not backpressure.is_full(task, width):
            return False
        if not worker.idle:
            return True
        # It waits only behind a task that does not wait itself, so the job always goes on.
        buckets = self.snapshot.buckets[task.job]
        return any(
            other.priority < task.priority
            or (other.inputs.consumes and not backpressure.is_full(other, width))
            for other in (bucket.first() for bucket in buckets if bucket.ready)
            if other.bucket is not task.bucket
        ) and not backpressure.is_awaited(task)

    def _tied_consumer(self, task: Task, timing: Timing) -> Task | None:
        """The hybrid task that reads a plain one's result, if that is cheaper to make than move."""
        consumer = task.node and task.node.consumer and task.node.consumer.task
        if not consumer or consumer.bucket or task.kind.signature.functions or task.inputs.homes:
            return None
        latest = self.state.durations.latest(task.kind.signature)
        if latest is None:  # it may be, so the first is read on a GPU worker
            is_heavy = self._age_of(task.job) < PATIENCE
        else:
            is_heavy = latest.output / self.state.bandwidth > timing.slot
        return consumer if is_heavy else None

    def _as_producer(
        self, choice: Choice, consumer: Task, worker: WorkerModel, finish: float
    ) -> Choice | None:
        """Read a chunk only where its consumer should run, after those read there already."""
        snapshot, task = self.snapshot, choice.task
        waiting = (b for b in consumer.task_set.buckets.values() if b.place in (None, "device"))
        bucket = next((b for b in waiting if b in snapshot.plan(task.job).demands), None)
        readers = snapshot.groups(task.bucket) if task.bucket else []
        if bucket is None or not all(group in readers for group in snapshot.groups(bucket)):
            return choice._replace(urgency=task.tail)
        if not self._may_run(bucket, worker):
            return None
        timing = self._timing(bucket, worker)
        if self._is_slower(bucket, timing) and not snapshot.fastest(bucket).is_measured:
            wanted = False  # the first measurement will soon say whether it is worth it
        elif task.feeds and not self._is_kept_whole(consumer, bucket):
            wanted = self._has_time_for(consumer, bucket, worker, finish)
        else:  # It is persisted, so its later reads count for more than the first.
            wanted = consumer.task_set.homes[worker.address] < self._quota(bucket, worker)
        is_overdue = self._has_idled(worker, task, snapshot.timings.way_back(task.bucket or bucket))
        if not (wanted or (is_overdue and not (task.feeds and timing.is_measured))):
            return None
        claim = None if consumer.claimed_by else (consumer, timing.interval)
        # It ranks just behind its consumer, so that what has been read is used first.
        urgency = consumer.tail and consumer.tail + HANDOVER / 2
        return choice._replace(reason=Reason.FEEDS, urgency=urgency, claim=claim)

    def _is_kept_whole(self, consumer: Task, bucket: SizeBucket) -> bool:
        """Whether its result is as large as its input and persisted, as a simulation's state is."""
        latest = self.state.durations.latest(consumer.kind.signature)
        return not consumer.feeds and latest is not None and 2 * latest.output >= bucket.nbytes

    def _has_time_for(
        self, consumer: Task, bucket: SizeBucket, worker: WorkerModel, finish: float
    ) -> bool:
        timing, claims = self._timing(bucket, worker), worker.claims
        if not self._is_slower(bucket, timing):
            return True
        behind = sum(claims.values()) * (len(claims) // worker.threads) / max(len(claims), 1)
        return self._is_in_time(bucket, consumer.tail, timing, finish + behind + timing.latency)

    def _quota(self, bucket: SizeBucket, worker: WorkerModel) -> int:
        if bucket not in self._quotas:
            paces = {
                address: pace
                for address, other in self.state.workers.items()
                if (pace := pace_of(self.state, other, {bucket.kind: 1}, bucket.nbytes))
            }
            self._quotas[bucket] = quotas(paces, bucket.task_set.total)
        return self._quotas[bucket].get(worker.address, 0)

    def _has_idled(self, worker: WorkerModel, task: Task, transfer: float) -> bool:
        """Whether it has waited so long that whoever should run `task` is evidently busy."""
        idled = min(self.now - worker.progress_at, self._age_of(task.job))
        return worker.idle and idled > 2 * transfer + PATIENCE / 2

    def _better_at_home(
        self, task: Task, worker: WorkerModel, transfer: float, finish: float
    ) -> bool:
        """Whether the workers that have the task's input would get through their backlog sooner."""
        if self._has_idled(worker, task, transfer):
            return False
        bucket = task.bucket
        assert bucket is not None
        until = finish + transfer / 2  # a transfer is the less certain of the two
        for home in task.inputs.homes[:4]:
            done = sum(
                FreeSlots(holder.free_in(self.now)).whole_tasks(
                    until, self._timing(bucket, holder).interval
                )
                for holder in self.state.places.get(home, ())
                if holder in self.snapshot.speeds
                and self._may_run(bucket, holder)
                and self._loading(bucket, holder) is None
            )
            if done >= len(bucket.tasks_at[home]):
                return True
        return False

    # Learning and loading

    def _awaits_trials(self, bucket: SizeBucket, timing: Timing) -> bool:
        """Whether to wait a moment rather than guess which of several new kinds belongs here."""
        job = bucket.task_set.job
        return (
            not timing.is_measured
            and self._age_of(job) < PATIENCE
            and len(self.snapshot.demands[bucket].cost) > 1
            and bool(bucket.kind.signature.functions)
            and len({other.kind for other in self.snapshot.buckets[job] if other.ready}) > 1
        )

    def _loading(self, bucket: SizeBucket, worker: WorkerModel) -> float | None:
        """Seconds of setup that `worker` would pay first; None if it has loaded already."""
        if not bucket.kind.setups or self.state.has_loaded(bucket.kind, worker):
            return None
        return setup_seconds(self.state, bucket.kind, worker.hardware) or 0.0

    def _worth_loading(self, bucket: SizeBucket, worker: WorkerModel, finish: float) -> bool:
        snapshot, state = self.snapshot, self.state
        setup = setup_seconds(state, bucket.kind, worker.hardware)
        if worker.pool == "cpu" and setup is None:
            # Its cost is unknown, so risk it on a few workers only.
            cpus = sum(len(group.workers) for group in snapshot.everyone if group.pool == "cpu")
            return not state.slots["gpu"] or state.cpu_copies(bucket.kind) < max(4, cpus // 8)
        plan = snapshot.plan(bucket.task_set.job)
        loaded = {group.pool for group in snapshot.groups(bucket, loaded=True)}
        if worker.pool == "cpu" and "gpu" not in loaded and plan.share(bucket, "gpu") >= 1:
            return False  # until a GPU has it, every CPU would seem to be needed
        return snapshot.is_in_time(
            bucket, 0.0, self.age + finish + REPAY * (setup or 0.0), math.inf
        )
