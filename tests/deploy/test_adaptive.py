"""Adapting, check by check. Workers run in the test's process, so that they start at once."""

from contextlib import asynccontextmanager

import dask.config
import pytest
from distributed import Client, Event, wait
from distributed.deploy import ProcessInterface

import dask_hybrid as dh
from dask_hybrid.core.durations import Hardware
from dask_hybrid.deploy import pools as node_pools
from dask_hybrid.scheduler.plugin import active_plugin
from tests.clusters import until
from tests.deploy.processes import start_workers_in_this_process, worker_name


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    start_workers_in_this_process(monkeypatch)
    with dask.config.set({"hybrid.emulate-gpu": True}):
        yield


@asynccontextmanager
async def adapting(cpus=0, gpus=0, plugin=True, **limits):
    cpu = {"n_workers": cpus, "threads": 1}
    options = {"plugin": plugin, "dashboard_address": None, "asynchronous": True}
    async with (
        dh.HybridCluster(cpu, gpus, **options) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        yield cluster, client, cluster.adapt(interval=0, wait_count=2, **limits)


def pools(cluster):
    return len(cluster.units("cpu")), len(cluster.units("gpu"))


async def settle(adaptive):
    for _ in range(3):
        await adaptive.adapt()
    cluster = adaptive.cluster
    await until(lambda: len(cluster.workers) == len(cluster.worker_spec) == sum(pools(cluster)))
    return pools(cluster)


async def submitted(cluster, futures):
    await until(lambda: all(future.key in cluster.scheduler.tasks for future in futures))


def blocked(i):
    Event("go").wait()
    return worker_name()


@pytest.mark.parametrize(("speedup", "grown"), [(40, (1, 2)), (1.1, (3, 0))])
async def test_the_plan_decides_which_pool_grows(speedup, grown):
    async with adapting(cpu=(0, 3), gpu=(0, 2), target_duration=9) as (cluster, client, adaptive):
        futures = client.map(dh.hybrid(blocked), range(60))
        await submitted(cluster, futures)
        # As the history would have it, before either pool has a worker.
        manager = active_plugin(cluster.scheduler).manager
        model = manager.records[futures[0].key].kind.signature
        for pool, seconds in (("cpu", 8), ("gpu", 8 / speedup)):
            manager.policy.state.durations.record(model, Hardware(pool, "", True), 0, seconds)
        await adaptive.adapt()
        assert pools(cluster) == grown
        await Event("go").set()
        assert {name[:3] for name in await client.gather(futures)} <= {"cpu", "gpu"}


async def test_an_idle_gpu_is_given_back_once_its_results_have_a_new_home():
    async with adapting(cpu=(0, 2), gpu=(0, 2)) as (cluster, client, adaptive):
        assert (await dh.status(client)).to_dict()["expects_gpu"]
        future = client.submit(dh.hybrid(cpu=None, gpu=worker_name))
        await submitted(cluster, [future])
        await adaptive.adapt()
        assert pools(cluster) == (0, 1)
        await wait(future)
        assert await settle(adaptive) == (1, 0)
        assert await future == "gpu-0"
        del future
        await until(lambda: not cluster.scheduler.tasks)
        assert await settle(adaptive) == (0, 0)


@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize(("resources", "grown"), [(None, (2, 0)), ({"GPU": 1}, (0, 2))])
async def test_plain_tasks_get_gpus_only_by_asking(plugin, resources, grown):
    async with adapting(plugin=plugin, cpu=2, gpu=2) as (cluster, client, adaptive):
        futures = client.map(blocked, range(40), resources=resources)
        await submitted(cluster, futures)
        assert await settle(adaptive) == grown
        await Event("go").set()
        await wait(futures)


async def test_a_gpu_that_does_only_plain_work_finishes_its_task_and_goes():
    async with adapting(1, 1, cpu=1, gpu=1) as (cluster, client, adaptive):
        future = client.submit(blocked, 0, workers=["gpu-0"], allow_other_workers=True)
        await until(lambda: cluster.workers["gpu-0"].state.executing_count)
        await adaptive.adapt()
        assert pools(cluster) == (1, 1)
        await adaptive.adapt()
        assert pools(cluster) == (1, 0)
        await until(lambda: len(cluster.scheduler.running) == 1)
        await Event("go").set()
        await until(lambda: list(cluster.workers) == ["cpu-0"])
        assert await future == "gpu-0"


async def test_a_gpu_with_results_on_its_device_stays():
    async with adapting(1, 1, cpu=1, gpu=1) as (cluster, client, adaptive):
        future = client.submit(worker_name, workers=["gpu-0"])
        await wait(future)
        active_plugin(cluster.scheduler).manager.on_device.add(future.key)
        assert (await settle(adaptive))[1] == 1


@pytest.mark.parametrize(
    ("limits", "left"),
    [({}, (0, 0)), ({"gpu": (1, 2)}, (2, 1)), ({"minimum": 3}, (2, 1)), ({"cpu": (3, 4)}, (3, 2))],
)
async def test_an_idle_cluster_keeps_to_its_limits(limits, left):
    async with adapting(2, 2, **limits) as (_, _, adaptive):
        assert await settle(adaptive) == left


async def test_a_pool_that_fails_to_start_is_not_asked_again_at_once(monkeypatch):
    attempts = []

    class Refused(ProcessInterface):
        async def start(self):
            attempts.append(self)
            raise OSError("refused")

    monkeypatch.setattr(node_pools, "cpu_nanny", lambda address, **_: Refused(address))
    async with adapting(cpu=(1, 1)) as (cluster, _, adaptive):
        with pytest.raises(OSError, match="refused"):
            await adaptive.adapt()
        assert await settle(adaptive) == (0, 0)
        assert len(attempts) == 1 and not cluster.worker_spec


@pytest.mark.parametrize(("limits", "advises"), [({"cpu": 2}, False), ({"gpu": 1}, True)])
async def test_the_status_advises_cpu_workers_only_if_none_would_come(limits, advises):
    async with adapting(0, 1, **limits) as (cluster, client, _):
        await until(lambda: active_plugin(cluster.scheduler).manager.tracker.workers)
        cause, *_ = (await dh.status(client)).to_dict()["causes"]
        assert (cause["cause"], "`dask worker`" in cause["message"]) == ("no-cpu-pool", advises)


async def test_a_change_of_mind_restarts_no_worker():
    async with adapting(1, 2) as (cluster, _, _):
        cluster.scale(gpu=0)
        cluster.scale(gpu=2)
        await cluster
        assert set(cluster.workers) == {"cpu-0", "gpu-0", "gpu-1"}
