"""Running elementwise calls a cache-sized tile at a time, into the reduction that follows.

NumPy's own functions do the arithmetic, so the bits are those of evaluating whole chunks.
Floating-point sums depend on their order, so tiles are added in NumPy's: pairwise along the axes
that are innermost in memory, and row by row along the others.
"""

from __future__ import annotations

import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import Task, TaskRef
from dask_hybrid.core.graph.fused import Call, Program
from dask_hybrid.core.graph.protocols import Key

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

#: Elements under which whole chunks stay in the cache as well, and setting up tiles does not pay.
SMALLEST = 2**17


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


class Reduction(NamedTuple):
    """What one of Dask's functions does to a chunk. It keeps the reduced axes, with length 1.

    Attributes
    ----------
    moments
        1 for a mean and 2 for a variance, whose partial results are dicts.
    """

    ufunc: np.ufunc
    axes: tuple[int, ...]
    dtype: Any = None
    skips_nan: bool = False
    moments: int = 0


class Formula(Program):
    """A program of elementwise calls. If `reduction` is given, it describes the last call."""

    def __init__(
        self, tasks: Iterable[tuple[Key, Any]], inputs: Sequence[Key], reduction: Reduction | None
    ) -> None:
        super().__init__(tasks, inputs)
        self.reduction = reduction
        self.elementwise = len(self.calls) - (reduction is not None)

    def __call__(self, *inputs: Any) -> Any:
        shapes = {each.shape for each in inputs if type(each) is np.ndarray}
        lengths: tuple[int, ...] = ()
        with suppress(ValueError):  # The call that cannot broadcast will say so.
            lengths = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        if math.prod(lengths) >= SMALLEST and all(map(is_plain, self.values(inputs))):
            with suppress(NotExact), buffers() as borrow:
                return self._in_tiles(inputs, borrow)
        return super().__call__(*inputs)

    def _in_tiles(self, inputs: Sequence[Any], borrow: Callable[[], Any]) -> Any:
        if self.reduction is None:
            return Tiles(self.calls, self.values(inputs), self.output, borrow).whole()
        *calls, (function, (operand,), keywords, _, _) = self.calls
        values = self.values(inputs)
        if self.reduction.moments == 2:  # It passes over the values twice.
            values[operand], calls = Tiles(calls, values, operand, borrow).whole(), []
        with suppress(NotExact, FloatingPointError):
            return _reduced(Tiles(calls, values, operand, borrow), self.reduction)
        return function(Tiles(calls, values, operand, borrow).whole(), **keywords)


def _reduced(tiles: Tiles, reduction: Reduction) -> Any:
    """What Dask's function gives for the whole of `tiles`."""
    if tiles.is_given and not tiles.arranged(tiles.whole()).flags.c_contiguous:
        raise NotExact  # The order of a view's sum depends on NumPy's buffers.
    fold = _Fold(tiles, reduction)
    total = fold.run()
    if not reduction.moments:
        return total
    count = math.prod(tiles.whole_shape[axis] for axis in reduction.axes)
    dtype = total.dtype if reduction.moments == 1 else np.dtype(np.int64)
    if reduction.skips_nan:
        if count > 2**24 and dtype == np.float32:  # Dask's own count rounds as it goes.
            raise NotExact
        n = np.full_like(total, count, dtype)
        if fold.missing is not None:
            np.subtract(n, fold.missing, out=n, casting="unsafe")
    else:
        n = np.broadcast_to(np.array(count, dtype), total.shape)
    if reduction.moments == 1:
        return {"n": n, "total": total}
    n = n if reduction.skips_nan else n.astype(np.int64)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = total / n
    values = _SQUARES.values([tiles.whole(), mean])
    squares = Tiles(_SQUARES.calls, values, _SQUARES.output, tiles.borrow)
    return {"total": total, "n": n, "M": np.stack([_Fold(squares, reduction).run()], axis=-1)}


_SQUARES = Program(
    [("d", Task("d", operator.pow, Task(None, operator.sub, TaskRef("x"), TaskRef("mean")), 2))],
    ["x", "mean"],
)


