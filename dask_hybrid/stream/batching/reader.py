"""One source's samples for one epoch, in their final order. The producer makes batches of them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dask_hybrid.optimizer.pipeline.planner import Findings
from dask_hybrid.stream.batching.handoff import Handoff
from dask_hybrid.stream.batching.shuffle_buffer import ShuffleBuffer, Slab
from dask_hybrid.stream.batching.shuffle_v1 import RoundsBuffer
from dask_hybrid.stream.collation import cut
from dask_hybrid.stream.executors.base import StageExecutor, Submit
from dask_hybrid.stream.executors.prefetcher import TaskPrefetcher
from dask_hybrid.stream.order.layout import FEWEST_PIECES
from dask_hybrid.stream.order.progress import Progress
from dask_hybrid.stream.order.resharding import Cursor
from dask_hybrid.stream.order.splits import BlockSpec, Sharding, Split
from dask_hybrid.stream.planning import StreamPlan, as_written, stages_for
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.stages.blocks import Activity, Costs, Payload, SampleBlock
from dask_hybrid.stream.stages.stage import PipelineStage

logger = logging.getLogger(__name__)

_PATIENCE = 0.1  # seconds between looks at a consumer that is waiting
_REPLAYED_AT_ONCE = 256  # samples


class Part(NamedTuple):
    """Consecutive samples for a batch."""

    samples: Any  # columns, or a list
    length: int


class SampleReader:
    """Make it in the consumer's thread, whose settings count, and use it in the producer's.

    Parameters
    ----------
    start_tasks
        Lets every source start tasks. It is given the reader that cannot go on without one.

    Attributes
    ----------
    cursor
        The place after the samples that have been taken.
    latest_costs
        What the latest blocks took, which the consumer's wait for them is put down to.
    """

    def __init__(
        self,
        pipeline: SourcePipeline,
        cursor: Cursor,
        epoch: int,
        sharding: Sharding,
        executor: StageExecutor,
        handoff: Handoff[Any],
        start_tasks: Callable[[SampleReader], None],
    ) -> None:
        assert pipeline.plan
        self.cursor = cursor
        self.costs = Costs()
        self.latest_costs: dict[Activity, float] = {}
        self.findings: Findings | None = None
        self._pipeline, self._options, self._sharding = pipeline, pipeline.options, sharding
        self._executor, self._handoff, self._start_all_tasks = executor, handoff, start_tasks
        self._pieces = pipeline.pieces(cursor.layout, epoch)
        self._order = pipeline.order(self._pieces)
        self._surveys = pipeline.plan.next_order is None
        self._submit, self._near_stage = self._prepare(pipeline.plan)
        self._prefetcher = self._new_prefetcher(self._submit)
        self._buffer: ShuffleBuffer | RoundsBuffer | None = None
        self._arrived: deque[SampleBlock] = deque()
        self._slabs: deque[Slab] = deque()
        self._taken_from_slab = self._available = self._cycle = 0
        self._cycle_is_barren = self._warned_of_memory = False

    @property
    def nbytes(self) -> float:
        """Of all that it holds or expects."""
        return self._held_bytes() + self._prefetcher.nbytes

    @property
    def running(self) -> int:
        return self._prefetcher.counts.running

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
        while self._available < count:
            if (slab := self._next_slab()) is not None:
                self._slabs.append(slab)
                self._available += slab.length
                self._cycle_is_barren = False
            elif not repeats or (may_fall_short and self._available):
                break
            else:
                self._start_over()
        return min(self._available, count)

    def take(self, count: int, *, counted_as: int | None = None) -> list[Part]:
        """The next `count` samples, which `fill` must have found."""
        parts, progress = [], self.cursor.progress
        samples = self.cursor.samples + (counted_as or count)
        self._available -= count
        while count:
            slab, start = self._slabs[0], self._taken_from_slab
            stop = self._taken_from_slab = min(start + count, slab.length)
            parts.append(Part(cut(slab.samples, start, stop), stop - start))
            count -= stop - start
            if not count:
                progress = slab.progress_after(stop)
            if stop == slab.length:
                self._slabs.popleft()
                self._taken_from_slab = 0
        self.cursor = Cursor(self.cursor.layout, self.cursor.remaining, samples, progress)
        return parts

    def start_tasks(self, batch_bytes: float, *, needed: bool) -> None:
        lookahead = self._buffer.lookahead if self._buffer else 1
        self._prefetcher.start_tasks(self._held_bytes() + batch_bytes, lookahead, needed=needed)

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
        throttle, ordered, wake = self._pipeline.throttle, self._options.ordered, self._handoff.wake
        return TaskPrefetcher(
            self._pieces, self._executor, submit, throttle, ordered=ordered, wake=wake
        )

    def _held_bytes(self) -> int:
        held = sum(block.nbytes for block in self._arrived)
        held += sum(slab.nbytes for slab in self._slabs)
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
            own = self.cursor.samples + self._available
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
                self._buffer.add(self._completed(self._arrived.popleft()))
            elif payload := self._next_payload():
                self._arrived.extend(payload.blocks)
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
        prefetcher, handoff, has_starved = self._prefetcher, self._handoff, False
        while (payload := prefetcher.take()) is None and not prefetcher.is_exhausted:
            if handoff.consumer_waits and not has_starved:
                has_starved = True
                self._pipeline.throttle.on_starved()
            self._start_all_tasks(self)
            if not handoff.wait(_PATIENCE) and handoff.consumer_waits:
                has_starved = False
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
        self._warn_if_memory_is_short(block)
        return block

    def _warn_if_memory_is_short(self, block: SampleBlock) -> None:
        least = block.nbytes * (FEWEST_PIECES + 1 if self.cursor.layout.has_groups else 2)
        if least > self._options.memory_limit and not (self._warned_of_memory or block.spec.epoch):
            self._warned_of_memory = True
            logger.warning(
                "The stream needs %s to prepare anything ahead, but its memory limit is %s. "
                "Use smaller partitions, or raise hybrid.stream.memory-limit.",
                *map(format_bytes, (least, self._options.memory_limit)),
            )
