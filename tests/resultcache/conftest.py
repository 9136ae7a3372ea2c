import pytest

from dask_hybrid.resultcache.recording import native
from tests.optimizer.fixtures import calls, client, unmeasured  # noqa: F401
from tests.project import project  # noqa: F401


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch, unmeasured):  # noqa: F811
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def first_calls(monkeypatch):
    """`runs.run` makes all its steps of one function, whose earlier calls must not count."""
    monkeypatch.setattr(native, "_noisy_until", {})
