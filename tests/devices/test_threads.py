"""A GPU worker overlaps tasks, and still runs users' code as a plain worker would."""

import asyncio
import sqlite3
import threading
import time
from functools import partial

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import get_worker, wait, worker_client

import dask_hybrid as dh
from dask_hybrid.devices import worker_plugin
from dask_hybrid.devices.current import Hints
from tests.clusters import cluster, until
from tests.devices.gpus import gpu_in

ENTERED, MAY_GO_ON = threading.Event(), threading.Event()


@pytest.fixture(autouse=True)
def overlapping(monkeypatch):
    monkeypatch.setattr(worker_plugin, "BRIEF", 0)  # these tasks do next to nothing
    ENTERED.clear(), MAY_GO_ON.clear()
    yield
    MAY_GO_ON.set()


def seeded_draw(seed):
    np.random.seed(seed)
    time.sleep(0.002)
    return float(np.random.rand())


async def test_tasks_that_seed_the_global_generator_get_their_own_numbers(emulate):
    bodies = [dh.hybrid(seeded_draw), seeded_draw, dh.hybrid(seeded_draw).on("cpu")] * 8
    async with cluster(cpus=0, emulate=emulate) as c:
        futures = [c.client.submit(body, seed) for seed, body in enumerate(bodies)]
        expected = [np.random.RandomState(seed).rand() for seed in range(len(bodies))]
        assert await c.client.gather(futures) == expected


def attend(*args):
    worker = get_worker()
    worker.seen.add((threading.get_ident(), worker.get_current_task() in worker.state.tasks))
    return np.ones(4)


class Store:
    shape, dtype, ndim = (32,), np.dtype(float), 1

    def __getitem__(self, index):
        return attend()[: len(range(32)[index[0]])] if index[0].stop else np.ones(0)


async def test_all_of_the_users_code_runs_on_the_one_thread_and_knows_its_task(emulate):
    body = dh.hybrid(lambda model, x: x + attend()[0], setup=attend)
    async with cluster(cpus=0, emulate=emulate) as c:
        (worker,) = c.gpus
        worker.seen = set()
        await c.client.submit(attend)
        x = da.from_array(Store(), 4, meta=np.empty(0))
        for function in attend, body, attend:
            x = x.map_blocks(function, meta=x._meta)
        await c.client.compute(x.sum())
        assert worker.executors["dask-hybrid"]._threads  # so tasks did overlap
    assert len(worker.seen) == 1 and worker.seen.pop()[1]


async def test_what_a_setup_loads_stays_on_the_thread_of_a_one_thread_worker(emulate):
    @dh.hybrid(setup=lambda device: sqlite3.connect(":memory:"))
    def query(database, chunk):
        return database.execute("select 1").fetchone()[0]

    async with cluster(cpus=0, emulate=emulate) as c:
        chunks = [np.full(4, i) for i in range(20)]
        assert await c.client.gather(c.client.map(query, chunks)) == [1] * 20


def hold_the_thread(x):
    ENTERED.set()
    assert MAY_GO_ON.wait(30)
    return x + 1


@pytest.fixture
def all_at_once(monkeypatch):
    """Pinned tasks go to their worker at once. With this they overlap there, as placed ones do."""
    monkeypatch.setattr(Hints, "read", lambda annotations: Hints(overlap=2))
    return {"resources": {"GPU": 0.1}}


@pytest.mark.parametrize("reader", ["dask", "xarray"])
async def test_reads_of_zarr_and_uploads_go_on_while_a_body_has_the_thread(
    emulate, reader, tmp_path, all_at_once
):
    values = np.arange(24.0).reshape(3, 8)
    xr.Dataset({"a": (("y", "x"), values)}).to_zarr(
        tmp_path, encoding={"a": {"chunks": (1, 8)}}, consolidated=False
    )
    x = da.from_zarr(zarr.open_group(tmp_path)["a"])
    if reader == "xarray":
        x = xr.open_zarr(tmp_path, consolidated=False).a.data
    async with cluster(cpus=0, emulate=emulate) as c:
        x = x.map_blocks(dh.hybrid(hold_the_thread), meta=x._meta)
        result, totals = c.client.compute(x, **all_at_once), gpu_in(c.gpus[0]).link.totals
        await until(lambda: ENTERED.is_set() and totals["upload_bytes"] == values.nbytes)
        MAY_GO_ON.set()
        np.testing.assert_array_equal(await result, values + 1)


