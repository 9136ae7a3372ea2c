"""Each listed operation gives NumPy's or SciPy's result on CuPy, or is refused.

``--sweep N`` tries N more calls of each, in every dtype. Each new kernel takes a moment to compile.
"""

import zlib
from importlib import import_module

import dask.array as da
import numpy as np
import pytest

from dask_hybrid.core import _compat
from dask_hybrid.devices.acceleration.operations import OPERATIONS
from dask_hybrid.devices.acceleration.recognition import qualified_name
from dask_hybrid.devices.acceleration.rules import Refused, arrays_in
from dask_hybrid.devices.acceleration.running import GuardedArray, OperationRunner
from dask_hybrid.devices.containers import convert
from dask_hybrid.devices.gpu import RunningTask
from dask_hybrid.devices.libraries import LIBRARIES
from tests.devices.acceleration.arguments import DTYPES, RANGES, Draw, arguments_for

pytestmark = pytest.mark.filterwarnings("ignore")

USUAL_DTYPES = {
    "bitwise_and bitwise_or bitwise_xor invert floor_divide remainder": "i8",
    "left_shift right_shift": "i8",
    "angle": "c16",
}


def usual_dtype(operation):
    name = operation.name.partition(":")[2]
    return next((dtype for names, dtype in USUAL_DTYPES.items() if name in names.split()), "f8")


def cases(operation, sweep):
    """The arguments of a `Draw`. The first ones need few kernels beyond those of the usual call."""
    seed, usual = zlib.crc32(operation.name.encode()), usual_dtype(operation)
    for i, values in enumerate(RANGES):
        yield (seed, i), usual, values, False
    yield (seed, 3), usual, "wide", True
    for i in range(sweep):
        dtype = (["f8", "f4"] * 3 + DTYPES)[i % 17]
        yield (seed, 4 + i), dtype, RANGES[i % 3], i >= 51 or bool(i % 2)


def on_device(operation, args, kwargs):
    task, cupy = RunningTask.here(), LIBRARIES["cupy"]
    runner = OperationRunner(task.gpu, cupy)

    def guard(x):
        return runner.guard(task.upload(cupy, x)) if isinstance(x, np.ndarray) and x.ndim else x

    result = runner.run(operation, *convert(args, guard), **kwargs)
    return convert(result, lambda x: x.array.get() if isinstance(x, GuardedArray) else x)


def check(operation, *draw):
    """Whether the call ran on the device."""
    args, kwargs = arguments_for(operation, Draw(*draw))
    try:
        result = on_device(operation, args, kwargs)
    except Refused:
        LIBRARIES["cupy"].synchronize()  # no refusal may have broken the device
        return False
    call = f"{draw}: {convert((args, kwargs), describe)}"
    try:
        expected = operation.on_host(*args, **kwargs)
    except Exception as error:
        raise AssertionError(f"{call} raises {error!r} only on the host") from None
    assert type(result) is type(expected), f"{call} gives a {type(result)}"
    several = isinstance(expected, tuple)
    for ours, theirs in zip(result, expected, strict=True) if several else [(result, expected)]:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{call}: {describe(ours)}"
        wrong = np.asarray(differs(operation, args, np.asarray(ours), np.asarray(theirs)))
        if wrong.any() and not operation.name.endswith("empty_like"):
            given = [x[wrong][:3] for x in arrays_in(args) if x.shape == wrong.shape]
            values = f"{np.asarray(ours)[wrong][:3]} for {np.asarray(theirs)[wrong][:3]}"
            raise AssertionError(f"{call} gives {wrong.sum()} like {values} at {given}")
    return True


def describe(x):
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x


def differs(operation, args, ours, theirs):
    """Beyond rounding, which in a sum is that of its largest terms."""
    if theirs.dtype.kind not in "fc":
        return ours != theirs
    floats = [x for x in (*arrays_in(args), theirs) if x.dtype.kind in "fc"]
    precision = max(float(np.finfo(x.dtype).eps) for x in floats) ** 0.6
    scale = np.abs(theirs.astype(complex))
    if not isinstance(operation.on_host, np.ufunc) and len(args) and is_sum(operation):
        sizes = [np.abs(x.astype(complex)) for x in arrays_in(args)]
        largest = [np.max(x, where=np.isfinite(x), initial=1) for x in sizes]
        scale = np.maximum(scale, np.prod(largest) ** (1 + operation.name.endswith("var")))
    # CuPy reads a float32 below the smallest normal one as zero.
    smallest = max(float(np.finfo(x.dtype).tiny) for x in floats)
    if operation.name.endswith(("logit", "gammaln", "psi", "j0", "j1")):  # around their zeros
        scale = np.maximum(scale, 0.01)
    if operation.name.endswith("move_std"):  # bottleneck's running sums cancel
        precision **= 0.5
    limit = precision * np.nan_to_num(scale, nan=np.inf, posinf=np.inf) + 100 * smallest
    agrees = [
        (a == b) | (np.isnan(a) & np.isnan(b)) | (np.isfinite(a - b) & (np.abs(a - b) <= limit))
        for a, b in [(ours.real, theirs.real), (ours.imag, theirs.imag)]
    ]
    return ~np.all(agrees, axis=0)


def is_sum(operation):
    selects = ("max", "min", "prod", "median", "rank", "percentile", "sort", "clip", "round")
    is_exact = any(word in operation.name for word in (*selects, "where", "nan_to_num", "angle"))
    return not is_exact and (operation.effect == "computes" or "move_" in operation.name)


@pytest.mark.gpu
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_an_operation_agrees_with_the_host_or_is_refused(cupy, operation, request):
    moved = [check(operation, *case) for case in cases(operation, request.config.option.sweep)]
    assert moved[0], "even its usual call is refused"


def test_dask_has_the_functions_that_are_listed_by_name():
    for name in _compat.ARRAY_FUNCTIONS - {"dask.array.linalg._conj_transpose"}:  # not in 2026.3
        module, _, function = name.rpartition(".")
        assert qualified_name(getattr(import_module(module), function)) == name
    assert qualified_name(da.chunk.keepdims_wrapper(np.argmax)) == _compat.KEEPDIMS_WRAPPER
