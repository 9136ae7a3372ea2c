"""The turns in which the sources of `dh.mix` give their samples. The producer follows them.

A source's k-th sample is due at the time (k + 1/2) / weight, and samples leave in the order of
those times. So every batch is as near to the weights as whole numbers allow, and the counts so far
say all that resuming needs.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from dask_hybrid.stream.order.splits import Sharding


def turns(weights: Sequence[float], taken: Sequence[int]) -> Iterator[int]:
    """The source of each sample from now on, after each source has given `taken`."""
    due = sorted((_time(count, weights[n]), n, count) for n, count in enumerate(taken))
    while True:
        _, source, count = due[0]
        yield source
        heapq.heapreplace(due, (_time(count + 1, weights[source]), source, count + 1))


def mixed_sharding(sharding: Sharding) -> Sharding:
    """How each source is divided between the ranks: evenly, and whatever the batches are."""
    return Sharding(sharding.rank, sharding.world_size, 1, False, False, None)


def quota(length: int | None, sharding: Sharding) -> float:
    """The most samples that a rank takes from a source, so that all ranks stop together."""
    if length is None or sharding.batches_per_epoch:
        return math.inf
    if sharding.pad or sharding.drop_last:
        return length // sharding.world_size
    start, stop = sharding.own_range(length, exact=True)
    return stop - start


def mixed_batches(weights: Sequence[float], lengths: Sequence[int], sharding: Sharding) -> int:
    samples = _mixed_samples(weights, [int(quota(length, sharding)) for length in lengths])
    size = sharding.batch_size
    return samples // size if sharding.drop_last else -(-samples // size)


def _mixed_samples(weights: Sequence[float], lengths: Sequence[int]) -> int:
    """How many samples leave before it is the turn of a source that has run out."""
    end = min((_time(length, weights[n]), n) for n, length in enumerate(lengths))

    def given_by(source: int) -> int:
        samples = range(lengths[source])
        return bisect_left(samples, end, key=lambda k: (_time(k, weights[source]), source))

    return sum(map(given_by, range(len(lengths))))


def _time(sample: int, weight: float) -> float:
    return (sample + 0.5) / weight
