"""The thread that prepares the batches of one epoch. `Stream` starts one for each pass.

A `SampleReader` for each source gives its samples in their final order, `BatchProducer` makes
batches of them, and the consumer takes those from a `Handoff`.
"""

from __future__ import annotations

import logging
import math
import threading
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from dask.utils import format_bytes

from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.planner import Findings
from dask_hybrid.stream import empty_source
from dask_hybrid.stream.collation import (
    TensorOutput,
    cut,
    interleave,
    leaves_of,
    make_batch,
    refuse_torch_dtypes,
)
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order import (
    FEWEST_PIECES,
    BlockSpec,
    Cursor,
    Position,
    Progress,
    Sharding,
    Split,
    mixed_sharding,
    quota,
    turns,
)
from dask_hybrid.stream.planning import StreamPlan, as_written, stages_for
from dask_hybrid.stream.prefetcher import StageExecutor, Submit, TaskPrefetcher
from dask_hybrid.stream.shuffle_buffer import ShuffleBuffer, Slab
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.stage import (
    COLLATE,
    Activity,
    Costs,
    Payload,
    PipelineStage,
    SampleBlock,
    bytes_of,
)

if TYPE_CHECKING:
    from dask_hybrid.stream.old_states import RoundsBuffer

logger = logging.getLogger(__name__)

_AHEAD = 2  # batches that are kept ready; the rest of the buffer is blocks
_PATIENCE = 0.1  # seconds between looks at a consumer that is waiting
_REPLAYED_AT_ONCE = 256  # samples
# A mixture draws for as many batches at once as give the average source this many samples, so that
# a batch costs the same from any number of sources. That may take this part of the memory limit,
# and be what the consumer uses in this many seconds: it waits for all of a draw (slow steps, 54%).
_DRAWN_FROM_EACH, _DRAWN_MEMORY, _DRAWN_SECONDS = 32, 1 / 8, 0.1
T = TypeVar("T")


@dataclass
class Batch:
    value: Any
    samples: int
    nbytes: int
    position: Position  # once it has been consumed
    seconds: dict[tuple[int, Activity], float]  # what it took to make, by source
    findings: dict[int, Findings]  # by source
    gathered: tuple[int, bool]  # see `Sharding.gathered`


