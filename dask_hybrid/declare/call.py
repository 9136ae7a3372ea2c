"""Choosing and running the body of a hybrid function where it was called."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from functools import cache, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_hybrid import config
from dask_hybrid.devices.current import Device, current_worker, local_gpu, worker_device
from dask_hybrid.devices.libraries import LIBRARIES, is_out_of_memory
from dask_hybrid.devices.nested import holds
from dask_hybrid.devices.notes import note, report_out_of_memory
from dask_hybrid.devices.residence import Arguments, free_device_memory, run_on_gpu, run_on_host

if TYPE_CHECKING:
    from distributed import Worker

    from dask_hybrid.declare.hybrid import Hybrid

logger = logging.getLogger(__name__)

# Where Dask and xarray call a function on made-up input, to learn the type of its result.
_INFERRERS = {"compute_meta", "apply_infer_dtype", "emulate", "_emulate", "infer_template"}


def call(function: Hybrid, arguments: Arguments) -> Any:
    worker = current_worker()
    if worker is None:
        return _call_locally(function, arguments)
    here = worker_device(worker)
    if function.pool != "cpu" and function.arrays in here.libraries:
        return _call_on_gpu(function, arguments, here, worker)
    if function.pool == "gpu":
        if function.cpu_body is None and _inferrer():
            return _infer(function, arguments)
        trouble = (
            f"{function.__name__} is for the GPU but landed on {worker.address}, which "
            f"{here.problem or 'has none that it can use.'} Register dh.HybridScheduler(), which "
            "keeps it on GPU workers."
        )
        if function.cpu_body is None:
            raise RuntimeError(trouble)
        _warn_once(f"{trouble} Its CPU body runs instead.")
    return _run(function, "cpu", "cpu", arguments)


def _call_locally(function: Hybrid, arguments: Arguments) -> Any:
    inferrer = _inferrer() if function.setup or function.pool == "gpu" else None
    if function.setup and inferrer == "compute_meta":
        # Dask does without this answer, so it is not worth loading a model on the client.
        raise NotImplementedError
    if function.pool != "gpu" or (inferrer and function.cpu_body):
        return _run(function, "cpu", "cpu", arguments)
    if inferrer:
        return _infer(function, arguments)
    if config.get("emulate-gpu"):
        return _run(function, "gpu", "cpu", arguments)
    if function.arrays in local_gpu().libraries:
        return _call_on_gpu(function, arguments, local_gpu(), None)
    if function.cpu_body is None:
        raise RuntimeError(
            f"{function.__name__} has only a GPU body, and this process has no GPU that it can "
            "use. Run it on a cluster with a GPU worker, or give it a CPU body with cpu=."
        )
    return _run(function, "cpu", "cpu", arguments)


def _infer(function: Hybrid, arguments: Arguments) -> Any:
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


def _call_on_gpu(
    function: Hybrid, arguments: Arguments, here: Device, worker: Worker | None
) -> Any:
    can_leave = function.pool is None
    # Uploading a masked array would silently drop its mask.
    if can_leave and not here.emulated and holds(arguments, np.ma.isMaskedArray):
        return _run(function, "cpu", "cpu", arguments)
    started = perf_counter()
    try:
        result = _run(function, "gpu", "cpu" if here.emulated else "cuda", arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if not can_leave:
            free_device_memory()
            raise
    else:
        if here.emulated:
            note(worker, gpu_calls=1, fed_calls=1, gpu_seconds=perf_counter() - started)
        return result
    # Out here the traceback, and with it the failed call's arrays, are gone.
    free_device_memory()
    if report_out_of_memory(worker):
        from distributed import Reschedule

        raise Reschedule
    if holds(arguments, lambda leaf: isinstance(leaf, Iterator)):
        raise MemoryError(
            f"{function.__name__} ran out of GPU memory, and its input cannot be read twice. "
            "Use smaller partitions, or add a CPU worker and register dh.HybridScheduler()."
        )
    note(worker, fallback=1)
    return _run(function, "cpu", "cpu", arguments)


def _run(function: Hybrid, role: str, device: str, arguments: Arguments) -> Any:
    body = function.cpu_body if role == "cpu" else function.gpu_body
    assert body is not None
    if function.setup:
        body = partial(body, function.setup.value(device))
    run = run_on_gpu if device == "cuda" else run_on_host
    return run(body, LIBRARIES[function.arrays], arguments)


def _inferrer() -> str | None:
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name in _INFERRERS and package in ("dask", "xarray"):
            return frame.f_code.co_name
    return None


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
