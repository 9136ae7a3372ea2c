"""The fuse pass against Dask's own handling, on distributed clusters. Planning is timed."""

import asyncio
import logging
import statistics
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

from .scale import QUICK

REPEATS = 1 if QUICK else 3
FUSE_ALONE = {"reorder": False, "cache": False}
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

CHAINS, LINKS = 30 if QUICK else 600, 10

CHUNKS, CHUNK_LENGTH = 4 if QUICK else 96, 1_000_000  # 8 MB
CPUS, GPUS, LINK = 8, 1, 12e9
READ, HOST_STEP, ON_CPU, ON_GPU = 0.1, 0.1, 0.4, 0.01  # seconds a chunk


def increment(x):
    return x + 1


def seconds_for_chains(optimize):
    ends = list(range(CHAINS))
    for _ in range(LINKS):
        ends = [dask.delayed(increment)(end) for end in ends]
    with tempfile.TemporaryDirectory() as folder, dask.config.set({"hybrid.directory": folder}):
        start = time.perf_counter()
        results = dask.compute(*optimize(*ends))
        seconds = time.perf_counter() - start
    assert results == tuple(range(LINKS, LINKS + CHAINS))
    return seconds


def unchanged(*collections):
    return collections


def chains():
    policies = {"all": dh.optimize, "alone": partial(dh.optimize, **FUSE_ALONE)}
    ratios = {name: [] for name in policies}
    with Client(n_workers=2, threads_per_worker=1, **LOCAL) as client:
        client.run(increment, 0)  # the imports of this module are not timed
        for _ in range(REPEATS):
            stock = seconds_for_chains(unchanged)
            for name, optimize in policies.items():
                ratios[name].append(stock / seconds_for_chains(optimize))
    return {name: statistics.median(each) for name, each in ratios.items()}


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


def devices():
    ratios = []
    for _ in range(REPEATS):
        plain, uploads_before = asyncio.run(seconds_on_devices(unchanged))
        fused, uploads = asyncio.run(seconds_on_devices(partial(dh.optimize, **FUSE_ALONE)))
        ratios.append(plain / fused)
    return {"speedup": statistics.median(ratios), "uploads": uploads, "before": uploads_before}


class DelayedChains:
    """600 chains of ten tiny steps, on two worker processes. Target: at least 3."""

    unit, timeout = "times stock Dask", 300

    def setup_cache(self):
        return chains()

    def track_all_passes(self, figures):
        return figures["all"]

    def track_fuse_alone(self, figures):
        return figures["alone"]


class EmulatedDevices:
    """Read, three GPU-friendly steps and a host step. Targets: at least 1.5, and one upload."""

    timeout = 300

    def setup_cache(self):
        return devices()

    def track_speedup(self, figures):
        return figures["speedup"]

    track_speedup.unit = "times the plugin alone (emulated)"

    def track_uploads(self, figures):
        return figures["uploads"]

    track_uploads.unit = "uploads a chunk (emulated)"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    figures = chains()
    print(f"delayed chains: {figures['all']:.1f}x stock Dask; fuse alone {figures['alone']:.1f}x")
    figures = devices()
    print(
        f"emulated devices: {figures['speedup']:.2f}x the plugin alone; "
        f"{figures['uploads']:.2f} uploads a chunk, against {figures['before']:.2f}"
    )
