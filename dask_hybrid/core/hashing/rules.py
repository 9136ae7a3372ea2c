"""Which rule describes which type to the hasher."""

from __future__ import annotations

import dataclasses
import enum
import functools
import io
import logging
import os
import pathlib
import random
import threading
import types
import weakref
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from dask_hybrid.core.hashing import arrays, functions, modules, objects
from dask_hybrid.core.hashing.errors import UnhashableError, kind_of
from dask_hybrid.core.hashing.hasher import Hasher, Inline, Rule


def _by(*attributes: str) -> Rule:
    state = attrgetter(*attributes)
    return lambda hasher, value: hasher.add((type(value), state(value)))


def _refuse(advice: str) -> Rule:
    def rule(hasher: Hasher, value: Any) -> None:
        raise UnhashableError(f"a {kind_of(value)} {advice}")

    return rule


def _add_memoized(hasher: Hasher, wrapper: Any) -> None:
    if not modules.add_by_name(hasher, wrapper):
        hasher.add(wrapper.__wrapped__)
        hasher.note("memos", wrapper)


def _add_cached_property(hasher: Hasher, member: Any) -> None:
    hasher.add((type(member), member.func))
    hasher.note("assigned", {member.attrname})
    if code := getattr(member.func, "__code__", None):
        hasher.note("lazy_loaders", code)


def _add_curry(hasher: Hasher, curry: Any) -> None:
    if not modules.add_by_name(hasher, curry):
        objects.add_partial(hasher, curry)


_ON_THE_CLUSTER = _refuse("stands for state on the cluster; pass the value that it holds")
_LAZY = _refuse("is computed inside the step; pass it as an argument of the Dask call instead")
_ITERATOR = _refuse("is used up as it is read; pass a list")

# Loggers and the like, whose state never reaches a result.
_REPORTERS = (
    *("loguru.Logger", "structlog.BoundLoggerBase", "structlog.BoundLoggerLazyProxy"),
    *("rich.Console", "tqdm.tqdm"),
)

# For these types alone: a subclass may add state and behaviour.
_EXACT: dict[type, Rule | Inline] = {
    str: objects.add_text,
    bytes: objects.add_bytes,
    bytearray: objects.add_bytes,
    memoryview: objects.add_memoryview,
    complex: Inline(lambda hasher, value: hasher.tag(f"complex {value!r}")),
    slice: Inline(lambda hasher, s: hasher.add((slice, s.start, s.stop, s.step))),
    tuple: objects.add_sequence,
    list: objects.add_sequence,
    dict: objects.add_mapping,
    set: objects.add_set,
    frozenset: objects.add_set,
    object: objects.add_kind,
    types.MappingProxyType: objects.add_mapping,
    types.FunctionType: functions.add_function,
    types.MethodType: objects.add_method,
    types.GeneratorType: _ITERATOR,
    weakref.ref: lambda hasher, reference: hasher.add(("weak", reference())),
    weakref.WeakKeyDictionary: objects.add_mapping,
    weakref.WeakValueDictionary: objects.add_mapping,
    weakref.WeakSet: objects.add_set,
    type(threading.Lock()): objects.add_kind,
    type(threading.RLock()): objects.add_kind,
    threading.local: objects.add_kind,
    type(os.environ): objects.add_environment,
    type(functools.cache(len)): _add_memoized,
}

# For these types and their subclasses. Those of libraries are given by package and name, so
# that nothing is imported for the sake of this table.
_INHERITED: dict[type | str, Rule | Inline] = {
    type: modules.add_class,
    types.ModuleType: modules.add_module,
    types.BuiltinFunctionType: objects.add_builtin,
    property: _by("fget", "fset", "fdel"),
    staticmethod: _by("__func__"),
    classmethod: _by("__func__"),
    functools.cached_property: _add_cached_property,
    functools.singledispatchmethod: _by("dispatcher"),
    functools.partial: objects.add_partial,
    functools.partialmethod: objects.add_partial,
    enum.Enum: objects.add_enum,
    dataclasses.Field: objects.add_field,
    pathlib.PurePath: objects.add_path,
    os.DirEntry: objects.add_path,
    io.IOBase.__base__: objects.add_stream,  # type: ignore[dict-item]
    logging.Logger: objects.add_kind,
    logging.LoggerAdapter: objects.add_kind,
    logging.Handler: objects.add_kind,
    random.Random: objects.add_generator,
    **dict.fromkeys(_REPORTERS, objects.add_kind),
    threading.Semaphore: objects.add_kind,
    "typing.TypeVar": _by("__name__"),
    "typing.ForwardRef": _by("__forward_arg__"),
    "dask.SerializableLock": objects.add_kind,
    "xarray.SerializableLock": objects.add_kind,
    "dask.DelayedLeaf": _by("_obj"),
    "dask.DaskMethodsMixin": _LAZY,
    "distributed.Lock": objects.add_kind,
    "distributed.Semaphore": objects.add_kind,
    **dict.fromkeys(
        (f"distributed.{n}" for n in ("Actor", "Client", "Event", "Future", "Queue", "Variable")),
        _ON_THE_CLUSTER,
    ),
    "toolz.curry": _add_curry,
    "cytoolz.curry": _add_curry,
    "numba.Dispatcher": _by("py_func", "targetoptions", "locals"),
    "numpy.ndarray": arrays.add_ndarray,
    "numpy.generic": arrays.add_scalar,
    "numpy.dtype": arrays.add_dtype,
    "numpy.RandomState": arrays.add_random_state,
    "numpy.BitGenerator": objects.add_generator,
    "numpy.vectorize": arrays.add_vectorized,
    "pyarrow.Array": arrays.add_arrow_array,
    "pyarrow.Buffer": arrays.add_arrow_buffer,
    "torch.Tensor": arrays.add_tensor,
    "torch.Generator": objects.add_generator,
}


def rule_for(cls: type, more: Mapping[str, Rule | Inline] = {}) -> Rule | Inline:
    """The rule for `cls`. `more` has those of a higher package, by package and name."""
    if cls in _EXACT:
        return _EXACT[cls]
    if "cython_function" in cls.__name__:  # Each release of Cython has its own type.
        return objects.add_cython
    for base in cls.__mro__:
        name = f"{str(base.__module__).partition('.')[0]}.{base.__name__}"
        if rule := _INHERITED.get(base) or _INHERITED.get(name) or more.get(name):
            return rule
    return objects.add_object
