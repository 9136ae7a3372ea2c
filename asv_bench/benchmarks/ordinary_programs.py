"""Dask array and xarray programs in the shapes that users write. `optimizer_arrays` times them.

Each prepares its inputs, and returns a function that builds and computes its graph. The number in
its docstring is the size of a chunk.
"""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import futures_of, wait
from scipy import ndimage

from .scale import QUICK

PROGRAMS = {}
SPACE = ("time", "y", "x")


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def made(shape, chunks, dtype="float64", seed=0):
    """Random values between 1 and 100. The quick pass has two small chunks of them."""
    if QUICK:
        shape, chunks = tuple(min(n, 64) for n in shape), (32, *[-1] * (len(shape) - 1))
    return da.random.default_rng(seed).uniform(1, 100, shape, chunks=chunks).astype(dtype)


def persisted(*args, **kwargs):
    x = made(*args, **kwargs).persist()
    if futures := futures_of(x):
        wait(futures)
    return x


def stored(folder, shape, chunks, dtype="float32"):
    values = made(shape, chunks, dtype)
    days = {"time": pd.date_range("2000-01-01", periods=len(values))}
    field = xr.DataArray(values, days, SPACE, name="field")
    options = {"consolidated": False}
    field.to_zarr(f"{folder}/in.zarr", encoding={"field": {"compressors": None}}, **options)
    return xr.open_zarr(f"{folder}/in.zarr", **options).field


@program
def polynomial(folder):
    """Horner's rule and a total: 200 MB."""
    x = persisted((50_000_000,), 25_000_000)
    return lambda: ((((0.1 * x - 2) * x + 3) * x - 4) * x + 5).sum().compute()


@program
def wind_chill(folder):
    """A formula with a mask, whose whole result is kept: 32 MB."""
    t, v = (persisted((64, 720, 720), (16, 720, 720), "float32", seed) for seed in range(2))

    def run():
        root = np.sqrt(v)
        chill = 13.12 + 0.6215 * t - 11.37 * root + 0.3965 * t * root
        return da.where((t < 50) & (v > 5), chill, t).compute()

    return run


@program
def flags(folder):
    """Bit fields of integers, counted for each pixel: 16 MB."""
    quality = persisted((128, 1000, 1000), (8, 1000, 1000), "uint16")
    return lambda: (((quality >> 3) & 1 == 0) & (quality & 0b110 != 2)).sum(0).compute()


@program
def distances(folder):
    """Two vectors broadcast against each other: 32 MB."""
    a, b = (persisted((8000,), 2000, seed=seed) for seed in range(2))
    return lambda: np.hypot(a[:, None] - b, 0.5 * b).min(1).compute()


@program
def ensemble(folder):
    """The error and the spread of forty members: 4 MB."""
    members = [persisted((8, 500, 500), (2, 500, 500), seed=seed) for seed in range(40)]
    forecast = xr.concat([xr.DataArray(each, dims=SPACE) for each in members], "member")
    truth = xr.DataArray(persisted((8, 500, 500), (2, 500, 500), seed=99), dims=SPACE)
    return lambda: (((forecast - truth) ** 2).mean("member") / forecast.var("member")).compute()


@program
def gaps(folder):
    """Moments of data with missing values: 40 MB."""
    x = persisted((400, 300, 400), (40, 300, 400))
    field = xr.DataArray(da.where(x > 90, np.nan, x).persist(), dims=SPACE)
    return lambda: dask.compute(field.mean(("y", "x")), field.std("time"), field.count("time"))


@program
def monte_carlo(folder):
    """Random points, made as they are needed: 8 MB."""

    def run():
        x, y = (made((40_000_000,), 1_000_000, seed=seed) for seed in range(2))
        return (x**2 + y**2 < 1e4).mean().compute()

    return run


@program
def rolling(folder):
    """A running mean's departures from a zarr store: 650 kB."""
    field = stored(folder, (1500, 90, 180), (10, 90, 180))
    return lambda: abs(field - field.rolling(time=7).mean()).max(("y", "x")).compute()


@program
def resampled(folder):
    """Weekly means of daily differences: 100 kB."""
    x = persisted((2000, 50, 50), (5, 50, 50))
    field = xr.DataArray(x, {"time": pd.date_range("2000-01-01", periods=len(x))}, SPACE)
    return lambda: field.diff("time").resample(time="7D").mean().compute()


@program
def station(folder):
    """One place's series in other units, from large stored chunks: 26 MB."""
    field = stored(folder, (400, 360, 720), (25, 360, 720))
    return lambda: (np.log(field) * 1.8 + 32).isel(y=20, x=slice(30, 34)).compute()


@program
def saved(folder):
    """A conversion from one zarr store to another: 8 MB."""
    field = stored(folder, (240, 360, 720), (8, 360, 720))
    options = {"mode": "w", "consolidated": False, "encoding": {"field": {"compressors": None}}}

    def run():
        packed = ((field - 50) / 0.01).clip(-4000, 4000).round().astype("int16")
        packed.drop_encoding().to_zarr(f"{folder}/out.zarr", **options)
        return xr.open_zarr(f"{folder}/out.zarr", consolidated=False).field[3].values

    return run


@program
def rechunked(folder):
    """From maps to series, and a statistic of each: 1 MB."""
    x = persisted((400, 256, 256), (2, 256, 256))
    return lambda: x.rechunk((-1, 32, 64), method="tasks").cumsum(0).max(0).compute()


@program
def diffusion(folder):
    """Ten steps of a periodic stencil: 130 kB."""
    start = persisted((1024, 1024), 128)

    def run():
        u = start
        for _ in range(10):
            u = u + 0.1 * (da.roll(u, 128, 0) + da.roll(u, -128, 1) - 2 * u)
        return u.compute()

    return run


@program
def many_chunks(folder):
    """A plain statistic of 2,500 chunks: 100 kB."""
    x = persisted((5600, 5600), 112)
    return lambda: (x - x.T).std().compute()


@program
def slow_filter(folder):
    """A slow function on small chunks, which must stay parallel: 130 kB."""
    image = persisted((1024, 512), 128)
    return lambda: image.map_overlap(ndimage.median_filter, 3, size=7).mean().compute()


@program
def own_function(folder):
    """The user's function on each of 1,000 chunks, which nothing may change: 100 kB."""
    x = persisted((100_000, 128), (100, 128))
    return lambda: x.map_blocks(lambda chunk: np.sort(chunk, axis=1)).sum(1).compute()


@program
def least_squares(folder):
    """LAPACK does all the work: 32 MB."""
    x = persisted((320_000, 100), (40_000, 100))
    return lambda: da.linalg.qr(x)[1].compute()
