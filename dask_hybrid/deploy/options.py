"""Reads the options that the user gave for a pool. An error names one as the user wrote it."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from dask.utils import parse_bytes

from dask_hybrid.core.config import whole_number

RMM_USERS = "rmm_allocator_external_lib_list"
# What dask-cuda's worker takes beyond Dask's. A login node need not have dask-cuda to know them.
CUDA_SWITCHES = frozenset(
    {
        "enable_cudf_spill",
        "enable_infiniband",
        "enable_nvlink",
        "enable_rdmacm",
        "enable_tcp_over_ucx",
        "rmm_async",
        "rmm_managed_memory",
        "rmm_track_allocations",
    }
)
CUDA_OPTIONS = CUDA_SWITCHES | {
    "cudf_spill_stats",
    "device_memory_limit",
    "pre_import",
    RMM_USERS,
    "rmm_log_directory",
    "rmm_maximum_pool_size",
    "rmm_pool_size",
    "rmm_release_threshold",
}


class PoolOptions:
    """A pool's options. Those that nobody pops are `remaining`, and pass through to Dask."""

    def __init__(self, source: str, given: int | Mapping[str, Any] | None) -> None:
        self.source = source  # "gpu", or "hybrid.cluster.gpu"
        self.given = given
        values = given if isinstance(given, Mapping) else {"n_workers": given}
        self.remaining = {str(k).replace("-", "_"): v for k, v in values.items() if v is not None}
        self._known: set[str] = set()
        if (libraries := self.remaining.get(RMM_USERS)) is not None:
            self.remaining[RMM_USERS] = _rmm_users(f"{source}.{RMM_USERS}", libraries)

    def pop(self, *spellings: str) -> Any:
        """Remove and return the option that has one of those names. None if it is not given."""
        self._known.add(spellings[0])
        present = [name for name in spellings if name in self.remaining]
        if len(present) > 1:
            raise ValueError(f"{self.source} has both {' and '.join(present)}; give only one.")
        return self.remaining.pop(present[0]) if present else None

    def pop_number(self, *spellings: str, minimum: int = 0) -> int | None:
        value = self.pop(*spellings)
        return (
            None if value is None else whole_number(value, f"{self.source}.{spellings[0]}", minimum)
        )

    def pop_size(self, *spellings: str) -> int | None:
        value = self.pop(*spellings)
        return (
            None if value in (None, "auto") else parse_size(f"{self.source}.{spellings[0]}", value)
        )

    def reject_unknown(self, names: Collection[str], hint: str = "") -> None:
        """Raise unless every remaining option is among `names`."""
        for name in self.remaining:
            if name not in names:
                near = difflib.get_close_matches(name, {*names, *self._known}, n=1)
                advice = f" Did you mean {near[0]}?" if near else ""
                raise ValueError(f"{self.source}.{name} is not an option.{advice}{hint}")


def _rmm_users(name: str, value: Any) -> list[str]:
    """dask-cuda's cluster and command split a string. Its worker would go through the letters."""
    names = value.split(",") if isinstance(value, str) else value
    if isinstance(names, list | tuple):
        names = [str(each).strip() for each in names]
        if set(names) <= {"cupy", "torch"}:
            return names
    raise ValueError(f'{name} is {value!r}; it must be "cupy", "torch" or "cupy,torch".')


def parse_size(name: str, value: Any) -> int:
    """Bytes. Dask would read "GB" as one of them, and 0.5 as none."""
    try:
        nbytes = parse_bytes(str(value))
        if any(map(str.isdigit, str(value))) and (nbytes >= 2**20 or str(value) == "0"):
            return nbytes
    except (ValueError, OverflowError):
        pass
    raise ValueError(f'{name} is {value!r}; it must be a size such as "16 GB".')


def argument_names(*classes: type) -> set[str]:
    """The names of the arguments that those classes' constructors take."""
    return {
        name
        for cls in classes
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
