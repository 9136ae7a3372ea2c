"""The Dask client that a stream would use. This module imports little, on purpose."""

from __future__ import annotations

import asyncio
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import dask.config

if TYPE_CHECKING:
    from distributed import Client

SERIAL = ("sync", "synchronous", "single-threaded")
PROCESSES = ("processes", "multiprocessing")
THREADS = ("threads", "threading")


def scheduler_name() -> str | None:
    name = dask.config.get("scheduler", None)
    return name.lower() if isinstance(name, str) else None


def current_client() -> Client | None:
    distributed, chosen = sys.modules.get("distributed"), dask.config.get("scheduler", None)
    if distributed is None or scheduler_name() in (*SERIAL, *PROCESSES, *THREADS):
        return None
    if isinstance(chosen := getattr(chosen, "__self__", chosen), distributed.Client):
        return chosen
    with suppress(ValueError):
        return distributed.get_client()
    return None


def warm_workers() -> None:
    """Have the workers import the stream's code while this process does."""
    if (client := current_client()) and client.status == "running":

        async def ask() -> None:
            with suppress(Exception):  # The first task will meet any fault, and report it.
                await client.run(_import, on_error="ignore")

        asyncio.run_coroutine_threadsafe(ask(), client.loop.asyncio_loop)  # type: ignore[union-attr]


async def _import() -> None:
    for name in ("executors.shipping", "stages.caching"):
        await asyncio.to_thread(import_module, f"dask_hybrid.stream.{name}")
