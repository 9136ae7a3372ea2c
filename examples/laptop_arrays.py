"""Three ordinary xarray analyses, timed without and with ``dh.install()``. It needs no GPU.

python examples/laptop_arrays.py
"""

import time

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

import dask_hybrid as dh


def made_up_weather(days, side):
    """Temperature in Celsius and relative humidity, in memory, a month to a chunk."""
    rng = da.random.default_rng(0)
    shape, chunks, dims = (days, side, 2 * side), (30, -1, -1), ("time", "lat", "lon")
    fields = {
        "t": (dims, rng.normal(20, 8, shape, chunks=chunks)),
        "rh": (dims, rng.uniform(20, 100, shape, chunks=chunks)),
    }
    return xr.Dataset(fields, {"time": pd.date_range("2024-01-01", periods=days)}).persist()


def dew_point(weather):
    gamma = np.log(weather.rh / 100) + 17.62 * weather.t / (243.12 + weather.t)
    return 243.12 * gamma / (17.62 - gamma)


def muggy_days(weather):
    return (dew_point(weather) > 18).sum("time")


def one_valley(weather):
    return dew_point(weather).isel(lat=slice(10, 20), lon=slice(30, 50)).mean(("lat", "lon"))


def daily_change(weather):
    return abs(weather.t.isel(lat=slice(20)).chunk(time=1).diff("time")).max(("lat", "lon"))


def timed(analysis, weather):
    start = time.perf_counter()
    return analysis(weather).compute(), time.perf_counter() - start


def main(days=720, side=150):
    weather = made_up_weather(days, side)
    for analysis in (muggy_days, one_valley, daily_change):
        expected, before = timed(analysis, weather)
        with dh.install():
            result, after = timed(analysis, weather)
        xr.testing.assert_identical(result, expected)
        print(
            f"{analysis.__name__:13} {before:5.2f} s, then {after:5.2f} s: {before / after:4.1f}x"
        )
    print(f"\n{dh.explain(one_valley(weather))}")


if __name__ == "__main__":
    main()
