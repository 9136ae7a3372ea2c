"""Makespan over the lower bound, on a real scheduler with emulated devices."""

import asyncio

from simulation.workloads import FIRST_RUNS, WORKLOADS, Work, Workload, lower_bound

from .emulated import cluster, graph, timed
from .figures import main, tracked
from .scale import QUICK

NAMES = ["one-gpu"] if QUICK else list(WORKLOADS)
SHORT = {"few": Workload(1, 1, (Work("few", 2, 0.2, 0.01),))} if QUICK else FIRST_RUNS
WRAPPERS = ("steps",) if QUICK else ("steps", "hybrid")
COLUMNS = ("stock", "pinned", "cold", "warm")


async def runs(workload, policy):
    count = 2 if policy in ("hybrid", "steps") else 1
    async with cluster(workload.cpus, workload.gpus, plugin=count == 2) as (client, _):
        return [(await timed(client, graph(workload, policy)))[0] for _ in range(count)]


def makespan():
    figures = {}
    for name in NAMES:
        workload = WORKLOADS[name].shrunk(16 if QUICK else 1)
        rivals = [asyncio.run(runs(workload, policy))[0] for policy in ("stock", "pinned")]
        cold, warm = asyncio.run(runs(workload, "hybrid"))
        ratios = [seconds / lower_bound(workload) for seconds in (*rivals, cold, warm)]
        figures |= {f"{name}: {column}": r for column, r in zip(COLUMNS, ratios, strict=True)}
    return figures


def first_runs():
    """Jobs that are shorter than one task on the wrong device, over pinning by hand."""
    figures = {}
    for name, workload in SHORT.items():
        (pinned,) = asyncio.run(runs(workload, "pinned"))
        for policy in WRAPPERS:
            times = zip(("cold", "warm"), asyncio.run(runs(workload, policy)), strict=True)
            figures |= {f"{name}: {policy}, {start}": t / pinned for start, t in times}
    return figures


FirstRuns = tracked(
    first_runs,
    [f"{n}: {p}, {start}" for n in SHORT for p in WRAPPERS for start in ("cold", "warm")],
)
Makespan = tracked(makespan, [f"{name}: {column}" for name in NAMES for column in COLUMNS])

if __name__ == "__main__":
    main(Makespan, FirstRuns)
