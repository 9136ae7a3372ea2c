"""Makespan over the lower bound, on a real scheduler with emulated devices."""

import asyncio

from simulation.simulator import Simulation, items_of
from simulation.workloads import WORKLOADS, lower_bound

from .emulated import cluster, graph, timed
from .figures import main, tracked
from .scale import QUICK

NAMES = ["one-gpu"] if QUICK else list(WORKLOADS)
COLUMNS = ("stock", "pinned", "cold", "warm", "warm over simulated")


async def runs(workload, policy):
    async with cluster(workload.cpus, workload.gpus, plugin=policy == "hybrid") as (client, _):
        count = 2 if policy == "hybrid" else 1
        return [(await timed(client, graph(workload, policy)))[0] for _ in range(count)]


def makespan():
    figures = {}
    for name in NAMES:
        workload = WORKLOADS[name].shrunk(8 if QUICK else 1)
        rivals = [asyncio.run(runs(workload, policy))[0] for policy in ("stock", "pinned")]
        cold, warm = asyncio.run(runs(workload, "hybrid"))
        simulation = Simulation(workload.cpus, workload.gpus)
        simulation.run(items_of(workload))
        simulation.now += 1
        ratios = [seconds / lower_bound(workload) for seconds in (*rivals, cold, warm)]
        ratios.append(warm / simulation.run(items_of(workload)))
        figures |= {f"{name}: {column}": r for column, r in zip(COLUMNS, ratios, strict=True)}
    return figures


Makespan = tracked(makespan, [f"{name}: {column}" for name in NAMES for column in COLUMNS])

if __name__ == "__main__":
    main(Makespan)
