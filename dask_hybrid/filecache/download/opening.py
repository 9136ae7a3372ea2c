"""The steps of opening an object: check its copy, or ask for its first bytes and keep them."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing, suppress
from typing import IO, Any, NamedTuple

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download import transfer
from dask_hybrid.filecache.download.spool import spool
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.base import CutOff, Version
from dask_hybrid.storage.entry import BLOCK, Copy, blocks_in
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.space import SpaceBudget

_SMALL = 2 << 20  # Where objects are smaller than this, the first request asks for a whole one.

#: Finds room for an object of some size, by calling a function with terms until it accepts them.
Admit = Callable[[int, Callable[[SpaceBudget], Any]], Awaitable[Any]]


class Found(NamedTuple):
    """One version of an object, and what there is of it on this node."""

    version: Version
    size: int
    copy: Copy | None = None
    asked: float = 0.0  # when, if it is yet to be stored
    head: bytes = b""  # its first bytes, if they came with the answer
    whole: IO[bytes] | None = None  # all of it, outside the cache
    fetched: bool = False
    problem: StoreUnavailableError | None = None  # why there is no copy

    @classmethod
    def of(cls, copy: Copy, *, fetched: bool = False) -> Found:
        return cls(Version(copy.entry.tag, copy.entry.size), copy.entry.size, copy, fetched=fetched)

    def close(self) -> None:
        if self.copy:
            self.copy.close()
        if self.whole:
            self.whole.close()


async def existing(remote: Remote, since: float) -> Found | None:
    """The copy in the store, if it is trusted or the source confirms it."""
    source, path, key, settings = remote
    with suppress(StoreUnavailableError):
        if not (entry := settings.store.lookup(key)):
            return None
        if copy := freshness.trusted_copy(remote, since):
            return Found.of(copy)
        if entry.tag is None:
            return None
        asked = time.time()
        try:
            version = await transfer.ask_version(source, path, settings.retries, settings.timeout)
        except FileNotFoundError:
            settings.store.remove(entry.id)
            raise
        if not version.matches(Version(entry.tag, entry.size)):
            settings.store.remove(entry.id)
            return None
        settings.store.confirm(entry, asked)
        entry = entry._replace(checked=asked)
        freshness.record_copy(remote, entry, asked)
        if copy := settings.store.open(key, entry):
            return Found.of(copy)
    return None


async def first_request(remote: Remote) -> Found:
    """One attempt to learn an object's version and size from the reply with its first bytes."""
    source = remote.source
    first = BLOCK
    if source.typical_size <= _SMALL:
        first = min(_SMALL, BLOCK * max(1, blocks_in(2 * source.typical_size)))
    asked = time.time()
    reply = await transfer.request(remote, (0, first))
    tag, size = reply.version
    if reply.span and reply.span != (0, size) and (reply.span[0] or not tag or size is None):
        reply.close()  # The rest could not be joined to it safely.
        reply = await transfer.request(remote, None)
        size = reply.version.size
    with closing(reply):
        if size is not None and (reply.span or size <= first):
            async with aclosing(transfer.pieces(remote, reply)) as body:
                head = b"".join([piece async for piece in body])
            if len(head) < size and not (reply.version.tag and reply.span and not reply.span[0]):
                raise CutOff("The source sent a part in place of the whole.")
            source.typical_size, source.all_or_nothing = size, False
            return Found(reply.version, size, asked=asked, head=head, fetched=True)
        if reply.span:
            raise CutOff("The source sent a part in place of the whole.")
        source.all_or_nothing = True
        kept = await spool(remote, reply, asked, remote.settings.room)
    if isinstance(kept, Copy):
        freshness.record_copy(remote, kept.entry, asked)
        return Found.of(kept, fetched=True)
    return Found(Version(reply.version.tag, kept.tell()), kept.tell(), whole=kept, fetched=True)


async def keep(remote: Remote, found: Found, admit: Admit | None) -> Found:
    """Put what `first_request` brought into the store, if it will have it."""
    store, head = remote.settings.store, memoryview(found.head)
    if len(head) < found.size:
        head = head[: len(head) // BLOCK * BLOCK]

    def add(room: SpaceBudget) -> Copy:
        return store.add(remote.key, found.size, found.version.tag, found.asked, head, room)

    try:
        copy = await admit(found.size, add) if admit else add(remote.settings.room)
    except StoreUnavailableError as problem:
        store.warn(problem)
        freshness.record(remote.key, freshness.Sighting(found.asked, found.version))
        return found._replace(problem=problem)
    freshness.record_copy(remote, copy.entry, found.asked)
    return Found.of(copy, fetched=True)
