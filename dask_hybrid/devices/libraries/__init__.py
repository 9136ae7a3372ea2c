"""The array libraries that a hybrid function can use, each a small adapter."""

from __future__ import annotations

from typing import Any

from dask_hybrid.devices.libraries.base import Library
from dask_hybrid.devices.libraries.cudf import CuDF
from dask_hybrid.devices.libraries.cupy import CuPy
from dask_hybrid.devices.libraries.torch import Torch

LIBRARIES: dict[str | None, Library] = {
    library.name: library for library in (CuPy(), Torch(), CuDF(), Library())
}


def imported() -> list[Library]:
    """The libraries whose objects can exist in this process."""
    return [library for library in LIBRARIES.values() if library.imported()]


def on_device(value: Any) -> bool:
    return any(library.on_device(value) for library in imported())


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that the GPU's memory ran out, whichever library raised it."""
    if type(error).__name__ == "OutOfMemoryError":  # CuPy's and PyTorch's
        return True
    # RMM raises a plain MemoryError; CUDA's own libraries give only a status name.
    signs = ("out of memory", "out_of_memory", "alloc_failed", "cudaerrormemoryallocation")
    text = str(error).lower()
    if isinstance(error, MemoryError):
        signs += ("bad_alloc",)  # type: ignore[assignment]
    elif not (isinstance(error, RuntimeError) and "cu" in text):
        return False
    return any(sign in text for sign in signs)
