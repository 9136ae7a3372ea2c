"""Finding an object, in the store or at its source. Readers and the prefetcher call it.

The first request for an object asks for its first bytes, and the reply tells its size and version.
A small object is then complete. The rest of a larger one comes in ranges, as it is needed, if they
can be joined safely; otherwise the object is taken whole, in one request.
"""

from __future__ import annotations

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any, NamedTuple, TypeVar

from fsspec.asyn import get_loop

from dask_hybrid.core.storage.errors import StoreUnavailableError
from dask_hybrid.core.storage.locks import Claim
from dask_hybrid.core.storage.store import (
    BLOCK,
    COMPLETE,
    CONSUMED,
    FILE,
    Copy,
    Entry,
    SpaceBudget,
    Store,
    blocks_in,
    write_at,
)
from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.batcher import Batcher
from dask_hybrid.filecache.download.copier import POLL, Copier, Pace
from dask_hybrid.filecache.download.transfer import Body, fetch_range, retried, timed
from dask_hybrid.filecache.semaphore import PREFETCH, READ, Priority, PrioritySemaphore
from dask_hybrid.filecache.settings import RemoteFile
from dask_hybrid.filecache.sources.base import PIECE, IncompleteReplyError, Reply, Span, is_strong

T = TypeVar("T")

SHORTEST_REQUEST, LONGEST_REQUEST = 1 << 20, 8 << 20  # bytes, for part of a large object
_SMALL = 2 << 20  # Where objects are smaller than this, the first request asks for a whole one.
_SPOOLED_IN_MEMORY = 32 << 20
_PATIENCE = 0.05  # seconds that a read waits for a prefetch before it says that it is waiting


class OpenObject(NamedTuple):
    """One version of an object, and what there is of it on this node."""

    tag: str | None
    size: int
    copy: Copy | None = None
    head: bytes = b""  # its first bytes, if they came with the reply and were not stored
    spooled: IO[bytes] | None = None  # all of it, outside the cache
    fetched: bool = False
    problem: StoreUnavailableError | None = None  # why there is no copy

    @classmethod
    def of(cls, copy: Copy, *, fetched: bool = False) -> OpenObject:
        return cls(copy.entry.tag, copy.entry.size, copy, fetched=fetched)

    @property
    def version(self) -> Version:
        return Version(self.tag, self.size)

    def read(self, start: int, stop: int) -> bytes:
        """Bytes that are known to be on this node."""
        if self.copy:
            return self.copy.read(start, stop)
        if self.spooled:
            self.spooled.seek(start)
            return self.spooled.read(stop - start)
        return self.head[start:stop]

    def close(self) -> None:
        if self.copy:
            self.copy.close()
        if self.spooled:
            self.spooled.close()


