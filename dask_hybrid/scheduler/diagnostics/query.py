"""Runs a function on the scheduler for `status`, `story` and `report`.

The client may be blocking or asynchronous.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from dask_hybrid.scheduler.diagnostics.snapshot import PluginUnavailableError

if TYPE_CHECKING:
    from distributed import Client, Scheduler


def ask_scheduler(
    client: Client | None,
    question: Callable[..., Awaitable[Any]],
    *args: Any,
    then: Callable[[Any], Any],
) -> Any:
    """Run ``question(scheduler, *args)`` there, and return what `then` makes of the reply here.

    With an asynchronous client, the result is an awaitable.
    """
    from distributed import Client, default_client

    client = default_client() if client is None else client
    if not isinstance(client, Client):
        raise TypeError(
            f"The first argument must be a distributed.Client, not {type(client).__name__}."
        )

    async def answer() -> Any:
        if client.status in ("closing", "closed"):
            raise RuntimeError("This client is closed. Ask while its cluster is still running.")
        try:
            reply = await client.run_on_scheduler(_reply, question, args)
        except ModuleNotFoundError as error:
            raise RuntimeError(
                f"The scheduler lacks this release of dask-hybrid ({error}). Install it there, "
                "then call client.register_plugin(dh.HybridScheduler())."
            ) from None
        if isinstance(reply, PluginUnavailableError):
            raise RuntimeError(*reply.args)
        return reply

    async def finish() -> Any:
        return then(await answer())

    # A blocking client's `then` stays off the event loop, which a local scheduler shares.
    return finish() if client.asynchronous else then(client.sync(answer))


async def _reply(
    question: Callable[..., Awaitable[Any]], args: tuple[Any, ...], dask_scheduler: Scheduler
) -> Any:
    try:
        return await question(dask_scheduler, *args)
    except PluginUnavailableError as error:
        return error  # raising it would put a traceback in the scheduler's log


async def pack(items: Iterable[Any], batch_size: int) -> bytes:
    """Pickle a long reply in batches, where Dask would block its event loop for all of it."""
    batches, rest = [], iter(items)
    while batch := list(islice(rest, batch_size)):
        batches.append(pickle.dumps(batch))
        await asyncio.sleep(0)
    return pickle.dumps(batches)


def unpack(reply: bytes) -> list[Any]:
    """The items that were given to `pack`."""
    return [item for batch in pickle.loads(reply) for item in pickle.loads(batch)]
