"""`dh.HybridCluster`: turns its arguments into pools. Its base class starts and stops them."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler, Security
from distributed.deploy.cluster import Cluster

from dask_hybrid.core import config
from dask_hybrid.deploy.adaptive import PoolAdaptive, read_ranges
from dask_hybrid.deploy.jobs import JobPool, job_pools
from dask_hybrid.deploy.machine import LOOPBACK, find_machine
from dask_hybrid.deploy.options import PoolOptions
from dask_hybrid.deploy.pooled_cluster import Pool, PooledCluster
from dask_hybrid.deploy.pools import plan_pools
from dask_hybrid.scheduler.plugin import HybridScheduler


class HybridCluster(PooledCluster):
    """A Dask cluster with a CPU pool, a GPU pool, and `HybridScheduler` installed.

    On one machine it starts a worker for each GPU (dask-cuda's, if that is installed) and CPU
    workers on the cores that remain. On a batch system each pool is a dask-jobqueue job.

    Parameters
    ----------
    cpu, gpu : int or mapping, optional
        A number of worker processes, or the pool's options. If neither is given, they are
        ``hybrid.cluster.cpu`` and ``hybrid.cluster.gpu``, or else what the machine has.

        On one machine: ``n_workers``, ``threads_per_worker``, ``memory_limit``, and whatever
        `distributed.Nanny` takes. For GPUs also ``devices``, and dask-cuda's options.

        On a batch system: ``system``, ``jobs`` (to submit at once), ``cache_directory``,
        ``handover``, and whatever that system's dask-jobqueue cluster takes for a job. For GPUs
        also ``gpus`` (in one job), and dask-cuda's options.
    system : str or class, optional
        The batch system of both pools: "slurm", "pbs", "lsf", "sge", "htcondor", "oar", "moab",
        or a dask-jobqueue cluster or job class.
    plugin : HybridScheduler or bool
        The plugin to install. With False, Dask schedules every task itself.
    host, interface : str, optional
        Where the scheduler listens. On one machine the default is loopback.
    dashboard_address : str or None
        On loopback unless it names a host. None turns the dashboard off.
    scheduler_options : mapping, optional
        Further arguments for `distributed.Scheduler`.
    protocol, security, silence_logs, name, asynchronous, loop
        As for `distributed.LocalCluster`.

    Examples
    --------
    >>> cluster = dh.HybridCluster(gpu={"rmm_pool_size": "20 GB"})
    >>> client = cluster.get_client()

    >>> cluster = dh.HybridCluster(
    ...     system="slurm",
    ...     cpu={"cores": 32, "memory": "120 GB"},
    ...     gpu={"cores": 16, "memory": "120 GB", "gpus": 2, "queue": "gpu"},
    ... )
    >>> cluster.adapt(cpu=(0, 10), gpu=(0, 2))
    """

    def __init__(
        self,
        cpu: int | Mapping[str, Any] | None = None,
        gpu: int | Mapping[str, Any] | None = None,
        *,
        system: str | type | None = None,
        plugin: HybridScheduler | bool = True,
        host: str | None = None,
        interface: str | None = None,
        dashboard_address: str | int | None = ":8787",
        scheduler_options: Mapping[str, Any] | None = None,
        protocol: str | None = None,
        security: Security | bool | None = None,
        silence_logs: int | str = logging.WARNING,
        name: str | None = None,
        asynchronous: bool = False,
        loop: Any = None,
    ) -> None:
        config.check()
        if not isinstance(plugin, HybridScheduler | bool):
            raise TypeError(f"plugin is {plugin!r}; it must be a dh.HybridScheduler() or False.")
        security = Security.temporary() if security is True else security or None
        link = _given(protocol=protocol or (security and "tls://"), security=security)
        place = _given(host=host, interface=interface)
        options = dict(scheduler_options or {})
        place |= {key: options.pop(key) for key in ("host", "interface") if options.get(key)}

        cpus, gpus = _pool_options(cpu, gpu)
        pools: Mapping[str, Pool]
        if jobs := job_pools(cpus, gpus, system, link | _given(interface=interface)):
            pools = jobs
            options = next(iter(jobs.values())).scheduler_options(place) | options
        else:
            place = place or {"host": LOOPBACK}
            quiet = {"silence_logs": silence_logs, "dashboard_address": f"{LOOPBACK}:0"}
            shared, emulated = link | place | quiet, config.get("emulate-gpu")
            pools = plan_pools(find_machine(), cpus, gpus, shared, emulated=emulated)

        options = link | place | options
        options |= _dashboard(options.get("dashboard_address", dashboard_address))
        if plugin:
            installed = HybridScheduler() if plugin is True else plugin
            options["plugins"] = [*options.get("plugins", ()), installed]
        super().__init__(
            pools,
            scheduler={"cls": Scheduler, "options": options},
            security=security,
            silence_logs=silence_logs,
            name=name,
            asynchronous=asynchronous,
            loop=loop,
        )

    def adapt(  # type: ignore[override]
        self,
        *,
        cpu: int | tuple[int, float] | None = None,
        gpu: int | tuple[int, float] | None = None,
        minimum: int = 0,
        maximum: float = math.inf,
        **options: Any,
    ) -> PoolAdaptive:
        """Grow the pool that would shorten the work most, and give back what is idle.

        Parameters
        ----------
        cpu, gpu : (minimum, maximum) or maximum, optional
            Counted as for `scale`. If only one is given, the other pool keeps its size.
        minimum, maximum : int, optional
            For both pools together.
        **options
            ``target_duration``, ``interval`` and ``wait_count``, as for `distributed.Adaptive`.

        Examples
        --------
        >>> cluster.adapt(cpu=(1, 10), gpu=(0, 2), target_duration="5 minutes")
        """
        ranges = read_ranges(self, {"cpu": cpu, "gpu": gpu}, minimum, maximum, options)
        options |= {"ranges": ranges, "minimum": minimum, "maximum": maximum}
        return Cluster.adapt(self, PoolAdaptive, **options)  # type: ignore[return-value]

    def job_script(self, pool: str | None = None) -> str:
        """The script that a job of the pool "cpu" or "gpu" runs; by default, both in turn."""
        jobs = {name: found for name, found in self.pools.items() if isinstance(found, JobPool)}
        if not jobs:
            raise ValueError('This cluster submits no jobs. Give it system="slurm" or the like.')
        address = self.scheduler and (self.scheduler.contact_address or self.scheduler.address)
        if pool is None:
            return "\n".join(
                f"# {n.upper()} pool\n{job.script(address)}" for n, job in jobs.items()
            )
        if str(pool).lower() not in jobs:
            raise ValueError(f"pool is {pool!r}; it must be {' or '.join(map(repr, jobs))}.")
        return jobs[pool.lower()].script(address)


def _pool_options(cpu: Any, gpu: Any) -> tuple[PoolOptions, PoolOptions]:
    def read(pool: str, value: Any) -> PoolOptions:
        if cpu is None and gpu is None:
            given = config.get(f"cluster.{pool}")
            return PoolOptions(pool if given is None else f"hybrid.cluster.{pool}", given)
        if value is None:
            return PoolOptions(pool, None)
        return PoolOptions(pool, config.get(f"cluster.{pool}", value, argument=pool))

    return read("cpu", cpu), read("gpu", gpu)


def _dashboard(address: str | int | None) -> dict[str, Any]:
    """Dask would serve ":8787" on every interface, and some routes even with no dashboard."""
    if address is None:
        return {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    port = str(address).removeprefix(":")
    return {
        "dashboard": True,
        "dashboard_address": f"{LOOPBACK}:{port}" if port.isdecimal() else address,
    }


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
