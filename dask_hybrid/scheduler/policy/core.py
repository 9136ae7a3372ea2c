"""The placement policy. Events go in; `dispatch` says what to send where."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from dask_hybrid.core.durations.curves import Durations, Point
from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.critical_path import CriticalPath, Node
from dask_hybrid.scheduler.policy.dispatcher import Dispatcher
from dask_hybrid.scheduler.policy.job_queue import JobQueue
from dask_hybrid.scheduler.policy.journal import Journal
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import (
    NO_INPUTS,
    Inputs,
    Job,
    Priority,
    Task,
    TaskKind,
    TaskSet,
    set_tail,
)
from dask_hybrid.scheduler.policy.timing import fastest_cost
from dask_hybrid.scheduler.policy.workers import WorkerModel


class TaskTimes(NamedTuple):
    """How a task's time divided up, as `durations.curves.Point` has it, and its result's size."""

    seconds: float
    setup: float = 0.0
    kernel: float = 0.0
    delay: float = 0.0
    output: float = 0.0


class Policy:
    """Decides where tasks run. It does no I/O and never reads the time.

    A task is `add`-ed, becomes `ready`, is placed by `dispatch`, and leaves through `finished`
    or, at any point, `remove`. A second attempt at a key is a new task.
    """

    def __init__(
        self,
        queue: JobQueue | None = None,
        durations: Durations | None = None,
        *,
        permits: Callable[[Hashable, WorkerModel], bool] = lambda restriction, worker: True,
        transfer: Callable[[Task, WorkerModel], float] = lambda task, worker: 0.0,
        backpressure: Backpressure | None = None,
    ) -> None:
        self.state = PolicyState(queue or JobQueue(), durations or Durations(), permits, transfer)
        self.backpressure = backpressure or Backpressure()
        self.paths = CriticalPath(partial(fastest_cost, self.state))
        self.journal = Journal()
        self.dispatcher = Dispatcher(self.state, self.backpressure, self.paths, self.journal)
        self._parked: dict[Hashable, dict[Task, None]] = {}

    def dispatch(self, now: float) -> list[tuple[Task, WorkerModel]]:
        """Tasks to send now. Call it after any event, and again at `wake_at`."""
        return self.dispatcher.dispatch(now)

    @property
    def wake_at(self) -> float | None:
        return self.dispatcher.wake_at

    def add_worker(self, worker: WorkerModel, now: float) -> None:
        self.state.add_worker(worker)
        worker.progress_at = now
        self.paths.invalidate()
        self.dispatcher.attend(worker)
        self.dispatcher.invalidate()

    def remove_worker(self, worker: WorkerModel, *, gone: bool = True) -> None:
        """Send it nothing more. Unless it is `gone`, it is only paused."""
        state = self.state
        state.remove_worker(worker)
        if gone and all(other.process != worker.process for other in state.workers.values()):
            self.unloaded(worker, list(state.loaded))
        for task in list(worker.claims):
            state.release_claim(task)
        self.paths.invalidate()
        self.dispatcher.dismiss(worker)

    def unloaded(self, worker: WorkerModel, setups: Iterable[str]) -> None:
        for setup in setups:
            if copies := self.state.loaded.get(setup):
                copies.discard((worker.process, worker.pool))
                if not copies:
                    del self.state.loaded[setup]
        self.dispatcher.invalidate()

    def set_others(self, worker: WorkerModel, tasks: int, seconds: float, now: float) -> None:
        """Report the tasks that Dask placed on `worker` itself."""
        if tasks != worker.others:
            if tasks < worker.others or not worker.others:
                worker.progress_at = now
            self.dispatcher.attend(worker)
        worker.others, worker.others_seconds = tasks, seconds

    def job_for(self, client: str, now: float) -> Job:
        return self.state.queue.job_for(client, now)

    def add(
        self,
        key: Hashable,
        kind: TaskKind,
        job: Job,
        priority: Priority,
        *,
        node: Node | None = None,
        feeds: bool = False,
        barrier: Hashable = None,
        suspect: bool = False,
    ) -> Task:
        """A task that waits for its inputs. The plan leaves it out until `barrier` has `passed`."""
        state = self.state
        state.has_priorities = bool(priority[0] or (state.has_priorities and state.queue.jobs))
        if not job.left:
            state.queue.enter(job)
        task_set = job.task_sets.get(kind)
        if task_set is None:
            task_set = job.task_sets[kind] = TaskSet(job, kind)
        for counts in (task_set, job):
            counts.total += 1
            counts.left += 1
        task = Task(key, priority, task_set, feeds, barrier, suspect)
        if node is not None:
            self.attach(task, node)
        if barrier is None:
            task_set.waiting += 1
        else:
            task_set.parked += 1
            self._parked.setdefault(barrier, {})[task] = None
        self.dispatcher.outdate()
        return task

    def attach(self, task: Task, node: Node) -> None:
        """Give a task its place among the `paths`."""
        task.node, node.task = node, task
        set_tail(task, node.tail)

    def passed(self, barrier: Hashable) -> None:
        for task in self._parked.pop(barrier, ()):
            task.barrier = None
            task.task_set.parked -= 1
            task.task_set.waiting += 1
            self.dispatcher.outdate()

    def ready(self, task: Task, inputs: Inputs = NO_INPUTS) -> None:
        self._stop_waiting(task)
        task.inputs = inputs
        self.state.hold(task, task.task_set.bucket(inputs.nbytes, inputs.place))
        self.dispatcher.became_ready(task)

    def finished(self, task: Task, measured: TaskTimes, now: float) -> None:
        worker, kind, seconds = task.worker, task.kind, measured.seconds
        task.recalled = False
        nbytes = task.inputs.nbytes
        if worker and (point := self.observed(kind, worker, nbytes, measured, task.start, now)):
            if measured.setup and task.loading is not None:
                self.state.durations.curve(kind.signature, worker.hardware).setup = measured.setup
            is_news = len(point.warm) + len(point.first_calls) <= 3 or task.loading is not None
            is_planned = not kind.rearranges
            if is_planned and is_news and task.task_set.left > 1:
                self.dispatcher.learned()
            elif is_planned and not 0.5 < (seconds + 0.005) / (task.expected + 0.005) < 2:
                self.dispatcher.outdate()
        self.remove(task, now, "finished", seconds)

    def observed(
        self,
        kind: TaskKind,
        worker: WorkerModel,
        nbytes: float,
        measured: TaskTimes,
        start: float,
        now: float,
    ) -> Point | None:
        """Learn from a task, whoever placed it."""
        signature, state = kind.signature, self.state
        if signature.functions and kind.pool == "cpu" and worker.pool == "gpu":
            return None  # a CPU body says nothing about the GPU
        first_call = bool(signature.functions) and worker.is_first_call(signature, start, now)
        point = state.durations.record(
            signature,
            worker.hardware,
            nbytes,
            measured.seconds,
            first_call=first_call,
            clock=state.clock,
        )
        point.add_details(measured.kernel, measured.delay, measured.output)
        worker.sampled_at = state.clock
        if signature.functions and not first_call:
            worker.observe(point, measured.seconds)
        return point

    def overflowed(self, task: Task) -> None:
        """It ran out of GPU memory."""
        signature, state = task.kind.signature, self.state
        self.journal.totals_of(signature).counts["out_of_memory"] += 1
        if task.worker is not None:
            curve = state.durations.curve(signature, task.worker.hardware)
            curve.overflowed(task.inputs.nbytes, state.clock)
            self.dispatcher.invalidate()

    def recalls(self, workers: Iterable[WorkerModel], now: float) -> list[Task]:
        """Sent tasks to ask back, each once: their worker is stuck or paused."""
        tasks = []
        for worker in workers:
            for task in worker.stuck(now) if worker.address in self.state.workers else worker.sent:
                if not task.recalled:
                    task.recalled = True
                    tasks.append(task)
        return tasks

    def seceded(self, task: Task, now: float) -> None:
        """It runs on, but has given up its slot."""
        if worker := task.worker:
            worker.remove(task, now)
            self.dispatcher.attend(worker)

    def remove(
        self, task: Task, now: float, outcome: str = "released", seconds: float | None = None
    ) -> None:
        task_set, job = task.task_set, task.job
        if task.node is not None:
            task.node.task = None
        if task.bucket is None:
            self._stop_waiting(task)
        if task.bucket is None or task.held:
            self.state.release(task)
            self.dispatcher.outdate()
        else:
            if task.worker and task.loading is not None and outcome == "failed":
                self.unloaded(task.worker, task.kind.setups)
            self.seceded(task, now)
            task_set.sent -= 1
            self.dispatcher.ended(task, outcome, seconds)
        task_set.left -= 1
        job.left -= 1
        if not task_set.left:
            del job.task_sets[task.kind]
        if not job.left:
            self.state.queue.leave(job)
            self.dispatcher.outdate()

    def _stop_waiting(self, task: Task) -> None:
        if task.claimed_by:
            task.task_set.claimed[task.claimed_by.pool] -= 1
        if task.barrier is None:
            task.task_set.waiting -= 1
            return
        task.task_set.parked -= 1
        del self._parked[task.barrier][task]
        if not self._parked[task.barrier]:
            del self._parked[task.barrier]
        task.barrier = None
        self.dispatcher.outdate()
