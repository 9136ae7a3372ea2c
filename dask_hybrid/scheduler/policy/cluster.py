"""What the policy knows of the cluster, and its one model of time.

`WorkerModel` says when a worker will be free, `PolicyState` which workers may run a kind of task,
and `Timings` what that task would cost on each of them, its copies included.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from dask_hybrid.core.durations import Durations, Hardware, Point, Signature, size_class
from dask_hybrid.scheduler.policy.work import (
    JobQueue,
    ReadyBuckets,
    SizeBucket,
    Task,
    TaskKind,
    urgency,
)

OVERHEAD = 0.001  # seconds that a worker spends between two tasks
GAP = 0.004  # seconds for which a GPU idles between two tasks that do not overlap
STUCK = 0.25  # seconds that a task may wait behind an overdue one
DEVIANT = 1.3  # a worker is learned apart once three tasks in a row differ by this factor

# Guesses that stand in until there is a measurement. Were the pools thought equal, a cold
# `cholesky-8` would take half as long again.
UNKNOWN_SECONDS = {"gpu": 0.1, "cpu": 0.13}
UNKNOWN_SPEEDUP = 3.0


def remaining(expected: float, elapsed: float) -> float:
    """Seconds left of a task. One that is overdue is given as long again as it is late."""
    return abs(expected - elapsed)


@dataclass(eq=False)
class WorkerModel:
    """The policy's picture of a worker. A task that it was sent is in one of four collections.

    Attributes
    ----------
    running, queued
        In a slot, or waiting for one.
    fetching
        Waiting for their inputs, until the time given.
    passing
        Slices and joins, which take too little time to count.
    overlap, overlapping
        The tasks that it can run beyond its threads, so that copies hide behind kernels, and how
        many its last hybrid task had use for.
    links
        For each worker that it fetches from, when the transfers so far will have ended.
    """

    address: str
    hardware: Hardware
    threads: int = 1
    node: str = ""  # shared by the workers that share a file cache
    process: Hashable = None
    overlap: int = 0
    overlapping: int = 0
    host_room: float = sys.maxsize  # bytes of data that it can keep
    device_room: float = sys.maxsize
    running: list[Task] = field(default_factory=list)
    queued: dict[Task, None] = field(default_factory=dict)
    fetching: dict[Task, float] = field(default_factory=dict)
    passing: set[Task] = field(default_factory=set)
    queued_seconds: float = 0.0  # of the queued and the fetching
    links: dict[str, float] = field(default_factory=dict)
    # Tasks that Dask placed here itself.
    others: int = 0
    others_seconds: float = 0.0
    progress_at: float = 0.0  # when a task last ended here, or the worker ceased to be idle
    planned_until: float = 0.0  # when its last task that the plan asked for ends
    pace: float = 1.0  # its durations over those of its class
    sampled_at: float = 0.0  # on the busy clock
    delay: float = 0.0  # seconds that its tasks have lately spent on copies, outside a slot
    due: float | None = None  # when to look at it again
    warmed: dict[Signature, float] = field(default_factory=dict)  # when it first finished each
    _recent: deque[tuple[Point, float]] = field(default_factory=lambda: deque(maxlen=3))

    @property
    def pool(self) -> str:
        return self.hardware.pool

    @property
    def tasks(self) -> int:
        """Those that have or want a slot."""
        return len(self.running) + len(self.queued) + len(self.fetching)

    @property
    def sent(self) -> list[Task]:
        return [*self.running, *self.queued, *self.fetching, *self.passing]

    @property
    def idle(self) -> bool:
        """Whether a thread is free, and not spoken for."""
        return len(self.running) + len(self.fetching) + self.others < self.threads

    def has_input_of(self, task: Task) -> bool:
        return self.address in task.inputs.homes or self.node in task.inputs.homes

    def link_wait(self, source: str, now: float) -> float:
        """Seconds until a transfer from `source` could begin. Dask makes one at a time."""
        return max(0.0, self.links.get(source, 0.0) - now)

    def use_link(self, source: str, seconds: float, now: float) -> None:
        begins = now + self.link_wait(source, now)
        self.links = {peer: end for peer, end in self.links.items() if end > now}
        self.links[source] = begins + seconds

    def wait(self, now: float) -> float:
        """Seconds until a task sent now would start."""
        self._take_in_arrivals(now)
        if self.idle:
            return 0.0
        soonest = min(
            (remaining(t.expected, now - t.start) for t in self.running), default=math.inf
        )
        if free := self.threads - len(self.running):
            return min(soonest, self._behind(now) / free)
        return soonest + self._behind(now) / self.threads

    def free_in(self, now: float) -> list[float]:
        """For each thread, seconds until it has done all that it has."""
        self._take_in_arrivals(now)
        busy = [remaining(task.expected, now - task.start) for task in self.running]
        share = self._behind(now) / self.threads
        return [seconds + share for seconds in busy] + [share] * (self.threads - len(busy))

    def _behind(self, now: float) -> float:
        if not self.others:
            return self.queued_seconds
        width = min(self.others, self.threads)
        return self.queued_seconds + remaining(
            self.others_seconds, (now - self.progress_at) * width
        )

    def stuck(self, now: float) -> list[Task]:
        """The tasks that may be waiting here behind something that takes far too long."""
        is_fetching = any(end > now - STUCK for end in self.links.values())
        if is_fetching or len(self.running) + len(self.queued) + self.others <= self.threads:
            return []
        foreseen = self.delay + min((task.expected for task in self.running), default=0.0)
        if now - self.progress_at < STUCK + 2 * foreseen:
            return []
        return [*self.queued, *(self.running if self.others else ())]

    def may_queue(self, task: Task) -> bool:
        """Whether `task` can come without a suspect and a waiting task meeting here."""
        return self.idle or not (task.suspect or any(other.suspect for other in self.running))

    def add(self, task: Task, now: float, transfer: float = 0.0) -> None:
        task.worker, task.start = self, now
        if transfer > task.expected:
            self.fetching[task] = now + transfer
            self.queued_seconds += task.expected
        else:
            self._enqueue(task, now)

    def _enqueue(self, task: Task, now: float) -> None:
        if not (self.running or self.others):
            self.progress_at = now
        if len(self.running) < self.threads:
            task.start = now
            self.running.append(task)
        else:
            self.queued[task] = None
            self.queued_seconds += task.expected

    def _take_in_arrivals(self, now: float) -> None:
        for task in [task for task, arrives in self.fetching.items() if arrives <= now]:
            arrived = self.fetching.pop(task)
            self._no_longer_behind(task)
            self._enqueue(task, arrived)

    def remove(self, task: Task, now: float) -> None:
        task.worker = None
        if task in self.passing:
            self.passing.remove(task)
            return
        if not task.recalled:
            self.progress_at = now
        if task in self.fetching:
            del self.fetching[task]
        elif task in self.queued:
            del self.queued[task]
        else:
            self.running.remove(task)
            if not self.queued:
                return
            del self.queued[task := next(iter(self.queued))]
            task.start = now
            self.running.append(task)
        self._no_longer_behind(task)

    def _no_longer_behind(self, task: Task) -> None:
        is_last = not (self.queued or self.fetching)
        self.queued_seconds = 0.0 if is_last else self.queued_seconds - task.expected

    def is_first_call(self, signature: Signature, start: float, now: float) -> bool:
        if len(self.warmed) > 1000:
            self.warmed.clear()
        return start < self.warmed.setdefault(signature, now)

    def observe(self, point: Point, seconds: float) -> None:
        self._recent.append((point, seconds))

    def update_pace(self) -> None:
        """Compare its last tasks with what its class now predicts for them."""
        self.pace = 1.0
        if len(self._recent) == 3:
            # A few milliseconds more or less say nothing about a device.
            low, middle, high = sorted(
                (seconds + 0.005) / (point.seconds + 0.005) for point, seconds in self._recent
            )
            if low > DEVIANT or high < 1 / DEVIANT:
                self.pace = 2 ** (round(4 * math.log2(middle)) / 4)  # steps keep the groups few


@dataclass(eq=False)
class PolicyState:
    queue: JobQueue
    durations: Durations
    # Whether a user's restriction allows a worker, and seconds for a task's inputs to reach one.
    permits: Callable[[Hashable, WorkerModel], bool]
    transfer: Callable[[Task, WorkerModel], float]
    is_pure: Callable[[Task], bool]  # whether it is known to have no side effects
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
        task.task_set.is_serial &= bucket.ready + task.task_set.sent == 1
        if task.inputs.place and not task.home:
            task.task_set.homes.update(task.inputs.homes[:1])
        task.job.ready += 1
        if bucket.ready == 1:
            task.job.ready_buckets.add(bucket)
            self.ready_buckets.add(bucket)

    def release(self, task: Task) -> None:
        """A waiting or held task is sent, or is no longer wanted."""
        if task.tail:
            task.task_set.tails.remove(task.tail)
        if bucket := task.bucket:
            bucket.take(task)
            task.job.ready -= 1
            if not bucket.ready:
                task.job.ready_buckets.remove(bucket)
                self.ready_buckets.remove(bucket)

    def may_repeat(self, task: Task) -> bool:
        """Whether `task` may run on both pools at once."""
        if task.repeatable is None:
            is_free = task.kind.pool is None and task.kind.restriction is None and not task.suspect
            task.repeatable = is_free and bool(task.kind.signature.functions) and self.is_pure(task)
        return task.repeatable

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

    def can_run_on(self, kind: TaskKind, worker: WorkerModel) -> bool:
        return self.suits(kind, worker.hardware) and self.allows(kind, worker)

    def can_run(self, kind: TaskKind, pool: str | None = None) -> bool:
        """Whether any worker, or any in `pool`, may run `kind`."""
        workers = self.workers.values()
        return any(pool in (None, w.pool) and self.can_run_on(kind, w) for w in workers)

    def has_loaded(self, kind: TaskKind, worker: WorkerModel) -> bool:
        return all((worker.process, worker.pool) in self.loaded.get(s, ()) for s in kind.setups)

    def cpu_copies(self, kind: TaskKind) -> int:
        return max(sum(pool == "cpu" for _, pool in self.loaded.get(s, ())) for s in kind.setups)


class SpeedClass(NamedTuple):
    """Workers that are equally fast."""

    hardware: Hardware
    pace: float
    threads: int = 1
    overlap: int = 0


class Timing(NamedTuple):
    """One task's seconds on a class of worker.

    Attributes
    ----------
    slot
        In a slot: a CPU's thread, or a GPU's turn to run kernels.
    copies
        Besides, on copies to and from the device and on whatever else overlaps with kernels.
    network
        For its input to come from the other pool.
    interval
        Between two such tasks in one slot, which the slowest of those stages decides.
    """

    slot: float
    copies: float
    network: float
    interval: float
    is_measured: bool

    @property
    def latency(self) -> float:
        """From sending it to an idle worker until its end."""
        return self.network + self.copies + self.slot

    @property
    def overlap(self) -> int:
        """How many tasks must run beside it to keep a GPU's slot busy."""
        hidden = (self.copies + GAP) / self.slot
        return math.ceil(hidden) + 1 if hidden > 0.02 else 0


