"""Running the steps that share a place: reading, caching, seeding, timing and catching failures.

An executor calls a `PipelineStage` with a payload, on a worker or next to the consumer.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.utils import key_split

from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import run_tasks
from dask_hybrid.devices.calls import keep_on_device, to_host
from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.ops import Op, rules_for
from dask_hybrid.stream.collation import count_rows, stack_if_alike, take_rows
from dask_hybrid.stream.order.splits import ITEM_BITS, ITEM_MASK, ids_for
from dask_hybrid.stream.stages import seeding
from dask_hybrid.stream.stages.blocks import (
    CACHE,
    COLLATE,
    READ,
    Costs,
    Payload,
    SampleBlock,
    bytes_of,
)
from dask_hybrid.stream.stages.failures import Failure, describe_element

if TYPE_CHECKING:
    from dask_hybrid.optimizer.pipeline.caching import ChainCache

_DROPPED = object()
# Seeding one takes microseconds, so a step's further generators are seeded once a block.
_SEEDED_PER_SAMPLE = 32


class PlacedStep(NamedTuple):
    written_at: int  # its position as written
    op: Op


class SurveyPoint(NamedTuple):
    """Before the stage's step number `at`, a task may profile `ops` for `budget` seconds."""

    at: int
    ops: Sequence[Op]
    budget: float


@dataclass(frozen=True)
class StageOptions:
    """What all the stages of a source have in common."""

    by_rows: bool  # a partition is a chunk or a table, not a list of samples
    stacked: bool  # batches are stacked, so a block may be stacked ahead
    skip_failures: bool
    retries: int = 0
    own_seed: int = 0
    has_dataset: bool = False
    consumer: tuple[str, int] = field(default_factory=seeding.process_id)


@dataclass(eq=False)
class PipelineStage:
    """The steps that run in one place.

    Attributes
    ----------
    is_first, is_last
        The first stage reads the piece, and the last puts the samples in order and stacks them.
    cache
        Takes the first steps through the result cache.
    select_at
        The step before which to drop the samples that are another rank's or already consumed:
        the first from which on each sample is on its own.
    """

    steps: Sequence[PlacedStep]
    options: StageOptions
    is_first: bool = False
    is_last: bool = False
    on_device: bool = False
    cache: ChainCache | None = None
    select_at: int | None = None
    survey: SurveyPoint | None = None
    _generators: dict[tuple[int, bool], list[Any]] = field(default_factory=dict)

    def __call__(self, payload: Payload, *inputs: Any) -> Payload:
        shared = dict(zip(payload.inputs, inputs, strict=False))
        with seeding.global_generators_borrowed(self.options.consumer) as isolated:
            for _ in range(self.options.retries + 1):
                result = payload.copied()
                with _as_announced(payload):
                    self._process(result, shared, isolated)
                if not any(block.failures for block in result.blocks):
                    break
        return result

    def generators_of(self, written_at: int, op: Op, *, has_run: bool = False) -> list[Any]:
        """Those that a step holds, as this process has them. Its first call may make more."""
        key = written_at, has_run or (written_at, True) in self._generators
        if key not in self._generators:
            self._generators[key] = seeding.generators_held_by([op.call] * seeding.may_draw(op))
        return self._generators[key]

    def _process(self, payload: Payload, shared: dict[Key, Any], isolated: bool) -> None:
        nbytes = 0
        for count, block in enumerate(payload.blocks, 1):
            StageRunner(self, block, payload, shared, isolated).run()
            nbytes += block.nbytes
            if nbytes >= payload.max_bytes:
                del payload.blocks[count:]
                return


@dataclass
class _StepRun:
    """One step's work on one block."""

    written_at: int
    op: Op
    generators: list[Any]
    seeds_globals: bool
    seconds: float = 0.0
    calls: int = 0
    first_sizes: tuple[int, int] | None = None  # of the first sample, before and after

    def costs(self) -> Costs:
        before, after = (size * self.calls for size in self.first_sizes or (0, 0))
        step = self.written_at
        return Costs({step: self.seconds}, {step: before}, {step: after})


