"""Keeping the blocks of one cycle coming, within the memory limit. The reader drives it."""

from __future__ import annotations

import logging
import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from dask.delayed import Delayed

from dask_hybrid.core._compat import GraphNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.hashing import describe_error
from dask_hybrid.stream.datasets import Copies
from dask_hybrid.stream.order import BlockSpec
from dask_hybrid.stream.sources.source import Pieces, Reads, SharedDependencies, reads_by_piece
from dask_hybrid.stream.stage import TRANSFER, Payload, PipelineStage, SampleBlock

logger = logging.getLogger(__name__)

_RESERVE = 4  # finished tasks to keep waiting, however slow the consumer
_WORTHWHILE = 0.1  # seconds of work beside which a task's overhead is small
_LONGEST = 0.8  # seconds of work in a task, once the first batches are on their way
_MOST_BLOCKS = 256  # in a task
# Out of order, a slow block holds up the others of its task, so only a long epoch joins them.
_MANY_BLOCKS = 256


#: Starts a task on a payload, given the handles of its shared inputs.
Submit = Callable[[Payload, Sequence[Any]], Future[Payload]]
#: The annotations that say where a task runs.
Placement = dict[str, Any]

#: Bytes a second from a worker to the consumer, until some have been measured.
CLUSTER_BANDWIDTH, PROCESS_BANDWIDTH = 0.5e9, 3e9


class StageExecutor(Protocol):
    """Cancelling a future, or dropping a handle, frees what is behind it."""

    bandwidth: float  # bytes a second from a worker to the consumer
    separates_hybrids: bool  # whether hybrid steps gain from tasks of their own
    copies: Copies  # of this pass's Datasets

    def begin_pass(self, on_consumer: Callable[[Callable[[], None]], None]) -> None:
        """`on_consumer` has the consumer's thread make a call while it waits for a batch."""

    def capacity(self) -> int:
        """How many tasks in flight keep every worker busy."""

    def prepare(self, stages: Sequence[PipelineStage], placement: Placement, name: str) -> Submit:
        """Take the stages as they are now. A later call with this `name` replaces them."""

    def compute_shared(
        self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any], placement: Placement
    ) -> Any:
        """Start `tasks`, and return a handle to the last one's result."""

    def compute_whole(self, partitions: list[Delayed]) -> list[Any]:
        """Start all of a graph as it is, and return handles to `partitions`."""

    def copy_ahead(self, reads: Sequence[tuple[int, Reads]], job: int) -> Callable[[], None]:
        """Start copying what these pieces of `job` read. Returns a function that stops it."""

    def close(self) -> None: ...


@dataclass
class Throttle:
    """How much a task holds, and whether another may start. It lasts from epoch to epoch."""

    memory_limit: int
    unmeasured_tasks: int = 2  # that may start before any block's size is known
    parallelism: int = 0  # tasks that may be in flight
    block_bytes: float | None = None
    block_seconds: float | None = None

    @property
    def task_bytes(self) -> float:
        """A task's part of the memory limit."""
        return self.memory_limit / (2 * self.parallelism + _RESERVE)

    def on_measured(self, block_bytes: float, block_seconds: float) -> None:
        # Believe a larger size or time at once, and a smaller one slowly.
        self.block_bytes = max(block_bytes, 0.9 * (self.block_bytes or 0))
        self.block_seconds = max(block_seconds, 0.5 * (self.block_seconds or 0))

    def blocks_per_task(self, left: int, started: int = 0) -> int:
        """How many of the `left` blocks to put in the next task, after the cycle's `started`."""
        if self.block_seconds is None:
            return 1
        each = max(self.block_seconds, 1e-6)
        by_time = max(math.ceil(_WORTHWHILE / each), min(_LONGEST / each, 1 + started / 2))
        by_memory = self.task_bytes / max(self.block_bytes or 0, 1)
        by_share = math.ceil(left / self.parallelism)  # so that the workers end together
        return max(1, int(min(by_time, by_memory, by_share, _MOST_BLOCKS)))

    def expected_bytes(self, blocks: int) -> float:
        """Of a task's result. A task stops at the block that takes it over `task_bytes`."""
        each = self.block_bytes or 0
        return min(blocks * each, self.task_bytes + each)

    def admits(
        self, blocks: int, running: int, finished: int, held: float, *, for_shuffle: bool
    ) -> bool:
        """Whether to start a task, with `held` bytes in memory or expected.

        `for_shuffle` says that the shuffle buffer's next group will need it.
        """
        is_stocked = running + finished >= self.parallelism + max(_RESERVE, self.parallelism)
        if running >= self.parallelism or (is_stocked and not for_shuffle):
            return False
        if self.block_bytes is None:
            return running + finished < self.unmeasured_tasks
        return held + self.expected_bytes(blocks) <= self.memory_limit


@dataclass(eq=False)
class _Task:
    specs: list[BlockSpec]
    future: Future[Payload]
    nbytes: int = 0  # once it has finished


