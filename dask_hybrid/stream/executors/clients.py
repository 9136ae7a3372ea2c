"""The Dask client that a stream would use. This module imports little, on purpose."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from importlib import import_module

import dask.config

from dask_hybrid.graph.client import current_client

SERIAL = ("sync", "synchronous", "single-threaded")
PROCESSES = ("processes", "multiprocessing")
THREADS = ("threads", "threading")


def scheduler_name() -> str | None:
    name = dask.config.get("scheduler", None)
    return name.lower() if isinstance(name, str) else None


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
