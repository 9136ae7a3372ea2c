"""Python's own values, and any other object by the state that pickle would send to a worker."""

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

from dask_hybrid.resultcache.fingerprint import distributions, modules
from dask_hybrid.resultcache.fingerprint.mentions import (
    LISTS_FOLDERS,
    READS_ENVIRONMENT,
    STORAGE_SETTINGS,
)
from dask_hybrid.resultcache.fingerprint.names import LONGEST
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable, kind_of
from dask_hybrid.resultcache.fingerprint.walker import Walker

_OPTIONS = STORAGE_SETTINGS - {"storage_options"}


def add_sequence(walker: Walker, items: Collection[Any]) -> None:
    walker.tag(f"{type(items).__name__} {len(items)}")
    for item in items:
        walker.add(item)


def add_mapping(walker: Walker, mapping: Mapping[Any, Any]) -> None:
    # In order, since a function may iterate over it.
    walker.tag(f"{type(mapping).__name__} {len(mapping)}")
    if type(mapping) is dict and any(name in mapping for name in _OPTIONS):
        walker.mentions.options.append(mapping)
    if mapping:
        walker.watch_if_argument(mapping)
    for key, value in list(mapping.items()):
        walker.add(key)
        add_keyword(walker, key, value)


def add_keyword(walker: Walker, name: Any, value: Any) -> None:
    if type(name) is not str or name not in ("storage_options", "endpoint_url", "secret"):
        walker.add(value)
        return
    walker.add_quietly(value)  # these say where the inputs are, and are none themselves
    if name == "storage_options" and isinstance(value, dict) and value:
        walker.mentions.options.append(value)


def add_set(walker: Walker, items: Collection[Any]) -> None:
    walker.tag(f"{type(items).__name__} {len(items)}")
    walker.raw(b"".join(sorted(walker.digest_of(Walker.add, item) for item in list(items))))


def add_text(walker: Walker, text: str) -> None:
    walker.tag("long text")
    walker.tag(text)


def add_bytes(walker: Walker, data: bytes | bytearray) -> None:
    walker.tag(type(data).__name__)
    walker.raw(data)
    if len(data) <= LONGEST and b"\0" not in data and (b"/" in data or b"." in data):
        with suppress(UnicodeDecodeError):
            walker.mentions.strings.add(data.decode())


def add_memoryview(walker: Walker, view: memoryview) -> None:
    walker.tag(f"memoryview {view.format} {view.shape}")
    walker.raw(view.tobytes())


def add_path(walker: Walker, path: os.PathLike[str]) -> None:
    walker.tag(kind_of(path))
    walker.add(os.fspath(path))
    if os.fspath(path) in (".", ".."):
        walker.mentions.places.append((None, os.fspath(path)))


def add_enum(walker: Walker, member: enum.Enum) -> None:
    walker.add((type(member), member.name, member.value))
    walker.add({name: value for name, value in vars(member).items() if not name.endswith("_")})


def add_field(walker: Walker, field: dataclasses.Field[Any]) -> None:
    walker.add((field.name, field.default, field.default_factory, field.metadata, str(field.type)))


def add_partial(walker: Walker, call: Any) -> None:
    walker.add((type(call), call.func, call.args))
    walker.watch_if_argument(call.args)
    add_mapping(walker, call.keywords or {})
    if type(call) is not functools.partial and not distributions.version(type(call).__module__):
        walker.add(vars(call))


def add_method(walker: Walker, method: MethodType) -> None:
    if not modules.add_by_name(walker, method):
        walker.add(("method", method.__func__, method.__self__))
        walker.watch_if_argument(method.__self__)


