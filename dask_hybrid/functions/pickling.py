"""Pickling a body so that it loads on workers that lack its script, or the GPU packages."""

from __future__ import annotations

import io
import logging
import sys
from functools import cache, lru_cache
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle
import numpy as np

logger = logging.getLogger(__name__)

GPU_PACKAGES = frozenset({"cupy", "cupyx", "cudf", "cuml", "cucim", "cugraph", "rmm", "pycuda"})
_MEMOIZED = type(cache(len))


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
