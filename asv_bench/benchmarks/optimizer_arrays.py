"""`dh.install()` against stock Dask, on ordinary programs. Nothing here is emulated.

Building and optimizing each graph are inside its time, and both sides must give the same values.
"""

import logging
import os
import tempfile
import time
import tracemalloc
from contextlib import nullcontext
from statistics import geometric_mean, median

import dask
import dask.array as da
import numpy as np
from distributed import Client

import dask_hybrid as dh

from .figures import main, tracked
from .ordinary_programs import PROGRAMS
from .scale import QUICK

CORES = 2
NAMES = os.environ.get("PROGRAMS", "").split() or list(PROGRAMS)
FIGURES = ["geometric mean", "worst", *NAMES]


def side_by_side(measure):
    """For each program, `measure` of it on stock Dask and under `dh.install()`."""
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            run = PROGRAMS[name](folder)
            expected = run()
            with dh.install():
                np.testing.assert_equal(values_of(run()), values_of(expected))
            del expected
            yield name, *measure(run)


def values_of(result):
    return list(map(np.asarray, result if isinstance(result, tuple) else [result]))


def seconds(run, repeats=1):
    both = [], []
    for _ in range(repeats):
        for times, context in zip(both, (nullcontext, dh.install), strict=True):
            with context():
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
    return tuple(map(median, both))


def speedups():
    gains = {name: stock / ours for name, stock, ours in side_by_side(seconds)}
    return {"geometric mean": geometric_mean(gains.values()), "worst": min(gains.values()), **gains}


def threads():
    """Target: 2 in the mean, and 0.95 for each."""
    with dask.config.set(scheduler="threads", num_workers=CORES):
        return speedups()


def many_threads():
    """Four threads for each core, where tiles must not leave them waiting for the GIL."""
    with dask.config.set(scheduler="threads", num_workers=4 * CORES):
        return speedups()


def cluster():
    """Target: 2.5 in the mean, and 0.95 for each."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=CORES, threads_per_worker=1, silence_logs=logging.ERROR, **local):
        return speedups()


def peaks(run):
    for context in (nullcontext, dh.install):
        with context():
            tracemalloc.start()
            run()
            yield tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()


def memory():
    """How far the peak is above stock Dask's, for each thread. Target: a few tens of MB."""
    with dask.config.set(scheduler="threads", num_workers=CORES):
        more = {name: (ours - stock) / CORES for name, stock, ours in side_by_side(peaks)}
    return {"worst": max(more.values()), **more}


def only_planned(graph, keys):
    graph.__dask_graph__()
    return [None] * len(keys)


TASKS = (100, 1000) if QUICK else (10_000, 100_000, 1_000_000)
PLANNING = ["ms more for a tiny graph", *(f"us for each of {count:,} tasks" for count in TASKS)]


def planning():
    """Targets: under 1 ms, and the same time for each task at any size."""
    tiny = (da.ones((8, 8), chunks=4) + 1)[1:].sum(0)
    stock, ours = seconds(lambda: tiny.compute(scheduler=only_planned), repeats=200)
    figures = [(ours - stock) * 1e3]
    for count in TASKS:
        x = da.ones((count // 5 * 100,), chunks=100)
        total = (x[50:] * 2).rechunk(100, method="tasks").sum()
        with dh.install():
            start = time.perf_counter()
            total.compute(scheduler=only_planned)
            figures.append((time.perf_counter() - start) / len(total.dask) * 1e6)
    return dict(zip(PLANNING, figures, strict=True))


Threads = tracked(threads, FIGURES, "times stock Dask")
ManyThreads = tracked(many_threads, FIGURES, "times stock Dask")
Cluster = tracked(cluster, FIGURES, "times stock Dask")
Memory = tracked(memory, ["worst", *NAMES], "MB")
Planning = tracked(planning, PLANNING, "time")

if __name__ == "__main__":
    main(Threads, ManyThreads, Cluster, Memory, Planning)
