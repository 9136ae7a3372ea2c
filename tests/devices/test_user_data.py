"""Adding CPU workers must not break code that was written for an all-GPU cluster."""

import dataclasses
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import wait

import dask_hybrid as dh
from tests.clusters import cluster, pool_here


@dataclasses.dataclass
class Batch:
    images: object


WRAPPERS = {
    "bare": lambda x: x,
    "nested": lambda x: {"a": [1, (x,)]},
    "dataclass": Batch,
    "xarray": lambda x: xr.Dataset({"a": ("x", x)}),
}


def upload(wrapper="bare"):
    return WRAPPERS[wrapper](sys.modules["cupy"].ones(2))


def pool_of(value, i=0):
    return pool_here()


def is_gpu(block):
    return np.full_like(block, pool_here() == "gpu")


def annotated():
    x = da.ones(24, chunks=1)
    with dask.annotate(resources={"GPU": 1}):
        x = x.map_blocks(is_gpu, meta=x._meta)
    return x[::-1].sum()


async def test_tasks_with_a_device_input_stay_on_gpu_workers_whatever_plain_says(cupy):
    async with cluster(plugin=dh.HybridScheduler(plain="cpu"), emulate=False) as c:
        for wrapper in WRAPPERS:
            source = c.client.submit(upload, wrapper, resources={"GPU": 1})
            waiting = c.client.map(pool_of, [source] * 4, range(4))
            await wait(source)
            later = c.client.map(pool_of, [source] * 4, range(4, 8))
            assert await c.client.gather(waiting + later) == ["gpu"] * 8, wrapper


async def test_many_consumers_of_a_device_result_stay_although_dask_would_spread_them(cupy):
    async with cluster(emulate=False) as c:
        source = c.client.submit(upload, resources={"GPU": 1})
        plain = c.client.map(pool_of, [source] * 20, range(20))
        hybrid = c.client.map(dh.hybrid(pool_of), [source] * 20, range(20))
        assert set(await c.client.gather(plain + hybrid)) == {"gpu"}


async def test_device_data_from_before_the_plugin_counts_too(cupy):
    async with cluster(plugin=False, emulate=False) as c:
        source = c.client.submit(upload, "nested", resources={"GPU": 1})
        await wait(source)
        await c.client.register_plugin(dh.HybridScheduler(plain="cpu"))
        assert await c.client.submit(pool_of, source) == "gpu"


async def test_a_hybrid_function_s_host_result_ties_nothing_to_the_gpu(cupy):
    async with cluster(plugin=dh.HybridScheduler(plain="cpu"), emulate=False) as c:
        source = c.client.submit(dh.hybrid(lambda x: (x + 1,)).on("gpu"), np.ones(2))
        assert await c.client.submit(pool_of, source) == "cpu"


@pytest.mark.parametrize(("plain", "on_gpu"), [("gpu", 24), ("cpu", 0)])
async def test_plain_places_the_tasks_whose_annotation_dask_dropped(plain, on_gpu):
    async with cluster(plugin=dh.HybridScheduler(plain=plain)) as c:
        assert await c.client.compute(annotated()) == on_gpu


async def test_with_plain_gpu_hybrid_functions_still_use_the_cpu_workers():
    async with cluster(plugin=dh.HybridScheduler(plain="gpu")) as c:
        pools = await c.client.gather(c.client.map(dh.hybrid(pool_of), range(20)))
        assert set(pools) == {"cpu", "gpu"}


@pytest.mark.parametrize("managing", [True, False], ids=["Dask's memory manager", "none"])
async def test_retiring_a_gpu_worker_moves_the_user_s_device_data_only_to_another(cupy, managing):
    settings = {"distributed.scheduler.active-memory-manager.start": managing}
    async with cluster(cpus=2, gpus=2, emulate=False, config=settings) as c:
        first, second = (worker.address for worker in c.gpus)
        ballast = await c.client.scatter(np.ones(2**20), workers=second)  # Dask prefers the empty
        own = c.client.submit(upload, workers=first, allow_other_workers=True)
        await wait(own)
        assert first in await c.scheduler.retire_workers([first])
        assert [w.address for w in c.scheduler.tasks[own.key].who_has] == [second]
        assert not await c.scheduler.retire_workers([second])
        assert (await own).tolist() == [1, 1] and ballast.status == "finished"
