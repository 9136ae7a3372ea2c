"""How a hybrid function's parts travel, so that each is loaded only where it can be."""

from __future__ import annotations

import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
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
