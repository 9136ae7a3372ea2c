"""The scheduler's workers: asks what device each has, and keeps the policy's picture of it true."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from distributed.protocol import Serialized, deserialize
from distributed.protocol.pickle import dumps

from dask_hybrid.core import config
from dask_hybrid.core.durations import MOST_SIGNATURES, Hardware
from dask_hybrid.devices.current import TOPIC
from dask_hybrid.devices.worker_plugin import describe
from dask_hybrid.scheduler.policy.cluster import WorkerModel
from dask_hybrid.scheduler.policy.core import Policy
from dask_hybrid.scheduler.policy.work import Task

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState, WorkerState

logger = logging.getLogger(__name__)

# The parts of a worker's memory, and of its device's budget, that leave room for running tasks.
HOST_SHARE, DEVICE_SHARE = 0.5, 0.8
TRANSFERS = f"{TOPIC}-transfers"  # the name of `_transfers` in each heartbeat
RETRY = 2.0  # seconds until a worker that could not answer is asked again


class WorkerError(Exception):
    """The function could not be loaded on the worker, or raised there."""


async def run_on(
    scheduler: Scheduler, address: str, function: Callable[..., Any], *args: Any
) -> Any:
    """Like `Client.run`. Raises OSError if the worker cannot be reached."""
    try:
        reply = await scheduler.rpc(address).run(function=dumps(function), args=dumps(args))
    except OSError:
        raise
    except Exception as error:
        raise WorkerError(f"{type(error).__name__}: {error}") from error
    if reply["status"] != "OK":
        raise WorkerError(reply["exception_text"])
    # The scheduler leaves replies wrapped. Within one process they are not even serialized.
    result = reply["result"]
    if isinstance(result, Serialized):
        return deserialize(result.header, result.frames)
    return getattr(result, "data", result)


@runtime_checkable
class GpuProvisioner(Protocol):
    """A scheduler plugin that starts GPU workers. Tasks that wait for one raise no warning."""

    def expects_gpu(self) -> bool:
        """Whether a GPU worker has been asked for, or would be if tasks needed one."""


def is_gpu_expected(scheduler: Scheduler) -> bool:
    """Whether any of the scheduler's plugins expects a GPU worker."""
    return any(
        isinstance(plugin, GpuProvisioner) and plugin.expects_gpu()
        for plugin in scheduler.plugins.values()
    )


