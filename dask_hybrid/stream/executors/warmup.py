"""Having a cluster's workers import the stream's code while the consumer does, for `stream`."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from dask_hybrid.core.graph.client import current_client


def warm_workers(*, optimize: bool, caches: bool) -> None:
    if (client := current_client()) and client.status == "running":

        async def ask() -> None:
            with suppress(Exception):  # The first task will meet any fault, and report it.
                await client.run(_import_in_thread, optimize, caches, on_error="ignore")

        asyncio.run_coroutine_threadsafe(ask(), client.loop.asyncio_loop)  # type: ignore[union-attr]


async def _import_in_thread(profiles: bool, caches: bool) -> None:
    await asyncio.to_thread(_import, profiles, caches)


def _import(profiles: bool, caches: bool) -> None:
    if profiles:
        import dask_hybrid.optimizer.pipeline.profiler
        import dask_hybrid.optimizer.resultcache.hooks
    if caches:
        import dask_hybrid.optimizer.pipeline.caching
    import dask_hybrid.stream.executors.base  # noqa: F401
