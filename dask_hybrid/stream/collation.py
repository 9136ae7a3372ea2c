"""Making batches: stacking samples, cutting and joining them, and turning them into tensors.

Stages stack each block, and the producer makes batches of the blocks. Stacked samples are
*columns*: an array, or tuples and dicts of columns. A list is never columns, so it can stand for
samples that are not stacked.

Columns are NumPy's, so workers need PyTorch only if the steps do. A dtype that NumPy lacks, such as
bfloat16, travels as a record with one field, which is named after it.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dask_hybrid.devices.libraries import is_instance

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64, np.timedelta64)
_FIELD_PREFIX = "torch."
_FORM = attrgetter("shape", "dtype")


class RaggedError(ValueError):
    """Samples that differ too much to be stacked."""


@dataclass(frozen=True)
class Windows:
    """A column of windows on one array. They are copied out late, since they may overlap.

    Attributes
    ----------
    axes, sizes, strides, counts
        For each dimension that has windows. Its axis is None if `array` lacks it.
    places
        The column's windows, by their numbers in C order; None for all.
    """

    array: np.ndarray
    axes: tuple[int | None, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    counts: tuple[int, ...]
    places: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.array.nbytes + (0 if self.places is None else self.places.nbytes)

    def __len__(self) -> int:
        return int(np.prod(self.counts)) if self.places is None else len(self.places)

    def __getitem__(self, span: slice) -> np.ndarray:
        assert self.places is not None
        numbers = np.unravel_index(self.places[span], self.counts)
        shape = list(self.array.shape)
        starts = [np.zeros_like(numbers[0])] * len(shape)
        for axis, size, stride, number in zip(
            self.axes, self.sizes, self.strides, numbers, strict=True
        ):
            if axis is not None:
                shape[axis], starts[axis] = size, number * stride
        if not shape:
            return np.full(len(numbers[0]), self.array)
        return sliding_window_view(self.array, tuple(shape))[tuple(starts)]


class Items(tuple[Any, ...]):
    """A Dataset's list, of which each item gets a batch of its own, as under ``DataLoader``."""

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Items:
        return cls(items)


def with_items_apart(sample: Any) -> Any:
    """`sample`, with `Items` for its lists. Inside it, one of numbers, such as tokens, stays."""
    return _items_apart(Items(sample) if isinstance(sample, list) else sample)


def _items_apart(value: Any) -> Any:
    if isinstance(value, tuple):
        return _like(value, map(_items_apart, value))
    if isinstance(value, list):
        return value if _holds_numbers(value) else Items(map(_items_apart, value))
    if isinstance(value, Mapping):
        return {key: _items_apart(each) for key, each in value.items()}
    return value


def _holds_numbers(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    if kinds == {list}:
        return all(map(_holds_numbers, items))
    kinds = kinds - {type(None)} or kinds  # A gap among numbers must not change the list's form.
    return all(issubclass(kind, _NUMBERS) for kind in kinds)


def stack(samples: Sequence[Any], *, strict: bool = False, where: str = "") -> Any:
    """The columns of `samples`. `strict` refuses what would need converting to a common type."""
    first = samples[0]
    kinds = set(map(type, samples))
    if strict and len(kinds) > 1:
        raise _ragged("types", where, [kind.__name__ for kind in kinds])
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return _with_integers_kept(np.array(samples), samples)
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


def stack_if_alike(samples: list[Any]) -> Any:
    """Columns, or else the list: those of one batch may yet agree, and if not, it says why."""
    with suppress(Exception):
        return stack(samples, strict=True)
    return samples


def _is_array_like(kind: type) -> bool:
    if issubclass(kind, str | bytes):
        return False
    protocols = ("__array__", "__array_interface__")
    return issubclass(kind, list | range) or any(hasattr(kind, name) for name in protocols)


def _stack_arrays(samples: Sequence[Any], strict: bool, where: str) -> np.ndarray:
    kinds = set(map(type, samples))
    is_tensors = len(kinds) == 1 and is_instance(samples[0], "torch", "Tensor")
    is_arrays = kinds == {np.ndarray} and not samples[0].dtype.hasobject
    # Converting small samples one by one would take longer than making them did.
    if (is_tensors or is_arrays) and len(set(map(_FORM, samples))) == 1:
        return as_array(sys.modules["torch"].stack(samples) if is_tensors else np.array(samples))
    try:
        arrays = list(map(as_array, samples))
    except ValueError:
        raise _ragged("shapes", where, ["lists whose items differ in shape"]) from None
    if len({each.shape for each in arrays}) > 1:
        raise _ragged("shapes", where, [each.shape for each in arrays])
    if strict and len({each.dtype for each in arrays}) > 1:
        raise _ragged("dtypes", where, [each.dtype for each in arrays])
    if any(map(np.ma.isMaskedArray, arrays)):
        return np.ma.stack(arrays)
    return _with_integers_kept(np.stack(arrays), arrays)


def _with_integers_kept(array: np.ndarray, given: Any) -> np.ndarray:
    """NumPy makes floats of integers that are both int64 and uint64, as 64-bit hashes are."""
    if array.dtype != np.float64 or not array.size or not _are_integers(given):
        return array
    exact = np.frompyfunc(int, 1, 1)(np.array(given, object))
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= exact.min() and exact.max() <= np.iinfo(dtype).max:
            return exact.astype(dtype)
    return exact


def _are_integers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_are_integers, value))
    return isinstance(value, int) or getattr(getattr(value, "dtype", None), "kind", "") in {*"iub"}


