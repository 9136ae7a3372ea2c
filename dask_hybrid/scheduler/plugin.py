"""`HybridScheduler`, the plugin: its life cycle, its timers, and the way back to stock Dask."""

from __future__ import annotations

import asyncio
import heapq
import logging
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

import distributed
from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from dask_hybrid.core import _compat, config, history
from dask_hybrid.core.durations import Durations
from dask_hybrid.devices.current import TOPIC
from dask_hybrid.scheduler.diagnostics import dashboard
from dask_hybrid.scheduler.manager import Manager
from dask_hybrid.scheduler.policy.work import JobQueue

if TYPE_CHECKING:
    from dask.typing import Key
    from distributed import Scheduler

logger = logging.getLogger(__name__)

TICK = 0.1
PROBE_WAIT = 20.0  # seconds that registering waits for workers to try their GPUs
SAVED_AT_ONCE = 200
SAVE_EVERY = {"idle": 1.0, "busy": 30.0}

_NEEDED = {
    "Scheduler": "unrunnable running queued bandwidth no_workers_timeout task_prefixes transitions "
    "allowed_failures is_rootish get_comm_cost coerce_hostname client_send worker_send rpc "
    "stream_handlers new_task _transitions client_desires_keys client_releases_keys",
    "TaskState": "resource_restrictions worker_restrictions host_restrictions loose_restrictions "
    "run_spec run_id waiters get_nbytes_deps",
    "WorkerState": "long_running task_prefix_count",
}


