"""The fuse pass against Dask's own handling, on distributed clusters. Planning is timed."""

import asyncio
import logging
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial

import dask
import dask.array as da
import numpy as np
from distributed import Client, Scheduler, Worker

import dask_hybrid as dh
from simulation.standins import cupy_standin, device

from .figures import in_new_process, main, tracked
from .scale import QUICK

FUSE_ALONE = {"reorder": False, "cache": False}
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

CHAINS, LINKS = 30 if QUICK else 600, 10

CHUNKS, CHUNK_LENGTH = 4 if QUICK else 96, 1_000_000  # 8 MB
CPUS, GPUS, LINK = 8, 1, 12e9
READ, HOST_STEP, ON_CPU, ON_GPU = 0.1, 0.1, 0.4, 0.01  # seconds a chunk


def increment(x):
    return x + 1


def whole_chain(x):
    for _ in range(LINKS):
        x = increment(x)
    return x


def seconds_for_chains(optimize, links=(increment,) * LINKS):
    ends = list(range(CHAINS))
    for link in links:
        ends = [dask.delayed(link)(end) for end in ends]
    with tempfile.TemporaryDirectory() as folder, dask.config.set({"hybrid.directory": folder}):
        start = time.perf_counter()
        results = dask.compute(*optimize(*ends))
        seconds = time.perf_counter() - start
    assert results == tuple(range(LINKS, LINKS + CHAINS))
    return seconds


def unchanged(*collections):
    return collections


def speedups_of_chains():
    with Client(n_workers=2, threads_per_worker=1, **LOCAL) as client:
        # The imports of this module, and those of Dask's first computation, are not timed.
        client.run(increment, 0)
        dask.compute(*map(dask.delayed(increment), range(8)))
        stock = seconds_for_chains(unchanged)
        policies = dh.optimize, dh.optimize, partial(dh.optimize, **FUSE_ALONE)
        times = [seconds_for_chains(optimize) for optimize in policies]
        times.append(seconds_for_chains(unchanged, [whole_chain]))
        return [stock / seconds for seconds in times]


CHAIN_FIGURES = ["first call", "later call", "later call, fuse alone", "fused by hand"]


def chains():
    """600 chains of ten tiny steps, on two worker processes. Target: at least 3."""
    return dict(zip(CHAIN_FIGURES, in_new_process(speedups_of_chains), strict=True))


def read(block_id=None):
    time.sleep(READ)
    return np.full(CHUNK_LENGTH, float(block_id[0]))


@dh.hybrid
def friendly(x):
    time.sleep(ON_GPU if dh.device() == "cuda" else ON_CPU)
    return x + 1


def host_only(x):
    time.sleep(HOST_STEP)
    return np.asarray(x)[:1].copy()


async def seconds_on_devices(optimize):
    """Seconds, and uploads for each chunk that ran on the GPU."""
    meta = np.empty(0)
    x = da.map_blocks(read, chunks=((CHUNK_LENGTH,) * CHUNKS,), meta=meta)
    for _ in range(3):
        x = x.map_blocks(friendly, meta=meta)
    x = x.map_blocks(host_only, chunks=(1,), meta=meta)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"hybrid.directory": folder, "distributed.worker.profile.enabled": False}
        stack.enter_context(dask.config.set(settings))
        gpu = stack.enter_context(cupy_standin.installed(slowdown=device.PAGEABLE / LINK))
        scheduler = await stack.enter_async_context(Scheduler(dashboard=False, **LOCAL))
        for resources in [{}] * CPUS + [{"GPU": 1}] * GPUS:
            worker = Worker(scheduler.address, nthreads=1, resources=resources, **LOCAL)
            await stack.enter_async_context(worker)
        client = await stack.enter_async_context(Client(scheduler.address, asynchronous=True))
        await client.register_plugin(dh.HybridScheduler())
        start = time.perf_counter()
        result = await client.compute(*optimize(x))
        seconds = time.perf_counter() - start
        totals = scheduler.plugins["hybrid"].manager.policy.journal.totals.values()
        gpu_calls = sum(each.counts["gpu_calls"] for each in totals)
    assert result.tolist() == [n + 3 for n in range(CHUNKS)]
    uploads = sum(size == CHUNK_LENGTH * 8 for size in gpu.uploads)
    return seconds, uploads * 3 / max(gpu_calls, 1)  # a chunk makes three calls


DEVICE_FIGURES = ["times the plugin alone", "uploads a chunk", "uploads a chunk, plugin alone"]


def devices():
    """Read, three GPU-friendly steps and a host step. Targets: at least 1.5, and one upload."""
    plain, uploads_before = asyncio.run(seconds_on_devices(unchanged))
    fused, uploads = asyncio.run(seconds_on_devices(partial(dh.optimize, **FUSE_ALONE)))
    return dict(zip(DEVICE_FIGURES, (plain / fused, uploads, uploads_before), strict=True))


Chains = tracked(chains, CHAIN_FIGURES, "times stock Dask")
Devices = tracked(devices, DEVICE_FIGURES, "ratio (emulated)")

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(Chains, Devices)
