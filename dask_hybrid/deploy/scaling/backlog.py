"""The work that a scheduler has left, with its cost in each pool, also in one that is empty."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from time import monotonic
from typing import TYPE_CHECKING

from dask_hybrid.deploy.scaling.sizing import Work
from dask_hybrid.devices.current import is_gpu_resource
from dask_hybrid.scheduler.plugin import active_plugin
from dask_hybrid.scheduler.policy.cluster import UNKNOWN_SPEEDUP

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_hybrid.core.durations.curves import Durations, Signature
    from dask_hybrid.scheduler.manager import Manager

UNKNOWN_SECONDS = 0.5  # as Dask guesses
SHORTEST = 0.001
SAMPLE = 100  # of Dask's own queue


def manager_of(scheduler: Scheduler) -> Manager | None:
    plugin = active_plugin(scheduler)
    return plugin.manager if plugin else None


def backlog(scheduler: Scheduler, emulated: bool) -> list[Work]:
    manager = manager_of(scheduler)
    return [*(_managed(manager, emulated) if manager else ()), *_unmanaged(scheduler, manager)]


def _managed(manager: Manager, emulated: bool) -> Iterator[Work]:
    state, now = manager.policy.state, monotonic()
    elapsed: dict[tuple[Signature, str], float] = {}
    for worker in state.workers.values():
        for task in worker.running:
            what = task.kind.signature, worker.pool
            elapsed[what] = max(elapsed.get(what, 0.0), now - task.start)
    tasks: Counter[tuple[Signature, str | None]] = Counter()
    for job in state.queue.jobs:
        for kind, task_set in job.task_sets.items():
            # Later stages count too: a GPU is not given back between two iterations.
            tasks[kind.signature, kind.pool] += task_set.left
    for (model, only), count in (+tasks).items():
        known = _measured(state.durations, model, emulated)
        if not known:
            guesses = elapsed.get((model, "cpu"), 0.0), elapsed.get((model, "gpu"), 0.0)
            known = {"cpu": max(UNKNOWN_SECONDS, 2 * max(guesses))}
        speedup = UNKNOWN_SPEEDUP if model.functions else 1.0
        cpu = known.get("cpu") or max(known["gpu"] * speedup, elapsed.get((model, "cpu"), 0.0))
        seconds = {"cpu": cpu, "gpu": known.get("gpu") or cpu / speedup}
        yield Work(count, {only: seconds[only]} if only else seconds)


def _measured(durations: Durations, model: Signature, emulated: bool) -> dict[str, float]:
    nbytes = durations.typical_size(model)
    known: dict[str, float] = {}
    for hardware, curve in durations.curves.get(model, {}).items():
        seconds = curve.predict(nbytes)
        if seconds is not None and (hardware.emulated == emulated or not model.functions):
            known[hardware.pool] = max(min(known.get(hardware.pool, seconds), seconds), SHORTEST)
    return known


def _unmanaged(scheduler: Scheduler, manager: Manager | None) -> Iterator[Work]:
    """What Dask places itself. Only a GPU resource or a GPU-only function ties it to GPUs."""
    records = manager.records if manager else {}
    placed = (ts for worker in scheduler.workers.values() for ts in worker.processing)
    weight = max(len(scheduler.queued) / SAMPLE, 1.0)
    tasks: dict[tuple[str, str], float] = {}
    for ts, count in chain(
        ((ts, 1.0) for ts in chain(placed, scheduler.unrunnable)),
        ((ts, weight) for ts in islice(scheduler.queued, SAMPLE)),
    ):
        if (record := records.get(ts.key)) and record.task:
            continue
        on_gpu = any(map(is_gpu_resource, ts.resource_restrictions or ()))
        pool = "gpu" if on_gpu or (record and record.kind.pool == "gpu") else "cpu"
        tasks[ts.prefix.name, pool] = tasks.get((ts.prefix.name, pool), 0.0) + count
    for (name, pool), count in tasks.items():
        prefix = scheduler.task_prefixes[name]
        guess = max(UNKNOWN_SECONDS, 2 * prefix.max_exec_time)
        seconds = prefix.duration_average if prefix.duration_average >= 0 else guess
        yield Work(count, {pool: max(seconds, SHORTEST)})
