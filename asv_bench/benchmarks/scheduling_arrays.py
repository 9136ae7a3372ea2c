"""Arrays of 8 MB chunks on worker processes, with Dask's default optimisation.

The data is real and crosses between processes; the filter's durations are emulated. "Fused" lets
Dask join the producer and the filter into one task. In "shared" a second consumer keeps them
apart, so that chunks must move and producers could run ahead.
"""

import logging
import time

import dask
import dask.array as da
import numpy as np
from distributed import Client, Nanny, Scheduler, SchedulerPlugin, SpecCluster

import dask_hybrid as dh

from .emulated import LOOPBACK, SETTINGS, pool
from .figures import main, tracked
from .scale import QUICK

CHUNKS, CPUS = (8, 1) if QUICK else (120, 4)
SECONDS = {"cpu": 0.6, "gpu": 0.04}
SHAPES = ("fused", "shared")


def smooth(chunk):
    time.sleep(SECONDS[pool()])
    return chunk + 1


class Peak(SchedulerPlugin):
    """The most bytes that workers held at once, copies included."""

    name = "peak"
    nbytes = 0

    def __init__(self, scheduler):
        self.workers = scheduler.workers

    def transition(self, *args, **kwargs):
        self.nbytes = max(self.nbytes, sum(worker.nbytes for worker in self.workers.values()))


def run(client, function, shape, **options):
    x = da.random.default_rng().random((CHUNKS, 10**6), chunks=(1, -1))
    y = x.map_blocks(function, meta=np.empty((0, 0)))
    gap = y.mean() - (0.5 if shape == "fused" else x.mean())
    scheduler = client.cluster.scheduler
    peak = scheduler.plugins["peak"] = Peak(scheduler)
    start = time.perf_counter()
    assert abs(client.compute(gap, **options).result() - 1) < 1e-3
    return time.perf_counter() - start, peak.nbytes


def arrays():
    logging.disable(logging.WARNING)
    common = {"nthreads": 1, "host": "127.0.0.1", "silence_logs": logging.ERROR}
    workers = {
        i: {"cls": Nanny, "options": common | {"resources": {resource: 1}}}
        for i, resource in enumerate(["CPU"] * CPUS + ["GPU"])
    }
    figures = {}
    with (
        dask.config.set(SETTINGS),
        SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK}) as cluster,
        Client(cluster) as client,
    ):
        client.run(smooth_is_importable)
        stock = {shape: run(client, smooth, shape) for shape in SHAPES}
        pinned = {shape: run(client, smooth, shape, resources={"GPU": 1}) for shape in SHAPES}
        client.register_plugin(dh.HybridScheduler())
        for shape in SHAPES:
            for start in ("cold", "warm"):
                seconds, peak = run(client, dh.hybrid(smooth), shape)
                figures[f"{shape}, {start}: time over stock"] = seconds / stock[shape][0]
                figures[f"{shape}, {start}: time over pinned"] = seconds / pinned[shape][0]
        figures["shared: peak memory over stock"] = peak / stock["shared"][1]
    return figures


def smooth_is_importable():
    """Running this on the workers keeps imports out of the first timing."""
    return dh.hybrid(smooth).__name__, da.ones(1).sum().compute(scheduler="sync")


NAMES = [
    f"{shape}, {start}: time over {rival}"
    for shape in SHAPES
    for start in ("cold", "warm")
    for rival in ("stock", "pinned")
]
Arrays = tracked(arrays, [*NAMES, "shared: peak memory over stock"])

if __name__ == "__main__":
    main(Arrays)
