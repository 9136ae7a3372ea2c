"""What every slot did over a run, how long each sat idle, and how short the run could have been."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from dask_hybrid.diagnostics.formatting import label

if TYPE_CHECKING:
    from dask_hybrid.durations.curves import Signature
    from dask_hybrid.scheduler.policy.journal import Span

PAUSE = 2.0  # seconds with no task on any worker that separate two computations
POOLS = ("gpu", "cpu")


class Site(NamedTuple):
    name: str
    pool: str
    threads: int


class Recording(NamedTuple):
    """Its times are the scheduler's monotonic clock."""

    now: float
    spans: Sequence[Span]
    is_whole: bool  # whether it reaches back to the plugin's start
    projections: list[tuple[float, dict[str, float]]]
    sites: dict[str, Site]  # the workers that are still there
    speedups: dict[Signature, float | None]
    emulated: bool


class Work(NamedTuple):
    """Slot-seconds that some tasks took in each pool."""

    cpu: float
    gpu: float
    speedup: float | None  # None: they stay in their pool


@dataclass
class Lane:
    """One slot. Each of its bars is a start, a stop and a prefix."""

    name: str
    pool: str
    bars: list[tuple[float, float, str]] = field(default_factory=list)

    @property
    def busy(self) -> float:
        return sum(stop - start for start, stop, _ in self.bars)


@dataclass
class Timeline:
    """Its times are seconds from the first task, with the pauses cut out."""

    lanes: list[Lane]
    length: float
    bound: float
    tasks: dict[str, Counter[str]]  # by prefix, the busiest first, and then by pool
    pauses: list[tuple[float, float]]  # when, and how long
    projections: dict[str, list[tuple[float, float]]]  # by pool: when, and the finish foreseen
    is_whole: bool

    def pools(self) -> dict[str, dict[str, float]]:
        totals = {}
        for pool in POOLS:
            if lanes := [lane for lane in self.lanes if lane.pool == pool]:
                busy, room = sum(lane.busy for lane in lanes), len(lanes) * self.length
                totals[pool] = {
                    "slots": len(lanes),
                    "tasks": sum(len(lane.bars) for lane in lanes),
                    "finish": max((lane.bars[-1][1] for lane in lanes if lane.bars), default=0.0),
                    "idle_seconds": max(0.0, room - busy),
                    "idle": max(0.0, 1 - busy / room),
                }
        return totals


def timeline(recording: Recording, last: float | None = None) -> Timeline | None:
    """The tasks that ended in the `last` seconds, or all of them. None if there are none."""
    spans = [s for s in recording.spans if last is None or s.stop >= recording.now - last]
    if not spans:
        return None
    spans.sort(key=lambda span: span.start)
    stretches = _stretches(spans)
    names = {
        model: label(model.prefix, [function.rpartition(":")[0] for function in model.functions])
        for model in {span.model for span in spans}
    }
    lanes = _lanes(spans, recording.sites)
    slots = Counter(lane.pool for site in lanes.values() for lane in site)
    tasks: dict[str, Counter[str]] = defaultdict(Counter)
    weight: dict[str, float] = defaultdict(float)
    begins, ends, shifts, length, bound = [], [], [], 0.0, 0.0
    for stretch in stretches:
        begin, end = stretch[0].start, max(span.stop for span in stretch)
        shift = length - begin
        for span in stretch:
            name = names[span.model]
            _place(lanes[span.worker], span.start + shift, span.stop + shift, name)
            tasks[name][span.pool] += 1
            weight[name] += span.stop - span.start
        # Clocks that jitter, and tasks that secede, can seem to fill a slot twice over.
        bound += min(_bound(stretch, recording.speedups, slots), end - begin)
        length += end - begin
        begins.append(begin)
        ends.append(end)
        shifts.append(shift)
    projections: dict[str, list[tuple[float, float]]] = {pool: [] for pool in POOLS}
    for at, finishes in recording.projections:
        # A computation's first plan is made just before its first task starts.
        i = bisect_right(begins, at + PAUSE / 2) - 1
        if i >= 0 and at <= ends[i]:
            for pool, finish in finishes.items():
                now = max(at, begins[i]) + shifts[i]
                projections[pool].append((now, max(now, finish + shifts[i])))
    return Timeline(
        lanes=[lane for site in lanes.values() for lane in site],
        length=max(length, 1e-6),
        bound=max(bound, 1e-6),
        tasks={name: tasks[name] for name in sorted(tasks, key=lambda name: -weight[name])},
        pauses=[(begins[i] + shifts[i], begins[i] - ends[i - 1]) for i in range(1, len(begins))],
        projections={pool: points for pool, points in projections.items() if points},
        is_whole=recording.is_whole or len(spans) < len(recording.spans),
    )


