"""Making requests: so many at a time, the most urgent first, timed and retried with backoff.

The downloader and the copier make all their requests through this module.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar

from dask_hybrid.core.storage import logger
from dask_hybrid.core.storage.versions import Version
from dask_hybrid.filecache.settings import RemoteFile
from dask_hybrid.filecache.sources.base import (
    IncompleteReplyError,
    ObjectChangedError,
    Reply,
    Span,
    is_strong,
)

T = TypeVar("T")

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 60.0
_LONGEST_RETRY_AFTER = 600.0  # seconds; a server that asks for more gets no further request
_jitter = random.SystemRandom()  # The global generator is the user's, who may have seeded it.


_GO_OFFLINE = 'To read cached files while their source is down, set hybrid.cache.check to "never".'
_NOT_CACHED = "The source is down, and the cache lacks these bytes. Read or prefetch them online."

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

    async def acquire(self, priority: Priority, connections: int) -> Self:
        """Wait for a place, of `connections` for a read, or of the background's share of them.

        Give it up with `release`, or by leaving a ``with`` block on the result.
        """
        limit = connections if priority.purpose == READ else background_share(connections)
        if not self._waiting and self._active < limit:
            self._active += 1
            return self
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, _Waiter(priority, next(self._arrivals), limit, turn))
        self._schedule()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                self.release()
            raise
        return self

    def release(self, *exception: object) -> None:
        self._active -= 1
        self._schedule()

    def __enter__(self) -> None:
        pass

    __exit__ = release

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


class _Watchdog:
    """Cancels the tasks that have waited past their deadlines.

    One timer serves them all, since an `asyncio.timeout` for each piece of each body would take a
    tenth of the time of a small download.
    """

    def __init__(self) -> None:
        self.deadlines: dict[asyncio.Task[Any], float] = {}
        self._loop = asyncio.get_running_loop()
        self._next_check = math.inf

    def watch(self, task: asyncio.Task[Any], timeout: float) -> None:
        self.deadlines[task] = deadline = self._loop.time() + timeout
        self._check_by(deadline)

    def _check_by(self, deadline: float) -> None:
        if deadline < self._next_check:
            self._next_check = deadline
            self._loop.call_at(deadline, self._check)

    def _check(self) -> None:
        now, self._next_check = self._loop.time(), math.inf
        for task in [task for task, deadline in self.deadlines.items() if deadline <= now]:
            del self.deadlines[task]
            task.cancel()
        self._check_by(min(self.deadlines.values(), default=math.inf))


@cache
def _watchdog(loop: asyncio.AbstractEventLoop) -> _Watchdog:
    return _Watchdog()


async def timed(remote: RemoteFile, step: Awaitable[T]) -> T:
    """Await `step`, unless the source stays silent for too long."""
    timeout, task = remote.settings.timeout, asyncio.current_task()
    if not (timeout and task and remote.source.interruptible):
        return await step
    watchdog = _watchdog(task.get_loop())
    watchdog.watch(task, timeout)
    try:
        return await step
    except asyncio.CancelledError:
        if task in watchdog.deadlines or task.uncancel():  # Somebody else has cancelled it.
            raise
        raise TimeoutError(
            f"The source was silent for {timeout:g} s; hybrid.cache.timeout sets this limit."
        ) from None
    finally:
        watchdog.deadlines.pop(task, None)


async def ask(remote: RemoteFile, question: Callable[..., Awaitable[T]], *args: Any) -> T:
    """The source's answer to ``question(*args)``, which is `timed` and `retried`."""
    return await retried(remote, lambda: timed(remote, question(*args)))


async def retried(
    remote: RemoteFile, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int
) -> T:
    """Await `attempt()` until it succeeds, or fails too often with no `progress` in between."""
    failures = 0
    while True:
        before = progress()
        try:
            return await attempt()
        except Exception as error:
            asked = remote.source.retry_after(error)
            failures = 1 if progress() > before else failures + 1
            if asked is None:
                raise
            if asked > _LONGEST_RETRY_AFTER or failures > remote.settings.retries:
                error.add_note(_NOT_CACHED if remote.settings.check == "never" else _GO_OFFLINE)
                raise
            logger.debug("Retrying after %s", type(error).__name__)
        backoff = _FIRST_DELAY * 2 ** min(failures - 1, 10) * _jitter.uniform(0.5, 1)
        await asyncio.sleep(max(min(backoff, _LONGEST_DELAY), asked))


async def body_of(remote: RemoteFile, reply: Reply) -> AsyncIterator[bytes]:
    """The pieces of a reply, which must come to as many bytes as it said."""
    expected = reply.span.stop - reply.span.start if reply.span else reply.version.size
    received = 0
    while True:
        if reply.arrived is not None:
            piece = b"" if received else reply.arrived
        elif received == expected:  # A source may still have a check to make.
            piece = await reply.read()
        else:
            piece = await timed(remote, reply.read())
        received += len(piece)
        remote.store.index.count_fetched(len(piece))
        if expected is not None and (received > expected or (received < expected and not piece)):
            raise IncompleteReplyError(f"The source sent {received} bytes in place of {expected}.")
        if not piece:
            return
        yield piece


async def fetch_range(
    remote: RemoteFile,
    version: Version,
    span: Span,
    sink: Callable[[int, memoryview], Awaitable[None]],
) -> None:
    """Pass these bytes of this very version to `sink`, in order, or raise `ObjectChangedError`."""
    if not (is_strong(version) and remote.source.has_ranges):
        raise ObjectChangedError("The object may have changed", same_size=True)
    at, stop = span

    async def attempt() -> None:
        nonlocal at
        while at < stop:
            try:
                reply = await timed(remote, remote.source.get_more(remote.path, Span(at, stop)))
            except FileNotFoundError:
                raise ObjectChangedError("The object was deleted") from None
            before = at
            with closing(reply):
                if not version.matches(reply.version):
                    raise ObjectChangedError(same_size=reply.version.size in (None, version.size))
                offset, end = reply.span or (0, None)  # A server may ignore the range.
                async for piece in body_of(remote, reply):
                    part = memoryview(piece)[at - offset : stop - offset]
                    if offset <= at and part:
                        await sink(at, part)
                        at += len(part)
                    offset += len(piece)
                    if offset >= stop and end != stop:
                        break
            if at == before:
                raise IncompleteReplyError("The source did not send the range that was asked for.")

    await retried(remote, attempt, lambda: at)
