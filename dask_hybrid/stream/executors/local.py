"""Running legs on this machine, in processes or in threads."""

from __future__ import annotations

import logging
import math
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import dask.threaded
from dask.delayed import Delayed

from dask_hybrid._compat import DataNode, GraphNode
from dask_hybrid.stream.executors.child import CannotTravel, Child
from dask_hybrid.stream.executors.shipping import Shipped
from dask_hybrid.stream.sources.readahead import Reads, copy_ahead
from dask_hybrid.stream.stages.blocks import Key, Load
from dask_hybrid.stream.stages.stage import PipelineStage

logger = logging.getLogger(__name__)

_ATTEMPTS = 4  # as many as a Dask cluster gives a task whose worker dies


class LocalExecutor:
    """Each of `workers` threads runs a leg itself or, with `processes`, in a child."""

    apart = False

    def __init__(self, workers: int, *, processes: bool) -> None:
        self.workers, self.processes = workers, processes
        self.speed = 1e9 if processes else math.inf
        # First in, first out: so a task never waits for a hub that has not started.
        self._threads = ThreadPoolExecutor(workers, "dask-hybrid-pool")
        self._children = [Child() for _ in range(workers if processes else 0)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(workers):
            self._idle.put(slot)
        self._owner = os.getpid()
        self._closed = self._stays_here = False

    def capacity(self) -> tuple[int, int]:
        return self.workers + 1, self.workers + 1

    def prepare(
        self, legs: Sequence[PipelineStage], placement: dict[str, Any]
    ) -> tuple[PipelineStage, Shipped | None]:
        (leg,) = legs
        try:
            return leg, Shipped(leg) if self.processes else None
        except Exception as error:
            self._keep_here(f"{type(error).__name__}: {error}")
            return leg, None

    def submit(self, legs: Any, load: Load, inputs: Sequence[Future[Any]]) -> Future[Load]:
        return self._threads.submit(self._run, legs[0], legs[1], load, inputs)

    def _run(
        self, leg: PipelineStage, shipped: Shipped | None, load: Load, inputs: Sequence[Future[Any]]
    ) -> Load:
        values = [each.result() for each in inputs]
        if shipped and not self._stays_here:
            try:
                return self._run_in_child(shipped, load, values)
            except CannotTravel as problem:
                self._keep_here(str(problem))
        if leg.steps or not leg.last:
            load.parcels = [replace(each, piece=each.piece.detached()) for each in load.parcels]
        return leg(load, *values)

    def _run_in_child(self, shipped: Shipped, load: Load, values: list[Any]) -> Load:
        slot = self._idle.get()
        try:
            for _ in range(_ATTEMPTS):
                child = self._children[slot]
                try:
                    return child.run(shipped, load, values)
                except ConnectionError:
                    child.kill()
                    if self._closed:
                        raise
                    self._children[slot] = Child()
                    if self._closed:
                        self._children[slot].kill()
                    logger.warning("A worker process of the stream died; another takes its place.")
        finally:
            self._idle.put(slot)
        partitions = sorted({parcel.piece.partition for parcel in load.parcels})
        raise RuntimeError(
            f"{_ATTEMPTS} worker processes died on the samples from partition {partitions[0]} on, "
            f"the last with status {child.process.returncode}. A step may be crashing or running "
            'out of memory; dask.config.set(scheduler="sync") runs the steps in this process.'
        )

    def _keep_here(self, reason: str) -> None:
        if not self._stays_here:
            self._stays_here = True
            logger.warning("The stream runs in threads, since it cannot be pickled (%s).", reason)

    def start_hub(self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any]) -> Future[Any]:
        def compute() -> Any:
            graph = {**tasks, **{key: DataNode(key, each.result()) for key, each in inputs.items()}}
            workers = self.workers if len(tasks) > 8 else 1
            with ThreadPoolExecutor(workers) as pool:
                return dask.threaded.get(graph, next(reversed(tasks)), pool=pool)  # type: ignore[arg-type]

        return self._threads.submit(compute)

    def start_all(self, partitions: list[Delayed]) -> list[Any]:
        raise ValueError(
            "This collection has a peer-to-peer shuffle, or tasks that are kept to different "
            "workers, so streaming it needs a distributed Client."
        )

    def read_ahead(self, reads: Sequence[tuple[int, Reads]]) -> Callable[[], None]:
        return copy_ahead([read for _, each in reads for read in each])

    def close(self) -> None:
        if os.getpid() == self._owner:  # A forked copy must leave the original's children alone.
            self._closed = True
            self._threads.shutdown(wait=False, cancel_futures=True)
            for child in self._children:
                child.kill()
