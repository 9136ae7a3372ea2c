"""The object that `stream` returns. It keeps the consumer's place and starts each epoch."""

from __future__ import annotations

import asyncio
import math
import operator
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from dask_hybrid.core.config import whole_number
from dask_hybrid.core.graph.protocols import ReadsCollection
from dask_hybrid.stream import Mixture, checkpoint
from dask_hybrid.stream.checkpoint import Checkpoint, resharded
from dask_hybrid.stream.executors import ExecutorSelector
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.order import Cursor, Position, Sharding, mixed_batches, mixed_sharding
from dask_hybrid.stream.planning import CONSUMER, POOL, as_written, places_of
from dask_hybrid.stream.producer import Batch, BatchProducer
from dask_hybrid.stream.ranks import (
    TrainerLoop,
    calling_trainer,
    gathers_batches,
    rank_and_world_size,
    refuse_in_torch_worker,
    shown_to_accelerate,
)
from dask_hybrid.stream.source_pipeline import SourcePipeline, pipelines_for
from dask_hybrid.stream.sources.source import describe_kind
from dask_hybrid.stream.stage import (
    CACHE,
    COLLATE,
    PLANNING,
    READ,
    TRANSFER,
    Activity,
    Costs,
)

#: An activity, with the number of its source.
Work = tuple[int, Activity]
_COUNTS = ("skipped", "skipped_partitions", "cache_hits", "cache_misses")
_OWN_WORK = {READ: POOL, CACHE: POOL, TRANSFER: CONSUMER, COLLATE: CONSUMER, PLANNING: CONSUMER}