async def test_a_worker_that_closes_leaves_no_task_waiting_for_its_thread(emulate, all_at_once):
    async with cluster(cpus=0, emulate=emulate) as c:
        (worker,), body = c.gpus, dh.hybrid(hold_the_thread)
        own, helpers = worker.executors["default"], worker.executors[worker_plugin.TOPIC]
        futures = c.client.map(body, [np.zeros(2), np.ones(2)], **all_at_once)
        await until(lambda: ENTERED.is_set() and own._work_queue.qsize())
        closing = asyncio.create_task(worker.close(timeout=5))
        await until(lambda: own._shutdown)
        MAY_GO_ON.set()
        await closing
        await until(lambda: not any(thread.is_alive() for thread in helpers._threads))
        del futures


async def test_brief_tasks_that_wait_for_the_thread_keep_no_upload_waiting(
    emulate, all_at_once, monkeypatch
):
    chunks = np.arange(16.0).reshape(2, 8)
    async with cluster(cpus=0, emulate=emulate) as c:
        monkeypatch.setattr(worker_plugin, "BRIEF", 60)
        await c.client.submit(abs, -1)
        body, totals = dh.hybrid(hold_the_thread), gpu_in(c.gpus[0]).link.totals
        futures = [c.client.submit(body, chunks[0], **all_at_once)]
        await until(ENTERED.is_set)
        futures += c.client.map(abs, range(2), priority=1, **all_at_once)
        futures += [c.client.submit(body, chunks[1], **all_at_once)]
        await until(lambda: totals["upload_bytes"] == chunks.nbytes)
        MAY_GO_ON.set()
        assert (await c.client.gather(futures))[1:3] == [0, 1]


async def test_a_running_body_shows_in_the_workers_call_stack(emulate):
    async with cluster(cpus=0, emulate=emulate) as c:
        future = c.client.submit(dh.hybrid(hold_the_thread), np.ones(1))
        await until(ENTERED.is_set)
        assert "hold_the_thread" in str(await c.client.call_stack(future))
        MAY_GO_ON.set()


def ask_the_cluster(depth):
    if not depth:
        return 0
    with worker_client() as client:
        return client.submit(dh.hybrid(ask_the_cluster).on("gpu"), depth - 1).result() + 1


@pytest.mark.parametrize("wrap", [dh.hybrid, partial])
async def test_tasks_that_wait_for_others_give_up_their_threads(emulate, wrap):
    async with cluster(cpus=0, emulate=emulate) as c, asyncio.timeout(60):
        assert await c.client.submit(wrap(ask_the_cluster), 9) == 9


async def test_a_function_that_has_the_thread_does_not_wait_for_memory_that_needs_it(
    emulate, all_at_once
):
    negate = dh.hybrid(np.negative).on("gpu")
    async with cluster(cpus=0, emulate=emulate, config={"hybrid.gpu.memory-limit": "1 kB"}) as c:
        first = c.client.submit(lambda x: negate(hold_the_thread(x)), np.ones(1000), **all_at_once)
        await until(ENTERED.is_set)
        second = c.client.submit(negate, np.ones(1000), **all_at_once)
        await until(lambda: gpu_in(c.gpus[0]).link.totals)  # so it has all of the budget
        MAY_GO_ON.set()
        await wait([first, second], timeout=30)
        assert [(await first)[0], (await second)[0]] == [-2, -1]
