"""A discrete-event cluster that drives the scheduler's own `Policy`, or a rival.

Workers run their tasks in the order received. Every message takes `latency` seconds, and a task
waits for inputs that lie on another worker. Nothing else of Dask is modelled.
"""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from dask_hybrid.durations.curves import Hardware, Signature
from dask_hybrid.scheduler.policy.core import Policy
from dask_hybrid.scheduler.policy.job_queue import JobQueue
from dask_hybrid.scheduler.policy.tasks import Task, TaskKind
from dask_hybrid.scheduler.policy.workers import OVERHEAD, WorkerModel
from simulation.workloads import Workload


@dataclass(eq=False)
class Item:
    """A task, as the world knows it."""

    name: str
    cpu: float
    gpu: float
    after: list[Item] = field(default_factory=list, repr=False)
    nbytes: float = 0  # of its result
    size: float = 0  # of its input, beyond what `after` gives it
    pool: str | None = None
    priority: float = 0
    setup: float = 0
    plain: bool = False
    # What became of it.
    worker: WorkerModel | None = None
    start: float | None = None
    stop: float | None = None
    submitted: float = 0
    runs: int = 0
    dependents: list[Item] = field(default_factory=list, repr=False)

    def seconds(self, pool: str) -> float:
        return self.gpu if pool == "gpu" else self.cpu


def items_of(workload: Workload) -> list[Item]:
    """The workload's tasks in Dask's order, which is depth first."""
    columns = [[Item(k.name, k.cpu, k.gpu) for _ in range(k.count)] for k in workload.kinds]
    if not workload.chained:
        return [item for column in columns for item in column]
    chains = list(zip(*columns, strict=True))
    for chain in chains:
        for earlier, later in zip(chain, chain[1:], strict=False):  # noqa: RUF007
            later.after.append(earlier)
    return [item for chain in chains for item in chain]


