"""The chunks that one slice of a zarr array reads."""

from __future__ import annotations

import itertools
from typing import Any

_MOST_CHUNKS = 4096
# xarray's lazy wrappers that map each element to itself.
_ELEMENTWISE = {
    "BooleanTypeArray",
    "CopyOnWriteArray",
    "ImplicitToExplicitIndexingAdapter",
    "LazilyIndexedArray",
    "MemoryCachedArray",
    "NativeEndiannessArray",
    "_ElementwiseFunctionArray",
}


def zarr_behind(value: Any) -> Any:
    """The zarr array of which `value` is an element-by-element view, or None."""
    while type(value).__module__.startswith("xarray."):
        name = type(value).__name__
        if name == "ZarrArrayWrapper":
            value = value.get_array()
        elif name not in _ELEMENTWISE or (name == "LazilyIndexedArray" and not _is_whole(value)):
            return None
        else:
            value = value.array
    is_zarr = (type(value).__module__, type(value).__name__) == ("zarr.core.array", "Array")
    return value if is_zarr else None


def keys(array: Any, index: Any) -> list[str] | None:
    """The keys, within the array's folder, that `index` reads. None if that is not plain."""
    index = index if isinstance(index, tuple) else (index,)
    if len(index) != array.ndim or not all(isinstance(each, slice) for each in index):
        return None
    try:
        grid = array.shards or array.chunks
    except NotImplementedError:  # chunks of several sizes
        return None
    ranges = []
    for each, length, size in zip(index, array.shape, grid, strict=True):
        span = range(*each.indices(length))
        low, high = sorted((span[0], span[-1])) if span else (size, 0)
        ranges.append(range(low // size, high // size + 1))
    positions = list(itertools.islice(itertools.product(*ranges), _MOST_CHUNKS + 1))
    if len(positions) > _MOST_CHUNKS:
        return None
    return [array.metadata.encode_chunk_key(position) for position in positions]


def _is_whole(lazy: Any) -> bool:
    return all(isinstance(each, slice) and each == slice(None) for each in lazy.key.tuple)
