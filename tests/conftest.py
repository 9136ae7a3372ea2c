import gc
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
