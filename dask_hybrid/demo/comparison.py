"""Runs the same iterations of K-means on one cluster, scheduled in three ways, for `run`."""

from __future__ import annotations

import time
import uuid
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed
from distributed import Client, as_completed
from tqdm import tqdm

from dask_hybrid.demo.kmeans import ChunkResult, Iteration, combine, run_chunk
from dask_hybrid.plugin import HybridScheduler

PINNED, STOCK, PLUGIN = "pinned to the GPUs", "stock Dask, both pools", "dask-hybrid"
_PROGRESS = "{desc:<23} {percentage:3.0f}%|{bar:30}| {n_fmt}/{total_fmt} tasks, {elapsed_s:.1f} s"


class Workload(NamedTuple):
    path: Path  # the points, as .npy
    chunks: list[slice]
    first_centres: np.ndarray
    iterations: int


class RunResult(NamedTuple):
    """What one way of scheduling computed, and how long it took."""

    name: str
    seconds: float
    iterations: list[Iteration]
    tasks: dict[str, int]  # by pool
    finish: dict[str, float]  # seconds from the start, by pool
    overruns: int  # tasks whose real work took longer than the emulated device would


def compare_schedulers(client: Client, workload: Workload, gpus: list[str]) -> list[RunResult]:
    """The plugin goes last, starts with nothing learned, and stays registered."""
    results = [_run(client, workload, PINNED, gpus), _run(client, workload, STOCK, [])]
    with dask.config.set({"hybrid.history": False}):
        client.register_plugin(HybridScheduler(plain="any"))
    return [*results, _run(client, workload, PLUGIN, [])]


def warm_up(client: Client, workload: Workload) -> None:
    """Run a chunk on every worker, so that the first way does not pay for imports and kernels.

    It takes real tasks: cuBLAS's handle and the CUDA stream belong to the thread that runs them.
    """
    arguments = str(workload.path), workload.chunks[0], workload.first_centres
    futures = [
        client.submit(run_chunk, *arguments, workers=address, pure=False)
        for address, threads in client.nthreads().items()
        for _ in range(threads)
    ]
    client.gather(futures)


def _tasks(workload: Workload, centres: np.ndarray, pinned_to: list[str]) -> list[Delayed]:
    """One iteration's tasks. They are dealt out evenly, which is the best that pinning can do."""
    name, tasks = f"assign-{uuid.uuid4().hex}", []
    for i, rows in enumerate(workload.chunks):
        with dask.annotate(**({"workers": pinned_to[i % len(pinned_to)]} if pinned_to else {})):
            arguments = str(workload.path), rows, centres
            tasks.append(dask.delayed(run_chunk)(*arguments, dask_key_name=(name, i)))
    return tasks


def _run(client: Client, workload: Workload, name: str, pinned_to: list[str]) -> RunResult:
    """One iteration at a time: given them all as one graph, stock Dask does much worse."""
    total = workload.iterations * len(workload.chunks)
    centres, started = workload.first_centres, time.time()
    iterations: list[Iteration] = []
    done: list[ChunkResult] = []
    with tqdm(total=total, desc=name, bar_format=_PROGRESS, mininterval=0.25) as bar:
        for _ in range(workload.iterations):
            futures = client.compute(_tasks(workload, centres, pinned_to), optimize_graph=False)
            for _ in as_completed(futures):
                bar.update()
            chunks = client.gather(futures)
            iterations.append(combine(centres, chunks))
            centres = iterations[-1].centres
            done += chunks
        seconds = time.time() - started
    ends = {pool: [c.ended - started for c in done if c.pool == pool] for pool in ("cpu", "gpu")}
    return RunResult(
        name,
        seconds,
        iterations,
        tasks={pool: len(times) for pool, times in ends.items()},
        finish={pool: max(times) for pool, times in ends.items() if times},
        overruns=sum(chunk.overran for chunk in done),
    )
