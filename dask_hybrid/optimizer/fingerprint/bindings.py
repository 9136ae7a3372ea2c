"""Checking, where and when a task runs, that its code is still the code that was fingerprinted.

A worker may have imported a module before it was edited, and a constant may be assigned
between planning and running. Either would file one program's result under another's digest.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from dask_hybrid.optimizer.fingerprint import libraries
from dask_hybrid.optimizer.fingerprint.bytecode import analyse

_DEPTH, _ITEMS = 5, 200
_SCALARS = (str, bytes, int, float, complex, type(None), PurePath, enum.Enum, range)
#: Stands for a name's value when the whole module is meant: the version of a library.
LIBRARY = "<library>"
#: Marks a name that the code itself assigns to, such as a model loaded on first use.
MUTATED = ""


class Binding(NamedTuple):
    module: str
    name: str
    outline: str
    namespace: dict[str, Any] | None = None  # only in the process that planned

    @classmethod
    def of(cls, namespace: dict[str, Any], name: str) -> Binding:
        return cls(str(namespace.get("__name__")), name, _outline_of(namespace, name), namespace)

    def change(self) -> str | None:
        namespace = self.namespace
        if namespace is None:
            if self.module not in sys.modules:
                return None
            namespace = vars(sys.modules[self.module])
        if self.name == LIBRARY:
            if str(libraries.version(self.module)) != self.outline:
                return f"{self.module} is not installed here as it is on the client"
        elif _outline_of(namespace, self.name) != self.outline:
            return (
                f"{self.module}.{self.name} is not what it was when the graph was planned; plan"
                " again, and restart any process that imported it before an edit"
            )
        return None


class Bindings:
    """A guard over the global names that one function or class reads."""

    def __init__(self, bindings: Iterable[Binding], broken: str | None = None) -> None:
        unique = {(each.module, each.name, each.outline): each for each in bindings}
        mutated = {each.name for each in unique.values() if each.outline == MUTATED}
        self.bindings = [each for each in unique.values() if each.name not in mutated]
        self.broken = broken

    def change(self) -> str | None:
        return self.broken or next(filter(None, map(Binding.change, self.bindings)), None)

    def __reduce__(self) -> tuple[Any, ...]:
        # What is in `__main__` travels by value, as it is at this moment.
        importable = [
            each._replace(namespace=None)
            for each in self.bindings
            if each.module != "__main__" and (each.namespace is None or _is_imported(each))
        ]
        return Bindings, (importable, self.change())


@dataclasses.dataclass(frozen=True)
class Uninstalled:
    """Packages that the code imports and the client lacks, such as CuPy."""

    packages: tuple[str, ...]

    def versions_here(self) -> list[str]:
        return [f"{name} {found}" for name in self.packages if (found := libraries.version(name))]

    def change(self) -> str | None:
        for name in self.packages:
            if libraries.location(name) and not libraries.version(name):
                return f"the module {name} is not on the client, so edits to it would go unnoticed"
        return None


def _is_imported(binding: Binding) -> bool:
    return getattr(sys.modules.get(binding.module), "__dict__", None) is binding.namespace


def _outline_of(namespace: dict[str, Any], name: str) -> str:
    text = ascii(_outline(namespace[name], _DEPTH)) if name in namespace else "unset"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _outline(value: Any, depth: int) -> Any:
    """A quick and partial description, of the parts that equal source makes equal everywhere."""
    if isinstance(value, _SCALARS):
        return hex(value) if type(value) is int else value
    if depth == 0 or isinstance(value, ModuleType):
        return None
    inner = partial(_outline, depth=depth - 1)
    if isinstance(value, tuple | list):
        return len(value), [inner(item) for item in value[:_ITEMS]]
    if isinstance(value, set | frozenset):
        return sorted(ascii(inner(item)) for item in value) if len(value) <= _ITEMS else len(value)
    if isinstance(value, dict):
        few = list(value.items()) if len(value) <= _ITEMS else ()
        return len(value), sorted(ascii(inner(item)) for item in few)
    if isinstance(value, FunctionType):
        return _function(value, depth - 1)
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, property):
        return inner(value.fget)
    if isinstance(value, staticmethod | classmethod):
        return inner(value.__func__)
    if isinstance(value, type):
        return _class(value, depth - 1)
    if type(value).__module__ == "numpy" and hasattr(value, "flat"):
        return value.shape, inner(value.flat[:: value.size // _ITEMS + 1].tolist())
    state = getattr(value, "__dict__", {})
    if isinstance(value, SimpleNamespace):
        return inner(state)
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return inner(type(value)), [inner(getattr(value, name, None)) for name in fields]
    if wrapped := state.get("__wrapped__"):
        return _outline(wrapped, depth - 1)
    if libraries.version(type(value).__module__):
        return type(value).__qualname__
    # Private attributes are where objects keep what they load or count as they work.
    public = {k: v for k, v in state.items() if k[0] != "_" and isinstance(v, str | int | float)}
    return inner(type(value)), inner(public)


def _function(function: FunctionType, depth: int) -> Any:
    code = function.__code__
    if libraries.version(function.__globals__.get("__name__")):
        return code.co_name, _outline(vars(function).get("__wrapped__"), depth)
    analysis, cells = analyse(code), []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in analysis.mutated and name != "__class__":
            try:
                cells.append(cell.cell_contents)
            except ValueError:
                continue
    defaults = [v for v in function.__defaults__ or () if not isinstance(v, dict | list | set)]
    parts = (*defaults, function.__kwdefaults__, *cells)
    return analysis.digest, [_outline(part, depth) for part in parts]


def _class(cls: type, depth: int) -> Any:
    members: list[tuple[str, Any]] = []
    mutated: set[str] = set()
    for base in cls.__mro__:
        if libraries.version(base.__module__) is None:
            members += vars(base).items()
    for _, member in members:
        if isinstance(function := getattr(member, "__func__", member), FunctionType):
            mutated |= analyse(function.__code__).mutated
    return cls.__qualname__, [
        (name, _outline(member, depth))
        for name, member in members
        if isinstance(member, FunctionType) or not (name.startswith("_") or name in mutated)
    ]
