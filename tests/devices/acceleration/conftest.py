import pytest

from tests.devices.gpus import KINDS, cupy_of, shared_cluster


@pytest.fixture(scope="module", params=KINDS)
def client(request):
    """A cluster whose GPU worker runs everything, and on its device whatever can move."""
    with cupy_of(request.param), shared_cluster(cpus=1, accelerate=True, plain="gpu") as client:
        yield client