def add_builtin(walker: Walker, function: BuiltinFunctionType) -> None:
    owner = function.__self__
    if function.__name__ in ("listdir", "scandir"):
        walker.mentions.habits.add(LISTS_FOLDERS)
    if modules.add_by_name(walker, function):
        return
    if isinstance(owner, ModuleType) or owner is None or function.__module__:
        module = function.__module__ or getattr(owner, "__name__", "builtins")
        modules.add_compiled(walker, module, function.__qualname__)
        if isinstance(owner, ModuleType) or owner is None or kind_of(owner) == "PyCapsule":
            return
    walker.add((function.__name__, owner))


def add_cython(walker: Walker, function: Any) -> None:
    if "<locals>" in function.__qualname__:
        raise Unfingerprintable(
            f"{function.__qualname__} is a compiled closure, whose state cannot be read; create it"
            " inside the step"
        )
    modules.add_compiled(walker, function.__module__, function.__qualname__)
    walker.add(getattr(function, "__self__", None))


def add_environment(walker: Walker, _: Any) -> None:
    walker.tag("os.environ")
    walker.mentions.habits.add(READS_ENVIRONMENT)


def add_stream(walker: Walker, stream: io.IOBase) -> None:
    if isinstance(stream, io.BytesIO | io.StringIO):
        walker.add((type(stream), stream.getvalue(), stream.tell()))
    elif any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        walker.tag("console")
    else:
        raise Unfingerprintable(
            f"an open file ({kind_of(stream)}) changes as it is read; pass its path instead"
        )


def add_kind(walker: Walker, value: Any) -> None:
    """For locks and loggers, whose state does not reach a result."""
    walker.tag(kind_of(value))


def add_object(walker: Walker, value: Any) -> None:
    cls = type(value)
    library = distributions.version(cls.__module__)
    if callable(value) and _add_library_callable(walker, value):
        return
    walker.add(cls)
    if not library:
        walker.watch_if_argument(value)
    reducer = copyreg.dispatch_table.get(cls)
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception:
        raise Unfingerprintable(
            f"a {kind_of(value)} cannot be pickled, so its state is unknown; create it inside the"
            " step from plain arguments"
        ) from None
    state = getattr(value, "__dict__", None) or {}
    if isinstance(reduced, str):
        module = getattr(value, "__module__", None) or cls.__module__
        if library and "__wrapped__" not in state:
            modules.add_compiled(walker, module, reduced)
    else:
        rebuild, arguments, kept, items, pairs = (*reduced, None, None, None)[:5]
        walker.add((rebuild, arguments, kept, list(items or ()), list(pairs or ())))
        if kept is state:
            return
    # What pickles by name, or drops attributes, keeps them under the threaded scheduler.
    if not library:
        _add_attributes(walker, value)
    elif "__wrapped__" in state:
        walker.add(state["__wrapped__"])


def _add_attributes(walker: Walker, value: Any) -> None:
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        if not distributions.version(base.__module__):
            slots = (n for n, slot in vars(base).items() if isinstance(slot, MemberDescriptorType))
            attributes.update((name, getattr(value, name, None)) for name in slots)
    for name, attribute in attributes.items():
        walker.tag(name)
        # A handle that the object drops when pickled is one that it can make again.
        with suppress(Unfingerprintable):
            walker.raw(walker.digest_of(Walker.add, attribute))


def _add_library_callable(walker: Walker, value: Any) -> bool:
    """Add by name a library's own callable object, such as `np.mean` or `scipy.stats.norm`."""
    if modules.add_by_name(walker, value):
        return True
    # SciPy's ufuncs do not say where they are from.
    is_ufunc = kind_of(value) == "numpy.ufunc"
    homes = ("numpy", "scipy.special._ufuncs") if is_ufunc else (type(value).__module__,)
    for home in homes:
        library = distributions.version(home) if home in sys.modules else None
        for name, member in list(vars(sys.modules[home]).items()) if library else ():
            if member is value and library:
                modules.add_library_name(walker, home, name, library)
                return True
    if is_ufunc:
        raise Unfingerprintable(
            f"the ufunc {value.__name__} does not show its code; call it from a module of an"
            " installed library, or use np.vectorize"
        )
    return False
