"""Lays out the charts of the report and the dashboard, in pixels. Templates draw them as SVG."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dask_hybrid.scheduler.diagnostics.timeline import Lane, Pause, Timeline

WIDTH = 1100
LEFT_MARGIN = 124  # for a slot's name
RIGHT_MARGIN = 58  # for its idle time
PLOT_WIDTH = WIDTH - LEFT_MARGIN - RIGHT_MARGIN
POOL_HEADING_HEIGHT = 22
MIN_BAR_WIDTH = 1.5  # below it, neighbouring tasks are drawn as one bar
# Without green and blue, which stand for the pools.
PALETTE = ("#e8913a", "#8268b8", "#3aa6b9", "#d4587a", "#c9b037", "#8c6552", "#53627c", "#e6a3c8")
GREY = "#a9b0ba"


class Tick(NamedTuple):
    seconds: float
    text: str


@dataclass(frozen=True)
class TimeAxis:
    """The horizontal axis, which both charts share."""

    seconds: float
    pauses: list[Pause]
    y: int

    width = WIDTH
    left = LEFT_MARGIN
    right = LEFT_MARGIN + PLOT_WIDTH

    @property
    def ticks(self) -> list[Tick]:
        return _ticks(self.seconds, most=10)

    def x(self, seconds: float) -> float:
        return round(self.left + PLOT_WIDTH * min(seconds / self.seconds, 1.0), 1)


@dataclass
class Bar:
    """One task, or several neighbours that are too short to tell apart."""

    start: float
    stop: float
    prefix: str
    is_critical: bool
    tasks: int = 1


class SlotRow(NamedTuple):
    name: str
    y: int
    idle: float  # as a fraction of the run
    bars: list[Bar]


class SlotsChart(NamedTuple):
    """A row for each slot, with a bar for each task."""

    axis: TimeAxis
    rows: dict[str, list[SlotRow]]  # by pool
    bar_height: int
    has_labels: bool

    def bar_width(self, bar: Bar) -> float:
        width = PLOT_WIDTH * (bar.stop - bar.start) / self.axis.seconds
        gap = 0.8 if width > 4 else 0.0
        return round(max(0.6, width - gap), 1)


class ProjectionsChart(NamedTuple):
    """Each pool's projected finish, against the time at which it was projected."""

    axis: TimeAxis
    top: int
    ceiling: float  # the seconds at the top

    @property
    def ticks(self) -> list[Tick]:
        return _ticks(self.ceiling, most=4)

    def y(self, seconds: float) -> float:
        return round(self.axis.y - (self.axis.y - self.top) * min(seconds / self.ceiling, 1.0), 1)


def assign_colours(prefixes: Collection[str], previous: Mapping[str, str] = {}) -> dict[str, str]:
    """A colour each for the first prefixes, and grey for the rest. They keep a `previous` one."""
    kept = {name: previous[name] for name in prefixes if previous.get(name, GREY) != GREY}
    free = (colour for colour in PALETTE if colour not in kept.values())
    return {name: kept.get(name) or next(free, GREY) for name in prefixes}


def slots_chart(run: Timeline) -> SlotsChart:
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
        axis=TimeAxis(run.length, run.pauses, y + 4),
        rows=rows,
        bar_height=row_height - (3 if row_height > 12 else 1),
        has_labels=row_height >= 11,
    )


def _bars(lane: Lane, pixel: float) -> list[Bar]:
    """The lane's tasks, with the shortest merged. `pixel` is the seconds that one stands for."""
    thin = MIN_BAR_WIDTH * pixel
    bars: list[Bar] = []
    for task in lane.tasks:
        if bars and task.stop - task.start < thin:
            last = bars[-1]
            holds_thin_tasks = last.stop - last.start < thin * last.tasks
            continues_it = last.prefix == task.prefix and task.start - last.stop < thin / 3
            shares_its_pixel = task.stop - last.start < pixel / 2
            if holds_thin_tasks and (continues_it or shares_its_pixel):
                last.stop = task.stop
                last.tasks += 1
                last.is_critical |= task.is_critical
                continue
        bars.append(Bar(*task))
    return bars


def projections_chart(run: Timeline) -> ProjectionsChart:
    latest = max((p.finish for line in run.projections.values() for p in line), default=0.0)
    # An early guess may be wild, and must not flatten the rest.
    ceiling = 1.08 * max(run.length, min(latest, 2 * run.length))
    return ProjectionsChart(TimeAxis(run.length, run.pauses, y=200), top=10, ceiling=ceiling)


def _ticks(end: float, most: int) -> list[Tick]:
    """Round times from zero to `end` seconds, in about `most` steps."""
    if end < 1:
        unit, name = 0.001, "ms"
    elif end < 300:
        unit, name = 1, "s"
    elif end < 18_000:
        unit, name = 60, "min"
    else:
        unit, name = 3600, "h"
    rough = end / unit / most
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    count = int(end / unit / step) + 1
    return [Tick(i * step * unit, f"{i * step:g} {name}") for i in range(count)]
