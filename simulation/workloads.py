"""Workloads for the scheduler's benchmarks, and the time that no schedule can beat."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

from scipy.optimize import linprog


class Work(NamedTuple):
    name: str
    count: int
    cpu: float  # seconds a task
    gpu: float


class Workload(NamedTuple):
    cpus: int
    gpus: int
    kinds: tuple[Work, ...]
    chained: bool = False  # the i-th task of each kind feeds the i-th of the next

    def shrunk(self, factor: int) -> Workload:
        kinds = tuple(kind._replace(count=kind.count // factor) for kind in self.kinds)
        return self._replace(kinds=kinds)


PARSE = Work("parse", 150, 0.2, 0.3)
WORKLOADS = {
    "kmeans": Workload(14, 2, (Work("assign", 200, 0.65, 0.14),)),
    "slight": Workload(14, 2, (Work("assign", 200, 0.47, 0.40),)),
    "tail": Workload(14, 2, (Work("infer", 120, 2.0, 0.05),)),
    "mixed": Workload(
        14, 2, (Work("convolve", 120, 1.0, 0.05), Work("project", 150, 0.3, 0.1), PARSE)
    ),
    "affinity": Workload(14, 2, (Work("convolve", 160, 1.0, 0.05), PARSE._replace(count=280))),
    "chain": Workload(
        14,
        2,
        (
            Work("decode", 150, 0.2, 0.3),
            Work("filter", 150, 1.0, 0.05),
            Work("pack", 150, 0.1, 0.1),
        ),
        chained=True,
    ),
    "slow-gpu": Workload(6, 2, (Work("branchy", 240, 0.1, 0.7),)),
    "one-gpu": Workload(3, 1, (Work("blur", 80, 0.4, 0.05), Work("count", 80, 0.1, 0.12))),
    "four-gpus": Workload(8, 4, (Work("blur", 260, 0.5, 0.05), Work("fit", 130, 0.3, 0.1))),
}
# Jobs that are shorter than one task on the wrong device.
FIRST_RUNS = {
    "few": Workload(12, 1, (Work("deconvolve", 16, 6.0, 0.15),)),
    "two": Workload(12, 1, (Work("align", 12, 3.0, 0.1), Work("segment", 12, 5.0, 0.1)), True),
    "gpu-loses": Workload(12, 1, (Work("branchy", 24, 0.5, 6.0),)),
}


def lower_bound(workload: Workload) -> float:
    """The least time in which divisible work fits, if a slot holds whole tasks of a kind."""

    def fits(limit: float) -> bool:
        # The unknowns are each kind's tasks on the GPUs.
        kinds, cpus, gpus = workload.kinds, workload.cpus, workload.gpus
        bounds = [
            (max(0, k.count - cpus * (limit // k.cpu)), min(k.count, gpus * (limit // k.gpu)))
            for k in kinds
        ]
        if any(low > high for low, high in bounds):
            return False
        loads = [[k.gpu for k in kinds], [-k.cpu for k in kinds]]
        room = [gpus * limit, cpus * limit - sum(k.count * k.cpu for k in kinds)]
        return bool(linprog([0] * len(kinds), loads, room, bounds=bounds).success)

    low, high = 0.0, sum(k.count * max(k.cpu, k.gpu) for k in workload.kinds)
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def optimum(tasks: int, slots: list[float]) -> float:
    """The exact least makespan of equal tasks, given each slot's seconds a task."""
    finishes = [(seconds, seconds) for seconds in slots]
    heapq.heapify(finishes)
    last = math.nan
    for _ in range(tasks):
        last, seconds = finishes[0]
        heapq.heapreplace(finishes, (last + seconds, seconds))
    return last