class Duration(NamedTuple):
    """A task's seconds in a slot and beside it, apart from its inputs' way there."""

    seconds: float
    delay: float
    is_measured: bool


class Timings:
    """Predictions at one moment.

    `elapsed` is the longest that a task of each kind and size has been running on each device. One
    that has not been measured will take at least that.
    """

    def __init__(self, state: PolicyState, now: float) -> None:
        self.state = state
        self.has_guesses = False
        self._workers = Counter(worker.pool for worker in state.workers.values())
        self._known: dict[tuple[SizeBucket, SpeedClass], Timing] = {}
        self.elapsed: dict[tuple[Signature, int, Hardware], float] = {}
        for worker in state.workers.values():
            for task in worker.running:
                if task.loading is None and task.bucket:
                    what = task.kind.signature, task.bucket.size, worker.hardware
                    self.elapsed[what] = max(self.elapsed.get(what, 0.0), now - task.start)

    def of(self, bucket: SizeBucket, speed: SpeedClass) -> Timing:
        if (timing := self._known.get((bucket, speed))) is None:
            timing = self._known[bucket, speed] = self._predict(bucket, speed)
            self.has_guesses |= not timing.is_measured
        return timing

    def way_back(self, bucket: SizeBucket) -> float:
        """Seconds for a task's result to reach a slot in the other pool."""
        state, latest = self.state, self.state.durations.latest(bucket.kind.signature)
        output = latest.output if latest else bucket.nbytes
        return output / state.bandwidth + output / state.link_rate

    def _predict(self, bucket: SizeBucket, speed: SpeedClass) -> Timing:
        state, hardware, signature = self.state, speed.hardware, bucket.kind.signature
        seconds, copies, is_measured = learned(state, bucket.kind, bucket.nbytes, hardware)
        if not is_measured:
            seconds = max(seconds, 2 * self.elapsed.get((signature, bucket.size, hardware), 0.0))
        slot = seconds * speed.pace + OVERHEAD
        moved = bucket.own_bytes
        if hardware.pool == "gpu" and signature.functions and bucket.place != "device":
            copies += moved / state.link_rate
        home = "gpu" if bucket.place == "device" else bucket.place
        network = moved / state.bandwidth if home not in (None, hardware.pool) else 0.0
        if network and bucket.place == "device":
            network += moved / state.link_rate
        threads = speed.threads
        interval = max(
            slot,
            (slot + copies) * threads / (threads + speed.overlap),
            network * threads / max(self._workers[home or "cpu"], 1),  # one transfer from each
        )
        return Timing(slot, copies, network, interval, is_measured)


