"""Choosing where a stream runs: on the current client, or on a pool of its own."""

from __future__ import annotations

import asyncio
import logging
import math
import multiprocessing
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import cloudpickle
import dask.config

from dask_hybrid.devices.current import current_client
from dask_hybrid.stream.datasets import Copies, Reach, copies_of
from dask_hybrid.stream.prefetcher import CLUSTER_BANDWIDTH, PROCESS_BANDWIDTH, StageExecutor
from dask_hybrid.stream.ranks import own_cores
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.sources.source import Source

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_SERIAL = ("sync", "synchronous", "single-threaded")
_PROCESSES = ("processes", "multiprocessing")
_THREADS = ("threads", "threading")


class _LocalPool(NamedTuple):
    workers: int  # 0 is the calling thread
    processes: bool


class ExecutorSelector:
    """Chooses anew for each epoch, and keeps an executor for as long as the choice is the same."""

    def __init__(self, pipelines: Sequence[SourcePipeline], num_workers: int | None) -> None:
        self._pipelines, self._num_workers = pipelines, num_workers
        futures = (future for source in self._sources for future in source.graph.futures.values())
        self._future = next(futures, None)
        self._needs_processes = any(source.needs_processes for source in self._sources)
        self._has_warned = False
        self._executor: StageExecutor | None = None
        self._choice: Client | _LocalPool | None = None

    def current(self, world_size: int) -> StageExecutor:
        copies: Copies = {}
        choice = self._choose(world_size, copies)
        if self._executor is None or choice != self._choice:
            self.close()
            self._executor, self._choice = _start(choice), choice
        self._executor.copies = copies
        return self._executor

    def needs_calling_thread(self, world_size: int) -> bool:
        """Whether a Dataset does, whose connection may refuse any other."""
        has_dataset = any(source.dataset is not None for source in self._sources)
        return has_dataset and self._choose(world_size, {}) == _LocalPool(0, False)

    @property
    def _sources(self) -> list[Source]:
        return [pipeline.source for pipeline in self._pipelines]

    def _choose(self, world_size: int, copies: Copies) -> Client | _LocalPool:
        """Pickling a Dataset tells where it may run, so this adds to `copies`."""
        client, processes = self._client(), self._uses_processes()
        workers = _worker_count(world_size) if self._num_workers is None else self._num_workers
        lookups = [source.ops[0].call for source in self._sources if source.dataset is not None]
        if not lookups or not (client or workers):
            return client or _LocalPool(workers, processes and workers > 0)
        copies.update(copies_of(lookups, for_cluster=bool(client)))
        reach, reason = min((each.reach, each.reason) for each in copies.values())
        if client and reach is Reach.ANYWHERE and (self._holder() or not _has_workers_here()):
            return client
        if self._holder():
            raise ValueError(
                f"A Dataset must stay on this machine, since {reason}, but it is mixed with data "
                "that a cluster holds. Mix it with the collection as it was before persist()."
            )
        if client:
            copies.update(copies_of(lookups, for_cluster=False))
        # Threads would share whatever it opens.
        is_parallel = processes and reach is not Reach.CALLING_THREAD
        if reason and not self._has_warned and (client or reach is Reach.CALLING_THREAD):
            self._has_warned = True
            logger.warning(
                "The Dataset runs %s, since %s. To run it anywhere, do without that or open it "
                "in __getitem__.",
                "on this machine" if is_parallel else "in the calling thread alone",
                reason,
            )
        return _LocalPool(workers, True) if is_parallel else _LocalPool(0, False)

    def bandwidth(self) -> float:
        """That of the executor, without starting one."""
        if self._executor:
            return self._executor.bandwidth
        if self._client():
            return CLUSTER_BANDWIDTH
        return PROCESS_BANDWIDTH if self._uses_processes() else math.inf

    def refuse_to_block_client(self) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return
        if (client := self._client()) and loop is client.loop.asyncio_loop:  # type: ignore[union-attr]
            raise RuntimeError("With an asynchronous client, write: async for batch in loader.")

    def close(self) -> None:
        executor, self._executor, self._choice = self._executor, None, None
        if executor:
            executor.close()

    def close_later(self) -> None:
        """For the garbage collector, which may run in a thread that closing waits for."""
        if self._executor:
            threading.Thread(target=self.close, daemon=True).start()

    def _client(self) -> Client | None:
        return self._holder() or (current_client() if self._num_workers is None else None)

    def _holder(self) -> Client | None:
        """The client whose cluster holds some of the data."""
        return self._future.client if self._future else None

    def _uses_processes(self) -> bool:
        if multiprocessing.current_process().daemon:  # It may not have children.
            return False
        if (name := _scheduler_name()) in (*_SERIAL, *_THREADS, *_PROCESSES):
            return name in _PROCESSES
        return self._needs_processes


def _has_workers_here() -> bool:
    """Unpickling a class in its own process would cut it off from its module's settings."""
    from distributed import Status, Worker

    return any(worker.status is Status.running for worker in Worker._instances)


def _start(choice: Client | _LocalPool) -> StageExecutor:
    # Under `multiprocessing`'s spawn the script has this name, by which no worker can import it.
    if (script := sys.modules.get("__mp_main__")) and script.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)
    # Each is slow to import, and a stream needs only one.
    if isinstance(choice, _LocalPool):
        from dask_hybrid.stream.local import LocalExecutor, ProcessPool

        pool = ProcessPool(choice.workers) if choice.processes else None
        return LocalExecutor(choice.workers, pool)
    from dask_hybrid.stream.cluster import ClusterExecutor

    return ClusterExecutor(choice)


def _worker_count(world_size: int) -> int:
    if _scheduler_name() in _SERIAL:
        return 1
    return dask.config.get("num_workers", None) or own_cores(world_size)


def _scheduler_name() -> str | None:
    name = dask.config.get("scheduler", None)
    return name.lower() if isinstance(name, str) else None
