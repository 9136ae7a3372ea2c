"""Textbook policies for the simulator. Unlike ours, they are told the true durations."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from types import SimpleNamespace

from dask_hybrid.scheduler.policy.work import Backpressure, CriticalPath


class Rival:
    """The part of `Policy` that the simulator calls, for single-threaded workers."""

    wake_at = None

    def __init__(self, queue=None, **callbacks):
        self.backpressure = Backpressure(lambda key, task_set: False)
        self.state = SimpleNamespace()
        self.paths = CriticalPath(lambda kind: 0.0)
        self.free = {"cpu": deque(), "gpu": deque()}
        self.waiting = defaultdict(deque)  # by kind, in Dask's order

    def add_worker(self, worker, now):
        self.free[worker.pool].append(worker)

    def job_for(self, client, now):
        return None

    def add(self, key, kind, job, priority, **details):
        return SimpleNamespace(key=key, priority=priority, feeds=False, has_lost=False)

    def ready(self, task, *details):
        self.waiting[task.key.name].append(task)

    def finished(self, task, *details, **more):
        self.free[task.worker.pool].append(task.worker)

    def dispatch(self, now):
        placed = []
        for pool in ("gpu", "cpu"):
            while self.free[pool] and (heads := [q[0] for q in self.waiting.values() if q]):
                task = self.waiting[self.pick(heads, pool).key.name].popleft()
                task.worker = self.free[pool].popleft()
                placed.append((task, task.worker))
        return placed


class Greedy(Rival):
    """A free slot takes the next task, much as stock Dask does."""

    def pick(self, heads, pool):
        return min(heads, key=lambda task: task.priority)


class HeteroPrio(Rival):
    """GPUs take the highest speedup and CPUs the lowest. Running tasks are not taken over."""

    def pick(self, heads, pool):
        return (max if pool == "gpu" else min)(heads, key=lambda t: t.key.cpu / t.key.gpu)


class EarliestFinish(Rival):
    """Each task, as it becomes ready, joins the worker that would finish it first."""

    def __init__(self, queue=None, **callbacks):
        super().__init__()
        self.free_at = {"cpu": [], "gpu": []}
        self.new = []

    def add_worker(self, worker, now):
        heapq.heappush(self.free_at[worker.pool], (now, worker.address, worker))

    def ready(self, task, *details):
        self.new.append(task)

    def finished(self, task, *details, **more):
        pass

    def dispatch(self, now):
        placed, self.new = self.new, []
        for task in placed:
            finish, pool = min(
                (max(now, heap[0][0]) + task.key.seconds(pool), pool)
                for pool, heap in self.free_at.items()
                if heap
            )
            _, address, task.worker = self.free_at[pool][0]
            heapq.heapreplace(self.free_at[pool], (finish, address, task.worker))
        return [(task, task.worker) for task in placed]
