"""What a call in a task is, judged by its functions: a move, an array operation, or Dask's I/O.

Dask's own slicing, joining and transposing only move values, which gives the same bits on either
device. So the scheduler runs them where their input is, with or without ``accelerate=True``.

The scheduler asks about whole tasks. A GPU worker asks about each call, once it has the values.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from dask.utils import M, funcname
from tlz.functoolz import Compose

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef
from dask_hybrid.core.graph.fused import as_dask_fuses, selected, window
from dask_hybrid.devices.acceleration.operations import operation_of
from dask_hybrid.devices.containers import SCALARS, is_small_container, package_of

Call = tuple[Any, list[Any], dict[str, Any]]  # a function, its arguments and its keywords

_OPERATOR_NAMES = (
    "abs add and_ eq floordiv ge gt invert le lshift lt matmul mod mul ne neg or_ pos pow rshift "
    "sub truediv xor"
)
OPERATORS = frozenset({"sum", *_OPERATOR_NAMES.split()})
_BUILTINS = {id(f) for f in (abs, sum, *(vars(operator)[name] for name in OPERATORS - {"sum"}))}

_WRAPPERS = {*_compat.CALLS_FIRST_ARGUMENT, _compat.ENFORCE_DTYPE}
# By name alone, as flox moves them between its modules.
_FLOX_STEPS = frozenset(
    {"chunk_reduce", "_reduce_blockwise", "var_chunk", "_expand_dims", "reindex_intermediates"}
    | {"_simple_combine", "_aggregate", "_extract_result"}
)

USERS_OWN = "only Dask's, NumPy's and SciPy's operations move; wrap others in dh.hybrid"
_NO_TWIN = "CuPy lacks it, or is not known to give the same result"
_NO_ARRAYS = "it is no operation on arrays"
_IO = "reading and writing are the host's work"
# By how a function's full name begins. The first match counts.
_REASONS = {
    ("dask.array.random", "numpy.random"): "a seed must give the same random numbers",
    ("dask.array.ma.", "numpy.ma."): "CuPy has no masked arrays",
    ("xarray.backends", "zarr", "h5py", "netCDF4", *_compat.READING_AND_WRITING): _IO,
    (*_compat.CREATING, "numpy.eye", "numpy.zeros"): "it makes an array from nothing",
    _compat.FINALIZING: "it gathers the result for the client",
    ("builtins.", "_operator.", "pandas.", "dask.bag.", "dask.dataframe."): _NO_ARRAYS,
    ("dask.", "numpy.", "scipy.", "xarray.", "dask_image."): _NO_TWIN,
    ("flox.", "bottleneck.", "numbagg."): _NO_TWIN,
}


class HostCall(NamedTuple):
    """An operation that runs on the host, and why."""

    operation: str
    reason: str


class TaskOperations(NamedTuple):
    """The names of a task's operations that may move, and the first of those that may not."""

    movable: frozenset[str]
    kept: HostCall | None


def callee(func: Any, args: Sequence[Any]) -> Any:
    """The function that ``func(*args)`` comes down to, behind wrappers that only pass arguments."""
    while True:
        if type(func) is partial:
            func, args = func.func, (*func.args, *args)
        elif args and qualified_name(func) in _compat.CALLS_FIRST_ARGUMENT:
            func, args = args[0], ()
        else:
            return func


def is_slicing(function: Any) -> bool:
    is_ours = function is window or function is selected
    return is_ours or function is operator.getitem or qualified_name(function) in _compat.SLICING


def is_rearranging(function: Any) -> bool:
    return (
        is_slicing(function)
        or qualified_name(function) in _compat.JOINING
        or function is np.concatenate
        or function is np.transpose
        or function is M.reshape
    )


def is_container(task: Task) -> bool:
    """Whether `task` only hands on its arguments, alone or in a list, a tuple or a dict."""
    if task.func is tuple or task.func is list:
        return all(isinstance(arg, Task) and is_container(arg) for arg in task.args)
    return (
        task.func is NestedContainer.to_container
        or task.func is _compat._identity_cast
        or qualified_name(task.func) == _compat.IDENTITY
    )


def only_rearranges(node: Any) -> bool:
    """Whether a task does nothing but slice and join."""
    calls = _calls(node, {})
    return isinstance(node, Task | Alias) and all(is_rearranging(callee(*c[:2])) for c in calls)


def qualified_name(function: Any) -> str | None:
    """Where a Python function was written, whatever it wraps or claims to be."""
    if type(function) is not FunctionType:
        return None
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"


