import os
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from dask_hybrid.cli import main
from tests.deploy.processes import python_path


@pytest.mark.slow
def test_the_demo_clusters_a_file_three_ways_and_leaves_the_history_alone(
    tmp_path, hybrid_directory
):
    rows = [f"p{i};{100 * (i % 2) + i % 3},5;{i % 5}" for i in range(60)]
    (tmp_path / "my data.csv").write_text("\r\n".join(["name;x;y", *rows]))
    # None of these is among the base dependencies.
    (absent := tmp_path / "absent").mkdir()
    for package in ("pandas", "scipy", "bokeh", "pyarrow", "torch"):
        (absent / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    # There is a GPU, and a CuPy that fails. Trying it would leave a CUDA context in the client.
    (absent / "cupy.py").write_text(
        "import multiprocessing\n"
        "print('CuPy in a child:', bool(multiprocessing.parent_process()))\n"
        "raise ImportError"
    )
    options = ["-k", "2", "-n", "1", "--cpu", "1", "--gpu", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "dask_hybrid", "demo", "my data.csv", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path(absent), "CUDA_VISIBLE_DEVICES": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr and done.stderr.count("100%") >= 3
    assert set(re.findall(r"CuPy in a child: (\w+)", done.stdout)) == {"True"}
    assert "EMULATED" in done.stdout and "match plain NumPy" in done.stdout
    assert re.search(r"pinned to the GPUs +[\d.]+ m?s +0 +- +12 ", done.stdout)
    for line in ("Learned speedup", "Gain over pinned to the GPUs", "Gain over stock Dask"):
        assert re.search(rf"{line}.*\(emulated\): [\d.]+x", done.stdout)
    output = tmp_path / "dask-hybrid-demo"
    centres = np.loadtxt(output / "my data-centres.csv", delimiter=",", skiprows=1)
    assert sorted(centres[:, 1:].tolist()) == [[30, 1.5, 2], [30, 101.5, 2]]
    labels = [line[-1] for line in (output / "my data-clustered.csv").read_text().split()[1:]]
    assert labels in (["0", "1"] * 30, ["1", "0"] * 30)
    (tasks,) = re.findall(r"(\d+) tasks on 2 slots", (output / "report.html").read_text())
    assert 12 <= int(tasks) <= 24  # loads count from when the plugin has tasks of its own
    assert not list(hybrid_directory.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "Cannot read missing.csv: there is no such file"),
        (["."], "it is a folder"),
        (["-o", "file/below"], "Cannot write to the folder file/below"),
    ],
)
def test_a_mistake_gets_a_message_before_any_worker_starts(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    result = CliRunner().invoke(main, ["demo", *arguments])
    assert result.exit_code == 1 and message in result.output and "Starting" not in result.output
    assert os.listdir() == ["file"]
