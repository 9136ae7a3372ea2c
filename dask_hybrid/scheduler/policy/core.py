"""The placement policy. Events go in, `dispatch` says what to send where, and `Journal` why."""

from __future__ import annotations

import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from dask_hybrid.core.durations import MOST_SIGNATURES, Durations, Point, Signature
from dask_hybrid.scheduler.policy.cluster import (
    PolicyState,
    SpeedClass,
    WorkerModel,
    fastest_seconds,
)
from dask_hybrid.scheduler.policy.placement import PATIENCE, Choice, Chooser, Prober, Reason
from dask_hybrid.scheduler.policy.plan import FASTER, MOST_PLANNED, OWN_PLANS, PlanningSnapshot
from dask_hybrid.scheduler.policy.work import (
    HANDOVER,
    NO_INPUTS,
    Backpressure,
    CriticalPath,
    Inputs,
    Job,
    JobQueue,
    Node,
    Priority,
    Task,
    TaskKind,
    TaskSet,
)

# A worker gets its next task this many seconds before it needs it. That hides the round trip,
# makes queues as deep as short tasks need, and leaves long tasks unbound until the last moment.
LEAD = 0.1
SECOND_LOOK = 0.02  # seconds after which a worker that took nothing is asked again, at least
ROUND = 100  # tasks sent in one call, which bounds how long it holds the event loop
PLAN_COST = 2e-4  # seconds between two plans, for each worker, job and bucket that they cover
JOURNAL_LENGTH = 20_000


class TaskTimes(NamedTuple):
    """How a task's time divided up, as `durations.Point` has it, and its result's size."""

    seconds: float
    setup: float = 0.0
    kernel: float = 0.0
    delay: float = 0.0
    output: float = 0.0


