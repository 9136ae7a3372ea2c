"""Keeping the blocks of one cycle coming, within the throttle. The reader drives it."""

from __future__ import annotations

import logging
from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial

from dask_hybrid.core.hashing.errors import describe_error
from dask_hybrid.stream.executors.base import StageExecutor, Submit
from dask_hybrid.stream.executors.throttle import TaskCounts, Throttle
from dask_hybrid.stream.order.splits import BlockSpec
from dask_hybrid.stream.sources.graph import SharedDependencies
from dask_hybrid.stream.sources.readahead import reads_by_piece
from dask_hybrid.stream.sources.source import Pieces
from dask_hybrid.stream.stages.blocks import TRANSFER, Payload, SampleBlock

logger = logging.getLogger(__name__)

# Out of order, a slow block holds up the others of its task, so only a long epoch joins them.
_MANY_BLOCKS = 256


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
    def counts(self) -> TaskCounts:
        return TaskCounts(len(self._running), len(self._finished))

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
        throttle, capacity = self._throttle, self._executor.capacity()
        throttle.fit(capacity.most, capacity.busy)
        self._collect_finished()
        while self._unstarted:
            run = self._unstarted[0]
            started = run[0].number - self._first_number
            count = throttle.blocks_per_task(len(run), started) if self._joins_blocks else 1
            for_shuffle = self._blocks_started < lookahead
            admitted = throttle.admits(
                count, self.counts, held + self.nbytes, for_shuffle=for_shuffle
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
            payload = task.future.result()
        except CancelledError as error:
            raise RuntimeError(
                "The stream's tasks were cancelled, as when its Dask client was closed or its "
                "cluster restarted. state_dict() still has its place."
            ) from error
        self._throttle.on_taken(self.counts)
        return payload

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
