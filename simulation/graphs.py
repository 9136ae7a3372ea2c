"""Task graphs with a critical path, and the schedules to compare ours with."""

from __future__ import annotations

import random
from bisect import insort
from collections import Counter
from typing import NamedTuple

from simulation.workloads import Work, Workload, lower_bound

# Seconds on a CPU core and on a GPU. The tiles' are those that Chameleon 0.9.1 ships for 960 by 960
# doubles on the machine "mirage", eight times slower; it has none for LU's first step.
TILES = {
    "potrf": (0.269, 0.096),
    "getrf": (0.54, 0.19),
    "trsm": (0.714, 0.063),
    "syrk": (0.775, 0.030),
    "gemm": (1.383, 0.048),
}


class Step(NamedTuple):
    kind: str
    after: tuple[int, ...]  # the earlier steps that it reads


class TaskGraph(NamedTuple):
    cpus: int
    gpus: int
    seconds: dict[str, tuple[float, float]]  # by kind: on a CPU, and on a GPU
    steps: list[Step]


def _in_place(updates) -> list[Step]:
    """The graph of updates, each a kind, the tile that it rewrites, and the tiles that it reads."""
    steps, writers = [], {}
    for kind, *tiles in updates:
        steps.append(Step(kind, tuple(sorted({writers[t] for t in tiles if t in writers}))))
        writers[tiles[0]] = len(steps) - 1
    return steps


def cholesky(n: int) -> TaskGraph:
    def updates():
        for k in range(n):
            below = range(k + 1, n)
            yield "potrf", (k, k)
            yield from (("trsm", (i, k), (k, k)) for i in below)
            for i in below:
                yield "syrk", (i, i), (i, k)
                yield from (("gemm", (i, j), (i, k), (j, k)) for j in range(k + 1, i))

    return TaskGraph(9, 3, TILES, _in_place(updates()))


def lu(n: int) -> TaskGraph:
    def updates():
        for k in range(n):
            rest = range(k + 1, n)
            yield "getrf", (k, k)
            yield from (("trsm", tile, (k, k)) for i in rest for tile in ((i, k), (k, i)))
            yield from (("gemm", (i, j), (i, k), (k, j)) for i in rest for j in rest)

    return TaskGraph(9, 3, TILES, _in_place(updates()))


def wavefront(n: int) -> TaskGraph:
    """Each cell of a grid needs the one above it and the one to its left."""
    cells = (("cell", (i, j), (i - 1, j), (i, j - 1)) for i in range(n) for j in range(n))
    return TaskGraph(8, 2, {"cell": (0.16, 0.04)}, _in_place(cells))


def fork_join(rounds: int, width: int) -> TaskGraph:
    steps: list[Step] = []
    for _ in range(rounds):
        start = len(steps)
        steps += [Step("work", (start - 1,) if start else ())] * width
        steps.append(Step("join", tuple(range(start, start + width))))
    return TaskGraph(8, 2, {"work": (0.3, 0.05), "join": (0.05, 0.08)}, steps)


def long_chain(links: int, beside: int) -> TaskGraph:
    """A serial computation beside independent work that gains more on a GPU."""
    steps = [Step("solve", (i - 1,) if i else ()) for i in range(links)]
    seconds = {"solve": (0.4, 0.1), "render": (0.5, 0.05)}
    return TaskGraph(8, 2, seconds, steps + [Step("render", ())] * beside)


def layered(seed: int, layers: int = 12) -> TaskGraph:
    """Layers of random width, in which each step reads up to three of the layer before."""
    rng = random.Random(seed)
    on_gpu = {f"kind{i}": rng.uniform(0.03, 0.12) for i in range(4)}
    seconds = {kind: (gpu * 10 ** rng.uniform(-0.1, 1.4), gpu) for kind, gpu in on_gpu.items()}
    steps: list[Step] = []
    above = range(0)
    for _ in range(layers):
        start = len(steps)
        for _ in range(rng.randint(3, 30)):
            after = rng.sample(above, min(len(above), rng.randint(1, 3)))
            steps.append(Step(rng.choice(list(seconds)), tuple(sorted(after))))
        above = range(start, len(steps))
    return TaskGraph(8, 2, seconds, steps)


GRAPHS = {
    **{f"cholesky-{n}": cholesky(n) for n in (8, 12, 16)},
    **{f"lu-{n}": lu(n) for n in (7, 10)},
    "wavefront": wavefront(16),
    "fork-join": fork_join(8, 24),
    "long-chain": long_chain(40, 140),
    **{f"layered-{seed}": layered(seed) for seed in (1, 2, 3)},
}


def bound(graph: TaskGraph) -> float:
    """No schedule beats the work divided evenly, or the longest path on the faster device."""
    ends: list[float] = []
    for step in graph.steps:
        ends.append(min(graph.seconds[step.kind]) + max((ends[i] for i in step.after), default=0))
    counts = Counter(step.kind for step in graph.steps)
    kinds = tuple(Work(kind, count, *graph.seconds[kind]) for kind, count in counts.items())
    return max(*ends, lower_bound(Workload(graph.cpus, graph.gpus, kinds)))


def heft(graph: TaskGraph) -> float:
    """The makespan of HEFT (Topcuoglu et al., 2002), which knows all and pays no overhead.

    It is the better of ranking by each kind's least duration and by its mean over the slots.
    """
    slots = graph.cpus + graph.gpus
    least = {kind: min(pair) for kind, pair in graph.seconds.items()}
    mean = {k: (c * graph.cpus + g * graph.gpus) / slots for k, (c, g) in graph.seconds.items()}
    return min(_list_schedule(graph, weights) for weights in (least, mean))


def _list_schedule(graph: TaskGraph, weights: dict[str, float]) -> float:
    ranks = [weights[step.kind] for step in graph.steps]
    for i, step in reversed(list(enumerate(graph.steps))):
        for earlier in step.after:
            ranks[earlier] = max(ranks[earlier], weights[graph.steps[earlier].kind] + ranks[i])
    timetables = [(pool, []) for pool in [0] * graph.cpus + [1] * graph.gpus]
    ends = {}
    for i in sorted(range(len(ranks)), key=lambda i: -ranks[i]):
        step = graph.steps[i]
        ready = max((ends[earlier] for earlier in step.after), default=0.0)
        durations = graph.seconds[step.kind]
        gaps = [(_first_gap(busy, ready, durations[pool]), busy) for pool, busy in timetables]
        span, busy = min(gaps, key=lambda gap: gap[0][1])
        insort(busy, span)
        ends[i] = span[1]
    return max(ends.values())


def _first_gap(busy: list[tuple[float, float]], start: float, seconds: float):
    for begins, ends in busy:
        if start + seconds <= begins:
            break
        start = max(start, ends)
    return start, start + seconds
