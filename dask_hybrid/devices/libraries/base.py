"""What the product needs from an array library."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np


class Launch:
    """What a body has queued on the device. In this base class, it has ended with the body."""

    def wait(self) -> float:
        """Wait for it; the seconds that the device spent on it."""
        return 0.0


class Library:
    """An array library. This base class is ``arrays=None``, which moves nothing.

    Conversions take one object, and return it as it is unless it is theirs to convert. Only
    `probe`, the streams, `to_device` and `for_cpu` may import the library.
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

    # Ordering work

    def stream(self) -> AbstractContextManager[None]:
        """Queues work on this thread's own stream, and waits for it on leaving."""
        return nullcontext()

    def kernel_stream(self) -> Any:
        """A stream for one of the GPU's slots, on which bodies run one after another."""
        return None

    def synchronize(self) -> None:
        """Wait for what has been queued on the current stream."""

    def launching(self, stream: Any) -> AbstractContextManager[Launch]:
        """Queues work on a `kernel_stream`, and leaves it running."""
        return nullcontext(Launch())

    # Moving values

    def can_upload(self, value: Any) -> bool:
        return False

    def to_device(self, value: Any) -> Any:
        return value

    def for_cpu(self, value: Any) -> Any:
        """A host value in the form that a CPU body expects."""
        return value

    def to_host(self, value: Any, *, pinned: bool = False) -> Any:
        return value

    def on_device(self, value: Any) -> bool:
        return False

    def nbytes(self, value: Any) -> int:
        return value.nbytes

    # Values that stay on the device

    def can_keep(self, value: Any) -> bool:
        """Whether `value` is a device object that `copy` can take, to be downloaded later."""
        return False

    def copy(self, value: Any) -> Any:
        """A compact copy on the device, of the type that a download and an upload would give."""
        return value.copy()

    def is_contiguous(self, array: Any) -> bool:
        return array.flags.c_contiguous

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

    def free(self) -> None:
        """Give cached device memory back."""

    def available_bytes(self) -> int | None:
        """What this library could allocate now, or None if it cannot tell."""
        return None

    def watch_peak(self, report: Callable[[int], None]) -> AbstractContextManager[Any]:
        """Calls `report` with the bytes that the block has allocated, as far as it can tell."""
        return nullcontext()


def is_numeric(value: Any) -> bool:
    """Whether `value` is a plain NumPy array of a type that GPUs have."""
    return type(value) in (np.ndarray, np.memmap) and value.dtype.char in "?bhilqBHILQefdFD"


def native(array: np.ndarray) -> np.ndarray:
    """`array` in this machine's byte order, which netCDF and FITS files often are not."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def rmm_pool_bytes() -> int:
    """The size of RMM's pool, which the driver counts as used although it may all be free."""
    if (rmm := sys.modules.get("rmm")) is None:
        return 0
    resource = rmm.mr.get_current_device_resource()
    while not hasattr(resource, "pool_size") and hasattr(resource, "get_upstream"):
        resource = resource.get_upstream()  # dask-cuda wraps the pool to log or track it
    return resource.pool_size() if hasattr(resource, "pool_size") else 0
