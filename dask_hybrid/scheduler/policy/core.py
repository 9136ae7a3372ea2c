"""The books of the placement policy. Events go in; `dispatch` says what to send where."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from dask_hybrid.durations.curves import Durations, Point
from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.dispatcher import Dispatcher
from dask_hybrid.scheduler.policy.job_queue import JobQueue
from dask_hybrid.scheduler.policy.journal import Journal
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import Job, Priority, Task, TaskKind, TaskSet
from dask_hybrid.scheduler.policy.workers import WorkerModel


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
        transfer: Callable[[Task, WorkerModel | None], float] = lambda task, worker: 0.0,
        window: Backpressure | None = None,
    ) -> None:
        self.state = PolicyState(queue or JobQueue(), durations or Durations(), permits, transfer)
        self.window = window or Backpressure()
        self.journal = Journal()
        self.dispatcher = Dispatcher(self.state, self.window, self.journal)
        self._parked: dict[Hashable, dict[Task, None]] = {}

    def dispatch(self, now: float) -> list[tuple[Task, WorkerModel]]:
        """Tasks to send now. Call it after any event, and again at `wake_at`."""
        return self.dispatcher.dispatch(now)

    @property
    def wake_at(self) -> float | None:
        return self.dispatcher.wake_at

    def add_worker(self, worker: WorkerModel, now: float) -> None:
        state = self.state
        state.workers[worker.address] = worker
        state.slots[worker.pool] += worker.threads
        for place in {worker.address, worker.node}:
            state.places.setdefault(place, []).append(worker)
        worker.progress_at = now
        self.dispatcher.attend(worker)
        self.dispatcher.invalidate()

    def remove_worker(self, worker: WorkerModel, *, gone: bool = True) -> None:
        """Send it nothing more. Unless it is `gone`, it is only paused."""
        state = self.state
        if state.workers.pop(worker.address, None):
            state.slots[worker.pool] -= worker.threads
            for place in {worker.address, worker.node}:
                state.places[place].remove(worker)
                if not state.places[place]:
                    del state.places[place]
        if gone and all(other.process != worker.process for other in state.workers.values()):
            self.unloaded(worker, list(state.loaded))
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
        height: int = 0,
        feeds: bool = False,
        barrier: Hashable = None,
    ) -> Task:
        """A task that waits for its inputs. The plan leaves it out until `barrier` has `passed`."""
        state = self.state
        state.has_priorities = bool(priority[0] or (state.has_priorities and state.queue.jobs))
        if not job.left:
            state.queue.enter(job)
        batch = job.batches.get(kind)
        if batch is None:
            batch = job.batches[kind] = TaskSet(job, kind)
        for tally in (batch, job):
            tally.total += 1
            tally.left += 1
        batch.least_height = min(batch.least_height, height)
        task = Task(key, priority, batch, height, feeds, barrier)
        if barrier is None:
            batch.waiting += 1
        else:
            batch.parked += 1
            self._parked.setdefault(barrier, {})[task] = None
        self.dispatcher.outdate()
        return task

    def passed(self, barrier: Hashable) -> None:
        for task in self._parked.pop(barrier, ()):
            task.barrier = None
            task.batch.parked -= 1
            task.batch.waiting += 1
            self.dispatcher.outdate()

    def ready(
        self, task: Task, nbytes: float = 0, homes: tuple[str, ...] = (), consumes: float = 0
    ) -> None:
        """Its inputs exist: `nbytes` of them, mostly at `homes`."""
        self._stop_waiting(task)
        task.nbytes, task.homes, task.consumes = nbytes, homes, consumes
        task.batch.bucket(nbytes).push(task)
        task.batch.job.ready += 1
        self.dispatcher.became_ready(task)

    def finished(
        self, task: Task, seconds: float, now: float, *, setup: float = 0, transfer: float = 0
    ) -> None:
        """It computed for `seconds`, after `setup` seconds of loading."""
        worker, kind = task.worker, task.batch.kind
        task.recalled = False
        stall = min(transfer, max(0.0, now - task.start - seconds - setup))
        if worker and (point := self.observed(kind, worker, task.nbytes, seconds, task.start, now)):
            point.stall += (stall - point.stall) / 4
            if setup and task.loading is not None:
                self.state.durations.curve(kind.model, worker.hardware).setup = setup
            is_news = len(point.warm) + len(point.first_calls) <= 3 or task.loading is not None
            if is_news and task.batch.left > 1:
                self.dispatcher.invalidate()
            elif not 0.5 < (seconds + 0.005) / (task.expected + 0.005) < 2:
                self.dispatcher.outdate()
        self.remove(task, now, "finished", seconds)

    def observed(
        self,
        kind: TaskKind,
        worker: WorkerModel,
        nbytes: float,
        seconds: float,
        start: float,
        now: float,
    ) -> Point | None:
        """Learn from a task, whoever placed it."""
        model, state = kind.model, self.state
        if model.functions and kind.pool == "cpu" and worker.pool == "gpu":
            return None  # a CPU body says nothing about the GPU
        first_call = bool(model.functions) and worker.is_first_call(model, start, now)
        point = state.durations.record(
            model, worker.hardware, nbytes, seconds, first_call=first_call, clock=state.clock
        )
        worker.sampled_at = state.clock
        if not first_call:
            worker.observe(point, seconds)
        return point

    def overflowed(self, task: Task) -> None:
        """It ran out of GPU memory."""
        model, state = task.batch.kind.model, self.state
        self.journal.tally(model).counts["out_of_memory"] += 1
        if task.worker is not None:
            curve = state.durations.curve(model, task.worker.hardware)
            curve.overflowed(task.nbytes, state.clock)
            self.dispatcher.invalidate()

    def recalls(self, workers: Iterable[WorkerModel], now: float) -> list[Task]:
        """Sent tasks to ask back, each once: their worker is stuck or paused."""
        tasks = []
        for worker in workers:
            running = worker.address in self.state.workers
            for task in worker.stuck(now) if running else (*worker.running, *worker.queued):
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
        batch, job = task.batch, task.batch.job
        if task.bucket is None:
            self._stop_waiting(task)
            self.dispatcher.outdate()
        elif task.held:
            task.bucket.take(task)
            job.ready -= 1
            self.dispatcher.outdate()
        else:
            if task.worker and task.loading is not None and outcome == "failed":
                self.unloaded(task.worker, batch.kind.setups)
            self.seceded(task, now)
            batch.sent -= 1
            self.dispatcher.ended(task, outcome, seconds)
        batch.left -= 1
        job.left -= 1
        if not batch.left:
            del job.batches[batch.kind]
        if not job.left:
            self.state.queue.leave(job)
            self.dispatcher.outdate()

    def _stop_waiting(self, task: Task) -> None:
        if task.barrier is None:
            task.batch.waiting -= 1
            return
        task.batch.parked -= 1
        del self._parked[task.barrier][task]
        if not self._parked[task.barrier]:
            del self._parked[task.barrier]
        task.barrier = None
        self.dispatcher.outdate()
