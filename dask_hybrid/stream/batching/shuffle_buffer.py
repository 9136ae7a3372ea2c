"""Making batches of the parcels that arrive. No I/O, no Dask.

When shuffling, each arrival ends a round, and a parcel's keys spread its samples over four rounds
(fewer at either end). So a batch draws on four pieces, and every parcel is consumed from its
start, which is all that a checkpoint has to know.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_hybrid.stream.batching.collation import cut, join
from dask_hybrid.stream.stages.blocks import SampleBlock

ROUNDS = 4
#: How far a batch takes each share: to the key of its last sample there, or None for the end.
Advance = dict[int, int | None]


@dataclass(eq=False)
class _Open:
    number: int
    samples: Any
    keys: np.ndarray
    nbytes: int
    times: np.ndarray | None = None  # in rounds, of the samples that are not yet ready
    taken: int = 0


class ShuffleBuffer:
    def __init__(self, shuffle: bool, collate: Callable[[list[Any]], Any] | None) -> None:
        self._shuffle, self._collate = shuffle, collate
        self._open: dict[int, _Open] = {}
        self._held: list[_Open] = []
        self._turns: deque[np.ndarray] = deque()  # the share of each sample that is ready
        self._empty: list[int] = []
        self.ready = 0  # samples
        self.nbytes = 0

    @property
    def holds_back(self) -> bool:
        """Whether some samples wait for a later round."""
        return bool(self._held)

    def add(self, parcel: SampleBlock, turn: int, turns: int) -> None:
        """Take the parcel that is number `turn` of a lap's `turns`."""
        number, keys = parcel.ticket.number, parcel.keys
        assert keys is not None
        if not len(keys):
            self._empty.append(number)
        else:
            entry = self._open[number] = _Open(number, parcel.values, keys, parcel.nbytes)
            self.nbytes += entry.nbytes
            if self._shuffle:
                start, stop = max(turn, min(ROUNDS, turns) - 1), min(turn + ROUNDS, turns)
                times = start + keys / 2.0**64 * (stop - start)
                entry.times = np.minimum(times, np.nextafter(stop, 0))
                self._held.append(entry)
            else:
                self._make_ready(np.full(len(keys), number))
        self.release(turn + 1)

    def release(self, until: float = math.inf) -> None:
        """Make ready what is held back for the rounds before `until`."""
        numbers, times = [], []
        for entry in self._held:
            assert entry.times is not None
            count = entry.times.searchsorted(until)
            numbers.append(np.full(count, entry.number))
            times.append(entry.times[:count])
            entry.times = entry.times[count:] if count < len(entry.times) else None
        if numbers:
            self._held = [entry for entry in self._held if entry.times is not None]
            order = np.argsort(np.concatenate(times), kind="stable")
            self._make_ready(np.concatenate(numbers)[order])

    def _make_ready(self, shares: np.ndarray) -> None:
        if len(shares):
            self._turns.append(shares)
            self.ready += len(shares)

    def bytes_of(self, count: int) -> int:
        """About how much `count` samples take."""
        return self.nbytes * count // sum(len(entry.keys) for entry in self._open.values())

    def take(self, count: int) -> tuple[Any, Advance]:
        """A batch of the next `count` samples, which must be `ready`."""
        turns = self._next_turns(count)
        order = np.argsort(turns, kind="stable")
        places = np.split(order, np.flatnonzero(np.diff(turns[order])) + 1)
        advance: Advance = dict.fromkeys(self._empty)
        self._empty.clear()
        parts = []
        for place in places:
            entry = self._open[int(turns[place[0]])]
            parts.append(cut(entry.samples, entry.taken, entry.taken + len(place)))
            entry.taken += len(place)
            advance[entry.number] = int(entry.keys[entry.taken - 1])
            if entry.taken == len(entry.keys):
                advance[entry.number] = entry.samples = None
                self.nbytes -= self._open.pop(entry.number).nbytes
        return join(parts, places, self._collate), advance

    def _next_turns(self, count: int) -> np.ndarray:
        self.ready -= count
        found = []
        while count:
            turns = self._turns.popleft()
            if len(turns) > count:
                self._turns.appendleft(turns[count:])
            found.append(turns[:count])
            count -= len(found[-1])
        return np.concatenate(found)
