"""Giving prefetched objects their room in order, and waiting for readers when there is none."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from dask_hybrid.storage import prefetch_requests
from dask_hybrid.storage.errors import CacheFullError, StoreUnavailableError
from dask_hybrid.storage.space import SpaceBudget
from dask_hybrid.storage.store import Store

T = TypeVar("T")

_GRACE = 1.0  # seconds for which room is kept for an earlier object that has not answered
_RECHECK = 0.5  # seconds between attempts when nothing is read; files also close, and owners die


class Admission:
    """The line of one process's prefetches into one store. Use it on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: Since when the head of the line has had no room.
        self.paused_since: float | None = None
        #: Whether room has run out since the line was last empty.
        self.tight = False
        self._line: dict[int, float] = {}  # by rank, in order: when each joined
        self._waiting: set[int] = set()
        self._read: set[int] = set()
        self._pulse = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def join(self, rank: int) -> None:
        self._line[rank] = time.monotonic()

    def leave(self, rank: int) -> None:
        if self._line.pop(rank, None) is not None and self._waiting:
            self._wake()

    async def admit(
        self, rank: int, room: SpaceBudget, size: int, enter: Callable[[SpaceBudget], T]
    ) -> T:
        """Call `enter` with the terms that this object is due, until it finds room."""
        try:
            while True:
                if rank in self._read:  # It has no more claim to room than any read has.
                    return enter(room._replace(want=None))
                try:
                    return self._attempt(rank, room, size, enter)
                except CacheFullError:
                    self._waiting.add(rank)
                    if not self._watcher or self._watcher.done():
                        self._watcher = asyncio.create_task(self._watch())
                await self._pulse.wait()
        finally:
            if rank in self._waiting:
                self._waiting.remove(rank)
                self._read.discard(rank)
                self.paused_since = None

    def still_wanted(self, rank: int) -> bool:
        with self._store.index.transaction() as db:
            return prefetch_requests.stands(db, self._store.owner.id, rank)

    def _attempt(
        self, rank: int, room: SpaceBudget, size: int, enter: Callable[[SpaceBudget], T]
    ) -> T:
        overdue = time.monotonic() - _GRACE
        earlier = [
            other
            for other, joined in self._line.items()
            if other < rank and (other in self._waiting or joined > overdue)
        ]
        if earlier:
            if self._waiting.intersection(earlier):
                raise CacheFullError
            # Out of turn, it may not take the room that those before it will need.
            return enter(room._replace(headroom=max(1, size * len(earlier))))
        try:
            return enter(room)
        except CacheFullError:
            self.tight = True
            self.paused_since = self.paused_since or time.monotonic()
            raise

    def _wake(self) -> None:
        self._pulse.set()
        self._pulse = asyncio.Event()

    async def _watch(self) -> None:
        index, length = self._store.index, -1
        moved = woken = time.monotonic()
        while self._waiting:
            await asyncio.sleep(0.005 if time.monotonic() - moved < 1 else 0.05)
            if length != (length := index.journal_length()):
                moved = time.monotonic()
            elif time.monotonic() - woken < _RECHECK:
                continue
            with suppress(StoreUnavailableError), index.transaction() as db:
                owner = self._store.owner.id
                self._read |= {
                    r for r in self._waiting if not prefetch_requests.stands(db, owner, r)
                }
            woken = time.monotonic()
            self._wake()
