"""The limit on requests in flight, and the order in which those that wait are let through."""

from __future__ import annotations

import asyncio
import heapq
import itertools

# Why bytes are wanted, most urgent first.
READ, READ_AHEAD, PREFETCH = range(3)

Priority = tuple[int, int]  # one of the above, and a rank within it


class PrioritySemaphore:
    """A semaphore with priorities. Use it on one event loop."""

    def __init__(self) -> None:
        self._active = 0
        self._waiting: list[tuple[Priority, int, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._granting = False

    async def acquire(self, priority: Priority, connections: int) -> None:
        """Wait for a place, of `connections` for a read, or of the background's share of them."""
        limit = connections if priority[0] == READ else background_share(connections)
        if not self._waiting and self._active < limit:
            self._active += 1
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._order), limit, turn))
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
        while self._waiting and self._waiting[0][3].cancelled():
            heapq.heappop(self._waiting)
        if self._waiting and self._active < self._waiting[0][2]:
            self._active += 1
            heapq.heappop(self._waiting)[3].set_result(None)
            self._schedule()


def background_share(connections: int) -> int:
    """The connections that copying ahead may use. The rest are kept free for reads."""
    return max(1, connections * 3 // 4)
