"""The demo from start to end: K-means on one cluster, scheduled in three ways, and what it prints.

``dask-hybrid demo`` calls `run_demo`.
"""

from __future__ import annotations

import logging
import multiprocessing
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.config
import numpy as np
from click import echo
from distributed import Client, Future, Worker, as_completed
from tqdm import tqdm

from dask_hybrid.cli.demo import DemoError, kmeans
from dask_hybrid.cli.demo.files import InputPoints, read_points
from dask_hybrid.cli.demo.kmeans import ChunkResult, Iteration, first_wrong_iteration
from dask_hybrid.core import config
from dask_hybrid.core.display import counted, duration, printable, ratio, table
from dask_hybrid.deploy.cluster import HybridCluster
from dask_hybrid.deploy.machine import find_gpus
from dask_hybrid.devices.current import Device, local_gpu, worker_device
from dask_hybrid.scheduler.diagnostics.report import report
from dask_hybrid.scheduler.diagnostics.status import status
from dask_hybrid.scheduler.plugin import HybridScheduler

PINNED, STOCK, PLUGIN = "pinned to the GPUs", "stock Dask, both pools", "dask-hybrid"
_PROGRESS = "{desc:<23} {percentage:3.0f}%|{bar:30}| {n_fmt}/{total_fmt} tasks, {elapsed_s:.1f} s"

CHUNKS_PER_SLOT = 6
EMULATED_POOLS = {"cpu": 6, "gpu": 2}
# Points times columns times clusters in one iteration. Emulated workers share the real cores, so
# their real work must stay well under the durations that they emulate.
BUDGET = {"emulated": 12_000_000, "real": 400_000_000}
SEED_SAMPLE = 20_000  # points among which the first centres are chosen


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
    tasks: list[ChunkResult]
    started: float  # by the clock of the tasks' `ended`

    def row(self) -> list[Any]:
        """Its name and time, then each pool's number of tasks and when the last one ended."""
        cells: list[Any] = [self.name, duration(self.seconds)]
        for pool in ("cpu", "gpu"):
            ends = [task.ended - self.started for task in self.tasks if task.pool == pool]
            cells += len(ends), duration(max(ends, default=None))
        return cells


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
        return RunResult(name, time.time() - started, iterations, done, started)


def run_demo(
    file: Path | None, output: Path, clusters: int, iterations: int, pools: dict[str, int]
) -> None:
    """Raises `DemoError` for a file that cannot be read or written, before any worker starts."""
    data = read_points(file) if file else None
    _check_writable(output)
    emulated = config.get("emulate-gpu") or not _cupy_has_gpu()
    rng = np.random.default_rng(0)
    points = _points_to_fit(data, clusters, BUDGET["emulated" if emulated else "real"], rng)
    centres = kmeans.first_centres(_sample(points, SEED_SAMPLE, rng), clusters, rng)
    if len(centres) < clusters:
        echo(f"There are only {counted(len(centres), 'distinct point')}, so as many clusters.")
    if emulated:
        cpu, gpu = map(duration, kmeans.EMULATED_SECONDS.values())
        why = "hybrid.emulate-gpu is set" if config.get("emulate-gpu") else "CuPy finds no GPU here"
        echo(
            f"{why}, so the devices are EMULATED: the result is real, but each task is\n"
            f"drawn out to {cpu} on a CPU worker and {gpu} on a GPU worker, where copies run at "
            f"{kmeans.EMULATED_BANDWIDTH}."
        )
    echo("Starting worker processes...")
    with (
        tempfile.TemporaryDirectory(prefix="dask-hybrid-") as scratch,
        _cluster(emulated, EMULATED_POOLS | pools if emulated else pools) as client,
    ):
        np.save(path := Path(scratch, "points.npy"), points)
        count = min(len(points), CHUNKS_PER_SLOT * sum(client.nthreads().values()))
        edges = np.linspace(0, len(points), count + 1).astype(int).tolist()
        workload = Workload(path, [slice(*ends) for ends in pairwise(edges)], centres, iterations)
        devices = client.run(_prepare_worker)
        gpus = [address for address, device in devices.items() if "cupy" in device.libraries]
        if not gpus:
            raise DemoError("No worker can use a GPU. Run `dask-hybrid doctor` to find out why.")
        echo(
            f"{counted(iterations, 'iteration')} of {counted(count, 'task')}, on "
            f"{len(devices) - len(gpus)} CPU and {len(gpus)} GPU workers "
            f"({devices[gpus[0]].model}):\n"
        )
        warm_up(client, workload)
        results = compare_schedulers(client, workload, gpus)
        learned = status(client).to_dict()
        written = [report(client, output / "report.html")]
    echo(summary(results, learned, emulated))
    check(results, points, centres)
    echo("\nThe centres of all three ways match plain NumPy.")
    if data:
        written += _write(data, results[-1].iterations[-1].centres, points, output)
    for path in written:
        echo(f"Wrote {printable(str(path))}")


