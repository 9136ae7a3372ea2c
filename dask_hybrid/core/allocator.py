"""Lets a worker reuse freed arrays. It is a preload, and a stream's own processes call it too.

The nanny sets ``MALLOC_TRIM_THRESHOLD_=65536``. Any such variable also stops glibc from adapting,
so every array above 128 kB is mapped, faulted in page by page, and unmapped again.
"""

from __future__ import annotations

import ctypes
import os
import platform
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Worker

TRIM, MMAP = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
NANNY_DEFAULT = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
MOST_KEPT = 256 * 2**20  # of freed memory, in one arena
LARGEST_REUSED = 32 * 2**20  # glibc accepts no more

tuned = False


def dask_setup(worker: Worker) -> None:
    """Undo the nanny's setting. Variables would too, but a preload comes too late to set them."""
    global tuned
    if TRIM not in os.environ:  # glibc then adapts by itself
        return
    # Each thread has an arena, and Dask counts what they keep towards the worker's limit.
    limit = worker.memory_manager.memory_limit
    tuned = keep_freed(min(MOST_KEPT, limit // (8 * worker.state.nthreads)) if limit else MOST_KEPT)


def keep_freed(nbytes: int = MOST_KEPT) -> bool:
    """Have glibc keep so much, unless the user has chosen its settings; whether it now does."""
    is_chosen = os.environ.get(TRIM, NANNY_DEFAULT) != NANNY_DEFAULT or MMAP in os.environ
    if is_chosen or platform.libc_ver()[0] != "glibc":
        return False
    mallopt, largest = ctypes.CDLL(None).mallopt, min(LARGEST_REUSED, nbytes // 2)
    return bool(mallopt(_M_TRIM_THRESHOLD, nbytes) and mallopt(_M_MMAP_THRESHOLD, largest))