def may_overlap(function: Any, operands: Sequence[Any]) -> bool:
    """Whether a call on the host may run beside users' code: Dask's own move, read or write.

    Only a store that is made for threads counts. Others may be the user's, or share a library such
    as netCDF with the user's code.
    """
    if type(function).__name__ in _compat.PARQUET:
        return package_of(function) == "dask"
    is_io = (qualified_name(function) or "").startswith(_compat.READING_AND_WRITING)
    return (is_io or is_rearranging(function)) and all(map(_is_made_for_threads, operands))


def _is_made_for_threads(value: Any) -> bool:
    while package_of(value) == "xarray" and hasattr(type(value), "get_duck_array"):
        if type(value).__name__ == "ZarrArrayWrapper":
            return True
        value = getattr(value, "array", ...)  # its lazy arrays wrap one another
    if type(value) in (tuple, list):
        return all(map(_is_made_for_threads, value))
    return type(value) in SCALARS or package_of(value) in ("numpy", "zarr")


def functions_in(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The function that a call comes down to, and then those that it is given to call."""
    return list(_functions((func, *args, *kwargs.values())))


def parts_of(function: Any) -> tuple[Any, ...] | None:
    """What a ``partial`` or a composition is made of, in the order of its calls."""
    if type(function) is partial:
        return function.func, *function.args, *function.keywords.values()
    return (function.first, *function.funcs) if type(function) is Compose else None


def _functions(values: Iterable[Any], depth: int = 2) -> Iterator[Any]:
    for value in values:
        if not callable(value):
            if depth and is_small_container(value):
                yield from _functions(value.values() if type(value) is dict else value, depth - 1)
        elif parts := parts_of(value):
            yield from _functions(parts)
        elif (name := qualified_name(value)) == _compat.KEEPDIMS_WRAPPER:
            yield value.__wrapped__
        elif not (name in _WRAPPERS or _is_dtype(value)):
            yield value


def _is_dtype(value: Any) -> bool:
    return isinstance(value, type) and (
        issubclass(value, np.generic) or value in (bool, int, float, complex)
    )


def why_on_host(functions: Sequence[Any]) -> HostCall | None:
    """What keeps a call on the host, if anything does, given `functions_in` it."""
    for function in functions:
        if not (
            id(function) in _BUILTINS
            or operation_of(function)
            or qualified_name(function) in _compat.ARRAY_FUNCTIONS
            or is_rearranging(function)
            or flox_step(function)
        ):
            name = funcname(function)
            full_name = qualified_name(function) or f"{_module_of(function)}.{name}"
            reasons = (text for starts, text in _REASONS.items() if full_name.startswith(starts))
            return HostCall(name, next(reasons, USERS_OWN))
    return None if functions else HostCall("conversion", USERS_OWN)


def flox_step(function: Any) -> str | None:
    """Its name, if it is a step of flox's reductions that `grouping` makes fit for the device."""
    module, _, name = (qualified_name(function) or "").rpartition(".")
    return name if module.startswith("flox.") and name in _FLOX_STEPS else None


def is_operator(function: Any) -> bool:
    return id(function) in _BUILTINS and function is not sum


def _module_of(function: Any) -> str:
    module = getattr(function, "__module__", None)
    return module or ("scipy.special" if isinstance(function, np.ufunc) else "")


def operations_of(task: Any) -> TaskOperations:
    """What a task does besides slicing and joining."""
    movable: set[str] = set()
    kept = None
    for functions in starmap(functions_in, _calls(task, {})):
        if (host_call := why_on_host(functions)) is None:
            movable.update(funcname(f) for f in functions if not is_rearranging(f))
        elif kept is None or host_call.reason == USERS_OWN:  # that is the one a user can act on
            kept = host_call
    return TaskOperations(frozenset(movable), kept)


def _calls(node: Any, given: Mapping[Any, Any]) -> Iterator[Call]:
    """Each function in a task, with its arguments. `given` are those of a fused task."""
    if not isinstance(node, Task):
        return
    if (node := as_dask_fuses(node)).func is _compat._execute_subgraph:
        inner, _, names, *arguments = node.args
        known = {name: _literal(arg, given) for name, arg in zip(names, arguments, strict=True)}
        for part in arguments:
            yield from _calls(part, given)
        for part in inner.values():
            yield from _calls(part, known)
        return
    for part in (*node.args, *node.kwargs.values()):
        yield from _calls(part, given)
    if not is_container(node):
        args = [_literal(arg, given) for arg in node.args]
        kwargs = {name: _literal(arg, given) for name, arg in node.kwargs.items()}
        yield node.func, args, kwargs


def _literal(arg: Any, given: Mapping[Any, Any]) -> Any:
    """The value of an argument, or None if it is yet to be computed."""
    if isinstance(arg, TaskRef):
        return given.get(arg.key)
    if isinstance(arg, DataNode):
        return arg.value
    return None if isinstance(arg, GraphNode) else arg