def _cupy_has_gpu() -> bool:
    """Asks a process that then ends, as a GPU in exclusive mode allows only one CUDA context."""
    if not find_gpus():
        return False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return "cupy" in process.submit(local_gpu).result().libraries


def _prepare_worker(dask_worker: Worker) -> Device:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the demo closes its workers itself
    return worker_device(dask_worker)


def _check_writable(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise DemoError(
            f"Cannot write to the folder {output}: {error.strerror}. Choose another with --output."
        ) from None


def _points_to_fit(
    data: InputPoints | None, clusters: int, budget: int, rng: np.random.Generator
) -> np.ndarray:
    columns = data.points.shape[1] if data else 16
    most = max(budget // (columns * clusters), 4 * clusters)
    points = _sample(data.points, most, rng) if data else kmeans.blobs(most, columns, clusters, rng)
    what = data.description if data else f"{most:,} random points with {columns} coordinates"
    echo(f"K-means with {counted(clusters, 'cluster')} on {printable(what)}.")
    for note in data.notes if data else ():
        echo(printable(note))
    if data and len(points) < len(data.points):
        echo(f"The centres are fitted to {most:,} of them, drawn at random; all get a label.")
    return points


def _sample(points: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    if len(points) > most:
        points = points[np.sort(rng.choice(len(points), most, replace=False))]
    return np.ascontiguousarray(points, dtype=np.float64)


@contextmanager
def _cluster(emulated: bool, pools: dict[str, int]) -> Iterator[Client]:
    settings = {
        "hybrid.emulate-gpu": emulated,
        "hybrid.gpu.emulated-bandwidth": kmeans.EMULATED_BANDWIDTH,
        # The user's own pools may be jobs on a batch system.
        "hybrid.cluster": {"cpu": None, "gpu": None},
        "distributed.worker.profile.enabled": False,
    }
    # Dask logs an error if a heartbeat meets the shutdown. Real failures reach us as exceptions.
    options: dict[str, Any] = {"dashboard_address": None, "silence_logs": logging.CRITICAL}
    each = {pool: {"n_workers": count, "threads_per_worker": 1} for pool, count in pools.items()}
    with dask.config.set(settings):
        try:
            cluster = HybridCluster(each.get("cpu"), each.get("gpu"), plugin=False, **options)
        except ValueError as error:
            raise DemoError(str(error)) from None
        with cluster, Client(cluster) as client:
            client.wait_for_workers(len(cluster.worker_spec), timeout=120)
            yield client


def summary(results: list[RunResult], learned: dict[str, Any], emulated: bool) -> str:
    """The table of the three ways, the speedup in the status `learned`, and the plugin's gains."""
    *others, ours = results
    note = " (emulated)" * emulated
    header = [f"Scheduling{note}", "Time", "CPU tasks", "done at", "GPU tasks", "done at"]
    lines = ["", table(header, map(RunResult.row, results)), ""]
    row = next(row for row in learned["prefixes"] if row["functions"])
    if row["speedup"]:
        cpu, gpu = map(duration, row["seconds"].values())
        lines.append(
            f"Learned speedup{note}: {ratio(row['speedup'])}, from {cpu} a task on a CPU "
            f"and {gpu} on a GPU; {ratio(row['kernel_speedup'])} without copies."
        )
    else:
        lines.append("No speedup was learned, as only one pool ran tasks.")
    for other in others:
        gain = other.seconds / ours.seconds
        verdict = ""
        if gain <= 1.03:
            verdict = ", which is no gain" if gain > 0.97 else ", which is a loss"
        lines.append(f"Gain over {other.name}{note}: {ratio(gain)}{verdict}.")
    if any(np.mean([task.overran for task in result.tasks]) > 0.1 for result in results):
        lines.append(
            "This machine was too busy to keep the emulated durations; the times are rough."
        )
    return "\n".join(lines)


def check(results: list[RunResult], points: np.ndarray, first_centres: np.ndarray) -> None:
    """Raise unless every way of scheduling computed K-means."""
    for result in results:
        if number := first_wrong_iteration(points, first_centres, result.iterations):
            raise DemoError(
                f"The centres from '{result.name}' differ from plain NumPy's in iteration "
                f"{number}, so no result was written."
            )


def _write(data: InputPoints, centres: np.ndarray, fitted: np.ndarray, output: Path) -> list[Path]:
    further = kmeans.plain_kmeans(fitted, centres, 1)
    if np.abs(further - centres).max() > 0.01 * np.ptp(fitted, axis=0).max():
        echo("They have not settled yet; more --iterations would refine them.")
    try:
        return data.write(output, centres, kmeans.nearest(data.points, centres))
    except OSError as error:
        raise DemoError(f"Cannot write the result: {error}. Try another --output.") from None
