"""Every private name of Dask and distributed that the package uses.

When a release moves one, this is the only file to change. Importing it imports Dask, so the file
cache does not.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

from dask._expr import Expr, _ExprSequence, optimize_until
from dask._task_spec import (
    Alias,
    DataNode,
    Dict,
    GraphNode,
    NestedContainer,
    Task,
    TaskRef,
    _execute_subgraph,
    _identity_cast,
    convert_legacy_task,
)

__all__ = [
    "Alias",
    "DataNode",
    "Dict",
    "Expr",
    "GraphNode",
    "NestedContainer",
    "Task",
    "TaskRef",
    "_ExprSequence",
    "_execute_subgraph",
    "_identity_cast",
    "convert_legacy_task",
    "optimize_until",
]

# These load on first use, as their packages are optional or slow to import.
_LAZY = {
    "BaseSetIndexSortValues": "dask.dataframe.dask_expr._shuffle:BaseSetIndexSortValues",
    "FrameExpr": "dask.dataframe.dask_expr._expr:Expr",
    "Lengths": "dask.dataframe.dask_expr._expr:Lengths",
    "Literal": "dask.dataframe.dask_expr._expr:Literal",
    "MapPartitions": "dask.dataframe.dask_expr._expr:MapPartitions",
    "_DelayedExpr": "dask.dataframe.dask_expr._expr:_DelayedExpr",
    "is_valid_blockwise_op": "dask.dataframe.dask_expr._expr:is_valid_blockwise_op",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(_LAZY[name])
