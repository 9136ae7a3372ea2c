import weakref

import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from dask_hybrid.devices.libraries import is_out_of_memory
from dask_hybrid.devices.libraries.cupy import CuPy
from tests.clusters import cluster, pool_here
from tests.devices import cupy_standin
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
        (cupy_standin.OutOfMemoryError(8), True),
        (MemoryError(RMM), True),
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
    async with cluster(cpus=1, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            results = await c.client.gather(c.client.map(large, [LARGE + i for i in range(6)]))
        assert results == [("cpu", "cpu", LARGE + i) for i in range(6)]
        assert frees
        (curves,) = c.plugin.manager.policy.state.durations.models.values()
        assert [hardware.pool for hardware, curve in curves.items() if curve.tasks] == ["cpu"]


@pytest.mark.parametrize("plugin", [True, False])
async def test_with_no_cpu_worker_or_no_plugin_the_cpu_body_runs_in_place(cupy, plugin):
    async with cluster(cpus=0, plugin=plugin, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            assert await c.client.submit(large) == ("gpu", "cpu", LARGE)
            if plugin:
                models = c.plugin.manager.policy.state.durations.models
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


def exhaust(items):
    next(items)
    raise MemoryError(RMM)


async def test_a_half_read_iterator_is_not_given_to_the_cpu_body(cupy):
    function = dh.hybrid(cpu=list, gpu=exhaust, arrays=None)
    async with cluster(cpus=0, emulate=False) as c:
        with pytest.raises(MemoryError, match="cannot be read twice"):
            await c.client.submit(lambda: function(iter(range(3))))


async def test_the_failed_call_s_arrays_are_gone_when_the_pool_is_freed(cupy, monkeypatch):
    alive = []
    monkeypatch.setattr(CuPy, "free", lambda self: alive.append(hoard.array() is not None))
    async with cluster(cpus=0, emulate=False) as c:
        outer = dh.hybrid(lambda x: (dh.device(), dh.hybrid(cpu=len, gpu=hoard)(x)))
        assert await c.client.submit(outer, np.ones(3)) == ("cpu", 3)
    assert alive == [False]


def hoard(x):
    hoard.array = weakref.ref(x)
    raise MemoryError(RMM)


async def test_other_errors_are_the_user_s(cupy):
    async with cluster(cpus=0, emulate=False) as c:
        with pytest.raises(ZeroDivisionError):
            await c.client.submit(dh.hybrid(cpu=abs, gpu=lambda x: 1 / x), 0)
