"""Takes workers out of a cluster without losing what they hold or are computing.

The cluster calls `retire` when it shrinks, and a job when its wall time is nearly up.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection
from time import monotonic
from typing import Any

TOPIC = "hybrid-jobs"  # where a job announces that its time is nearly up
POLL = 0.2

# Seconds in the last field of a time with one, two and three fields.
_LAST_FIELD = {"slurm": (60, 1, 1), "lsf": (60, 60, 1), "oar": (3600, 60, 1)}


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


def parse_walltime(system: str, walltime: object, name: str = "walltime") -> int | None:
    """Seconds, or None for no limit. "30" is minutes to SLURM and seconds to PBS."""
    text = str(walltime).strip()
    if walltime is None or text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError(f'{name} is {walltime!r}; it must be a time such as "02:00:00".')
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    last = (3600, 60, 1) if days else _LAST_FIELD.get(system, (1, 1, 1))
    value = sum(field * 60**place for place, field in enumerate(reversed(fields)))
    return int(days or 0) * 86400 + value * last[len(fields) - 1] or None


def default_handover(seconds: float) -> float:
    """How long before its end a job asks for a successor."""
    return min(max(seconds / 5, 30.0), 600.0, seconds / 2)
