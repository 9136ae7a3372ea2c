"""Learn the next step of a weather field, from overlapping patches of a zarr store.

python stream_weather.py [number of time steps]
"""

import sys
import tempfile

import numpy as np
import xarray as xr

import dask_hybrid as dh

WINDOW = {"time": 2, "lat": 32, "lon": 32}  # a state, and the one after it
STRIDE = {"time": 1, "lat": 16, "lon": 16}


def write_store(path, steps):
    """A stand-in for a reanalysis: a field that the wind carries one cell east in each step."""
    chance = np.random.default_rng(0)
    start = chance.normal(size=(96, 192)).astype("f4")
    temperature = np.stack([np.roll(start, step, axis=1) for step in range(steps)])
    weather = xr.Dataset(
        {
            "temperature": (("time", "lat", "lon"), temperature),
            "is_land": (("lat", "lon"), chance.random(start.shape) < 0.3),
        },
        coords={"time": xr.date_range("2020-01-01", periods=steps, freq="6h")},
    )
    weather.chunk(time=8, lat=48, lon=48).to_zarr(path, consolidated=False)


def neighbours_and_target(batch):
    """For each inner cell over land: the values west, here and east; and the next one here."""
    now, later = batch["temperature"][:, 0], batch["temperature"][:, 1]
    neighbours = np.stack([now[..., :-2], now[..., 1:-1], now[..., 2:]], axis=-1)
    land = batch["is_land"][..., 1:-1]  # It has no time, so each patch has one map.
    return neighbours[land], later[..., 1:-1][land]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        write_store(store, int(sys.argv[1]) if sys.argv[1:] else 200)
        weather = xr.open_zarr(store, consolidated=False)
        weights = np.zeros(3)
        with dh.stream(
            weather, batch_size=64, window=WINDOW, stride=STRIDE, shuffle=True
        ) as loader:
            for epoch in range(2):
                for batch in loader:
                    neighbours, target = neighbours_and_target(batch)
                    error = neighbours @ weights - target
                    weights -= 0.5 * neighbours.T @ error / len(error)
                print(f"epoch {epoch}: {len(loader)} batches, error {error.std():.4f}")
        print(f"weights of west, here and east: {weights.round(2)}")
