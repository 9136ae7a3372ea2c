"""Dividing up a finished task's time, from what Dask and the worker plugin report of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dask_hybrid.devices.metadata import TOPIC
from dask_hybrid.scheduler.policy.core import Measurement

if TYPE_CHECKING:
    from distributed.scheduler import TaskState

TIMED_FROM = 2**18  # bytes; a smaller copy shows the link's latency, and not its rate


def report_in(ts: TaskState, details: Mapping[str, Any]) -> dict[str, Any]:
    """What `devices.metadata.note` collected in this attempt at the task."""
    report = dict((details.get("metadata") or {}).get(TOPIC) or {})
    return report if report.pop("run", None) == ts.run_id else {}


def measurement(ts: TaskState, duration: float, report: Mapping[str, float]) -> Measurement:
    """Waiting for a slot and uploading an input depend on the placement, so they are left out.

    Of the rest, the longer of the kernels and the host's functions keeps other tasks waiting.
    """
    setup, kernel = report.get("setup", 0.0), report.get("kernel_seconds", 0.0)
    apart = setup + report.get("wait_seconds", 0.0) + report.get("input_upload_seconds", 0.0)
    own = max(duration - apart, 0.0)
    slot = min(own, max(kernel, report.get("host_seconds", 0.0))) if "resident" in report else own
    return Measurement(slot, setup, kernel, own - slot, ts.get_nbytes())


def upload_rate(report: Mapping[str, float]) -> float | None:
    nbytes = report.get("upload_bytes", 0)
    return nbytes / report["upload_seconds"] if nbytes >= TIMED_FROM else None
