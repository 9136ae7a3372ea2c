"""Finding the hybrid functions inside a task.

Annotations do not survive Dask's optimisation, so the task itself is searched.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from tlz import curry

from dask_hybrid._compat import Alias, DataNode, Task, TaskRef, _execute_subgraph
from dask_hybrid.functions.bodies import closed_over
from dask_hybrid.functions.hybrid import Hybrid

# How deep to look inside values, and at how many items of each. Nested tasks do not count.
_DEPTH, _BREADTH = 8, 32
_INERT = frozenset(
    {int, float, bool, str, bytes, slice, type, type(None), TaskRef, Alias}
    | {BuiltinFunctionType, np.ndarray, np.ufunc}
)
# Their globals hold no function of the user's.
_LIBRARIES = sys.stdlib_module_names | {
    *("dask", "distributed", "numpy", "pandas", "scipy", "sklearn", "toolz", "torch", "xarray")
}


def hybrids_in(task: Any) -> tuple[Hybrid, ...]:
    """The hybrid functions that a task or a callable would call."""
    return Finder().search(task)


class Finder:
    """Searches many tasks, and each callable that they share once. Keep it for one graph only."""

    def __init__(self) -> None:
        self._callables: dict[int, tuple[Any, tuple[Hybrid, ...]]] = {}

    def search(self, task: Any, depth: int = _DEPTH) -> tuple[Hybrid, ...]:
        found: dict[Hybrid, None] = {}
        stack = [(task, depth)]
        while stack:
            item, depth = stack.pop()
            if type(item) in _INERT:
                continue
            if isinstance(item, Task):
                if item.func is _execute_subgraph:
                    parts = [*item.args[0].values(), *item.args[3:]]
                else:
                    parts = [item.func, *item.args, *item.kwargs.values()]
                stack += [(part, depth) for part in reversed(parts) if type(part) not in _INERT]
            elif isinstance(item, Hybrid):
                found[item] = None
            elif not depth:
                continue
            elif callable(item) and not isinstance(item, DataNode):
                if id(item) not in self._callables:
                    self._callables[id(item)] = item, ()  # recursion ends here
                    inside = self.search(_held_by(item), depth)
                    self._callables[id(item)] = item, inside
                if inside := self._callables[id(item)][1]:
                    found.update(dict.fromkeys(inside))
            else:
                stack += [(part, depth - 1) for part in _contents(item)]
        return tuple(found)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, DataNode):
        return (value.value,)
    if type(value) is _Parts:
        return value
    if isinstance(value, tuple | list):
        return value[:_BREADTH]
    return islice(value.values(), _BREADTH) if isinstance(value, dict) else ()


class _Parts(list[Any]):
    """What a callable holds, all of which is searched."""


def _held_by(function: Any) -> _Parts:
    if isinstance(function, partial | curry):
        return _Parts([function.func, *function.args, *(function.keywords or {}).values()])
    if isinstance(function, MethodType):
        return _Parts(_methods(function.__self__, function.__func__))
    if isinstance(function, FunctionType):
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        held = [*_attributes(function), *closed_over(function), *defaults]
        return _Parts([*held, *_named_by(function, held)])
    return _Parts(_methods(function, type(function).__call__))


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _named_by(function: FunctionType, held: list[Any]) -> list[Any]:
    """What a user's ``lambda x: f(x, 2)`` or ``lambda x: filters.f(x, 2)`` reaches by name."""
    if not _is_users(function.__module__):
        return []
    names = dict.fromkeys(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules, seen = [*values, *held], set()
    for module in modules:
        if type(module) is ModuleType and module not in seen and _is_users(module.__name__):
            seen.add(module)
            inside = [vars(module)[name] for name in names if name in vars(module)]
            values += inside
            modules += inside
    return values


def _methods(instance: Any, method: Any) -> list[Any]:
    """`method`, what `instance` holds, and the other methods that it calls."""
    cls = instance if isinstance(instance, type) else type(instance)
    members = {
        k: v for c in cls.__mro__[-2::-1] if _is_users(c.__module__) for k, v in vars(c).items()
    }
    methods = [method]
    for each in methods:
        if members and isinstance(each := getattr(each, "__func__", each), FunctionType):
            methods += [members.pop(name) for name in _names(each.__code__) if name in members]
    return [*methods, *_attributes(instance)]


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, type):
        return []
    values = list(islice(getattr(value, "__dict__", {}).values(), _BREADTH))
    for cls in type(value).__mro__[:-1]:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                values.append(getattr(value, name, None))
    return values
