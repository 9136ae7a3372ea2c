"""Running operations to learn about them: their time, their sizes, and whether an order works.

A sample runs the operations an extra time, so `measure` refuses any that is not trusted. The
profiler calls this, where the data is.
"""

from __future__ import annotations

import copy
import math
import statistics
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from time import perf_counter as clock
from typing import Any

import numpy as np

from dask_hybrid.core.hashing.hasher import gather
from dask_hybrid.functions.step import Seeded, Step
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.planner import Profile

OUT_OF_BUDGET = "the profile budget ran out"
_ENOUGH, _ENOUGH_TO_FILTER = 5, 256  # elements; whole partitions need only two
_BREADTH, _DEPTH = 32, 6  # of the containers whose size and form are taken
_BRIEF = 0.05  # seconds after which a sample of the least useful size will do


@dataclass
class Measurement:
    """The profiles of a chain. `measure` fills it in as it goes, so it can be read at any time."""

    profiles: list[Profile | None]
    source_seconds: float = 0.0  # to make one partition of its input
    problem: str | None = None  # why some profiles are missing
    share: float = 1.0  # how much of `source_seconds` a cache hit saves
    finish_one: bool = False  # The first sample goes through every step, whatever the budget.
    #: For `try_order`: each sample that went through the whole chain, with what came out.
    samples: list[tuple[Any, Any]] = field(default_factory=list, repr=False)
    running: tuple[int, float, float] | None = None  # a step's position, start and input size

    def so_far(self, seconds: float) -> Measurement:
        """What is known after `seconds`. Whatever is still running is at least that slow."""
        found = replace(self, profiles=list(self.profiles), problem=OUT_OF_BUDGET)
        if (running := self.running) and not found.profiles[running[0]]:
            index, start, size = running
            found.profiles[index] = Profile(max(clock() - start, 0), size, size, finished=False)
        elif not any(found.profiles):  # still reading
            found.profiles[0], found.source_seconds = Profile(0, 1, 1, finished=False), seconds
        return found


def profile_of_call(
    function: Callable[[Any], Any], value: Any, steps: Sequence[Step], code: Any = None
) -> tuple[Any, Profile]:
    """The result and the profile of one call.

    If `steps` run in it, it is recorded, to see what rules out caching them. `code` holds them, if
    `function` holds more than that.
    """
    size = size_of(value)
    with _recorded(code or function, steps) as recording:
        began = clock()
        result = function(value)
        seconds = clock() - began
    profile = Profile(seconds, size, size_of(result), storable=not isinstance(result, Iterator))
    if recording:
        profile = replace(profile, obstacle=recording.obstacle, doubt=recording.doubt)
    return result, profile


def _recorded(code: Any, steps: Sequence[Step]) -> AbstractContextManager[Any]:
    if not steps or any(step.forbids_caching for step in steps):
        return nullcontext()
    # A worker that only times undeclared functions need not spend the time to import these.
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
    from dask_hybrid.optimizer.resultcache.hooks import recorded

    return recorded(gather(Fingerprinter().of(code).notes), root=sys._getframe(1), step=steps[0])


def measure(
    ops: Sequence[Op], partitions: Iterable[Any], budget: float, found: Measurement
) -> None:
    """Run `ops`, as written, on a few of the elements or partitions of `partitions`.

    It asks for no more partitions than it needs, and gives the steps copies. It starts no call
    after `budget` seconds. A failure is not raised but described in ``found.problem``.
    """
    if not all(op.trusted for op in ops):
        raise ValueError("Only declared steps may be run on a sample.")
    began, by_element = clock(), all(op.kind != "block" for op in ops)
    filters = by_element and any(op.kind == "filter" for op in ops)
    least, most = 3, _ENOUGH_TO_FILTER if filters else _ENOUGH
    if not by_element:  # The last chunk often has another shape, on which an order may fail.
        least, most = 1 + any(op.step and op.step.movable for op in ops), 2
    calls: list[list[Profile]] = [[] for _ in ops]
    weights: list[float] = []
    try:
        for sample, weight in _samples(partitions, by_element, most, found):
            value = copy.deepcopy(sample)  # It may be the graph's own data.
            made: list[Profile] = []
            for index, op in enumerate(ops):
                if clock() - began > budget and (weights or not found.finish_one):
                    break
                found.running = index, clock(), size_of(value)
                with Seeded(0, len(weights), index):
                    value, call = _run(op, value, is_first=not calls[index])
                found.running = None
                made.append(call)
                if not weights:
                    found.profiles[index] = _summarize([call], [weight])
                if not call.storable or (by_element and not value):
                    break
            whole = len(made) == len(ops) or (by_element and not value)
            if whole or not weights:
                weights.append(weight)
                for earlier, call in zip(calls, made, strict=False):
                    earlier.append(call)
            if whole:
                found.samples.append((sample, value))
            wanting = filters and (len(weights) < 32 or not calls[-1])
            patience = budget / 6 if wanting or len(weights) < least else min(_BRIEF, budget / 6)
            if not whole or len(weights) >= most or clock() - began > patience:
                break
    except Exception as error:
        name = ops[found.running[0]].name if found.running else "its input"
        found.problem = f"{name} failed on the sample with {type(error).__name__}: {error}"
    found.running = None
    for index, made in enumerate(calls):
        if made:  # An element that a filter rejected counts in the means of the later steps too.
            found.profiles[index] = _summarize(made, weights)
    if not found.problem and None in found.profiles:
        _close_gap(ops, found, is_late=clock() - began > budget)


