import time
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.devices.current import Device
from dask_hybrid.functions import check
from tests.clusters import cluster, pool_here
from tests.devices.gpus import CUPY, real_cupy, shared_cluster

X = np.linspace(1, 2, 5)


@dh.hybrid
def scale(x, by):
    x *= by
    return x, x.sum()


class TestOnACluster:
    @pytest.fixture(scope="class", params=[CUPY], autouse=True)
    @classmethod
    def client(cls):
        real_cupy()
        with shared_cluster(cpus=1) as client:
            yield client

    def test_bodies_that_agree_pass_however_the_sample_is_given(self, client):
        assert dh.check(scale, X, by=2)
        assert dh.check(partial(dh.step(scale), by=2), da.from_array(X, chunks=2))
        assert dh.check(scale.on("gpu"), client.scatter(X), 2, client=client)

    def test_each_body_runs_in_its_own_pool(self):
        result = dh.check(dh.hybrid(lambda: f"{pool_here()} {dh.device()}"))
        assert result.differences == (
            "result: value is 'cpu cpu' on the CPU and 'gpu cuda' on the GPU",
        )

    def test_rounding_is_reported_unless_it_is_within_the_tolerance(self):
        function = dh.hybrid(cpu=lambda x: x, gpu=lambda x: x + 1e-4)
        assert not (result := dh.check(function, X))
        assert "bodies differ\n  result: 5 of 5 values differ" in str(result)
        assert dh.check(function, X, rtol=1e-3)

    def test_a_body_that_cannot_take_device_arrays_is_a_difference(self):
        result = dh.check(dh.hybrid(np.asarray), X)
        assert result.differences[0].startswith(
            "the GPU body raised TypeError: Implicit conversion"
        )
        assert result.speedup is None

    def test_the_speedup_is_the_ratio_of_the_bodies_times(self):
        result = dh.check(dh.hybrid(cpu=lambda: time.sleep(0.01), gpu=lambda: None))
        assert result.cpu_seconds >= 0.01
        assert result.speedup == result.cpu_seconds / result.gpu_seconds
        assert "speedup" in str(result) and "emulated" not in str(result)


async def test_it_works_with_an_asynchronous_client_and_no_plugin_and_labels_emulation():
    async with cluster(cpus=0, plugin=False) as c:
        result = await dh.check(dh.hybrid(cpu=lambda: "<a>", gpu=lambda: "<b>"), client=c.client)
    assert not result and result.emulated and "emulated" in str(result)
    assert "&lt;b&gt;" in result._repr_html_()


async def test_with_no_gpu_worker_it_says_so_at_once():
    async with cluster(cpus=1, gpus=0):
        with pytest.raises(RuntimeError, match="needs a GPU that cupy can use, but no worker has"):
            await dh.check(scale, X, 2)


def test_with_no_cluster_it_needs_a_gpu_here_and_leaves_the_sample_alone(monkeypatch):
    monkeypatch.setattr(check, "local_gpu", lambda: Device("cpu", "any"))
    with pytest.raises(RuntimeError, match="there is no cluster"):
        dh.check(scale, X, 2)
    sample = X.copy()
    with dask.config.set({"hybrid.emulate-gpu": True}):
        assert dh.check(scale, sample, 2)
    np.testing.assert_array_equal(sample, X)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (abs, {}, "made by dh.hybrid"),
        (dh.step(abs), {}, "made by dh.hybrid"),
        (dh.hybrid(cpu=None, gpu=abs), {}, "only a GPU body"),
        (scale, {"rtol": -1}, "rtol=-1"),
        (scale, {"atol": "tight"}, "atol='tight'"),
    ],
)
def test_bad_input_is_refused(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dh.check(function, X, **options)
