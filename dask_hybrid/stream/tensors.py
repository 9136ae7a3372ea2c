"""Turning batches into PyTorch's tensors and putting them on a device, for the producer.

Blocks travel as NumPy arrays, so workers need PyTorch only if the steps do. A dtype that NumPy
lacks, such as bfloat16, travels as a record with one field, which is named after it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np

_FIELD_PREFIX = "torch."


def tensor_to_array(tensor: Any) -> np.ndarray:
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
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    return function(value)
