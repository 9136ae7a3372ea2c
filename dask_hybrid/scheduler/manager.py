"""Turns the scheduler's events into the policy's, and warns of tasks that cannot run."""

from __future__ import annotations

import asyncio
import heapq
import logging
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed.metrics import time

from dask_hybrid.core.durations import Signature
from dask_hybrid.devices.current import TOPIC, is_gpu_resource
from dask_hybrid.functions.check import check_body
from dask_hybrid.functions.setups import release_on_worker
from dask_hybrid.scheduler.acceleration import Accelerator, code_in, is_accelerated
from dask_hybrid.scheduler.analysis import MANY_KINDS, TaskRecord, analyze_graph, shuffle_barriers
from dask_hybrid.scheduler.gate import Gate, add_hints
from dask_hybrid.scheduler.policy.cluster import WorkerModel
from dask_hybrid.scheduler.policy.core import TaskSpan, TaskTimes
from dask_hybrid.scheduler.policy.work import Job, JobQueue, Task, TaskKind
from dask_hybrid.scheduler.workers import WorkerTracker, is_gpu_expected, run_on

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState, WorkerState

logger = logging.getLogger(__name__)

# A plugin that manages batch jobs may say that one is coming, which is nothing to warn of.
AWAITED = "they need a GPU worker, and one has been asked for."
_UNFINISHED = ("released", "waiting", "queued", "no-worker", "processing")
TIMED_FROM = 2**18  # bytes; a smaller copy shows the link's latency, and not its rate
RECORDED_INPUTS = 8