class StageRunner:
    """Runs one stage's steps on one block of samples."""

    def __init__(
        self,
        stage: PipelineStage,
        block: SampleBlock,
        payload: Payload,
        shared: dict[Key, Any],
        isolated: bool,
    ) -> None:
        self._stage, self._block, self._payload = stage, block, payload
        self._options, self._costs = stage.options, payload.costs
        self._shared, self._isolated = shared, isolated
        self._own = (stage.options.own_seed,) * bool(stage.options.own_seed)
        self._drew = False  # whether anything has called dh.rng()
        # The source's elements, for the message of a failure.
        self._elements = block.piece.data if block.piece.origins is not None else None

    def run(self) -> None:
        stage, block, done = self._stage, self._block, 0
        if stage.cache:
            self._load_or_compute(stage.cache)
            done = stage.cache.points[-1]
        elif stage.is_first:
            self._read()
        survey_at = stage.survey.at if stage.survey and self._payload.survey else None
        for stop in sorted({stage.select_at, survey_at} - {None}):  # type: ignore[type-var]
            self._run_steps(stage.steps[done:stop])
            done = stop  # type: ignore[assignment]
            if stop == stage.select_at:
                self._select()
            if stop == survey_at and block.values:
                self._survey()
        self._run_steps(stage.steps[done:])
        if stage.is_last:
            self._pack()
        block.piece = block.piece._replace(tasks={})
        block.nbytes = bytes_of(block.values) + block.keys.nbytes

    def _read(self) -> None:
        block, spec, began = self._block, self._block.spec, perf_counter()
        tasks, values = block.piece.tasks, []
        path = spec.seed, spec.epoch, spec.cycle, block.piece.partition
        try:
            if block.piece.data is None:
                seeding.seed_tasks(list(tasks.values()), path + self._own, isolated=self._isolated)
            with Seeded(*path) as chance:
                partition = run_tasks(tasks, dict(self._shared))
                # A bag's partition may be lazy.
                values = [partition] if self._options.by_rows else list(partition)
            self._drew |= chance.used
        except Exception as error:
            self._fail(error, None, ", ".join(dict.fromkeys(map(key_split, tasks))))
        if not (self._options.by_rows or block.failures):
            self._check_length(len(values))
        block.values = self._elements = values
        block.ids = ids_for(len(values)).tolist()
        self._costs.spend(READ, perf_counter() - began)

    def _load_or_compute(self, cache: ChainCache) -> None:
        # The result cache is slow to import, and many streams do without it.
        from dask_hybrid.optimizer.pipeline.caching import Incomplete

        block, costs = self._block, self._costs
        began, spent_before = perf_counter(), sum(costs.seconds.values())

        def compute(value: Any, start: int, stop: int) -> Any:
            if start:
                block.ids, block.values = value
            else:
                self._read()
            self._run_steps(self._stage.steps[start:stop])
            value = block.ids, block.values
            return Incomplete(value) if block.failures or self._drew else value

        inputs = {key: self._shared[key] for key in block.piece.inputs}
        (block.ids, block.values), hit = cache.load_or_compute(block.piece.tasks, inputs, compute)
        costs.counts["cache_hits" if hit else "cache_misses"] += 1
        spent_inside = sum(costs.seconds.values()) - spent_before
        costs.spend(CACHE, perf_counter() - began - spent_inside)

    def _select(self) -> None:
        block = self._block
        places = block.spec.select(np.array(block.ids, np.uint64))[0].tolist()
        block.ids = [block.ids[place] for place in places]
        block.values = [block.values[place] for place in places]

    def _survey(self) -> None:
        from dask_hybrid.optimizer.pipeline.profiler import survey

        assert self._stage.survey
        _, ops, budget = self._stage.survey
        partitions = self._block.values if self._options.by_rows else [self._block.values]
        rules = rules_for(ops, check=False)
        self._payload.findings = survey(ops, rules, partitions, budget, cache=False)
        self._payload.survey = False

    def _run_steps(self, steps: Sequence[PlacedStep]) -> None:
        start = 0
        for n, step in enumerate(steps):
            if step.op.kind == "flatten":
                self._map(steps[start:n])
                self._flatten(step)
                start = n + 1
            elif step.op.kind == "block" and not self._options.by_rows:
                self._map(steps[start:n])
                self._map_partition(step)
                start = n + 1
        self._map(steps[start:])

    def _map(self, steps: Sequence[PlacedStep]) -> None:
        """Take each sample through all of `steps` before the next, so that it stays in cache."""
        if not steps:
            return
        block, runs = self._block, self._runs_for(steps)
        apply = partial(keep_on_device, self._apply) if self._stage.on_device else self._apply
        ids, values = [], []
        for sample_id, value in zip(block.ids, block.values, strict=True):
            if block.failures and not self._options.skip_failures:
                break
            if (result := apply(runs, sample_id, value)) is not _DROPPED:
                ids.append(sample_id)
                values.append(result)
        block.ids, block.values = ids, values
        for run in runs:
            self._costs.add(run.costs())

    def _flatten(self, step: PlacedStep) -> None:
        block = self._block
        self._map([step])
        ids: list[int] = []
        next_ids: dict[int, int] = {}  # for the items of each element of the source
        for sample_id, items in zip(block.ids, block.values, strict=True):
            element = sample_id & ~ITEM_MASK
            first = next_ids.get(element, element)
            next_ids[element] = first + len(items)
            ids += range(first, first + len(items))
        block.ids, block.values = ids, [item for items in block.values for item in items]

    def _map_partition(self, step: PlacedStep) -> None:
        """What a function of a bag's whole partition gives has no link to what it was given."""
        block = self._block
        if any(failure.sample_id is None for failure in block.failures):
            return
        block.ids, block.values, self._elements = [0], [block.values], None
        self._map([step])
        block.values = block.values[0] if block.values else []
        block.ids = ids_for(len(block.values)).tolist()

    def _runs_for(self, steps: Sequence[PlacedStep]) -> list[_StepRun]:
        """Seeding takes longer than a small step, so only some steps have it done.

        Those are the random ones, which the plan may move, and the first of any undeclared ones in
        a row, which it keeps together. A step that draws without saying so gets the first seed.
        """
        runs: list[_StepRun] = []
        for step in steps:
            op = step.op
            if not op.trusted:
                seeds = not runs or runs[-1].op.trusted
            else:
                seeds = _is_random(op) or (
                    bool(op.inner) and not any(r.seeds_globals for r in runs)
                )
            generators = self._stage.generators_of(step.written_at, op)
            runs.append(_StepRun(step.written_at, op, generators, seeds and self._isolated))
        return runs

    def _apply(self, runs: Sequence[_StepRun], sample_id: int, value: Any) -> Any:
        spec = self._block.spec
        origin = self._block.piece.origin(sample_id >> ITEM_BITS)
        sample_path = spec.seed, spec.epoch, spec.cycle, *origin, sample_id & ITEM_MASK
        for run in runs:
            kind, path, began = run.op.kind, (*sample_path, run.written_at), perf_counter()
            if run.seeds_globals:
                seeding.seed_global_generators(path + self._own)
            if run.generators:
                most = _SEEDED_PER_SAMPLE if run.calls else None
                seeding.seed_generators(run.generators[:most], path + self._own)
            try:
                with Seeded(*path) as chance:
                    result = run.op.call(value)
                    if kind == "filter":
                        result = value if result else _DROPPED
                    elif kind == "flatten" or (kind == "block" and not self._options.by_rows):
                        result = list(result)
            except Exception as error:
                self._fail(error, None if kind == "block" else sample_id, run.op.name)
                return _DROPPED
            run.seconds += perf_counter() - began
            run.calls += 1
            self._drew |= chance.used
            if run.calls == 1:
                run.generators = self._stage.generators_of(run.written_at, run.op, has_run=True)
            if result is _DROPPED:
                return result
            if run.first_sizes is None:
                run.first_sizes = bytes_of(value), bytes_of(result)
            value = result
        return value

    def _pack(self) -> None:
        block, stacked, began = self._block, self._options.stacked, perf_counter()
        if self._options.by_rows and block.values:
            rows = to_host(block.values[0])
            count = count_rows(rows, block.piece.partition)
            self._check_length(count)
            places, block.keys = block.spec.select(ids_for(count))
            block.values = take_rows(rows, places, stacked=stacked)
        else:
            places, block.keys = block.spec.select(np.array(block.ids, np.uint64))
            samples = [block.values[place] for place in places.tolist()]
            block.values = stack_if_alike(samples) if stacked else samples
        block.ids = []
        if self._options.skip_failures and block.spec.split.piece_size is not None:
            block.failures = list(filter(self._is_of_this_split, block.failures))
        self._costs.spend(COLLATE, perf_counter() - began)

    def _is_of_this_split(self, failure: Failure) -> bool:
        """Cached steps also run on the samples of other ranks, and on those already consumed."""
        if failure.sample_id is None:
            return True
        places, _ = self._block.spec.select(np.array([failure.sample_id], np.uint64))
        return bool(len(places))

    def _check_length(self, count: int) -> None:
        promised = self._block.spec.split.piece_size
        if promised not in (None, count):
            raise ValueError(
                f"Partition {self._block.piece.partition} gave {count} rows, but the collection "
                f"promises {promised}. Tell map_blocks the new shape with chunks=, or, if the "
                "files have changed, build the collection again."
            )

    def _fail(self, error: Exception, sample_id: int | None, step: str) -> None:
        piece = self._block.piece
        subject = f"partition {piece.partition}"
        if sample_id is not None:
            position, item = sample_id >> ITEM_BITS, sample_id & ITEM_MASK
            subject = "the sample at partition {}, position {}".format(*piece.origin(position))
            if item:
                subject += f", item {item}"
            if self._elements:
                subject += describe_element(self._elements[position])
        self._block.failures.append(Failure.of(error, sample_id, step, subject))


def _as_announced(payload: Payload) -> AbstractContextManager[None]:
    if not payload.job:
        return nullcontext()
    from dask_hybrid.filecache.freshness import running  # slow to import

    return running(payload.job)


def _is_random(op: Op) -> bool:
    return any(step.random for step in op.inner)
