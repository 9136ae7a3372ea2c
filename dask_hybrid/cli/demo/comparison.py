"""Runs the same iterations of K-means on one cluster, scheduled in three ways, for `run`."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed import Client, Future, as_completed
from tqdm import tqdm

from dask_hybrid.cli.demo import kmeans
from dask_hybrid.cli.demo.kmeans import ChunkResult, Iteration
from dask_hybrid.scheduler.plugin import HybridScheduler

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
        client.submit(_load_and_assign, *arguments, workers=address, pure=False)
        for address, threads in client.nthreads().items()
        for _ in range(threads)
    ]
    client.gather(futures)


def _load_and_assign(path: str, rows: slice, centres: np.ndarray) -> ChunkResult:
    return kmeans.assign(kmeans.load(path, rows), centres)


def _submit(
    client: Client, function: Callable[..., Any], calls: list[tuple[Any, ...]], pinned_to: list[str]
) -> list[Future]:
    """One task for each chunk. They are dealt out evenly, which is the best that pinning can do."""
    name, tasks = f"{function.__name__}-{uuid.uuid4().hex}", []
    for i, arguments in enumerate(calls):
        with dask.annotate(**({"workers": pinned_to[i % len(pinned_to)]} if pinned_to else {})):
            tasks.append(dask.delayed(function)(*arguments, dask_key_name=(name, i)))
    return client.compute(tasks, optimize_graph=False)


def _run(client: Client, workload: Workload, name: str, pinned_to: list[str]) -> RunResult:
    """Load the chunks once, and keep them on the workers for every iteration.

    Those go one at a time: given them all as one graph, stock Dask does much worse.
    """
    load, assign = (
        (kmeans.load_on_gpu, kmeans.assign_on_gpu) if pinned_to else (kmeans.load, kmeans.assign)
    )
    total = workload.iterations * len(workload.chunks)
    centres, started = workload.first_centres, time.time()
    iterations: list[Iteration] = []
    done: list[ChunkResult] = []
    with tqdm(total=total, desc=name, bar_format=_PROGRESS, mininterval=0.25) as bar:
        reads = [(str(workload.path), rows) for rows in workload.chunks]
        chunks = _submit(client, load, reads, pinned_to)
        for _ in range(workload.iterations):
            futures = _submit(client, assign, [(chunk, centres) for chunk in chunks], pinned_to)
            for _ in as_completed(futures):
                bar.update()
            results = client.gather(futures)
            iterations.append(kmeans.combine(centres, results))
            centres = iterations[-1].centres
            done += results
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