class BatchProducer:
    """Starts at `position`, and goes on until the epoch ends, a sample fails or it is stopped.

    `weights` are those of a mixture, or None for a single source.
    """

    def __init__(
        self,
        pipelines: Sequence[SourcePipeline],
        weights: Sequence[float] | None,
        options: StreamOptions,
        position: Position,
        executor: StageExecutor,
    ) -> None:
        assert position.sharding
        self._may_warn = not position.epoch
        self._weights, self._options, self._position = weights, options, position
        self._rank = position.sharding.rank
        self._handoff: Handoff[Batch] = Handoff()
        executor.begin_pass(self._handoff.on_consumer)
        self._tensors = TensorOutput(options.device) if options.output == "torch" else None
        sharding = mixed_sharding(position.sharding) if weights else position.sharding
        self._readers = [
            SampleReader(
                pipeline,
                cursor,
                position.epoch,
                sharding,
                executor,
                self._handoff,
                partial(self._start_tasks, source),
                partial(self._stir, source),
            )
            for source, (pipeline, cursor) in enumerate(
                zip(pipelines, position.cursors, strict=True)
            )
        ]
        self._totals = [
            cursor.samples_left(pipeline.length)
            for pipeline, cursor in zip(pipelines, position.cursors, strict=True)
        ]
        self._quotas = [quota(total, position.sharding) for total in self._totals]
        self._turns = weights and turns(weights, [cursor.samples for cursor in position.cursors])
        self._drawn: deque[Drawn] = deque()
        self._failure: Exception | None = None  # to raise after those
        # The sources that may have room for another task. The others cost a batch nothing.
        self._stirred = deque(range(len(pipelines)))
        self._made = self._last_bytes = self._most_bytes = self._batch_bytes = 0
        self._last_draw = perf_counter(), 0  # when, and after how many batches
        self._held = [(0.0, 0)] * len(pipelines)  # bytes, and running tasks
        self.costs = [reader.costs for reader in self._readers]
        threading.Thread(target=self._run, name="dask-hybrid-stream", daemon=True).start()

    @property
    def buffered(self) -> int:
        return int(self._batch_bytes + sum(nbytes for nbytes, _ in self._held))

    @property
    def running(self) -> int:
        return sum(running for _, running in self._held)

    def next(self) -> Batch | None:
        """Wait for a batch. None ends the epoch."""
        batch = self._handoff.get()
        if batch and self._tensors:
            self._tensors.hand_over(batch.value)
        return batch

    def stop(self) -> None:
        """Free everything, without waiting."""
        self._handoff.stop()

    def _run(self) -> None:
        error = None
        try:
            self._produce()
        except Stopped:
            pass
        except BaseException as raised:
            error = raised
        try:
            while self._readers:
                self._readers.pop().close()
        finally:
            self._drawn.clear()
            self._batch_bytes, self._held = 0, []
            self._handoff.end(error)

    def _produce(self) -> None:
        wanted = self._options.batches_per_epoch
        if wanted and self._position.batches >= wanted:
            return
        for reader in self._readers:
            reader.begin()
        self._start_tasks()
        while batch := self._next_batch():
            self._handoff.put(batch)
            self._made, self._last_bytes = self._made + 1, batch.nbytes
            self._most_bytes = max(self._most_bytes, batch.nbytes)
            del batch
            if self._position.batches == wanted:
                return
            self._start_tasks()
            while len(self._handoff.ready()) >= _AHEAD:
                self._handoff.wait(None)
                self._start_tasks()

    def _stir(self, source: int) -> None:
        """Called from any thread, when one of its tasks has ended."""
        self._stirred.append(source)
        self._handoff.wake()

    def _start_tasks(self, needed_by: int | None = None) -> None:
        self._handoff.check_stopped()
        drawn = len(self._drawn) * self._last_bytes
        self._batch_bytes = drawn + sum(batch.nbytes for batch in self._handoff.ready())
        # Shuffled batches are copies, made while their blocks are held.
        reserved = max(self._batch_bytes, self._options.shuffle * (_AHEAD + 1) * self._last_bytes)
        stirred = [self._stirred.popleft() for _ in range(len(self._stirred))]
        for source in dict.fromkeys(stirred if needed_by is None else [*stirred, needed_by]):
            self._held[source] = self._readers[source].start_tasks(
                reserved / len(self._readers), needed=source == needed_by
            )

    def _next_batch(self) -> Batch | None:
        gathered, places = self._gathered(), {}
        if not self._drawn:
            places = self._mixed_places(self._turns) if self._turns else self._single_places()
        began = perf_counter()
        self._draw(places)
        if not self._drawn:
            return None
        samples, count, cursors = self._drawn.popleft()
        value = self._finished(samples, count)
        self.costs[0].spend(COLLATE, seconds := perf_counter() - began)
        self._position = replace(
            self._position, batches=self._position.batches + 1, cursors=cursors
        )
        findings = {n: found for n in places if (found := self._readers[n].findings)}
        blame = self._blame(list(places), seconds)
        return Batch(value, count, bytes_of(samples), self._position, blame, findings, gathered)

    def _draw(self, places: Mapping[int, np.ndarray]) -> None:
        """Take each source's samples to its `places`, and divide the whole into batches."""
        size, total = self._options.batch_size, sum(map(len, places.values()))
        if not (count := total - total % size * self._options.drop_last):
            return
        before = tuple(reader.cursor for reader in self._readers)
        parts, positions, marks = [], [], defaultdict[int, list[Mark]](list)
        for source, own in places.items():
            reader = self._readers[source]
            # A short batch counts in full, since the other ranks' may not be short.
            for part in reader.take(len(own), counted_as=None if self._weights else size):
                parts.append(part.samples)
                positions.append(own[: part.length])
                marks[source].append((positions[-1], part.cursor_after))
                own = own[part.length :]
            self._warn_if_memory_is_short(reader.least_bytes * len(self._readers))
        self._stirred.extend(places)
        between, after = _slicer(parts, positions), tuple(r.cursor for r in self._readers)
        for start in range(0, count, size):
            stop = min(start + size, count)
            cursors = after if stop == total else _CursorsWithin(before, marks, stop)
            self._drawn.append(Drawn(between(start, stop), stop - start, cursors))

    def _warn_if_memory_is_short(self, least: int) -> None:
        if self._may_warn and least > self._options.memory_limit:
            self._may_warn = False
            logger.warning(
                "The stream needs %s to prepare anything ahead, but its memory limit is %s. "
                "Use smaller partitions, or raise hybrid.stream.memory-limit.",
                *map(format_bytes, (least, self._options.memory_limit)),
            )

    def _gathered(self) -> tuple[int, bool]:
        sharding, total, options = self._position.sharding, self._totals[0], self._options
        assert sharding
        if options.batches_per_epoch or self._weights or not total:
            return 0, self._position.batches + 1 == options.batches_per_epoch
        kept, is_notable = sharding.gathered(total, self._readers[0].cursor.samples)
        return kept * options.ordered, is_notable  # Out of order, the repeats may be anywhere.

    def _single_places(self) -> dict[int, np.ndarray]:
        """Wait for the samples of the next batch, and give each source's places in it."""
        options, wanted = self._options, self._options.batches_per_epoch
        may_fall_short = self._position.batches + 1 == wanted and not options.drop_last
        (reader,) = self._readers
        count = reader.fill(options.batch_size, repeats=bool(wanted), may_fall_short=may_fall_short)
        return {0: np.arange(count)}

    def _mixed_places(self, sources: Iterator[int]) -> dict[int, np.ndarray]:
        """The same for some batches, up to the first turn of a source that has run out."""
        if self._failure:
            raise self._failure
        size, places = self._options.batch_size, defaultdict(list)
        end = self._batches_at_once() * size
        for place, source in enumerate(islice(sources, end)):
            places[source].append(place)
        for source, own in places.items():
            try:
                if (found := self._fill(source, len(own))) < len(own):
                    self._turns = iter(())
                    if own[found] < end:
                        end, self._failure = own[found], None
            except Stopped:
                raise
            except Exception as error:
                # The batches before the one that it spoils come first, and the epoch may end there.
                spoiled = own[self._readers[source].available] // size * size
                if not spoiled:
                    raise
                if spoiled <= end:
                    end, self._failure = spoiled, error
        return {source: np.array(own[: bisect_left(own, end)]) for source, own in places.items()}

    def _fill(self, source: int, count: int) -> int:
        """Wait for `count` samples of one source of a mixture, and say how many there are."""
        reader = self._readers[source]
        wanted = int(min(count, self._quotas[source] - reader.cursor.samples))
        found = reader.fill(wanted, repeats=bool(self._options.batches_per_epoch))
        if not (found or reader.cursor.samples or reader.cursor.remaining is not None):
            raise empty_source(source, f" on rank {self._rank}")
        return found

    def _batches_at_once(self) -> int:
        options = self._options
        wanted = math.ceil(_DRAWN_FROM_EACH * len(self._readers) / options.batch_size)
        fitting = _DRAWN_MEMORY * options.memory_limit / max(self._most_bytes, 1)
        left = (options.batches_per_epoch or math.inf) - self._position.batches
        (began, made), now = self._last_draw, perf_counter()
        self._last_draw = now, self._made
        timely = (self._made - made) * _DRAWN_SECONDS / max(now - began, _DRAWN_SECONDS / 2)
        return max(1, int(min(wanted, fitting, left, timely, self._made)))

    def _finished(self, samples: Any, count: int) -> Any:
        options, position = self._options, self._position
        with Seeded(options.seed, position.epoch, self._rank, position.batches, 0):
            batch = make_batch(samples, count, options.collate)
        if self._tensors:
            return self._tensors.prepare(batch)
        if not options.collate:
            for column in leaves_of(batch):
                refuse_torch_dtypes(column)
        return batch

    def _blame(self, sources: list[int], collating: float) -> dict[tuple[int, Activity], float]:
        seconds: dict[tuple[int, Activity], float] = {}
        for source in sources:
            reader = self._readers[source]
            latest, reader.latest_costs = reader.latest_costs, {}
            seconds |= {(source, activity): each for activity, each in latest.items()}
        seconds[0, COLLATE] = seconds.get((0, COLLATE), 0.0) + collating
        return seconds


