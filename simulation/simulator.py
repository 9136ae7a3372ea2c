"""A discrete-event cluster that drives the scheduler's own `Policy`, or a rival.

Workers run their tasks in the order in which they have the inputs. Every message takes `latency`
seconds, and a worker fetches one input at a time from each other worker. A GPU uploads what it does
not have, and keeps it. Nothing else of Dask is modelled.
"""

from __future__ import annotations

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from dask_hybrid.core.durations import Hardware, Signature
from dask_hybrid.scheduler.policy.cluster import OVERHEAD, WorkerModel
from dask_hybrid.scheduler.policy.core import Policy, TaskTimes
from dask_hybrid.scheduler.policy.work import Inputs, JobQueue, Node, Task, TaskKind
from simulation.graphs import TaskGraph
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
    rearranges: bool = False
    persisted: bool = False
    repeatable: bool = False  # whether it is known to have no side effects
    # What became of it.
    worker: WorkerModel | None = None
    start: float | None = None
    stop: float | None = None
    submitted: float = 0
    runs: int = 0  # results
    attempts: int = 0
    on_device: bool = False
    dependents: list[Item] = field(default_factory=list, repr=False)

    def seconds(self, pool: str) -> float:
        return self.gpu if pool == "gpu" else self.cpu


def items_of(workload: Workload, **details) -> list[Item]:
    """The workload's tasks in Dask's order, which is depth first."""
    columns = [
        [Item(k.name, k.cpu, k.gpu, **details) for _ in range(k.count)] for k in workload.kinds
    ]
    if not workload.chained:
        return [item for column in columns for item in column]
    chains = list(zip(*columns, strict=True))
    for chain in chains:
        for earlier, later in zip(chain, chain[1:], strict=False):  # noqa: RUF007
            later.after.append(earlier)
    return [item for chain in chains for item in chain]


