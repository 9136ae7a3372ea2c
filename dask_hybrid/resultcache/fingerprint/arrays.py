"""NumPy, Arrow and PyTorch data. pandas and xarray objects are made of these."""

from __future__ import annotations

import mmap
from typing import Any

from dask_hybrid.resultcache.fingerprint import objects
from dask_hybrid.resultcache.fingerprint.names import LONGEST
from dask_hybrid.resultcache.fingerprint.walker import Walker


def add_ndarray(walker: Walker, array: Any) -> None:
    import numpy as np

    walker.add((type(array), array.dtype))
    # Layout shows in a result through `order="K"`, views and the order of summation.
    # A stride that is never taken is arbitrary, and changes when the array is pickled.
    axes = zip(array.shape, array.strides, strict=True)
    walker.tag(f"{array.shape} {[stride for length, stride in axes if length > 1 and array.size]}")
    walker.watch_if_argument(array)
    plain = np.ndarray.view(array, np.ndarray)
    if isinstance(array, np.ma.MaskedArray):
        # `fill_value` would set the default on first use, changing the caller's array.
        walker.add((np.ma.getmaskarray(array), array.copy().fill_value, array.hardmask))
    elif not isinstance(array, np.memmap):
        walker.add(getattr(array, "__dict__", None))
    if not _add_mapped(walker, array):
        _add_elements(walker, plain)


def _add_mapped(walker: Walker, array: Any) -> bool:
    """A read-only map is covered by its file's version, without reading the file."""
    root = array
    while hasattr(root.base, "__array_interface__") and hasattr(root.base, "base"):
        root = root.base
    if not isinstance(root.base, mmap.mmap) or not getattr(root, "filename", None):
        return False
    walker.mentions.places.append((None, str(root.filename)))
    if root.mode != "r":
        return False
    walker.tag(f"{root.filename} {root.offset + array.ctypes.data - root.ctypes.data}")
    return True


def _add_elements(walker: Walker, array: Any) -> None:
    import numpy as np

    dtype = array.dtype
    if dtype.names:
        # Field by field, since the padding between them holds anything.
        for name in dtype.names:
            _add_elements(walker, array[name])
    elif dtype.hasobject or dtype.kind in "UT":
        objects.add_sequence(walker, array.ravel().tolist())
    else:
        if dtype.kind == "S" and dtype.itemsize <= LONGEST:
            names = (text for text in set(array.ravel().tolist()) if b"/" in text or b"." in text)
            walker.mentions.strings.update(text.decode(errors="replace") for text in names)
        # A broadcast axis repeats one value, and the strides already say so.
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        ordered = array.T if array.flags.f_contiguous else array
        walker.raw(np.ascontiguousarray(ordered).reshape(-1).view(np.uint8).data)


def add_scalar(walker: Walker, scalar: Any) -> None:
    import numpy as np

    walker.add((type(scalar), scalar.dtype))
    _add_elements(walker, np.asarray(scalar))


def add_dtype(walker: Walker, dtype: Any) -> None:
    walker.add(dtype.type)
    walker.tag(f"{dtype!r} {dtype.str}")
    walker.add(dtype.metadata)


def add_random_state(walker: Walker, state: Any) -> None:
    import numpy as np

    # Every frozen SciPy distribution holds the global one, which each process seeds anew.
    if state is np.random.mtrand._rand:
        objects.add_kind(walker, state)
    else:
        objects.add_object(walker, state)


def add_vectorized(walker: Walker, function: Any) -> None:
    settings = function.otypes, function.excluded, function.signature, function.cache
    walker.add((type(function), function.pyfunc, settings))


def add_arrow_array(walker: Walker, array: Any) -> None:
    import pyarrow as pa

    walker.add((type(array), array.type))
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        objects.add_sequence(walker, array.to_pylist())
    else:
        # A slice would otherwise bring all the buffers of the array that it was cut from.
        walker.add(pa.concat_arrays([array]).__reduce__())


def add_arrow_buffer(walker: Walker, buffer: Any) -> None:
    walker.raw(memoryview(buffer).cast("B"))


def add_tensor(walker: Walker, tensor: Any) -> None:
    import torch

    walker.add(type(tensor))
    walker.tag(f"{tensor.dtype} {tensor.shape} {tensor.device} {tensor.requires_grad}")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    walker.tag(f"{tensor.layout} {dense.stride()}")
    walker.raw(dense.contiguous().reshape(-1).view(torch.uint8).numpy().data)
