"""Announcing each job's files on a cluster that lacks the hybrid plugin. `jobs` installs it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Worker
from distributed.protocol.pickle import dumps, loads
from distributed.scheduler import TaskState

from dask_hybrid.core.graph.files import first_reads, is_data
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.prefetch import Extent, Prefetch, announce

logger = logging.getLogger(__name__)

_INTRODUCTION = 2.0  # seconds to wait for new workers, after which a job is announced without them


class JobAnnouncer(SchedulerPlugin):
    """Has one worker on each host check a job's files. It leaves every task as it is.

    Workers hear of a job's end by the same channel as of their tasks, so no task that is submitted
    afterwards can spend its vouchers.
    """

    name = "ssdcache"  # also of its messages

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._introductions: dict[str, asyncio.Task[None]] = {}
        self._listening: set[str] = set()  # A worker fails on a message that it does not know.
        self._jobs: dict[Key, tuple[int, set[Any]]] = {}  # by task: its job's unfinished readers
        self._beginning: set[asyncio.Task[None]] = set()

    def update_graph(self, scheduler: Scheduler, *, tasks: Iterable[Any], **_: Any) -> None:
        if "hybrid" in scheduler.plugins:
            return
        first: list[TaskState] = []
        later: list[TaskState] = []
        for ts in map(scheduler.tasks.get, tasks):
            if ts and ts.run_spec and ts.state == "released":
                is_ready = all(is_data(dep.run_spec) or dep.who_has for dep in ts.dependencies)
                (first if is_ready else later).append(ts)
        first.sort(key=lambda ts: ts.priority or ())
        self._beginning.add(task := asyncio.create_task(self._begin(first, later)))
        task.add_done_callback(self._beginning.discard)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish in ("memory", "erred", "released", "forgotten") and key in self._jobs:
            job, unfinished = self._jobs.pop(key)
            unfinished.remove(key)
            for address in () if unfinished else self._listening:
                self._scheduler.worker_send(address, {"op": self.name, "job": job})

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._listening.discard(worker)
        self._introductions.pop(worker, None)

    async def _begin(self, first: list[TaskState], later: list[TaskState]) -> None:
        scheduler = self._scheduler

        def lookup(key: Any) -> Any:
            return getattr(scheduler.tasks.get(key), "run_spec", None)

        if not (reads := first_reads((ts.key for ts in first), (ts.key for ts in later), lookup)):
            return
        if new := scheduler.workers.keys() - self._introductions.keys():
            self._introductions |= {
                each: asyncio.create_task(self._introduce(each)) for each in new
            }
            await asyncio.wait(self._introductions.values(), timeout=_INTRODUCTION)
        unfinished = {
            ts.key
            for ts in first
            if ts.key in reads and ts.key not in self._jobs
            if ts.state in ("waiting", "queued", "processing")
        }
        if not unfinished:
            return
        job = freshness.new_job()
        checkers = {scheduler.workers[address].host: address for address in sorted(self._listening)}
        # Among several hosts, a file is of use only to the one that will get its task.
        extent = Extent.START if len(checkers) == 1 else Extent.STORED
        order = dumps(([read for key in reads if key in unfinished for read in reads[key]], extent))
        self._jobs |= dict.fromkeys(unfinished, (job, unfinished))
        for address in self._listening:
            share = order if address in checkers.values() else b""
            scheduler.worker_send(address, {"op": self.name, "job": job, "order": share})

    async def _introduce(self, address: str) -> None:
        try:
            reply = await self._scheduler.rpc(address).run(function=dumps(_add_handler))
        except Exception as error:
            return logger.debug("Worker %s will check each file by itself: %r", address, error)
        if reply["status"] == "OK" and address in self._scheduler.workers:
            self._listening.add(address)


async def _add_handler(dask_worker: Worker) -> None:
    """Have a worker follow the announcer. An order, even an empty one, begins a job."""
    jobs: dict[int, ExitStack] = {}
    loop = asyncio.get_running_loop()

    def check(job: int, order: bytes) -> list[Prefetch]:
        reads, extent = loads(order)
        return announce(reads, job, extent)

    def cancel(started: asyncio.Future[list[Prefetch]]) -> None:
        for handle in started.result():
            handle.cancel()

    def follow(job: int, order: bytes | None = None) -> None:
        if order is None:
            return jobs.pop(job, ExitStack()).close()
        stack = jobs[job] = ExitStack()
        stack.enter_context(freshness.running(job))
        if order:
            stack.callback(loop.run_in_executor(None, check, job, order).add_done_callback, cancel)

    dask_worker.stream_handlers[JobAnnouncer.name] = follow
