"""What the scheduler tells a GPU worker about a task, and what the task reports back."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from dask_hybrid.devices.current import current_worker, running

if TYPE_CHECKING:
    from distributed import Worker

# The name of our task metadata, of the scheduler's annotation, and of the workers' event topic.
TOPIC = "dask-hybrid"


class Hints(NamedTuple):
    """The scheduler's annotation on a task.

    Attributes
    ----------
    movable
        A CPU worker could run it instead.
    overlap
        How many tasks beyond the worker's threads may run while it does.
    upload_for
        The library into which to upload an input that it slices or joins, as that is read again.
    failing
        The code of its functions that must run their CPU body.
    alone
        It may have caused a fatal error, so no other task runs beside it.
    accelerate
        Dask's own array operations in it use the device: ``"always"``, or only for ``"large"``
        arrays and those that are there already.
    host_only
        The kinds of such calls that stay on the host, each with the reason.
    verify
        Those that use the device are also made on the host, and compared.
    """

    movable: bool = False
    overlap: int = 0
    upload_for: str | None = None
    failing: tuple[str, ...] = ()
    alone: bool = False
    accelerate: str | None = None
    host_only: Mapping[str, str] = MappingProxyType({})
    verify: bool = False

    @classmethod
    def read(cls, annotations: Mapping[str, Any] | None) -> Hints:
        return cls(**(annotations or {}).get(TOPIC, {}))


def report_of(worker: Worker | None, key: Any) -> dict[str, Any]:
    """What reaches the scheduler with the result of this attempt at `key`."""
    if worker is None or (task := worker.state.tasks.get(key)) is None:
        return {}
    if task.metadata is None:
        task.metadata = {}
    report = task.metadata.get(TOPIC)
    if report is None or report["run"] != task.run_id:
        report = task.metadata[TOPIC] = {"run": task.run_id}
    return report


def note(**amounts: float) -> None:
    """Add to the running task's report.

    ``setup`` is seconds spent loading, and ``fallback`` says that the duration is no measure of
    the worker's device. ``gpu_calls`` counts GPU bodies, and ``fed_calls`` those that got device
    data. ``accelerated_calls`` and ``verified_calls`` count Dask's own operations on the device.
    The names that end in ``_seconds`` and ``_bytes`` divide up the task's time and copies.
    """
    report = running.task.report if running.task else report_of(current_worker(), running_key())
    for name, amount in amounts.items():
        report[name] = report.get(name, 0) + amount


def running_key() -> Any:
    """The key of this thread's task, if any."""
    module = sys.modules.get("distributed.worker")  # which is slow to import
    return getattr(getattr(module, "thread_state", None), "key", None)


def send(worker: Worker, action: str, **details: Any) -> None:
    worker.log_event(TOPIC, {"action": action, "worker": worker.address, **details})
