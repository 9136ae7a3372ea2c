"""How a hybrid function's parts travel, so that each is loaded only where it can be.

A body also loads on workers that lack its script, or the GPU packages.
"""

from __future__ import annotations

import inspect
import io
import logging
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib import import_module
from time import perf_counter
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from dask_hybrid.devices.current import note

logger = logging.getLogger(__name__)

GPU_PACKAGES = frozenset({"cupy", "cupyx", "cudf", "cuml", "cucim", "cugraph", "rmm", "pycuda"})
_MEMOIZED = type(cache(len))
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
                note(setup=perf_counter() - started)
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
        return self._seal(dumps, _Home.of(self.source, self.role) or self.source)

    def _seal(self, pickler: Callable[[Any], Any], value: Any) -> Any:
        before = _sealing.set((*_sealing.get(), self))
        try:
            return pickler(value)
        finally:
            _sealing.reset(before)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_being_sealed:  # it calls itself, so another seal would never end
            return Sealed, ("", self.role), {"source": self.source}
        spare = self._spare
        if callable(self.source) and self.role != "gpu":
            spare = self._seal(dumps_without_gpu_packages, self.source)
        return Sealed, (self.portable(), self.role, spare)


class _Home:
    """Where a decorated function can be imported from: its name there now means the wrapper."""

    def __init__(self, *where: str) -> None:
        self.where = where

    @classmethod
    def of(cls, body: Any, role: str) -> _Home | None:
        """Its home, if it is to go by reference as any importable function does."""
        name, qualname = getattr(body, "__module__", None), getattr(body, "__qualname__", None)
        if role == "setup" or not (name and qualname and goes_by_reference(name)):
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


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def dumps_without_gpu_packages(value: Any) -> bytes | None:
    """A pickle that loads without CuPy and the like, or None if `dumps` gives one already.

    Code from modules that import them goes by value, and the packages themselves become `Absent`.
    """
    if not any(package in sys.modules for package in GPU_PACKAGES):
        return None
    pickler = _HostPickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception as error:  # only workers that lack the packages will miss it
        logger.debug("%r cannot be pickled without its module: %s", value, error)
        return None
    return file.getvalue() if pickler.differs else None


def is_importable(module: str) -> bool:
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return spec is not None and module not in ("__main__", "__mp_main__")


def goes_by_reference(module: str) -> bool:
    """Whether cloudpickle would send the functions of `module` by their names."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return is_importable(module) and not any(f"{module}.".startswith(f"{p}.") for p in by_value)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _MEMOIZED) and self._goes_by_value(value.__module__):
            # cloudpickle would send its name, which means nothing on a worker.
            memoized: Any = value
            return _memoize, (memoized.__wrapped__, memoized.cache_parameters())
        return super().reducer_override(value)

    def _goes_by_value(self, module: str) -> bool:
        return not is_importable(module)


def _memoize(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class _HostPickler(_Pickler):
    differs = False

    def reducer_override(self, value: Any) -> Any:
        module = _module_of(value)
        if module.partition(".")[0] in GPU_PACKAGES:
            self.differs = True
            return (_import_if_present if isinstance(value, ModuleType) else Absent), (module,)
        if isinstance(value, FunctionType | type | ModuleType) and _needs_gpu_packages(module):
            self.differs = True
            if isinstance(value, FunctionType):
                return self._dynamic_function_reduce(value)
            if isinstance(value, type):
                return cloudpickle.cloudpickle._dynamic_class_reduce(value)
            names = {k: v for k, v in vars(value).items() if not k.startswith("__")}
            return _empty_module, (module,), names
        return super().reducer_override(value)

    def _goes_by_value(self, module: str) -> bool:
        return super()._goes_by_value(module) or _needs_gpu_packages(module)


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(
        value.__module__ if isinstance(value, FunctionType | type) else type(value).__module__
    )


@cache
def _needs_gpu_packages(name: str) -> bool:
    """Whether importing `name` seems to import a GPU package."""
    names = [name]
    for each in names:
        if not is_importable(each) or each.partition(".")[0] in sys.stdlib_module_names:
            continue
        module = sys.modules[each]
        used = {_module_of(value) for value in list(vars(module).values())}
        if any(other.partition(".")[0] in GPU_PACKAGES for other in used):
            return True
        # Libraries import them optionally, so only the user's own modules are followed.
        used = {other for other in used if _is_own(each) and _is_own(other)}
        names += (used | {each.rpartition(".")[0]}).difference(names)
    return False


def _is_own(name: str) -> bool:
    path = str(getattr(sys.modules.get(name), "__file__", None) or "site-packages")
    return name.partition(".")[0] != "dask_hybrid" and not (
        "site-packages" in path or "dist-packages" in path
    )


def _empty_module(name: str) -> ModuleType:
    return ModuleType(name)


def _import_if_present(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        return AbsentCuPy(name) if name == "cupy" else Absent(name)


class Absent:
    """Takes the place of a GPU package, or of something from one, that a CPU body only mentions."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(
            f"The CPU body of a hybrid function uses {self._module}, which this worker lacks. "
            "Move that code to the GPU body (@f.gpu), or install the package here."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self()


class AbsentCuPy(Absent):
    """Has what CuPy offers for code that serves both devices."""

    asnumpy = staticmethod(np.asarray)

    class ndarray:
        """For isinstance; nothing is one."""

    @staticmethod
    def get_array_module(*arrays: Any) -> ModuleType:
        return np
