"""Measuring a chain on a sample, and trying the planned order on it.

Everything here runs the operations an extra time, so it refuses any that is not trusted.
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from dask_hybrid.functions.step import Seeded
from dask_hybrid.pipeline.ops import Op
from dask_hybrid.pipeline.planning.costs import Profile
from dask_hybrid.pipeline.values import flaws_in, form_of, size_of

OUT_OF_BUDGET = "the profile budget ran out"
_ENOUGH, _ENOUGH_TO_FILTER = 5, 256  # elements; whole partitions need only two
_BRIEF = 0.05  # seconds after which a sample of the least useful size will do


@dataclass
class Measurement:
    """The profiles of a chain. `measure` fills it in as it goes, so it can be read at any time."""

    profiles: list[Profile | None]
    source_seconds: float = 0.0  # to make one partition of its input
    problem: str | None = None  # why some profiles are missing
    #: For `try_order`: each sample that went through the whole chain, with what came out.
    samples: list[tuple[Any, Any]] = field(default_factory=list, repr=False)
    running: tuple[int, float, float] | None = None  # a step's position, start and input size


class _Call(NamedTuple):
    seconds: float
    size_in: float
    size_out: float
    items_in: int
    items_out: int
    drew: bool
    storable: bool


def measure(
    ops: Sequence[Op],
    partitions: Iterable[Any],
    budget: float,
    *,
    finish_one: bool = False,
    into: Measurement | None = None,
    clock: Callable[[], float] = perf_counter,
) -> Measurement:
    """Run `ops`, as written, on a few of the elements or partitions of `partitions`.

    It asks for no more partitions than it needs, and gives the steps copies. It starts no call
    after `budget` seconds, except that `finish_one` takes the first sample through every step.
    A failure is not raised but described in the result's ``problem``.
    """
    if not all(op.trusted for op in ops):
        raise ValueError("Only declared steps may be run on a sample.")
    found = into or Measurement([None] * len(ops))
    began = clock()
    by_element = all(op.kind != "block" for op in ops)
    filters = by_element and any(op.kind == "filter" for op in ops)
    least, most = 3, _ENOUGH_TO_FILTER if filters else _ENOUGH
    if not by_element:  # The last chunk often has another shape, on which an order may fail.
        least, most = 1 + any(op.step and op.step.movable for op in ops), 2
    calls: list[list[_Call]] = [[] for _ in ops]
    weights: list[float] = []
    try:
        for sample, weight in _samples(partitions, by_element, most, found, clock):
            value = _copy(sample)
            made: list[_Call] = []
            for index, op in enumerate(ops):
                if clock() - began > budget and (weights or not finish_one):
                    break
                found.running = index, clock(), size_of(value)
                value, call = _time(op, value, Seeded(0, len(weights), index), clock)
                found.running = None
                made.append(call)
                if not weights:
                    found.profiles[index] = _summarize(op, [call], [weight])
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
    for index, (op, made) in enumerate(zip(ops, calls, strict=True)):
        if made:  # An element that a filter rejected counts in the means of the later steps too.
            found.profiles[index] = _summarize(op, made, weights)
    if not found.problem and not all(found.profiles):
        _fill_behind_filter(ops, found, calls, weights, budget - (clock() - began))
    return found


def _samples(
    partitions: Iterable[Any],
    by_element: bool,
    most: int,
    found: Measurement,
    clock: Callable[[], float],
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


def _time(op: Op, value: Any, source: Seeded, clock: Callable[[], float]) -> tuple[Any, _Call]:
    if op.kind != "block" and not isinstance(value, Sequence):
        value = list(value)
    size, items = size_of(value), 1 if op.kind == "block" else len(value)
    with source:
        start = clock()
        result = op.apply(value)
        seconds = clock() - start
    kept = 1 if op.kind == "block" else len(result)
    storable = not isinstance(result, Iterator)
    return result, _Call(seconds, size, size_of(result), items, kept, source.used, storable)


def _summarize(op: Op, calls: Sequence[_Call], weights: Sequence[float]) -> Profile:
    scale = statistics.fmean(weights) / len(weights)
    size_in = sum(call.size_in for call in calls)
    size_out = sum(call.size_out for call in calls)
    items = sum(call.items_in for call in calls)
    # A first call often imports or compiles, and any call may be interrupted.
    pace = statistics.median_low(call.seconds / max(call.size_in, 1) for call in calls)
    selectivity = None
    if op.kind == "filter":
        selectivity = max(sum(call.items_out for call in calls), 0.5) / max(items, 1)
        size_out = size_out or size_in * selectivity
    return Profile(
        pace * max(size_in, len(calls)) * scale,
        size_in * scale,
        size_out * scale,
        selectivity,
        items * scale,
        drew=any(call.drew for call in calls),
        storable=all(call.storable for call in calls),
    )


def _fill_behind_filter(
    ops: Sequence[Op],
    found: Measurement,
    calls: Sequence[Sequence[_Call]],
    weights: Sequence[float],
    budget: float,
) -> None:
    """Explain the missing profiles. Behind a filter that kept nothing, measure without it."""
    gap = found.profiles.index(None)
    last = found.profiles[gap - 1] if gap else None
    if last and not last.storable:
        found.problem = f"{ops[gap - 1].name} returns an iterator, which can be read only once"
    elif last and last.selectivity and budget > 0 and not any(c.items_out for c in calls[gap - 1]):
        some = [sample for sample, _ in found.samples[:_ENOUGH]]
        rest = measure([*ops[: gap - 1], *ops[gap:]], some, budget)
        scale = last.selectivity * statistics.fmean(weights)
        found.profiles[gap:] = [p and _scaled(p, scale) for p in rest.profiles[gap - 1 :]]
        found.problem = rest.problem and f"{ops[gap - 1].name} kept nothing of the sample"
    else:
        found.problem = "the sample was empty" if budget > 0 else OUT_OF_BUDGET


def _scaled(profile: Profile, by: float) -> Profile:
    return replace(
        profile,
        seconds=profile.seconds * by,
        size_in=profile.size_in * by,
        size_out=profile.size_out * by,
        items=profile.items * by,
    )


def _copy(value: Any) -> Any:
    # A step may change its argument in place, and the sample may be the graph's own data.
    return copy.deepcopy(value)


def try_order(
    ops: Sequence[Op], order: Sequence[int], samples: Sequence[tuple[Any, Any]], budget: float = 1.0
) -> str | None:
    """What is wrong with running `ops` in `order` instead of as written, or None.

    Values may differ. It must not raise, bring in NaN or infinity, or change the type, the shape
    or the dtype. `samples` are those of a `Measurement`. The first is always tried, and the
    others within `budget` seconds.
    """
    began = perf_counter()
    by_element = all(op.kind != "block" for op in ops)
    forms: tuple[list[Any], list[Any]] = [], []
    flaws = np.zeros((2, 2))
    for number, (sample, expected) in enumerate(samples):
        if number and perf_counter() - began > budget:
            break
        value = _copy(sample)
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
