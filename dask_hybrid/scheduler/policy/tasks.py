"""The work that is left: jobs, made of batches of one kind, made of buckets of one size."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from dask_hybrid.durations.curves import Signature, size_class

if TYPE_CHECKING:
    from dask_hybrid.scheduler.policy.workers import WorkerModel

Priority = tuple[float, ...]  # as Dask's: the negated user's priority first, and lower runs sooner
_ties = count()


class TaskKind(NamedTuple):
    """Tasks that are alike in all that placement depends on, size aside."""

    model: Signature
    # "gpu" waits for a GPU worker; "cpu" uses GPU workers only while there is no CPU worker.
    pool: str | None = None
    libraries: frozenset[str | None] = frozenset()
    setups: tuple[str, ...] = ()
    cpu_copies: int | None = None
    restriction: Hashable = None  # the user's, which only the policy's `permits` can read


@dataclass(eq=False, slots=True)
class Task:
    """One attempt to run a key: waiting, then ready, then sent to a worker."""

    key: Hashable
    priority: Priority
    batch: TaskSet
    height: int = 0  # hybrid tasks on the longest path after it
    feeds: bool = False  # whether its result is an intermediate
    barrier: Hashable = None  # the key that its whole stage waits for
    bucket: SizeBucket | None = None
    held: bool = False  # ready, and not yet sent
    nbytes: float = 0.0  # of its inputs
    consumes: float = 0.0  # bytes of intermediates that it will free
    homes: tuple[str, ...] = ()  # the workers or nodes that have its input
    worker: WorkerModel | None = None
    start: float = 0.0  # when its slot is thought to have begun on it
    expected: float = 0.0  # seconds in the slot, as predicted when it was sent
    recalled: bool = False
    guessed: bool = False  # whether that prediction rested on no measurement
    loading: float | None = None  # of which setup, if it is the task that loads


class SizeBucket:
    """A batch's tasks of one size class."""

    def __init__(self, batch: TaskSet, nbytes: float) -> None:
        self.batch = batch
        self.kind = batch.kind
        self.nbytes = nbytes
        self.size = size_class(nbytes)
        self.seen = 0
        self.ready = 0
        self.ready_at: Counter[str] = Counter()
        self._heaps: dict[str | None, list[tuple[Priority, int, Task]]] = {}

    def push(self, task: Task) -> None:
        self.seen += 1
        self.ready += 1
        self.nbytes += (task.nbytes - self.nbytes) / self.seen
        task.bucket, task.held = self, True
        entry = task.priority, next(_ties), task
        heapq.heappush(self._heaps.setdefault(None, []), entry)
        for home in task.homes:
            self.ready_at[home] += 1
            heapq.heappush(self._heaps.setdefault(home, []), entry)

    def peek(self, home: str | None = None) -> Task | None:
        """The first ready task in Dask's order: of all, or of those whose input is at `home`."""
        heap = self._heaps.get(home)
        while heap and not heap[0][2].held:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def take(self, task: Task) -> None:
        task.held = False
        self.ready -= 1
        for home in task.homes:
            self.ready_at[home] -= 1
            self.peek(home)
        if not self.ready:
            self._heaps.clear()
            self.ready_at.clear()


@dataclass(eq=False)
class TaskSet:
    """A job's tasks of one kind."""

    job: Job
    kind: TaskKind
    buckets: dict[int, SizeBucket] = field(default_factory=dict)
    total: int = 0
    left: int = 0  # not finished
    sent: int = 0
    waiting: int = 0  # for inputs, in the stage that is running
    parked: int = 0  # in later stages
    least_height: int = 1 << 30

    def bucket(self, nbytes: float) -> SizeBucket:
        size = size_class(nbytes)
        return self.buckets.get(size) or self.buckets.setdefault(size, SizeBucket(self, nbytes))

    def demand(self) -> Iterator[tuple[SizeBucket, float]]:
        """Unsent tasks of the running stage by bucket, supposing that sizes stay as they were."""
        seen = sum(bucket.seen for bucket in self.buckets.values())
        for bucket in self.buckets.values():
            if tasks := bucket.ready + self.waiting * (bucket.seen / seen if seen else 1):
                yield bucket, tasks


@dataclass(eq=False)
class Job:
    """Submissions from one client, each within a moment of the last."""

    client: str
    arrived: float
    extended: float  # the last submission
    announced: float  # the last time that it counted as an arrival
    batches: dict[TaskKind, TaskSet] = field(default_factory=dict)
    arrivals_seen: int = 0  # the queue's count when it arrived or last started a task
    waiting_since: float = 0.0
    total: int = 0
    left: int = 0
    ready: int = 0

    def buckets(self) -> list[SizeBucket]:
        """Those with a ready task."""
        return [
            bucket
            for batch in self.batches.values()
            for bucket in batch.buckets.values()
            if bucket.ready
        ]
