"""Which of a worker's keys have arrays on its GPU, within a budget.

The budget covers those arrays and what the running calls have reserved. To stay within it, the
key that was used longest ago leaves the device, by a download unless the host has it too.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any

from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray, map_device_arrays
from dask_hybrid.devices.containers import Position, numbered_leaves
from dask_hybrid.devices.libraries import Library

REMEASURE = 1.0  # seconds after which the device is asked again how much is free
SLACK = 1 / 4  # of the budget, which the pools may keep beyond it: freeing stalls the device


@dataclass(eq=False)
class Residency:
    """What the device has of one key's value, for as long as the worker has that value."""

    key: Hashable
    # By library, and by position among the value's leaves.
    arrays: dict[tuple[Library, Position], DeviceArray] = field(default_factory=dict)
    # A result that Dask's own store does not have. It holds DeviceArrays until it is evicted.
    result: Any = None
    host_bytes: int = 0  # the size of that result, as Dask counts it
    used: int = 0
    used_before: int = 0
    released: bool = False
    uploading: threading.Lock = field(default_factory=threading.Lock)

    @property
    def nbytes(self) -> int:
        return sum(array.footprint for array in self.arrays.values())


class DeviceMemory:
    """`limit` is the budget in bytes or, up to 1, as a share of what the device has free."""

    def __init__(self, limit: float) -> None:
        self.budget: float = sys.maxsize  # until a library has been asked
        self.resident_bytes = 0
        self.evictions = 0
        self._limit = limit
        self._measured_at = -math.inf
        self._reserved: dict[Hashable, tuple[float, bool]] = {}  # and whether it `has_thread`
        self._most_reserved = 0.0
        self._queue: list[Hashable] = []
        self._in_hand: dict[Hashable, int] = {}
        self._allocated = 0.0  # since the pools were last looked at
        self._resident: OrderedDict[Residency, None] = OrderedDict()  # least recently used first
        self._changes: dict[Hashable, bool] = {}
        self._evicting = threading.Lock()
        self._ticks = count(1)
        self._lock = threading.Condition()

    def measure(self, library: Library) -> None:
        """Set the budget anew, so that it follows models and other libraries' data."""
        if self._reserved or monotonic() - self._measured_at < REMEASURE:
            return
        self._measured_at = monotonic()
        if self._limit > 1:
            self.budget = self._limit
        elif (free := library.available_bytes()) is not None:
            # An emulated device has a fixed size, of which our arrays take nothing.
            self.budget = self._limit * (free + (self.resident_bytes if library.name else 0))
        self._most_reserved /= 2

    def reserve(self, holder: Hashable, nbytes: float, *, has_thread: bool) -> None:
        """Wait until `nbytes` fit beside the other running calls, or none runs, and make room.

        A holder that `has_thread`, one of the worker's own, waits only for others that have one.
        The rest may be waiting for that very thread.
        """

        def is_turn() -> bool:
            taken = [n for n, theirs in self._reserved.values() if theirs or not has_thread]
            # Running more calls at once is not worth the half of the budget that data can keep.
            room = max(self.budget / 2, self.budget - self.resident_bytes)
            fits = not taken or sum(taken) + nbytes <= room
            return fits and (has_thread or self._queue[0] is holder)

        with self._lock:
            self._queue.append(holder)
            self._lock.wait_for(is_turn)
            self._queue.remove(holder)
            self._reserved[holder] = nbytes, has_thread
            self._most_reserved = max(self._most_reserved, min(self._taken(), self.budget))
            self._allocated += nbytes
            self._lock.notify_all()
        self.evict(self._room())

    def unreserve(self, holder: Hashable) -> None:
        """Give back what `holder` has reserved, if anything. Any thread may call it."""
        with self._lock:
            self._reserved.pop(holder, None)
            self._lock.notify_all()

    def charge(self, holder: Hashable, nbytes: int) -> None:
        """Count the results that a running task has between its calls; 0 once it has ended."""
        with self._lock:
            self._allocated += nbytes
            self._in_hand[holder] = nbytes
            if not nbytes:
                del self._in_hand[holder]

    def make_room(self, holder: Hashable, nbytes: int) -> bool:
        """Evict so that a task's result of `nbytes` can stay; whether it can."""
        self.charge(holder, nbytes)
        if (target := self._room()) >= 0:
            self.evict(target)
        return target >= 0

    def _taken(self) -> float:
        return sum(nbytes for nbytes, _ in self._reserved.values())

    def _room(self) -> float:
        with self._lock:
            return self.budget - self._taken() - sum(self._in_hand.values())

    def trim(self) -> None:
        """Keep the libraries' pools from holding far more than the budget, in unused blocks."""
        if self._allocated > SLACK * self.budget:  # looking takes longer than a small task
            self._allocated = 0
            room = max(self._room() - self.resident_bytes, 0)
            libraries.free_cached_blocks(beyond=room + SLACK * self.budget)

    def clear(self) -> None:
        """Leave all of the device that we can to others."""
        self.evict(0)
        libraries.free_cached_blocks()

    def evict(self, target: float) -> None:
        """Bring what is resident down to `target` bytes."""
        with self._evicting:  # a victim's memory is free only once it has been downloaded
            while self.resident_bytes > target and self._evict_one():
                pass

    def _evict_one(self) -> bool:
        with self._lock:
            if (victim := next(iter(self._resident), None)) is None:
                return False
            result = victim.result
            self._drop(victim)
            self.evictions += 1
        # It may stay on the host for long.
        on_host = map_device_arrays(result, lambda array: array.to_host(may_pin=False))
        with self._lock:
            if victim.result is result:
                victim.result = on_host
        return True

    def touch(self, residency: Residency) -> None:
        with self._lock:
            residency.used_before, residency.used = residency.used, next(self._ticks)
            if residency in self._resident:
                self._resident.move_to_end(residency)

    def keep_result(self, residency: Residency, result: Any) -> None:
        """Count a result for which `make_room` has been called."""
        with self._lock:
            residency.result, residency.used = result, next(self._ticks)
            for position, leaf in numbered_leaves(result):
                if isinstance(leaf, DeviceArray):
                    self._add(residency, position, leaf)

    def keep_copy(self, residency: Residency, position: Position, array: DeviceArray) -> None:
        """Keep an upload if there is room, or if it displaces only data that has gone stale.

        Repeated passes over data that is larger than the device would evict each chunk just
        before its next use. So a chunk gives way only to one that was read twice since it was.
        """
        with self._lock:
            excess = self.resident_bytes + self._most_reserved + array.footprint - self.budget
            stale = []
            for other in self._resident:
                if excess <= 0 or other.used >= residency.used_before:
                    break
                if other.result is None:
                    stale.append(other)
                    excess -= other.nbytes
            if excess > 0 or residency.released:
                return
            for other in stale:
                self._drop(other)
            self.evictions += len(stale)
            self._add(residency, position, array)

    def stored_on_host(self, residency: Residency) -> None:
        """Dask's store has its result now. Its arrays stay as copies."""
        with self._lock:
            residency.result = None
            # Without the host's values, which would otherwise survive being spilled.
            residency.arrays = {at: each.view(each.array) for at, each in residency.arrays.items()}

    def drop_copies(self, residency: Residency) -> None:
        """The host's value may have changed."""
        with self._lock:
            if residency.result is None:
                self._drop(residency)

    def release(self, residency: Residency) -> None:
        with self._lock:
            self._drop(residency)
            self._changes.pop(residency.key, None)
            residency.result, residency.released = None, True

    def take_changes(self) -> dict[Hashable, bool]:
        """The keys that came to the device or were evicted since the last call, and which."""
        with self._lock:
            changes, self._changes = self._changes, {}
        return changes

    def _add(self, residency: Residency, position: Position, array: DeviceArray) -> None:
        residency.arrays[array.library, position] = array
        self.resident_bytes += array.footprint
        self._resident[residency] = None
        if residency.result is None:
            self._changes[residency.key] = True

    def _drop(self, residency: Residency) -> None:
        if residency in self._resident:
            del self._resident[residency]
            self.resident_bytes -= residency.nbytes
            self._changes[residency.key] = False
        residency.arrays = {}
