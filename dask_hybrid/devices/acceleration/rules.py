"""Where an operation means something else in CuPy than in NumPy or SciPy.

A rule takes an operation's arguments, whose arrays may be on either side, and raises `Refused` if
the results could differ by more than rounding. `operations` says which rules apply to which.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

TAME = 1e18  # a float32 holds its square


class Refused(BaseException):
    """Sends a call back to the host. Dask's functions catch ordinary errors, and would go on.

    A refusal that is `lasting` follows from the types alone, so the call is not tried again.
    """

    def __init__(self, reason: str, *, lasting: bool = True) -> None:
        super().__init__(reason)
        self.lasting = lasting


def arrays_in(value: Any) -> Iterator[Any]:
    """The arrays and NumPy scalars among some arguments."""
    if isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(part)
    elif isinstance(getattr(value, "dtype", None), np.dtype):
        yield value


def power(base: Any, exponent: Any) -> Any:
    """``base ** exponent``, by NumPy's short cuts, which show in the dtype and at -inf."""
    if type(exponent) is int and exponent == 2:
        return np.square(base)
    if type(exponent) is float and exponent == 0.5 and base.dtype.kind in "fc":
        return np.sqrt(base)
    return np.power(base, exponent)


def _kinds(*values: Any) -> set[str]:
    return {array.dtype.kind for array in arrays_in(values)}


def _is_complex(*values: Any) -> bool:
    return "c" in _kinds(values) or any(isinstance(value, complex) for value in values)


def _is_within(values: Any, low: float, high: float) -> bool:
    """Whether all lie in ``[low, high)``, which no NaN does. Python compares them exactly."""
    return low <= np.min(values).item() and np.max(values).item() < high


def _is_representable(values: Any, dtype: Any) -> bool:
    limits = np.iinfo(dtype)
    return _is_within(values, limits.min, limits.max + 1)


def real(*args: Any, **kwargs: Any) -> None:
    if _is_complex(*args, *kwargs.values()):
        raise Refused("CuPy treats complex numbers differently here")


def complex_only(values: Any, *args: Any, **kwargs: Any) -> None:
    if values.dtype.kind != "c":
        raise Refused("CuPy gives a real NaN and -0.0 other angles")


def tame(*args: Any, **kwargs: Any) -> None:
    """CuPy spreads NaN and infinity differently, and overflows where SciPy has wider floats."""
    scalars = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, float | complex))
    arrays = list(arrays_in((args, kwargs)))
    floats = [array for array in arrays if array.dtype.kind == "f"]
    floats += [part(z) for z in arrays if z.dtype.kind == "c" for part in (np.real, np.imag)]
    if not all(np.all(np.abs(values) < TAME) for values in (*floats, *scalars)):
        raise Refused("CuPy treats NaN, infinity and huge values differently", lasting=False)


def tame_if_complex(*args: Any, **kwargs: Any) -> None:
    if _is_complex(*args):
        tame(*args)


def tame_divisor(dividend: Any, divisor: Any, **kwargs: Any) -> None:
    if _is_complex(dividend, divisor) and not np.all(np.abs(divisor) > 1 / TAME):
        raise Refused("CuPy divides a complex number by zero differently", lasting=False)


def far_from_overflow(*args: Any, **kwargs: Any) -> None:
    floats = (array for array in arrays_in(args) if array.dtype.kind == "f")
    if any(np.any(np.abs(values) > np.finfo(values.dtype).max / 4) for values in floats):
        raise Refused("CuPy overflows sooner here", lasting=False)


def small_for_bessel(values: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_within(values, -80, 80):
        raise Refused("CuPy's Bessel functions overflow or drift out there", lasting=False)


def inexact(*args: Any, **kwargs: Any) -> None:
    if _kinds(args[:1]) - set("fc") or not _kinds(args) & set("fc"):
        raise Refused("CuPy rounds its integer results differently; convert the data to floats")


def integral(*args: Any, **kwargs: Any) -> None:
    if _kinds(args) - set("iu") or any(isinstance(arg, float) for arg in args):
        raise Refused("CuPy's result for floats can be off by a whole step")


def same_ties(values: Any, decimals: int = 0, *args: Any, **kwargs: Any) -> None:
    if decimals and values.dtype != np.float64:
        raise Refused("CuPy scales in float64 to round, so ties go another way", lasting=False)


def finite(*args: Any, **kwargs: Any) -> None:
    floats = (array for array in arrays_in((args, kwargs)) if array.dtype.kind in "fc")
    scalars = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, float))
    if not all(np.all(np.isfinite(values)) for values in (*floats, *scalars)):
        raise Refused("CuPy spreads NaN and infinity differently", lasting=False)


