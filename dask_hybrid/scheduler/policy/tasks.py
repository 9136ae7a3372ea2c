"""The work that is left: jobs, made of task sets of one kind, made of buckets of one size."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from dask_hybrid.core.durations.curves import Signature, size_class

Priority = tuple[float, ...]  # as Dask's: the negated user's priority first, and lower runs sooner
_ties = count()


class TaskKind(NamedTuple):
    """Tasks that are alike in all that placement depends on, their inputs aside."""

    signature: Signature
    # "gpu" waits for a GPU worker; "cpu" uses GPU workers only while there is no CPU worker.
    pool: str | None = None
    libraries: frozenset[str | None] = frozenset()
    setups: tuple[str, ...] = ()
    cpu_copies: int | None = None
    restriction: Hashable = None  # the user's, which only the policy's `permits` can read
    rearranges: bool = False  # whether it only slices or joins arrays

    @property
    def constraint(self) -> Hashable:
        """Equal for kinds that the same workers may run."""
        capped = None if self.cpu_copies is None else (self.setups, self.cpu_copies)
        return self.pool, self.libraries, capped, self.restriction


class Inputs(NamedTuple):
    """What a ready task reads, and where that is.

    Attributes
    ----------
    own_bytes
        What must move for this task alone. An input that many tasks share moves once for all.
    homes
        The workers, or the nodes, that have its main input.
    place
        Where that input is: on a ``"cpu"`` worker, on a ``"gpu"`` worker's host, or on its
        ``"device"``. None if it is small, or does not exist yet.
    consumes
        The bytes of intermediates that the task will free.
    destination
        The worker that must run it, so that its result is there for later rounds.
    """

    nbytes: float = 0.0
    own_bytes: float = 0.0
    homes: tuple[str, ...] = ()
    place: str | None = None
    consumes: float = 0.0
    destination: str | None = None


NO_INPUTS = Inputs()


@dataclass(eq=False, slots=True)
class Task:
    """One attempt to run a key: waiting, then ready, then sent to a worker."""

    key: Hashable
    priority: Priority
    task_set: TaskSet
    feeds: bool = False  # whether its result is an intermediate
    barrier: Hashable = None  # the key that its whole stage waits for
    suspect: bool = False  # whether it was on a worker that died
    node: Any = None  # its `critical_path.Node`, if other tasks come before or after it
    tail: float = 0.0  # seconds on the longest path after it
    claimed_by: Any = None  # the worker that has read its input in order to run it
    inputs: Inputs = NO_INPUTS
    bucket: SizeBucket | None = None
    held: bool = False  # ready, and not yet sent
    tie: int = field(default_factory=_ties.__next__)
    worker: Any = None  # the `workers.WorkerModel` that it was sent to
    start: float = 0.0  # when its slot is thought to have begun on it
    expected: float = 0.0  # seconds in the slot, as predicted when it was sent
    overlap: int = 0  # tasks that should run beside it, to hide its copies
    recalled: bool = False
    guessed: bool = False  # whether that prediction rested on no measurement
    loading: float | None = None  # of which setup, if it is the task that loads

    @property
    def kind(self) -> TaskKind:
        return self.task_set.kind

    @property
    def job(self) -> Job:
        return self.task_set.job


def _urgency(task: Task) -> tuple[Any, ...]:
    return task.priority[0], -task.tail, task.priority, task.tie


class SizeBucket:
    """A task set's tasks whose inputs are of one size class and in one place.

    Its ready tasks are in order of the user's priority, then of the longest path after them, and
    then of Dask's order.
    """

    def __init__(self, task_set: TaskSet, nbytes: float, place: str | None) -> None:
        self.task_set = task_set
        self.kind = task_set.kind
        self.size = size_class(nbytes)
        self.place = place
        # Means over the tasks so far, as in `Inputs`.
        self.nbytes = self.own_bytes = nbytes
        self.seen = 0
        self.tasks = SortedList(key=_urgency)
        self.tasks_at: dict[str, SortedList] = {}  # by home
        self._in_dasks_order: list[tuple[Priority, int, Task]] = []

    @property
    def ready(self) -> int:
        return len(self.tasks)

    def push(self, task: Task) -> None:
        self.seen += 1
        self.nbytes += (task.inputs.nbytes - self.nbytes) / self.seen
        self.own_bytes += (task.inputs.own_bytes - self.own_bytes) / self.seen
        task.bucket, task.held = self, True
        self.insert(task)
        if task.feeds:
            heapq.heappush(self._in_dasks_order, (task.priority, task.tie, task))

    def take(self, task: Task) -> None:
        task.held = False
        self.withdraw(task)
        while self._in_dasks_order and not self._in_dasks_order[0][-1].held:
            heapq.heappop(self._in_dasks_order)

    def insert(self, task: Task) -> None:
        self.tasks.add(task)
        for home in task.inputs.homes:
            if home not in self.tasks_at:
                self.tasks_at[home] = SortedList(key=_urgency)
            self.tasks_at[home].add(task)

    def withdraw(self, task: Task) -> None:
        self.tasks.remove(task)
        for home in task.inputs.homes:
            self.tasks_at[home].remove(task)
            if not self.tasks_at[home]:
                del self.tasks_at[home]

    def first(self) -> Task:
        return self.tasks[0]

    def first_for_dask(self) -> Task:
        """The producer that Dask's order, which keeps memory low, would run next."""
        return self._in_dasks_order[0][-1] if self._in_dasks_order else self.first()


