"""Where the marks of each chart go. The templates draw them as SVG."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dask_hybrid.diagnostics.formatting import counted, duration
from dask_hybrid.diagnostics.timeline import Lane, Timeline

WIDTH = 1100
LEFT, RIGHT = 124, 58  # room for a slot's name, and for its idle time
PLOT = WIDTH - LEFT - RIGHT
# Without green and blue, which stand for the pools.
PALETTE = ("#e8913a", "#8268b8", "#3aa6b9", "#d4587a", "#c9b037", "#8c6552", "#53627c", "#e6a3c8")
OTHER = "#a9b0ba"
THIN = 1.5  # pixels below which neighbouring tasks are drawn as one


def colours(prefixes: Collection[str], kept: Mapping[str, str] = {}) -> dict[str, str]:
    """The first prefixes get a colour each, which is that in `kept` if they have one."""
    old = {name: kept[name] for name in prefixes if kept.get(name, OTHER) != OTHER}
    free = (colour for colour in PALETTE if colour not in old.values())
    return {name: old.get(name) or next(free, OTHER) for name in prefixes}


def slots_chart(run: Timeline, colour: dict[str, str]) -> dict[str, Any]:
    scale = PLOT / run.length
    pitch = max(2, min(24, 640 // len(run.lanes)))
    groups, y = [], 0
    for pool in run.pools():
        y += 22
        lanes = []
        for lane in (lane for lane in run.lanes if lane.pool == pool):
            bars = [
                (round(LEFT + x, 1), round(max(0.6, w - 0.8 * (w > 4)), 1), colour[name], tip)
                for x, w, name, tip in _bars(lane, scale)
            ]
            idle = max(0.0, 1 - lane.busy / run.length)
            lanes.append({"name": lane.name, "y": y, "bars": bars, "idle": idle})
            y += pitch
        groups.append({"pool": pool, "y": lanes[0]["y"], "lanes": lanes})
    return {
        **_frame(run, y + 4),
        "groups": groups,
        "bar": pitch - (3 if pitch > 12 else 1),
        "labelled": pitch >= 11,
        "bound": round(LEFT + run.bound * scale, 1),
    }


def _bars(lane: Lane, scale: float) -> Iterator[tuple[float, float, str, str]]:
    merged: list[list[Any]] = []
    for start, stop, name in lane.bars:
        if merged and (stop - start) * scale < THIN:
            first, end, other, count = merged[-1]
            if (end - first) * scale < THIN * count and (
                (other == name and (start - end) * scale < THIN / 3) or (stop - first) * scale < 0.5
            ):
                merged[-1] = [first, stop, other, count + 1]
                continue
        merged.append([start, stop, name, 1])
    for start, stop, name, count in merged:
        what = name if count == 1 else f"{name}, {counted(count, 'task')}"
        yield start * scale, (stop - start) * scale, name, f"{what}: {duration(stop - start)}"


def projections_chart(run: Timeline) -> dict[str, Any]:
    """Each pool's projected finish against the time at which it was projected."""
    top, bottom = 10, 200
    highest = max((finish for line in run.projections.values() for _, finish in line), default=0.0)
    # An early guess may be wild, and must not flatten the rest.
    ceiling = 1.08 * max(run.length, min(highest, 2 * run.length))

    def y(seconds: float) -> float:
        return round(bottom - (bottom - top) * min(seconds / ceiling, 1.0), 1)

    def x(seconds: float) -> float:
        return round(LEFT + PLOT * min(seconds / run.length, 1.0), 1)

    paths = {}
    for pool, ((at, finish), *rest) in run.projections.items():
        steps = "".join(f"H{x(at)}V{y(finish)}" for at, finish in rest)
        paths[pool] = f"M{x(at)} {y(finish)}{steps}H{x(run.projections[pool][-1][1])}"
    return {
        **_frame(run, bottom),
        "paths": paths,
        "levels": [(y(at), text) for at, text in _ticks(ceiling, 4)],
        "end": y(run.length),
    }


def _frame(run: Timeline, bottom: int) -> dict[str, Any]:
    scale = PLOT / run.length
    return {
        "width": WIDTH,
        "left": LEFT,
        "right": LEFT + PLOT,
        "bottom": bottom,
        "ticks": [(round(LEFT + at * scale, 1), text) for at, text in _ticks(run.length, 10)],
        "pauses": [(round(LEFT + at * scale, 1), length) for at, length in run.pauses],
    }


def _ticks(end: float, most: int) -> list[tuple[float, str]]:
    unit, name = next(
        (unit, name)
        for limit, unit, name in (
            (1, 1e-3, "ms"),
            (300, 1, "s"),
            (18_000, 60, "min"),
            (math.inf, 3600, "h"),
        )
        if end < limit
    )
    rough = end / unit / most
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [(i * step * unit, f"{i * step:g} {name}") for i in range(int(end / unit / step) + 1)]
