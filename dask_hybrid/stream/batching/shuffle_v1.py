"""The shuffle of an epoch that began under a state of version 1. The reader uses it to finish one.

Each block that arrives ends a round, and a block's keys spread its samples over four rounds, or
fewer at either end of the cycle.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dask_hybrid.stream.batching.shuffle_buffer import Slab, merge_sorted
from dask_hybrid.stream.collation import cut
from dask_hybrid.stream.order.progress import Progress, ranges_of
from dask_hybrid.stream.order.splits import BlockSpec, Split
from dask_hybrid.stream.stages.blocks import SampleBlock, bytes_of

_ROUNDS = 4


@dataclass(eq=False)
class _OpenBlock:
    block: SampleBlock
    times: np.ndarray  # of its samples, in rounds
    released: int = 0


class RoundsBuffer:
    """It has the interface of `ShuffleBuffer`."""

    lookahead = 1

    def __init__(
        self,
        splits: Sequence[Split],
        specs: Sequence[BlockSpec],
        progress: Progress,
        *,
        ordered: bool,
    ) -> None:
        self._progress = progress
        # In order, the splits that an earlier run finished keep their rounds.
        self._rounds = len(splits if ordered else specs)
        self._turns = iter([spec.number for spec in specs] if ordered else range(len(specs)))
        self._open: list[_OpenBlock] = []
        self._slabs: deque[Slab] = deque()

    @property
    def nbytes(self) -> int:
        return sum(each.block.nbytes for each in self._open)

    @property
    def is_filling(self) -> bool:
        return bool(self._open)

    def add(self, block: SampleBlock) -> None:
        turn = next(self._turns)
        start, stop = max(turn, min(_ROUNDS, self._rounds) - 1), min(turn + _ROUNDS, self._rounds)
        times = np.minimum(start + block.keys / 2.0**64 * (stop - start), np.nextafter(stop, 0))
        if len(times):
            self._open.append(_OpenBlock(block, times))
        else:
            self._progress = self._progress.with_finished(ranges_of([block.spec.number]))
        self.flush(turn + 1)

    def flush(self, until: float = math.inf) -> None:
        parts, times, spans = [], [], []
        for each in self._open:
            start, each.released = each.released, int(each.times.searchsorted(until))
            if start < each.released:
                parts.append(cut(each.block.values, start, each.released))
                times.append(each.times[start : each.released])
                spans.append((each.block.spec.number, each.block.keys, start))
        self._open = [each for each in self._open if each.released < len(each.times)]
        if parts:
            order = np.argsort(np.concatenate(times), kind="stable")
            origins = np.repeat(np.arange(len(parts)), list(map(len, times)))[order]
            progress_after = partial(_progress_after, self._progress, spans, origins)
            samples = merge_sorted(parts, times)
            self._slabs.append(Slab(samples, len(order), bytes_of(samples), progress_after))
            self._progress = progress_after(len(order))

    def next_slab(self) -> Slab | None:
        return self._slabs.popleft() if self._slabs else None


def _progress_after(
    progress: Progress,
    spans: Sequence[tuple[int, np.ndarray, int]],
    origins: np.ndarray,
    consumed: int,
) -> Progress:
    counts = np.bincount(origins[:consumed], minlength=len(spans)).tolist()
    for (number, keys, start), count in zip(spans, counts, strict=True):
        if start + count == len(keys):
            progress = progress.with_finished(ranges_of([number]))
        elif count:
            progress = progress.with_partial(ranges_of([number]), int(keys[start + count - 1]))
    return progress
