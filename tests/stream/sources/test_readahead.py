import io
import threading

import dask.bag as db
import dask.config
import dask.dataframe as dd
import fsspec
import pandas as pd
import pytest

import dask_hybrid as dh
from dask_hybrid.stream.sources.source import reads_by_piece
from tests.clusters import cluster
from tests.optimizer.steps import called
from tests.servers import until, web_store
from tests.stream.pipelines import flat


@pytest.fixture
def store():
    with web_store() as store:
        yield store


def read(url):
    with fsspec.open(url) as file:
        return int(file.read())


def urls_in(store, count):
    return [f"ssdcache::{store.put(f'{i}.txt', str(i).encode())}" for i in range(count)]


def fetched(store):
    return [int(name.split(".")[0]) for method, name, _ in store.requests if method == "GET"]


def test_a_ranks_files_are_copied_ahead_of_the_steps_and_once(store):
    def patient(url):
        until(lambda: len(fetched(store)) >= 20)
        return read(url)

    bag = db.from_sequence(urls_in(store, 40), 2).map(patient)
    seen = flat(dh.stream(bag, 2, shuffle=True, rank=1, world_size=2))
    assert sorted(fetched(store)) == sorted(seen)


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize(("prefix", "cached"), [("ssdcache::", []), ("", [1])])
def test_what_only_reads_through_ssdcache_is_not_cached_a_second_time(store, prefix, cached):
    slow_read = dh.step(lambda url: called("read", 1) or read(url))
    urls = [prefix + url.removeprefix("ssdcache::") for url in urls_in(store, 8)]
    loader = dh.stream(db.from_sequence(urls, 8).map(slow_read), cache="auto")
    assert loader.state_dict()["plan"]["cached"] == cached


def test_files_are_copied_in_the_epochs_order(store):
    with dask.config.set({"hybrid.cache.connections": 1}):
        bag = db.from_sequence(urls_in(store, 30), 1)
        batches = iter(dh.stream(bag, 1, shuffle=True))
        order = [next(batches)[0]]
        until(lambda: len(fetched(store)) == 30)
    order = [int(url.rpartition("/")[2][:-4]) for url in [*order, *flat(batches)]]
    assert max(abs(order.index(n) - turn) for turn, n in enumerate(fetched(store))) <= 4


async def test_on_a_cluster_a_worker_copies(store):
    def patient(url):
        copies = fsspec.filesystem("ssdcache", target_protocol="http")
        until(lambda: copies.is_cached(f"{url.rpartition('/')[0][10:]}/19.txt"))
        return int(copies.cat_file(url[10:]))

    with dask.config.set(scheduler=None):
        async with cluster(cpus=1, gpus=0, plugin=False):
            loader = dh.stream(db.from_sequence(urls_in(store, 20), 1).map(patient), 20)
            assert [batch.tolist() async for batch in loader] == [list(range(20))]


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["threads", "processes"])
@pytest.mark.parametrize("optimize", [True, False])
def test_each_epoch_reads_the_files_as_they_were_when_it_began(store, scheduler, optimize):
    bag = db.from_sequence(urls_in(store, 30), 5).map(dh.step(read, cache=optimize))
    with (
        dask.config.set(scheduler=scheduler),
        dh.stream(bag, 5, shuffle=True, optimize=optimize) as loader,
    ):
        expected = list(range(30))
        for changed in (range(0), range(30), range(0), range(17, 18)):
            for number in changed:
                expected[number] += 100
                store.put(f"{number}.txt", str(expected[number]).encode())
            assert sorted(flat(loader)) == sorted(expected)


def test_a_task_has_its_files_checked_together(store):
    def checked():
        return {name for method, name, _ in store.requests if method == "HEAD"}

    def patient(url):
        value = read(url)
        until(lambda: loader.epoch == 0 or len(checked()) == 20)
        return value

    loader = dh.stream(db.from_sequence(urls_in(store, 20), 20).map(patient), 20)
    assert flat(loader) == list(range(20))
    store.requests.clear()
    assert flat(loader) == list(range(20))
    assert not fetched(store)


def test_files_are_found_in_elements_arguments_and_dasks_readers(store):
    urls = urls_in(store, 2)
    plain = [url.removeprefix("ssdcache::") for url in urls]
    pd.DataFrame({"a": [1]}).to_parquet(table := io.BytesIO())
    tables = [store.put(f"{i}.parquet", table.getvalue()) for i in range(2)]
    fs = fsspec.filesystem("ssdcache", target_protocol="http")
    for source, expected in (
        (db.from_sequence([{"url": url, "label": "a/b"} for url in urls], 1), plain),
        (db.from_sequence(plain, 1).map(fs.cat_file), plain),
        (db.from_sequence(plain, 1).map(lambda url: fs.cat_file(url)), plain),
        (db.from_sequence(plain, 1).map(threading.Event().is_set), []),
        (db.read_text(urls), plain),
        (dd.read_csv(urls, header=None), plain),
        (dd.read_parquet([f"ssdcache::{url}" for url in tables]), tables),
    ):
        (pipeline,) = dh.stream(source)._pipelines
        found = reads_by_piece(pipeline.pieces(pipeline.layout, 0), [1, 0])
        paths = [read.path.removeprefix("ssdcache::") for _, reads in found for read in reads]
        assert paths == expected[::-1]
