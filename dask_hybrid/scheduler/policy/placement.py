"""Which ready task, if any, a worker should take. `core` asks in each round of dispatch.

The fastest device for a task takes the one with the longest path after it. A slower one takes a
task only if nothing would have to wait for it. `Prober` makes the exceptions, in order to learn.

A figure beside a rule is how much longer a workload of the simulator takes without it.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Container, Hashable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from dask_hybrid.core.durations import Hardware, Signature
from dask_hybrid.scheduler.policy.cluster import Timing, WorkerModel, remaining, setup_seconds
from dask_hybrid.scheduler.policy.plan import (
    CAUTION,
    PlanningSnapshot,
    WorkerGroup,
    chunk_rates,
    quotas,
)
from dask_hybrid.scheduler.policy.work import HANDOVER, Backpressure, Job, SizeBucket, Task

PATIENCE = 0.1  # seconds that a new job's first measurements are worth waiting for
RISK = 0.1  # the part of a job's time that a first measurement may cost
BUDGET = 0.02  # the part of the cluster's time that checking old measurements may cost
RECURRING = 8  # tasks in a row that fill most of their job, and are worth a first measurement


class Reason(Enum):
    """Why a task went to a worker."""

    def __str__(self) -> str:
        return self.value

    TRIAL = "to measure it on this device"
    PROBE = "to check that its duration on this device still holds"
    BACKUP = "its first attempt, on the other pool, was overdue, and it has no side effects"
    CRITICAL = "a long path waits for it, and a slower device would have held that up"
    PLANNED = "the plan gives its kind to this pool"
    SHARED = "the plan shares its kind between the pools, so that they finish together"
    GUESSED = "the slot was free, and the first measurement on this device had not come in"
    SPARE = "the slot had no planned work, and nothing would have to wait for it there"
    FEEDS = "the task that reads its result will run here, which saves moving that"
    MOVED = "its data is read round after round, and suits this worker better"
    LOCAL = "it only slices or joins its input, or has little of it, and that is here"


class Choice(NamedTuple):
    task: Task
    reason: Reason
    timing: Timing
    transfer: float = 0.0  # until its inputs will have come
    source: str | None = None  # the worker that its main input comes from
    loading: float | None = None
    urgency: float = 0.0  # the path from its sending to the job's end, where that matters
    consumer: Task | None = None  # the task for whose sake it runs there


class Chooser:
    """Decides for one round of dispatch. `weighed` counts the tasks that it has looked at."""

    def __init__(self, snapshot: PlanningSnapshot, backpressure: Backpressure, now: float) -> None:
        self.snapshot = snapshot
        self.state = snapshot.state
        self.backpressure = backpressure
        self.now = now
        self.age = now - snapshot.at
        self.weighed = 0
        self._quotas: dict[SizeBucket, dict[str, int]] = {}
        self._homed = [bucket for bucket in snapshot.demands if bucket.tasks_at]

    def choose(self, worker: WorkerModel, wait: float) -> Choice | None:
        """The best task of the first job that has planned work for `worker`, or else a spare one.

        The worker could start it in `wait` seconds.
        """
        choices: list[Choice] = []
        for job in self.snapshot.jobs:
            ready = (bucket for bucket in self.snapshot.buckets[job] if bucket.ready)
            offers = filter(None, (self._offer(bucket, worker, wait) for bucket in ready))
            if (best := min(offers, key=self._rank, default=None)) is not None:
                choices.append(best)
                if best.reason is not Reason.SPARE:
                    break
        best = min(choices, key=lambda choice: self._rank(choice)[:2], default=None)
        return None if best is None or self._keeps_slot_free(worker, wait, best) else best

    def _rank(self, choice: Choice) -> tuple[object, ...]:
        task, reason = choice.task, choice.reason
        assert task.bucket is not None
        # Work that both pools share goes last, where it can even out their finish (affinity, 15%).
        slowdown = choice.timing.interval / self.snapshot.fastest(task.bucket).interval
        lateness = slowdown * (reason in (Reason.SHARED, Reason.GUESSED))
        is_spare, is_backup = reason is Reason.SPARE, reason is Reason.BACKUP
        return task.priority[0], is_spare, -choice.urgency, is_backup, lateness, task.priority

    def likeness(self, worker: WorkerModel) -> Hashable:
        """Equal for workers that differ only in when they are free."""
        has_inputs = any(
            worker.address in bucket.tasks_at or worker.node in bucket.tasks_at
            for bucket in self._homed
        )
        if has_inputs or any(t.tail or t.suspect for t in worker.running):
            return worker
        state, snapshot = self.state, self.snapshot
        rights = [(state.allows(k, worker), state.has_loaded(k, worker)) for k in snapshot.choosy]
        return snapshot.speeds[worker], worker.idle, *rights

    def candidates(self, bucket: SizeBucket, worker: WorkerModel) -> Sequence[Task]:
        """The tasks to choose from, most urgent first. Those whose input is near are preferred."""
        near = bucket.tasks_at.get(worker.address) or bucket.tasks_at.get(worker.node)
        return near if near and near[0].priority[0] <= bucket.first().priority[0] else bucket.tasks

    def price(self, task: Task, worker: WorkerModel, reason: Reason = Reason.PLANNED) -> Choice:
        """What it would take to run `task` on `worker`."""
        state, inputs, kind = self.state, task.inputs, task.kind
        assert task.bucket is not None
        transfer = state.transfer(task, worker) if inputs.homes else 0.0
        source = loading = None
        if inputs.homes and not worker.has_input_of(task):
            source = inputs.homes[0]
            download = inputs.own_bytes / state.link_rate if inputs.place == "device" else 0.0
            transfer += download + worker.link_wait(source, self.now)
        if kind.setups and not state.has_loaded(kind, worker):
            loading = setup_seconds(state, kind, worker.hardware) or 0.0
        return Choice(task, reason, self._timing(task.bucket, worker), transfer, source, loading)

    # One bucket's offer

    def _offer(self, bucket: SizeBucket, worker: WorkerModel, wait: float) -> Choice | None:
        self.weighed += 1
        if not self._may_run(bucket, worker):
            return None
        tasks = self.candidates(bucket, worker)
        if self.backpressure.is_full(tasks[0], self.state.width):
            tasks = [bucket.first_for_dask()]
        choice = self.price(tasks[0], worker)
        task, timing = choice.task, choice.timing
        if self._runs_ahead(task, worker) or self._awaits_measurements(bucket, timing):
            return None
        finish = max(wait, choice.transfer + timing.copies) + (choice.loading or 0.0) + timing.slot
        if choice.loading is not None and not self._worth_loading(bucket, worker, finish):
            return None
        if choice.source and self._better_at_home(task, worker, choice.transfer, finish):
            return None
        if (consumer := self._tied_consumer(task, timing)) is not None:
            return self._as_producer(choice, consumer, worker, finish)
        if not self._is_in_time(bucket, task.tail, timing, finish):
            if (later := self._first_in_time(bucket, tasks, timing, finish)) is None:
                return None
            task, choice = later, self.price(later, worker)
        if (reason := self._reason(task, worker, timing, finish)) is None:
            return None
        urgency = task.tail + self.snapshot.fastest(bucket).slot if task.tail else 0.0
        return choice._replace(reason=reason, urgency=urgency)

    def _timing(self, bucket: SizeBucket, worker: WorkerModel) -> Timing:
        return self.snapshot.timings.of(bucket, self.snapshot.speeds[worker])

    def _age_of(self, job: Job) -> float:
        return 0.0 if job.planned_at is None else self.now - job.planned_at

    def _may_run(self, bucket: SizeBucket, worker: WorkerModel) -> bool:
        speed = self.snapshot.speeds[worker]
        is_able = any(group.speed == speed for group in self.snapshot.groups(bucket))
        return is_able and self.state.allows(bucket.kind, worker)

    def _awaits_measurements(self, bucket: SizeBucket, timing: Timing) -> bool:
        """Whether a guess is too little ground for taking a task of `bucket`."""
        snapshot, job = self.snapshot, bucket.task_set.job
        if timing.is_measured or not bucket.kind.signature.functions:
            return False
        if timing.network > timing.slot and snapshot.is_slower(bucket, timing):
            return True  # for a long transfer (a round over persisted chunks, 65%)
        # For saying which of several new kinds belongs here (affinity, 15%).
        return (
            self._age_of(job) < PATIENCE
            and len(snapshot.demands[bucket].cost) > 1
            and len({other.kind.signature for other in snapshot.buckets[job] if other.ready}) > 1
        )

    def _worth_loading(self, bucket: SizeBucket, worker: WorkerModel, finish: float) -> bool:
        """Whether a further worker would have work for half as long as its setup takes."""
        snapshot, state = self.snapshot, self.state
        setup = setup_seconds(state, bucket.kind, worker.hardware)
        if worker.pool == "cpu" and setup is None:
            # Its cost is unknown, so risk it on a few workers only.
            cpus = sum(len(group.workers) for group in snapshot.everyone if group.pool == "cpu")
            return not state.slots["gpu"] or state.cpu_copies(bucket.kind) < max(4, cpus // 8)
        for_gpus = snapshot.unsent(snapshot.plan(bucket.task_set.job), bucket, "gpu")
        loaded = {group.pool for group in snapshot.groups(bucket, loaded=True)}
        if worker.pool == "cpu" and "gpu" not in loaded and for_gpus >= 1:
            return False  # until a GPU has it, every CPU would seem to be needed
        return snapshot.is_in_time(bucket, 0.0, self.age + finish + (setup or 0.0) / 2, math.inf)

    # Deadlines

    def _is_in_time(self, bucket: SizeBucket, tail: float, timing: Timing, finish: float) -> bool:
        """Whether a task that ends in `finish` seconds, at `timing`, keeps nothing waiting."""
        if not self.snapshot.is_slower(bucket, timing):
            return True
        self.weighed += 1
        end = self.age + finish
        if tail:  # its result must go back to the faster pool (stencil, 56%)
            doubt = 0.0 if timing.is_measured else (CAUTION - 1) * timing.slot
            end += doubt + self.snapshot.timings.way_back(bucket)
        return self.snapshot.is_in_time(bucket, tail, end, timing.interval)

    def _first_in_time(
        self, bucket: SizeBucket, tasks: Sequence[Task], timing: Timing, finish: float
    ) -> Task | None:
        """The most urgent task that nothing would wait for (layered-3, 6%)."""

        def is_in_time(task: Task) -> bool:
            return self._is_in_time(bucket, task.tail, timing, finish)

        last = _least_urgent(tasks)
        if tasks[last].tail == tasks[0].tail or not is_in_time(tasks[last]):
            return None
        return tasks[bisect_left(tasks, True, hi=last, key=is_in_time)]

    def _reason(
        self, task: Task, worker: WorkerModel, timing: Timing, finish: float
    ) -> Reason | None:
        """Why `worker` should run a task that it would end in time, or None if it should not."""
        bucket, pool, plan = task.bucket, worker.pool, self.snapshot.plan(task.job)
        assert bucket is not None
        if task.rival:
            return Reason.BACKUP if self._may_overtake(task.rival, finish) else None
        if task.tail and self._only_here_in_time(task, timing):
            return Reason.CRITICAL  # long-chain, 66%
        if self.snapshot.unsent(plan, bucket, pool) > 0:
            if not timing.is_measured:
                return Reason.GUESSED
            other = "cpu" if pool == "gpu" else "gpu"
            return Reason.SHARED if (bucket, other) in plan.share else Reason.PLANNED
        # Work meant for this pool may be about to become ready (chain, 27%). Waiting as long as
        # this task would take at most doubles the loss, whichever was right.
        waited = min(self.now - worker.planned_until, self._age_of(task.job))
        expects_work = any(
            other.task_set.waiting and self.snapshot.unsent(plan, other, pool) >= 1
            for other in self.snapshot.buckets[task.job]
            if other.task_set is not task.task_set
        )
        return None if waited < timing.slot and expects_work else Reason.SPARE

    def _may_overtake(self, trial: Task, finish: float) -> bool:
        if trial.bucket is None or trial.worker not in self.snapshot.speeds:
            return True
        is_known = self._timing(trial.bucket, trial.worker).is_measured
        return not is_known or finish < remaining(trial.expected, self.now - trial.start)

    def _only_here_in_time(self, task: Task, timing: Timing) -> bool:
        """Whether there are slower workers, and each of them would hold up what follows `task`."""
        bucket, snapshot = task.bucket, self.snapshot
        assert bucket is not None
        if snapshot.is_slower(bucket, timing):
            return False
        others = [(g, snapshot.timings.of(bucket, g.speed)) for g in snapshot.groups(bucket)]
        slower = [
            (theirs, max(group.capacity.free_in[0] - self.age, 0) + theirs.latency)
            for group, theirs in others
            if snapshot.is_slower(bucket, theirs)
        ]
        return bool(slower) and not any(self._is_in_time(bucket, task.tail, *s) for s in slower)

    def _keeps_slot_free(self, worker: WorkerModel, wait: float, choice: Choice) -> bool:
        """Whether `worker` should queue nothing behind what it runs."""
        if worker.idle:
            return False
        # A queue grows with the evidence, as a first measurement may be far too low.
        curve = self.state.durations.find(choice.task.kind.signature, worker.hardware)
        if curve and len(worker.queued) > curve.tasks + 1:
            return True
        # The successor of a task on the critical path must find the slot free (long-chain, 21%).
        finish = self.snapshot.finish(choice.task.job) - self.age
        return not worker.may_queue(choice.task) or any(
            task.tail > choice.urgency and wait + choice.timing.slot + task.tail > finish
            for task in worker.running
            if task.job is choice.task.job
        )

    # Data

    def _runs_ahead(self, task: Task, worker: WorkerModel) -> bool:
        """Whether `task` is a producer that should wait, to spare memory."""
        backpressure, width = self.backpressure, self.state.width
        is_first = task.feeds and task.task_set.produced.output is None
        if is_first and task.task_set.sent and worker.running and not worker.idle:
            return True  # none like it has shown how large its result is
        if task.rival or not backpressure.is_full(task, width):
            return False
        if not worker.idle:
            return True
        # It waits only behind a task that does not wait itself, so the job always goes on.
        buckets = self.snapshot.buckets[task.job]
        return any(
            other.priority < task.priority
            or (other.inputs.consumes and not backpressure.is_full(other, width))
            for other in (bucket.first() for bucket in buckets if bucket.ready)
            if other.bucket is not task.bucket and not other.rival
        ) and not backpressure.is_awaited(task)

    def _better_at_home(
        self, task: Task, worker: WorkerModel, transfer: float, finish: float
    ) -> bool:
        """Whether the workers that have the task's input would get through their backlog sooner.

        Without it, a round over persisted chunks takes half as long again.
        """
        bucket = task.bucket
        if bucket is None or self._has_idled(worker, task, transfer):
            return False
        until = finish + transfer / 2  # a transfer is the less certain of the two
        for home in task.inputs.homes[:4]:
            done = sum(
                max(until - free, 0.0) // self._timing(bucket, holder).interval
                for holder in self.state.places.get(home, ())
                if holder in self.snapshot.speeds
                and self._may_run(bucket, holder)
                and self.state.has_loaded(bucket.kind, holder)
                for free in holder.free_in(self.now)
            )
            if done >= len(bucket.tasks_at[home]):
                return True
        return False

    def _has_idled(self, worker: WorkerModel, task: Task, transfer: float) -> bool:
        """Whether it has waited so long that whoever should run `task` is evidently busy."""
        idled = min(self.now - worker.progress_at, self._age_of(task.job))
        return worker.idle and idled > 2 * transfer + PATIENCE / 2

    def _tied_consumer(self, task: Task, timing: Timing) -> Task | None:
        """The hybrid task that reads a plain one's result, if that is cheaper to make than move."""
        reader = task.node.consumer if task.node else None
        consumer = reader.task if reader else None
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
        """Read a chunk only where its consumer should run (stream, 25%)."""
        snapshot, task = self.snapshot, choice.task
        waiting = (b for b in consumer.task_set.buckets.values() if b.place in (None, "device"))
        bucket = next((b for b in waiting if b in snapshot.plan(task.job).demands), None)
        readers = snapshot.groups(task.bucket) if task.bucket else []
        if bucket is None or not all(group in readers for group in snapshot.groups(bucket)):
            return choice._replace(urgency=task.tail)
        if not self._may_run(bucket, worker):
            return None
        timing, homes = self._timing(bucket, worker), consumer.task_set.homes
        holders = (self.state.workers.get(home) for home in homes)
        # One chunk is enough to measure with.
        has_enough = not timing.is_measured and any(w and w.pool == worker.pool for w in holders)
        if has_enough and task.feeds and snapshot.is_slower(bucket, timing):
            return None
        latest = self.state.durations.latest(consumer.kind.signature)
        has_gpu = "gpu" in snapshot.estimates(bucket)
        is_state = not consumer.feeds and latest is not None and 2 * latest.output >= bucket.nbytes
        if not (task.feeds or timing.is_measured) and worker.pool == "cpu" and has_gpu:
            is_needed = homes[worker.address] < self._quota(bucket, worker)
            wanted = is_needed or not has_enough  # speedup 100, 60%
        elif snapshot.is_slower(bucket, timing) and not snapshot.fastest(bucket).is_measured:
            wanted = False  # the first measurement will soon say (stencil, 17%)
        elif task.feeds and not is_state:
            wanted = self._is_in_time(bucket, consumer.tail, timing, finish + timing.latency)
        else:  # it or its successor is persisted, so later reads count for more than the first
            wanted = homes[worker.address] < self._quota(bucket, worker)
        is_overdue = self._has_idled(worker, task, snapshot.timings.way_back(task.bucket or bucket))
        if not (wanted or (is_overdue and not (task.feeds and timing.is_measured))):
            return None
        # It ranks just behind its consumer, so that what has been read is used first.
        urgency = consumer.tail and consumer.tail + HANDOVER / 2
        return choice._replace(reason=Reason.FEEDS, urgency=urgency, consumer=consumer)

    def _quota(self, bucket: SizeBucket, worker: WorkerModel) -> int:
        if bucket not in self._quotas:
            workers, total = self.state.workers, bucket.task_set.total
            rates = chunk_rates(self.state, {bucket.kind: 1}, bucket.nbytes)
            gpus = {at: rate for at, rate in rates.items() if workers[at].pool == "gpu"}
            # Cores that are not measured get a share only if the GPU workers lack the memory.
            have_room = sum(rate.most for rate in gpus.values()) >= total
            is_guess = not self.snapshot.estimates(bucket).get("cpu")
            self._quotas[bucket] = quotas(gpus if is_guess and have_room else rates, total)
        return self._quotas[bucket].get(worker.address, 0)


