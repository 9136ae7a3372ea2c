"""Every private function, class and module of Dask and distributed that the package uses.

When a release moves one, this is the file to change. Importing it imports Dask, so the file
cache does not.
"""

# ruff: noqa: F401 (the imports are for other modules)

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from types import FrameType, FunctionType
from typing import Any

from dask._expr import Expr, FinalizeCompute, _ExprSequence, _HLGExprSequence, optimize_until
from dask._task_spec import (
    Alias,
    DataNode,
    Dict,
    GraphNode,
    List,
    NestedContainer,
    Task,
    TaskRef,
    Tuple,
    _execute_subgraph,
    _identity_cast,
    convert_legacy_task,
    parse_input,
)

# These load on first use, as their packages are optional or slow to import.
_LAZY = {
    "BaseSetIndexSortValues": "dask.dataframe.dask_expr._shuffle:BaseSetIndexSortValues",
    "Elemwise": "dask.dataframe.dask_expr._expr:Elemwise",
    "FrameExpr": "dask.dataframe.dask_expr._expr:Expr",
    "Lengths": "dask.dataframe.dask_expr._expr:Lengths",
    "Literal": "dask.dataframe.dask_expr._expr:Literal",
    "MapPartitions": "dask.dataframe.dask_expr._expr:MapPartitions",
    "_DelayedExpr": "dask.dataframe.dask_expr._expr:_DelayedExpr",
    "_numel_arraylike": "dask.array.backends:_numel_arraylike",
    "_concatenate2": "dask.array.core:_concatenate2",
    "_enforce_dtype": "dask.array.core:_enforce_dtype",
    "_nanmax_skip": "dask.array.reductions:_nanmax_skip",
    "_nanmin_skip": "dask.array.reductions:_nanmin_skip",
    "_optimize_slices": "dask.array.optimization:_optimize_slices",
    "_sqrt": "dask.array.reductions:_sqrt",
    "barrier_key": "distributed.shuffle._core:barrier_key",
    "is_valid_blockwise_op": "dask.dataframe.dask_expr._expr:is_valid_blockwise_op",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = resolve_name(_LAZY[name])
    return value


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
IDENTITY = "dask._expr._identity"
FINALIZING = (
    "dask.array.core.finalize",
    "xarray.core.dataarray._dask_",
    "xarray.core.dataset._dask_",
    "xarray.core.variable._dask_",
)
ENFORCE_DTYPE = "dask.array.core._enforce_dtype"
ENFORCED_FUNCTION, ASTYPE_DTYPE = "enforce_dtype_function", "astype_dtype"  # keywords
KEEPDIMS_WRAPPER = "dask.array.chunk.keepdims_wrapped_callable"
CREATING = ("dask.array.chunk.arange", "dask.array.chunk.linspace", "dask.array.wrap.")
READING_AND_WRITING = ("dask.array.core.getter", "dask.array.core.load_")
PARQUET = ("ParquetFunctionWrapper", "ToParquetFunctionWrapper")  # classes, of which tasks hold one
SHUFFLING = frozenset({"dask.array._shuffle._getitem", "dask.array._shuffle.concatenate_arrays"})
SOLVES_TRIANGULAR: dict[str, dict[str, bool]] = {
    "dask.array.linalg._solve_triangular_lower": {"lower": True},
    "dask.array.utils.solve_triangular_safe": {},
}
# Those that reach their arrays only through NumPy's protocols, and write into none of their inputs.
ARRAY_FUNCTIONS = frozenset(
    f"dask.array.{module}.{name}"
    for module, names in {
        "chunk": "astype coarsen",
        "core": "dotmany",
        "einsumfuncs": "chunk_einsum",
        "linalg": "_cholesky_lower _conj_transpose _reverse _wrapped_qr",
        "reductions": "_cumprod_merge _cumsum_merge _nanargmax _nanargmin _nanmax_skip "
        "_nanmin_skip _prefixscan_combine _prefixscan_first _sqrt arg_chunk chunk_max chunk_min "
        "mean_agg mean_chunk mean_combine moment_agg moment_chunk moment_combine nannumel numel",
        "routines": "_chunk_sum _matmul _tensordot",
    }.items()
    for name in names.split()
).union(SHUFFLING, SOLVES_TRIANGULAR)


def watch_optimizing(watcher: Callable[[list[Any], FrameType], None] | None) -> None:
    """Show `watcher` the graphs that Dask is about to run, and the frame of the function that will.

    Each graph has a ``low_level_optimizer``, which Dask has yet to call. None ends this.
    """

    def optimize(self: Expr, fuse: bool = False) -> Expr:
        result = Expr.optimize(self, fuse)
        if watcher and type(result) is _HLGExprSequence:
            watcher(result.operands, sys._getframe(1))
        return result

    for cls in (FinalizeCompute, _ExprSequence):
        if watcher:
            cls.optimize = optimize  # type: ignore[method-assign]
        elif "optimize" in vars(cls):
            del cls.optimize


def find_divisions(sort: Any, compute: Callable[..., Any]) -> None:
    """Have Dask remember the divisions of a sort, which it finds with `compute` for its own."""
    from dask.dataframe.dask_expr import _shuffle

    def borrowed(function: Any, **names: Any) -> Any:
        namespace = function.__globals__ | names
        return FunctionType(function.__code__, namespace, None, function.__defaults__)

    calculate = borrowed(_shuffle._calculate_divisions, compute=compute)
    get = borrowed(_shuffle._get_divisions, _calculate_divisions=calculate)
    if sort.frame.npartitions > 1:
        borrowed(type(sort)._divisions, _get_divisions=get)(sort)


def schedulers_here() -> list[Any]:
    """The schedulers that run in this process."""
    from distributed import Scheduler, Status

    return [each for each in Scheduler._instances if each.status is Status.running]


def restrict_replicas(
    recipients: Callable[[Any, Any], set[Any] | None],
    droppers: Callable[[Any, Any], set[Any] | None],
) -> None:
    """Limit the workers to which Dask's memory managers copy a result, and where they drop a spare.

    Each function gets the scheduler and the task, and returns workers, or None for any. This
    changes the class, since retiring a worker may make a manager that nothing else can reach.
    """
    from distributed.active_memory_manager import ActiveMemoryManagerExtension as Manager

    find_recipient = inspect.unwrap(Manager._find_recipient)
    find_dropper = inspect.unwrap(Manager._find_dropper)

    @wraps(find_recipient)
    def recipient(self: Any, ts: Any, candidates: set[Any] | None, *args: Any) -> Any:
        if (workers := recipients(self.scheduler, ts)) is not None:
            candidates = workers if candidates is None else candidates & workers
        return find_recipient(self, ts, candidates, *args)

    @wraps(find_dropper)
    def dropper(self: Any, ts: Any, candidates: set[Any] | None, *args: Any) -> Any:
        if candidates is None:  # a retiring worker names itself
            candidates = droppers(self.scheduler, ts)
        return find_dropper(self, ts, candidates, *args)

    Manager._find_recipient = recipient  # type: ignore[assignment,method-assign]
    Manager._find_dropper = dropper  # type: ignore[assignment,method-assign]
