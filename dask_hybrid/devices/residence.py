"""Running a body on a device: moving its arguments there and its result back."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, TypeVar

from dask_hybrid.devices import libraries
from dask_hybrid.devices.containers import convert, holds
from dask_hybrid.devices.current import current_worker, running, worker_device
from dask_hybrid.devices.libraries.base import Library
from dask_hybrid.devices.metadata import note

logger = logging.getLogger(__name__)

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def keep_on_device(func: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `func`, leaving the results of its hybrid calls on the GPU until it returns."""
    here = worker_device(current_worker())
    if here.pool != "gpu" or here.emulated or running.resident:
        return func(*args, **kwargs)
    with entered(None, resident=True):
        return to_host(func(*args, **kwargs))


def to_host(value: Any) -> Any:
    """`value` with no device data in it."""
    if not (libraries.imported() or running.resident):
        return value
    return convert(value, _download, drain=running.resident)


def _download(leaf: Any) -> Any:
    return next((lib.to_host(leaf) for lib in libraries.imported() if lib.on_device(leaf)), leaf)


def run(
    body: Callable[..., Any], arguments: Arguments, library: Library, pool: str, device: str
) -> Any:
    """Call the body of `pool` with `library`'s arrays on `device`, and wait for the device.

    The result is on the host, unless the caller is another body or `keep_on_device`.
    """
    started, on_gpu = perf_counter(), device == "cuda"
    keeps_kind = library.keeps_kind and holds(arguments, library.on_device)
    with library.stream() if on_gpu else nullcontext():
        (args, kwargs), fed = _adopt(arguments, library, device)
        with entered(device, pool, library, resident=on_gpu):
            result = body(*args, **kwargs)
            if library.name is not None and (on_gpu or library.converts_on_cpu):
                result = convert(result, lambda leaf: leaf)  # a generator must run in here
        if library.name is not None:
            result = _hand_back(result, library, on_gpu, keeps_kind)
    if pool == "gpu" and running.pool is None:
        note(current_worker(), gpu_calls=1, fed_calls=fed, gpu_seconds=perf_counter() - started)
    return result


def _hand_back(result: Any, library: Library, on_gpu: bool, keeps_kind: bool) -> Any:
    if running.library is not None:  # the caller is a body, which expects its own kind of array
        result = result if running.library is library else _settle(result, library)
        return _adopt(result, running.library, str(running.device))[0]
    if keeps_kind:
        return convert(result, library.to_device)
    if on_gpu and running.resident:
        return convert(result, lambda x: x if library.on_device(x) else library.to_host(x))
    return _settle(result, library) if on_gpu or library.converts_on_cpu else result


def _settle(value: Any, library: Library) -> Any:
    """What a body of `library` returned, as NumPy and pandas objects."""
    return convert(value, lambda leaf: _download(library.to_host(leaf)))


def _adopt(value: Any, library: Library, device: str) -> tuple[Any, bool]:
    """`value` in the form that a body expects, and whether any of it is on the body's device."""
    fed = device != "cuda" or library.name is None

    def upload(leaf: Any) -> Any:
        nonlocal fed
        leaf = leaf if library.on_device(leaf) else library.to_device(_download(leaf))
        fed = fed or library.on_device(leaf)
        return leaf

    if library.name is None:
        return value, fed
    if device == "cuda":
        value = convert(value, upload)
    elif library.converts_on_cpu:
        value = convert(value, lambda leaf: library.for_cpu(_download(leaf)))
    elif any(each.is_active() for each in libraries.imported()):  # seldom, on a CPU worker
        value = to_host(value)
    return value, fed


def free_device_memory() -> None:
    for library in libraries.imported():
        try:
            library.free()
        except Exception as error:  # it may be one that cannot use this GPU
            logger.debug("%s could not free its memory: %s", library.name, error)


@contextmanager
def entered(
    device: str | None,
    pool: str | None = None,
    library: Library | None = None,
    *,
    resident: bool = False,
) -> Iterator[None]:
    """Set, for this thread, what `dh.device` answers and what hybrid calls are made from."""
    before = dict(vars(running))
    vars(running).update(device=device, pool=pool, library=library, resident=resident)
    try:
        yield
    finally:
        vars(running).clear()
        vars(running).update(before)
