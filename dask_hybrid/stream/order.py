"""Which samples a rank takes in an epoch, in what order, and how far it has come. No I/O.

A source is read in *pieces*, and a *split* is the part of one piece that falls to one rank. Within
its piece a sample has an *id*: its position, and below that its number among the results of a
`flatten`. Its *sort key* is the id, or when shuffling a hash of it, and samples leave a piece in
the order of their keys. So a sample's turn does not depend on which others a filter drops, and
one key says how much of a piece has been consumed.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

#: How an epoch is shuffled.
#:
#: ``"none"``: not at all.
#: ``"elements"``: the source's elements are dealt to the pieces anew, so no buffer is needed.
#: ``"groups"``: as many pieces as the buffer holds are shuffled together.
#: ``"dealt"``: the same, of pieces to which the samples were dealt at random once.
Shuffle = Literal["none", "elements", "groups", "dealt"]

VERSION = 3  # of the states that are written
FEWEST_PIECES = 4  # in a group, whatever the buffer holds
# Pieces that were dealt at random are mixed already. A wider group would only delay its batches.
_MOST_DEALT_PIECES = 32
_KEY_BYTES = 8
#: A set of whole numbers, as sorted ranges that are apart. Each is a start and a stop.
Ranges = tuple[tuple[int, int], ...]
ITEM_BITS = 32
ITEM_MASK = (1 << ITEM_BITS) - 1


@dataclass(frozen=True)
class Layout:
    """The choices that fix the order of one epoch. A state holds them, so that resuming keeps them.

    Attributes
    ----------
    version
        That of the state with which the epoch began.
    piece_size
        The most elements in a piece, where the source's elements are at hand.
    buffer_bytes
        About the most that a group holds.
    sample_bytes
        If set, groups are formed by this size of a sample and not by the true sizes, so that one
        rank can work out the groups of another.
    """

    version: int
    shuffle: Shuffle
    piece_size: int
    buffer_bytes: int = 0
    sample_bytes: int | None = None

    @property
    def has_groups(self) -> bool:
        return self.shuffle in ("groups", "dealt")

    def assumed_bytes(self, samples: int) -> int:
        return samples * ((self.sample_bytes or 0) + _KEY_BYTES)

    def group_size(self, first: int, total: int, split_bytes: float) -> int:
        """How many splits of this mean size to group, from the `first` of a rank's `total` on."""
        if not self.has_groups or first >= total:
            return 1
        most = max(FEWEST_PIECES, int(self.buffer_bytes / max(split_bytes, 1)))
        if self.shuffle == "dealt":  # Small groups come first, so that training starts soon.
            most = min(most, first + FEWEST_PIECES, _MOST_DEALT_PIECES)
        # Groups of one size, since a small last one would be mixed badly.
        groups = -(-(total - first) // most)
        return -(-(total - first) // groups)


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
        return Progress(self.cycle, self.finished, partial)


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


class Split(NamedTuple):
    piece: int
    piece_size: int | None = None  # before any filter
    span: tuple[int, int] | None = None  # of its samples, in the order of their keys
    stripe: tuple[int, int] | None = None  # (r, n): every n-th sample, from the r-th
    offset: int = 0  # of its first sample, with the epoch's pieces laid end to end
    is_padding: bool = False  # its samples are another split's too

    @property
    def size(self) -> int:
        """How many samples it has before any filter, where the piece's size is known."""
        return self.span[1] - self.span[0] if self.span else self.piece_size or 0


@dataclass(frozen=True)
class BlockSpec:
    """All that a worker must know to pick a split's samples and to seed their steps."""

    number: int  # among the rank's splits
    split: Split
    seed: int
    epoch: int
    cycle: int
    shuffle: bool
    after: int | None = None  # the key up to which it has been consumed

    def sort_keys(self, ids: np.ndarray) -> np.ndarray:
        if not self.shuffle:
            return ids
        path = self.epoch, self.cycle, self.split.piece, 0, 0  # of a length that no dh.rng() has
        salt = np.random.SeedSequence(self.seed, spawn_key=path).generate_state(1, np.uint64)
        return _scramble(ids + salt)

    def select(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `ids` the samples are that it has yet to give, in order; and their keys."""
        keys = self.sort_keys(ids)
        wanted = np.ones(len(ids), bool)
        if self.split.span:
            first_cycle = replace(self, cycle=0)  # A rank keeps its samples when it starts over.
            whole_piece = first_cycle.sort_keys(ids_for(self.split.piece_size or 0))
            own = np.sort(whole_piece)[slice(*self.split.span)]
            first_keys = first_cycle.sort_keys(ids)
            wanted &= (own[0] <= first_keys) & (first_keys <= own[-1])
        if self.split.stripe:
            rank, ranks = self.split.stripe
            wanted &= ((ids >> ITEM_BITS) + (ids & ITEM_MASK)) % ranks == rank
        if self.after is not None:
            wanted &= keys > np.uint64(self.after)
        places = np.flatnonzero(wanted)
        places = places[np.argsort(keys[places], kind="stable")]
        return places, keys[places]

    def remaining_keys(self) -> np.ndarray:
        """The keys of the samples that it has yet to give, if no step drops any."""
        return self.select(ids_for(self.split.piece_size or 0))[1]


@dataclass(frozen=True)
class Sharding:
    """The arguments that decide how samples are divided between ranks and batches.

    Attributes
    ----------
    equal
        Padding gives all ranks as many samples, and not only as many batches. The repeats then
        fall to the last ranks.
    """

    rank: int
    world_size: int
    batch_size: int
    drop_last: bool
    pad: bool
    batches_per_epoch: int | None
    equal: bool = False

    @property
    def pads_sparingly(self) -> bool:
        return self.pad and not (self.equal or self.drop_last or self.batches_per_epoch)

    def needs_padding(self, total: int, consumed: int) -> bool:
        """Whether a repeat must follow, if the rank has one and has `consumed` so many samples."""
        left = total // self.world_size - consumed
        return not self.pads_sparingly or (left >= 0 and not left % self.batch_size)

    def gathered(self, total: int, consumed: int) -> tuple[int, bool]:
        """For Accelerate: how many samples of all ranks' next batches to keep, with 0 for all.

        The flag says whether it is to look at that, and to end an accumulation of gradients.
        """
        start, stop = self.own_range(total, exact=True)
        count = stop - start
        size = min(self.batch_size, count - consumed)
        if self.equal and self.pad and not self.drop_last:
            starts = range(consumed, count * self.world_size, count)
            new = sum(min(max(total - each, 0), size) for each in starts)
            if new < size * self.world_size:
                return new, True
        return 0, consumed + size == count

    def own_range(self, total: int, *, exact: bool) -> tuple[int, int]:
        """Which of `total` samples this rank takes. Padding reaches past the end.

        `exact` says that no step drops any of them.
        """
        rank, ranks = self.rank, self.world_size
        start, stop = total * rank // ranks, total * (rank + 1) // ranks
        if exact and self.batches_per_epoch:
            # With fewer samples than ranks, some must share.
            count = min(max(stop - start, 1), self.batches_per_epoch * self.batch_size)
            return start, start + count
        if not exact or not (self.drop_last or self.pad):
            return start, stop
        count = -(-total // ranks)
        if self.drop_last:
            count = total // (ranks * self.batch_size) * self.batch_size
        return rank * count, (rank + 1) * count

    def batches_for(self, total: int) -> int:
        start, stop = self.own_range(total, exact=True)
        return -(-(stop - start) // self.batch_size)


@dataclass(frozen=True)
class EpochOrder:
    """The pieces of one source in one epoch.

    Attributes
    ----------
    sizes
        Of the pieces, before any filter, if they are known.
    exact
        Whether they are known, and no step drops a sample.
    """

    pieces: int
    sizes: Sequence[int] | None
    exact: bool
    seed: int
    epoch: int
    shuffle: bool

    @property
    def whole(self) -> Ranges:
        return ((0, self._offsets[-1]),)

    def splits(self, sharding: Sharding, remaining: Ranges | None = None) -> list[Split]:
        """A rank's splits: of the whole epoch, or of the samples `remaining` in it."""
        if self.sizes is None:
            rank, ranks = sharding.rank, sharding.world_size
            dealt = self.pieces - self.pieces % ranks
            striped = [Split(piece, stripe=(rank, ranks)) for piece in self._order[dealt:]]
            return [*map(Split, self._order[rank:dealt:ranks]), *striped]
        samples = self.whole if remaining is None else remaining
        if not (total := count_of(samples)):
            return []
        is_sparing = self.exact and sharding.pads_sparingly
        start, stop = sharding.own_range(total, exact=self.exact and not is_sparing)
        own = self._cut(sliced(samples, start, stop))
        # There may be more ranks than samples.
        if is_sparing:
            is_short = (stop - start) * sharding.world_size < total
            start, stop = sharding.rank % total, sharding.rank % total + is_short
        else:
            wrap = max(start // total, 1) * total
            start, stop = start - wrap, stop - wrap
        repeated = self._cut(sliced(samples, start, stop))
        return [*own, *(split._replace(is_padding=True) for split in repeated)]

    def specs(self, splits: Sequence[Split], progress: Progress) -> list[BlockSpec]:
        """What `progress` has left of `splits`."""
        common = self.seed, self.epoch, progress.cycle, self.shuffle
        return [
            BlockSpec(number, split, *common, after=progress.last_key(number))
            for number, split in enumerate(splits)
            if not progress.is_finished(number)
        ]

    @cached_property
    def _order(self) -> Sequence[int]:
        if not self.shuffle:
            return range(self.pieces)
        return permutation(self.pieces, self.seed, self.epoch).tolist()

    @cached_property
    def _offsets(self) -> list[int]:
        assert self.sizes is not None
        return [0, *accumulate(int(self.sizes[piece]) for piece in self._order)]

    def _cut(self, ranges: Iterable[tuple[int, int]]) -> Iterator[Split]:
        for start, stop in ranges:
            while start < stop:
                turn = bisect_right(self._offsets, start) - 1
                first, end = self._offsets[turn], self._offsets[turn + 1]
                span = start - first, min(stop, end) - first
                is_whole = span == (0, end - first)
                yield Split(
                    self._order[turn], end - first, None if is_whole else span, offset=start
                )
                start = end


@dataclass(frozen=True)
class Cursor:
    """A rank's place in one source.

    Attributes
    ----------
    remaining
        What was left of the epoch when the ranks last divided it anew, if they did.
    samples
        How many each rank has consumed since then, or since the epoch began.
    replay
        `progress` is unknown, so the rank must make its first `samples` again and drop them.
    """

    layout: Layout
    remaining: Ranges | None = None
    samples: int = 0
    progress: Progress = Progress()
    replay: bool = False

    def samples_left(self, length: int | None) -> int | None:
        """How many of a source's `length` the ranks had left when they last divided it."""
        return length if self.remaining is None else count_of(self.remaining)


@dataclass(frozen=True)
class Position:
    """A rank's place in a stream. Before its epoch has begun, it has only that epoch's number."""

    epoch: int = 0
    batches: int = 0
    sharding: Sharding | None = None
    cursors: Sequence[Cursor] = ()  # one for each source


def ids_for(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint64) << np.uint64(ITEM_BITS)


def permutation(count: int, *entropy: int) -> np.ndarray:
    salt = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    return np.argsort(_scramble(np.arange(count, dtype=np.uint64) + salt))


def _scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: one to one, so keys never tie, and the same in every NumPy."""
    x = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def turns(weights: Sequence[float], taken: Sequence[int]) -> Iterator[int]:
    """The source of each sample from now on, after each source has given `taken`.

    A source's k-th sample is due at the time (k + 1/2) / weight, and samples leave in the order of
    those times. So every batch is as near to the weights as whole numbers allow, and the counts so
    far say all that resuming needs.
    """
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
