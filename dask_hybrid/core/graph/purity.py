"""Whether a callable is known to have no side effects, from the list in `pure_functions`.

Only such a function may be run an extra time for a profile, or skipped on a cache hit.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.utils import Dispatch, methodcaller

from dask_hybrid.core._compat import Task
from dask_hybrid.core.graph import pure_functions
from dask_hybrid.core.graph.walking import held_by
from dask_hybrid.core.hashing.code import closed_over

_COMPILED = ("_ArrayFunctionDispatcher", "cython_function_or_method")
_METHODS = frozenset(pure_functions.METHODS.split())
_TABLE_METHODS = frozenset(pure_functions.TABLE_METHODS.split())
# Functions of these modules call a method on a chunk or a table, and not on its elements.
_TABLE_CALLERS = ("dask.array", "dask.dataframe", "dask._task_spec", "dask.utils", "xarray")
_WRITING_KEYWORDS = ("out", "output", "inplace")


class Purity(enum.Enum):
    PURE = "pure"
    LIBRARY = "pure in the tasks of a collection"
    UNKNOWN = "may have side effects"


def purity_of(function: Any) -> Purity:
    if isinstance(function, methodcaller):
        is_listed = _method(function) in _METHODS or _method(function) in _TABLE_METHODS
        return Purity.LIBRARY if is_listed else Purity.UNKNOWN
    if isinstance(function, np.ufunc):
        return Purity.UNKNOWN if "vectorized" in function.__name__ else Purity.LIBRARY
    module, name = _identify(function)
    # Dask's expressions put their static methods in tasks.
    is_static = module.startswith("dask") and isinstance(function, FunctionType)
    if "." in name and "<locals>" not in name and not is_static:
        return _purity_of_method(module, *name.rsplit(".", 1))
    return _listed(module, name.partition(".")[0])


def called_by(function: Any) -> list[Any]:
    """What a pure callable may go on to call."""
    if isinstance(function, np.vectorize):
        return [function.pyfunc]
    if isinstance(function, FunctionType):
        return list(closed_over(function).values())
    if isinstance(function, Dispatch | methodcaller) or type(function).__name__ in _COMPILED:
        return []
    return held_by(function)


def misapplied(caller: Any, functions: Sequence[Any]) -> tuple[Any, ...]:
    """Those of `functions` that are not safe on any element, if `caller` may give them one."""
    methods = [each for each in functions if isinstance(each, methodcaller)]
    maps = [each for each in methods if _method(each) in ("map", "apply")]
    while isinstance(caller, partial):
        caller = caller.func
    on_tables = isinstance(caller, methodcaller) or _identify(caller)[0].startswith(_TABLE_CALLERS)
    trusted = (maps or methods) if on_tables else ()
    risky = [each for each in methods if _method(each) in _TABLE_METHODS and each not in trusted]
    may_stop = (each for each in functions if _identify(each)[0] == "toolz.itertoolz")
    return (*risky, *(each for each in may_stop if each is not caller))


def writes_to_argument(keywords: Mapping[str, Any]) -> bool:
    """Whether these keywords make a pure function write, as ``out=`` and ``inplace=True`` do."""
    given = (keywords.get(name) for name in _WRITING_KEYWORDS)
    return any(each is True or hasattr(each, "__setitem__") for each in given)


def is_dasks_own(function: Any) -> bool:
    """Whether Dask put `function` in the graph, so that the user cannot declare it a step."""
    is_method = isinstance(function, methodcaller)
    return not is_method and _identify(function)[0].startswith(("dask.", "distributed.", "partd"))


def is_frame_reader(item: Any) -> bool:
    """`dd.read_json` hands pandas' reader to a delayed call, which is not the user's choice."""
    function = item.func if isinstance(item, Task) else None
    return isinstance(function, FunctionType) and function.__module__ == "dask.dataframe.io.json"


def _method(function: Any) -> str:
    return function.method


@cache
def _listed(module: str, name: str) -> Purity:
    parts = module.split(".")
    homes = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
    for purity, table in (
        (Purity.PURE, pure_functions.PURE),
        (Purity.LIBRARY, pure_functions.LIBRARY),
    ):
        # The nearest entry decides, so NumPy's `choose` says nothing about `numpy.random`.
        names = next((table[home] for home in homes if home in table), "").split()
        if name in names or names == ["*"]:
            return purity
    return Purity.UNKNOWN


def _purity_of_method(module: str, owner: str, name: str) -> Purity:
    """A method of a library's class, such as ``np.ndarray.sum``."""
    purity = _listed(module, owner)
    if module == "builtins" and owner in ("str", "bytes", "int", "float"):
        return Purity.PURE
    is_wholly_pure = _listed(module, "") is not Purity.UNKNOWN
    is_listed = name in _METHODS or name in _TABLE_METHODS
    return purity if is_wholly_pure or is_listed else Purity.UNKNOWN


def _identify(function: Any) -> tuple[str, str]:
    """The module that a callable really comes from, and its qualified name there."""
    if hasattr(type(function), "__dask_graph__"):  # a delayed object, which may compute anything
        return "", ""
    if isinstance(function, FunctionType):
        # `functools.wraps` may have copied a library's `__module__` to the user's function.
        module, name = function.__globals__.get("__name__"), function.__code__.co_qualname
    elif isinstance(function, MethodType | BuiltinFunctionType) or hasattr(
        function, "__objclass__"
    ):
        owner = getattr(function, "__objclass__", None) or function.__self__
        if owner is None or isinstance(owner, ModuleType):
            module, name = function.__module__, function.__name__
        else:
            owner = owner if isinstance(owner, type) else type(owner)
            module, name = owner.__module__, f"{owner.__name__}.{function.__name__}"
    elif isinstance(function, type) or type(function).__name__ in _COMPILED:
        module, name = function.__module__, function.__name__
    else:
        module, name = type(function).__module__, type(function).__name__
    # `_operator` is the compiled half of `operator`, and cytoolz the compiled twin of toolz.
    return str(module).lstrip("_").replace("cytoolz", "toolz"), name
