"""Running stages on this machine, in threads or in processes, for a stream without a client."""

from __future__ import annotations

import atexit
import logging
import math
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.local
from dask.delayed import Delayed

from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.stream.executors.base import (
    PROCESS_BANDWIDTH,
    Capacity,
    NotPicklableError,
    Placement,
    Submit,
)
from dask_hybrid.stream.sources.readahead import Reads, copy_ahead
from dask_hybrid.stream.stages.blocks import Payload
from dask_hybrid.stream.stages.stage import PipelineStage

if TYPE_CHECKING:
    from dask_hybrid.stream.executors.processes import PickledStage, ProcessPool

logger = logging.getLogger(__name__)

_EXIT_GRACE = 1.0  # seconds
_futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()


class DaemonThreads:
    """Runs calls first in, first out. `ThreadPoolExecutor` would let a slow step block Ctrl-C."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._serve, name="dask-hybrid-pool", daemon=True).start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        _futures.add(future)
        self._calls.put((future, partial(function, *arguments)))
        return future

    def close(self) -> None:
        """Cancel the calls that have not begun. The threads end after the others."""
        with suppress(queue.Empty):
            while call := self._calls.get_nowait():
                call[0].cancel()
        for _ in range(self.count):
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            _complete(*call)
            del call


class CallingThread:
    """As `DaemonThreads`, but the consumer makes each call while it waits for a batch."""

    on_consumer: Callable[[Callable[[], None]], None]

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.on_consumer(partial(_complete, future, partial(function, *arguments), Exception))
        return future

    def close(self) -> None:
        """Calls end with their pass."""


def _complete(
    future: Future[Any], function: Callable[[], Any], caught: Any = BaseException
) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except caught as error:
            future.set_exception(error)


@atexit.register
def _let_short_calls_end() -> None:
    """Native code that is cut off by the interpreter's end may abort the process."""
    wait([future for future in list(_futures) if not future.cancel()], _EXIT_GRACE)


class LocalExecutor:
    """With no `workers`, it works in the calling thread."""

    separates_hybrids = False

    def __init__(self, workers: int, processes: ProcessPool | None) -> None:
        self.bandwidth = PROCESS_BANDWIDTH if processes else math.inf
        self._workers = workers
        self._processes = processes
        # With one thread more, a process has its next task while its last result is being read.
        self._threads = DaemonThreads(workers + bool(processes)) if workers else CallingThread()
        self._thread_slots = threading.Semaphore(max(workers, 1))
        self._in_dataset = threading.Lock()
        self._is_picklable = True

    def begin_pass(self, on_consumer: Callable[[Callable[[], None]], None]) -> None:
        if isinstance(self._threads, CallingThread):
            self._threads.on_consumer = on_consumer

    def capacity(self) -> Capacity:
        return Capacity(self._workers + 1, self._workers + 1)

    def prepare(self, stages: Sequence[PipelineStage], placement: Placement, name: str) -> Submit:
        (stage,) = stages
        pickled = None
        if self._processes and self._is_picklable:
            try:
                pickled = self._processes.pickled(stage, name)
            except NotPicklableError as problem:
                self._fall_back_to_threads(problem)
        return partial(self._threads.submit, self._run, stage, pickled)

    def compute_shared(
        self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any], placement: Placement
    ) -> Future[Any]:
        def compute() -> Any:
            graph = {**tasks, **{key: DataNode(key, each.result()) for key, each in inputs.items()}}
            last: Any = next(reversed(tasks))
            if not self._workers:
                return dask.local.get_sync(graph, last)
            with closing(DaemonThreads(min(self._workers, len(tasks)))) as threads:
                return dask.local.get_async(threads.submit, threads.count, graph, last)

        # It is submitted before the tasks that wait for it, so those cannot take all the threads.
        return self._threads.submit(compute)

    def compute_whole(self, partitions: list[Delayed]) -> list[Any]:
        raise ValueError(
            "This collection has a peer-to-peer shuffle, or tasks that are kept to different "
            "workers, so streaming it needs a distributed Client."
        )

    def copy_ahead(self, reads: Sequence[tuple[int, Reads]], job: int) -> Callable[[], None]:
        return copy_ahead([read for _, each in reads for read in each], job)

    def close(self) -> None:
        self._threads.close()
        if self._processes:
            self._processes.close()

    def _run(
        self,
        stage: PipelineStage,
        pickled: PickledStage | None,
        payload: Payload,
        inputs: Sequence[Future[Any]],
    ) -> Payload:
        values = [each.result() for each in inputs]
        if self._processes and pickled and self._is_picklable:
            try:
                return self._processes.run(pickled, payload, values)
            except NotPicklableError as problem:
                self._fall_back_to_threads(problem)
        if stage.steps or not stage.is_last:
            payload.blocks = [replace(each, piece=each.piece.copied()) for each in payload.blocks]
        # A Dataset is here if its samples cannot be pickled, and is not made for threads.
        with self._in_dataset if stage.options.has_dataset else self._thread_slots:
            return stage(payload, *values)

    def _fall_back_to_threads(self, problem: NotPicklableError) -> None:
        if self._is_picklable:
            self._is_picklable = False
            logger.warning("The stream runs in threads, since it cannot be pickled (%s).", problem)
