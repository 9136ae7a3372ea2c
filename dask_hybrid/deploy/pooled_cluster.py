"""The base class of `HybridCluster`: a `SpecCluster` that scales each pool on its own.

A pool is counted in units. A unit is a worker process on this machine, or a batch job.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Coroutine, Mapping
from dataclasses import dataclass
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

import dask.config
from dask.utils import parse_timedelta
from distributed import SchedulerPlugin, SpecCluster
from distributed.core import Status
from distributed.deploy.cluster import Cluster
from distributed.utils import NoOpAwaitable

from dask_hybrid.core.config import whole_number
from dask_hybrid.core.display import render
from dask_hybrid.deploy.jobs import JobPool
from dask_hybrid.deploy.options import parse_size
from dask_hybrid.deploy.pools import LocalPool, too_few_gpus
from dask_hybrid.deploy.retirement import POLL, TOPIC, retire
from dask_hybrid.scheduler.workers import GpuProvisioner

if TYPE_CHECKING:
    from distributed.scheduler import WorkerState

logger = logging.getLogger(__name__)

Pool = LocalPool | JobPool
# A surplus unit begins to leave once those that scale() added have started.
State = Literal["wanted", "surplus", "leaving"]

_CLOSING = 5.0  # seconds for the workers of batch jobs to close, before the jobs are cancelled


@dataclass
class Unit:
    pool: str
    device_index: int  # the lowest that was free in its pool; on one machine it chooses the GPU
    state: State = "wanted"


def unit_load(workers: list[WorkerState]) -> tuple[bool, int, int]:
    """Sorts units by what removing them would cost: those that are still queued come first."""
    tasks = sum(len(worker.processing) for worker in workers)
    return bool(workers), tasks, sum(worker.nbytes for worker in workers)


class PooledCluster(SpecCluster):
    """A job called ``gpu-job-0`` has workers such as ``gpu-job-0-gpu-0`` and ``gpu-job-0-cpu-1``.

    A unit that is leaving stays in `worker_spec`, but is no longer among its pool's `units`.
    """

    _supports_scaling = True

    def __init__(self, pools: Mapping[str, Pool], **options: Any) -> None:
        self.pools = dict(pools)
        self.has_jobs = any(isinstance(pool, JobPool) for pool in pools.values())  # then all are
        self.failed_at: dict[str, float] = {}  # when a unit of each pool last failed to start
        self._failure: Exception | None = None  # the latest of those, since `scale`
        self._units: dict[str, Unit] = {}
        self._correcting = asyncio.Lock()
        self._background_tasks: set[asyncio.Future[None]] = set()
        self._numbers: dict[str, count[int]] = defaultdict(count)
        self.worker_spec = {}
        for name, pool in pools.items():
            for _ in range(pool.count):
                self._add(name)
        scheduler = options["scheduler"]["options"]
        scheduler["plugins"] = [*scheduler.get("plugins", ()), _JobEventsPlugin(self)]
        super().__init__(workers=self.worker_spec, **options)

    def scale(  # type: ignore[override]
        self,
        n: int | None = None,
        memory: str | int | None = None,
        cores: int | None = None,
        *,
        cpu: int | None = None,
        gpu: int | None = None,
    ) -> Any:
        """Set the size of each pool: in jobs on a batch system, otherwise in worker processes.

        A pool that is not named keeps its size. Workers that leave hand their results over first.
        A synchronous cluster waits until new batch jobs are submitted, and raises a refusal.

        Parameters
        ----------
        cpu, gpu : int, optional
        n : int, optional
            The size of both pools together. The CPU pool takes the change, as far as it can.
        memory, cores : optional
            What the CPU pool should have at least.

        Examples
        --------
        >>> cluster.scale(cpu=4, gpu=1)
        """
        submits, self._failure = False, None
        if self.status in (Status.closing, Status.closed):
            self._drop(*self.worker_spec)
        else:
            for pool, wanted in self._sizes(n, memory, cores, cpu, gpu).items():
                submits |= self.has_jobs and wanted > len(self.units(pool))
                self.resize(pool, wanted)
        try:
            if submits and not self.asynchronous:  # Or the program would wait for a refused job.
                self.sync(self._submit)
        finally:
            self.loop.add_callback(self._correct_state)  # type: ignore[union-attr]
        return NoOpAwaitable() if self.asynchronous else None

    scale_up = scale  # type: ignore[assignment]

    async def _submit(self) -> None:
        # Ctrl-C must not lose the ids of jobs that are being submitted.
        await asyncio.shield(self._start_and_stop())
        if self._failure:  # A correction in the background came first.
            raise self._failure

    def _sizes(self, n: Any, memory: Any, cores: Any, cpu: Any, gpu: Any) -> dict[str, int]:
        given = {"cpu": cpu, "gpu": gpu}
        sizes = {
            pool: whole_number(value, pool) for pool, value in given.items() if value is not None
        }
        main = self.pools.get("cpu") or self.pools["gpu"]
        if any(value is not None for value in (n, memory, cores)) == bool(sizes):
            raise TypeError("scale() takes the pools' sizes, cpu= and gpu=, or else a total.")
        if not sizes:
            total = whole_number(n or 0, "n")
            if n is not None and main.name == "cpu" and "gpu" in self.pools:
                sizes["gpu"] = min(len(self.units("gpu")), total)
            sizes[main.name] = max(
                total - sizes.get("gpu", 0),
                math.ceil(whole_number(cores or 0, "cores") / sum(main.slots.values())),
                math.ceil(parse_size("memory", memory or 0) / (main.memory or math.inf)),
            )
        for pool, wanted in sizes.items():
            self.check_size(pool, wanted)
        return {pool: wanted for pool, wanted in sizes.items() if pool in self.pools}

    def check_size(self, pool: str, wanted: int) -> None:
        if wanted and pool not in self.pools:
            raise ValueError(f"This cluster has no {pool.upper()} jobs. Describe one with {pool}=.")
        if wanted and wanted > self.pools[pool].limit:
            raise too_few_gpus(wanted, self.pools[pool].limit)

    def units(self, pool: str, state: State = "wanted") -> list[str]:
        """The pool's units that are in that state, oldest first."""
        units = list(self._units.items())
        return [name for name, unit in units if (unit.pool, unit.state) == (pool, state)]

    def free_units(self, pool: str) -> float:
        """How many more units fit beside those that the pool has, leaving or not."""
        return self.pools[pool].limit - sum(unit.pool == pool for unit in self._units.values())

    def members(self) -> dict[str, list[WorkerState]]:
        """The connected workers of each unit."""
        found: dict[str, list[WorkerState]] = {name: [] for name in list(self._units)}
        for worker in list(self.scheduler.workers.values()) if self.scheduler else ():
            found.get(self._unit_of(worker.name), []).append(worker)
        return found

    @property
    def observed(self) -> set[str]:
        return {self._unit_of(name) for name in super().observed}

    def _unit_of(self, worker: Any) -> str:
        job = str(worker).rsplit("-", 2)[0]
        return job if job in self._units else worker

    def resize(self, pool: str, wanted: int) -> None:
        """Change the plan; awaiting the cluster carries it out."""
        self._mark(self.units(pool, "surplus"), "wanted")  # none has begun to leave: choose again
        units, members = self.units(pool), self.members()
        for _ in range(wanted - len(units)):
            self._add(pool)
        busiest_first = sorted(units, key=lambda name: unit_load(members[name]), reverse=True)
        self._mark(busiest_first[wanted:], "surplus")

    def _add(self, pool: str) -> None:
        taken = {unit.device_index for unit in list(self._units.values()) if unit.pool == pool}
        if len(taken) >= self.pools[pool].limit:  # it follows one that is leaving
            taken = {self._units[name].device_index for name in self.units(pool)}
        index = next(index for index in count() if index not in taken)
        name = f"{pool}{'-job' if self.has_jobs else ''}-{next(self._numbers[pool])}"
        self._units[name] = Unit(pool, index)
        self.worker_spec[name] = self.pools[pool].spec(index)

    def _mark(self, names: Collection[str], state: State) -> None:
        for unit in filter(None, map(self._units.get, names)):
            unit.state = state

    def _drop(self, *names: str) -> None:
        for name in names:
            self._units.pop(name, None)
            self.worker_spec.pop(name, None)

    async def _correct_state_internal(self) -> None:
        async with self._correcting:
            await self._start_and_stop()
            if surplus := [name for pool in self.pools for name in self.units(pool, "surplus")]:
                self._mark(surplus, "leaving")
                if self.status == Status.running:  # SpecCluster would close them with their results
                    await retire(self.scheduler, self._addresses(surplus))
                self._drop(*surplus)
                await self._start_and_stop()

    async def _start_and_stop(self) -> None:
        try:
            await super()._correct_state_internal()
        except Exception as error:
            self._failure = error
            for name, worker in list(self.workers.items()):
                if worker.status != Status.running and name in self._units:
                    self.failed_at[self._units[name].pool] = monotonic()
                    self._drop(name)
                    await self.workers.pop(name).close()
            raise

    def _addresses(self, units: Collection[str]) -> list[str]:
        return [w.address for name, found in self.members().items() if name in units for w in found]

    async def scale_down(self, workers: Any) -> None:
        """Give back the units of those workers, by name."""
        self._mark([self._unit_of(name) for name in workers], "surplus")
        await self._correct_state()

    def release(self, names: set[str]) -> None:
        """Let those units go once their tasks have finished and their results are elsewhere."""

        async def leave() -> None:
            while addresses := self._addresses(names):
                await retire(self.scheduler, addresses, timeout=math.inf)
                await asyncio.sleep(POLL)
            await self._remove(*names)

        self._mark(names, "leaving")
        self._run_in_background(leave())

    def _replace(self, name: str) -> None:
        """Ask for a job's successor. The job itself stays until its workers have gone."""
        unit = self._units.get(name)
        if unit and unit.state == "wanted" and self.status == Status.running:
            logger.info("Submitting a job to replace %s", name)
            unit.state = "leaving"
            self._add(unit.pool)
            self.loop.add_callback(self._correct_state)  # type: ignore[union-attr]

    def _update_worker_status(self, op: str, msg: Any) -> None:
        if op == "remove":
            name = self._unit_of(self.scheduler_info["workers"][msg]["name"])
            if unit := self._units.get(name):
                self._run_in_background(self._watch_lost(name, unit))
        Cluster._update_worker_status(self, op, msg)

    async def _watch_lost(self, name: str, unit: Unit) -> None:
        if unit.state == "wanted":  # its nanny may be restarting it
            timeout = dask.config.get("distributed.deploy.lost-worker-timeout")
            await asyncio.sleep(parse_timedelta(timeout))
        if name not in self._units or self._addresses({name}):
            return
        if self.has_jobs:
            self._replace(name)
        elif getattr(self.workers.get(name), "status", None) == Status.running:
            return
        await self._remove(name)

    async def _remove(self, *names: str) -> None:
        self._drop(*names)
        await self._correct_state()

    def _run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    async def _close(self) -> None:
        # A job that is cancelled would first hand its results over, to a scheduler that is closing.
        jobs = set(self._units if self.has_jobs else ())
        for address in self._addresses(jobs):
            self.scheduler.close_worker(address)
        deadline = monotonic() + _CLOSING
        while self._addresses(jobs) and monotonic() < deadline:
            await asyncio.sleep(0.01)
        for task in self._background_tasks:
            task.cancel()
        await super()._close()

    def _scaling_status(self) -> str:
        units = {pool: len(self.units(pool)) for pool in self.pools}
        return render("scaling_status.html", dask_status=super()._scaling_status(), units=units)


class _JobEventsPlugin(SchedulerPlugin, GpuProvisioner):
    """Replaces a job that says its time is nearly up, and tells which workers are to come."""

    name = TOPIC

    def __init__(self, cluster: PooledCluster) -> None:
        self.cluster = cluster

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == TOPIC:
            self.cluster._replace(msg["job"])

    def expects_cpu(self) -> bool:
        return self._expects("cpu")

    def expects_gpu(self) -> bool:
        return self._expects("gpu")

    def _expects(self, pool: str) -> bool:
        """Whether a worker of that pool is on its way, or would be sent for."""
        adaptive, members = self.cluster._adaptive, self.cluster.members()
        if adaptive and adaptive.state != "stopped" and adaptive.ranges.get(pool, (0, 0))[1]:
            return True
        return any(not members[name] for name in self.cluster.units(pool))