class Manager:
    """Everything that a started plugin keeps. `wake` asks for `dispatch` to be called soon."""

    def __init__(
        self, scheduler: Scheduler, queue: JobQueue, plain: str, wake: Callable[[], None]
    ) -> None:
        self.scheduler = scheduler
        self.plain = plain
        self.gate = Gate(scheduler, queue, wake)
        self.policy = self.gate.policy
        self.prefetcher = self.gate.prefetcher
        self.locations = self.gate.locations
        self.records = self.gate.records
        self.trials = self.gate.trials
        self.tracker = WorkerTracker(
            scheduler, self.policy, self.workers_changed, self.warn, self.trials.running_as
        )
        self.on_device: set[Key] = set()
        self.stranded: dict[TaskKind, str] = {}  # what no worker can run, and why
        self._seemed_stranded: set[TaskKind] = set()
        self._told: set[tuple[str | None, TaskKind]] = set()
        self._confined: dict[Key, str] = {}  # unmanageable tasks that must keep to a pool
        self._setups: dict[str, set[str]] = defaultdict(set)  # their tokens, by client
        self._releases: set[asyncio.Future[Any]] = set()
        self._wake = wake

    @property
    def accelerator(self) -> Accelerator | None:
        return self.gate.accelerator

    def accelerate(self, verify: float) -> None:
        """Let Dask's own array tasks use the GPU from now on."""
        self.gate.accelerator = Accelerator(self.tracker, always=self.plain == "gpu", verify=verify)

    def adopt(self, tasks: Iterable[TaskState], client: str, job: Job | None = None) -> None:
        """Manage those of `tasks` that call for it, whatever state they are in."""
        tasks = [ts for ts in tasks if not self._is_ours(ts)]
        paused = self.gate.unpause()
        try:
            self._adopt(tasks, client, job)
            self.gate.pause([*paused, *tasks], self.tracker.workers.values())
        finally:  # The gate has forgotten them, and so would not open for them.
            self.gate.hand_back(iter(paused))

    def _adopt(self, tasks: list[TaskState], client: str, job: Job | None) -> None:
        if not self.policy.state.queue.jobs:
            self.tracker.touched.update(self.tracker.workers)  # nobody watched them meanwhile
        # Keys that are submitted again keep their record, but join the new job if they are idle.
        idle = [r for ts in tasks if (r := self.records.get(ts.key)) and r.task is None]
        new = [ts for ts in tasks if ts.key not in self.records] if self.records else tasks
        live = sum(len(job.task_sets) for job in islice(self.policy.state.queue.jobs, MANY_KINDS))
        destinations = self.locations.migrator.destinations_for(new)
        found, ordered = analyze_graph(
            new,
            self.scheduler,
            self.plain,
            self.on_device,
            self.records,
            live,
            destinations,
            self.accelerator,
        )
        self._add_paths(ordered, found)
        if not (found or idle):
            return
        job = job or self.policy.job_for(client, monotonic())
        for record in idle:
            record.job = job
        if setups := {name for r in (*idle, *found.values()) for name in r.kind.setups}:
            self._setups[job.client] |= setups
        for ts, record in found.items():
            record.job = job
            self.records[ts.key] = record
            if not record.managed:
                self._leave_to_dask(ts, record)
            elif ts.state in ("waiting", "no-worker"):
                self.gate.follow(ts, record, ts.state)
        # A queued task may not carry restrictions.
        self.gate.requeue(ts for ts in found if found[ts].managed and ts.state == "queued")
        # Reading a large graph takes a while, which is no gap between submissions.
        job.extended = monotonic()
        self._wake()

    def _add_paths(self, ordered: list[TaskState], found: dict[TaskState, TaskRecord]) -> None:
        """Give the policy the tasks that lie on a path from a task of interest."""
        paths, nodes, extends = self.policy.paths, self.gate.nodes, False
        new: set[Key] = set()
        for ts in ordered:
            if ts.key in nodes or ts.state not in _UNFINISHED:
                continue
            inputs = [dep for dep in ts.dependencies if dep.state in _UNFINISHED]
            for dep in inputs:
                # One that was submitted alone has had no need of a node.
                if dep.key not in nodes and (earlier := self.records.get(dep.key)):
                    nodes[dep.key] = paths.add(earlier.kind)
                    if earlier.task:
                        nodes[dep.key].attach(earlier.task)
                extends |= dep.key in nodes and dep.key not in new
            before = [nodes[dep.key] for dep in inputs if dep.key in nodes]
            record = found.get(ts)
            if before or (record and ts.dependents):
                kind = record.kind if record else TaskKind(Signature(ts.prefix.name))
                nodes[ts.key] = paths.add(kind, before)
                new.add(ts.key)
        paths.measure_new(extends=extends)

    @property
    def is_watching(self) -> bool:
        """Whether any task's transition may matter."""
        watched = self.records or self.on_device or self.gate.nodes or self.locations
        return bool(watched or self.accelerator)

    def _leave_to_dask(self, ts: TaskState, record: TaskRecord) -> None:
        if self.accelerator and code_in(record.kind.signature):
            add_hints(ts, **self.accelerator.hints(record.kind))
        if record.kind.restriction:
            self.policy.journal.totals_of(record.kind.signature).counts["pinned"] += 1
        elif record.kind.pool:
            # A shuffle's outputs go to the workers that its barrier allows.
            for target in [ts] if ts.actor else shuffle_barriers(ts):
                if not target.worker_restrictions or self._confined.get(target.key) == "cpu":
                    self._confined[target.key] = record.kind.pool
                    target.worker_restrictions = self.tracker.pool(record.kind.pool) or None

    def transition(self, key: Key, start: str, finish: str, details: dict[str, Any]) -> None:
        record, policy = self.records.get(key), self.policy
        ts = self.scheduler.tasks[key]
        if trial := self.trials.tasks.get(key):
            self._trial_moved(ts, trial, finish, details)
        elif finish == "memory":
            self._stored(ts, record, details if start == "processing" else None)
        elif start == "memory":
            policy.backpressure.freed(key)
            self.locations.forget(key)
        elif record is not None and (start, finish) == ("processing", "erred"):
            policy.journal.totals_of(record.kind.signature).counts["failed"] += 1
        if record is not None and record.managed:
            self.gate.follow(ts, record, finish)
        elif finish == "processing" and ts.processing_on:
            self.tracker.touched.add(ts.processing_on.address)
        if finish in ("memory", "erred", "forgotten") and (node := self.gate.nodes.pop(key, None)):
            policy.paths.finished(node)
        if finish == "forgotten":
            self.locations.forget(key)
            self.records.pop(key, None)
            if not self.records:
                policy.backpressure.pieces.clear()  # we see no more transitions
            self.on_device.discard(key)
            self._confined.pop(key, None)
            if self.accelerator:
                self.accelerator.forget(key)
        if finish != "waiting" and (record is not None or policy.state.queue.jobs):
            self._wake()

    def _trial_moved(
        self, twin: TaskState, trial: Task, state: str, details: dict[str, Any]
    ) -> None:
        if state == "memory":
            self.gate.trial_won(trial, details, self._read_report(twin, details))
        elif state not in ("waiting", "processing"):
            # The key runs as itself, so that errors, retries and blame are all Dask's own.
            ts, record = self.scheduler.tasks[trial.key], self.records[trial.key]
            ts.suspicious += twin.suspicious  # a worker's death counts against the real task
            record.may_repeat = False
            self.gate.hold_anew(ts, record, "failed" if state == "erred" else "released")
        self._wake()

    def _stored(
        self, ts: TaskState, record: TaskRecord | None, details: dict[str, Any] | None
    ) -> None:
        policy, task = self.policy, record and record.task
        policy.passed(ts.key)
        report = self._read_report(ts, details) if details else {}
        if task and task in self.trials.results:  # `ts` only took over its result
            details, report = self.trials.results[task]
            self.trials.abandon(task)
        if ts.waiters and not ts.who_wants and (task or policy.backpressure.pieces):
            inputs = (dep.key for dep in ts.dependencies)
            policy.backpressure.stored(
                ts.key, ts.get_nbytes(), inputs, task.task_set if task else None
            )
        if details and (worker := self.tracker.workers.get(details["worker"])):
            self.tracker.touched.add(worker.address)
            if not self._is_ours(ts):
                self._learn(ts, record, worker, details, report)

    def _read_report(self, ts: TaskState, details: Mapping[str, Any]) -> dict[str, Any]:
        """What `devices.current.note` collected in this attempt, less the device's changes."""
        report = dict((details.get("metadata") or {}).get(TOPIC) or {})
        if report.pop("run", None) != ts.run_id:
            return {}
        self.locations.update(details["worker"], report.pop("resident", ()))
        return report

    def _is_ours(self, ts: TaskState) -> bool:
        """Whether it is no work of the user's, but a stand-in or a part of `dh.check`."""
        return self.trials.owns(ts) or getattr(ts.run_spec, "func", None) is check_body

    def _learn(
        self,
        ts: TaskState,
        record: TaskRecord | None,
        worker: WorkerModel,
        details: dict[str, Any],
        report: dict[str, Any],
    ) -> None:
        policy, task = self.policy, record and record.task
        compute = next(
            (s for s in reversed(details["startstops"]) if s["action"] == "compute"), None
        )
        if compute is None:
            return
        now = monotonic()
        start, stop = (compute[end] + now - time() for end in ("start", "stop"))
        measured = measurement(ts, stop - start, report)
        if rate := upload_rate(report):
            policy.state.observe_link(rate)
        kind = record.kind if record else TaskKind(Signature(ts.prefix.name))
        pool, times = worker.pool, (start + report.get("wait_seconds", 0.0), stop)
        if pool == "gpu" and not used_gpu(ts, kind, report):
            pool = "host"
        if (ended := report.pop("kernel_ended", None)) is not None:
            times = start + ended - measured.kernel, start + ended  # its turn on the device
        on_host = report.pop("on_host", None)
        if self.accelerator:
            for call in on_host or ():
                self.accelerator.ran_on_host(*call)
            if on_host is None and not (pool == "gpu" and kind.signature.functions):
                self.accelerator.finished(ts, kind, measured.seconds)
        links = hash(ts.key), latest_inputs(ts)
        span = TaskSpan(worker.address, pool, worker.threads, kind.signature, *times, *links)
        policy.journal.ran(span).counts.update(report)
        if record and task and task.worker is worker and not report.get("fallback"):
            record.task = None
            self.prefetcher.remove(task)
            self.locations.finished(ts, task, worker)
            policy.finished(task, measured, now)
        elif not task:
            self.tracker.learn(ts.prefix.name, worker.pool, measured.seconds)
            is_on_a_path = ts.key in self.gate.nodes
            if (kind.signature.functions or is_on_a_path) and not report.get("fallback"):
                policy.observed(kind, worker, ts.get_nbytes_deps(), measured, start, now)

    def real_key(self, key: Any) -> Any:
        """The key that a trial stands in for, or else `key` itself."""
        return trial.key if (trial := self.trials.tasks.get(key)) else key

    def worker_said(self, message: dict[str, Any]) -> None:
        action, key = message["action"], self.real_key(message.get("key"))
        record = self.records.get(key)
        task = self.trials.tasks.get(message.get("key", "")) or (record and record.task)
        if action == "out-of-memory" and record and task and task.worker:
            self.policy.overflowed(task)
            record.kind = record.kind._replace(pool=record.kind.pool or "cpu")
        elif action == "gpu-error":
            if ts := self.scheduler.tasks.get(key):
                add_hints(ts, failing=(message["code"],))  # a pinned task gets none from the gate
            if message["code"] not in self.policy.state.failing:
                self.policy.state.failing.add(message["code"])
                self.policy.invalidate()
                if text := message["message"]:
                    self.warn(text, record.job.client if record and record.job else None)
        elif action == "host-only" and self.accelerator:
            is_news = message["call"] not in self.accelerator.host_only
            self.accelerator.host_only[message["call"]] = message["reason"]
            if is_news and (text := message["message"]):
                self.warn(text)
        elif action == "gpu-lost":
            self._gpu_lost(message["worker"], list(map(self.real_key, message["suspects"])))
        elif action == "released" and (worker := self.tracker.workers.get(message["worker"])):
            on_gpu = worker.pool == "gpu" and not worker.hardware.emulated
            if ("cuda" if on_gpu else "cpu") in message["devices"]:
                self.policy.unloaded(worker, [message["token"]])
        elif action == "on-device" and (ts := self.scheduler.tasks.get(message["key"])):
            self.on_device.add(ts.key)
            self._keep_on_gpu(ts)

    def _gpu_lost(self, address: str, suspects: list[Key]) -> None:
        self.warn(
            f"Worker {address} restarts, as a fatal CUDA error has made its GPU unusable. "
            "What it had on the device is computed again."
        )
        for ts in filter(None, map(self.scheduler.tasks.get, suspects)):
            # If it happens again, the worker then knows which task is at fault.
            for suspect in (ts, *(dep for dep in ts.dependencies if dep.key in self.on_device)):
                add_hints(suspect, alone=True)
            # The user did not ask for these to be on a GPU, so they get no second chance.
            if (record := self.records.get(ts.key)) and (code := code_in(record.kind.signature)):
                add_hints(ts, accelerate=None)
                self.policy.state.failing.add(code)
                self.policy.invalidate()

    def recipients(self, ts: TaskState) -> set[WorkerState] | None:
        """The workers to which Dask may copy a result, or None for any."""
        if ts.key not in self.on_device:
            return None
        return set(filter(None, map(self.scheduler.workers.get, self.tracker.pool("gpu"))))

    def _keep_on_gpu(self, source: TaskState) -> None:
        job = None
        for ts in source.dependents:
            if (record := self.records.get(ts.key)) and record.kind.pool != "gpu":
                record.kind = record.kind._replace(pool="gpu")
                if record.managed and ts.state in ("waiting", "no-worker"):
                    self.gate.hold_anew(ts, record)
        if record := self.records.get(source.key):
            job = record.job
        self.adopt([ts for ts in source.dependents if ts.key not in self.records], "", job)

    def client_left(self, client: str) -> None:
        """Have the workers drop what only its tasks have loaded."""
        self.policy.state.queue.forget(client)
        # Tasks that came before the plugin have no client. Dropping too much only costs a load.
        tokens = self._setups.pop(client, set()) | self._setups.pop("", set())
        if tokens := tokens.difference(*self._setups.values()):
            request = release_on_worker, sorted(tokens), ("cpu", "cuda")
            calls = [run_on(self.scheduler, address, *request) for address in self.tracker.workers]
            self._releases.add(release := asyncio.gather(*calls, return_exceptions=True))
            release.add_done_callback(self._releases.discard)

    def workers_changed(self) -> None:
        self.gate.allowed.clear()
        for key, pool in self._confined.items():
            if (ts := self.scheduler.tasks.get(key)) and ts.state != "processing":
                ts.worker_restrictions = self.tracker.pool(pool) or None
        self._wake()

    def dispatch(self) -> None:
        self.trials.advance()
        self.tracker.refresh()
        self.gate.dispatch()

    def tick(self) -> None:
        """Catch up with what has no event: work stealing, seceding, and changed resources."""
        self.locations.migrator.tick()
        if self.accelerator and (keys := self.accelerator.reconsidered()):
            tasks = filter(None, map(self.scheduler.tasks.get, keys))
            self.adopt([ts for ts in tasks if ts.state in _UNFINISHED], "")
        if self.policy.state.queue.jobs:
            self.gate.allowed.clear()
            self.tracker.touched.update(self.tracker.workers)
            self.tracker.read_memory()
            self.dispatch()
            self.gate.postpone_timeouts()
            for task in self.policy.recalls(self.tracker.workers.values(), monotonic()):
                self.gate.recall(task)
        self.gate.check_restrictions()
        found = list(self._find_stranded()) if self.tracker.is_settled else []
        # Only at the second sight, as a worker that has just joined takes a moment to run.
        stranded = [each for each in found if each[0] in self._seemed_stranded]
        self._seemed_stranded = {kind for kind, _, _ in found}
        self.stranded = {kind: reason for kind, _, reason in stranded}
        self._told = {told for told in self._told if told[1] in self.stranded}
        for kind, client, reason in stranded:
            if reason != AWAITED and (client, kind) not in self._told:
                self._told.add((client, kind))
                self.warn(f"{kind.signature.prefix!r} tasks are waiting: {reason}", client)

    def _find_stranded(self) -> Iterator[tuple[TaskKind, str | None, str]]:
        """Each kind of task that no worker can run, its client, and why."""
        for buckets in self.policy.state.ready_buckets.by_constraint.values():
            first = next(iter(buckets))
            if not first.first().rival and (reason := self._why_stranded(first.kind)):
                yield from ((b.kind, b.task_set.job.client, reason) for b in buckets)
        for kind, ts in list(self.gate.unplaced.items()):
            if ts.state != "no-worker":
                del self.gate.unplaced[kind]
            elif reason := self._why_unsupplied(ts.resource_restrictions or {}):
                yield kind, _client_of(ts), reason

    def _why_unsupplied(self, needs: dict[str, float]) -> str | None:
        """If no worker has these resources. While there is none at all, that is no surprise."""
        workers = self.scheduler.workers.values()
        if not workers or any(
            all(worker.resources.get(name, -1) >= needs[name] for name in needs)
            for worker in workers
        ):
            return None
        # Once a GPU worker is here, another of its kind would not help.
        lacks_gpu = any(map(is_gpu_resource, needs)) and not self.tracker.pool("gpu")
        if lacks_gpu and is_gpu_expected(self.scheduler):
            return AWAITED
        listed = ",".join(f"{name}={amount:g}" for name, amount in needs.items())
        return (
            f"they need the resources {listed}, and no worker has them. Start one with "
            f"`dask worker --resources {listed}`, or change their resources=."
        )

    def _why_stranded(self, kind: TaskKind) -> str | None:
        state = self.policy.state
        if state.can_run(kind):
            return None
        if kind.pool == "gpu" and not any(
            state.suits(kind, worker.hardware) for worker in self.tracker.workers.values()
        ):
            if is_gpu_expected(self.scheduler):
                return AWAITED
            needs = "".join(f" with {name}" for name in kind.libraries if name)
            return (
                f"they need a GPU worker{needs}, and the cluster has none. Start one with "
                "`dask cuda worker` or `dask worker --resources GPU=1`; they will then run."
            )
        if state.workers and (kind.restriction is not None or kind.cpu_copies is not None):
            return self._why_unsupplied(dict(getattr(kind.restriction, "resources", ()))) or (
                "no worker that can run them meets their workers=, resources= or cpu_copies=."
            )
        return None  # no worker is running, which is Dask's to report

    def warn(self, message: str, client: str | None = None) -> None:
        """Raise a warning in one client, or in all."""
        logger.info("%s", message)
        event = time(), {"message": pickle.dumps(message)}
        # A client fails to connect if anything comes along with the scheduler's greeting.
        greeted = [name for name, comm in self.scheduler.client_comms.items() if comm.batch_count]
        for name in [client] if client in greeted else greeted:
            self.scheduler.client_send(name, {"op": "event", "topic": "warn", "event": event})  # type: ignore[arg-type]

    def validate(self) -> None:
        """Check the policy's state against the scheduler's."""
        tasks = self.scheduler.tasks
        live = [record.task for record in self.records.values() if record.task]
        live += [task.rival for task in live if task.rival]
        for key, record in self.records.items():
            state, task = tasks[key].state, record.task
            if record.managed and state in ("waiting", "no-worker"):
                ready = task and (task.held or task.is_trial or task in self.prefetcher.readers)
                assert task and ready == (state == "no-worker"), (key, state, task)
            elif task:
                assert state == "processing" and not task.held, (key, state)
            else:
                assert not record.written or state == "processing", (key, state)
        jobs = self.policy.state.queue.jobs
        assert sum(job.left for job in jobs) == len(live)
        assert sum(job.ready for job in jobs) == sum(task.held for task in live)
        for worker in self.tracker.workers.values():
            for task in worker.sent:
                if not (task.has_lost or task in self.trials.results):
                    ts = self.trials.running_as(task)
                    assert ts and ts.processing_on and ts.processing_on.address == worker.address
        assert set(self.trials.tasks.values()) <= set(live)
        assert all(tasks[key].state == "memory" for key in self.policy.backpressure.pieces)  # type: ignore[index]


