"""Choosing and running the body of a hybrid function where it was called."""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Iterator
from functools import cache, partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_hybrid import config
from dask_hybrid.devices.containers import holds, is_lazy
from dask_hybrid.devices.current import current_worker, local_gpu, running, worker_device
from dask_hybrid.devices.libraries import LIBRARIES, is_out_of_memory
from dask_hybrid.devices.metadata import note, report_out_of_memory
from dask_hybrid.devices.residence import Arguments, free_device_memory, run
from dask_hybrid.functions.pickling import GPU_PACKAGES

if TYPE_CHECKING:
    from distributed import Worker

    from dask_hybrid.functions.hybrid import Hybrid

logger = logging.getLogger(__name__)

# Where Dask and xarray call a function on made-up input, to learn the type of its result.
_INFERRERS = {"compute_meta", "apply_infer_dtype", "emulate", "_emulate", "infer_template"}


def call(function: Hybrid, arguments: Arguments) -> Any:
    worker = current_worker()
    # One that is called by another's body follows it, unless it is kept to a pool itself.
    pool = function.pool or running.pool
    if (function.setup or pool == "gpu") and not running.pool and (inferrer := _inferrer()):
        return _infer(function, arguments, inferrer)
    if pool == "cpu" or (pool is None and worker is None):
        return _run(function, "cpu", "cpu", arguments)
    if running.pool == "gpu" and running.device == "cpu":  # emulated, or inferring
        return _run(function, "gpu", "cpu", arguments)
    if worker is None and config.get("emulate-gpu"):
        return _run(function, "gpu", "cpu", arguments)
    here = local_gpu() if worker is None else worker_device(worker)
    if function.arrays in here.libraries:
        return _call_on_gpu(function, arguments, "cpu" if here.emulated else "cuda", worker)
    if function.pool == "gpu":
        _object_to_cpu(function, worker)
    return _run(function, "cpu", "cpu", arguments)


def _object_to_cpu(function: Hybrid, worker: Worker | None) -> None:
    name, needs = function.__name__, f" with {function.arrays}" if function.arrays else ""
    if worker is None:
        trouble = (
            f"{name} is for the GPU, and this process has none that it can use{needs}. "
            "Run it on a cluster with a GPU worker."
        )
    else:
        trouble = (
            f"{name} is for the GPU but landed on {worker.address}, which has none that it can "
            f"use{needs}. Register dh.HybridScheduler(), which keeps it on GPU workers."
        )
    if not function.has_cpu_body:
        raise RuntimeError(f"{trouble} Or give it a CPU body with cpu=.")
    _warn_once(f"{trouble} Its CPU body runs instead.")


def _infer(function: Hybrid, arguments: Arguments, inferrer: FrameType) -> Any:
    """Answer Dask's question for the type of the result, if at all possible without a GPU."""
    if function.setup and inferrer.f_locals.get("_dtype") is not None:
        # Dask has the dtype and does without the rest, which is not worth loading a model for.
        raise NotImplementedError
    if function.has_cpu_body:
        return _run(function, "cpu", "cpu", arguments)
    try:
        return _run(function, "gpu", "cpu", arguments)
    except Exception as error:
        if function.arrays in local_gpu().libraries:
            return _run(function, "gpu", "cuda", arguments)
        raise RuntimeError(
            f"The type of {function.__name__}'s result cannot be inferred without a GPU, since it "
            f"has no CPU body and its GPU body fails on host arrays ({error}). "
            "Pass dtype= or meta=."
        ) from error


def _call_on_gpu(function: Hybrid, arguments: Arguments, device: str, worker: Worker | None) -> Any:
    if running.pool == "gpu":  # the outermost body decides what happens if memory runs out
        return _run(function, "gpu", device, arguments)
    can_leave, (args, kwargs) = function.pool is None, arguments
    read: dict[int, list[Any]] = {}  # a bag's lazy partitions, kept for a second attempt

    def attempt(pool: str, device: str) -> Any:
        fresh = tuple(iter(read[i]) if i in read else arg for i, arg in enumerate(args))
        return _run(function, pool, device, (fresh, kwargs))

    def is_repeatable() -> bool:
        unread = [arg for i, arg in enumerate(args) if i not in read], kwargs
        return not holds(unread, lambda leaf: isinstance(leaf, Iterator))

    if can_leave and function.arrays is not None:
        read = {i: list(arg) for i, arg in enumerate(args) if is_lazy(arg)}
        # Uploading a masked array would silently drop its mask.
        if (function.arrays, device) == ("cupy", "cuda") and holds(
            (arguments, read), np.ma.isMaskedArray
        ):
            return attempt("cpu", "cpu")
    try:
        return attempt("gpu", device)
    except Exception as error:
        if can_leave and device == "cpu" and _lacks_gpu_package(error) and is_repeatable():
            _warn_once(
                f"An emulated GPU cannot import what the GPU body of {function.__name__} needs, "
                "so it runs the CPU body."
            )
            return attempt("cpu", "cpu")
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the failed call's arrays
        free_device_memory()
        if not can_leave:
            raise
    if report_out_of_memory(worker):
        from distributed import Reschedule

        raise Reschedule
    if not is_repeatable():
        raise MemoryError(
            f"{function.__name__} ran out of GPU memory, and its input cannot be read twice. "
            "Use smaller partitions, or add a CPU worker and register dh.HybridScheduler()."
        )
    note(worker, fallback=1)
    return attempt("cpu", "cpu")


def _lacks_gpu_package(error: Exception) -> bool:
    return isinstance(error, ImportError) and str(error.name).partition(".")[0] in GPU_PACKAGES


def _run(function: Hybrid, pool: str, device: str, arguments: Arguments) -> Any:
    body = function.cpu_body if pool == "cpu" else function.gpu_body
    assert body is not None
    if function.setup:
        body = partial(body, function.setup.value(device))
    return run(body, arguments, LIBRARIES[function.arrays], pool, device)


def _inferrer() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in _INFERRERS:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in ("dask", "xarray"):
                return frame
    return None


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
