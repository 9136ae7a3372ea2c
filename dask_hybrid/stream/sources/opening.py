"""Choosing the kind of source for what the user passed. `Stream` calls it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask
from dask.bag.core import Bag

from dask_hybrid.optimizer.pipeline.ops import name_of_collection
from dask_hybrid.stream.options import StreamOptions
from dask_hybrid.stream.sources import collections
from dask_hybrid.stream.sources.aligned import aligned_source, is_xarray
from dask_hybrid.stream.sources.source import Source


def open_source(data: Any, options: StreamOptions) -> Source:
    is_nested = isinstance(data, tuple | Mapping)
    if is_nested or is_xarray(data) or _is_in_memory_array(data):
        return aligned_source(data, options.dim, options.window, options.stride)
    if options.dim is not None or options.window:
        raise TypeError(
            f"dim= and window= need named dimensions, which a {type(data).__name__} lacks. Wrap "
            "it in an xarray.DataArray."
        )
    if isinstance(data, Bag):
        return replace(collections.bag_source(data), name=name_of_collection(data))
    if collections.is_array(data) or collections.is_frame(data):
        collections.check_has_rows(data)
        is_array = collections.is_array(data)
        source = collections.array_source(data) if is_array else collections.frame_source(data)
        return replace(source, name=name_of_collection(data))
    if getattr(type(data), "__getitem__", None) in (list.__getitem__, range.__getitem__):
        if data and dask.is_dask_collection(data[0]):
            raise TypeError(
                "A list is a list of samples, and this one holds Dask collections. Pass a tuple "
                "to pair their rows, dh.mix(...) to draw from each, or dask.bag.from_delayed(...)."
            )
        return collections.list_source(data)
    if _is_map_style(data):
        return collections.dataset_source(data)
    raise TypeError(
        "dh.stream takes a Dask bag, array or dataframe, an xarray object, a tuple or a dict of "
        f"those, a list, or a Dataset with __len__ and __getitem__; not a {type(data).__name__}. "
        "Make a bag of it, with dask.bag.from_sequence, from_delayed or read_text."
    )


def _is_in_memory_array(data: Any) -> bool:
    """Or a table, a tensor, or an array in a file, such as zarr's."""
    is_array = hasattr(data, "shape") and (hasattr(data, "__array__") or hasattr(data, "nnz"))
    return is_array and not dask.is_dask_collection(data)


def _is_map_style(data: Any) -> bool:
    if isinstance(data, str | bytes) or dask.is_dask_collection(data):
        return False
    is_iterable_style = any(base.__name__ == "IterableDataset" for base in type(data).__mro__)
    has_lookup = hasattr(data, "__getitem__") or hasattr(data, "__getitems__")
    return hasattr(data, "__len__") and has_lookup and not is_iterable_style
