import runpy
from pathlib import Path

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "laptop_arrays.py")


def test_each_analysis_gives_the_same_values_and_is_explained(capsys):
    runpy.run_path(EXAMPLE)["main"](days=60, side=50)
    printed = capsys.readouterr().out
    assert printed.count("s, then") == 3
    assert "+ select" in printed
