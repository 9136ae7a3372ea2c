"""Timing operations: a whole chain on a sample, or one call of the real run.

A sample runs the operations an extra time, so `measure` refuses any that is not trusted.
"""

from __future__ import annotations

import copy
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dask_hybrid.core.graph.reading import Kind
from dask_hybrid.functions.step import Seeded, Step
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.planning.costs import Profile
from dask_hybrid.optimizer.pipeline.values import size_of

if TYPE_CHECKING:
    from dask_hybrid.optimizer.resultcache.recording.recorder import Recorder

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
    storable: bool
    obstacle: str | None = None
    chance: str | None = None


@dataclass
class Timer:
    """Times calls. With a recording, it also sees what rules out caching their steps."""

    clock: Callable[[], float] = perf_counter
    recording: Recorder | None = None

    def time(
        self, function: Callable[[Any], Any], value: Any, steps: Sequence[Step]
    ) -> tuple[Any, _Call]:
        size, recording = size_of(value), self.recording
        began = self.clock() - (recording.overhead if recording else 0)
        result = function(value)
        seconds = self.clock() - (recording.overhead if recording else 0) - began
        call = _Call(max(seconds, 0), size, size_of(result), 1, 1, not isinstance(result, Iterator))
        for step in steps:
            if recording and not step.random:
                obstacle, chance = recording.findings(step)
                call = call._replace(obstacle=obstacle or call.obstacle)
                call = call._replace(chance=chance or call.chance)
        return result, call


@contextmanager
def timing(code: Sequence[Any], clock: Callable[[], float] = perf_counter) -> Iterator[Timer]:
    """A timer for calls of `code`, which holds steps."""
    # A worker that only times undeclared functions need not spend the time to import these.
    from dask_hybrid.core.hashing.mentions import gather
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter
    from dask_hybrid.optimizer.resultcache.recording.hooks import recorded

    mentions = gather([each.notes for each in map(Fingerprinter().of, code)])
    with recorded(mentions, remote=False, root=sys._getframe(2)) as recording:
        yield Timer(clock, recording)


def profile_of_call(
    function: Callable[[Any], Any], value: Any, steps: Sequence[Step]
) -> tuple[Any, Profile]:
    """The result and the profile of one real call of `function`, in which `steps` run."""
    with timing([function]) if steps else nullcontext(Timer()) as timer:
        result, call = timer.time(function, value, steps)
    return result, _summarize("block", [call], [1.0])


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
    stack = ExitStack()
    try:
        timer = stack.enter_context(timing([op.call for op in ops], clock))
        for sample, weight in _samples(partitions, by_element, most, found, clock):
            value = copy.deepcopy(sample)  # It may be the graph's own data.
            made: list[_Call] = []
            for index, op in enumerate(ops):
                if clock() - began > budget and (weights or not finish_one):
                    break
                found.running = index, clock(), size_of(value)
                with Seeded(0, len(weights), index):
                    value, call = _time(op, value, timer)
                found.running = None
                made.append(call)
                if not weights:
                    found.profiles[index] = _summarize(op.kind, [call], [weight])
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
    finally:
        stack.close()
    found.running = None
    for index, (op, made) in enumerate(zip(ops, calls, strict=True)):
        if made:  # An element that a filter rejected counts in the means of the later steps too.
            found.profiles[index] = _summarize(op.kind, made, weights)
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


def _time(op: Op, value: Any, timer: Timer) -> tuple[Any, _Call]:
    if op.kind == "block":
        return timer.time(op.apply, value, op.inner)
    elements = value if isinstance(value, Sequence) else list(value)
    result, call = timer.time(op.apply, elements, op.inner)
    return result, call._replace(items_in=len(elements), items_out=len(result))


def _summarize(kind: Kind, calls: Sequence[_Call], weights: Sequence[float]) -> Profile:
    scale = statistics.fmean(weights) / len(weights)
    size_in = sum(call.size_in for call in calls)
    size_out = sum(call.size_out for call in calls)
    items = sum(call.items_in for call in calls)
    # A first call often imports or compiles, and any call may be interrupted.
    pace = statistics.median_low(call.seconds / max(call.size_in, 1) for call in calls)
    selectivity = None
    if kind == "filter":
        selectivity = max(sum(call.items_out for call in calls), 0.5) / max(items, 1)
        size_out = size_out or size_in * selectivity
    return Profile(
        pace * max(size_in, len(calls)) * scale,
        size_in * scale,
        size_out * scale,
        selectivity,
        items * scale,
        obstacle=next(filter(None, (call.obstacle for call in calls)), None),
        chance=next(filter(None, (call.chance for call in calls)), None),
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
