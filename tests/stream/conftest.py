import dask.config
import pytest

from dask_hybrid.stream.ranks import _LAUNCHERS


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
