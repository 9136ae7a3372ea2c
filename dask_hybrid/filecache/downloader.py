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
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import IO, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from fsspec.asyn import get_loop

from dask_hybrid.core.storage import CorruptEntryError, StoreUnavailableError, copies
from dask_hybrid.core.storage.copies import (
    BLOCK,
    COMPLETE,
    FILE,
    MISSING,
    PARTIAL,
    WRITING,
    Copy,
    Entry,
)
from dask_hybrid.core.storage.index import CONSUMED
from dask_hybrid.core.storage.locks import Claim
from dask_hybrid.core.storage.store import DOUBTED, SpaceBudget, Store
from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.copier import POLL, Copier, Pace
from dask_hybrid.filecache.settings import RemoteFile
from dask_hybrid.filecache.sources.base import (
    PIECE,
    FileSource,
    IncompleteReplyError,
    Reply,
    Span,
    is_strong,
)
from dask_hybrid.filecache.transfer import (
    READ,
    Priority,
    PrioritySemaphore,
    ask,
    body_of,
    fetch_range,
    retried,
    timed,
)

T = TypeVar("T")

SHORTEST_REQUEST, LONGEST_REQUEST = 1 << 20, 8 << 20  # bytes, for part of a large object
_SMALL = 2 << 20  # Where objects are smaller than this, the first request asks for a whole one.
_SPOOLED_IN_MEMORY = 32 << 20
_PATIENCE = 0.05  # seconds that a read waits for a prefetch before it says that it is waiting
_REMINDER = 1.0  # seconds until it says so again, as the next prefetch of its file may pause too


class OpenObject(NamedTuple):
    """One version of an object, and what there is of it on this node."""

    entry: Entry  # with no id, unless there is a copy
    copy: Copy | None = None
    head: bytes = b""  # its first bytes, if they came with the reply and were not stored
    spooled: IO[bytes] | None = None  # all of it, outside the cache
    fetched: bool = False  # whether a request brought it
    problem: StoreUnavailableError | None = None  # why there is no copy

    @classmethod
    def of(cls, copy: Copy, *, fetched: bool = False) -> OpenObject:
        return cls(copy.entry, copy, fetched=fetched)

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
        self._own_semaphores: WeakKeyDictionary[FileSource, PrioritySemaphore] = WeakKeyDictionary()
        self._turns: dict[tuple[Store, bytes], asyncio.Event] = {}  # each is set at its end
        self._copiers: dict[int, Copier] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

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
        with await self.connection(remote, Priority(READ)):
            return await ask(remote, remote.source.version, remote.path)

    async def open(self, remote: RemoteFile, since: float, whole: bool) -> OpenObject:
        """Open a version that is fresh enough for a read that began at `since`.

        With `whole`, nothing is fetched in ranges, so that all of the object is here afterwards.
        """
        store, budget = remote.store, remote.settings.budget
        async with self.turn(remote, Priority(READ)) as connection:
            with connection:
                entry = remote.stored_entry()
                # A prefetch may have come first.
                if copy := freshness.trusted_copy(remote) if entry and not whole else None:
                    return OpenObject.of(copy)
                if copy := await confirmed_copy(remote, entry, since, budget, whole):
                    freshness.record_own_check(remote, copy.entry)
                    return OpenObject.of(copy)
                found = await fetch_start(remote, budget, whole)
            if found.copy or found.spooled:
                return found
            try:
                return OpenObject.of(store.add(found.entry, found.head, budget), fetched=True)
            except StoreUnavailableError as problem:
                store.warn_of_bypass(problem)
                return found._replace(problem=problem)

    async def fill(self, remote: RemoteFile, entry: Entry, span: Span, priority: Priority) -> None:
        """Bring these bytes of a partial copy to the disk."""
        blocks = range(span.start // BLOCK, copies.blocks_in(span.stop))
        with self.copier(remote, entry) as copier:
            remote.store.reserve(copier.copy, blocks, remote.settings.budget)
            pace = Pace(remote.connections, _request_size(remote, span))
            await copier.fill(remote, blocks, priority, lambda: pace)

    async def read_through(self, remote: RemoteFile, version: Version, span: Span) -> bytes:
        """These bytes of this version, straight from the source."""
        start, stop = span
        data = memoryview(bytearray(stop - start))
        step = stop - start if remote.source.sent_whole else _request_size(remote, span)

        async def sink(offset: int, piece: memoryview) -> None:
            data[offset - start : offset - start + len(piece)] = piece

        async def fetch_part(at: int) -> None:
            with await self.connection(remote, Priority(READ)):
                await fetch_range(remote, version, Span(at, min(at + step, stop)), sink)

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
            self._copiers[entry.id] = Copier(entry, self.semaphore(remote))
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
    async def turn(
        self, remote: RemoteFile, priority: Priority
    ) -> AsyncIterator[PrioritySemaphore]:
        """Be the only one on the node who is opening this object.

        It gives a connection, which the block must hand back by a ``with`` of its own.
        """
        index, semaphore = remote.store.index, self.semaphore(remote)
        name, claim = (remote.store, remote.key), Claim.on_key(remote.key)
        reading, began = priority.purpose == READ, time.time()
        announce_at = time.monotonic() + _PATIENCE
        while True:
            if name in self._turns:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE if reading else None):
                        await self._turns[name].wait()
            else:
                if not index.home:
                    with suppress(StoreUnavailableError), index.connection():
                        pass  # It brings the file of claims.
                # The connection first, or a read could wait for a prefetch that is still in line.
                await semaphore.acquire(priority, remote.connections)
                if name not in self._turns and (
                    index.claims.take(claim) or (reading and _claimant_is_stuck(remote, began))
                ):
                    break
                semaphore.release()
                await asyncio.sleep(POLL if time.time() - began < 1 else _PATIENCE)
            if reading and time.monotonic() >= announce_at:
                index.record_read(remote.key, CONSUMED)  # A prefetch may be waiting for its space.
                announce_at = time.monotonic() + _REMINDER
        self._turns[name] = asyncio.Event()
        try:
            yield semaphore
        finally:
            index.claims.release(claim)
            self._turns.pop(name).set()

    def connection(self, remote: RemoteFile, priority: Priority) -> Awaitable[PrioritySemaphore]:
        return self.semaphore(remote).acquire(priority, remote.connections)

    def semaphore(self, remote: RemoteFile) -> PrioritySemaphore:
        if remote.source.shares_connections:
            return self._shared_semaphore
        return self._own_semaphores.setdefault(remote.source, PrioritySemaphore())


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


