import pytest

from dask_hybrid.scheduler.policy.core import Policy


@pytest.fixture
def no_recalls(monkeypatch):
    """Have each task sent once. A busy machine would have some taken back from a stalled worker."""
    monkeypatch.setattr(Policy, "recalls", lambda *args: ())
