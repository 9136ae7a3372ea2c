"""What the policy knows: the workers, the jobs, and what it has learned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dask_hybrid.core.durations.curves import Durations, Hardware
from dask_hybrid.scheduler.policy.job_queue import JobQueue, urgency
from dask_hybrid.scheduler.policy.tasks import ReadyBuckets, SizeBucket, Task, TaskKind
from dask_hybrid.scheduler.policy.workers import WorkerModel


@dataclass(eq=False)
class PolicyState:
    queue: JobQueue
    durations: Durations
    # Whether a user's restriction allows a worker, and seconds for a task's inputs to reach one.
    permits: Callable[[Hashable, WorkerModel], bool]
    transfer: Callable[[Task, WorkerModel], float]
    workers: dict[str, WorkerModel] = field(default_factory=dict)
    places: dict[str, list[WorkerModel]] = field(default_factory=dict)  # by address and by node
    slots: Counter[str] = field(default_factory=Counter)
    width: int = 0  # about how many tasks the workers have in hand at once
    hardware: Counter[Hardware] = field(default_factory=Counter)
    # The processes, with their pool, that have or are loading each setup.
    loaded: dict[str, set[tuple[Hashable, str]]] = field(default_factory=dict)
    ready_buckets: ReadyBuckets = field(default_factory=ReadyBuckets)
    failing: set[str] = field(default_factory=set)  # the code of functions that fail on a GPU
    bandwidth: float = 1e8  # bytes a second between two workers
    link_rate: float = 1e10  # and between a host and its GPU, as one task sees it
    link_is_measured: bool = False
    unplaced: float = 0.0  # seconds of plain work in Dask's own queue
    outranked: bool = False  # whether the user gave that a higher priority than any held task
    has_priorities: bool = False  # whether any task of the present jobs has a user's priority
    clock: float = 0.0  # seconds for which there has been work

    @property
    def plain_pool(self) -> str:
        """The pool that should serve Dask's own queue."""
        return "cpu" if self.slots["cpu"] else "gpu"

    @property
    def urgency(self) -> float:
        """The best user's priority among the held tasks, negated."""
        return urgency(self.ready_buckets) if self.has_priorities else 0

    def add_worker(self, worker: WorkerModel) -> None:
        self.workers[worker.address] = worker
        self._count(worker, +1)
        for place in {worker.address, worker.node}:
            self.places.setdefault(place, []).append(worker)

    def remove_worker(self, worker: WorkerModel) -> None:
        if self.workers.pop(worker.address, None):
            self._count(worker, -1)
            for place in {worker.address, worker.node}:
                self.places[place].remove(worker)
                if not self.places[place]:
                    del self.places[place]

    def _count(self, worker: WorkerModel, sign: int) -> None:
        self.slots[worker.pool] += sign * worker.threads
        self.width += sign * (worker.threads + worker.overlapping)
        self.hardware += Counter({worker.hardware: sign})

    def observe_link(self, rate: float) -> None:
        """Follow the seconds that a byte takes, so that one slow upload counts for what it cost."""
        weight = 1 / 4 if self.link_is_measured else 1
        self.link_rate = 1 / (weight / rate + (1 - weight) / self.link_rate)
        self.link_is_measured = True

    def set_overlapping(self, worker: WorkerModel, tasks: int) -> None:
        self.width += tasks - worker.overlapping
        worker.overlapping = tasks

    def hold(self, task: Task, bucket: SizeBucket) -> None:
        """Keep a task that has become ready until it is sent."""
        bucket.push(task)
        if task.inputs.place and not task.claimed_by:
            task.task_set.homes.update(task.inputs.homes[:1])
        task.job.ready += 1
        if bucket.ready == 1:
            task.job.ready_buckets.add(bucket)
            self.ready_buckets.add(bucket)

    def release(self, task: Task) -> None:
        """A waiting or held task is sent, or is no longer wanted."""
        if task.tail:
            task.task_set.tails.remove(task.tail)
        if worker := task.claimed_by:
            del worker.claims[task]
            task.claimed_by = None
        if bucket := task.bucket:
            bucket.take(task)
            task.job.ready -= 1
            if not bucket.ready:
                task.job.ready_buckets.remove(bucket)
                self.ready_buckets.remove(bucket)

    def claim(self, task: Task, worker: WorkerModel, seconds: float) -> None:
        """`worker` reads the input of a waiting task, in order to run it."""
        task.claimed_by, worker.claims[task] = worker, seconds
        task.task_set.claimed[worker.pool] += 1
        task.task_set.homes[worker.address] += 1

    def release_claim(self, task: Task) -> None:
        worker, task.claimed_by = task.claimed_by, None
        del worker.claims[task]
        if task.bucket is None:
            task.task_set.claimed[worker.pool] -= 1

    def failing_in(self, kind: TaskKind) -> tuple[str, ...]:
        """The code of `kind`'s functions that have failed on a GPU and must stay on the CPU."""
        codes = (
            (name.rpartition(":")[2] for name in kind.signature.functions) if self.failing else ()
        )
        return tuple(code for code in codes if code in self.failing)

    def suits(self, kind: TaskKind, hardware: Hardware) -> bool:
        """Whether that class of device may run `kind`."""
        if kind.pool == "gpu":
            return hardware.pool == "gpu" and kind.libraries <= hardware.libraries
        if hardware.pool == "cpu" or not (kind.pool == "cpu" or self.failing_in(kind)):
            return True
        if kind.restriction is None:
            return not self.slots["cpu"]
        return not any(
            worker.pool == "cpu" and self.permits(kind.restriction, worker)
            for worker in self.workers.values()
        )

    def allows(self, kind: TaskKind, worker: WorkerModel) -> bool:
        """Whether the user's restrictions and cap on copies let `worker` run `kind`."""
        if kind.restriction is not None and not self.permits(kind.restriction, worker):
            return False
        if kind.cpu_copies is None or worker.pool != "cpu" or self.has_loaded(kind, worker):
            return True
        return self.cpu_copies(kind) < kind.cpu_copies

    def can_run(self, kind: TaskKind, pool: str | None = None) -> bool:
        """Whether any worker, or any in `pool`, may run `kind`."""
        return any(
            pool in (None, worker.pool)
            and self.suits(kind, worker.hardware)
            and self.allows(kind, worker)
            for worker in self.workers.values()
        )

    def has_loaded(self, kind: TaskKind, worker: WorkerModel) -> bool:
        return all((worker.process, worker.pool) in self.loaded.get(s, ()) for s in kind.setups)

    def cpu_copies(self, kind: TaskKind) -> int:
        return max(sum(pool == "cpu" for _, pool in self.loaded.get(s, ())) for s in kind.setups)
