"""Durations that stay true, on a real scheduler with emulated devices."""

import asyncio
import tempfile
import time

import dask
import numpy as np
from distributed import get_worker

import dask_hybrid as dh
from simulation.workloads import WORKLOADS, Work, Workload, lower_bound, optimum

from .emulated import cluster, graph, pool, timed
from .figures import main, tracked
from .scale import QUICK

SHRINK = 8 if QUICK else 1
world = {"gpu": 1.0}  # how much slower than usual the GPU is


@dh.hybrid
def by_size(x):
    time.sleep(0.08 + x.nbytes * 2e-8 if pool() == "gpu" else 0.06 + x.nbytes * 1e-6)
    return pool()


@dh.hybrid
def drifting(i):
    time.sleep(0.04 * world["gpu"] if pool() == "gpu" else 0.2)
    return pool()


@dh.hybrid
def noisy(i):
    hiccup = pool() == "gpu" and get_worker().state.executed_count in (0, 14) and not QUICK
    time.sleep(1.0 if hiccup else 0.02 if pool() == "gpu" else 0.3)
    return pool()


@dh.hybrid
def unequal(i):
    time.sleep(1.5 if pool() == "cpu" else 0.6 if get_worker().name == 2 else 0.05)


def batch(function, inputs):
    return [dask.delayed(function)(x) for x in inputs]


async def size():
    small, large = np.zeros(1000, "u1"), np.zeros(1_000_000, "u1")
    kinds = Work("small", 240 // SHRINK, 0.061, 0.08), Work("large", 40 // SHRINK, 1.06, 0.1)
    async with cluster(4, 1) as (client, _):
        inputs = await client.scatter([small, large], broadcast=True)
        for _ in range(2):
            tasks = batch(by_size, [inputs[0]] * kinds[0].count + [inputs[1]] * kinds[1].count)
            seconds, pools = await timed(client, tasks)
    few = kinds[0].count
    return {
        "size: share of small inputs on CPUs": pools[:few].count("cpu") / few,
        "size: share of large inputs on the GPU": pools[few:].count("gpu") / kinds[1].count,
        "size: time over the bound": seconds / lower_bound(Workload(4, 1, kinds)),
    }


async def noise():
    async with cluster(4, 1) as (client, _):
        for _ in range(4):
            _, pools = await timed(client, batch(noisy, range(10)))
    return {"noise: share on the GPU after two slow calls": pools.count("gpu") / len(pools)}


async def drift():
    async def iterate():
        await asyncio.sleep(0.11)
        seconds, pools = await timed(client, batch(drifting, range(16)))
        return seconds, pools.count("gpu")

    world["gpu"] = 1.0
    async with cluster(8, 0) as (client, _):
        without = [(await iterate())[0] for _ in range(1 + 8 // SHRINK)][1:]
    async with cluster(8, 1) as (client, _):
        for _ in range(3):
            await iterate()
        world["gpu"] = 20.0
        lost = sum([(await iterate())[1] for _ in range(8 // SHRINK)])
        slowed = [(await iterate())[0] for _ in range(1 if QUICK else 100)]
        world["gpu"] = 1.0
        start = time.perf_counter()
        while (await iterate())[1] < 4 and time.perf_counter() - start < (0 if QUICK else 120):
            pass
        recovery = time.perf_counter() - start
    return {
        "drift: tasks on the GPU before it loses the work": lost,
        "drift: time with probes over a cluster with no GPU": np.mean(slowed) / np.mean(without),
        "drift: seconds until it has won the work back": recovery,
    }


async def devices():
    count = 60 // SHRINK
    async with cluster(2, 2) as (client, _):
        for _ in range(2):
            seconds, _ = await timed(client, batch(unequal, range(count)))
    return {"unequal GPUs: time over the optimum": seconds / optimum(count, [1.5, 1.5, 0.6, 0.05])}


async def history():
    workload, seconds = WORKLOADS["one-gpu"].shrunk(4 * SHRINK), []
    with tempfile.TemporaryDirectory() as home:
        for _ in range(2):
            settings = {"hybrid.history": True, "hybrid.directory": home}
            async with cluster(workload.cpus, workload.gpus, settings=settings) as (client, _):
                seconds.append((await timed(client, graph(workload, "hybrid")))[0])
    return {"history: a second cluster's time over the first's": seconds[1] / seconds[0]}


def learning():
    parts = [asyncio.run(part()) for part in (size, noise, drift, devices, history)]
    return {name: value for part in parts for name, value in part.items()}


Learning = tracked(
    learning,
    [
        "size: share of small inputs on CPUs",
        "size: share of large inputs on the GPU",
        "size: time over the bound",
        "noise: share on the GPU after two slow calls",
        "drift: tasks on the GPU before it loses the work",
        "drift: time with probes over a cluster with no GPU",
        "drift: seconds until it has won the work back",
        "unequal GPUs: time over the optimum",
        "history: a second cluster's time over the first's",
    ],
    unit="see the figure",
)

if __name__ == "__main__":
    main(Learning)
