"""Makes one call of Dask's or NumPy's on the device, or else on the host.

`execution` calls `accelerated` for each function in a task that the scheduler has marked. On the
device that function gets `GuardedArray`s, which take NumPy's protocols. They pass an operation on
to CuPy only if the result will be NumPy's in type, dtype and, up to rounding, value. Anything else
raises `Refused`.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from dask.utils import funcname
from tlz.functoolz import compose

from dask_hybrid.core import _compat
from dask_hybrid.devices.acceleration import grouping, rules
from dask_hybrid.devices.acceleration.operations import (
    ASTYPE,
    BY_NAME,
    GETITEM,
    GROUPED,
    SETITEM,
    Operation,
    operation_of,
)
from dask_hybrid.devices.acceleration.recognition import (
    Call,
    HostCall,
    flox_step,
    functions_in,
    is_operator,
    is_slicing,
    parts_of,
    qualified_name,
    why_on_host,
)
from dask_hybrid.devices.acceleration.rules import Refused
from dask_hybrid.devices.arrays import DeviceArray, device_arrays_in, downloaded
from dask_hybrid.devices.compare_results import differences
from dask_hybrid.devices.containers import convert, is_plain_container
from dask_hybrid.devices.current import current_worker, note, send, worker_device
from dask_hybrid.devices.errors import is_out_of_memory
from dask_hybrid.devices.gpu import GPU, DeviceCall, RunningTask
from dask_hybrid.devices.libraries import LIBRARIES, Library, is_numeric

MINIATURE_LENGTHS = (2, 8, 64)  # of each axis; the longer ones are for filters with wide windows
LARGEST_MINIATURE = 2**18  # elements
MOST_DRY_RUNS = 4096
_dry_runs: dict[Hashable, Any] = {}

logger = logging.getLogger(__name__)

SMALL = 2**16  # bytes; the host is done with less before a kernel has started
_PLAIN = (bool, int, float, complex, str, slice, range, type(None), type(...), np.dtype)
_NO_NUMBERS = (str, list, tuple, dict)  # whose operators format, join and compare by identity
_DTYPE_KINDS = {"S": "strings", "U": "strings", "T": "strings", "M": "dates", "m": "durations"}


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

    def call(self, guarded: Call) -> Any:
        """The result of a call on guarded arrays, with `DeviceArray`s in their place."""
        func, args, kwargs = guarded
        try:
            return convert(func(*args, **kwargs), self._finished)
        except Refused as refusal:
            raise refusal.__cause__ or refusal from None

    def _finished(self, leaf: Any) -> Any:
        if not isinstance(leaf, GuardedArray):
            return leaf
        return DeviceArray(leaf.array, self.storage, self.gpu.link, leaf.footprint)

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
        # By default CuPy returns the factors of a singular matrix, where NumPy raises.
        is_checked = is_linear_algebra and not self.gpu.emulated
        with import_module("cupyx").errstate(linalg="raise") if is_checked else nullcontext():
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


def accelerated(parts: Call, task: RunningTask, on_host: Callable[[], Any]) -> Any:
    """The result of a call, which `on_host` makes as Dask would. Both may hold `DeviceArray`s."""
    functions = functions_in(*parts)
    if (kept := why_on_host(functions)) is not None:
        return _timed(on_host, kept, task)
    try:
        call = _Call(parts, functions, task)
        result = call.on_device()
    except Refused as refusal:
        reason, is_lasting = str(refusal), refusal.lasting
    else:
        return _verified(call, result, on_host) if task.hints.verify else result
    # If this raises too, the fault was not the device's, and nothing is held against it.
    result = _timed(on_host, HostCall(funcname(functions[0]), reason), task)
    if is_lasting:
        _keep_on_host(call, reason)
    return result


def _timed(on_host: Callable[[], Any], operation: HostCall, task: RunningTask) -> Any:
    started = task.clock()
    result = on_host()
    task.host_operations[operation] += task.clock() - started  # type: ignore[assignment]
    return result


class _Call(DeviceCall):
    """One call whose functions may all run on the device. They only read their inputs there."""

    kind: str

    def __init__(self, parts: Call, functions: list[Any], task: RunningTask) -> None:
        self.parts = func, args, kwargs = parts
        self.task, self.storage = task, task.gpu.storage_for(LIBRARIES["cupy"])
        self.function, self.name = functions[0], funcname(functions[0])
        self.given = data = list(_values((func, *args, *kwargs.values())))
        # Indices and labels stay on the host, where they are cheap to check and to sort.
        self.is_floxs = bool(step := flox_step(self.function))
        if step:
            data = args[:1] if step in grouping.FIRST_STEPS else device_arrays_in(args)
            plans = grouping.plans_in(_values((func, *kwargs.values())))
            self.given = [*data, *plans]
        elif is_slicing(self.function) or qualified_name(self.function) in _compat.SHUFFLING:
            data = [*_values(args[:1]), *(x for x in data if type(x) is DeviceArray)]
        arrays = {id(x): x for x in data if isinstance(x, DeviceArray | np.ndarray) and x.ndim}
        self.operands = list(arrays.values())
        types = dict.fromkeys(map(_type_name, self.given))
        # Calls of one kind can be expected to fail alike.
        self.kind = " ".join([*map(funcname, functions), *types, *kwargs])

    def on_device(self) -> Any:
        """The result, or `Refused`. Only an error that has made the GPU unusable gets through."""
        self._check()
        _register_with_dask()
        try:
            result = self.launch()
        except Exception as error:
            if self.task.gpu.is_lost:
                raise
            if is_out_of_memory(error):
                reason = "the GPU's memory is too small for it; use smaller chunks"
                raise Refused(reason, lasting=False) from None
            logger.debug("%s failed on the GPU", self.name, exc_info=True)
            raise Refused(f"it failed there with {error!r:.200}") from None
        note(accelerated_calls=1)
        return result

    def _check(self) -> None:
        """Refuse before anything is uploaded, where that can be told."""
        task = self.task
        if "cupy" not in worker_device(current_worker()).libraries:
            raise Refused("the GPU worker cannot use CuPy", lasting=False)
        reason = task.gpu.host_only.get(self.kind) or task.hints.host_only.get(self.kind)
        if reason := reason or next(filter(None, map(_objection, self.given)), None):
            raise Refused(reason, lasting=False)
        if is_operator(self.function) and any(isinstance(x, _NO_NUMBERS) for x in self.parts[1]):
            raise Refused("it is no arithmetic on arrays", lasting=False)
        if not self.operands and self.is_floxs:
            raise Refused("the partial results that it combines are on the host", lasting=False)
        nbytes = [array.nbytes for array in self.operands]
        is_large = task.hints.accelerate == "always" or sum(nbytes) >= SMALL
        if not (nbytes and all(nbytes) and (is_large or any(map(self._is_there, self.operands)))):
            raise Refused("its arrays are too small to gain", lasting=False)

    def _is_there(self, array: Any) -> bool:
        return self.task.resident(self.storage, array) is not None

    def prepare(self, frugal: bool) -> Callable[[], Any]:
        # Small operands follow when an operation needs them.
        large = min(SMALL, max(array.nbytes for array in self.operands))
        runner = OperationRunner(self.task.gpu, self.storage, may_write=self.is_floxs)
        inputs = {
            id(array): self.task.upload_once(self.storage, array)
            for array in self.operands
            if array.nbytes >= large or self._is_there(array)
        }
        return partial(runner.call, _guarded(self.parts, runner, inputs))


def _values(values: Any) -> Iterator[Any]:
    """All that is in these tuples, lists, dicts and partials."""
    for value in values:
        if is_plain_container(value):
            yield from _values(value.values() if type(value) is dict else value)
        elif parts := parts_of(value):
            yield from _values(parts)
        else:
            yield value


def _type_name(operand: Any) -> str:
    if isinstance(operand, np.dtype | str):
        return f"as {operand!s:.40}"
    dtype = getattr(operand, "dtype", None)
    return dtype.str if isinstance(dtype, np.dtype) else type(operand).__name__


def _objection(operand: Any) -> str | None:
    """Why an argument keeps its call on the host."""
    if isinstance(operand, (*_PLAIN, DeviceArray)) or callable(operand):
        return None
    if isinstance(operand, np.ma.MaskedArray):
        return "CuPy has no masked arrays"
    if type(operand) not in (np.ndarray, np.memmap) and not isinstance(operand, np.generic):
        return f"it works on a {type(operand).__name__}, not on a NumPy array"
    if is_numeric(np.asarray(operand)) and operand.dtype.isnative:
        return None
    return f"a GPU has no arrays of {_DTYPE_KINDS.get(operand.dtype.kind, operand.dtype)}"


def _guarded(value: Any, runner: OperationRunner, inputs: dict[int, DeviceArray]) -> Any:
    """`value` as the call gets it. `inputs` are the device's copies, by their originals' ids."""

    def guard(leaf: Any) -> Any:
        if (copy := inputs.get(id(leaf))) is not None:
            return runner.guard(copy)
        if isinstance(leaf, DeviceArray):
            return leaf.to_host()
        if type(leaf) is partial:
            func, args, kwargs = _guarded((leaf.func, leaf.args, leaf.keywords), runner, inputs)
            return partial(func, *args, **kwargs)
        if parts := parts_of(leaf):
            return compose(*_guarded(parts[::-1], runner, inputs))
        return _twin(leaf, runner) if callable(leaf) and not isinstance(leaf, np.ufunc) else leaf

    return convert(value, guard)


def _twin(function: Any, runner: OperationRunner) -> Any:
    """`function`, or what takes its place if it would not look for other arrays than NumPy's."""
    if (options := _compat.SOLVES_TRIANGULAR.get(qualified_name(function) or "")) is not None:
        return partial(runner.run, BY_NAME["scipy.linalg:solve_triangular"], **options)
    if flox_step(function) in grouping.FIRST_STEPS:
        return partial(grouping.first_step, function, partial(runner.run, GROUPED))
    operation = operation_of(function)
    if operation is not None and not operation.name.startswith("numpy"):
        return partial(runner.run, operation)
    return function


