"""The rules for NumPy, Arrow and PyTorch data. pandas and xarray objects are made of these."""

from __future__ import annotations

import mmap
from typing import Any

from dask_hybrid.core.hashing import objects
from dask_hybrid.core.hashing.hasher import LONGEST_PATH, Hasher


def add_ndarray(hasher: Hasher, array: Any) -> None:
    import numpy as np

    hasher.add((type(array), array.dtype))
    is_slice = type(array) is np.ndarray and not array.flags.forc and all(array.strides)
    if hasher.is_exact and is_slice:
        # A worker gets such a slice as this copy, and must find the entry that the client planned.
        array = np.ascontiguousarray(array)
    # Layout shows in a result through `order="K"`, views and the order of summation.
    # A stride that is never taken is arbitrary, and changes when the array is pickled.
    axes = zip(array.shape, array.strides, strict=True)
    hasher.tag(f"{array.shape} {[stride for length, stride in axes if length > 1 and array.size]}")
    plain = np.ndarray.view(array, np.ndarray)
    if isinstance(array, np.ma.MaskedArray):
        # `fill_value` would set the default on first use, changing the caller's array.
        hasher.add((np.ma.getmaskarray(array), array.copy().fill_value, array.hardmask))
        objects.add_extra_attributes(hasher, array)
    elif isinstance(array, np.memmap):
        objects.add_extra_attributes(hasher, array, known=("filename", "mode", "offset"))
    else:
        hasher.add(getattr(array, "__dict__", None))
    if not _add_mapped(hasher, array):
        _add_elements(hasher, plain)


def _add_mapped(hasher: Hasher, array: Any) -> bool:
    """A read-only map is covered by its file's version, without reading the file."""
    root = array
    while hasattr(root.base, "__array_interface__") and hasattr(root.base, "base"):
        root = root.base
    if not isinstance(root.base, mmap.mmap) or not getattr(root, "filename", None):
        return False
    hasher.note("handles", (None, str(root.filename)))
    if root.mode != "r":
        return False
    hasher.tag(f"{root.filename} {root.offset + array.ctypes.data - root.ctypes.data}")
    return True


def _add_elements(hasher: Hasher, array: Any) -> None:
    import numpy as np

    dtype = array.dtype
    if dtype.names:
        # Field by field, since the padding between them holds anything.
        for name in dtype.names:
            _add_elements(hasher, array[name])
    elif dtype.hasobject or dtype.kind in "UT":
        objects.add_sequence(hasher, array.ravel().tolist())
    else:
        if dtype.kind == "S" and dtype.itemsize <= LONGEST_PATH:
            for text in set(array.ravel().tolist()):
                objects.note_if_path(hasher, text)
        # A broadcast axis repeats one value, and the strides already say so.
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        ordered = array.T if array.flags.f_contiguous else array
        hasher.raw(np.ascontiguousarray(ordered).reshape(-1).view(np.uint8).data)


def add_scalar(hasher: Hasher, scalar: Any) -> None:
    import numpy as np

    hasher.add((type(scalar), scalar.dtype))
    _add_elements(hasher, np.asarray(scalar))


def add_dtype(hasher: Hasher, dtype: Any) -> None:
    if hasher.is_exact and dtype.isnative and dtype.byteorder in "<>":
        dtype = dtype.newbyteorder("=")  # zarr spells the order out, and pickling drops that.
    hasher.add(dtype.type)
    hasher.tag(f"{dtype!r} {dtype.str}")
    hasher.add(dtype.metadata)


def add_random_state(hasher: Hasher, state: Any) -> None:
    import numpy as np

    # Every frozen SciPy distribution holds the global one, which each process seeds anew.
    if state is np.random.mtrand._rand:
        objects.add_kind(hasher, state)
    else:
        objects.add_generator(hasher, state)


def add_vectorized(hasher: Hasher, function: Any) -> None:
    settings = function.otypes, function.excluded, function.signature, function.cache
    hasher.add((type(function), function.pyfunc, settings))


def add_arrow_array(hasher: Hasher, array: Any) -> None:
    import pyarrow as pa

    hasher.add((type(array), array.type))
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        objects.add_sequence(hasher, array.to_pylist())
    else:
        # A slice would otherwise bring all the buffers of the array that it was cut from.
        hasher.add(pa.concat_arrays([array]).__reduce__())


def add_arrow_buffer(hasher: Hasher, buffer: Any) -> None:
    hasher.raw(memoryview(buffer).cast("B"))


def add_tensor(hasher: Hasher, tensor: Any) -> None:
    import torch

    hasher.add(type(tensor))
    hasher.tag(f"{tensor.dtype} {tensor.shape} {tensor.device} {tensor.requires_grad}")
    if attributes := vars(tensor):
        hasher.add(attributes)
    # Asking any other tensor for its gradient warns.
    if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
        hasher.add(("grad", tensor.grad))
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    hasher.tag(f"{tensor.layout} {dense.stride()}")
    hasher.raw(dense.contiguous().reshape(-1).view(torch.uint8).numpy().data)
