"""Grouping windows into tiles that follow the chunks, for aligned sources. No I/O, no Dask.

A tile is the region that one task reads. Its last windows reach into the next tile's chunks, which
both then read, so tiles are made large enough for that to at most double the reading.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

_MOST_READS = 2
_LARGEST_SLICE = 64 << 20  # bytes of a tile that is cut along the first dimension only


@dataclass(frozen=True)
class Axis:
    """A dimension along which there are windows. Rows are windows of size 1."""

    chunks: Sequence[int]
    size: int = 1
    stride: int = 1

    @cached_property
    def count(self) -> int:
        return max((sum(self.chunks) - self.size) // self.stride + 1, 0)

    def extent(self, windows: range) -> slice:
        """The elements that these windows cover."""
        return slice(windows.start * self.stride, (windows.stop - 1) * self.stride + self.size)


def tiles_along(axes: Sequence[Axis], nbytes: int) -> list[list[range]]:
    """For each axis of data of `nbytes`, the windows of each tile. The tiles are their product."""
    cuts = [_finest_cuts(axis) for axis in axes]
    if nbytes <= _LARGEST_SLICE * (len(cuts[0]) - 1):
        # Then no chunk at all is read more than twice, and windows come in C order.
        cuts[1:] = [each[:1] + each[1:][-1:] for each in cuts[1:]]
    while math.prod(reads := list(map(_mean_reads, axes, cuts))) > _MOST_READS:
        worst = reads.index(max(reads))
        cuts[worst] = cuts[worst][:-1:2] + cuts[worst][-1:]
    return [[range(start, stop) for start, stop in pairwise(each)] for each in cuts]


def _finest_cuts(axis: Axis) -> list[int]:
    """The first window of each tile, and the count, such that no chunk is in three tiles."""
    borders = [0, *accumulate(axis.chunks)]
    cuts, reached = [0], 0
    while cuts[-1] < axis.count:
        # A tile goes on to the end of its first chunk, and of those that the last tile read.
        border = borders[bisect_left(borders, max(cuts[-1] * axis.stride + 1, reached))]
        cuts.append(min(-(-border // axis.stride), axis.count))
        reached = axis.extent(range(cuts[-2], cuts[-1])).stop
    return cuts


def _mean_reads(axis: Axis, cuts: Sequence[int]) -> float:
    """How often an element is read, among those that are."""
    borders = [0, *accumulate(axis.chunks)]
    read = distinct = reached = 0
    for start, stop in pairwise(cuts):
        extent = axis.extent(range(start, stop))
        first = borders[bisect_right(borders, extent.start) - 1]
        end = borders[bisect_left(borders, extent.stop)]
        read, distinct, reached = read + end - first, distinct + end - max(first, reached), end
    return read / distinct if distinct else 1.0
