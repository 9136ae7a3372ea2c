"""Finding an object, in the store or at its source. One downloader serves a whole process."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from dask_hybrid.filecache.download import opening, transfer
from dask_hybrid.filecache.download.connections import READ, Priority, PrioritySemaphore
from dask_hybrid.filecache.download.copier import POLL, Copier
from dask_hybrid.filecache.download.opening import Admit, Found
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.base import Version
from dask_hybrid.storage import claims
from dask_hybrid.storage.entry import BLOCK, Copy, Entry, blocks_in
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.index import CONSUMED

T = TypeVar("T")

_NUDGE = 0.05  # seconds that a read waits for a prefetch before it says that it is waiting
SHORTEST_RUN, LONGEST_RUN = 1 << 20, 8 << 20  # bytes in one request for part of a large object


class Downloader:
    """Its coroutines run on fsspec's event loop, and other threads reach them through `run`."""

    def __init__(self) -> None:
        self.loop = get_loop()
        self.gate = PrioritySemaphore()
        self._opening: dict[tuple[str, bytes], asyncio.Event] = {}
        self._copiers: dict[int, Copier] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self.loop:
            coroutine.close()
            raise RuntimeError("ssdcache blocks, so it cannot be called on fsspec's event loop.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        except BaseException:
            future.cancel()
            raise

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def find(
        self, remote: Remote, since: float, priority: Priority, admit: Admit | None = None
    ) -> Found:
        """Open a version that is fresh enough for a read that began at `since`."""
        async with self._alone(remote, priority):
            try:
                found = await opening.existing(remote, since) or await transfer.retried(
                    remote.source, remote.settings.retries, lambda: opening.first_request(remote)
                )
            finally:
                self.gate.release()
            return found if found.copy or found.whole else await opening.keep(remote, found, admit)

    async def fill(
        self, remote: Remote, entry: Entry, start: int, stop: int, priority: Priority
    ) -> None:
        """Bring these bytes of a partial copy to the disk."""
        blocks = start // BLOCK, blocks_in(stop)
        with self.copier(entry) as copier:
            remote.settings.store.reserve(copier.copy, *blocks, remote.settings.room)
            pace = remote.settings.connections, _run_size(remote, stop - start)
            await copier.fill(remote, blocks, priority, lambda: pace)
            copier.finish_if_full(remote)

    async def read_through(self, remote: Remote, version: Version, start: int, stop: int) -> bytes:
        """These bytes of this version, straight from the source."""
        data = memoryview(bytearray(stop - start))
        step = stop - start if remote.source.all_or_nothing else _run_size(remote, stop - start)

        def sink(offset: int, piece: memoryview) -> None:
            data[offset - start : offset - start + len(piece)] = piece

        async def part(at: int) -> None:
            await self.gate.acquire((READ, 0), remote.settings.connections)
            try:
                await transfer.fetch_range(remote, version, at, min(at + step, stop), sink)
            finally:
                self.gate.release()

        parts = [self.spawn(part(at)) for at in range(start, stop, step)]
        try:
            await asyncio.gather(*parts)
        finally:
            for task in parts:
                task.cancel()
        return bytes(data)

    @contextmanager
    def copier(self, entry: Entry) -> Iterator[Copier]:
        if entry.id not in self._copiers:
            self._copiers[entry.id] = Copier(Copy(entry, write=True), self.gate)
        copier = self._copiers[entry.id]
        copier.users += 1
        try:
            yield copier
        finally:
            copier.users -= 1
            if not copier.users:
                del self._copiers[entry.id]
                copier.copy.close()

    @asynccontextmanager
    async def _alone(self, remote: Remote, priority: Priority) -> AsyncIterator[None]:
        """Be the only one on the node to open this object. It enters with a place in the gate."""
        index = remote.settings.store.index
        name, span = (index.root, remote.key), claims.of_key(remote.key)
        reading, nudged, began = priority[0] == READ, False, time.time()
        while True:
            if other := self._opening.get(name):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_NUDGE if reading and not nudged else None):
                        await other.wait()
            else:
                if not index.home:
                    with suppress(StoreUnavailableError), index.connection():
                        pass  # It brings the file of claims.
                # The place comes first, or a read could wait for a prefetch that is still in line.
                await self.gate.acquire(priority, remote.settings.connections)
                if name not in self._opening and (
                    index.claims.take(span) or (reading and _stuck(remote, began))
                ):
                    break
                self.gate.release()
                await asyncio.sleep(POLL if time.time() - began < 1 else _NUDGE)
            if reading and not nudged and time.time() - began >= _NUDGE:
                index.note(remote.key, CONSUMED)  # A prefetch may be waiting for room for it.
                nudged = True
        done = self._opening[name] = asyncio.Event()
        try:
            yield
        finally:
            index.claims.release(span)
            del self._opening[name]
            done.set()


def _run_size(remote: Remote, size: int) -> int:
    return min(max(size // remote.settings.connections, SHORTEST_RUN), LONGEST_RUN)


def _stuck(remote: Remote, began: float) -> bool:
    """Whether the process that claims this object has stopped, rather than being slow."""
    if not 0 < remote.settings.timeout < time.time() - began:
        return False
    index = remote.settings.store.index
    with suppress(StoreUnavailableError, OSError):
        for (entry_id,) in index.query("SELECT id FROM entries WHERE key = ?", remote.key):
            return time.time() - os.path.getmtime(index.path(entry_id)) > remote.settings.timeout
    return True


_downloaders: dict[int, Downloader] = {}


def downloader() -> Downloader:
    """This process's own. A parent's is kept, so that its clean-ups never run in the child."""
    pid = os.getpid()
    return _downloaders.get(pid) or _downloaders.setdefault(pid, Downloader())
