"""What each worker is doing, and when it will want more."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from dask_hybrid.durations.curves import Hardware, Point, Signature
from dask_hybrid.scheduler.policy.tasks import Task

OVERHEAD = 0.001  # seconds that a worker spends between two tasks
PATIENCE = 0.25  # seconds that a task may wait behind an overdue one
DEVIANT = 1.3  # a worker is learned apart once three tasks in a row differ by this factor


def remaining(expected: float, elapsed: float) -> float:
    """Seconds left of a task. One that is overdue is given as long again as it is late."""
    return abs(expected - elapsed)


@dataclass(eq=False)
class WorkerModel:
    address: str
    hardware: Hardware
    threads: int = 1
    node: str = ""  # shared by the workers that share a file cache
    process: Hashable = None
    running: list[Task] = field(default_factory=list)
    queued: dict[Task, None] = field(default_factory=dict)
    queued_seconds: float = 0.0
    # Tasks that Dask placed here itself.
    others: int = 0
    others_seconds: float = 0.0
    progress_at: float = 0.0  # when a task last ended here, or the worker ceased to be idle
    planned_until: float = 0.0  # when its last task that the plan asked for ends
    pace: float = 1.0  # its durations over those of its class
    sampled_at: float = 0.0  # on the busy clock
    transfer: float = 0.0  # seconds that inputs have lately needed to reach it
    due: float | None = None  # when to look at it again
    warmed: dict[Signature, float] = field(default_factory=dict)  # when it first finished each
    _recent: deque[tuple[Point, float]] = field(default_factory=lambda: deque(maxlen=3))

    @property
    def pool(self) -> str:
        return self.hardware.pool

    @property
    def tasks(self) -> int:
        return len(self.running) + len(self.queued)

    @property
    def idle(self) -> bool:
        """Whether a thread is free."""
        return len(self.running) + self.others < self.threads

    def wait(self, now: float) -> float:
        """Seconds until a task sent now would start."""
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
        busy = [remaining(task.expected, now - task.start) for task in self.running]
        if len(busy) == self.threads and not (self.queued or self.others):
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
        if self.tasks + self.others <= self.threads:
            return []
        foreseen = min((task.expected for task in self.running), default=0.0)
        if now - self.progress_at < PATIENCE + 2 * foreseen:
            return []
        return [*self.queued, *(self.running if self.others else ())]

    def add(self, task: Task, now: float) -> None:
        task.worker, task.start = self, now
        if not (self.running or self.others):
            self.progress_at = now
        if len(self.running) < self.threads:
            self.running.append(task)
        else:
            self.queued[task] = None
            self.queued_seconds += task.expected

    def remove(self, task: Task, now: float) -> None:
        task.worker = None
        if not task.recalled:
            self.progress_at = now
        if task not in self.queued:
            self.running.remove(task)
            if not self.queued:
                return
            task = next(iter(self.queued))
            task.start = now
            self.running.append(task)
        del self.queued[task]
        self.queued_seconds = self.queued_seconds - task.expected if self.queued else 0.0

    def is_first_call(self, model: Signature, start: float, now: float) -> bool:
        if len(self.warmed) > 1000:
            self.warmed.clear()
        return start < self.warmed.setdefault(model, now)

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
                self.pace = 2 ** (round(4 * math.log2(middle)) / 4)  # steps keep the speeds few
