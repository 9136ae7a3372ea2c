"""The size and the outward form of the values that flow between steps."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

_BREADTH, _DEPTH = 32, 6


def size_of(value: Any) -> float:
    """The bytes of data in `value`, estimated from a part of each long container."""
    try:
        return _size(value, _DEPTH)
    except Exception:  # the user's own containers and properties
        return 0.0


def _size(value: Any, depth: int) -> float:
    if isinstance(value, str | bytes | bytearray):
        return max(len(value), 1)
    if value is None or isinstance(value, int | float | complex):
        return 8
    if _is_table(value):
        rows = value.iloc[:: max(1, len(value) // 256)]
        return float(np.sum(rows.memory_usage(deep=True))) * len(value) / max(len(rows), 1)
    if _is_picture(value):
        depth_in_bytes = {"I": 4, "F": 4, "I;16": 2}.get(value.mode, 1)
        return value.width * value.height * len(value.getbands()) * depth_in_bytes
    if isinstance(value, np.ndarray) and value.dtype.hasobject and not value.dtype.names:
        value = list(value.flat)
    elif isinstance(nbytes := getattr(value, "nbytes", None), int | np.integer):
        return int(nbytes)
    parts = _parts(value)
    if parts is None or not depth:
        return sys.getsizeof(value)
    some = parts[:: max(1, len(parts) // _BREADTH)]
    return sum(_size(part, depth - 1) for part in some) * len(parts) / max(len(some), 1)


def form_of(value: Any, depth: int = _DEPTH) -> tuple[Hashable, Hashable, Hashable]:
    """The type, the shape and the dtype of `value`, and of what it holds.

    The length of a list, a string or a table is data, not form: a filter changes it.
    """
    kind = type(value).__name__
    if _is_table(value):
        if hasattr(value, "columns"):
            return kind, tuple(value.columns), tuple(map(str, value.dtypes))
        return kind, value.name, str(value.dtype)
    if _is_picture(value):
        return "Image", value.size, value.mode
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return kind, tuple(value.shape), str(value.dtype)
    parts = _parts(value)
    if not parts or not depth:
        return kind, None, None
    if isinstance(value, list | set | frozenset):
        parts = parts[:1]
    elif isinstance(value, dict):
        if len(value) > _BREADTH:
            return kind, None, None
        parts = [value[key] for key in sorted(value, key=str)]
    types, shapes, dtypes = zip(*(form_of(part, depth - 1) for part in parts), strict=True)
    return (kind, *types), shapes, dtypes


def flaws_in(value: Any, depth: int = _DEPTH) -> tuple[int, int]:
    """How many NaNs and how many infinities `value` holds."""
    if isinstance(value, float):
        return math.isnan(value), math.isinf(value)
    if _is_table(value):
        columns = [c for _, c in value.items()] if hasattr(value, "columns") else [value]
        infinite = (np.isinf(c.dropna().to_numpy(float)) for c in columns if c.dtype.kind == "f")
        return sum(int(c.isna().sum()) for c in columns), sum(int(i.sum()) for i in infinite)
    if hasattr(value, "isnan") and hasattr(value, "isinf"):  # a tensor
        return int(value.isnan().sum()), int(value.isinf().sum())
    if isinstance(value, complex) or (_is_picture(value) and value.mode == "F"):
        value = np.asarray(value)
    if getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c"):
        value = value.data if hasattr(value, "nnz") else value
        counts = [int(np.ma.filled(test(value).sum(), 0)) for test in (np.isnan, np.isinf)]
        return counts[0], counts[1]
    found = [flaws_in(part, depth - 1) for part in (_parts(value) if depth else None) or ()]
    return sum(nan for nan, _ in found), sum(infinite for _, infinite in found)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, dict):  # any other mapping may read its values from storage
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Iterator) or callable(value) or not hasattr(value, "__dict__"):
        return None
    return list(vars(value).values())


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "memory_usage")


def _is_picture(value: Any) -> bool:
    return hasattr(type(value), "getbands")
