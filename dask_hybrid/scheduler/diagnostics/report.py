"""`dh.report`: a run as one self-contained HTML file. The dashboard serves the same page.

`build_timeline` works out what every slot did and how short the run could have been. The charts lay
that out in pixels, and templates draw them as SVG.
"""

from __future__ import annotations

import asyncio
import math
import os
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.utils import natural_sort_key, parse_timedelta

from dask_hybrid.core.display import label, render
from dask_hybrid.core.durations import Signature
from dask_hybrid.scheduler.diagnostics import snapshot
from dask_hybrid.scheduler.diagnostics.snapshot import Recording, WorkerSlots, ask_scheduler
from dask_hybrid.scheduler.diagnostics.status import alarms, data_tables, read_fresh_status
from dask_hybrid.scheduler.policy.core import TaskSpan

if TYPE_CHECKING:
    from distributed import Client, Scheduler

MIN_PAUSE = 2.0  # seconds with no task on any worker that separate two computations
POOLS = ("gpu", "cpu")
LANE_GROUPS = (*POOLS, "host")  # the values of `TaskSpan.pool`, in the order drawn

WIDTH = 1100
LEFT_MARGIN = 124  # for a slot's name
RIGHT_MARGIN = 58  # for its idle time
PLOT_WIDTH = WIDTH - LEFT_MARGIN - RIGHT_MARGIN
POOL_HEADING_HEIGHT = 22
MIN_BAR_WIDTH = 1.5  # below it, neighbouring tasks are drawn as one bar
# An axis that is shorter than the first figure counts in units of the second.
UNITS = ((1, 0.001, "ms"), (300, 1, "s"), (18_000, 60, "min"), (math.inf, 3600, "h"))
# Without green and blue, which stand for the pools.
PALETTE = ("#e8913a", "#8268b8", "#3aa6b9", "#d4587a", "#c9b037", "#8c6552", "#53627c", "#e6a3c8")
GREY = "#a9b0ba"


def report(
    client: Client | None = None,
    path: str | os.PathLike[str] = "dask-hybrid-report.html",
    *,
    last: str | float | timedelta | None = None,
) -> Any:
    """Write what every slot did, its idle time, and the run's distance from the lower bound.

    Call it after computing. The file needs no network and runs no script.

    Parameters
    ----------
    client : distributed.Client, optional
        By default the current one. Await the result if it is asynchronous.
    path : str or Path
        Where to write, on the client. Missing folders are made.
    last : duration, optional
        Only the tasks that ended this recently, such as ``"5 minutes"``. By default, all since
        the plugin was registered, up to the 20,000 that it remembers.

    Returns
    -------
    Path
        The file.

    Examples
    --------
    >>> x.map_blocks(f).compute()
    >>> dh.report(client, "run.html")
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(
            f"{target} is a folder. Name a file, such as {target / 'run.html'}."
        )

    seconds = None if last is None else _parse_last(last)

    def write(page: bytes) -> Path:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(page)
        return target

    return ask_scheduler(client, report_page, seconds, then=write)


def _parse_last(last: str | float | timedelta) -> float:
    try:
        if (seconds := float(parse_timedelta(last))) > 0:
            return seconds
    except (ValueError, KeyError, TypeError, IndexError):
        pass
    raise ValueError(f'last is {last!r}; it must be a duration such as "5 minutes".')


async def report_page(scheduler: Scheduler, last: float | None = None) -> bytes:
    """The page for the tasks of the `last` seconds. It is drawn off the scheduler's event loop."""
    state, recording = await read_fresh_status(scheduler), snapshot.recording(scheduler)
    page = await asyncio.to_thread(_render, state, recording, last)
    return page.encode(errors="backslashreplace")