class Policy:
    """Decides where tasks run. It does no I/O and never reads the time.

    A task is `add`-ed, becomes `ready`, is placed by `dispatch`, and leaves through `finished`
    or, at any point, `remove`. A second attempt at a key is a new task.

    A task without side effects that is sent on a guess is a trial. Once it has run for as long as
    the other pool would need, it gets a backup there. The first of the two to end has `won`, and
    the other keeps its slot until `loser_ended`.

    Attributes
    ----------
    wake_at
        When to call `dispatch` again, if no event comes first.
    """

    def __init__(
        self,
        queue: JobQueue | None = None,
        *,
        permits: Callable[[Hashable, WorkerModel], bool] = lambda restriction, worker: True,
        transfer: Callable[[Task, WorkerModel], float] = lambda task, worker: 0.0,
        is_pure: Callable[[Task], bool] = lambda task: False,
        awaits: Callable[[Hashable, TaskSet], bool] = lambda key, task_set: False,
    ) -> None:
        self.state = PolicyState(queue or JobQueue(), Durations(), permits, transfer, is_pure)
        self.backpressure = Backpressure(awaits)
        self.paths = CriticalPath(partial(fastest_seconds, self.state))
        self.journal = Journal()
        self.snapshot: PlanningSnapshot | None = None
        self.wake_at: float | None = None
        self._outdated = False
        self._prober = Prober()
        self._parked: dict[Hashable, dict[Task, None]] = {}  # by barrier
        self._following: deque[Task] = deque()  # they have a place already, and go at once
        self._trials: dict[Task, None] = {}  # that have no backup yet
        self._backup_at = math.inf
        self._hungry: dict[WorkerModel, None] = {}
        self._resting: dict[SpeedClass, list[WorkerModel]] = {}  # hungry, but took nothing
        self._rested_at = 0.0
        self._later: list[tuple[float, int, WorkerModel]] = []  # when busy workers want more
        self._ties = count()
        self._decisions: dict[Task, Decision] = {}
        self._ticked: float | None = None

    # Workers' events

    def add_worker(self, worker: WorkerModel, now: float) -> None:
        self.state.add_worker(worker)
        worker.progress_at = now
        self.paths.invalidate()
        self.attend(worker)
        self.invalidate()

    def remove_worker(self, worker: WorkerModel, *, gone: bool = True) -> None:
        """Send it nothing more. Unless it is `gone`, it is only paused."""
        state = self.state
        state.remove_worker(worker)
        if gone and all(other.process != worker.process for other in state.workers.values()):
            self.unloaded(worker, list(state.loaded))
        self.paths.invalidate()
        self.invalidate()
        self._hungry.pop(worker, None)

    def unloaded(self, worker: WorkerModel, setups: Iterable[str]) -> None:
        for setup in setups:
            if copies := self.state.loaded.get(setup):
                copies.discard((worker.process, worker.pool))
                if not copies:
                    del self.state.loaded[setup]
        self.invalidate()

    def set_others(self, worker: WorkerModel, tasks: int, seconds: float, now: float) -> None:
        """Report the tasks that Dask placed on `worker` itself."""
        if tasks != worker.others:
            if tasks < worker.others or not worker.others:
                worker.progress_at = now
            self.attend(worker)
        worker.others, worker.others_seconds = tasks, seconds

    def recalls(self, workers: Iterable[WorkerModel], now: float) -> Iterator[Task]:
        """Sent tasks to ask back, each once: their worker is stuck or paused."""
        for worker in workers:
            for task in worker.stuck(now) if worker.address in self.state.workers else worker.sent:
                if not (task.recalled or task.has_lost):
                    task.recalled = True
                    yield task

    # Tasks' events

    def job_for(self, client: str, now: float) -> Job:
        return self.state.queue.job_for(client, now)

    def add(
        self,
        key: Hashable,
        kind: TaskKind,
        job: Job,
        priority: Priority,
        *,
        node: Node | None = None,
        feeds: bool = False,
        barrier: Hashable = None,
        suspect: bool = False,
    ) -> Task:
        """A task that waits for its inputs. The plan leaves it out until `barrier` has `passed`."""
        state = self.state
        state.has_priorities = bool(priority[0] or (state.has_priorities and state.queue.jobs))
        state.queue.jobs[job] = None
        task_set = job.task_sets.get(kind) or job.task_sets.setdefault(kind, TaskSet(job, kind))
        for counts in (task_set, job):
            counts.total += 1
            counts.left += 1
        task = Task(key, priority, task_set, feeds, barrier, suspect)
        if node is not None:
            node.attach(task)
        if barrier is None:
            task_set.waiting += 1
        else:
            task_set.parked += 1
            self._parked.setdefault(barrier, {})[task] = None
        self.outdate()
        return task

    def passed(self, barrier: Hashable) -> None:
        for task in self._parked.pop(barrier, ()):
            task.barrier = None
            task.task_set.parked -= 1
            task.task_set.waiting += 1
            self.outdate()

    def ready(self, task: Task, inputs: Inputs = NO_INPUTS) -> None:
        self._stop_waiting(task)
        task.inputs = inputs
        self.state.hold(task, bucket := task.task_set.bucket(inputs.nbytes, inputs.place))
        if inputs.destination or (inputs.homes and (task.kind.rearranges or inputs.is_light)):
            self._following.append(task)
        elif (snapshot := self.snapshot) is None:
            return
        elif bucket not in snapshot.demands and task.job in snapshot.buckets and task.tail:
            self._learned()
        elif bucket not in snapshot.demands or (task.priority[0] and len(snapshot.jobs) > 1):
            self.outdate()  # the user's priority may have moved its job up
        else:
            # Slower workers mostly decline, and lose little by a second look that comes later.
            fastest = snapshot.fastest(bucket).interval / FASTER
            timings = {speed: snapshot.timings.of(bucket, speed) for speed in self._resting}
            self._wake(*(speed for speed in timings if timings[speed].interval <= fastest))

    def finished(self, task: Task, measured: TaskTimes, now: float) -> None:
        task.recalled = False
        self._learn(task, measured, now)
        self.remove(task, now, "finished", measured.seconds)

    def observed(
        self,
        kind: TaskKind,
        worker: WorkerModel,
        nbytes: float,
        measured: TaskTimes,
        start: float,
        now: float,
    ) -> Point | None:
        """Learn from a task, whoever placed it."""
        signature, state = kind.signature, self.state
        if signature.functions and kind.pool == "cpu" and worker.pool == "gpu":
            return None  # a CPU body says nothing about the GPU
        first_call = bool(signature.functions) and worker.is_first_call(signature, start, now)
        point = state.durations.record(
            signature,
            worker.hardware,
            nbytes,
            measured.seconds,
            first_call=first_call,
            clock=state.clock,
        )
        point.add_details(measured.kernel, measured.delay, measured.output)
        worker.sampled_at = state.clock
        if signature.functions and not first_call:
            worker.observe(point, measured.seconds)
        return point

    def _learn(self, task: Task, measured: TaskTimes, now: float) -> None:
        worker, kind, nbytes = task.worker, task.kind, task.inputs.nbytes
        if worker and (point := self.observed(kind, worker, nbytes, measured, task.start, now)):
            if measured.setup and task.loading is not None:
                self.state.durations.curve(kind.signature, worker.hardware).setup = measured.setup
            is_news = len(point.warm) + len(point.first_calls) <= 3 or task.loading is not None
            if is_news and not kind.rearranges and task.task_set.left > 1:
                self._learned()

    def overflowed(self, task: Task) -> None:
        """It ran out of GPU memory."""
        signature, state = task.kind.signature, self.state
        self.journal.totals_of(signature).counts["out_of_memory"] += 1
        curve = state.durations.curve(signature, task.worker.hardware)
        curve.overflowed(task.inputs.nbytes, state.clock)
        self.invalidate()

    def seceded(self, task: Task, now: float) -> None:
        """It runs on, but has given up its slot."""
        self._trials.pop(task, None)
        if worker := task.worker:
            worker.remove(task, now)
            self.attend(worker)

    def won(self, task: Task, now: float) -> None:
        """A trial or its backup has a result, or is given up. The other need not go on."""
        self._trials.pop(task, None)
        if rival := task.rival:
            task.rival = rival.rival = None
            rival.has_lost = not rival.held
            self.remove(rival, now, "overtaken")

    def loser_ended(self, task: Task, seconds: float | None, now: float) -> None:
        """Its slot is free again. `seconds` is how long it ran, if that is known."""
        is_wanted = task.guessed or task in self._prober.running
        if seconds is not None and is_wanted and task.loading is None:
            latest = self.state.durations.latest(task.kind.signature)
            self._learn(task, TaskTimes(seconds, output=latest.output if latest else 0.0), now)
        self._prober.running.pop(task, None)
        self.seceded(task, now)
        self._learned()

    def remove(
        self, task: Task, now: float, outcome: str = "released", seconds: float | None = None
    ) -> None:
        """Take a task and its rival out of their job. One that `has_lost` keeps its slot."""
        task_set, job = task.task_set, task.job
        self.won(task, now)
        if task.node is not None:
            task.node.task = None
        if task.bucket is None:
            self._stop_waiting(task)
        if task.bucket is None or task.held:
            self.state.release(task)
            self.outdate()
        else:
            if task.worker and task.loading is not None and outcome == "failed":
                self.unloaded(task.worker, task.kind.setups)
            task_set.sent -= 1
            if (consumer := task.read_for) and outcome != "finished":
                # Otherwise its place stays taken, and no worker would have room to read it again.
                consumer.task_set.homes -= Counter([consumer.home])
                consumer.home = ""
            decision = self._decisions.pop(task)
            decision.outcome, decision.seconds = outcome, seconds
            if not task.has_lost:
                self.seceded(task, now)
                if self._prober.running.pop(task, None):
                    self._learned()
        task_set.left -= 1
        job.left -= 1
        if not task_set.left:
            del job.task_sets[task.kind]
        if not job.left:
            self.state.queue.leave(job)
            self.outdate()

    def _stop_waiting(self, task: Task) -> None:
        if task.barrier is None:
            task.task_set.waiting -= 1
            return
        task.task_set.parked -= 1
        del self._parked[task.barrier][task]
        if not self._parked[task.barrier]:
            del self._parked[task.barrier]
        task.barrier = None
        self.outdate()

    # When to plan again

    def invalidate(self) -> None:
        """Plan again before the next placement."""
        self.snapshot = None
        self.outdate()

    def outdate(self) -> None:
        """Plan again as soon as that is affordable."""
        self._outdated = True
        self._wake(*self._resting)

    def _learned(self) -> None:
        """A first measurement has come in. Among very many kinds, one is not worth a new plan."""
        if not (self.snapshot and self.snapshot.is_partial):
            self.snapshot = None
        self._backup_at = 0.0
        self.outdate()

    def look(self, now: float) -> PlanningSnapshot:
        """The plan, made anew if it is too old."""
        if (snapshot := self.snapshot) and any(bucket.ready for bucket in snapshot.demands):
            jobs = min(len(self.state.queue.jobs), 4 * MOST_PLANNED)
            life = PLAN_COST * (len(snapshot.speeds) + jobs + len(snapshot.demands))
            if snapshot.is_partial:
                life *= 4
            elif not self._outdated:
                life = max(life, snapshot.overall.horizon / 50)
            if now - snapshot.at < life:
                return snapshot
        snapshot = self.snapshot = PlanningSnapshot(self.state, now)
        self._outdated = False
        for bucket in snapshot.demands:
            if bucket.task_set.tails or bucket.task_set.waiting:
                self.paths.notice(bucket.kind)
        self.journal.project(now, {pool: now + t for pool, t in snapshot.finishes().items()})
        return snapshot

    # Whom to ask

    def attend(self, worker: WorkerModel) -> None:
        """Ask `worker` in the next round."""
        self._hungry[worker] = None

    def _wake(self, *speeds: SpeedClass) -> None:
        for speed in speeds:
            self._hungry.update(dict.fromkeys(self._resting.pop(speed)))

    def _wants_task(self, worker: WorkerModel, now: float) -> bool:
        """If `worker` has enough to do, it is no longer hungry, and is asked again later."""
        state = self.state
        early = worker.wait(now) - LEAD - worker.delay
        if state.unplaced and worker.others <= 2 * worker.threads:
            # Dask fills any worker that has a place free from its own queue. Leave it that
            # place in one pool, taking turns with it; in the other keep the place taken.
            if state.outranked:
                early = 0.0 if worker.idle else math.inf
            elif worker.pool == state.plain_pool:
                early = 0.0 if worker.tasks < worker.threads else math.inf
            elif worker.tasks <= math.ceil(1.1 * worker.threads):
                early = 0.0
        # Nothing should wait behind a task that might take any time (tail, 47%).
        is_unsure = worker.running and all(t.guessed or t.is_trial for t in worker.running)
        if (is_unsure and not worker.idle) or state.workers.get(worker.address) is not worker:
            early = math.inf
        if early <= 0:
            return True
        self._hungry.pop(worker, None)
        due = now + max(early, 0.005)
        # With tasks queued, one of them ends first, and that brings the worker back.
        if early < math.inf and not worker.queued and not now < (worker.due or 0) <= due:
            worker.due = due
            heapq.heappush(self._later, (due, next(self._ties), worker))
        return False

    # A round of dispatch

    def dispatch(self, now: float) -> list[tuple[Task, WorkerModel]]:
        """Tasks to send now. Call it after any event, and again at `wake_at`."""
        state = self.state
        if self._ticked is not None:
            state.clock += now - self._ticked
        self._ticked = now if state.queue.jobs else None
        if not state.queue.jobs:
            self.snapshot = None
        placed = self._send_following(now)
        if now >= self._backup_at:
            self._back_up(now)
        wake_at = self._fill_slots(placed, now) if state.ready_buckets.by_constraint else math.inf
        wake_at = min(wake_at, self._backup_at)
        self.wake_at = wake_at if wake_at < math.inf else None
        return placed

    def _back_up(self, now: float) -> None:
        """Give each overdue trial a backup: a task of its own, which is kept to the other pool."""
        self._backup_at = math.inf
        snapshot = self.look(now) if self._trials else None
        for task in list(self._trials):
            assert snapshot is not None and task.bucket is not None
            others = [g for g in snapshot.groups(task.bucket) if g.pool != task.worker.pool]
            latencies = (snapshot.timings.of(task.bucket, g.speed).latency for g in others)
            if (due := task.start + max(min(latencies, default=math.inf), PATIENCE)) > now:
                self._backup_at = min(self._backup_at, due)
                continue
            del self._trials[task]
            kind = task.kind._replace(pool=others[0].pool)
            backup = self.add(task.key, kind, task.job, task.priority, feeds=task.feeds)
            backup.rival, task.rival = task, backup
            backup.task_set.produced = task.task_set.produced
            backup.set_tail(task.tail)
            self.ready(backup, task.inputs._replace(destination=None))

    def _fill_slots(self, placed: list[tuple[Task, WorkerModel]], now: float) -> float:
        """Add to `placed` what the hungry workers take; when to look at them again."""
        while self._later and self._later[0][0] <= now:
            due, _, worker = heapq.heappop(self._later)
            if worker.due == due:
                self.attend(worker)
        if now >= self._rested_at:
            self._wake(*self._resting)
        if self.paths.advance(now) and not self.paths.is_measuring:
            self.invalidate()
        if self._following:
            return now
        for choice, worker, chooser in self._choices(now):
            self._send(choice, worker, now)
            placed.append((choice.task, worker))
            if len(placed) + chooser.weighed / 6 >= ROUND:  # sending takes as long as six looks
                return now
        if self.paths.is_measuring:
            return now
        wake_at = self._later[0][0] if self._later else math.inf
        if (self._hungry or self._resting) and (snapshot := self.snapshot):
            if placed and not any(bucket.ready for bucket in snapshot.demands):
                self._wake(*self._resting)
                return now  # what was left out of the plan may have work
            # What they turned down looks different once a running task is overdue.
            if self._rested_at <= now:
                pause = 0.0 if self._outdated else min(snapshot.overall.horizon / 100, 1.0)
                self._rested_at = now + max(SECOND_LOOK, pause)
            wake_at = min(wake_at, self._rested_at)
        return wake_at

    def _choices(self, now: float) -> Iterator[tuple[Choice, WorkerModel, Chooser]]:
        """Each choice is sent before the next is made."""
        line: list[tuple[float, bool, int, WorkerModel]] = []

        def line_up(worker: WorkerModel) -> None:
            # The first to be free goes first, and CPUs before GPUs: a slower slot declines what a
            # faster one should have, but nothing would make a GPU leave plain work to an idle CPU.
            if self._wants_task(worker, now):
                place = worker.wait(now), worker.pool == "gpu", next(self._ties), worker
                heapq.heappush(line, place)

        if not [worker for worker in list(self._hungry) if self._wants_task(worker, now)]:
            return
        chooser, refused = Chooser(self.look(now), self.backpressure, now), set[Hashable]()
        if chooser.snapshot.at == now or chooser.snapshot.timings.has_guesses:
            for choice, worker in self._prober.choices(chooser, self._hungry):
                yield choice, worker, chooser
                self._wants_task(worker, now)
        for worker in list(self._hungry):
            line_up(worker)
        while line:
            wait, _, _, worker = heapq.heappop(line)
            if self.snapshot is not chooser.snapshot:
                chooser = Chooser(self.look(now), self.backpressure, now)
            if not any(job.ready for job in chooser.snapshot.jobs):
                return
            if not (refused and chooser.likeness(worker) in refused):
                if best := chooser.choose(worker, wait):
                    yield best, worker, chooser
                    line_up(worker)
                    continue
                refused.add(chooser.likeness(worker))  # those behind it would answer the same
            del self._hungry[worker]
            self._resting.setdefault(chooser.snapshot.speeds[worker], []).append(worker)

    def _send_following(self, now: float) -> list[tuple[Task, WorkerModel]]:
        """Slices and joins cost less than any transfer, and moves are planned over many rounds."""
        state, placed = self.state, []
        for _ in range(min(len(self._following), ROUND)):
            task = self._following.popleft()
            destination = task.inputs.destination
            near = map(state.workers.get, [destination] if destination else task.inputs.homes)
            holders = [worker for worker in near if worker and state.can_run_on(task.kind, worker)]
            if not (task.held and holders) or task.suspect:
                self.outdate()
                continue
            worker = min(holders, key=lambda w: (state.transfer(task, w), w.pool != "gpu"))
            if destination:
                chooser = Chooser(self.look(now), self.backpressure, now)
                self._send(chooser.price(task, worker, Reason.MOVED), worker, now)
            else:
                self._take(task, worker, Reason.LOCAL, now)
                task.worker, task.start, task.overlap = worker, now, worker.overlap
                worker.passing.add(task)
            placed.append((task, worker))
        return placed

    def _send(self, choice: Choice, worker: WorkerModel, now: float) -> None:
        state, task, timing = self.state, choice.task, choice.timing
        snapshot, bucket, job = self.snapshot or self.look(now), task.bucket, task.job
        assert bucket is not None
        decision = self._take(task, worker, choice.reason, now)
        decision.estimates, decision.transfer = snapshot.estimates(bucket), choice.transfer
        if job in snapshot.buckets:  # a move does not wait for its job's turn to be planned
            decision.horizon = snapshot.finish(job) - (now - snapshot.at)
        task.loading, task.guessed = choice.loading, not timing.is_measured
        task.expected = timing.slot + (choice.loading or 0.0)
        if choice.reason is Reason.MOVED and not task.kind.signature.functions:
            task.expected = 0.0  # a read, which later tasks overtake (speedup 100, 14%)
        task.overlap = worker.overlap if task.guessed else min(timing.overlap, worker.overlap)
        is_doubtful = task.guessed or task in self._prober.running
        # A trial costs a further round trip, which a task that is known to be brief does not repay.
        fastest = snapshot.fastest(bucket) if is_doubtful else timing
        is_brief = fastest.is_measured and fastest.slot < HANDOVER
        if is_doubtful and not is_brief and len(decision.estimates) > 1 and state.may_repeat(task):
            self._trials[task], self._backup_at = None, min(self._backup_at, now + PATIENCE)
        task.is_trial = task in self._trials or task.rival is not None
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
        if (consumer := choice.consumer) and not consumer.home:
            consumer.home, task.read_for = worker.address, consumer
            consumer.task_set.homes[worker.address] += 1
        snapshot.record(bucket, snapshot.speeds[worker])
        if choice.loading is not None:
            for setup in bucket.kind.setups:
                state.loaded.setdefault(setup, set()).add((worker.process, worker.pool))
            self.invalidate()
        # Its job may have been ahead only by its age, or by this task's priority.
        aged = state.queue.started(job, now) and job.ready
        if aged and 1 < len(snapshot.jobs) <= 2 * OWN_PLANS:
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