def _slicer(parts: Sequence[Any], places: Sequence[np.ndarray]) -> Callable[[int, int], Any]:
    """Gives a span of the interleaved `parts`, with types that depend on its own parts alone."""
    whole = interleave(parts, places)
    if len({tuple(map(type, leaves_of(each))) for each in (whole, *parts)}) == 1:
        return partial(cut, whole)
    owners = interleave([np.full(len(own), n) for n, own in enumerate(places)], places)

    def between(start: int, stop: int) -> Any:
        spans = {n: places[n].searchsorted((start, stop)) for n in np.unique(owners[start:stop])}
        return interleave(
            [cut(parts[n], *span) for n, span in spans.items()],
            [places[n][slice(*span)] - start for n, span in spans.items()],
        )

    return between


class Part(NamedTuple):
    """Consecutive samples of one source."""

    samples: Any  # columns, or a list
    length: int
    cursor_after: Callable[[int], Cursor]  # given how many of them have been consumed


class Drawn(NamedTuple):
    """The samples of a batch, and each source's place after it."""

    samples: Any
    length: int
    cursors: Sequence[Cursor]


#: The places of a `Part` among the samples that were drawn together, and its `cursor_after`.
Mark = tuple[np.ndarray, Callable[[int], Cursor]]


@dataclass
class _CursorsWithin(Sequence[Cursor]):
    """Those after some of the samples that were drawn together. Only a state asks for them."""

    before: Sequence[Cursor]
    marks: Mapping[int, list[Mark]]
    consumed: int

    def __len__(self) -> int:
        return len(self.before)

    def __getitem__(self, source: Any) -> Any:
        for places, cursor_after in reversed(self.marks.get(source, [])):
            if count := int(places.searchsorted(self.consumed)):
                return cursor_after(count)
        return self.before[source]


