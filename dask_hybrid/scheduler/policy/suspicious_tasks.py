"""Keeps a task that may kill its worker from taking healthy tasks with it.

Dask blames every task that a dying worker has, queued ones too, and fails one that is blamed too
often. Stock Dask queues few tasks on a worker, and the policy many. So a task that has been blamed
once is a `Task.suspect`, and from then on shares a worker with none that wait.
"""

from __future__ import annotations

from dask_hybrid.scheduler.policy.tasks import Task
from dask_hybrid.scheduler.policy.workers import WorkerModel


def may_queue(task: Task, worker: WorkerModel) -> bool:
    """Whether `task` can go to `worker` without a suspect and a waiting task meeting there."""
    return worker.idle or not (task.suspect or any(other.suspect for other in worker.running))
