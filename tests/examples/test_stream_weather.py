import runpy
import sys
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "stream_weather.py"


def test_the_example_learns_that_the_wind_blows_from_the_west(monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "10"])
    ran = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert ran["loader"].stats()["samples"] == 2 * 9 * 5 * 11
    np.testing.assert_allclose(ran["weights"], [1, 0, 0], atol=0.01)
