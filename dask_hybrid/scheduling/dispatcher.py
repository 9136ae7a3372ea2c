"""Rounds of dispatch: when to plan again, and which workers to ask."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterator
from itertools import count, islice

from dask_hybrid.scheduling.books import Cluster
from dask_hybrid.scheduling.choice import Choice, Chooser, Effort, Reason
from dask_hybrid.scheduling.experiments import Experiments
from dask_hybrid.scheduling.journal import Entry, Journal
from dask_hybrid.scheduling.outlook import Outlook
from dask_hybrid.scheduling.queue import RANKED
from dask_hybrid.scheduling.window import Window
from dask_hybrid.scheduling.work import Lot, Task
from dask_hybrid.scheduling.workers import Worker

# A worker gets its next task this many seconds before it needs it. That hides the round trip,
# makes queues as deep as short tasks need, and leaves long tasks unbound until the last moment.
LEAD = 0.1
ROUND = 600  # the `Effort` of one call, which bounds how long it holds the event loop
FEW_JOBS = 8  # with more, planning again for each turn would cost more than it is worth
SENDING = 6  # the effort of sending one task
SECOND_LOOK = 0.02  # seconds after which a worker that took nothing is asked again, at least
PLAN_COST = 2e-4  # seconds between two plans, for each worker and lot that they cover

# The first to be free goes first, and CPUs before GPUs: a slower slot declines what a faster one
# should have, but nothing would make a GPU leave plain work to an idle CPU.
Place = tuple[float, bool, int, Worker]


class Dispatcher:
    def __init__(self, cluster: Cluster, window: Window, journal: Journal) -> None:
        self.cluster = cluster
        self.window = window
        self.journal = journal
        self.wake_at: float | None = None
        self.outlook: Outlook | None = None
        self._outdated = False
        self._effort = Effort()
        self._experiments = Experiments()
        self._hungry: dict[Worker, None] = {}
        self._later: list[tuple[float, int, Worker]] = []
        self._ties = count()
        self._entries: dict[Task, Entry] = {}
        self._estimates: dict[Lot, dict[str, float | None]] = {}
        self._ticked: float | None = None

    def invalidate(self) -> None:
        """Plan again before the next placement."""
        self.outlook = None

    def outdate(self) -> None:
        """Plan again as soon as that is affordable."""
        self._outdated = True

    def attend(self, worker: Worker) -> None:
        self._hungry[worker] = None

    def dismiss(self, worker: Worker) -> None:
        self._hungry.pop(worker, None)
        self.invalidate()

    def became_ready(self, task: Task) -> None:
        outlook = self.outlook
        if outlook is None:
            return
        if task.lot not in outlook.demands:
            self.outdate()
        elif len(outlook.jobs) > 1 and task.priority[0] and task.lot and task.lot.peek() is task:
            self.outdate()  # the user's priority may have moved its job up

    def ended(self, task: Task, outcome: str, seconds: float | None) -> None:
        entry = self._entries.pop(task)
        entry.outcome, entry.seconds = outcome, seconds
        if self._experiments.ended(task):
            self.invalidate()

    def dispatch(self, now: float) -> list[tuple[Task, Worker]]:
        cluster = self.cluster
        if self._ticked is not None:
            cluster.clock += now - self._ticked
        self._ticked = now if cluster.queue.jobs else None
        self.wake_at = None
        if not cluster.queue.jobs:
            self.outlook = None
        if not any(job.ready for job in cluster.queue.jobs):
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
        if placed and self._hungry and self.outlook and not any(j.ready for j in self.outlook.jobs):
            wake_at = now  # jobs behind those that were planned may have work
        if self._hungry and (outlook := self.outlook):
            # What they turned down looks different once a running task is overdue.
            pause = 0.0 if self._outdated else min(outlook.overall.split.horizon / 100, 1.0)
            wake_at = min(wake_at, now + max(SECOND_LOOK, pause))
        self.wake_at = wake_at if wake_at < math.inf else None
        return placed

    def look(self, now: float) -> Outlook:
        """The plan, made anew if it is too old."""
        if (outlook := self.outlook) is not None:
            life = PLAN_COST * (len(outlook.groups) + min(len(self.cluster.queue.jobs), 2 * RANKED))
            life += PLAN_COST * len(outlook.demands)
            if not any(job.ready for job in outlook.jobs):
                life = 0.0
            elif not self._outdated:
                life = max(life, outlook.overall.split.horizon / 100)
            if now - outlook.at < life:
                return outlook
        outlook = self.outlook = Outlook(self.cluster, now)
        self._outdated = False
        self._effort.spent += len(outlook.groups) // 2 + 2 * len(outlook.demands)
        self._estimates.clear()
        self.journal.project(now, {pool: now + t for pool, t in outlook.finishes().items()})
        return outlook

    def _choices(self, now: float) -> Iterator[tuple[Choice, Worker]]:
        """Each choice is sent before the next is made."""
        if not (line := self._line_up(now)):
            return
        chooser = Chooser(self.look(now), self.window, now, self._effort)
        if chooser.outlook.at == now or chooser.outlook.has_guesses:
            yield from self._experiment(chooser, now)
            line = self._line_up(now)
        # Whoever has a task's input gets the first chance at it.
        if holders := [place for place in line if chooser.homed and chooser.has_inputs(place[-1])]:
            yield from self._serve(holders, chooser, local=True)
            line = self._line_up(now)
        yield from self._serve(line, chooser, local=False)

    def _serve(
        self, line: list[Place], chooser: Chooser, *, local: bool
    ) -> Iterator[tuple[Choice, Worker]]:
        now, refused = chooser.now, set[Hashable]()
        heapq.heapify(line)
        while line:
            wait, _, _, worker = heapq.heappop(line)
            if self.outlook is not chooser.outlook:
                chooser = Chooser(self.look(now), self.window, now, self._effort)
            if not any(job.ready for job in chooser.outlook.jobs):
                return
            if refused and chooser.likeness(worker) in refused:
                continue
            if choice := chooser.choose(worker, wait, local=local):
                yield choice, worker
                if place := self._place_in_line(worker, now):
                    heapq.heappush(line, place)
            else:
                refused.add(chooser.likeness(worker))  # those behind it would answer the same

    def _experiment(self, chooser: Chooser, now: float) -> Iterator[tuple[Choice, Worker]]:
        outlook = chooser.outlook
        for lot, workers, reason in self._experiments.due(outlook):
            hungry = (w for w in workers if w in self._hungry and self._place_in_line(w, now))
            if willing := list(islice(hungry, 8)):
                worker = min(willing, key=lambda w: w.wait(now))
                if choice := chooser.experiment(lot, worker, reason):
                    self._experiments.began(choice.task, worker, reason, self.cluster.clock)
                    yield choice, worker

    def _line_up(self, now: float) -> list[Place]:
        """The workers that want a task."""
        return [place for w in list(self._hungry) if (place := self._place_in_line(w, now))]

    def _place_in_line(self, worker: Worker, now: float) -> Place | None:
        """None, after noting when to ask again, if `worker` has enough to do."""
        cluster = self.cluster
        if cluster.workers.get(worker.address) is not worker:
            self._hungry.pop(worker, None)
            return None
        wait = worker.wait(now)
        early = wait - LEAD - worker.transfer
        if cluster.unplaced and worker.others <= 2 * worker.threads:
            # Dask fills any worker that has a place free from its own queue. Leave it that
            # place in one pool, taking turns with it; in the other keep the place taken.
            if cluster.outranked:
                early = 0.0 if worker.idle else math.inf
            elif worker.pool == cluster.plain_pool:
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

    def _send(self, choice: Choice, worker: Worker, now: float) -> None:
        task, outlook = choice.task, self.outlook or self.look(now)
        lot, job = task.lot, task.batch.job
        assert lot is not None
        lot.take(task)
        job.ready -= 1
        task.batch.sent += 1
        task.loading = choice.loading
        task.guessed = not outlook.is_measured(lot, worker.hardware)
        task.expected = max(choice.seconds, choice.transfer) + (choice.loading or 0.0)
        if choice.reason is not Reason.SPARE:
            worker.planned_until = now + worker.wait(now) + task.expected
        worker.transfer += (min(choice.transfer, choice.seconds) - worker.transfer) / 4
        worker.add(task, now)
        outlook.record(lot, outlook.groups[worker])
        if lot not in self._estimates:
            self._estimates[lot] = outlook.estimates(lot)
        self._entries[task] = entry = Entry(
            task.key,
            lot.kind.model,
            worker.address,
            worker.pool,
            choice.reason,
            now,
            self._estimates[lot],
            outlook.overall.split.horizon,
            choice.transfer,
        )
        self.journal.entries.append(entry)
        if choice.loading is not None:
            for setup in lot.kind.setups:
                self.cluster.loaded.setdefault(setup, set()).add((worker.process, worker.pool))
            self.invalidate()
        # It may have been ahead only by its age, or by this task's priority.
        aged = self.cluster.queue.started(job, now) and job.ready
        if aged and 1 < len(outlook.jobs) <= FEW_JOBS:
            self.invalidate()
        elif (aged or task.priority[0]) and len(outlook.jobs) > 1:
            self.outdate()
