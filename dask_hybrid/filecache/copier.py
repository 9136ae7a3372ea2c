"""Filling in the blocks of one partial copy, in step with other readers and processes.

The downloader keeps one `Copier` for each entry that reads or a prefetch are filling.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dask_hybrid.core.storage import CorruptEntryError
from dask_hybrid.core.storage.copies import BLOCK, PARTIAL, PRESENT, Copy, Entry
from dask_hybrid.core.storage.locks import Claim
from dask_hybrid.filecache.settings import RemoteFile
from dask_hybrid.filecache.sources.base import ObjectChangedError, Span, thread_pool
from dask_hybrid.filecache.transfer import Priority, PrioritySemaphore, fetch_range

T = TypeVar("T")

_MOST_UNWRITTEN = 8  # pieces of one range, which are up to a megabyte each
POLL = 0.004  # seconds between looks at what another process is fetching
_STRIDE = 8  # blocks passed over at a time while another process has them
_IS_MISSING = bytes(state != PRESENT[0] for state in range(256))  # a table for `translate`


class Pace(NamedTuple):
    """How fast to copy."""

    connections: int
    request_size: int


class _Writer:
    """Writes one range on a thread, so that the next bytes are received meanwhile."""

    def __init__(
        self, entry: Entry, at: int, progressed: asyncio.Event, count: Callable[[int], None] | None
    ) -> None:
        # Open for itself, as a write that has begun outlasts a fetch that is cancelled.
        self._copy, self._at = Copy(entry, os.O_RDWR), at
        self._progressed, self._count = progressed, count
        self._pieces: list[memoryview] = []
        self._writing: asyncio.Task[None] | None = None

    async def add(self, offset: int, piece: memoryview) -> None:
        if self._writing and (self._writing.done() or len(self._pieces) >= _MOST_UNWRITTEN):
            await self._writing
            self._writing = None
        self._pieces.append(piece)
        self._writing = self._writing or asyncio.create_task(self._write())

    async def __aenter__(self) -> _Writer:
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._writing:
                await self._writing
        finally:
            await _on_disk_thread(self._copy.close)

    async def _write(self) -> None:
        while self._pieces:
            pieces, self._pieces, start = self._pieces, [], self._at
            self._at = await _on_disk_thread(self._copy.write, start, pieces)
            self._progressed.set()
            if self._count:
                self._count(self._at - start)


async def _on_disk_thread(function: Callable[..., T], *args: Any) -> T:
    try:
        future = thread_pool("disk", 1, os.getpid()).submit(function, *args)
    except RuntimeError:  # Pools end with the main thread, and other threads may still read.
        return function(*args)
    return await asyncio.wrap_future(future)


class Copier:
    """This process's writer of one entry. Use it on the event loop."""

    def __init__(self, entry: Entry, semaphore: PrioritySemaphore) -> None:
        self.copy = Copy(entry, os.O_RDWR)
        self.users = 0
        self._semaphore = semaphore
        self._fetching: set[range] = set()
        self._progressed = asyncio.Event()

    async def fill(
        self,
        remote: RemoteFile,
        blocks: range,
        priority: Priority,
        pace: Callable[[], Pace],
        on_bytes: Callable[[int], None] | None = None,
    ) -> None:
        """Return when `blocks`, which have been reserved, are on the disk, whoever fetched them."""
        fetches: list[asyncio.Task[None]] = []
        left, last_progress = -1, time.monotonic()
        try:
            while True:
                for task in [task for task in fetches if task.done()]:
                    fetches.remove(task)
                    task.result()
                missing = self._missing(blocks)
                if (count := missing.count(1)) != left:
                    left, last_progress = count, time.monotonic()
                if not left:
                    break
                if 1 not in self._unstarted(blocks, missing):
                    self._progressed.clear()
                    await self._progressed.wait()
                    continue
                # A process that is stopped or hung keeps its claims.
                steal = 0 < remote.settings.timeout < time.monotonic() - last_progress
                if run := await self._next_run(remote, blocks, priority, pace(), steal):
                    self._fetching.add(run)
                    fetches.append(asyncio.create_task(self._fetch(remote, run, on_bytes)))
                    fetches[-1].add_done_callback(partial(self._fetch_ended, remote, run))
                else:
                    await asyncio.sleep(POLL)
            if fetches:  # They have only to hand their connections back.
                await asyncio.wait(fetches)
        finally:
            for task in fetches:
                task.cancel()
            while not all(task.done() for task in fetches):  # They write to a file about to close.
                with suppress(asyncio.CancelledError):
                    await asyncio.wait(fetches)
        entry = self.copy.entry
        if entry.state == PARTIAL and self.copy.has(0, entry.size):
            self.copy.entry = remote.store.finish(entry)

    def _missing(self, blocks: range) -> bytearray:
        """A 1 for each of `blocks` that is not on the disk, and a 0 for each other."""
        return bytearray(self.copy.states(blocks).translate(_IS_MISSING))

    def _unstarted(self, blocks: range, missing: bytearray) -> bytearray:
        """`missing`, without the blocks that this process is fetching."""
        for run in self._fetching:
            first, stop = max(run.start, blocks.start), min(run.stop, blocks.stop)
            if first < stop:
                missing[first - blocks.start : stop - blocks.start] = bytes(stop - first)
        return missing

    async def _next_run(
        self, remote: RemoteFile, blocks: range, priority: Priority, pace: Pace, steal: bool
    ) -> range | None:
        """Take a connection and claim blocks for it. If no block is free, take neither."""
        await self._semaphore.acquire(priority, pace.connections)
        run = None
        try:
            run = self._claim(remote, blocks, max(1, pace.request_size // BLOCK), steal)
        finally:
            if run is None:
                self._semaphore.release()
        return run

    def _claim(self, remote: RemoteFile, blocks: range, longest: int, steal: bool) -> range | None:
        """Take the first run of missing blocks that nobody is fetching."""
        claims = remote.store.index.claims
        free = self._unstarted(blocks, self._missing(blocks))
        at = free.find(1)
        while at >= 0:
            window = free[at : at + longest]
            count = len(window) - len(window.lstrip(b"\1"))
            while count:
                run = blocks[at : at + count]
                claim = Claim.on_blocks(self.copy.entry.id, run)
                if claims.take(claim) or steal:
                    if 0 not in self._missing(run):  # Its last owner may only just have finished.
                        return run
                    claims.release(claim)
                    break
                count //= 2
            at = free.find(1, at + _STRIDE)
        return None

    async def _fetch(
        self, remote: RemoteFile, run: range, on_bytes: Callable[[int], None] | None
    ) -> None:
        entry = self.copy.entry
        span = Span(run.start * BLOCK, min(run.stop * BLOCK, entry.size))
        try:
            async with _Writer(entry, span.start, self._progressed, on_bytes) as writer:
                await fetch_range(remote, entry.version, span, writer.add)
        except (ObjectChangedError, CorruptEntryError):
            remote.store.remove(entry)
            raise

    def _fetch_ended(self, remote: RemoteFile, run: range, task: asyncio.Task[None]) -> None:
        # Here and not in `_fetch`, which never runs if it is cancelled before its first step.
        self._fetching.remove(run)
        remote.store.index.claims.release(Claim.on_blocks(self.copy.entry.id, run))
        self._semaphore.release()
        self._progressed.set()
        if not task.cancelled():
            task.exception()  # `fill` raises the first; the rest are not worth asyncio's warning.
