"""The array libraries that a hybrid function can use, each behind a small adapter."""

from __future__ import annotations

import ctypes
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)


class Library:
    """An array library. This base class is ``arrays=None``, which moves nothing.

    Conversions take one object, return it as it is unless it is theirs to convert, and have ended
    when they return. Only `probe`, `streaming`, `to_device`, `for_cpu` and `pinned` may import the
    library.
    """

    name: str | None = None
    converts_on_cpu = False  # whether a CPU body also gets this library's arrays
    keeps_kind = False  # whether device arguments make for a device result
    has_arrays = False  # whether its device objects are arrays, which can stay between tasks

    def probe(self) -> str:
        """The GPU's model, or any exception if this library cannot use one."""
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        model = ctypes.create_string_buffer(256)
        if code := driver.cuInit(0) or driver.cuDeviceGetName(model, len(model), 0):
            raise RuntimeError(f"the CUDA driver answered with error {code}")
        return model.value.decode()

    def imported(self) -> Any:
        """The library's module if something has imported it, else None."""
        return sys.modules.get(self.name or "")

    def is_active(self) -> bool:
        """Whether this process may hold device data of the library, which is imported."""
        return True

    def like_the_host(self) -> AbstractContextManager[Any]:
        """A context in which it computes what its counterpart on the host would."""
        return nullcontext()

    # Ordering work

    def mark(self) -> Any:
        """A CUDA event after all that is queued on the current stream, or None if nothing is."""

    def seconds_between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000

    def wait(self) -> None:
        """Sleep until the current stream has done what is queued on it now."""
        if (event := self.mark()) is not None:
            event.synchronize()

    def synchronize(self) -> None:
        """Wait for every stream of the device."""

    def streaming(self, purpose: str) -> AbstractContextManager[Any]:
        """A context for work on finished arrays, which runs beside the kernels of bodies.

        All threads share one stream for each `purpose`, since a pool keeps each stream's freed
        blocks for that stream alone.
        """
        return nullcontext()

    def move(self, function: Callable[..., Any], *args: Any) -> Any:
        """The finished result of copying or joining finished arrays."""
        with self.streaming("moves"):
            try:
                return function(*args)
            finally:
                self.wait()

    # Moving values

    def can_upload(self, value: Any) -> bool:
        return self.has_arrays and is_numeric(value)

    def to_device(self, value: Any) -> Any:
        return value

    def for_cpu(self, value: Any) -> Any:
        """A host value in the form that a CPU body expects."""
        return value

    def to_host(self, value: Any, out: np.ndarray | None = None) -> Any:
        """`out`, if given, is `pinned` memory for a contiguous array."""
        return value

    def pinned(self, nbytes: int) -> np.ndarray:
        """Bytes on the host that the device can reach, from a pool that rounds to powers of two."""
        raise NotImplementedError

    def on_device(self, value: Any) -> bool:
        return False

    def nbytes(self, value: Any) -> int:
        return getattr(value, "nbytes", 0)  # a sparse matrix has none

    def duplicate(self, value: Any) -> Any:
        """A copy of any of the library's objects, with its type and its order in memory."""
        return value.copy()

    # Values that stay on the device

    def can_keep(self, value: Any) -> bool:
        """Whether `value` is a device object that `copy` can take, to be downloaded later."""
        return self.on_device(value)

    def copy(self, value: Any) -> Any:
        """A copy in C order, of the type that a download and an upload would give."""
        return value.copy()

    def is_contiguous(self, array: Any) -> bool:
        return not self.has_arrays or array.flags.c_contiguous

    def strides(self, array: Any) -> tuple[int, ...]:
        """In bytes."""
        return array.strides

    def flat_view(self, array: Any, length: int) -> Any:
        """The `length` elements that lie in memory from `array`'s first on."""
        return np.lib.stride_tricks.as_strided(array, (length,), (array.itemsize,))

    def index(self, array: Any, index: tuple[Any, ...]) -> Any:
        """NumPy's basic indexing."""
        return array[index]

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return np.concatenate(arrays, axis)

    def transpose(self, array: Any, axes: Sequence[int]) -> Any:
        return array.transpose(axes)

    # Memory

    def cached_bytes(self) -> int:
        """The device memory that its pool holds, and nothing uses."""
        return 0

    def free(self) -> None:
        """Give those bytes back."""

    def free_pinned(self) -> None:
        """Give back the `pinned` memory that nothing uses."""

    def available_bytes(self) -> int | None:
        """What this library could allocate now, or None if it cannot tell."""
        return None

    def watch_peak(self, report: Callable[[int], None]) -> AbstractContextManager[Any]:
        """Calls `report` with the bytes that the block has allocated, as far as it can tell."""
        return nullcontext()


