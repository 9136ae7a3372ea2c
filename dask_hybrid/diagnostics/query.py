"""Putting a question to the scheduler, from a blocking or an asynchronous client."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from dask_hybrid.diagnostics.snapshot import Absent

if TYPE_CHECKING:
    from distributed import Client, Scheduler


def ask(
    client: Client | None,
    question: Callable[..., Awaitable[Any]],
    *args: Any,
    then: Callable[[Any], Any],
) -> Any:
    """``then(await question(scheduler, *args))``, or an awaitable of it if the client is one."""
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
        if isinstance(reply, Absent):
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
    except Absent as absent:
        return absent  # raising it would put a traceback in the scheduler's log


async def pack(items: Iterable[Any], batch: int) -> bytes:
    """A long reply, made a `batch` at a time. Dask would serialize it in one turn of its loop."""
    batches, rest = [], iter(items)
    while some := list(islice(rest, batch)):
        batches.append(pickle.dumps(some))
        await asyncio.sleep(0)
    return pickle.dumps(batches)


def unpack(reply: bytes) -> list[Any]:
    return [item for some in pickle.loads(reply) for item in pickle.loads(some)]
