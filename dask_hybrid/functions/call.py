"""Choosing and running the body of a hybrid function where it was called."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.base import is_dask_collection

from dask_hybrid.core import config
from dask_hybrid.devices.acceleration.operations import twin_of
from dask_hybrid.devices.calls import Arguments, BodyCall, run
from dask_hybrid.devices.current import current_worker, local_gpu, running, worker_device
from dask_hybrid.devices.errors import MoveToCPU, is_out_of_memory
from dask_hybrid.devices.gpu import GPU, gpu_of
from dask_hybrid.devices.libraries import LIBRARIES
from dask_hybrid.devices.metadata import note, running_key, send
from dask_hybrid.functions.pickling import GPU_PACKAGES

if TYPE_CHECKING:
    from distributed import Worker

    from dask_hybrid.functions.hybrid import Hybrid

logger = logging.getLogger(__name__)

# Where Dask and xarray call a function on made-up input, to learn the type of its result.
_INFERRERS = {"compute_meta", "apply_infer_dtype", "emulate", "_emulate", "infer_template"}


def call(function: Hybrid, arguments: Arguments) -> Any:
    worker = current_worker()
    if worker is None and not running.pool:
        _warn_of_collections(function, arguments)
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
        if running.pool == "gpu":  # the outermost body was launched, and deals with errors
            return _run(function, "gpu", "cuda", arguments)
        return _call_on_gpu(function, arguments, worker)
    if function.pool == "gpu":
        _object_to_cpu(function, worker)
    return _run(function, "cpu", "cpu", arguments)


def _warn_of_collections(function: Hybrid, arguments: Arguments) -> None:
    args, kwargs = arguments
    if any(map(is_dask_collection, (*args, *kwargs.values()))):
        warnings.warn(
            f"{function.__name__} was called on a whole Dask collection, so its body runs here and "
            "now, and dh.hybrid has no effect. Apply it to each chunk, with map_blocks, "
            "map_partitions, delayed or xarray's apply_ufunc. If it only uses array operations, "
            "register dh.HybridScheduler(accelerate=True), which needs no dh.hybrid.",
            stacklevel=4,
        )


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


def _call_on_gpu(function: Hybrid, arguments: Arguments, worker: Worker | None) -> Any:
    """Run the GPU body, and the CPU body if that fails and the function may leave the GPU."""
    gpu = gpu_of(worker)
    load = partial(_body, function, "gpu", "cpu" if gpu.emulated else "cuda")
    call = BodyCall(load, arguments, LIBRARIES[function.arrays], function.code)
    if function.pool is not None:
        return call.result()
    gpu.failing.update(call.task.hints.failing)
    # Uploading a masked array would silently drop its mask.
    drops_masks = function.arrays == "cupy" and not gpu.emulated
    has_masks = drops_masks and any(isinstance(leaf, np.ma.MaskedArray) for leaf in call.given)
    if function.code in gpu.failing or gpu.is_lost or has_masks:
        return _on_cpu_instead(function, call)
    try:
        return call.result()
    except Exception as error:
        if not is_out_of_memory(error):
            return _after_error(function, call, error, worker)
        if worker is not None:
            send(worker, "out-of-memory", key=running_key())
        _require_repeatable(function, call, error)
    if running.task and running.task.hints.movable and not running.task.has_side_effects:
        raise MoveToCPU
    return _on_cpu_instead(function, call)


def _after_error(function: Hybrid, call: BodyCall, error: Exception, worker: Worker | None) -> Any:
    """The CPU body's result, if the fault may be the GPU's. Otherwise `error` is raised."""
    gpu = call.task.gpu
    if worker is None or _is_reschedule(error):
        raise error
    if gpu.is_lost and running.task:
        # Its inputs may be lost with the device, so the task starts again elsewhere.
        if gpu.suspects == {running.task.key} and gpu.falls_back:
            _keep_on_cpu(function, error, gpu, worker)
            raise MoveToCPU
        raise error
    if gpu.emulated and _lacks_gpu_package(error):
        _require_repeatable(function, call, error)
        _warn_once(
            f"An emulated GPU cannot import what the GPU body of {function.__name__} needs, "
            "so it runs the CPU body."
        )
        return _run(function, "cpu", "cpu", call.arguments())
    # An emulated GPU has just run the CPU body, unless there is another.
    if (gpu.emulated and not function.has_gpu_body) or not gpu.falls_back:
        raise error
    _require_repeatable(function, call, error)
    try:
        result = _on_cpu_instead(function, call)
    except Exception as on_cpu:
        raise on_cpu from None  # so the fault is not the GPU's, and this is what plain Dask raises
    _keep_on_cpu(function, error, gpu, worker)
    return result


def _require_repeatable(function: Hybrid, call: BodyCall, error: Exception) -> None:
    if not call.can_repeat():
        error.add_note(
            f"{function.__name__} failed on the GPU. Its CPU body was not tried, since an argument "
            "may have been changed or used up by then. Pass such objects' data as arrays, load "
            'them with setup=, or keep the function to the CPU with .on("cpu").'
        )
        raise error


def _on_cpu_instead(function: Hybrid, call: BodyCall) -> Any:
    note(fallback=1)
    return _run(function, "cpu", "cpu", call.arguments())


def _keep_on_cpu(function: Hybrid, error: Exception, gpu: GPU, worker: Worker) -> None:
    if function.code in gpu.failing:
        return
    gpu.failing.add(function.code)
    message = (
        f"{function.__name__} failed on the GPU, so it runs on the CPU from now on "
        f"({type(error).__name__}: {error}). {_remedy(function, error)} "
        'To get the error instead, set hybrid.gpu.on-error to "raise".'
    )
    logger.warning("%s", message)
    # The scheduler warns once for all workers. Without our worker plugin, none may be listening.
    untold = message if running.task else None
    send(worker, "gpu-error", key=running_key(), code=function.code, message=untold)
    if untold is None:
        worker.log_event("warn", message)  # Dask's clients raise these as warnings


def _remedy(function: Hybrid, error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install what its GPU body needs on the GPU workers, or correct the name."
    if function.arrays == "cudf":
        return "Convert the columns that cuDF lacks a type for, or give it a GPU body with @f.gpu."
    if isinstance(error, TypeError) and not function.has_gpu_body:
        return (
            "Pass the NumPy arrays that it uses as arguments, so that they move too, or give it "
            "a GPU body with @f.gpu (cupyx.scipy has most of SciPy)."
        )
    return "Find the fault with dh.check, and mend the GPU body or give it one with @f.gpu."


def _is_reschedule(error: Exception) -> bool:
    from distributed import Reschedule

    return isinstance(error, Reschedule)


def _lacks_gpu_package(error: Exception) -> bool:
    return isinstance(error, ImportError) and str(error.name).partition(".")[0] in GPU_PACKAGES


def _run(function: Hybrid, pool: str, device: str, arguments: Arguments) -> Any:
    body, library = _body(function, pool, device), LIBRARIES[function.arrays]
    return run(body, arguments, library, pool, device, stateful=function.setup is not None)


def _body(function: Hybrid, pool: str, device: str) -> Callable[..., Any]:
    body = function.cpu_body if pool == "cpu" else function.gpu_body
    assert body is not None
    if device == "cuda" and function.arrays == "cupy" and not function.has_gpu_body:
        body = twin_of(body)
    return partial(body, function.setup.value(device)) if function.setup else body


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