class CuPy(Library):
    """``arrays="cupy"``: NumPy arrays become CuPy arrays."""

    name = "cupy"
    has_arrays = True

    def probe(self) -> str:
        import cupy

        # Running a kernel also finds a missing compiler library, which importing does not.
        cupy.asnumpy(cupy.asarray([1.0]) + 1)
        model = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
        return model.decode() if isinstance(model, bytes) else model

    def mark(self) -> Any:
        event = self.imported().cuda.Event(block=True)  # to sleep, and not spin
        event.record()
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        return self.imported().cuda.get_elapsed_time(start, end) / 1000

    def synchronize(self) -> None:
        self.imported().cuda.runtime.deviceSynchronize()

    def streaming(self, purpose: str) -> AbstractContextManager[Any]:
        import cupy

        return _stream(cupy.cuda.Stream, purpose, non_blocking=True)

    def to_device(self, value: Any) -> Any:
        import cupy

        if not is_numeric(value):
            return value
        # `asarray` would stage it in pinned memory, however much of that is taken.
        host = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        array = cupy.empty(host.shape, host.dtype)
        array.set(host)
        self.wait()
        return array

    def to_host(self, value: Any, out: np.ndarray | None = None) -> Any:
        if out is not None:
            return value.get(out=out.view(value.dtype).reshape(value.shape))
        if not self.on_device(value):
            return value
        host = value.get()
        # CuPy's reductions give 0-d arrays where NumPy's give scalars.
        return host[()] if getattr(host, "ndim", None) == 0 else host

    def pinned(self, nbytes: int) -> np.ndarray:
        import cupyx

        return cupyx.empty_pinned((nbytes,), np.uint8)

    def on_device(self, value: Any) -> bool:
        is_sparse = str(type(value).__module__).startswith("cupyx.scipy.sparse")
        return self.can_keep(value) or (is_sparse and hasattr(value, "get"))

    def duplicate(self, value: Any) -> Any:
        return value.copy(order="K") if self.can_keep(value) else value.copy()

    def can_keep(self, value: Any) -> bool:
        return isinstance(value, getattr(self.imported(), "ndarray", ()))

    def flat_view(self, array: Any, length: int) -> Any:
        return self.imported().lib.stride_tricks.as_strided(array, (length,), (array.itemsize,))

    def cached_bytes(self) -> int:
        return self.imported().get_default_memory_pool().free_bytes()

    def free(self) -> None:
        self.imported().get_default_memory_pool().free_all_blocks()

    def free_pinned(self) -> None:
        self.imported().get_default_pinned_memory_pool().free_all_blocks()

    def available_bytes(self) -> int:
        import cupy

        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes() + _rmm_pool_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def watch_peak(self, report: Callable[[int], None]) -> AbstractContextManager[Any]:
        class PeakHook(self.imported().cuda.MemoryHook):  # type: ignore[misc,name-defined]
            """Follows one thread's allocations from CuPy's pool. RMM's allocator calls no hook."""

            name, used = "dask-hybrid", 0

            def malloc_postprocess(self, **details: Any) -> None:
                self.used += details["mem_size"]
                report(self.used)

            def free_postprocess(self, **details: Any) -> None:
                self.used -= details["mem_size"]

        return PeakHook()