class Downloader:
    """Its coroutines run on fsspec's event loop, and other threads reach them through `run`."""

    def __init__(self) -> None:
        self.loop = get_loop()
        self._shared_semaphore = PrioritySemaphore()
        #: The objects that are being opened, each with those who wait for that to end.
        self._opening: dict[tuple[str, bytes], list[asyncio.Event]] = {}
        self._copiers: dict[int, Copier] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_stored = Batcher(_are_stored)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self.loop:
            coroutine.close()
            raise RuntimeError(
                "This call blocks, so it cannot be made on fsspec's event loop. Make the "
                "filesystem with asynchronous=True, and await its coroutines."
            )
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

    async def version(self, remote: RemoteFile) -> Version:
        """Ask the source afresh."""
        semaphore = self._semaphore(remote)
        await semaphore.acquire(Priority(READ), remote.connections)
        try:
            return await retried(remote, lambda: timed(remote, remote.source.version(remote.path)))
        finally:
            semaphore.release()

    async def check(self, remote: RemoteFile) -> None:
        """Do now whatever check a read of the object's copy would wait for. It fetches nothing."""
        semaphore = self._semaphore(remote)
        await semaphore.acquire(Priority(PREFETCH), remote.connections)
        try:
            if copy := await _current_copy(remote, time.time(), whole=False):
                copy.close()
        finally:
            semaphore.release()

    async def open(
        self,
        remote: RemoteFile,
        since: float,
        priority: Priority,
        budget: SpaceBudget,
        keep: Callable[[OpenObject, float], Awaitable[OpenObject]] | None = None,
        whole: bool = False,
    ) -> OpenObject:
        """Open a version that is fresh enough for a read that began at `since`.

        Parameters
        ----------
        keep
            Stores the first reply, given the time of its request, in place of `store_head`.
        whole
            Whether to fetch nothing in ranges, so that all of the object is here afterwards.
        """
        index, semaphore = remote.settings.store.index, self._semaphore(remote)
        name, claim = (index.root, remote.key), Claim.on_key(remote.key)
        await self._wait_for_turn(remote, priority, claim)
        waiters = self._opening[name] = []
        try:
            try:
                stored = priority.purpose == READ or await self._is_stored(remote)
                if stored and (copy := await _current_copy(remote, since, whole)):
                    return OpenObject.of(copy)
                asked = time.time()
                found = await retried(remote, lambda: _first_request(remote, budget, whole))
            finally:
                semaphore.release()
            if found.copy or found.spooled:
                return found
            try:
                return (
                    await keep(found, asked) if keep else store_head(remote, found, asked, budget)
                )
            except StoreUnavailableError as problem:
                remote.store.warn_of_bypass(problem)
                freshness.observe(remote, asked, found.version)
                return found._replace(problem=problem)
        finally:
            index.claims.release(claim)
            del self._opening[name]
            for waiter in waiters:
                waiter.set()

    async def fill(self, remote: RemoteFile, entry: Entry, span: Span, priority: Priority) -> None:
        """Bring these bytes of a partial copy to the disk."""
        blocks = range(span.start // BLOCK, blocks_in(span.stop))
        with self.copier(remote, entry) as copier:
            remote.store.reserve(copier.copy, blocks, remote.settings.budget)
            pace = Pace(remote.connections, _request_size(remote, span))
            await copier.fill(remote, blocks, priority, lambda: pace)

    async def read_through(self, remote: RemoteFile, version: Version, span: Span) -> bytes:
        """These bytes of this version, straight from the source."""
        start, stop = span
        data = memoryview(bytearray(stop - start))
        step = stop - start if remote.source.sent_whole else _request_size(remote, span)
        semaphore = self._semaphore(remote)

        def sink(offset: int, piece: memoryview) -> None:
            data[offset - start : offset - start + len(piece)] = piece

        async def fetch_part(at: int) -> None:
            await semaphore.acquire(Priority(READ), remote.connections)
            try:
                await fetch_range(remote, version, Span(at, min(at + step, stop)), sink)
            finally:
                semaphore.release()

        parts = [self.spawn(fetch_part(at)) for at in range(start, stop, step)]
        try:
            await asyncio.gather(*parts)
        finally:
            for task in parts:
                task.cancel()
        return bytes(data)

    @contextmanager
    def copier(self, remote: RemoteFile, entry: Entry) -> Iterator[Copier]:
        if entry.id not in self._copiers:
            self._copiers[entry.id] = Copier(entry, self._semaphore(remote))
        copier = self._copiers[entry.id]
        copier.users += 1
        try:
            yield copier
        finally:
            copier.users -= 1
            if not copier.users:
                del self._copiers[entry.id]
                copier.copy.close()

    def _semaphore(self, remote: RemoteFile) -> PrioritySemaphore:
        return remote.source.semaphore or self._shared_semaphore

    async def _wait_for_turn(self, remote: RemoteFile, priority: Priority, claim: Claim) -> None:
        """Return with a connection, and as the only one on the node who is opening this object."""
        index, semaphore = remote.store.index, self._semaphore(remote)
        name = index.root, remote.key
        reading, announced, began = priority.purpose == READ, False, time.time()
        while True:
            if name in self._opening:
                self._opening[name].append(opened := asyncio.Event())
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE if reading and not announced else None):
                        await opened.wait()
            else:
                if not index.home:
                    with suppress(StoreUnavailableError), index.connection():
                        pass  # It brings the file of claims.
                # The connection first, or a read could wait for a prefetch that is still in line.
                await semaphore.acquire(priority, remote.connections)
                if name not in self._opening and (
                    index.claims.take(claim) or (reading and _claimant_is_stuck(remote, began))
                ):
                    return
                semaphore.release()
                await asyncio.sleep(POLL if time.time() - began < 1 else _PATIENCE)
            if reading and not announced and time.time() - began >= _PATIENCE:
                index.record_read(remote.key, CONSUMED)  # A prefetch may be waiting for its space.
                announced = True


_downloaders: dict[int, Downloader] = {}


def get_downloader() -> Downloader:
    """This process's own. A parent's is kept, so that its clean-ups never run in the child."""
    pid = os.getpid()
    return _downloaders.get(pid) or _downloaders.setdefault(pid, Downloader())


def _request_size(remote: RemoteFile, span: Span) -> int:
    share = (span.stop - span.start) // remote.connections
    return min(max(share, SHORTEST_REQUEST), LONGEST_REQUEST)


def _claimant_is_stuck(remote: RemoteFile, began: float) -> bool:
    """Whether the process that claims this object has stopped, rather than being slow."""
    timeout = remote.settings.timeout
    if not 0 < timeout < time.time() - began:
        return False
    return time.time() - remote.store.last_written(remote.key) > timeout


def _are_stored(remotes: list[RemoteFile]) -> list[bool]:
    """Whether each object has an entry, with one query for each store."""
    stored: dict[Store, set[bytes]] = {remote.store: set() for remote in remotes}
    for store in stored:
        with suppress(StoreUnavailableError):
            stored[store] = store.keys_among([remote.key for remote in remotes])
    return [remote.key in stored[remote.store] for remote in remotes]


