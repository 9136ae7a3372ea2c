import pytest

from dask_hybrid.optimizer.resultcache.recording import native
from tests.project import project  # noqa: F401


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch, unmeasured):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def first_calls(monkeypatch):
    """`runs.run` makes all its steps of one function, whose earlier calls must not count."""
    monkeypatch.setattr(native, "_noisy_until", {})
