"""The arrays that Dask's own functions get on the device.

A `GuardedArray` takes NumPy's protocols. It passes an operation on to CuPy only if the result will
be NumPy's in type, dtype and, up to rounding, value. Anything else raises `Refused`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from dask_hybrid.devices.acceleration import rules
from dask_hybrid.devices.acceleration.operations import (
    ASTYPE,
    GETITEM,
    SETITEM,
    Operation,
    operation_of,
)
from dask_hybrid.devices.acceleration.rules import Refused
from dask_hybrid.devices.arrays import DeviceArray
from dask_hybrid.devices.containers import convert
from dask_hybrid.devices.gpu import GPU
from dask_hybrid.devices.libraries import Library, is_numeric

MINIATURE_LENGTHS = (2, 8, 64)  # of each axis; the longer ones are for filters with wide windows
LARGEST_MINIATURE = 2**18  # elements
MOST_DRY_RUNS = 4096
_dry_runs: dict[Hashable, Any] = {}


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class GuardedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A device array, for as long as one call of one of Dask's functions lasts.

    One that `is_borrowed` may share an input's memory, so nothing is written there.
    """

    __array_priority__ = 100

    def __init__(self, array: Any, footprint: int, runner: OperationRunner) -> None:
        self.array = array
        self.is_borrowed = False
        self.footprint = footprint  # as a `DeviceArray`'s
        self.runner = runner
        self.shape, self.dtype = tuple(array.shape), array.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        (out,) = kwargs.pop("out", (None,))
        is_augmented = out is self and inputs[0] is self  # as in ``total += part``
        if method != "__call__" or kwargs.keys() - {"dtype"} or not (out is None or is_augmented):
            raise Refused(f"{ufunc.__name__} has options that stay on the host")
        result = self.runner.run(_known(ufunc), *inputs, **kwargs)
        if out is None:
            return result
        self[...] = result
        return self

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.empty_like and np.dtype(kwargs.get("dtype")).names:
            # Dask's argmax fills a record array with its small result, and CuPy has none.
            self.runner.may_download = True
            return np.empty(kwargs.get("shape", self.shape), kwargs["dtype"])
        if func is np.full:  # as flox calls it, with ``like=``
            raise Refused("none of a chunk's values is in any group", lasting=False)
        return self.runner.run(_known(func), *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if not self.runner.may_download:
            raise Refused("it needs its array on the host")
        return np.asarray(self.runner.download(self.array), dtype)

    def __bool__(self) -> bool:
        raise Refused("it needs its array on the host")

    def __iter__(self) -> Any:
        raise Refused("it goes through its array in Python")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(p) if isinstance(p, list | tuple | range) else p for p in parts)
        selected = self.runner.run(GETITEM, self, parts)
        is_element = not selected.ndim and not any(part is Ellipsis for part in parts)
        return selected[()] if is_element else selected

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.is_borrowed:
            if not self.runner.may_write:
                raise Refused("it writes into its input")
            own = self.copy()
            self.array, self.footprint, self.is_borrowed = own.array, own.footprint, False
        self.runner.run(SETITEM, self, index, value)

    def __pow__(self, exponent: Any) -> Any:
        return rules.power(self, exponent)

    def astype(self, dtype: Any, **kwargs: Any) -> Any:
        if np.dtype(dtype) == self.dtype and not kwargs.get("copy", True):
            return self
        return self.runner.run(ASTYPE, self, np.dtype(dtype), **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    conj, copy, ravel = _method(np.conjugate), _method(np.copy), _method(np.ravel)
    any, squeeze, sum = _method(np.any), _method(np.squeeze), _method(np.sum)
    T = property(np.transpose)


def _known(function: Any) -> Operation:
    if (operation := operation_of(function)) is None:
        raise Refused(f"CuPy lacks {function.__name__}, or is not known to give the same result")
    return operation


class OperationRunner:
    """Runs the operations within one call. Keep it until their kernels have ended.

    A call that `may_write` uses its inputs as scratch space, and gets copies to write to.
    """

    def __init__(self, gpu: GPU, storage: Library, *, may_write: bool = False) -> None:
        self.may_write = may_write
        self.gpu = gpu
        self.storage = storage
        self.may_download = False
        self._uploads: list[Any] = []  # made on another stream, which could reuse their memory

    def guard(self, array: DeviceArray) -> GuardedArray:
        guarded = GuardedArray(array.array, array.footprint, self)
        guarded.is_borrowed = True
        return guarded

    def download(self, array: Any) -> np.ndarray:
        self.storage.wait()
        return np.asarray(self.gpu.link.download(self.storage, array))

    def run(self, operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(operation, args, kwargs)
        except Exception as error:
            raise Refused(f"{operation.name} failed") from error

    def _run(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(operation.on_host, np.ufunc) or operation.on_host is np.where:
            args = [np.asarray(arg) if isinstance(arg, list | tuple) else arg for arg in args]
        if any(name.startswith("overwrite") and wanted for name, wanted in kwargs.items()):
            raise Refused("it may write into its input")
        if kwargs.get("dtype") is not None or operation is ASTYPE:
            _require_numeric(np.dtype(args[1] if operation is ASTYPE else kwargs["dtype"]))
        expected = _dry_run(operation, args, kwargs) if operation.effect == "computes" else None
        if isinstance(operation.on_host, np.ufunc) and kwargs.get("dtype") is not None:
            # CuPy would choose its loop by the result alone, and may compute in half precision.
            dtype = np.dtype(kwargs.pop("dtype"))
            if any(array.dtype != dtype for array in rules.arrays_in(args)):
                raise Refused("CuPy converts to a ufunc's dtype at another step")
        for rule in operation.rules:
            rule(*args, **kwargs)
        is_numpy = self.gpu.emulated and not operation.method
        function = operation.on_host if is_numpy else operation.on_device
        is_linear_algebra = "linalg" in operation.name
        with self._checking_factors() if is_linear_algebra else nullcontext():
            raw_args, raw_kwargs = convert((args, kwargs), self._raw)
            raw = function(*raw_args, **raw_kwargs)
        if raw is None:
            return None
        if isinstance(raw, tuple):
            pairs = zip(raw, expected or [None] * len(raw), strict=True)
            parts = [self._result(*pair) for pair in pairs]
            result = getattr(expected, "_make", tuple)(parts)
        else:
            result = self._result(raw, expected)
        if operation.effect == "views" and isinstance(result, GuardedArray):
            result.footprint = getattr(args[0], "footprint", result.footprint)
            result.is_borrowed = getattr(args[0], "is_borrowed", False)
        if is_linear_algebra:
            rules.finite(result)  # SciPy raises for a singular triangle, where cuBLAS divides by 0
        return result

    def _checking_factors(self) -> AbstractContextManager[Any]:
        """By default CuPy returns the factors of a singular matrix, where NumPy raises."""
        if self.gpu.emulated:
            return nullcontext()
        return import_module("cupyx").errstate(linalg="raise")

    def _raw(self, value: Any) -> Any:
        if isinstance(value, GuardedArray):
            return value.array
        if not isinstance(value, np.ndarray):
            return value
        _require_numeric(value.dtype)
        if not value.ndim:
            return value[()]
        self._uploads.append(self.gpu.link.upload(self.storage, value))
        return self._uploads[-1]

    def _result(self, raw: Any, expected: Any) -> Any:
        if expected is not None and (raw.dtype, raw.ndim) != (expected.dtype, expected.ndim):
            raise Refused(f"CuPy gives {raw.dtype} where NumPy gives {expected.dtype}")
        if expected is not None and raw.dtype.char != expected.dtype.char:
            raw = raw.view(expected.dtype)  # C has two names for a 64-bit integer
        if raw.ndim:
            return GuardedArray(raw, raw.nbytes, self)
        host = self.download(raw)
        return host[()] if isinstance(expected, np.generic) else host


def _require_numeric(dtype: np.dtype) -> None:
    if not (is_numeric(np.empty(0, dtype)) and dtype.isnative):
        raise Refused(f"a GPU has no arrays of {dtype}")


def _dry_run(operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """The host's result for tiny operands, which has the type and the dtype of the true one."""
    key = operation.name, *kwargs, *map(_outline, (*args, *kwargs.values()))
    if (expected := _dry_runs.get(key)) is None:
        if len(_dry_runs) > MOST_DRY_RUNS:
            _dry_runs.clear()
        expected = _dry_runs[key] = convert(_tiny_result(operation, args, kwargs), _emptied)
    return expected


def _outline(value: Any) -> Hashable:
    """All of an argument that `_miniature` keeps."""
    if isinstance(value, GuardedArray | np.ndarray) and value.ndim:
        return value.dtype, *[min(n, MINIATURE_LENGTHS[-1]) for n in value.shape]
    return tuple(map(_outline, value)) if type(value) in (tuple, list) else repr(value)


def _emptied(result: Any) -> Any:
    return np.empty((0,) * result.ndim, result.dtype) if result.ndim else result


def _tiny_result(operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = list(rules.arrays_in((args, kwargs)))
    for length in MINIATURE_LENGTHS:
        if max(length**array.ndim for array in operands) > LARGEST_MINIATURE:
            break
        shrink = partial(_miniature, length=length, is_matrix="linalg" in operation.name)
        small_args, small_kwargs = convert((args, kwargs), shrink)
        try:
            with np.errstate(all="ignore"):
                expected = operation.on_host(*small_args, **small_kwargs)
        except Exception:
            continue
        has_floats = any(array.dtype.kind in "fc" for array in operands)
        is_position = operation.name.endswith(("argmax", "argmin"))
        for result in expected if isinstance(expected, tuple) else (expected,):
            _require_numeric(result.dtype)
            if has_floats and result.dtype.kind in "iu" and not is_position:
                raise Refused("CUDA casts floats to integers differently")
        return expected
    raise Refused("its result's type could not be told from a small sample", lasting=False)


def _miniature(value: Any, length: int, is_matrix: bool) -> Any:
    """It is read-only, so an operation that would write into an operand fails on it."""
    if not (isinstance(value, GuardedArray | np.ndarray) and value.ndim):
        return value
    small = np.ones([min(n, length) for n in value.shape], value.dtype)
    if is_matrix and small.ndim > 1:
        small *= np.eye(*small.shape[-2:], dtype=value.dtype)
    small.flags.writeable = False
    return small
