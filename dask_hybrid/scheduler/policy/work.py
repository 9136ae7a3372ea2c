"""The work that is left, and the order in which it should run.

A job is made of task sets of one kind, and those of buckets of one size. `JobQueue` orders the
jobs, `CriticalPath` the tasks within one, and `Backpressure` holds back those that would only fill
memory.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from dask_hybrid.core.durations import Signature, size_class

SAME_JOB = 0.1  # a client's submissions at most this many seconds apart are one job

# Seconds from the end of a task to the start of one that waited for it. Without it, `wavefront`
# takes a fifth longer.
HANDOVER = 0.003
SLICE = 2000  # tasks ranked in one round of dispatch, which bounds how long it holds the event loop

MIN_THROTTLE_BYTES = 2 * 2**20  # bytes that are never worth holding a task back for
PIECES_A_SLOT = 1.5  # one in use, and enough in hand to hide a transfer
GROWTH = 4  # a task whose result is this many times its input is a producer in its own right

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
    is_light
        Whether it is too little work to plan for, so that the task just goes to one of its homes.
    """

    nbytes: float = 0.0
    own_bytes: float = 0.0
    homes: tuple[str, ...] = ()
    place: str | None = None
    consumes: float = 0.0
    destination: str | None = None
    is_light: bool = False


NO_INPUTS = Inputs()


@dataclass(eq=False, slots=True)
class Task:
    """One attempt to run a key: waiting, then held, then sent to a worker.

    Attributes
    ----------
    suspect
        Whether it was on a worker that died. Dask blames every task that such a worker has, queued
        ones too, and fails one that is blamed too often. So a suspect shares no queue.
    repeatable
        Whether it may run twice at once. None until that has been asked.
    is_trial
        Whether it was sent such that another attempt at its key may overtake it.
    rival
        A trial's backup, or a backup's trial.
    has_lost
        Whether its result is no longer wanted. It keeps its slot until it ends.
    """

    key: Any  # which only the policy's callers read
    priority: Priority
    task_set: TaskSet
    feeds: bool = False  # whether its result is an intermediate
    barrier: Hashable = None  # the key that its whole stage waits for
    suspect: bool = False
    repeatable: bool | None = None
    node: Node | None = None  # if other tasks come before or after it
    tail: float = 0.0  # seconds on the longest path after it
    home: str = ""  # the worker that will have its input, as that is being read there
    read_for: Task | None = None  # the task that got its home when this one was sent
    inputs: Inputs = NO_INPUTS
    bucket: SizeBucket | None = None
    held: bool = False  # ready, and not yet sent
    tie: int = field(default_factory=_ties.__next__)
    worker: Any = None  # the `cluster.WorkerModel` that it was sent to
    start: float = 0.0  # when its slot is thought to have begun on it
    expected: float = 0.0  # seconds in the slot
    guessed: bool = False  # whether it was sent with no measurement of that
    loading: float | None = None  # of which setup, if it is the task that loads
    overlap: int = 0  # tasks that should run beside it, to hide its copies
    recalled: bool = False
    is_trial: bool = False
    rival: Task | None = None
    has_lost: bool = False

    @property
    def kind(self) -> TaskKind:
        return self.task_set.kind

    @property
    def job(self) -> Job:
        return self.task_set.job

    def set_tail(self, tail: float) -> None:
        """Change the length of the path after it, and with that its place in its bucket."""
        is_unsent = self.held or self.bucket is None
        if is_unsent and self.tail:
            self.task_set.tails.remove(self.tail)
        if is_unsent and tail:
            self.task_set.tails.add(tail)
        if self.held and self.bucket:
            self.bucket.withdraw(self)
            self.tail = tail
            self.bucket.insert(self)
        self.tail = tail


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
    produced: Intermediates = field(default_factory=lambda: Intermediates())
    homes: Counter[str] = field(default_factory=Counter)  # how many inputs each worker has had
    total: int = 0
    left: int = 0  # not finished
    sent: int = 0
    waiting: int = 0  # for inputs, in the stage that is running
    parked: int = 0  # in later stages
    is_serial: bool = True  # whether each task so far was ready only after the last had ended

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


