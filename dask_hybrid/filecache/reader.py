"""Reading one version of an object: from its copy, or from its source where that fails."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.connections import READ, READ_AHEAD
from dask_hybrid.filecache.download.downloader import SHORTEST_RUN, downloader
from dask_hybrid.filecache.download.opening import Found
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.storage.entry import BLOCK, Copy, Entry
from dask_hybrid.storage.errors import (
    CacheFullError,
    CorruptEntryError,
    ObjectChangedError,
    StoreUnavailableError,
)
from dask_hybrid.storage.index import CONSUMED, HIT, MISS
from dask_hybrid.storage.schema import COMPLETE

_FURTHEST_AHEAD = 64 << 20
_LARGEST_BUFFER = 16 << 20  # read ahead into memory, where there is no copy
_GLANCE = 512 << 10  # A read of less, such as a header or a footer, leaves the file yet to be read.
_FOOTER = 64 << 10
_SEQUENTIAL = 3  # adjacent reads; a buffered file makes two out of one
_REOPENINGS = 3


class Reader:
    """Not for several threads at once.

    If the object turns out to have changed, it moves to the new version as long as its user has
    learnt nothing of the old one. After that it raises `ObjectChangedError`.
    """

    def __init__(self, locate: Callable[[str], Remote], path: str) -> None:
        self._locate, self._path = locate, path
        self.committed = self._missed = False
        self._served = self._reached = 0
        self._next = self._streak = self._streak_start = self._ahead = 0
        self._open()

    @property
    def size(self) -> int:
        self.committed = True
        return self.found.size

    def read(self, start: int | None, stop: int | None) -> bytes:
        """The bytes of ``[start:stop]``."""
        reopenings = 0
        while True:
            first, last, _ = slice(start, stop).indices(self.found.size)
            try:
                data = self._read(first, last) if first < last else b""
            except ObjectChangedError:
                freshness.invalidate(self._remote.key)
                if self.committed or (reopenings := reopenings + 1) > _REOPENINGS:
                    raise ObjectChangedError(
                        f"{self._path} changed while it was being read"
                    ) from None
                self.found.close()
                self._open()
                continue
            self._count(first, len(data))
            return data

    def read_into(self, start: int, view: memoryview) -> int:
        copy, count = self.found.copy, min(len(view), self.found.size - start)
        if copy and count > 0 and copy.entry.state == COMPLETE:
            with suppress(CorruptEntryError):  # `read` deals with that.
                copy.read_into(start, view[:count])
                self._count(start, count)
                return count
        data = self.read(start, start + len(view))
        view[: len(data)] = data
        return len(data)

    def complete_copy(self) -> Entry:
        """Bring all of the object into the cache, or raise `StoreUnavailableError`."""
        if not (copy := self.found.copy):
            raise self.found.problem or StoreUnavailableError("it could not be stored")
        self._fill(copy, 0, copy.entry.size)
        self._served = copy.entry.size
        return copy.entry

    def close(self) -> None:
        self.found.close()
        flags = MISS if self._missed else HIT
        if self._served >= min(self.found.size // 2, _GLANCE):
            flags |= CONSUMED
        self._remote.settings.store.index.note(self._remote.key, flags)

    def _count(self, start: int, count: int) -> None:
        self.committed = True
        if start != self._reached and start + count < self.found.size - _FOOTER:
            self._served += _GLANCE  # It has picked something out, such as a column.
        self._served, self._reached = self._served + count, start + count

    def _open(self) -> None:
        self._remote = remote = self._locate(self._path)
        remote.settings.store.index.catch_up()
        since = time.time()
        if copy := freshness.trusted_copy(remote, since):
            self.found = Found.of(copy)
        else:
            engine = downloader()
            self.found = engine.run(engine.find(remote, since, (READ, 0)))
            self._missed |= self.found.fetched
        self._buffer = 0, self.found.head

    def _read(self, start: int, stop: int) -> bytes:
        copy, whole = self.found.copy, self.found.whole
        if whole:
            whole.seek(start)
            return whole.read(stop - start)
        ahead = 0 if copy and copy.entry.state == COMPLETE else self._foresee(start, stop)
        at, buffered = self._buffer
        if at <= start and stop <= at + len(buffered):
            return buffered[start - at : stop - at]
        if copy:
            store = self._remote.settings.store
            try:
                if ahead:
                    self._read_ahead(copy, stop, ahead)
                self._fill(copy, start, stop)
                return copy.read(start, stop)
            except CacheFullError:
                pass
            except StoreUnavailableError as problem:
                store.warn(problem)
                copy.close()
                self.found = self.found._replace(copy=None, problem=problem)
                if isinstance(problem, CorruptEntryError):
                    store.remove(copy.entry.id)
        return self._read_through(start, stop, ahead)

    def _fill(self, copy: Copy, start: int, stop: int) -> None:
        if copy.has(start, stop):
            return
        self._missed = True
        engine = downloader()
        try:
            # Located anew, since this may be a forked child, which needs its own connections.
            engine.run(engine.fill(self._locate(self._path), copy.entry, start, stop, (READ, 0)))
        except StoreUnavailableError:
            if not copy.has(start, stop):  # Another process may have completed it meanwhile.
                raise

    def _foresee(self, start: int, stop: int) -> int:
        """How far beyond this read the next ones are likely to go."""
        if start != self._next:
            self._streak, self._streak_start, self._ahead = 0, start, 0
        self._streak, self._next = self._streak + 1, stop
        if self._streak < _SEQUENTIAL:
            return 0
        limit = min(_FURTHEST_AHEAD, (self._remote.settings.room.max_size or 1 << 62) // 4)
        return min(max(stop - self._streak_start, SHORTEST_RUN), limit)

    def _read_ahead(self, copy: Copy, start: int, count: int) -> None:
        if self._ahead - start > count // 2:
            return
        start, stop = max(start, self._ahead), min(start + count, copy.entry.size)
        self._ahead = stop
        if start < stop and not copy.has(start, stop):
            self._missed = True
            engine, remote, entry = downloader(), self._locate(self._path), copy.entry

            async def fill() -> None:
                with suppress(Exception):  # The read that gets there will meet it again.
                    await engine.fill(remote, entry, start, stop, (READ_AHEAD, 0))

            engine.loop.call_soon_threadsafe(lambda: engine.spawn(fill()))

    def _read_through(self, start: int, stop: int, ahead: int) -> bytes:
        self._missed = True
        at, buffered = self._buffer
        known = buffered[start - at :] if at <= start else b""
        start += len(known)
        end = min(max(stop + min(ahead, _LARGEST_BUFFER), start + BLOCK), self.found.size)
        engine = downloader()
        remote = self._locate(self._path)
        data = engine.run(engine.read_through(remote, self.found.version, start, end))
        self._buffer = stop, data[stop - start :]
        return known + data[: stop - start]
