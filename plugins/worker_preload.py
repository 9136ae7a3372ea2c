"""Prepares a worker of either pool: dask worker ADDRESS --preload worker_preload.py

It puts the cache on the node's own disk and lets the allocator reuse freed arrays. Copy this file
to choose your site's settings. For the defaults, no file is needed:
dask worker ADDRESS --preload dask_hybrid.preload

A GPU worker is one of `dask cuda worker`, or one with --resources GPU=1.
"""

import dask.config

from dask_hybrid import preload
from dask_hybrid.core import config

SETTINGS = {
    # "hybrid.cache.directory": "$TMPDIR/dask-hybrid",  # variables are expanded on the node
    # "hybrid.cache.max-size": "500 GB",
}

dask.config.set(SETTINGS)
config.check()


def dask_setup(worker):
    preload.dask_setup(worker)
