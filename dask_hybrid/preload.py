"""For ``dask scheduler --preload dask_hybrid.preload``, and the same on ``dask worker``.

A scheduler gets `HybridScheduler`. A worker gets its cache on a local disk, and an allocator that
reuses freed arrays.
"""

from __future__ import annotations

from distributed import Scheduler, Worker

from dask_hybrid.core import allocator, config
from dask_hybrid.deploy.machine import place_cache
from dask_hybrid.scheduler.plugin import HybridScheduler

# Dask only logs an error in dask_setup, and would run on without the plugin.
config.check()


def dask_setup(server: Scheduler | Worker) -> None:
    if isinstance(server, Scheduler):
        # The scheduler starts its plugins after its preloads.
        if HybridScheduler.name not in server.plugins:
            server.add_plugin(HybridScheduler())
    elif isinstance(server, Worker):
        allocator.dask_setup(server)
        place_cache()
