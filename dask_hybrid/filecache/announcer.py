"""Announcing each job's files on a cluster that lacks the hybrid plugin. `jobs` installs it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Worker
from distributed.protocol.pickle import dumps, loads
from distributed.scheduler import TaskState

from dask_hybrid.core.graph.files import Read, first_reads, is_data
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.prefetch import Extent, Prefetch, announce

logger = logging.getLogger(__name__)

_INTRODUCTION = 2.0  # seconds to wait for new workers, after which a job is announced without them


@dataclass(eq=False)
class _Job:
    reads: dict[Any, list[Read]]  # by key, of its unfinished readers
    paths: set[str]
    id: int = field(default_factory=freshness.new_job)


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
        self._jobs: set[_Job] = set()
        self._readers: dict[Key, _Job] = {}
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

        def lookup(key: Any) -> Any:
            return getattr(scheduler.tasks.get(key), "run_spec", None)

        try:
            found = first_reads((ts.key for ts in first), (ts.key for ts in later), lookup)
        except Exception as error:  # It is only a forecast.
            return logger.debug("Not announcing a job: %r", error)
        reads = {key: each for key, each in found.items() if each and key not in self._readers}
        if not (paths := {read.path for each in reads.values() for read in each}):
            return
        for other in [other for other in self._jobs if not paths.isdisjoint(other.paths)]:
            self._end(other)  # This job must not be given that one's older checks.
        self._jobs.add(job := _Job(reads, paths))
        self._readers |= dict.fromkeys(reads, job)
        self._beginning.add(task := asyncio.create_task(self._begin(job)))
        task.add_done_callback(self._beginning.discard)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish in ("memory", "erred", "released", "forgotten") and key in self._readers:
            job = self._readers.pop(key)
            del job.reads[key]
            if not job.reads:
                self._end(job)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._listening.discard(worker)
        self._introductions.pop(worker, None)

    def _end(self, job: _Job) -> None:
        self._jobs.remove(job)
        for key in job.reads:
            self._readers.pop(key, None)
        for address in self._listening:
            self._scheduler.worker_send(address, {"op": self.name, "job": job.id})

    async def _begin(self, job: _Job) -> None:
        scheduler = self._scheduler
        if new := scheduler.workers.keys() - self._introductions.keys():
            self._introductions |= {
                each: asyncio.create_task(self._introduce(each)) for each in new
            }
            await asyncio.wait(self._introductions.values(), timeout=_INTRODUCTION)
        # A task that nothing wants may stay as it is, and would keep the job from ending.
        for key in list(job.reads):
            state = getattr(scheduler.tasks.get(key), "state", None)
            if state not in ("waiting", "queued", "processing") and self._readers.get(key) is job:
                self.transition(key, "", "released")
        if job not in self._jobs:
            return
        checkers = {scheduler.workers[address].host: address for address in sorted(self._listening)}
        # Among several hosts, a file is of use only to the one that will get its task.
        extent = Extent.START if len(checkers) == 1 else Extent.STORED
        order = dumps(([read for each in job.reads.values() for read in each], extent))
        for address in self._listening:
            share = order if address in checkers.values() else b""
            scheduler.worker_send(address, {"op": self.name, "job": job.id, "order": share})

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
            freshness.end(job)
            return jobs.pop(job, ExitStack()).close()
        stack = jobs[job] = ExitStack()
        stack.enter_context(freshness.running(job))
        if order:
            stack.callback(loop.run_in_executor(None, check, job, order).add_done_callback, cancel)

    dask_worker.stream_handlers[JobAnnouncer.name] = follow
