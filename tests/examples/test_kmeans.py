import runpy
from functools import partial
from pathlib import Path

import dask.array
import dask.config
import numpy as np

import dask_hybrid as dh
from dask_hybrid.cli.demo.kmeans import plain_kmeans
from tests.deploy.processes import start_workers_in_this_process

EXAMPLE = Path(__file__).parents[2] / "examples" / "kmeans.py"


def test_the_example_finds_the_centres_that_plain_numpy_does(monkeypatch, capsys):
    start_workers_in_this_process(monkeypatch)
    monkeypatch.setattr(
        dh, "HybridCluster", partial(dh.HybridCluster, 1, 1, dashboard_address=None)
    )
    with dask.config.set({"hybrid.emulate-gpu": True}):
        ran = runpy.run_path(str(EXAMPLE), run_name="__main__")
    points = dask.array.random.default_rng(0).normal(size=(400_000, 4), chunks=(20_000, 4))
    points = points.compute(scheduler="sync")
    np.testing.assert_allclose(ran["centres"], plain_kmeans(points, points[:8], 5))
    assert "assign" in capsys.readouterr().out
