"""Makes one call of Dask's or NumPy's on the device, or else on the host.

`execution` calls it for each function in a task that the scheduler has marked.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np
from dask.utils import funcname
from tlz.functoolz import compose

from dask_hybrid.core import _compat
from dask_hybrid.devices.acceleration import grouping, rules
from dask_hybrid.devices.acceleration.guarded import GuardedArray, OperationRunner
from dask_hybrid.devices.acceleration.operations import BY_NAME, GROUPED, operation_of
from dask_hybrid.devices.acceleration.recognition import (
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
from dask_hybrid.devices.current import current_worker, worker_device
from dask_hybrid.devices.errors import is_out_of_memory
from dask_hybrid.devices.gpu import DeviceCall, RunningTask
from dask_hybrid.devices.libraries import LIBRARIES, is_numeric
from dask_hybrid.devices.metadata import note, send

logger = logging.getLogger(__name__)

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
        return _timed(on_host, kept, task)
    try:
        call = _Call(func, args, kwargs, functions, task)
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

    def __init__(
        self,
        func: Any,
        args: list[Any],
        kwargs: dict[str, Any],
        functions: list[Any],
        task: RunningTask,
    ) -> None:
        self.parts = func, args, kwargs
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
        uploads = {
            id(array): self.task.upload_once(self.storage, array)
            for array in self.operands
            if array.nbytes >= large or self._is_there(array)
        }
        runner = OperationRunner(self.task.gpu, self.storage, may_write=self.is_floxs)
        func, args, kwargs = convert(self.parts, partial(_guarded, runner=runner, uploads=uploads))
        return partial(_call, func, args, kwargs, runner)


def _call(func: Any, args: list[Any], kwargs: dict[str, Any], runner: OperationRunner) -> Any:
    def finished(leaf: Any) -> Any:
        if not isinstance(leaf, GuardedArray):
            return leaf
        return DeviceArray(leaf.array, runner.storage, runner.gpu.link, leaf.footprint)

    try:
        return convert(func(*args, **kwargs), finished)
    except Refused as refusal:
        raise refusal.__cause__ or refusal from None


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


def _guarded(leaf: Any, runner: OperationRunner, uploads: dict[int, DeviceArray]) -> Any:
    """`leaf` as the call gets it."""
    if (copy := uploads.get(id(leaf))) is not None:
        return runner.guard(copy)
    if isinstance(leaf, DeviceArray):
        return leaf.to_host()
    if type(leaf) is partial:
        guard = partial(_guarded, runner=runner, uploads=uploads)
        func, args, kwargs = convert((leaf.func, leaf.args, leaf.keywords), guard)
        return partial(func, *args, **kwargs)
    if parts := parts_of(leaf):
        return compose(*(_guarded(part, runner, uploads) for part in reversed(parts)))
    return _twin(leaf, runner) if callable(leaf) and not isinstance(leaf, np.ufunc) else leaf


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
