"""The source for one Dask collection, a list or a map-style Dataset. `open_source` calls these."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from dask.bag.core import Bag, reify

from dask_hybrid.core._compat import DataNode, GraphNode, Task
from dask_hybrid.core.graph.protocols import family
from dask_hybrid.core.graph.view import placement_of, specimens
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import LinearChain, Op, extract, rules_for
from dask_hybrid.stream.sources.graph import SourceGraph, annotations_of, graph_of
from dask_hybrid.stream.sources.lengths import frame_sizes, held_sizes, table_sizes
from dask_hybrid.stream.sources.source import ArrayWork, Source


def is_array(value: Any) -> bool:
    arrays = sys.modules.get("dask.array")
    return arrays is not None and isinstance(value, arrays.Array)


def is_frame(value: Any) -> bool:
    frames = sys.modules.get("dask.dataframe")
    return frames is not None and isinstance(value, frames.DataFrame | frames.Series)


def check_has_rows(data: Any) -> None:
    """Refuse an array or a table, of Dask's or not, that cannot be cut into batches."""
    if getattr(data, "ndim", None) == 0:
        raise ValueError("dh.stream needs an array with rows; this one has no dimensions.")
    if is_frame(data) and isinstance(data, sys.modules["dask.dataframe"].Index):
        raise TypeError("dh.stream cannot take an index; pass index.to_series().")
    if hasattr(type(data), "iloc") and data.ndim == 2 and not data.columns.is_unique:
        raise ValueError("A batch is a dict of columns, so their names must differ.")


def array_source(array: Any) -> Source:
    if any(len(chunks) > 1 for chunks in array.chunks[1:]):
        array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    linear, graph = _split_off_steps(array)
    row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
    return Source(
        "array",
        graph,
        linear.ops,
        by_rows=True,
        sizes=None if np.isnan(array.shape[0]) else array.chunks[0],
        sample_bytes=None if np.isnan(row_bytes) or array.dtype.hasobject else int(row_bytes),
        arrays=_array_work(array, linear),
    )


def _array_work(array: Any, linear: LinearChain) -> ArrayWork:
    graph, scanner = array.__dask_graph__(), PurityScanner()
    keys, steps = [partition.key for partition in linear.partitions], 0
    for results in linear.results:
        name = family(results[0])
        if scanner.has_user_code(*specimens(name, graph.layers[name])):
            break
        keys, steps = results, steps + 1
    graph = graph.cull_layers([family(keys[0])])
    return ArrayWork(graph, keys, graph.layers, steps)


def frame_source(frame: Any) -> Source:
    linear, graph = _split_off_steps(frame)
    ops = linear.ops
    sizes = frame_sizes(frame, len(graph.keys)) or (None if ops else held_sizes(graph))
    found = sizes or (None if ops else table_sizes(graph))
    return Source("dataframe", graph, ops, True, found, sizes_in_version_1=sizes is not None)


def bag_source(bag: Bag) -> Source:
    linear, graph = _split_off_steps(bag)
    ops = linear.ops
    partitions = [_at_hand(graph.tasks.get(key)) for key in graph.keys]
    known = [partition for partition in partitions if partition is not None]
    needs_whole = graph.is_computed_whole or any(op.kind == "block" for op in ops)
    if needs_whole or len(known) < len(partitions):
        held = held_sizes(graph)
        sizes = held or table_sizes(graph)
        return Source(
            "bag", graph, ops, sizes=sizes, sizes_in_version_1=bool(held), needs_processes=True
        )
    sizes = list(map(len, known))
    starts = [0, *accumulate(sizes)]
    is_range = all(p == range(at, at + len(p)) for p, at in zip(known, starts, strict=False))
    elements = range(starts[-1]) if is_range else list(chain.from_iterable(known))
    return Source("bag", graph, ops, sizes=sizes, elements=elements, needs_processes=bool(ops))


def list_source(elements: Sequence[Any]) -> Source:
    return Source("list", sizes=[len(elements)], elements=elements[:])


def dataset_source(dataset: Any) -> Source:
    """A map-style Dataset is the indices, and one undeclared step that looks each up."""
    name, count = f"{type(dataset).__name__}.__getitem__", len(dataset)
    lookup = Op(name, "map", dataset.__getitem__)
    return Source(
        "Dataset",
        ops=[lookup],
        sizes=[count],
        elements=range(count),
        needs_processes=True,
        dataset=dataset,
    )


def _split_off_steps(collection: Any) -> tuple[LinearChain, SourceGraph]:
    if placement_of(annotations_of(collection)) is None:  # No one worker can run all the steps.
        linear = LinearChain((), tuple(np.ravel(collection.to_delayed(optimize_graph=False))))
    else:
        linear = extract(collection)
    rules_for(linear.ops)  # raises for a broken `after`
    return linear, graph_of(linear.partitions, [collection])


def _at_hand(task: GraphNode | None) -> Sequence[Any] | None:
    """A bag's partition, if it is written out in the graph."""
    if task is None or task.dependencies:
        return None
    if isinstance(task, DataNode):
        return task.value if isinstance(task.value, list | tuple | range) else None
    if isinstance(task, Task) and task.func in (list, reify) and isinstance(task.args[0], Task):
        return _at_hand(task.args[0])  # A range stays one.
    return task({}) if _only_builds(task) else None


def _only_builds(task: Any) -> bool:
    if not isinstance(task, Task):
        return True
    name = getattr(task.func, "__name__", None)
    builds = task.func in (list, reify, range) or name in ("to_container", "_identity_cast")
    return builds and all(map(_only_builds, task.args))
