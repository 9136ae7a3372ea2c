"""Which of the functions inside a task are declared, which are Dask's own, and which are neither.

Anything unknown is a stranger: it may have side effects.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from dask.utils import Dispatch, apply, methodcaller

from dask_hybrid._compat import Alias, DataNode, Task, TaskRef
from dask_hybrid.functions.bodies import closed_over
from dask_hybrid.functions.find import Finder
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.step import Step, step_of

_INERT = frozenset(
    {int, float, bool, str, bytes, slice, type(None), TaskRef, Alias, np.ndarray, np.dtype}
)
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
_DATA_BREADTH = 32


class Traits(NamedTuple):
    """What a task calls, beyond Dask's pure operations."""

    steps: tuple[Step, ...] = ()
    hybrids: tuple[Hybrid, ...] = ()
    strangers: tuple[Any, ...] = ()
    library: tuple[Any, ...] = ()  # trusted only in the tasks of a collection
    one_shot: bool = False  # it holds an iterator, which a second run would find empty


NOTHING = Traits()


class PurityScanner:
    """Looks at each callable once. Keep it for one graph only."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Traits]] = {}
        self._finder = Finder()

    def scan(self, *items: Any) -> Traits:
        found = NOTHING
        stack = list(items)
        while stack:
            item = stack.pop()
            kind = type(item)
            if kind in _INERT:
                continue
            if isinstance(item, Task):
                stack += (*item.args, *item.kwargs.values(), item.func)
                if item.func is apply and isinstance(item.args[0], TaskRef | Alias):
                    found = _merge(found, Traits(strangers=(apply,)))
            elif kind is DataNode:
                stack += _some_of(item.value)
            elif kind is tuple or kind is list or kind is set or kind is frozenset:
                if not _INERT.issuperset(map(type, item)):
                    stack += item
            elif kind is dict:
                stack += item.values()
            elif callable(item):
                if (traits := self._callable(item)) is not NOTHING:
                    found = traits if found is NOTHING else _merge(found, traits)
            elif isinstance(item, Iterator):
                found = found._replace(one_shot=True)
        if found.library and all(map(_is_frame_reader, items)):
            return found._replace(library=())
        return found

    def _callable(self, function: Any) -> Traits:
        if (seen := self._seen.get(id(function))) is None:
            self._seen[id(function)] = function, NOTHING  # recursion ends here
            traits = self._examine(function)
            seen = self._seen[id(function)] = function, traits if any(traits) else NOTHING
        return seen[1]

    def _examine(self, function: Any) -> Traits:
        if step := step_of(function):
            # The promise covers whatever is passed to a step, unless that is declared otherwise.
            given = self.scan(*_held_by(function)) if type(function) is partial else NOTHING
            steps = tuple(dict.fromkeys((step, *given.steps)))
            return Traits(steps, self._finder.search(function), one_shot=given.one_shot)
        if type(function) is partial:
            return self.scan(*_held_by(function))
        package, name = _identify(function)
        if package == "builtins" and name in _BUILTINS:
            return NOTHING
        if package == "operator" and not _IN_PLACE.fullmatch(name):
            return NOTHING
        if (package in _PURE or package in _LIBRARIES) and not _EFFECTS.search(_snake(name)):
            inside = self.scan(*_held_by(function))
            return inside if package in _PURE else _merge(inside, Traits(library=(function,)))
        return Traits(hybrids=self._finder.search(function), strangers=(function,))


def _merge(one: Traits, other: Traits) -> Traits:
    parts = (
        tuple({id(each): each for each in (*ours, *theirs)}.values()) if theirs else ours
        for ours, theirs in zip(one[:4], other[:4], strict=True)
    )
    return Traits(*parts, one.one_shot or other.one_shot)  # type: ignore[call-arg, arg-type]


def _is_frame_reader(item: Any) -> bool:
    """`dd.read_json` hands pandas' reader to a delayed call, which is not the user's choice."""
    function = item.func if isinstance(item, Task) else None
    return isinstance(function, FunctionType) and function.__module__ == "dask.dataframe.io.json"


def _some_of(data: Any) -> Iterable[Any]:
    """Data is passed to functions and not called, so its start tells enough."""
    if type(data) in (list, tuple):
        return data[:_DATA_BREADTH]
    return islice(data.values(), _DATA_BREADTH) if type(data) is dict else (data,)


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


def _held_by(function: Any) -> list[Any]:
    """What a trusted callable may go on to call."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        return closed_over(function)
    if isinstance(function, np.vectorize):
        return [function.pyfunc]
    if isinstance(function, type | Dispatch) or type(function).__name__ in _COMPILED:
        return []
    owner = function.__self__ if isinstance(function, MethodType) else function
    if isinstance(owner, type | methodcaller):
        return []
    names = [name for cls in type(owner).__mro__ for name in vars(cls).get("__slots__", ())]
    if "toolz" in type(owner).__module__:  # its compiled combinators have neither slots nor dict
        names += ["func", "args", "keywords", "first", "funcs"]
    held = [getattr(owner, name, None) for name in names if not name.startswith("__")]
    return [*getattr(owner, "__dict__", {}).values(), *held]
