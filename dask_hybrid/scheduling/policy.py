"""The books of the placement policy. Events go in; `dispatch` says what to send where."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from dask_hybrid.scheduling.books import Cluster
from dask_hybrid.scheduling.dispatcher import Dispatcher
from dask_hybrid.scheduling.durations import Durations, Point
from dask_hybrid.scheduling.journal import Journal
from dask_hybrid.scheduling.queue import JobQueue
from dask_hybrid.scheduling.window import Window
from dask_hybrid.scheduling.work import Batch, Job, Kind, Priority, Task
from dask_hybrid.scheduling.workers import Worker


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
        permits: Callable[[Hashable, Worker], bool] = lambda restriction, worker: True,
        transfer: Callable[[Task, Worker | None], float] = lambda task, worker: 0.0,
        window: Window | None = None,
    ) -> None:
        self.cluster = Cluster(queue or JobQueue(), durations or Durations(), permits, transfer)
        self.window = window or Window()
        self.journal = Journal()
        self.dispatcher = Dispatcher(self.cluster, self.window, self.journal)
        self._parked: dict[Hashable, dict[Task, None]] = {}

    def dispatch(self, now: float) -> list[tuple[Task, Worker]]:
        """Tasks to send now. Call it after any event, and again at `wake_at`."""
        return self.dispatcher.dispatch(now)

    @property
    def wake_at(self) -> float | None:
        return self.dispatcher.wake_at

    def add_worker(self, worker: Worker, now: float) -> None:
        cluster = self.cluster
        cluster.workers[worker.address] = worker
        cluster.slots[worker.pool] += worker.threads
        for place in {worker.address, worker.node}:
            cluster.places.setdefault(place, []).append(worker)
        worker.progress_at = now
        self.dispatcher.attend(worker)
        self.dispatcher.invalidate()

    def remove_worker(self, worker: Worker, *, gone: bool = True) -> None:
        """Send it nothing more. Unless it is `gone`, it is only paused."""
        cluster = self.cluster
        if cluster.workers.pop(worker.address, None):
            cluster.slots[worker.pool] -= worker.threads
            for place in {worker.address, worker.node}:
                cluster.places[place].remove(worker)
                if not cluster.places[place]:
                    del cluster.places[place]
        if gone and all(other.process != worker.process for other in cluster.workers.values()):
            self.unloaded(worker, list(cluster.loaded))
        self.dispatcher.dismiss(worker)

    def unloaded(self, worker: Worker, setups: Iterable[str]) -> None:
        for setup in setups:
            if copies := self.cluster.loaded.get(setup):
                copies.discard((worker.process, worker.pool))
                if not copies:
                    del self.cluster.loaded[setup]
        self.dispatcher.invalidate()

    def set_others(self, worker: Worker, tasks: int, seconds: float, now: float) -> None:
        """Report the tasks that Dask placed on `worker` itself."""
        if tasks != worker.others:
            if tasks < worker.others or not worker.others:
                worker.progress_at = now
            self.dispatcher.attend(worker)
        worker.others, worker.others_seconds = tasks, seconds

    def job_for(self, client: str, now: float) -> Job:
        return self.cluster.queue.job_for(client, now)

    def add(
        self,
        key: Hashable,
        kind: Kind,
        job: Job,
        priority: Priority,
        *,
        height: int = 0,
        feeds: bool = False,
        barrier: Hashable = None,
    ) -> Task:
        """A task that waits for its inputs. The plan leaves it out until `barrier` has `passed`."""
        cluster = self.cluster
        cluster.has_priorities = bool(
            priority[0] or (cluster.has_priorities and cluster.queue.jobs)
        )
        if not job.left:
            cluster.queue.enter(job)
        batch = job.batches.get(kind)
        if batch is None:
            batch = job.batches[kind] = Batch(job, kind)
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
        task.batch.lot(nbytes).push(task)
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
                self.cluster.durations.curve(kind.model, worker.hardware).setup = setup
            is_news = len(point.warm) + len(point.first_calls) <= 3 or task.loading is not None
            if is_news and task.batch.left > 1:
                self.dispatcher.invalidate()
            elif not 0.5 < (seconds + 0.005) / (task.expected + 0.005) < 2:
                self.dispatcher.outdate()
        self.remove(task, now, "finished", seconds)

    def observed(
        self, kind: Kind, worker: Worker, nbytes: float, seconds: float, start: float, now: float
    ) -> Point | None:
        """Learn from a task, whoever placed it."""
        model, cluster = kind.model, self.cluster
        if model.functions and kind.pool == "cpu" and worker.pool == "gpu":
            return None  # a CPU body says nothing about the GPU
        first_call = bool(model.functions) and worker.is_first_call(model, start, now)
        point = cluster.durations.record(
            model, worker.hardware, nbytes, seconds, first_call=first_call, clock=cluster.clock
        )
        worker.sampled_at = cluster.clock
        if not first_call:
            worker.observe(point, seconds)
        return point

    def overflowed(self, task: Task) -> None:
        """It ran out of GPU memory."""
        model, cluster = task.batch.kind.model, self.cluster
        self.journal.tally(model).counts["out_of_memory"] += 1
        if task.worker is not None:
            curve = cluster.durations.curve(model, task.worker.hardware)
            curve.overflowed(task.nbytes, cluster.clock)
            self.dispatcher.invalidate()

    def recalls(self, workers: Iterable[Worker], now: float) -> list[Task]:
        """Sent tasks to ask back, each once: their worker is stuck or paused."""
        tasks = []
        for worker in workers:
            running = worker.address in self.cluster.workers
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
        if task.lot is None:
            self._stop_waiting(task)
            self.dispatcher.outdate()
        elif task.held:
            task.lot.take(task)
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
            self.cluster.queue.leave(job)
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