async def confirmed(
    remote: RemoteFile, entry: Entry, since: float, budget: SpaceBudget
) -> Entry | None:
    """`entry` with its latest check, if it is current or its source confirms it. Else it goes."""
    source, version = remote.source, entry.version
    if freshness.is_current(remote, entry, since):
        if entry.kind == MISSING:
            raise FileNotFoundError(remote.path)
        return entry
    if version.tag is not None:
        asked = entry._replace(checked=time.time(), identity=source.identity)
        try:
            if await ask(remote, source.is_current, remote.path, version):
                return asked
        except FileNotFoundError:
            await _record_missing(remote, asked, budget)
            raise
    if entry.kind == FILE:
        freshness.discard_stale(remote, entry)
    return None


async def confirmed_copy(
    remote: RemoteFile, entry: Entry | None, since: float, budget: SpaceBudget, whole: bool
) -> Copy | None:
    """Open `entry`, if it is `confirmed`, undamaged, and as `whole` as is needed."""
    if not entry or (whole and entry.state != COMPLETE):
        return None
    entry = await confirmed(remote, entry, since, budget)
    return remote.store.open(entry) if entry else None


async def fetch_start(remote: RemoteFile, budget: SpaceBudget, whole: bool) -> OpenObject:
    """Learn an object's version and size from the reply with its first bytes."""
    asked = Entry(remote.key, FILE, WRITING, 0, None, time.time(), remote.source.identity)
    try:
        return await retried(remote, lambda: _first_request(remote, asked, budget, whole))
    except FileNotFoundError:
        await _record_missing(remote, asked, budget)
        raise


async def _record_missing(remote: RemoteFile, asked: Entry, budget: SpaceBudget) -> None:
    """Or raise, if it is a chunk of a zarr store that only trusted copies still show.

    A mount that has gone says of every file that it is missing, which zarr reads as empty.
    """
    is_trusting = remote.settings.check not in ("once", "always")
    if is_trusting and os.path.basename(remote.path) not in freshness.ZARR_METADATA:
        was_missing = (entry := remote.stored_entry()) and entry.kind == MISSING
        if not was_missing and (path := next(iter(freshness.zarr_metadata_above(remote)), None)):
            try:
                await ask(remote, remote.source.version, path)
            except FileNotFoundError:
                raise OSError(
                    "This chunk is not cached, and its zarr store is gone from the source. Mount "
                    'it again. If it was replaced, read it once with check="once".'
                ) from None
    remote.store.add_missing(asked, budget.request)


