"""The rules for Python's own values, and for any other object by what pickle would send."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import io
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from dask_hybrid.core.hashing import distributions, modules
from dask_hybrid.core.hashing.errors import UnhashableError, kind_of
from dask_hybrid.core.hashing.hasher import LONGEST_PATH, Hasher
from dask_hybrid.core.hashing.mentions import Notes, gather

# A dict with one of these keys is the options of a filesystem.
_STORAGE_OPTIONS = frozenset({"endpoint_url", "client_kwargs", "account_name", "anon"})
_NOT_INPUTS = frozenset({"storage_options", "endpoint_url", "secret"})


def add_sequence(hasher: Hasher, items: Collection[Any]) -> None:
    hasher.tag(f"{type(items).__name__} {len(items)}")
    if not hasher.add_at_once(items):
        for item in items:
            hasher.add(item)


def add_mapping(hasher: Hasher, mapping: Mapping[Any, Any]) -> None:
    # In order, since a function may iterate over it.
    hasher.tag(f"{type(mapping).__name__} {len(mapping)}")
    if hasher.add_at_once(mapping.keys()):
        add_sequence(hasher, mapping.values())
        return
    if type(mapping) is dict and any(name in mapping for name in _STORAGE_OPTIONS):
        hasher.note("options", mapping)
    for key, value in list(mapping.items()):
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
    if not (set(map(type, items)) == {str} and hasher.add_at_once(sorted(items))):
        hasher.raw(b"".join(sorted(map(hasher.digest_of, list(items)))))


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
    hasher.add({name: value for name, value in vars(member).items() if not name.endswith("_")})


def add_field(hasher: Hasher, field: dataclasses.Field[Any]) -> None:
    hasher.add((field.name, field.default, field.default_factory, field.metadata, str(field.type)))


def add_partial(hasher: Hasher, call: Any) -> None:
    hasher.add((type(call), call.func, call.args))
    add_mapping(hasher, call.keywords or {})
    if type(call) is not functools.partial and not distributions.version(type(call).__module__):
        hasher.add(vars(call))


def add_method(hasher: Hasher, method: MethodType) -> None:
    if not modules.add_by_name(hasher, method):
        hasher.note("callables", method)
        hasher.add(("method", method.__func__, method.__self__))


def add_builtin(hasher: Hasher, function: BuiltinFunctionType) -> None:
    owner = function.__self__
    if modules.add_by_name(hasher, function):
        return
    hasher.note("callables", function)
    if isinstance(owner, ModuleType) or owner is None or function.__module__:
        module = function.__module__ or getattr(owner, "__name__", "builtins")
        modules.add_compiled(hasher, module, function.__qualname__)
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
    modules.add_compiled(hasher, function.__module__, function.__qualname__)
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
            modules.add_compiled(hasher, module, reduced)
    else:
        rebuild, arguments, kept, items, pairs = (*reduced, None, None, None)[:5]
        lasting = _without_memos(cls, kept) if library and hasher.is_exact else kept
        hasher.add((rebuild, arguments, lasting, list(items or ()), list(pairs or ())))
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
    if type(state) is not dict:
        return state
    kinds = ((name, type(getattr(cls, str(name), None))) for name in state)
    return {name: state[name] for name, kind in kinds if kind is not functools.cached_property}


def add_extra_attributes(hasher: Hasher, value: Any, known: Collection[str] = ()) -> None:
    """Add what was set on a library's object and is lost in its pickle, such as a frame's name.

    What the library keeps there for itself stands in for a member of the class, or is private. Its
    private caches and handles come and go, so only private attributes that are plain data count.
    """
    for name, attribute in list(getattr(value, "__dict__", {}).items()):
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
            slots = (n for n, slot in vars(base).items() if isinstance(slot, MemberDescriptorType))
            attributes.update((name, getattr(value, name, None)) for name in slots)
    return attributes


def _add_dropped(hasher: Hasher, name: str, attribute: Any) -> None:
    hasher.tag(name)
    # A handle that the object drops when pickled is one that it can make again.
    with suppress(UnhashableError):
        hasher.raw(hasher.digest_of(attribute))


def _add_library_callable(hasher: Hasher, value: Any) -> bool:
    """Add by name a library's own callable object, such as `np.mean` or `scipy.stats.norm`."""
    if modules.add_by_name(hasher, value):
        return True
    # SciPy's ufuncs do not say where they are from.
    is_ufunc = kind_of(value) == "numpy.ufunc"
    homes = ("numpy", "scipy.special._ufuncs") if is_ufunc else (type(value).__module__,)
    for home in homes:
        library = distributions.version(home) if home in sys.modules else None
        for name, member in list(vars(sys.modules[home]).items()) if library else ():
            if member is value and library:
                modules.add_library_name(hasher, home, name, library)
                return True
    if is_ufunc:
        raise UnhashableError(
            f"the ufunc {value.__name__} does not show its code; call it from a module of an"
            " installed library, or use np.vectorize"
        )
    return False
