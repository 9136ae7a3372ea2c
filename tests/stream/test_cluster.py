import asyncio
import os
import signal
from contextlib import aclosing

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, get_worker

import dask_hybrid as dh
from tests import servers
from tests.clusters import cluster, pool_here, until
from tests.stream.pipelines import collection, epoch, flat


@pytest.fixture(autouse=True)
def by_default(alone):
    with dask.config.set(scheduler=None):
        yield


async def collect(loader):
    return [batch async for batch in loader]


async def test_hybrid_steps_go_to_the_scheduler_and_the_others_to_the_cpu_pool():
    def plain(trail):
        return (*trail, pool_here())

    on_gpu = dh.hybrid(plain, arrays=None).on("gpu")
    async with cluster(cpus=1, gpus=1) as made:
        bag = db.from_sequence([()] * 12, 2).map(plain).map(on_gpu).map(on_gpu).map(plain)
        loader = dh.stream(bag, 12, collate=list)
        assert await collect(loader) == [[("cpu", "gpu", "gpu", "cpu")] * 12]
        assert loader.stats()["steps"]["plain #2"]["place"] == "hybrid"
        await until(lambda: not made.scheduler.tasks)


async def test_leaving_the_loop_frees_the_cluster():
    async with cluster(gpus=0, plugin=False) as made:
        x = da.ones((400, 10), chunks=(4, 10))
        async with aclosing(aiter(dh.stream(x - x.mean(), 4))) as batches:
            assert not (await anext(batches)).any()
            assert made.scheduler.tasks
        await until(lambda: not made.scheduler.tasks)
        await until(lambda: not any(worker.data for worker in made.cpus))


async def test_a_blocking_loop_on_the_clients_own_thread_is_refused():
    async with cluster(cpus=0, gpus=0, plugin=False):
        with pytest.raises(RuntimeError, match="async for"):
            iter(dh.stream(db.range(2, 1)))


async def test_it_waits_for_a_first_worker():
    async with cluster(cpus=0, gpus=0, plugin=False) as made:
        batches = asyncio.ensure_future(collect(dh.stream(db.range(4, 2).map(abs), 4)))
        await until(lambda: made.scheduler.tasks)
        await made.add("cpu")
        assert (await batches)[0].tolist() == [0, 1, 2, 3]


async def test_annotations_keep_the_steps_to_their_workers():
    async with cluster(cpus=0, gpus=0, plugin=False) as made:
        one, other = [await made.add("cpu", resources={name: 1}) for name in "AB"]
        with dask.annotate(resources={"A": 1}):
            bag = db.range(6, 6).map(lambda _: get_worker().address)
        assert set(*await collect(dh.stream(bag))) == {one.address}
        with dask.annotate(resources={"B": 1}):
            bag = bag.map(lambda first: (first, get_worker().address))
        assert await collect(dh.stream(bag, collate=set)) == [{(one.address, other.address)}]


async def test_large_steps_are_sent_once_and_run_on_every_worker():
    table = np.arange(100_000)
    # A worker that is still fetching the steps could have all its tasks stolen.
    settings = {"distributed.scheduler.work-stealing": False}
    async with cluster(gpus=0, plugin=False, config=settings) as made:
        bag = db.range(8, 8).map(lambda x: (table[x], get_worker().address))
        ((numbers, addresses),) = await collect(dh.stream(bag))
        assert numbers.tolist() == list(range(8))
        assert set(addresses) == {worker.address for worker in made.cpus}
        keys = {entry.key for entry in made.scheduler.transition_log}
        assert sum(key.startswith("stream_steps") for key in keys) == 1
        await until(lambda: not made.scheduler.tasks)


@pytest.fixture(scope="module")
def processes():
    options = {"dashboard_address": "127.0.0.1:0", "set_as_default": False}
    client = Client(n_workers=2, threads_per_worker=1, **options)
    yield client
    client.close(timeout=30)


@pytest.fixture
def client(processes):
    # Not dask.config.set(scheduler=client). A nanny pickles Dask's settings for each worker that
    # it starts, so with a client among them it could not replace a dead one.
    with processes.as_current():
        yield processes


def test_a_cluster_gives_the_batches_that_a_local_pool_does(client):
    def two_epochs(source):
        loader = dh.stream(source, 7, shuffle=True)
        return epoch(loader), epoch(loader)

    for source in (collection(kind, [9, 40, 3]) for kind in ("bag", "lazy", "array")):
        with dask.config.set(scheduler="sync"):
            expected = two_epochs(source)
        assert two_epochs(source) == expected
    # To its end: a task that is left running has the generators that the next test looks at.
    batches = list(dh.stream(da.ones((4, 10**5), chunks=(2, -1)), 2))
    assert [batch.flags.writeable for batch in batches] == [True, True]


def test_workers_with_one_thread_seed_the_global_generators_and_put_them_back(client):
    def states():
        return client.run(lambda: np.random.get_state()[1].tolist())

    bag, before = db.range(12, 4).map(lambda _: np.random.rand()), states()
    draws = flat(dh.stream(bag))
    assert flat(dh.stream(bag)) == draws
    assert (len(set(draws)), states()) == (12, before)


def test_persisted_and_shuffled_collections_stream(client):
    frame = dd.from_pandas(pd.DataFrame({"a": range(20)}), npartitions=3)
    for source in (da.arange(20, chunks=6), db.range(20, 3), frame.a):
        loader = dh.stream(client.persist(source), 8)
        assert (len(loader), flat(loader)) == (3, list(range(20)))
    pair = client.persist(da.arange(20, chunks=6)), client.persist(frame).a, db.range(20, 4)
    assert [column.tolist() for column in next(iter(dh.stream(pair)))] == [list(range(20))] * 3
    assert len(dh.stream(client.persist(frame).to_bag(), 8)) == 3
    loader = dh.stream(frame.shuffle("a", shuffle_method="p2p").a, 8)
    assert sorted(flat(loader)) == sorted(flat(loader)) == list(range(20))


def test_every_sample_arrives_once_when_a_worker_is_killed(client):
    bag = db.range(200, 50).map(lambda x: (x, os.getpid()))
    seen, earlier = [], set(client.cluster.scheduler.tasks)
    for numbers, pids in dh.stream(bag, 4, memory_limit="2 kB"):
        seen += numbers.tolist()
        if len(seen) == 20:
            os.kill(int(pids[0]), signal.SIGKILL)
    assert seen == list(range(200))
    # What earlier tests persisted stays until the garbage collector comes to it.
    servers.until(lambda: earlier.issuperset(list(client.cluster.scheduler.tasks)))
    client.wait_for_workers(2, timeout=60)


def test_closing_the_client_in_mid_epoch_is_an_error_not_a_hang(processes):
    with Client(processes.scheduler.address):
        batches = iter(dh.stream(db.range(10_000, 1000).map(abs), 1, memory_limit="2 kB"))
        next(batches)
    with pytest.raises(RuntimeError, match="client was closed"):
        list(batches)