class Simulation:
    def __init__(
        self,
        cpus: int = 0,
        gpus: int = 0,
        *,
        policy: Callable[..., Policy] = Policy,
        queue: JobQueue | None = None,
        threads: int = 1,
        latency: float = 0.004,
        bandwidth: float = 1e9,
    ) -> None:
        self.policy = policy(queue, transfer=self._transfer)
        self.now = 0.0
        self.latency, self.bandwidth = latency, bandwidth
        # Multiplies an item's duration on a worker.
        self.slowdown: Callable[[Item, WorkerModel], float] = lambda item, worker: 1.0
        self.workers: list[WorkerModel] = []
        self.stored = self.peak = 0.0  # bytes of intermediates
        self.longest_call = 0.0  # real seconds in one dispatch
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._alarm: float | None = None
        self._tasks: dict[Item, Task] = {}
        self._inboxes: dict[WorkerModel, deque[tuple[Item, float]]] = {}
        self._busy: dict[WorkerModel, int] = {}
        self._loaded: set[tuple[WorkerModel, str]] = set()
        self._missing: dict[Item, int] = {}
        for pool in ["cpu"] * cpus + ["gpu"] * gpus:
            self.add_worker(pool, threads=threads)

    def at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def add_worker(self, pool: str, model: str = "", threads: int = 1) -> WorkerModel:
        name = f"{pool}-{next(self._order)}"
        worker = WorkerModel(name, Hardware(pool, model), threads, node=name, process=name)
        self.workers.append(worker)
        self._inboxes[worker], self._busy[worker] = deque(), 0
        self.policy.add_worker(worker, self.now)
        return worker

    def kill(self, worker: WorkerModel) -> None:
        """Lose a worker and the tasks that it has, though not its results."""
        self.workers.remove(worker)
        del self._inboxes[worker]
        self.policy.remove_worker(worker)
        for task in [*worker.running, *worker.queued]:
            self.policy.remove(task, self.now)
            kind, job = task.batch.kind, task.batch.job
            self._tasks[task.key] = self.policy.add(task.key, kind, job, task.priority)
            self._ready(task.key)

    def submit(self, items: Iterable[Item], client: str = "client") -> None:
        items = list(items)
        job = self.policy.job_for(client, self.now)
        heights: dict[Item, int] = {}
        for item in reversed(items):
            for earlier in item.after:
                earlier.dependents.append(item)
                heights[earlier] = max(heights.get(earlier, 0), heights.get(item, 0) + 1)
        for item in items:
            item.submitted = self.now
            kind = TaskKind(
                Signature(item.name, () if item.plain else (item.name,)),
                item.pool,
                setups=(item.name,) if item.setup else (),
            )
            self._tasks[item] = self.policy.add(
                item,
                kind,
                job,
                (-item.priority, next(self._order)),
                height=heights.get(item, 0),
                feeds=bool(item.dependents),
            )
            self._missing[item] = sum(earlier.stop is None for earlier in item.after)
            if not self._missing[item]:
                self._ready(item)

    def run(self, items: Iterable[Item] = (), until: float = float("inf")) -> float:
        """Submit `items` and go on until nothing happens; the seconds to the last result."""
        began = self._finished_at = self.now
        if items:
            self.submit(items)
        self._dispatch()
        while self._events and self._tasks_or_arrivals() and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()
            if not self._events or self._events[0][0] > self.now:
                self._dispatch()
        return self._finished_at - began

    def _tasks_or_arrivals(self) -> bool:
        return bool(self._tasks) or any(action is not _nothing for _, _, action in self._events)

    def _transfer(self, task: Task, worker: WorkerModel | None) -> float:
        return sum(e.nbytes for e in task.key.after if e.worker is not worker) / self.bandwidth

    def _ready(self, item: Item) -> None:
        nbytes = sum(earlier.nbytes for earlier in item.after)
        largest = max(item.after, key=lambda earlier: earlier.nbytes, default=None)
        homes = (largest.worker.address,) if nbytes else ()
        consumes = self.policy.window.consumed_by(item.after)
        self.policy.ready(self._tasks[item], nbytes + item.size, homes, consumes)

    def _dispatch(self) -> None:
        started = time.thread_time()
        placed = self.policy.dispatch(self.now)
        self.longest_call = max(self.longest_call, time.thread_time() - started)
        for task, worker in placed:
            arrival = self.now + self.latency + self._transfer(task, worker)
            self._inboxes[worker].append((task.key, arrival))
            self.at(arrival, lambda worker=worker: self._work(worker))
        wake = self.policy.wake_at
        if wake is not None and not self.now < (self._alarm or 0) <= wake:
            self._alarm = wake + 1e-6
            self.at(self._alarm, _nothing)

    def _work(self, worker: WorkerModel) -> None:
        inbox = self._inboxes.get(worker)
        while inbox and inbox[0][1] <= self.now and self._busy[worker] < worker.threads:
            item, _ = inbox.popleft()
            self._busy[worker] += 1
            setup = 0.0 if (worker, item.name) in self._loaded else item.setup
            self._loaded.add((worker, item.name))
            seconds = item.seconds(worker.pool) * self.slowdown(item, worker)
            item.start = self.now
            self.at(
                self.now + setup + seconds + OVERHEAD,
                lambda args=(item, worker, seconds, setup): self._end(*args),
            )

    def _end(self, item: Item, worker: WorkerModel, seconds: float, setup: float) -> None:
        self._busy[worker] -= 1
        self._work(worker)
        self.at(self.now + self.latency, lambda: self._report(item, worker, seconds, setup))

    def _report(self, item: Item, worker: WorkerModel, seconds: float, setup: float) -> None:
        if worker not in self._inboxes:
            return
        task, window = self._tasks.pop(item), self.policy.window
        moved = self._transfer(task, worker)
        item.worker, item.stop, item.runs = worker, self.now, item.runs + 1
        self._finished_at = self.now
        if item.dependents:
            window.stored(item, item.nbytes, item.after, task.batch)
            self.stored += item.nbytes
            self.peak = max(self.peak, self.stored)
        self.policy.finished(task, seconds, self.now, setup=setup, transfer=moved)
        for earlier in item.after:
            if all(later.stop is not None for later in earlier.dependents):
                window.freed(earlier)
                self.stored -= earlier.nbytes
        for later in item.dependents:
            self._missing[later] -= 1
            if not self._missing[later]:
                self._ready(later)


def _nothing() -> None:
    """The event of a timer, which only causes a dispatch."""