def fastest_seconds(state: PolicyState, kind: TaskKind) -> float:
    """What the critical path counts for a task whose input does not exist yet."""
    nbytes = state.durations.typical_size(kind.signature)
    able = (hardware for hardware in state.hardware if state.suits(kind, hardware))
    seconds = (learned(state, kind, nbytes, hardware).seconds for hardware in able)
    return min(seconds, default=UNKNOWN_SECONDS["gpu"])


def setup_seconds(state: PolicyState, kind: TaskKind, hardware: Hardware) -> float | None:
    """Seconds to load there, or failing that on another device; None if never measured."""
    curves = state.durations.curves.get(kind.signature, {})
    alike = [other for other in curves if other.emulated == hardware.emulated]
    times = [curves[h].setup for h in sorted(alike, key=lambda other: other != hardware)]
    return next((seconds for seconds in times if seconds is not None), None)


def learned(state: PolicyState, kind: TaskKind, nbytes: float, hardware: Hardware) -> Duration:
    curve = state.durations.find(kind.signature, hardware)
    if (
        curve
        and (point := curve.nearest(nbytes))
        and (seconds := curve.predict(nbytes)) is not None
    ):
        return Duration(seconds, point.delay, curve.knows(size_class(nbytes)))
    return Duration(_guess(state, kind, nbytes, hardware), 0.0, False)


def _guess(state: PolicyState, kind: TaskKind, nbytes: float, hardware: Hardware) -> float:
    if not kind.signature.functions:
        return 0.0 if kind.rearranges else UNKNOWN_SECONDS["cpu"]
    curves = state.durations.curves.get(kind.signature, {})
    for other in sorted(curves, key=lambda other: other.pool != hardware.pool):
        seconds = curves[other].predict(nbytes)
        if seconds is not None and other.emulated == hardware.emulated:
            direction = (hardware.pool == "cpu") - (other.pool == "cpu")
            return seconds * UNKNOWN_SPEEDUP**direction
    return UNKNOWN_SECONDS[hardware.pool]
