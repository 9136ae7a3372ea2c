"""What a GPU worker's own Python costs a task, beyond what Dask and the task's arithmetic do.

Chunks are tiny, and the GPU is the stand-in for CuPy with free copies. Each figure is the worker
process's CPU time for a task, less that for the same task on NumPy arrays on that worker.
"""

import logging
import os
import sys
import time
from unittest.mock import patch

import dask.array as da
import dask.config
import numpy as np
from distributed import Client, wait

import dask_hybrid as dh
from simulation import standins

from .array_programs import SETTINGS
from .figures import main, tracked
from .scale import QUICK

TASKS, ROUNDS = (20, 1) if QUICK else (200, 4)


def shift(chunk, number):
    return chunk + number


def on_device(x, kernel, number):
    """The input is on the device, and the result stays there."""
    return x.map_blocks(kernel, number, meta=x._meta)


def there_and_back(x, kernel, number):
    made = da.full(x.shape, float(number), chunks=x.chunks)
    return made.map_blocks(kernel, number, meta=x._meta).map_blocks(np.asarray, meta=x._meta)


def accelerated(x, kernel, number):
    return x + number


def milliseconds(client, program, on_gpu):
    """The least of several rounds, after one that uploads the input."""
    accelerate = on_gpu and program is accelerated
    client.register_plugin(dh.HybridScheduler(plain="gpu", accelerate=accelerate))
    x = da.from_array(np.zeros(8 * TASKS), chunks=8, name=False).persist()
    times = []
    for number in range(ROUNDS + 1):
        result = program(x, dh.hybrid(shift) if on_gpu else shift, number)
        (before,) = client.run(time.process_time).values()
        wait(result := result.persist())
        (after,) = client.run(time.process_time).values()
        times.append(1000 * (after - before) / TASKS)
    client.unregister_scheduler_plugin("hybrid")
    return min(times[1:])


def device_path():
    options = {"plugin": False, "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "0"}),
        patch.object(sys, "path", [str(standins.PATH), *sys.path]),  # workers inherit it
        dask.config.set(SETTINGS),
        dh.HybridCluster(cpu=0, gpu=1, **options) as cluster,
        Client(cluster) as client,
    ):
        return {
            program.__name__: milliseconds(client, program, on_gpu=True)
            - milliseconds(client, program, on_gpu=False)
            for program in PROGRAMS
        }


PROGRAMS = on_device, there_and_back, accelerated
DevicePath = tracked(device_path, [program.__name__ for program in PROGRAMS], "ms (emulated)")

if __name__ == "__main__":
    main(DevicePath)
