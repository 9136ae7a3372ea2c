"""The one place that reads the plugin's state, and the way in which a client asks for that.

Each reading runs on the scheduler's event loop, is bounded whatever the number of tasks, and gives
plain data.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_hybrid.core.durations import Signature, size_class
from dask_hybrid.core.hashing.code import code_digest
from dask_hybrid.devices.current import TOPIC
from dask_hybrid.optimizer.passes.fusion import host
from dask_hybrid.scheduler.analysis import is_unmanageable
from dask_hybrid.scheduler.manager import uses_gpu
from dask_hybrid.scheduler.policy.core import TaskSpan, Totals
from dask_hybrid.scheduler.policy.plan import POOLS
from dask_hybrid.scheduler.policy.work import SizeBucket, Task, TaskKind
from dask_hybrid.scheduler.workers import TRANSFERS, is_gpu_expected, run_on

if TYPE_CHECKING:
    from distributed import Client, Scheduler, Worker
    from distributed.scheduler import TaskState

    from dask_hybrid.scheduler.manager import Manager
    from dask_hybrid.scheduler.policy.cluster import WorkerModel
    from dask_hybrid.scheduler.policy.core import Decision
    from dask_hybrid.scheduler.policy.plan import PlanningSnapshot

MOST_PREFIXES = 100
MOST_JOBS = 20
RECENT = 2000  # placements that show whether a prefix has had a choice of pool
EXAMPLES = 5  # tasks whose story stands for a prefix
REFRESHED_WORKERS, REFRESH_SECONDS = 64, 0.5
MOVES = ("upload", "download", "transfer")
# With it `dh.optimize` keeps a task to the CPU pool. To the user, such a task is plain.
_MARKER = f"{host.__name__}:{code_digest(host, None, None)}"


class PluginUnavailableError(RuntimeError):
    """The scheduler has no working plugin."""


def manager_of(scheduler: Scheduler) -> Manager:
    plugin, remedy = scheduler.extensions.get(TOPIC), "client.register_plugin(dh.HybridScheduler())"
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


async def refresh_metrics(scheduler: Scheduler) -> None:
    """Ask for heartbeats now, so that the figures include a job that has only just ended."""
    workers = sorted(manager_of(scheduler).tracker.workers.values(), key=lambda w: w.pool != "gpu")
    calls = [run_on(scheduler, w.address, _heartbeat) for w in workers[:REFRESHED_WORKERS]]
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), REFRESH_SECONDS)


async def _heartbeat(dask_worker: Worker) -> None:
    await dask_worker.heartbeat()


def overview(scheduler: Scheduler) -> dict[str, Any]:
    """The pools, the prefixes and the queue as they are now."""
    manager, now = manager_of(scheduler), monotonic()
    state, snapshot = manager.policy.state, _snapshot(manager)
    gpu_share = _gpu_share(manager)
    return {
        "gpu_share": gpu_share,
        "emulated": _is_emulated(manager),
        "pools": {pool: _pool(manager, pool, snapshot, now) for pool in POOLS},
        "expects_cpu": any(getattr(p, "expects_cpu", bool)() for p in scheduler.plugins.values()),
        "expects_gpu": is_gpu_expected(scheduler),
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
        "copies": manager.prefetcher.progress(),
        "moved": _moved(scheduler),
        "device_memory": _device_memory(scheduler),
        "acceleration": _acceleration(manager, gpu_share),
    }


def _gpu_share(manager: Manager) -> float:
    """Work counts in the seconds that a CPU would take, or a fast GPU would seem to do little."""
    on_gpu = on_host = 0.0
    for signature, totals in manager.policy.journal.totals.items():
        around = totals.counts["host_seconds"]  # on a GPU worker
        on_host += totals.seconds["cpu"] + max(totals.seconds["host"], around)
        if signature.functions and totals.tasks["gpu"]:
            on_cpu = totals.tasks["gpu"] * (_learned(manager, signature)["seconds"]["cpu"] or 0.0)
            # A slow GPU, or a first call that compiles, must not seem to do more either.
            kernels = min(totals.counts["kernel_seconds"], on_cpu or math.inf)
            on_gpu += max(kernels, on_cpu - around)
    if manager.accelerator:
        on_host = manager.accelerator.on_host.total()
    return on_gpu / (on_gpu + on_host) if on_gpu else 0.0


def _acceleration(manager: Manager, gpu_share: float) -> dict[str, Any] | None:
    if manager.accelerator is None:
        return None
    tasks = sum((totals.tasks for totals in manager.policy.journal.totals.values()), Counter[str]())
    return {
        "gpu_share": gpu_share,
        "tasks": _by_processor(tasks),
        "on_host": [
            {**call._asdict(), "seconds": seconds}
            for call, seconds in manager.accelerator.on_host.most_common(MOST_PREFIXES)
        ],
    }


def _moved(scheduler: Scheduler) -> dict[str, dict[str, float]]:
    totals: Counter[str] = Counter()
    for worker in scheduler.workers.values():
        for name in (TOPIC, TRANSFERS):
            totals.update(worker.metrics.get(name, {}))
    return {way: {unit: totals[f"{way}_{unit}"] for unit in ("bytes", "seconds")} for way in MOVES}


def _device_memory(scheduler: Scheduler) -> list[dict[str, Any]]:
    return [
        {
            "worker": str(worker.name),
            "resident_bytes": metrics["resident_bytes"],
            "budget_bytes": metrics.get("budget_bytes"),
            "evictions": metrics["evictions"],
        }
        for worker in scheduler.workers.values()
        if (metrics := worker.metrics.get(TOPIC))
    ]


def _snapshot(manager: Manager) -> PlanningSnapshot | None:
    policy = manager.policy
    return policy.look(monotonic()) if policy.state.queue.jobs else None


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
        "running": sum(min(_tasks_in_pool(manager, w), w.threads) for w in workers),
        "tasks": sum(t.tasks.get(pool, 0) for t in manager.policy.journal.totals.values()),
        "finish_in": max(0.0, finish + snapshot.at - now)
        if snapshot and finish is not None
        else None,
    }


def _tasks_in_pool(manager: Manager, worker: WorkerModel) -> int:
    if worker.pool == "cpu":
        return len(worker.running) + worker.others
    state = manager.scheduler.workers.get(worker.address)
    return sum(
        uses_gpu(ts, getattr(manager.records.get(manager.real_key(ts.key)), "kind", None))
        for ts in islice(state.processing if state else (), 64)
    )


def _prefixes(manager: Manager, snapshot: PlanningSnapshot | None) -> list[dict[str, Any]]:
    journal = manager.policy.journal
    left: dict[Signature, Counter[str]] = defaultdict(Counter)
    for job in manager.policy.state.queue.jobs:
        for each in job.task_sets.values():
            waiting = each.waiting + each.parked
            held = each.left - each.sent - waiting
            left[each.kind.signature].update(sent=each.sent, held=held, waiting=waiting)
    planned: dict[Signature, dict[str, float]] = defaultdict(lambda: dict.fromkeys(POOLS, 0.0))
    if snapshot:
        for bucket, pool in product(chain(*snapshot.buckets.values()), POOLS):
            planned[bucket.kind.signature][pool] += _planned(snapshot, bucket, pool)
    offered: dict[Signature, set[str]] = defaultdict(set)
    for entry in islice(reversed(journal.decisions), RECENT):
        offered[entry.signature].update(entry.estimates)
    signatures = sorted(
        dict.fromkeys([*left, *reversed(journal.totals)]), key=lambda m: not m.functions
    )
    rows = []
    for signature in signatures[:MOST_PREFIXES]:
        totals = journal.totals.get(signature) or Totals()
        rows.append(
            {
                **_learned(manager, signature),
                "tasks": _by_processor(totals.tasks),
                "failed": totals.counts["failed"],
                "busy_seconds": _by_processor(totals.seconds),
                "planned": {pool: round(tasks) for pool, tasks in planned[signature].items()},
                **{stage: left[signature][stage] for stage in ("sent", "held", "waiting")},
                "fails_on_gpu": bool(manager.policy.state.failing_in(TaskKind(signature))),
                "offered": sorted(offered[signature]),
                "counts": dict(totals.counts),
            }
        )
    return rows


def _planned(snapshot: PlanningSnapshot, bucket: SizeBucket, pool: str) -> float:
    return max(0.0, snapshot.unsent(snapshot.overall, bucket, pool))


def _by_processor(amounts: Counter[str]) -> dict[str, float]:
    return {"cpu": amounts["cpu"] + amounts["host"], "gpu": amounts["gpu"]}


def _learned(manager: Manager, signature: Signature) -> dict[str, Any]:
    """Seconds a task on each pool's fastest device, at the input size that was seen last."""
    state = manager.policy.state
    totals = manager.policy.journal.totals.get(signature) or Totals()
    nbytes = state.durations.typical_size(signature)
    seconds: dict[str, float | None] = dict.fromkeys(POOLS)
    kernel = None
    for hardware in {worker.hardware for worker in manager.tracker.workers.values()}:
        curve = state.durations.find(signature, hardware)
        if not (signature.functions and curve and curve.knows(size_class(nbytes))):
            continue
        own, point = curve.predict(nbytes) or 0.0, curve.nearest(nbytes)
        if own < (seconds[hardware.pool] or math.inf):
            seconds[hardware.pool] = own
            if hardware.pool == "gpu" and point and point.kernel:
                kernel = own * min(point.kernel / point.seconds, 1.0)
    tasks, busy = _by_processor(totals.tasks), _by_processor(totals.seconds)
    functions = [name.rpartition(":")[0] for name in signature.functions if name != _MARKER]
    if not functions:
        seconds = {pool: busy[pool] / tasks[pool] if tasks[pool] else None for pool in POOLS}
    cpu, gpu = seconds["cpu"], seconds["gpu"]
    if functions and gpu:
        kernel = kernel or gpu
        copying = totals.counts["upload_seconds"] + totals.counts["download_seconds"]
        gpu = seconds["gpu"] = gpu + copying / max(tasks["gpu"], 1)
    return {
        "prefix": signature.prefix,
        "functions": functions,
        "seconds": seconds,
        "speedup": cpu / gpu if kernel and cpu and gpu else None,
        "kernel_speedup": cpu / kernel if kernel and cpu else None,
    }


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