def _samples(
    partitions: Iterable[Any], by_element: bool, most: int, found: Measurement
) -> Iterator[tuple[Any, float]]:
    """Small partitions, each with the number of its like in a real one."""
    times: list[float] = []
    start = clock()
    for partition in partitions:
        times.append(clock() - start)
        found.source_seconds = min(times)
        if not by_element:
            yield partition, 1.0
        else:
            elements = partition if isinstance(partition, Sequence) else list(partition)
            # Spread out, since data is often sorted; shuffled, since it is often periodic.
            for position in np.random.default_rng(0).permutation(len(elements))[: min(most, 32)]:
                yield [elements[position]], len(elements)
        start = clock()


def _run(op: Op, value: Any, *, is_first: bool) -> tuple[Any, Profile]:
    if op.kind != "block" and not isinstance(value, Sequence):
        value = list(value)
    result, call = profile_of_call(op.apply, value, op.inner if is_first else (), op.subject)
    if op.kind == "filter":
        call = replace(call, selectivity=len(result) / max(len(value), 1))
    return result, call


def _summarize(calls: Sequence[Profile], weights: Sequence[float]) -> Profile:
    scale = statistics.fmean(weights) / len(weights)
    size_in = sum(call.size_in for call in calls)
    size_out = sum(call.size_out for call in calls)
    # A first call often imports or compiles, and any call may be interrupted.
    pace = statistics.median_low(call.seconds / max(call.size_in, 1) for call in calls)
    if (selectivity := calls[0].selectivity) is not None:
        kept = sum(call.selectivity or 0 for call in calls)
        selectivity = kept / len(calls) or 0.5 / max(len(calls), _ENOUGH)
        size_out = size_out or size_in * selectivity
    return replace(
        calls[0],
        seconds=pace * max(size_in, len(calls)) * scale,
        size_in=size_in * scale,
        size_out=size_out * scale,
        selectivity=selectivity,
        storable=all(call.storable for call in calls),
    )


def _close_gap(ops: Sequence[Op], found: Measurement, *, is_late: bool) -> None:
    """Explain the missing profiles. Steps that no element of the sample reached cost nothing."""
    gap = found.profiles.index(None)
    last = found.profiles[gap - 1] if gap else None
    if last and not last.storable:
        found.problem = f"{ops[gap - 1].name} returns an iterator, which can be read only once"
    elif last and found.samples:
        found.profiles[gap:] = [Profile(0, last.size_out, last.size_out)] * (len(ops) - gap)
    else:
        found.problem = OUT_OF_BUDGET if is_late else "the sample was empty"


def try_order(
    ops: Sequence[Op], order: Sequence[int], samples: Sequence[tuple[Any, Any]], budget: float
) -> str | None:
    """What is wrong with running `ops` in `order` instead of as written, or None.

    Values may differ. It must not raise, bring in NaN or infinity, or change the type, the shape
    or the dtype. `samples` are those of a `Measurement`. The first is always tried, and the
    others within `budget` seconds.
    """
    began = clock()
    by_element = all(op.kind != "block" for op in ops)
    forms: tuple[list[Any], list[Any]] = [], []
    flaws = np.zeros((2, 2))
    for number, (sample, expected) in enumerate(samples):
        if number and clock() - began > budget:
            break
        value = copy.deepcopy(sample)
        for index in order:
            try:
                with Seeded(0, number, index), np.errstate(all="ignore"):
                    value = ops[index].apply(value)
            except Exception as error:
                return f"{ops[index].name} raised {type(error).__name__}: {error}"
        results = (expected, value) if by_element else ([expected], [value])
        for side, values in enumerate(results):
            forms[side].extend(map(form_of, values[:1]))
            flaws[side] += flaws_in(values)
        if all(results) and (change := _change(forms[0][-1], forms[1][-1])):
            return change
    if all(forms) and not set(forms[0]) & set(forms[1]):
        # The filters let no element through in both orders, and shapes may vary by element.
        (kind, _, dtype), (new_kind, _, new_dtype) = forms[0][0], forms[1][0]
        if change := _change((kind, None, dtype), (new_kind, None, new_dtype)):
            return change
    for name, before, after in zip(("NaN", "infinity"), *flaws, strict=True):
        if after > before:
            return f"it brings in {name}"
    return None


