"""What each of Dask's array tasks does, as far as the rewrites need to know."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.array import chunk, core, reductions
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer
from tlz.functoolz import Compose

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import Task
from dask_hybrid.core.graph.walking import inner_tasks
from dask_hybrid.optimizer.arrays.tiles import OPERATORS, Formula, Reduction
from dask_hybrid.optimizer.pipeline.callees import PurityScanner


class Kind(IntEnum):
    """Up to `BRIEF`, a task's size tells its time. Selections pass those from `ALIAS` to `READ`."""

    DATA = 0
    ALIAS = 1
    SLICE = 2
    BROADCAST = 3
    TRANSPOSE = 4
    JOIN = 5
    ELEMENTWISE = 6
    REDUCTION = 7
    BRIEF = 8
    READ = 9
    SLOW = 10  # a library's function, which may take any time
    USERS = 11  # it may also have side effects
    FIXED = 12  # Dask runs it in a way of its own


class Operation(NamedTuple):
    """`axes` are those that it reduces, or their new order. `passes` is how often it reads all."""

    kind: Kind
    axes: tuple[int, ...] = ()
    passes: int = 1


ALIAS, DATA, SLICE = Operation(Kind.ALIAS), Operation(Kind.DATA), Operation(Kind.SLICE)
BRIEF, USERS, FIXED = Operation(Kind.BRIEF), Operation(Kind.USERS), Operation(Kind.FIXED)


NO_ARRAY = "it is no array"


class ArrayFacts(NamedTuple):
    """`largest` bounds each chunk's shape, and for a reduction that of its input."""

    chunks: tuple[tuple[int, ...], ...]
    largest: tuple[int, ...]
    itemsize: int
    is_exact: bool


def facts_of(layer: Layer) -> ArrayFacts | str:
    """What Dask has noted about the array that `layer` makes, or else why that is left alone."""
    notes = layer.collection_annotations or {}
    if "chunks" not in notes:
        return NO_ARRAY
    if notes["chunk_type"] != "numpy.ndarray":
        return f"its chunks are of type {notes['chunk_type']}"
    if notes["dtype"].hasobject:
        return "it holds Python objects"
    if any(length != length for length in notes["shape"]):
        return "its chunk sizes are unknown"
    chunks, keywords = notes["chunks"], layer.task.kwargs if isinstance(layer, Blockwise) else {}
    is_exact = True
    if keywords.get("keepdims") is True and type(axes := keywords.get("axis")) is tuple:
        # Dask notes the chunks of a reduction's first step before it shrinks them.
        chunks = tuple((1,) * len(each) if i in axes else each for i, each in enumerate(chunks))
        is_exact = bool(_reduced_axes(layer.task.func, keywords))  # type: ignore[attr-defined]
    return ArrayFacts(chunks, notes["chunksize"], notes["dtype"].itemsize, is_exact)


def chunk_bytes(layer: Layer) -> int:
    facts = facts_of(layer)
    return math.prod(facts.largest) * facts.itemsize if isinstance(facts, ArrayFacts) else 0


def ids(*functions: Any) -> frozenset[int]:
    """A user's callable need not be hashable."""
    return frozenset(map(id, functions))


# Not `np.round`, which lays its result out by whether its input is contiguous.
_ELEMENTWISE = ids(*OPERATORS, operator.pow, chunk.astype, np.clip, _compat._sqrt)
_SLICING = ids(chunk.getitem, operator.getitem)
READING = ids(core.getter, core.getter_inline, core.getter_nofancy)
_JOINING = ids(core.concatenate3, core.concatenate_shaped)
# Their time is in proportion to the bytes that they read or write.
_BRIEF_NAMES = """all amax amin any arange argmax argmin array asanyarray asarray broadcast_to clip
    concatenate cumprod cumsum empty empty_like flip full full_like isclose max min nan_to_num
    nanargmax nanargmin nancumprod nancumsum nanmax nanmin nanprod nansum ones ones_like pad prod
    repeat reshape round sliding_window_view squeeze stack sum swapaxes take transpose where zeros
    zeros_like PCG64 Generator MT19937 RandomState""".split()  # noqa: SIM905
# SciPy's other special functions iterate, and may take a thousand times as long.
_QUICK_SPECIAL = ("erf", "erfc", "expit", "gammaln", "logit", "ndtr", "xlogy")
_SLOW_PASSES = 10**6
_SLOW_MODULES = ("dask.array.linalg", "dask.array.fft", "dask.array.stats")


def is_elementwise(function: Any, count: int, keywords: Mapping[str, Any]) -> bool:
    """Whether a call with `count` arguments is NumPy's or SciPy's, on each element apart."""
    if function is _compat._enforce_dtype:
        return len(keywords) == 2 and is_elementwise(keywords[_compat.ENFORCED_FUNCTION], count, {})
    if type(function) is np.ufunc:
        homes = (np, sys.modules.get("scipy.special"))
        is_known = any(getattr(home, function.__name__, None) is function for home in homes)
        is_simple = function.nout == 1 and function.nin == count and not function.signature
        return is_known and is_simple and not keywords
    if function is np.where:
        return count == 3
    is_listed = id(function) in _ELEMENTWISE and count <= 3
    return is_listed and keywords.keys() <= {_compat.ASTYPE_DTYPE, "casting", "copy"}


