"""The thread that prepares the batches of one epoch. `Stream` starts one for each pass."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.planner import Findings
from dask_hybrid.stream.batching.handoff import Handoff, Stopped
from dask_hybrid.stream.batching.reader import Part, SampleReader
from dask_hybrid.stream.collation import interleave, leaves_of, make_batch
from dask_hybrid.stream.executors.base import StageExecutor
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order.mixture import mixed_sharding, quota, turns
from dask_hybrid.stream.order.resharding import Position
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.sources.mix import empty_source
from dask_hybrid.stream.stages.blocks import COLLATE, Activity, bytes_of
from dask_hybrid.stream.tensors import TensorOutput, refuse_torch_dtypes

_AHEAD = 2  # batches that are kept ready; the rest of the buffer is blocks


@dataclass
class Batch:
    value: Any
    samples: int
    nbytes: int
    position: Position  # once it has been consumed
    seconds: dict[tuple[int, Activity], float]  # what it took to make, by source
    findings: dict[int, Findings | None]  # of its sources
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
        self._reserved_bytes = 0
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
                self._start_tasks,
            )
            for pipeline, cursor in zip(pipelines, position.cursors, strict=True)
        ]
        self._totals = [
            cursor.samples_left(pipeline.length)
            for pipeline, cursor in zip(pipelines, position.cursors, strict=True)
        ]
        self._quotas = [quota(total, position.sharding) for total in self._totals]
        self._cursors = list(position.cursors)
        self._turns = weights and turns(weights, [cursor.samples for cursor in position.cursors])
        # Only the sources of the latest batch are looked at, so that others cost it nothing.
        self._active: Collection[int] = range(len(pipelines))
        self._batch_bytes, self._held = 0, [(0.0, 0)] * len(pipelines)  # bytes, and running tasks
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
            self._batch_bytes, self._held = 0, []
            self._handoff.end(error)

    def _produce(self) -> None:
        wanted = self._options.batches_per_epoch
        if wanted and self._position.batches >= wanted:
            return
        for reader in self._readers:
            reader.begin()
        self._cursors = [reader.cursor for reader in self._readers]
        self._start_tasks()
        while batch := self._next_batch():
            self._handoff.put(batch)
            if self._options.shuffle:  # Batches are then copies, made while their blocks are held.
                self._reserved_bytes = (_AHEAD + 1) * batch.nbytes
            del batch
            if self._position.batches == wanted:
                return
            self._start_tasks()
            while len(self._handoff.ready()) >= _AHEAD:
                self._handoff.wait(None)
                self._start_tasks()

    def _start_tasks(self, needed_by: SampleReader | None = None) -> None:
        self._handoff.check_stopped()
        self._batch_bytes = sum(batch.nbytes for batch in self._handoff.ready())
        reserved = max(self._batch_bytes, self._reserved_bytes) / len(self._readers)
        for source in self._active:
            reader = self._readers[source]
            reader.start_tasks(reserved, needed=reader is needed_by)
            self._held[source] = reader.nbytes, reader.running

    def _next_batch(self) -> Batch | None:
        options = self._options
        places = self._mixed_places(self._turns) if self._turns else self._single_places()
        count = sum(map(len, places.values()))
        if not count or (options.drop_last and count < options.batch_size):
            return None
        began, gathered = perf_counter(), self._gathered()
        parts: list[Part] = []
        positions = []
        for source, own in places.items():
            reader = self._readers[source]
            # A short batch counts in full, since the other ranks' may not be short.
            taken = reader.take(len(own), counted_as=None if self._weights else options.batch_size)
            self._cursors[source] = reader.cursor
            for part in taken:
                parts.append(part)
                positions.append(own[: part.length])
                own = own[part.length :]
        samples = interleave([part.samples for part in parts], positions)
        value = self._finished(samples, count)
        self.costs[0].spend(COLLATE, seconds := perf_counter() - began)
        self._position = replace(
            self._position, batches=self._position.batches + 1, cursors=tuple(self._cursors)
        )
        findings = {source: self._readers[source].findings for source in places}
        blame = self._blame(seconds)
        return Batch(value, count, bytes_of(samples), self._position, blame, findings, gathered)

    def _gathered(self) -> tuple[int, bool]:
        sharding, total, options = self._position.sharding, self._totals[0], self._options
        assert sharding
        if options.batches_per_epoch or self._weights or not total:
            return 0, self._position.batches + 1 == options.batches_per_epoch
        kept, is_notable = sharding.gathered(total, self._cursors[0].samples)
        return kept * options.ordered, is_notable  # Out of order, the repeats may be anywhere.

    def _single_places(self) -> dict[int, np.ndarray]:
        """Wait for the samples of the next batch, and give each source's places in it."""
        options, wanted = self._options, self._options.batches_per_epoch
        may_fall_short = self._position.batches + 1 == wanted and not options.drop_last
        (reader,) = self._readers
        count = reader.fill(options.batch_size, repeats=bool(wanted), may_fall_short=may_fall_short)
        return {0: np.arange(count)}

    def _mixed_places(self, sources: Iterator[int]) -> dict[int, np.ndarray]:
        """The same, up to the first turn of a source that has run out, which ends the epoch."""
        end, places = self._options.batch_size, defaultdict(list)
        for place, source in enumerate(islice(sources, end)):
            places[source].append(place)
        self._active = places
        for source, own in places.items():
            reader = self._readers[source]
            wanted = int(min(len(own), self._quotas[source] - reader.cursor.samples))
            found = reader.fill(wanted, repeats=bool(self._options.batches_per_epoch))
            if not (found or reader.cursor.samples or reader.cursor.remaining is not None):
                raise empty_source(source, f" on rank {self._rank}")
            if found < len(own):
                end, self._turns = min(end, own[found]), iter(())
        return {source: np.array(own[: bisect_left(own, end)]) for source, own in places.items()}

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

    def _blame(self, collating: float) -> dict[tuple[int, Activity], float]:
        seconds: dict[tuple[int, Activity], float] = {}
        for source in self._active:
            reader = self._readers[source]
            latest, reader.latest_costs = reader.latest_costs, {}
            seconds |= {(source, activity): each for activity, each in latest.items()}
        seconds[0, COLLATE] = seconds.get((0, COLLATE), 0.0) + collating
        return seconds
