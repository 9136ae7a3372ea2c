"""Holds managed tasks back, and lets each through to the worker that the policy chose.

A task with a restriction skips Dask's queue and goes to a worker at once. So managed tasks ask for
a resource that nobody has, wait in ``no-worker``, and get their real restrictions only on release.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import count, islice, takewhile
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Status
from distributed.metrics import monotonic as dask_monotonic

from dask_hybrid.devices.metadata import TOPIC
from dask_hybrid.durations.curves import Durations
from dask_hybrid.scheduler.analysis import TaskRecord
from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.core import Policy
from dask_hybrid.scheduler.policy.job_queue import JobQueue
from dask_hybrid.scheduler.policy.tasks import Task, TaskSet
from dask_hybrid.scheduler.policy.workers import WorkerModel
from dask_hybrid.scheduler.prefetch import FilePrefetcher
from dask_hybrid.scheduler.restrictions import Restriction, restore

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState

HOLD = {"held-by-dask-hybrid": 1.0}
PORTABLE = 64 * 1024  # bytes of input that are not worth keeping a task near
# On a worker, managed tasks run in the order sent, after any that Dask placed there: those
# usually free memory, and would otherwise starve behind a queue that is always topped up.
LAST_GENERATION = 2**31


class Gate:
    def __init__(
        self, scheduler: Scheduler, queue: JobQueue, durations: Durations, wake: Callable[[], None]
    ) -> None:
        self.scheduler = scheduler
        window = Backpressure(self._awaits)
        self.policy = Policy(
            queue, durations, permits=self._permits, transfer=self._transfer, window=window
        )
        self.copies = FilePrefetcher(scheduler, self.policy.state, wake)
        self.records: dict[Key, TaskRecord] = {}
        self.allowed: dict[Hashable, frozenset[str]] = {}  # by restriction; clear it when stale
        self._sent = count()

    def _permits(self, restriction: Hashable, worker: WorkerModel) -> bool:
        if restriction not in self.allowed:
            assert isinstance(restriction, Restriction)
            self.allowed[restriction] = restriction.addresses(self.scheduler)
        return worker.address in self.allowed[restriction]

    def _transfer(self, task: Task, worker: WorkerModel | None) -> float:
        scheduler = self.scheduler
        ts = scheduler.tasks[task.key]  # type: ignore[index]
        fetch = self.copies.transfer(task, worker)
        if worker is not None:
            return fetch + scheduler.get_comm_cost(ts, scheduler.workers[worker.address])
        # An input that many tasks share crosses once for all of them.
        shares = (dep.get_nbytes() / len(dep.waiters or (ts,)) for dep in ts.dependencies)
        return fetch + sum(shares) / scheduler.bandwidth

    def _awaits(self, key: Hashable, batch: TaskSet) -> bool:
        """Whether a consumer of `key` waits, perhaps through others, for a held task of `batch`."""
        stack = list(islice(self.scheduler.tasks[key].waiters or (), 4))  # type: ignore[index]
        for _ in range(64):
            if not stack:
                break
            ts = stack.pop()
            task = getattr(self.records.get(ts.key), "task", None)
            if task and task.batch is batch and task.worker is None:
                return True
            stack += islice(ts.waiting_on or (), 16)
        return False

    def follow(self, ts: TaskState, record: TaskRecord, state: str) -> None:
        """Bring the hold and the policy's books in line with a managed task's new state.

        A task that Dask already runs is left as it is until it leaves the worker: rewriting
        it would unbalance the worker's resources.
        """
        if state == "processing":
            if record.task and record.task.worker is None:
                self.drop(record, "released")  # another plugin let it through
        elif state in ("waiting", "no-worker"):
            if record.task is None:
                self._hold(ts, record)
            if state == "no-worker" and (task := record.task) and task.bucket is None:
                if not record.reads:
                    self._ready(ts, task)
                elif task not in self.copies.readers:
                    self.copies.add(task, record.reads, partial(self._ready, ts, task))
        else:
            self.drop(record, {"erred": "failed", "memory": "finished"}.get(state, "released"))
            if record.rewritten:
                restore(ts, record.saved)
                record.rewritten = False

    def drop(self, record: TaskRecord, outcome: str) -> None:
        if record.task is not None:
            task, record.task = record.task, None
            self.copies.remove(task)
            self.policy.remove(task, monotonic(), outcome)

    def _hold(self, ts: TaskState, record: TaskRecord) -> None:
        ts.resource_restrictions, ts.loose_restrictions = HOLD, False
        ts.worker_restrictions = ts.host_restrictions = None
        record.rewritten = True
        barrier = None if record.barrier is None else self.scheduler.tasks.get(record.barrier)
        assert record.job is not None and ts.priority is not None
        record.task = self.policy.add(
            ts.key,
            record.kind,
            record.job,
            ts.priority,
            height=record.height,
            feeds=bool(ts.dependents) and not ts.who_wants,
            barrier=barrier.key if barrier and barrier.state != "memory" else None,
        )

    def _ready(self, ts: TaskState, task: Task, homes: tuple[str, ...] = ()) -> None:
        if not ts.dependencies:
            self.policy.ready(task, homes=homes)
            return
        nbytes = ts.get_nbytes_deps()
        if nbytes > PORTABLE and not homes:
            own = max(ts.dependencies, key=lambda dep: dep.get_nbytes() / len(dep.waiters or (ts,)))
            homes = tuple(worker.address for worker in islice(own.who_has or (), 8))
        consumes = self.policy.window.consumed_by(dep.key for dep in ts.dependencies)
        self.policy.ready(task, nbytes, homes, consumes)

    def dispatch(self) -> None:
        """Release what the policy chooses. Never call this from inside a transition."""
        scheduler = self.scheduler
        self.copies.advance()
        placed = self.policy.dispatch(monotonic())
        borrowed: list[tuple[TaskState, Any, Any]] = []
        movable: dict[Hashable, bool] = {}
        for task, worker in placed:
            ts, kind = scheduler.tasks[task.key], task.batch.kind  # type: ignore[index]
            saved = self.records[ts.key].saved
            # Only allow_other_workers= leads to a worker that lacks the resources.
            supplied = saved and saved.is_supplied_by(scheduler.workers[worker.address])
            ts.resource_restrictions = dict(saved.resources) or None if saved and supplied else None
            ts.worker_restrictions = {worker.address}
            borrowed.append((ts, ts.priority, ts.annotations))
            ts.priority = task.priority[0], LAST_GENERATION, next(self._sent)
            if worker.pool == "gpu" and kind.model.functions:
                if kind not in movable:
                    movable[kind] = kind.pool is None and self.policy.state.can_run(kind, "cpu")
                hints = {"movable": movable[kind], "failing": self.policy.state.failing_in(kind)}
                own = ts.annotations or {}
                ts.annotations = {**own, TOPIC: own.get(TOPIC, {}) | hints}
        try:
            self._transition([ts for ts, _, _ in borrowed], "processing")
        finally:
            for ts, priority, notes in borrowed:
                ts.priority, ts.annotations = priority, notes
        for ts, _, _ in borrowed:
            if ts.state == "no-worker":  # its worker stopped running a moment ago
                self.drop(self.records[ts.key], "released")
                self.follow(ts, self.records[ts.key], ts.state)

    def postpone_timeouts(self) -> None:
        """Keep ``no-workers-timeout`` from failing tasks that wait only for their turn."""
        scheduler, cluster = self.scheduler, self.policy.state
        if not scheduler.no_workers_timeout:
            return
        now, waiting = dask_monotonic(), scheduler.unrunnable
        # Dask looks at them in order, so those at the front are the ones in danger.
        limit = now - max(scheduler.no_workers_timeout / 2 - 0.5, 0)
        runnable: dict[Hashable, bool] = {}
        for ts in list(islice(takewhile(lambda ts: waiting[ts] < limit, waiting), 20_000)):
            if (record := self.records.get(ts.key)) and record.task:
                if record.kind not in runnable:
                    runnable[record.kind] = cluster.can_run(record.kind)
                if runnable[record.kind]:
                    del waiting[ts]
                    waiting[ts] = now

    def open(self) -> None:
        """Give every task its own restrictions back, and hand those that are ready to Dask."""
        held = []
        for key, record in self.records.items():
            if record.rewritten and (ts := self.scheduler.tasks.get(key)):
                resources = ts.resource_restrictions
                restore(ts, record.saved)
                if ts.state == "processing":
                    ts.resource_restrictions = resources
                elif ts.state == "no-worker":
                    held.append(ts)
        self.records.clear()
        self.copies.close()
        held.sort(key=lambda ts: ts.priority or ())
        asyncio.get_running_loop().call_soon(self._hand_back, iter(held))

    def _hand_back(self, held: Iterator[TaskState]) -> None:
        """A few at a time, to keep the event loop turning."""
        if (some := list(islice(held, 250))) and self.scheduler.status is Status.running:
            # A successor may have adopted some meanwhile.
            waiting = [ts for ts in some if ts.state == "no-worker"]
            self.requeue(ts for ts in waiting if ts.resource_restrictions is not HOLD)
            asyncio.get_running_loop().call_soon(self._hand_back, held)

    def requeue(self, tasks: Iterable[TaskState]) -> None:
        """Make Dask place ready tasks afresh."""
        self._transition(sorted(tasks, key=lambda ts: ts.priority or ()), "released")

    def _transition(self, tasks: list[TaskState], state: Any) -> None:
        # Dask works through recommendations from the last to the first.
        if recommendations := {ts.key: state for ts in reversed(tasks)}:
            self.scheduler.transitions(recommendations, f"hybrid-{monotonic()}")
