"""The scheduler drives the file cache."""

import asyncio
from collections import Counter

import dask
import fsspec
import pytest
from distributed import Event, Nanny, Status, get_worker, wait

import dask_hybrid as dh
from dask_hybrid.scheduler import prefetch
from dask_hybrid.scheduler.prefetch import AGENT
from dask_hybrid.scheduler.workers import run_on
from tests.clusters import LOCAL, cluster, until
from tests.scheduler.tasks import settled
from tests.servers import web_store


@pytest.fixture
def store():
    with web_store() as store:
        yield store


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a node's answer could otherwise be given up."""
    monkeypatch.setattr(prefetch, "ANSWER_WITHIN", 60)


def put(store, count):
    return [f"ssdcache::{store.put(f'{i:03}', bytes([i]) * 1000)}" for i in range(count)]


def read(url, event=None):
    if event:
        Event(event).wait()
    with fsspec.open(url) as file:
        return file.read()[0], get_worker().address


def contents(url):
    with fsspec.open(url) as file:
        return file.read()


def fetched(store):
    return Counter(name for method, name, _ in store.requests if method == "GET")


@pytest.mark.parametrize("function", [read, dh.hybrid(read)], ids=["plain", "hybrid"])
async def test_files_are_copied_before_their_tasks_run_and_only_once(store, function):
    async with cluster(1, 1) as c:
        futures = c.client.map(function, put(store, 12), event="go")
        await until(lambda: len(fetched(store)) == 12)
        await Event("go").set()
        assert [byte for byte, _ in await c.client.gather(futures)] == list(range(12))
        await until(
            lambda: (
                [p["files_done"] for p in c.plugin.manager.prefetcher.progress().values()] == [12]
            )
        )
    assert store.sent == 12_000


async def test_a_node_copies_only_a_window_ahead_in_the_order_of_execution(store, monkeypatch):
    monkeypatch.setattr(prefetch, "AHEAD", 0)
    async with cluster(1, 0) as c:
        futures = c.client.map(read, put(store, 30), event="go")
        await until(lambda: len(fetched(store)) >= prefetch.AHEAD_A_SLOT)
        first = sorted(futures, key=lambda future: c.scheduler.tasks[future.key].priority)
        assert set(fetched(store)) == {
            f"{futures.index(f):03}" for f in first[: prefetch.AHEAD_A_SLOT]
        }
        c.plugin.validate()
        await Event("go").set()
        await wait(futures)


async def test_a_missing_file_fails_its_own_task_and_no_other(store):
    async with cluster(1, 0) as c:
        *good, bad = c.client.map(read, [*put(store, 3), f"ssdcache::{store.url}/absent"])
        assert len(await c.client.gather(good)) == 3
        with pytest.raises(FileNotFoundError):
            await bad


@pytest.mark.parametrize("ending", ["cancel", "unregister"])
async def test_readers_that_wait_for_a_node_are_not_left_behind(store, ending, monkeypatch):
    monkeypatch.setattr(prefetch, "AHEAD", 0)
    async with cluster(1, 0) as c:
        futures = c.client.map(read, put(store, 20), event="go")
        await until(lambda: fetched(store))
        manager = c.plugin.manager
        if ending == "cancel":
            await c.client.cancel(futures)
        else:
            await c.client.unregister_scheduler_plugin("hybrid")
        await until(lambda: not manager.prefetcher.readers and not c.cpus[0].plugins[AGENT].orders)
        await Event("go").set()
        if ending == "unregister":
            assert len(await c.client.gather(futures)) == 20


@pytest.mark.parametrize("fate", ["pauses", "closes", "stalls"])
async def test_a_cancelled_job_vouches_for_no_file_whatever_its_worker_does(
    store, fate, monkeypatch
):
    async def run_late(*args):
        await asyncio.sleep(0.05)
        return await run_on(*args)

    async with cluster(1, 0) as c:
        (worker,), urls = c.cpus, put(store, 5)
        futures = c.client.map(read, urls, event="go")
        await until(lambda: len(fetched(store)) == 5)
        orders = worker.plugins[AGENT].orders
        await until(lambda: sum(h.progress().done for hs in orders.values() for h in hs) == 5)
        if fate == "pauses":
            worker.status = Status.paused
        elif fate == "closes":
            await worker.close(executor_wait=False)
        else:
            monkeypatch.setattr(prefetch, "ANSWER_WITHIN", 0)
            monkeypatch.setattr(prefetch, "run_on", run_late)
        await until(lambda: fate == "stalls" or not c.plugin.manager.policy.state.workers)
        await c.client.cancel(futures)
        await until(lambda: not orders)
        store.put("004", b"changed")
        found = await asyncio.to_thread(contents, urls[4])
        await Event("go", c.client).set()
        assert found == b"changed"


async def test_an_order_that_arrives_after_its_own_end_vouches_for_no_file(
    store, monkeypatch, no_recalls
):
    sent, ended, arrived = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def overtaken(scheduler, address, function, orders, *more):
        if orders:
            sent.set()
            await ended.wait()
        progress = await run_on(scheduler, address, function, orders, *more)
        (arrived if orders else ended).set()
        return progress

    monkeypatch.setattr(prefetch, "ANSWER_WITHIN", 0)
    monkeypatch.setattr(prefetch, "run_on", overtaken)
    async with cluster(1, 0) as c, asyncio.timeout(60):
        futures = c.client.map(read, put(store, 3), event="go")
        await sent.wait()
        await c.client.cancel(futures)
        await arrived.wait()
        await Event("go").set()
        assert not c.cpus[0].plugins[AGENT].orders


async def test_the_file_of_a_task_that_is_taken_back_is_counted_once(store):
    async with cluster(1, 0) as c:
        (url,), (worker,), prefetcher = put(store, 1), c.cpus, c.plugin.manager.prefetcher
        future = c.client.submit(read, url, event="go")
        await settled(c, [future], processing=1)
        c.scheduler.transitions({future.key: "released"}, "test")
        await settled(c, [future], processing=1)
        await Event("go").set()
        await future
        await until(lambda: not (worker.plugins[AGENT].orders or prefetcher._calls))
        (copies,) = (await dh.status(c.client)).to_dict()["copies"].values()
        assert (copies["files_done"], copies["files"]) == (1, 1)


@pytest.mark.slow
async def test_a_second_pass_goes_to_the_nodes_that_hold_the_files(
    store, tmp_path, monkeypatch, no_recalls
):
    # Were a fetch cheap, a loaded machine's jitter would decide who takes the last tasks.
    monkeypatch.setattr(prefetch, "FETCH", 60)
    async with cluster(0, 0) as c:
        nodes = []
        for name in "ab":
            settings = {"hybrid": {"cache": {"directory": str(tmp_path / name)}}}
            nodes.append(Nanny(c.scheduler.address, nthreads=1, config=settings, **LOCAL))
        await asyncio.gather(*map(c.stack.enter_async_context, nodes))
        await until(lambda: len(c.plugin.manager.policy.state.workers) == 2)
        urls = put(store, 20)
        first = await c.client.gather(c.client.compute([dask.delayed(read)(u) for u in urls]))
        again = await c.client.gather(c.client.compute([dask.delayed(read)(u) for u in urls[::-1]]))
        assert store.sent == 20_000
    assert len({worker for _, worker in first}) == 2
    assert again[::-1] == first