@dataclass(slots=True)
class Decision:
    """One attempt at a task."""

    key: Hashable
    signature: Signature
    worker: str
    pool: str
    reason: Reason
    sent: float
    tail: float  # seconds on the longest path after it
    # By pool that could run it; None where not yet measured.
    estimates: dict[str, float | None] = field(default_factory=dict)
    horizon: float = 0.0  # seconds until its job was to finish
    transfer: float = 0.0
    seconds: float | None = None  # as measured
    outcome: str | None = None


class TaskSpan(NamedTuple):
    """A slot's time on one task, whoever placed it.

    Attributes
    ----------
    pool
        ``"cpu"``, ``"gpu"``, or ``"host"`` for a task on a GPU worker that did not use the GPU.
    threads
        How many the worker has.
    result, inputs
        The hashes of its key, and of the keys of its latest inputs.
    """

    worker: str
    pool: str
    threads: int
    signature: Signature
    start: float
    stop: float
    result: int = 0
    inputs: tuple[int, ...] = ()


@dataclass
class Totals:
    """Totals for one signature."""

    tasks: Counter[str] = field(default_factory=Counter)  # by `TaskSpan.pool`
    seconds: Counter[str] = field(default_factory=Counter)
    # Also "pinned", "failed" and "out_of_memory", and the totals of `devices.current.note`.
    counts: Counter[str] = field(default_factory=Counter)


