"""How many tasks the prefetcher keeps in flight, and how much each holds. No I/O, no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_RESERVE = 4  # finished tasks to keep waiting, however slow the consumer
_WORTHWHILE = 0.1  # seconds of work beside which a task's overhead is small
_LONGEST = 0.8  # seconds of work in a task, once the first batches are on their way
_MOST_BLOCKS = 256  # in a task


class TaskCounts(NamedTuple):
    running: int
    finished: int  # and not yet taken


@dataclass
class Throttle:
    """Seeks the least parallelism that keeps the buffer filled. It lasts from epoch to epoch."""

    memory_limit: int
    most: int = 1  # more tasks in flight than this would only queue
    parallelism: int = 0  # tasks that may be in flight
    block_bytes: float | None = None
    block_seconds: float | None = None
    _recent: list[TaskCounts] = field(default_factory=list)

    @property
    def task_bytes(self) -> float:
        """A task's part of the memory limit."""
        return self.memory_limit / (2 * self.most + _RESERVE)

    def fit(self, most: int, start: int) -> None:
        self.most = most
        self.parallelism = min(self.parallelism or start, most)

    def on_starved(self) -> None:
        """The consumer is waiting."""
        self.parallelism = min(2 * self.parallelism, self.most)

    def on_taken(self, counts: TaskCounts) -> None:
        """A finished task was taken from the buffer, which left these `counts`."""
        if not counts.finished:
            self.parallelism = min(self.parallelism + 1, self.most)
        if sum(counts) >= self._depth:  # It is working off what more parallelism left.
            return
        # Tasks often end in waves, so judge by the extremes of several moments.
        self._recent.append(counts)
        if len(self._recent) >= max(_RESERVE, 2 * counts.running):
            fewest = min(each.finished for each in self._recent)
            busiest = max(each.running for each in self._recent)
            self._recent.clear()
            if fewest < self.parallelism // 2:
                self.parallelism = min(self.parallelism + 1, self.most)
            elif fewest >= _RESERVE - 1:
                self.parallelism = min(self.parallelism, max(busiest + 1, self.parallelism // 2))

    def on_measured(self, block_bytes: float, block_seconds: float) -> None:
        # Believe a larger size or time at once, and a smaller one slowly.
        self.block_bytes = max(block_bytes, 0.9 * (self.block_bytes or 0))
        self.block_seconds = max(block_seconds, 0.5 * (self.block_seconds or 0))

    def blocks_per_task(self, left: int, started: int = 0) -> int:
        """How many of the `left` blocks to put in the next task, after the cycle's `started`."""
        if self.block_seconds is None:
            return 1
        each = max(self.block_seconds, 1e-6)
        by_time = max(math.ceil(_WORTHWHILE / each), min(_LONGEST / each, 1 + started / 2))
        by_memory = self.task_bytes / max(self.block_bytes or 0, 1)
        by_share = math.ceil(left / self.most)  # so that the workers end together
        return max(1, int(min(by_time, by_memory, by_share, _MOST_BLOCKS)))

    def expected_bytes(self, blocks: int) -> float:
        """Of a task's result. A task stops at the block that takes it over `task_bytes`."""
        each = self.block_bytes or 0
        return min(blocks * each, self.task_bytes + each)

    def admits(self, blocks: int, counts: TaskCounts, held: float, *, for_shuffle: bool) -> bool:
        """Whether to start a task, with `held` bytes in memory or expected.

        `for_shuffle` says that the shuffle buffer's next group will need it.
        """
        if counts.running >= self.parallelism or (sum(counts) >= self._depth and not for_shuffle):
            return False
        if self.block_bytes is None:
            return sum(counts) < 2
        return held + self.expected_bytes(blocks) <= self.memory_limit

    @property
    def _depth(self) -> int:
        """The most tasks that are running and finished together."""
        return self.parallelism + max(_RESERVE, self.parallelism)
