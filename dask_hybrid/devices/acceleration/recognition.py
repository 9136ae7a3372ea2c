"""Which calls in a task may run on the device, judged by their functions alone.

The scheduler asks about whole tasks. A GPU worker asks about each call, once it has the values.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.utils import funcname
from tlz.functoolz import Compose

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import DataNode, Task, TaskRef
from dask_hybrid.devices.acceleration.operations import operation_of
from dask_hybrid.devices.containers import is_small_container
from dask_hybrid.devices.rearranging import is_container, is_rearranging, qualified_name

_OPERATOR_NAMES = (
    "abs add and_ eq floordiv ge gt invert le lshift lt matmul mod mul ne neg or_ pos pow rshift "
    "sub truediv xor"
)
OPERATORS = frozenset({"sum", *_OPERATOR_NAMES.split()})
_BUILTINS = {id(f) for f in (abs, sum, *(vars(operator)[name] for name in OPERATORS - {"sum"}))}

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
    ("flox.",): "flox does it; xarray.set_options(use_flox=False) leaves it to Dask",
    ("bottleneck.", "numbagg."): "xarray's use_bottleneck and use_numbagg options are on",
    ("builtins.", "_operator.", "pandas.", "dask.bag.", "dask.dataframe."): _NO_ARRAYS,
    ("dask.", "numpy.", "scipy.", "xarray.", "dask_image."): _NO_TWIN,
}


class HostCall(NamedTuple):
    """An operation that runs on the host, and why."""

    operation: str
    reason: str


class TaskOperations(NamedTuple):
    """The names of a task's operations that may move, and the first of those that may not."""

    movable: frozenset[str]
    kept: HostCall | None


def functions_in(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The function that a call comes down to, and then those that it is given to call."""
    return list(_functions((func, *args, *kwargs.values())))


def _functions(values: Any, depth: int = 2) -> Iterator[Any]:
    for value in values:
        if type(value) is partial:
            yield from _functions((value.func, *value.args, *value.keywords.values()))
        elif type(value) is Compose:
            yield from _functions((value.first, *value.funcs))
        elif is_small_container(value) and depth:
            yield from _functions(value.values() if type(value) is dict else value, depth - 1)
        elif callable(value) and not _is_dtype(value):
            if (name := qualified_name(value)) == _compat.KEEPDIMS_WRAPPER:
                yield value.__wrapped__
            elif name not in _compat.CALLS_FIRST_ARGUMENT and name != _compat.ENFORCE_DTYPE:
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
        ):
            name = funcname(function)
            full_name = qualified_name(function) or f"{_module_of(function)}.{name}"
            reasons = (text for starts, text in _REASONS.items() if full_name.startswith(starts))
            return HostCall(name, next(reasons, USERS_OWN))
    return None if functions else HostCall("conversion", USERS_OWN)


def is_operator(function: Any) -> bool:
    return id(function) in _BUILTINS and function is not sum


def _module_of(function: Any) -> str:
    module = getattr(function, "__module__", None)
    return module or ("scipy.special" if isinstance(function, np.ufunc) else "")


def operations_of(task: Any) -> TaskOperations:
    """What a task does besides slicing and joining."""
    movable: set[str] = set()
    kept = None
    for functions in _calls(task, {}):
        if (host_call := why_on_host(functions)) is None:
            movable.update(funcname(f) for f in functions if not is_rearranging(f))
        elif kept is None or host_call.reason == USERS_OWN:  # that is the one a user can act on
            kept = host_call
    return TaskOperations(frozenset(movable), kept)


def _calls(node: Any, given: Mapping[Any, Any]) -> Iterator[list[Any]]:
    """`functions_in` each call of a task. `given` are the arguments of a fused one."""
    if not isinstance(node, Task):
        return
    if node.func is _compat._execute_subgraph:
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
        yield functions_in(node.func, args, kwargs)


def _literal(arg: Any, given: Mapping[Any, Any]) -> Any:
    """The value of an argument, or None if it is yet to be computed."""
    if isinstance(arg, TaskRef):
        return given.get(arg.key)
    if isinstance(arg, DataNode):
        return arg.value
    return None if isinstance(arg, _compat.GraphNode) else arg
