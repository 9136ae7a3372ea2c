"""Choosing where a stream runs: on the current client, or on a pool of its own."""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING

import dask.config

from dask_hybrid.graph.client import current_client
from dask_hybrid.stream.executors.clients import (
    PROCESSES,
    SERIAL,
    THREADS,
    scheduler_name,
)
from dask_hybrid.stream.executors.local import LocalExecutor
from dask_hybrid.stream.executors.prefetcher import Pool
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.ranks import own_cores
from dask_hybrid.stream.sources.dataset import Dataset

if TYPE_CHECKING:
    from distributed import Client


class Pools:
    """Chooses anew for each epoch, and keeps a pool for as long as the choice stays the same."""

    def __init__(self, dataset: Dataset, options: StreamOptions) -> None:
        self._dataset, self._options = dataset, options
        self._pool: Pool | None = None
        self._choice: Client | tuple[int, bool] | None = None

    def current(self) -> Pool:
        choice = self._client() or self._local()
        if self._pool is None or choice != self._choice:
            self.close()
            if isinstance(choice, tuple):
                self._pool = LocalExecutor(choice[0], processes=choice[1])
            else:
                from dask_hybrid.stream.executors.cluster import ClusterExecutor

                self._pool = ClusterExecutor(choice)
            self._choice = choice
        return self._pool

    def speed(self) -> float:
        """As `Pool.speed`, without starting one."""
        if self._pool:
            return self._pool.speed
        return 0.5e9 if self._client() or self._local()[1] else math.inf

    def refuse_to_block_client(self) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return
        if (client := self._client()) and loop is client.loop.asyncio_loop:  # type: ignore[union-attr]
            raise RuntimeError("With an asynchronous client, write: async for batch in loader.")

    def close(self) -> None:
        pool, self._pool, self._choice = self._pool, None, None
        if pool:
            pool.close()

    def _client(self) -> Client | None:
        for future in self._dataset.upstream.futures.values():
            return future.client
        return current_client()

    def _local(self) -> tuple[int, bool]:
        """How many workers, and whether they are processes. Bags get those, as in Dask."""
        dataset, name = self._dataset, scheduler_name()
        if name in SERIAL:
            return 1, False
        workers = dask.config.get("num_workers", None) or own_cores(self._options.world_size)
        if name in (*PROCESSES, *THREADS):
            return workers, name in PROCESSES
        return workers, dataset.kind == "bag" and (bool(dataset.ops) or dataset.elements is None)
