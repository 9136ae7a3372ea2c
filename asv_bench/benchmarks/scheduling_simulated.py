"""Clusters too large for a small machine, in the simulator, beside textbook policies."""

import gc
import random
from functools import partial
from statistics import geometric_mean

from dask_hybrid.scheduler.policy.core import Policy
from simulation import programs
from simulation.graphs import heft, random_graph
from simulation.rivals import EarliestFinish, Greedy, HeteroPrio
from simulation.simulator import Simulation, items_of, items_of_graph
from simulation.workloads import WORKLOADS, Work, Workload, lower_bound, optimum

from .figures import main, tracked
from .scale import QUICK

POLICIES = {"greedy": Greedy, "earliest finish": EarliestFinish, "heteroprio": HeteroPrio}
COLUMNS = (*POLICIES, "cold", "warm")
NODES = (1,) if QUICK else (1, 2, 4, 8, 16, 32, 64)
STARTS = ("cold", "warm")
SEEDS = range(1 if QUICK else 30)
FUNCTIONS = {"steps": True} if QUICK else {"steps": True, "undeclared": False}
SUMMARIES = (max,) if QUICK else (geometric_mean, max)
PROGRAMS = {"stream": (partial(programs.stream, 64, 3.0, 0.06), 64 * 0.06)}
if not QUICK:
    PROGRAMS["stencil"] = partial(programs.stencil, 20, 5, 0.8, 0.02), 20 * 5 * 0.02
SHAPES = ((14, 2),) if QUICK else ((14, 2), (15, 1))  # CPU and GPU slots a node
NAMES = ["one-gpu"] if QUICK else list(WORKLOADS)


def compare(workload, best):
    """Each policy's makespan over `best`, and our longest dispatch in seconds."""
    makespans = [
        Simulation(workload.cpus, workload.gpus, policy=policy).run(items_of(workload))
        for policy in POLICIES.values()
    ]
    ours = Simulation(workload.cpus, workload.gpus, policy=Policy)
    for _ in range(2):
        makespans.append(ours.run(items_of(workload)))
        ours.now += 1
    return dict(zip(COLUMNS, [seconds / best for seconds in makespans], strict=True)), ours


def paper():
    """Shirahata et al.'s K-means: the worst ratio to the exact optimum over all cluster sizes."""
    worst = {}
    for cpus, gpus in SHAPES:
        for nodes in NODES:
            workload = Workload(cpus * nodes, gpus * nodes, (Work("assign", 1000, 65, 14),))
            best = optimum(1000, [65] * workload.cpus + [14] * workload.gpus)
            for column, ratio in compare(workload, best)[0].items():
                name = f"{cpus} + {gpus}: {column}"
                worst[name] = max(worst.get(name, 0), ratio)
    return worst


def thousand_workers():
    rng, (cpus, gpus, prefixes) = random.Random(0), (18, 2, 3) if QUICK else (900, 100, 50)
    kinds = [
        Work(f"kind{i}", 600, cpu := rng.uniform(2, 20), cpu / 10 ** rng.uniform(-0.3, 1.7))
        for i in range(prefixes)
    ]
    workload = Workload(cpus, gpus, tuple(kinds))
    gc.disable()  # a collection of the simulator's own objects is not the policy's time
    try:
        ratios, ours = compare(workload, lower_bound(workload))
    finally:
        gc.enable()
    return ratios | {"longest dispatch, ms": 1000 * ours.longest_call}


def workloads():
    return {
        f"{name}: {column}": ratio
        for name in NAMES
        for column, ratio in compare(WORKLOADS[name], lower_bound(WORKLOADS[name]))[0].items()
    }


def cold_and_warm(simulation, make_items, best):
    ratios = {}
    for start in STARTS:
        ratios[start] = simulation.run(make_items()) / best
        simulation.now += 1
    return ratios


def random_graphs():
    """Over HEFT, which knows each task's own duration. Steps may be backed up."""
    figures = {}
    for name, repeatable in FUNCTIONS.items():
        runs = []
        for graph in map(random_graph, SEEDS):
            items = partial(items_of_graph, graph, repeatable=repeatable)
            runs.append(cold_and_warm(Simulation(graph.cpus, graph.gpus), items, heft(graph)))
        for start in STARTS:
            for summary in SUMMARIES:
                figures[f"{name}, {start}: {summary.__name__}"] = summary(r[start] for r in runs)
    return figures


def array_programs():
    """Over the time of their kernels on the GPU."""
    return {
        f"{name}: {start}": ratio
        for name, (items, kernels) in PROGRAMS.items()
        for start, ratio in cold_and_warm(programs.node(), items, kernels).items()
    }


RandomGraphs = tracked(
    random_graphs,
    [f"{n}, {start}: {s.__name__}" for n in FUNCTIONS for start in STARTS for s in SUMMARIES],
)
ArrayPrograms = tracked(array_programs, [f"{n}: {start}" for n in PROGRAMS for start in STARTS])
Paper = tracked(paper, [f"{c} + {g}: {column}" for c, g in SHAPES for column in COLUMNS])
ThousandWorkers = tracked(thousand_workers, [*COLUMNS, "longest dispatch, ms"], "see the figure")
Workloads = tracked(workloads, [f"{name}: {column}" for name in NAMES for column in COLUMNS])

if __name__ == "__main__":
    main(Paper, ThousandWorkers, Workloads, RandomGraphs, ArrayPrograms)
