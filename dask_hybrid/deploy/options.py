"""Reading what was given for a pool, so that a mistake is named as the user wrote it."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from dask.utils import parse_bytes

# What dask-cuda's worker takes beyond Dask's. A login node need not have dask-cuda to know them.
CUDA_OPTIONS = frozenset(
    {
        "cudf_spill_stats",
        "device_memory_limit",
        "enable_cudf_spill",
        "enable_infiniband",
        "enable_nvlink",
        "enable_rdmacm",
        "enable_tcp_over_ucx",
        "pre_import",
        "rmm_allocator_external_lib_list",
        "rmm_async",
        "rmm_log_directory",
        "rmm_managed_memory",
        "rmm_maximum_pool_size",
        "rmm_pool_size",
        "rmm_release_threshold",
        "rmm_track_allocations",
    }
)


class PoolOptions:
    """A pool's options. Taking one removes it, which leaves those that pass through in `rest`."""

    def __init__(self, source: str, given: int | Mapping[str, Any] | None) -> None:
        self.source = source  # "gpu", or "hybrid.cluster.gpu"
        self.given = given
        values = given if isinstance(given, Mapping) else {"n_workers": given}
        self.rest = {str(k).replace("-", "_"): v for k, v in values.items() if v is not None}
        self._asked: set[str] = set()

    def take(self, *spellings: str) -> Any:
        self._asked.add(spellings[0])
        present = [name for name in spellings if name in self.rest]
        if len(present) > 1:
            raise ValueError(f"{self.source} has both {' and '.join(present)}; give only one.")
        return self.rest.pop(present[0]) if present else None

    def whole(self, *spellings: str, low: int = 0) -> int | None:
        value = self.take(*spellings)
        return None if value is None else whole(f"{self.source}.{spellings[0]}", value, low)

    def size(self, *spellings: str) -> int | None:
        value = self.take(*spellings)
        return None if value in (None, "auto") else size(f"{self.source}.{spellings[0]}", value)

    def allow(self, names: Collection[str], hint: str = "") -> None:
        """Raise unless all that is left is among `names`."""
        for name in self.rest:
            if name not in names:
                near = difflib.get_close_matches(name, {*names, *self._asked}, n=1)
                advice = f" Did you mean {near[0]}?" if near else ""
                raise ValueError(f"{self.source}.{name} is not an option.{advice}{hint}")


def whole(name: str, value: Any, low: int = 0) -> int:
    try:
        if not isinstance(value, bool) and float(value).is_integer() and float(value) >= low:
            return int(float(value))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} is {value!r}; it must be a whole number from {low}.")


def size(name: str, value: Any) -> int:
    """Bytes. Dask would read "GB" as one of them, and 0.5 as none."""
    try:
        nbytes = parse_bytes(str(value))
        if any(map(str.isdigit, str(value))) and (nbytes >= 2**20 or str(value) == "0"):
            return nbytes
    except (ValueError, OverflowError):
        pass
    raise ValueError(f'{name} is {value!r}; it must be a size such as "16 GB".')


def keywords(*classes: type) -> set[str]:
    """The names of the arguments that those classes' constructors take."""
    return {
        name
        for cls in classes
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
