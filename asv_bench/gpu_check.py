"""Run real kernels on this machine's CPUs alone, its GPU alone and both, and compare the values.

`make gpu-check` runs this after the tests that need a GPU. It uses no network.
"""

import argparse
import math
import sys
import time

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
from dask.system import CPU_COUNT
from dask.utils import format_bytes

import dask_hybrid as dh
from dask_hybrid.deploy.node.machine import find_gpus
from dask_hybrid.display.formatting import duration, ratio, table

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


def measure(style, cpu, gpus, small):
    """Each program's seconds and checksum in its second run, and the devices of the plugin."""
    results = {}
    with connected(style, cpu, gpus) as client:
        for program, job in jobs(small).items():
            for _ in range(2):  # the first compiles kernels, and lets the plugin learn
                while any(client.has_what().values()):
                    time.sleep(0.02)
                start = time.perf_counter()
                checksum = program(job, style)
                results[program] = time.perf_counter() - start, checksum
        return results, dh.status(client).to_dict() if isinstance(style, Hybrid) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="tiny arrays: checks values only")
    small = parser.parse_args().small
    if not find_gpus():
        sys.exit("This machine has no visible GPU. `dask-hybrid doctor` says why.")
    cores = 1 if small else min(max(CPU_COUNT - 1, 1), MOST_CORES)
    processes = math.ceil(cores / 4)
    cpu = {"n_workers": processes, "threads_per_worker": cores // processes}
    both, status = measure(Hybrid(), cpu, 1, small)
    if status["emulated"] or not status["pools"]["gpu"]["tasks"]:
        sys.exit(f"No task ran on a real GPU. {' '.join(status['problems'].values())}")
    on_cpus, _ = measure(Plain(), cpu, 0, small)
    on_gpu, _ = measure(ByHand(), 0, 1, small)

    rows = []
    for program in both:
        times, checksums = zip(*(way[program] for way in (on_cpus, on_gpu, both)), strict=True)
        agree = np.allclose(checksums, checksums[0], rtol=TOLERANCE, atol=0)
        verdict = "agree" if agree else f"DIFFER: {checksums}"
        rows.append([program.__name__, *map(duration, times), ratio(times[2] / times[1]), verdict])
    cpu_pool, gpu_pool = status["pools"]["cpu"], status["pools"]["gpu"]
    memory = format_bytes(psutil.virtual_memory().total)
    print(f"\n{gpu_pool['devices'][0]}; {cpu_pool['slots']} of {cpu_pool['devices'][0]}; {memory}")
    print(table(["Program", "CPUs alone", "GPU alone", "Both", "Both / GPU", "Values"], rows))
    sys.exit(any(row[-1] != "agree" for row in rows))


if __name__ == "__main__":
    main()
