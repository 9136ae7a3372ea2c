"""Makes one call of Dask's or NumPy's on the device, or else on the host.

`execution` calls it for each function in a task that the scheduler has marked.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_hybrid.core import _compat
from dask_hybrid.devices import libraries
from dask_hybrid.devices.acceleration import rules
from dask_hybrid.devices.acceleration.guarded import GuardedArray, OperationRunner, map_nested
from dask_hybrid.devices.acceleration.operations import BY_NAME, operation_of
from dask_hybrid.devices.acceleration.recognition import (
    HostCall,
    functions_in,
    is_operator,
    why_on_host,
)
from dask_hybrid.devices.acceleration.rules import Refused
from dask_hybrid.devices.arrays import DeviceArray, downloaded
from dask_hybrid.devices.calls import UNKNOWN_PEAK, kernel_turn, learn_peak
from dask_hybrid.devices.compare_results import differences
from dask_hybrid.devices.current import current_worker, worker_device
from dask_hybrid.devices.errors import is_out_of_memory
from dask_hybrid.devices.gpu import RunningTask
from dask_hybrid.devices.libraries.base import is_numeric
from dask_hybrid.devices.metadata import note, send
from dask_hybrid.devices.rearranging import is_slicing, qualified_name

logger = logging.getLogger(__name__)

CUPY = libraries.LIBRARIES["cupy"]
SMALL = 2**16  # bytes; the host is done with less before a kernel has started
_PLAIN = (bool, int, float, complex, str, slice, range, type(None), type(...), np.dtype)
_NO_NUMBERS = (str, list, tuple, dict)  # whose operators format, join and compare by identity
_DTYPE_KINDS = {"S": "strings", "U": "strings", "T": "strings", "M": "dates", "m": "durations"}


def accelerated(
    func: Any,
    args: list[Any],
    kwargs: dict[str, Any],
    task: RunningTask,
    on_host: Callable[[], Any],
) -> Any:
    """The result of ``func(*args, **kwargs)``. `on_host` makes that call as Dask would.

    The arguments and the result may hold `DeviceArray`s.
    """
    functions = functions_in(func, args, kwargs)
    if (kept := why_on_host(functions)) is not None:
        return task.timed_on_host(kept, on_host)
    call = _Call(func, args, kwargs, functions, task)
    try:
        result = call.on_device()
    except Refused as refusal:
        reason, is_lasting = str(refusal), refusal.lasting
    else:
        return _verified(call, result, on_host) if task.hints.verify else result
    # If this raises too, the fault was not the device's, and nothing is held against it.
    result = task.timed_on_host(HostCall(call.name, reason), on_host)
    if is_lasting:
        _keep_on_host(call, reason)
    return result


class _Call:
    """One call whose functions may all run on the device."""

    def __init__(
        self,
        func: Any,
        args: list[Any],
        kwargs: dict[str, Any],
        functions: list[Any],
        task: RunningTask,
    ) -> None:
        self.parts = func, args, kwargs
        self.task = task
        self.function, self.name = functions[0], funcname(functions[0])
        self.storage = task.gpu.storage_for(CUPY)
        self.operands = _leaves(self.parts)
        # An index stays on the host, where it is cheap to check.
        indexes = is_slicing(functions[0]) or qualified_name(functions[0]) in _compat.SHUFFLING
        data = _leaves(args[:1]) if indexes else self.operands
        self.arrays = [x for x in data if isinstance(x, DeviceArray | np.ndarray) and x.ndim]
        types = dict.fromkeys(map(_type_name, self.operands))
        # Calls with the same key can be expected to fail alike.
        self.key = " ".join([*map(funcname, functions), *types, *kwargs])

    def on_device(self) -> Any:
        """The result, or `Refused`. Only an error that has made the GPU unusable gets through."""
        gpu = self.task.gpu
        self._check()
        for frugal in (False, True):
            try:
                return self._attempt(frugal)
            except Exception as error:
                if gpu.is_lost:
                    raise
                if not is_out_of_memory(error):
                    logger.debug("%s failed on the GPU", self.name, exc_info=True)
                    raise Refused(f"it failed there with {error!r:.200}") from None
        libraries.free_cached_blocks()
        raise Refused("the GPU's memory is too small for it; use smaller chunks", lasting=False)

    def _check(self) -> None:
        """Refuse before anything is uploaded, where that can be told."""
        task = self.task
        if "cupy" not in worker_device(current_worker()).libraries:
            raise Refused("the GPU worker cannot use CuPy", lasting=False)
        reason = task.gpu.host_only.get(self.key) or task.hints.host_only.get(self.key)
        if reason := reason or next(filter(None, map(_objection, self.operands)), None):
            raise Refused(reason, lasting=False)
        if is_operator(self.function) and any(isinstance(x, _NO_NUMBERS) for x in self.parts[1]):
            raise Refused("it is no arithmetic on arrays", lasting=False)
        is_there = any(self._resident(array) is not None for array in self.arrays)
        nbytes = [array.nbytes for array in self.arrays]
        is_worth_it = is_there or sum(nbytes) >= SMALL or task.hints.accelerate == "always"
        if not (nbytes and all(nbytes) and is_worth_it):
            raise Refused("its arrays are too small to gain", lasting=False)

    def _resident(self, array: Any) -> DeviceArray | None:
        if isinstance(array, DeviceArray):
            return array if array.library is self.storage else None
        return self.task.uploaded(self.storage, array)

    def _attempt(self, frugal: bool) -> Any:
        """As `calls.run_on_gpu`, but on the inputs' own memory, which these functions only read."""
        task, gpu, (func, args, kwargs) = self.task, self.task.gpu, self.parts
        sizes = [min(x.nbytes, getattr(x, "footprint", math.inf)) for x in self.arrays]
        absent = sum(x.nbytes for x in self.arrays if self._resident(x) is None)
        shape = self.key, sum(x.nbytes for x in self.arrays).bit_length()
        expected = absent + gpu.peaks.get(shape, UNKNOWN_PEAK * sum(sizes))
        watches = frugal or shape not in gpu.peaks
        runner = OperationRunner(gpu, self.storage)
        _register_with_dask()
        gpu.memory.measure(self.storage)
        with task.holding("memory", math.inf if frugal else expected):
            if frugal:
                gpu.memory.evict()
                libraries.free_cached_blocks()
            guard = partial(_guarded, runner=runner, uploads=self._upload())
            func, args, kwargs = map_nested(guard, (func, args, kwargs))
            with kernel_turn(gpu, CUPY, watches) as peaks:
                try:
                    result = func(*args, **kwargs)
                except Refused as refusal:
                    raise refusal.__cause__ or refusal from None
            result = map_nested(partial(_finished, runner=runner), result)
            made = [leaf for leaf in _leaves(result) if isinstance(leaf, DeviceArray)]
            kept = sum(min(array.nbytes, array.footprint) for array in made)
            gpu.memory.charge(task, kept)
        if watches:
            learn_peak(gpu, shape, max(*peaks, kept))
        note(current_worker(), accelerated_calls=1)
        return result

    def _upload(self) -> dict[int, DeviceArray]:
        """By id, the data on the device. Small operands follow when an operation needs them."""
        largest = max(self.arrays, key=lambda array: array.nbytes)
        uploads = {}
        for array in self.arrays:
            if (copy := self._resident(array)) is not None:
                uploads[id(array)] = copy
            elif array is largest or array.nbytes >= SMALL:
                uploads[id(array)] = self.task.upload_once(self.storage, downloaded(array))
        return uploads


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_nested(collect, value)
    return found