class JobQueue:
    """Each arrival multiplies the estimate of every waiting job by `ageing`, so none starves."""

    def __init__(self, discipline: str = "tqdp", ageing: float = 0.75) -> None:
        self.discipline = discipline
        self.ageing = ageing
        self.jobs: dict[Job, None] = {}
        self._latest: dict[str, Job] = {}
        self._arrivals = 0

    def job_for(self, client: str, now: float) -> Job:
        """The job that a submission from `client` belongs to."""
        job = self._latest.get(client)
        if job is None or now - job.extended > SAME_JOB:
            self._arrivals += 1
            job = self._latest[client] = Job(client, now, now, now)
            job.arrivals_seen, job.waiting_since = self._arrivals, now
        elif now - job.announced > SAME_JOB:
            # A steady trickle is one job that stays short, and would otherwise age nobody.
            self._arrivals += 1
            job.arrivals_seen += 1
            job.announced = now
        job.extended = now
        return job

    def leave(self, job: Job) -> None:
        del self.jobs[job]
        if self._latest.get(job.client) is job:
            del self._latest[job.client]

    def forget(self, client: str) -> None:
        self._latest.pop(client, None)

    def started(self, job: Job, now: float) -> bool:
        """Reset a job's age, as it has had its turn; whether that may change the order."""
        aged = job.arrivals_seen < self._arrivals
        job.arrivals_seen, job.waiting_since = self._arrivals, now
        return aged and self.discipline == "tqdp"

    def ranked(
        self, jobs: Collection[Job], seconds: Callable[[Job], float], has_priorities: bool = False
    ) -> list[Job]:
        """Some of the jobs in the order to serve them, given the work that each has left."""
        if len(jobs) == 1:
            return list(jobs)

        def rank(job: Job) -> tuple[float, ...]:
            user = urgency(job.ready_buckets) if has_priorities else 0
            if self.discipline == "fifo":
                return user, job.arrived
            aged = seconds(job) * self.ageing ** (self._arrivals - job.arrivals_seen)
            return user, aged, job.waiting_since

        return sorted(jobs, key=rank)


def urgency(buckets: Iterable[SizeBucket]) -> float:
    """The best user's priority among the ready tasks of these buckets, negated."""
    return min((bucket.first().priority[0] for bucket in buckets), default=0)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A task's place in its graph, whether the policy manages the task or not."""

    kind: TaskKind
    successors: list[Node] = field(default_factory=list)
    tail: float = 0.0
    task: Task | None = None
    consumer: Node | None = None  # the hybrid task that gets its result
    done: bool = False

    def attach(self, task: Task) -> None:
        task.node, self.task = self, task
        task.set_tail(self.tail)


