"""Tasks sent where the plan would not send them, to learn or to check a duration."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from dask_hybrid.scheduling.choice import Reason
from dask_hybrid.scheduling.durations import Hardware, Model
from dask_hybrid.scheduling.outlook import Crew, Outlook
from dask_hybrid.scheduling.queue import urgency
from dask_hybrid.scheduling.work import Lot, Task
from dask_hybrid.scheduling.workers import Worker

# The part of the cluster's time that probes may cost: for a device that has been faster than it
# now seems, and for one that never was.
BUDGET_AFTER_DRIFT, BUDGET_AT_REST = 0.02, 0.005


class Experiments:
    def __init__(self) -> None:
        self._running: dict[Task, tuple[Model, int, Hardware]] = {}
        self._probed_at = 0.0  # on the busy clock

    def due(self, outlook: Outlook) -> Iterator[tuple[Lot, list[Worker], Reason]]:
        """Each lot that should have a task run on one of some workers, GPUs first."""
        if len(outlook.everyone) < 2 or not outlook.jobs:
            return
        top = urgency(outlook.jobs[0])
        for job in outlook.jobs:
            for lot in outlook.lots[job]:
                if not lot.kind.model.functions or len(crews := outlook.crews(lot)) < 2:
                    continue
                for crew in sorted(crews, key=lambda crew: crew.group.hardware.pool != "gpu"):
                    task = lot.peek()
                    if task and task.priority[0] <= top and (due := self._due(outlook, lot, crew)):
                        yield lot, *due

    def _due(self, outlook: Outlook, lot: Lot, crew: Crew) -> tuple[list[Worker], Reason] | None:
        hardware, pace = crew.group
        model, batch, cluster = lot.kind.model, lot.batch, outlook.cluster
        what = model, lot.size, hardware
        if what in self._running.values() or (pace == 1 and what in outlook.elapsed):
            return None
        seconds = outlook.seconds(lot, crew.group)
        horizon = outlook.plan(batch.job).split.horizon
        curve = cluster.durations.find(model, hardware)
        if not outlook.is_measured(lot, hardware):
            early = 2 * batch.left >= batch.total or 2 * seconds <= horizon
            if not early or (hardware.pool == "cpu" and self._gpus_suffice(outlook, lot)):
                return None
            return crew.workers, Reason.TRIAL
        if 2 * batch.job.left < batch.job.total and 4 * seconds > horizon:
            return None
        assert curve is not None
        point = curve.points.get(lot.size)
        if point is None:
            return None
        warmed = [worker for worker in crew.workers if model in worker.warmed]
        if point.warm and 2 * point.warm[-1] + 0.01 < point.seconds * min(pace, 1):
            return warmed, Reason.TRIAL  # it may have recovered
        slots = cluster.slots[hardware.pool]
        cost = seconds / slots + max(0.0, seconds - horizon)
        # A GPU's first calls include compilation, so they are checked as soon as that is cheap.
        unsure = hardware.pool == "gpu" and not point.warm
        has_time = 2 * outlook.overall.split.load["gpu"] < slots * horizon
        if unsure and (has_time or cost <= BUDGET_AFTER_DRIFT * horizon):
            return warmed, Reason.TRIAL
        drifted = unsure or point.seconds * pace > 2 * point.best
        sampled_at = point.at if pace == 1 else max(worker.sampled_at for worker in crew.workers)
        saved_up = cluster.clock - max(sampled_at, self._probed_at)
        if saved_up * (BUDGET_AFTER_DRIFT if drifted else BUDGET_AT_REST) < cost:
            return None
        return [w for w in warmed or crew.workers if pace == 1 or not w.running], Reason.PROBE

    @staticmethod
    def _gpus_suffice(outlook: Outlook, lot: Lot) -> bool:
        """Whether idle GPUs can take all of a lot that has not yet run often."""
        gpus = [crew for crew in outlook.crews(lot) if crew.group.hardware.pool == "gpu"]
        free = (
            w for crew in gpus for w in crew.workers for _ in range(w.threads - w.tasks - w.others)
        )
        curves = outlook.cluster.durations.models.get(lot.kind.model, {})
        is_new = sum(curve.tasks for curve in curves.values()) < 3
        return is_new and len(list(islice(free, lot.ready))) == lot.ready

    def began(self, task: Task, worker: Worker, reason: Reason, clock: float) -> None:
        assert task.lot is not None
        self._running[task] = task.lot.kind.model, task.lot.size, worker.hardware
        if reason is Reason.PROBE:
            self._probed_at = clock

    def ended(self, task: Task) -> bool:
        """Whether it was an experiment."""
        return self._running.pop(task, None) is not None