class _Fold:
    """One pass over `tiles` that reduces them.

    Attributes
    ----------
    missing
        For each element of the result, how many NaNs were skipped. None if there were none.
    """

    def __init__(self, tiles: Tiles, reduction: Reduction) -> None:
        self._tiles, self._ufunc = tiles, reduction.ufunc
        self._dtype = self._ufunc.reduce(np.ones(1, tiles.dtype), dtype=reduction.dtype).dtype
        self._skips_nan = reduction.skips_nan and tiles.dtype.kind == "f"
        shape = [1 if i in reduction.axes else n for i, n in enumerate(tiles.whole_shape)]
        self._result = tiles.empty(shape, self._dtype)
        self.missing: np.ndarray | None = None
        self._totals = tiles.arranged(self._result)
        self._axes = tuple(i for i, axis in enumerate(tiles.axes) if axis in reduction.axes)
        kept = (i + 1 for i in range(len(tiles.axes)) if i not in self._axes)
        self._inner = max(kept, default=0)  # where the reduced axes that are innermost begin
        self._scratch, self._mask = tiles.borrow(), tiles.borrow()

    def run(self) -> np.ndarray:
        tiles, dtype = self._tiles, self._dtype
        is_small = tiles.dtype.kind != "f" and tiles.dtype.itemsize <= 2 and dtype == np.float64
        rounds = self._ufunc is np.add and dtype.kind == "f" and not is_small
        has_rows = self._inner < len(tiles.shape)
        # NumPy casts in blocks of its own choosing, and sums halves in higher precision.
        if np.float16 in (dtype, tiles.dtype) or (rounds and has_rows and tiles.dtype != dtype):
            raise NotExact
        if rounds:
            tiles.size = min(tiles.size, self._scratch.size // dtype.itemsize)
        if rounds and math.prod(tiles.shape[self._inner :]) > tiles.size:
            self._add_long_rows()
        else:
            for index in tiles.cuts():
                self._add(index, self._tile(index), in_order=rounds)
        return self._result

    def _place(self, index: Index) -> Index:
        return tuple(slice(None) if i in self._axes else each for i, each in enumerate(index))

    def _tile(self, index: Index) -> np.ndarray:
        """A tile, with zeros for the NaNs that a sum skips."""
        tile = self._tiles.tile(index)
        if not self._skips_nan:
            return tile
        mask = np.isnan(tile, out=shaped(self._mask, tile.shape, bool))
        if not mask.any():
            return tile
        if self.missing is None:
            self.missing = np.zeros_like(self._result, np.int64)
        missing = self._tiles.arranged(self.missing)[self._place(index)]
        axes = tuple(axis for axis in self._axes if axis < tile.ndim)
        missing += _counted(mask, axes).reshape(missing.shape)
        cleaned = shaped(self._scratch, tile.shape, tile.dtype) if self._tiles.is_given else tile
        np.multiply(bits(tile), np.logical_not(mask, out=mask), out=bits(cleaned))
        return cleaned

    def _add(self, index: Index, tile: np.ndarray, *, in_order: bool) -> None:
        ufunc, axes, dtype = self._ufunc, self._axes, self._dtype
        totals = self._totals[self._place(index)]
        with _flagging():
            if not any(each.start for i, each in enumerate(index) if i in axes):
                totals[...] = self._reduce(tile, axes)
                return
            first = tuple(axis for axis in axes if not in_order or axis >= self._inner)
            if any(tile.shape[axis] > 1 for axis in first):
                tile = self._reduce(tile, first)
            if tile.shape == totals.shape:
                ufunc(totals, tile, out=totals, dtype=dtype, casting="unsafe")
                return
            if self._tiles.is_given or tile.dtype != dtype:
                tile, given = shaped(self._scratch, tile.shape, dtype), tile
                np.copyto(tile, given, casting="unsafe")
            # With the running totals in the first row, the others are added to them in turn.
            row = tile[tuple(slice(1 if i in axes else None) for i in range(tile.ndim))]
            ufunc(totals, row, out=row)
            ufunc.reduce(tile, axes, out=totals, keepdims=True)

    def _reduce(self, tile: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        if tile.dtype == bool and self._ufunc is np.add and self._dtype.itemsize == 8:
            return _counted(tile, axes)
        return self._ufunc.reduce(tile, axes, self._dtype, keepdims=True)

    def _add_long_rows(self) -> None:
        """Add rows that are longer than a tile, each in the halves that NumPy would make."""
        if not _sums_in_halves():
            raise NotExact
        self._tiles.flatten(self._inner)
        *outer, length = self._tiles.shape

        def summed(row: Index, start: int, stop: int) -> Any:
            if stop - start <= self._tiles.size:
                tile = self._tile((*row, slice(start, stop)))
                with _flagging():
                    return np.add.reduce(tile, None)
            middle = start + _half(stop - start)
            halves = summed(row, start, middle), summed(row, middle, stop)
            with _flagging():
                return np.add(*halves)

        self._totals[...] = 0
        for row in product(*([slice(i, i + 1) for i in range(n)] for n in outer)):
            total = summed(row, 0, length)
            with _flagging():
                self._totals[self._place(row)] += total


def _flagging() -> np.errstate:
    """A sum that overflows or is invalid is left to Dask's function, for NumPy's own warning."""
    return np.errstate(over="raise", invalid="raise")


def _counted(mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """``mask.sum(axes, keepdims=True)``, without the slow cast to 64 bits."""
    lengths = [mask.shape[axis] for axis in axes]
    if math.prod(lengths) == mask.size:
        return np.full((1,) * mask.ndim, np.count_nonzero(mask))
    return np.add.reduce(mask, axes, np.min_scalar_type(-math.prod(lengths) - 1), keepdims=True)


def _half(length: int) -> int:
    return length // 2 - length // 2 % 8


@cache
def _sums_in_halves() -> bool:
    """Before version 2.3, NumPy sums a long row in blocks, one after the other."""
    rows = np.random.default_rng(0).normal(size=(16, 30_011))
    half = _half(rows.shape[1])
    return all(row.sum() == row[:half].sum() + row[half:].sum() for row in rows)
