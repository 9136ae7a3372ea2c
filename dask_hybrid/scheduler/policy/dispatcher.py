"""Rounds of dispatch: when to plan again, and which workers to ask."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterator
from itertools import count, islice

from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.exploration import Explorer
from dask_hybrid.scheduler.policy.job_queue import RANKED
from dask_hybrid.scheduler.policy.journal import Decision, Journal
from dask_hybrid.scheduler.policy.placement import Choice, Chooser, Effort, Reason
from dask_hybrid.scheduler.policy.snapshot import PlanningSnapshot
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import SizeBucket, Task
from dask_hybrid.scheduler.policy.workers import WorkerModel

# A worker gets its next task this many seconds before it needs it. That hides the round trip,
# makes queues as deep as short tasks need, and leaves long tasks unbound until the last moment.
LEAD = 0.1
ROUND = 600  # the `Effort` of one call, which bounds how long it holds the event loop
FEW_JOBS = 8  # with more, planning again for each turn would cost more than it is worth
SENDING = 6  # the effort of sending one task
SECOND_LOOK = 0.02  # seconds after which a worker that took nothing is asked again, at least
PLAN_COST = 2e-4  # seconds between two plans, for each worker and bucket that they cover

# The first to be free goes first, and CPUs before GPUs: a slower slot declines what a faster one
# should have, but nothing would make a GPU leave plain work to an idle CPU.
Place = tuple[float, bool, int, WorkerModel]


class Dispatcher:
    def __init__(self, state: PolicyState, window: Backpressure, journal: Journal) -> None:
        self.state = state
        self.window = window
        self.journal = journal
        self.wake_at: float | None = None
        self.snapshot: PlanningSnapshot | None = None
        self._outdated = False
        self._effort = Effort()
        self._experiments = Explorer()
        self._hungry: dict[WorkerModel, None] = {}
        self._later: list[tuple[float, int, WorkerModel]] = []
        self._ties = count()
        self._entries: dict[Task, Decision] = {}
        self._estimates: dict[SizeBucket, dict[str, float | None]] = {}
        self._ticked: float | None = None

    def invalidate(self) -> None:
        """Plan again before the next placement."""
        self.snapshot = None

    def outdate(self) -> None:
        """Plan again as soon as that is affordable."""
        self._outdated = True

    def attend(self, worker: WorkerModel) -> None:
        self._hungry[worker] = None

    def dismiss(self, worker: WorkerModel) -> None:
        self._hungry.pop(worker, None)
        self.invalidate()

    def became_ready(self, task: Task) -> None:
        snapshot = self.snapshot
        if snapshot is None:
            return
        if task.bucket not in snapshot.demands:
            self.outdate()
        elif (
            len(snapshot.jobs) > 1
            and task.priority[0]
            and task.bucket
            and task.bucket.peek() is task
        ):
            self.outdate()  # the user's priority may have moved its job up

    def ended(self, task: Task, outcome: str, seconds: float | None) -> None:
        entry = self._entries.pop(task)
        entry.outcome, entry.seconds = outcome, seconds
        if self._experiments.ended(task):
            self.invalidate()

    def dispatch(self, now: float) -> list[tuple[Task, WorkerModel]]:
        state = self.state
        if self._ticked is not None:
            state.clock += now - self._ticked
        self._ticked = now if state.queue.jobs else None
        self.wake_at = None
        if not state.queue.jobs:
            self.snapshot = None
        if not any(job.ready for job in state.queue.jobs):
            return []
        while self._later and self._later[0][0] <= now:
            due, _, worker = heapq.heappop(self._later)
            if worker.due == due:
                self.attend(worker)
        placed = []
        self._effort.spent = 0
        for choice, worker in self._choices(now):
            self._send(choice, worker, now)
            placed.append((choice.task, worker))
            self._effort.spent += SENDING
            if self._effort.spent >= ROUND:
                self.wake_at = now
                return placed
        wake_at = self._later[0][0] if self._later else math.inf
        if (
            placed
            and self._hungry
            and self.snapshot
            and not any(j.ready for j in self.snapshot.jobs)
        ):
            wake_at = now  # jobs behind those that were planned may have work
        if self._hungry and (snapshot := self.snapshot):
            # What they turned down looks different once a running task is overdue.
            pause = 0.0 if self._outdated else min(snapshot.overall.split.horizon / 100, 1.0)
            wake_at = min(wake_at, now + max(SECOND_LOOK, pause))
        self.wake_at = wake_at if wake_at < math.inf else None
        return placed

    def look(self, now: float) -> PlanningSnapshot:
        """The plan, made anew if it is too old."""
        if (snapshot := self.snapshot) is not None:
            life = PLAN_COST * (len(snapshot.speeds) + min(len(self.state.queue.jobs), 2 * RANKED))
            life += PLAN_COST * len(snapshot.demands)
            if not any(job.ready for job in snapshot.jobs):
                life = 0.0
            elif not self._outdated:
                life = max(life, snapshot.overall.split.horizon / 100)
            if now - snapshot.at < life:
                return snapshot
        snapshot = self.snapshot = PlanningSnapshot(self.state, now)
        self._outdated = False
        self._effort.spent += len(snapshot.speeds) // 2 + 2 * len(snapshot.demands)
        self._estimates.clear()
        self.journal.project(now, {pool: now + t for pool, t in snapshot.finishes().items()})
        return snapshot

    def _choices(self, now: float) -> Iterator[tuple[Choice, WorkerModel]]:
        """Each choice is sent before the next is made."""
        if not (line := self._line_up(now)):
            return
        chooser = Chooser(self.look(now), self.window, now, self._effort)
        if chooser.snapshot.at == now or chooser.snapshot.has_guesses:
            yield from self._experiment(chooser, now)
            line = self._line_up(now)
        # Whoever has a task's input gets the first chance at it.
        if holders := [place for place in line if chooser.homed and chooser.has_inputs(place[-1])]:
            yield from self._serve(holders, chooser, local=True)
            line = self._line_up(now)
        yield from self._serve(line, chooser, local=False)

    def _serve(
        self, line: list[Place], chooser: Chooser, *, local: bool
    ) -> Iterator[tuple[Choice, WorkerModel]]:
        now, refused = chooser.now, set[Hashable]()
        heapq.heapify(line)
        while line:
            wait, _, _, worker = heapq.heappop(line)
            if self.snapshot is not chooser.snapshot:
                chooser = Chooser(self.look(now), self.window, now, self._effort)
            if not any(job.ready for job in chooser.snapshot.jobs):
                return
            if refused and chooser.likeness(worker) in refused:
                continue
            if choice := chooser.choose(worker, wait, local=local):
                yield choice, worker
                if place := self._place_in_line(worker, now):
                    heapq.heappush(line, place)
            else:
                refused.add(chooser.likeness(worker))  # those behind it would answer the same

    def _experiment(self, chooser: Chooser, now: float) -> Iterator[tuple[Choice, WorkerModel]]:
        snapshot = chooser.snapshot
        for bucket, workers, reason in self._experiments.due(snapshot):
            hungry = (w for w in workers if w in self._hungry and self._place_in_line(w, now))
            if willing := list(islice(hungry, 8)):
                worker = min(willing, key=lambda w: w.wait(now))
                if choice := chooser.experiment(bucket, worker, reason):
                    self._experiments.began(choice.task, worker, reason, self.state.clock)
                    yield choice, worker

    def _line_up(self, now: float) -> list[Place]:
        """The workers that want a task."""
        return [place for w in list(self._hungry) if (place := self._place_in_line(w, now))]

    def _place_in_line(self, worker: WorkerModel, now: float) -> Place | None:
        """None, after noting when to ask again, if `worker` has enough to do."""
        state = self.state
        if state.workers.get(worker.address) is not worker:
            self._hungry.pop(worker, None)
            return None
        wait = worker.wait(now)
        early = wait - LEAD - worker.transfer
        if state.unplaced and worker.others <= 2 * worker.threads:
            # Dask fills any worker that has a place free from its own queue. Leave it that
            # place in one pool, taking turns with it; in the other keep the place taken.
            if state.outranked:
                early = 0.0 if worker.idle else math.inf
            elif worker.pool == state.plain_pool:
                early = 0.0 if worker.tasks < worker.threads else math.inf
            elif worker.tasks <= math.ceil(1.1 * worker.threads):
                early = 0.0
        if not worker.idle and all(task.guessed for task in worker.running) and worker.running:
            early = math.inf  # nothing should wait behind a task that might take any time
        if early <= 0:
            return wait, worker.pool == "gpu", next(self._ties), worker
        self._hungry.pop(worker, None)
        due = now + max(early, 0.005)
        # With tasks queued, one of them ends first, and that brings the worker back.
        if early < math.inf and not worker.queued and not now < (worker.due or 0) <= due:
            worker.due = due
            heapq.heappush(self._later, (due, next(self._ties), worker))
        return None

    def _send(self, choice: Choice, worker: WorkerModel, now: float) -> None:
        task, snapshot = choice.task, self.snapshot or self.look(now)
        bucket, job = task.bucket, task.batch.job
        assert bucket is not None
        bucket.take(task)
        job.ready -= 1
        task.batch.sent += 1
        task.loading = choice.loading
        task.guessed = not snapshot.is_measured(bucket, worker.hardware)
        task.expected = max(choice.seconds, choice.transfer) + (choice.loading or 0.0)
        if choice.reason is not Reason.SPARE:
            worker.planned_until = now + worker.wait(now) + task.expected
        worker.transfer += (min(choice.transfer, choice.seconds) - worker.transfer) / 4
        worker.add(task, now)
        snapshot.record(bucket, snapshot.speeds[worker])
        if bucket not in self._estimates:
            self._estimates[bucket] = snapshot.estimates(bucket)
        self._entries[task] = entry = Decision(
            task.key,
            bucket.kind.model,
            worker.address,
            worker.pool,
            choice.reason,
            now,
            self._estimates[bucket],
            snapshot.overall.split.horizon,
            choice.transfer,
        )
        self.journal.entries.append(entry)
        if choice.loading is not None:
            for setup in bucket.kind.setups:
                self.state.loaded.setdefault(setup, set()).add((worker.process, worker.pool))
            self.invalidate()
        # It may have been ahead only by its age, or by this task's priority.
        aged = self.state.queue.started(job, now) and job.ready
        if aged and 1 < len(snapshot.jobs) <= FEW_JOBS:
            self.invalidate()
        elif (aged or task.priority[0]) and len(snapshot.jobs) > 1:
            self.outdate()
