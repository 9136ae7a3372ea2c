"""Finding the lengths of partitions without computing them, for the sources of collections."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from dask_hybrid.core._compat import Alias, DataNode, NestedContainer, Task, TaskRef
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.purity import Purity, purity_of
from dask_hybrid.core.graph.unfusing import is_fused
from dask_hybrid.core.graph.walking import inner_tasks
from dask_hybrid.functions.step import name_of
from dask_hybrid.stream.sources.graph import SourceGraph

# The functions of Dask's whose result has the rows of their first argument, whatever the others.
_KEEP_ROWS = frozenset({"_df_to_bag", "_table_to_pandas", "assign", "list", "reify"})
_FOOTER_READERS = 16

#: The rows of a table, or a function that reads them from a file's footer.
_Count = int | Callable[[], int]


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
