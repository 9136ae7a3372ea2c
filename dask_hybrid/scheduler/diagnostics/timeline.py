"""What every slot did over a run, how long each sat idle, and how short the run could have been.

The report and the dashboard call `build_timeline` on the `Recording` that `snapshot` took.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from dask_hybrid.core.display.formatting import label

if TYPE_CHECKING:
    from dask_hybrid.core.durations.curves import Signature
    from dask_hybrid.scheduler.policy.journal import TaskSpan

MIN_PAUSE = 2.0  # seconds with no task on any worker that separate two computations
POOLS = ("gpu", "cpu")
LANE_GROUPS = (*POOLS, "host")  # the values of `TaskSpan.pool`, in the order drawn


class WorkerSlots(NamedTuple):
    """One worker's threads."""

    name: str
    pool: str
    threads: int


class Recording(NamedTuple):
    """The tasks that the plugin remembers. Its times are the scheduler's monotonic clock."""

    now: float
    spans: Sequence[TaskSpan]
    is_whole: bool  # whether it reaches back to the plugin's start
    projections: list[tuple[float, dict[str, float]]]  # when, and each pool's projected finish
    workers: dict[str, WorkerSlots]  # by address; only those that are still there
    speedups: dict[Signature, float | None]
    emulated: bool


class MeasuredWork(NamedTuple):
    """Slot-seconds that some tasks took in each pool."""

    cpu: float
    gpu: float
    speedup: float | None  # None: they stay in their pool


class TaskInterval(NamedTuple):
    start: float
    stop: float
    prefix: str
    is_critical: bool = False  # whether it is on the longest chain of dependent tasks


class Pause(NamedTuple):
    """Time between two computations, which the timeline leaves out."""

    at: float
    seconds: float


class ProjectedFinish(NamedTuple):
    """When a pool would finish, as the plan saw it `at` some moment."""

    at: float
    finish: float


class PoolUsage(NamedTuple):
    slots: int
    tasks: int
    finish: float
    idle: float  # as a fraction of the run


@dataclass
class Lane:
    """The tasks of one slot, in order."""

    name: str
    pool: str
    tasks: list[TaskInterval] = field(default_factory=list)

    @property
    def busy(self) -> float:
        return sum(task.stop - task.start for task in self.tasks)

    @property
    def finish(self) -> float:
        return self.tasks[-1].stop if self.tasks else 0.0


@dataclass
class Timeline:
    """A run. Its times are seconds from the first task, with the pauses cut out."""

    lanes: list[Lane]
    length: float
    bound: float
    critical_path: float  # with each of its tasks on the faster device
    tasks: dict[str, Counter[str]]  # by prefix, the busiest first, and then by pool
    pauses: list[Pause]
    projections: dict[str, list[ProjectedFinish]]  # by pool
    is_whole: bool

    def pools(self) -> dict[str, PoolUsage]:
        """The totals of each pool that has a slot."""
        usage = {}
        for pool in POOLS:
            if lanes := [lane for lane in self.lanes if lane.pool == pool]:
                busy = sum(lane.busy for lane in lanes)
                usage[pool] = PoolUsage(
                    slots=len(lanes),
                    tasks=sum(len(lane.tasks) for lane in lanes),
                    finish=max(lane.finish for lane in lanes),
                    idle=max(0.0, 1 - busy / (len(lanes) * self.length)),
                )
        return usage


@dataclass
class _Computation:
    """Tasks with no pause between them."""

    spans: list[TaskSpan]
    start: float
    stop: float
    offset: float  # added to the scheduler's clock, it gives the timeline's


def build_timeline(recording: Recording, last: float | None = None) -> Timeline | None:
    """The tasks that ended in the `last` seconds, or all of them. None if there are none."""
    spans = [s for s in recording.spans if last is None or s.stop >= recording.now - last]
    if not spans:
        return None
    computations = _split_at_pauses(spans)
    labels = {
        each: label(each.prefix, [function.rpartition(":")[0] for function in each.functions])
        for each in {span.signature for span in spans}
    }
    worker_lanes = _empty_lanes(spans, recording.workers)
    tasks: dict[str, Counter[str]] = defaultdict(Counter)
    busy: dict[str, float] = defaultdict(float)
    slots = Counter(lane.pool for own in worker_lanes.values() for lane in own)
    bound = paths = 0.0
    for computation in computations:
        path, on_path = _critical_path(computation.spans, recording.speedups)
        work = _divided_work(computation.spans, recording.speedups, slots)
        # Clocks that jitter, and tasks that secede, can seem to fill a slot twice over.
        bound += min(max(path, work), computation.stop - computation.start)
        paths += min(path, computation.stop - computation.start)
        for span in computation.spans:
            prefix, offset = labels[span.signature], computation.offset
            interval = TaskInterval(
                span.start + offset, span.stop + offset, prefix, span in on_path
            )
            _add_to_free_lane(worker_lanes[span.worker, span.pool], interval)
            tasks[prefix]["gpu" if span.pool == "gpu" else "cpu"] += 1
            busy[prefix] += span.stop - span.start

    lanes = [lane for own in worker_lanes.values() for lane in own]
    return Timeline(
        lanes=lanes,
        length=max(sum(each.stop - each.start for each in computations), 1e-6),
        bound=max(bound, 1e-6),
        critical_path=paths,
        tasks={prefix: tasks[prefix] for prefix in sorted(tasks, key=lambda name: -busy[name])},
        pauses=[
            Pause(after.start + after.offset, after.start - before.stop)
            for before, after in pairwise(computations)
        ],
        projections=_projections(recording, computations),
        is_whole=recording.is_whole or len(spans) < len(recording.spans),
    )


