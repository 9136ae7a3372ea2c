"""Running a hybrid function's body on a device: moving its arguments there, and its result on.

`functions.call` chooses the body and deals with its errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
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
    if running.task:
        running.task.distrust(arguments)
    if running.library is library and running.device == device:
        result = _call(body, _adopt(arguments, library, device), library, pool, device)
        return _adopt(result, library, device)
    if running.library is not None and running.device == "cuda":
        running.library.synchronize()  # the caller's kernels may still be writing the arguments
    context: AbstractContextManager[Any] = nullcontext()
    if device == "cuda":
        context = library.launching(library.kernel_stream())
    elif running.pool is None:
        context = holding("host")
    with context:
        result = _call(body, _adopt(arguments, library, device), library, pool, device)
        if library.name is None:
            return result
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

    Copies happen outside the slot, and so does the wait for the body's kernels, so that the device
    never idles for them. The result stays on the device if the caller takes `DeviceArray`s.
    A `frugal` call has the device to itself, and leaves nothing there.
    """
    storage, task = gpu.storage_for(library), None if frugal else running.task
    if library.name is not None and holds(arguments, is_lazy):
        with holding("host"):
            arguments = convert(arguments, lambda leaf: leaf)  # runs the steps behind a partition
    if library.name is None and running.task:  # its body gets the host's arrays
        running.task.distrust(arguments)
    given = leaves(arguments)
    nbytes = sum(_bytes_on_device(leaf, storage) for leaf in given)
    has_own_data = any(map(library.on_device, given))
    keeps_kind = library.keeps_kind and has_own_data
    defers = (running.resident or task is not None) and not (frugal or keeps_kind)
    shape = code, nbytes.bit_length()
    expected = nbytes + gpu.peaks.get(shape, UNKNOWN_PEAK * nbytes)
    if running.task:
        gpu.memory.measure(storage)
    with holding("memory", math.inf if frugal else expected):
        if frugal:
            gpu.memory.evict()
            libraries.free_cached_blocks()
        upload = partial(_uploaded, library=storage, gpu=gpu, task=task)
        arguments = convert(arguments, upload, drain=library.name is not None)
        watches = frugal or shape not in gpu.peaks
        result, peak = _launch(body, arguments, library, gpu, defers, keeps_kind, watches)
        del arguments  # the uploads must not outlive their reservation
        kept = sum(leaf.nbytes for leaf in leaves(result) if isinstance(leaf, DeviceArray))
        if task is not None:
            gpu.memory.charge(task, kept)
    if watches:
        # The result and its copy, if no hook saw them. A frugal call follows one that failed.
        learn_peak(gpu, shape, max(peak, 2 * kept, 2 * expected if frugal else 0))
    is_fed = bool(nbytes or has_own_data or gpu.emulated or library.name is None)
    note(current_worker(), gpu_calls=1, fed_calls=is_fed)
    if library.name is None:
        return result
    if running.resident:
        return convert(result, _scalar_on_host, drain=False)
    return _for_caller(downloaded(result))


def _launch(
    body: Callable[..., Any],
    arguments: Arguments,
    library: Library,
    gpu: GPU,
    defers: bool,
    keeps_kind: bool,
    watches: bool,
) -> tuple[Any, int]:
    """The body's result, and the device memory that it allocated if it `watches` that.

    A result that it `defers` has `DeviceArray`s. Any other is downloaded before the next body runs.
    """
    storage, device = gpu.storage_for(library), "cpu" if gpu.emulated else "cuda"

    def own_copy(leaf: Any) -> Any:
        return storage.copy(leaf.array) if isinstance(leaf, DeviceArray) else leaf

    def hand_on(leaf: Any) -> Any:
        if not (defers and storage.can_keep(leaf)):
            return _as_numpy(leaf, library, gpu)
        # A copy, since the body may write into it again if it is a buffer of its setup.
        return DeviceArray(storage.copy(leaf), storage, gpu.link)

    with kernel_turn(gpu, library, watches) as peaks:
        given = _adopt(
            convert(arguments, own_copy, drain=library.name is not None), library, device
        )
        result = _call(body, given, library, "gpu", device)
        del given
        defers = defers and not holds(result, is_lazy)
        if gpu.emulated and library.converts_on_cpu:
            result = _as_numpy(result, library)
        if library.name is not None:
            result = convert(result, library.to_device if keeps_kind else hand_on)
    return result, max(peaks)


@contextmanager
def kernel_turn(gpu: GPU, library: Library, watches: bool) -> Iterator[list[int]]:
    """Queue kernels in a kernel slot, then wait for them outside it, and report the times.

    If it `watches`, the list that it gives gets the amounts of device memory that were in use.
    """
    peaks = [0]
    with running.task.on_device() if running.task else nullcontext():
        with holding("kernel"), gpu.launching(library) as launch:
            started = perf_counter()
            with gpu.storage_for(library).watch_peak(peaks.append) if watches else nullcontext():
                yield peaks
            in_slot = perf_counter() - started
        on_device = launch.wait()
    seconds = max(in_slot, on_device)
    # The rest of the wait was for the kernels of earlier bodies.
    note(current_worker(), kernel_seconds=seconds, wait_seconds=perf_counter() - started - seconds)


def _scalar_on_host(leaf: Any) -> Any:
    """An array without dimensions is a NumPy scalar, which no later body gets as an array."""
    is_scalar = isinstance(leaf, DeviceArray) and leaf.library.has_arrays and not leaf.ndim
    return leaf.to_host() if is_scalar else leaf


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


def learn_peak(gpu: GPU, shape: Hashable, peak: float) -> None:
    if len(gpu.peaks) > MOST_PEAKS:
        gpu.peaks.clear()
    gpu.peaks[shape] = peak


def _uploaded(leaf: Any, library: Library, gpu: GPU, task: RunningTask | None) -> Any:
    """`leaf` on the device: as a `DeviceArray` if others may read it there, or else as it is."""
    if isinstance(leaf, DeviceArray):
        if leaf.library is library:
            return leaf
        leaf = leaf.to_host()
    if not library.can_upload(leaf):
        return leaf
    if task is None:
        return gpu.link.upload(library, leaf)
    uploaded, is_shared = task.upload(library, leaf)
    return uploaded if is_shared else uploaded.array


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
