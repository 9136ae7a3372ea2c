import pytest

from tests.project import project  # noqa: F401


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch, unmeasured):
    monkeypatch.chdir(tmp_path)
