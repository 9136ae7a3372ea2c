import runpy
import sys
from pathlib import Path

import dask.config
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_hybrid as dh
from tests.devices.gpus import KINDS, is_emulated, shared_cluster

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "climate_anomalies.py")


@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_heat_wave_is_found_on_the_gpu(kind, tmp_path, monkeypatch, capsys):
    coords = {"time": pd.date_range("2001", periods=730), "lat": np.linspace(-60, 60, 6)}
    values = np.random.default_rng(0).normal(280, 1, (730, 6, 8)).astype("float32")
    days = xr.DataArray(values, coords, ("time", "lat", "lon"), name="t2m")
    days.loc["2002-07-08":"2002-07-22"] += 5
    days.chunk(time=365).to_zarr(tmp_path / "days.zarr")
    with (
        shared_cluster(cpus=1, plugin=False, emulate=is_emulated(kind)) as client,
        dask.config.set({"hybrid.scheduler.plain": "gpu"}),
        dh.install(),  # The example's own call ends with this block.
    ):
        arguments = [str(tmp_path / "days.zarr"), "--scheduler", client.scheduler.address]
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
        expected = float(runpy.run_path(EXAMPLE, run_name="__main__")["spells"](days).max())
    printed = capsys.readouterr().out
    assert f"around 2002-07-15: {expected:+.3f}" in printed
    assert "To a GPU" in printed and "CuPy" not in printed
