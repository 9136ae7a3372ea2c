"""Programs whose copies matter: one node's cores and GPU, over the GPU alone at its best.

All of it is emulated. The GPU is the stand-in for CuPy, and kernels are waits. A chunk of 2 MiB
stands for one of 128 MiB, and time runs five times slower than on hardware: a chunk takes 94 ms to
upload, and 335 ms to pass between two workers.
"""

import asyncio
import json
import os
import sys
import time
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import dask.config
import numpy as np
from distributed import WorkerPlugin

from simulation import standins
from simulation.standins import cupy_standin

from .array_programs import (
    ByHand,
    Hybrid,
    Job,
    connected,
    evolve,
    iterate,
    iterate_by_streaming,
    stencil,
    stream,
)
from .figures import main, tracked
from .scale import QUICK

SHAPE, CHUNK_BYTES, SLOWDOWN = (512, 1024), 2**21, 320
NETWORK = 2e9 / SLOWDOWN  # bytes a second
CPU_POOL = {"n_workers": 1 if QUICK else 3, "threads_per_worker": 4}


class SlowNetwork(WorkerPlugin):
    def setup(self, worker):
        self.worker, self.get_data = worker, worker.handlers["get_data"]
        worker.handlers["get_data"] = self.delayed

    async def delayed(self, comm, keys, who, **options):
        known = filter(None, map(self.worker.state.tasks.get, keys if who else ()))
        await asyncio.sleep(sum(task.nbytes or 0 for task in known) / NETWORK)
        return await self.get_data(comm, keys=keys, who=who, **options)


def read(block_id):
    time.sleep(0.02)
    return np.full(SHAPE, block_id[0], "float32")


def kernel(cpu, gpu, reduces, chunk, number):
    if isinstance(chunk, cupy_standin.ndarray):
        cupy_standin.launch(gpu, chunk)
    else:
        time.sleep(cpu)
    return (chunk[:1, :1] if reduces else chunk) + number


class Case(NamedTuple):
    program: object
    chunks: int
    rounds: int
    cpu: float  # seconds for a chunk
    gpu: float
    gpus: int = 1
    device_chunks: int = 400  # that fit in a GPU's memory

    def job(self):
        reduces = self.program in (iterate, iterate_by_streaming)
        size = (4, min(self.rounds, 2)) if QUICK else (self.chunks, self.rounds)
        return Job(read, partial(kernel, self.cpu, self.gpu, reduces), SHAPE, *size)


PROGRAMS = {
    "iterate": Case(iterate, 64, 20, cpu=0.25, gpu=0.01),
    "stream": Case(stream, 96, 1, cpu=3.0, gpu=0.06),
    "stencil": Case(stencil, 32, 8, cpu=0.8, gpu=0.02),
}
VARIANTS = {
    "speedup 5": Case(iterate, 32, 8, cpu=0.1, gpu=0.02),
    "speedup 100": Case(iterate, 32, 8, cpu=1.0, gpu=0.01),
    "persisted anew": Case(evolve, 32, 8, cpu=0.25, gpu=0.01),
    "twice the device": Case(iterate_by_streaming, 32, 4, cpu=1.0, gpu=0.01, device_chunks=16),
    "two GPUs": Case(iterate, 64, 8, cpu=0.25, gpu=0.01, gpus=2),
}


def measure(case, style, cpu, runs):
    """The seconds and the checksum of each run, on one cluster."""
    device = {"slowdown": SLOWDOWN, "capacity": case.device_chunks * CHUNK_BYTES}
    environment = {"CUDA_VISIBLE_DEVICES": "0,1", "STANDIN_GPU": json.dumps(device)}
    with (
        patch.dict(os.environ, environment),
        patch.object(sys, "path", [str(standins.PATH), *sys.path]),  # workers inherit it
        dask.config.set({"distributed.scheduler.bandwidth": NETWORK}),
        cupy_standin.installed(),
        connected(style, cpu, case.gpus) as client,
    ):
        client.register_plugin(SlowNetwork())
        results = []
        for _ in range(runs):
            while any(client.has_what().values()):
                time.sleep(0.02)
            start = time.perf_counter()
            checksum = case.program(case.job(), style)
            results.append((time.perf_counter() - start, checksum))
        return results


def compare(cases):
    figures = {}
    for name, case in cases.items():
        ((alone, expected),) = measure(case, ByHand(), cpu=0, runs=1)
        figures[f"{name}: GPU alone, seconds"] = alone
        for start, (seconds, checksum) in zip(
            ("cold", "warm"), measure(case, Hybrid(), CPU_POOL, runs=2), strict=True
        ):
            assert checksum == expected, (name, checksum, expected)
            figures[f"{name}: {start}"] = seconds / alone
    return figures


def programs():
    return compare(PROGRAMS)


def variants():
    return compare(VARIANTS)


if QUICK:
    PROGRAMS = {"stencil": PROGRAMS["stencil"]}
    VARIANTS = {"persisted anew": VARIANTS["persisted anew"]}
COLUMNS = ("GPU alone, seconds", "cold", "warm")
Programs = tracked(programs, [f"{n}: {c}" for n in PROGRAMS for c in COLUMNS], "see the figure")
Variants = tracked(variants, [f"{n}: {c}" for n in VARIANTS for c in COLUMNS], "see the figure")

if __name__ == "__main__":
    main(Programs, Variants)