class HybridScheduler(SchedulerPlugin):
    """Places hybrid functions on CPU and GPU workers so that both pools finish together.

    If it fails or is unregistered, tasks get their own restrictions back and Dask schedules them.

    Parameters
    ----------
    queue : "tqdp" or "fifo", optional
        The order of jobs: short ones first, with ageing, or by arrival.
        By default ``hybrid.scheduler.queue``.
    plain : "any", "cpu" or "gpu", optional
        Where tasks without a hybrid function may run. By default ``hybrid.scheduler.plain``.
    accelerate : bool, optional
        Let Dask's own array tasks, and so xarray's, use the GPU where that is faster. Results may
        then differ by rounding. By default ``hybrid.scheduler.accelerate``, which is off.

    Examples
    --------
    >>> client.register_plugin(dh.HybridScheduler())
    >>> x.map_blocks(dh.hybrid(f)).compute()
    >>> dh.status(client)
    """

    name = "hybrid"

    def __init__(
        self, *, queue: str | None = None, plain: str | None = None, accelerate: bool | None = None
    ) -> None:
        config.check()
        self.queue = config.get("scheduler.queue", queue, argument="queue")
        self.plain = config.get("scheduler.plain", plain, argument="plain")
        self.accelerate = config.get("scheduler.accelerate", accelerate, argument="accelerate")
        self.verify = config.get("scheduler.verify")
        self.ageing = config.get("scheduler.ageing")
        self.manager: Manager | None = None  # from `start` until it stops
        self.failure: BaseException | None = None
        self._keeps_history = config.get("history")
        self._started = False
        self._unheard: deque[dict[str, Any]] = deque(maxlen=100_000)  # said while it started
        self._alarm: asyncio.Handle | None = None
        self._waking = False
        self._saving: asyncio.Task[None] | None = None
        self._saved_at = 0.0

    async def start(self, scheduler: Scheduler) -> None:
        manager = self._prepare(scheduler)
        # Dask lists a plugin only after this, but we must hear what the workers tell our probes,
        # and see the transitions that taking tasks out of its queue causes.
        alias = f"{TOPIC}-{id(self)}"
        if self not in scheduler.plugins.values():
            scheduler.plugins[alias] = self
        try:
            await self._load_history(manager.policy.state.durations)
            deadline = monotonic() + PROBE_WAIT
            while not manager.tracker.is_settled and monotonic() < deadline:
                await asyncio.wait(manager.tracker.probes.values(), timeout=TICK)
            self._take_over(manager)
        finally:
            scheduler.plugins.pop(alias, None)

    def _prepare(self, scheduler: Scheduler) -> Manager:
        _check_internals(scheduler)
        config.check()
        self._started = True
        self._keeps_history = self._keeps_history and config.get("history")
        self._history = history.folder()
        self._loop = asyncio.get_running_loop()
        manager = Manager(scheduler, JobQueue(self.queue, self.ageing), self.plain, self._wake)
        if self.accelerate:
            manager.accelerate(self.verify)
        for address in scheduler.workers:
            manager.tracker.add(address)
        return manager

    def _take_over(self, manager: Manager) -> None:
        scheduler = manager.scheduler
        if (former := active_plugin(scheduler)) and former.manager:
            manager.policy.state.durations = former.manager.policy.state.durations
            manager.on_device |= former.manager.on_device
            former._stop()
        scheduler.extensions[TOPIC] = self
        _compat.restrict_replicas(_recipients, _droppers)
        self.manager = manager
        for address in manager.tracker.workers.keys() - scheduler.workers.keys():
            manager.tracker.remove(address)
        for address in scheduler.workers:
            manager.tracker.add(address)
        self._ticker = PeriodicCallback(self._tick, TICK * 1000)
        self._ticker.start()
        dashboard.install(scheduler)
        while self._unheard:
            self._guarded(manager.worker_said, self._unheard.popleft())
        self._guarded(manager.adopt, scheduler.tasks.values(), "")

    def _stop(self) -> None:
        if (manager := self.manager) is None:
            return
        self._save(manager)
        self.manager = None
        self._ticker.stop()
        manager.tracker.close()
        manager.gate.open()

    def _guarded(self, step: Callable[..., None], *args: Any) -> None:
        """Dask would swallow an exception, and leave the held tasks held for ever."""
        if self.failure is not None:
            return
        try:
            step(*args)
        except Exception as error:
            self.failure = error
            logger.exception("HybridScheduler failed; Dask schedules all tasks from here on")
            if self.manager:
                self.manager.warn(
                    f"HybridScheduler failed with {error!r}, so Dask schedules all tasks itself. "
                    "The scheduler's log has the traceback; register the plugin again to resume."
                )
            self._loop.call_soon(self._stop)

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._run, Manager.dispatch)

    def _tick(self) -> None:
        self._run(Manager.tick)
        if manager := self.manager:
            every = SAVE_EVERY["busy" if manager.policy.state.queue.jobs else "idle"]
            if monotonic() - self._saved_at > every and not (
                self._saving and not self._saving.done()
            ):
                self._save(manager)

    def _run(self, step: Callable[[Manager], None]) -> None:
        self._waking = False
        if (manager := self.manager) is None:
            return
        # Unregistering calls no hook.
        if self not in manager.scheduler.plugins.values():
            self._stop()
            return
        self._guarded(step, manager)
        if self._alarm:
            self._alarm.cancel()
        if (at := manager.policy.wake_at) is not None:
            self._alarm = self._loop.call_later(at - monotonic(), self._wake)

    def update_graph(
        self, scheduler: Scheduler, *, client: str, tasks: list[Key], **kwargs: Any
    ) -> None:  # type: ignore[override]
        if not self._started:  # Scheduler.add_plugin does not call `start`
            self._take_over(self._prepare(scheduler))
        if self.manager:
            self._guarded(self.manager.adopt, map(scheduler.tasks.__getitem__, tasks), client)

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if (manager := self.manager) and manager.is_watching:
            self._guarded(manager.transition, key, start, finish, kwargs)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if self.manager:
            self._guarded(self.manager.tracker.add, worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:  # type: ignore[override]
        if self.manager:
            self._guarded(self.manager.tracker.remove, worker)
            self._guarded(self.manager.workers_changed)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if self.manager:
            self._guarded(self.manager.client_left, client)

    def log_event(self, topic: str, msg: Any) -> None:
        if not isinstance(msg, dict):
            return
        if self.manager is None:
            if topic == TOPIC:
                self._unheard.append(msg)
        elif topic == TOPIC:
            self._guarded(self.manager.worker_said, msg)
        elif msg.get("action") == "worker-status-change":
            self.manager.tracker.touched.add(topic)
            self._guarded(self.manager.workers_changed)

    async def before_close(self) -> None:
        self._stop()
        if self._saving:
            await self._saving

    def validate(self) -> None:
        """Raise if the plugin has failed, or if its state differs from the scheduler's."""
        if self.failure is not None:
            raise self.failure
        if self.manager:
            self.manager.validate()

    async def _load_history(self, durations: Durations) -> None:
        if self._keeps_history:
            for model, hardware, curve in await asyncio.to_thread(history.load, self._history):
                durations.curves.setdefault(model, {}).setdefault(hardware, curve)

    def _save(self, manager: Manager) -> None:
        durations = manager.policy.state.durations
        if self._keeps_history and durations.changed:
            # Of very many, those that took the most time. The rest are not worth a file each.
            curves = {(s, h): durations.curves[s][h] for s, h in durations.changed}
            worthy = heapq.nlargest(SAVED_AT_ONCE, curves, key=lambda key: curves[key].busy_seconds)
            records = [history.encode(*key, curves[key]) for key in worthy]
            durations.changed.clear()
            self._saved_at = monotonic()
            self._saving = self._loop.create_task(self._write(records, after=self._saving))

    async def _write(self, records: list[dict[str, Any]], after: asyncio.Task[None] | None) -> None:
        if after:
            await after
        try:
            try:
                await asyncio.to_thread(history.save, self._history, records)
            except RuntimeError:  # Python is exiting, and starts no more threads
                history.save(self._history, records)
        except OSError as error:
            self._keeps_history = False
            logger.warning(
                "Learned durations are not saved (%s). Set hybrid.directory to a folder that "
                "the scheduler can write, or hybrid.history to false.",
                error,
            )


def active_plugin(scheduler: Scheduler) -> HybridScheduler | None:
    """The plugin that last started on `scheduler`. Its `manager` is None if it has stopped."""
    return scheduler.extensions.get(TOPIC)


def _recipients(scheduler: Scheduler, ts: Any) -> set[Any] | None:
    plugin = active_plugin(scheduler)
    return plugin.manager.recipients(ts) if plugin and plugin.manager else None


def _droppers(scheduler: Scheduler, ts: Any) -> set[Any] | None:
    plugin = active_plugin(scheduler)
    return plugin.manager.locations.without_device_copy(ts) if plugin and plugin.manager else None


def _check_internals(scheduler: Scheduler) -> None:
    missing = [
        f"{owner}.{name}"
        for owner, names in _NEEDED.items()
        for name in names.split()
        if not hasattr(
            scheduler if owner == "Scheduler" else getattr(distributed.scheduler, owner), name
        )
    ]
    if missing:
        raise RuntimeError(
            f"HybridScheduler cannot run on distributed {distributed.__version__}, which lacks "
            f"{', '.join(missing)}. Upgrade dask-hybrid, or install a release of distributed "
            "that it supports."
        )