def _change(before: Sequence[Any], after: Sequence[Any]) -> str | None:
    for aspect, old, new in zip(("type", "shape", "dtype"), before, after, strict=True):
        if old != new:
            return f"it changes the result's {aspect} from {old} to {new}"
    return None


def size_of(value: Any) -> float:
    """The bytes of data in `value`, estimated from a part of each long container."""
    try:
        return _size(value, _DEPTH)
    except Exception:  # the user's own containers and properties
        return 0.0


def _size(value: Any, depth: int) -> float:
    if isinstance(value, str | bytes | bytearray):
        return max(len(value), 1)
    if value is None or isinstance(value, int | float | complex):
        return 8
    if _is_table(value):
        rows = value.iloc[:: max(1, len(value) // 256)]
        return float(np.sum(rows.memory_usage(deep=True))) * len(value) / max(len(rows), 1)
    if _is_picture(value):
        depth_in_bytes = {"I": 4, "F": 4, "I;16": 2}.get(value.mode, 1)
        return value.width * value.height * len(value.getbands()) * depth_in_bytes
    if isinstance(value, np.ndarray) and value.dtype.hasobject and not value.dtype.names:
        value = list(value.flat)
    elif isinstance(nbytes := getattr(value, "nbytes", None), int | np.integer):
        return int(nbytes)
    parts = _parts(value)
    if parts is None or not depth:
        return sys.getsizeof(value)
    some = parts[:: max(1, len(parts) // _BREADTH)]
    return sum(_size(part, depth - 1) for part in some) * len(parts) / max(len(some), 1)


def form_of(value: Any, depth: int = _DEPTH) -> tuple[Hashable, Hashable, Hashable]:
    """The type, the shape and the dtype of `value`, and of what it holds.

    The length of a list, a string or a table is data, not form: a filter changes it.
    """
    kind = type(value).__name__
    if _is_table(value):
        if hasattr(value, "columns"):
            return kind, tuple(value.columns), tuple(map(str, value.dtypes))
        return kind, value.name, str(value.dtype)
    if _is_picture(value):
        return "Image", value.size, value.mode
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return kind, tuple(value.shape), str(value.dtype)
    parts = _parts(value)
    if not parts or not depth:
        return kind, None, None
    if isinstance(value, list | set | frozenset):
        parts = parts[:1]
    elif isinstance(value, dict):
        if len(value) > _BREADTH:
            return kind, None, None
        parts = [part for _, part in sorted(dict.copy(value).items(), key=lambda p: str(p[0]))]
    types, shapes, dtypes = zip(*(form_of(part, depth - 1) for part in parts), strict=True)
    return (kind, *types), shapes, dtypes


def flaws_in(value: Any, depth: int = _DEPTH) -> tuple[int, int]:
    """How many NaNs and how many infinities `value` holds."""
    if isinstance(value, float):
        return math.isnan(value), math.isinf(value)
    if _is_table(value):
        columns = [c for _, c in value.items()] if hasattr(value, "columns") else [value]
        infinite = (np.isinf(c.dropna().to_numpy(float)) for c in columns if c.dtype.kind == "f")
        return sum(int(c.isna().sum()) for c in columns), sum(int(i.sum()) for i in infinite)
    if hasattr(value, "isnan") and hasattr(value, "isinf"):  # a tensor
        return int(value.isnan().sum()), int(value.isinf().sum())
    if isinstance(value, complex) or (_is_picture(value) and value.mode == "F"):
        value = np.asarray(value)
    if getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c"):
        value = value.data if hasattr(value, "nnz") else value
        counts = [int(np.ma.filled(test(value).sum(), 0)) for test in (np.isnan, np.isinf)]
        return counts[0], counts[1]
    found = [flaws_in(part, depth - 1) for part in (_parts(value) if depth else None) or ()]
    return sum(nan for nan, _ in found), sum(infinite for _, infinite in found)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, dict):  # any other mapping may read its values from storage
        return list(dict.copy(value).values())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Iterator) or callable(value) or not hasattr(value, "__dict__"):
        return None
    return list(vars(value).copy().values())


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "memory_usage")


def _is_picture(value: Any) -> bool:
    return hasattr(type(value), "getbands")
