import sys
import weakref

import dask.bag as db
import numpy as np
import pytest
from distributed import wait

import dask_hybrid as dh
from dask_hybrid.devices.errors import is_out_of_memory
from dask_hybrid.devices.libraries import CuPy
from simulation.standins import cupy_standin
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
        (curves,) = c.plugin.manager.policy.state.durations.curves.values()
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
    assert alive == [False, False]  # before the second attempt, and after it


def hoard(x):
    hoard.array = weakref.ref(x)
    raise MemoryError(RMM)


async def test_a_user_s_except_does_not_swallow_the_move(cupy):
    def careful(n):
        try:
            return large(n)
        except Exception:
            return "swallowed"

    async with cluster(cpus=1, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            results = await c.client.gather(c.client.map(careful, [LARGE + i for i in range(3)]))
    assert results == [("cpu", "cpu", LARGE + i) for i in range(3)]


@pytest.mark.parametrize("wrap", [dh.hybrid, lambda plain: plain], ids=["hybrid", "plain"])
async def test_what_is_resident_is_evicted_for_a_second_attempt_on_the_gpu(cupy, wrap):
    def scratch():
        return sys.modules["cupy"].zeros(LIMIT // 10).size, dh.device()

    async with cluster(cpus=0, emulate=False) as c:
        with memory_limit(cupy, LIMIT):
            kept = c.client.map(dh.hybrid(lambda x, i: x + i), [np.zeros(2**13)] * 12, range(12))
            await wait(kept)
            assert c.gpus[0].data.device_only
            assert await c.client.submit(wrap(scratch)) == (LIMIT // 10, "cuda")
        assert [chunk[0] for chunk in await c.client.gather(kept)] == list(range(12))
