"""The plugin that the scheduler installs on each GPU worker.

It keeps results on the device, overlaps tasks' copies with kernels, and restarts the worker after
a fatal CUDA error. Dask has no hooks for these, so it wraps ``Worker.execute``, the ``get_data``
handler and ``worker.data``.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from distributed import Reschedule, Status, Worker, WorkerPlugin
from distributed.threadpoolexecutor import ThreadPoolExecutor
from distributed.worker_state_machine import (
    ExecuteFailureEvent,
    ExecuteSuccessEvent,
    RescheduleEvent,
    UnpauseEvent,
)

from dask_hybrid.core import config
from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray, bytes_needed, device_arrays_in, downloaded
from dask_hybrid.devices.containers import is_small_container, package_of
from dask_hybrid.devices.current import TOPIC, Hints, report_of, running, send, worker_device
from dask_hybrid.devices.errors import MoveToCPU, is_out_of_memory
from dask_hybrid.devices.execution import OnDevice, evaluate_task
from dask_hybrid.devices.gpu import RunningTask, gpu_of
from dask_hybrid.devices.memory import Residency
from dask_hybrid.devices.worker_data import DeferredResult, WorkerData, register_serializers

if TYPE_CHECKING:
    from distributed.worker_state_machine import TaskState

logger = logging.getLogger(__name__)

DRAIN = 10.0  # seconds for running tasks to end after a fatal error
BRIEF = 0.001  # seconds; a shorter task hides less than it costs to hand its functions to a thread


async def describe(dask_worker: Worker) -> dict[str, Any]:
    """The fields of the worker's `Device`. The scheduler runs this on each worker."""
    device = await asyncio.to_thread(worker_device, dask_worker)
    if device.pool == "gpu":
        plugin = dask_worker.plugins.get(TOPIC)
        if not isinstance(plugin, GPUWorkerPlugin):
            await dask_worker.plugin_add(plugin := GPUWorkerPlugin(), TOPIC, catch_errors=False)
        plugin.introduce()
    overlap = config.get("gpu.overlap") if device.pool == "gpu" else 0
    return asdict(device) | {"libraries": list(device.libraries), "overlap": overlap}


