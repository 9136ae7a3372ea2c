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

_SCALARS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_LAZY: tuple[type, ...] = (GeneratorType, map, filter, zip, chain, type(iter([])))


def is_lazy(value: Any) -> bool:
    """Whether `value` is a sequence that is made as it is read, as a bag's partitions are."""
    return isinstance(value, _LAZY) or type(value).__name__ == "_MapChunk"


def convert(value: Any, leaf: Callable[[Any], Any], *, drain: bool = True) -> Any:
    """`value` with `leaf` applied to all that its containers and xarray objects hold.

    A container in which nothing changed is returned itself, and an object that appears twice is
    converted once. Lazy sequences (a bag's partitions) are run to their end, unless `drain` is
    false, which makes them leaves.
    """
    seen: dict[int, tuple[Any, Any]] = {}  # holds the original too, so that its id stays its own

    def visit(item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if id(item) not in seen:
            seen[id(item)] = item, item  # a cycle ends here
            seen[id(item)] = item, rebuild(item)
        return seen[id(item)][1]

    def changes(items: Any) -> dict[Any, Any]:
        return {name: new for name, old in items if (new := visit(old)) is not old}

    def rebuild(item: Any) -> Any:
        if isinstance(item, tuple):
            if not (changed := changes(enumerate(item))):
                return item
            parts = [changed.get(i, old) for i, old in enumerate(item)]
            return getattr(item, "_make", type(item))(parts)
        if isinstance(item, list | dict):
            changed = changes(item.items() if isinstance(item, dict) else enumerate(item))
            item = copy.copy(item) if changed else item
            for name, new in changed.items():
                item[name] = new
            return item
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            changed = changes(
                (f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item)
            )
            item = copy.copy(item) if changed else item
            for name, new in changed.items():
                object.__setattr__(item, name, new)
            return item
        if is_lazy(item):
            return iter([visit(part) for part in item]) if drain else leaf(item)
        if xarray := sys.modules.get("xarray"):
            if isinstance(item, xarray.Variable):
                # An index must stay in pandas.
                if isinstance(item, xarray.IndexVariable) or not changes([(0, data := item.data)]):
                    return item
                # xarray cannot hold a tensor.
                fits = hasattr(new := visit(data), "__array_function__") or np.isscalar(new)
                return item.copy(deep=False, data=new) if fits else item
            if isinstance(item, xarray.DataArray | xarray.Dataset):
                if coords := changes(item.coords.variables.items()):
                    item = item.assign_coords(coords)
                if isinstance(item, xarray.Dataset):
                    data = changes((name, item.variables[name]) for name in item.data_vars)
                    return item.assign(data) if data else item
                new = visit(item.variable)
                return item if new is item.variable else item.copy(deep=False, data=new.data)
        return leaf(item)

    try:
        return visit(value)
    finally:
        seen.clear()  # the closures form a cycle, which would keep device memory until a collection


def holds(value: Any, test: Callable[[Any], bool]) -> bool:
    """Whether `test` is true of anything inside `value`."""
    found = False

    def look(item: Any) -> Any:
        nonlocal found
        found = found or test(item)
        return item

    convert(value, look, drain=False)
    return found
