import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy import ndimage

from tests.devices.gpus import KINDS, is_emulated, shared_cluster

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "filter_zarr.py")


@pytest.mark.parametrize("kind", KINDS)
def test_the_filtered_volume_equals_a_serial_run(kind, tmp_path, monkeypatch, capsys):
    # One axis is shorter than the filter's reach, and so are the last chunks of the others.
    volume = np.random.default_rng(0).integers(0, 4096, (3, 50, 34), dtype="uint16")
    source, target = str(tmp_path / "in.zarr"), str(tmp_path / "out.zarr")
    zarr.create_array(source, data=volume, chunks=(3, 16, 16))
    with shared_cluster(cpus=1, plugin=False, emulate=is_emulated(kind)) as client:
        options = ["--sigma", "1.5", "--scheduler", client.scheduler.address]
        monkeypatch.setattr(sys, "argv", [EXAMPLE, source, target, *options])
        runpy.run_path(EXAMPLE, run_name="__main__")
    expected = ndimage.gaussian_filter(volume.astype("float32"), 1.5)
    np.testing.assert_allclose(zarr.open_array(target)[:], expected, rtol=1e-5)
    assert "gaussian_filter" in capsys.readouterr().out