class TaskPrefetcher:
    """Use it from one thread. `wake` is called, from any, when a task ends."""

    def __init__(
        self,
        pieces: Pieces,
        executor: StageExecutor,
        submit: Submit,
        throttle: Throttle,
        *,
        ordered: bool,
        wake: Callable[[], None],
    ) -> None:
        self._pieces, self._executor, self._submit = pieces, executor, submit
        self._throttle, self._ordered, self._wake = throttle, ordered, wake
        # Runs of consecutive blocks: what tasks left out, and last the rest of the cycle.
        self._unstarted: list[deque[BlockSpec]] = []
        self._running: list[_Task] = []
        self._finished: list[_Task] = []
        self._finished_bytes = self._blocks_started = self._first_number = 0
        self._shared: SharedDependencies | None = None
        self._joins_blocks = self._survey = False
        self._stop_copying: Callable[[], None] | None = None
        self._job = 0  # see `Payload`

    @property
    def all_started(self) -> bool:
        return not self._unstarted

    @property
    def is_exhausted(self) -> bool:
        return not (self._unstarted or self._running or self._finished)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def nbytes(self) -> float:
        """Of what has arrived, and what is expected."""
        expected = (self._throttle.expected_bytes(len(task.specs)) for task in self._running)
        return self._finished_bytes + sum(expected)

    def schedule(self, specs: Sequence[BlockSpec], *, survey: bool = False) -> None:
        """Name the blocks to fetch. With `survey`, the first task profiles the steps."""
        if not specs:
            return
        graph, first = self._pieces.source.graph, specs[0]
        indices = [spec.split.piece for spec in specs]
        self._unstarted, self._survey, self._first_number = [deque(specs)], survey, first.number
        compute = partial(self._executor.compute_shared, placement=graph.placement or {})
        self._shared = SharedDependencies(graph, (first.seed, first.epoch, first.cycle), compute)
        if graph.shared and self._pieces.source.elements is None:
            self._shared.expect(indices, self._executor.compute_whole)
        has_inputs = bool(graph.shared or graph.futures)
        self._joins_blocks = not has_inputs and (self._ordered or len(specs) > _MANY_BLOCKS)
        try:
            if reads := reads_by_piece(self._pieces, indices):
                from dask_hybrid.filecache.freshness import new_job  # slow to import

                self._job = new_job()
                self._stop_copying = self._executor.copy_ahead(reads, self._job)
        except Exception as error:  # The steps will read the files anyway, and meet any real fault.
            logger.warning("The stream cannot copy its files ahead: %s", describe_error(error))

    def start_tasks(self, held: float, lookahead: int, *, needed: bool) -> None:
        """Start what the throttle admits beside `held` bytes.

        The shuffle buffer will next want `lookahead` blocks. If one is `needed` now, its task
        starts whatever the throttle says.
        """
        throttle = self._throttle
        throttle.parallelism = self._executor.capacity()
        self._collect_finished()
        while self._unstarted:
            run = self._unstarted[0]
            started = run[0].number - self._first_number
            count = throttle.blocks_per_task(len(run), started) if self._joins_blocks else 1
            for_shuffle = self._blocks_started < lookahead
            admitted = throttle.admits(
                count,
                self.running,
                len(self._finished),
                held + self.nbytes,
                for_shuffle=for_shuffle,
            )
            if not (admitted or (needed and self._is_stuck())):
                return
            self._start([run.popleft() for _ in range(count)])
            if not run:
                del self._unstarted[0]

    def take(self) -> Payload | None:
        """The next payload, if it has arrived. Raises what its task raised."""
        self._collect_finished()
        if not self._can_take():
            return None
        task = self._finished.pop(0)
        self._finished_bytes -= task.nbytes
        self._blocks_started -= len(task.specs)
        try:
            return task.future.result()
        except CancelledError as error:
            raise RuntimeError(
                "The stream's tasks were cancelled, as when its Dask client was closed or its "
                "cluster restarted. state_dict() still has its place."
            ) from error

    def close(self) -> None:
        for task in self._running:
            task.future.cancel()
        self._unstarted, self._running, self._finished = [], [], []
        self._shared, self._finished_bytes = None, 0
        if self._stop_copying:
            self._stop_copying()

    def _can_take(self) -> bool:
        if not (self._finished and self._ordered):
            return bool(self._finished)
        earlier = [*(task.specs for task in self._running), *self._unstarted[:1]]
        return all(self._finished[0].specs[0].number < specs[0].number for specs in earlier)

    def _is_stuck(self) -> bool:
        """Whether the next block could not come without another task."""
        if not self._ordered:  # There must be a second task to pass a slow one.
            return not self._finished and len(self._running) < 2
        following = self._unstarted[0][0].number
        started = [*self._running, *self._finished[:1]]
        return all(following < task.specs[0].number for task in started)

    def _start(self, specs: list[BlockSpec]) -> None:
        assert self._shared
        blocks = [SampleBlock(spec, self._pieces[spec.split.piece]) for spec in specs]
        inputs = blocks[0].piece.inputs
        payload = Payload(blocks, inputs, self._throttle.task_bytes, self._survey, self._job)
        future = self._submit(payload, self._shared.take(inputs))
        self._running.append(_Task(specs, future))
        self._blocks_started += len(specs)
        self._survey = False
        future.add_done_callback(lambda _: self._wake())

    def _collect_finished(self) -> None:
        for task in [task for task in self._running if task.future.done()]:
            self._running.remove(task)
            if not task.future.cancelled() and task.future.exception() is None:
                self._measure(task, task.future.result())
            if self._ordered:
                insort(self._finished, task, key=lambda each: each.specs[0].number)
            else:
                self._finished.append(task)

    def _measure(self, task: _Task, payload: Payload) -> None:
        count, task.nbytes = len(payload.blocks), payload.nbytes
        self._finished_bytes += task.nbytes
        seconds = sum(each for on, each in payload.costs.seconds.items() if on != TRANSFER)
        self._throttle.on_measured(max(block.nbytes for block in payload.blocks), seconds / count)
        if left_out := task.specs[count:]:
            del task.specs[count:]
            self._blocks_started -= len(left_out)
            insort(self._unstarted, deque(left_out), key=lambda run: run[0].number)
