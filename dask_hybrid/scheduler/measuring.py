"""Dividing up a finished task's time, from what Dask and the worker plugin report of it."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dask_hybrid.devices.metadata import TOPIC
from dask_hybrid.scheduler.acceleration import is_accelerated
from dask_hybrid.scheduler.policy.core import TaskTimes
from dask_hybrid.scheduler.policy.tasks import TaskKind

if TYPE_CHECKING:
    from distributed.scheduler import TaskState

TIMED_FROM = 2**18  # bytes; a smaller copy shows the link's latency, and not its rate
RECORDED_INPUTS = 8


def report_in(ts: TaskState, details: Mapping[str, Any]) -> dict[str, Any]:
    """What `devices.metadata.note` collected in this attempt at the task."""
    report = dict((details.get("metadata") or {}).get(TOPIC) or {})
    return report if report.pop("run", None) == ts.run_id else {}


def measurement(ts: TaskState, duration: float, report: Mapping[str, float]) -> TaskTimes:
    """Waiting for a slot and uploading an input depend on the placement, so they are left out.

    Of the rest, what keeps other tasks waiting is its kernels or its use of the worker's thread.
    """
    setup, kernel = report.get("setup", 0.0), report.get("kernel_seconds", 0.0)
    apart = setup + report.get("wait_seconds", 0.0) + report.get("input_upload_seconds", 0.0)
    own = max(duration - apart, 0.0)
    is_divided = "thread_seconds" in report or "kernel_ended" in report  # on a GPU worker
    slot = min(own, max(kernel, report.get("thread_seconds", 0.0))) if is_divided else own
    return TaskTimes(slot, setup, kernel, own - slot, ts.get_nbytes())


def uses_gpu(ts: TaskState, kind: TaskKind | None) -> bool:
    """Whether a task on a GPU worker is there for the GPU, as far as can be told before it ends."""
    if kind and (kind.pool or kind.signature.functions):
        return kind.pool != "cpu"
    return any(name.upper() == "GPU" for name in ts.resource_restrictions or ())


def used_gpu(ts: TaskState, kind: TaskKind, report: Mapping[str, Any]) -> bool:
    """Whether a task that has ended on a GPU worker did its work on the GPU."""
    if report.get("fallback"):
        return False
    return "kernel_ended" in report or (uses_gpu(ts, kind) and not is_accelerated(kind.signature))


def latest_inputs(ts: TaskState) -> tuple[int, ...]:
    """`TaskSpan.inputs`. Of very many, a critical path runs through one of the last to be sent."""
    latest = heapq.nlargest(RECORDED_INPUTS, ts.dependencies, key=lambda dep: dep.run_id or 0)
    return tuple(hash(dep.key) for dep in latest)


def upload_rate(report: Mapping[str, float]) -> float | None:
    nbytes = report.get("upload_bytes", 0)
    return nbytes / report["upload_seconds"] if nbytes >= TIMED_FROM else None