def _least_urgent(tasks: Sequence[Task]) -> int:
    """The position of the last task that has the first one's priority from the user."""
    if (first := tasks[0].priority[0]) == tasks[-1].priority[0]:
        return len(tasks) - 1
    return bisect_left(tasks, True, key=lambda task: task.priority[0] > first) - 1


class Prober:
    """Sends tasks where the plan would not, to learn a duration or to check one."""

    def __init__(self) -> None:
        self.running: dict[Task, tuple[Signature, int, Hardware]] = {}
        self._probed_at = 0.0  # on the busy clock

    def choices(
        self, chooser: Chooser, hungry: Container[WorkerModel]
    ) -> Iterator[tuple[Choice, WorkerModel]]:
        """At most one at a time for each kind and class of worker, GPUs first."""
        snapshot, top = chooser.snapshot, chooser.state.urgency
        for bucket in snapshot.demands:
            if not bucket.kind.signature.functions or len(groups := snapshot.groups(bucket)) < 2:
                continue
            for group in sorted(groups, key=lambda group: group.pool != "gpu"):
                what = bucket.kind.signature, bucket.size, group.speed.hardware
                is_running = group.speed.pace == 1 and what in snapshot.timings.elapsed
                is_next = bucket.ready and bucket.first().priority[0] <= top
                if is_running or not is_next or what in self.running.values():
                    continue
                if found := self._choice(chooser, bucket, group, hungry):
                    self.running[found[0].task] = what
                    if found[0].reason is Reason.PROBE:
                        self._probed_at = chooser.state.clock
                    yield found

    def _choice(
        self,
        chooser: Chooser,
        bucket: SizeBucket,
        group: WorkerGroup,
        hungry: Container[WorkerModel],
    ) -> tuple[Choice, WorkerModel] | None:
        snapshot = chooser.snapshot
        if not (willing := [worker for worker in group.workers if worker.idle or worker in hungry]):
            return None
        # A worker that has run the kind before will not spend the time on compiling.
        warmed = [worker for worker in willing if bucket.kind.signature in worker.warmed]
        worker = min((warmed or willing)[:8], key=lambda worker: worker.wait(chooser.now))
        timing = snapshot.timings.of(bucket, group.speed)
        tasks, is_slower = chooser.candidates(bucket, worker), snapshot.is_slower(bucket, timing)
        task = tasks[_least_urgent(tasks) if is_slower and tasks[0].tail else 0]
        if timing.is_measured:
            reason = self._why_check(chooser, task, timing, worker)
        else:
            reason = Reason.TRIAL if not is_slower or _can_risk(chooser, task, timing) else None
        if reason is None or not worker.may_queue(task):
            return None
        choice = chooser.price(task, worker, reason)
        is_new = not any(snapshot.estimates(bucket).values())
        if choice.source and is_new and task.task_set.homes[worker.address]:
            return None  # a chunk is being read there, and this one serves its own worker's trial
        is_near = choice.transfer <= max(PATIENCE, snapshot.finish(task.job) / 2)
        is_able = chooser.state.allows(task.kind, worker) and not choice.loading
        return (choice, worker) if is_near and is_able else None

    def _why_check(
        self, chooser: Chooser, task: Task, timing: Timing, worker: WorkerModel
    ) -> Reason | None:
        """Why to measure a duration again, if that is due."""
        snapshot, state, pace = chooser.snapshot, chooser.state, worker.pace
        curve = state.durations.find(task.kind.signature, worker.hardware)
        point = curve.points.get(task.bucket.size) if curve and task.bucket else None
        if point is None or (pace != 1 and worker.running):
            return None
        if point.warm and 2 * point.warm[-1] + 0.01 < point.seconds * min(pace, 1):
            return Reason.TRIAL  # it may have recovered
        slots, finish = state.slots[worker.pool], snapshot.finish(task.job)
        waste = timing.slot / slots
        delay = max(0.0, timing.latency + task.tail - finish)
        if delay and state.may_repeat(task):
            delay = 0.0
        saved_up = state.clock - max(point.at if pace == 1 else worker.sampled_at, self._probed_at)
        # A GPU's first call may have been compiling. Finding out may cost as much time as has been
        # spent without knowing, which at most doubles the loss, whichever was true.
        is_unsure = worker.pool == "gpu" and not point.warm
        if is_unsure and delay <= saved_up:
            is_idle = 2 * snapshot.overall.load["gpu"] < slots * finish
            if is_idle or waste <= BUDGET * finish:
                return Reason.TRIAL
        # A device that has never been faster is checked less often (affinity, 4%).
        budget = BUDGET if point.seconds * pace > 2 * point.best else BUDGET / 4
        return Reason.PROBE if waste + delay <= budget * saved_up else None


