"""The hasher's rules for values, and `rule_for`, which says which rule describes which type.

Python's own values and arrays have rules of their own. Any other object counts by what pickle
would send, and by what pickle would drop.
"""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import io
import logging
import mmap
import os
import pathlib
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from types import BuiltinFunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from dask_hybrid.core.hashing import UnhashableError, distributions, functions, kind_of
from dask_hybrid.core.hashing.code import analyse
from dask_hybrid.core.hashing.hasher import (
    HOLDS_THREAD_LOCAL,
    LONGEST_PATH,
    SAMPLE,
    Hasher,
    Inline,
    Notes,
    Rule,
    gather,
)
from dask_hybrid.core.hashing.snapshots import CONTAINERS, Snapshot

# A dict with one of these keys is the options of a filesystem.
_STORAGE_OPTIONS = frozenset({"endpoint_url", "client_kwargs", "account_name", "anon"})
_NOT_INPUTS = frozenset({"storage_options", "endpoint_url", "secret"})


def add_sequence(hasher: Hasher, items: Collection[Any]) -> None:
    hasher.tag(f"{type(items).__name__} {len(items)}")
    if not hasher.add_at_once(items):
        for item in list(items):  # Another thread may be changing it.
            hasher.add(item)


def add_mapping(hasher: Hasher, mapping: Mapping[Any, Any]) -> None:
    # In order, since a function may iterate over it.
    hasher.tag(f"{type(mapping).__name__} {len(mapping)}")
    if hasher.add_at_once(mapping.keys()):
        add_sequence(hasher, mapping.values())
        return
    if type(mapping) is dict and any(name in mapping for name in _STORAGE_OPTIONS):
        hasher.note("options", mapping)
    for key, value in list((mapping.copy() if type(mapping) is dict else mapping).items()):
        hasher.add(key)
        add_keyword(hasher, key, value)


def add_keyword(hasher: Hasher, name: Any, value: Any) -> None:
    if type(name) is not str or name not in _NOT_INPUTS:
        hasher.add(value)
        return
    # These say where the inputs are, and are none themselves.
    notes: Notes = []
    hasher.raw(hasher.digest_of(value, notes=notes))
    for text in gather(notes).strings:
        hasher.note("credentials", text)
    if name == "storage_options" and isinstance(value, dict) and value:
        hasher.note("options", value)


def add_set(hasher: Hasher, items: Collection[Any]) -> None:
    hasher.tag(f"{type(items).__name__} {len(items)}")
    items = list(items)
    if not (set(map(type, items)) == {str} and hasher.add_at_once(sorted(items))):
        hasher.add_digests(*sorted(map(hasher.digest_apart, items)))


def add_text(hasher: Hasher, text: str) -> None:
    hasher.tag("long text")
    hasher.tag(text)


def add_bytes(hasher: Hasher, data: bytes | bytearray) -> None:
    hasher.tag(type(data).__name__)
    hasher.raw(data)
    note_if_path(hasher, data)


def note_if_path(hasher: Hasher, data: bytes | bytearray) -> None:
    if len(data) <= LONGEST_PATH and b"\0" not in data and (b"/" in data or b"." in data):
        hasher.note_string(os.fsdecode(bytes(data)))


def add_memoryview(hasher: Hasher, view: memoryview) -> None:
    hasher.tag(f"memoryview {view.format} {view.shape}")
    hasher.raw(view.tobytes())


def add_path(hasher: Hasher, path: os.PathLike[str]) -> None:
    hasher.tag(kind_of(path))
    hasher.add(os.fspath(path))
    hasher.note("paths", os.fspath(path))


def add_enum(hasher: Hasher, member: enum.Enum) -> None:
    hasher.add((type(member), member.name, member.value))
    hasher.add(
        {name: value for name, value in vars(member).copy().items() if not name.endswith("_")}
    )


def add_field(hasher: Hasher, field: dataclasses.Field[Any]) -> None:
    hasher.add((field.name, field.default, field.default_factory, field.metadata, str(field.type)))


def add_partial(hasher: Hasher, call: Any) -> None:
    hasher.add((type(call), call.func, call.args))
    add_mapping(hasher, call.keywords or {})
    if type(call) is not functools.partial and not distributions.version(type(call).__module__):
        hasher.add(vars(call))
    elif type(call) is functools.partial:
        add_set_on_wrapper(hasher, call)


