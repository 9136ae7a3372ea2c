"""Reaching the arrays inside arguments and results."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from types import GeneratorType
from typing import Any

import numpy as np

MOST_PARTS = 32  # of a tuple, list or dict that stays on the device, or whose arrays are kept there
MOST_MERGED = 2048  # of a tuple, as which merged tasks give their results

SCALARS = frozenset({int, float, bool, str, bytes, complex, slice, type(None)})
_LAZY: tuple[type, ...] = (GeneratorType, map, filter, zip, chain, type(iter([])))

Position = tuple[int, int]


def is_lazy(value: Any) -> bool:
    """Whether `value` is a sequence that is made as it is read, as a bag's partitions are."""
    return isinstance(value, _LAZY) or type(value).__name__ == "_MapChunk"


def is_plain_container(value: Any) -> bool:
    is_named = isinstance(value, tuple) and hasattr(value, "_make")
    return is_named or type(value) in (tuple, list, dict)


def is_small_container(value: Any) -> bool:
    most = MOST_MERGED if type(value) is tuple else MOST_PARTS
    return is_plain_container(value) and len(value) <= most


def package_of(value: Any) -> str:
    """The package that defines the class of `value`."""
    return str(type(value).__module__).partition(".")[0]


def convert(value: Any, leaf: Callable[[Any], Any], *, drain: bool = False) -> Any:
    """`value` with `leaf` applied to all that its containers and xarray objects hold.

    A container in which nothing changed is returned itself, and an object that appears twice is
    converted once. Lazy sequences (a bag's partitions) are leaves, unless `drain` is true, which
    runs them to their end.
    """
    if _is_leaf(value):
        return leaf(value)
    return _Conversion(leaf, drain).visit(value)


def leaves(value: Any) -> list[Any]:
    """What `convert` would visit in `value`, in the same order for equal values."""
    if _is_leaf(value):
        return [value]
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    convert(value, collect)
    return found


def numbered_leaves(value: Any) -> list[tuple[Position, Any]]:
    """Each leaf with its number and how many there are.

    An object that appears twice is one leaf, and becomes two if the value is spilled and read back.
    With the count, no position of the old value then matches one of the new.
    """
    found = leaves(value)
    return [((index, len(found)), leaf) for index, leaf in enumerate(found)]


def holds(value: Any, test: Callable[[Any], bool]) -> bool:
    """Whether `test` is true of anything inside `value`."""
    return any(map(test, leaves(value)))


def _is_leaf(value: Any) -> bool:
    """A short cut for what most tasks take and give."""
    return type(value).__name__ in ("ndarray", "DeviceArray", "GuardedArray", "Tensor")


class _Conversion:
    """Not nested functions, whose cycle would keep device memory until a garbage collection."""

    def __init__(self, leaf: Callable[[Any], Any], drain: bool) -> None:
        self._leaf = leaf
        self._drain = drain
        self._seen: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id unique

    def visit(self, item: Any) -> Any:
        if type(item) in SCALARS:
            return item
        if (seen := self._seen.get(id(item))) is None:
            self._seen[id(item)] = item, item  # a cycle ends here
            seen = self._seen[id(item)] = item, _rebuilder(type(item))(self, item)  # type: ignore[arg-type]
        return seen[1]

    def _changes(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {name: new for name, old in items if (new := self.visit(old)) is not old}

    def other(self, item: Any) -> Any:
        if self._drain and is_lazy(item):
            return iter([self.visit(part) for part in item])
        return self._leaf(item)

    def parts(self, item: Any) -> Any:
        parts = list(map(self.visit, item))
        if all(map(operator.is_, parts, item)):
            return item
        return getattr(item, "_make", type(item))(parts)

    def items(self, item: Any) -> Any:
        if not item:
            return item
        changed = self._changes(item.items() if isinstance(item, dict) else enumerate(item))
        item = copy.copy(item) if changed else item
        for name, new in changed.items():
            item[name] = new
        return item

    def fields(self, item: Any) -> Any:
        names = getattr(item, "__dataclass_fields__", None) or vars(item)
        changed = self._changes((name, getattr(item, name, None)) for name in names)
        item = copy.copy(item) if changed else item
        for name, new in changed.items():
            object.__setattr__(item, name, new)
        return item

    def index(self, variable: Any) -> Any:
        return variable  # it must stay in pandas

    def variable(self, variable: Any) -> Any:
        data = variable.data
        new = self.visit(data)
        # xarray cannot hold a tensor.
        fits = hasattr(new, "__array_function__") or np.isscalar(new)
        return variable.copy(deep=False, data=new) if fits and new is not data else variable

    def labelled(self, item: Any) -> Any:
        if coords := self._changes(item.coords.variables.items()):
            item = item.assign_coords(coords)
        if hasattr(type(item), "data_vars"):
            data = self._changes((name, item.variables[name]) for name in item.data_vars)
            return item.assign(data) if data else item
        new = self.visit(item.variable)
        return item if new is item.variable else item.copy(deep=False, data=new.data)


_REBUILDERS = {
    "builtins.tuple": _Conversion.parts,
    "builtins.list": _Conversion.items,
    "builtins.dict": _Conversion.items,
    "flox.MultiArray": _Conversion.fields,  # the partial sums of a grouped variance
    "xarray.IndexVariable": _Conversion.index,
    "xarray.Variable": _Conversion.variable,
    "xarray.DataArray": _Conversion.labelled,
    "xarray.Dataset": _Conversion.labelled,
}


@lru_cache(256)
def _rebuilder(kind: type) -> Callable[[_Conversion, Any], Any]:
    for base in kind.__mro__:
        if found := _REBUILDERS.get(f"{str(base.__module__).partition('.')[0]}.{base.__name__}"):
            return found
    return _Conversion.fields if dataclasses.is_dataclass(kind) else _Conversion.other
