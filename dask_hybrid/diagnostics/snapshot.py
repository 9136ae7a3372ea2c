"""The one place that reads the plugin's books. It runs on the scheduler's event loop.

Each reading is bounded, whatever the number of tasks, and gives plain data.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask_hybrid.diagnostics.timeline import Recording, WorkerSlots
from dask_hybrid.durations.curves import Signature, size_class
from dask_hybrid.scheduler.analysis import is_unmanageable
from dask_hybrid.scheduler.plugin import active_plugin
from dask_hybrid.scheduler.policy.journal import Totals
from dask_hybrid.scheduler.policy.split import POOLS

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState

    from dask_hybrid.scheduler.manager import Manager
    from dask_hybrid.scheduler.policy.journal import Decision
    from dask_hybrid.scheduler.policy.snapshot import PlanningSnapshot
    from dask_hybrid.scheduler.policy.tasks import Task

MOST_PREFIXES = 100
MOST_JOBS = 20
RECENT = 2000  # placements that show whether a prefix has had a choice of pool
EXAMPLES = 5  # tasks whose story stands for a prefix


class PluginUnavailableError(RuntimeError):
    """The scheduler has no working plugin."""


def manager_of(scheduler: Scheduler) -> Manager:
    plugin, remedy = active_plugin(scheduler), "client.register_plugin(dh.HybridScheduler())"
    if plugin is not None and plugin.failure is not None:
        raise PluginUnavailableError(
            f"HybridScheduler failed with {plugin.failure!r}, so Dask schedules all tasks itself. "
            f"The scheduler's log has the traceback. To resume, call {remedy}."
        )
    if plugin is None or plugin.manager is None or plugin not in scheduler.plugins.values():
        state = "is not registered on" if plugin is None else "was unregistered from"
        raise PluginUnavailableError(
            f"HybridScheduler {state} this cluster. Call {remedy} before computing."
        )
    return plugin.manager


def overview(scheduler: Scheduler) -> dict[str, Any]:
    """The pools, the prefixes and the queue as they are now."""
    manager, now = manager_of(scheduler), monotonic()
    state, snapshot = manager.policy.state, _snapshot(manager)
    return {
        "emulated": _is_emulated(manager),
        "pools": {pool: _pool(manager, pool, snapshot, now) for pool in POOLS},
        "prefixes": _prefixes(manager, snapshot),
        "queue": {
            "order": state.queue.discipline,
            "length": len(state.queue.jobs),
            "held": sum(job.ready for job in state.queue.jobs),
            "jobs": _jobs(snapshot, now) if snapshot else [],
        },
        "stranded": [
            {"prefix": kind.signature.prefix, "reason": reason}
            for kind, reason in islice(manager.stranded.items(), MOST_PREFIXES)
        ],
        "problems": dict(manager.tracker.problems),
        "copies": {node: dict(done) for node, done in manager.prefetcher.progress().items()},
    }


def _snapshot(manager: Manager) -> PlanningSnapshot | None:
    policy = manager.policy
    return policy.dispatcher.look(monotonic()) if policy.state.queue.jobs else None


def _is_emulated(manager: Manager) -> bool:
    return any(worker.hardware.emulated for worker in manager.tracker.workers.values())


def _pool(
    manager: Manager, pool: str, snapshot: PlanningSnapshot | None, now: float
) -> dict[str, Any]:
    workers = [worker for worker in manager.tracker.workers.values() if worker.pool == pool]
    finish = snapshot.finishes().get(pool) if snapshot else None
    return {
        "workers": len(workers),
        "slots": sum(worker.threads for worker in workers),
        "devices": sorted({worker.hardware.model for worker in workers}),
        "running": sum(min(len(w.running) + w.others, w.threads) for w in workers),
        "tasks": sum(t.tasks.get(pool, 0) for t in manager.policy.journal.totals.values()),
        "finish_in": max(0.0, finish + snapshot.at - now)
        if snapshot and finish is not None
        else None,
    }


def _prefixes(manager: Manager, snapshot: PlanningSnapshot | None) -> list[dict[str, Any]]:
    journal = manager.policy.journal
    left: dict[Signature, list[int]] = defaultdict(lambda: [0, 0, 0])
    for job in manager.policy.state.queue.jobs:
        for task_set in job.task_sets.values():
            counts = left[task_set.kind.signature]
            counts[0] += task_set.left
            counts[1] += task_set.sent
            counts[2] += task_set.waiting + task_set.parked
    planned: dict[Signature, dict[str, float]] = defaultdict(lambda: dict.fromkeys(POOLS, 0.0))
    for bucket in (
        (bucket for buckets in snapshot.buckets.values() for bucket in buckets) if snapshot else ()
    ):
        for pool in POOLS:
            planned[bucket.kind.signature][pool] += max(0.0, snapshot.overall.share(bucket, pool))  # type: ignore[union-attr]
    offered: dict[Signature, set[str]] = defaultdict(set)
    for entry in islice(reversed(journal.decisions), RECENT):
        offered[entry.signature].update(entry.estimates)
    models = sorted(
        dict.fromkeys([*left, *reversed(journal.totals)]), key=lambda m: not m.functions
    )
    rows = []
    for model, learned in _learned(manager, models[:MOST_PREFIXES]).items():
        totals, (unfinished, sent, waiting) = journal.totals.get(model) or Totals(), left[model]
        rows.append(
            {
                **learned,
                "tasks": {pool: totals.tasks[pool] for pool in POOLS},
                "busy_seconds": {pool: float(totals.seconds[pool]) for pool in POOLS},
                "planned": {pool: round(tasks) for pool, tasks in planned[model].items()},
                "sent": sent,
                "held": unfinished - sent - waiting,
                "waiting": waiting,
                "offered": sorted(offered[model]),
                "counts": dict(totals.counts),
            }
        )
    return rows


def _learned(manager: Manager, models: Iterable[Signature]) -> dict[Signature, dict[str, Any]]:
    """Seconds a task on each pool's fastest device, at the input size that was seen last."""
    durations = manager.policy.state.durations
    present = {worker.hardware for worker in manager.tracker.workers.values()}
    found = {}
    for model in models:
        nbytes = durations.typical_size(model)
        seconds: dict[str, float | None] = dict.fromkeys(POOLS)
        for hardware in present:
            curve = durations.find(model, hardware)
            if curve and curve.knows(size_class(nbytes)):
                both = seconds[hardware.pool], curve.predict(nbytes)
                seconds[hardware.pool] = min(s for s in both if s is not None)
        if not model.functions and (totals := manager.policy.journal.totals.get(model)):
            seconds |= {pool: totals.seconds[pool] / tasks for pool, tasks in totals.tasks.items()}
        cpu, gpu = seconds["cpu"], seconds["gpu"]
        found[model] = {
            "prefix": model.prefix,
            "functions": [function.rpartition(":")[0] for function in model.functions],
            "seconds": seconds,
            "speedup": cpu / gpu if model.functions and cpu and gpu else None,
        }
    return found


