"""Walking a task: its function and arguments, the tasks nested in it, and what a callable holds.

The search for hybrid functions, the search for files and the check for purity are all subclasses
of `TaskWalker`. The scheduler runs the first two on every task of a graph.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from tlz import curry

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, Task, TaskRef, _execute_subgraph
from dask_hybrid.core.graph.fused import Program
from dask_hybrid.core.graph.protocols import Key, RunsTasks, declares
from dask_hybrid.core.hashing.code import closed_over

#: How deep to look inside values, and at how many items of each. Nested tasks do not count.
DEPTH, BREADTH = 8, 32
#: Types that hold nothing.
SCALARS: frozenset[type] = frozenset({int, float, bool, bytes, slice, type(None), np.ndarray})
_CONTAINERS = (list, tuple, dict, set, frozenset)
# The globals of their functions hold nothing of the user's.
_LIBRARIES = sys.stdlib_module_names | {
    *("dask", "distributed", "fsspec", "numpy", "pandas", "scipy", "sklearn", "toolz", "torch"),
    "xarray",
}


class InnerTasks(NamedTuple):
    """The tasks inside a fused one, and what it gives them under which keys."""

    tasks: Mapping[Key, GraphNode]
    names: Sequence[Key]
    arguments: Sequence[Any]


def inner_tasks(task: Task) -> InnerTasks | None:
    """What `task` is made of, if Dask or the optimizer fused it."""
    if task.func is _execute_subgraph:
        return InnerTasks(task.args[0], task.args[2], task.args[3:])
    if declares(task.func, RunsTasks):
        return InnerTasks(*task.func.subgraph(), task.args)  # type: ignore[attr-defined, call-arg]
    return None


class TaskWalker:
    """Calls `visit` for each thing in a task that is neither a task nor a container."""

    #: Types that are skipped at once.
    ignored: frozenset[type] = SCALARS | {str, TaskRef, Alias}

    def walk(self, items: Iterable[Any], depth: int = DEPTH) -> None:
        ignored = self.ignored
        for item in items:
            kind = type(item)
            if kind in ignored:
                continue
            if isinstance(item, Task):
                self.visit_task(item, depth)
            elif kind is DataNode:
                self.visit_data(item.value, depth)
            elif not isinstance(item, _CONTAINERS):
                self.visit(item, depth)
            elif depth:
                self.visit_items(item.values() if isinstance(item, dict) else item, depth - 1)

    def visit_task(self, task: Task, depth: int) -> None:
        if task.func is _execute_subgraph:
            self.walk((*task.args[0].values(), *task.args[3:]), depth)
        elif isinstance(task.func, Program):
            self.walk((*task.func.subgraph()[0].values(), *task.args), depth)
        else:
            self.walk((task.func, *task.args, *task.kwargs.values()), depth)

    def visit_data(self, value: Any, depth: int) -> None:
        self.walk((value,), depth)

    def visit_items(self, items: Iterable[Any], depth: int) -> None:
        """A long container is data, whose start tells enough. Loop only over a copy of `items`."""
        self.walk(start_of(items), depth)

    def visit(self, item: Any, depth: int) -> None:
        raise NotImplementedError


def start_of(items: Iterable[Any], count: int = BREADTH) -> list[Any]:
    """The first of `items`, which another thread may be changing."""
    # `chain` puts off making the iterator until `list` runs, which no other thread interrupts.
    return list(islice(chain(items), count))


def held_by(value: Any) -> list[Any]:
    """The values that a callable or an object carries with it."""
    if isinstance(value, partial | curry):
        given = (*value.args, *(value.keywords or {}).values())
        return [value.func, *given, *(part for each in given for part in _planned_by(each))]
    if isinstance(value, MethodType):
        return _attributes(value.__self__)
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return [*vars(value).values(), *closed_over(value).values(), *defaults]
    return _attributes(value)


def reachable_from(function: Any) -> list[Any]:
    """`held_by`, and the globals and methods that the user's code in `function` names."""
    held = held_by(function)
    if isinstance(function, FunctionType):
        return [*held, *_globals_named_by(function, held)]
    if isinstance(function, MethodType):
        return [*_methods(function.__self__, function.__func__), *held]
    if isinstance(function, partial | curry):
        return held
    return [*_methods(function, type(function).__call__), *held]


def is_users(module: Any) -> bool:
    """Whether the module of this name may hold the user's steps and hybrid functions.

    Unlike `distributions.is_local`, it allows for an installed package, and reads no file.
    """
    return str(module).partition(".")[0] not in _LIBRARIES


def _planned_by(value: Any) -> list[Any]:
    """flox calls the functions in its `Aggregation`s and `Scan`s, which may be the user's."""
    is_plan = any(base.__module__ == "flox.aggregations" for base in type(value).__mro__)
    return _attributes(value) if is_plan else []


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, type):
        return []
    values = start_of(getattr(value, "__dict__", {}).values())
    for cls in type(value).__mro__[:-1]:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                values.append(getattr(value, name, None))
    if type(value).__module__ == "cytoolz.functoolz":  # compiled, with neither slots nor a dict
        values += [getattr(value, name, None) for name in ("func", "first", "funcs")]
    return values


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _globals_named_by(function: FunctionType, held: list[Any]) -> list[Any]:
    """What a user's ``lambda x: f(x, 2)`` or ``lambda x: filters.f(x, 2)`` reaches by name."""
    if not is_users(function.__module__):
        return []
    names = dict.fromkeys(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    modules, seen = [*values, *held], set()
    for module in modules:
        if type(module) is ModuleType and module not in seen and is_users(module.__name__):
            seen.add(module)
            inside = [vars(module)[name] for name in names if name in vars(module)]
            values += inside
            modules += inside
    return values


def _methods(instance: Any, method: Any) -> list[Any]:
    """`method`, and the other methods of `instance` that it calls."""
    cls = instance if isinstance(instance, type) else type(instance)
    bases = [base for base in cls.__mro__[-2::-1] if is_users(base.__module__)]
    members = {name: member for base in bases for name, member in vars(base).copy().items()}
    methods = [method]
    for each in methods:
        if members and isinstance(each := getattr(each, "__func__", each), FunctionType):
            methods += [members.pop(name) for name in _names(each.__code__) if name in members]
    return methods
