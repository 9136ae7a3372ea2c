import runpy
import sys
from pathlib import Path

import dask.config
import numpy as np
import pytest
import zarr
from scipy import ndimage

from tests.devices.gpus import KINDS, is_emulated, shared_cluster

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "enhance_spots.py")


@pytest.mark.parametrize("kind", KINDS)
def test_the_spots_equal_a_serial_run_of_scipy(kind, tmp_path, monkeypatch, capsys):
    image = np.random.default_rng(0).integers(0, 4096, (64, 80), dtype="uint16")
    source, target = str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr")
    zarr.create_array(source, data=image, chunks=(32, 40))
    with (
        shared_cluster(cpus=1, plugin=False, emulate=is_emulated(kind)) as client,
        dask.config.set({"hybrid.scheduler.plain": "gpu"}),
    ):
        options = ["--radius", "3", "--scheduler", client.scheduler.address]
        monkeypatch.setattr(sys, "argv", [EXAMPLE, source, target, *options])
        runpy.run_path(EXAMPLE, run_name="__main__")
    clean = ndimage.median_filter(image.astype("float32"), 3)
    expected = np.maximum(ndimage.gaussian_filter(clean, 1) - ndimage.gaussian_filter(clean, 3), 0)
    np.testing.assert_allclose(zarr.open_array(target)[:], expected, atol=0.01)
    printed = capsys.readouterr().out
    assert "To a GPU" in printed and "CuPy" not in printed
