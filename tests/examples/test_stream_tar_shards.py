import runpy
import sys
from pathlib import Path

import dask.config
import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "stream_tar_shards.py"


def test_the_example_gives_every_picture_and_mixes_the_shards(monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "6"])
    with dask.config.set(scheduler="threads"):
        ran = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert np.bincount(np.concatenate(ran["labels"])).tolist() == [64] * 6
    assert ran["classes"] > 5.5
