"""Continuing from the state of another rank, number of ranks or batch size. `Stream` calls it.

Ranks train in step, so all have consumed as many samples as the one that saved the state. Where the
order is a function of known sizes, that tells which samples each has consumed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_hybrid.stream.order.layout import Layout
from dask_hybrid.stream.order.progress import Progress, Ranges, count_of, merged, without
from dask_hybrid.stream.order.splits import EpochOrder, Sharding, Split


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
    progress: Progress = Progress()  # noqa: RUF009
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
    cursors: tuple[Cursor, ...] = ()  # one for each source


def resharded(
    cursor: Cursor, order: EpochOrder, old: Sharding, new: Sharding, *, ordered: bool, repeats: bool
) -> Cursor:
    """The place under `new` of a cursor that was saved under `old`.

    A source that `repeats` starts over when it runs out.

    Raises
    ------
    ValueError
        If one rank's cursor does not tell it. The message continues "The state".
    """
    if not cursor.samples:
        return cursor
    is_old_shuffle = cursor.layout.version == 1 and order.shuffle
    predictable = order.exact and ordered and not is_old_shuffle
    if _keeps_splits(old, new, exact=order.exact):
        if old.rank == new.rank:
            return cursor
        if predictable:
            return replace(cursor, progress=_predicted_progress(cursor, order, new, repeats))
        if ordered:
            return replace(cursor, progress=Progress(), replay=True)
        raise ValueError(
            f"is that of rank {old.rank}, and this is rank {new.rank}. With ordered=False each "
            "rank consumes whatever arrives, so each must save and load a state of its own. Do "
            "that, or train with ordered=True"
        )
    if not (predictable or (order.exact and old.world_size == 1)):
        raise ValueError(_refusal(old, new, exact=order.exact, ordered=ordered))
    consumed: list[tuple[int, int]] = []
    for rank in range(old.world_size):
        sharding, progress = replace(old, rank=rank), cursor.progress
        if rank != old.rank:
            progress = _predicted_progress(cursor, order, sharding, repeats)
        consumed += _consumed_samples(order, order.splits(sharding, cursor.remaining), progress)
    before = order.whole if cursor.remaining is None else cursor.remaining
    return Cursor(cursor.layout, tuple(without(before, merged(consumed))))


def check_whole(cursor: Cursor, order: EpochOrder, sharding: Sharding) -> None:
    """Raise ValueError unless the parts of a cursor on an exact `order` agree with each other."""
    if any(stop > order.whole[0][1] for _, stop in cursor.remaining or ()):
        raise ValueError("it has more samples left than there are")
    if cursor.progress.cycle or sharding.batches_per_epoch:
        return
    splits = order.splits(sharding, cursor.remaining)
    consumed = count_of(tuple(_consumed_samples(order, splits, cursor.progress)))
    own = sum(split.size for split in splits if not split.is_padding)
    # A short last batch counts in full.
    slack = sharding.batch_size - 1 if consumed >= own else 0
    if not consumed <= cursor.samples <= consumed + slack:
        raise ValueError(f"it counts {cursor.samples} samples, but its pieces have {consumed}")


def _keeps_splits(old: Sharding, new: Sharding, *, exact: bool) -> bool:
    """Whether every rank has the splits that it had."""
    if exact and (old.drop_last or old.batches_per_epoch):
        return replace(old, rank=new.rank) == new
    return old.world_size == new.world_size


def _refusal(old: Sharding, new: Sharding, *, exact: bool, ordered: bool) -> str:
    if not exact:
        cause = "the number of samples is unknown"
    elif not ordered:
        cause = "ordered=False lets each rank consume whatever arrives"
    else:
        cause = "its epoch began under a state of version 1"
    names = "world_size", "batch_size", "batches_per_epoch"
    name = next(name for name in names if getattr(old, name) != getattr(new, name))
    return (
        f"was saved in mid-epoch with {name}={getattr(old, name)}, and this stream has "
        f"{name}={getattr(new, name)}. Since {cause}, the rest of the epoch cannot be divided "
        "anew. Finish the epoch as it was begun"
    )


def _predicted_progress(
    cursor: Cursor, order: EpochOrder, sharding: Sharding, repeats: bool
) -> Progress:
    """What `ShuffleBuffer` would report on a rank after ``cursor.samples``."""
    splits, left, cycle = order.splits(sharding, cursor.remaining), cursor.samples, 0
    while repeats and left > (size := sum(split.size for split in splits)) > 0:
        splits, left, cycle = order.splits(sharding), left - size, cycle + 1
    for start, stop in _groups(cursor.layout, splits):
        size = sum(split.size for split in splits[start:stop])
        if left < size:
            progress = Progress(cycle, merged([(0, start)]))
            if not left:
                return progress
            specs = order.specs(splits[start:stop], Progress(cycle))
            keys = np.concatenate([spec.remaining_keys() for spec in specs])
            last_key = int(np.partition(keys, left - 1)[left - 1])
            return progress.with_partial(((start, stop),), last_key)
        left -= size
    return Progress(cycle, merged([(0, len(splits))]))


def _groups(layout: Layout, splits: Sequence[Split]) -> Iterator[tuple[int, int]]:
    total = sum(not split.is_padding for split in splits)
    start = nbytes = 0
    for stop, split in enumerate(splits, 1):
        nbytes += layout.assumed_bytes(split.size)
        if stop - start >= layout.group_size(start, total, nbytes / (stop - start)):
            yield start, stop
            start, nbytes = stop, 0


def _consumed_samples(
    order: EpochOrder, splits: Sequence[Split], progress: Progress
) -> Iterator[tuple[int, int]]:
    """Where in the epoch the samples are that a rank has consumed."""
    unfinished = {} if progress.cycle else {s.number: s for s in order.specs(splits, progress)}
    for number, split in enumerate(splits):
        left = 0
        if spec := unfinished.get(number):
            left = split.size if spec.after is None else len(spec.remaining_keys())
        yield split.offset, split.offset + split.size - left
