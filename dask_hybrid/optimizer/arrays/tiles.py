"""Evaluating elementwise calls a cache-sized tile at a time, on a worker. `chain` uses this.

NumPy's own functions do the arithmetic, so the bits are those of evaluating whole chunks.
"""

from __future__ import annotations

import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from dask_hybrid.core import _compat
from dask_hybrid.core.graph.program import Call

Index = tuple[slice, ...]

#: Smaller tiles hold the GIL for too much of the time, and larger ones leave the cache.
TILE_BYTES = 2**20
_KEPT_BUFFERS = 16  # by each thread

OPERATORS: dict[Any, np.ufunc] = {
    abs: np.absolute,
    operator.abs: np.absolute,
    operator.add: np.add,
    operator.and_: np.bitwise_and,
    operator.eq: np.equal,
    operator.floordiv: np.floor_divide,
    operator.ge: np.greater_equal,
    operator.gt: np.greater,
    operator.invert: np.invert,
    operator.le: np.less_equal,
    operator.lshift: np.left_shift,
    operator.lt: np.less,
    operator.mod: np.remainder,
    operator.mul: np.multiply,
    operator.ne: np.not_equal,
    operator.neg: np.negative,
    operator.or_: np.bitwise_or,
    operator.pos: np.positive,
    operator.rshift: np.right_shift,
    operator.sub: np.subtract,
    operator.truediv: np.true_divide,
    operator.xor: np.bitwise_xor,
}
# Other ufuncs may choose another algorithm when their result overlaps an operand.
_IN_PLACE = {np.add, np.subtract, np.multiply, np.true_divide, np.square, np.sqrt, np.absolute}

_thread = threading.local()


class NotExact(Exception):
    """Tiles might give other bits than whole chunks do, so the caller uses whole chunks."""


@contextmanager
def buffers() -> Iterator[Callable[[], np.ndarray]]:
    """Lends tile-sized buffers, which the thread keeps for its next task.

    Under a nanny, freed memory goes back to the system, and fresh pages cost more than arithmetic.
    """
    spare, lent = vars(_thread).setdefault("spare", []), []

    def borrow() -> np.ndarray:
        lent.append(spare.pop() if spare else np.empty(TILE_BYTES, np.uint8))
        return lent[-1]

    yield borrow
    spare += lent[: _KEPT_BUFFERS - len(spare)]


def shaped(buffer: np.ndarray, shape: Sequence[int], dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, buffer)  # type: ignore[arg-type]


def bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.itemsize}")


