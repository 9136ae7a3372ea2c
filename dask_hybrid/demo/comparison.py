"""The same iterations of K-means on one cluster, scheduled in three ways."""

from __future__ import annotations

import signal
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed
from distributed import Client, Worker, as_completed
from tqdm import tqdm

from dask_hybrid.demo.kmeans import Part, assign, run_chunk, update
from dask_hybrid.devices.current import Device, worker_device
from dask_hybrid.plugin import HybridScheduler

PINNED, STOCK, PLUGIN = "pinned to the GPUs", "stock Dask, both pools", "dask-hybrid"


class Course(NamedTuple):
    path: Path  # the points, as .npy
    chunks: list[slice]
    centres: np.ndarray
    iterations: int


class Result(NamedTuple):
    name: str
    seconds: float
    centres: np.ndarray
    tasks: dict[str, int]  # by pool
    finish: dict[str, float]  # seconds from the start, by pool
    overruns: int


def race(client: Client, course: Course, gpus: list[str]) -> list[Result]:
    """The plugin goes last, starts with nothing learned, and stays registered."""
    results = [_run(client, course, PINNED, gpus), _run(client, course, STOCK, [])]
    with dask.config.set({"hybrid.history": False}):
        client.register_plugin(HybridScheduler(plain="any"))
    return [*results, _run(client, course, PLUGIN, [])]


def warm_up(course: Course, dask_worker: Worker) -> Device:
    """Import, and compile the kernels, so that the first way does not pay for the others."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the demo closes its workers itself
    device = worker_device(dask_worker)
    if device.pool == "gpu" and not device.emulated and "cupy" in device.libraries:
        import cupy

        points = np.load(course.path, mmap_mode="r")[course.chunks[0]]
        assign.gpu_body(cupy.asarray(np.array(points)), cupy.asarray(course.centres))
    return device


def _iteration(course: Course, centres: np.ndarray, gpus: list[str]) -> list[Delayed]:
    name, tasks = f"assign-{uuid.uuid4().hex}", []
    for i, rows in enumerate(course.chunks):
        # Dealt out evenly, which is the best that pinning can do.
        with dask.annotate(**({"workers": gpus[i % len(gpus)]} if gpus else {})):
            arguments = str(course.path), rows, centres
            tasks.append(dask.delayed(run_chunk)(*arguments, dask_key_name=(name, i)))
    return tasks


def _run(client: Client, course: Course, name: str, gpus: list[str]) -> Result:
    """One iteration at a time: given them all as one graph, stock Dask does much worse."""
    shape = "{desc:<23} {percentage:3.0f}%|{bar:30}| {n_fmt}/{total_fmt} tasks, {elapsed_s:.1f} s"
    total, centres, started = course.iterations * len(course.chunks), course.centres, time.time()
    done: list[Part] = []
    with tqdm(total=total, desc=name, bar_format=shape, mininterval=0.25) as bar:
        for _ in range(course.iterations):
            futures = client.compute(_iteration(course, centres, gpus), optimize_graph=False)
            for _ in as_completed(futures):
                bar.update()
            parts = client.gather(futures)
            centres = update(centres, parts)
            done += parts
        seconds = time.time() - started
    ends = {pool: [p.ended - started for p in done if p.pool == pool] for pool in ("cpu", "gpu")}
    return Result(
        name,
        seconds,
        centres,
        tasks={pool: len(times) for pool, times in ends.items()},
        finish={pool: max(times) for pool, times in ends.items() if times},
        overruns=sum(part.overran for part in done),
    )
