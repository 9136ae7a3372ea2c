"""Which functions are known to have no side effects."""

from __future__ import annotations

import enum
import re
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.utils import Dispatch, methodcaller

from dask_hybrid._compat import Task
from dask_hybrid.graph.walking import held_by
from dask_hybrid.hashing.code import closed_over

_PURE = frozenset({"dask", "toolz", "cytoolz", "tlz", "itertools", "math", "collections"})
# Dask builds its collections from these. Called through `delayed`, they are the user's choice.
_LIBRARIES = frozenset({"numpy", "scipy", "pandas", "pyarrow", "xarray", "sparse"})
_BUILTINS = frozenset(
    "abs all any bool bytes complex dict divmod enumerate filter float frozenset getattr int "  # noqa: SIM905
    "iter len list map max min object pow range reduce repr reversed round set slice sorted str "
    "sum tuple type zip".split()
)
_EFFECTS = re.compile(
    r"(?<![a-z])(store|write|save\w*|dump|sql|partd|put\w*|place|copyto|fill_diagonal|memmap|"
    r"tofile|to_?(csv|parquet|json|hdf|orc|pickle|feather|excel|zarr|netcdf|textfiles))"
)
_IN_PLACE = re.compile(r"(set|del)item|call|methodcaller|i(?!ndex|nv|s_|temgetter).*")


class Purity(enum.Enum):
    PURE = "pure"
    LIBRARY = "pure in the tasks of a collection"
    UNKNOWN = "may have side effects"


def purity_of(function: Any) -> Purity:
    package, name = _identify(function)
    if package == "builtins" and name in _BUILTINS:
        return Purity.PURE
    if package == "operator" and not _IN_PLACE.fullmatch(name):
        return Purity.PURE
    if (package in _PURE or package in _LIBRARIES) and not _EFFECTS.search(_snake(name)):
        return Purity.PURE if package in _PURE else Purity.LIBRARY
    return Purity.UNKNOWN


def is_frame_reader(item: Any) -> bool:
    """`dd.read_json` hands pandas' reader to a delayed call, which is not the user's choice."""
    function = item.func if isinstance(item, Task) else None
    return isinstance(function, FunctionType) and function.__module__ == "dask.dataframe.io.json"


def _identify(function: Any) -> tuple[str, str]:
    """The package that a callable really comes from, and its name there."""
    if hasattr(type(function), "__dask_graph__"):  # a delayed object, which may compute anything
        return "", ""
    if isinstance(function, methodcaller):
        return "pandas", function.method  # type: ignore[attr-defined]
    if isinstance(function, MethodType):
        owner = function.__self__
        package, name = _identify(owner if isinstance(owner, type) else type(owner))
        return package, f"{name}_{function.__name__}"
    if isinstance(function, np.ufunc):
        return ("" if "vectorized" in function.__name__ else "numpy"), function.__name__
    if isinstance(function, FunctionType):
        # `functools.wraps` may have copied a library's `__module__` to the user's function.
        module, name = function.__globals__.get("__name__"), function.__code__.co_name
    elif isinstance(function, BuiltinFunctionType) or hasattr(function, "__objclass__"):
        owner = getattr(function, "__objclass__", None) or type(function.__self__)
        if owner in (str, bytes, int, float):
            return "builtins", owner.__name__
        bound = owner not in (ModuleType, type(None))
        module, name = None if bound else function.__module__, function.__name__
    elif isinstance(function, type) or type(function).__name__ in _COMPILED:
        module, name = function.__module__, function.__name__
        if not isinstance(function, type) and "random" in str(module):
            module = None  # draws from global state
    else:
        module, name = type(function).__module__, type(function).__name__
    package = str(module).partition(".")[0].lstrip("_")
    return "builtins" if package == "functools" else package, name


_COMPILED = ("_ArrayFunctionDispatcher", "cython_function_or_method")


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def called_by(function: Any) -> list[Any]:
    """What a pure callable may go on to call."""
    if isinstance(function, np.vectorize):
        return [function.pyfunc]
    if isinstance(function, FunctionType):
        return list(closed_over(function).values())
    if isinstance(function, Dispatch | methodcaller) or type(function).__name__ in _COMPILED:
        return []
    return held_by(function)
