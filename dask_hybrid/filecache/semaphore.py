"""The limit on requests in flight, and the order in which the downloader lets them through."""

from __future__ import annotations

import asyncio
import heapq
import itertools
from typing import NamedTuple

# Why bytes are wanted, most urgent first.
READ, READ_AHEAD, PREFETCH = range(3)


class Priority(NamedTuple):
    purpose: int
    rank: int = 0


class _Waiter(NamedTuple):
    priority: Priority
    arrival: int
    limit: int
    turn: asyncio.Future[None]


class PrioritySemaphore:
    """A semaphore with priorities. Use it on one event loop."""

    def __init__(self) -> None:
        self._active = 0
        self._waiting: list[_Waiter] = []
        self._arrivals = itertools.count()
        self._granting = False

    async def acquire(self, priority: Priority, connections: int) -> None:
        """Wait for a place, of `connections` for a read, or of the background's share of them."""
        limit = connections if priority.purpose == READ else background_share(connections)
        if not self._waiting and self._active < limit:
            self._active += 1
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, _Waiter(priority, next(self._arrivals), limit, turn))
        self._schedule()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._active -= 1
        self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._granting:
            self._granting = True
            asyncio.get_running_loop().call_soon(self._grant)

    def _grant(self) -> None:
        # One at a time, so that the winner can ask again before the next in line is served.
        self._granting = False
        while self._waiting and self._waiting[0].turn.cancelled():
            heapq.heappop(self._waiting)
        if self._waiting and self._active < self._waiting[0].limit:
            self._active += 1
            heapq.heappop(self._waiting).turn.set_result(None)
            self._schedule()


def background_share(connections: int) -> int:
    """The connections that copying ahead may use. The rest are kept free for reads."""
    return max(1, connections * 3 // 4)