def _split_at_pauses(spans: list[TaskSpan]) -> list[_Computation]:
    first, *rest = sorted(spans, key=lambda span: span.start)
    computations = [_Computation([first], first.start, first.stop, offset=-first.start)]
    for span in rest:
        current = computations[-1]
        if (gap := span.start - current.stop) > MIN_PAUSE:
            computations.append(_Computation([span], span.start, span.stop, current.offset - gap))
        else:
            current.spans.append(span)
            current.stop = max(current.stop, span.stop)
    return computations


def _empty_lanes(
    spans: list[TaskSpan], present: Mapping[str, WorkerSlots]
) -> dict[tuple[str, str], list[Lane]]:
    """The lanes of each worker and pool, also of workers that have left, in the order drawn."""
    workers = {(address, worker.pool): worker for address, worker in present.items()}
    for span in spans:
        if (span.worker, span.pool) not in workers:
            name = present[span.worker].name if span.worker in present else span.worker
            workers[span.worker, span.pool] = WorkerSlots(name, span.pool, span.threads)

    def order(place: tuple[str, str]) -> tuple[int, str]:
        worker = workers[place]
        padded = re.sub(r"\d+", lambda number: number[0].zfill(9), worker.name)  # 9 before 10
        return LANE_GROUPS.index(worker.pool), padded

    lanes = {}
    for place in sorted(workers, key=order):
        worker = workers[place]
        name = worker.name.rpartition("://")[2]
        lanes[place] = [
            Lane(f"{name} #{thread}" if worker.threads > 1 else name, worker.pool)
            for thread in range(worker.threads)
        ]
    return lanes


def _add_to_free_lane(lanes: list[Lane], task: TaskInterval) -> None:
    lane = min(lanes, key=lambda lane: max(task.start, lane.finish))
    if lane.tasks and lane.finish > task.start:  # that task had seceded, and so given up its slot
        lane.tasks[-1] = lane.tasks[-1]._replace(stop=task.start)
    lane.tasks.append(task)


def _projections(
    recording: Recording, computations: list[_Computation]
) -> dict[str, list[ProjectedFinish]]:
    """The projections that were made during a computation, on the timeline's clock."""
    starts = [computation.start for computation in computations]
    found: dict[str, list[ProjectedFinish]] = defaultdict(list)
    for at, finishes in recording.projections:
        # A computation's first plan is made just before its first task starts.
        index = bisect_right(starts, at + MIN_PAUSE / 2) - 1
        if index < 0 or at > computations[index].stop:
            continue
        computation = computations[index]
        now = max(at, computation.start) + computation.offset
        for pool, finish in finishes.items():
            found[pool].append(ProjectedFinish(now, max(now, finish + computation.offset)))
    return {pool: found[pool] for pool in POOLS if pool in found}


def _critical_path(
    spans: list[TaskSpan], speedups: Mapping[Signature, float | None]
) -> tuple[float, set[TaskSpan]]:
    """The longest chain of dependent tasks, with each on its faster device, and its seconds."""
    ends: dict[
        TaskSpan, tuple[float, TaskSpan | None]
    ] = {}  # the longest chain to each, and by which input
    made_by: dict[int, TaskSpan] = {}
    for span in sorted(spans, key=lambda span: span.stop):
        took, speedup = span.stop - span.start, speedups.get(span.signature) or 1.0
        on_other_pool = took * speedup if span.pool == "gpu" else took / speedup
        inputs = (made_by[key] for key in span.inputs if key in made_by)
        previous = max(inputs, key=lambda earlier: ends[earlier][0], default=None)
        ends[span] = min(took, on_other_pool) + (ends[previous][0] if previous else 0.0), previous
        made_by[span.result] = span
    chain = [max(ends, key=lambda span: ends[span][0])]
    while previous := ends[chain[-1]][1]:
        chain.append(previous)
    return ends[chain[0]][0], set(chain) if len(chain) > 1 else set()


def _divided_work(
    spans: list[TaskSpan], speedups: Mapping[Signature, float | None], slots: Counter[str]
) -> float:
    """The time that the pools' work would take if it were split evenly."""
    seconds: dict[Signature, Counter[str]] = defaultdict(Counter)
    for span in spans:
        seconds[span.signature][span.pool] += span.stop - span.start  # type: ignore[assignment]
    work = [
        MeasuredWork(took["cpu"] + took["host"], took["gpu"], speedups.get(signature))
        for signature, took in seconds.items()
    ]
    return lower_bound(work, slots["cpu"] + slots["host"], slots["gpu"])


def lower_bound(work: Iterable[MeasuredWork], cpus: int, gpus: int) -> float:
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
        to_balance = (cpu / cpus - gpu / gpus) / (1 / cpus + 1 / (speedup * gpus))
        moved = min(seconds, max(0.0, to_balance))
        cpu, gpu = cpu - moved, gpu + moved / speedup
    return max(cpu / max(cpus, 1), gpu / max(gpus, 1))
