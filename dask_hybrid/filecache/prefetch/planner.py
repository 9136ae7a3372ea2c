"""Working through the prefetches of one process, in the order asked for."""

from __future__ import annotations

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.connections import PREFETCH, background_share
from dask_hybrid.filecache.download.copier import Pace
from dask_hybrid.filecache.download.downloader import LONGEST_RUN, SHORTEST_RUN, downloader
from dask_hybrid.filecache.download.opening import Found
from dask_hybrid.filecache.prefetch.admission import Admission
from dask_hybrid.filecache.prefetch.handle import Prefetch
from dask_hybrid.filecache.prefetch.listing import files_below, is_pattern, matching_files
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.blocking import in_thread
from dask_hybrid.storage import prefetch_requests
from dask_hybrid.storage.entry import BLOCK, PRESENT, Copy, blocks_in
from dask_hybrid.storage.errors import (
    CacheFullError,
    CorruptEntryError,
    ObjectChangedError,
    StoreUnavailableError,
)
from dask_hybrid.storage.schema import COMPLETE
from dask_hybrid.storage.space import SpaceBudget
from dask_hybrid.storage.store import Store

# Objects are announced in batches, with seconds between them for the loop to serve requests.
_FIRST_BATCH, _BATCH, _BREATH = 64, 256, 0.004
_RESTARTS = 3
_FIRST_FILES, _FIRST_CONNECTIONS = 6, 14  # see `_pace`


class _Order(NamedTuple):
    """One call of `prefetch`."""

    handle: Prefetch
    locate: Callable[[str], Remote]
    asked: float
    ranks: list[range]  # of its wants


class _Job(NamedTuple):
    order: _Order
    name: str  # as the user gave it
    remote: Remote
    rank: int


