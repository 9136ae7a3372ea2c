"""Holds managed tasks back, and lets each through to the worker that the policy chose.

A task with a restriction skips Dask's queue and goes to a worker at once. So managed tasks ask for
a resource that nobody has, wait in ``no-worker``, and get their real restrictions only on release.
"""

from __future__ import annotations

import asyncio
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count, islice, takewhile
from time import monotonic
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed import Status
from distributed.metrics import monotonic as dask_monotonic

from dask_hybrid.core.durations import Signature
from dask_hybrid.core.graph.files import is_data
from dask_hybrid.core.graph.fused import Program
from dask_hybrid.devices.current import TOPIC
from dask_hybrid.scheduler.acceleration import Accelerator
from dask_hybrid.scheduler.analysis import Restriction, TaskRecord
from dask_hybrid.scheduler.locations import DataLocations
from dask_hybrid.scheduler.policy.cluster import WorkerModel
from dask_hybrid.scheduler.policy.core import Policy
from dask_hybrid.scheduler.policy.work import JobQueue, Node, Task, TaskKind, TaskSet
from dask_hybrid.scheduler.prefetch import FilePrefetcher, ReadingTask
from dask_hybrid.scheduler.trials import Trials, is_pure

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState

HOLD = {"held-by-dask-hybrid": 1.0}
# On a worker, managed tasks run in the order sent, after any that Dask placed there: those
# usually free memory, and would otherwise starve behind a queue that is always topped up.
LAST_GENERATION = 2**31
CHECKED_A_TICK = 500  # held tasks, for restrictions that have been set since
# Chunks that are being persisted wait this many seconds for a graph that shows where they will be
# used. Of more than `MOST_PAUSED` for each slot, most wait in Dask's queue anyway.
PAUSE, MOST_PAUSED = 0.05, 8
RECALL = "hybrid-recall-"  # how our requests to give a task up are told from work stealing's


