"""Requests that survive a bad link: silence is timed, and failures are retried with backoff."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing
from typing import TypeVar

from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.base import CutOff, Reply, Source, Version
from dask_hybrid.storage.errors import ObjectChangedError, logger

T = TypeVar("T")

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 60.0
_jitter = random.SystemRandom()  # The global generator is the user's, who may have seeded it.


async def timed(source: Source, timeout: float, step: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(timeout if timeout and source.interruptible else None) as limit:
            return await step
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(
            f"The source was silent for {timeout:g} s; hybrid.cache.timeout sets this limit."
        ) from None


async def retried(
    source: Source,
    retries: int,
    attempt: Callable[[], Awaitable[T]],
    progress: Callable[[], int] = int,
) -> T:
    """Await `attempt()` until it succeeds, or fails too often with no `progress` in between."""
    failures = 0
    while True:
        before = progress()
        try:
            return await attempt()
        except Exception as error:
            least = source.retry_after(error)
            failures = 1 if progress() > before else failures + 1
            if least is None or failures > retries:
                raise
            logger.debug("Retrying after %s", type(error).__name__)
        delay = _FIRST_DELAY * 2 ** min(failures - 1, 10) * _jitter.uniform(0.5, 1)
        await asyncio.sleep(min(max(delay, least), _LONGEST_DELAY))


async def ask_version(source: Source, path: str, retries: int, timeout: float) -> Version:
    return await retried(source, retries, lambda: timed(source, timeout, source.version(path)))


async def request(remote: Remote, span: tuple[int, int] | None) -> Reply:
    source = remote.source
    return await timed(source, remote.settings.timeout, source.get(remote.path, span))


async def pieces(remote: Remote, reply: Reply) -> AsyncGenerator[bytes, None]:
    """The body of `reply`, which must be as long as it said."""
    expected = reply.span[1] - reply.span[0] if reply.span else reply.version.size
    received = 0
    try:
        while piece := await timed(remote.source, remote.settings.timeout, reply.read()):
            received += len(piece)
            if expected is not None and received > expected:
                break
            yield piece
    finally:
        remote.settings.store.index.count_fetched(received)
    if expected is not None and received != expected:
        raise CutOff(f"The source sent {received} bytes in place of {expected}.")


async def fetch_range(
    remote: Remote, version: Version, start: int, stop: int, sink: Callable[[int, memoryview], None]
) -> None:
    """Pass these bytes of this very version to `sink`, in order, or raise `ObjectChangedError`."""
    at = start

    async def attempt() -> None:
        nonlocal at
        while at < stop:
            try:
                reply = await request(remote, (at, stop))
            except FileNotFoundError:
                raise ObjectChangedError("The object was deleted while it was being read") from None
            before = at
            with closing(reply):
                if not version.matches(reply.version):
                    raise ObjectChangedError
                offset, end = reply.span or (0, None)  # A server may ignore the range.
                async with aclosing(pieces(remote, reply)) as body:
                    async for piece in body:
                        if offset <= at and (
                            part := memoryview(piece)[at - offset : stop - offset]
                        ):
                            sink(at, part)
                            at += len(part)
                        offset += len(piece)
                        if offset >= stop and end != stop:
                            break
            if at == before:
                raise CutOff("The source did not send the range that was asked for.")

    await retried(remote.source, remote.settings.retries, attempt, lambda: at)