def as_array(value: Any) -> np.ndarray:
    if is_instance(value, "torch", "Tensor"):
        return _tensor_to_array(value)
    array = value if np.ma.isMaskedArray(value) else _with_integers_kept(np.asarray(value), value)
    # NumPy's strings lose trailing zeros, and would turn the numbers beside them into text.
    return np.array(value, object) if array.dtype.kind in "SU" and array is not value else array


def _ragged(what: str, where: str, found: Sequence[Any]) -> RaggedError:
    examples = " and ".join(list(dict.fromkeys(map(str, found)))[:2])
    return RaggedError(
        f"The samples of a batch cannot be stacked: sample{where} has different {what} "
        f"({examples}). Make them equal in a step, or pass collate=, such as collate=list."
    )


def _like(model: tuple[Any, ...], parts: Any) -> tuple[Any, ...]:
    return model._make(parts) if hasattr(model, "_make") else tuple(parts)


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` of the corresponding leaves of nested tuples and dicts, in the same structure."""
    if not isinstance(first, dict | tuple):
        return function(first, *others)
    if any(type(other) is not type(first) or len(other) != len(first) for other in others):
        raise RaggedError
    if isinstance(first, dict):
        return {key: map_leaves(function, first[key], *(o[key] for o in others)) for key in first}
    return _like(first, [map_leaves(function, *each) for each in zip(first, *others, strict=True)])


def leaves_of(nested: Any) -> Iterator[Any]:
    if isinstance(nested, dict | tuple):
        for part in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves_of(part)
    else:
        yield nested


def cut(samples: Any, start: int, stop: int) -> Any:
    """Some of a list of samples, or of columns."""
    return map_leaves(lambda column: column[start:stop], samples)


def unstack(samples: Any, count: int) -> list[Any]:
    """`count` samples as a list, whether or not they are stacked."""
    if isinstance(samples, list):
        return samples
    if np.ma.isMaskedArray(samples):  # `np.ma.masked` is a float, and would make the others so.
        null = np.ma.masked_all((), samples.dtype)
        return [null if sample is np.ma.masked else sample for sample in samples]
    if isinstance(samples, np.ndarray):
        return list(samples)
    parts = samples.values() if isinstance(samples, dict) else samples
    fields = zip(*(unstack(part, count) for part in parts), strict=True) if parts else [()] * count
    if isinstance(samples, dict):
        return [dict(zip(samples, each, strict=True)) for each in fields]
    return [_like(samples, each) for each in fields]


def interleave(parts: Sequence[Any], places: Sequence[np.ndarray]) -> Any:
    """The samples of each of `parts`, at its `places`: columns if all are alike, or else a list."""
    if len(parts) == 1:
        return parts[0]
    count = sum(map(len, places))

    def join(*columns: Any) -> np.ndarray:
        if not all(isinstance(column, np.ndarray) for column in columns):
            raise RaggedError
        if len({(column.shape[1:], column.dtype) for column in columns}) > 1:
            raise RaggedError
        make = np.ma.empty if any(map(np.ma.isMaskedArray, columns)) else np.empty
        joined = make((count, *columns[0].shape[1:]), columns[0].dtype)
        for column, place in zip(columns, places, strict=True):
            joined[place] = column
        return joined

    with suppress(RaggedError, KeyError):
        return map_leaves(join, *parts)
    samples: list[Any] = [None] * count
    for part, place in zip(parts, places, strict=True):
        for index, sample in zip(place.tolist(), unstack(part, len(place)), strict=True):
            samples[index] = sample
    return samples


def make_batch(samples: Any, count: int, collate: Callable[[list[Any]], Any] | None) -> Any:
    if collate or isinstance(samples, list):
        return (collate or stack)(unstack(samples, count))
    return map_leaves(lambda column: np.require(column, requirements=["C", "W"]), samples)


def count_rows(partition: Any, number: int) -> int:
    """The rows of a chunk or a table, or of each of several in tuples and dicts."""
    counts = []
    for leaf in leaves_of(partition):
        if isinstance(leaf, list | Windows):
            counts.append(len(leaf))
        elif shape := getattr(leaf, "shape", ()):
            counts.append(shape[0])
        else:
            raise ValueError(f"Partition {number} gave a {type(leaf).__name__}, which has no rows.")
    if len(set(counts)) != 1:
        raise ValueError(
            f"The collections are not aligned: in partition {number} they have {counts} rows. "
            "Give them the same partitions, or known lengths by persisting them."
        )
    return counts[0]


def take_rows(partition: Any, places: np.ndarray, *, stacked: bool) -> Any:
    """A copy of some rows of what `count_rows` takes: columns where possible, or else a list."""
    taken = map_leaves(lambda leaf: _take(leaf, places, stacked), partition)
    if any(isinstance(leaf, list) for leaf in leaves_of(taken)):
        return unstack(taken, len(places))
    return taken


def _take(rows: Any, places: np.ndarray, stacked: bool) -> Any:
    if isinstance(rows, Windows):
        return replace(rows, places=places)
    if isinstance(rows, list):
        samples = [rows[place] for place in places.tolist()]
        return stack_if_alike(samples) if stacked else samples
    if isinstance(rows, np.ndarray):
        return _with_lists_stacked(rows[places], stacked)
    if hasattr(rows, "iloc"):
        table = rows.to_pandas() if hasattr(rows, "to_pandas") else rows
        if not hasattr(table, "columns"):
            return _take(_column_values(table), places, stacked)
        return {name: _take(_column_values(each), places, stacked) for name, each in table.items()}
    return as_array(rows.tocsr()[places].toarray() if hasattr(rows, "nnz") else rows[places])


def _column_values(series: Any) -> np.ndarray:
    """Integers and booleans with nulls are masked. pandas would give floats, which round."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return series.to_numpy()
    values_dtype = dtype.categories.dtype if hasattr(dtype, "categories") else dtype
    values_dtype = getattr(values_dtype, "numpy_dtype", values_dtype)
    if values_dtype.kind not in "iub":
        return series.to_numpy()
    nulls = series.isna().to_numpy()
    values = np.zeros(len(series), values_dtype)
    values[~nulls] = series[~nulls].to_numpy(values_dtype)
    return np.ma.MaskedArray(values, nulls) if nulls.any() else values


def _with_lists_stacked(column: np.ndarray, stacked: bool) -> Any:
    if not stacked or column.dtype != object or column.ndim != 1 or not len(column):
        return column
    try:
        return stack(column.tolist(), strict=True)
    except RaggedError:
        nested = (list, tuple, dict, np.ndarray)
        return column.tolist() if any(isinstance(each, nested) for each in column) else column


def _tensor_to_array(tensor: Any) -> np.ndarray:
    import torch

    try:
        return tensor.numpy(force=True)
    except TypeError:
        if not tensor.is_floating_point() or tensor.is_sparse:
            raise
    bits = tensor.detach().cpu().view(torch.int16 if tensor.element_size() == 2 else torch.int8)
    return bits.numpy().view([(str(tensor.dtype), bits.numpy().dtype)])


def refuse_torch_dtypes(column: np.ndarray) -> None:
    if name := _torch_dtype_in(column):
        raise TypeError(f'NumPy has no {name}. Pass output="torch", or convert it in a step.')


def checked_device(device: Any) -> Any:
    """`device` as a ``torch.device``, or None. Raises if this machine cannot have it."""
    try:
        import torch
    except ImportError as error:
        raise ImportError('output="torch" needs PyTorch: pip install torch') from error
    if device is None:
        return None
    try:
        found = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'device= must be one of PyTorch\'s, such as "cuda": {error}') from None
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device is {device!r}, but PyTorch sees {count} CUDA devices. Leave device= out, or "
            "check CUDA_VISIBLE_DEVICES and that PyTorch was built for CUDA."
        )
    return found


class TensorOutput:
    """Make it in the consumer's thread, whose current GPU is the one that ``"cuda"`` means."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch, self._device, self._copy_stream = torch, device, None
        if device is not None and device.type == "cuda":
            if device.index is None:
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._copy_stream = torch.cuda.Stream(self._device)

    def prepare(self, batch: Any) -> Any:
        """Call it in the producer's thread. When it returns, the tensors are on the device."""
        if self._copy_stream is None:
            return _map_nested(self._to_tensor, batch, whole=True)
        # On a stream of its own, the copy runs beside the training step.
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._copy_stream):
            batch = _map_nested(self._to_tensor, batch, whole=True)
        self._copy_stream.synchronize()
        return batch

    def hand_over(self, batch: Any) -> None:
        """Call it in the consumer's thread, so that no later copy reuses memory that it reads."""
        if self._copy_stream is not None:
            _map_nested(self._record_use, batch)

    def _record_use(self, value: Any) -> Any:
        if isinstance(value, self._torch.Tensor) and value.is_cuda:
            value.record_stream(self._torch.cuda.current_stream(self._device))
        return value

    def _to_tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = self._from_array(value)
        if (
            self._device is None
            or not hasattr(value, "pin_memory")
            or not hasattr(value, "is_cuda")
        ):
            return value
        if self._copy_stream is None or value.is_cuda:
            return value.to(self._device)
        return value.pin_memory().to(self._device, non_blocking=True)

    def _from_array(self, array: np.ndarray) -> Any:
        """A tensor. Strings and other objects make a list, and times stay as they are."""
        if np.ma.is_masked(array):
            raise ValueError(
                'A batch has nulls, which output="torch" cannot hold. Fill or drop them first, '
                "as with fillna() or dropna()."
            )
        array, dtype = np.asarray(array), array.dtype
        name = _torch_dtype_in(array)
        if dtype.type.__module__.startswith("ml_dtypes") and hasattr(self._torch, dtype.name):
            name = dtype.name
        if name:
            array = array.view(f"i{dtype.itemsize}")
        elif dtype.kind not in "biufc":
            return array.tolist() if dtype.kind in "OSTU" else array
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        tensor = self._torch.from_numpy(array)
        return tensor.view(getattr(self._torch, name)) if name else tensor


def _torch_dtype_in(array: np.ndarray) -> str | None:
    names = array.dtype.names
    if names and names[0].startswith(_FIELD_PREFIX):
        return names[0].removeprefix(_FIELD_PREFIX)
    return None


def _map_nested(function: Callable[[Any], Any], value: Any, *, whole: bool = False) -> Any:
    """The user's `collate` may also give lists, and mappings of its own.

    With `whole`, `function` gets a ``PackedSequence`` as it is, since that knows what may move.
    """
    inner = partial(_map_nested, function, whole=whole)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({key: inner(each) for key, each in value.items()})
        return mapped
    if isinstance(value, list | tuple) and not (whole and hasattr(value, "pin_memory")):
        parts = list(map(inner, value))
        if isinstance(value, Items):
            return parts
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    return function(value)