def recording(scheduler: Scheduler, most: int | None = None) -> Recording:
    """What the slots did, or their `most` recent tasks. It may be read from any thread."""
    manager = manager_of(scheduler)
    journal, workers = manager.policy.journal, manager.tracker.workers
    spans = list(islice(reversed(journal.spans), most))
    signatures = [signature for signature in reversed(journal.totals) if signature.functions]
    return Recording(
        now=monotonic(),
        spans=spans,
        is_whole=len(spans) < (most or journal.spans.maxlen or 0),
        projections=list(journal.projections),
        workers={
            address: WorkerSlots(str(scheduler.workers[address].name), worker.pool, worker.threads)
            for address, worker in workers.items()
            if address in scheduler.workers
        },
        speedups={m: _learned(manager, m)["kernel_speedup"] for m in signatures[:MOST_PREFIXES]},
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
        if (signature := entry.signature) not in meant:
            meant[signature] = names & {
                signature.prefix,
                *(f.rpartition(":")[0] for f in signature.functions),
            }
        for name in meant[signature]:
            if taken[name] < EXAMPLES and entry.key not in found:
                taken[name] += 1
                found[entry.key] = [entry]
                found.pop(name, None)
    return found


def placed_keys(scheduler: Scheduler) -> set[Hashable]:
    return {entry.key for entry in manager_of(scheduler).policy.journal.decisions}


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
                "path_after": entry.tail,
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
        "planned": {pool: round(_planned(snapshot, bucket, pool)) for pool in POOLS},
    }


