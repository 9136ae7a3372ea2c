"""The source for one Dask collection, a list or a map-style Dataset. `open_source` calls these.

The lengths of a collection's partitions are found here too, without computing them.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from dask.bag.core import Bag, reify

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.core.graph.purity import Purity, purity_of
from dask_hybrid.core.graph.reading import is_fused
from dask_hybrid.core.graph.view import placement_of, specimens
from dask_hybrid.core.graph.walking import inner_tasks
from dask_hybrid.functions.step import name_of
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import LinearChain, Op, extract, rules_for
from dask_hybrid.stream.datasets import lookup_of
from dask_hybrid.stream.sources.source import (
    ArrayWork,
    Source,
    SourceGraph,
    annotations_of,
    graph_of,
)

# The functions of Dask's whose result has the rows of their first argument, whatever the others.
_KEEP_ROWS = frozenset({"_df_to_bag", "_table_to_pandas", "assign", "list", "reify"})
_FOOTER_READERS = 16

#: The rows of a table, or a function that reads them from a file's footer.
_Count = int | Callable[[], int]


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
    lookup = Op(name, "map", lookup_of(dataset))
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


class _UnknownLength(Exception):
    pass


def frame_sizes(frame: Any, count: int) -> Sequence[int] | None:
    """The rows of each of a dataframe's `count` partitions, if Dask can tell."""
    from dask_hybrid.core._compat import Lengths, Literal

    lengths = Lengths(frame.expr).simplify()
    if not isinstance(lengths, Literal) or len(lengths.value) != count:
        return None
    return [int(length) for length in lengths.value]


def held_sizes(graph: SourceGraph) -> Sequence[int] | None:
    """The lengths of partitions that a cluster holds."""
    keys = (getattr(graph.tasks.get(key), "target", key) for key in graph.keys)
    futures = [graph.futures[key] for key in keys if key in graph.futures]
    client = futures[0].client if futures and len(futures) == len(graph.keys) else None
    if client is None or client.asynchronous:
        return None
    return client.gather(client.map(len, futures, pure=False))


def table_sizes(graph: SourceGraph) -> Sequence[int] | None:
    """The lengths of partitions that are made row for row from tables or Parquet files.

    This reads the tasks, since `to_bag` keeps nothing else of its dataframe.
    """

    def rows_of(key: Key) -> list[_Count]:
        if (future := graph.futures.get(key)) is not None and not future.client.asynchronous:
            return [lambda: future.client.submit(len, future, pure=False).result()]
        return _rows(graph.tasks.get(key), rows_of)

    def total(counts: list[_Count]) -> int:
        return sum(count() if callable(count) else count for count in counts)

    if "dask.dataframe" not in sys.modules:
        return None
    try:
        partitions = list(map(rows_of, graph.keys))
    except _UnknownLength:
        return None
    with ThreadPoolExecutor(_FOOTER_READERS) as readers:
        return list(readers.map(total, partitions))


def _rows(node: Any, rows_of: Callable[[Key], list[_Count]]) -> list[_Count]:
    """The counts that add up to the rows of `node`'s result."""
    if isinstance(node, Alias | TaskRef):
        return rows_of(node.target if isinstance(node, Alias) else node.key)
    if not isinstance(node, Task):
        value = node.value if isinstance(node, DataNode) else node
        if hasattr(type(value), "iloc"):
            return [len(value)]
        raise _UnknownLength
    if is_fused(node) and (inner := inner_tasks(node)):
        given = dict(zip(inner.names, inner.arguments, strict=True))

        def inner_rows(key: Key) -> list[_Count]:
            return (
                _rows(given[key], rows_of) if key in given else _rows(inner.tasks[key], inner_rows)
            )

        return inner_rows(node.args[1])
    return _rows_of_call(node, lambda argument: _rows(argument, rows_of))


def _rows_of_call(task: Task, rows: Callable[[Any], list[_Count]]) -> list[_Count]:
    name, args = name_of(task.func), task.args
    if name in _KEEP_ROWS and purity_of(task.func) is not Purity.UNKNOWN:
        return rows(args[0])
    if any(task.func is each for each in _elementwise_functions()):
        inputs = [rows(arg) for arg in args if isinstance(arg, TaskRef | Alias)]
        if inputs and (name != "getitem" or _is_columns(_constant(args[1]))):
            return inputs[0]
    if purity_of(task.func) is Purity.UNKNOWN:
        raise _UnknownLength
    if name in ("concat", "_concat") and len(args) == 1 and isinstance(args[0], Task):
        return [count for part in args[0].args for count in rows(part)]
    if name == "ParquetFunctionWrapper":
        return _parquet_rows(task.func, _constant(args[0]))
    if name == "_fragment_to_table":
        return [_fragment_rows(task.kwargs["fragment_wrapper"], task.kwargs["filters"])]
    if name == "_load_multiple_files":
        return [_fragment_rows(*each) for each in _constant(args[0])]
    raise _UnknownLength


@cache
def _elementwise_functions() -> list[Any]:
    from dask_hybrid.core._compat import Elemwise

    classes = [Elemwise]
    for each in classes:
        classes += each.__subclasses__()
    return [each.operation for each in classes if each.operation]


def _fragment_rows(wrapper: Any, filters: Any) -> _Count:
    if filters is not None:
        raise _UnknownLength
    return lambda: wrapper.fragment.count_rows()


def _is_columns(index: Any) -> bool:
    """`getitem` also takes masks and slices, which choose rows."""
    labels = index if isinstance(index, list) else [index]
    return all(type(label) in (str, int) for label in labels)


def _constant(argument: Any) -> Any:
    if isinstance(argument, DataNode | NestedContainer) and not argument.dependencies:
        return argument({})
    return argument


def _parquet_rows(reader: Any, parts: Any) -> list[_Count]:
    import pyarrow.parquet

    def count(path: str, row_groups: Sequence[int | None] | None) -> int:
        with reader.fs.open(path, "rb") as file:
            footer = pyarrow.parquet.read_metadata(file)
        if not row_groups or row_groups == [None]:
            return footer.num_rows
        return sum(footer.row_group(number).num_rows for number in row_groups)

    parts = parts if isinstance(parts, list) else [parts]
    pieces = [part.get("piece") if isinstance(part, dict) else None for part in parts]
    if reader.common_kwargs.get("filters") or not all(type(piece) is tuple for piece in pieces):
        raise _UnknownLength
    return [partial(count, *piece[:2]) for piece in pieces]  # type: ignore[index]
