"""Rounds of dispatch: when to plan again, and which workers to ask."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Hashable, Iterator
from itertools import count, islice

from dask_hybrid.scheduler.policy.backpressure import Backpressure
from dask_hybrid.scheduler.policy.critical_path import CriticalPath
from dask_hybrid.scheduler.policy.exploration import Explorer
from dask_hybrid.scheduler.policy.journal import Decision, Journal
from dask_hybrid.scheduler.policy.placement import Choice, Chooser, Effort, Reason
from dask_hybrid.scheduler.policy.snapshot import FASTER, RANKED_JOBS, PlanningSnapshot
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import SizeBucket, Task
from dask_hybrid.scheduler.policy.timing import SpeedClass
from dask_hybrid.scheduler.policy.workers import WorkerModel

# A worker gets its next task this many seconds before it needs it. That hides the round trip,
# makes queues as deep as short tasks need, and leaves long tasks unbound until the last moment.
LEAD = 0.1
SHORT_LEAD = 0.02  # while a job's critical path matters, since queued tasks would delay it
PATH_MATTERS = 0.25  # from this part of the job's time on
ROUND = 600  # the `Effort` of one call, which bounds how long it holds the event loop
FEW_JOBS = 8  # with more, planning again for each turn would cost more than it is worth
SENDING = 6  # the effort of sending one task
SECOND_LOOK = 0.02  # seconds after which a worker that took nothing is asked again, at least
PLAN_COST = 2e-4  # seconds between two plans, for each worker, job and bucket that they cover

# The first to be free goes first, and CPUs before GPUs: a slower slot declines what a faster one
# should have, but nothing would make a GPU leave plain work to an idle CPU.
Place = tuple[float, bool, int, WorkerModel]


class Dispatcher:
    def __init__(
        self, state: PolicyState, backpressure: Backpressure, paths: CriticalPath, journal: Journal
    ) -> None:
        self.state = state
        self.backpressure = backpressure
        self.paths = paths
        self.journal = journal
        self.wake_at: float | None = None
        self.snapshot: PlanningSnapshot | None = None
        self._outdated = False
        self._lead = LEAD
        self._effort = Effort()
        self._explorer = Explorer()
        self._following: deque[Task] = deque()  # they have a place already, and go at once
        self._hungry: dict[WorkerModel, None] = {}
        self._resting: dict[SpeedClass, list[WorkerModel]] = {}  # hungry, but took nothing
        self._rested_at = 0.0
        self._later: list[tuple[float, int, WorkerModel]] = []
        self._ties = count()
        self._decisions: dict[Task, Decision] = {}
        self._estimates: dict[SizeBucket, dict[str, float | None]] = {}
        self._ticked: float | None = None

    def invalidate(self) -> None:
        """Plan again before the next placement."""
        self.snapshot = None
        self._wake(*self._resting)

    def outdate(self) -> None:
        """Plan again as soon as that is affordable."""
        self._outdated = True
        self._wake(*self._resting)

    def learned(self) -> None:
        """A first measurement has come in. Among very many kinds, one is not worth a new plan."""
        if self.snapshot and self.snapshot.is_partial:
            self.outdate()
        else:
            self.invalidate()

    def attend(self, worker: WorkerModel) -> None:
        self._hungry[worker] = None

    def dismiss(self, worker: WorkerModel) -> None:
        self.invalidate()
        self._hungry.pop(worker, None)

    def _wake(self, *speeds: SpeedClass) -> None:
        for speed in speeds:
            self._hungry.update(dict.fromkeys(self._resting.pop(speed)))

    def became_ready(self, task: Task) -> None:
        snapshot, bucket = self.snapshot, task.bucket
        if task.inputs.destination or (task.kind.rearranges and task.inputs.homes):
            self._following.append(task)
        elif snapshot is None or bucket is None:
            return
        elif bucket not in snapshot.demands:
            if task.job in snapshot.buckets and task.tail:
                self.learned()
            else:
                self.outdate()
        elif len(snapshot.jobs) > 1 and task.priority[0] and bucket.first() is task:
            self.outdate()  # the user's priority may have moved its job up
        else:
            # Slower workers mostly decline, and lose little by a second look that comes later.
            fastest = snapshot.fastest(bucket).interval / FASTER
            timings = {speed: snapshot.timings.of(bucket, speed) for speed in self._resting}
            self._wake(*(speed for speed in timings if timings[speed].interval <= fastest))

    def ended(self, task: Task, outcome: str, seconds: float | None) -> None:
        decision = self._decisions.pop(task)
        decision.outcome, decision.seconds = outcome, seconds
        if self._explorer.ended(task):
            self.learned()

    def dispatch(self, now: float) -> list[tuple[Task, WorkerModel]]:
        state = self.state
        if self._ticked is not None:
            state.clock += now - self._ticked
        self._ticked = now if state.queue.jobs else None
        self.wake_at = None
        if not state.queue.jobs:
            self.snapshot = None
        placed = self._send_unplanned(now)
        if not state.ready_buckets.by_constraint:
            return placed
        while self._later and self._later[0][0] <= now:
            due, _, worker = heapq.heappop(self._later)
            if worker.due == due:
                self.attend(worker)
        if now >= self._rested_at:
            self._wake(*self._resting)
        if self.paths.advance(now) and not self.paths.is_measuring:
            self.invalidate()
        self._effort.spent = SENDING * len(placed)
        for choice, worker in self._choices(now) if not self._following else ():
            self._send(choice, worker, now)
            placed.append((choice.task, worker))
            self._effort.spent += SENDING
            if self._effort.spent >= ROUND:
                break
        self.wake_at = self._next_round(now, bool(placed))
        return placed

    def _next_round(self, now: float, has_placed: bool) -> float | None:
        is_cut_short = has_placed and self._effort.spent >= ROUND
        if is_cut_short or self._following or self.paths.is_measuring:
            return now
        wake_at = self._later[0][0] if self._later else math.inf
        if (self._hungry or self._resting) and (snapshot := self.snapshot):
            if has_placed and not any(bucket.ready for bucket in snapshot.demands):
                self._wake(*self._resting)
                return now  # what was left out of the plan may have work
            # What they turned down looks different once a running task is overdue.
            if self._rested_at <= now:
                pause = 0.0 if self._outdated else min(snapshot.overall.split.horizon / 100, 1.0)
                self._rested_at = now + max(SECOND_LOOK, pause)
            wake_at = min(wake_at, self._rested_at)
        return wake_at if wake_at < math.inf else None

    def look(self, now: float) -> PlanningSnapshot:
        """The plan, made anew if it is too old."""
        if (snapshot := self.snapshot) is not None:
            jobs = min(len(self.state.queue.jobs), 2 * RANKED_JOBS)
            life = PLAN_COST * (len(snapshot.speeds) + jobs + len(snapshot.demands))
            if not any(bucket.ready for bucket in snapshot.demands):
                life = 0.0
            elif snapshot.is_partial:
                life *= 4
            elif not self._outdated:
                life = max(life, snapshot.overall.split.horizon / 50)
            if now - snapshot.at < life:
                return snapshot
        snapshot = self.snapshot = PlanningSnapshot(self.state, now)
        self._outdated = False
        self._effort.spent += len(snapshot.speeds) // 2 + 2 * len(snapshot.demands)
        self._estimates.clear()
        self._lead = LEAD
        for bucket in snapshot.demands:
            if tails := bucket.task_set.tails:
                self.paths.notice(bucket.kind)
                if tails[-1] > max(PATH_MATTERS * snapshot.overall.split.horizon, 4 * SHORT_LEAD):
                    self._lead = SHORT_LEAD
            elif bucket.task_set.waiting:
                self.paths.notice(bucket.kind)
        self.journal.project(now, {pool: now + t for pool, t in snapshot.finishes().items()})
        return snapshot

    def _send_unplanned(self, now: float) -> list[tuple[Task, WorkerModel]]:
        """Slices and joins cost less than any transfer, and moves are planned over many rounds."""
        state, placed = self.state, []
        for _ in range(min(len(self._following), ROUND // SENDING)):
            task = self._following.popleft()
            destination = task.inputs.destination
            holders = [
                worker
                for home in ([destination] if destination else task.inputs.homes)
                if (worker := state.workers.get(home))
                and state.suits(task.kind, worker.hardware)
                and state.allows(task.kind, worker)
            ]
            if not (task.held and holders) or task.suspect:
                self.outdate()
                continue
            worker = min(holders, key=lambda w: (state.transfer(task, w), w.pool != "gpu"))
            if destination:
                snapshot = self.look(now)
                assert task.bucket is not None
                timing = snapshot.timings.of(task.bucket, snapshot.speeds[worker])
                choice = Choice(task, Reason.MOVED, timing, state.transfer(task, worker))
                self._send(choice, worker, now)
            else:
                self._take(task, worker, Reason.LOCAL, now)
                task.worker, task.start, task.overlap = worker, now, worker.overlap
                worker.passing.add(task)
            placed.append((task, worker))
        return placed

    def _choices(self, now: float) -> Iterator[tuple[Choice, WorkerModel]]:
        """Each choice is sent before the next is made."""
        if not (line := self._line_up(now)):
            return
        chooser = Chooser(self.look(now), self.backpressure, now, self._effort)
        if chooser.snapshot.at == now or chooser.snapshot.timings.has_guesses:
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
                chooser = Chooser(self.look(now), self.backpressure, now, self._effort)
            if not any(job.ready for job in chooser.snapshot.jobs):
                return
            if not (refused and chooser.likeness(worker) in refused):
                if choice := chooser.choose(worker, wait, local=local):
                    yield choice, worker
                    if place := self._place_in_line(worker, now):
                        heapq.heappush(line, place)
                    continue
                refused.add(chooser.likeness(worker))  # those behind it would answer the same
            if not local:
                del self._hungry[worker]
                self._resting.setdefault(chooser.snapshot.speeds[worker], []).append(worker)

    def _experiment(self, chooser: Chooser, now: float) -> Iterator[tuple[Choice, WorkerModel]]:
        snapshot = chooser.snapshot
        for bucket, workers, reason in self._explorer.due(snapshot):
            hungry = (w for w in workers if w in self._hungry and self._place_in_line(w, now))
            if willing := list(islice(hungry, 8)):
                worker = min(willing, key=lambda w: w.wait(now))
                if choice := chooser.experiment(bucket, worker, reason):
                    self._explorer.began(choice.task, worker, reason, self.state.clock)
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
        early = wait - self._lead - worker.delay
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
        state, task, timing = self.state, choice.task, choice.timing
        snapshot, bucket, job = self.snapshot or self.look(now), task.bucket, task.job
        assert bucket is not None
        if bucket not in self._estimates:
            self._estimates[bucket] = snapshot.estimates(bucket)
        decision = self._take(task, worker, choice.reason, now)
        decision.estimates, decision.transfer = self._estimates[bucket], choice.transfer
        if job in snapshot.buckets:  # a move does not wait for its job's turn to be planned
            decision.horizon = snapshot.finish(job) - (now - snapshot.at)
        task.loading = choice.loading
        task.guessed = not timing.is_measured
        task.expected = timing.slot + (choice.loading or 0.0)
        task.overlap = worker.overlap if task.guessed else min(timing.overlap, worker.overlap)
        if task.kind.signature.functions and not task.guessed:
            # Only tasks that overlap for the sake of their copies need more inputs in memory.
            state.set_overlapping(worker, task.overlap * (timing.copies > timing.slot / 10))
        if choice.reason is not Reason.SPARE:
            worker.planned_until = now + worker.wait(now) + task.expected
        delay = timing.copies + min(choice.transfer, timing.slot)
        worker.delay = max(delay, worker.delay + (delay - worker.delay) / 4)
        worker.add(task, now, choice.transfer)
        if choice.source:
            worker.use_link(choice.source, task.inputs.own_bytes / state.bandwidth, now)
        if choice.claim:
            state.claim(choice.claim[0], worker, choice.claim[1])
        snapshot.record(bucket, snapshot.speeds[worker])
        if choice.loading is not None:
            for setup in bucket.kind.setups:
                state.loaded.setdefault(setup, set()).add((worker.process, worker.pool))
            self.invalidate()
        # It may have been ahead only by its age, or by this task's priority.
        aged = state.queue.started(job, now) and job.ready
        if aged and 1 < len(snapshot.jobs) <= FEW_JOBS:
            self.invalidate()
        elif (aged or task.priority[0]) and len(snapshot.jobs) > 1:
            self.outdate()

    def _take(self, task: Task, worker: WorkerModel, reason: Reason, now: float) -> Decision:
        self.state.release(task)
        task.task_set.sent += 1
        decision = self._decisions[task] = Decision(
            task.key, task.kind.signature, worker.address, worker.pool, reason, now, task.tail
        )
        self.journal.decisions.append(decision)
        return decision
