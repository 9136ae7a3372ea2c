"""Runs a Dask task on a GPU worker, keeping arrays on the device between the functions in it.

Dask fuses reading, slicing, a hybrid function and writing into one task. This evaluates such a
task call by call. Hybrid functions, and Dask's own functions that only move values, get
`DeviceArray`s. Every other function gets NumPy, unless `acceleration` takes it.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Hashable, Mapping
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
from dask_hybrid.devices.arrays import DeviceArray, bytes_needed, device_arrays_in, downloaded
from dask_hybrid.devices.containers import convert, is_plain_container, leaves
from dask_hybrid.devices.current import entered
from dask_hybrid.devices.gpu import RunningTask
from dask_hybrid.devices.libraries import LIBRARIES, is_numeric

logger = logging.getLogger(__name__)


class OnDevice(NamedTuple):
    """A value with `DeviceArray`s in it. Other values need not be searched for any."""

    value: Any


def evaluate_task(spec: Any, values: Mapping[Hashable, Any], task: RunningTask) -> Any:
    """As `evaluate`, for a whole task."""
    result = evaluate(spec, values, task)
    is_input = type(result) is np.ndarray and id(result) in task.origins
    if task.hints.accelerate and is_input and result.ndim:
        # It gives an input a second key, under which that would be uploaded a second time.
        return _Call(operator.getitem, [result, ...], {}, task).rearrange()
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
        return _Call(node, [inputs], {}, task).on_host()
    assert isinstance(node, Task)
    if node.func is _execute_subgraph:
        return _evaluate_fused(node, values, task)
    args = [evaluate(arg, values, task) for arg in node.args]
    if isinstance(node.func, Program):
        return _run_program(node.func, args, task)
    kwargs = {name: evaluate(arg, values, task) for name, arg in node.kwargs.items()}
    call = _Call(node.func, args, kwargs, task)
    if is_container(node):
        return OnDevice(call.as_given()) if call.has_device_data else call.as_given()
    if declares(call.function, TakesDeviceArrays) and call.function.takes_device_arrays():
        with entered(None, resident=True):
            return _marked(call.as_given())
    return call.rearrange() if is_rearranging(call.function) else call.compute()


def _run_program(program: Program, args: list[Any], task: RunningTask) -> Any:
    """A formula runs as one kernel, or in tiles on the host. Anything else runs call by call."""
    if program.elementwise and not task.hints.accelerate:
        return _Call(program, args, {}, task).on_host()
    try:
        kernel = Kernel(program, list(map(_unmarked, args))) if program.elementwise else None
    except Refused:
        kernel = None
    if kernel is None:
        fused = as_dask_fuses(Task(None, program, *map(TaskRef, range(len(args)))))
        return _evaluate_fused(fused, dict(enumerate(args)), task)
    result = _Call(kernel, list(map(_marked, kernel.arrays)), {}, task).compute()
    for reduction, _, keywords, _, _ in program.calls[program.elementwise :]:
        result = _Call(reduction, [result], keywords, task).compute()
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


class _Call:
    """A function in a task with its arguments, which may be `OnDevice`, and ways to call it."""

    def __init__(
        self, func: Any, args: list[Any], kwargs: dict[str, Any], task: RunningTask
    ) -> None:
        self.func, self.task = func, task
        self._marked_args, self._marked_kwargs = args, kwargs
        self.args = list(map(_unmarked, args))
        self.kwargs = {name: _unmarked(arg) for name, arg in kwargs.items()}
        self.has_device_data = OnDevice in map(type, args)
        self.function = callee(func, self.args)

    def as_given(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def on_host(self) -> Any:
        func, task = self.func, self.task
        args = list(map(_on_host, self._marked_args))
        kwargs = {name: _on_host(arg) for name, arg in self._marked_kwargs.items()}
        if may_overlap(self.function, [*args, *kwargs.values()]):
            return func(*args, **kwargs)
        task.distrust((args, kwargs))
        task.called += functions_in(func, args, kwargs)
        return task.on_host(partial(func, *args, **kwargs))

    def compute(self) -> Any:
        """On the host, unless `acceleration` takes it."""
        if not self.task.hints.accelerate:
            return self.on_host()
        return _marked(accelerated((self.func, self.args, self.kwargs), self.task, self.on_host))

    def rearrange(self) -> Any:
        """Slice or join where most of the data is."""
        if self.func is operator.getitem and is_plain_container(self.args[0]):
            container, index = self._marked_args
            selected = self.args[0][_on_host(index)]
            return _marked(selected) if isinstance(container, OnDevice) else selected
        if self.task.origins or self.has_device_data:
            try:
                if (moved := self._rearrange_on_device()) is not None:
                    return OnDevice(moved)
            except Exception as error:  # the host gives the result, or the error that NumPy raises
                logger.debug("%s is no plain move on the device: %r", self.function, error)
                if is_slicing(self.function):  # by a list or a mask, which `acceleration` can check
                    return self.compute()
        return self.on_host()

    def _rearrange_on_device(self) -> DeviceArray | None:
        """The result from the device, or None if it is better made on the host."""
        task, given = self.task, leaves(self.args)

        def resident(leaf: Any) -> Any:
            copy = task.resident(None, leaf)
            return leaf if copy is None else copy

        arrays = [x for x in given if isinstance(x, DeviceArray | np.ndarray)]
        if not arrays or not all(map(_is_same_on_device, given)):
            return None
        there = [x for x in map(resident, arrays) if isinstance(x, DeviceArray)]
        if there and 2 * sum(x.nbytes for x in there) >= sum(x.nbytes for x in arrays):
            if not there[0].library.has_arrays:
                return None
            args = convert(self.args, resident)
        elif self._is_worth_uploading(arrays):
            library = task.gpu.storage_for(LIBRARIES[task.hints.upload_for])
            task.gpu.memory.measure(library)
            args = convert(self.args, lambda x: task.upload(library, x) if _has_axes(x) else x)
        else:
            return None
        if not isinstance(result := self.func(*args, **self.kwargs), DeviceArray):
            return None
        task.gpu.memory.charge(task.key, bytes_needed([result]))
        return result

    def _is_worth_uploading(self, arrays: list[Any]) -> bool:
        """Whether one is an input on its way to a kernel, which later rounds read again."""
        hints, is_input = self.task.hints, any(id(array) in self.task.origins for array in arrays)
        if not (LIBRARIES[hints.upload_for].has_arrays and is_input):
            return False
        if hints.accelerate or not is_slicing(self.function):
            return True  # with `accelerate`, Dask's own slices share a chunk between them
        return 2 * self.as_given().nbytes >= arrays[0].nbytes  # a halo is not worth its whole chunk


def _unmarked(value: Any) -> Any:
    return value.value if isinstance(value, OnDevice) else value


def _marked(value: Any) -> Any:
    return OnDevice(value) if device_arrays_in(value) else value


def _on_host(value: Any) -> Any:
    return downloaded(value.value) if isinstance(value, OnDevice) else value


def _is_same_on_device(operand: Any) -> bool:
    """An upload swaps foreign byte orders, and other containers must not see a `DeviceArray`."""
    if isinstance(operand, np.ndarray):
        return is_numeric(operand) and operand.dtype.isnative
    is_array_like = any(hasattr(type(operand), name) for name in ("__getitem__", "shape"))
    return isinstance(operand, DeviceArray | np.generic | np.dtype) or not is_array_like


def _has_axes(leaf: Any) -> bool:
    return is_numeric(leaf) and leaf.ndim > 0