class Stream(ReadsCollection):
    """Batches of a collection. Each pass is the next epoch, and only one is under way at a time."""

    def __init__(self, data: Any, options: StreamOptions) -> None:
        refuse_in_torch_worker()
        self._data, self._options = data, options
        self._weights = data.weights if isinstance(data, Mixture) else None
        self._pipelines = pipelines_for(data, options)
        self._position = Position()
        self._has_begun = False  # whether a pass has started from `_position`
        self._passes_since_load = math.inf
        self._pads_equally = False  # as the run did whose state it has loaded
        self._producer: BatchProducer | None = None
        self._stats = StreamStats(self._pipelines)
        self._executors = ExecutorSelector(self._pipelines, options.num_workers)
        self._sharding()  # for its checks
        weakref.finalize(self, self._executors.close_later).atexit = False
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(Stream)  # for DataLoader(stream, batch_size=None)

    def __repr__(self) -> str:
        count = "batches"
        with suppress(TypeError, ValueError):
            count = f"{len(self)} batches"
        kind = "mixture" if self._weights else describe_kind(self._pipelines[0].source.kind)
        return f"<Stream: {count} of {self._options.batch_size} from a {kind}, epoch {self.epoch}>"

    def __len__(self) -> int:
        if self._options.batches_per_epoch:
            return self._options.batches_per_epoch
        if reason := self._why_no_length():
            raise TypeError(f"This stream has no len(): {reason}. Pass batches_per_epoch=.")
        lengths, sharding = [each.length or 0 for each in self._up_to_date()], self._sharding()
        if self._weights:
            return mixed_batches(self._weights, lengths, sharding)
        return sharding.batches_for(lengths[0])

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        refuse_in_torch_worker()
        self._executors.refuse_to_block_client()
        return self._batches()

    async def __aiter__(self) -> AsyncIterator[Any]:
        batches, end = self._batches(), object()
        if self._executors.needs_calling_thread(self._sharding().world_size):
            with closing(batches):
                for batch in batches:
                    yield batch
                    await asyncio.sleep(0)
            return
        producer = None
        try:
            while (batch := await asyncio.to_thread(next, batches, end)) is not end:
                producer = self._producer
                yield batch
        finally:
            # If this was cancelled, the thread is still inside `batches`.
            if self._producer and (producer is self._producer or batches.gi_running):  # type: ignore[attr-defined]
                self._end_pass()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        plans = [pipeline.plan for pipeline in self._pipelines]
        return Stream, (self._data, self._options), (self._upcoming(), plans)

    def __setstate__(self, state: tuple[Position, list[Any]]) -> None:
        self._position, plans = state
        for pipeline, plan in zip(self._pipelines, plans, strict=True):
            pipeline.plan = plan

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early; once one has ended, the next."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. After `load_state_dict`, its own epoch keeps its place."""
        epoch = whole_number(epoch, "epoch", 0)
        if self._has_begun or epoch != self.epoch:
            self._end_pass()
            self._position, self._has_begun = Position(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """What has been consumed, and the plan, as a small dict that JSON can hold."""
        if not self._position.cursors and not self._producer:
            self._pipelines[:] = self._up_to_date()
        position = replace(self._position, sharding=self._position.sharding or self._sharding())
        plans = [pipeline.planned(self._executors.bandwidth) for pipeline in self._pipelines]
        saved = Checkpoint(position, plans)
        return checkpoint.to_state(saved, self._pipelines, self._weights, self._options)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, which any rank may have saved.

        Raises
        ------
        ValueError
            If it is of other data, steps or settings, or does not tell this rank's place. The
            stream is then left as it was.
        """
        pipelines = self._up_to_date()
        saved = checkpoint.from_state(state, pipelines, self._weights, self._options)
        # The result is not kept, since the ranks may change before the pass begins.
        self._for_this_rank(saved.position, pipelines)
        self._end_pass()
        self._pipelines[:] = pipelines
        self._pads_equally = bool(saved.position.sharding and saved.position.sharding.equal)
        self._has_begun, self._passes_since_load = False, 0
        self.__setstate__((saved.position, list(saved.plans)))

    def collection(self) -> Any:
        """What it was made from."""
        return self._data

    def stats(self) -> dict[str, Any]:
        """How long the consumer has waited, on which step, and more. See docs/stream.md."""
        return self._stats.summary(self._producer)

    def close(self) -> None:
        """End the pass under way and stop the local pool. A later pass starts a new one."""
        self._end_pass()
        self._executors.close()

    def _up_to_date(self) -> list[SourcePipeline]:
        return [each.up_to_date() for each in self._pipelines]

    def _why_no_length(self) -> str | None:
        return next(filter(None, (each.why_no_length for each in self._pipelines)), None)

    def _sharding(self) -> Sharding:
        """From the ranks as they are now: a trainer may set them up after the stream is made."""
        options = self._options
        rank, ranks = rank_and_world_size(options.rank, options.world_size)
        reason = self._why_no_length()
        if ranks > 1 and reason and options.pad and not options.batches_per_epoch:
            raise ValueError(
                f"With {ranks} ranks, this stream needs batches_per_epoch=: {reason}, and ranks "
                "that run out unevenly hang the training. For validation, pass pad=False."
            )
        return Sharding(
            rank,
            ranks,
            options.batch_size,
            options.drop_last,
            options.pad,
            options.batches_per_epoch,
            equal=self._pads_equally or gathers_batches(),
        )

    def _upcoming(self) -> Position:
        return Position(self.epoch + 1) if self._has_begun else self._position

    def _for_this_rank(self, position: Position, pipelines: list[SourcePipeline]) -> Position:
        old, new = position.sharding, self._sharding()
        if old is None or not position.cursors:
            cursors = [Cursor(pipeline.layout) for pipeline in pipelines]
            return Position(position.epoch, 0, new, tuple(cursors))
        new = replace(new, equal=old.equal)  # An epoch is finished as it was begun.
        shardings = (mixed_sharding(old), mixed_sharding(new)) if self._weights else (old, new)
        cursors, ordered, repeats = [], self._options.ordered, bool(new.batches_per_epoch)
        for pipeline, cursor in zip(pipelines, position.cursors, strict=True):
            order = pipeline.order(pipeline.pieces(cursor.layout, position.epoch))
            try:
                cursors.append(
                    resharded(cursor, order, *shardings, ordered=ordered, repeats=repeats)
                )
            except ValueError as reason:
                raise checkpoint.refusal(reason, position.epoch) from None
        batches = position.batches
        if old.batches_per_epoch and new.batches_per_epoch:  # The same part of the epoch is left.
            batches = batches * new.batches_per_epoch // old.batches_per_epoch
        return Position(position.epoch, batches, new, tuple(cursors))

    def _batches(self) -> Generator[Any, None, None]:
        self._end_pass()
        self._passes_since_load += 1
        if (trainer := calling_trainer()) is None:
            yield from self._pass(self._upcoming())
            return
        start = self._start_under(trainer)
        count = yield from self._pass(start, fetches_ahead=trainer.fetches_ahead)
        # Where a plain loop resumes with an empty pass, Lightning has gone on to the next epoch.
        if start.batches and not count:
            yield from self._pass(self._upcoming(), fetches_ahead=trainer.fetches_ahead)

    def _start_under(self, trainer: TrainerLoop) -> Position:
        start = self._upcoming()
        if start == Position() or not trainer.is_training:
            return Position(trainer.epoch)
        if trainer.most_batches < operator.length_hint(self, sys.maxsize):  # limit_train_batches
            return start if start.batches < trainer.most_batches else Position(start.epoch + 1)
        # Lightning goes on counting the old run's batches, and so may end a resumed pass early.
        return self._position if self._passes_since_load == 2 else start

    def _pass(self, start: Position, *, fetches_ahead: bool = False) -> Generator[Any, None, int]:
        """The batches of one epoch. Returns how many there were."""
        producer = self._start_producer(start)
        # A batch that was fetched ahead counts as consumed only when the next is asked for.
        self._position, self._has_begun = start, not fetches_ahead
        owner, count = os.getpid(), 0
        try:
            with shown_to_accelerate() as gathered:
                while batch := self._next_batch(producer):
                    count += 1
                    gathered.remainder, gathered.end_of_dataloader = batch.gathered
                    if not fetches_ahead:
                        self._position = batch.position
                    yield batch.value
                    if self._producer is producer:
                        self._position, self._has_begun = batch.position, True
            self._position, self._has_begun = Position(start.epoch + 1), False
            for pipeline, costs in zip(self._pipelines, producer.costs, strict=True):
                pipeline.review_places(costs, self._executors.bandwidth())
        finally:
            if self._producer is producer and os.getpid() == owner:
                self._end_pass()
        return count

    def _start_producer(self, start: Position) -> BatchProducer:
        began = perf_counter()
        if not start.cursors:
            self._pipelines[:] = self._up_to_date()
        position = self._for_this_rank(start, self._pipelines)
        assert position.sharding
        for pipeline in self._pipelines:
            pipeline.import_what_workers_need()
        # Next, so that its processes start during the planning.
        executor = self._executors.current(position.sharding.world_size)
        for pipeline in self._pipelines:
            pipeline.planned(self._executors.bandwidth)
            if not start.batches:
                pipeline.begin_epoch()
        self._producer = BatchProducer(
            self._pipelines, self._weights, self._options, position, executor
        )
        self._stats.add_planning(perf_counter() - began)
        return self._producer

    def _next_batch(self, producer: BatchProducer) -> Batch | None:
        began = perf_counter()
        batch = producer.next()
        if self._producer is not producer:
            raise RuntimeError(
                "This pass over the stream was ended by another, or by close(), set_epoch() or "
                "load_state_dict(). For two at once, make two streams."
            )
        self._stats.add_wait(perf_counter() - began, batch.seconds if batch else {})
        if batch:
            self._stats.add_batch(batch.samples)
            for source, findings in batch.findings.items():
                self._pipelines[source].learn_order(findings)
        return batch

    def _end_pass(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            producer.stop()
            self._stats.add_pass(producer)


class StreamStats:
    """What the consumer waited for, and the other figures of `Stream.stats`."""

    def __init__(self, pipelines: Sequence[SourcePipeline]) -> None:
        self._pipelines = pipelines
        self._costs = [Costs() for _ in pipelines]  # of the passes that have ended
        self._waited: defaultdict[Work, float] = defaultdict(float)
        self._latest: Mapping[Work, float] = {(0, READ): 1.0}
        self._batches = self._samples = 0

    def add_planning(self, seconds: float) -> None:
        self._costs[0].spend(PLANNING, seconds)
        self._waited[0, PLANNING] += seconds

    def add_wait(self, seconds: float, causes: Mapping[Work, float]) -> None:
        """Share a wait among what went into the batch that ended it, by the time that each took."""
        if any(causes.values()):
            self._latest = causes
        total = sum(self._latest.values())
        for work, part in self._latest.items():
            self._waited[work] += seconds * part / total

    def add_batch(self, samples: int) -> None:
        self._batches += 1
        self._samples += samples

    def add_pass(self, producer: BatchProducer) -> None:
        for total, costs in zip(self._costs, producer.costs, strict=True):
            total.add(costs)

    def summary(self, producer: BatchProducer | None) -> dict[str, Any]:
        totals = [Costs() for _ in self._pipelines]
        for each in (self._costs, *([producer.costs] if producer else [])):
            for total, costs in zip(totals, each, strict=True):
                total.add(costs)
        waited, names = dict(self._waited), Counter[str]()
        steps: dict[str, dict[str, Any]] = {}
        for name, place, works in self._rows(totals):
            names[name] += 1
            steps[name if names[name] == 1 else f"{name} #{names[name]}"] = {
                "seconds": sum(totals[source].seconds.get(on, 0.0) for source, on in works),
                "waited": sum(waited.get(work, 0.0) for work in works),
                "place": place,
            }
        # Planning happens once, so it says nothing about what to make faster.
        lasting = {name: row["waited"] for name, row in steps.items() if name != f"({PLANNING})"}
        return {
            "batches": self._batches,
            "samples": self._samples,
            "waited": sum(waited.values()),
            "waited_on": max(lasting, key=lasting.__getitem__) if self._batches else None,
            "steps": steps,
            **{name: sum(total.counts[name] for total in totals) for name in _COUNTS},
            "parallelism": sum(pipeline.throttle.parallelism for pipeline in self._pipelines),
            "running": producer.running if producer else 0,
            "buffered": producer.buffered if producer else 0,
        }

    def _rows(self, totals: Sequence[Costs]) -> Iterator[tuple[str, str, list[Work]]]:
        """The name, the place and the work of each row, in the order of the work."""

        def own_work(*activities: str) -> Iterator[tuple[str, str, list[Work]]]:
            for on in activities:
                if on == PLANNING or any(on in total.seconds for total in totals):
                    yield f"({on})", _OWN_WORK[on], [(n, on) for n in range(len(totals))]

        yield from own_work(PLANNING, READ, CACHE)
        for source, pipeline in enumerate(self._pipelines):
            ops, plan = pipeline.source.ops, pipeline.plan or as_written(pipeline.source)
            for index, place in zip(plan.order, places_of(plan, ops), strict=True):
                yield ops[index].name, place, [(source, index)]
        yield from own_work(TRANSFER, COLLATE)