def _stretches(spans: list[Span]) -> list[list[Span]]:
    stretches: list[list[Span]] = []
    end = -float("inf")
    for span in spans:
        if span.start - end > PAUSE:
            stretches.append([])
        stretches[-1].append(span)
        end = max(end, span.stop)
    return stretches


def _lanes(spans: list[Span], sites: Mapping[str, Site]) -> dict[str, list[Lane]]:
    threads: dict[tuple[str, str], set[int]] = defaultdict(set)
    for span in spans:
        if span.worker not in sites:
            threads[span.worker, span.pool].add(span.thread)
    gone = {address: Site(address, pool, len(ids)) for (address, pool), ids in threads.items()}

    def order(item: tuple[str, Site]) -> tuple[int, str]:
        site = item[1]
        return POOLS.index(site.pool), re.sub(r"\d+", lambda n: n[0].zfill(9), site.name)

    return {
        address: [
            Lane(site.name.rpartition("://")[2] + (f" #{i}" if site.threads > 1 else ""), site.pool)
            for i in range(site.threads)
        ]
        for address, site in sorted({**sites, **gone}.items(), key=order)
    }


def _place(lanes: list[Lane], start: float, stop: float, prefix: str) -> None:
    bars = min(lanes, key=lambda lane: max(start, lane.bars[-1][1] if lane.bars else 0.0)).bars
    if bars and bars[-1][1] > start:  # that task had seceded, and so given up its slot
        bars[-1] = bars[-1][0], start, bars[-1][2]
    bars.append((start, stop, prefix))


def _bound(
    spans: list[Span], speedups: Mapping[Signature, float | None], slots: Mapping[str, int]
) -> float:
    seconds: dict[Signature, dict[str, float]] = defaultdict(lambda: dict.fromkeys(POOLS, 0.0))
    longest = 0.0
    for span in spans:
        took = span.stop - span.start
        seconds[span.model][span.pool] += took
        if took > longest:
            gain = speedups.get(span.model) or 1.0
            longest = max(longest, min(took, took / gain if span.pool == "cpu" else took * gain))
    work = [
        Work(took["cpu"], took["gpu"], speedups.get(model) if model.functions else 1.0)
        for model, took in seconds.items()
    ]
    return max(longest, lower_bound(work, slots.get("cpu", 0), slots.get("gpu", 0)))


def lower_bound(work: Iterable[Work], cpus: int, gpus: int) -> float:
    """The shortest time for `work`, were it divisible at will and free of dependencies."""
    cpu = gpu = 0.0
    movable = []  # as its speedup, and its seconds on a CPU
    for part in work:
        if part.speedup is None or not (cpus and gpus):
            cpu, gpu = cpu + part.cpu, gpu + part.gpu
        else:
            movable.append((part.speedup, part.cpu + part.gpu * part.speedup))
    cpu += sum(seconds for _, seconds in movable)
    for speedup, seconds in sorted(movable, reverse=True):
        evening = (cpu / cpus - gpu / gpus) / (1 / cpus + 1 / (speedup * gpus))
        moved = min(seconds, max(0.0, evening))
        cpu, gpu = cpu - moved, gpu + moved / speedup
    return max(cpu / max(cpus, 1), gpu / max(gpus, 1))