def add_set_on_wrapper(hasher: Hasher, wrapper: Any) -> None:
    """Add the attributes that its class does not give it, as after ``step.gain = 2``."""
    cls = type(wrapper)
    own = analyse(cls.__init__.__code__).assigned if hasattr(cls.__init__, "__code__") else ()
    for name, attribute in vars(wrapper).copy().items() if hasher.is_exact else ():
        if not (name in own or name.startswith("__") or hasattr(cls, name)):
            hasher.add((name, attribute))


def add_method(hasher: Hasher, method: MethodType) -> None:
    if not functions.add_by_name(hasher, method):
        hasher.note("callables", method)
        hasher.add(("method", method.__func__, method.__self__))


def add_builtin(hasher: Hasher, function: BuiltinFunctionType) -> None:
    owner = function.__self__
    if functions.add_by_name(hasher, function):
        return
    hasher.note("callables", function)
    if isinstance(owner, ModuleType) or owner is None or function.__module__:
        module = function.__module__ or getattr(owner, "__name__", "builtins")
        functions.add_compiled(hasher, module, function.__qualname__)
        if isinstance(owner, ModuleType) or owner is None or kind_of(owner) == "PyCapsule":
            return
    hasher.add((function.__name__, owner))


def add_cython(hasher: Hasher, function: Any) -> None:
    if "<locals>" in function.__qualname__:
        raise UnhashableError(
            f"{function.__qualname__} is a compiled closure, whose state cannot be read; create it"
            " inside the step"
        )
    hasher.note("callables", function)
    functions.add_compiled(hasher, function.__module__, function.__qualname__)
    hasher.add(getattr(function, "__self__", None))


def add_stream(hasher: Hasher, stream: io.IOBase) -> None:
    if isinstance(stream, io.BytesIO | io.StringIO):
        hasher.add((type(stream), stream.getvalue(), stream.tell()))
    elif any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        hasher.tag("console")
    else:
        raise UnhashableError(
            f"an open file ({kind_of(stream)}) changes as it is read; pass its path instead"
        )


def add_kind(hasher: Hasher, value: Any) -> None:
    """For locks and loggers, whose state does not reach a result."""
    hasher.tag(kind_of(value))


def add_sentinel(hasher: Hasher, value: Any) -> None:
    add_kind(hasher, value)
    hasher.mark(value)


def add_progress_bar(hasher: Hasher, bar: Any) -> None:
    add_kind(hasher, bar)
    if hasher.is_exact:
        hasher.add(getattr(bar, "iterable", None))


def add_thread_local(hasher: Hasher, value: Any) -> None:
    add_kind(hasher, value)
    hasher.mark(HOLDS_THREAD_LOCAL)
    for name, each in vars(value).items():
        if isinstance(each, (str, int, float, os.PathLike, *CONTAINERS)):
            hasher.note("thread_settings", (name, each))


def add_environment(hasher: Hasher, environment: Any) -> None:
    """The process's own is in a result's record. A copy came from another process."""
    add_kind(hasher, environment)
    hasher.note("environment", {""})
    if environment is not os.environ and environment is not os.environb:
        hasher.add_quietly(sorted(environment.items()))


def add_generator(hasher: Hasher, generator: Any) -> None:
    hasher.note("generators", generator)
    add_object(hasher, generator)


