"""Graphs with a critical path, beside HEFT and beside stock Dask on the GPUs alone.

Devices are emulated: a task sleeps for its duration in the pool that runs it.
"""

import asyncio
import time
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np

import dask_hybrid as dh
from simulation.graphs import GRAPHS, TILES, cholesky, heft
from simulation.rivals import Greedy
from simulation.simulator import Simulation, items_of_graph
from simulation.workloads import Work

from .emulated import cluster, pool, sleeper, timed
from .figures import main, tracked
from .scale import QUICK

CHOSEN = {"cholesky-3": cholesky(3)} if QUICK else GRAPHS
# The simulator alone runs the longest graphs and further random ones.
REAL = {
    n: g for n, g in CHOSEN.items() if n not in ("cholesky-16", "lu-10", "layered-2", "layered-3")
}
COLUMNS = ("gpus alone", "cold", "warm")
TILE = 8  # small enough for the real arithmetic to take no time


def simulated():
    figures = {}
    for name, graph in CHOSEN.items():
        ours = Simulation(graph.cpus, graph.gpus)
        simulations = Simulation(0, graph.gpus, policy=Greedy), ours, ours
        for column, simulation in zip(COLUMNS, simulations, strict=True):
            figures[f"{name}: {column}"] = simulation.run(items_of_graph(graph)) / heft(graph)
            simulation.now += 1
    return figures


async def compare(cpus, gpus, run):
    """The seconds of ``run(client, wrap)`` in each of `COLUMNS`. `wrap` takes its functions."""
    async with cluster(0, gpus, plugin=False) as (client, _):
        alone = await run(client, lambda function: function)
    async with cluster(cpus, gpus) as (client, _):
        return alone, await run(client, dh.hybrid), await run(client, dh.hybrid)


def real():
    figures = {}
    for name, graph in REAL.items():

        async def run(client, wrap, graph=graph):
            kinds = (Work(kind, 0, *seconds) for kind, seconds in graph.seconds.items())
            functions = {work.name: dask.delayed(wrap(sleeper(work))) for work in kinds}
            tasks = []
            for step in graph.steps:
                tasks.append(functions[step.kind](*(tasks[i] for i in step.after)))
            read = {i for step in graph.steps for i in step.after}
            return (await timed(client, [t for i, t in enumerate(tasks) if i not in read]))[0]

        times = asyncio.run(compare(graph.cpus, graph.gpus, run))
        figures |= {f"{name}: {c}": t / heft(graph) for c, t in zip(COLUMNS, times, strict=True)}
    return figures


def slowed(function, kind):
    """`function`, drawn out to the duration of that kind of tile."""
    seconds = dict(zip(("cpu", "gpu"), TILES[kind], strict=True))

    def call(*args, **kwargs):
        if np.size(args[0]) > 1:  # Dask tries it on empty arrays first
            time.sleep(seconds[pool()])
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = kind
    return call


def dasks_cholesky(wrap, x):
    with (
        patch.object(da.linalg, "_cholesky_lower", wrap(slowed(np.linalg.cholesky, "potrf"))),
        patch.object(da.linalg, "_solve_triangular_lower", wrap(slowed(np.linalg.solve, "trsm"))),
        patch.object(np, "dot", wrap(slowed(np.matmul, "gemm"))),
    ):
        return da.linalg.cholesky(x, lower=True)


def dasks_matmul(wrap, x):
    with patch.object(da.routines, "_matmul", wrap(slowed(matmul_tile, "gemm"))):
        return x @ x


def matmul_tile(a, b):
    return (a @ b)[..., None, :]


def tree_sum(wrap, x):
    part, combine = (wrap(slowed(np.sum, kind)) for kind in ("gemm", "potrf"))
    return da.reduction(x, part, combine, split_every=4, dtype=float, meta=np.empty(()))


# Each with its tiles along a side, and NumPy's answer.
ALGORITHMS = {
    "cholesky": (dasks_cholesky, 9, np.linalg.cholesky),
    "matmul": (dasks_matmul, 6, lambda x: x @ x),
    "tree sum": (tree_sum, 14, np.sum),
}


def dasks_own():
    """The graphs that dask.array builds, with their functions on tiles made hybrid."""
    figures = {}
    for name, (build, tiles, reference) in ALGORITHMS.items():
        side = TILE * (2 if QUICK else tiles)
        matrix = np.ones((side, side)) + np.diag(np.arange(1.0, side + 1))

        async def run(client, wrap, build=build, reference=reference, matrix=matrix):
            result = build(wrap, da.from_array(matrix, chunks=TILE, name=False))
            seconds, (value,) = await timed(client, [result])
            np.testing.assert_allclose(value, reference(matrix), atol=1e-9)
            return seconds

        alone, cold, warm = asyncio.run(compare(9, 3, run))
        figures |= {f"{name}: cold": cold / alone, f"{name}: warm": warm / alone}
    return figures


Simulated = tracked(simulated, [f"{n}: {c}" for n in CHOSEN for c in COLUMNS], "times HEFT")
Real = tracked(real, [f"{n}: {c}" for n in REAL for c in COLUMNS], "times HEFT")
DasksOwn = tracked(
    dasks_own, [f"{name}: {c}" for name in ALGORITHMS for c in COLUMNS[1:]], "times the GPUs alone"
)

if __name__ == "__main__":
    main(Simulated, Real, DasksOwn)
