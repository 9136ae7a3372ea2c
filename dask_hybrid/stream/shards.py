"""Which samples a rank takes in an epoch, and in what order. No I/O, no Dask.

Within its piece a sample has a *code*: its position, and below that its number among the results
of a `flatten`. Its *key* is the code, or when shuffling a hash of it, and samples leave a piece in
the order of their keys. So a sample's turn does not depend on which others a filter drops, and
one key says how much of a piece has been consumed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dask_hybrid.stream.options import StreamOptions

SUB_BITS = 32
SUB_MASK = (1 << SUB_BITS) - 1


class Share(NamedTuple):
    """One piece, or the part of it that falls to this rank."""

    piece: int
    span: tuple[int, int] | None = None  # of its samples, in the order of their keys
    stripe: tuple[int, int] | None = None  # (r, n): every n-th sample, from the r-th


@dataclass(frozen=True)
class Ticket:
    """A share in one epoch."""

    number: int  # counts the rank's shares, and goes on counting if the epoch starts over
    share: Share
    seed: int
    epoch: int
    lap: int  # how often the epoch has started over
    shuffle: bool
    size: int | None  # samples in the whole piece before any filter, if known
    after: int | None = None  # the key of the last sample that was consumed

    def keys(self, codes: np.ndarray) -> np.ndarray:
        if not self.shuffle:
            return codes
        path = self.epoch, self.lap, self.share.piece, 0, 0  # of a length that no dh.rng() has
        salt = np.random.SeedSequence(self.seed, spawn_key=path).generate_state(1, np.uint64)
        return scramble(codes + salt)

    def select(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `codes` the samples are that it has yet to give, in order; and their keys."""
        keys = self.keys(codes)
        wanted = np.ones(len(codes), bool)
        if self.share.span:
            assert self.size is not None
            first_lap = replace(self, lap=0).keys  # A rank keeps its samples when it starts over.
            turns = np.sort(first_lap(codes_for(self.size)))[slice(*self.share.span)]
            wanted &= (turns[0] <= (theirs := first_lap(codes))) & (theirs <= turns[-1])
        if self.share.stripe:
            rank, ranks = self.share.stripe
            wanted &= ((codes >> SUB_BITS) + (codes & SUB_MASK)) % ranks == rank
        if self.after is not None:
            wanted &= keys > np.uint64(self.after)
        places = np.flatnonzero(wanted)
        places = places[np.argsort(keys[places], kind="stable")]
        return places, keys[places]


def codes_for(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint64) << np.uint64(SUB_BITS)


def scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: one to one, so keys never tie, and the same in every NumPy."""
    x = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permutation(count: int, *entropy: int) -> np.ndarray:
    salt = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    return np.argsort(scramble(np.arange(count, dtype=np.uint64) + salt))


def samples_per_rank(total: int, options: StreamOptions) -> int:
    """How many of `total` samples each rank gives in an epoch, padded or trimmed."""
    count = -(-total // options.world_size)
    if options.drop_last:
        count = total // (options.world_size * options.batch_size) * options.batch_size
    return count


def shares_for(
    pieces: int, sizes: Sequence[int] | None, options: StreamOptions, epoch: int, *, exact: bool
) -> list[Share]:
    """This rank's shares, in the epoch's order.

    `sizes` are those of the pieces, if known, and `exact` says that no sample of them is dropped.
    """
    rank, ranks = options.rank, options.world_size
    order: Sequence[int] = range(pieces)
    if options.shuffle:
        order = permutation(pieces, options.seed, epoch).tolist()
    if sizes is None:
        dealt = pieces - pieces % ranks
        striped = [Share(piece, stripe=(rank, ranks)) for piece in order[dealt:]]
        return [*map(Share, order[rank:dealt:ranks]), *striped]
    total = sum(sizes)
    if exact and options.batches_per_epoch is None:
        count = samples_per_rank(total, options)
        start = rank * count
    else:
        start = total * rank // ranks
        count = total * (rank + 1) // ranks - start
        if exact and options.batches_per_epoch:  # with fewer samples than ranks, some must share
            count = min(max(count, 1), options.batches_per_epoch * options.batch_size)
    if not total:
        return []
    start %= total
    padding = start + count - total
    return [*_run(order, sizes, start, start + count), *_run(order, sizes, 0, padding)]


def _run(order: Sequence[int], sizes: Sequence[int], start: int, stop: int) -> list[Share]:
    """The samples from `start` to `stop` of the pieces laid end to end."""
    shares, offset = [], 0
    for piece in order:
        if offset >= stop:
            break
        span = max(start - offset, 0), min(stop - offset, sizes[piece])
        if span[0] < span[1]:
            shares.append(Share(piece, None if span == (0, sizes[piece]) else span))
        offset += sizes[piece]
    return shares