def items_of_graph(graph: TaskGraph, **details) -> list[Item]:
    items: list[Item] = []
    for step in graph.steps:
        cpu, gpu = (seconds * step.noise for seconds in graph.seconds[step.kind])
        after = [items[i] for i in step.after]
        items.append(Item(step.kind, cpu, gpu, after, step.nbytes, **details))
    return items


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
        link_rate: float = math.inf,
    ) -> None:
        self.policy = policy(queue, transfer=self._transfer, is_pure=lambda t: t.key.repeatable)
        self.now = 0.0
        self.latency, self.bandwidth, self.link_rate = latency, bandwidth, link_rate
        self.policy.state.bandwidth, self.policy.state.link_rate = bandwidth, link_rate
        self.moved = 0.0  # bytes between workers
        # Multiplies an item's duration on a worker.
        self.slowdown: Callable[[Item, WorkerModel], float] = lambda item, worker: 1.0
        self.workers: list[WorkerModel] = []
        self.stored = self.peak = 0.0  # bytes of intermediates
        self.longest_call = 0.0  # real seconds in one dispatch
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._alarm: float | None = None
        self._tasks: dict[Item, Task] = {}
        self._inboxes: dict[WorkerModel, deque[Task]] = {}
        self._links: dict[tuple[WorkerModel, WorkerModel], float] = {}
        self._nodes: dict[Item, Node] = {}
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
        worker.overlap = 5 if pool == "gpu" else 0
        self.workers.append(worker)
        self._inboxes[worker], self._busy[worker] = deque(), 0
        self.policy.add_worker(worker, self.now)
        return worker

    def kill(self, worker: WorkerModel) -> None:
        """Lose a worker and the tasks that it has, though not its results."""
        self.workers.remove(worker)
        del self._inboxes[worker]
        self.policy.remove_worker(worker)
        for task in worker.sent:
            if task.has_lost:
                self.policy.loser_ended(task, None, self.now)
                continue
            self.policy.remove(task, self.now)
            task = self._tasks[task.key]
            kind, job = task.kind, task.job
            details = {"node": task.node, "feeds": task.feeds, "suspect": True}
            self._tasks[task.key] = self.policy.add(task.key, kind, job, task.priority, **details)
            self._ready(task.key)

    def submit(self, items: Iterable[Item], client: str = "client") -> None:
        items = list(items)
        job = self.policy.job_for(client, self.now)
        for item in items:
            item.submitted = self.now
            for earlier in item.after:
                earlier.dependents.append(item)
        for item in items:
            kind = TaskKind(
                Signature(item.name, () if item.plain else (item.name,)),
                item.pool,
                setups=(item.name,) if item.setup else (),
                rearranges=item.rearranges,
            )
            before = [self._nodes[earlier] for earlier in item.after if earlier.stop is None]
            self._missing[item] = len(before)
            if item.after or item.dependents:
                self._nodes[item] = self.policy.paths.add(kind, before)
            feeds = bool(item.dependents) and not item.persisted
            priority = -item.priority, next(self._order)
            self._tasks[item] = self.policy.add(
                item, kind, job, priority, node=self._nodes.get(item), feeds=feeds
            )
        self.policy.paths.measure_new(extends=False)
        for item in items:
            if not self._missing[item]:
                self._ready(item)

    def run(self, items: Iterable[Item] = (), until: float = math.inf) -> float:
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

    def _transfer(self, task: Task, worker: WorkerModel) -> float:
        return sum(e.nbytes for e in task.key.after if e.worker is not worker) / self.bandwidth

    def _ready(self, item: Item) -> None:
        nbytes = sum(earlier.nbytes for earlier in item.after)
        inputs = Inputs(
            nbytes + item.size, consumes=self.policy.backpressure.consumed_by(item.after)
        )
        if nbytes:
            main = max(item.after, key=lambda earlier: earlier.nbytes)
            inputs = inputs._replace(
                own_bytes=nbytes,
                homes=(main.worker.address,),
                place="device" if main.on_device else main.worker.pool,
            )
        self.policy.ready(self._tasks[item], inputs)

    def _fetch(self, item: Item, worker: WorkerModel) -> float:
        """Bring the item's inputs to `worker` and its device; when they will be there."""
        arrival = self.now + self.latency
        uploads = 0.0
        for earlier in filter(lambda earlier: earlier.nbytes, item.after):
            if earlier.worker is not worker:
                link = earlier.worker, worker
                begins = max(self.now + self.latency, self._links.get(link, 0.0))
                self._links[link] = begins + earlier.nbytes / self.bandwidth
                arrival = max(arrival, self._links[link])
                self.moved += earlier.nbytes
            is_resident = earlier.on_device and earlier.worker is worker
            if worker.pool == "gpu" and not (is_resident or item.plain):
                uploads += earlier.nbytes / self.link_rate
                earlier.on_device |= earlier.worker is worker
        return arrival + uploads

    def _dispatch(self) -> None:
        started = time.thread_time()
        placed = self.policy.dispatch(self.now)
        self.longest_call = max(self.longest_call, time.thread_time() - started)
        for task, worker in placed:
            self.at(self._fetch(task.key, worker), partial(self._arrive, task, worker))
        wake = self.policy.wake_at
        if wake is not None and not self.now < (self._alarm or 0) <= wake:
            self._alarm = wake + 1e-6
            self.at(self._alarm, _nothing)

    def _arrive(self, task: Task, worker: WorkerModel) -> None:
        if worker in self._inboxes:
            self._inboxes[worker].append(task)
            self._work(worker)

    def _work(self, worker: WorkerModel) -> None:
        inbox = self._inboxes.get(worker)
        while inbox and self._busy[worker] < worker.threads:
            item = (task := inbox.popleft()).key
            if task.has_lost:
                self.policy.loser_ended(task, None, self.now)
                continue
            self._busy[worker] += 1
            setup = 0.0 if (worker, item.name) in self._loaded else item.setup
            self._loaded.add((worker, item.name))
            seconds = item.seconds(worker.pool) * self.slowdown(item, worker)
            item.start, item.attempts = self.now, item.attempts + 1
            end = partial(self._end, task, worker, seconds, setup)
            self.at(self.now + setup + seconds + OVERHEAD, end)

    def _end(self, task: Task, worker: WorkerModel, seconds: float, setup: float) -> None:
        self._busy[worker] -= 1
        self._work(worker)
        self.at(self.now + self.latency, partial(self._report, task, worker, seconds, setup))

    def _report(self, task: Task, worker: WorkerModel, seconds: float, setup: float) -> None:
        if worker not in self._inboxes:
            return
        if task.has_lost:
            self.policy.loser_ended(task, seconds, self.now)
            return
        item, backpressure = task.key, self.policy.backpressure
        del self._tasks[item]
        item.on_device = worker.pool == "gpu" and (
            item.after[0].on_device if item.rearranges else not item.plain
        )
        if node := self._nodes.pop(item, None):
            self.policy.paths.finished(node)
        item.worker, item.stop, item.runs = worker, self.now, item.runs + 1
        self._finished_at = self.now
        if task.feeds:
            backpressure.stored(item, item.nbytes, item.after, task.task_set)
            self.stored += item.nbytes
            self.peak = max(self.peak, self.stored)
        self.policy.finished(task, TaskTimes(seconds, setup, output=item.nbytes), self.now)
        for earlier in item.after:
            if not earlier.persisted and all(
                later.stop is not None for later in earlier.dependents
            ):
                backpressure.freed(earlier)
                self.stored -= earlier.nbytes
        for later in item.dependents:
            self._missing[later] -= 1
            if not self._missing[later]:
                self._ready(later)


def _nothing() -> None:
    """The event of a timer, which only causes a dispatch."""