def _jobs(snapshot: PlanningSnapshot, now: float) -> list[dict[str, Any]]:
    return [
        {
            "client": job.client,
            "prefixes": sorted({kind.signature.prefix for kind in job.task_sets})[:8],
            "age": now - job.arrived,
            "tasks": job.total,
            "left": job.left,
            "held": job.ready,
            "seconds_left": snapshot.work_left(job),
        }
        for job in islice((job for job in snapshot.jobs if job.left), MOST_JOBS)
    ]


def recording(scheduler: Scheduler, most: int | None = None) -> Recording:
    """What the slots did, or their `most` recent tasks. It may be read from any thread."""
    manager = manager_of(scheduler)
    journal, workers = manager.policy.journal, manager.tracker.workers
    spans = list(islice(reversed(journal.spans), most))
    models = [model for model in reversed(journal.totals) if model.functions]
    models += [model for model in reversed(journal.totals) if not model.functions]
    return Recording(
        now=monotonic(),
        spans=spans,
        is_whole=len(spans) < (most or journal.spans.maxlen or 0),
        projections=[(at, dict(finish)) for at, finish in journal.projections],
        workers={
            address: WorkerSlots(str(scheduler.workers[address].name), worker.pool, worker.threads)
            for address, worker in workers.items()
            if address in scheduler.workers
        },
        speedups={m: x["speedup"] for m, x in _learned(manager, models[:MOST_PREFIXES]).items()},
        emulated=_is_emulated(manager),
    )


