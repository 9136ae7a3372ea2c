import gc
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import dask.config
import pytest


@pytest.fixture(autouse=True)
def hybrid_directory(tmp_path_factory, monkeypatch):
    """Keep each test, and the processes that it starts, out of the user's cache folder."""
    # The factory's mktemp would list all earlier tests' folders to find a free number.
    folder = Path(tempfile.mkdtemp(prefix="hybrid", dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("DASK_HYBRID__DIRECTORY", str(folder))
    with dask.config.set({"hybrid.directory": str(folder)}):
        yield folder


@pytest.fixture
def our_slurm():
    """A site's modules set SLURM_CONF too, so the file must be the one that .ci/slurm wrote."""
    try:
        text = Path(os.environ["SLURM_CONF"]).read_text()
        if not re.search("^ClusterName=dask-hybrid-test$", text, re.MULTILINE):
            pytest.skip("SLURM_CONF is not the test cluster's; run this under .ci/slurm")
        subprocess.run(["sinfo"], check=True, capture_output=True, timeout=30)
    except (KeyError, OSError, subprocess.SubprocessError):
        pytest.skip("no SLURM answers through SLURM_CONF; run this under .ci/slurm")


def pytest_collection_finish():
    """Spare every later garbage collection the objects of PyTorch, pandas and the other imports."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """A line for each reason to skip, where pytest's own summary has one for each place."""
    reasons = Counter()
    for report in terminalreporter.stats.get("skipped", ()):
        _path, _line, reason = report.longrepr
        reasons[reason.removeprefix("Skipped: ")] += 1
    if reasons:
        terminalreporter.section("skipped")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:4}  {reason}")


def pytest_addoption(parser):
    about = "further random calls of each accelerated operation, for `-m gpu`"
    parser.addoption("--sweep", type=int, default=0, metavar="N", help=about)
