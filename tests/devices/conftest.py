import pytest

from tests.devices.gpus import CUPY, KINDS, is_emulated, real_cupy


@pytest.fixture(scope="module", params=[CUPY])
def cupy():
    return real_cupy()


@pytest.fixture(scope="module", params=KINDS)
def emulate(request):
    """For what an emulated GPU shows too, so that it is tested on any machine."""
    return is_emulated(request.param)
