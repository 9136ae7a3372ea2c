"""Unmodified programs give plain Dask's results, and upload their data about once."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.special
import xarray as xr
import zarr
from dask_image import ndfilters, ndmorph

import dask_hybrid as dh
from tests.devices.acceleration.running import checked

VALUES = np.random.default_rng(0).random((240, 240))
DAYS = np.random.default_rng(1).normal(280, 5, (730, 12, 16))
DAYS[::17, 2, 3] = np.nan


def columns(x):
    return x.rechunk((-1, 120))


def positive_definite(x):
    return x @ x.T + x.shape[0]


ARRAYS = {
    "ufuncs": lambda x: np.exp(x) * 2 + x**2 - abs(np.sin(x)) / (1 + x),
    "comparisons": lambda x: (x > 0.3) & ~(x >= 0.8),
    "where and clip": lambda x: da.where(x > 0.5, x, 0).clip(0.1, 0.9),
    "casts": lambda x: ((x * 200).astype("u1") // 3 % 7).astype("f4"),
    "sum": lambda x: x.sum(axis=0),
    "a scalar": lambda x: x.mean(),
    "moments": lambda x: (x.std(axis=1), da.nanvar(x, ddof=1), da.moment(x, 3, axis=0)),
    "extremes": lambda x: (x.max(), da.nanmin(x, axis=0), (x > 0.99).any(axis=1)),
    "median": lambda x: da.median(columns(x), axis=0),
    "scan": lambda x: x.cumsum(axis=0),
    "norm": lambda x: da.linalg.norm(x),
    "standardising": lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
    "host weights": lambda x: da.average(x, axis=1, weights=np.linspace(1, 2, 240)),
    "tensordot": lambda x: da.tensordot(x, x, axes=1),
    "einsum": lambda x: da.einsum("ij,kj->ik", x, x),
    "matmul": lambda x: x @ x.T,
    "fft": lambda x: da.fft.irfft(da.fft.rfft(columns(x), axis=0) * 2, axis=0),
    "cholesky": lambda x: da.linalg.cholesky(positive_definite(x), lower=True),
    "solve": lambda x: da.linalg.solve_triangular(da.tril(positive_definite(x)), x, lower=True),
    "qr": lambda x: da.linalg.qr(x.reshape(240, 4, 60).reshape(960, 60)),
    "rechunk": lambda x: (x + 1).rechunk((60, 240)) * 2,
    "take": lambda x: (x + 1)[[200, 3, 130, 3]],
    "mask": lambda x: x[x > 0.5].sum(),
    "coarsen": lambda x: da.coarsen(np.mean, x, {0: 4, 1: 2}),
    "overlap": lambda x: x.map_overlap(scipy.ndimage.laplace, depth=1, boundary="reflect"),
    "scipy.special": lambda x: scipy.special.erf(x) + scipy.special.gammaln(x + 1),
    "signal in 2-D": lambda x: x.map_blocks(scipy.signal.convolve, np.eye(3), "same", dtype=float),
    "scipy.fft": lambda x: columns(x).map_blocks(scipy.fft.dct, axis=0, dtype=float),
    "scipy.signal": lambda x: columns(x).map_blocks(scipy.signal.detrend, axis=0, dtype=float),
    "dask-image": lambda x: ndfilters.sobel(ndfilters.gaussian_filter(x, 1)),
    "weights of a filter": lambda x: ndfilters.convolve(x, np.ones((3, 3))),
    "morphology": lambda x: ndmorph.binary_opening(ndfilters.median_filter(x, 3) > 0.5),
}

CLIMATE = {
    "anomalies": lambda t: t.groupby("time.month") - t.groupby("time.month").mean(),
    "resample": lambda t: t.resample(time="YS").max(),
    "rolling mean": lambda t: t.rolling(time=5, center=True).mean(),
    "rolling std": lambda t: t.rolling(time=5, min_periods=2).std(),
    "weighted": lambda t: t.weighted(np.cos(np.deg2rad(t.lat))).mean(("lat", "lon")),
    "median": lambda t: t.median("lon"),
    "coarsen": lambda t: t.coarsen(lat=2, lon=4).mean(),
    "tendency": lambda t: t.fillna(0).diff("time").std("time"),
    "correlation": lambda t: xr.corr(t, t.shift(time=1), "time"),
}


def assert_all_on_device(done, data):
    assert done.on_device
    assert data.nbytes <= done.uploaded < 1.2 * data.nbytes
    slight = ("gathers the result", "too small", "from nothing", "reading and writing")
    assert {op: why for op, why in done.on_host.items() if not any(s in why for s in slight)} == {}


@pytest.mark.parametrize("name", ARRAYS)
def test_array_programs_run_on_the_device(client, name):
    done = checked(client, ARRAYS[name](da.from_array(VALUES, chunks=120)))
    assert_all_on_device(done, VALUES)


@pytest.mark.parametrize("name", CLIMATE)
def test_xarray_programs_run_on_the_device(client, name):
    coords = {"time": pd.date_range("2001", periods=730), "lat": np.linspace(-55, 55, 12)}
    days = xr.DataArray(DAYS, coords, ("time", "lat", "lon")).chunk(time=365)
    assert_all_on_device(checked(client, CLIMATE[name](days)), DAYS)


@pytest.mark.parametrize("name", ["anomalies", "rolling std", "weighted"])
def test_so_they_do_when_their_tasks_are_merged(client, name, tmp_path):
    coords = {"time": pd.date_range("2001", periods=730), "lat": np.linspace(-55, 55, 12)}
    zarr.create_array(tmp_path, data=DAYS, chunks=(365, 12, 16))
    program = CLIMATE[name](xr.DataArray(da.from_zarr(tmp_path), coords, ("time", "lat", "lon")))
    with dh.install():
        done = checked(client, program)
    assert_all_on_device(done, DAYS)


def test_so_they_do_without_flox_and_bottleneck(client):
    days = xr.DataArray(DAYS, {"time": pd.date_range("2001", periods=730)}, ("time", "lat", "lon"))
    with xr.set_options(use_flox=False, use_bottleneck=False):
        smooth = days.chunk(time=365).resample(time="2QS").max().rolling(time=3).mean()
    assert_all_on_device(checked(client, smooth), DAYS)


def test_a_compressed_svd_leaves_only_its_random_numbers_and_small_factors_on_the_host(client):
    done = checked(client, da.linalg.svd_compressed(da.from_array(VALUES, 120), 4, seed=1))
    assert done.uploaded < 1.3 * VALUES.nbytes
    assert "seed" in done.on_host["_apply_random_func"] and "signs" in done.on_host["svd"]
    assert not {"_tensordot", "_wrapped_qr", "dot", "dotmany"} & done.on_host.keys()


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("argmax", [da.argmax, da.nanargmax])
def test_argmax_downloads_only_its_partial_results(client, argmax, axis):
    done = checked(client, argmax(da.from_array(VALUES, 120) * 2, axis=axis))
    assert done.on_device == 8 and "arg_chunk" not in done.on_host
