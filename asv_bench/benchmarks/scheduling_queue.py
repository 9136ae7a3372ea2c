"""Short jobs that arrive behind a long one, on a real scheduler with emulated devices.

A job's slowdown is its turnaround over its time alone. Weighted speedup is the sum of the
inverses, and fairness is the least slowdown over the greatest.
"""

import asyncio
import time
from statistics import mean

from distributed import Client

import dask_hybrid as dh
from simulation.workloads import Work

from .emulated import cluster, sleeper
from .figures import main, tracked
from .scale import QUICK

LONG, SHORT, SHORTS, GAP = (30, 2, 2, 0.2) if QUICK else (240, 6, 10, 0.4)
INFER = dh.hybrid(sleeper(Work("infer", 0, cpu=1.0, gpu=0.05)))
QUEUES = {
    "fifo": {"queue": "fifo"},
    "tqdp": {},
    "shortest first": {"settings": {"hybrid.scheduler.ageing": 1}},
}
MEASURES = ("mean slowdown", "makespan over fifo", "jobs a second", "weighted speedup", "fairness")


async def job(client, tasks, delay=0.0):
    """Seconds that a loop of single submits takes to give its results."""
    await asyncio.sleep(delay)
    start = time.perf_counter()
    await client.gather([client.submit(INFER, pure=False) for _ in range(tasks)])
    return time.perf_counter() - start


async def arrivals(options):
    async with (
        cluster(4, 2, **options) as (client, scheduler),
        Client(scheduler.address, asynchronous=True) as other,
    ):
        await job(client, LONG // 4)
        alone = [await job(client, LONG, 0.2), *[await job(client, SHORT, 0.2)] * SHORTS]
        await asyncio.sleep(0.2)
        start = time.perf_counter()
        shorts = [job(other, SHORT, (i + 1) * GAP) for i in range(SHORTS)]
        turnarounds = await asyncio.gather(job(client, LONG), *shorts)
        makespan = time.perf_counter() - start
    return [shared / own for shared, own in zip(turnarounds, alone, strict=True)], makespan


async def flooded(options, limit):
    """The part of a long job that is done in `limit` seconds of short jobs that fill the GPU."""
    async with (
        cluster(0, 1, **options) as (client, scheduler),
        Client(scheduler.address, asynchronous=True) as other,
    ):
        long, shorts = client.map(INFER, range(12)), []
        deadline = time.perf_counter() + limit
        while time.perf_counter() < deadline and not all(future.done() for future in long):
            shorts += other.map(INFER, range(3), pure=False)
            await asyncio.sleep(0.14)
        return mean(future.done() for future in long)


def queue():
    figures = {}
    for name in ["fifo", "tqdp", "shortest first"]:
        slowdowns, makespan = asyncio.run(arrivals(QUEUES[name]))
        if name == "fifo":
            fifo = makespan
        values = (
            mean(slowdowns),
            makespan / fifo,
            len(slowdowns) / makespan,
            sum(1 / slowdown for slowdown in slowdowns),
            min(slowdowns) / max(slowdowns),
        )
        figures |= {f"{name}: {measure}": v for measure, v in zip(MEASURES, values, strict=True)}
        done = asyncio.run(flooded(QUEUES[name], limit=0.5 if QUICK else 15))
        figures[f"{name}: long job done in a flood"] = done
    return figures


Queue = tracked(
    queue, [f"{q}: {m}" for q in QUEUES for m in (*MEASURES, "long job done in a flood")]
)

if __name__ == "__main__":
    main(Queue)
