"""Running the steps that share a place: reading, caching, seeding, timing and catching failures.

An executor calls a `PipelineStage` with a `Payload`, on a worker or next to the consumer. All that
travels between the stream and its workers is defined here.
"""

from __future__ import annotations

import copy
import math
import pickle
import reprlib
import sys
import threading
import traceback
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np
from dask.utils import key_split

from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.fused import run_tasks
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key
from dask_hybrid.core.hashing import redact
from dask_hybrid.devices.calls import keep_on_device, to_host
from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.measurement import size_of
from dask_hybrid.optimizer.pipeline.ops import Op, rules_for
from dask_hybrid.stream import seeding
from dask_hybrid.stream.collation import count_rows, stack_if_alike, take_rows, with_items_apart
from dask_hybrid.stream.datasets import batched_lookup_of
from dask_hybrid.stream.order import ITEM_BITS, ITEM_MASK, BlockSpec, ids_for

if TYPE_CHECKING:
    from dask_hybrid.optimizer.pipeline.caching import ChainCache
    from dask_hybrid.optimizer.pipeline.planner import Findings

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 10_000  # A URL that is cut could not be redacted.
#: What takes time: a step, by its position as written, or one of the names below.
Activity = int | str
READ, CACHE, COLLATE, TRANSFER, PLANNING = "read", "cache", "collate", "transfer", "planning"
_DROPPED = object()
# Seeding one takes microseconds, so a step's further generators are seeded once a block.
_SEEDED_PER_SAMPLE = 32
_KEPT_STAGES = 16

_loaded: OrderedDict[str, tuple[str, PipelineStage]] = OrderedDict()  # in a worker
_loading = threading.Lock()
# A Dataset may open a file at its first sample, which threads would then share.
_in_dataset = threading.RLock()


@dataclass(frozen=True)
class Failure:
    """A sample's failure, in a form that can travel from a stage to the consumer."""

    sample_id: int | None  # None: a whole partition
    message: str
    trace: str
    error_class: bytes | None  # pickled apart since the consumer may lack it

    @classmethod
    def of(cls, error: Exception, sample_id: int | None, step: str, subject: str) -> Failure:
        """Describe `error`, or raise it again if it is the worker's trouble, not the sample's."""
        reschedule = getattr(sys.modules.get("distributed.exceptions"), "Reschedule", ())
        if isinstance(error, reschedule):
            raise error
        error_class = None
        with suppress(Exception):
            error_class = cloudpickle.dumps(type(error))
        message = f"{step} failed on {subject}: {type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
        return cls(sample_id, redact(message), redact(trace), error_class)

    def exception(self) -> Exception:
        """One of the original class, if that can carry the message."""
        error: Exception = RuntimeError(self.message)
        with suppress(Exception):
            same = cloudpickle.loads(self.error_class)(_Unquoted(self.message))
            # A generator would take these for its end.
            ends = isinstance(same, StopIteration | StopAsyncIteration)
            if self.message in str(same) and not ends:
                error = same
        error.add_note(f'Pass on_error="skip" to go on without it. In the step:\n{self.trace}')
        return error


class _Unquoted(str):
    """KeyError shows the repr of its argument."""

    __repr__ = str.__str__


def _describe_element(value: Any) -> str:
    """A source element in a few words, if it is of a kind that tells which sample it is."""
    if hasattr(value, "shape"):
        return ""
    return f" ({redact(_BRIEF.repr(value))[:300]})"


class Piece(NamedTuple):
    """How to get one piece of the source."""

    partition: int
    tasks: dict[Key, GraphNode]  # each after its inputs; the last one makes the piece
    inputs: tuple[Key, ...] = ()  # the results that they share with other pieces
    #: Partition and position of each element, where the piece is not a whole partition.
    origins: np.ndarray | None = None

    @property
    def data(self) -> Any:
        """The piece itself, if it needs no computing; or else None."""
        last = next(reversed(self.tasks.values()), None)
        return last.value if isinstance(last, DataNode) else None

    def origin(self, position: int) -> tuple[int, int]:
        if self.origins is None:
            return self.partition, position
        return tuple(self.origins[position].tolist())

    def copied(self) -> Piece:
        """With a copy of its data: a step may change its argument, and the next epoch reads it."""
        if self.data is not None:
            key = next(reversed(self.tasks))
            with suppress(TypeError):  # such as open files
                return self._replace(tasks={key: DataNode(key, copy.deepcopy(self.data))})
        return self


@dataclass
class SampleBlock:
    """The samples of one split, on their way through the steps.

    A chunk or a table is a single value until the last stage ends. Then `values` become the samples
    in their order, stacked if possible, and `keys` their sort keys.
    """

    spec: BlockSpec
    piece: Piece
    ids: list[int] = field(default_factory=list)
    values: Any = field(default_factory=list)
    keys: np.ndarray = field(default_factory=lambda: ids_for(0))
    failures: list[Failure] = field(default_factory=list)
    nbytes: int = 0