class GPUWorkerPlugin(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        self.worker = worker
        self.gpu = gpu_of(worker)
        self.running: dict[Hashable, RunningTask] = {}
        self._user_data: set[Hashable] = set()
        self._brief: deque[str | None] = deque(maxlen=8)  # of the last tasks, by prefix
        self._overlap = config.get("gpu.overlap")
        self._restart: asyncio.Task[None] | None = None
        data: Any = worker.data
        self.data = data if isinstance(data, WorkerData) else WorkerData(data, self.gpu)
        worker.memory_manager.data = worker.state.data = self.data  # type: ignore[assignment]
        if TOPIC not in worker.executors:
            threads = self.gpu.threads + self._overlap
            worker.executors[TOPIC] = ThreadPoolExecutor(threads, thread_name_prefix="Dask-Hybrid")
        self._execute, worker.execute = worker.execute, self.execute  # type: ignore[method-assign]
        self._get_data, worker.handlers["get_data"] = worker.handlers["get_data"], self.get_data
        worker.metrics[TOPIC] = self.metrics
        self._leave_if_lost()  # a task may have come before this plugin did

    def teardown(self, worker: Worker) -> None:
        # The store stays, as it may have results on the device.
        worker.execute = self._execute  # type: ignore[method-assign]
        worker.metrics.pop(TOPIC, None)
        if worker.handlers["get_data"] == self.get_data:
            worker.handlers["get_data"] = self._get_data

    def introduce(self) -> None:
        """Start afresh with a scheduler plugin that knows nothing of this worker."""
        self.gpu.failing.clear()
        self.gpu.host_only.clear()
        for key, task in self.worker.state.tasks.items():
            if task.state == "memory":
                self._report_user_data(key)

    def metrics(self, worker: Worker) -> dict[str, float]:
        """The figures in each heartbeat."""
        memory = self.gpu.memory
        return {
            **self.gpu.link.totals,
            "resident_bytes": memory.resident_bytes,
            "evictions": memory.evictions,
            **({"budget_bytes": memory.budget} if memory.budget < sys.maxsize else {}),
        }

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if start in ("executing", "long-running", "cancelled", "resumed"):
            self.gpu.memory.charge(key, 0)  # a result that Dask has stored counts by itself
        if finish == "memory" and key not in self.data.device_only:
            self._report_user_data(key)
        elif start == "memory":
            self._user_data.discard(key)
        elif finish == "long-running" and (task := self.running.get(key)):
            task.secede()
            self._set_threads()

    def _report_user_data(self, key: Any) -> None:
        """Tell the scheduler of a user's own device data, before it hears of the result."""
        if self.data.is_users_device_data(key, self.worker.state.tasks[key].type or object):
            register_serializers()
            self._user_data.add(key)
            send(self.worker, "on-device", key=key)

    async def get_data(self, comm: Any, keys: Any, **options: Any) -> Any:
        await self._download(keys)
        if self.gpu.is_lost:
            keys = set(keys) - self._lost_keys()
        return await self._get_data(comm, keys=keys, **options)

    async def _download(self, keys: Any) -> None:
        try:
            await self.data.download(keys)
        except Exception as error:
            await asyncio.to_thread(self.gpu.diagnose, error)
            self._leave_if_lost()
            if not self.gpu.is_lost:
                raise

    async def execute(self, key: Any, *, stimulus_id: str) -> Any:
        ts = self.worker.state.tasks[key]
        if not (can_evaluate := self._can_evaluate(ts)):
            run_id = ts.run_id
            try:
                await self._download([dep.key for dep in ts.dependencies])
            except Exception as error:
                return ExecuteFailureEvent.from_exception(
                    error, key=key, run_id=run_id, stimulus_id=stimulus_id
                )
        if self.gpu.is_lost:
            self._leave_if_lost()
            return RescheduleEvent(key=key, stimulus_id=stimulus_id)
        if not can_evaluate:
            return await self._execute(key, stimulus_id=stimulus_id)
        task = self.running[key] = RunningTask(self.gpu, key, Hints.read(ts.annotations))
        try:
            while self._must_wait(task):
                await asyncio.sleep(0.01)
            event = await self._evaluate(ts, task, stimulus_id)
        finally:
            del self.running[key]
            if task.overlaps or task.is_brief:
                self._set_threads()
        self._leave_if_lost()
        if isinstance(event, ExecuteSuccessEvent):
            self._complete(event, task)
            if "thread_seconds" in task.report:
                seconds = event.stop - event.start - task.report.get("wait_seconds", 0)
                self._brief.append(ts.prefix if seconds < BRIEF else None)
        return event

    def _must_wait(self, task: RunningTask) -> bool:
        """Whether it, or a task that came before it, is to run alone."""
        earlier = takewhile(lambda other: other is not task, self.running.values())
        return any((task.hints.alone or t.hints.alone) and not t.has_seceded for t in earlier)

    async def _evaluate(self, ts: TaskState, task: RunningTask, stimulus_id: str) -> Any:
        inputs = [dep.key for dep in ts.dependencies]
        residencies = {key: self.data.residency_of(key) for key in inputs if key in self.data.host}
        spec = ts.run_spec
        wrapper = ts.run_spec = _Evaluation(spec, task, residencies)  # type: ignore[assignment]
        task.is_brief = ts.prefix in self._brief
        if task.hints.overlap and self._overlap and not task.is_brief:
            ts.annotations = {**(ts.annotations or {}), "executor": TOPIC}
            task.overlaps, task.has_thread = True, False
        elif ts.annotations and ts.annotations.get("executor") == TOPIC:  # from an earlier attempt
            del ts.annotations["executor"]
        if task.overlaps or task.is_brief:
            self._admit_more()
        try:
            self.data.lend(inputs)  # Dask reads them before it first yields to the loop
            return await self._execute(ts.key, stimulus_id=stimulus_id)
        finally:
            self.data.lend(())
            if ts.run_spec is wrapper:
                ts.run_spec = spec

    def _can_evaluate(self, ts: TaskState) -> bool:
        """Coroutines, actors and tasks for the user's own executor run as Dask would run them."""
        executor = (ts.annotations or {}).get("executor", "default")
        return (
            ts.run_spec is not None
            and not ts.run_spec.is_coro
            and ts.key not in self.worker.state.actors
            and executor in ("default", TOPIC)
            and isinstance(self.worker.executors.get(executor), ThreadPoolExecutor)
        )

    def _set_threads(self) -> None:
        """Tasks that overlap do not count against the worker's threads, so others are as before."""
        tasks = self.running.values()
        wishes = [task.hints.overlap for task in tasks if task.overlaps]
        extra = min(len(wishes), max(wishes, default=0))
        if wishes:  # A brief task that waits for a body's thread must not keep the next body out.
            extra += sum(task.is_brief for task in tasks)
        self.worker.state.nthreads = self.gpu.threads + min(extra, self._overlap)
        # A task that has seceded keeps its helper thread.
        helpers = self.gpu.threads + self._overlap + sum(task.has_seceded for task in tasks)
        self.worker.executors[TOPIC]._max_workers = helpers  # type: ignore[attr-defined]

    def _admit_more(self) -> None:
        self._set_threads()
        state = self.worker.state
        is_short = state.running and state.executing_count < state.nthreads
        if is_short and (state.ready or state.constrained):
            # Of all events, this one does nothing to a running worker but fill its threads.
            self.worker.handle_stimulus(UnpauseEvent(stimulus_id=f"{TOPIC}-overlap"))

    def _complete(self, event: ExecuteSuccessEvent, task: RunningTask) -> None:
        """Give Dask the result's true size, and the scheduler the task's times."""
        changes = self.gpu.memory.take_changes()
        if (deferred := DeferredResult.behind(event.value)) is not None:
            event.nbytes = deferred.host_bytes
            changes[task.key] = True
        if changes or task.hints.overlap or task.hints.accelerate or task.has_launched:
            report = report_of(self.worker, task.key)
            report |= task.report | {"resident": list(changes.items())}
            if task.hints.accelerate:
                operations = task.host_operations.items()
                report["on_host"] = [(*why, seconds) for why, seconds in operations]
        elif task.report.keys() & {"setup", "fallback"}:
            report_of(self.worker, task.key).update(task.report)

    def _lost_keys(self) -> set[Hashable]:
        return {*self.data.device_only, *self._user_data}

    def _leave_if_lost(self) -> None:
        if self.gpu.is_lost and self._restart is None:
            self.worker.status = Status.closing_gracefully
            self._restart = asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        """Give up the device's data, hand over the rest, and end. The nanny restarts it."""
        worker, stimulus_id = self.worker, f"{TOPIC}-lost"
        logger.error(
            "Worker %s restarts, as a fatal CUDA error has made its GPU unusable", worker.address
        )
        send(worker, "gpu-lost", suspects=list(self.gpu.suspects or ()))
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN):
                while worker.state.executing:
                    await asyncio.sleep(0.01)
        for key in self._lost_keys():
            worker.batched_send(
                {"op": "release-worker-data", "key": key, "stimulus_id": stimulus_id}
            )
        while worker.batched_stream.buffer and not worker.batched_stream.closed():
            await asyncio.sleep(0.01)
        with suppress(OSError):
            await worker.scheduler.retire_workers(workers=[worker.address], remove=False)
            # As expected, so that Dask blames none of the tasks that wait here.
            await worker.scheduler.unregister(
                address=worker.address, expected=True, close=False, stimulus_id=stimulus_id
            )
        await worker.close(nanny=False, reason="fatal-cuda-error")


