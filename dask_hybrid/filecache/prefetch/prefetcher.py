"""Copying objects ahead of their readers, in the order asked for. ``fs.prefetch`` starts here.

Each process has one `Prefetcher` for each store. It lists globs, tells the store which objects are
yet to be read, and copies many at a time. Its `Admission` gives them their space in order, and
waits for readers when there is none. Users follow a call through its `Prefetch` handle.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from dask_hybrid.core.storage import prefetch_requests
from dask_hybrid.core.storage.errors import (
    CacheFullError,
    CorruptEntryError,
    StoreUnavailableError,
    logger,
)
from dask_hybrid.core.storage.prefetch_requests import PrefetchRequest
from dask_hybrid.core.storage.store import (
    BLOCK,
    COMPLETE,
    PRESENT,
    Copy,
    Entry,
    PrefetchedFile,
    SpaceBudget,
    Store,
    blocks_in,
    size_on_disk,
)
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.batcher import Batcher
from dask_hybrid.filecache.download.copier import Pace
from dask_hybrid.filecache.download.downloader import (
    LONGEST_REQUEST,
    SHORTEST_REQUEST,
    OpenObject,
    get_downloader,
    store_head,
)
from dask_hybrid.filecache.semaphore import PREFETCH, Priority, background_share
from dask_hybrid.filecache.settings import RemoteFile
from dask_hybrid.filecache.sources.base import ObjectChangedError, in_thread
from dask_hybrid.filecache.target import Target

T = TypeVar("T")

# Objects are requested in batches, with seconds between them for the loop to serve its sockets.
_FIRST_BATCH, _BATCH, _BETWEEN_BATCHES = 64, 256, 0.004
_AFTER_FIRST_BATCH = 0.15  # A reader is probably waiting for the very first files.
_ATTEMPTS = 3  # at an object that changes while it is copied
_FIRST_FILES, _FIRST_CONNECTIONS = 6, 14  # see `Prefetcher._pace`
_LEAST_LINK_TIME = 0.005  # seconds of the whole link that a request must be worth
_GRACE = 1.0  # seconds for which space is kept for an earlier object that has not answered
_RECHECK = 0.5  # seconds between attempts when nothing is read; files also close, and owners die


class PrefetchProgress(NamedTuple):
    """How far a prefetch has come."""

    done: int  # files that have arrived or failed
    total: int  # files in all; it grows as globs are listed
    bytes: int  # copied so far
    paused: bool  # the cache is full of files that are yet to be read


class Prefetch:
    """Copies going on in the background. They go on whether or not the handle is kept.

    Iterating over it gives each path as its copy arrives, without those that fail.

    Examples
    --------
    >>> for path in fs.prefetch("s3://bucket/images/*.jpg"):  # doctest: +SKIP
    ...     train(fs.cat_file(path))
    """

    def __init__(self, prefetcher: Prefetcher, target: Target, total: int) -> None:
        self._prefetcher, self._target, self._total = prefetcher, target, total
        self._asked = time.time()
        self._ranks: list[range] = []  # of its requests to the store
        self._bytes = self._failed = 0
        self._arrived: list[str] = []
        self._errors: dict[str, Exception] = {}
        self._cancelled = False
        lock = threading.RLock()
        # Apart, so that a thread that waits for the end is not woken by each file.
        self._arrival, self._end = threading.Condition(lock), threading.Condition(lock)
        self._pid = os.getpid()

    def __repr__(self) -> str:
        done, total, _, paused = self.progress()
        state = ", cancelled" if self._cancelled else ", paused" if paused else ""
        return f"<Prefetch: {done} of {total} files, {self._failed} failed{state}>"

    def __iter__(self) -> Iterator[str]:
        self._check_process()
        given = 0
        while True:
            with self._arrival:
                while given == len(self._arrived) and not self.done():
                    self._arrival.wait()
                fresh = self._arrived[given:]
            if not fresh:
                return
            given += len(fresh)
            yield from fresh

    @property
    def errors(self) -> dict[str, Exception]:
        """Why each file that failed did so. Reading it tries again."""
        return self._errors.copy()

    def progress(self) -> PrefetchProgress:
        paused = not self.done() and self._prefetcher.paused_since is not None
        return PrefetchProgress(len(self._arrived) + self._failed, self._total, self._bytes, paused)

    def done(self) -> bool:
        """Whether each file has arrived or failed, or the rest were cancelled."""
        return self._cancelled or len(self._arrived) + self._failed >= self._total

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
        """Stop copying, and let the files that have arrived be evicted like any others."""
        self._check_process()
        with self._end:
            self._cancelled = True
            self._notify()
        get_downloader().loop.call_soon_threadsafe(self._prefetcher.cancel, self)

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError("A prefetch can be followed only in the process that started it.")

    def _settle(self, path: str, error: Exception | None = None) -> None:
        with self._end:
            if error:
                self._errors[path] = error
                self._failed += 1
            else:
                self._arrived.append(path)
            self._notify()

    def _notify(self) -> None:
        self._arrival.notify_all()
        if self.done():
            self._end.notify_all()


class _Job(NamedTuple):
    """One object to copy."""

    handle: Prefetch
    name: str  # as the user gave it
    remote: RemoteFile
    request: PrefetchRequest
    budget: SpaceBudget  # on behalf of that request


class _AlreadyRead(Exception):
    """The object was read while it waited for space."""


class Prefetcher:
    """One process's prefetches into one store. Use it on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._downloader = get_downloader()
        self._admission = Admission(store)
        self._unlisted: deque[tuple[Prefetch, list[str]]] = deque()
        self._queue: deque[_Job] = deque()
        self._running: dict[asyncio.Task[None], _Job | None] = {}  # each worker's job
        self._next_rank = 0
        self._filling = 0  # large objects that have their space and are arriving
        self._arrived = self._copied = 0  # files and bytes since it was last idle
        self._busy_since = 0.0

    @property
    def paused_since(self) -> float | None:
        return None if self._filling else self._admission.paused_since

    def submit(self, handle: Prefetch, names: list[str]) -> None:
        self._unlisted.append((handle, names))
        if len(self._unlisted) == 1:
            self._downloader.spawn(self._list_all())

    def cancel(self, handle: Prefetch) -> None:
        if handle.progress().done < handle.progress().total:
            self._queue = deque(job for job in self._queue if job.handle is not handle)
            for task, job in self._running.items():
                if job and job.handle is handle:
                    task.cancel()
        self._withdraw([rank for batch in handle._ranks for rank in batch])
        handle._ranks.clear()

    async def _list_all(self) -> None:
        while self._unlisted:
            await self._list(*self._unlisted[0])
            await asyncio.sleep(0)
            self._unlisted.popleft()

    async def _list(self, handle: Prefetch, names: list[str]) -> None:
        """Queue the files that `names` stand for."""
        target = handle._target
        batch: list[tuple[str, RemoteFile]] = []
        for name in names:
            if handle._cancelled:
                return
            try:
                paths = [name]
                if name.endswith("/") or target.is_glob(name):
                    self._enqueue(handle, batch)
                    paths = await in_thread(target.files_in, name, handle._asked) or paths
                found = [(path, target.locate(path)) for path in paths]
            except Exception as error:
                handle._settle(name, error)
                continue
            handle._total += len(found) - 1
            for pair in found:
                batch.append(pair)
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

    def _enqueue(self, handle: Prefetch, batch: list[tuple[str, RemoteFile]]) -> None:
        """Move the files in `batch` to the queue."""
        ranks = range(self._next_rank, self._next_rank + len(batch))
        limits, jobs = handle._target.settings.budget, []
        for (name, remote), rank in zip(batch, ranks, strict=True):
            request = PrefetchRequest(self._store.owner.id, rank)
            budget = SpaceBudget(limits.max_size, limits.min_free, request)
            jobs.append(_Job(handle, name, remote, request, budget))
        batch.clear()
        if not jobs or handle._cancelled:
            return
        self._next_rank = ranks.stop
        handle._ranks.append(ranks)
        handle._target.url_loop.expect([job.remote.path for job in jobs])
        try:
            self._store.request_prefetch(
                [(job.request.rank, job.remote.key) for job in jobs], handle._asked
            )
        except StoreUnavailableError as problem:
            for job in jobs:
                self._fail(job, problem)
        else:
            self._queue += jobs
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
            job = self._running[task] = self._queue.popleft()
            self._admission.join(job.request.rank)
            try:
                await self._run(job)
            finally:
                self._admission.leave(job.request.rank)
            self._arrived += 1
            self._start_more()
        del self._running[task]

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.pop(task, None)
        self._start_more()

    def _withdraw(self, ranks: list[int]) -> None:
        with suppress(StoreUnavailableError), self._store.index.transaction() as db:
            prefetch_requests.withdraw(db, self._store.owner.id, ranks)

    def _fail(self, job: _Job, error: Exception) -> None:
        if isinstance(error, StoreUnavailableError):
            self._store.warn_of_bypass(error)
            error = OSError(f"It was not cached: {error}.")
        job.handle._settle(job.name, error)

    async def _run(self, job: _Job) -> None:
        try:
            await self._copy_until_consistent(job)
        except (CacheFullError, _AlreadyRead):
            pass  # A reader has been there first, and it is not worth any space.
        except Exception as error:
            self._withdraw([job.request.rank])
            if isinstance(error, FileNotFoundError | IsADirectoryError) and (
                paths := await in_thread(_files_if_folder, job)
            ):
                job.handle._total += len(paths) - 1
                return self.submit(job.handle, paths)
            return self._fail(job, error)
        job.handle._settle(job.name)

    async def _copy_until_consistent(self, job: _Job) -> None:
        whole = False
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._copy(job, whole)
            except (ObjectChangedError, CorruptEntryError) as error:
                freshness.invalidate(job.remote.key)
                # Where only the tag differs, the ranges may be coming from mirrors.
                whole |= isinstance(error, ObjectChangedError) and error.same_size
        await self._copy(job, whole)

    async def _copy(self, job: _Job, whole: bool) -> None:
        if self._admission.has_been_full:
            with self._store.index.transaction() as db:
                pending = prefetch_requests.is_pending(db, job.request)
            if not pending:
                return await asyncio.sleep(0)
        found = await self._open(job, whole)
        if found.problem:
            raise found.problem
        if not (copy := found.copy):  # It was small, and is stored.
            return self._count(job, found.size)
        with closing(copy):
            blocks = range(blocks_in(found.size))
            if found.fetched:
                self._count(job, min(found.size, copy.states(blocks).count(PRESENT) * BLOCK))
            if copy.entry.state == COMPLETE:
                if not found.fetched:
                    self._store.reserve(copy, blocks, job.budget)
                    await asyncio.sleep(0)  # Nothing has waited, and the loop has others to serve.
                return
            job.budget.check_fits(found.size)
            try:
                await self._fill(job, copy)
            except CorruptEntryError:
                if not copy.has(0, found.size):  # Another process may have completed it.
                    raise

    async def _open(self, job: _Job, whole: bool) -> OpenObject:
        remote, source, since = job.remote, job.remote.source, job.handle._asked
        priority, keep = Priority(PREFETCH, job.request.rank), partial(self._keep, job)
        # What cannot be paused in mid-body is asked for only when it seems to have space.
        cautious = self._admission.has_been_full and source.sent_whole
        size = source.typical_size
        while True:
            if cautious:
                if copy := freshness.trusted_copy(remote, since):
                    return OpenObject.of(copy)
                evict = _unless_read(partial(self._store.evict_for, size))
                await self._admission.admit(job.budget, size, evict)
            try:
                return await self._downloader.open(remote, since, priority, job.budget, keep, whole)
            except CacheFullError:
                # Its length may be unknown, so each failure doubles the guess.
                size = max(source.typical_size, 2 * size if cautious else 1)
                size = min(size, job.budget.capacity)
                self._admission.has_been_full = cautious = True

    async def _keep(self, job: _Job, found: OpenObject, asked: float) -> OpenObject:
        """Store the first reply for an object, when its turn comes."""
        if len(found.head) == found.size and self._admission.is_flowing:
            file = PrefetchedFile(job.remote.key, found.tag, asked, found.head, job.request)
            if entry := await self._admission.admit_in_batch((file, job.budget)):
                freshness.observe(job.remote, asked, found.version, entry)
                return found
        add = partial(store_head, job.remote, found, asked)
        return await self._admission.admit(job.budget, found.size, add)

    async def _fill(self, job: _Job, copy: Copy) -> None:
        remote, rank, blocks = job.remote, job.request.rank, range(blocks_in(copy.entry.size))
        with self._downloader.copier(remote, copy.entry) as copier:
            reserve = _unless_read(partial(self._store.reserve, copier.copy, blocks))
            await self._admission.admit(job.budget, copy.entry.size, reserve)
            self._admission.leave(rank)
            priority, pace = Priority(PREFETCH, rank), partial(self._pace, remote)
            self._filling += 1
            try:
                await copier.fill(remote, blocks, priority, pace, partial(self._count, job))
            finally:
                self._filling -= 1

    def _count(self, job: _Job, size: int) -> None:
        job.handle._bytes += size
        self._copied += size

    def _pace(self, remote: RemoteFile) -> Pace:
        # Few and short requests at first, so that the files which a reader is already waiting for
        # have the link and the processor to themselves. Each arrival opens it up.
        connections = _FIRST_CONNECTIONS + self._arrived + self._copied // LONGEST_REQUEST
        rate = self._copied / max(time.monotonic() - self._busy_since, _LEAST_LINK_TIME)
        request_size = max(self._copied // 128, int(rate * _LEAST_LINK_TIME), SHORTEST_REQUEST)
        return Pace(min(connections, remote.connections), min(request_size, LONGEST_REQUEST))


def _unless_read(take_space: Callable[[SpaceBudget], None]) -> Callable[[SpaceBudget], None]:
    def attempt(budget: SpaceBudget) -> None:
        if not budget.request:
            raise _AlreadyRead
        take_space(budget)

    return attempt


def _files_if_folder(job: _Job) -> list[str]:
    """What is inside a path that turned out not to be a file; nothing if it is no folder."""
    path = job.remote.path
    if not path.startswith(("http://", "https://")):
        with suppress(Exception):  # The failure to read it says enough.
            found = job.handle._target.files_in(f"{path}/", job.handle._asked)
            return [name for name in found if name != path]
    return []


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
        #: Stores a whole object with others that arrive with it; None if space is short.
        self.admit_in_batch = Batcher(self._store_batch)

    def join(self, rank: int) -> None:
        self._joined_at[rank] = time.monotonic()

    def leave(self, rank: int) -> None:
        if self._joined_at.pop(rank, None) is not None and self._waiting:
            self._wake()

    @property
    def is_flowing(self) -> bool:
        return not (self._waiting or self.has_been_full)

    async def admit(
        self, budget: SpaceBudget, size: int, take_space: Callable[[SpaceBudget], T]
    ) -> T:
        """Call `take_space` with the budget that this object is due, until it succeeds."""
        assert budget.request
        rank = budget.request.rank
        try:
            while True:
                if rank in self._read:  # It has no more claim to space than any read has.
                    return take_space(budget._replace(request=None))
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
            return take_space(budget._replace(headroom=max(1, size_on_disk(size) * len(earlier))))
        try:
            return take_space(budget)
        except CacheFullError:
            self.has_been_full = True
            self.paused_since = self.paused_since or time.monotonic()
            raise

    def _store_batch(
        self, batch: list[tuple[PrefetchedFile, SpaceBudget]]
    ) -> Sequence[Entry | None]:
        files, (_, budget) = [file for file, _ in batch], batch[0]
        # They may be out of turn, so they leave space for all the others in the line.
        largest = size_on_disk(max(len(file.data) for file in files))
        headroom = largest * (len(self._joined_at) - len(files))
        with suppress(StoreUnavailableError):  # Each then meets it by itself.
            if entries := self._store.add_many(files, budget._replace(headroom=headroom)):
                return entries
        return [None] * len(files)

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
            with suppress(StoreUnavailableError), index.transaction() as db:
                for rank in self._waiting:
                    request = PrefetchRequest(self._store.owner.id, rank)
                    if not prefetch_requests.is_pending(db, request):
                        self._read.add(rank)
            last_woken = time.monotonic()
            self._wake()


_prefetchers: dict[tuple[int, str], Prefetcher] = {}


def start_prefetch(target: Target, names: list[str]) -> Prefetch:
    """Start copying these files, globs or folders. Any thread may call it."""
    store = target.settings.store
    _ = target.source  # In a forked child this connects, which the event loop must not wait for.
    name = os.getpid(), store.directory
    prefetcher = _prefetchers.get(name) or _prefetchers.setdefault(name, Prefetcher(store))
    handle = Prefetch(prefetcher, target, len(names))
    get_downloader().loop.call_soon_threadsafe(prefetcher.submit, handle, names)
    return handle
