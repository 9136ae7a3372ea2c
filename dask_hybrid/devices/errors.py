"""Telling CUDA's errors apart. Its libraries share no exception types, so their text decides."""

from __future__ import annotations

import re

_CUDA_MEMORY = (
    r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CUDA (error: )?out of memory"
    r"|CU[A-Z_]+_ALLOC(ATION)?_FAILED"
    r"|bad_alloc: out_of_memory"  # RMM's, which PyTorch passes on as a RuntimeError
)
_RMM_MEMORY = f"bad_alloc|out_of_memory|{_CUDA_MEMORY}"  # elsewhere it is a plain MemoryError

# The errors after which CUDA fails every call in the process, in the runtime's, the driver's and
# PyTorch's spelling.
_STICKY = re.compile(
    r"(cudaError|CUDA_ERROR_)(Illegal_?(Address|Instruction)|Misaligned_?Address|Assert"
    r"|Launch_?(Fail|Timeout)|Hardware_?Stack|Invalid_?(Pc|Address_?Space)|ECC_?Uncorrectable)"
    r"|CUDA error: (an illegal|misaligned address|device-side assert|unspecified launch failure"
    r"|the launch timed out|uncorrectable ECC)",
    re.IGNORECASE,
)


class MoveToCPU(BaseException):
    """Ends a task so that it runs again on a CPU worker. No ``except Exception`` catches it."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or its cause, says that the GPU's memory ran out."""
    if error is None:
        return False
    if type(error).__name__ == "OutOfMemoryError":  # CuPy's and PyTorch's
        return True
    pattern = _RMM_MEMORY if isinstance(error, MemoryError) else _CUDA_MEMORY
    return bool(re.search(pattern, str(error))) or is_out_of_memory(error.__cause__)


def is_fatal(error: BaseException | None) -> bool:
    """Whether `error`, or its cause, is of a kind that leaves the GPU unusable in this process."""
    return error is not None and (bool(_STICKY.search(str(error))) or is_fatal(error.__cause__))
