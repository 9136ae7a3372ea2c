import pytest

from tests.devices.gpus import shared_cluster


@pytest.fixture(scope="module")
def client(emulate):
    """A cluster whose GPU worker runs everything, and on its device whatever can move."""
    with shared_cluster(cpus=1, emulate=emulate, accelerate=True, plain="gpu") as client:
        yield client