class WorkerTracker:
    """A worker gets managed tasks once it has said what device it has, and while it is running."""

    def __init__(
        self,
        scheduler: Scheduler,
        policy: Policy,
        changed: Callable[[], None],
        warn: Callable[[str], None],
        running_as: Callable[[Task], TaskState | None],
    ) -> None:
        self.scheduler = scheduler
        self.policy = policy
        self.workers: dict[str, WorkerModel] = {}
        self.problems: dict[str, str] = {}
        self.probes: dict[str, asyncio.Task[None]] = {}
        self.touched: set[str] = set()  # workers whose tasks have changed
        self._urgency = 0.0
        self._changed = changed
        self._warn = warn
        self._running_as = running_as
        self._seconds: dict[tuple[str, str], float] = {}  # of unmanaged tasks, by prefix and pool

    @property
    def is_settled(self) -> bool:
        """Whether every worker has answered, or failed to."""
        return self.probes.keys() <= self.problems.keys()

    def add(self, address: str) -> None:
        if address not in self.probes and address not in self.workers:
            self.probes[address] = asyncio.create_task(self._probe(address))

    def remove(self, address: str) -> None:
        if probe := self.probes.pop(address, None):
            probe.cancel()
        self.problems.pop(address, None)
        if worker := self.workers.pop(address, None):
            self.policy.remove_worker(worker)

    def close(self) -> None:
        for probe in self.probes.values():
            probe.cancel()

    def pool(self, name: str) -> set[str]:
        return {address for address, worker in self.workers.items() if worker.pool == name}

    async def _probe(self, address: str) -> None:
        # The plugin is not told of a worker that leaves while it starts.
        while (device := await self._ask(address)) is None and address in self.scheduler.workers:
            await asyncio.sleep(RETRY)
        del self.probes[address]
        self.problems.pop(address, None)
        if device is None or (state := self.scheduler.workers.get(address)) is None:
            return
        if device["problem"]:
            self._report(address, device["problem"])
        libraries = frozenset(device["libraries"])
        hardware = Hardware(device["pool"], device["model"], device["emulated"], libraries)
        process = state.host, state.pid
        node = f"{state.host}:{device['cache']}"
        self.workers[address] = WorkerModel(
            address, hardware, state.nthreads, node, process, device["overlap"]
        )
        self.workers[address].host_room = HOST_SHARE * (state.memory_limit or sys.maxsize)
        self.touched.add(address)
        self._changed()

    async def _ask(self, address: str) -> dict[str, Any] | None:
        try:
            return await run_on(self.scheduler, address, _introduce)
        except OSError:
            return None
        except WorkerError as error:
            reason = str(error)
        if address not in self.problems:
            self._report(
                address,
                f"gets no hybrid tasks, as it could not say what device it has ({reason}). "
                "Check that dask-hybrid is installed there and its settings are valid.",
            )
        return None

    def _report(self, address: str, problem: str) -> None:
        self.problems[address] = problem
        self._warn(f"Worker {address} {problem}")

    def learn(self, prefix: str, pool: str, seconds: float) -> None:
        """Note the duration of a task that Dask placed."""
        if len(self._seconds) > MOST_SIGNATURES:
            self._seconds.clear()
        old = self._seconds.get((prefix, pool), seconds)
        self._seconds[prefix, pool] = old + (seconds - old) / 4

    def refresh(self) -> None:
        """Read, for each touched worker, whether it runs and what Dask has given it."""
        scheduler, policy, now = self.scheduler, self.policy, monotonic()
        if (urgency := policy.state.urgency) != self._urgency:
            self._urgency = urgency
            self.touched.update(address for address, w in self.workers.items() if w.others)
        for address in self.touched:
            worker, state = self.workers.get(address), scheduler.workers.get(address)
            if worker is None or state is None:
                continue
            if (state in scheduler.running) != (address in policy.state.workers):
                if state in scheduler.running:
                    policy.add_worker(worker, now)
                else:
                    policy.remove_worker(worker, gone=False)
            if state.long_running:
                for task in [t for t in worker.sent if self._running_as(t) in state.long_running]:
                    policy.seceded(task, now)
            policy.set_others(worker, *self._others(worker, state), now)
        self.touched.clear()
        policy.state.bandwidth = scheduler.bandwidth
        self._read_dasks_queue()

    def _read_dasks_queue(self) -> None:
        state, queued = self.policy.state, self.scheduler.queued
        before = bool(state.unplaced), state.outranked
        state.unplaced, state.outranked = 0.0, False
        if queued:
            first = queued.peek()
            seconds = self._duration(first.prefix.name, state.plain_pool)
            state.unplaced = len(queued) * max(seconds, 1e-3)
            state.outranked = (first.priority or (0,))[0] < self._urgency
        if before != (bool(state.unplaced), state.outranked):
            for worker in state.workers.values():
                self.policy.attend(worker)

    def read_memory(self) -> None:
        """Read from the heartbeats how much data each worker's device could keep."""
        for address, worker in self.workers.items():
            if state := self.scheduler.workers.get(address):
                budget = state.metrics.get(TOPIC, {}).get("budget_bytes", sys.maxsize)
                worker.device_room = DEVICE_SHARE * budget

    def _others(self, worker: WorkerModel, state: WorkerState) -> tuple[int, float]:
        """How many tasks that Dask placed would run before a held one, and for how long."""
        others = (
            len(state.processing) - len(state.long_running) - worker.tasks - len(worker.passing)
        )
        if others <= 0:
            return 0, 0.0
        ours = set(filter(None, map(self._running_as, worker.sent)))
        counts = Counter(state.task_prefix_count)
        counts.subtract(ts.prefix.name for ts in ours)
        seconds = sum(n * self._duration(p, worker.pool) for p, n in counts.items() if n > 0)
        sample = islice((ts for ts in state.processing if ts not in ours), 32)
        if others > worker.threads and all(
            (ts.priority or (0,))[0] > self._urgency for ts in sample
        ):
            return worker.threads, seconds * worker.threads / others  # only those that have begun
        return others, seconds

    def _duration(self, prefix: str, pool: str) -> float:
        if (seconds := self._seconds.get((prefix, pool))) is not None:
            return seconds
        # An overdue task's estimate grows by itself, so a low guess does no lasting harm.
        known = self.scheduler.task_prefixes.get(prefix)
        return known.duration_average if known and known.duration_average > 0 else 0.02


async def _introduce(dask_worker: Any) -> dict[str, Any]:
    if TRANSFERS not in dask_worker.metrics:
        handlers = dask_worker.stream_handlers
        handlers["compute-task"] = partial(_compute, dask_worker.state, handlers["compute-task"])
    dask_worker.metrics[TRANSFERS] = _transfers
    return await describe(dask_worker) | {"cache": str(config.cache_directory())}


def _compute(state: Any, handler: Callable[..., None], /, **message: Any) -> None:
    """Drop the inputs that a key had when it last ran here, before it is computed again.

    A worker only ever adds inputs, so a key that was an alias of a trial would wait for that trial
    for ever. This stays for the worker's life, as a key may be lost after the plugin has gone.
    """
    ts = state.tasks.get(message["key"])
    if ts and ts.state not in ("waiting", "ready", "constrained") and ts not in state.executing:
        for former in [dep for dep in ts.dependencies if dep.key not in message["who_has"]]:
            ts.dependencies.remove(former)
            former.dependents.discard(ts)
            former.waiters.discard(ts)
            if former.state == "released" and not former.dependents:
                state._transitions({former: "forgotten"}, stimulus_id=message["stimulus_id"])
    handler(**message)


def _transfers(worker: Any) -> dict[str, float]:
    return {
        "transfer_bytes": worker.transfer_outgoing_bytes_total,
        "transfer_seconds": worker.digests_total.get("transfer-duration", 0.0),
    }
