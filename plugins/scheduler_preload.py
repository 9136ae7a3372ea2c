"""Installs dask-hybrid's plugin: dask scheduler --preload scheduler_preload.py

Copy this file to choose the plugin's options. For the defaults, no file is needed:
dask scheduler --preload dask_hybrid.preload
"""

import dask_hybrid as dh

# Made here, a misspelt setting stops the scheduler; Dask only logs an error in dask_setup.
plugin = dh.HybridScheduler(
    queue=None,  # "tqdp" (short jobs first) or "fifo". None: hybrid.scheduler.queue.
    plain=None,  # Where unmarked tasks run: "any", "cpu" or "gpu". None: hybrid.scheduler.plain.
)


def dask_setup(scheduler):
    scheduler.add_plugin(plugin)
