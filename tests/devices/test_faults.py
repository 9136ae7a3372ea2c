"""Errors that happen only on the GPU."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from distributed import Nanny, Reschedule, get_worker, wait
from scipy import ndimage

import dask_hybrid as dh
from tests.clusters import LOCAL, cluster, until
from tests.devices.gpus import crash_the_device, gpu_in, shared_cluster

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
    cupy, name, cpus, plugin
):
    body, tried = BODIES[name], []

    def weigh(x):
        get_worker().tried.append(dh.device())
        return body(x)

    inputs = [np.full(3, float(i)) for i in range(8)]
    with warnings.catch_warnings(record=True) as caught:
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
        crash_the_device()
    return x


def double(x):
    return x * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_after_a_fatal_error_the_worker_restarts_and_only_the_culprit_can_fail(cupy):
    options = {"nthreads": 1, "resources": {"GPU": 1}, **LOCAL}
    healthy = dh.hybrid(double).on("gpu")
    async with cluster(cpus=1, gpus=0, emulate=False) as c:
        nanny = Nanny(c.scheduler.address, **options)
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
                assert "illegal" in str(await bad.exception()).lower()
            else:
                np.testing.assert_array_equal(await bad, WEIGHTS)
            await until(lambda pid=pid: nanny.pid not in (pid, None))
            assert [x[0] for x in await c.client.gather(queued)] == [0, 4, 8, 10]
            assert [x[0] for x in await c.client.gather(resident)] == [0, 2, 4]
        assert not any(ts.suspicious for ts in c.scheduler.tasks.values())


def use_cupy(log):
    import cupy

    with log.open("a") as file:
        file.write("row\n")
    return float(cupy.asarray(WEIGHTS).sum())


def crash_unnoticed():
    crash_the_device()


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_after_a_fatal_error_a_plain_task_runs_only_as_often_as_its_retries_say(
    cupy, tmp_path
):
    options = {"nthreads": 1, "resources": {"GPU": 1}, **LOCAL}
    async with cluster(cpus=0, gpus=0, emulate=False) as c:
        nanny = await c.stack.enter_async_context(Nanny(c.scheduler.address, **options))
        for retries in 0, 1:
            await until(lambda: nanny.worker_address in c.plugin.manager.tracker.workers)
            pid, log = nanny.pid, tmp_path / f"{retries}.txt"
            await c.client.submit(crash_unnoticed, pure=False)
            await wait(future := c.client.submit(use_cupy, log, retries=retries))
            assert future.status == ("finished" if retries else "error")
            assert log.read_text() == "row\n" * (1 + retries)
            await until(lambda pid=pid: nanny.pid not in (pid, None))
        await until(lambda: nanny.worker_address in c.plugin.manager.tracker.workers)
        pinned = c.client.submit(dh.hybrid(crash), WEIGHTS, resources={"GPU": 1})
        np.testing.assert_array_equal(await pinned, WEIGHTS)
        assert await c.client.submit(dh.hybrid(lambda x: dh.device()).on("gpu"), WEIGHTS) == "cuda"


async def test_a_download_that_fails_fails_the_coroutine_that_needs_it(emulate, monkeypatch):
    async def consume(x):
        return x

    async with cluster(cpus=0, emulate=emulate) as c:
        await wait(resident := c.client.submit(dh.hybrid(double), WEIGHTS))
        monkeypatch.setattr(gpu_in(c.gpus[0]).link, "download", lambda *args, **kwargs: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await c.client.submit(consume, resident)


def device_after_a_crash():
    with shared_cluster(cpus=0, plugin=False) as client:
        client.submit(dh.hybrid(crash), WEIGHTS).result()
        return client.submit(dh.hybrid(lambda x: dh.device()), WEIGHTS).result()


def test_without_the_plugin_a_worker_that_lost_its_gpu_goes_on_with_the_cpu(cupy):
    code = f"from {__name__} import *; print(device_after_a_crash())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "cpu" and "crash failed on the GPU" in done.stderr
