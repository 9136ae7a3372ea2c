"""The source for data whose parts belong together: tuples, dicts and xarray objects.

Each part is a *member*. A *tile* is the region that one task cuts out of every member's chunks, and
the member with the most data decides the tiles. A tile's last windows reach into the next tile's
chunks, which both then read, so tiles are made large enough for that to at most double the reading.
`open_source` calls this.
"""

from __future__ import annotations

import math
import sys
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from dask.bag.core import Bag
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core._compat import DataNode, Task, TaskRef
from dask_hybrid.stream.collation import Windows, as_array, leaves_of, map_leaves
from dask_hybrid.stream.sources.collections import (
    bag_source,
    check_has_rows,
    frame_sizes,
    held_sizes,
    is_array,
    is_frame,
    table_sizes,
)
from dask_hybrid.stream.sources.source import ArrayWork, Source, graph_of
from dask_hybrid.stream.stage import bytes_of

_ROWS = object()  # the name of the first dimension of what has no names
_IN_MEMORY_CHUNK = 4 << 20  # bytes
_CELL_BYTES = 8  # a guess, for choosing between members
_MOST_READS = 2
_LARGEST_SLICE = 64 << 20  # bytes of a tile that is cut along the first dimension only


@dataclass(frozen=True, eq=False)
class Member:
    """
    Attributes
    ----------
    data
        The user's collection, or the values themselves if `keys` is None.
    chunks
        For each dimension. None if the length of the first is unknown.
    keys
        Of the chunks, in an array of objects.
    graph
        A collection that has their tasks.
    """

    data: Any
    dims: tuple[Hashable, ...]
    chunks: tuple[Sequence[int], ...] | None
    nbytes: float
    keys: np.ndarray | None = None
    graph: Any = None

    @cached_property
    def borders(self) -> list[list[int]]:
        return [[0, *accumulate(chunks)] for chunks in self.chunks or ()]

    def length(self, dim: Hashable) -> int:
        return self.borders[self.dims.index(dim)][-1]


def is_xarray(value: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.Dataset | xarray.DataArray)


def aligned_source(
    data: Any, dim: Hashable | None, window: Mapping[Any, int] | None, stride: Mapping[Any, int]
) -> Source:
    """Samples are the steps along `dim`, or else windows, or else rows."""
    dims = list(window or [_ROWS if dim is None else dim])
    structure = _members_of(data, dims, has_windows=bool(window))
    members: list[Member] = list(leaves_of(structure))
    if not members:
        raise ValueError(f"dh.stream was given an empty {type(data).__name__}.")
    if any(member.chunks is None for member in members):
        return _source(structure, _partitionwise_tiles(structure, members), None, ())
    main_members = {name: _main_member(members, name) for name in dims}
    if window:
        largest = max(members, key=lambda member: member.nbytes)
        dims.sort(key=[*largest.dims, *dims].index)
    axes = {}
    for name in dims:
        main, size = main_members[name], window[name] if window else 1
        if window and size > main.length(name):
            raise ValueError(
                f"The window has {name}={size}, but the data only {main.length(name)}."
            )
        axes[name] = Axis(main.chunks[main.dims.index(name)], size, stride.get(name, size))  # type: ignore[index]
    nbytes = sum(member.nbytes for member in members)
    tiles = list(product(*tiles_along(list(axes.values()), int(min(nbytes, sys.maxsize)))))
    tasks = [_tile_task(structure, axes, tile, has_windows=bool(window)) for tile in tiles]
    sizes = [math.prod(map(len, tile)) for tile in tiles]
    geometry = [(axis.size, axis.stride) for axis in axes.values()]
    places = [[m.dims.index(name) if name in m.dims else None for name in dims] for m in members]
    source = _source(structure, tasks, sizes, (geometry, places, bool(window)), 2 ** len(axes))
    if all(hasattr(member.data, "strides") or is_array(member.data) for member in members):
        return replace(source, sample_bytes=math.ceil(nbytes / max(sum(sizes), 1)))
    return source


