"""An array that Dask does not fuse again. It is apart because `dask.array` is slow to import."""

from __future__ import annotations

from typing import Any

from dask.array.core import Array

from dask_hybrid.optimizer.optimized_collections import UnlessFinished


class OptimizedArray(Array):
    __slots__ = ()

    @property
    def __dask_optimize__(self) -> UnlessFinished:  # type: ignore[override]
        return UnlessFinished(Array.__dask_optimize__)

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizedArray, super().__reduce__()[1]
