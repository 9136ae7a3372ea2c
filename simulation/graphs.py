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
BANDWIDTH = 1e9  # bytes a second between two workers


class Step(NamedTuple):
    kind: str
    after: tuple[int, ...]  # the earlier steps that it reads
    noise: float = 1.0  # its duration over that of its kind
    nbytes: float = 0.0  # of its result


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


def random_graph(seed: int) -> TaskGraph:
    """A random cluster and shape, with noisy durations, transfers, and kinds for either pool.

    A GPU is from 3 times slower to 30 times faster than a core. A result takes up to half as long
    to move as to make.
    """
    rng = random.Random(seed)
    seconds, nbytes = {}, {}
    for i in range(rng.randint(1, 4)):
        least, speedup = rng.uniform(0.04, 0.2), 10 ** rng.uniform(-0.5, 1.5)
        seconds[f"kind{i}"] = least * max(speedup, 1), least / min(speedup, 1)
        nbytes[f"kind{i}"] = rng.choice([0, 0.1, 0.5]) * least * BANDWIDTH
    widest, inputs, is_staged = rng.choice([4, 16, 48]), rng.randint(1, 3), rng.random() < 0.5
    steps: list[Step] = []
    above = range(0)
    while (start := len(steps)) < 100:
        kinds = [rng.choice(list(seconds))] if is_staged else list(seconds)
        for kind in rng.choices(kinds, k=rng.randint(1, widest)):
            after = rng.sample(above, min(len(above), rng.randint(1, inputs)))
            steps.append(Step(kind, tuple(sorted(after)), rng.lognormvariate(0, 0.2), nbytes[kind]))
        above = range(start, len(steps))
    return TaskGraph(rng.choice([3, 8, 14]), rng.randint(1, 3), seconds, steps)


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
    steps = graph.steps
    after = [0.0] * len(steps)  # the longest path from each step's end
    for i, step in reversed(list(enumerate(steps))):
        for earlier in step.after:
            path = steps[earlier].nbytes / BANDWIDTH + weights[step.kind] * step.noise + after[i]
            after[earlier] = max(after[earlier], path)
    ranks = [weights[s.kind] * s.noise + tail for s, tail in zip(steps, after, strict=True)]
    pools = [0] * graph.cpus + [1] * graph.gpus
    timetables: list[list[tuple[float, float]]] = [[] for _ in pools]
    ends, slots = {}, {}
    for i in sorted(range(len(steps)), key=lambda i: -ranks[i]):
        step, gaps = steps[i], []
        for slot, pool in enumerate(pools):
            arrivals = (
                ends[j] + (slots[j] != slot) * steps[j].nbytes / BANDWIDTH for j in step.after
            )
            seconds = graph.seconds[step.kind][pool] * step.noise
            gaps.append(_first_gap(timetables[slot], max(arrivals, default=0.0), seconds))
        slots[i] = min(range(len(gaps)), key=lambda slot: gaps[slot][1])
        insort(timetables[slots[i]], gaps[slots[i]])
        ends[i] = gaps[slots[i]][1]
    return max(ends.values())


def _first_gap(busy: list[tuple[float, float]], start: float, seconds: float):
    for begins, ends in busy:
        if start + seconds <= begins:
            break
        start = max(start, ends)
    return start, start + seconds