def add_object(hasher: Hasher, value: Any) -> None:
    cls = type(value)
    library = distributions.version(cls.__module__)
    if callable(value) and _add_library_callable(hasher, value):
        return
    hasher.add(cls)
    reducer = copyreg.dispatch_table.get(cls)
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception:
        raise UnhashableError(
            f"a {kind_of(value)} cannot be pickled, so its state is unknown; create it inside the"
            " step from plain arguments"
        ) from None
    state = getattr(value, "__dict__", None) or {}
    kept = None
    if isinstance(reduced, str):
        module = getattr(value, "__module__", None) or cls.__module__
        if library and "__wrapped__" not in state:
            functions.add_compiled(hasher, module, reduced)
    else:
        rebuild, arguments, kept, items, pairs = (*reduced, None, None, None)[:5]
        lasting = _without_memos(cls, kept) if library and hasher.is_exact else kept
        hasher.add((rebuild, arguments, lasting, list(items or ()), list(pairs or ())))
        if not (library or callable(value) or reduced[1][1:] or kept or items or pairs):
            hasher.mark(value)  # With no state, it is likely a sentinel.
        if kept is state:
            return
    # What pickles by name, or drops attributes, keeps them under the threaded scheduler.
    if not library:
        for name, attribute in attributes_of(value).items():
            _add_dropped(hasher, name, attribute)
    elif "__wrapped__" in state:
        hasher.add(state["__wrapped__"])
    else:
        add_extra_attributes(hasher, value, known=kept if isinstance(kept, dict) else ())


def _without_memos(cls: type, state: Any) -> Any:
    """A library's object fills these from the rest of its state, as it is used."""
    is_pandas = cls.__module__.startswith("pandas")
    if is_pandas and type(state) is tuple and state and type(state[-1]) is dict:
        attributes = _without_memos(cls, state[-1])  # Its arrays' come last, if they have any.
        return (*state[:-1], attributes) if attributes else state[:-1]
    if type(state) is not dict:
        return state
    state = state.copy()
    if is_pandas:
        state.pop("_cache", None)
    kinds = ((name, type(getattr(cls, str(name), None))) for name in state)
    return {name: state[name] for name, kind in kinds if kind is not functools.cached_property}


def add_extra_attributes(hasher: Hasher, value: Any, known: Collection[str] = ()) -> None:
    """Add what was set on a library's object and is lost in its pickle, such as a frame's name.

    What the library keeps there for itself stands in for a member of the class, or is private. Its
    private caches and handles come and go, so only private attributes that are plain data count.
    """
    for name, attribute in dict(getattr(value, "__dict__", {})).items():
        counts = not name.startswith("_") or (hasher.is_exact and _is_data(attribute))
        if counts and not (name in known or hasattr(type(value), name)):
            _add_dropped(hasher, name, attribute)


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_data, value))
    return isinstance(value, str | bytes | int | float) or kind_of(value) == "numpy.ndarray"


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its ``__dict__``, and in the slots of the user's classes."""
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        if not distributions.version(base.__module__):
            members = vars(base).copy()
            slots = (n for n, slot in members.items() if isinstance(slot, MemberDescriptorType))
            attributes.update((name, getattr(value, name, None)) for name in slots)
    return attributes


def _add_dropped(hasher: Hasher, name: str, attribute: Any) -> None:
    hasher.tag(name)
    # A handle that the object drops when pickled is one that it can make again.
    with suppress(UnhashableError):
        hasher.raw(hasher.digest_of(attribute))


def _add_library_callable(hasher: Hasher, value: Any) -> bool:
    """Add by name a library's own callable object, such as `np.mean` or `scipy.stats.norm`."""
    if functions.add_by_name(hasher, value):
        return True
    # SciPy's ufuncs do not say where they are from.
    is_ufunc = kind_of(value) == "numpy.ufunc"
    homes = ("numpy", "scipy.special._ufuncs") if is_ufunc else (type(value).__module__,)
    for home in homes:
        library = distributions.version(home) if home in sys.modules else None
        for name, member in vars(sys.modules[home]).copy().items() if library else ():
            if member is value and library:
                functions.add_library_name(hasher, home, name, library)
                return True
    if is_ufunc:
        raise UnhashableError(
            f"the ufunc {value.__name__} does not show its code; call it from a module of an"
            " installed library, or use np.vectorize"
        )
    return False