def _render(state: dict[str, Any], recording: Recording, last: float | None) -> str:
    run = build_timeline(recording, last)
    learned = {label(row["prefix"], row["functions"]): row for row in reversed(state["prefixes"])}
    return render(
        "report.html",
        **page_values(state, run),
        learned=learned,
        finishes=run and _finish_axis(run),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def page_values(
    state: dict[str, Any], run: Timeline | None, colours: Mapping[str, str] = {}
) -> dict[str, Any]:
    """What the report and the dashboard both show. A prefix keeps its colour in `colours`."""
    return {
        "state": state,
        "alarms": alarms(state),
        "data_tables": data_tables(state),
        "run": run,
        "colours": _assign_colours(run.tasks if run else (), colours),
        "slots": run and _slots_chart(run),
    }


# The timeline


class TaskInterval(NamedTuple):
    """One task or, in a chart, several neighbours that are too short to tell apart."""

    start: float
    stop: float
    prefix: str
    is_critical: bool = False  # whether it is on the longest chain of dependent tasks
    tasks: int = 1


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

    def order(place: tuple[str, str]) -> tuple[int, list[str | int]]:
        return LANE_GROUPS.index(workers[place].pool), natural_sort_key(workers[place].name)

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
    # The longest chain to each, and by which input.
    ends: dict[TaskSpan, tuple[float, TaskSpan | None]] = {}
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
    """The shortest time for the work, were it divisible at will and free of dependencies."""
    cpus, gpus = slots["cpu"] + slots["host"], slots["gpu"]
    cpu = gpu = 0.0  # slot-seconds
    movable: dict[float, float] = defaultdict(float)  # seconds on a CPU, by speedup
    for span in spans:
        took, speedup = span.stop - span.start, speedups.get(span.signature)
        if speedup and cpus and gpus:
            movable[speedup] += took * speedup if span.pool == "gpu" else took
        elif span.pool == "gpu":
            gpu += took
        else:
            cpu += took
    cpu += sum(movable.values())
    for speedup, seconds in sorted(movable.items(), reverse=True):
        to_balance = (cpu / cpus - gpu / gpus) / (1 / cpus + 1 / (speedup * gpus))
        moved = min(seconds, max(0.0, to_balance))
        cpu, gpu = cpu - moved, gpu + moved / speedup
    return max(cpu / max(cpus, 1), gpu / max(gpus, 1))


# The charts


class Axis(NamedTuple):
    """Lays the times from zero to `seconds` out between two pixels."""

    seconds: float
    start: int
    end: int

    def at(self, seconds: float) -> float:
        return round(self.start + (self.end - self.start) * min(seconds / self.seconds, 1.0), 1)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """The pixels and labels of round times, in about `most` steps."""
        unit, name = next((unit, name) for below, unit, name in UNITS if self.seconds < below)
        rough = self.seconds / unit / most
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        count = int(self.seconds / unit / step) + 1
        return [(self.at(i * step * unit), f"{i * step:g} {name}") for i in range(count)]


class SlotRow(NamedTuple):
    name: str
    y: int
    idle: float  # as a fraction of the run
    bars: list[TaskInterval]


class SlotsChart(NamedTuple):
    """A row for each slot, with a bar for each task."""

    axis: Axis
    bottom: int
    rows: dict[str, list[SlotRow]]  # by pool
    bar_height: int
    has_labels: bool
    width: int = WIDTH

    def bar_width(self, bar: TaskInterval) -> float:
        width = PLOT_WIDTH * (bar.stop - bar.start) / self.axis.seconds
        gap = 0.8 if width > 4 else 0.0
        return round(max(0.6, width - gap), 1)


def _assign_colours(prefixes: Collection[str], previous: Mapping[str, str]) -> dict[str, str]:
    """A colour each for the first prefixes, and grey for the rest. They keep a `previous` one."""
    kept = {name: previous[name] for name in prefixes if previous.get(name, GREY) != GREY}
    free = (colour for colour in PALETTE if colour not in kept.values())
    return {name: kept.get(name) or next(free, GREY) for name in prefixes}


def _slots_chart(run: Timeline) -> SlotsChart:
    row_height = max(2, min(24, 640 // len(run.lanes)))
    rows: dict[str, list[SlotRow]] = {}
    y = 0
    for lane in run.lanes:
        if lane.pool not in rows:
            rows[lane.pool] = []
            y += POOL_HEADING_HEIGHT
        idle = max(0.0, 1 - lane.busy / run.length)
        rows[lane.pool].append(SlotRow(lane.name, y, idle, _bars(lane, run.length / PLOT_WIDTH)))
        y += row_height
    return SlotsChart(
        axis=Axis(run.length, LEFT_MARGIN, LEFT_MARGIN + PLOT_WIDTH),
        bottom=y + 4,
        rows=rows,
        bar_height=row_height - (3 if row_height > 12 else 1),
        has_labels=row_height >= 11,
    )


def _bars(lane: Lane, pixel: float) -> list[TaskInterval]:
    """The lane's tasks, with the shortest merged. `pixel` is the seconds that one stands for."""
    thin = MIN_BAR_WIDTH * pixel
    bars: list[TaskInterval] = []
    for task in lane.tasks:
        if bars and task.stop - task.start < thin:
            last = bars[-1]
            holds_thin_tasks = last.stop - last.start < thin * last.tasks
            continues_it = last.prefix == task.prefix and task.start - last.stop < thin / 3
            shares_its_pixel = task.stop - last.start < pixel / 2
            if holds_thin_tasks and (continues_it or shares_its_pixel):
                is_critical = last.is_critical or task.is_critical
                bars[-1] = last._replace(
                    stop=task.stop, is_critical=is_critical, tasks=last.tasks + 1
                )
                continue
        bars.append(task)
    return bars


def _finish_axis(run: Timeline) -> Axis:
    """The vertical axis of the chart of projected finishes. It shares the slots' horizontal one."""
    latest = max((p.finish for line in run.projections.values() for p in line), default=0.0)
    # An early guess may be wild, and must not flatten the rest.
    return Axis(1.08 * max(run.length, min(latest, 2 * run.length)), start=200, end=10)
