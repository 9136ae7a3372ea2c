"""Filling in the blocks of one partial copy, in step with other readers and processes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.connections import Priority, PrioritySemaphore
from dask_hybrid.filecache.download.transfer import fetch_range
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.base import Version
from dask_hybrid.storage import claims
from dask_hybrid.storage.entry import BLOCK, PRESENT, Copy, blocks_in, write
from dask_hybrid.storage.errors import CorruptEntryError, ObjectChangedError
from dask_hybrid.storage.schema import PARTIAL

POLL = 0.004  # seconds between looks at what another process is fetching
_STRIDE = 8  # blocks passed over at a time while another process has them

Run = tuple[int, int]  # blocks: the first, and one past the last
Pace = tuple[int, int]  # connections, and bytes in each request
_MISSING = bytes(state != PRESENT[0] for state in range(256))


class Copier:
    """This process's writer of one entry. Use it on the event loop."""

    def __init__(self, copy: Copy, gate: PrioritySemaphore) -> None:
        self.copy = copy
        self.users = 0
        self._gate = gate
        self._runs: dict[Run, asyncio.Task[None]] = {}
        self._moved = asyncio.Event()

    async def fill(
        self,
        remote: Remote,
        blocks: Run,
        priority: Priority,
        pace: Callable[[], Pace],
        on_bytes: Callable[[int], None] | None = None,
    ) -> None:
        """Return when `blocks`, which have been reserved, are on the disk, whoever fetched them."""
        mine: list[asyncio.Task[None]] = []
        left, since = -1, time.monotonic()
        try:
            while True:
                for task in [task for task in mine if task.done()]:
                    mine.remove(task)
                    task.result()
                missing = self._missing(blocks)
                if (count := missing.count(1)) != left:
                    left, since = count, time.monotonic()
                if not left:
                    break
                # A process that is stopped or hung keeps its claims.
                steal = 0 < remote.settings.timeout < time.monotonic() - since
                if 1 in self._unstarted(blocks, missing):
                    connections, run_size = pace()
                    await self._gate.acquire(priority, connections)
                    run = None
                    try:
                        run = self._claim(remote, blocks, max(1, run_size // BLOCK), steal)
                    finally:
                        if run is None:
                            self._gate.release()
                    if run:
                        task = asyncio.create_task(self._fetch(remote, run, on_bytes))
                        task.add_done_callback(partial(self._ended, remote, run))
                        self._runs[run] = task
                        mine.append(task)
                    else:
                        await asyncio.sleep(POLL)
                else:
                    self._moved.clear()
                    await self._moved.wait()
            if mine:  # They have only to hand their connections back.
                await asyncio.wait(mine)
        finally:
            for task in mine:
                task.cancel()
            while not all(task.done() for task in mine):  # They write to a file about to close.
                with suppress(asyncio.CancelledError):
                    await asyncio.wait(mine)

    def finish_if_full(self, remote: Remote) -> None:
        entry = self.copy.entry
        if entry.state == PARTIAL and self.copy.has(0, entry.size):
            self.copy.entry = remote.settings.store.finish(entry)
            freshness.record_copy(remote, self.copy.entry, entry.checked)

    def _missing(self, blocks: Run) -> bytearray:
        return bytearray(self.copy.states(*blocks).translate(_MISSING))

    def _unstarted(self, blocks: Run, missing: bytearray) -> bytearray:
        for first, stop in self._runs:
            first, stop = max(first, blocks[0]) - blocks[0], min(stop, blocks[1]) - blocks[0]
            if first < stop:
                missing[first:stop] = bytes(stop - first)
        return missing

    def _claim(self, remote: Remote, blocks: Run, longest: int, steal: bool) -> Run | None:
        """Take the first run of missing blocks that nobody is fetching."""
        locks = remote.settings.store.index.claims
        free = self._unstarted(blocks, self._missing(blocks))
        at = free.find(1)
        while at >= 0:
            window = free[at : at + longest]
            count = len(window) - len(window.lstrip(b"\1"))
            while count:
                run = blocks[0] + at, blocks[0] + at + count
                span = claims.of_blocks(self.copy.entry.id, *run)
                if locks.take(span) or steal:
                    if 0 not in self._missing(run):  # Its last owner may only just have finished.
                        return run
                    locks.release(span)
                    break
                count //= 2
            at = free.find(1, at + _STRIDE)
        return None

    async def _fetch(
        self, remote: Remote, run: Run, on_bytes: Callable[[int], None] | None
    ) -> None:
        copy, size = self.copy, self.copy.entry.size
        marked = run[0]

        def sink(offset: int, data: memoryview) -> None:
            nonlocal marked
            copy.check()  # Writing to a truncated file would hide the hole.
            write(copy.fd, offset, [data])
            end = offset + len(data)
            whole = blocks_in(size) if end == size else end // BLOCK
            if whole > marked:
                copy.mark(marked, PRESENT * (whole - marked))
                marked = whole
                self._moved.set()
            if on_bytes:
                on_bytes(len(data))

        version = Version(copy.entry.tag, size)
        try:
            await fetch_range(remote, version, run[0] * BLOCK, min(run[1] * BLOCK, size), sink)
        except (ObjectChangedError, CorruptEntryError):
            remote.settings.store.remove(copy.entry.id)
            raise

    def _ended(self, remote: Remote, run: Run, task: asyncio.Task[None]) -> None:
        # Here and not in `_fetch`, which never runs if it is cancelled before its first step.
        del self._runs[run]
        remote.settings.store.index.claims.release(claims.of_blocks(self.copy.entry.id, *run))
        self._gate.release()
        self._moved.set()
        if not task.cancelled():
            task.exception()  # `fill` raises the first; the rest are not worth asyncio's warning.
