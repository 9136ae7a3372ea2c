"""Run real kernels on this machine's CPUs alone, its GPU alone and both, and compare the values.

`make gpu-check` runs this after the tests that need a GPU. It uses no network.
"""

import argparse
import math
import sys
import tempfile
import time
from functools import partial

import numpy as np
import psutil
from benchmarks.array_programs import (
    ByHand,
    Hybrid,
    Job,
    Plain,
    connected,
    iterate,
    stencil,
    stream,
)
from benchmarks.unmodified_programs import PROGRAMS
from dask.system import CPU_COUNT
from dask.utils import format_bytes

import dask_hybrid as dh
from dask_hybrid.core.display import duration, ratio, table
from dask_hybrid.deploy.machine import find_gpus

TOLERANCE = 1e-4  # float32, summed in another order
MOST_CORES = 32


def reader(shape):
    def read(block_id):
        return np.random.default_rng(block_id[0]).random(shape, "float32")

    return read


def distances(chunk, number):
    return np.sqrt((chunk - number / 10) ** 2 + 1).mean(keepdims=True)


def tone_map(chunk, number):
    for _ in range(8):
        chunk = np.tanh(np.log1p(chunk) + number / 4)
    return chunk


def blur(chunk, number):
    result = chunk.copy()
    result[1:-1] = (chunk[:-2] + chunk[1:-1] + chunk[2:]) / 3
    return np.sin(result) + number / 10


def jobs(small):
    """At full size, the largest holds 2 GiB."""
    shape, chunks = ((64, 256), 4) if small else ((2048, 4096), 64)
    read = reader(shape)
    return {
        iterate: Job(read, distances, shape, chunks, rounds=2 if small else 20),
        stream: Job(read, tone_map, shape, chunks),
        stencil: Job(read, blur, shape, chunks // 2, rounds=2 if small else 8),
    }


def second_run(program, client=None):
    """Its seconds and its checksum. The first compiles kernels, and lets the plugin learn."""
    for _ in range(2):
        while client and any(client.has_what().values()):
            time.sleep(0.02)
        start = time.perf_counter()
        checksum = program()
    return time.perf_counter() - start, checksum


def measure(style, cpu, gpus, small, stores):
    """Each program's `second_run`, and the plugin's status if there is one."""
    with connected(style, cpu, gpus) as client:
        results = {
            program.__name__: second_run(partial(program, job, style), client)
            for program, job in jobs(small).items()
        }
        status = dh.status(client).to_dict() if isinstance(style, Hybrid) else None
        if status:
            client.unregister_scheduler_plugin("hybrid")
            # Tiny arrays would stay on the host, and so check nothing.
            plain = "gpu" if small else "any"
            client.register_plugin(dh.HybridScheduler(accelerate=True, plain=plain))
        if not isinstance(style, ByHand):
            for name, store in stores.items():
                results[name] = second_run(partial(PROGRAMS[name].with_dask, store), client)
        if status:
            status["acceleration"] = dh.status(client).to_dict()["acceleration"]
    if isinstance(style, ByHand):  # in this process, now that the device is free
        for name, store in stores.items():
            results[name] = second_run(partial(PROGRAMS[name].with_cupy, store))
    return results, status


def written(folder, small):
    """The store of each program that has no hybrid function. At full size it holds about 1 GiB."""
    for name, program in PROGRAMS.items():
        program.write(f"{folder}/{name}", *((64, 2) if small else (4096, 4)))
    return {name: f"{folder}/{name}" for name in PROGRAMS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny arrays: checks values only")
    small = parser.parse_args().small
    if not find_gpus():
        sys.exit("This machine has no visible GPU. `dask-hybrid doctor` says why.")
    cores = 1 if small else min(max(CPU_COUNT - 1, 1), MOST_CORES)
    processes = math.ceil(cores / 4)
    cpu = {"n_workers": processes, "threads_per_worker": cores // processes}
    with tempfile.TemporaryDirectory() as folder:
        stores = written(folder, small)
        both, status = measure(Hybrid(), cpu, 1, small, stores)
        if status["emulated"] or not status["pools"]["gpu"]["tasks"]:
            sys.exit(f"No task ran on a real GPU. {' '.join(status['problems'].values())}")
        on_cpus, _ = measure(Plain(), cpu, 0, small, stores)
        on_gpu, _ = measure(ByHand(), 0, 1, small, stores)

    rows = []
    for program in both:
        times, checksums = zip(*(way[program] for way in (on_cpus, on_gpu, both)), strict=True)
        agree = np.allclose(checksums, checksums[0], rtol=TOLERANCE, atol=0)
        verdict = "agree" if agree else f"DIFFER: {checksums}"
        rows.append([program, *map(duration, times), ratio(times[2] / times[1]), verdict])
    cpu_pool, gpu_pool = status["pools"]["cpu"], status["pools"]["gpu"]
    memory = format_bytes(psutil.virtual_memory().total)
    print(f"\n{gpu_pool['devices'][0]}; {cpu_pool['slots']} of {cpu_pool['devices'][0]}; {memory}")
    print(table(["Program", "CPUs alone", "GPU alone", "Both", "Both / GPU", "Values"], rows))
    share = status["acceleration"]["gpu_share"]
    print(f"With accelerate=True, {share:.0%} of the last two programs' work ran on the GPU.")
    sys.exit(any(row[-1] != "agree" for row in rows))


if __name__ == "__main__":
    main()