class Torch(Library):
    """``arrays="torch"``: both bodies get tensors on their own device."""

    name = "torch"
    converts_on_cpu = True
    has_arrays = True

    def probe(self) -> str:
        with suppress(PackageNotFoundError):
            if not self.imported() and version("torch").endswith("+cpu"):  # spares a slow import
                raise RuntimeError("this build of PyTorch has no CUDA")
        import torch

        if not torch.cuda.is_available():
            raise RuntimeError("torch.cuda.is_available() is false")
        return torch.cuda.get_device_name()

    def is_active(self) -> bool:
        # Another thread may be half way through importing it.
        return getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()

    def mark(self) -> Any:
        event = self.imported().cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def synchronize(self) -> None:
        self.imported().cuda.synchronize()

    def streaming(self, purpose: str) -> AbstractContextManager[Any]:
        import torch

        return torch.cuda.stream(_stream(torch.cuda.Stream, purpose))

    def can_upload(self, value: Any) -> bool:
        return is_numeric(value) or (self._is_tensor(value) and not value.is_cuda)

    def to_device(self, value: Any) -> Any:
        if is_numeric(value):
            return self.for_cpu(np.asarray(value, order="C")).to("cuda")
        return value.to("cuda") if self._is_tensor(value) else value

    def for_cpu(self, value: Any) -> Any:
        import torch

        if not is_numeric(value):
            return value
        # By name, as PyTorch knows only one of C's two names for a 64-bit integer.
        array = np.asarray(value, value.dtype.newbyteorder("=")).view(value.dtype.name)
        shareable = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
        return torch.from_numpy(array if shareable and array.flags.writeable else array.copy())

    def to_host(self, value: Any, out: np.ndarray | None = None) -> Any:
        if not self._is_tensor(value):
            return value
        tensor = value.detach()
        if not self._is_dense(tensor):
            return tensor.cpu()
        if out is not None:
            buffer = self.imported().from_numpy(out).view(tensor.dtype).view(tensor.shape)
            return buffer.copy_(tensor).numpy()
        array = tensor.cpu().to(self._numpy_dtype(tensor)).numpy(force=True)
        return array if array.ndim else array[()]

    def pinned(self, nbytes: int) -> np.ndarray:
        import torch

        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()

    def on_device(self, value: Any) -> bool:
        return self._is_tensor(value) and value.is_cuda

    def nbytes(self, value: Any) -> int:
        return 0 if self._is_tensor(value) and not self._is_dense(value) else value.nbytes

    def duplicate(self, value: Any) -> Any:
        return value.clone()

    def can_keep(self, value: Any) -> bool:
        return self.on_device(value) and self._is_dense(value)

    def copy(self, value: Any) -> Any:
        layout = self.imported().contiguous_format
        return value.detach().to(self._numpy_dtype(value), copy=True, memory_format=layout)

    def is_contiguous(self, array: Any) -> bool:
        return array.is_contiguous()

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(step * array.itemsize for step in array.stride())

    def flat_view(self, array: Any, length: int) -> Any:
        return array.as_strided((length,), (1,))

    def index(self, array: Any, index: tuple[Any, ...]) -> Any:
        if not all(isinstance(part, slice) for part in index):
            return array[index]
        # Tensors have no negative strides, which Dask's reflected boundaries ask for.
        spans = [range(*part.indices(size)) for part, size in zip(index, array.shape, strict=False)]
        forward = [span if span.step > 0 else span[::-1] for span in spans]
        selected = array[tuple(slice(s.start, s.stop, s.step) if s else slice(0) for s in forward)]
        reversed_axes = [axis for axis, span in enumerate(spans) if span.step < 0]
        return self.move(selected.flip, reversed_axes) if reversed_axes else selected

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return self.imported().cat(list(arrays), axis)

    def transpose(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(tuple(axes))

    def cached_bytes(self) -> int:
        return self._statistic("memory_reserved") - self._statistic("memory_allocated")

    def free(self) -> None:
        self.imported().cuda.empty_cache()

    def free_pinned(self) -> None:
        getattr(self.imported()._C, "_host_emptyCache", bool)()  # the oldest releases lack it

    def available_bytes(self) -> int:
        import torch

        return torch.cuda.mem_get_info()[0] + self.cached_bytes() + _rmm_pool_bytes()

    @contextmanager
    def watch_peak(self, report: Callable[[int], None]) -> Iterator[None]:
        # Resetting the peak would spoil the user's own statistics, so only a new high is seen.
        used, highest = self._statistic("memory_allocated"), self._statistic("max_memory_allocated")
        yield
        if (new_highest := self._statistic("max_memory_allocated")) > highest:
            report(new_highest - used)

    def _statistic(self, name: str) -> int:
        try:
            return getattr(self.imported().cuda, name)()
        except RuntimeError:  # RMM's allocator keeps none
            return 0

    def _is_tensor(self, value: Any) -> bool:
        return isinstance(value, getattr(self.imported(), "Tensor", ()))

    def _is_dense(self, tensor: Any) -> bool:
        return tensor.layout == self.imported().strided and not tensor.is_quantized

    def _numpy_dtype(self, tensor: Any) -> Any:
        """NumPy has no bfloat16, float8 or complex32. The wider types hold them exactly."""
        torch = self.imported()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            return torch.float32
        return torch.complex64 if tensor.dtype == torch.complex32 else tensor.dtype


class CuDF(Library):
    """``arrays="cudf"``: pandas objects become cuDF objects."""

    name = "cudf"
    keeps_kind = True  # a collection of cuDF partitions must stay one

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bodies = 0
        self._users_mode = False

    def probe(self) -> str:
        # Importing cuDF would replace CuPy's allocator, also for those who never use cuDF.
        return CuPy().probe()

    @contextmanager
    def like_the_host(self) -> Iterator[None]:
        """Left to itself, cuDF drops NaN's rows from ``a != 1``, and reorders groups and joins."""
        import cudf

        option = "mode.pandas_compatible"  # one for the process, so the last body to end resets it
        with self._lock:
            if not self._bodies:
                self._users_mode = cudf.get_option(option)
            cudf.set_option(option, True)
            self._bodies += 1
        try:
            yield
        finally:
            with self._lock:
                self._bodies -= 1
                if not self._bodies:
                    cudf.set_option(option, self._users_mode)

    def mark(self) -> None:
        self.synchronize()  # cuDF's Python interface takes no stream

    def synchronize(self) -> None:
        import cupy  # cuDF requires it

        cupy.cuda.runtime.deviceSynchronize()

    def can_upload(self, value: Any) -> bool:
        return is_instance(value, "pandas", "DataFrame", "Series", "Index")

    def to_device(self, value: Any) -> Any:
        import cudf

        return cudf.from_pandas(value) if self.can_upload(value) else value

    def to_host(self, value: Any, out: np.ndarray | None = None) -> Any:
        return value.to_pandas() if self.on_device(value) else value

    def on_device(self, value: Any) -> bool:
        return is_instance(value, "cudf", "DataFrame", "Series", "Index", "MultiIndex")

    def nbytes(self, value: Any) -> int:
        usage = value.memory_usage()
        return int(usage.sum() if hasattr(usage, "sum") else usage)

    def available_bytes(self) -> int:
        return CuPy().available_bytes()


class Emulated(Library):
    """The arrays of an emulated GPU, whatever library a body uses.

    NumPy arrays stand for device arrays. A transfer takes the time that a link would, and copies
    nothing, since the host's memory is no faster than the link that it emulates.
    """

    has_arrays = True

    def __init__(self, bandwidth: float, capacity: int) -> None:
        self._bandwidth = bandwidth
        self._capacity = capacity
        self._upward, self._downward = threading.Lock(), threading.Lock()

    def to_device(self, value: Any) -> Any:
        with self._upward:
            time.sleep(value.nbytes / self._bandwidth)
        return np.asarray(value)

    def to_host(self, value: Any, out: np.ndarray | None = None) -> Any:
        with self._downward:
            time.sleep(value.nbytes / self._bandwidth)
        return value

    def can_keep(self, value: Any) -> bool:
        return is_numeric(value) and value.ndim > 0  # NumPy's own stay arrays

    def available_bytes(self) -> int:
        return self._capacity


LIBRARIES: dict[str | None, Library] = {
    library.name: library for library in (CuPy(), Torch(), CuDF(), Library())
}


def imported() -> list[Library]:
    """The libraries whose objects can exist in this process."""
    return [library for library in LIBRARIES.values() if library.imported()]


def active() -> list[Library]:
    """Those that may have used the device."""
    return [library for library in imported() if library.is_active()]


def free_cached_blocks(beyond: float = -1) -> None:
    """Have each library's memory pool give its unused blocks back, if it has `beyond` bytes."""
    for library in imported():
        try:
            if library.is_active() and library.cached_bytes() > beyond:
                library.free()
        except Exception as error:  # it may be one that cannot use this GPU
            logger.debug("%s could not free its memory: %s", library.name, error)


def is_numeric(value: Any) -> bool:
    """Whether `value` is a plain NumPy array of a type that GPUs have."""
    return type(value) in (np.ndarray, np.memmap) and value.dtype.char in "?bhilqBHILQefdFD"


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing anything."""
    found = sys.modules.get(module)
    return found is not None and isinstance(value, tuple(getattr(found, c, ()) for c in classes))


@cache
def _stream(make: Callable[..., Any], purpose: str, **options: Any) -> Any:
    return make(**options)


def _rmm_pool_bytes() -> int:
    """The size of RMM's pool, which the driver counts as used although it may all be free."""
    if (rmm := sys.modules.get("rmm")) is None:
        return 0
    resource = rmm.mr.get_current_device_resource()
    while not hasattr(resource, "pool_size") and hasattr(resource, "get_upstream"):
        resource = resource.get_upstream()  # dask-cuda wraps the pool to log or track it
    return resource.pool_size() if hasattr(resource, "pool_size") else 0