def _can_risk(chooser: Chooser, task: Task, timing: Timing) -> bool:
    """Whether a first measurement on a device that seems slower is worth what it may cost."""
    snapshot, state, bucket, task_set = chooser.snapshot, chooser.state, task.bucket, task.task_set
    assert bucket is not None
    if (not task.tail and bucket.ready > 1) or state.may_repeat(task):
        return True
    finish = snapshot.finish(task.job)
    feared = chooser.age + CAUTION * timing.latency - RISK * finish
    if snapshot.is_in_time(bucket, task.tail, feared, timing.interval):
        return True
    # A kind on the critical path never has slack, but every later task gains from the answer.
    is_uniform = all(other.kind == task.kind for other in snapshot.buckets[task.job])
    if is_uniform and timing.latency <= RISK * finish:
        return True  # wavefront, 19%
    curves = state.durations.curves.get(task.kind.signature, {}).values()
    whole = chooser.now - task.job.arrived + finish
    fills_job = task_set.total * snapshot.fastest(bucket).slot > 2 / 3 * whole
    # The first of many is often ready alone, which proves nothing.
    is_serial = task_set.is_serial and (task_set.left < task_set.total or task_set.total == 1)
    if curves and is_serial and fills_job:
        return sum(curve.tasks for curve in curves) + task_set.left >= RECURRING
    return CAUTION * timing.latency <= BUDGET * sum(curve.busy_seconds for curve in curves)
