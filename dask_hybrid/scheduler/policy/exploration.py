"""Tasks sent where the plan would not send them, to learn or to check a duration."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from dask_hybrid.core.durations.curves import Hardware, Signature
from dask_hybrid.scheduler.policy.job_queue import urgency
from dask_hybrid.scheduler.policy.placement import Reason
from dask_hybrid.scheduler.policy.snapshot import PlanningSnapshot, WorkerGroup
from dask_hybrid.scheduler.policy.tasks import SizeBucket, Task
from dask_hybrid.scheduler.policy.workers import WorkerModel

# The part of the cluster's time that probes may cost: for a device that has been faster than it
# now seems, and for one that never was.
BUDGET_AFTER_DRIFT, BUDGET_AT_REST = 0.02, 0.005


class Explorer:
    def __init__(self) -> None:
        self._running: dict[Task, tuple[Signature, int, Hardware]] = {}
        self._probed_at = 0.0  # on the busy clock

    def due(
        self, snapshot: PlanningSnapshot
    ) -> Iterator[tuple[SizeBucket, list[WorkerModel], Reason]]:
        """Each bucket that should have a task run on one of some workers, GPUs first."""
        if len(snapshot.everyone) < 2 or not snapshot.jobs:
            return
        top = urgency(snapshot.jobs[0].ready_buckets) if snapshot.state.has_priorities else 0
        for job in snapshot.jobs:
            for bucket in snapshot.buckets[job]:
                if (
                    not bucket.kind.signature.functions
                    or len(groups := snapshot.groups(bucket)) < 2
                ):
                    continue
                for group in sorted(groups, key=lambda group: group.pool != "gpu"):
                    task = bucket.first() if bucket.ready else None
                    if (
                        task
                        and task.priority[0] <= top
                        and (due := self._due(snapshot, bucket, group))
                    ):
                        yield bucket, *due

    def _due(
        self, snapshot: PlanningSnapshot, bucket: SizeBucket, group: WorkerGroup
    ) -> tuple[list[WorkerModel], Reason] | None:
        hardware, pace = group.speed.hardware, group.speed.pace
        signature, task_set, state = bucket.kind.signature, bucket.task_set, snapshot.state
        what = signature, bucket.size, hardware
        if what in self._running.values() or (pace == 1 and what in snapshot.timings.elapsed):
            return None
        timing = snapshot.timings.of(bucket, group.speed)
        seconds, horizon = timing.slot, snapshot.finish(task_set.job)
        curve = state.durations.find(signature, hardware)
        if not timing.is_measured:
            early = 2 * task_set.left >= task_set.total or 2 * seconds <= horizon
            if not early or (hardware.pool == "cpu" and self._gpus_suffice(snapshot, bucket)):
                return None
            return group.workers, Reason.TRIAL
        if 2 * task_set.job.left < task_set.job.total and 4 * seconds > horizon:
            return None
        assert curve is not None
        point = curve.points.get(bucket.size)
        if point is None:
            return None
        warmed = [worker for worker in group.workers if signature in worker.warmed]
        if point.warm and 2 * point.warm[-1] + 0.01 < point.seconds * min(pace, 1):
            return warmed, Reason.TRIAL  # it may have recovered
        slots = state.slots[hardware.pool]
        cost = seconds / slots + max(0.0, seconds - horizon)
        # A GPU's first calls include compilation, so they are checked as soon as that is cheap.
        unsure = hardware.pool == "gpu" and not point.warm
        has_time = 2 * snapshot.overall.split.load["gpu"] < slots * horizon
        if unsure and (has_time or cost <= BUDGET_AFTER_DRIFT * horizon):
            return warmed, Reason.TRIAL
        drifted = unsure or point.seconds * pace > 2 * point.best
        sampled_at = point.at if pace == 1 else max(worker.sampled_at for worker in group.workers)
        saved_up = state.clock - max(sampled_at, self._probed_at)
        if saved_up * (BUDGET_AFTER_DRIFT if drifted else BUDGET_AT_REST) < cost:
            return None
        return [w for w in warmed or group.workers if pace == 1 or not w.running], Reason.PROBE

    @staticmethod
    def _gpus_suffice(snapshot: PlanningSnapshot, bucket: SizeBucket) -> bool:
        """Whether idle GPUs can take all of a bucket that has not yet run often."""
        gpus = [group for group in snapshot.groups(bucket) if group.pool == "gpu"]
        free = (
            w
            for group in gpus
            for w in group.workers
            for _ in range(w.threads - w.tasks - w.others)
        )
        curves = snapshot.state.durations.curves.get(bucket.kind.signature, {})
        is_new = sum(curve.tasks for curve in curves.values()) < 3
        return is_new and len(list(islice(free, bucket.ready))) == bucket.ready

    def began(self, task: Task, worker: WorkerModel, reason: Reason, clock: float) -> None:
        assert task.bucket is not None
        self._running[task] = task.bucket.kind.signature, task.bucket.size, worker.hardware
        if reason is Reason.PROBE:
            self._probed_at = clock

    def ended(self, task: Task) -> bool:
        """Whether it was an experiment."""
        return self._running.pop(task, None) is not None
