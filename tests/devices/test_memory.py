"""The device's budget, and how residence shows in Dask's own figures."""

import asyncio
import sqlite3
import sys
import threading
from functools import partial

import dask.array as da
import numpy as np
import pytest
from distributed import wait, worker_client

import dask_hybrid as dh
from simulation.standins import cupy_standin
from tests.clusters import cluster, until

CHUNK = 2**16
plus = dh.hybrid(lambda x, k: x + k).on("gpu")
first = dh.hybrid(lambda x, k: float(x[0]) + k).on("gpu")


def chunks(n):
    return [np.full(CHUNK // 8, float(i)) for i in range(n)]


def gpu_cluster(limit=None, cpus=0, config=(), **options):
    settings = {**({} if limit is None else {"hybrid.gpu.memory-limit": limit}), **dict(config)}
    return cluster(cpus=cpus, emulate=False, config=settings, **options)


@pytest.fixture
def gpu():
    with cupy_standin.installed(capacity=40 * CHUNK) as gpu:
        yield gpu


@pytest.mark.parametrize("limit", [None, "50%", f"{20 * CHUNK} B", 0])
async def test_results_beyond_the_budget_are_evicted_and_stay_right(gpu, limit):
    async with gpu_cluster(limit) as c:
        results = c.client.map(plus, chunks(60), k=1)
        await wait(results)
        budget = {None: 32, 0: 0}.get(limit, 20)
        assert budget / 2 <= len(c.gpus[0].data.device_only) <= budget
        # With no budget, one call still runs while earlier results are being downloaded.
        assert gpu.peak <= (budget + 1 if budget else 10) * CHUNK
        assert [x[0] for x in await c.client.gather(results)] == list(range(1, 61))


async def test_passes_over_data_larger_than_the_device_keep_a_part_of_it_there(gpu):
    async with gpu_cluster() as c:
        data = await c.client.scatter(chunks(48))
        for k in range(3):
            gpu.uploads.clear()
            for i, chunk in enumerate(data):  # the order that is worst for evicting the oldest
                assert await c.client.submit(first, chunk, k) == i + k
        assert len(gpu.uploads) <= 24


async def test_new_data_takes_the_place_of_data_that_is_no_longer_read(gpu):
    async with gpu_cluster() as c:
        old, new = await c.client.scatter(chunks(40)), await c.client.scatter(chunks(52)[40:])
        for k, data in enumerate([old, new, new, new]):
            gpu.uploads.clear()
            await wait(c.client.map(first, data, k=k))
        assert not gpu.uploads


async def test_dask_counts_and_spills_a_result_only_once_it_is_on_the_host(gpu):
    async with gpu_cluster(gpus=0) as c:
        worker = await c.add("gpu", memory_limit=8 * CHUNK)
        results = c.client.map(plus, chunks(12), k=0)
        await wait(results)
        assert worker.state.nbytes == 12 * CHUNK == worker.data.spilled_total.memory
        assert not worker.data.fast and not worker.data.spilled_total.disk
        await c.client.gather(results)
        await until(lambda: not worker.data.device_only)
        in_memory = worker.state.nbytes - worker.data.spilled_total.memory
        assert in_memory == len(worker.data.fast) * CHUNK < 8 * CHUNK and worker.data.slow
        gpu.uploads.clear()
        assert await c.client.gather(c.client.map(first, results, k=0)) == list(range(12))
        assert not gpu.uploads


async def test_a_download_for_another_worker_does_not_run_on_the_event_loop(gpu, monkeypatch):
    threads, download = [], gpu.download
    monkeypatch.setattr(
        gpu, "download", lambda *a: threads.append(threading.get_ident()) or download(*a)
    )
    async with gpu_cluster(cpus=1) as c:
        for worker in *c.cpus, *c.gpus:
            result = c.client.submit(plus, np.ones(2), 1, pure=False)
            assert await c.client.submit(np.sum, result, workers=worker.address) == 4
    assert threads and threading.get_ident() not in threads


running = {"now": 0, "most": 0}
meeting = threading.Condition()


def needing(chunks, i):
    scratch = sys.modules["cupy"].zeros(chunks * CHUNK // 8)
    with meeting:
        running["now"] += 1
        running["most"] = max(running.values())
        meeting.notify_all()
        meeting.wait_for(lambda: running["most"] > 1 or not i, 10 if chunks == 1 else 0.05)
        running["now"] -= 1
    return scratch.size


@pytest.mark.parametrize(("size", "together"), [(1, 2), (19, 1)])
async def test_bodies_run_side_by_side_only_while_their_learned_peaks_fit(gpu, size, together):
    function = dh.hybrid(needing).on("gpu")
    running.update(now=0, most=0)
    async with gpu_cluster(nthreads=2) as c:
        await c.client.submit(function, size, 0)
        await c.client.gather(c.client.map(function, [size] * 4, range(1, 5)))
    assert running["most"] == together


def asks_the_cluster():
    with worker_client() as client:
        return client.submit(first, np.ones(1), 1).result()


async def test_a_task_that_waits_for_others_gives_up_its_slots(gpu):
    async with gpu_cluster() as c:
        assert await c.client.submit(asks_the_cluster) == 2
        assert await c.client.submit(dh.hybrid(asks_the_cluster).on("gpu")) == 2


async def test_retiring_a_gpu_worker_moves_its_results_and_losing_one_recomputes_them(gpu):
    async with gpu_cluster(cpus=1, gpus=2) as c:
        results = c.client.map(
            dh.hybrid(lambda i: sys.modules["cupy"].full(4, i)).on("gpu"), range(8)
        )
        await wait(results)
        await c.gpus[0].close()
        await until(lambda: all(c.scheduler.tasks[f.key].state == "memory" for f in results))
        assert await c.scheduler.retire_workers([c.gpus[1].address])
        assert [c.cpus[0].data[f.key].tolist() for f in results] == [[i] * 4 for i in range(8)]


in_progress = []  # the names of the functions that are running
seen_together = set()


def attend(name, *inputs):
    with meeting:
        in_progress.append(name)
        seen_together.add(tuple(sorted(in_progress)))
        meeting.notify_all()
        meeting.wait_for(lambda: len(in_progress) > 1, 0.01)
        in_progress.remove(name)
    return np.ones(CHUNK // 8)


async def test_a_one_thread_worker_overlaps_reads_with_bodies_but_runs_one_of_each(gpu):
    read, body = partial(attend, "read"), partial(dh.hybrid(attend), "body")
    async with gpu_cluster() as c, asyncio.timeout(60):
        while ("body", "read") not in seen_together:
            x = da.random.random(8, chunks=1).map_blocks(read, meta=np.empty(0))
            await wait(c.client.persist(x.map_blocks(body, meta=x._meta)))
    assert seen_together <= {("read",), ("body",), ("body", "read")}


async def test_an_input_that_holds_one_array_twice_keeps_its_values_through_a_spill(gpu):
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


async def test_what_a_setup_loads_stays_on_the_thread_of_a_one_thread_worker(gpu):
    @dh.hybrid(setup=lambda device: sqlite3.connect(":memory:"))
    def query(database, chunk):
        return database.execute("select 1").fetchone()[0]

    async with gpu_cluster() as c:
        for _ in range(2):
            assert await c.client.gather(c.client.map(query, chunks(20), pure=False)) == [1] * 20
