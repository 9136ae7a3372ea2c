"""The function of a task that runs elementwise calls in tiles, into the reduction that follows.

Floating-point sums depend on their order, so tiles are added in NumPy's: pairwise along the axes
that are innermost in memory, and row by row along the others.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from dask_hybrid.core._compat import Task, TaskRef
from dask_hybrid.core.graph.program import Program
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.optimizer.arrays.tiles import (
    Index,
    NotExact,
    Tiles,
    bits,
    buffers,
    is_plain,
    shaped,
)

#: Elements under which whole chunks stay in the cache as well, and setting up tiles does not pay.
SMALLEST = 2**17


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


class Chain(Program):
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
        with suppress(NotExact, _Flagged):
            return _reduced(Tiles(calls, values, operand, borrow), self.reduction)
        return function(Tiles(calls, values, operand, borrow).whole(), **keywords)


class _Flagged(Exception):
    """A sum overflowed or was invalid. Dask's own function will say so, in NumPy's words."""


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
    return np.errstate(over="call", invalid="call", call=_raise_flagged)


def _raise_flagged(*_: Any) -> None:
    raise _Flagged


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