def is_plain(value: Any) -> bool:
    """Whether this is real numbers in NumPy's own form. Complex products vary with the strides."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        dtype = value.dtype
        is_real = dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8
        return is_real and value.flags.aligned and min(value.strides, default=0) >= 0
    return value is None or type(value) in (bool, int, float)


class Tiles:
    """The value in slot `output` after `calls`, of which any tile can be had.

    Tiles have the axes in the order in which NumPy would lay the result out, and none of length 1.

    Attributes
    ----------
    axes, shape
        For each axis of a tile, which of the result's it is, and its whole length.
    size
        The most elements that a tile may have.
    is_given
        Whether the value is an input, whose tiles must not be written to.
    """

    def __init__(
        self, calls: Sequence[Call], values: list[Any], output: int, borrow: Callable[[], Any]
    ) -> None:
        self.whole_shape = np.broadcast_shapes(*{getattr(each, "shape", ()) for each in values})
        self.borrow, self._output, self._values = borrow, output, values
        calls, corners = self._probe(calls)
        result = corners[output]
        self.dtype, self.is_given = result.dtype, not calls
        long = (axis for axis, length in enumerate(self.whole_shape) if length > 1)
        self.axes = sorted(long, key=lambda axis: -result.strides[axis])
        self.shape = tuple(self.whole_shape[axis] for axis in self.axes)
        self.size = TILE_BYTES // max(getattr(each, "itemsize", 1) for each in corners)
        read = {output, *(slot for call in calls for slot in call[1])}
        self._arrays = {
            slot: self.arranged(np.broadcast_to(values[slot], self.whole_shape))
            for slot in read
            if np.ndim(values[slot])
        }
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...], int]] = []
        self._buffers: dict[int, tuple[np.ndarray, np.dtype]] = {}
        self._views: dict[tuple[int, ...], list[Any]] = {}
        self._assign_buffers(calls, corners)

    def _probe(self, calls: Sequence[Call]) -> tuple[list[Call], list[Any]]:
        """Learn each result's dtype and layout from a corner of the operands.

        Calls on broadcast operands alone are made now. The others are returned.
        """
        values, size, tiled = self._values, math.prod(self.whole_shape), []
        shapes = [getattr(each, "shape", ()) for each in values]
        corners = list(map(_corner, values))
        for call in calls:
            function, operands, keywords, result, _ = call
            distinct = {shapes[slot] for slot in operands} - {()}
            shapes[result] = np.broadcast_shapes(*distinct) if len(distinct) != 1 else min(distinct)
            if math.prod(shapes[result]) < size:
                values[result] = function(*[values[slot] for slot in operands], **keywords)
                corners[result] = _corner(values[result])
            else:
                with np.errstate(all="ignore"):
                    corners[result] = function(*[corners[slot] for slot in operands], **keywords)
                tiled.append(call)
                is_operand = any(corners[result] is corners[slot] for slot in operands)
                # NumPy has other algorithms for an exponent that stays the same along a row.
                is_power = getattr(_unwrapped(call), "__name__", "") in ("pow", "power")
                if is_operand or (is_power and shapes[operands[1]] not in ((), shapes[result])):
                    raise NotExact
            if not is_plain(corners[result]):
                raise NotExact
        return tiled, corners

    def _assign_buffers(self, calls: Sequence[Call], corners: Sequence[Any]) -> None:
        free: dict[np.dtype, list[np.ndarray]] = defaultdict(list)
        for call in calls:
            _, operands, _, result, spent = call
            step, dtype = _writing(call, corners), corners[result].dtype
            released = [self._buffers[slot] for slot in spent if slot in self._buffers]
            if step in _IN_PLACE:
                while released:
                    free[released[-1][1]].append(released.pop()[0])
            self._buffers[result] = free[dtype].pop() if free[dtype] else self.borrow(), dtype
            for buffer, kind in released:
                free[kind].append(buffer)
            self._steps.append((step, operands[:1] if step is np.square else operands, result))

    def arranged(self, array: np.ndarray) -> np.ndarray:
        """A view of an array like the result, with the axes of a tile."""
        others = [axis for axis in range(array.ndim) if axis not in self.axes]
        return array.transpose(*others, *self.axes)[(0,) * len(others)]

    def empty(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        """A new array that is laid out like the result."""
        order = [*(axis for axis in range(len(shape)) if axis not in self.axes), *self.axes]
        array = np.empty([shape[axis] for axis in order], dtype)
        return array if order == sorted(order) else array.transpose(np.argsort(order))

    def flatten(self, start: int) -> None:
        """Make one axis of those from `start` on."""
        shape = (*self.shape[:start], math.prod(self.shape[start:]))
        for array in self._arrays.values():
            strides, axes = array.strides, range(start + 1, array.ndim)
            if any(strides[axis - 1] != strides[axis] * array.shape[axis] for axis in axes):
                raise NotExact
        self._arrays = {slot: array.reshape(shape) for slot, array in self._arrays.items()}
        self.shape = shape

    def cuts(self) -> Iterator[Index]:
        """The indices of all tiles, in the order of memory."""
        axis, inner = len(self.shape) - 1, 1
        while axis and inner * self.shape[axis] <= self.size:
            axis, inner = axis - 1, inner * self.shape[axis]
        step = math.ceil(self.shape[axis] / math.ceil(self.shape[axis] / (self.size // inner)))
        outer = ([slice(i, i + 1) for i in range(length)] for length in self.shape[:axis])
        return product(*outer, [slice(i, i + step) for i in range(0, self.shape[axis], step)])

    def tile(self, index: Index, out: np.ndarray | None = None) -> np.ndarray:
        """One tile of the result. Without `out`, the next tile overwrites it."""
        parts = [(slot, array[index]) for slot, array in self._arrays.items()]
        shape = parts[0][1].shape
        if (values := self._views.get(shape)) is None:
            values = self._views[shape] = self._values.copy()
            for slot, (buffer, dtype) in self._buffers.items():
                values[slot] = shaped(buffer, shape, dtype)
        for slot, part in parts:
            values[slot] = part
        if out is not None:
            values[self._output] = out
        for step, operands, result in self._steps:
            step(*[values[slot] for slot in operands], out=values[result])
        return values[self._output]

    def whole(self) -> np.ndarray:
        """The result itself. No tile may be asked for afterwards."""
        if self.is_given:
            return self._values[self._output]
        result = self.empty(self.whole_shape, self.dtype)
        arranged = self.arranged(result)
        for index in self.cuts():
            self.tile(index, arranged[index])
        return result


def _corner(value: Any) -> Any:
    return value[(slice(2),) * value.ndim] if getattr(value, "ndim", 0) else value


def _unwrapped(call: Call) -> Any:
    return call[2].get(_compat.ENFORCED_FUNCTION, call[0])


def _writing(call: Call, corners: Sequence[Any]) -> Callable[..., Any]:
    """The function of `call`, as one that writes into ``out``."""
    function, operands, keywords, result, _ = call
    inner, arguments = _unwrapped(call), [corners[slot] for slot in operands]
    if inner is not function:
        with np.errstate(all="ignore"):
            if inner(*arguments).dtype == corners[result].dtype:
                function, keywords = inner, {}
    if _compat.ASTYPE_DTYPE in keywords:
        return _cast
    is_square = function is operator.pow and type(arguments[1]) is int and arguments[1] == 2
    if is_square and arguments[0].dtype == corners[result].dtype:
        return np.square
    if function is np.where and np.result_type(arguments[0]).kind == "b":
        return _where
    function = OPERATORS.get(function, function)
    if (type(function) is np.ufunc or function is np.clip) and not keywords:
        return function
    return partial(_copying, partial(function, **keywords))


def _cast(array: np.ndarray, out: np.ndarray) -> None:
    np.copyto(out, array, casting="unsafe")


def _copying(function: Callable[..., Any], *operands: Any, out: np.ndarray) -> None:
    np.copyto(out, function(*operands))


def _where(condition: Any, yes: Any, no: Any, out: np.ndarray) -> None:
    """Choose with bit masks: `np.where` branches for each element, and takes five times as long."""
    yes, no = (bits(np.asarray(each).astype(out.dtype, copy=False)) for each in (yes, no))
    chosen = np.bitwise_xor(yes, no, out=bits(out))
    np.multiply(chosen, condition, out=chosen)
    np.bitwise_xor(chosen, no, out=chosen)