def _source(
    structure: Any,
    tasks: Sequence[Task],
    sizes: Sequence[int] | None,
    geometry: Any,
    rereads: int = 1,
) -> Source:
    members = list(leaves_of(structure))
    lazy = [member for member in members if member.keys is not None]
    name = f"tile-{uuid.uuid4().hex}"
    layer: dict[Any, Task] = {
        (name, n): Task((name, n), task.func, *task.args) for n, task in enumerate(tasks)
    }
    written = HighLevelGraph.from_collections(name, layer, [member.graph for member in lazy])
    layers = HighLevelGraph.from_collections(name, dict(written.cull(set(layer))))
    is_arrays = lazy and all(is_array(member.data) for member in lazy)
    partitions = [Delayed(key, layers, layer=name) for key in layer]
    graph = graph_of(partitions, [member.data for member in lazy], rereads=rereads)
    keys = [key for member in lazy for key in member.keys.flat if key in graph.numbers]
    in_memory = map_leaves(lambda member: member.data if member.keys is None else None, structure)
    return Source(
        "set of aligned data",
        graph,
        by_rows=True,
        sizes=sizes,
        needs_processes=any(isinstance(member.data, Bag) for member in members),
        identity=(keys, [in_memory, geometry]),
        arrays=ArrayWork(written, list(layer), written.layers.keys() - {name})
        if is_arrays
        else None,
    )


def _members_of(data: Any, dims: Sequence[Hashable], *, has_windows: bool) -> Any:
    """`data`, with a member in place of each collection, array or variable."""
    if is_xarray(data):
        return _xarray_members(data, dims)
    if isinstance(data, Mapping):
        return {key: _members_of(each, dims, has_windows=has_windows) for key, each in data.items()}
    if isinstance(data, tuple):
        return map_leaves(lambda each: _members_of(each, dims, has_windows=has_windows), data)
    if has_windows:
        raise TypeError(
            f"window= needs named dimensions, which a {type(data).__name__} lacks. Wrap it in an "
            "xarray.DataArray."
        )
    check_has_rows(data)
    if is_array(data):
        return _array_member(data, (dims[0], *[None] * (data.ndim - 1)))
    if is_frame(data):
        return _frame_member(data, dims[0])
    if isinstance(data, Bag):
        source = bag_source(data)
        chunks = None if source.why_no_length else (source.sizes or (),)
        # Its steps are likely to be the costly ones, so it counts as the largest.
        return Member(data, (dims[0],), chunks, math.inf, _key_array(data.__dask_keys__()), data)
    if hasattr(data, "dtype") and hasattr(data, "chunks"):  # in a file, as zarr's and HDF5's are
        from dask.array import from_array

        return _members_of(from_array(data), dims, has_windows=False)
    return _in_memory_member(data, dims[0])


def _xarray_members(data: Any, dims: Sequence[Hashable]) -> Any:
    if dims == [_ROWS]:
        raise ValueError(
            f"Say which dimension of the {type(data).__name__} has the samples, with dim=, or pass "
            f"window=. It has {', '.join(map(repr, data.dims)) or 'none'}."
        )

    def member(array: Any) -> Member:
        variable = array.variable.to_base_variable()  # An index would ignore `chunk`.
        if variable.chunks is None:
            variable = variable.chunk(_chunks_for(variable, dims))
        return _array_member(variable.data, variable.dims)

    if hasattr(data, "data_vars"):
        return {name: member(array) for name, array in data.data_vars.items()}
    return member(data)


