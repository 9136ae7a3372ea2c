"""Running a hybrid function's body on a device: moving its arguments there, and its result on.

`functions.call` chooses the body and deals with its errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, TypeVar

from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray, downloaded
from dask_hybrid.devices.containers import convert, holds, is_lazy, leaves
from dask_hybrid.devices.current import current_worker, running, worker_device
from dask_hybrid.devices.gpu import GPU, RunningTask
from dask_hybrid.devices.libraries import Library
from dask_hybrid.devices.metadata import note

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

MOST_PEAKS = 10_000
UNKNOWN_PEAK = 3  # a body that has not run yet is expected to need this many times its arguments


def keep_on_device(func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `func`, leaving the results of its hybrid calls on the GPU until it returns."""
    if running.resident or worker_device(current_worker()).pool != "gpu":
        return func(*args, **kwargs)
    with entered(None, resident=True):
        return to_host(func(*args, **kwargs))


def to_host(value: Any) -> Any:
    """`value` with no device data in it."""
    if not (libraries.imported() or running.resident):
        return value
    return convert(value, _download, drain=running.resident)


def _download(leaf: Any) -> Any:
    if isinstance(leaf, DeviceArray):
        return leaf.to_host()
    return next((lib.to_host(leaf) for lib in libraries.imported() if lib.on_device(leaf)), leaf)


@contextmanager
def entered(
    device: str | None,
    pool: str | None = None,
    library: Library | None = None,
    *,
    resident: bool = False,
) -> Iterator[None]:
    """Set, for this thread, what `dh.device` answers and what hybrid calls are made from."""
    before = running.device, running.pool, running.library, running.resident
    running.device, running.pool, running.library, running.resident = (
        device,
        pool,
        library,
        resident,
    )
    try:
        yield
    finally:
        running.device, running.pool, running.library, running.resident = before


def run(
    body: Callable[..., Any], arguments: Arguments, library: Library, pool: str, device: str
) -> Any:
    """Call a CPU body, or a GPU body from within another, with `library`'s arrays on `device`."""
    keeps_kind = library.keeps_kind and holds(arguments, library.on_device)
    if device == "cuda":
        context = library.kernels()
    else:
        context = holding("host") if running.pool is None else nullcontext()
    with context:
        result = _call(body, _adopt(arguments, library, device), library, pool, device)
        if library.name is None:
            return result
        if running.library is library and running.device == device:
            return _adopt(result, library, device)
        if device == "cuda" or library.converts_on_cpu:
            result = _as_numpy(result, library)
    return convert(result, library.to_device) if keeps_kind else _for_caller(result)


def run_on_gpu(
    body: Callable[..., Any],
    arguments: Arguments,
    library: Library,
    gpu: GPU,
    code: Hashable,
    *,
    frugal: bool = False,
) -> Any:
    """Upload the arguments, and call the GPU body with the given `code` in a kernel slot.

    Copies happen outside the slot, so they overlap with other tasks' kernels. The result stays
    on the device if the caller takes `DeviceArray`s. A `frugal` call has the device to itself,
    and leaves nothing there.
    """
    storage, device = gpu.storage_for(library), "cpu" if gpu.emulated else "cuda"
    task = None if frugal else running.task
    if library.name is not None and holds(arguments, is_lazy):
        with holding("host"):
            arguments = convert(arguments, lambda leaf: leaf)  # runs the steps behind a partition
    given = leaves(arguments)
    keeps_kind = library.keeps_kind and any(map(library.on_device, given))
    keeps_result = (running.resident or task is not None) and not (frugal or keeps_kind)
    nbytes = sum(_bytes_on_device(leaf, storage) for leaf in given)
    is_fed = bool(nbytes or gpu.emulated or library.name is None or holds(given, library.on_device))
    del given
    shape = code, nbytes.bit_length()
    peak = 0

    def allocated(used: int) -> None:
        nonlocal peak
        peak = max(peak, used)

    def hand_on(leaf: Any) -> Any:
        if not (keeps_result and storage.can_keep(leaf)):
            return _as_numpy(leaf, library, gpu)
        # The body may write into it again, if it is a buffer of its setup.
        return DeviceArray(storage.copy(leaf), storage, gpu.link)

    if running.task:
        gpu.memory.measure(storage)
    with holding("memory", math.inf if frugal else _expected_bytes(gpu, shape, nbytes)):
        if frugal:
            gpu.memory.evict()
            libraries.free_cached_blocks()
        with storage.stream():
            arguments = convert(arguments, lambda leaf: _own_copy(leaf, storage, gpu, task))
        with holding("kernel"):
            started = perf_counter()
            watch = nullcontext() if shape in gpu.peaks else storage.watch_peak(allocated)
            with nullcontext() if gpu.emulated else library.kernels(), watch:
                result = _call(body, _adopt(arguments, library, device), library, "gpu", device)
                del arguments
                keeps_result = keeps_result and not holds(result, is_lazy)
                if gpu.emulated and library.converts_on_cpu:
                    result = _as_numpy(result, library)
                if keeps_kind:
                    result = convert(result, library.to_device)
                elif library.name is not None:
                    result = convert(result, hand_on)
            seconds = perf_counter() - started
    if frugal:  # what was reserved for the first attempt was too little
        peak = max(peak, 2 * int(_expected_bytes(gpu, shape, nbytes)))
    if frugal or shape not in gpu.peaks:
        _learn_peak(gpu, shape, peak, result)
    note(current_worker(), gpu_calls=1, fed_calls=is_fed, kernel_seconds=seconds)
    if running.resident or library.name is None:
        return result
    return _for_caller(convert(result, _download) if keeps_result else result)


