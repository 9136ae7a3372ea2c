"""The device's budget, and how residence shows in Dask's own figures."""

import gc
import threading

import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_hybrid as dh
from tests.clusters import cluster, until
from tests.devices.gpus import gpu_in, memory_limit

MIB = 2**20
CHUNK = 2**16
plus = dh.hybrid(lambda x, k: x + k).on("gpu")
first = dh.hybrid(lambda x, k: float(x[0]) + k).on("gpu")


def chunks(n):
    return [np.full(CHUNK // 8, float(i)) for i in range(n)]


@pytest.fixture
def gpu_cluster(emulate):
    def make(limit=f"{32 * CHUNK} B", cpus=0, config=(), **options):
        settings = {"hybrid.gpu.memory-limit": limit, **dict(config)}
        return cluster(cpus=cpus, emulate=emulate, config=settings, **options)

    return make


def uploads(c):
    """The chunks since the last call."""
    return gpu_in(c.gpus[0]).link.totals.pop("upload_bytes", 0) // CHUNK


async def overfill(c, budget):
    """The futures of 60 results, of which the device must keep half of `budget` to all of it."""
    inputs, kept = chunks(60), c.gpus[0].data.device_only
    await wait(results := c.client.map(plus, inputs[:50], k=1))
    assert len(kept) <= budget
    # Calls that overlap reserve room together, so what a burst leaves depends on timing.
    for chunk in inputs[50:]:
        results += c.client.map(plus, [chunk], k=1)
        await wait(results[-1])
    assert budget / 2 <= len(kept) <= budget
    return results


@pytest.mark.parametrize("budget", [20, 0])
async def test_results_beyond_the_budget_are_evicted_and_stay_right(gpu_cluster, budget):
    async with gpu_cluster(budget and f"{budget * CHUNK} B") as c:
        results = await overfill(c, budget)
        assert [x[0] for x in await c.client.gather(results)] == list(range(1, 61))


async def test_a_share_is_of_what_the_device_has_free(cupy):
    async with cluster(cpus=0, emulate=False, config={"hybrid.gpu.memory-limit": "50%"}) as c:
        with memory_limit(cupy, 40 * CHUNK):
            results = await overfill(c, 20)
        assert [x[0] for x in await c.client.gather(results)] == list(range(1, 61))


async def test_the_pool_holds_little_more_than_the_budget(cupy):
    pool, twice = cupy.get_default_memory_pool(), dh.hybrid(lambda x: x * 2).on("gpu")
    gc.collect()
    pool.free_all_blocks()
    before = pool.total_bytes()
    async with cluster(cpus=0, emulate=False, config={"hybrid.gpu.memory-limit": "6 MiB"}) as c:
        x = da.ones((16 * 256, 512), chunks=(256, 512))  # of 1 MiB each
        x = c.client.persist(x.map_blocks(twice, meta=x._meta))
        for depth in 1, 2, 3:  # blocks of other sizes each time
            halos = x.map_overlap(twice, depth={0: depth}, boundary="reflect", meta=x._meta)
            assert await c.client.compute(halos.sum()) == 4 * x.size
            assert pool.total_bytes() - before <= 9 * MIB


async def test_pinned_memory_stays_within_an_eighth_of_the_workers_limit(cupy):
    counters = pytest.importorskip("softgpu", reason="only softgpu counts pinned memory").counters
    gc.collect()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    before, held = counters()["pinned_bytes_held"], []
    config = {f"distributed.worker.memory.{name}": False for name in ("target", "terminate")}
    async with cluster(cpus=0, gpus=0, emulate=False, config=config) as c:
        await c.add("gpu", memory_limit=64 * MIB)
        for mib, count in (1, 7), (2, 3), (3, 2), (9, 1):
            inputs = [
                c.client.submit(np.ones, mib * MIB // 8 + 1, pure=False) for _ in range(count)
            ]
            await c.client.gather(c.client.map(plus, inputs, k=1))
            held.append(counters()["pinned_bytes_held"] - before)
    assert 0 < max(held) <= 8.01 * MIB  # and a few bytes from trying the device


MOVES = {
    "transpose": lambda x: x.T,
    "slice": lambda x: x[:, ::2],
    "thin slice": lambda x: x[::-7, 3:40:9],
    "rechunk": lambda x: x.rechunk((256, 32), method="tasks"),
    "reshape": lambda x: x[:, :64].reshape(-1),
    "halos": lambda x: da.overlap.overlap(x, {0: 2}, "reflect"),
}


@pytest.mark.parametrize("name", MOVES)
async def test_a_full_device_fails_no_move(cupy, name):
    values = np.arange(2.0**15).reshape(256, 128)
    expected = MOVES[name](da.from_array(values + 1, (128, -1))).compute(scheduler="sync")
    async with cluster(cpus=0, emulate=False) as c:
        x = da.from_array(values, (128, -1), name=False).map_blocks(plus, 1, dtype=float)
        await wait(x := c.client.persist(x))
        with memory_limit(cupy, 0):
            await wait(moved := c.client.persist(MOVES[name](x)))
            np.testing.assert_array_equal(await c.client.compute(moved), expected)


async def test_passes_over_data_larger_than_the_device_keep_a_part_of_it_there(gpu_cluster):
    async with gpu_cluster(f"{16 * CHUNK} B") as c:
        data = await c.client.scatter(chunks(24))
        for k in range(3):
            uploads(c)
            for i, chunk in enumerate(data):  # the order that is worst for evicting the oldest
                assert await c.client.submit(first, chunk, k) == i + k
        assert uploads(c) <= 12


async def test_new_data_takes_the_place_of_data_that_is_no_longer_read(gpu_cluster):
    async with gpu_cluster() as c:
        old, new = await c.client.scatter(chunks(40)), await c.client.scatter(chunks(52)[40:])
        for k, data in enumerate([old, new, new, new]):
            uploads(c)
            await wait(c.client.map(first, data, k=k))
        assert not uploads(c)


async def test_dask_counts_and_spills_a_result_only_once_it_is_on_the_host(gpu_cluster, emulate):
    async with gpu_cluster(gpus=0) as c:
        worker = await c.add("gpu", memory_limit=8 * CHUNK)
        results = c.client.map(plus, chunks(12), k=0)
        await wait(results)
        assert worker.state.nbytes == 12 * CHUNK
        assert worker.data.spilled_total.memory == (0 if emulate else 12 * CHUNK)
        assert not worker.data.fast and not worker.data.spilled_total.disk
        await c.client.gather(results)
        await until(lambda: not worker.data.device_only)
        in_memory = worker.state.nbytes - worker.data.spilled_total.memory
        assert in_memory == len(worker.data.fast) * CHUNK < 8 * CHUNK and worker.data.slow
        uploads(c)
        assert await c.client.gather(c.client.map(first, results, k=0)) == list(range(12))
        assert not uploads(c)


async def test_a_download_for_another_worker_does_not_run_on_the_event_loop(
    gpu_cluster, monkeypatch
):
    async with gpu_cluster(cpus=1) as c:
        link = gpu_in(c.gpus[0]).link
        threads, download = [], link.download

        def recorded(*args, **options):
            threads.append(threading.get_ident())
            return download(*args, **options)

        monkeypatch.setattr(link, "download", recorded)
        for worker in *c.cpus, *c.gpus:
            result = c.client.submit(plus, np.ones(2), 1, pure=False)
            assert await c.client.submit(np.sum, result, workers=worker.address) == 4
    assert threads and threading.get_ident() not in threads


running = {"now": 0, "most": 0}
meeting = threading.Condition()


def needing(chunks, i):
    import cupy

    scratch = cupy.zeros(chunks * CHUNK // 8)
    with meeting:
        running["now"] += 1
        running["most"] = max(running.values())
        meeting.notify_all()
        meeting.wait_for(lambda: running["most"] > 1 or not i, 10 if chunks == 1 else 0.05)
        running["now"] -= 1
    return scratch.size


@pytest.mark.parametrize(("size", "together"), [(1, 2), (19, 1)])
async def test_bodies_run_side_by_side_only_while_their_learned_peaks_fit(cupy, size, together):
    function = dh.hybrid(needing).on("gpu")
    running.update(now=0, most=0)
    config = {"hybrid.gpu.memory-limit": 32 * CHUNK}
    async with cluster(cpus=0, nthreads=2, emulate=False, config=config) as c:
        await c.client.submit(function, size, 0)
        await c.client.gather(c.client.map(function, [size] * 4, range(1, 5)))
    assert running["most"] == together


async def test_retiring_a_gpu_worker_moves_its_results_and_losing_one_recomputes_them(gpu_cluster):
    async with gpu_cluster(cpus=1, gpus=2) as c:
        results = c.client.map(plus, [np.zeros(4)] * 8, range(8))
        await wait(results)
        await c.gpus[0].close()
        await until(lambda: all(c.scheduler.tasks[f.key].state == "memory" for f in results))
        assert await c.scheduler.retire_workers([c.gpus[1].address])
        assert [c.cpus[0].data[f.key].tolist() for f in results] == [[i] * 4 for i in range(8)]


async def test_an_input_that_holds_one_array_twice_keeps_its_values_through_a_spill(gpu_cluster):
    def state():
        x = np.ones(CHUNK)
        return {"x": x, "previous": x, "v": np.full(CHUNK, 7.0)}

    firsts = dh.hybrid(lambda state: [float(array[0]) for array in state.values()])
    async with gpu_cluster(config={"distributed.worker.memory.spill": 0.99}) as c:
        given = c.client.submit(state)
        assert await c.client.submit(firsts, given, pure=False) == [1, 1, 7]
        while c.gpus[0].data.fast:
            c.gpus[0].data.evict()
        assert await c.client.submit(firsts, given, pure=False) == [1, 1, 7]
