"""A stream's position as a state dict, and going on from one. `Stream` calls this.

A state may be that of another rank, number of ranks or batch size. Ranks train in step, so all have
consumed as many samples as the one that saved it. Where the order is a function of known sizes,
that tells which samples each has consumed. docs/training.md describes the keys.
"""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, get_args

import numpy as np

from dask_hybrid.core.config import whole_number
from dask_hybrid.optimizer.pipeline.ops import Op, rules_for
from dask_hybrid.optimizer.pipeline.planner import segments
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order import (
    VERSION,
    Cursor,
    EpochOrder,
    Layout,
    PartlyConsumed,
    Position,
    Progress,
    Ranges,
    Sharding,
    Shuffle,
    Split,
    count_of,
    merged,
    mixed_sharding,
    without,
)
from dask_hybrid.stream.planning import StreamPlan
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.sources.source import describe_kind

_FIXED_SETTINGS = ("shuffle", "seed", "drop_last", "pad", "ordered")
_DIFFERENCES = {
    "kind": "is of a {old}, and this is a {new}",
    "samples": "is of {old} samples, and this has {new}",
    "pieces": "is of data that is partitioned differently",
    "steps": "is of the steps {old}, and this has {new}",
    "code": "is from before a step or its arguments changed",
    "source": "is of other data, or of files that have changed since",
}


class Checkpoint(NamedTuple):
    position: Position
    plans: Sequence[StreamPlan]


class _Mismatch(Exception):
    """The state is whole, but of another stream. The message continues "The state"."""


def to_state(
    checkpoint: Checkpoint,
    pipelines: Sequence[SourcePipeline],
    weights: Sequence[float] | None,
    options: StreamOptions,
) -> dict[str, Any]:
    position = checkpoint.position
    assert position.sharding
    cursors: Sequence[Cursor | None] = position.cursors or [None] * len(pipelines)
    sources = list(map(_source_state, pipelines, cursors, checkpoint.plans))
    fixed = {name: getattr(options, name) for name in _FIXED_SETTINGS}
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "batches": position.batches,
        "settings": asdict(position.sharding) | fixed,
        **({"weights": list(weights), "sources": sources} if weights else sources[0]),
    }