class CriticalPath:
    """The longest path after each task. `seconds` gives a kind's time on its fastest device.

    The lengths are worked out again when a duration changes by a fifth, a slice at a time, so that
    they cost time in proportion to the graph.
    """

    def __init__(self, seconds: Callable[[TaskKind], float]) -> None:
        self._seconds = seconds
        self._nodes: list[Node] = []  # each after its predecessors
        self._measured = 0  # how many of them have a length
        self._steps: dict[TaskKind, float] = {}  # the seconds on which the lengths rest
        self._is_stale = False
        self._pass: Iterator[Node] | None = None
        self._rested_at = 0.0
        self._finished = 0  # since the finished were last dropped

    def add(self, kind: TaskKind, predecessors: Iterable[Node] = ()) -> Node:
        node = Node(kind)
        for earlier in predecessors:
            earlier.successors.append(node)
        self._nodes.append(node)
        return node

    def measure_new(self, *, extends: bool) -> None:
        """Measure what was added. With `extends`, some of it follows tasks that were there."""
        for node in reversed(self._nodes[self._measured :]):
            self._measure(node)
        self._measured = len(self._nodes)
        self._is_stale |= extends

    def invalidate(self) -> None:
        self._is_stale = bool(self._nodes)

    def notice(self, kind: TaskKind) -> None:
        """Have the lengths follow a kind whose duration may have changed."""
        if (old := self._steps.get(kind)) is not None and not self._is_stale:
            self._is_stale = not 1 / 1.2 < (HANDOVER + self._seconds(kind)) / old < 1.2

    def advance(self, now: float) -> bool:
        """Measure the next slice, if a pass is due; whether any length may have changed."""
        if self._pass is None:
            if not self._is_stale or now < self._rested_at:
                return False
            self._nodes = [node for node in self._nodes if not node.done]
            self._measured = len(self._nodes)
            self._pass, self._is_stale = reversed(self._nodes[:]), False
            self._steps.clear()
        nodes = list(islice(self._pass, SLICE))
        for node in nodes:
            self._measure(node)
        if len(nodes) < SLICE:
            self._pass, self._rested_at = None, now + 5e-5 * len(self._nodes)
        return True

    @property
    def is_measuring(self) -> bool:
        return self._pass is not None

    def finished(self, node: Node) -> None:
        node.done, node.task, node.consumer = True, None, None
        node.successors = []
        self._finished += 1
        if self._finished > len(self._nodes) // 2 and self._measured == len(self._nodes):
            self._nodes = [node for node in self._nodes if not node.done]
            self._measured, self._finished = len(self._nodes), 0
            if not self._nodes:
                self._steps.clear()

    def _measure(self, node: Node) -> None:
        tail = 0.0
        for later in node.successors:
            if later.done:
                continue
            if (kind := later.kind) not in self._steps:
                self._steps[kind] = HANDOVER + self._seconds(kind)
            tail = max(tail, self._steps[kind] + later.tail)
            if node.consumer is None and kind.signature.functions:
                node.consumer = later
            elif node.consumer is None and kind.rearranges:
                node.consumer = later.consumer
        node.tail = tail
        if node.task is not None and node.task.tail != tail:
            node.task.set_tail(tail)


@dataclass(eq=False)
class Intermediates:
    """The intermediates in memory that descend from one task set."""

    keys: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)  # oldest first
    nbytes: float = 0.0
    piece: float = 0.0  # about the largest of them
    output: float | None = None  # bytes of the set's latest result


class Backpressure:
    """Keeps producers from running ahead of the tasks that consume their results.

    `awaits` says whether a result cannot be used up before more of a task set has run.
    """

    def __init__(self, awaits: Callable[[Hashable, TaskSet], bool]) -> None:
        self._awaits = awaits
        self.pieces: dict[Hashable, tuple[Intermediates, float]] = {}

    def consumed_by(self, inputs: Iterable[Hashable]) -> float:
        return sum(self.pieces[key][1] for key in inputs if key in self.pieces)

    def stored(
        self, key: Hashable, nbytes: float, inputs: Iterable[Hashable], task_set: TaskSet | None
    ) -> None:
        """Count an intermediate against the producer that it descends from, if any."""
        owned = [self.pieces[name] for name in inputs if name in self.pieces]
        produced, largest = max(owned, key=lambda piece: piece[1], default=(None, 0.0))
        if task_set is not None:
            task_set.produced.output = nbytes
            if nbytes > GROWTH * largest:
                produced = task_set.produced
        if produced is not None:
            self.freed(key)
            self.pieces[key] = produced, nbytes
            produced.keys[key] = None
            produced.nbytes += nbytes
            produced.piece = max(nbytes, 0.99 * produced.piece)

    def freed(self, key: Hashable) -> None:
        if piece := self.pieces.pop(key, None):
            del piece[0].keys[key]
            piece[0].nbytes -= piece[1]

    def is_awaited(self, task: Task) -> bool:
        """Whether holding `task` back would only keep earlier results in memory for longer."""
        keys = task.task_set.produced.keys
        return bool(keys) and self._awaits(next(iter(keys)), task.task_set)

    def is_full(self, task: Task, slots: int) -> bool:
        """Whether `task` is a producer whose earlier results already fill the window."""
        produced = task.task_set.produced
        output = produced.output or 0.0
        if not (task.feeds and produced.piece) or output <= GROWTH * task.inputs.consumes:
            return False
        limit = max(MIN_THROTTLE_BYTES, (math.ceil(PIECES_A_SLOT * slots) + 1) * produced.piece)
        return produced.nbytes + task.task_set.sent * max(output, produced.piece) >= limit
