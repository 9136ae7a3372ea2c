"""What would mean something else with CuPy stays on the host, and the status says why."""

import operator

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.ndimage
import xarray as xr
from dask import delayed

from tests.devices.acceleration.running import assert_same, checked, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = np.linspace(-6, 6, 48).reshape(6, 8)
HOLES = np.where(np.arange(48).reshape(6, 8) % 5, FLOATS, np.nan)
COUNTS = np.arange(48).reshape(6, 8) ** 2


def chunked(values):
    return da.from_array(values, chunks=(3, -1), asarray=False)


def blockwise(function, values, *args, **kwargs):
    return chunked(values).map_blocks(function, *args, meta=values[:0, :0], **kwargs)


def halve(block):
    return np.asarray(block) / 2


KEPT = {
    "NaN to int": (lambda: chunked(HOLES).astype("i4"), "casts NaN"),
    "negative to unsigned": (lambda: chunked(FLOATS).astype("u1"), "out of range"),
    "too large for int8": (lambda: (chunked(FLOATS) * 100).astype("i1"), "out of range"),
    "a sum in integers": (lambda: chunked(FLOATS).sum(dtype="i8"), "casts floats"),
    "floor of floats": (lambda: chunked(COUNTS * 1.0) // 0.1, "whole step"),
    "remainder of floats": (lambda: chunked(COUNTS * 1.0) % 0.1, "whole step"),
    "ties in float32": (lambda: chunked((COUNTS / 20).astype("f4")).round(1), "ties"),
    "unsorted axes": (lambda: blockwise(np.fft.fft2, FLOATS + 1j, axes=(1, 0)), "unsorted"),
    "a builtin": (lambda: delayed(np.array)(delayed(len)(chunked(FLOATS) + 1)), "no operation"),
    "a long shift": (lambda: chunked(COUNTS) << 70, "shift"),
    "a bound of NaN": (lambda: chunked(FLOATS).clip(np.nan, 1), "NaN"),
    "crossed bounds": (lambda: chunked(HOLES).clip(3, 1), "crossed"),
    "bounds that cross in places": (lambda: chunked(HOLES).clip(chunked(FLOATS), 1), "crossed"),
    "a mean in integers": (lambda: delayed(np.mean)(COUNTS.astype("i1"), 0, "i1"), "mean in"),
    "an empty shape": (lambda: delayed(np.zeros_like)(FLOATS, shape=()), "shape"),
    "argmax of NaN": (lambda: chunked(HOLES).argmax(axis=0), "NaN"),
    "a median of infinity": (lambda: da.nanmedian(chunked(1 / (HOLES > 0)), 1), "infinity"),
    "a root of -inf": (lambda: np.power(chunked(np.full((6, 8), -np.inf)), 0.5), "root"),
    "the angle of NaN": (lambda: da.angle(chunked(HOLES)), "angles"),
    "the order in memory": (
        lambda: (chunked(FLOATS).T + 1).map_blocks(np.ravel, "K", drop_axis=0, dtype=float),
        "order in memory",
    ),
    "complex order": (lambda: chunked(FLOATS + 1j).max(), "complex"),
    "mixed signs": (lambda: chunked(COUNTS.astype("u8")) > chunked(-COUNTS), "unsigned"),
    "a number out of range": (lambda: chunked(COUNTS.astype("u1")) > -1, "out of range"),
    "a filter of integers": (
        lambda: blockwise(scipy.ndimage.gaussian_filter, COUNTS, 1),
        "convert the data to floats",
    ),
    "a filter of NaN": (lambda: blockwise(scipy.ndimage.uniform_filter, HOLES), "NaN"),
    "a false spectrum": (lambda: da.fft.irfft(chunked(FLOATS + 1j)), "spectrum"),
    "singular vectors": (lambda: da.linalg.svd(chunked(FLOATS[:, :2]), False), "signs"),
    "a missing function": (lambda: np.spacing(chunked(FLOATS)), "CuPy lacks"),
    "a user's function": (lambda: blockwise(halve, FLOATS), "dh.hybrid"),
    "a user's reduction": (
        lambda: da.coarsen(lambda x, axis=None: np.asarray(x).sum(axis), chunked(FLOATS), {1: 2}),
        "dh.hybrid",
    ),
    "random numbers": (lambda: da.random.default_rng(1).normal(size=9, chunks=5) + 1, "seed"),
    "masks": (lambda: chunked(np.ma.masked_less(FLOATS, 0)).mean(axis=0), "masked"),
    "strings": (lambda: chunked(COUNTS.astype(str)) == "4", "strings"),
    "strings from numbers": (lambda: da.where(chunked(FLOATS) > 0, "a", "b"), "no arrays of"),
    "dates": (lambda: chunked(COUNTS.astype("M8[D]")).max(), "dates"),
    "byte order": (lambda: chunked(FLOATS.astype(">f8")) + 1, "no arrays of"),
    "long doubles": (lambda: chunked(FLOATS).astype(np.longdouble), "no arrays of"),
}


@pytest.mark.parametrize("name", KEPT)
def test_it_stays_on_the_host(client, name):
    program, reason = KEPT[name]
    assert any(reason in why for why in checked(client, program()).on_host.values())


RAISING = {
    "an index out of range": lambda: (chunked(FLOATS) + 1).map_blocks(
        operator.getitem, [0, 7], dtype=float
    ),
    "a take out of range": lambda: blockwise(np.take, FLOATS, np.array([0, 9]), axis=1),
    "a negative power": lambda: chunked(COUNTS) ** chunked(-COUNTS),
    "no Cholesky factor": lambda: da.linalg.cholesky(da.from_array(-np.eye(4), 2)),
    "a singular triangle": lambda: da.linalg.solve_triangular(
        da.from_array(np.zeros((4, 4)), 4), da.from_array(np.ones(4), 4)
    ),
    "shapes that do not match": lambda: blockwise(np.add, FLOATS, np.ones(5)),
}


@pytest.mark.parametrize("name", RAISING)
def test_an_error_is_numpys_own(client, name):
    with pytest.raises((ValueError, IndexError, np.linalg.LinAlgError)) as plain:
        RAISING[name]().compute(scheduler="sync")
    with pytest.raises(plain.type) as ours:
        run(client, RAISING[name]())
    assert str(ours.value) == str(plain.value)
    assert not client.cluster.scheduler.plugins["hybrid"].manager.accelerator.host_only


def test_one_chunks_values_do_not_keep_the_others_on_the_host(client):
    values = np.arange(48.0).reshape(6, 8)
    values[0, 0] = np.nan
    assert checked(client, da.from_array(values, (1, -1)).astype("i4")).on_device == 5


def test_one_cast_does_not_keep_another_on_the_host(client):
    x = chunked(FLOATS).astype(">f4").map_blocks(np.float64).astype("f4")
    assert checked(client, x).on_device == 2


def test_what_is_fused_with_a_users_function_still_moves(client):
    done = checked(client, np.exp(np.sin(chunked(FLOATS)).map_blocks(halve)))
    assert done.on_device == 4 and "halve" in done.on_host


def double_in_place(block):
    block *= 2
    return block


def test_a_users_function_may_change_an_array_between_two_uploads(client):
    x = da.map_blocks(lambda: np.ones(4), chunks=((4,),), dtype=float)
    assert checked(client, x.map_blocks(double_in_place, dtype=float) + 1).on_device == 1


@pytest.mark.parametrize(
    "writing",
    [
        lambda x: da.map_blocks(np.add, x, 1, x, dtype=float),
        lambda x: da.map_blocks(np.cumsum, x, 0, None, x, dtype=float),
        lambda x: x.map_blocks(scipy.fft.dct, overwrite_x=True, dtype=float),
    ],
)
def test_no_operation_writes_into_an_array_on_the_device(client, writing):
    assert checked(client, writing(chunked(FLOATS.copy()) + 0)).on_device == 2


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_join_fills_the_array_that_it_is_given(client, by_keyword):
    out = delayed(np.zeros)((12, 8))
    args, kwargs = ((), {"out": out}) if by_keyword else ((0, out), {})
    joined = delayed(np.concatenate)([FLOATS, FLOATS], *args, **kwargs)
    stacked = delayed(np.stack)([FLOATS[0]] * 12, *args, **kwargs)
    for writing in (joined, stacked):
        assert checked(client, delayed(lambda out, _: out.copy())(out, writing)).result.any()


def test_formatting_an_array_gives_its_values(client):
    text = delayed("%s") % (chunked(FLOATS) + 1).to_delayed()[0, 0]
    assert run(client, text).result == str(FLOATS[:3] + 1)


@pytest.mark.parametrize("wrap", [xr.DataArray, pd.DataFrame, np.asmatrix])
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_other_containers_of_arrays_are_left_alone(client, wrap):
    product = delayed(operator.mul)(
        wrap(np.eye(3) + 1), wrap(np.eye(3) + 2), dask_key_name=("m", 0)
    )
    done, expected = run(client, product), product.compute(scheduler="sync")
    assert type(done.result) is type(expected) and not done.uploaded
    assert_same(np.asarray(done.result), np.asarray(expected))