class Gate:
    def __init__(self, scheduler: Scheduler, queue: JobQueue, wake: Callable[[], None]) -> None:
        self.scheduler = scheduler
        self.policy = Policy(
            queue,
            permits=self._permits,
            transfer=self._transfer,
            is_pure=self._is_pure,
            awaits=self._awaits,
        )
        self.prefetcher = FilePrefetcher(scheduler, self.policy.state, wake)
        self.locations = DataLocations(scheduler, self.policy.state)
        self.trials = Trials(scheduler, self.policy, wake)
        self.accelerator: Accelerator | None = None
        self.records: dict[Key, TaskRecord] = {}
        self.nodes: dict[Key, Node] = {}  # of the unfinished tasks that are on a path
        # By prefix and resources, a task that waits for those and is not held.
        self.unplaced: dict[TaskKind, TaskState] = {}
        self.allowed: dict[Hashable, frozenset[str]] = {}  # by restriction; clear it when stale
        self._wake = wake
        self._sent = count()
        self._unchecked: list[TaskState] = []
        self._paused: list[TaskState] = []

    def _permits(self, restriction: Hashable, worker: WorkerModel) -> bool:
        if restriction not in self.allowed:
            assert isinstance(restriction, Restriction)
            self.allowed[restriction] = restriction.addresses(self.scheduler)
        return worker.address in self.allowed[restriction]

    def _transfer(self, task: Task, worker: WorkerModel) -> float:
        scheduler = self.scheduler
        ts, state = scheduler.tasks[task.key], scheduler.workers[worker.address]
        return self.prefetcher.transfer(task, worker) + scheduler.get_comm_cost(ts, state)

    def _is_pure(self, task: Task) -> bool:
        ts = self.scheduler.tasks[task.key]
        return self.records[ts.key].may_repeat and is_pure(ts)

    def _awaits(self, key: Hashable, task_set: TaskSet) -> bool:
        """Whether a consumer of `key` waits, perhaps through others, for a held task of a set."""
        consumers = islice(self.scheduler.tasks[key].waiters or (), 4)  # type: ignore[index]
        stack = [ts for consumer in consumers for ts in islice(consumer.waiting_on or (), 16)]
        for _ in range(64):
            if not stack:
                break
            ts = stack.pop()
            task = getattr(self.records.get(ts.key), "task", None)
            if task and task.task_set is task_set and not (task.worker or task.inputs.consumes):
                return True
            stack += islice(ts.waiting_on or (), 16)
        return False

    def follow(self, ts: TaskState, record: TaskRecord, state: str) -> None:
        """Bring the hold and the policy in line with a managed task's new state.

        A task that Dask already runs is left as it is until it leaves the worker: rewriting
        it would unbalance the worker's resources.
        """
        if state == "processing":
            if record.task and record.task.worker is None:
                self.drop(record, "released")  # another plugin let it through
            return
        if self._take_new_restrictions(ts, record):
            self.drop(record, "released")
        if state in ("waiting", "no-worker"):
            if record.task is None:
                self._hold(ts, record)
            if state == "no-worker" and (task := record.task) and task.bucket is None:
                if not record.reads:
                    self._ready(ts, task)
                elif task not in self.prefetcher.readers:
                    ready = partial(self._ready, ts, task)
                    self.prefetcher.add(ReadingTask(task, record.reads, ready, record.was_ready))
        else:
            self.drop(record, {"erred": "failed", "memory": "finished"}.get(state, "released"))
            if record.written:
                record.saved.apply(ts)
                record.written = None

    def pause(self, tasks: Iterable[TaskState], workers: Collection[WorkerModel]) -> None:
        """Keep Dask from spreading new chunks for a moment, since moving one is slow.

        Not if anything else is wanted, which would take the workers whatever its priority.
        """
        chunks = [ts for ts in tasks if ts.who_wants]
        if any(ts.key in self.records or not _is_unread_chunk(ts) for ts in chunks):
            return
        if len(chunks) < 2 or len({worker.pool for worker in workers}) < 2:
            return
        if len(chunks) <= MOST_PAUSED * sum(worker.threads for worker in workers):
            self._paused += chunks
            for ts in chunks:
                ts.resource_restrictions = HOLD
            asyncio.get_running_loop().call_later(
                PAUSE, lambda: self.hand_back(iter(self.unpause()))
            )

    def unpause(self) -> list[TaskState]:
        """Lift the pause. What the policy does not take must then be handed back."""
        paused, self._paused = self._paused, []
        for ts in paused:
            if ts.resource_restrictions is HOLD:
                ts.resource_restrictions = None
        return paused

    def drop(self, record: TaskRecord, outcome: str) -> None:
        if record.task is not None:
            task, record.task = record.task, None
            self.prefetcher.remove(task)
            self.trials.abandon(task)
            self.trials.abandon(task.rival)
            self.policy.remove(task, monotonic(), outcome)

    def hold_anew(self, ts: TaskState, record: TaskRecord, outcome: str = "released") -> None:
        """End a task's attempt, and begin the next."""
        self.drop(record, outcome)
        self.follow(ts, record, ts.state)

    def trial_won(self, task: Task, details: dict[str, Any], report: dict[str, Any]) -> None:
        """Its result will be the key's. `details` and `report` are what its worker said of it."""
        if rival := task.rival:
            self.prefetcher.remove(rival)
            self.trials.abandon(rival)
        self.policy.won(task, monotonic())
        self.records[task.key].task = task
        self.trials.results[task] = details, report

    def recall(self, task: Task) -> None:
        """Ask for a task back. If its worker agrees, it is released, and so held again.

        In work stealing's handshake, a worker gives a task up only if it has not begun.
        Rescheduling without asking could run the task twice.
        """
        handlers, ts = self.scheduler.stream_handlers, self.trials.running_as(task)
        if not isinstance(handlers.get("steal-response"), _Answers):
            handlers["steal-response"] = _Answers(self.scheduler, handlers.get("steal-response"))
        if ts and ts.processing_on:
            request = {"op": "steal-request", "key": ts.key, "stimulus_id": f"{RECALL}{ts.run_id}"}
            self.scheduler.worker_send(ts.processing_on.address, request)

    def _take_new_restrictions(self, ts: TaskState, record: TaskRecord) -> bool:
        """Note restrictions that somebody set while the task had ours; whether there were any."""
        if record.written is None or all(map(operator.is_, _restrictions(ts), record.written)):
            return False
        (workers, hosts, resources), new = _restrictions(ts), record.saved
        if workers is not record.written[0] or hosts is not record.written[1]:
            own = () if workers is record.written[0] else workers
            new = new._replace(workers=frozenset(own or ()), hosts=frozenset(hosts or ()))
        if resources is not record.written[2]:
            new = new._replace(resources=tuple((resources or {}).items()))
        new = new._replace(loose=new.loose or bool(ts.loose_restrictions))
        is_restricted = new.workers or new.hosts or new.resources
        record.kind = record.kind._replace(restriction=new if is_restricted else None)
        record.written = _restrictions(ts)
        return True

    def _hold_anew_if_restricted(self, ts: TaskState) -> bool:
        record = self.records.get(ts.key)
        if record is None or not self._take_new_restrictions(ts, record):
            return False
        self.hold_anew(ts, record)
        self._wake()
        return True

    def check_restrictions(self) -> None:
        """Setting restrictions causes no event, and a task that cannot run is never looked at."""
        unchecked = self._unchecked = self._unchecked or list(self.scheduler.unrunnable)
        for ts in unchecked[-CHECKED_A_TICK:]:
            if ts.state != "no-worker" or self._hold_anew_if_restricted(ts):
                continue
            if ts.resource_restrictions and ts.resource_restrictions is not HOLD:
                kind = TaskKind(Signature(ts.prefix.name), restriction=Restriction.of(ts))
                self.unplaced[kind] = ts
        del unchecked[-CHECKED_A_TICK:]

    def _hold(self, ts: TaskState, record: TaskRecord) -> None:
        ts.resource_restrictions, ts.loose_restrictions = HOLD, False
        ts.worker_restrictions = ts.host_restrictions = None
        record.written = _restrictions(ts)
        barrier = None if record.barrier is None else self.scheduler.tasks.get(record.barrier)
        assert record.job is not None and ts.priority is not None
        record.task = self.policy.add(
            ts.key,
            record.kind,
            record.job,
            ts.priority,
            node=self.nodes.get(ts.key),
            feeds=bool(ts.dependents) and not ts.who_wants,
            barrier=barrier.key if barrier and barrier.state != "memory" else None,
            # If one death is enough to fail a task, none may be queued behind another.
            suspect=bool(ts.suspicious or not self.scheduler.allowed_failures),
        )

    def _ready(self, ts: TaskState, task: Task, homes: tuple[str, ...] = ()) -> None:
        """`homes` are the nodes that have its files, if it reads any."""
        record = self.records[ts.key]
        inputs = self.locations.inputs_of(ts, task.kind, again=record.was_ready)
        record.was_ready = True
        if homes:
            inputs = inputs._replace(homes=homes, place=None)
        elif self.accelerator and self.accelerator.is_light(ts, task.kind):
            holders = max(ts.dependencies, key=type(ts).get_nbytes).who_has or ()
            inputs = inputs._replace(homes=tuple(w.address for w in holders), is_light=True)
        elif record.destination and not inputs.homes:
            inputs = inputs._replace(destination=record.destination)
        consumes = self.policy.backpressure.consumed_by(dep.key for dep in ts.dependencies)
        self.policy.ready(task, inputs._replace(consumes=consumes) if consumes else inputs)

    def dispatch(self) -> None:
        """Release what the policy chooses. Never call this from inside a transition."""
        scheduler = self.scheduler
        self.prefetcher.advance()
        sent: dict[TaskState, Any] = {}  # each with the state to move it to
        with ExitStack() as borrowed:
            for task in list(self.trials.results):  # the winners, which their real keys follow
                ts = scheduler.tasks[task.key]
                if ts.state != "processing" and not self._hold_anew_if_restricted(ts):
                    address, alias = self.trials.attach(ts, task)
                    borrowed.callback(setattr, ts, "run_spec", ts.run_spec)
                    ts.run_spec, sent[ts] = alias, "processing"
                    self._direct(ts, task, address, {"overlap": task.overlap}, borrowed)
            movable: dict[TaskKind, bool] = {}
            for task, worker in self.policy.dispatch(monotonic()):
                ts = scheduler.tasks[task.key]
                if self._hold_anew_if_restricted(ts):
                    if task.has_lost:  # a backup that was never sent
                        self.policy.loser_ended(task, None, monotonic())
                    continue
                hints = self._hints(ts, task, movable) if worker.pool == "gpu" else {}
                ts = self.trials.start(ts, task) if task.is_trial else ts
                sent[ts] = "waiting" if task.is_trial else "processing"
                self._direct(ts, task, worker.address, hints, borrowed)
            self._transition(sent)
        for ts in sent:
            if ts.state == "no-worker" and (record := self.records.get(ts.key)):
                self.hold_anew(ts, record)  # its worker stopped running a moment ago

    def _direct(
        self, ts: TaskState, task: Task, address: str, hints: dict[str, Any], borrowed: ExitStack
    ) -> None:
        """Let `ts` go to one worker only. Its priority and annotations are `borrowed` for that."""
        record = self.records[task.key]
        # Only allow_other_workers= leads to a worker that lacks the resources.
        supplied = record.saved.is_supplied_by(self.scheduler.workers[address])
        ts.resource_restrictions = dict(record.saved.resources) or None if supplied else None
        ts.worker_restrictions = {address}
        if ts.key == task.key:
            record.written = _restrictions(ts)
            borrowed.callback(setattr, ts, "priority", ts.priority)
            borrowed.callback(setattr, ts, "annotations", ts.annotations)
        # Slices and aliases go first, and reads that nothing waits for yet go last.
        is_brief = task in self.trials.results or task in task.worker.passing
        generation = LAST_GENERATION - is_brief + bool(record.destination)
        ts.priority = task.priority[0], generation, next(self._sent)
        if any(hints.values()):
            add_hints(ts, **hints)
        record.destination = None  # if it comes back, that worker was stuck or has gone

    def _hints(self, ts: TaskState, task: Task, movable: dict[TaskKind, bool]) -> dict[str, Any]:
        """The fields of `devices.current.Hints`."""
        state, kind, record = self.policy.state, task.kind, self.records[ts.key]
        if kind not in movable:
            may_leave = bool(kind.signature.functions) and kind.pool is None
            movable[kind] = may_leave and state.can_run(kind, "cpu")
        # Without hybrid work in it, a task may use the GPU itself, and then keeps to the threads.
        is_ours = (
            kind.signature.functions
            or kind.rearranges
            or record.destination
            or (ts.key in self.nodes and self.nodes[ts.key].consumer)
        )
        accelerating = self.accelerator.hints(kind) if self.accelerator else {}
        is_merged = type(getattr(ts.run_spec, "func", None)) is Program  # of several readers
        is_read_again = record.library and any(
            dep.who_wants or (accelerating and (is_merged or len(dep.dependents) > 1))
            for dep in ts.dependencies
        )
        hints = {
            "movable": movable[kind],
            "overlap": task.overlap if is_ours and not task.suspect else 0,
            "upload_for": record.library if is_read_again else None,
            "failing": state.failing_in(kind),
            **accelerating,
        }
        return {name: value for name, value in hints.items() if value}

    def postpone_timeouts(self) -> None:
        """Keep ``no-workers-timeout`` from failing tasks that wait only for their turn."""
        scheduler, state = self.scheduler, self.policy.state
        if not scheduler.no_workers_timeout:
            return
        now, waiting = dask_monotonic(), scheduler.unrunnable
        # Dask looks at them in order, so those at the front are the ones in danger.
        limit = now - max(scheduler.no_workers_timeout / 2 - 0.5, 0)
        runnable: dict[Hashable, bool] = {}
        for ts in list(islice(takewhile(lambda ts: waiting[ts] < limit, waiting), 20_000)):
            if (record := self.records.get(ts.key)) and record.task:
                if record.kind not in runnable:
                    runnable[record.kind] = state.can_run(record.kind)
                if runnable[record.kind]:
                    del waiting[ts]
                    waiting[ts] = now

    def open(self) -> None:
        """Give every task its own restrictions back, and hand those that are ready to Dask."""
        held, aliases = self.unpause(), []
        for task in list(self.trials.tasks.values()):
            # Since it was unregistered, the plugin has not heard of keys that were forgotten.
            if task in self.trials.results and (ts := self.scheduler.tasks.get(task.key)):
                aliases.append(ts)
            self.trials.abandon(task)
        for key, record in self.records.items():
            if record.written and (ts := self.scheduler.tasks.get(key)):
                self._take_new_restrictions(ts, record)
                resources = ts.resource_restrictions
                record.saved.apply(ts)
                if ts.state == "processing":
                    ts.resource_restrictions = resources
                elif ts.state == "no-worker":
                    held.append(ts)
        self.records.clear()
        self.prefetcher.close()
        if self.scheduler.status is Status.running:
            for ts in (ts for ts in aliases if ts.state == "processing"):
                self.requeue([ts])
            self.trials.advance()
        held.sort(key=lambda ts: ts.priority or ())
        asyncio.get_running_loop().call_soon(self.hand_back, iter(held))

    def hand_back(self, held: Iterator[TaskState]) -> None:
        """A few at a time, to keep the event loop turning."""
        if (some := list(islice(held, 250))) and self.scheduler.status is Status.running:
            # A successor may have adopted some meanwhile.
            waiting = [ts for ts in some if ts.state == "no-worker"]
            self.requeue(ts for ts in waiting if ts.resource_restrictions is not HOLD)
            asyncio.get_running_loop().call_soon(self.hand_back, held)

    def requeue(self, tasks: Iterable[TaskState]) -> None:
        """Make Dask place ready tasks afresh."""
        self._transition(dict.fromkeys(sorted(tasks, key=lambda ts: ts.priority or ()), "released"))

    def _transition(self, states: dict[TaskState, Any]) -> None:
        # Dask works through recommendations from the last to the first.
        if recommendations := {ts.key: states[ts] for ts in reversed(states)}:
            self.scheduler.transitions(recommendations, f"hybrid-{monotonic()}")


