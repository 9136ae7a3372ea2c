"""How a hybrid function's parts travel, so that each is loaded only where it can be."""

from __future__ import annotations

import hashlib
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from dask_hybrid.devices.current import current_worker
from dask_hybrid.devices.metadata import note
from dask_hybrid.functions import pickling

_sealing: ContextVar[tuple[Sealed, ...]] = ContextVar("dask_hybrid.sealing", default=())
_unloadable: set[int] = set()  # hashes of pickles; trying again would import again


class Sealed:
    """A callable, or the ``"module:name"`` of one, that is pickled apart and loaded on first use.

    A worker that cannot import what a task refers to dies while unpickling it. Sealed, the fault
    is the task's alone, and the scheduler imports nothing. `role` is "cpu", "gpu" or "setup".
    """

    def __init__(
        self, source: Callable[..., Any] | str | bytes, role: str, spare: bytes | None = None
    ) -> None:
        self.source = source
        self.role = role
        self._spare = spare  # for a process that lacks the GPU packages
        self._loaded: Callable[..., Any] | None = None

    def load(self) -> Callable[..., Any]:
        if callable(self.source):
            return self.source
        if self._loaded is None:
            modules, started = len(sys.modules), perf_counter()
            source = self.source
            self._loaded = _resolve(source) if isinstance(source, str) else self._unpickle(source)
            if len(sys.modules) > modules:  # importing says nothing of the device's speed
                note(current_worker(), setup=perf_counter() - started)
        return self._loaded

    def _unpickle(self, source: bytes) -> Callable[..., Any]:
        if self._spare is None:
            return pickle.loads(source)
        if hash(source) not in _unloadable:
            try:
                return pickle.loads(source)
            except Exception:
                _unloadable.add(hash(source))
        return pickle.loads(self._spare)

    @property
    def is_being_sealed(self) -> bool:
        return self in _sealing.get()

    def portable(self) -> str | bytes:
        """Its name or its pickle, which are the same after it has travelled."""
        if not callable(self.source):
            return self.source
        return self._seal(pickling.dumps, _Home.of(self.source, self.role) or self.source)

    def _seal(self, dumps: Callable[[Any], Any], value: Any) -> Any:
        before = _sealing.set((*_sealing.get(), self))
        try:
            return dumps(value)
        finally:
            _sealing.reset(before)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_being_sealed:  # it calls itself, so another seal would never end
            return Sealed, ("", self.role), {"source": self.source}
        spare = self._spare
        if callable(self.source) and self.role != "gpu":
            spare = self._seal(pickling.dumps_without_gpu_packages, self.source)
        return Sealed, (self.portable(), self.role, spare)


class _Home:
    """Where a decorated function can be imported from: its name there now means the wrapper."""

    def __init__(self, *where: str) -> None:
        self.where = where

    @classmethod
    def of(cls, body: Any, role: str) -> _Home | None:
        """Its home, if it is to go by reference as any importable function does."""
        name, qualname = getattr(body, "__module__", None), getattr(body, "__qualname__", None)
        if role == "setup" or not (name and qualname and pickling.is_importable(name)):
            return None
        if any(f"{name}.".startswith(f"{p}.") for p in cloudpickle.list_registry_pickle_by_value()):
            return None
        try:
            return cls(name, qualname, role) if _fetch(name, qualname, role) is body else None
        except (AttributeError, ValueError, ImportError):
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, self.where


def _fetch(module: str, qualname: str, role: str) -> Any:
    found = pkgutil.resolve_name(f"{module}:{qualname}")
    found = inspect.unwrap(found, stop=lambda wrapper: hasattr(type(wrapper), "gpu_body"))
    return found.cpu_body if role == "cpu" else found.gpu_body


def _resolve(name: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"Cannot load the GPU body {name!r}: {error}. Check its spelling, and that its "
            "package is installed on the GPU workers.",
            name=getattr(error, "name", None),
        ) from error


def code_digest(*bodies: Any) -> str:
    """A short digest of what the bodies do, equal across processes; it keys learned durations.

    It ignores the values that they close over, which often change with each iteration.
    """
    return hashlib.blake2b(
        repr([_outline(b, 3) for b in bodies]).encode(), digest_size=6
    ).hexdigest()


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
    inner = [part for part in closed_over(value) if callable(part)] if depth else []
    return _outline(value.__code__, depth), [_outline(part, depth - 1) for part in inner]


def closed_over(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return values