@dataclass
class Costs:
    """Totals of time, of the bytes that entered and left each step, and of events."""

    seconds: dict[Activity, float] = field(default_factory=dict)
    bytes_in: dict[int, float] = field(default_factory=dict)
    bytes_out: dict[int, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def spend(self, on: Activity, seconds: float) -> None:
        self.seconds[on] = self.seconds.get(on, 0.0) + seconds

    def add(self, other: Costs) -> None:
        for name, ours in vars(self).items():
            for key, amount in list(getattr(other, name).items()):
                ours[key] = ours.get(key, 0) + amount


@dataclass
class Payload:
    """The argument and the result of one task.

    Attributes
    ----------
    inputs
        The keys of the task's further arguments.
    max_bytes
        Once its blocks have grown to this size, the task leaves out the others.
    survey
        Whether to profile the steps that could not be profiled ahead, into `findings`.
    job
        Under which the ``ssdcache::`` files of this pass were announced; 0 if there are none.
    """

    blocks: list[SampleBlock]
    inputs: tuple[Key, ...] = ()
    max_bytes: float = math.inf
    survey: bool = False
    job: int = 0
    findings: Findings | None = None
    costs: Costs = field(default_factory=Costs)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def __sizeof__(self) -> int:  # for the worker's memory manager
        return self.nbytes

    def copied(self) -> Payload:
        """A copy to work on, since Dask may run a task again on the same arguments."""
        blocks = [replace(block, failures=list(block.failures)) for block in self.blocks]
        copied = replace(self, blocks=blocks, costs=Costs())
        copied.costs.add(self.costs)
        return copied


def bytes_of(value: Any) -> int:
    return int(size_of(value))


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
    batched_lookups: bool = False  # the Dataset is asked for a whole piece, by `__getitems__`
    items_apart: bool = False  # see `collation.Items`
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
        with (
            _in_dataset if self.options.has_dataset else nullcontext(),
            seeding.global_generators_borrowed(self.options.consumer) as isolated,
            seeding.borrowed([] if isolated else self._all_generators()),
        ):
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

    def _all_generators(self) -> list[Any]:
        return [each for step in self.steps for each in self.generators_of(*step)]

    def _process(self, payload: Payload, shared: dict[Key, Any], isolated: bool) -> None:
        nbytes = 0
        for count, block in enumerate(payload.blocks, 1):
            StageRunner(self, block, payload, shared, isolated).run()
            nbytes += block.nbytes
            if nbytes >= payload.max_bytes:
                del payload.blocks[count:]
                return


class StageToken(NamedTuple):
    """Names a pickled stage, so that a worker unpickles it once an epoch and not once a task."""

    name: str
    version: str

    @classmethod
    def new(cls, name: str) -> StageToken:
        return cls(name, uuid.uuid4().hex)

    def load(self, read: Callable[[], Any]) -> PipelineStage:
        with _loading:
            if self.name not in _loaded or _loaded[self.name][0] != self.version:
                _loaded.pop(self.name, None)  # first, since it may hold a large Dataset
                _loaded[self.name] = self.version, read()
                if len(_loaded) > _KEPT_STAGES:
                    _loaded.popitem(last=False)
            return _loaded[self.name][1]


@dataclass
class StageTask(HoldsHybrids):
    """A stage as the function of a cluster's task.

    If it is too large to send with each, `pickled` is None, and that is the last argument.
    """

    token: StageToken
    pickled: bytes | None
    hybrids: tuple[Any, ...]

    def __call__(self, payload: Payload, *inputs: Any) -> Payload:
        if self.pickled is None:
            *shared, pickled = inputs
        else:
            shared, pickled = list(inputs), self.pickled
        return self.token.load(partial(pickle.loads, pickled))(payload, *shared)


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
            is_computed = block.piece.data is None
            seeded = seeding.tasks_seeded(
                list(tasks.values()), path + self._own, isolated=self._isolated
            )
            with seeded if is_computed else nullcontext(), Seeded(*path) as chance:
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
        block, spec = self._block, self._block.spec
        if self._options.batched_lookups:  # Its draws depend on all that it is asked for.
            spec = replace(spec, after=None)
        if not (spec.split.span or spec.split.stripe) and spec.after is None:
            return
        places = spec.select(np.array(block.ids, np.uint64))[0].tolist()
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
        if not steps:
            return
        runs = self._runs_for(steps)
        if self._options.batched_lookups:
            self._look_up_together(runs[0])
        else:
            self._map_seeded(runs)
        for run in runs:
            self._costs.add(run.costs())

    def _map_seeded(self, runs: Sequence[_StepRun]) -> None:
        """Take each sample through all the steps before the next, so that it stays in cache."""
        block = self._block
        apply = partial(keep_on_device, self._apply) if self._stage.on_device else self._apply
        ids, values = [], []
        for sample_id, value in zip(block.ids, block.values, strict=True):
            if block.failures and not self._options.skip_failures:
                break
            if (result := apply(runs, sample_id, value)) is not _DROPPED:
                ids.append(sample_id)
                values.append(result)
        block.ids, block.values = ids, values

    def _look_up_together(self, run: _StepRun) -> None:
        """As ``DataLoader`` does. Nothing is tried again, since a lookup may change the Dataset."""
        block = self._block
        if not block.values:
            return
        name = run.op.name.replace("__getitem__", "__getitems__")
        run.op = replace(run.op, name=name, call=batched_lookup_of(run.op.call))
        block.values = self._apply([run], block.ids[0], list(block.values))
        if block.failures:
            block.ids, block.values = [], []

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
            if self._options.items_apart:
                samples = list(map(with_items_apart, samples))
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
            if self._options.batched_lookups:
                subject = f"the indices {self._block.values}"
            elif self._elements:
                subject += _describe_element(self._elements[position])
        self._block.failures.append(Failure.of(error, sample_id, step, subject))


def _as_announced(payload: Payload) -> AbstractContextManager[None]:
    if not payload.job:
        return nullcontext()
    from dask_hybrid.filecache.freshness import running  # slow to import

    return running(payload.job)


def _is_random(op: Op) -> bool:
    return any(step.random for step in op.inner)
