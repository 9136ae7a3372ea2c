"""``arrays="cupy"``: NumPy arrays become CuPy arrays."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from dask_hybrid.devices.libraries.base import Launch, Library, is_numeric, native, rmm_pool_bytes


def twin_name(name: str) -> str:
    """CuPy's name for NumPy's or SciPy's ``"module:function"``."""
    return f"cupyx.{name}" if name.startswith("scipy") else name.replace("numpy", "cupy", 1)


def twin_of(function: Any) -> Any:
    """CuPy's version of a public function of SciPy, which takes no device arrays itself.

    Any other function is its own twin. If CuPy lacks it, this raises.
    """
    if type(function) is partial:
        return partial(twin_of(function.func), *function.args, **function.keywords)
    # Its ufuncs name no module, but they find CuPy's by themselves.
    module = ".".join(str(getattr(function, "__module__", "")).split(".")[:2])
    name = getattr(function, "__name__", "")
    if module.startswith("scipy.") and getattr(sys.modules.get(module), name, None) is function:
        return resolve_name(twin_name(f"{module}:{name}"))
    return function


class _CuPyLaunch(Launch):
    def __init__(self, cuda: Any) -> None:
        self.cuda = cuda
        self.start, self.end = cuda.Event(), cuda.Event(block=True)  # to sleep, and not spin

    def wait(self) -> float:
        self.end.synchronize()
        return self.cuda.get_elapsed_time(self.start, self.end) / 1000


class CuPy(Library):
    name = "cupy"
    has_arrays = True

    def __init__(self) -> None:
        self._thread = threading.local()

    def probe(self) -> str:
        import cupy

        # Running a kernel also finds a missing compiler library, which importing does not.
        cupy.asnumpy(cupy.asarray([1.0]) + 1)
        model = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
        return model.decode() if isinstance(model, bytes) else model

    @contextmanager
    def stream(self) -> Iterator[None]:
        import cupy

        if not hasattr(self._thread, "stream"):
            # Blocking streams run beside each other, but wait for the default stream, on which
            # plain tasks may still be writing our inputs.
            self._thread.stream = cupy.cuda.Stream(non_blocking=False)
        with self._thread.stream as stream:
            try:
                yield
            finally:  # after an error too, or its arrays would be reused while kernels read them
                stream.synchronize()

    def kernel_stream(self) -> Any:
        import cupy

        return cupy.cuda.Stream(non_blocking=False)

    def synchronize(self) -> None:
        self.imported().cuda.get_current_stream().synchronize()

    @contextmanager
    def launching(self, stream: Any) -> Iterator[Launch]:
        with stream:
            launch = _CuPyLaunch(self.imported().cuda)
            launch.start.record(stream)
            try:
                yield launch
            except BaseException:
                stream.synchronize()
                raise
            launch.end.record(stream)

    def can_upload(self, value: Any) -> bool:
        return is_numeric(value)

    def to_device(self, value: Any) -> Any:
        import cupy

        # CuPy stages the copy in its own pool of pinned buffers.
        return cupy.asarray(native(value)) if is_numeric(value) else value

    def to_host(self, value: Any, *, pinned: bool = False) -> Any:
        if not self.on_device(value):
            return value
        if pinned and self._is_array(value):
            import cupyx

            return value.get(out=cupyx.empty_pinned(value.shape, value.dtype))
        host = value.get()
        # CuPy's reductions give 0-d arrays where NumPy's give scalars.
        return host[()] if getattr(host, "ndim", None) == 0 else host

    def on_device(self, value: Any) -> bool:
        is_sparse = str(type(value).__module__).startswith("cupyx.scipy.sparse")
        return self._is_array(value) or (is_sparse and hasattr(value, "get"))

    def nbytes(self, value: Any) -> int:
        return getattr(value, "nbytes", 0)  # a sparse matrix has none

    def can_keep(self, value: Any) -> bool:
        return self._is_array(value)

    def flat_view(self, array: Any, length: int) -> Any:
        from cupy.lib.stride_tricks import as_strided

        return as_strided(array, (length,), (array.itemsize,))

    def free(self) -> None:
        self.imported().get_default_memory_pool().free_all_blocks()

    def available_bytes(self) -> int:
        import cupy

        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes() + rmm_pool_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def watch_peak(self, report: Callable[[int], None]) -> AbstractContextManager[Any]:
        return _hook_class(self.imported().cuda.MemoryHook)(report)

    def _is_array(self, value: Any) -> bool:
        return isinstance(value, getattr(self.imported(), "ndarray", ()))


@cache
def _hook_class(base: Any) -> Any:
    class PeakHook(base):
        """Follows one thread's allocations from CuPy's pool. RMM's allocator calls no hook."""

        name = "dask-hybrid"

        def __init__(self, report: Callable[[int], None]) -> None:
            self.report = report
            self.used = 0

        def malloc_postprocess(self, **details: Any) -> None:
            self.used += details["mem_size"]
            self.report(self.used)

        def free_postprocess(self, **details: Any) -> None:
            self.used -= details["mem_size"]

    return PeakHook