def without_nan(*args: Any, **kwargs: Any) -> None:
    floats = (array for array in arrays_in((args, kwargs)) if array.dtype.kind == "f")
    scalars = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, float))
    if any(np.any(np.isnan(values)) for values in (*floats, *scalars)):
        raise Refused("CuPy orders NaN differently", lasting=False)


def without_infinity(values: Any, *args: Any, **kwargs: Any) -> None:
    if np.any(np.isinf(values)):
        raise Refused("the GPU would treat infinity differently here", lasting=False)


def usual_dtype(values: Any, *args: Any, **kwargs: Any) -> None:
    if _kinds(values, args) - set("iuf") or any(
        x.dtype.char == "e" for x in arrays_in((values, args))
    ):
        raise Refused("it is not known to give the same result for such a dtype")


def one_kind_if_optimized(*args: Any, optimize: Any = False, **kwargs: Any) -> None:
    if optimize:
        one_kind(*args)


def one_kind(*args: Any, **kwargs: Any) -> None:
    if len(kinds := _kinds(args)) > 1 or "b" in kinds:
        raise Refused("CuPy converts operands of different kinds at another step")


def usual_bounds(values: Any, a_min: Any = None, a_max: Any = None, *args: Any, **kw: Any) -> None:
    low, high = kw.get("min", a_min), kw.get("max", a_max)
    without_nan(low, high)
    if low is not None and high is not None and np.any(np.greater(low, high)):
        raise Refused("CuPy clips NaN to a number if the bounds are crossed", lasting=False)


def mean_in_floats(values: Any, axis: Any = None, dtype: Any = None, *args: Any, **kw: Any) -> None:
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise Refused("CuPy adds in floats for a mean in integers", lasting=False)


def exact_as_double(values: Any, *args: Any, **kwargs: Any) -> None:
    if values.dtype.kind in "iu" and values.dtype.itemsize > 4:
        raise Refused("SciPy rounds 64-bit integers to floats here, and CuPy may not")


def compatible_integers(*args: Any, **kwargs: Any) -> None:
    """NumPy compares integers by value, where CuPy first converts them to one type."""
    dtypes = [array.dtype for array in arrays_in(args) if array.dtype.kind in "iu"]
    if not dtypes:
        return
    if (common := np.result_type(*dtypes)).kind == "f":
        raise Refused("CuPy mixes signed and unsigned 64-bit integers differently")
    limits = np.iinfo(common)
    if any(isinstance(arg, int) and not limits.min <= arg <= limits.max for arg in args):
        raise Refused(f"a number is out of range for {common}", lasting=False)


def usual_power(base: Any, exponent: Any, **kwargs: Any) -> None:
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in (base, exponent)))
    if dtype.kind == "i" and np.min(exponent) < 0:
        raise Refused("an integer has a negative power", lasting=False)
    if dtype.kind == "f" and np.any(exponent == 0.5) and np.any(base == -np.inf):
        raise Refused("NumPy's root of minus infinity is NaN", lasting=False)


def short_shift(values: Any, count: Any, **kwargs: Any) -> None:
    bits = 8 * min(array.dtype.itemsize for array in arrays_in((values, count)))
    if not _is_within(count, 0, bits):
        raise Refused("CUDA leaves so long a shift undefined", lasting=False)


def defined_cast(values: Any, dtype: Any, **kwargs: Any) -> None:
    source, target = values.dtype.kind, np.dtype(dtype).kind
    if source == "c" and target != "c":
        real(values)
    if source == "f" and target in "iu" and not _is_representable(values, dtype):
        raise Refused("CUDA casts NaN and floats that are out of range differently", lasting=False)


def fill_fits(like: Any, fill_value: Any, dtype: Any = None, **kwargs: Any) -> None:
    defined_cast(np.asarray(fill_value), like.dtype if dtype is None else dtype)


