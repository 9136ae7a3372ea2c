import pytest

from tests.devices.gpus import KINDS, cupy_of


@pytest.fixture(params=KINDS)
def cupy(request):
    with cupy_of(request.param) as module:
        yield module
