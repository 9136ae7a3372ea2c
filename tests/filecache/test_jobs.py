"""A Dask job has its files checked together, with no plugin and no call of the user's."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from dask._task_spec import Task
from dask.callbacks import Callback
from distributed import Client

from dask_hybrid.core.storage.store import stores_in_use
from tests.servers import until

COUNT = 12
WEB = []  # the server, for tasks, which all run in this process


@pytest.fixture(scope="module")
def cluster():
    options = {
        "dashboard_address": "127.0.0.1:0",
        "host": "127.0.0.1",
        "protocol": "tcp",
        "set_as_default": False,
    }
    with Client(n_workers=2, threads_per_worker=1, processes=False, **options) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    chosen = "threads" if request.param == "threads" else request.getfixturevalue("cluster")
    with dask.config.set(scheduler=chosen, num_workers=2):
        yield
        until(lambda: chosen == "threads" or not chosen.who_has())


def publish(web, tmp_path, values, **layout):
    zarr.create_array(tmp_path / "z", data=values, overwrite=True, **layout)
    files = filter(Path.is_file, tmp_path.glob("z/**/*"))
    web.objects = {str(path.relative_to(tmp_path)): path.read_bytes() for path in files}
    return f"ssdcache::{web.url}/z"


def vouchers():
    """How many copies have been checked ahead and are yet to be read."""
    return sum(len(store.vouchers.own) for store in stores_in_use())


@pytest.fixture(autouse=True)
def no_vouchers():
    for store in stores_in_use():
        store.vouchers.own.clear()


def read(url):
    with fsspec.open(url) as file:
        return file.read()


def test_every_run_of_a_job_reads_the_present_chunks(web, tmp_path, scheduler):
    array = da.from_zarr(publish(web, tmp_path, np.ones(COUNT), chunks=(1,)))
    for value in (1, 2, 0, 3):  # At 0, there are no chunks.
        publish(web, tmp_path, np.full(COUNT, float(value)), chunks=(1,))
        assert (array + value).sum().compute() == 2 * value * COUNT


@pytest.mark.parametrize("layout", ["chunks", "empty chunks", "shards", "merged tasks"])
def test_a_jobs_tasks_make_no_request_once_their_files_are_checked(web, tmp_path, layout):
    values = np.arange(COUNT) * (layout != "empty chunks") + (layout != "empty chunks")
    shards = (4,) if layout == "shards" else None
    total = da.from_zarr(publish(web, tmp_path, values, chunks=(1,), shards=shards)).sum()
    graph, key = dict(dask.optimize(total)[0].dask), total.__dask_keys__()[0]
    if layout == "merged tasks":
        tasks = [task for task in graph.values() if isinstance(task, Task)]
        graph = {key: node for key, node in graph.items() if not isinstance(node, Task)}
        graph[key] = Task.fuse(*tasks, key=key)
    asked = []

    def wait_for_checks(*_):
        if not asked:
            until(lambda: vouchers() == (3 if shards else COUNT))
            asked.append(len(web.requests))

    for _ in ("cold", "warm"):
        asked.clear()
        with Callback(pretask=wait_for_checks):
            assert dask.get(graph, key) == values.sum()
        assert [len(web.requests)] == asked
        until(lambda: not vouchers())


def test_a_check_vouches_for_one_open_and_ends_with_its_job(web, scheduler):
    urls = [f"ssdcache::{web.put(name, b'old')}" for name in "ab"]
    list(map(read, urls))
    web.requests.clear()
    WEB[:] = [web]
    assert dask.delayed(read_twice)(*urls).compute() == (b"old", 2, b"new")
    assert dask.delayed(read_unannounced)(web.put("b", b"new")).compute() == b"new"


def read_twice(url, never_opened):
    until(lambda: vouchers() == 2)
    (web,) = WEB
    web.put("a", b"new")
    return read(url), len(web.requests), read(url)


def read_unannounced(url):
    return read(f"ssdcache::{url}")


def wait_for_release(url):
    assert WEB[1].wait(60)


def test_a_job_is_not_given_the_older_check_of_one_that_is_still_running(web, scheduler):
    read(url := f"ssdcache::{web.put('a', b'old')}")
    WEB[:] = web, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(dask.delayed(wait_for_release)(url).compute)
        try:
            until(vouchers)
            web.put("a", b"new")
            web.route = lambda handler, name: time.sleep(0.05) or name  # The task comes first.
            assert dask.delayed(read)(url).compute() == b"new"
        finally:
            WEB[1].set()
        first.result()


def test_a_job_ends_for_all_workers_of_a_process_when_one_hears_of_it(web, cluster, monkeypatch):
    other, checker = sorted(cluster.cluster.workers.values(), key=lambda worker: worker.address)
    read(url := f"ssdcache::{web.put('a', b'old')}")
    WEB[:] = web, threading.Event()
    first = cluster.compute(dask.delayed(wait_for_release)(url), workers=[checker.address])
    try:
        until(vouchers)
        monkeypatch.setitem(checker.stream_handlers, "ssdcache", lambda **still_on_its_way: None)
        web.put("a", b"new")
        second = cluster.compute(dask.delayed(read)(url), workers=[other.address])
        assert second.result() == b"new"
    finally:
        WEB[1].set()
    first.result()


def fail(url):
    until(vouchers)
    raise ZeroDivisionError


def test_a_job_that_fails_leaves_no_voucher(web, scheduler):
    read(url := f"ssdcache::{web.put('a', b'old')}")
    with pytest.raises(ZeroDivisionError):
        dask.delayed(fail)(url).compute()
    assert dask.delayed(read_unannounced)(web.put("a", b"new")).compute() == b"new"


def test_a_job_that_is_cancelled_leaves_no_voucher(web, cluster):
    read(url := f"ssdcache::{web.put('a', b'old')}")
    WEB[:] = web, threading.Event()
    future = cluster.submit(wait_for_release, url)
    until(vouchers)
    future.cancel()
    until(lambda: not vouchers())
    WEB[1].set()
    assert cluster.submit(read_unannounced, web.put("a", b"new")).result() == b"new"


def rewrite(url, other):
    until(vouchers)
    WEB[0].put("a", b"new")
    return b""


@pytest.mark.parametrize("fused", [False, True])
def test_a_task_sees_what_an_earlier_task_wrote(web, fused):
    url, other = (f"ssdcache::{web.put(name, b'old')}" for name in "ab")
    read(url), read(other)
    WEB[:] = [web]
    first = Task("first", rewrite, url, other)
    second = Task("second", lambda _, url: read(url), first.ref(), url)
    graph = {"second": Task.fuse(first, second)} if fused else {"first": first, "second": second}
    assert dask.get(graph, "second") == b"new"


def test_a_write_ends_the_voucher_of_a_file_that_was_missing(tmp_path):
    def write_and_read(file):
        until(vouchers)
        file.fs.pipe_file(file.path, b"new")
        return file.fs.cat_file(file.path)

    job = dask.delayed(write_and_read)(fsspec.open(f"ssdcache::file://{tmp_path}/a"))
    assert job.compute(scheduler="sync") == b"new"


def test_a_url_that_this_node_has_never_read_is_left_to_its_task(web):
    known, unknown = (f"ssdcache::{web.put(name, b'data')}" for name in "ab")
    read(known)
    member = f"ssdcache::zip://member::{web.url}/b"
    dask.delayed(lambda *urls: until(vouchers))(member, unknown, known).compute(scheduler="sync")
    assert {name for _, name, _ in web.requests} == {"a"}


def test_a_job_fetches_only_the_start_of_a_large_file(web, noise):
    file = fsspec.open(f"ssdcache::{web.put('a', noise(8 << 20))}")
    job = dask.delayed(lambda file: until(lambda: file.fs.stats()["partial_files"]))(file)
    job.compute(scheduler="sync")
    assert file.fs.stats()["disk_bytes"] < 1 << 20 > web.sent
