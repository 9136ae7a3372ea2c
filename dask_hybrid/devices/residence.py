"""Running a body on a device: moving its arguments there and its result back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

from dask_hybrid.devices import libraries
from dask_hybrid.devices.current import current_worker, running, worker_device
from dask_hybrid.devices.libraries.base import Library
from dask_hybrid.devices.nested import convert, holds
from dask_hybrid.devices.notes import note

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def keep_on_device(func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `func`, leaving the results of its hybrid calls on the GPU until it returns."""
    here = worker_device(current_worker())
    if here.pool != "gpu" or here.emulated or running.resident:
        return func(*args, **kwargs)
    with entered(None, resident=True):
        return to_host(func(*args, **kwargs))


def to_host(value: Any, *, but: Library | None = None) -> Any:
    """`value` with no device data in it, except that of the library `but`."""
    present = [library for library in libraries.imported() if library is not but]

    def download(leaf: Any) -> Any:
        return next((lib.to_host(leaf) for lib in present if lib.on_device(leaf)), leaf)

    return (
        convert(value, download, drain=running.resident) if present or running.resident else value
    )


def run_on_host(body: Callable[..., Any], library: Library, arguments: Arguments) -> Any:
    """Call a CPU body, or the GPU body of an emulated GPU."""
    if library.name is not None:
        arguments = to_host(arguments)
    converts = type(library).for_cpu is not Library.for_cpu
    nested = running.device is not None
    args, kwargs = convert(arguments, library.for_cpu) if converts else arguments
    with entered("cpu", resident=False):
        result = body(*args, **kwargs)
    # A body that passes its own tensors to another hybrid function expects tensors back.
    if not converts or (nested and holds(arguments, lambda x: library.to_host(x) is not x)):
        return result
    return convert(result, library.to_host)


def run_on_gpu(body: Callable[..., Any], library: Library, arguments: Arguments) -> Any:
    """Call a GPU body on this thread's stream, and wait for it."""
    started = perf_counter()
    # A cuDF collection's metadata promises cuDF partitions.
    stays = running.resident or (library.name == "cudf" and holds(arguments, library.on_device))
    with library.stream():
        if library.name is not None:
            arguments = convert(to_host(arguments, but=library), library.to_device)
        fed = library.name is None or holds(arguments, library.on_device)
        with entered("cuda", resident=True):
            result = body(*arguments[0], **arguments[1])
            if not stays and library.name is not None:
                result = to_host(convert(result, library.to_host))
    note(current_worker(), gpu_calls=1, fed_calls=fed, gpu_seconds=perf_counter() - started)
    return result


def free_device_memory() -> None:
    for library in libraries.imported():
        library.free()


@contextmanager
def entered(device: str | None, *, resident: bool) -> Iterator[None]:
    """Set, for this thread, what `dh.device` answers and whether results stay on the GPU."""
    before = running.device, running.resident
    running.device, running.resident = device, resident
    try:
        yield
    finally:
        running.device, running.resident = before