def _cursor_after(
    cursor: Cursor, progress_after: Callable[[int], Progress], start: int, count: int
) -> Cursor:
    """`count` samples after `cursor`, which is `start` samples into a slab."""
    progress = progress_after(start + count)
    return Cursor(cursor.layout, cursor.remaining, cursor.samples + count, progress)


class SampleReader:
    """One source's samples for one epoch, in their final order.

    Make it in the consumer's thread, whose settings count, and use it in the producer's.

    Parameters
    ----------
    start_tasks
        Lets every source start tasks, when this one cannot go on without one.
    wake
        Is called, from any thread, when one of its tasks has ended.

    Attributes
    ----------
    cursor
        The place after the samples that have been taken.
    available
        How many samples `fill` has found beyond those.
    latest_costs
        What the latest blocks took, which the consumer's wait for them is put down to.
    least_bytes
        The memory that it needs to prepare anything ahead.
    """

    def __init__(
        self,
        pipeline: SourcePipeline,
        cursor: Cursor,
        epoch: int,
        sharding: Sharding,
        executor: StageExecutor,
        handoff: Handoff[Any],
        start_tasks: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        assert pipeline.plan
        self.cursor = cursor
        self.costs = Costs()
        self.latest_costs: dict[Activity, float] = {}
        self.findings: Findings | None = None
        self.least_bytes = 0
        self._pipeline, self._options, self._sharding = pipeline, pipeline.options, sharding
        self._executor, self._handoff, self._start_all_tasks = executor, handoff, start_tasks
        self._wake = wake
        self._pieces = pipeline.pieces(cursor.layout, epoch)
        self._order = pipeline.order(self._pieces)
        self._surveys = pipeline.plan.next_order is None
        self._submit, self._near_stage = self._prepare(pipeline.plan)
        self._prefetcher = self._new_prefetcher(self._submit)
        self._buffer: ShuffleBuffer | RoundsBuffer | None = None
        self._arrived: deque[SampleBlock] = deque()
        self._slabs: deque[Slab] = deque()
        self._arrived_bytes = self._taken_from_slab = self.available = self._cycle = 0
        self._cycle_is_barren = False

    def begin(self) -> None:
        layout = self.cursor.layout
        shares_state = self._sharding.world_size > 1 and self._order.exact and self._options.ordered
        if shares_state and layout.has_groups and layout.version > 1 and not layout.sample_bytes:
            layout = replace(layout, sample_bytes=self._sample_bytes())
            self.cursor = replace(self.cursor, layout=layout)
        self._begin_cycle(self.cursor.progress)
        if self.cursor.replay:
            self._replay()

    def fill(self, count: int, *, repeats: bool, may_fall_short: bool = False) -> int:
        """Wait for `count` samples, and say how many of them there are.

        When they run out, a reader that `repeats` starts over, unless it has some and
        `may_fall_short`.
        """
        while self.available < count:
            if (slab := self._next_slab()) is not None:
                self._slabs.append(slab)
                self.available += slab.length
                self._cycle_is_barren = False
            elif not repeats or (may_fall_short and self.available):
                break
            else:
                self._start_over()
        return min(self.available, count)

    def take(self, count: int, *, counted_as: int | None = None) -> list[Part]:
        """The next `count` samples, which `fill` must have found."""
        parts, samples = [], self.cursor.samples + (counted_as or count)
        self.available -= count
        while count:
            slab, start = self._slabs[0], self._taken_from_slab
            stop = self._taken_from_slab = min(start + count, slab.length)
            cursor_after = partial(_cursor_after, self.cursor, slab.progress_after, start)
            parts.append(Part(cut(slab.samples, start, stop), stop - start, cursor_after))
            self.cursor = cursor_after(stop - start)
            count -= stop - start
            if stop == slab.length:
                self._slabs.popleft()
                self._taken_from_slab = 0
        if counted_as:
            self.cursor = replace(self.cursor, samples=samples)
        return parts

    def start_tasks(self, batch_bytes: float, *, needed: bool) -> tuple[float, int]:
        """Returns the bytes that it then holds or expects, and how many tasks are running."""
        prefetcher, held = self._prefetcher, self._held_bytes()
        if prefetcher.is_exhausted:
            return held, 0
        lookahead = self._buffer.lookahead if self._buffer else 1
        prefetcher.start_tasks(held + batch_bytes, lookahead, needed=needed)
        return held + prefetcher.nbytes, prefetcher.running

    def close(self) -> None:
        self._prefetcher.close()

    def _prepare(self, plan: StreamPlan) -> tuple[Submit, PipelineStage | None]:
        source, executor = self._pipeline.source, self._executor
        stages = stages_for(
            plan, source, self._options, separate_hybrids=executor.separates_hybrids
        )
        submit = executor.prepare(
            stages.on_workers, source.graph.placement or {}, self._pipeline.name
        )
        return submit, stages.on_consumer

    def _new_prefetcher(self, submit: Submit) -> TaskPrefetcher:
        throttle, ordered = self._pipeline.throttle, self._options.ordered
        return TaskPrefetcher(
            self._pieces, self._executor, submit, throttle, ordered=ordered, wake=self._wake
        )

    def _held_bytes(self) -> int:
        held = self._arrived_bytes + sum(slab.nbytes for slab in self._slabs)
        return held + (self._buffer.nbytes if self._buffer else 0)

    def _sample_bytes(self) -> int:
        """The size by which all ranks form their groups. Each prepares the same sample for it."""
        pipeline, sizes = self._pipeline, self._order.sizes or ()
        pipeline.sample_bytes = pipeline.sample_bytes or pipeline.source.sample_bytes
        piece = next((n for n, size in enumerate(sizes) if size), None)
        if not pipeline.sample_bytes and piece is not None:
            split = Split(piece, sizes[piece], span=(0, 1))
            self._prefetcher = self._new_prefetcher(self._prepare(as_written(pipeline.source))[0])
            self._prefetcher.schedule([BlockSpec(0, split, self._order.seed, 0, 0, shuffle=False)])
            payload = self._next_payload()
            assert payload
            # Rounded up, so that ranks agree where sizes vary a little from run to run.
            pipeline.sample_bytes = 1 << max(payload.nbytes - 1, 0).bit_length()
        return pipeline.sample_bytes or 1

    def _begin_cycle(self, progress: Progress) -> None:
        layout, ordered = self.cursor.layout, self._options.ordered
        remaining = None if progress.cycle else self.cursor.remaining
        splits = self._order.splits(self._sharding, remaining)
        total = self.cursor.samples_left(self._pipeline.length)
        if total and not self._sharding.needs_padding(total, self.cursor.samples):
            splits = [split for split in splits if not split.is_padding]
        specs = self._order.specs(splits, progress)
        if layout.version == 1 and self._options.shuffle:
            from dask_hybrid.stream.old_states import RoundsBuffer

            self._buffer = RoundsBuffer(splits, specs, progress, ordered=ordered)
        else:
            self._buffer = ShuffleBuffer(layout, splits, specs, progress, ordered=ordered)
        self._cycle = progress.cycle
        self._cycle_is_barren = remaining is None and progress == Progress(progress.cycle)
        self._prefetcher.close()
        self._prefetcher = self._new_prefetcher(self._submit)
        self._prefetcher.schedule(specs, survey=self._surveys and not self.findings)

    def _start_over(self) -> None:
        rank, batches = self._sharding.rank, self._options.batches_per_epoch
        if self._cycle_is_barren:
            raise ValueError(
                f"Rank {rank} has no samples, and so cannot give batches_per_epoch={batches}. "
                "Check the filters and the data."
            )
        if not self._cycle and self._sharding.batches_per_epoch:
            own = self.cursor.samples + self.available
            wanted = self._sharding.batches_per_epoch * self._sharding.batch_size
            if self._sharding.world_size > 1 and not self._order.exact:
                logger.warning(
                    "Rank %d has %d samples, but batches_per_epoch=%d asks for %d, so it repeats "
                    "%d, while ranks with more may leave some unread. Make the partitions even or "
                    "more numerous, or the length known, or lower batches_per_epoch.",
                    *(rank, own, batches, wanted, wanted - own),
                )
            else:
                logger.info("Rank %d starts over after %d of %d samples.", rank, own, wanted)
        self._begin_cycle(Progress(self._cycle + 1))

    def _replay(self) -> None:
        """Find this rank's place from another's count of samples."""
        goal, repeats = self.cursor.samples, bool(self._options.batches_per_epoch)
        logger.info(
            "Rank %d prepares %d samples again to find its place.", self._sharding.rank, goal
        )
        self.cursor = replace(self.cursor, samples=0, replay=False)
        while count := self.fill(
            min(goal - self.cursor.samples, _REPLAYED_AT_ONCE), repeats=repeats
        ):
            self.take(count)
        self.cursor = replace(self.cursor, samples=goal)

    def _next_slab(self) -> Slab | None:
        """None at the end of the cycle."""
        assert self._buffer
        while (slab := self._buffer.next_slab()) is None:
            if self._arrived:
                self._arrived_bytes -= self._arrived[0].nbytes
                self._buffer.add(self._completed(self._arrived.popleft()))
            elif payload := self._next_payload():
                self._arrived.extend(payload.blocks)
                self._arrived_bytes += payload.nbytes
                self.costs.add(payload.costs)
                self.latest_costs = payload.costs.seconds
                self.findings = self.findings or payload.findings
            elif self._buffer.is_filling:
                self._buffer.flush()
            else:
                return None
        return slab

    def _next_payload(self) -> Payload | None:
        """None at the end of the cycle, or when the buffer should go on without a slow task."""
        prefetcher, handoff = self._prefetcher, self._handoff
        while (payload := prefetcher.take()) is None and not prefetcher.is_exhausted:
            self._start_all_tasks()
            if not handoff.wait(_PATIENCE) and handoff.consumer_waits:
                is_filling = self._buffer and self._buffer.is_filling
                if not self._options.ordered and prefetcher.all_started and is_filling:
                    return None
        return payload

    def _completed(self, block: SampleBlock) -> SampleBlock:
        """`block` after the steps that run next to the consumer. Raises or logs its failures."""
        if self._near_stage:
            payload = self._near_stage(Payload([block]))
            (block,) = payload.blocks
            self.costs.add(payload.costs)
            self.latest_costs = self.latest_costs | payload.costs.seconds
        for failure in block.failures:
            if self._options.on_error == "raise":
                raise failure.exception()
            logger.warning("Skipped: %s", failure.message)
            self.costs.counts["skipped_partitions" if failure.sample_id is None else "skipped"] += 1
        self.least_bytes = block.nbytes * (
            FEWEST_PIECES + 1 if self.cursor.layout.has_groups else 2
        )
        return block


class Stopped(Exception):
    """Unwinds the producer's thread once the consumer has left."""


class Handoff(Generic[T]):
    """A queue on which the producer can also wait for other news, such as a task's end."""

    def __init__(self) -> None:
        self.consumer_waits = False
        self._ready: deque[T] = deque()
        self._calls: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._has_news = self._stopped = self._ended = False
        self._error: BaseException | None = None

    def get(self) -> T | None:
        """For the consumer: the next item, or None at the end. Raises what ended the producer."""
        while True:
            with self._changed:
                while not (self._ready or self._ended or self._stopped or self._calls):
                    self.consumer_waits = True
                    self._changed.wait()
                self.consumer_waits = False
                if self._ready:
                    self.wake()
                    return self._ready.popleft()
                if self._ended or self._stopped:
                    break
            self._calls.popleft()()
        if self._error:
            raise self._error
        return None

    def on_consumer(self, call: Callable[[], None]) -> None:
        """Have the consumer make `call` when it next finds nothing ready."""
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()

    def stop(self) -> None:
        """For the consumer. It does not wait, since the garbage collector may call it anywhere."""
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self.wake()

    def ready(self) -> list[T]:
        with self._changed:
            return list(self._ready)

    def put(self, item: T) -> None:
        with self._changed:
            self.check_stopped()
            self._ready.append(item)
            self._changed.notify_all()

    def end(self, error: BaseException | None) -> None:
        with self._changed:
            self._ended, self._error = True, error
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._has_news = True
            self._changed.notify_all()

    def wait(self, timeout: float | None) -> bool:
        """For the producer: wait for `wake`, and say whether it came."""
        with self._changed:
            woken = self._changed.wait_for(lambda: self._has_news, timeout)
            self._has_news = False
        self.check_stopped()
        return woken

    def check_stopped(self) -> None:
        if self._stopped:
            raise Stopped
