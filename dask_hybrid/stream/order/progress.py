"""How much of an epoch a rank has consumed. The shuffle buffer writes it, and states hold it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

#: A set of whole numbers, as sorted ranges that are apart. Each is a start and a stop.
Ranges = tuple[tuple[int, int], ...]


class PartlyConsumed(NamedTuple):
    """The splits from `start` to `stop`, whose samples were consumed up to the sort key `key`."""

    start: int
    stop: int
    key: int


@dataclass(frozen=True)
class Progress:
    """A rank's place in its splits, which are numbered from 0.

    Attributes
    ----------
    cycle
        How often the rank has started over in this epoch, to fill ``batches_per_epoch``.
    """

    cycle: int = 0
    finished: Ranges = ()
    partial: tuple[PartlyConsumed, ...] = ()

    def is_finished(self, number: int) -> bool:
        return any(start <= number < stop for start, stop in self.finished)

    def last_key(self, number: int) -> int | None:
        """The sort key up to which a split was consumed, if it was begun."""
        keys = (each.key for each in self.partial if each.start <= number < each.stop)
        return max(keys, default=None)

    def with_finished(self, splits: Ranges) -> Progress:
        partial = tuple(
            PartlyConsumed(start, stop, each.key)
            for each in self.partial
            for start, stop in without([(each.start, each.stop)], splits)
        )
        return Progress(self.cycle, merged([*self.finished, *splits]), partial)

    def with_partial(self, splits: Ranges, key: int) -> Progress:
        keys = {(each.start, each.stop): each.key for each in self.partial}
        for span in splits:
            keys[span] = max(key, keys.get(span, key))
        partial = tuple(PartlyConsumed(start, stop, last) for (start, stop), last in keys.items())
        return replace(self, partial=partial)


def ranges_of(numbers: Iterable[int]) -> Ranges:
    return merged((number, number + 1) for number in numbers)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def without(ranges: Iterable[tuple[int, int]], removed: Ranges) -> Iterator[tuple[int, int]]:
    for start, stop in ranges:
        first = bisect_right(removed, start, key=lambda span: span[1])
        for gap_start, gap_stop in removed[first:]:
            if gap_start >= stop:
                break
            if start < gap_start:
                yield start, gap_start
            start = gap_stop
        if start < stop:
            yield start, stop


def sliced(ranges: Ranges, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The `start`-th to the `stop`-th of the numbers in `ranges`."""
    passed = 0
    for first, end in ranges:
        low, high = max(start - passed, 0), min(stop - passed, end - first)
        if low < high:
            yield first + low, first + high
        passed += end - first


def count_of(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)
