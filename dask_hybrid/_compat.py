"""Every private name of Dask and distributed that the package uses.

When a release moves one, this is the only file to change. Importing it imports Dask, so the file
cache does not.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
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
    "Elemwise": "dask.dataframe.dask_expr._expr:Elemwise",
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


# Functions that Dask puts into array tasks. They go by name, as `dask.array` is slow to import.
CALLS_FIRST_ARGUMENT = frozenset({"dask.array.core._pass_extra_kwargs", "dask.utils.apply"})
SLICING = frozenset(
    {"dask.array.chunk.getitem", "dask.array.chunk.trim", "dask.array.overlap._trim"}
)
JOINING = frozenset(
    {
        "dask.array.core._concatenate2",
        "dask.array.core.concatenate3",
        "dask.array.core.concatenate_axes",
        "dask.array.core.concatenate_shaped",
    }
)


def restrict_replicas(allowed: Callable[[Any, Any], set[Any] | None]) -> None:
    """Have Dask's memory managers copy a result only to ``allowed(scheduler, task)``, unless None.

    It changes the class, since retiring a worker may make a manager that nothing else can reach.
    """
    from distributed.active_memory_manager import ActiveMemoryManagerExtension as Manager

    find = inspect.unwrap(Manager._find_recipient)

    @wraps(find)
    def find_allowed(self: Any, ts: Any, candidates: set[Any] | None, *args: Any) -> Any:
        if (workers := allowed(self.scheduler, ts)) is not None:
            candidates = workers if candidates is None else candidates & workers
        return find(self, ts, candidates, *args)

    Manager._find_recipient = find_allowed  # type: ignore[assignment,method-assign]
