"""Divides one machine between GPU workers and CPU workers.

`HybridCluster` and ``dask-hybrid worker`` both start what `plan_pools` returns.
"""

from __future__ import annotations

import logging
import math
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import dask.config
from distributed import Nanny, Worker

from dask_hybrid.deploy.machine import VISIBLE, Machine
from dask_hybrid.deploy.nannies import cpu_nanny, gpu_nanny
from dask_hybrid.deploy.options import CUDA_OPTIONS, PoolOptions, argument_names

logger = logging.getLogger(__name__)

_SET_BY_US = {"name", "scheduler_ip", "scheduler_port", "scheduler_file", "nanny", "loop"}
_THREADS = "threads_per_worker", "threads", "nthreads"


@dataclass(frozen=True)
class LocalPool:
    """The worker processes of one pool on this machine."""

    name: str
    count: int  # at the start
    threads: tuple[int, ...]  # of each worker; further ones start over
    memory: int  # of each worker; 0 for no limit
    options: dict[str, Any]
    devices: tuple[str, ...] = ()
    limit: float = math.inf

    @property
    def slots(self) -> dict[str, int]:
        """What one more worker adds to each pool."""
        return {self.name: self.threads[-1]}

    @property
    def default_maximum(self) -> float:
        """As many as the machine was divided for."""
        return self.count

    def spec(self, index: int) -> dict[str, Any]:
        """The worker with that index, as `SpecCluster` takes it."""
        options = {
            **self.options,
            "nthreads": self.threads[index % len(self.threads)],
            "memory_limit": self.memory,
        }
        if self.name == "cpu":
            return {"cls": cpu_nanny, "options": options}
        own = self.devices[index] if index < len(self.devices) else str(index)
        devices = own, *self.devices[index + 1 :], *self.devices[:index]
        return {"cls": gpu_nanny, "options": {**options, "devices": devices}}


def plan_pools(
    machine: Machine, cpu: PoolOptions, gpu: PoolOptions, shared: dict[str, Any], *, emulated: bool
) -> dict[str, LocalPool]:
    """A worker for each GPU, with a core to drive it, and CPU workers on the other cores.

    Each process gets an equal part of the memory that no ``memory_limit`` has claimed.
    `shared` holds the nanny's options that a pool need not repeat.
    """
    devices, gpus = _choose_devices(machine, gpu, emulated)
    gpu_threads = gpu.pop_number(*_THREADS, minimum=1) or 1
    threads = cpu_threads(
        max(machine.cores - gpus, 0),
        cpu.pop_number("n_workers", "workers"),
        cpu.pop_number(*_THREADS, minimum=1),
    )
    counts = {"cpu": len(threads), "gpu": gpus}
    limits = {"cpu": cpu.pop_size("memory_limit"), "gpu": gpu.pop_size("memory_limit")}
    memory = _divide_memory(machine.memory, counts, limits)
    _check_remaining(cpu, gpu, needs_cuda=bool(gpus) and not emulated)
    # Workers may start or restart after a `with dask.config.set(...)` has ended.
    settings = {"hybrid": deepcopy(dask.config.get("hybrid", {}))}
    for options in (cpu, gpu):
        options.remaining["config"] = dask.config.merge(settings, options.pop("config") or {})
    return {
        "cpu": LocalPool(
            "cpu", len(threads), threads or (1,), memory["cpu"], shared | cpu.remaining
        ),
        "gpu": LocalPool(
            "gpu",
            gpus,
            (gpu_threads,),
            memory["gpu"],
            shared | gpu.remaining | {"emulated": emulated},
            devices,
            math.inf if emulated else len(devices),
        ),
    }


def cpu_threads(cores: int, workers: int | None, each: int | None) -> tuple[int, ...]:
    """The threads of each CPU worker. Unless both are given, they add up to `cores`."""
    if workers is None and each:
        workers = max(cores // each, min(cores, 1))
    elif workers is None:
        # As Dask does, balance processes against threads on all but small machines.
        workers = cores if cores <= 4 else math.ceil(math.sqrt(cores))
    return tuple(each or max((cores + i) // workers, 1) for i in reversed(range(workers)))


def _choose_devices(
    machine: Machine, gpu: PoolOptions, emulated: bool
) -> tuple[tuple[str, ...], int]:
    count = gpu.pop_number("n_workers", "workers", "gpus")
    devices = machine.gpus
    if (chosen := gpu.pop("devices", VISIBLE)) is not None:
        listed = chosen if isinstance(chosen, list | tuple | range) else str(chosen).split(",")
        devices = tuple(str(device).strip() for device in listed)
        if len(set(devices)) < len(devices) or not (emulated or set(devices) <= {*machine.gpus}):
            raise ValueError(
                f"{gpu.source}.devices is {chosen!r}; it must name each GPU once, out of those "
                f"that are visible here: {', '.join(machine.gpus) or 'none'}."
            )
    elif count is None and not (machine.gpus_are_granted or emulated):
        devices = ()
    if count is None:
        count = max(len(devices), int(emulated))
        if not count and gpu.remaining:
            logger.warning("No GPU is visible, so the options of %s have no effect.", gpu.source)
    if count > len(devices) and not emulated:
        raise too_few_gpus(count, len(devices))
    return devices, count


def too_few_gpus(wanted: int, found: float) -> ValueError:
    return ValueError(
        f"Cannot start {wanted} GPU worker{'s' * (wanted != 1)}, as this process sees "
        f"{found or 'no'} GPU{'s' * (found != 1)}. Check nvidia-smi and {VISIBLE}; to try "
        "without a GPU, set hybrid.emulate-gpu to true."
    )


def _divide_memory(
    total: int, counts: dict[str, int], limits: dict[str, int | None]
) -> dict[str, int]:
    left = total - sum(counts[pool] * (limits[pool] or 0) for pool in counts)
    sharers = sum(counts[pool] for pool in counts if limits[pool] is None)
    if left <= 0 and sharers:
        given = next(pool for pool in limits if limits[pool])
        raise ValueError(
            f"The {given.upper()} workers' memory_limit leaves no memory for the other pool. "
            "Lower it, or give that pool a memory_limit too."
        )
    share = left // sharers if sharers else total // (sum(counts.values()) + 1)
    return {pool: share if limit is None else limit for pool, limit in limits.items()}


def _check_remaining(cpu: PoolOptions, gpu: PoolOptions, needs_cuda: bool) -> None:
    known = argument_names(Nanny, Worker) - _SET_BY_US
    for options, names in ((cpu, known), (gpu, known | CUDA_OPTIONS)):
        is_job = options.remaining.keys() & {"cores", "memory", "queue", "walltime", "jobs"}
        options.reject_unknown(
            names, ' For batch jobs, add system="slurm" or the like.' if is_job else ""
        )
    wanted = sorted(gpu.remaining.keys() & CUDA_OPTIONS)
    if wanted and needs_cuda and not find_spec("dask_cuda"):
        raise ImportError(f"{gpu.source}.{wanted[0]} needs dask-cuda: pip install dask-cuda")
