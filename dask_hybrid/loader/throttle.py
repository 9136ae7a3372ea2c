"""How many tasks a stream keeps in flight, and how much each holds. No I/O, no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass

_RESERVE = 4  # finished tasks to keep in hand, however slow the consumer
_WORTHWHILE = 0.04  # seconds of work beside which a task's overhead is small
_LARGEST_GROUP = 256


@dataclass
class Throttle:
    """Seeks the least parallelism that keeps the buffer filled. It lasts from epoch to epoch."""

    limit: int  # bytes
    most: int = 1  # more tasks in flight than this would only queue
    width: int = 0  # tasks that may be in flight
    share_bytes: float | None = None
    share_seconds: float | None = None

    def fit(self, most: int, start: int) -> None:
        self.most = most
        self.width = min(self.width or start, most)

    def starved(self) -> None:
        """The consumer is waiting."""
        self.width = min(2 * self.width, self.most)

    def taken(self, in_hand: int, running: int) -> None:
        """A finished task was taken from the buffer, which has `in_hand` more."""
        if not in_hand:
            self.width = min(self.width + 1, self.most)
        elif in_hand >= max(_RESERVE - 1, running):
            self.width = max(self.width - 1, 1)

    def measured(self, shares: int, nbytes: int, seconds: float | None = None) -> None:
        # Believe a larger size or time at once, and a smaller one slowly.
        self.share_bytes = max(nbytes / shares, 0.9 * (self.share_bytes or 0))
        if seconds is not None:
            self.share_seconds = max(seconds / shares, 0.5 * (self.share_seconds or 0))

    def group(self, left: int) -> int:
        """How many of the `left` shares to put in the next task."""
        if self.share_seconds is None:
            return 1
        by_time = math.ceil(_WORTHWHILE / max(self.share_seconds, 1e-6))
        by_memory = self.limit / max(self.share_bytes or 0, 1) / (2 * self.most + _RESERVE)
        return max(1, int(min(by_time, by_memory, left / self.most, _LARGEST_GROUP)))

    def admits(self, shares: int, running: int, in_hand: int, held: float) -> bool:
        """Whether to start a task, with `held` bytes in memory or expected."""
        if running >= self.width or running + in_hand >= self.width + max(_RESERVE, self.width):
            return False
        if self.share_bytes is None:
            return running + in_hand < 2
        return held + shares * self.share_bytes <= self.limit
