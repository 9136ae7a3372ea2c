"""The operations of NumPy and SciPy that may run with CuPy, each with its `rules`.

Every name is in CuPy 14. ``numpy.x`` is ``cupy.x`` there, and ``scipy.x`` is ``cupyx.scipy.x``.
"""

from __future__ import annotations

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import numpy as np
from dask.utils import M

from dask_hybrid.devices.acceleration import grouping, rules
from dask_hybrid.devices.acceleration.kernels import Kernel
from dask_hybrid.devices.acceleration.rules import (
    compatible_integers,
    finite,
    in_c_order,
    inexact,
    real,
    tame_if_complex,
    usual_dtype,
    without_nan,
)

Rule = Callable[..., None]
Effect = Literal["computes", "copies", "views"]


class Operation(NamedTuple):
    """One function that both libraries have.

    Attributes
    ----------
    effect
        The dtype of one that ``"computes"`` is CuPy's choice, and is compared with NumPy's.
        One that ``"views"`` may share its operand's memory.
    method
        Set if one callable, not the function's twin in CuPy, serves the device's arrays.
    """

    name: str
    rules: tuple[Rule, ...] = ()
    effect: Effect = "computes"
    method: Callable[..., Any] | None = None

    @property
    def on_host(self) -> Callable[..., Any]:
        return _resolve(self.name) if ":" in self.name else self.on_device

    @property
    def on_device(self) -> Callable[..., Any]:
        return self.method or _resolve(_twin_name(self.name), sys.modules.get("cupy"))


@cache
def _resolve(name: str, package: Any = None) -> Any:
    return resolve_name(name)


def _twin_name(name: str) -> str:
    return f"cupyx.{name}" if name.startswith("scipy") else name.replace("numpy", "cupy", 1)


def twin_of(function: Any) -> Any:
    """CuPy's version of any public function of SciPy, for `dh.hybrid`. If CuPy lacks it, it raises.

    Any other function is its own twin.
    """
    if type(function) is partial:
        return partial(twin_of(function.func), *function.args, **function.keywords)
    # Its ufuncs name no module, but they find CuPy's by themselves.
    module = ".".join(str(getattr(function, "__module__", "")).split(".")[:2])
    name = getattr(function, "__name__", "")
    if module.startswith("scipy.") and getattr(sys.modules.get(module), name, None) is function:
        return _resolve(_twin_name(f"{module}:{name}"), sys.modules.get("cupy"))
    return function


def _each(
    module: str, names: str, *rules: Rule, effect: Effect = "computes", method: Any = None
) -> Iterator[Operation]:
    """A `method` is given the operation's name first."""
    for name in names.split():
        yield Operation(f"{module}:{name}", rules, effect, method and partial(method, name))


