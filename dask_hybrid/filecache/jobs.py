"""Announcing the files of Dask's jobs, so that their tasks need not wait for a check of each.

The filesystem calls `listen` whenever it is made. The hybrid plugin and the stream, which know
where each task will run, announce their files themselves.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.prefetch import Extent, announce

logger = logging.getLogger(__name__)

#: By the `id` of the scheduler's state: the job's files, and what ends its announcement.
_local_jobs: dict[int, tuple[set[str], ExitStack]] = {}


def listen() -> None:
    """Hear of the jobs that start in this process from now on. It does not import Dask."""
    # Each time, since Dask sets the callbacks aside while a job runs, and threads can lose them.
    if callback := getattr(sys.modules.get("dask.callbacks"), "Callback", None):
        callback.active.add((None, _begin_locally, None, None, _end_locally))
    # A scheduler gets here when it unpickles a graph.
    scheduler_class = getattr(sys.modules.get("distributed.scheduler"), "Scheduler", None)
    for scheduler in list(getattr(scheduler_class, "_instances", ())):
        from dask_hybrid.filecache.announcer import JobAnnouncer

        scheduler.add_plugin(JobAnnouncer(scheduler), idempotent=True)


def _begin_locally(graph: Mapping[Any, Any], state: dict[str, Any]) -> None:
    try:
        _announce(graph, state)
    except Exception as error:  # No job may fail for the sake of a forecast.
        logger.debug("Not announcing a job: %r", error)


def _announce(graph: Mapping[Any, Any], state: dict[str, Any]) -> None:
    from dask_hybrid.core.graph.files import first_reads

    by_task = first_reads(reversed(state["ready"]), state["waiting"], graph.get)
    if not (reads := [read for each in by_task.values() for read in each]):
        return
    paths, job, stack = {read.path for read in reads}, freshness.new_job(), ExitStack()
    for other, (theirs, _) in _local_jobs.copy().items():
        if not paths.isdisjoint(theirs):  # This job must not be given that one's older checks.
            _end(other)
    stack.enter_context(freshness.running(job))
    _local_jobs[id(state)] = paths, stack
    for handle in announce(reads, job, Extent.START):
        stack.callback(handle.cancel)


def _end_locally(graph: Any, state: dict[str, Any], failed: bool) -> None:
    _end(id(state))


def _end(state_id: int) -> None:
    if found := _local_jobs.pop(state_id, None):
        found[1].close()
