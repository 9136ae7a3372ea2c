"""The examples that have no `dh.hybrid` in them, their data, and the same programs in plain CuPy.

``gpu_check.py`` and `scheduling_acceleration` run them. Each returns a checksum.
"""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr

import dask_hybrid as dh

EXAMPLES = Path(__file__).parents[2] / "examples"
CLIMATE = runpy.run_path(str(EXAMPLES / "climate_anomalies.py"))
IMAGING = runpy.run_path(str(EXAMPLES / "enhance_spots.py"))
RADIUS = 6.0


class Program(NamedTuple):
    """`write` takes a store's path, the side of a square chunk, and the chunks along one side."""

    write: Callable
    with_dask: Callable
    with_cupy: Callable


def write_temperatures(store, side, chunks):
    """Two years in one chunk, on tiles that hold as many values as an image's chunk.

    The tasks grow with the days, so the smallest store has three months.
    """
    side, length = max(side // 27, 2), 730 if side > 64 else 90
    shape, tile = (length, side * chunks, side * chunks), (length, side, side)
    values = da.random.default_rng(0).normal(280, 5, shape, chunks=tile).astype("float32")
    coords = {"time": pd.date_range("2001", periods=length), "lat": np.linspace(-80, 80, shape[1])}
    days = xr.DataArray(values, coords, ("time", "lat", "lon"), name="t2m")
    days.to_zarr(store, consolidated=False)


def climate(store):
    series = CLIMATE["spells"](xr.open_zarr(store, consolidated=False).t2m)
    with dh.install():
        return float(np.nansum(np.abs(series.values)))


def climate_with_cupy(store):
    import cupy
    from cupyx.scipy import ndimage

    days = xr.open_zarr(store, consolidated=False, chunks=None).t2m
    values, months, spell = cupy.asarray(days.values), days.time.dt.month.values, CLIMATE["SPELL"]
    for month in np.unique(months):
        index = cupy.asarray(np.flatnonzero(months == month))
        group = values[index]
        values[index] = (group - group.mean(axis=0)) / group.std(axis=0)
    smooth = ndimage.uniform_filter1d(values, spell, axis=0)[spell // 2 : -(spell // 2)]
    weights = cupy.asarray(np.cos(np.deg2rad(days.lat.values)))
    return float(abs((smooth.mean(axis=2) * weights).sum(axis=1) / weights.sum()).sum())


def write_image(store, side, chunks):
    shape = side * chunks, side * chunks
    da.random.default_rng(0).integers(0, 4096, shape, "uint16", chunks=side).to_zarr(store)


def imaging(store):
    return float(IMAGING["spots"](da.from_zarr(store), RADIUS).sum(dtype="float64").compute())


def imaging_with_cupy(store):
    import cupy
    from cupyx.scipy import ndimage

    clean = ndimage.median_filter(cupy.asarray(zarr.open_array(store)[:]).astype("float32"), size=3)
    spots = ndimage.gaussian_filter(clean, RADIUS / 3) - ndimage.gaussian_filter(clean, RADIUS)
    return float(cupy.maximum(spots, 0).sum(dtype="float64"))


PROGRAMS = {
    "climate": Program(write_temperatures, climate, climate_with_cupy),
    "imaging": Program(write_image, imaging, imaging_with_cupy),
}
