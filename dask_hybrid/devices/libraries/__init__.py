"""The array libraries that a hybrid function can use, each a small adapter."""

from __future__ import annotations

import re
from typing import Any

from dask_hybrid.devices.libraries.base import Library
from dask_hybrid.devices.libraries.cudf import CuDF
from dask_hybrid.devices.libraries.cupy import CuPy
from dask_hybrid.devices.libraries.torch import Torch

LIBRARIES: dict[str | None, Library] = {
    library.name: library for library in (CuPy(), Torch(), CuDF(), Library())
}
# CUDA's own libraries give only the name of a status; RMM raises a plain MemoryError.
_CUDA = re.compile(
    r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CUDA (error: )?out of memory"
    r"|CU[A-Z_]+_ALLOC(ATION)?_FAILED"
)
_RMM = re.compile(f"bad_alloc|out_of_memory|{_CUDA.pattern}")


def imported() -> list[Library]:
    """The libraries whose objects can exist in this process."""
    return [library for library in LIBRARIES.values() if library.imported()]


def on_device(value: Any) -> bool:
    return any(library.on_device(value) for library in imported())


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or its cause, says that the GPU's memory ran out."""
    if error is None:
        return False
    if type(error).__name__ == "OutOfMemoryError":  # CuPy's and PyTorch's
        return True
    signs = _RMM if isinstance(error, MemoryError) else _CUDA
    return bool(signs.search(str(error))) or is_out_of_memory(error.__cause__)