class Planner:
    """Apart from `submit`, use it on the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._engine = downloader()
        self._admission = Admission(store)
        self._orders: deque[tuple[_Order, list[str]]] = deque()
        self._queue: deque[_Job] = deque()
        self._running: dict[asyncio.Task[None], _Job] = {}
        self._next_rank = 0
        self._filling = 0  # large objects that have their room and are arriving
        self._arrived = self._copied = 0  # files and bytes since it was last idle

    def submit(
        self, locate: Callable[[str], Remote], names: list[str], patience: float
    ) -> Prefetch:
        loop, ranks = self._engine.loop, list[range]()

        def cancel(handle: Prefetch) -> None:
            loop.call_soon_threadsafe(self._cancel, handle, ranks)

        handle = Prefetch(len(names), patience, cancel)
        handle._paused_since = lambda: None if self._filling else self._admission.paused_since
        loop.call_soon_threadsafe(self._accept, _Order(handle, locate, time.time(), ranks), names)
        return handle

    def _accept(self, order: _Order, names: list[str]) -> None:
        self._orders.append((order, names))
        if len(self._orders) == 1:
            self._engine.spawn(self._announce_orders())

    async def _announce_orders(self) -> None:
        while self._orders:
            order, names = self._orders[0]
            batch: list[tuple[str, Remote]] = []
            for name in names:
                if order.handle._cancelled:
                    break
                try:
                    found = [(name, order.locate(name))]
                    if is_pattern(found[0][1], name):
                        batch = self._announce(order, batch)
                        paths = await in_thread(matching_files, found[0][1], name)
                        found = [(path, order.locate(path)) for path in paths] or found
                except Exception as error:
                    order.handle._settle(name, error)
                    continue
                order.handle._total += len(found) - 1
                for pair in found:
                    batch.append(pair)
                    if len(batch) == (_BATCH if self._running else _FIRST_BATCH):
                        batch = self._announce(order, batch)
                        await asyncio.sleep(_BREATH)
            self._announce(order, batch)
            await asyncio.sleep(0)
            self._orders.popleft()

    def _announce(self, order: _Order, batch: list[tuple[str, Remote]]) -> list[Any]:
        if not batch or order.handle._cancelled:
            return []
        ranks = range(self._next_rank, self._next_rank + len(batch))
        self._next_rank = ranks.stop
        order.ranks.append(ranks)
        jobs = [_Job(order, *pair, rank) for pair, rank in zip(batch, ranks, strict=True)]
        try:
            with self._store.index.transaction() as db:
                self._store.owner.appear()
                ranked = [(job.rank, job.remote.key) for job in jobs]
                prefetch_requests.announce(db, self._store.owner.id, ranked, order.asked)
        except StoreUnavailableError as problem:
            self._store.warn(problem)
            for job in jobs:
                order.handle._settle(job.name, _not_cached(problem))
        else:
            self._queue += jobs
            self._start_more()
        return []

    def _start_more(self) -> None:
        while self._queue:
            share = background_share(self._queue[0].remote.settings.connections)
            if len(self._running) >= min(share, _FIRST_FILES + 2 * self._arrived):
                return
            job = self._queue.popleft()
            self._admission.join(job.rank)
            task = asyncio.create_task(self._run(job))
            self._running[task] = job
            task.add_done_callback(self._ended)
        if not self._running:
            self._arrived, self._copied, self._admission.tight = 0, 0, False

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._admission.leave(self._running.pop(task).rank)
        self._arrived += 1
        self._start_more()

    def _cancel(self, handle: Prefetch, ranks: list[range]) -> None:
        if handle.progress().done < handle.progress().total:
            self._queue = deque(job for job in self._queue if job.order.handle is not handle)
            for task, job in self._running.items():
                if job.order.handle is handle:
                    task.cancel()
        self._withdraw([rank for batch in ranks for rank in batch])
        ranks.clear()

    def _withdraw(self, ranks: list[int]) -> None:
        with suppress(StoreUnavailableError), self._store.index.transaction() as db:
            prefetch_requests.withdraw(db, self._store.owner.id, ranks)

    async def _run(self, job: _Job) -> None:
        handle = job.order.handle
        try:
            for restarts_left in reversed(range(_RESTARTS)):
                try:
                    await self._copy(job)
                    break
                except (ObjectChangedError, CorruptEntryError):
                    freshness.invalidate(job.remote.key)
                    if not restarts_left:
                        raise
        except (CacheFullError, _Overtaken):
            pass  # A reader has been there first, and it is not worth any room.
        except Exception as error:
            self._withdraw([job.rank])
            if isinstance(error, FileNotFoundError | IsADirectoryError) and (
                paths := await in_thread(files_below, job.remote)
            ):
                handle._total += len(paths) - 1
                return self._accept(job.order, paths)
            if isinstance(error, StoreUnavailableError):
                self._store.warn(error)
                error = _not_cached(error)
            return handle._settle(job.name, error)
        handle._settle(job.name)

    async def _copy(self, job: _Job) -> None:
        room = job.remote.settings.room._replace(want=(self._store.owner.id, job.rank))
        remote = job.remote._replace(settings=job.remote.settings._replace(room=room))
        if self._admission.tight and not self._admission.still_wanted(job.rank):
            return
        admit = partial(self._admission.admit, job.rank, room)
        with closing(await self._find(job, remote, admit)) as found:
            if not (copy := found.copy):
                raise found.problem or CorruptEntryError
            blocks = 0, blocks_in(found.size)
            if found.fetched:
                self._count(job, min(found.size, copy.states(*blocks).count(PRESENT) * BLOCK))
            if copy.entry.state == COMPLETE:
                if not found.fetched:
                    self._store.reserve(copy, *blocks, room)
                return
            room.check_fits(found.size)
            try:
                with self._engine.copier(copy.entry) as copier:
                    await admit(found.size, partial(self._reserve, copier.copy))
                    self._admission.leave(job.rank)
                    priority, count = (PREFETCH, job.rank), partial(self._count, job)
                    self._filling += 1
                    try:
                        await copier.fill(
                            remote, blocks, priority, partial(self._pace, remote), count
                        )
                    finally:
                        self._filling -= 1
                    copier.finish_if_full(remote)
            except CorruptEntryError:
                if not copy.has(0, found.size):  # Another process may have completed it.
                    raise

    async def _find(self, job: _Job, remote: Remote, admit: Any) -> Found:
        source, since = remote.source, job.order.asked
        # What cannot be paused in mid-body is asked for only when it seems to have room.
        cautious = self._admission.tight and source.all_or_nothing
        size = source.typical_size
        while True:
            if cautious:
                if copy := freshness.trusted_copy(remote, since):
                    return Found.of(copy)
                await admit(size, partial(self._clear_room, size))
            try:
                return await self._engine.find(remote, since, (PREFETCH, job.rank), admit)
            except CacheFullError:
                # Its length may be unknown, so each failure doubles the guess.
                size = max(source.typical_size, 2 * size if cautious else 1)
                size = min(size, remote.settings.room.max_size or size)
                self._admission.tight = cautious = True

    def _clear_room(self, size: int, room: SpaceBudget) -> None:
        if not room.want:
            raise _Overtaken
        self._store.clear_room(size, room)

    def _reserve(self, copy: Copy, room: SpaceBudget) -> None:
        if not room.want:
            raise _Overtaken
        self._store.reserve(copy, 0, blocks_in(copy.entry.size), room)

    def _count(self, job: _Job, size: int) -> None:
        job.order.handle._bytes += size
        self._copied += size

    def _pace(self, remote: Remote) -> Pace:
        # Few and short requests at first, so that the files which a reader is already waiting for
        # have the link and the processor to themselves. Each arrival opens it up.
        connections = _FIRST_CONNECTIONS + self._arrived + self._copied // LONGEST_RUN
        run_size = min(max(self._copied // 128, SHORTEST_RUN), LONGEST_RUN)
        return min(connections, remote.settings.connections), run_size


class _Overtaken(Exception):
    """The object was read while it waited for room."""


def _not_cached(problem: StoreUnavailableError) -> OSError:
    return OSError(f"It was not cached: {problem}.")


_planners: dict[tuple[int, str], Planner] = {}


def planner_for(store: Store) -> Planner:
    name = os.getpid(), store.directory
    return _planners.get(name) or _planners.setdefault(name, Planner(store))