def _convolve(name: str, in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """CuPy chooses a method only in one dimension, so SciPy does."""
    if method == "auto":
        outlines = (np.broadcast_to(x.dtype.type(0), x.shape) for x in (in1, in2))
        method = _resolve("scipy.signal:choose_conv_method")(*outlines, mode)
    module = "scipy" if isinstance(in1, np.ndarray) else "cupyx.scipy"  # the GPU may be emulated
    return resolve_name(f"{module}.signal:{name}")(in1, in2, mode, method)


FILTERS = real, inexact, rules.usual_filter, rules.tame
SIGNALS = real, inexact, rules.one_kind, rules.tame
LIKES = in_c_order, rules.plain_shape
OPERATIONS = [
    # Elementwise
    *_each(
        "numpy",
        "add subtract equal not_equal bitwise_and bitwise_or bitwise_xor where",
        compatible_integers,
    ),
    *_each("numpy", "multiply", compatible_integers, tame_if_complex),
    *_each("numpy", "divide", compatible_integers, tame_if_complex, rules.tame_divisor),
    *_each("numpy", "negative positive conjugate invert isfinite isinf isnan"),
    *_each("numpy", "absolute square sqrt exp log sin cos tan sinh cosh tanh", tame_if_complex),
    *_each("numpy", "angle", rules.complex_only, tame_if_complex),
    *_each("numpy", "hypot", real, rules.far_from_overflow),
    *_each(
        "numpy",
        "greater greater_equal less less_equal maximum minimum fmax fmin",
        real,
        compatible_integers,
    ),
    *_each(
        "numpy",
        "arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign deg2rad degrees "
        "exp2 expm1 fabs floor log10 log1p log2 logaddexp logical_and logical_not "
        "logical_or logical_xor rad2deg radians rint sign signbit trunc",
        real,
        compatible_integers,
    ),
    *_each("numpy", "fmod reciprocal nan_to_num", real, inexact),
    *_each("numpy", "around round", real, inexact, rules.same_ties),
    *_each("numpy", "floor_divide remainder", rules.integral, compatible_integers),
    *_each("numpy", "left_shift right_shift", rules.short_shift),
    *_each("numpy", "power", real, compatible_integers, rules.usual_power),
    *_each("numpy", "clip", real, compatible_integers, rules.usual_bounds),
    # Reductions and scans
    *_each("numpy", "sum cumsum"),
    *_each("numpy", "mean", tame_if_complex, rules.mean_in_floats),
    *_each("numpy", "prod cumprod", real),
    *_each("numpy", "all any max min nanmax nanmin nansum nanprod nancumsum nancumprod", real),
    *_each("numpy", "argmax argmin median nanargmax nanargmin sort", real, without_nan),
    *_each("numpy", "nanmedian", real, rules.without_infinity),
    # Products, transforms and linear algebra
    *_each("numpy", "dot matmul outer tensordot", tame_if_complex),
    *_each("numpy", "einsum", rules.one_kind_if_optimized, tame_if_complex),
    *_each("numpy.fft", "fft ifft rfft", finite),
    *_each("numpy.fft", "fft2 fftn ifft2 ifftn rfft2 rfftn", finite, rules.plain_axes),
    *_each("numpy.fft", "irfft", finite, rules.hermitian),
    *_each("numpy.linalg", "cholesky inv qr solve", finite),
    *_each("numpy.linalg", "svd", finite, rules.without_vectors),
    *_each("scipy.linalg", "lu solve_triangular", inexact, finite),
    *_each("scipy.fft", "fft ifft rfft", finite),
    *_each("scipy.fft", "fft2 fftn ifft2 ifftn rfft2 rfftn", finite, rules.plain_axes),
    *_each("scipy.fft", "dct dctn dst dstn idct idctn idst idstn", real, inexact, finite),
    *_each("scipy.fft", "irfft", finite, rules.hermitian),
    # Images, signals and special functions
    *_each("scipy.ndimage", "convolve convolve1d correlate correlate1d", *FILTERS),
    *_each("scipy.ndimage", "laplace uniform_filter uniform_filter1d", *FILTERS),
    *_each("scipy.ndimage", "prewitt sobel", *FILTERS, rules.zero_outside),
    *_each(
        "scipy.ndimage", "gaussian_filter gaussian_filter1d", *FILTERS, rules.wide_if_derivative
    ),
    *_each(
        "scipy.ndimage",
        "gaussian_gradient_magnitude gaussian_laplace",
        *FILTERS,
        rules.wide_gaussian,
    ),
    *_each(
        "scipy.ndimage",
        "maximum_filter maximum_filter1d median_filter minimum_filter minimum_filter1d "
        "percentile_filter rank_filter",
        *(real, rules.usual_filter, rules.exact_as_double, finite),
    ),
    *_each("scipy.ndimage", "grey_closing grey_dilation grey_erosion grey_opening", *FILTERS),
    *_each("scipy.ndimage", "morphological_gradient", *FILTERS),
    *_each(
        "scipy.ndimage",
        "binary_closing binary_dilation binary_erosion binary_opening",
        *(real, rules.usual_filter),
    ),
    *_each("scipy.signal", "convolve correlate", *SIGNALS, method=_convolve),
    *_each("scipy.signal", "convolve2d correlate2d fftconvolve oaconvolve", *SIGNALS),
    *_each("scipy.signal", "detrend hilbert resample_poly savgol_filter", *SIGNALS),
    *_each(
        "scipy.special",
        "erf erfc erfcinv erfcx erfinv expit logit ndtr ndtri",
        *(inexact, usual_dtype),
    ),
    *_each(
        "scipy.special",
        "entr gamma gammainc gammaincc gammaln log_expit log_ndtr psi xlog1py xlogy",
        *(inexact, usual_dtype, finite),
    ),
    *_each("scipy.special", "i0 i0e i1 i1e j0 j1", inexact, usual_dtype, rules.small_for_bessel),
    # Moving values
    *_each("numpy", "concatenate hstack stack vstack"),
    *_each("numpy", "copy tril triu", in_c_order, effect="copies"),
    *_each("numpy", "empty_like ones_like zeros_like", *LIKES, effect="copies"),
    *_each("numpy", "full_like", rules.fill_fits, *LIKES, effect="copies"),
    *_each("numpy", "take", rules.take_in_range, effect="copies"),
    *_each(
        "numpy",
        "broadcast_to expand_dims imag moveaxis ravel real reshape squeeze swapaxes transpose",
        in_c_order,
        effect="views",
    ),
    *_each("numpy.lib.stride_tricks", "sliding_window_view", effect="views"),
    # xarray's rolling windows
    *_each(
        "bottleneck",
        "move_sum move_mean move_var move_std move_min move_max",
        *(inexact, usual_dtype, rules.without_infinity),
        effect="copies",
        method=grouping.moving,
    ),
]
GROUPED = Operation("a grouped reduction", (usual_dtype,), "copies", grouping.reduce_groups)
ASTYPE = Operation("astype", (rules.defined_cast,), "copies", M.astype)
GETITEM = Operation("getitem", (rules.index_in_range,), "views", operator.getitem)
SETITEM = Operation("setitem", (rules.plain_assignment,), "views", operator.setitem)

BY_NAME = {operation.name: operation for operation in OPERATIONS}
_MODULES: dict[str, list[str]] = defaultdict(list)  # by the name of a function
for _name in BY_NAME:
    _MODULES[_name.partition(":")[2]].append(_name.partition(":")[0])


def operation_of(function: Any) -> Operation | None:
    """The entry for a function of NumPy or SciPy, or for a formula of them. It imports nothing."""
    if type(function) is Kernel:
        return Operation("a chain of calls", (), "copies", function.launch)
    name = getattr(function, "__name__", None)
    for module in _MODULES.get(name, ()) if isinstance(name, str) else ():
        if getattr(sys.modules.get(module), str(name), None) is function:
            return BY_NAME[f"{module}:{name}"]
    return None
