"""Calling a function on a worker from the scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distributed.protocol import Serialized, deserialize
from distributed.protocol.pickle import dumps

if TYPE_CHECKING:
    from distributed import Scheduler


class WorkerError(Exception):
    """The function could not be loaded on the worker, or raised there."""


async def run_on(
    scheduler: Scheduler, address: str, function: Callable[..., Any], *args: Any
) -> Any:
    """Like `Client.run`. Raises OSError if the worker cannot be reached."""
    try:
        reply = await scheduler.rpc(address).run(function=dumps(function), args=dumps(args))
    except OSError:
        raise
    except Exception as error:
        raise WorkerError(f"{type(error).__name__}: {error}") from error
    if reply["status"] != "OK":
        raise WorkerError(reply["exception_text"])
    # The scheduler leaves replies wrapped. Within one process they are not even serialized.
    result = reply["result"]
    if isinstance(result, Serialized):
        return deserialize(result.header, result.frames)
    return getattr(result, "data", result)
