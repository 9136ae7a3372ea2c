"""Under `dh.install`, a chain of elementwise calls is one kernel, with NumPy's values."""

from functools import partial
from itertools import product
from random import Random

import dask.array as da
import numpy as np
import pytest
from scipy import special

import dask_hybrid as dh
from dask_hybrid.devices.acceleration import kernels
from tests.devices.acceleration.running import assert_same, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = np.random.default_rng(0).random((240, 240))


def installed(client, collection):
    """The run, once its result is known to be plain Dask's."""
    with dh.install():
        done = run(client, collection)
    assert_same(done.result, collection.compute(scheduler="sync"))
    return done


CHAINS = {
    "arithmetic": lambda x: np.exp(x) * 2 + x**2 - abs(np.sin(x)) / (1 + x),
    "masks": lambda x: da.where((x > 0.3) & ~(x >= 0.8), x, np.float32(0)).clip(0.4, None),
    "broadcasts": lambda x: (
        (x - VALUES[0]) * VALUES[:, :1] + special.erf((x > 0.5).astype("f8") * x)
    ),
    "a root of -inf": lambda x: np.power(da.where(x > 0.5, x, -np.inf), 0.5),
    "an exponent that is 0.5 only at 1": lambda x: x ** (x / 2) + 2 ** (0.5 * x),
    "a clipped -0.0": lambda x: 1 / (x * -0.0).clip(0, 1),
    "a difference that is exactly 0": lambda x: (x * x - x * (x + 0)) == 0,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_call_for_each_chunk(client, name):
    assert installed(client, CHAINS[name](da.from_array(VALUES, 120))).on_device == 4


def test_its_reduction_runs_on_the_device_too(client):
    x = da.from_array(VALUES, (240, 120))
    done = installed(client, ((x - 0.5) * x).sum(axis=0))
    assert done.on_device >= 4 and done.uploaded == VALUES.nbytes


def test_a_chain_that_needs_a_look_at_the_values_runs_call_by_call(client):
    values = VALUES * 100
    values[0, 0] = np.nan  # CUDA casts it to another integer than NumPy does.
    done = installed(client, (da.from_array(values, 120) + 1).astype("i4") * 2)
    assert done.on_device == 4 * 3 - 1


def test_numpys_error_arrives(client):
    x = da.from_array(np.arange(-2, 2).repeat(20_000), 40_000)
    with dh.install(), pytest.raises(ValueError, match="negative integer powers"):
        run(client, (x + 1) ** x)


def extremes(dtype):
    if (dtype := np.dtype(dtype)).kind == "f":
        large = np.finfo(dtype).max
        return np.array([0, 0.5, -0.5, 1, -1, 2.5, -7, 90, large, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)


DTYPES = {"b": ["?"], "i": ["i1", "i4", "i8"], "u": ["u1", "u2", "u8"], "f": ["f4", "f8"]}
CALLS = [
    (name, dtype)
    for kind, dtypes in DTYPES.items()
    for name, dtype in product(sorted(kernels._C[kind]), dtypes)
    if (name, kind) != ("positive", "b")
]


def test_each_function_gives_numpys_values_at_the_extremes(client, request):
    """Each kernel must be compiled, so only ``--sweep`` tries all."""
    for name, dtype in CALLS if request.config.option.sweep else Random(0).sample(CALLS, 24):
        function = getattr(np, name, None) or getattr(special, name)
        x, y = (da.from_array(each.ravel()) for each in np.meshgrid(*[extremes(dtype)] * 2))
        operands = (x, y, x)[: getattr(function, "nin", 3)]
        value = function(*operands)
        result = da.where(y == x, value, value)  # A single call would be no chain.
        with dh.install():
            done = run(client, result)
        expected = result.compute(scheduler="sync")
        assert (done.result.dtype, done.on_device) == (expected.dtype, 1), (name, dtype)
        compare = np.testing.assert_array_equal
        if expected.dtype.kind == "f":
            compare = partial(np.testing.assert_allclose, rtol=64 * np.finfo(dtype).eps, atol=1e-37)
        compare(done.result, expected, err_msg=f"{name} of {dtype}")
