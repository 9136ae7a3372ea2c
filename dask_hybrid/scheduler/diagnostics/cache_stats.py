"""Each node's cache statistics, gathered from its workers while somebody watches the dashboard."""

from __future__ import annotations

import asyncio
import os
import pickle
from collections import defaultdict
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask_hybrid.core.storage.store import stores_in_use

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

OPERATION = "dask_hybrid_caches"
REFRESH_SECONDS = 2.0
TIMEOUT_SECONDS = 5.0


class CacheStatsCollector:
    """A node's workers share its cache, so they are asked one at a time, in turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._reported: dict[str, list[dict[str, Any]]] = {}  # by worker, the latest last
        self._refreshing: asyncio.Task[None] | None = None
        self._refresh_at = 0.0

    def latest(self) -> list[dict[str, Any]]:
        """What is known now. It starts the next round, but never waits for a worker."""
        if monotonic() >= self._refresh_at and (
            self._refreshing is None or self._refreshing.done()
        ):
            self._refresh_at = monotonic() + REFRESH_SECONDS
            self._refreshing = asyncio.create_task(self._refresh())
        workers = self.scheduler.workers
        self._reported = {a: found for a, found in self._reported.items() if a in workers}
        caches = {
            (workers[address].host, cache["directory"]): cache
            for address, found in self._reported.items()
            for cache in found
        }
        return [{"host": host, **caches[host, directory]} for host, directory in sorted(caches)]

    async def _refresh(self) -> None:
        order = {address: turn for turn, address in enumerate(self._reported)}
        nodes = defaultdict(list)
        for address, worker in self.scheduler.workers.items():
            nodes[worker.host].append(address)
        asked: set[str] = set()
        for addresses in nodes.values():
            addresses.sort(key=lambda address: order.get(address, -1))
            cache_users = [address for address in addresses if self._reported.get(address)]
            # The one asked longest ago, and one that is known to use a cache.
            asked.update(addresses[:1], cache_users[:1])
        await asyncio.gather(*map(self._ask, asked))

    async def _ask(self, address: str) -> None:
        # A worker that is leaving or stuck has nothing to show, and Dask reports that itself.
        with suppress(Exception):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                if address not in self._reported:
                    await self._send(address, op="run", function=pickle.dumps(_add_handler))
                found = await self._send(address, op=OPERATION)
                self._reported.pop(address, None)
                self._reported[address] = list(found)

    async def _send(self, address: str, **message: Any) -> Any:
        return (await self.scheduler.broadcast(msg=message, workers=[address]))[address]


def _add_handler(dask_worker: Worker) -> None:
    """Give the worker an operation of ours, as each ``run`` would add a line to its log."""
    dask_worker.handlers[OPERATION] = _handle


async def _handle() -> list[dict[str, Any]]:
    return await asyncio.to_thread(_read_stats)


def _read_stats() -> list[dict[str, Any]]:
    found = []
    for store in stores_in_use():
        if store.index.home and os.path.exists(store.index.home):
            with suppress(Exception):
                found.append({"directory": store.directory, **store.stats()})
    return found