def _client_of(ts: TaskState) -> str | None:
    """A client that wants the result of `ts`, or something made of it."""
    while not ts.who_wants and ts.waiters:
        ts = next(iter(ts.waiters))
    return next((client.client_key for client in ts.who_wants or ()), None)


def measurement(ts: TaskState, duration: float, report: Mapping[str, float]) -> TaskTimes:
    """Waiting for a slot and uploading an input depend on the placement, so they are left out.

    Of the rest, what keeps other tasks waiting is its kernels or its use of the worker's thread.
    """
    setup, kernel = report.get("setup", 0.0), report.get("kernel_seconds", 0.0)
    apart = setup + report.get("wait_seconds", 0.0) + report.get("input_upload_seconds", 0.0)
    own = max(duration - apart, 0.0)
    is_divided = "thread_seconds" in report or "kernel_ended" in report  # on a GPU worker
    slot = min(own, max(kernel, report.get("thread_seconds", 0.0))) if is_divided else own
    return TaskTimes(slot, setup, kernel, own - slot, ts.get_nbytes())


def uses_gpu(ts: TaskState, kind: TaskKind | None) -> bool:
    """Whether a task on a GPU worker is there for the GPU, as far as can be told before it ends."""
    if kind and (kind.pool or kind.signature.functions):
        return kind.pool != "cpu"
    return any(name.upper() == "GPU" for name in ts.resource_restrictions or ())


def used_gpu(ts: TaskState, kind: TaskKind, report: Mapping[str, Any]) -> bool:
    """Whether a task that has ended on a GPU worker did its work on the GPU."""
    if report.get("fallback"):
        return False
    return "kernel_ended" in report or (uses_gpu(ts, kind) and not is_accelerated(kind.signature))


def latest_inputs(ts: TaskState) -> tuple[int, ...]:
    """`TaskSpan.inputs`. Of very many, a critical path runs through one of the last to be sent."""
    latest = heapq.nlargest(RECORDED_INPUTS, ts.dependencies, key=lambda dep: dep.run_id or 0)
    return tuple(hash(dep.key) for dep in latest)


def upload_rate(report: Mapping[str, float]) -> float | None:
    nbytes = report.get("upload_bytes", 0)
    return nbytes / report["upload_seconds"] if nbytes >= TIMED_FROM else None
