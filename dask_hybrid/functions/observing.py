"""How steps and setups report to the result cache while it records what they do.

The cache is in a higher package, so it puts its recording in `observer`, and they look there.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol
from weakref import WeakSet


class Observer(Protocol):
    def call_step(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function inside `step`, and return its result."""

    def note_draw(self, generator: str) -> None:
        """The running step draws from the random generator of this name."""

    def loading(self, holder: Any) -> AbstractContextManager[Any]:
        """A context in which something is loaded that `holder` keeps for later calls."""


observer: ContextVar[Observer | None] = ContextVar("dask_hybrid.observer", default=None)
#: These get a step that has ``inputs=``, with its arguments, where a thread has no `observer`.
in_other_threads: list[Callable[[Any, tuple[Any, ...], dict[str, Any]], None]] = []
#: The holders of something that was loaded while nobody was recording.
loaded_unobserved: WeakSet[Any] = WeakSet()


def loading(holder: Any) -> AbstractContextManager[Any]:
    """See `Observer.loading`."""
    if (current := observer.get()) is not None:
        return current.loading(holder)
    loaded_unobserved.add(holder)
    return nullcontext()