def holding(name: str, amount: float = 1) -> AbstractContextManager[None]:
    """`RunningTask.holding`, where there is such a task."""
    return running.task.holding(name, amount) if running.task else nullcontext()


def _call(
    body: Callable[..., Any], arguments: Arguments, library: Library, pool: str, device: str
) -> Any:
    args, kwargs = arguments
    with entered(device, pool, library):
        result = body(*args, **kwargs)
        if library.name is not None and (pool == "gpu" or library.converts_on_cpu):
            return convert(result, lambda leaf: leaf)  # a generator must run in here
        return result


def _bytes_on_device(leaf: Any, library: Library) -> int:
    if isinstance(leaf, DeviceArray):
        return leaf.nbytes
    return library.nbytes(leaf) if library.can_upload(leaf) else 0


def _expected_bytes(gpu: GPU, shape: Hashable, arguments: int) -> float:
    """The device memory to reserve for a call: the body's copy of its arguments, and its peak."""
    if shape in gpu.peaks:
        return arguments + gpu.peaks[shape]
    return (1 + UNKNOWN_PEAK) * arguments


def _learn_peak(gpu: GPU, shape: Hashable, measured: int, result: Any) -> None:
    if len(gpu.peaks) > MOST_PEAKS:
        gpu.peaks.clear()
    kept = sum(leaf.nbytes for leaf in leaves(result) if isinstance(leaf, DeviceArray))
    gpu.peaks[shape] = max(measured, 2 * kept)  # the result and its copy, if no hook saw them


def _own_copy(leaf: Any, library: Library, gpu: GPU, task: RunningTask | None) -> Any:
    """`leaf` on the device, where the body may write into it."""
    if isinstance(leaf, DeviceArray):
        if leaf.library is library:
            return library.copy(leaf.array)
        leaf = leaf.to_host()
    if not library.can_upload(leaf):
        return leaf
    if task is None:
        return gpu.link.upload(library, leaf)
    uploaded, is_shared = task.upload(library, leaf)
    return library.copy(uploaded.array) if is_shared else uploaded.array


def _as_numpy(value: Any, library: Library, gpu: GPU | None = None) -> Any:
    """What a body of `library` returned, as NumPy and pandas objects."""

    def download(leaf: Any) -> Any:
        if gpu and library.on_device(leaf):
            return gpu.link.download_in_order(library, leaf)
        return _download(library.to_host(leaf))

    return convert(value, download)


def _for_caller(result: Any) -> Any:
    """A host result in the form that the calling body, if any, expects."""
    if running.library is None:
        return result
    return _adopt(result, running.library, str(running.device))


def _adopt(value: Any, library: Library, device: str) -> Any:
    """`value` with its arrays as a body of `library` on `device` expects them."""
    if library.name is None:
        return downloaded(value) if running.resident else value
    if device == "cuda":
        return convert(
            value, lambda x: x if library.on_device(x) else library.to_device(_download(x))
        )
    if library.converts_on_cpu:
        return convert(value, lambda leaf: library.for_cpu(_download(leaf)))
    if running.resident or any(each.is_active() for each in libraries.imported()):
        return to_host(value)
    return value
