"""The thread that prepares the batches of one epoch. `Stream` starts one for each pass."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from dask_hybrid.functions.step import Seeded
from dask_hybrid.stream.batching.handoff import Handoff, Stopped
from dask_hybrid.stream.batching.reader import Part, SampleReader
from dask_hybrid.stream.collation import interleave, leaves_of, make_batch
from dask_hybrid.stream.executors.base import StageExecutor
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order.mixture import mixed_sharding, next_turns, quota
from dask_hybrid.stream.order.resharding import Position
from dask_hybrid.stream.source_pipeline import SourcePipeline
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
        self.buffered = self.running = self._reserved_bytes = 0
        self._weights, self._options, self._position = weights, options, position
        self._rank = position.sharding.rank
        self._handoff: Handoff[Batch] = Handoff()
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
        self._quotas = [
            quota(cursor.samples_left(pipeline.length), position.sharding)
            for pipeline, cursor in zip(pipelines, position.cursors, strict=True)
        ]
        self.costs = [reader.costs for reader in self._readers]
        self.findings = [reader.findings for reader in self._readers]
        threading.Thread(target=self._run, name="dask-hybrid-stream", daemon=True).start()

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
            self.buffered = self.running = 0
            self._handoff.end(error)

    def _produce(self) -> None:
        wanted = self._options.batches_per_epoch
        if wanted and self._position.batches >= wanted:
            return
        for reader in self._readers:
            reader.begin()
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
        batch_bytes = sum(batch.nbytes for batch in self._handoff.ready())
        reserved = max(batch_bytes, self._reserved_bytes) / len(self._readers)
        for reader in self._readers:
            reader.start_tasks(reserved, needed=reader is needed_by)
        self.buffered = int(batch_bytes + sum(reader.nbytes for reader in self._readers))
        self.running = sum(reader.running for reader in self._readers)

    def _next_batch(self) -> Batch | None:
        options = self._options
        turns = self._mixed_turns(self._weights) if self._weights else self._single_turns()
        if not len(turns) or (options.drop_last and len(turns) < options.batch_size):
            return None
        began = perf_counter()
        parts: list[Part] = []
        places = []
        for source, reader in enumerate(self._readers):
            own = np.flatnonzero(turns == source)
            # A short batch counts in full, since the other ranks' may not be short.
            taken = reader.take(len(own), counted_as=None if self._weights else options.batch_size)
            for part in taken:
                parts.append(part)
                places.append(own[: part.length])
                own = own[part.length :]
        samples = interleave([part.samples for part in parts], places)
        value = self._finished(samples, len(turns))
        self.costs[0].spend(COLLATE, seconds := perf_counter() - began)
        cursors = tuple(reader.cursor for reader in self._readers)
        self._position = replace(
            self._position, batches=self._position.batches + 1, cursors=cursors
        )
        self.findings = [reader.findings for reader in self._readers]
        return Batch(value, len(turns), bytes_of(samples), self._position, self._blame(seconds))

    def _single_turns(self) -> np.ndarray:
        """Wait for the samples of the next batch, and give the source of each."""
        options, wanted = self._options, self._options.batches_per_epoch
        may_fall_short = self._position.batches + 1 == wanted and not options.drop_last
        (reader,) = self._readers
        count = reader.fill(options.batch_size, repeats=bool(wanted), may_fall_short=may_fall_short)
        return np.zeros(count, int)

    def _mixed_turns(self, weights: Sequence[float]) -> np.ndarray:
        """The same, up to the first turn of a source that has run out."""
        taken = [reader.cursor.samples for reader in self._readers]
        turns = next_turns(weights, taken, self._options.batch_size)
        for source, reader in enumerate(self._readers):
            places = np.flatnonzero(turns == source)
            wanted = int(min(len(places), self._quotas[source] - taken[source]))
            found = reader.fill(wanted, repeats=bool(self._options.batches_per_epoch))
            if found < len(places):
                turns = turns[: places[found]]
        return turns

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
        for source, reader in enumerate(self._readers):
            latest, reader.latest_costs = reader.latest_costs, {}
            seconds |= {(source, activity): each for activity, each in latest.items()}
        seconds[0, COLLATE] = seconds.get((0, COLLATE), 0.0) + collating
        return seconds
