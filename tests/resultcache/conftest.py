import pytest

from tests.optimizer.fixtures import calls, client, unmeasured  # noqa: F401
from tests.project import project  # noqa: F401


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch, unmeasured):  # noqa: F811
    monkeypatch.chdir(tmp_path)
