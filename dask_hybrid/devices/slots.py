"""A semaphore whose waiters have priorities, and may each want a different amount."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any


class Slots:
    """Threads wait their turn by priority. One that wants more than there is gets it all."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.holders: dict[Hashable, float] = {}
        self.taken: float = 0
        self._waiting: dict[Hashable, Any] = {}
        self._changed = threading.Condition()

    def acquire(self, holder: Hashable, amount: float, priority: Any) -> None:
        def is_turn() -> bool:
            fits = not self.holders or self.taken + amount <= self.capacity
            return fits and min(self._waiting, key=self._waiting.__getitem__) is holder

        with self._changed:
            self._waiting[holder] = priority
            self._changed.wait_for(is_turn)
            del self._waiting[holder]
            self.holders[holder] = amount
            self.taken = sum(self.holders.values())
            self._changed.notify_all()

    def release(self, holder: Hashable) -> None:
        """Give back what `holder` has, if anything. Any thread may call it."""
        with self._changed:
            self.holders.pop(holder, None)
            self.taken = sum(self.holders.values())
            self._changed.notify_all()
