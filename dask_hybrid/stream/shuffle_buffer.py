"""Putting the samples of the blocks that arrive into their final order, for the reader.

Blocks are collected into groups, and a group's samples leave in the order of their sort keys. That
shuffles the group evenly, and one key says how much of it has been consumed. Without shuffling,
each block is a group.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_hybrid.stream.collation import cut, interleave
from dask_hybrid.stream.order import BlockSpec, Layout, Progress, Ranges, Split, ranges_of
from dask_hybrid.stream.stage import SampleBlock, bytes_of

# A group is copied into its order in about this many steps. Once a batch would be slow where a
# group has thousands of blocks, and all at once would double its memory.
_SLABS = 32
_SMALLEST_SLAB = 1 << 20  # bytes


class Slab(NamedTuple):
    """Consecutive samples of the final order."""

    samples: Any  # columns, or a list
    length: int
    nbytes: int
    progress_after: Callable[[int], Progress]  # given how many of them have been consumed


class ShuffleBuffer:
    """Orders one cycle over `splits`, of which `specs` are left.

    Attributes
    ----------
    nbytes
        Of the blocks that it holds.
    lookahead
        How many blocks the next group is likely to need.
    """

    def __init__(
        self,
        layout: Layout,
        splits: Sequence[Split],
        specs: Sequence[BlockSpec],
        progress: Progress,
        *,
        ordered: bool,
    ) -> None:
        self.nbytes = 0
        self.lookahead = 1
        self._layout, self._progress = layout, progress
        self._total = sum(not split.is_padding for split in splits)
        self._grouped = self._total - sum(not spec.split.is_padding for spec in specs)
        # The group that a state was saved in is formed again as it was.
        self._resumed = sum(spec.after is not None for spec in specs) if ordered else 0
        self._filling: list[SampleBlock] = []
        self._filled_bytes = 0
        self._closed: deque[Iterator[Slab]] = deque()

    @property
    def is_filling(self) -> bool:
        """Whether some samples wait for more blocks."""
        return bool(self._filling)

    def add(self, block: SampleBlock) -> None:
        self.nbytes += block.nbytes
        layout, split = self._layout, block.spec.split
        if split.is_padding:  # It comes last, so that no state in mid-epoch has repeated a sample.
            self._closed.append(self._drain([block]))
            return
        self._filling.append(block)
        measured = layout.sample_bytes is None
        self._filled_bytes += block.nbytes if measured else layout.assumed_bytes(split.size)
        mean_bytes = self._filled_bytes / len(self._filling)
        self.lookahead = self._resumed or layout.group_size(self._grouped, self._total, mean_bytes)
        if len(self._filling) >= self.lookahead:
            self.flush()
            # The next group may be larger, and must be prepared while this one is consumed.
            self.lookahead = layout.group_size(self._grouped, self._total, mean_bytes)

    def flush(self) -> None:
        """Close the group that is being filled."""
        if self._filling:
            self._closed.append(self._drain(self._filling))
            self._grouped += len(self._filling)
            self._filling, self._filled_bytes, self._resumed = [], 0, 0

    def next_slab(self) -> Slab | None:
        """None if it needs more blocks."""
        while self._closed:
            if (slab := next(self._closed[0], None)) is not None:
                return slab
            self._closed.popleft()
        return None

    def _drain(self, group: list[SampleBlock]) -> Iterator[Slab]:
        numbers, before = ranges_of(block.spec.number for block in group), self._progress
        self._progress = before.with_finished(numbers)
        blocks = [block for block in group if len(block.keys)]
        nbytes = sum(block.nbytes for block in group)
        if len(blocks) == 1:
            (block,) = blocks
            self.nbytes -= nbytes
            progress = partial(_progress_after, before, numbers, block.keys, len(block.keys))
            yield Slab(block.values, len(block.keys), nbytes, progress)
            return
        left = sum(len(block.keys) for block in blocks)
        for samples, keys in _merge_by_key(blocks, self._layout.buffer_bytes):
            progress = partial(_progress_after, before, numbers, keys, left)
            left -= len(keys)
            yield Slab(samples, len(keys), bytes_of(samples), progress)
        self.nbytes -= nbytes


def _progress_after(
    before: Progress, group: Ranges, keys: np.ndarray, left: int, consumed: int
) -> Progress:
    if consumed == left:
        return before.with_finished(group)
    return before.with_partial(group, int(keys[consumed - 1]))


def _merge_by_key(
    blocks: Sequence[SampleBlock], buffer_bytes: int
) -> Iterator[tuple[Any, np.ndarray]]:
    """The samples and their keys, for one range of keys after another."""
    if not blocks:
        return
    lengths = [len(block.keys) for block in blocks]
    # Overlapping windows take more than their block does.
    first_bytes = bytes_of(cut(blocks[0].values, 0, 1))
    nbytes = max(sum(block.nbytes for block in blocks), first_bytes * sum(lengths))
    count = min(1 + nbytes // max(buffer_bytes // _SLABS, _SMALLEST_SLAB), sum(lengths))
    edges = np.array([(n << 64) // count for n in range(1, count)], np.uint64)
    bounds = [[0, *block.keys.searchsorted(edges).tolist(), len(block.keys)] for block in blocks]
    for n in range(count):
        spans = [(block, at[n], at[n + 1]) for block, at in zip(blocks, bounds, strict=True)]
        if spans := [(block, start, stop) for block, start, stop in spans if start < stop]:
            keys = [block.keys[start:stop] for block, start, stop in spans]
            parts = [cut(block.values, start, stop) for block, start, stop in spans]
            yield merge_sorted(parts, keys), np.sort(np.concatenate(keys))


def merge_sorted(parts: Sequence[Any], keys: Sequence[np.ndarray]) -> Any:
    """The samples of all `parts`, in the order of their `keys`."""
    order = np.argsort(np.concatenate(keys), kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return interleave(
        parts, np.split(places, np.cumsum([len(each) for each in keys[:-1]], dtype=int))
    )