def plain_shape(*args: Any, shape: Any = None, **kwargs: Any) -> None:
    if shape is not None and not np.any(shape):
        raise Refused("CuPy takes a shape of () or 0 for none given", lasting=False)


def in_c_order(*args: Any, **kwargs: Any) -> None:
    orders = (arg for arg in (*args, kwargs.get("order")) if isinstance(arg, str))
    if any(order.upper() in ("A", "F", "K") for order in orders):
        raise Refused("it depends on the order in memory, which a copy to the GPU does not keep")


def index_in_range(values: Any, index: Any) -> None:
    """NumPy itself checks each axis' extreme indices, on an array without memory."""
    extremes: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, slice):
            extremes.append(slice(1))
        elif isinstance(part, bool | np.bool_):
            raise Refused("CuPy has no index that is a single boolean")
        elif not getattr(part, "ndim", 0):
            extremes.append(part)
        elif part.dtype == bool:
            extremes += [slice(1)] * part.ndim
        else:
            extremes.append([np.min(part), np.max(part)] if part.size else slice(1))
    try:
        np.broadcast_to(False, values.shape)[tuple(extremes)]
    except IndexError:
        raise Refused("CuPy wraps an index that is out of range", lasting=False) from None


def take_in_range(values: Any, indices: Any, axis: int | None = None) -> None:
    length = values.size if axis is None else values.shape[axis]
    if not getattr(indices, "ndim", isinstance(indices, list)):
        raise Refused("it takes a single element", lasting=False)
    if not _is_within(indices, -length, length):
        raise Refused("CuPy wraps an index that is out of range", lasting=False)


def plain_assignment(target: Any, index: Any, value: Any) -> None:
    if any(array.ndim and array.dtype != bool for array in arrays_in(index)):
        raise Refused("CuPy assigns to a repeated index in any order")
    if np.result_type(target.dtype, getattr(value, "dtype", value)).kind != target.dtype.kind:
        raise Refused("it assigns values of another kind")


def plain_axes(values: Any, s: Any = None, axes: Any = None, *args: Any, **kwargs: Any) -> None:
    positions = [] if axes is None else [axis % values.ndim for axis in np.atleast_1d(axes)]
    if positions != sorted(set(positions)) or (s is not None and min(s, default=1) < 1):
        raise Refused("CuPy reads unsorted axes and lengths of -1 differently", lasting=False)


def hermitian(spectrum: Any, n: int | None = None, axis: int = -1, *args: Any, **kw: Any) -> None:
    """NumPy ignores the imaginary parts that a real signal cannot have, and cuFFT may not."""
    bins = spectrum.shape[axis]
    n = 2 * (bins - 1) if n is None else n
    if min(n, bins) < 2:
        raise Refused("CuPy reads beyond so short a spectrum", lasting=False)
    edges = [0, n // 2] if n % 2 == 0 and n // 2 < bins else [0]
    if np.any(np.imag(np.take(spectrum, np.array(edges), axis=axis))):
        raise Refused("it is not the spectrum of a real signal", lasting=False)


def without_vectors(matrix: Any, full_matrices: bool = True, compute_uv: bool = True) -> None:
    if compute_uv:
        raise Refused("CuPy chooses other signs for singular vectors")


def wide_gaussian(values: Any, sigma: Any, *args: Any, **kwargs: Any) -> None:
    """CuPy leaves an axis as it is if its radius is 0, although a derivative is 0 there."""
    radius = kwargs.get("radius")
    radii = kwargs.get("truncate", 4.0) * np.asarray(sigma) + 0.5 if radius is None else radius
    if len(args) > 4 or np.min(radii) < 1:  # so many arguments may set the radius
        raise Refused("CuPy skips a Gaussian whose radius is 0", lasting=False)


def wide_if_derivative(values: Any, sigma: Any, *args: Any, **kwargs: Any) -> None:
    if args or np.any(kwargs.get("order", 0)):
        wide_gaussian(values, sigma, *args, **kwargs)


def usual_filter(values: Any, *args: Any, axes: Any = None, **kwargs: Any) -> None:
    plain_axes(values, None, axes)
    if values.dtype.char == "e":
        raise Refused("SciPy has no filters of float16")


def zero_outside(values: Any, *args: Any, cval: float = 0, **kwargs: Any) -> None:
    if cval or len(args) > 3:
        raise Refused("CuPy takes the axes in another order, which shows with cval", lasting=False)
