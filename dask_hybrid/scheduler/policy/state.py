"""What the policy knows: the workers, the jobs, and what it has learned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from dask_hybrid.durations.curves import Durations, Hardware
from dask_hybrid.scheduler.policy.job_queue import JobQueue, urgency
from dask_hybrid.scheduler.policy.tasks import Task, TaskKind
from dask_hybrid.scheduler.policy.workers import WorkerModel


@dataclass(eq=False)
class PolicyState:
    queue: JobQueue
    durations: Durations
    # Whether a user's restriction allows a worker, and seconds for a task's inputs to reach one
    # (None: one that has none of them).
    permits: Callable[[Hashable, WorkerModel], bool]
    transfer: Callable[[Task, WorkerModel | None], float]
    workers: dict[str, WorkerModel] = field(default_factory=dict)
    places: dict[str, list[WorkerModel]] = field(default_factory=dict)  # by address and by node
    slots: Counter[str] = field(default_factory=Counter)
    # The processes, with their pool, that have or are loading each setup.
    loaded: dict[str, set[tuple[Hashable, str]]] = field(default_factory=dict)
    failing: set[str] = field(default_factory=set)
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
        jobs = self.queue.jobs if self.has_priorities else ()
        return min((urgency(job) for job in jobs if job.ready), default=0)

    def failing_in(self, kind: TaskKind) -> tuple[str, ...]:
        """The code of `kind`'s functions that have failed on a GPU and must stay on the CPU."""
        codes = (name.rpartition(":")[2] for name in kind.model.functions) if self.failing else ()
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
