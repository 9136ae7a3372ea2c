"""Print the warmest spell in a zarr store of daily temperatures. It is ordinary xarray code.

    python examples/climate_anomalies.py era5.zarr --variable t2m

The variable has the dimensions time, lat and lon. Needs xarray and zarr, and CuPy on the GPU
workers only.
"""

import argparse

import numpy as np
import xarray as xr
from distributed import Client

import dask_hybrid as dh

SPELL = 15  # days


def spells(temperature):
    """For each day, the globe's mean anomaly in standard deviations over the days around it."""
    months = temperature.groupby("time.month")
    anomaly = (months - months.mean()).groupby("time.month") / months.std()
    smooth = anomaly.chunk(temperature.chunksizes).rolling(time=SPELL, center=True).mean()
    return smooth.weighted(np.cos(np.deg2rad(smooth.lat))).mean(("lat", "lon"))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a zarr store")
    parser.add_argument("--variable", default="t2m")
    parser.add_argument("--scheduler", help="its address; by default this machine is used")
    options = parser.parse_args(arguments)
    dh.install()  # merges the tiny tasks of grouping, and makes one kernel of each formula
    with Client(options.scheduler or dh.HybridCluster(plugin=False)) as client:
        client.register_plugin(dh.HybridScheduler(accelerate=True))
        series = spells(xr.open_zarr(options.source)[options.variable]).compute()
        day = series.idxmax().dt.strftime("%Y-%m-%d").item()
        print(f"The warmest spell was around {day}: {series.max().item():+.3f}\n")
        print(dh.status(client))


if __name__ == "__main__":
    main()
