"""Finding the hybrid functions inside a task.

Annotations do not survive Dask's optimisation, so the task itself is searched.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from dask._task_spec import Alias, DataNode, Task, TaskRef, _execute_subgraph

from dask_hybrid.declare.bodies import closed_over
from dask_hybrid.declare.hybrid import Hybrid

# How deep to look inside values, and at how many items of each. Nested tasks do not count.
_DEPTH, _BREADTH = 8, 32
_INERT = frozenset(
    {int, float, bool, str, bytes, slice, type, type(None), TaskRef, Alias}
    | {BuiltinFunctionType, np.ndarray, np.ufunc}
)
_LIBRARY_CODE = ("dask.", "distributed.", "numpy", "pandas", "scipy", "xarray", "toolz", "torch")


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
    if isinstance(function, partial):
        return _Parts([function.func, *function.args, *function.keywords.values()])
    if isinstance(function, MethodType):
        return _Parts([function.__func__, *_attributes(function.__self__)])
    parts = _Parts(_attributes(function))
    if isinstance(function, FunctionType):
        parts += [*closed_over(function), *(function.__defaults__ or ())]
        if not (function.__module__ or "").startswith(_LIBRARY_CODE):
            # A user's `lambda x: f(x, 2)` reaches f through its globals.
            named = (function.__globals__.get(name) for name in function.__code__.co_names)
            parts += [value for value in named if callable(value)]
    elif isinstance(inner := getattr(function, "_partial", None), partial):  # toolz.curry
        parts.append(inner)
    return parts


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, type):
        return []
    values = list(islice(getattr(value, "__dict__", {}).values(), _BREADTH))
    for cls in type(value).__mro__[:-1]:
        slots = vars(cls).get("__slots__", ())
        values += [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return values
