"""What a second run of a script finds."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import dataclasses, functools, json
import numpy as np, pandas as pd
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter
from scipy.fft import fft
from scipy.special import erf

import dask_hybrid as dh, helpers
import dask, dask.array as da

WORDS = {"alpha", "beta", "gamma", "delta", frozenset("abcdef")}
TABLE = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).astype({"b": "category"})

@dataclasses.dataclass
class Blur:
    kernel: object = ImageFilter.GaussianBlur(2)
    def __call__(self):
        return np.asarray(Image.new("L", (2, 2)).filter(self.kernel))

class Mode:
    pass

MODES = {(word, Mode()) for word in "abcdef"}

@dataclasses.dataclass
class Tags:
    names: frozenset = frozenset("abcdef")

def closure(weights, function=np.mean):
    return lambda: function(fft(erf(weights))) + np.random.default_rng(0).random()

steps = {
    "sets": lambda: ("beta" in WORDS, "a" in {"a", "b", "c", "d"}),
    "sentinels": lambda: len(MODES),
    "docstrings": lambda: (closure.__doc__, Tags().names),
    "pandas": dh.step(lambda: TABLE.groupby("b").a.sum()),
    "scipy": functools.partial(gaussian_filter, np.ones(3), sigma=1),
    "pillow": Blur(),
    "closure": dh.hybrid(closure(np.arange(3.0))),
    "helper": lambda: helpers.gain(),
    "file": lambda: np.loadtxt("numbers.txt"),
}
ran = []
for name, step in steps.items():
    call = dask.delayed(dh.step(step, cache=True))()
    if dh.explain(call).entries != (1, 1):
        ran.append(name)
    dh.optimize(call)[0].compute(scheduler="sync")

branches = [da.ones(2).map_blocks(lambda x, mode=object(), i=i: x + i) for i in range(6)]
fused = dh.cache(dask.optimize(sum(branches))[0])
ran += ["fused"] * (dh.explain(fused).entries != (1, 1))
fused.compute()
print(json.dumps([[*steps, "fused"], ran]))
"""


def run(project, seed):
    environment = os.environ | {
        "PYTHONHASHSEED": str(seed),
        "DASK_HYBRID__OPTIMIZER__PROFILE_BUDGET": "0",
    }
    command = [sys.executable, "-B", project.root / "script.py"]
    return json.loads(subprocess.run(command, env=environment, stdout=-1, check=True).stdout)


def test_a_new_process_recomputes_what_was_edited_and_nothing_else(project):
    project.write(script=SCRIPT, helpers="GAIN = 111\ndef gain(): return GAIN")
    Path("numbers.txt").write_text("1 2")
    steps, ran = run(project, seed=1)
    assert ran == steps

    project.edit("WORDS = ", "# Moves every line.\n\nWORDS = ")
    project.edit("111", "222")
    Path("numbers.txt").write_text("1 3")
    assert run(project, seed=2)[1] == ["helper", "file"]