@cache
def _register_with_dask() -> None:
    """Have a mean count its elements on the device, as Dask does for CuPy's own arrays."""
    from dask.array.dispatch import numel_lookup

    numel_lookup.register(GuardedArray, _compat._numel_arraylike)


def _keep_on_host(call: _Call, reason: str, warning: str | None = None) -> None:
    call.task.gpu.host_only[call.kind] = reason
    if worker := current_worker():
        send(worker, "host-only", call=call.kind, reason=reason, message=warning)


def _verified(call: _Call, result: Any, on_host: Callable[[], Any]) -> Any:
    """`result` if the host agrees with it. If not, the host's, and the operation stays there."""
    task = call.task
    report, started = dict(task.report), perf_counter()
    ours, expected = downloaded(result), on_host()
    if found := differences(expected, ours, None, None):
        # Values that cancel keep the rounding errors of those that went in.
        inputs = list(rules.arrays_in(downloaded(call.operands)))
        found = differences(expected, ours, None, _rounding(inputs, expected)) and found
    task.report = report  # it is no part of the task's learned duration
    note(verified_calls=1, wait_seconds=perf_counter() - started)
    if not found:
        return result
    _keep_on_host(
        call,
        "its result on the GPU differed from the host's",
        f"{call.name} gave another result on the GPU than on the host ({found[0]}). The host's is "
        "used, and the operation stays there. Compute again what has been computed with it.",
    )
    return expected


def _rounding(inputs: list[np.ndarray], result: Any) -> float:
    """The error that adding up each result's share of the inputs could leave."""
    size = max((array.size for array in rules.arrays_in(result)), default=1)
    errors = [
        16 * np.finfo(x.dtype).eps * np.abs(x).sum(where=np.isfinite(x), dtype=float) / max(size, 1)
        for x in inputs
        if x.dtype.kind in "fc"
    ]
    return float(sum(errors))
