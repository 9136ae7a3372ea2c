"""Makes CuPy and PyTorch allocate from the memory pool of a dask-cuda worker.

dask-cuda's ``rmm_pool_size`` reserves GPU memory for RMM. Other libraries use that pool only when
told to, and would otherwise have to make do with what it leaves. `nannies` installs the plugin.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from distributed import Worker, WorkerPlugin

from dask_hybrid.deploy.options import RMM_USERS

logger = logging.getLogger(__name__)

_RMM_OPTIONS = "rmm_pool_size", "rmm_async", "rmm_managed_memory"


def should_share(cuda_options: Mapping[str, Any]) -> bool:
    """Whether dask-cuda's options set up RMM without saying which libraries are to use it."""
    has_chosen = cuda_options.get(RMM_USERS) is not None
    return any(map(cuda_options.get, _RMM_OPTIONS)) and not has_chosen


def is_unshared(worker: Worker) -> bool:
    """Whether the worker has a pool of dask-cuda's that no library was told to use."""
    return ShareRmmPool.name not in worker.plugins and any(
        getattr(plugin, "initial_pool_size", None) and not getattr(plugin, "external_lib_list", ())
        for plugin in worker.plugins.values()
    )


class ShareRmmPool(WorkerPlugin):
    """Switches each installed library to RMM.

    dask-cuda's own option for this stops the worker if a library is missing, has no CUDA support,
    or has allocated already.
    """

    name = "hybrid-rmm-pool"

    def setup(self, worker: Worker) -> None:
        from dask_cuda.plugins import enable_rmm_memory_for_library

        for library in filter(find_spec, ("cupy", "torch")):
            try:
                if library == "cupy" or import_module("torch").cuda.is_available():
                    enable_rmm_memory_for_library(library)
            except Exception as error:
                logger.warning(
                    "%s cannot use RMM's pool (%s: %s), so it has only the GPU memory that the "
                    "pool leaves. Put nothing on the GPU while your script is imported, or lower "
                    "rmm_pool_size.",
                    library,
                    type(error).__name__,
                    error,
                )
