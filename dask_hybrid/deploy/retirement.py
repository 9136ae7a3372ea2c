"""Takes workers out of a cluster without losing what they hold or are computing.

The cluster calls this when it shrinks, and a job when its time is nearly up.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from time import monotonic
from typing import Any

TOPIC = "hybrid-jobs"  # where a job announces that its time is nearly up
POLL = 0.2


async def retire(scheduler: Any, addresses: Collection[str], *, timeout: float = 0.0) -> None:
    """Move the workers' results to other workers, and close them.

    Running tasks have `timeout` seconds to finish, after which they run again elsewhere.
    A worker stays if nobody can take its results.
    `scheduler` is a Scheduler or a connection to one.
    """
    workers = list(addresses)
    if timeout > 0:
        deadline = monotonic() + timeout
        # They start no more tasks from here on, and do not take each other's results.
        retiring = await scheduler.retire_workers(workers=workers, remove=False)
        if not (workers := list(retiring)):
            return
        while monotonic() < deadline and await _is_computing(scheduler, workers):
            await asyncio.sleep(POLL)
        await asyncio.sleep(POLL)  # for word of the last results to reach the scheduler
    await scheduler.retire_workers(workers=workers, remove=True, close_workers=True)


async def _is_computing(scheduler: Any, workers: list[str]) -> bool:
    stacks = await scheduler.broadcast(msg={"op": "call_stack"}, workers=workers, on_error="ignore")
    return any(stacks.values())
