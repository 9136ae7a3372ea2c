"""How a hybrid function's parts travel, so that each is loaded only where it can be."""

from __future__ import annotations

import hashlib
import inspect
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_GPU_PACKAGES = ("cupy", "cupyx", "cudf", "cuml", "cucim", "rmm", "pycuda")
_sealing = threading.local()


class Sealed:
    """A callable, or the ``"module:name"`` of one, that is pickled apart and loaded on first use.

    A worker that cannot import what a task refers to dies while unpickling it.
    """

    def __init__(self, source: Callable[..., Any] | str | bytes, home: Home | None = None) -> None:
        self.source = source
        self.home = home
        self._loaded: Callable[..., Any] | None = source if callable(source) else None

    def load(self) -> Callable[..., Any]:
        if self._loaded is None:
            if isinstance(self.source, bytes):
                self._loaded = pickle.loads(self.source)
            else:
                self._loaded = _resolve(str(self.source))
        return self._loaded

    def portable(self) -> str | bytes:
        if not callable(self.source):
            return self.source
        before, _sealing.active = getattr(_sealing, "active", False), True
        try:
            return cloudpickle.dumps(by_reference(self.source, self.home))
        finally:
            _sealing.active = before

    def __reduce__(self) -> tuple[Any, ...]:
        if getattr(_sealing, "active", False):
            # Already inside a seal; another would never end for a function that calls itself.
            return Sealed, ("",), {"source": self.source, "_loaded": self._loaded}
        return Sealed, (self.portable(),)


class Home:
    """Where a decorated function can be imported from: its name there now means the wrapper."""

    def __init__(self, module: str, qualname: str, role: str) -> None:
        self.where = module, qualname, role

    @classmethod
    def of(cls, body: Any, role: str) -> Home | None:
        module, qualname = getattr(body, "__module__", None), getattr(body, "__qualname__", None)
        return cls(module, qualname, role) if module and qualname else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, self.where


def by_reference(body: Any, home: Home | None) -> Any:
    """What to pickle for `body`: its `home` where that is sound, as for any importable function."""
    if home is None:
        return body
    name, _, role = home.where
    module = sys.modules.get(name)
    by_value = cloudpickle.list_registry_pickle_by_value()
    if (
        name in ("__main__", "__mp_main__")
        or getattr(module, "__spec__", None) is None
        or any(f"{name}.".startswith(f"{package}.") for package in by_value)
        or (role == "cpu" and _needs_gpu_packages(module))
    ):
        return body
    try:
        return home if _fetch(*home.where) is body else body
    except (AttributeError, ValueError):
        return body


def _fetch(module: str, qualname: str, role: str) -> Any:
    found = pkgutil.resolve_name(f"{module}:{qualname}")
    found = inspect.unwrap(found, stop=lambda wrapper: hasattr(type(wrapper), "gpu_body"))
    return found.cpu_body if role == "cpu" else found.gpu_body


def _needs_gpu_packages(module: Any) -> bool:
    for value in list(vars(module).values()):
        name = value.__name__ if isinstance(value, ModuleType) else None
        name = name or (value.__module__ if isinstance(value, FunctionType | type) else None)
        if (name or type(value).__module__).partition(".")[0] in _GPU_PACKAGES:
            return True
    return False


def _resolve(name: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"Cannot load the GPU body {name!r}: {error}. Check its spelling, and that its "
            "package is installed on the GPU workers."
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
