import dask.config
import pytest


@pytest.fixture(autouse=True)
def hybrid_directory(tmp_path_factory, monkeypatch):
    """Keep each test, and the processes that it starts, out of the user's cache folder."""
    folder = tmp_path_factory.mktemp("hybrid")
    monkeypatch.setenv("DASK_HYBRID__DIRECTORY", str(folder))
    with dask.config.set({"hybrid.directory": str(folder)}):
        yield folder
