"""Reaching the arrays inside arguments and results."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable
from itertools import chain
from types import GeneratorType
from typing import Any

import numpy as np

MOST_PARTS = 32  # of a tuple, list or dict that stays on the device, or whose arrays are kept there

_SCALARS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_LAZY: tuple[type, ...] = (GeneratorType, map, filter, zip, chain, type(iter([])))


def is_lazy(value: Any) -> bool:
    """Whether `value` is a sequence that is made as it is read, as a bag's partitions are."""
    return isinstance(value, _LAZY) or type(value).__name__ == "_MapChunk"


def is_small_container(value: Any) -> bool:
    return (type(value) in (tuple, list, dict) or is_namedtuple(value)) and len(value) <= MOST_PARTS


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def convert(value: Any, leaf: Callable[[Any], Any], *, drain: bool = True) -> Any:
    """`value` with `leaf` applied to all that its containers and xarray objects hold.

    A container in which nothing changed is returned itself, and an object that appears twice is
    converted once. Lazy sequences (a bag's partitions) are run to their end, unless `drain` is
    false, which makes them leaves.
    """
    return _Conversion(leaf, drain).visit(value)


class _Conversion:
    """Not nested functions, whose cycle would keep device memory until a garbage collection."""

    def __init__(self, leaf: Callable[[Any], Any], drain: bool) -> None:
        self._leaf = leaf
        self._drain = drain
        self._seen: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id unique

    def visit(self, item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = item, item  # a cycle ends here
            self._seen[id(item)] = item, self._rebuild(item)
        return self._seen[id(item)][1]

    def _changes(self, items: Any) -> dict[Any, Any]:
        return {name: new for name, old in items if (new := self.visit(old)) is not old}

    def _rebuild(self, item: Any) -> Any:
        if isinstance(item, tuple):
            if not (changed := self._changes(enumerate(item))):
                return item
            parts = [changed.get(i, old) for i, old in enumerate(item)]
            return getattr(item, "_make", type(item))(parts)
        if isinstance(item, list | dict):
            changed = self._changes(item.items() if isinstance(item, dict) else enumerate(item))
            item = copy.copy(item) if changed else item
            for name, new in changed.items():
                item[name] = new
            return item
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = dataclasses.fields(item)
            changed = self._changes((f.name, getattr(item, f.name, None)) for f in fields)
            item = copy.copy(item) if changed else item
            for name, new in changed.items():
                object.__setattr__(item, name, new)
            return item
        if self._drain and is_lazy(item):
            return iter([self.visit(part) for part in item])
        if xarray := sys.modules.get("xarray"):
            if isinstance(item, xarray.Variable):
                # An index must stay in pandas.
                return item if isinstance(item, xarray.IndexVariable) else self._variable(item)
            if isinstance(item, xarray.DataArray | xarray.Dataset):
                return self._labelled(item, is_dataset=isinstance(item, xarray.Dataset))
        return self._leaf(item)

    def _variable(self, variable: Any) -> Any:
        data = variable.data
        new = self.visit(data)
        # xarray cannot hold a tensor.
        fits = hasattr(new, "__array_function__") or np.isscalar(new)
        return variable.copy(deep=False, data=new) if fits and new is not data else variable

    def _labelled(self, item: Any, is_dataset: bool) -> Any:
        if coords := self._changes(item.coords.variables.items()):
            item = item.assign_coords(coords)
        if is_dataset:
            data = self._changes((name, item.variables[name]) for name in item.data_vars)
            return item.assign(data) if data else item
        new = self.visit(item.variable)
        return item if new is item.variable else item.copy(deep=False, data=new.data)


def leaves(value: Any) -> list[Any]:
    """What `convert` would visit in `value`, in the same order for equal values."""
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    convert(value, collect, drain=False)
    return found


Position = tuple[int, int]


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
