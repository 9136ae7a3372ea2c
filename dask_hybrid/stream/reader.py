"""One source's samples in their final order, for the `producer`, and the queue that it waits on."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from dask_hybrid.optimizer.pipeline.planner import Findings
from dask_hybrid.stream.collation import cut
from dask_hybrid.stream.order import (
    FEWEST_PIECES,
    BlockSpec,
    Cursor,
    Progress,
    Sharding,
    Split,
)
from dask_hybrid.stream.planning import StreamPlan, as_written, stages_for
from dask_hybrid.stream.prefetcher import StageExecutor, Submit, TaskPrefetcher
from dask_hybrid.stream.shuffle_buffer import ShuffleBuffer, Slab
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.stage import (
    Activity,
    Costs,
    Payload,
    PipelineStage,
    SampleBlock,
)

if TYPE_CHECKING:
    from dask_hybrid.stream.old_states import RoundsBuffer

logger = logging.getLogger(__name__)

_PATIENCE = 0.1  # seconds between looks at a consumer that is waiting
_REPLAYED_AT_ONCE = 256  # samples
_AHEAD_MEMORY = 1 / 4  # of a source's limit, beyond the slab in use; a draw then copies them
T = TypeVar("T")


class Part(NamedTuple):
    """Consecutive samples of one source."""

    samples: Any  # columns, or a list
    length: int
    cursor_after: Callable[[int], Cursor]  # given how many of them have been consumed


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
        self._failure: Exception | None = None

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
            if self._failure:
                raise self._failure
            if (slab := self._next_slab()) is not None:
                self._slabs.append(slab)
                self.available += slab.length
                self._cycle_is_barren = False
            elif not repeats or (may_fall_short and self.available):
                break
            else:
                self._start_over()
        return min(self.available, count)

    def fill_ahead(self, count: int, *, repeats: bool) -> int:
        """As `fill`, for samples that no batch needs yet.

        It stops short where they take too much memory. A failure waits for the `fill` that needs
        its sample, since the epoch may end first.
        """
        try:
            room = _AHEAD_MEMORY * self._options.memory_limit
            room -= sum(slab.nbytes for slab in islice(self._slabs, 1, None))
            while room > 0 and (found := self.available) < count:
                if self.fill(found + 1, repeats=repeats) == found:
                    break
                room -= self._slabs[-1].nbytes if found else 0
        except Exception as error:
            self._failure = error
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


class Stopped(BaseException):
    """Unwinds the producer's thread once the consumer has left."""


class Handoff(Generic[T]):
    """A queue on which the producer can also wait for other news, such as a task's end."""

    def __init__(self) -> None:
        self.consumer_waits = False
        self._ready: deque[T] = deque()
        self._calls: deque[Callable[[], None]] = deque()
        # Two, so that the end of each task does not wake the consumer for nothing.
        lock = threading.RLock()
        self._changed, self._news = threading.Condition(lock), threading.Condition(lock)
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
            self._changed.notify_all()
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
            self._news.notify()

    def wait(self, timeout: float | None) -> bool:
        """For the producer: wait for `wake`, and say whether it came."""
        with self._changed:
            woken = self._news.wait_for(lambda: self._has_news, timeout)
            self._has_news = False
        self.check_stopped()
        return woken

    def check_stopped(self) -> None:
        if self._stopped:
            raise Stopped
