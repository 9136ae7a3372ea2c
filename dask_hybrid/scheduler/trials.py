"""Runs a task that may be overtaken, and keeps the loser's result and error out of sight.

Dask lets a key run on one worker at a time, and a worker that is asked for a key which it is still
computing waits for its own result. So a trial and its backup are each a task with a key of its own,
and the real key stays held. It is then sent to the winner's worker, as an alias of that result.

A loser is released at once, so that it keeps no input alive for a later job to find. A thread
cannot be stopped, so a placeholder shows Dask that the worker is busy until it has ended.
"""

from __future__ import annotations

import asyncio
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Status
from distributed.metrics import time

from dask_hybrid.core import _compat
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.step import Step, wrappers
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.scheduler.policy.core import Policy
from dask_hybrid.scheduler.policy.work import Task
from dask_hybrid.scheduler.workers import WorkerError, run_on

if TYPE_CHECKING:
    from distributed import Scheduler, Worker
    from distributed.scheduler import TaskState

CLIENT = "dask-hybrid-trials"  # it wants these tasks, as Dask's queues and variables want theirs
# The types of which a hybrid body gets a copy, and those that cannot be changed.
_SAFE_INPUT = re.compile(r"(numpy|pandas|xarray)\..*|NoneType|bool|bytes|complex|float|int|str")


def is_pure(ts: TaskState) -> bool:
    """Whether a task calls only declared steps and Dask's own functions without side effects."""
    scanner = _SealedScanner()
    callees = scanner.scan(ts.run_spec)
    is_users_choice = callees.library and not isinstance(ts.key, tuple)
    if scanner.is_undeclared or callees.unknown or callees.one_shot or is_users_choice:
        return False
    # What a trial wrote into an input, its backup would fetch. Only a hybrid body gets copies.
    may_write = any(not step.takes_device_arrays() for step in callees.steps)
    return not any(
        may_write or dep.actor or (callees.steps and not _SAFE_INPUT.fullmatch(str(dep.type)))
        for dep in ts.dependencies
    )


class _SealedScanner(PurityScanner):
    """Leaves hybrid functions' bodies unloaded, as the scheduler may lack what they import."""

    is_undeclared = False

    def visit(self, item: Any, depth: int) -> None:
        outermost = next((each for each in wrappers(item) if isinstance(each, Step | Hybrid)), None)
        if not isinstance(outermost, Hybrid):
            super().visit(item, depth)
        elif item is outermost:
            self.is_undeclared |= not item.wraps_step
        elif hasattr(item, "keywords"):  # a partial
            self.walk((item.func, *item.args, *item.keywords.values()), depth)
        else:
            self.is_undeclared = True


class Trials:
    """The tasks that stand in for held ones. Only `start` and `advance` cause transitions.

    Attributes
    ----------
    tasks
        By the key that it runs under, each attempt whose result is still wanted.
    results
        For each winner, what its worker reported. Its real key has yet to arrive.
    """

    def __init__(self, scheduler: Scheduler, policy: Policy, wake: Callable[[], None]) -> None:
        self.scheduler = scheduler
        self.policy = policy
        self.tasks: dict[Key, Task] = {}
        self.results: dict[Task, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._wake = wake
        self._stand_ins: dict[Task, TaskState] = {}
        self._abandoned: list[Task] = []
        self._ended: list[tuple[Task, float | None]] = []
        self._watchers: set[asyncio.Task[None]] = set()

    def running_as(self, task: Task) -> TaskState | None:
        """The task that Dask has on a worker for this attempt."""
        if task in self._stand_ins and task not in self.results:
            return self._stand_ins[task]
        return self.scheduler.tasks.get(task.key)

    def owns(self, ts: TaskState) -> bool:
        """Whether `ts` is a trial, a backup or a placeholder, even one that has been abandoned."""
        return self.scheduler.clients.get(CLIENT) in (ts.who_wants or ())

    def start(self, ts: TaskState, task: Task) -> TaskState:
        """A copy of `ts` under a new key, which has yet to be sent."""
        twin = self._stand_ins[task] = self._create(f"{ts.prefix.name}-trial", ts.run_spec)
        twin.group.span_id, twin.annotations = ts.group.span_id, ts.annotations
        for dep in ts.dependencies:
            _link(twin, dep)
        self.tasks[twin.key] = task
        return twin

    def attach(self, ts: TaskState, task: Task) -> tuple[str, Any]:
        """Make a winner's result an input of `ts`; the worker that has it, and what to run."""
        twin = self._stand_ins[task]
        _link(ts, twin)
        twin.waiters = {ts}
        return next(iter(twin.who_has or ())).address, _compat.Alias(ts.key, twin.key)

    def abandon(self, task: Task | None) -> None:
        """Its result is not wanted, or no longer. This may be called during a transition."""
        if task is None or (twin := self._stand_ins.get(task)) is None:
            return
        if self.tasks.pop(twin.key, None):
            for ts in twin.dependents:
                ts.dependencies.discard(twin)
            twin.dependents.clear()
            twin.waiters = None
            task.has_lost = self.results.pop(task, None) is None
            self._abandoned.append(task)
            self._wake()

    def advance(self) -> None:
        """Release what was abandoned, and tell the policy of the slots that are free again."""
        while self._abandoned:
            task = self._abandoned.pop()
            twin = self._stand_ins.pop(task)
            worker = twin.processing_on
            self._release(twin.key)
            if worker and task.has_lost:
                self._keep_busy(worker.address, task, twin.key)
            elif task.has_lost:
                self._ended.append((task, None))
        while self._ended:
            task, seconds = self._ended.pop()
            self._stand_ins.pop(task, None)
            self.policy.loser_ended(task, seconds, monotonic())

    def _keep_busy(self, address: str, task: Task, key: Key) -> None:
        placeholder = self._stand_ins[task] = self._create("overtaken", _compat.Task(None, int))
        placeholder.worker_restrictions, placeholder.priority = {address}, task.priority
        # The worker never hears of it, as its messages are dropped.
        self.scheduler._transitions({placeholder.key: "waiting"}, {}, {}, CLIENT)

        async def watch() -> None:
            seconds = None
            with suppress(OSError, WorkerError):
                seconds = await run_on(self.scheduler, address, _until_ended, key)
            if self.scheduler.status is Status.running:
                self._release(placeholder.key)
                self._ended.append((task, seconds))
                self._wake()

        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)

    def _create(self, prefix: str, spec: Any) -> TaskState:
        ts = self.scheduler.new_task((f"{prefix}-{uuid.uuid4().hex}", 0), spec, "released")
        self.scheduler.client_desires_keys([ts.key], CLIENT)
        return ts

    def _release(self, key: Key) -> None:
        if CLIENT in (clients := self.scheduler.clients):
            self.scheduler.client_releases_keys([key], CLIENT)
            if not clients[CLIENT].wants_what:
                del clients[CLIENT]


def _link(ts: TaskState, dependency: TaskState) -> None:
    """`TaskState.add_dependency` would also link their groups, for good."""
    ts.dependencies.add(dependency)
    dependency.dependents.add(ts)


async def _until_ended(key: Key, dask_worker: Worker) -> float | None:
    """Wait until a released task has left its slot; the seconds that it ran, if it did."""
    state = dask_worker.state
    if (ts := state.tasks.get(key)) is None:
        return None
    while key in state.tasks:
        if ts in state.long_running or dask_worker.status in (Status.closing, Status.closed):
            return None
        await asyncio.sleep(min(0.002 + (time() - (ts.start_time or time())) / 100, 1.0))
    return time() - ts.start_time if ts.start_time else None