def add_ndarray(hasher: Hasher, array: Any) -> None:
    hasher.add((type(array), array.dtype))
    is_slice = type(array) is np.ndarray and not array.flags.forc and all(array.strides)
    if hasher.is_exact and is_slice:
        # A worker gets such a slice as this copy, and must find the entry that the client planned.
        array = np.ascontiguousarray(array)
    # Layout shows in a result through `order="K"`, views and the order of summation.
    # A stride that is never taken is arbitrary, and changes when the array is pickled.
    axes = zip(array.shape, array.strides, strict=True)
    hasher.tag(f"{array.shape} {[stride for length, stride in axes if length > 1 and array.size]}")
    plain = np.ndarray.view(array, np.ndarray)
    if isinstance(array, np.ma.MaskedArray):
        # `fill_value` would set the default on first use, changing the caller's array.
        hasher.add((np.ma.getmaskarray(array), array.copy().fill_value, array.hardmask))
        add_extra_attributes(hasher, array)
    elif isinstance(array, np.memmap):
        add_extra_attributes(hasher, array, known=("filename", "mode", "offset"))
    else:
        hasher.add(getattr(array, "__dict__", None))
    if not _add_mapped(hasher, array):
        _add_elements(hasher, plain)


def _add_mapped(hasher: Hasher, array: Any) -> bool:
    """A read-only map is covered by its file's version, without reading the file."""
    root = array
    while hasattr(root.base, "__array_interface__") and hasattr(root.base, "base"):
        root = root.base
    if not isinstance(root.base, mmap.mmap) or not getattr(root, "filename", None):
        return False
    hasher.note("handles", (None, str(root.filename)))
    if root.mode != "r":
        return False
    hasher.tag(f"{root.filename} {root.offset + array.ctypes.data - root.ctypes.data}")
    return True


def _add_elements(hasher: Hasher, array: Any) -> None:
    dtype = array.dtype
    if dtype.names:
        # Field by field, since the padding between them holds anything.
        for name in dtype.names:
            _add_elements(hasher, array[name])
    elif dtype.hasobject or dtype.kind in "UT":
        add_sequence(hasher, array.ravel().tolist())
    else:
        if dtype.kind == "S" and dtype.itemsize <= LONGEST_PATH:
            for text in set(array.ravel().tolist()):
                note_if_path(hasher, text)
        # A broadcast axis repeats one value, and the strides already say so.
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        ordered = array.T if array.flags.f_contiguous else array
        hasher.raw(np.ascontiguousarray(ordered).reshape(-1).view(np.uint8).data)


def add_scalar(hasher: Hasher, scalar: Any) -> None:
    hasher.add((type(scalar), scalar.dtype))
    _add_elements(hasher, np.asarray(scalar))


def add_dtype(hasher: Hasher, dtype: Any) -> None:
    if dtype.isbuiltin == 1:  # NumPy has one object for each of these.
        hasher.mark_fixed()
    if hasher.is_exact and dtype.isnative and dtype.byteorder in "<>":
        dtype = dtype.newbyteorder("=")  # zarr spells the order out, and pickling drops that.
    hasher.add(dtype.type)
    hasher.tag(f"{dtype!r} {dtype.str}")
    hasher.add(dtype.metadata)


def add_random_state(hasher: Hasher, state: Any) -> None:
    # Every frozen SciPy distribution holds the global one, which each process seeds anew.
    if state is np.random.mtrand._rand:
        add_kind(hasher, state)
    else:
        add_generator(hasher, state)


def add_vectorized(hasher: Hasher, function: Any) -> None:
    settings = function.otypes, function.excluded, function.signature, function.cache
    hasher.add((type(function), function.pyfunc, settings))
    add_set_on_wrapper(hasher, function)


def add_arrow_array(hasher: Hasher, array: Any) -> None:
    import pyarrow as pa

    hasher.add((type(array), array.type))
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        add_sequence(hasher, array.to_pylist())
    else:
        # A slice would otherwise bring all the buffers of the array that it was cut from.
        hasher.add(pa.concat_arrays([array]).__reduce__())


def add_arrow_buffer(hasher: Hasher, buffer: Any) -> None:
    hasher.raw(memoryview(buffer).cast("B"))


