"""What each worker is doing, and when it will want more."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from dask_hybrid.core.durations.curves import Hardware, Point, Signature
from dask_hybrid.scheduler.policy.tasks import Task

OVERHEAD = 0.001  # seconds that a worker spends between two tasks
PATIENCE = 0.25  # seconds that a task may wait behind an overdue one
DEVIANT = 1.3  # a worker is learned apart once three tasks in a row differ by this factor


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
    claims
        Unsent tasks whose input it has read in order to run them, with their seconds.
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
    claims: dict[Task, float] = field(default_factory=dict)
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
        if len(busy) == self.threads and not (self.queued_seconds or self.others):
            return busy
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
        is_fetching = any(end > now - PATIENCE for end in self.links.values())
        if is_fetching or len(self.running) + len(self.queued) + self.others <= self.threads:
            return []
        foreseen = self.delay + min((task.expected for task in self.running), default=0.0)
        if now - self.progress_at < PATIENCE + 2 * foreseen:
            return []
        return [*self.queued, *(self.running if self.others else ())]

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
