"""Checking and copying objects ahead of their readers, in the order asked for.

``fs.prefetch`` starts here, and so does each job's announcement of its files.

Each process has one `Prefetcher` for each store. It lists globs, tells the store which objects are
yet to be read, and copies many at a time. Its `Admission` gives them their space in order, and
waits for readers when there is none. Users follow a call through its `Prefetch` handle.
"""

from __future__ import annotations

import asyncio
import enum
import logging
import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import fsspec

from dask_hybrid.core.storage import (
    CacheFullError,
    CorruptEntryError,
    StoreUnavailableError,
    copies,
)
from dask_hybrid.core.storage.copies import BLOCK, COMPLETE, MISSING, PRESENT, Copy, Entry
from dask_hybrid.core.storage.store import Arrival, SpaceBudget, Store
from dask_hybrid.core.storage.vouchers import ANYONE, Request
from dask_hybrid.filecache import downloader, freshness
from dask_hybrid.filecache.copier import Pace
from dask_hybrid.filecache.downloader import LONGEST_REQUEST, SHORTEST_REQUEST, get_downloader
from dask_hybrid.filecache.settings import RemoteFile
from dask_hybrid.filecache.sources.base import ObjectChangedError, in_thread
from dask_hybrid.filecache.target import Target, has_wildcards
from dask_hybrid.filecache.transfer import PREFETCH, Priority, background_share

if TYPE_CHECKING:
    from dask_hybrid.core.graph.files import Read

logger = logging.getLogger("dask_hybrid.filecache")

R = TypeVar("R")
T = TypeVar("T")

# Objects are requested in batches, with seconds between them for the loop to serve its sockets.
_FIRST_BATCH, _BATCH, _BETWEEN_BATCHES = 64, 256, 0.004
_AFTER_FIRST_BATCH = 0.15  # A reader is probably waiting for the very first files.
_ATTEMPTS = 3  # at an object that changes while it is copied
_FIRST_FILES, _FIRST_CONNECTIONS = 6, 14  # see `Prefetcher._pace`
_LEAST_LINK_TIME = 0.005  # seconds of the whole link that a request must be worth
_GRACE = 1.0  # seconds for which space is kept for an earlier object that has not answered
_RECHECK = 0.5  # seconds between attempts when nothing is read; files also close, and owners die
_STALLED = 1.0  # seconds of a pause after which a loop is given the files that are yet to come
_RECORD_AFTER = 0.01  # seconds for which checks are gathered, to be recorded in one transaction
_MOST_UNRECORDED = 128  # checks, each of which keeps a file open
_LISTING_FIRST = 1.0  # seconds for which a listing may go ahead of the checks that it would spare
_INERT = re.compile(r"ssdcache::(https?|s3|file)://((?!::).)*")  # made without connecting
_WHOLE_FOR_COLUMNS = 32 << 20  # bytes up to which a file is copied whole for a few of its columns


class Extent(enum.Enum):
    """How much a prefetch fetches."""

    ALL = enum.auto()
    START = enum.auto()  # what opening the object would: all of a small one
    STORED = enum.auto()  # the same, but only of objects that this node has had before


class PrefetchProgress(NamedTuple):
    """How far a prefetch has come."""

    done: int  # files that have arrived or failed
    total: int  # files in all; it grows as globs are listed
    bytes: int  # copied so far
    paused: bool  # the cache is full of files that are yet to be read