def _unbound(function: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    keywords = dict(keywords)
    while type(function) is partial and not function.args:
        function, keywords = function.func, function.keywords | keywords
    return function, keywords


_UFUNCS: dict[int, np.ufunc] = {
    id(function): ufunc
    for ufunc, functions in {
        np.add: (np.sum, np.nansum, reductions.mean_chunk, reductions.moment_chunk),
        np.maximum: (np.max, reductions.chunk_max),
        np.minimum: (np.min, reductions.chunk_min),
        np.fmax: (_compat._nanmax_skip,),
        np.fmin: (_compat._nanmin_skip,),
        np.logical_or: (np.any,),
        np.logical_and: (np.all,),
    }.items()
    for function in functions
}
_MOMENTS = {id(reductions.mean_chunk): 1, id(reductions.moment_chunk): 2}
_COMBINING = ids(
    reductions.mean_combine, reductions.mean_agg, reductions.moment_combine, reductions.moment_agg
)


def reduction_of(function: Any, keywords: Mapping[str, Any]) -> Reduction | None:
    """What a call on one chunk does, if it is the first step of one of Dask's usual reductions."""
    function, keywords = _unbound(function, keywords)
    axes, dtype = _axes(keywords.pop("axis", None)), keywords.pop("dtype", None)
    if id(function) not in _UFUNCS or not axes:
        return None
    moments = _MOMENTS.get(id(function), 0)
    helpers = keywords.pop("sum", np.sum), keywords.pop("numel", reductions.numel)
    skips_nan = function is np.nansum or helpers == (np.nansum, reductions.nannumel)
    if (moments and dtype is None) or not (skips_nan or helpers == (np.sum, reductions.numel)):
        return None
    if keywords not in ({"keepdims": True}, {"keepdims": True, "implicit_complex_dtype": False}):
        return None
    if dtype is not None and np.dtype(dtype).kind not in ("f" if moments else "iuf"):
        return None
    return Reduction(_UFUNCS[id(function)], axes, dtype, skips_nan, moments)


def _reduced_axes(function: Any, keywords: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The axes of any step of such a reduction."""
    if type(function) is Compose and len(function.funcs) == 1:
        if _unbound(function.first, {})[0] is not _compat._concatenate2:
            return None
        (function,) = function.funcs
    function, keywords = _unbound(function, keywords)
    is_known = (id(function) in _UFUNCS or id(function) in _COMBINING) and "where" not in keywords
    return _axes(keywords.get("axis")) if is_known else None


def _axes(given: Any) -> tuple[int, ...] | None:
    """Only Dask's own spelling: a user who maps NumPy's function may count from the end."""
    return given if type(given) is tuple and min(given, default=-1) >= 0 else None


def is_basic(index: Any) -> bool:
    return type(index) is tuple and all(
        each is None or type(each) is slice or type(each) is int for each in index
    )


class Recognizer:
    """Looks at each function once. Keep it for one graph only."""

    def __init__(self) -> None:
        self._scanner = PurityScanner()
        # By id. Each function is kept alive, so that its id is not used again.
        self._known: dict[int, tuple[Any, Operation]] = {}

    def of_flat(self, task: Task) -> Operation:
        """As `of`, for a task whose arguments hold no function."""
        function = task.func
        if id(function) in _SLICING and len(task.args) == 2 and is_basic(task.args[1]):
            return SLICE
        if task.kwargs or id(function) in _SLICING:
            return self.of(task)
        if (known := self._known.get(id(function))) is None:
            operation = self.of(task)
            if operation.kind is Kind.ELEMENTWISE:  # That depends on the number of arguments.
                return operation
            known = self._known[id(function)] = function, operation
        return known[1]

    def of(self, task: Task, given: Iterable[Any] = ()) -> Operation:
        """What `task` does. A layer's task is `given` its constants apart."""
        function, callees = task.func, self._scanner.scan(task, *given)
        if task.block_fusion or (callees.has_user_code and task.is_coro):
            return FIXED
        if callees.has_user_code or callees.one_shot:
            return USERS
        if id(function) in READING:
            return Operation(Kind.READ)
        passes = _SLOW_PASSES if any(map(_iterates, callees.library)) else None
        if type(function) is Formula:
            axes = function.reduction.axes if function.reduction else ()
            kind = Kind.REDUCTION if axes else Kind.ELEMENTWISE
            return Operation(kind, axes, passes or len(function.calls))
        is_nested = any(type(x) is Task and x.func is not _compat._identity_cast for x in task.args)
        if not is_nested and (operation := _single(function, len(task.args), task.kwargs)):
            return operation._replace(passes=passes or operation.passes)
        parts = [task] if (inner := inner_tasks(task)) is None else inner.tasks.values()
        functions = [*callees.library, *(each.func for each in parts if type(each) is Task)]
        kind = Kind.BRIEF if all(map(_is_brief, functions)) else Kind.SLOW
        return Operation(kind, (), passes or len(parts))


def _iterates(function: Any) -> bool:
    is_foreign = type(function) is np.ufunc and getattr(np, function.__name__, None) is not function
    return is_foreign and function.__name__ not in _QUICK_SPECIAL


def _single(function: Any, count: int, keywords: Mapping[str, Any]) -> Operation | None:
    if is_elementwise(function, count, keywords):
        return Operation(Kind.ELEMENTWISE)
    if count == 1 and (axes := _reduced_axes(function, keywords)):
        return Operation(Kind.REDUCTION, axes)
    if function is np.transpose and count == 1 and (axes := _axes(keywords.get("axes"))):
        return Operation(Kind.TRANSPOSE, axes, 0)
    if function is np.broadcast_to and count == 2:
        return Operation(Kind.BROADCAST)
    return Operation(Kind.JOIN) if id(function) in _JOINING else None


def _is_brief(function: Any) -> bool:
    module = str(getattr(function, "__module__", ""))
    if id(function) in READING or module.startswith(_SLOW_MODULES):
        return False
    if type(function) in (np.ufunc, partial, Compose) or module.startswith(("dask", "flox")):
        return True
    name = getattr(function, "__name__", type(function).__name__)
    return module in ("_operator", "builtins") or (
        module.startswith("numpy") and name in _BRIEF_NAMES
    )
