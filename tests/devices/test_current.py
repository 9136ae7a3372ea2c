"""Which workers count as GPU workers."""

import sys

import numpy as np
import pytest
from distributed import WorkerPlugin

import dask_hybrid as dh
from dask_hybrid.devices.current import worker_device
from dask_hybrid.devices.libraries import LIBRARIES
from simulation.standins import cupy_standin
from tests.clusters import cluster, until

where = dh.hybrid(lambda x: dh.device())


class CPUAffinity(WorkerPlugin):
    """Named as the plugin that dask-cuda gives each of its workers."""

    __module__ = "dask_cuda.plugins"


def fail():
    raise OSError("no driver")


@pytest.fixture
def only_cupy(monkeypatch):
    """Whatever this machine has, no other library can use a GPU."""
    for name in None, "torch", "cudf":
        monkeypatch.setattr(LIBRARIES[name], "probe", fail)


async def test_a_gpu_resource_in_any_case_or_dask_cuda_makes_a_gpu_worker(cupy, monkeypatch):
    plugins = type(sys)("dask_cuda.plugins")
    plugins.CPUAffinity = CPUAffinity
    monkeypatch.setitem(sys.modules, "dask_cuda", type(sys)("dask_cuda"))
    monkeypatch.setitem(sys.modules, "dask_cuda.plugins", plugins)
    async with cluster(cpus=0, gpus=0, emulate=False) as c:
        for options, device in [
            ({"resources": {"gpu": 1}}, "cuda"),
            ({"plugins": {CPUAffinity()}}, "cuda"),
            ({"resources": {"GPU": 0}}, "cpu"),
            ({}, "cpu"),
        ]:
            worker = await c.add("cpu", **options)
            for function in dh.device, lambda: where(np.ones(1)):
                assert await c.client.submit(function, workers=worker.address, pure=False) == device
        await until(lambda: len(c.plugin.manager.tracker.workers) == 4)
        assert c.plugin.manager.tracker.pool("gpu") == {w.address for w in c.cpus[:2]}


async def test_an_unusable_gpu_gives_one_warning_and_a_cpu_worker(only_cupy, caplog):
    with cupy_standin.installed(broken=True), pytest.warns(UserWarning) as warned:
        async with cluster(cpus=0, emulate=False) as c:
            assert await c.client.gather(c.client.map(where, range(4))) == ["cpu"] * 4
            assert c.plugin.manager.tracker.pool("cpu") == {c.gpus[0].address}
    # On a loaded machine, Dask warns of its own slowness too.
    (message,) = [str(w.message) for w in warned if "GPU" in str(w.message)]
    assert "cudaErrorNoDevice" in message and "counts as a CPU worker" in message
    logged = [r for r in caplog.records if r.levelname == "WARNING" and "cannot use" in r.message]
    assert len(logged) == 1


@pytest.mark.parametrize(
    ("working", "pool", "warning"),
    [
        ((), "cpu", "CuPy is not installed"),
        ((None,), "gpu", "for functions that need CuPy"),
        ((None, "torch"), "gpu", None),
    ],
)
async def test_without_cupy_a_gpu_serves_the_libraries_that_work(
    only_cupy, monkeypatch, working, pool, warning
):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(LIBRARIES["torch"], "imported", lambda: "torch" in working)
    for name in working:
        monkeypatch.setattr(LIBRARIES[name], "probe", lambda: "a GPU")
    async with cluster(cpus=0, plugin=False, emulate=False) as c:
        device = worker_device(c.gpus[0])
        assert await c.client.submit(where, 1) == "cpu"
    assert (device.pool, device.libraries) == (pool, set(working))
    assert warning in device.problem if warning else device.problem is None


async def test_a_gpu_only_task_waits_for_a_gpu_worker_and_the_client_is_told(emulate):
    async with cluster(cpus=1, gpus=0, emulate=emulate) as c:
        with pytest.warns(UserWarning, match="need a GPU worker with cupy") as warned:
            future = c.client.submit(dh.hybrid(cpu=None, gpu=np.sum), np.ones(3))
            await until(lambda: any(w.category is UserWarning for w in warned))
        await c.add("gpu")
        assert await future == 3


async def test_without_the_plugin_a_gpu_only_task_on_a_cpu_worker_names_the_remedy():
    async with cluster(cpus=1, gpus=0, plugin=False) as c:
        with pytest.raises(RuntimeError, match=r"Register dh\.HybridScheduler"):
            await c.client.submit(dh.hybrid(cpu=None, gpu=abs), 1)


async def test_an_emulated_gpu_runs_the_cpu_body_for_want_of_a_gpu_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupyx", None)
    function = dh.hybrid(cpu=abs, gpu="cupyx.scipy.special:abs")
    async with cluster(cpus=0) as c:
        assert await c.client.submit(function, -1) == 1
        with pytest.raises(ImportError, match="Check its spelling"):
            await c.client.submit(function.on("gpu"), -1)
