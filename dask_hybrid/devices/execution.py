"""Runs a Dask task on a GPU worker, keeping arrays on the device between the functions in it.

Dask fuses reading, slicing, a hybrid function and writing into one task. This evaluates such a
task call by call. Hybrid functions, and Dask's own functions that only move values, get
`DeviceArray`s. Every other function gets NumPy, unless `acceleration` takes it.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, Task, TaskRef, _execute_subgraph
from dask_hybrid.core.graph.fused import Program, as_dask_fuses, toposort
from dask_hybrid.core.graph.protocols import TakesDeviceArrays, declares
from dask_hybrid.devices.acceleration.kernels import Kernel
from dask_hybrid.devices.acceleration.recognition import (
    callee,
    functions_in,
    is_container,
    is_rearranging,
    is_slicing,
    may_overlap,
)
from dask_hybrid.devices.acceleration.rules import Refused
from dask_hybrid.devices.acceleration.running import accelerated
from dask_hybrid.devices.arrays import DeviceArray, device_arrays_in, downloaded
from dask_hybrid.devices.containers import convert, is_plain_container, leaves
from dask_hybrid.devices.current import entered
from dask_hybrid.devices.gpu import RunningTask
from dask_hybrid.devices.libraries import LIBRARIES, Library, is_numeric

logger = logging.getLogger(__name__)


class OnDevice(NamedTuple):
    """A value with `DeviceArray`s in it. Other values need not be searched for any."""

    value: Any


def evaluate_task(spec: Any, values: Mapping[Hashable, Any], task: RunningTask) -> Any:
    """As `evaluate`, for a whole task."""
    result = evaluate(spec, values, task)
    if (
        task.hints.accelerate
        and type(result) is np.ndarray
        and id(result) in task.origins
        and result.ndim
    ):
        # It gives an input a second key, under which that would be uploaded a second time.
        return _rearrange(operator.getitem, [result, ...], {}, task)
    return result


def evaluate(node: Any, values: Mapping[Hashable, Any], task: RunningTask) -> Any:
    """The result of `node`, given those of its dependencies. Either may be `OnDevice`."""
    if isinstance(node, TaskRef):
        return values[node.key]
    if isinstance(node, Alias):
        return values[node.target]
    if isinstance(node, DataNode):
        return node.value
    if not isinstance(node, GraphNode):
        return node
    if type(node).__call__ is not Task.__call__:
        inputs = {key: _on_host(values[key]) for key in node.dependencies}
        return _call_on_host(node, [inputs], {}, task)
    assert isinstance(node, Task)
    if node.func is _execute_subgraph:
        return _evaluate_fused(node, values, task)
    args = [evaluate(arg, values, task) for arg in node.args]
    if isinstance(node.func, Program):
        return _run_program(node.func, args, task)
    kwargs = {name: evaluate(arg, values, task) for name, arg in node.kwargs.items()}
    if is_container(node):
        built = _apply(node.func, args, kwargs)
        return OnDevice(built) if any(isinstance(arg, OnDevice) for arg in args) else built
    return _call(node.func, args, kwargs, task)


def _call(func: Any, args: list[Any], kwargs: dict[str, Any], task: RunningTask) -> Any:
    function = callee(func, args)
    if declares(function, TakesDeviceArrays) and function.takes_device_arrays():
        with entered(None, resident=True):
            return _marked(_apply(func, args, kwargs))
    if is_rearranging(function):
        return _rearrange(func, args, kwargs, task)
    return _compute(func, args, kwargs, task)


def _compute(func: Any, args: list[Any], kwargs: dict[str, Any], task: RunningTask) -> Any:
    on_host = partial(_call_on_host, func, args, kwargs, task)
    if not task.hints.accelerate:
        return on_host()
    operands = {name: _unmarked(arg) for name, arg in kwargs.items()}
    return _marked(accelerated(func, list(map(_unmarked, args)), operands, task, on_host))


def _run_program(program: Program, args: list[Any], task: RunningTask) -> Any:
    """A formula runs as one kernel, or in tiles on the host. Anything else runs call by call."""
    if program.elementwise and not task.hints.accelerate:
        return _call_on_host(program, args, {}, task)
    try:
        kernel = Kernel(program, list(map(_unmarked, args))) if program.elementwise else None
    except Refused:
        kernel = None
    if kernel is None:
        fused = as_dask_fuses(Task(None, program, *map(TaskRef, range(len(args)))))
        return _evaluate_fused(fused, dict(enumerate(args)), task)
    result = _compute(kernel, list(map(_marked, kernel.arrays)), {}, task)
    for reduction, _, keywords, _, _ in program.calls[program.elementwise :]:
        result = _compute(reduction, [result], keywords, task)
    return result


def _evaluate_fused(node: Task, values: Mapping[Hashable, Any], task: RunningTask) -> Any:
    inner, output, names, *arguments = node.args
    known = {name: evaluate(arg, values, task) for name, arg in zip(names, arguments, strict=True)}
    order = toposort([output], lambda key: () if key in known else inner[key].dependencies)
    order = [key for key in order if key not in known]
    last_use = {need: key for key in order for need in inner[key].dependencies}
    for key in order:
        known[key] = evaluate(inner[key], known, task)
        for need in inner[key].dependencies:
            if last_use[need] == key:
                del known[need]
    return known[output]


def _apply(func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    return func(*map(_unmarked, args), **{name: _unmarked(arg) for name, arg in kwargs.items()})


def _unmarked(value: Any) -> Any:
    return value.value if isinstance(value, OnDevice) else value


def _marked(value: Any) -> Any:
    return OnDevice(value) if device_arrays_in(value) else value


def _on_host(value: Any) -> Any:
    return downloaded(value.value) if isinstance(value, OnDevice) else value


def _call_on_host(
    func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], task: RunningTask
) -> Any:
    args = [_on_host(arg) for arg in args]
    kwargs = {name: _on_host(arg) for name, arg in kwargs.items()}
    if may_overlap(callee(func, args), [*args, *kwargs.values()]):
        return func(*args, **kwargs)
    task.distrust((args, kwargs))
    task.called += functions_in(func, args, kwargs)
    return task.on_host(partial(func, *args, **kwargs))


def _rearrange(
    func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], task: RunningTask
) -> Any:
    """Slice or join where most of the data is."""
    function = callee(func, args)
    operands = [_unmarked(arg) for arg in args]
    if func is operator.getitem and is_plain_container(operands[0]):
        selected = operands[0][_on_host(args[1])]
        return _marked(selected) if isinstance(args[0], OnDevice) else selected
    if task.origins or any(isinstance(arg, OnDevice) for arg in args):
        try:
            if (moved := _on_device(func, operands, kwargs, task)) is not None:
                return OnDevice(moved)
        except Exception as error:  # the host gives the result, or the error that NumPy raises
            logger.debug("%s is no plain move on the device: %r", function, error)
            if is_slicing(function):  # by a list or a mask, which `acceleration` can check
                return _compute(func, args, kwargs, task)
    return _call_on_host(func, args, kwargs, task)


def _on_device(
    func: Callable[..., Any], operands: list[Any], kwargs: dict[str, Any], task: RunningTask
) -> DeviceArray | None:
    """The result from the device, or None if it is better made on the host."""

    def resident(leaf: Any) -> Any:
        copy = task.resident(None, leaf)
        return leaf if copy is None else copy

    given = leaves(operands)
    arrays = [x for x in given if isinstance(x, DeviceArray | np.ndarray)]
    if not arrays or not all(map(_is_same_on_device, given)):
        return None
    there = [x for x in map(resident, arrays) if isinstance(x, DeviceArray)]
    if there and 2 * sum(x.nbytes for x in there) >= sum(x.nbytes for x in arrays):
        if not there[0].library.has_arrays:
            return None
        operands = convert(operands, resident)
    elif (library := _upload_for(func, operands, kwargs, arrays, task)) is not None:
        operands = convert(operands, partial(_uploaded, library=library, task=task))
    else:
        return None
    if not isinstance(result := func(*operands, **kwargs), DeviceArray):
        return None
    task.gpu.memory.charge(task.key, min(result.nbytes, result.footprint))
    return result


def _is_same_on_device(operand: Any) -> bool:
    """An upload swaps foreign byte orders, and other containers must not see a `DeviceArray`."""
    if isinstance(operand, np.ndarray):
        return is_numeric(operand) and operand.dtype.isnative
    is_array_like = any(hasattr(type(operand), name) for name in ("__getitem__", "shape"))
    return isinstance(operand, DeviceArray | np.generic | np.dtype) or not is_array_like


def _upload_for(
    func: Callable[..., Any],
    operands: list[Any],
    kwargs: dict[str, Any],
    arrays: list[Any],
    task: RunningTask,
) -> Library | None:
    """The library for an input that is on its way to a kernel, and that later rounds read again."""
    name = task.hints.upload_for
    is_input = any(id(array) in task.origins for array in arrays)
    if not (LIBRARIES[name].has_arrays and is_input):
        return None
    if (
        is_slicing(callee(func, operands))
        and not task.hints.accelerate  # where Dask's own slices share a chunk between them
        and 2 * func(*operands, **kwargs).nbytes < arrays[0].nbytes
    ):
        return None  # a halo is not worth its whole chunk's upload
    library = task.gpu.storage_for(LIBRARIES[name])
    task.gpu.memory.measure(library)
    return library


def _uploaded(leaf: Any, library: Library, task: RunningTask) -> Any:
    return task.upload(library, leaf) if is_numeric(leaf) and leaf.ndim else leaf