def _chunks_for(variable: Any, dims: Sequence[Hashable]) -> dict[Hashable, int]:
    """For a variable that is in memory, or in a file whose own chunks must not be cut."""
    stored = variable.encoding.get("preferred_chunks", {})
    names = [name for name in variable.dims if name in dims]
    chunks = {name: stored[name] for name in names if isinstance(stored.get(name), int)}
    if names and variable.size:
        first, unit = names[0], chunks.get(names[0], 1)
        shape = {**variable.sizes, **chunks, first: unit}
        unit_bytes = math.prod(shape.values()) * variable.dtype.itemsize
        chunks[first] = unit * max(_IN_MEMORY_CHUNK // max(unit_bytes, 1), 1)
    return chunks


def _array_member(array: Any, dims: tuple[Hashable, ...]) -> Member:
    keys = np.empty(array.numblocks, object)
    for index in np.ndindex(*array.numblocks):
        keys[index] = (array.name, *index)
    chunks = None if np.isnan(array.size) else array.chunks
    return Member(array, dims, chunks, array.nbytes, keys, array)


def _frame_member(frame: Any, dim: Hashable) -> Member:
    # Not fused: each member would get its own copy of a random step that they share.
    simplified = frame.simplify()
    partitions = simplified.to_delayed(optimize_graph=False)
    graph = graph_of(partitions, [frame])
    sizes = frame_sizes(frame, len(partitions)) or held_sizes(graph) or table_sizes(graph)
    nbytes = sum(sizes or ()) * _CELL_BYTES * (len(frame.columns) if frame.ndim == 2 else 1)
    chunks = None if sizes is None else (sizes,)
    return Member(frame, (dim,), chunks, nbytes, _key_array(graph.keys), partitions[0])


def _in_memory_member(data: Any, dim: Hashable) -> Member:
    if isinstance(data, list | range):
        data = list(data)
    elif not hasattr(type(data), "iloc"):
        if not hasattr(data, "shape"):
            raise TypeError(
                "Each part of a tuple or a dict must be a Dask collection, an xarray object, an "
                f"array, a table or a list, not a {type(data).__name__}. Pass samples in a list."
            )
        data = data.tocsr() if hasattr(data, "nnz") else data
        data = as_array(data) if hasattr(data, "is_cuda") else data
    count, nbytes = len(data) if isinstance(data, list) else data.shape[0], bytes_of(data)
    step = max(_IN_MEMORY_CHUNK * count // max(nbytes, 1), 1)
    chunks = [min(step, count - start) for start in range(0, count, step)]
    return Member(data, (dim,), (chunks,), nbytes)


def _key_array(keys: Sequence[Any]) -> np.ndarray:
    return np.fromiter(keys, object, len(keys))


def _main_member(members: Sequence[Member], dim: Hashable) -> Member:
    """The one whose chunks along `dim` the tiles follow."""
    having = [member for member in members if dim in member.dims]
    if not having:
        names = dict.fromkeys(name for member in members for name in member.dims)
        raise ValueError(f"The data has no dimension {dim!r}, only {', '.join(map(repr, names))}.")
    lengths = [member.length(dim) for member in having]
    if len(set(lengths)) > 1:
        along = "" if dim is _ROWS else f" along {dim!r}"
        raise ValueError(f"The parts must be of one length{along}, but theirs are {lengths}.")
    return max(having, key=lambda member: (member.keys is not None, member.nbytes))


def _partitionwise_tiles(structure: Any, members: Sequence[Member]) -> list[Task]:
    """Where a length is unknown, partitions are paired as they are, and checked when read."""
    counts = {0 if member.keys is None else len(member.keys) for member in members}
    if len(counts) > 1:
        raise ValueError(
            "Parts whose lengths are unknown must all be Dask collections with the same "
            "partitions. Make the lengths known, with compute_chunk_sizes() or persist(), or "
            "take the parts from one collection."
        )
    return [
        _fill_task(structure, [_join_task(member.keys[n : n + 1], ()) for member in members])  # type: ignore[index]
        for n in range(counts.pop())
    ]


def _tile_task(
    structure: Any, axes: Mapping[Hashable, Axis], tile: Sequence[range], *, has_windows: bool
) -> Task:
    region = {name: axis.extent(w) for (name, axis), w in zip(axes.items(), tile, strict=True)}
    counts = tuple(map(len, tile))
    sizes = tuple(axis.size for axis in axes.values())
    strides = tuple(axis.stride for axis in axes.values())
    parts = []
    for member in leaves_of(structure):
        part = _region_task(member, region)
        places = tuple(member.dims.index(name) if name in member.dims else None for name in axes)
        if has_windows:
            part = Task(None, Windows, part, places, sizes, strides, counts)  # type: ignore[arg-type]
        elif places != (0,):
            part = Task(None, _rows_first, part, *places, *counts)  # type: ignore[arg-type]
        parts.append(part)
    return _fill_task(structure, parts)


def _region_task(member: Member, region: Mapping[Hashable, slice]) -> Any:
    if member.keys is None:
        rows = getattr(member.data, "iloc", member.data)
        return DataNode(None, rows[region[member.dims[0]]])  # type: ignore[arg-type]
    chunk_ranges: list[Any] = []
    offsets = []
    for name, borders in zip(member.dims, member.borders, strict=True):
        extent = region.get(name, slice(0, borders[-1]))
        first = min(bisect_right(borders, extent.start), len(borders) - 1) - 1
        stop = max(bisect_left(borders, extent.stop), first + 1)
        chunk_ranges.append(slice(first, stop))
        offsets.append([(extent.start - at, extent.stop - at) for at in borders[first:stop]])
    return _join_task(member.keys[(*chunk_ranges, ...)], offsets)


def _join_task(keys: np.ndarray, offsets: Sequence[Sequence[tuple[int, int]]]) -> Task:
    """Joins the chunks with these `keys`, each cut to its `offsets` along each dimension."""
    slices = [[slice(max(start, 0), stop) for start, stop in each] for each in offsets]
    cuts = tuple(product(*slices)) if offsets else ((),) * keys.size
    return Task(None, _join, keys.shape, cuts, *map(TaskRef, keys.flat))  # type: ignore[arg-type]


def _fill_task(structure: Any, parts: Sequence[Any]) -> Task:
    return Task(None, _fill, DataNode(None, map_leaves(lambda _: None, structure)), *parts)  # type: ignore[arg-type]


def _fill(template: Any, *parts: Any) -> Any:
    remaining = iter(parts)
    return map_leaves(lambda _: next(remaining), template)


def _join(grid: tuple[int, ...], cuts: Sequence[tuple[slice, ...]], *chunks: Any) -> Any:
    parts = [_slice(chunk, *cut) for chunk, cut in zip(chunks, cuts, strict=True)]
    for axis in reversed(range(len(grid))):
        step = grid[axis]
        parts = [_concatenate(parts[at : at + step], axis) for at in range(0, len(parts), step)]
    return parts[0]


def _slice(chunk: Any, *cut: slice) -> Any:
    if hasattr(type(chunk), "iloc"):
        return chunk.iloc[cut[0]] if cut else chunk
    if not hasattr(chunk, "shape"):  # a bag's partition
        return list(chunk)[cut[0]] if cut else list(chunk)
    return chunk[cut] if cut else chunk


def _concatenate(parts: Sequence[Any], axis: int) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], list):
        return [sample for part in parts for sample in part]
    if hasattr(type(parts[0]), "iloc"):
        from dask.dataframe.dispatch import concat

        return concat(parts)
    from dask.array.core import concatenate_lookup

    widest = max(parts, key=lambda part: getattr(part, "__array_priority__", 0))
    return concatenate_lookup.dispatch(type(widest))(parts, axis=axis)


