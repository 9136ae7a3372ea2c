import sys
import weakref

import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from distributed import wait

import dask_hybrid as dh
from dask_hybrid.devices.errors import is_out_of_memory
from dask_hybrid.devices.libraries import CuPy
from tests.clusters import cluster, pool_here
from tests.devices.gpus import memory_limit

SMALL, LARGE, LIMIT = 10, 2**20, 2**21
RMM = "std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp"


@dh.hybrid
def total(x):
    return pool_here(), dh.device(), float(x.sum())


def large(n=LARGE):
    return total(np.ones(n))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(RMM), True),
        (RuntimeError(RMM), True),
        (RuntimeError("cudaErrorMemoryAllocation: out of memory"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("CUFFT_ALLOC_FAILED"), True),
        (Exception("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY"), True),
        (MemoryError("Unable to allocate 8 TiB for an array"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("the executor is out of memory"), False),
    ],
)
def test_only_the_device_running_out_counts(error, expected):
    wrapped = ValueError("step 3 failed")
    wrapped.__cause__ = error
    assert is_out_of_memory(error) is is_out_of_memory(wrapped) is expected


async def test_the_task_moves_to_a_cpu_worker_and_the_attempt_is_not_learned(cupy, monkeypatch):
    frees = []
    monkeypatch.setattr(CuPy, "free", lambda self: frees.append(self))
    where = dh.hybrid(lambda x: np.array([pool_here() == "cpu"]))
    x = da.ones(6 * LARGE, chunks=LARGE).map_blocks(where, chunks=(1,), meta=np.empty(0, bool))
    async with cluster(cpus=1, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            assert (await c.client.compute(x)).all()
        assert frees
        learned = c.plugin.manager.policy.state.durations.curves
        (curves,) = (curves for signature, curves in learned.items() if signature.functions)
        assert [hardware.pool for hardware, curve in curves.items() if curve.tasks] == ["cpu"]


@pytest.mark.parametrize("plugin", [True, False])
async def test_with_no_cpu_worker_or_no_plugin_the_cpu_body_runs_in_place(cupy, plugin):
    async with cluster(cpus=0, plugin=plugin, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            assert await c.client.submit(large) == ("gpu", "cpu", LARGE)
            if plugin:
                models = c.plugin.manager.policy.state.durations.curves
                assert not any(c.tasks for curves in models.values() for c in curves.values())
            assert await c.client.submit(large, SMALL) == ("gpu", "cuda", SMALL)


async def test_a_task_that_may_not_leave_falls_back_in_place_or_raises(cupy):
    async with cluster(cpus=1, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            assert await c.client.submit(large, resources={"GPU": 1}) == ("gpu", "cpu", LARGE)
            for function in total.on("gpu"), dh.hybrid(cpu=None, gpu=np.sum):
                with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                    await c.client.submit(lambda f: f(np.ones(LARGE)), function)


async def test_a_lazy_partition_is_read_whole_by_the_second_attempt(cupy):
    sizes = dh.hybrid(lambda partition: [(dh.device(), x.size) for x in partition])
    bag = db.from_sequence([SMALL, LARGE, SMALL], npartitions=1).map(np.ones).map_partitions(sizes)
    async with cluster(cpus=0, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            assert await c.client.compute(bag) == [("cpu", SMALL), ("cpu", LARGE), ("cpu", SMALL)]


async def test_the_failed_call_s_arrays_are_gone_when_the_pool_is_freed(cupy, monkeypatch):
    alive = []
    monkeypatch.setattr(CuPy, "free", lambda self: alive.append(hoard.array() is not None))
    async with cluster(cpus=0, emulate=False) as c:
        outer = dh.hybrid(lambda x: (dh.device(), dh.hybrid(cpu=len, gpu=hoard)(x)))
        assert await c.client.submit(outer, np.ones(3)) == ("cpu", 3)
    assert alive and not any(alive)


def hoard(x):
    hoard.array = weakref.ref(x)
    raise MemoryError(RMM)


async def test_a_task_that_has_had_side_effects_falls_back_in_place(cupy, tmp_path):
    def logged(n):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{n}\n")
        return large(n)

    sizes = [LARGE + i for i in range(3)]
    async with cluster(cpus=1, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            results = await c.client.gather(c.client.map(logged, sizes))
    assert ("gpu", "cpu") in {result[:2] for result in results}
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sizes


def scratch(log=None):
    if log:
        with log.open("a") as file:
            file.write("row\n")
    return sys.modules["cupy"].zeros(LIMIT // 10).size, dh.device()


@pytest.mark.parametrize("retries", [None, 0, 1], ids=["hybrid", "plain", "plain with a retry"])
async def test_what_is_resident_is_evicted_for_a_second_attempt(cupy, retries, tmp_path):
    async with cluster(cpus=0, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            kept = c.client.map(dh.hybrid(lambda x, i: x + i), [np.zeros(2**13)] * 12, range(12))
            await wait(kept)
            assert c.gpus[0].data.device_only
            if retries is None:
                assert await c.client.submit(dh.hybrid(scratch)) == (LIMIT // 10, "cuda")
            else:
                await wait(future := c.client.submit(scratch, tmp_path / "log", retries=retries))
                assert (tmp_path / "log").read_text() == "row\n" * (1 + retries)
                assert future.status == ("finished" if retries else "error")
                assert retries or "retries=1" in (await future.exception()).__notes__[0]
        assert [chunk[0] for chunk in await c.client.gather(kept)] == list(range(12))