def add_hints(ts: TaskState, **hints: Any) -> None:
    """Give a task these fields of `devices.current.Hints`."""
    own = ts.annotations or {}
    ts.annotations = {**own, TOPIC: own.get(TOPIC, {}) | hints}


def _is_unread_chunk(ts: TaskState) -> bool:
    """Whether it reads or makes a collection's chunk, anywhere, and nothing uses that yet."""
    is_free = not (ts.dependents or ts.actor or ts.loose_restrictions or Restriction.of(ts))
    is_read = isinstance(ts.key, tuple) and all(is_data(dep.run_spec) for dep in ts.dependencies)
    return is_free and is_read and ts.state in ("released", "waiting", "no-worker")


def _restrictions(ts: TaskState) -> tuple[Any, ...]:
    """A task's restrictions as objects, whose identity shows whether anybody has set them since."""
    return ts.worker_restrictions, ts.host_restrictions, ts.resource_restrictions


class _Answers:
    """Stays for the scheduler's life, since an answer may come after the plugin has gone."""

    def __init__(self, scheduler: Scheduler, stealing: Any) -> None:
        self.scheduler = scheduler
        self.stealing = stealing

    def __call__(self, *, key: Key, state: str | None, stimulus_id: str, **more: Any) -> None:
        if not stimulus_id.startswith(RECALL):
            self.stealing(key=key, state=state, stimulus_id=stimulus_id, **more)
            return
        ts = self.scheduler.tasks.get(key)
        same_attempt = ts and ts.state == "processing" and stimulus_id == f"{RECALL}{ts.run_id}"
        if same_attempt and state in ("ready", "constrained", "waiting"):
            self.scheduler.transitions({key: "released"}, stimulus_id)
