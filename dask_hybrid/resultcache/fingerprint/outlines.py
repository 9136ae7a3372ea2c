"""Quick, partial digests, of the parts of a value that equal source makes equal everywhere.

They are taken again for each task, where a fingerprint would cost too much.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from functools import cached_property, partial
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from dask_hybrid.resultcache.fingerprint import distributions
from dask_hybrid.resultcache.fingerprint.bytecode import analyse
from dask_hybrid.resultcache.fingerprint.refusal import kind_of

_DEPTH, _ITEMS = 5, 200
_SCALARS = (str, bytes, int, float, complex, type(None), PurePath, enum.Enum, range)


def outline(value: Any) -> str:
    return hashlib.sha256(ascii(_outline(value, _DEPTH)).encode()).hexdigest()[:16]


def _outline(value: Any, depth: int) -> Any:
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
    if kind_of(value) == "dask_hybrid.functions.hybrid.Hybrid":
        return [inner(part) for part in value.parts()]
    if "__wrapped__" in state:
        return inner(state["__wrapped__"])
    if distributions.version(type(value).__module__):
        return type(value).__qualname__
    # Private attributes are where objects keep what they load or count as they work.
    changing = _self_assigned(type(value))
    public = {k: v for k, v in state.items() if k[0] != "_" and k not in changing}
    return inner(type(value)), inner(public)


def _function(function: FunctionType, depth: int) -> Any:
    code = function.__code__
    if distributions.version_of_namespace(function.__globals__):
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
    changing = _self_assigned(cls)
    return cls.__qualname__, [
        (name, _outline(member, depth))
        for name, member in _members(cls)
        if isinstance(member, FunctionType) or not (name.startswith("_") or name in changing)
    ]


def _members(cls: type) -> list[tuple[str, Any]]:
    bases = [base for base in cls.__mro__ if distributions.version(base.__module__) is None]
    return [member for base in bases for member in vars(base).items()]


def _self_assigned(cls: type) -> set[str]:
    """The attributes that an object changes as it works."""
    names: set[str] = set()
    for name, member in _members(cls):
        function = getattr(member, "__func__", member)
        if isinstance(member, cached_property):
            names.add(name)
        elif isinstance(function, FunctionType) and name not in ("__init__", "__post_init__"):
            names |= analyse(function.__code__).mutated
    return names