async def _current_copy(remote: RemoteFile, since: float, whole: bool) -> Copy | None:
    """The copy in the store, if it is trusted or the source confirms it."""
    store, source = remote.settings.store, remote.source
    with suppress(StoreUnavailableError):
        entry = freshness.stored_entry(remote)
        if not entry or (whole and entry.state != COMPLETE):
            return None
        if copy := freshness.trusted_copy(remote, since):
            return copy
        asked, version = time.time(), entry.version
        try:
            current = version.tag is not None and await retried(
                remote, lambda: timed(remote, source.is_current(remote.path, version))
            )
        except FileNotFoundError:
            freshness.discard_stale(remote, entry)
            raise
        if not current:
            freshness.discard_stale(remote, entry)
            return None
        store.confirm(entry, asked)
        entry = entry._replace(checked=asked)
        freshness.observe(remote, asked, version, entry)
        return store.open(remote.key, entry)
    return None


async def _first_request(remote: RemoteFile, budget: SpaceBudget, whole: bool) -> OpenObject:
    """One attempt to learn an object's version and size from the reply with its first bytes."""
    source = remote.source
    first = BLOCK
    if source.typical_size <= _SMALL:
        first = min(_SMALL, BLOCK * max(1, blocks_in(2 * source.typical_size)))
    asked = time.time()
    reply = await timed(remote, source.get(remote.path, None if whole else Span(0, first)))
    if reply.span and not _is_usable_start(reply):
        reply.close()
        reply = await timed(remote, source.get(remote.path, None))
    with closing(reply):
        if reply.span and not _is_usable_start(reply):
            raise IncompleteReplyError("The source sent a part in place of the whole.")
        tag, size = reply.version
        source.sent_whole = size is None or (not reply.span and size > max(first, _SMALL))
        if size is None or source.sent_whole:
            return await _spool(remote, reply, asked, budget)
        body, pieces = Body(remote, reply), []
        while piece := await body.read():
            pieces.append(piece)
        source.typical_size = size
        return OpenObject(tag, size, head=b"".join(pieces), fetched=True)


def _is_usable_start(reply: Reply) -> bool:
    """Whether a range is all of its object, or a start to which the rest can be joined."""
    assert reply.span
    is_all = reply.span.stop == reply.version.size
    return reply.span.start == 0 and (is_all or is_strong(reply.version))


def store_head(
    remote: RemoteFile, found: OpenObject, asked: float, budget: SpaceBudget
) -> OpenObject:
    """Put the bytes of the first reply into the store."""
    head = memoryview(found.head)
    if len(head) < found.size:
        head = head[: len(head) // BLOCK * BLOCK]
    copy = remote.store.add(remote.key, found.version, asked, head, budget)
    freshness.observe(remote, asked, found.version, copy.entry)
    return OpenObject.of(copy, fetched=True)


async def _spool(remote: RemoteFile, reply: Reply, asked: float, budget: SpaceBudget) -> OpenObject:
    """Take a whole body: into the cache, or where that fails for a read, a temporary file."""
    store = remote.store
    copy: Copy | None = None
    size, reserved = 0, reply.version.size or 0
    body = Body(remote, reply)
    piece = b""  # what has been received and not yet written
    try:
        copy = store.begin(remote.key, FILE, reserved, budget)
        while piece := await body.read():
            if (end := size + len(piece)) > reserved:
                # In steps that grow, but never past the limit for the step's own sake.
                step = max(end, min(end + end // 16, budget.capacity))
                store.extend(copy, reserved, step, budget)
                reserved = step
            if os.fstat(copy.fd).st_size < size:
                raise StoreUnavailableError(f"{copy.entry.path} was truncated")
            write_at(copy.fd, size, [piece])
            size, piece = end, b""
        os.ftruncate(copy.fd, size)
        entry = copy.entry._replace(size=size, tag=reply.version.tag, checked=asked)
        copy.entry = store.finish(entry)
        remote.source.typical_size = size
        freshness.observe(remote, asked, entry.version, copy.entry)
        return OpenObject.of(copy, fetched=True)
    except StoreUnavailableError as error:
        if budget.request:
            remote.source.typical_size = max(size, reserved, remote.source.typical_size)
            raise
        store.warn_of_bypass(error)
        problem = error
        spooled = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
        if copy:
            for at in range(0, size, PIECE):
                spooled.write(copy.read(at, min(at + PIECE, size)))
        spooled.write(piece)
    finally:
        if copy and copy.entry.state != COMPLETE:
            copy.close()
            store.remove(copy.entry)
    try:
        while piece := await body.read():
            spooled.write(piece)
    except BaseException:
        spooled.close()
        raise
    size = spooled.tell()
    return OpenObject(reply.version.tag, size, spooled=spooled, fetched=True, problem=problem)