@dataclass(eq=False)
class TaskSet:
    """A job's tasks of one kind."""

    job: Job
    kind: TaskKind
    buckets: dict[tuple[int, str | None], SizeBucket] = field(default_factory=dict)
    tails: SortedList = field(default_factory=SortedList)  # of the unsent tasks that have one
    claimed: Counter[str] = field(default_factory=Counter)  # waiting tasks, by the claimant's pool
    homes: Counter[str] = field(default_factory=Counter)  # how many inputs each worker has had
    total: int = 0
    left: int = 0  # not finished
    sent: int = 0
    waiting: int = 0  # for inputs, in the stage that is running
    parked: int = 0  # in later stages

    def bucket(self, nbytes: float, place: str | None = None) -> SizeBucket:
        key = size_class(nbytes), place
        return self.buckets.get(key) or self.buckets.setdefault(
            key, SizeBucket(self, nbytes, place)
        )

    def demand(self, later: float) -> dict[SizeBucket, float]:
        """The ready tasks by bucket, and `later` more that are supposed to be like those so far.

        An input that does not exist yet will be made where it is needed, so it is on no worker.
        """
        tasks: dict[SizeBucket, float] = defaultdict(float)
        seen = sum(bucket.seen for bucket in self.buckets.values())
        for bucket in list(self.buckets.values()):
            tasks[bucket] += bucket.ready
            if later and (bucket.seen or not seen):
                like = self.bucket(bucket.nbytes, "device" if bucket.place == "device" else None)
                tasks[like] += later * bucket.seen / seen if seen else later / len(self.buckets)
        return {bucket: number for bucket, number in tasks.items() if number}

    def part_ahead(self, tail: float) -> float:
        """The part of the running stage's unsent tasks that has more than `tail` after it."""
        if tail < 0:
            return 1.0
        ahead = len(self.tails) - self.tails.bisect_right(tail)
        return min(1.0, ahead / max(self.left - self.sent - self.parked, 1))


class ReadyBuckets:
    """The buckets that have a ready task, oldest first, by which workers may run them."""

    def __init__(self) -> None:
        self.by_constraint: dict[Hashable, dict[SizeBucket, None]] = {}

    def __iter__(self) -> Iterator[SizeBucket]:
        return (bucket for buckets in self.by_constraint.values() for bucket in buckets)

    def add(self, bucket: SizeBucket) -> None:
        self.by_constraint.setdefault(bucket.kind.constraint, {})[bucket] = None

    def remove(self, bucket: SizeBucket) -> None:
        buckets = self.by_constraint[bucket.kind.constraint]
        del buckets[bucket]
        if not buckets:
            del self.by_constraint[bucket.kind.constraint]


@dataclass(eq=False)
class Job:
    """Submissions from one client, each within a moment of the last."""

    client: str
    arrived: float
    extended: float  # the last submission
    announced: float  # the last time that it counted as an arrival
    task_sets: dict[TaskKind, TaskSet] = field(default_factory=dict)
    ready_buckets: ReadyBuckets = field(default_factory=ReadyBuckets)
    planned_at: float | None = None  # first, which is a while after a large graph arrived
    arrivals_seen: int = 0  # the queue's count when it arrived or last started a task
    waiting_since: float = 0.0
    total: int = 0
    left: int = 0
    ready: int = 0


def set_tail(task: Task, tail: float) -> None:
    """Change the length of the path after a task, and with it the task's place in its bucket."""
    is_unsent = task.held or task.bucket is None
    if is_unsent and task.tail:
        task.task_set.tails.remove(task.tail)
    if is_unsent and tail:
        task.task_set.tails.add(tail)
    if task.held and task.bucket:
        task.bucket.withdraw(task)
        task.tail = tail
        task.bucket.insert(task)
    task.tail = tail
