"""Errors that happen only on the GPU."""

import sys
import warnings

import numpy as np
import pytest
from distributed import Nanny, Reschedule, get_worker, wait
from scipy import ndimage

import dask_hybrid as dh
from simulation.standins import cupy_standin, device
from tests.clusters import LOCAL, cluster, until

WEIGHTS = np.arange(3.0)
BODIES = {
    "a NumPy global": lambda x: x * WEIGHTS,
    "SciPy": lambda x: ndimage.uniform_filter(x),
    "like=": lambda x: x + np.ones(3, like=x),
}


def user_warnings(caught):
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(("cpus", "plugin"), [(1, True), (0, True), (0, False)])
@pytest.mark.parametrize("name", BODIES)
async def test_a_body_that_fails_only_on_the_gpu_runs_on_the_cpu_with_one_warning(
    name, cpus, plugin
):
    body, tried = BODIES[name], []

    def weigh(x):
        get_worker().tried.append(dh.device())
        return body(x)

    inputs = [np.full(3, float(i)) for i in range(8)]
    with cupy_standin.installed(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async with cluster(cpus=cpus, emulate=False, plugin=plugin) as c:
            for worker in *c.cpus, *c.gpus:
                worker.tried = tried
            for _ in range(2):
                results = await c.client.gather(c.client.map(dh.hybrid(weigh), inputs, pure=False))
                np.testing.assert_array_equal(results, [body(x) for x in inputs])
            await until(lambda: user_warnings(caught))
    (message,) = user_warnings(caught)
    assert message.startswith("weigh failed on the GPU") and "TypeError" in message
    assert "@f.gpu" in message and tried.count("cuda") == 1


async def test_it_is_raised_where_the_user_insists_on_the_gpu(cupy):
    body = BODIES["a NumPy global"]
    async with cluster(cpus=0, emulate=False) as c:
        for function in dh.hybrid(body).on("gpu"), dh.hybrid(cpu=None, gpu=body):
            with pytest.raises(TypeError):
                await c.client.submit(function, WEIGHTS)
        (difference,) = (await dh.check(dh.hybrid(body), WEIGHTS)).differences
        assert difference.startswith("the GPU body raised TypeError")
    async with cluster(cpus=0, emulate=False, config={"hybrid.gpu.on-error": "raise"}) as c:
        with pytest.raises(TypeError):
            await c.client.submit(dh.hybrid(body), WEIGHTS)


@pytest.mark.filterwarnings("error::UserWarning")
async def test_an_error_on_both_devices_is_the_user_s_and_bans_nothing(cupy):
    function = dh.hybrid(lambda x, n: (1 / n, dh.device()))
    async with cluster(cpus=0, emulate=False) as c:
        with pytest.raises(ZeroDivisionError):
            await c.client.submit(function, WEIGHTS, 0)
        assert await c.client.submit(function, WEIGHTS, 1) == (1, "cuda")


async def test_a_body_may_reschedule_its_task(cupy):
    def twice(x):
        if not hasattr(worker := get_worker(), "asked"):
            worker.asked = True
            raise Reschedule
        return dh.device()

    async with cluster(cpus=0, emulate=False) as c:
        assert await c.client.submit(dh.hybrid(twice), WEIGHTS) == "cuda"


def crash(x):
    if dh.device() == "cuda":
        device.gpu.crash()
    return x


def double(x):
    return x * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_after_a_fatal_error_the_worker_restarts_and_only_the_culprit_can_fail():
    preload = "from simulation.standins import cupy_standin; cupy_standin.install()"
    options = {"nthreads": 1, "resources": {"GPU": 1}, **LOCAL}
    healthy = dh.hybrid(double).on("gpu")
    async with cluster(cpus=1, gpus=0, emulate=False) as c:
        nanny = Nanny(c.scheduler.address, preload=preload, **options)
        await c.stack.enter_async_context(nanny)
        scattered = await c.client.scatter(WEIGHTS + 5, workers=nanny.worker_address)
        for culprit in dh.hybrid(crash).on("gpu"), dh.hybrid(crash):
            pid = nanny.pid
            resident = c.client.map(healthy, [WEIGHTS + i for i in range(3)], pure=False)
            await wait(resident)
            bad = c.client.submit(culprit, WEIGHTS, pure=False)
            queued = c.client.map(healthy, [*resident, scattered])
            await wait(bad)
            if culprit.pool:
                assert "illegal memory access" in str(await bad.exception())
            else:
                np.testing.assert_array_equal(await bad, WEIGHTS)
            await until(lambda pid=pid: nanny.pid not in (pid, None))
            assert [x[0] for x in await c.client.gather(queued)] == [0, 4, 8, 10]
            assert [x[0] for x in await c.client.gather(resident)] == [0, 2, 4]
        assert not any(ts.suspicious for ts in c.scheduler.tasks.values())


def leave_a_bad_kernel_running():
    device.gpu.crash()


def use_cupy():
    return float(sys.modules["cupy"].asarray(WEIGHTS).sum())


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_a_pinned_culprit_ends_and_a_task_after_an_unnoticed_fault_does_not_fail():
    preload = "from simulation.standins import cupy_standin; cupy_standin.install()"
    options = {"nthreads": 1, "resources": {"GPU": 1}, **LOCAL}
    async with cluster(cpus=0, gpus=0, emulate=False) as c:
        nanny = Nanny(c.scheduler.address, preload=preload, **options)
        await c.stack.enter_async_context(nanny)
        await until(lambda: c.plugin.manager.tracker.workers)
        await c.client.submit(leave_a_bad_kernel_running, pure=False)
        assert await c.client.submit(use_cupy) == 3
        await until(lambda: c.plugin.manager.tracker.workers)
        pinned = c.client.submit(dh.hybrid(crash), WEIGHTS, resources={"GPU": 1})
        np.testing.assert_array_equal(await pinned, WEIGHTS)
        assert await c.client.submit(dh.hybrid(lambda x: dh.device()).on("gpu"), WEIGHTS) == "cuda"


async def test_a_download_that_fails_fails_the_coroutine_that_needs_it(monkeypatch):
    async def consume(x):
        return x

    with cupy_standin.installed() as gpu:
        async with cluster(cpus=0, emulate=False) as c:
            await wait(resident := c.client.submit(dh.hybrid(double), WEIGHTS))
            monkeypatch.setattr(gpu, "download", lambda *args: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await c.client.submit(consume, resident)


async def test_without_the_plugin_a_worker_that_lost_its_gpu_goes_on_with_the_cpu():
    with cupy_standin.installed(), pytest.warns(UserWarning, match="illegal memory access"):
        async with cluster(cpus=0, emulate=False, plugin=False) as c:
            await c.client.submit(dh.hybrid(crash), WEIGHTS)
            assert await c.client.submit(dh.hybrid(lambda x: dh.device()), WEIGHTS) == "cpu"