def add_tensor(hasher: Hasher, tensor: Any) -> None:
    import torch

    hasher.add(type(tensor))
    hasher.tag(f"{tensor.dtype} {tensor.shape} {tensor.device} {tensor.requires_grad}")
    if attributes := vars(tensor):
        hasher.add(attributes)
    # Asking any other tensor for its gradient warns.
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        hasher.add(("grad", tensor.grad))
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    hasher.tag(f"{tensor.layout} {dense.stride()}")
    hasher.raw(dense.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _by(*attributes: str) -> Rule:
    state = attrgetter(*attributes)
    return lambda hasher, value: hasher.add((type(value), state(value)))


def _refuse(advice: str) -> Rule:
    def rule(hasher: Hasher, value: Any) -> None:
        raise UnhashableError(f"a {kind_of(value)} {advice}")

    return rule


def _add_memoized(hasher: Hasher, wrapper: Any) -> None:
    if not functions.add_by_name(hasher, wrapper):
        hasher.add(wrapper.__wrapped__)
        add_set_on_wrapper(hasher, wrapper)
        hasher.note("memos", wrapper)


def _add_cached_property(hasher: Hasher, member: Any) -> None:
    hasher.add((type(member), member.func))
    hasher.note("assigned", {member.attrname})
    if code := getattr(member.func, "__code__", None):
        hasher.note("lazy_loaders", code)


def _add_curry(hasher: Hasher, curry: Any) -> None:
    if not functions.add_by_name(hasher, curry):
        add_partial(hasher, curry)


_ON_THE_CLUSTER = _refuse("stands for state on the cluster; pass the value that it holds")
_LAZY = _refuse("is computed inside the step; pass it as an argument of the Dask call instead")
_ITERATOR = _refuse("is used up as it is read; pass a list")

# Loggers and the like, whose state never reaches a result.
_REPORTERS = (
    *("loguru.Logger", "structlog.BoundLoggerBase", "structlog.BoundLoggerLazyProxy"),
    "rich.Console",
)

# For these types alone: a subclass may add state and behaviour.
_EXACT: dict[type, Rule | Inline] = {
    str: add_text,
    bytes: add_bytes,
    bytearray: add_bytes,
    memoryview: add_memoryview,
    complex: Inline(lambda hasher, value: hasher.tag(f"complex {value!r}")),
    slice: Inline(lambda hasher, s: hasher.add((slice, s.start, s.stop, s.step))),
    tuple: add_sequence,
    list: add_sequence,
    dict: add_mapping,
    set: add_set,
    frozenset: add_set,
    object: add_sentinel,
    types.MappingProxyType: add_mapping,
    types.FunctionType: functions.add_function,
    types.MethodType: add_method,
    types.GeneratorType: _ITERATOR,
    weakref.ref: lambda hasher, reference: hasher.add(("weak", reference())),
    weakref.WeakKeyDictionary: add_mapping,
    weakref.WeakValueDictionary: add_mapping,
    weakref.WeakSet: add_set,
    type(threading.Lock()): add_kind,
    type(threading.RLock()): add_kind,
    threading.local: add_thread_local,
    type(os.environ): add_environment,
    type(functools.cache(len)): _add_memoized,
}

# For these types and their subclasses. Those of libraries are given by package and name, so
# that nothing is imported for the sake of this table.
_INHERITED: dict[type | str, Rule | Inline] = {
    type: functions.add_class,
    types.ModuleType: functions.add_module,
    types.BuiltinFunctionType: add_builtin,
    property: _by("fget", "fset", "fdel"),
    staticmethod: _by("__func__"),
    classmethod: _by("__func__"),
    functools.cached_property: _add_cached_property,
    functools.singledispatchmethod: _by("dispatcher"),
    functools.partial: add_partial,
    functools.partialmethod: add_partial,
    enum.Enum: add_enum,
    dataclasses.Field: add_field,
    pathlib.PurePath: add_path,
    os.DirEntry: add_path,
    io.IOBase.__base__: add_stream,  # type: ignore[dict-item]
    logging.Logger: add_kind,
    logging.LoggerAdapter: add_kind,
    logging.Handler: add_kind,
    random.Random: add_generator,
    **dict.fromkeys(_REPORTERS, add_kind),
    threading.Semaphore: add_kind,
    "tqdm.tqdm": add_progress_bar,
    "typing.TypeVar": _by("__name__"),
    "typing.ForwardRef": _by("__forward_arg__"),
    "dask.SerializableLock": add_kind,
    "xarray.SerializableLock": add_kind,
    "dask.DelayedLeaf": _by("_obj"),
    "dask.DaskMethodsMixin": _LAZY,
    "distributed.Lock": add_kind,
    "distributed.Semaphore": add_kind,
    **dict.fromkeys(
        (f"distributed.{n}" for n in ("Actor", "Client", "Event", "Future", "Queue", "Variable")),
        _ON_THE_CLUSTER,
    ),
    "toolz.curry": _add_curry,
    "cytoolz.curry": _add_curry,
    "numba.Dispatcher": _by("py_func", "targetoptions", "locals"),
    "numpy.ndarray": add_ndarray,
    "numpy.generic": add_scalar,
    "numpy.dtype": add_dtype,
    "numpy.RandomState": add_random_state,
    "numpy.BitGenerator": add_generator,
    "numpy.vectorize": add_vectorized,
    "pyarrow.Array": add_arrow_array,
    "pyarrow.Buffer": add_arrow_buffer,
    "torch.Tensor": add_tensor,
    "torch.Generator": add_generator,
}


def rule_for(cls: type, more: Mapping[str, Rule | Inline] = {}) -> Rule | Inline:
    """The rule for `cls`. `more` has those of a higher package, by package and name."""
    if cls in _EXACT:
        return _EXACT[cls]
    if "cython_function" in cls.__name__:  # Each release of Cython has its own type.
        return add_cython
    for base in cls.__mro__:
        name = f"{str(base.__module__).partition('.')[0]}.{base.__name__}"
        if rule := _INHERITED.get(base) or _INHERITED.get(name) or more.get(name):
            return rule
    return add_object


def settings_digest(
    values: Iterable[Any], assigned: Collection[str], rule_for: Callable[[type], Rule | Inline]
) -> bytes | None:
    """The digest of `values`, without the globals and attributes named in `assigned`.

    It tells quickly whether the user has changed a setting. A full digest also changes when a step
    counts its calls or fills a table of its own, and may take long. This one leaves out the insides
    of libraries' objects too, and samples long containers. So it must never name a result.
    """
    try:
        return _SamplingHasher(assigned, rule_for).hash(*values).digest
    except UnhashableError:
        return None


def settings_among(
    snapshots: list[Snapshot],
    values: Iterable[Any],
    assigned: Collection[str],
    rule_for: Callable[[type], Rule | Inline],
) -> list[Snapshot]:
    """Those whose tables `settings_digest` samples. The rest, such as a memo, are no settings."""
    if not snapshots:
        return []
    hasher = _SamplingHasher(assigned, rule_for)
    try:
        hasher.hash(*values)
    except UnhashableError:
        return snapshots
    return [each for each in snapshots if hasher.has_seen(each.table)]


class _SamplingHasher(Hasher):
    def __init__(
        self, assigned: Collection[str], rule_for: Callable[[type], Rule | Inline]
    ) -> None:
        super().__init__(lambda cls: _QUICKER.get(rule := rule_for(cls), rule))
        self.skipped = assigned

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._done

    def add_at_once(self, items: Collection[Any]) -> bool:
        if len(items) > SAMPLE:
            self.add(list(islice(chain(items), SAMPLE)))
            return True
        return super().add_at_once(items)


def _add_attributes(hasher: Hasher, value: Any) -> None:
    hasher.add(type(value))
    library = distributions.version(type(value).__module__)
    if isinstance(value, dict):
        add_mapping(hasher, value)
    elif isinstance(value, list | tuple):
        add_sequence(hasher, value)
    elif dataclasses.is_dataclass(value) or library in (None, distributions.PYTHON):
        for name, attribute in attributes_of(value).items():
            if name not in hasher.skipped and not (library and name.startswith("_")):
                hasher.add((name, attribute))


def _add_sample_of_array(hasher: Hasher, array: Any) -> None:
    hasher.add((array.shape, array.flat[:: array.size // SAMPLE + 1].tolist()))


def _add_short_set(hasher: Hasher, items: Collection[Any]) -> None:
    add_set(hasher, items if len(items) <= SAMPLE else {len(items)})


_QUICKER: dict[Any, Rule] = {
    add_set: _add_short_set,
    add_object: _add_attributes,
    add_generator: add_kind,
    add_random_state: add_kind,
    add_ndarray: _add_sample_of_array,
    add_tensor: add_kind,
    add_arrow_array: add_kind,
}
