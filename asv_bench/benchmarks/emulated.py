"""A real scheduler with emulated devices: a task sleeps for its duration in the pool it is in."""

from __future__ import annotations

import logging
import time
from contextlib import AsyncExitStack, asynccontextmanager

import dask
from distributed import Client, Scheduler, Worker, get_worker

import dask_hybrid as dh
from simulation.workloads import Work, Workload

SETTINGS = {
    "hybrid.emulate-gpu": True,
    "hybrid.history": False,
    "distributed.worker.profile.enabled": False,
}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@asynccontextmanager
async def cluster(cpus, gpus, plugin=True, settings=None, **plugin_options):
    """Yields the client and the scheduler. Workers have one thread and share this process."""
    logging.disable(logging.WARNING)
    async with AsyncExitStack() as stack:
        stack.enter_context(dask.config.set(SETTINGS | (settings or {})))
        scheduler = await stack.enter_async_context(Scheduler(dashboard=False, **LOOPBACK))
        for i, resource in enumerate(["CPU"] * cpus + ["GPU"] * gpus):
            options = {"nthreads": 1, "resources": {resource: 1}, "name": i, **LOOPBACK}
            await stack.enter_async_context(Worker(scheduler.address, **options))
        client = await stack.enter_async_context(Client(scheduler.address, asynchronous=True))
        if plugin:
            await client.register_plugin(dh.HybridScheduler(**plugin_options))
        yield client, scheduler


def pool():
    return "gpu" if "GPU" in get_worker().state.total_resources else "cpu"


def sleeper(work: Work):
    """A plain function that takes `work`'s time, and returns the pool that ran it."""

    def function(*inputs):
        time.sleep(getattr(work, pool()))
        return pool()

    function.__name__ = function.__qualname__ = work.name
    return function


def graph(workload: Workload, policy: str) -> list:
    """Delayed calls for a policy: "stock", "pinned" (to the faster pool), "hybrid" or "steps"."""
    outputs = []
    for work in workload.kinds:
        function = dh.hybrid(sleeper(work)) if policy in ("hybrid", "steps") else sleeper(work)
        call = dask.delayed(dh.step(function) if policy == "steps" else function)
        pin = {"resources": {"GPU" if work.gpu < work.cpu else "CPU": 1}}
        with dask.annotate(**pin if policy == "pinned" else {}):
            if workload.chained and outputs:
                outputs = [call(earlier) for earlier in outputs]
            else:
                outputs += [call(i) for i in range(work.count)]
    return outputs


async def timed(client, tasks):
    """Seconds from submitting delayed calls to having their results, and the results."""
    start = time.perf_counter()
    results = await client.gather(client.compute(tasks, optimize_graph=False))
    return time.perf_counter() - start, results
