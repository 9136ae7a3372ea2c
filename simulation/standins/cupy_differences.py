"""What CuPy's functions do otherwise than NumPy's and SciPy's, for `cupy_standin`.

Each takes and returns NumPy arrays. The stand-in's docstring gives the sources.
"""

import threading
from contextlib import contextmanager
from functools import partial

import numpy as np

MISSING = {"block", "nanpercentile", "nanquantile", "spacing", "vecdot"}

_thread = threading.local()


@contextmanager
def errstate(*, linalg=None):
    before, _thread.linalg = getattr(_thread, "linalg", None), linalg
    try:
        yield
    finally:
        _thread.linalg = before


def _tree_sum(a, axis=None, dtype=None, out=None, keepdims=False):
    """Adding the halves of each axis apart is enough to round otherwise than NumPy does."""
    first = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    if a.dtype.kind != "f" or out is not None or not first or a.shape[first[0]] < 4:
        return np.sum(a, axis, dtype, out, keepdims)
    even, odd = (a[(slice(None),) * first[0] + (slice(i, None, 2),)] for i in (0, 1))
    return np.sum(even, axis, dtype, None, keepdims) + np.sum(odd, axis, dtype, None, keepdims)


def _without(function, *names):
    def call(*args, **kwargs):
        for name in kwargs.keys() & names:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        return function(*args, **kwargs)

    return call


def _saturating_cast(a, dtype, *args, **kwargs):
    if a.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        a = np.clip(np.nan_to_num(a.astype(float)), limits.min, np.nextafter(limits.max + 1.0, 0))
    return a.astype(dtype, *args, **kwargs)


def _wrapping_getitem(a, index):
    parts = list(index) if isinstance(index, tuple) else [index]
    for axis, part in enumerate(parts):
        if isinstance(part, np.ndarray | list) and np.asarray(part).dtype.kind in "iu":
            parts[axis] = np.asarray(part, dtype=int) % max(a.shape[axis], 1)
        elif not isinstance(part, slice | int):
            break  # the later parts' axes are not their positions
    return a[tuple(parts)]


def _floor_divide(x, y, **kwargs):
    if np.result_type(x, y).kind == "f":
        return np.floor(np.divide(x, y), **kwargs)
    return np.floor_divide(x, y, **kwargs)


def _remainder(x, y, **kwargs):
    if np.result_type(x, y).kind == "f":
        return np.subtract(x, _floor_divide(x, y) * y, **kwargs)
    return np.remainder(x, y, **kwargs)


def _power(x, y, **kwargs):
    if np.result_type(x, y).kind == "i" and np.min(y) < 0:
        return np.trunc(np.power(np.asarray(x, float), y)).astype(np.result_type(x, y))
    return np.power(x, y, **kwargs)


def _clip(a, a_min=None, a_max=None, out=None):
    bounds = (None if np.ndim(b) == 0 and b != b else b for b in (a_min, a_max))
    return np.clip(a, *bounds, out=out)


def _round(a, decimals=0, out=None):
    return np.round(a.astype(float) if a.dtype.kind == "f" else a, decimals).astype(a.dtype)


def _angle(z, deg=False):
    return np.angle(z if z.dtype.kind == "c" else np.where(z >= 0, 1, -1).astype(z.dtype), deg)


def _unchecked(function, a, *args, **kwargs):
    try:
        return function(a, *args, **kwargs)
    except np.linalg.LinAlgError:
        if getattr(_thread, "linalg", None) == "raise":
            raise
        return np.zeros_like(args[0] if args else a, dtype=np.result_type(a, 1.0))


def _svd(a, full_matrices=True, compute_uv=True):
    result = np.linalg.svd(a, full_matrices, compute_uv)
    return (-result[0], result[1], -result[2]) if compute_uv else result


def _rounding_filter(function, values, *args, **kwargs):
    if values.dtype.kind not in "iu" or kwargs.get("output") is not None:
        return function(values, *args, **kwargs)
    return np.rint(function(values.astype("f4"), *args, **kwargs)).astype(values.dtype)


DIFFERENT = {
    np.sum: _tree_sum,
    np.ndarray.sum: _tree_sum,
    np.ndarray.astype: _saturating_cast,
    np.ndarray.__getitem__: _wrapping_getitem,
    np.take: partial(np.take, mode="wrap"),
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.power: _power,
    np.clip: _clip,
    np.angle: _angle,
    np.around: _round,
    np.round: _round,
    np.einsum: _without(np.einsum, "casting", "order"),
    np.linalg.qr: lambda *args, **kwargs: tuple(np.linalg.qr(*args, **kwargs)),
    np.linalg.svd: _svd,
    **{f: partial(_unchecked, f) for f in (np.linalg.cholesky, np.linalg.inv, np.linalg.solve)},
    **{function: _without(function, "device") for function in (np.ones, np.full, np.eye)},
}


def cupy_function(function):
    """What CuPy computes in place of a function of NumPy or SciPy."""
    is_scipys = str(getattr(function, "__module__", "")).startswith("scipy.ndimage")
    if is_scipys and function.__name__ in ("gaussian_filter", "uniform_filter"):
        return partial(_rounding_filter, function)
    return DIFFERENT.get(function, function)