def from_state(
    state: Any,
    pipelines: Sequence[SourcePipeline],
    weights: Sequence[float] | None,
    options: StreamOptions,
) -> Checkpoint:
    """Raises ValueError, with the reason, unless `state` is one of a stream like this."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict takes the dict that state_dict() gave, not a {type(state).__name__}."
        )
    if state.get("version", VERSION) not in range(1, VERSION + 1):
        raise ValueError(
            f"The state has version {state['version']!r}, and this dask-hybrid reads only up to "
            f"{VERSION}. Load it with the release that saved it."
        )
    state = _Followed(state)
    try:
        return _checkpoint(state, pipelines, weights, options)
    except _Mismatch as mismatch:
        raise refusal(f"{mismatch}. Build the stream as it was", state["epoch"]) from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        what = f"{str(error).rstrip('.')} (on reading its {state.last_read!r})"
        what = f"it lacks {error}" if isinstance(error, KeyError) else what
        raise ValueError(f"This is not a stream's state, or it is damaged: {what}") from None


class _Followed(UserDict[str, Any]):
    """A state that remembers which entry was read last, so that an error can name it."""

    last_read = "version"

    def __getitem__(self, name: str) -> Any:
        self.last_read = name
        return super().__getitem__(name)


def refusal(reason: object, epoch: int) -> ValueError:
    return ValueError(f"The state {reason}, or start that epoch again with set_epoch({epoch}).")


def _source_state(
    pipeline: SourcePipeline, cursor: Cursor | None, plan: StreamPlan
) -> dict[str, Any]:
    layout = asdict(cursor.layout) if cursor else None
    cursor = cursor or Cursor(pipeline.layout)
    progress, remaining = cursor.progress, cursor.remaining
    return {
        "layout": layout,
        "remaining": None if remaining is None else list(map(list, remaining)),
        "samples": cursor.samples,
        "cycle": progress.cycle,
        "finished": list(map(list, progress.finished)),
        # Many JSON readers round a 64-bit number.
        "partial": {f"{each.start}:{each.stop}": f"{each.key:x}" for each in progress.partial},
        "plan": {name: list(v) if type(v) is tuple else v for name, v in vars(plan).items()},
        "data": copy.deepcopy(pipeline.signature),
    }


def _checkpoint(
    state: Mapping[str, Any],
    pipelines: Sequence[SourcePipeline],
    weights: Sequence[float] | None,
    options: StreamOptions,
) -> Checkpoint:
    is_version_1 = state["version"] == 1
    epoch, batches = (whole_number(state[name], name, 0) for name in ("epoch", "batches"))
    sharding = _sharding({"pad": True, "equal": True, **state["settings"]}, options)
    old_weights, new_weights = state.get("weights"), weights and list(weights)
    if (old_weights and list(old_weights)) != new_weights:
        raise _Mismatch(f"is of a mixture with weights={old_weights}, and this has {new_weights}")
    cursors, plans = [], []
    for saved, pipeline in zip(state["sources"] if weights else [state], pipelines, strict=True):
        if is_version_1:
            cursors.append(_version_1_cursor(saved, pipeline, sharding))
        else:
            _check_data(saved["data"], _signature_like(saved["data"], pipeline))
            cursor = _cursor(saved, pipeline)
            cursors += [cursor] if saved["layout"] else []
            if saved["layout"] and pipeline.length is not None and cursor.layout.version > 1:
                order = pipeline.order(pipeline.pieces(cursor.layout, epoch))
                _check_whole(cursor, order, mixed_sharding(sharding) if weights else sharding)
        plans.append(_plan(saved["plan"], pipeline.source.ops))
    if (batches or cursors) and len(cursors) < len(pipelines):
        raise ValueError("it lacks a layout")
    return Checkpoint(Position(epoch, batches, sharding, tuple(cursors)), plans)


def _sharding(settings: Mapping[str, Any], options: StreamOptions) -> Sharding:
    names = list(_FIXED_SETTINGS)
    counted = settings["batches_per_epoch"]
    if bool(counted) != bool(options.batches_per_epoch):
        names.append("batches_per_epoch")
    for name in names:
        if (old := settings[name]) != (new := getattr(options, name)):
            raise _Mismatch(f"was saved with {name}={old!r}, and this stream has {name}={new!r}")
    rank = whole_number(settings["rank"], "rank", 0)
    return Sharding(
        rank,
        whole_number(settings["world_size"], "world_size", rank + 1),
        whole_number(settings["batch_size"], "batch_size", 1),
        options.drop_last,
        options.pad,
        counted and whole_number(counted, "batches_per_epoch", 1),
        bool(settings["equal"]),
    )


def _signature_like(saved: Mapping[str, Any], pipeline: SourcePipeline) -> dict[str, Any]:
    if "scheme" in saved:
        return pipeline.signature
    from dask_hybrid.stream import old_states  # slow to import

    return old_states.legacy_signature(pipeline.written, 2)


def _check_data(saved: Mapping[str, Any], signature: Mapping[str, Any]) -> None:
    for name, text in _DIFFERENCES.items():
        old, new = saved[name], signature[name]
        if (list(old) if isinstance(old, tuple) else old) != new:
            if name == "kind":
                old, new = describe_kind(old), describe_kind(new)
            raise _Mismatch(text.format(old=old, new=new))


def _cursor(saved: Mapping[str, Any], pipeline: SourcePipeline) -> Cursor:
    partial = []
    for span, key in saved["partial"].items():
        ((start, stop),) = _ranges([map(int, span.split(":"))])
        partial.append(PartlyConsumed(start, stop, _key(key)))
    cycle, samples = (whole_number(saved[name], name, 0) for name in ("cycle", "samples"))
    return Cursor(
        _layout(saved["layout"]) if saved["layout"] else pipeline.layout,
        None if saved["remaining"] is None else _ranges(saved["remaining"]),
        samples,
        Progress(cycle, _ranges(saved["finished"]), tuple(partial)),
    )


def _layout(saved: Mapping[str, Any]) -> Layout:
    if saved["shuffle"] not in get_args(Shuffle):
        raise ValueError(f"its shuffle is {saved['shuffle']!r}")
    return Layout(
        whole_number(saved["version"], "version", 1),
        saved["shuffle"],
        whole_number(saved["piece_size"], "piece_size", 1),
        whole_number(saved["buffer_bytes"], "buffer_bytes", 0),
        saved["sample_bytes"] and whole_number(saved["sample_bytes"], "sample_bytes", 1),
    )


def _version_1_cursor(
    state: Mapping[str, Any], pipeline: SourcePipeline, sharding: Sharding
) -> Cursor:
    from dask_hybrid.stream import old_states

    _check_data(state["data"], old_states.version_1_signature(state, pipeline, sharding))
    keys = {int(number): _key(key) for number, key in state["partial"].items()}
    return old_states.version_1_cursor(state, pipeline, sharding, _ranges(state["finished"]), keys)


def _ranges(saved: Any) -> Ranges:
    ranges = tuple((whole_number(a, "a start", 0), whole_number(b, "a stop", 0)) for a, b in saved)
    if ranges != merged(ranges):
        raise ValueError("its ranges are out of order")
    return ranges


def _key(text: str) -> int:
    if not 0 <= (key := int(text, 16)) < 1 << 64:
        raise ValueError("a key is out of range")
    return key


def _plan(saved: Mapping[str, Any], ops: Sequence[Op]) -> StreamPlan:
    rules = rules_for(ops)

    def permitted(given: Sequence[Any]) -> tuple[int, ...]:
        order = tuple(whole_number(index, "a step", 0) for index in given)
        runs = segments([rule.movable for rule in rules])
        if (
            len(order) != len(ops)
            or any(sorted(order[run.start : run.stop]) != list(run) for run in runs)
            or any(not rules[index].after <= set(order[:n]) for n, index in enumerate(order))
        ):
            raise ValueError("the steps' declarations do not permit its order")
        return order

    order = permitted(saved["order"])
    # Caching and placement change no value, so what no longer suits the steps is only dropped.
    cached = [
        n
        for n in sorted({whole_number(n, "a cache point", 1) for n in saved["cached"]})
        if n <= len(ops) and not any(rules[index].blocks_cache for index in order[:n])
    ]
    near = min(whole_number(saved["near"], "near", 0), len(ops) - max(cached, default=0))
    following = None if saved["next_order"] is None else permitted(saved["next_order"])
    own_seed = _key(saved.get("own_seed", "0"))
    version = whole_number(saved.get("version", 2), "version", 2)
    return StreamPlan(order, tuple(cached), near, following, f"{own_seed:x}", version)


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
        raise ValueError(_why_not_divided(old, new, exact=order.exact, ordered=ordered))
    consumed: list[tuple[int, int]] = []
    for rank in range(old.world_size):
        sharding, progress = replace(old, rank=rank), cursor.progress
        if rank != old.rank:
            progress = _predicted_progress(cursor, order, sharding, repeats)
        consumed += _consumed_samples(order, order.splits(sharding, cursor.remaining), progress)
    before = order.whole if cursor.remaining is None else cursor.remaining
    return Cursor(cursor.layout, tuple(without(before, merged(consumed))))


def _check_whole(cursor: Cursor, order: EpochOrder, sharding: Sharding) -> None:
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


def _why_not_divided(old: Sharding, new: Sharding, *, exact: bool, ordered: bool) -> str:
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
