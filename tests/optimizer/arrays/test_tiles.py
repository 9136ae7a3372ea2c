import warnings

import dask.array as da
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.arrays.watching import compare, peak_bytes

VALUES = np.random.default_rng(0).normal(size=(40, 150, 170))
VALUES[::3, ::7, ::2] = np.nan
CHUNK = VALUES.nbytes


def one_chunk(values=VALUES):
    return da.from_array(values, chunks=-1, name=False)


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize("reduction", [da.nansum, da.nanmean, da.nanmax, da.any])
def test_a_chain_and_its_reduction_make_no_whole_temporary(reduction, axis):
    x = one_chunk()
    result = reduction(da.where(x > 0, np.exp(-(x**2)), x) * 3 + 1, axis)
    compare(result)
    with dh.install():
        # Older NumPy sums a long row in an order of its own, for which the row must exist.
        is_long = axis is None and np.lib.NumpyVersion(np.__version__) < "2.3.0"
        assert peak_bytes(result) < CHUNK * (2.5 if is_long else 0.25)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
@pytest.mark.parametrize("axis", [None, 0, 2, (0, 2)])
def test_variances_keep_their_bits(axis, dtype, order):
    compare(da.nanvar(one_chunk(np.nan_to_num(VALUES * 9).astype(dtype, order)) + 1, axis))


def test_a_result_is_laid_out_as_numpy_lays_it_out():
    x = one_chunk().transpose(2, 0, 1)
    strides = (x * 2 + 1).map_blocks(lambda c: np.array([[c.strides]]), chunks=(1, 1, 3), dtype=int)
    compare(strides)


def test_a_long_sum_of_reads_holds_no_more_than_dask_does():
    total = sum(2 * da.full(CHUNK // 8, float(n), chunks=-1) for n in range(12)).sum()
    before = peak_bytes(total)
    with dh.install():
        assert peak_bytes(total) <= before + 2**24


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: (1 / abs(x * 0) + 1).sum(), "divide by zero encountered in divide"),
        (lambda x: np.log(x * 2).max(0), "invalid value encountered in log"),
        (lambda x: da.nansum(x * 0 + 1e308, 0), "overflow encountered in reduce"),
        (lambda x: (x + 1).astype("i4").sum(), "invalid value encountered in cast"),
    ],
)
def test_numpys_warnings_and_errors_name_the_operation(make, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = make(one_chunk())
    with dh.install():
        with pytest.warns(RuntimeWarning, match=message):
            result.compute(scheduler="sync")
        with np.errstate(all="raise"), pytest.raises(FloatingPointError, match=message):
            result.compute(scheduler="sync")


def test_an_error_in_a_late_tile_arrives():
    exponents = np.ones(VALUES.shape, int)
    exponents[-1, -1, -1] = -1
    with dh.install(), pytest.raises(ValueError, match="negative integer powers"):
        (2 ** one_chunk(exponents) + 1).sum().compute(scheduler="sync")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: da.ma.masked_invalid(x),
        lambda x: x.map_blocks(np.ma.masked_invalid, meta=x._meta),  # which it does not declare
        lambda x: x[x > 0],
        lambda x: x * 1j,
    ],
    ids=["masked", "secretly masked", "unknown sizes", "complex"],
)
def test_other_kinds_of_chunk_keep_their_values(change):
    compare((change(one_chunk()) * 2 + 1).mean(0))


def test_rounding_a_transposed_chunk_keeps_the_order_of_its_sum():
    compare(da.nanmean((one_chunk().T.round(1) + 1).astype("f4")))


def test_a_result_is_used_before_the_users_function_writes_over_it():
    scratch = np.empty((20, 170))

    def transform(chunk):  # as a plan of FFTW's does
        return np.cumsum(chunk, 0, out=scratch)

    a, b = (
        da.from_array(values[:20]).map_blocks(transform, meta=scratch[:0]) for values in VALUES[:2]
    )
    compare(abs(a) - abs(b))
