"""The thread that prepares the batches of one epoch. `Stream` starts one for each pass.

It draws samples from a `reader` for each source, and makes batches of them for the consumer.
"""

from __future__ import annotations

import logging
import math
import threading
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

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
from dask_hybrid.stream.order import Cursor, Position, mixed_sharding, quota, turns
from dask_hybrid.stream.prefetcher import StageExecutor
from dask_hybrid.stream.reader import Handoff, SampleReader, Stopped
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.stage import (
    COLLATE,
    Activity,
    bytes_of,
)

logger = logging.getLogger(__name__)

_AHEAD = 2  # batches that are kept ready; the rest of the buffer is blocks
# A mixture draws for as many batches at once as give the average source this many samples, so that
# a batch costs the same from any number of sources. That may take this part of the memory limit,
# and be what the consumer uses in this many seconds: it waits for all of a draw (slow steps, 54%).
_DRAWN_FROM_EACH, _DRAWN_MEMORY, _DRAWN_SECONDS = 32, 1 / 8, 0.1
_DRAWN_GROWTH = 8  # from one draw to the next, as the first few batches say little of the pace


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
        self._drawn: deque[Drawn] = deque()
        # The sources that may have room for another task. The others cost a batch nothing.
        self._stirred = deque(range(len(pipelines)))
        self._last_bytes = self._most_bytes = self._drawn_bytes = self._batch_bytes = 0
        self._last_draw = perf_counter(), position.batches  # when, and after how many batches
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
            self._last_bytes = batch.nbytes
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
        self._batch_bytes = self._drawn_bytes + sum(batch.nbytes for batch in self._handoff.ready())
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
            places = self._mixed_places(self._weights) if self._weights else self._single_places()
        began = perf_counter()
        self._draw(places)
        if not self._drawn:
            return None
        samples, count, nbytes, cursors = self._drawn.popleft()
        self._drawn_bytes -= nbytes
        value = self._finished(samples, count)
        self.costs[0].spend(COLLATE, seconds := perf_counter() - began)
        self._position = replace(
            self._position, batches=self._position.batches + 1, cursors=cursors
        )
        findings = {n: found for n in places if (found := self._readers[n].findings)}
        blame = self._blame(list(places), seconds)
        return Batch(value, count, nbytes, self._position, blame, findings, gathered)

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
            nbytes = bytes_of(samples := between(start, stop))
            self._drawn.append(Drawn(samples, stop - start, nbytes, cursors))
            self._drawn_bytes += nbytes
            self._most_bytes = max(self._most_bytes, nbytes)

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

    def _mixed_places(self, weights: Sequence[float]) -> dict[int, np.ndarray]:
        """The same for some batches. Only the first may be short, which ends the epoch."""
        size, places = self._options.batch_size, defaultdict(list)
        end = self._batches_at_once() * size
        sources = turns(weights, [reader.cursor.samples for reader in self._readers])
        for place, source in enumerate(islice(sources, end)):
            places[source].append(place)
        for source, own in places.items():
            wanted = bisect_left(own, end)
            if (found := self._fill(source, min(bisect_left(own, size), wanted), wanted)) < wanted:
                end = own[found] // size * size or own[found]
        return {source: np.array(own[: bisect_left(own, end)]) for source, own in places.items()}

    def _fill(self, source: int, needed: int, wanted: int) -> int:
        """Wait for samples of one source of a mixture, and say how many of `wanted` there are."""
        reader, repeats = self._readers[source], bool(self._options.batches_per_epoch)
        left = max(self._quotas[source] - reader.cursor.samples, 0)  # Another rank's may be more.
        found = reader.fill(int(min(needed, left)), repeats=repeats)
        if needed and not (found or reader.cursor.samples or reader.cursor.remaining is not None):
            raise empty_source(source, f" on rank {self._rank}")
        return reader.fill_ahead(int(min(wanted, left)), repeats=repeats)

    def _batches_at_once(self) -> int:
        options, made = self._options, self._position.batches
        wanted = math.ceil(_DRAWN_FROM_EACH * len(self._readers) / options.batch_size)
        fitting = _DRAWN_MEMORY * options.memory_limit / max(self._most_bytes, 1)
        left = (options.batches_per_epoch or math.inf) - made
        (began, made_before), now = self._last_draw, perf_counter()
        self._last_draw = now, made
        growth = min(_DRAWN_SECONDS / max(now - began, 1e-9), _DRAWN_GROWTH)
        return max(1, int(min(wanted, fitting, left, (made - made_before) * growth)))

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


class Drawn(NamedTuple):
    """The samples of a batch, and each source's place after it."""

    samples: Any
    length: int
    nbytes: int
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