def _rows_first(array: Any, axis: int | None, count: int) -> Any:
    """A variable that lacks the samples' dimension is the same in all of them."""
    if axis is None:
        return np.broadcast_to(array, (count, *np.shape(array)))
    return np.moveaxis(array, axis, 0)


@dataclass(frozen=True)
class Axis:
    """A dimension along which there are windows. Rows are windows of size 1."""

    chunks: Sequence[int]
    size: int = 1
    stride: int = 1

    @cached_property
    def count(self) -> int:
        return max((sum(self.chunks) - self.size) // self.stride + 1, 0)

    def extent(self, windows: range) -> slice:
        """The elements that these windows cover."""
        return slice(windows.start * self.stride, (windows.stop - 1) * self.stride + self.size)


def tiles_along(axes: Sequence[Axis], nbytes: int) -> list[list[range]]:
    """For each axis of data of `nbytes`, the windows of each tile. The tiles are their product."""
    cuts = [_finest_cuts(axis) for axis in axes]
    if nbytes <= _LARGEST_SLICE * (len(cuts[0]) - 1):
        # Then no chunk at all is read more than twice, and windows come in C order.
        cuts[1:] = [each[:1] + each[1:][-1:] for each in cuts[1:]]
    while math.prod(reads := list(map(_mean_reads, axes, cuts))) > _MOST_READS:
        worst = reads.index(max(reads))
        cuts[worst] = cuts[worst][:-1:2] + cuts[worst][-1:]
    return [[range(start, stop) for start, stop in pairwise(each)] for each in cuts]


def _finest_cuts(axis: Axis) -> list[int]:
    """The first window of each tile, and the count, such that no chunk is in three tiles."""
    borders = [0, *accumulate(axis.chunks)]
    cuts, reached = [0], 0
    while cuts[-1] < axis.count:
        # A tile goes on to the end of its first chunk, and of those that the last tile read.
        border = borders[bisect_left(borders, max(cuts[-1] * axis.stride + 1, reached))]
        cuts.append(min(-(-border // axis.stride), axis.count))
        reached = axis.extent(range(cuts[-2], cuts[-1])).stop
    return cuts


def _mean_reads(axis: Axis, cuts: Sequence[int]) -> float:
    """How often an element is read, among those that are."""
    borders = [0, *accumulate(axis.chunks)]
    read = distinct = reached = 0
    for start, stop in pairwise(cuts):
        extent = axis.extent(range(start, stop))
        first = borders[bisect_right(borders, extent.start) - 1]
        end = borders[bisect_left(borders, extent.stop)]
        read, distinct, reached = read + end - first, distinct + end - max(first, reached), end
    return read / distinct if distinct else 1.0
