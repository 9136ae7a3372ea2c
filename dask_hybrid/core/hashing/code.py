"""The short digest of a function's code, under which its durations are learned.

It is taken whenever a hybrid function is defined, so it must be cheap. The history on disk holds
these digests, so they must not change.
"""

from __future__ import annotations

import hashlib
import inspect
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

_DEPTH = 3  # of functions that close over functions


def code_digest(*bodies: Any) -> str:
    """A digest of what the bodies do, which is equal across processes.

    It ignores the values that they close over, which often change with each iteration.
    """
    outlines = [_outline(body, _DEPTH) for body in bodies]
    return hashlib.blake2b(repr(outlines).encode(), digest_size=6).hexdigest()


def closed_over(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that `function` uses, with their values."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_outline(c, depth) for c in value.co_consts]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if not callable(value):
        return repr(value)
    if isinstance(value, partial):
        return _outline(value.func, depth)
    value = inspect.unwrap(getattr(value, "__func__", value))
    if not isinstance(value, FunctionType):
        return getattr(value, "__name__", type(value).__name__)
    inner = [part for part in closed_over(value).values() if callable(part)] if depth else []
    return _outline(value.__code__, depth), [_outline(part, depth - 1) for part in inner]