@dataclass(eq=False)
class _Evaluation:
    """Takes the place of a task's ``run_spec`` while it runs."""

    spec: Any
    task: RunningTask
    residencies: dict[Any, Residency]  # of its inputs in the host's store
    is_coro = False

    def __repr__(self) -> str:
        return repr(self.spec)

    def __call__(self, values: dict[Any, Any]) -> Any:
        task, gpu = self.task, self.task.gpu
        inputs = [(residency, values[key]) for key, residency in self.residencies.items()]
        task.begin([each for each in inputs if _may_hold_arrays(each[1])])
        running.task = task
        try:
            result = self._stored(evaluate_task(self.spec, values, task))
            if task.hints.alone:  # a kernel's fault shows only once something waits for it
                for library in libraries.active():
                    library.synchronize()
            return result
        except MoveToCPU:
            raise Reschedule from None
        except Exception as error:
            gpu.diagnose(error)
            if gpu.suspects is not None and self._starts_again(gpu.suspects):
                raise Reschedule from None
            if is_out_of_memory(error) and gpu.memory.resident_bytes and not gpu.is_lost:
                gpu.memory.clear()
                error.add_note(
                    "The worker kept other tasks' data on the GPU, and has now evicted it. Give "
                    "the task retries=1, use dh.hybrid, or lower hybrid.gpu.memory-limit."
                )
            raise
        finally:
            running.task = None
            task.end()

    def _starts_again(self, suspects: set[Hashable]) -> bool:
        """A fatal error may be an earlier task's. A plain task has only its ``retries``, though."""
        task = self.task
        is_culprit = task.hints.alone and suspects <= {task.key}
        return not is_culprit and (task.has_launched or not task.has_side_effects)

    def _stored(self, result: Any) -> Any:
        """What to give Dask: the result itself, or a stand-in for one that stays on the device."""
        task, memory = self.task, self.task.gpu.memory
        task.drop_changed_copies(result)
        if not isinstance(result, OnDevice):
            return result
        value, arrays = result.value, device_arrays_in(result.value)
        if not (
            arrays
            and (isinstance(value, DeviceArray) or is_small_container(value))
            and all(array.library.has_arrays for array in arrays)
            and memory.make_room(task.key, bytes_needed(arrays))
        ):
            return downloaded(value)
        deferred = DeferredResult.standing_for(value)
        memory.trim()
        return deferred


def _may_hold_arrays(value: Any) -> bool:
    """A bag's long partitions are not worth searching for every task."""
    is_array = isinstance(value, np.ndarray) or package_of(value) == "xarray"
    return is_array or is_small_container(value)