class Journal:
    """A bounded record of what the policy decided and what came of it."""

    def __init__(self) -> None:
        self.decisions: deque[Decision] = deque(maxlen=JOURNAL_LENGTH)
        self.spans: deque[TaskSpan] = deque(maxlen=JOURNAL_LENGTH)
        # When each was made, and when each pool was then to finish.
        self.projections: deque[tuple[float, dict[str, float]]] = deque(maxlen=600)
        self.totals: OrderedDict[Signature, Totals] = OrderedDict()

    def totals_of(self, signature: Signature) -> Totals:
        if signature not in self.totals:
            self.totals[signature] = Totals()
            if len(self.totals) > MOST_SIGNATURES:
                self.totals.popitem(last=False)
        self.totals.move_to_end(signature)
        return self.totals[signature]

    def ran(self, span: TaskSpan) -> Totals:
        self.spans.append(span)
        totals = self.totals_of(span.signature)
        totals.tasks[span.pool] += 1
        totals.seconds[span.pool] += span.stop - span.start  # type: ignore[assignment]
        return totals

    def project(self, now: float, finish: dict[str, float]) -> None:
        """Keep about a hundred projections for each job, however long it is."""
        gap = max(0.05, (max(finish.values(), default=now) - now) / 50)
        if not self.projections or now - self.projections[-1][0] >= gap:
            self.projections.append((now, finish))
