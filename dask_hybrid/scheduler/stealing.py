"""Taking back a task that a worker has not started.

It borrows work stealing's handshake, in which the worker gives a task up only if it has not begun.
Rescheduling without asking could run the task twice.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dask.typing import Key

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState

_MARK = "hybrid-recall-"
_GIVEN_UP = ("ready", "constrained", "waiting")


def recall(scheduler: Scheduler, ts: TaskState) -> None:
    """Ask for `ts` back. If the worker agrees, it is released, and so held again."""
    handlers = scheduler.stream_handlers
    if not isinstance(handlers.get("steal-response"), _Answers):
        handlers["steal-response"] = _Answers(scheduler, handlers.get("steal-response"))
    if ts.processing_on is not None:
        request = {"op": "steal-request", "key": ts.key, "stimulus_id": f"{_MARK}{ts.run_id}"}
        scheduler.worker_send(ts.processing_on.address, request)


class _Answers:
    """Stays for the scheduler's life, since an answer may come after the plugin has gone."""

    def __init__(self, scheduler: Scheduler, stealing: Any) -> None:
        self.scheduler = scheduler
        self.stealing = stealing

    def __call__(self, *, key: Key, state: str | None, stimulus_id: str, **more: Any) -> None:
        if not stimulus_id.startswith(_MARK):
            self.stealing(key=key, state=state, stimulus_id=stimulus_id, **more)
            return
        ts = self.scheduler.tasks.get(key)
        same_attempt = ts and ts.state == "processing" and stimulus_id == f"{_MARK}{ts.run_id}"
        if same_attempt and state in _GIVEN_UP:
            self.scheduler.transitions({key: "released"}, stimulus_id)
