"""Recognising Dask's own slicing, joining and transposing, which only move values.

They give the same bits on either device, so the scheduler runs them where their input is, and a
GPU worker runs them on the device.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from dask.utils import M

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import Alias, DataNode, GraphNode, NestedContainer, Task


def callee(func: Any, args: Sequence[Any]) -> Any:
    """The function that ``func(*args)`` comes down to, behind wrappers that only pass arguments."""
    while True:
        if type(func) is partial:
            func, args = func.func, (*func.args, *args)
        elif args and qualified_name(func) in _compat.CALLS_FIRST_ARGUMENT:
            func, args = args[0], ()
            func = func.value if isinstance(func, DataNode) else func
        else:
            return func


def is_slicing(function: Any) -> bool:
    return function is operator.getitem or qualified_name(function) in _compat.SLICING


def is_rearranging(function: Any) -> bool:
    return (
        is_slicing(function)
        or qualified_name(function) in _compat.JOINING
        or function is np.concatenate
        or function is np.transpose
        or function is M.reshape
    )


def is_container(task: Task) -> bool:
    """Whether `task` only hands on its arguments, alone or in a list, a tuple or a dict."""
    if task.func is tuple or task.func is list:
        return all(isinstance(arg, Task) and is_container(arg) for arg in task.args)
    return (
        isinstance(task, NestedContainer)
        or task.func is _compat._identity_cast
        or qualified_name(task.func) == _compat.IDENTITY
    )


def only_rearranges(node: Any, given: dict[Any, Any] | None = None) -> bool:
    """Whether a task does nothing but slice and join. `given` are a fused task's arguments."""
    if not isinstance(node, Task):
        return isinstance(node, Alias) or given is not None
    given = given or {}
    if node.func is _compat._execute_subgraph:
        inner, _, names, *arguments = node.args
        return all(only_rearranges(part, given) for part in arguments) and all(
            only_rearranges(part, dict(zip(names, arguments, strict=True)))
            for part in inner.values()
        )
    args = [
        given.get(arg.key, arg) if isinstance(arg, _compat.TaskRef) else arg for arg in node.args
    ]
    return (is_container(node) or is_rearranging(callee(node.func, args))) and all(
        only_rearranges(arg, given) for arg in node.args if isinstance(arg, GraphNode)
    )


def qualified_name(function: Any) -> str | None:
    """Where a Python function was written, whatever it wraps or claims to be."""
    if type(function) is not FunctionType:
        return None
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
