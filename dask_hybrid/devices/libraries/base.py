"""What the product needs from an array library."""

from __future__ import annotations

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np


class Library:
    """An array library. This base class is ``arrays=None``, which moves nothing.

    Conversions take one object, and return it as it is unless it is theirs to convert. Only
    `probe`, `stream`, `to_device` and `for_cpu` may import the library.
    """

    name: str | None = None
    converts_on_cpu = False  # whether a CPU body also gets this library's arrays
    keeps_kind = False  # whether device arguments make for a device result

    def probe(self) -> str:
        """The GPU's model, or any exception if this library cannot use one."""
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        model = ctypes.create_string_buffer(256)
        if code := driver.cuInit(0) or driver.cuDeviceGetName(model, len(model), 0):
            raise RuntimeError(f"the CUDA driver answered with error {code}")
        return model.value.decode()

    def stream(self) -> AbstractContextManager[None]:
        """Queues work on this thread's own stream, and waits for it on leaving."""
        return nullcontext()

    def to_device(self, value: Any) -> Any:
        return value

    def for_cpu(self, value: Any) -> Any:
        """A host value in the form that a CPU body expects."""
        return value

    def to_host(self, value: Any) -> Any:
        return value

    def on_device(self, value: Any) -> bool:
        return False

    def free(self) -> None:
        """Give cached device memory back."""

    def is_active(self) -> bool:
        """Whether this process may hold device data of the library, which is imported."""
        return True

    def imported(self) -> Any:
        """The library's module if something has imported it, else None."""
        return sys.modules.get(self.name or "")


def is_numeric(value: Any) -> bool:
    """Whether `value` is a plain NumPy array of a type that GPUs have."""
    return type(value) in (np.ndarray, np.memmap) and value.dtype.char in "?bhilqBHILQefdFD"


def native(array: np.ndarray) -> np.ndarray:
    """`array` in this machine's byte order, which netCDF and FITS files often are not."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