async def _first_request(
    remote: RemoteFile, asked: Entry, budget: SpaceBudget, whole: bool
) -> OpenObject:
    source = remote.source
    first = BLOCK
    if source.typical_size <= _SMALL:
        first = min(_SMALL, BLOCK * max(1, copies.blocks_in(2 * source.typical_size)))
    reply = await timed(remote, source.get(remote.path, None if whole else Span(0, first)))
    if reply.span and not _is_usable_start(reply):
        reply.close()
        reply = await timed(remote, source.get(remote.path, None))
    if not reply.shows_cuts:
        if reply.version.tag or remote.settings.check not in ("once", "always"):
            reply = await _again_with_length(remote, reply)
        else:  # It may differ each time, so it is good for this open alone.
            asked = asked._replace(identity=DOUBTED)
    with closing(reply):
        if reply.span and not _is_usable_start(reply):
            raise IncompleteReplyError("The source sent a part in place of the whole.")
        tag, size = reply.version
        source.sent_whole = size is None or (not reply.span and size > max(first, _SMALL))
        if size is None or source.sent_whole:
            return await _spool(remote, reply, asked, budget)
        head = b"".join([piece async for piece in body_of(remote, reply)])
        source.typical_size = size
        entry = asked._replace(state=COMPLETE if len(head) == size else PARTIAL, size=size, tag=tag)
        return OpenObject(entry, head=head, fetched=True)


async def _again_with_length(remote: RemoteFile, first: Reply) -> Reply:
    """A second reply that must be as long as the `first`, whose end may have been a cut."""
    with closing(first):
        size = sum([len(piece) async for piece in body_of(remote, first)])
    second = await timed(remote, remote.source.get(remote.path, None))
    return second._replace(version=second.version._replace(size=size))


def _is_usable_start(reply: Reply) -> bool:
    """Whether a range is all of its object, or a start to which the rest can be joined."""
    assert reply.span
    is_all = reply.span.stop == reply.version.size
    return reply.span.start == 0 and (is_all or is_strong(reply.version))


async def _spool(remote: RemoteFile, reply: Reply, asked: Entry, budget: SpaceBudget) -> OpenObject:
    """Take a whole body: into the cache, or where that fails for a read, a temporary file."""
    store = remote.store
    copy: Copy | None = None
    size, body = 0, body_of(remote, reply)
    entry = asked._replace(size=reply.version.size or 0, tag=reply.version.tag)
    piece = b""  # what has been received and not yet written
    try:
        copy = store.add(entry, b"", budget)
        async for piece in body:
            if (end := size + len(piece)) > copy.entry.size:
                # In steps that grow, but never past the limit for the step's own sake.
                store.extend(copy, max(end, min(end + end // 16, budget.capacity)), budget)
            size, piece = copy.write(size, [piece]), b""
        copy.resize(size)
        copy.entry = store.finish(copy.entry)
        remote.source.typical_size = size
        return OpenObject.of(copy, fetched=True)
    except StoreUnavailableError as error:
        if budget.request:
            reserved = copy.entry.size if copy else entry.size
            remote.source.typical_size = max(reserved, remote.source.typical_size)
            raise
        store.warn_of_bypass(error)
        problem = error
        spooled = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
        try:
            if copy:
                for at in range(0, size, PIECE):
                    spooled.write(copy.read(at, min(at + PIECE, size)))
        except CorruptEntryError as harm:
            spooled.close()
            raise IncompleteReplyError(f"The start of the body was lost: {harm}.") from None
        spooled.write(piece)
    finally:
        if copy and copy.entry.state != COMPLETE:
            copy.close()
            store.remove(copy.entry)
    try:
        async for piece in body:
            spooled.write(piece)
    except BaseException:
        spooled.close()
        raise
    entry = entry._replace(size=spooled.tell())
    return OpenObject(entry, spooled=spooled, fetched=True, problem=problem)
