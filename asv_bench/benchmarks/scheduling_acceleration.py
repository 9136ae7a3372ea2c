"""``accelerate=True`` on programs that have no hybrid function. The GPU is the stand-in for CuPy.

The stand-in computes with NumPy, so it is as fast as one core, and its copies take as long as on
hardware. `no_gain` measures what that costs. `gain` emulates a faster GPU by slowing the CPUs down.
"""

import json
import os
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from functools import partial
from statistics import median
from unittest.mock import patch

import dask.array as da
import numpy as np
from distributed import WorkerPlugin

import dask_hybrid as dh
from simulation import standins

from .array_programs import Hybrid, connected
from .figures import main, tracked
from .scale import QUICK
from .unmodified_programs import PROGRAMS

SIDE, CHUNKS, PAIRS = (64, 2, 1) if QUICK else (1536, 2, 3)
SPEEDUP, CPU_SLOTS = 20, 12


def noise(side, chunks):
    return da.random.default_rng(0).random((side * chunks, side * chunks), chunks=side)


def cheap():
    x = noise(SIDE, 2 * CHUNKS + 1)
    return float(((x + 1) * x).sum(axis=0).max().compute())


def tiny():
    x = noise(16, 6 * CHUNKS)
    return float((x - x.mean(axis=0)).std().compute())


def matmul():
    x = noise(SIDE // 3, 2 * CHUNKS)
    return float((x @ x.T).mean().compute())


@contextmanager
def programs(cpu):
    """A client of one GPU worker and the pool `cpu`, and the examples on data of their own."""
    environment = {"CUDA_VISIBLE_DEVICES": "0", "STANDIN_GPU": json.dumps({"slowdown": 1})}
    with (
        patch.dict(os.environ, environment),
        patch.object(sys, "path", [str(standins.PATH), *sys.path]),  # workers inherit it
        tempfile.TemporaryDirectory() as folder,
        connected(Hybrid(), cpu, 1) as client,
    ):
        for name, program in PROGRAMS.items():
            program.write(f"{folder}/{name}", SIDE, CHUNKS)
        yield client, {n: partial(p.with_dask, f"{folder}/{n}") for n, p in PROGRAMS.items()}


def timed(client, program, **options):
    """The seconds and the checksum under a new plugin, which knows what the last one learned."""
    with warnings.catch_warnings():  # only a plugin that is replaced hands on its durations
        warnings.filterwarnings("ignore", "Scheduler already contains a plugin")
        client.register_plugin(dh.HybridScheduler(**options))
    while any(client.has_what().values()):
        time.sleep(0.02)
    start = time.perf_counter()
    checksum = program()
    return time.perf_counter() - start, checksum


def warm_up(client, program):
    """Have both pools import what it needs, without learning any speedup; the checksum."""
    timed(client, program, plain="gpu")
    return timed(client, program, plain="cpu")[1]


def no_gain():
    """Time over that with ``accelerate=False``, on one core and a GPU that is no faster."""
    figures = {}
    with programs({"n_workers": 1, "threads_per_worker": 1}) as (client, examples):
        for name, program in {**examples, **OTHERS}.items():
            expected = warm_up(client, program)
            cold, _ = timed(client, program, accelerate=True)
            on, off = [], []
            for _ in range(PAIRS):
                off.append(timed(client, program)[0])
                seconds, checksum = timed(client, program, accelerate=True)
                assert np.isclose(checksum, expected, rtol=1e-4), (name, checksum, expected)
                on.append(seconds)
            figures[f"{name}: cold"] = cold / median(off)
            figures[f"{name}: warm"] = median(on) / median(off)
    return figures


class SlowCPUs(WorkerPlugin):
    """After each task, a CPU worker's thread waits until it has taken `SPEEDUP` times as long."""

    def setup(self, worker):
        if "GPU" not in worker.state.total_resources:
            worker.execute = partial(self.execute, worker, worker.execute)

    @staticmethod
    async def execute(worker, execute, key, **options):
        task = worker.state.tasks[key]
        spec = task.run_spec
        task.run_spec = _Slowly(spec)
        try:
            return await execute(key, **options)
        finally:
            task.run_spec = spec


class _Slowly:
    is_coro = False

    def __init__(self, spec):
        self.spec = spec

    def __call__(self, values):
        started = time.thread_time()
        result = self.spec(values)
        time.sleep((SPEEDUP - 1) * (time.thread_time() - started))
        return result


def gain():
    """Both pools, beside the CPUs alone and the GPU alone, which is ``plain="gpu"``."""
    figures = {}
    with programs({"n_workers": 1, "threads_per_worker": CPU_SLOTS}) as (client, examples):
        examples["matmul"] = matmul
        for program in examples.values():
            warm_up(client, program)
        client.register_plugin(SlowCPUs())
        for name, program in examples.items():
            on_cpus, expected = timed(client, program, plain="cpu")
            cold, _ = timed(client, program, accelerate=True)
            warm, checksum = timed(client, program, accelerate=True)
            assert np.isclose(checksum, expected, rtol=1e-4), (name, checksum, expected)
            on_gpu, _ = timed(client, program, accelerate=True, plain="gpu")
            times = {"CPUs alone": on_cpus, "GPU alone": on_gpu, "cold": cold, "warm": warm}
            figures |= {f"{name}: {way}, seconds": seconds for way, seconds in times.items()}
    return figures


OTHERS = {} if QUICK else {"cheap": cheap, "tiny": tiny, "matmul": matmul}
NoGain = tracked(no_gain, [f"{n}: {c}" for n in (*PROGRAMS, *OTHERS) for c in ("cold", "warm")])
WAYS = ("CPUs alone", "GPU alone", "cold", "warm")
Gain = tracked(gain, [f"{n}: {way}, seconds" for n in (*PROGRAMS, "matmul") for way in WAYS], "s")

if __name__ == "__main__":
    main(NoGain, Gain)