class Prefetch:
    """Copies going on in the background. They go on whether or not the handle is kept.

    Iterating over it gives each path as its copy arrives, and each that the cache has no room for.
    At the end, it raises the error of the first file that could not be read.

    Examples
    --------
    >>> for path in fs.prefetch("s3://bucket/images/*.jpg"):  # doctest: +SKIP
    ...     train(fs.cat_file(path))
    """

    def __init__(
        self, prefetcher: Prefetcher, target: Target, total: int, job: int, extent: Extent
    ) -> None:
        self._prefetcher, self._target, self._total = prefetcher, target, total
        self._job, self._extent, self._asked = job, extent, time.time()
        self._ranks: list[range] = []  # of its requests to the store
        self._bytes = self._settled = self._lost = 0  # The last will never be among the readable.
        self._upcoming: dict[int, str] = {}  # by rank, until they are among the readable
        self._readable: list[str] = []
        self._errors: dict[str, Exception] = {}
        self._unreadable: Exception | None = None
        self._cancelled = self._expands = False
        lock = threading.RLock()
        # Apart, so that a thread that waits for the end is not woken by each file.
        self._arrival, self._end = threading.Condition(lock), threading.Condition(lock)
        self._pid = os.getpid()

    def __repr__(self) -> str:
        done, total, _, paused = self.progress()
        state = ", cancelled" if self._cancelled else ", paused" if paused else ""
        return f"<Prefetch: {done} of {total} files, {len(self._errors)} failed{state}>"

    def __iter__(self) -> Iterator[str]:
        self._check_process()
        given = 0
        while True:
            with self._arrival:
                while (
                    given == len(self._readable) < self._total - self._lost and not self._cancelled
                ):
                    if not self._arrival.wait(_STALLED) and self.progress().paused:
                        # Only reads can make room, so waiting might never end.
                        self._readable += self._upcoming.values()
                        self._upcoming.clear()
                fresh = self._readable[given:]
            if not fresh:
                break
            given += len(fresh)
            yield from fresh
        if self._unreadable:
            raise self._unreadable

    @property
    def errors(self) -> dict[str, Exception]:
        """Why each file that was not copied was not. Reading it tries again."""
        return self._errors.copy()

    def progress(self) -> PrefetchProgress:
        paused = not self.done() and self._prefetcher.paused_since is not None
        return PrefetchProgress(self._settled, self._total, self._bytes, paused)

    def done(self) -> bool:
        """Whether each file has arrived or failed, or the rest were cancelled."""
        return self._cancelled or self._settled >= self._total

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until `done`, and say whether it is. Failures do not raise: see `errors`.

        More than fits cannot finish until something reads it. So this also gives up, with a
        warning, once the prefetch has been paused for ``hybrid.cache.timeout``.
        """
        self._check_process()
        began, patience = time.monotonic(), self._target.settings.timeout
        with self._end:
            while not self.done():
                now, paused = time.monotonic(), self._prefetcher.paused_since
                if timeout is not None and now - began >= timeout:
                    return False
                if paused is not None and 0 < patience <= now - max(paused, began):
                    logger.warning(
                        "The prefetch is paused: the cache is full of files that are yet to be "
                        "read. It goes on when they are. To hold them all, raise max_size."
                    )
                    return False
                self._end.wait(0.1 if timeout is None else min(0.1, began + timeout - now))
        return True

    def cancel(self) -> None:
        """Stop copying. The files that have arrived are checked and evicted like any others."""
        self._check_process()
        with self._end:
            self._cancelled = True
            self._notify()
        if self._job == ANYONE:  # The next open must not come before the event loop's turn.
            self._target.settings.store.vouchers.withdraw(self._asked)
        get_downloader().loop.call_soon_threadsafe(self._prefetcher.cancel, self)

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError("A prefetch can be followed only in the process that started it.")

    def _settle(self, path: str, rank: int | None, error: Exception | None = None) -> None:
        with self._end:
            self._settled += 1
            is_upcoming = rank is None or self._upcoming.pop(rank, None) is not None
            if isinstance(error, StoreUnavailableError):
                self._errors[path], error = OSError(f"It was not cached: {error}."), None
            if error:
                self._errors[path], self._unreadable = error, self._unreadable or error
                self._lost += is_upcoming
            elif is_upcoming:
                self._readable.append(path)
            self._notify()

    def _notify(self) -> None:
        self._arrival.notify_all()
        if self.done():
            self._end.notify_all()


class _Item(NamedTuple):
    """One object to copy."""

    handle: Prefetch
    name: str  # as the user gave it
    remote: RemoteFile
    request: Request
    budget: SpaceBudget  # on behalf of that request
    entry: Entry | None  # what the store had when it was queued


class Prefetcher:
    """One process's prefetches into one store. Use it on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._downloader = get_downloader()
        self._admission = Admission(store)
        self._lookup = _Batcher(self._lookup_all)
        self._checked: list[tuple[_Item, Copy]] = []  # yet to be recorded
        self._listing = asyncio.Lock()  # Its waiters keep their order.
        self._queue: deque[_Item] = deque()
        self._running: dict[asyncio.Task[None], _Item | None] = {}  # what each worker is copying
        self._next_rank = 0
        self._filling = 0  # large objects that have their space and are arriving
        self._arrived = self._copied = 0  # files and bytes since it was last idle
        self._busy_since = 0.0

    @property
    def paused_since(self) -> float | None:
        return None if self._filling else self._admission.paused_since

    def submit(self, handle: Prefetch, names: list[str], uses: Sequence[int] | None) -> None:
        async def in_turn() -> None:
            async with self._listing:
                try:
                    await self._list(handle, names, uses)
                except Exception as error:  # Nobody may be left waiting.
                    handle._unreadable = error
                    handle.cancel()
                await asyncio.sleep(0)

        self._downloader.spawn(in_turn())

    def cancel(self, handle: Prefetch) -> None:
        if handle._settled < handle._total:
            self._queue = deque(item for item in self._queue if item.handle is not handle)
            for task, item in self._running.items():
                if item and item.handle is handle:
                    task.cancel()
        self._store.withdraw(rank for batch in handle._ranks for rank in batch)
        self._store.vouchers.withdraw(handle._asked)
        handle._ranks.clear()

    async def _list(self, handle: Prefetch, names: list[str], uses: Sequence[int] | None) -> None:
        """Queue the files that `names` stand for. With their `uses`, none of them is a glob."""
        target = handle._target
        batch: list[tuple[str, RemoteFile, int]] = []
        handle._expands |= uses is None
        if target.source.lists_versions:
            listing = self._downloader.spawn(_check_by_listing(target, names))
            await asyncio.wait([listing], timeout=_LISTING_FIRST)
        for index, name in enumerate(names):
            if handle._cancelled:
                return
            try:
                paths = [name]
                if not uses and (name.endswith("/") or has_wildcards(name)):
                    self._enqueue(handle, batch)
                    listed = await in_thread(target.files_in, name)
                    paths = listed or paths
                found = [(path, target.locate(path), uses[index] if uses else 1) for path in paths]
            except Exception as error:
                handle._settle(name, None, error)
                continue
            handle._total += len(found) - 1
            for each in found:
                batch.append(each)
                if len(batch) == (_BATCH if self._running else _FIRST_BATCH):
                    self._enqueue(handle, batch)
                    await self._pause(starting=not self._arrived and len(handle._ranks) == 1)
        self._enqueue(handle, batch)

    async def _pause(self, starting: bool) -> None:
        """Let the loop serve its sockets, and at the start, let the first files get under way."""
        until = time.monotonic() + _AFTER_FIRST_BATCH * starting
        await asyncio.sleep(_BETWEEN_BATCHES)
        while self._queue and time.monotonic() < until:
            await asyncio.sleep(_BETWEEN_BATCHES)

    def _enqueue(self, handle: Prefetch, batch: list[tuple[str, RemoteFile, int]]) -> None:
        """Move the files in `batch` to the queue."""
        ranks = range(self._next_rank, self._next_rank + len(batch))
        limits, owner, items = handle._target.settings.budget, self._store.owner.id, []
        entries = self._lookup_all([remote.key for _, remote, _ in batch])
        for (name, remote, uses), rank, entry in zip(batch, ranks, entries, strict=True):
            request = Request(owner, rank, handle._job, handle._asked, uses)
            budget = SpaceBudget(limits.max_size, limits.min_free, request)
            items.append(_Item(handle, name, remote, request, budget, entry))
        batch.clear()
        if handle._extent is Extent.STORED:
            identity = handle._target.source.identity
            items = [
                each for each in items if each.entry and each.entry.identity in (None, identity)
            ]
            handle._total -= len(ranks) - len(items)
        if not items or handle._cancelled:
            return
        self._next_rank = ranks.stop
        handle._ranks.append(ranks)
        with handle._end:
            handle._upcoming.update((item.request.rank, item.name) for item in items)
        # What a job only has checked is not kept for it: that would cost more than the check.
        wanted = [each for each in items if handle._extent is Extent.ALL or not each.entry]
        keys = [(item.request.rank, item.remote.key) for item in wanted]
        self._store.request_prefetch(keys, handle._asked)
        self._queue += items
        self._start_more()

    def _start_more(self) -> None:
        if not (self._running or self._copied):
            self._busy_since = time.monotonic()
        for _ in range(len(self._queue)):
            if len(self._running) >= self._most_running():
                return
            task = asyncio.create_task(self._work())
            self._running[task] = None
            task.add_done_callback(self._ended)
        if not self._running:
            self._arrived, self._copied, self._admission.has_been_full = 0, 0, False

    def _most_running(self) -> int:
        share = background_share(self._queue[0].remote.connections)
        return min(share, _FIRST_FILES + 2 * self._arrived)

    async def _work(self) -> None:
        """Copy one object after another, for as long as there is a call for this many workers."""
        task = asyncio.current_task()
        assert task
        while self._queue and len(self._running) <= self._most_running():
            item = self._running[task] = self._queue.popleft()
            self._admission.join(item.request.rank)
            try:
                await self._run(item)
            finally:
                self._admission.leave(item.request.rank)
            self._arrived += 1
            if len(self._running) < background_share(item.remote.connections):
                self._start_more()
        del self._running[task]

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.pop(task, None)
        self._start_more()

    async def _run(self, item: _Item) -> None:
        handle, rank = item.handle, item.request.rank
        try:
            if item.entry and await self._check(item):
                return
            await self._copy_until_consistent(item)
        except CacheFullError:
            pass  # A reader has been there first, and it is not worth any space.
        except Exception as error:
            self._store.withdraw([rank])
            if isinstance(error, StoreUnavailableError):
                self._store.warn_of_bypass(error)
            elif paths := await _files_if_folder(item, error):
                with handle._end:
                    handle._total += len(paths) - 1
                    handle._upcoming.pop(rank, None)
                return self.submit(handle, paths, [1] * len(paths))
            return handle._settle(item.name, rank, error)
        handle._settle(item.name, rank)

    async def _check(self, item: _Item) -> bool:
        """Whether the store has all of the object as it is now. If so, that will be recorded."""
        _, _, remote, request, budget, entry = item
        if not (entry and copies.is_intact(entry)):
            return False
        if not freshness.is_current(remote, entry, request.asked):
            with await self._downloader.connection(remote, Priority(PREFETCH, request.rank)):
                entry = await downloader.confirmed(remote, entry, request.asked, budget)
        # It may have been evicted meanwhile. Being open keeps it until it is recorded.
        if not entry or entry.kind == MISSING or not (copy := self._store.open(entry)):
            return False
        self._checked.append((item, copy))
        if len(self._checked) == 1:  # A reader is probably waiting for the very first files.
            delay = _RECORD_AFTER if self._arrived > _FIRST_BATCH else 0
            self._downloader.loop.call_later(delay, self._record_checks)
        elif len(self._checked) >= _MOST_UNRECORDED:
            self._record_checks()
            await asyncio.sleep(0)  # Perhaps nothing has waited, and the loop has others to serve.
        return True

    def _record_checks(self) -> None:
        checked, self._checked = self._checked, []
        wanted = [(item, copy) for item, copy in checked if not item.handle._cancelled]
        if wanted:
            self._store.vouch([(copy.entry, item.request) for item, copy in wanted])
        for _, copy in checked:
            copy.close()
        for item, _ in wanted:
            item.handle._settle(item.name, item.request.rank)

    async def _copy_until_consistent(self, item: _Item) -> None:
        whole = False
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._copy(item, whole)
            except (ObjectChangedError, CorruptEntryError) as error:
                self._store.doubt([item.remote.key])
                # Where only the tag differs, the ranges may be coming from mirrors.
                whole |= isinstance(error, ObjectChangedError) and error.same_size
        await self._copy(item, whole)

    async def _copy(self, item: _Item, whole: bool) -> None:
        admission, source, extent = self._admission, item.remote.source, item.handle._extent
        is_tight = admission.has_been_full and (extent is Extent.ALL or not item.entry)
        if is_tight and not self._store.pending([item.request.rank]):
            return await asyncio.sleep(0)
        # What cannot be paused in mid-body is asked for only when it seems to have space.
        size = source.typical_size if is_tight and source.sent_whole else 0
        while True:
            if size and not item.remote.stored_entry():
                await admission.admit(item.budget, size, partial(self._store.evict_for, size))
            try:
                copy = await self._open(item, whole)
                break
            except CacheFullError:
                # Its length may be unknown, so each failure doubles the guess.
                size = min(max(source.typical_size, 2 * size, 1), item.budget.capacity)
                admission.has_been_full = True
        if not copy:
            return
        with closing(copy):
            if copy.entry.state != COMPLETE and extent is Extent.ALL:
                item.budget.check_fits(copy.entry.size)
                try:
                    await self._fill(item, copy)
                except CorruptEntryError:
                    if not copy.has(0, copy.entry.size):  # Another process may have completed it.
                        raise

    async def _open(self, item: _Item, whole: bool) -> Copy | None:
        """Check the object's copy, or fetch its start. None if that was all, and is stored."""
        _, _, remote, request, budget, _ = item
        async with self._downloader.turn(remote, Priority(PREFETCH, request.rank)) as connection:
            with connection:
                entry, asked = await self._lookup(remote.key), request.asked
                if copy := await downloader.confirmed_copy(remote, entry, asked, budget, whole):
                    self._store.vouch([(copy.entry, request)])
                    return copy
                found = await downloader.fetch_start(remote, budget, whole)
            copy = found.copy or await self._keep(item, found)
        size = found.entry.size
        states = copy.states(range(copies.blocks_in(size))) if copy else None
        self._count(item, min(size, states.count(PRESENT) * BLOCK) if states else size)
        return copy

    async def _keep(self, item: _Item, found: downloader.OpenObject) -> Copy | None:
        """Store the first reply for an object, when its turn comes. None if it went with others."""
        entry, head, for_all = found.entry, found.head, item.handle._extent is Extent.ALL
        may_go_with_others = entry.state == COMPLETE and self._admission.is_flowing
        if may_go_with_others and await self._admission.in_batch(Arrival(entry, head, item.budget)):
            return None
        size, add = entry.size if for_all else len(head), partial(self._store.add, entry, head)
        return await self._admission.admit(item.budget, size, partial(add, for_all=for_all), add)

    def _lookup_all(self, keys: list[bytes]) -> list[Entry | None]:
        entries = self._store.lookup_many(keys)
        return [entries.get(key) for key in keys]

    async def _fill(self, item: _Item, copy: Copy) -> None:
        remote, rank = item.remote, item.request.rank
        blocks = range(copies.blocks_in(copy.entry.size))
        with self._downloader.copier(remote, copy.entry) as copier:
            reserve = partial(self._store.reserve, copier.copy, blocks)
            await self._admission.admit(item.budget, copy.entry.size, reserve)
            self._admission.leave(rank)
            priority, pace = Priority(PREFETCH, rank), partial(self._pace, remote)
            self._filling += 1
            try:
                await copier.fill(remote, blocks, priority, pace, partial(self._count, item))
            finally:
                self._filling -= 1

    def _count(self, item: _Item, size: int) -> None:
        item.handle._bytes += size
        self._copied += size

    def _pace(self, remote: RemoteFile) -> Pace:
        # Few and short requests at first, so that the files which a reader is already waiting for
        # have the link and the processor to themselves. Each arrival opens it up.
        connections = _FIRST_CONNECTIONS + self._arrived + self._copied // LONGEST_REQUEST
        rate = self._copied / max(time.monotonic() - self._busy_since, _LEAST_LINK_TIME)
        request_size = max(self._copied // 128, int(rate * _LEAST_LINK_TIME), SHORTEST_REQUEST)
        return Pace(min(connections, remote.connections), min(request_size, LONGEST_REQUEST))


async def _check_by_listing(target: Target, names: list[str]) -> None:
    """Check many copies with each request, if the first suggests that they are here."""
    with suppress(Exception):  # Each is then checked by itself.
        first, asked = target.locate(names[0]), time.time()
        if (entry := first.stored_entry()) and not freshness.is_current(first, entry, asked):
            async for page in first.source.versions(target.strip(names)):
                freshness.observe(((target.locate(path), page[path]) for path in page), asked)


async def _files_if_folder(item: _Item, error: Exception) -> list[str]:
    """What is inside a path that a user named and that is no file; nothing if it is no folder."""
    path, handle = item.remote.path, item.handle
    is_no_file = isinstance(error, FileNotFoundError | IsADirectoryError)
    if is_no_file and handle._expands and not path.startswith(("http://", "https://")):
        with suppress(Exception):  # The failure to read it says enough.
            found = await in_thread(handle._target.files_in, f"{path}/")
            return [name for name in found or () if name != path]
    return []


class _Batcher(Generic[T, R]):
    """Gathers items until a turn of the event loop brings no more, and calls `function` once.

    For a small object, a query or a transaction of its own would cost more than its download.
    `function` returns a result for each item. Await a call with one item for that item's result.
    """

    def __init__(self, function: Callable[[list[T]], Sequence[R]]) -> None:
        self._function = function
        self._pending: dict[asyncio.Future[R], T] = {}

    def __call__(self, item: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        if not self._pending:
            loop.call_soon(self._run, 0)
        future = loop.create_future()
        self._pending[future] = item
        return future

    def _run(self, counted: int) -> None:
        if len(self._pending) > counted:
            asyncio.get_running_loop().call_soon(self._run, len(self._pending))
            return
        batch = {future: item for future, item in self._pending.items() if not future.cancelled()}
        self._pending = {}
        try:
            results = self._function(list(batch.values())) if batch else []
        except Exception as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, result in zip(batch, results, strict=True):
                future.set_result(result)


class Admission:
    """The line in which prefetched objects get their space. Use it on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: Since when the head of the line has had no space.
        self.paused_since: float | None = None
        #: Whether space has run out since the line was last empty.
        self.has_been_full = False
        self._joined_at: dict[int, float] = {}  # by rank, in order
        self._waiting: set[int] = set()
        self._read: set[int] = set()  # of those, the ones that a reader has had meanwhile
        self._changed = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        #: Stores a whole object with others that arrive with it; False if space is short.
        self.in_batch = _Batcher(self._store_batch)

    def join(self, rank: int) -> None:
        self._joined_at[rank] = time.monotonic()

    def leave(self, rank: int) -> None:
        if self._joined_at.pop(rank, None) is not None and self._waiting:
            self._wake()

    @property
    def is_flowing(self) -> bool:
        return not (self._waiting or self.has_been_full)

    async def admit(
        self,
        budget: SpaceBudget,
        size: int,
        take_space: Callable[[SpaceBudget], T],
        if_read: Callable[[SpaceBudget], T] | None = None,
    ) -> T:
        """Call `take_space` with the budget that this object is due, until it succeeds.

        If it is read meanwhile, this calls `if_read` instead, or else raises `CacheFullError`.
        """
        assert budget.request
        rank = budget.request.rank
        try:
            while True:
                if rank in self._read:  # It has no more claim to space than any read has.
                    if not if_read:
                        raise CacheFullError
                    return if_read(budget._replace(request=None))
                try:
                    return self._attempt(rank, budget, size, take_space)
                except CacheFullError:
                    self._waiting.add(rank)
                    if not self._watcher or self._watcher.done():
                        self._watcher = asyncio.create_task(self._watch())
                await self._changed.wait()
        finally:
            if rank in self._waiting:
                self._waiting.remove(rank)
                self._read.discard(rank)
                self.paused_since = None

    def _attempt(
        self, rank: int, budget: SpaceBudget, size: int, take_space: Callable[[SpaceBudget], T]
    ) -> T:
        overdue = time.monotonic() - _GRACE
        earlier = [
            other
            for other, joined in self._joined_at.items()
            if other < rank and (joined > overdue or other in self._waiting)
        ]
        if earlier:
            if not self._waiting.isdisjoint(earlier):
                raise CacheFullError
            # Out of turn, it may not take the space that those before it will need.
            return take_space(
                budget._replace(headroom=max(1, copies.size_on_disk(size) * len(earlier)))
            )
        try:
            return take_space(budget)
        except CacheFullError:
            self.has_been_full = True
            self.paused_since = self.paused_since or time.monotonic()
            raise

    def _store_batch(self, arrivals: list[Arrival]) -> list[bool]:
        # They may be out of turn, so they leave space for all the others in the line.
        largest = copies.size_on_disk(max(len(arrival.data) for arrival in arrivals))
        try:
            self._store.add_many(arrivals, largest * (len(self._joined_at) - len(arrivals)))
        except StoreUnavailableError:  # Each then meets it by itself.
            return [False] * len(arrivals)
        return [True] * len(arrivals)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self) -> None:
        """Wake the line whenever a process on the node has read something."""
        index, length = self._store.index, -1
        last_read = last_woken = time.monotonic()
        while self._waiting:
            await asyncio.sleep(0.005 if time.monotonic() - last_read < 1 else 0.05)
            if length != (length := index.journal_length()):
                last_read = time.monotonic()
            elif time.monotonic() - last_woken < _RECHECK:
                continue
            with suppress(StoreUnavailableError):
                self._read |= self._waiting - self._store.pending(self._waiting)
            last_woken = time.monotonic()
            self._wake()


_prefetchers: dict[tuple[int, str], Prefetcher] = {}


def start_prefetch(
    target: Target,
    names: list[str],
    uses: Sequence[int] | None = None,
    job: int = ANYONE,
    extent: Extent = Extent.ALL,
) -> Prefetch:
    """Start copying these files, globs or folders. Any thread may call it.

    With `uses`, each name is a file's, and its check vouches for so many opens by `job`'s readers.
    """
    store = target.settings.store
    _ = target.source  # In a forked child this connects, which the event loop must not wait for.
    name = os.getpid(), store.directory
    prefetcher = _prefetchers.get(name) or _prefetchers.setdefault(name, Prefetcher(store))
    if uses is None and store.vouchers.own:  # An open from now on must not get an older check.
        store.vouchers.use_up(target.locate(name).key for name in names)
    handle = Prefetch(prefetcher, target, len(names), job, extent)
    get_downloader().loop.call_soon_threadsafe(prefetcher.submit, handle, names, uses)
    return handle


def announce(
    reads: Sequence[Read], job: int = ANYONE, extent: Extent = Extent.ALL
) -> list[Prefetch]:
    """Start checking and copying these files to this node, in order, for the readers of `job`."""
    uses: Counter[Any] = Counter()
    for read in reads:
        uses[read.name] += read.uses
    if extent is not Extent.ALL:
        # Nobody has asked for this, so it makes no connection that the tasks might not.
        known = (read for read in reads if read.fs or read.options or _INERT.fullmatch(read.path))
        reads = list({read.name: read for read in known}.values())
    handles = []
    for _, alike in groupby(reads, _source):
        run = list(alike)
        try:
            fs, share = _filesystem_of(run[0]), extent
            if run[0].fs is None and extent == Extent.START:
                # Its task may open the URL with other options, or not at all.
                share = Extent.STORED
            # A table's files are of a size, so one of them speaks for the rest.
            elif extent == Extent.ALL and run[0].is_partial:
                share = Extent.START if fs.size(run[0].path) > _WHOLE_FOR_COLUMNS else extent
            paths, counts = [read.path for read in run], [uses[read.name] for read in run]
            handles.append(start_prefetch(fs._target, paths, counts, job, share))
        except Exception as error:  # The task will meet the same error, and raise it to its user.
            logger.debug("Not copying ahead: %r", error)
    return handles


def _filesystem_of(read: Read) -> Any:
    return read.fs or fsspec.url_to_fs(read.path, **dict(read.options))[0]


def are_cached(reads: Sequence[Read]) -> list[bool]:
    """Which of `reads` this node has a whole copy of."""
    held: list[bool] = []
    for _, alike in groupby(reads, _source):
        run = list(alike)
        try:
            fs = _filesystem_of(run[0])
            held += [fs.is_cached(read.path) for read in run]
        except Exception:
            held += [False] * len(run)
    return held


def _source(read: Read) -> Any:
    """What reads that one filesystem can serve have in common."""
    # In a longer chain, such as a member of an archive, the filesystem depends on the last link.
    place = read.fs or (
        read.path.split("/", 3)[: 2 + ("://" in read.path)],
        read.path.split("::")[2:],
    )
    return place, read.options, read.is_partial