def ask_scheduler(
    client: Client | None,
    question: Callable[..., Awaitable[Any]],
    *args: Any,
    then: Callable[[Any], Any],
) -> Any:
    """Run ``question(scheduler, *args)`` there, and return what `then` makes of the reply here.

    With an asynchronous client, the result is an awaitable.
    """
    from distributed import Client, default_client

    client = default_client() if client is None else client
    if not isinstance(client, Client):
        raise TypeError(
            f"The first argument must be a distributed.Client, not {type(client).__name__}."
        )

    async def answer() -> Any:
        if client.status in ("closing", "closed"):
            raise RuntimeError("This client is closed. Ask while its cluster is still running.")
        try:
            reply = await client.run_on_scheduler(_reply, question, args)
        except ModuleNotFoundError as error:
            raise RuntimeError(
                f"The scheduler lacks this release of dask-hybrid ({error}). Install it there, "
                "then call client.register_plugin(dh.HybridScheduler())."
            ) from None
        if isinstance(reply, PluginUnavailableError):
            raise RuntimeError(*reply.args)
        return reply

    async def finish() -> Any:
        return then(await answer())

    # A blocking client's `then` stays off the event loop, which a local scheduler shares.
    return finish() if client.asynchronous else then(client.sync(answer))


async def _reply(
    question: Callable[..., Awaitable[Any]], args: tuple[Any, ...], dask_scheduler: Scheduler
) -> Any:
    try:
        return await question(dask_scheduler, *args)
    except PluginUnavailableError as error:
        return error  # raising it would put a traceback in the scheduler's log
