"""Each node's cache statistics, gathered from its workers while somebody watches the dashboard."""

from __future__ import annotations

import asyncio
import os
import pickle
from collections import defaultdict
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask_hybrid.storage import stores

if TYPE_CHECKING:
    from distributed import Scheduler, Worker

OPERATION = "dask_hybrid_caches"
EVERY = 2.0
PATIENCE = 5.0


class Caches:
    """A node's workers share its cache, so they are asked one at a time, in turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._reported: dict[str, list[dict[str, Any]]] = {}  # by worker, the latest last
        self._asking: asyncio.Task[None] | None = None
        self._due = 0.0

    def latest(self) -> list[dict[str, Any]]:
        """What is known now. It starts the next round, but never waits for a worker."""
        if monotonic() >= self._due and (self._asking is None or self._asking.done()):
            self._due = monotonic() + EVERY
            self._asking = asyncio.create_task(self._refresh())
        workers = self.scheduler.workers
        self._reported = {a: found for a, found in self._reported.items() if a in workers}
        caches = {
            (workers[address].host, cache["directory"]): cache
            for address, found in self._reported.items()
            for cache in found
        }
        return [{"host": place[0], **caches[place]} for place in sorted(caches)]

    async def _refresh(self) -> None:
        order = {address: turn for turn, address in enumerate(self._reported)}
        nodes = defaultdict(list)
        for address, worker in self.scheduler.workers.items():
            nodes[worker.host].append(address)
        asked = set()
        for addresses in nodes.values():
            addresses.sort(key=lambda address: order.get(address, -1))
            # The one asked longest ago, and one that is known to use a cache.
            asked |= {addresses[0], *[a for a in addresses if self._reported.get(a)][:1]}
        await asyncio.gather(*map(self._ask, asked))

    async def _ask(self, address: str) -> None:
        # A worker that is leaving or stuck has nothing to show, and Dask reports that itself.
        with suppress(Exception):
            async with asyncio.timeout(PATIENCE):
                if address not in self._reported:
                    await self._send(address, op="run", function=pickle.dumps(_listen))
                found = await self._send(address, op=OPERATION)
                self._reported.pop(address, None)
                self._reported[address] = list(found)

    async def _send(self, address: str, **message: Any) -> Any:
        return (await self.scheduler.broadcast(msg=message, workers=[address]))[address]


def _listen(dask_worker: Worker) -> None:
    """An operation of our own, as each ``run`` would add a line to the worker's log."""
    dask_worker.handlers[OPERATION] = _answer


async def _answer() -> list[dict[str, Any]]:
    return await asyncio.to_thread(_statistics)


def _statistics() -> list[dict[str, Any]]:
    found = []
    for store in stores.in_use():
        if store.index.home and os.path.exists(store.index.home):
            with suppress(Exception):
                found.append({"directory": store.directory, **store.stats()})
    return found