def attempts(scheduler: Scheduler, keys: Collection[Hashable]) -> dict[Hashable, list[Decision]]:
    """The placements of each key. A prefix or a function's name stands for its latest tasks."""
    entries = manager_of(scheduler).policy.journal.decisions
    found: dict[Hashable, list[Decision]] = {key: [] for key in keys}
    for entry in entries:
        if entry.key in found:
            found[entry.key].append(entry)
    names = {k for k, known in found.items() if not known and k not in scheduler.tasks}
    if not any(isinstance(name, str) for name in names):
        return found
    meant: dict[Signature, set[Hashable]] = {}
    taken: Counter[Hashable] = Counter()
    for entry in reversed(entries):
        if (model := entry.signature) not in meant:
            meant[model] = names & {model.prefix, *(f.rpartition(":")[0] for f in model.functions)}
        for name in meant[model]:
            if taken[name] < EXAMPLES and entry.key not in found:
                taken[name] += 1
                found[entry.key] = [entry]
                found.pop(name, None)
    return found


def facts(scheduler: Scheduler, key: Any, entries: list[Decision]) -> dict[str, Any]:
    """All that is known of one task."""
    manager, now = manager_of(scheduler), monotonic()
    ts, record = scheduler.tasks.get(key), manager.records.get(key)
    task = record.task if record else None
    workers = [ts.processing_on] if ts and ts.processing_on else (ts and ts.who_has) or ()
    return {
        "key": key if isinstance(key, str) else repr(key),
        "state": ts.state if ts else None,
        "emulated": _is_emulated(manager),
        "workers": sorted(worker.address for worker in workers),
        "waiting_on": len(ts.waiting_on or ()) if ts else 0,
        "kept_to": record.kind.pool if record else None,
        "left_to_dask": _why_left(manager, ts) if ts and not entries and not task else None,
        "awaits_copy": bool(task and task.bucket is None and task in manager.prefetcher.readers),
        "hold": _hold(manager, task) if task and task.held else None,
        "attempts": [
            {
                "worker": entry.worker,
                "pool": entry.pool,
                "reason": entry.reason.name.lower(),
                "why": str(entry.reason),
                "ago": now - entry.sent,
                "hybrid": bool(entry.signature.functions),
                "estimates": dict(entry.estimates),
                "horizon": entry.horizon,
                "transfer": entry.transfer,
                "outcome": entry.outcome,
                "seconds": entry.seconds,
            }
            for entry in entries
        ],
    }


def _why_left(manager: Manager, ts: TaskState) -> str:
    if ts.run_spec is None:
        return "data"
    if is_unmanageable(ts):
        return "actor" if ts.actor else "shuffle"
    if (record := manager.records.get(ts.key)) is None:
        return "plain"
    if not record.managed:
        return "pinned"
    return "unseen" if ts.state in ("processing", "memory") else "unsent"


def _hold(manager: Manager, task: Task) -> dict[str, Any]:
    state, snapshot, bucket = manager.policy.state, _snapshot(manager), task.bucket
    assert snapshot is not None and bucket is not None
    job = task.job
    return {
        "stranded": manager.stranded.get(bucket.kind),
        "can_run": state.can_run(bucket.kind),
        "window_full": manager.policy.backpressure.is_full(task, state.width),
        "jobs_ahead": snapshot.jobs.index(job) if job in snapshot.buckets else len(snapshot.jobs),
        "alike": bucket.ready,
        "estimates": snapshot.estimates(bucket),
        "planned": {pool: round(max(0.0, snapshot.overall.share(bucket, pool))) for pool in POOLS},
    }
