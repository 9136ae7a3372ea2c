"""Undoes the nanny's allocator setting, which slows array work. Also a worker preload.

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
    """Let the worker reuse freed arrays, unless the user has chosen other settings.

    Variables would do the same, but a preload comes too late to set them.
    """
    global tuned
    if os.environ.get(TRIM) != NANNY_DEFAULT or MMAP in os.environ:
        return
    if platform.libc_ver()[0] != "glibc":
        return
    # Each thread has an arena, and Dask counts what they keep towards the worker's limit.
    limit = worker.memory_manager.memory_limit
    kept = min(MOST_KEPT, limit // (8 * worker.state.nthreads)) if limit else MOST_KEPT
    mallopt = ctypes.CDLL(None).mallopt
    tuned = bool(
        mallopt(_M_TRIM_THRESHOLD, kept)
        and mallopt(_M_MMAP_THRESHOLD, min(LARGEST_REUSED, kept // 2))
    )
