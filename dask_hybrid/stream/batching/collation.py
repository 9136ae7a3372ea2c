"""Stacking samples into arrays, and cutting and joining what has been stacked.

Stacked samples are *columns*: an array, or tuples and dicts of columns. A list is never columns,
so it can stand for samples that are not stacked.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.timedelta64)


class Ragged(ValueError):
    """Samples that differ too much to be stacked."""


def stack(samples: Sequence[Any], *, strict: bool = False, where: str = "") -> Any:
    """The columns of `samples`. `strict` refuses what would need converting to a common type."""
    first = samples[0]
    kinds = set(map(type, samples))
    if strict and len(kinds) > 1:
        raise _ragged("types", where, [kind.__name__ for kind in kinds])
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return np.array(samples)
    if all(issubclass(kind, Mapping) for kind in kinds):
        if any(sample.keys() != first.keys() for sample in samples):
            raise _ragged("keys", where, [sorted(map(str, sample)) for sample in samples])
        return {
            key: stack([each[key] for each in samples], strict=strict, where=f"{where}[{key!r}]")
            for key in first
        }
    if all(issubclass(kind, tuple) for kind in kinds):
        if len(set(map(len, samples))) > 1:
            raise _ragged("lengths", where, list(map(len, samples)))
        parts = enumerate(zip(*samples, strict=True))
        return _like(first, [stack(p, strict=strict, where=f"{where}[{i}]") for i, p in parts])
    if all(map(_is_array_like, kinds)):
        return _stack_arrays(samples, strict, where)
    if any(issubclass(kind, Mapping | tuple | list | np.ndarray) for kind in kinds):
        raise _ragged("types", where, [kind.__name__ for kind in kinds])
    return np.fromiter(samples, object, len(samples))


def _is_array_like(kind: type) -> bool:
    if issubclass(kind, str | bytes):
        return False
    protocols = ("__array__", "__array_interface__")
    return issubclass(kind, list | range) or any(hasattr(kind, name) for name in protocols)


def _stack_arrays(samples: Sequence[Any], strict: bool, where: str) -> np.ndarray:
    try:
        arrays = list(map(_as_array, samples))
    except ValueError:
        raise _ragged("shapes", where, ["lists whose items differ in shape"]) from None
    if len({each.shape for each in arrays}) > 1:
        raise _ragged("shapes", where, [each.shape for each in arrays])
    if strict and len({each.dtype for each in arrays}) > 1:
        raise _ragged("dtypes", where, [each.dtype for each in arrays])
    return (np.ma.stack if any(map(np.ma.isMaskedArray, arrays)) else np.stack)(arrays)


def _as_array(sample: Any) -> np.ndarray:
    array = sample if np.ma.isMaskedArray(sample) else np.asarray(sample)
    # NumPy's strings lose trailing zeros, and would turn the numbers beside them into text.
    return np.array(sample, object) if array.dtype.kind in "SU" and array is not sample else array


def _ragged(what: str, where: str, found: Sequence[Any]) -> Ragged:
    examples = " and ".join(list(dict.fromkeys(map(str, found)))[:2])
    return Ragged(
        f"The samples of a batch cannot be stacked: sample{where} has different {what} "
        f"({examples}). Make them equal in a step, or pass collate=, such as collate=list."
    )


def _like(model: tuple[Any, ...], parts: Any) -> tuple[Any, ...]:
    return model._make(parts) if hasattr(model, "_make") else tuple(parts)


def _each(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` of the corresponding arrays of several columns, in the same structure."""
    nested = isinstance(first, dict | tuple)
    if any(
        type(other) is not type(first) or len(other) != len(first)
        if nested
        else not isinstance(other, np.ndarray)
        for other in others
    ):
        raise Ragged
    if isinstance(first, dict):
        return {key: _each(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple):
        return _like(first, [_each(function, *part) for part in zip(first, *others, strict=True)])
    return function(first, *others)


def cut(samples: Any, start: int, stop: int) -> Any:
    """Some of a list of samples, or of columns."""
    if isinstance(samples, list):
        return samples[start:stop]
    return _each(lambda column: column[start:stop], samples)


def rows(samples: Any, count: int) -> list[Any]:
    """`count` samples as a list, whether or not they are stacked."""
    if isinstance(samples, list):
        return samples
    if isinstance(samples, np.ndarray):
        return list(samples)
    parts = samples.values() if isinstance(samples, dict) else samples
    fields = zip(*(rows(part, count) for part in parts), strict=True) if parts else [()] * count
    if isinstance(samples, dict):
        return [dict(zip(samples, each, strict=True)) for each in fields]
    return [_like(samples, each) for each in fields]


def join(
    parts: Sequence[Any],
    places: Sequence[np.ndarray],
    collate: Callable[[list[Any]], Any] | None,
) -> Any:
    """One batch, in which the samples of each of `parts` go to its `places`."""
    count = sum(map(len, places))

    def weave(*columns: np.ndarray) -> np.ndarray:
        first = columns[0]
        if len(columns) == 1:
            return first if first.flags.writeable else first.copy()
        if len({column.shape[1:] for column in columns}) > 1:
            raise Ragged
        make = np.ma.empty if any(map(np.ma.isMaskedArray, columns)) else np.empty
        woven = make((count, *first.shape[1:]), np.result_type(*{c.dtype for c in columns}))
        for column, place in zip(columns, places, strict=True):
            woven[place] = column
        return woven

    if collate is None and not any(isinstance(part, list) for part in parts):
        try:
            return _each(weave, *parts)
        except (Ragged, KeyError, TypeError):
            pass  # `stack` says what differs
    samples: list[Any] = [None] * count
    for part, place in zip(parts, places, strict=True):
        for index, sample in zip(place.tolist(), rows(part, len(place)), strict=True):
            samples[index] = sample
    return (collate or stack)(samples)


def take_rows(block: Any, places: np.ndarray, *, stacked: bool) -> Any:
    """A copy of some rows of a chunk or a table: columns if they can be `stacked`, else a list."""
    if not hasattr(block, "iloc"):
        if not isinstance(block, np.ndarray):
            block = block.tocsr()[places].toarray() if hasattr(block, "nnz") else block[places]
            return np.asarray(block)
        return _with_lists_stacked(block[places], stacked)
    block = block.to_pandas() if hasattr(block, "to_pandas") else block
    if not hasattr(block, "columns"):
        return _with_lists_stacked(block.to_numpy()[places], stacked)
    columns = {name: column.to_numpy()[places] for name, column in block.items()}
    found = {name: _with_lists_stacked(column, stacked) for name, column in columns.items()}
    ragged = any(isinstance(column, list) for column in found.values())
    return rows(columns, len(places)) if ragged else found


def _with_lists_stacked(column: np.ndarray, stacked: bool) -> Any:
    if not stacked or column.dtype != object or column.ndim != 1 or not len(column):
        return column
    try:
        return stack(column.tolist(), strict=True)
    except Ragged:
        nested = (list, tuple, dict, np.ndarray)
        return column.tolist() if any(isinstance(each, nested) for each in column) else column
