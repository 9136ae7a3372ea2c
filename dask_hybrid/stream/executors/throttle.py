"""How many tasks a stream keeps in flight, and how much each holds. No I/O, no clock."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

_RESERVE = 4  # finished tasks to keep in hand, however slow the consumer
_WORTHWHILE = 0.1  # seconds of work beside which a task's overhead is small
_LARGEST_GROUP = 256


@dataclass
class Throttle:
    """Seeks the least parallelism that keeps the buffer filled. It lasts from epoch to epoch."""

    limit: int  # bytes
    most: int = 1  # more tasks in flight than this would only queue
    width: int = 0  # tasks that may be in flight
    share_bytes: float | None = None
    share_seconds: float | None = None
    _stretch: list[tuple[int, int]] = field(default_factory=list)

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
        if running + in_hand >= self._depth:  # It is working off what a greater width left.
            return
        # Tasks often end in waves, so judge by the extremes of a stretch.
        self._stretch.append((in_hand, running))
        if len(self._stretch) >= max(_RESERVE, 2 * running):
            fewest = min(in_hand for in_hand, _ in self._stretch)
            busiest = max(running for _, running in self._stretch)
            self._stretch.clear()
            if fewest < self.width // 2:
                self.width = min(self.width + 1, self.most)
            elif fewest >= _RESERVE - 1:
                self.width = min(self.width, max(busiest + 1, self.width // 2))

    @property
    def _depth(self) -> int:
        """The most tasks in flight and in hand together."""
        return self.width + max(_RESERVE, self.width)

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
        if running >= self.width or running + in_hand >= self._depth:
            return False
        if self.share_bytes is None:
            return running + in_hand < 2
        return held + shares * self.share_bytes <= self.limit
