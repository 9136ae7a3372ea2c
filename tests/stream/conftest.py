import dask.config
import pytest

from dask_hybrid.optimizer.pipeline import measurement
from dask_hybrid.stream import stage
from dask_hybrid.stream.ranks import _LAUNCHERS
from tests.optimizer.fixtures import calls  # noqa: F401


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """No launcher, and threads unless a test asks for something else."""
    for names in _LAUNCHERS:
        for name in names:
            monkeypatch.delenv(name, raising=False)
    # However slow the machine is, a profile is finished.
    with dask.config.set(
        {"hybrid.optimizer.profile-budget": 60}, scheduler="threads", num_workers=2
    ):
        yield


@pytest.fixture
def reported_costs(calls, monkeypatch):  # noqa: F811
    """A stream's tasks take the time that their steps report with `called`, as its profiles do."""
    monkeypatch.setattr(stage, "perf_counter", measurement.clock)