def _type_name(operand: Any) -> str:
    if isinstance(operand, np.dtype):
        return f"as {operand}"
    return str(getattr(operand, "dtype", type(operand).__name__))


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


def _guarded(leaf: Any, runner: OperationRunner, uploads: dict[int, DeviceArray]) -> Any:
    """`leaf` as the call gets it. SciPy does not look for other arrays, so it is replaced."""
    if (copy := uploads.get(id(leaf))) is not None:
        return runner.guard(copy)
    if isinstance(leaf, DeviceArray):
        return runner.guard(leaf) if leaf.library is runner.storage else leaf.to_host()
    if (options := _compat.SOLVES_TRIANGULAR.get(qualified_name(leaf) or "")) is not None:
        return partial(runner.run, BY_NAME["scipy.linalg:solve_triangular"], **options)
    operation = operation_of(leaf) if callable(leaf) and not isinstance(leaf, np.ufunc) else None
    if operation is not None and operation.name.startswith("scipy"):
        return partial(runner.run, operation)
    return leaf


def _finished(leaf: Any, runner: OperationRunner) -> Any:
    if not isinstance(leaf, GuardedArray):
        return leaf
    return DeviceArray(leaf.array, runner.storage, runner.gpu.link, leaf.footprint)


@cache
def _register_with_dask() -> None:
    """Have a mean count its elements on the device, as Dask does for CuPy's own arrays."""
    from dask.array.dispatch import numel_lookup

    numel_lookup.register(GuardedArray, _compat._numel_arraylike)


def _keep_on_host(call: _Call, reason: str, warning: str | None = None) -> None:
    call.task.gpu.host_only[call.key] = reason
    if worker := current_worker():
        send(worker, "host-only", call=call.key, reason=reason, message=warning)


def _verified(call: _Call, result: Any, on_host: Callable[[], Any]) -> Any:
    """`result` if the host agrees with it. If not, the host's, and the operation stays there."""
    with call.task.untimed():
        ours, expected = downloaded(result), on_host()
        found = differences(expected, ours, None, None)
        if found:  # values that cancel keep the rounding errors of those that went in
            inputs = list(rules.arrays_in(downloaded(call.arrays)))
            found = differences(expected, ours, None, _rounding(inputs, expected)) and found
    note(current_worker(), verified_calls=1)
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
