"""What a task tells the scheduler about its hybrid calls, beside its duration."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Worker
    from distributed.worker_state_machine import TaskState

# The name of our task metadata, of the scheduler's annotation, and of the workers' event topic.
TOPIC = "dask-hybrid"


def _current_task(worker: Worker | None) -> TaskState | None:
    if worker is None:
        return None
    from distributed.worker import thread_state

    return worker.state.tasks.get(getattr(thread_state, "key", None))  # type: ignore[arg-type]


def note(worker: Worker | None, **amounts: float) -> None:
    """Add to the running task's totals, which reach the scheduler with its result.

    ``setup`` is seconds spent loading; ``gpu_calls``, ``gpu_seconds`` and ``fed_calls`` (those
    that got device data) describe GPU bodies; ``fallback`` says that the duration is no measure
    of the worker's device.
    """
    if (task := _current_task(worker)) is None:
        return
    if task.metadata is None:
        task.metadata = {}
    totals = task.metadata.get(TOPIC)
    if totals is None or totals["run"] != task.run_id:
        totals = task.metadata[TOPIC] = {"run": task.run_id}
    for name, amount in amounts.items():
        totals[name] = totals.get(name, 0) + amount


def report_out_of_memory(worker: Worker | None) -> bool:
    """Tell the scheduler; whether it has a CPU worker to give the running task to."""
    if worker is None or (task := _current_task(worker)) is None:
        return False
    send(worker, "out-of-memory", key=task.key)
    return (task.annotations or {}).get(TOPIC) == "movable"


def send(worker: Worker, action: str, **details: Any) -> None:
    worker.log_event(TOPIC, {"action": action, "worker": worker.address, **details})
