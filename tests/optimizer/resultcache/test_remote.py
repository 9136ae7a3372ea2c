"""What a step reads from HTTP and S3 servers on loopback."""

import functools
import pickle
import socket
import urllib.parse
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.array as da
import dask.bag as db
import fsspec
import numpy as np
import pytest
import zarr
from dask.base import collections_to_expr

import dask_hybrid as dh
from dask_hybrid.core.graph.files import reads_of
from dask_hybrid.optimizer.resultcache import filesystems, input_versions
from dask_hybrid.optimizer.resultcache.input_versions import Record
from tests.optimizer.resultcache.runs import (
    assert_never_stored,
    assert_notices,
    hits,
    run,
    unhashed,
    write,
)
from tests.optimizer.steps import called
from tests.servers import s3_store, web_store


@pytest.fixture
def web():
    with web_store() as store:
        yield store


@pytest.fixture(scope="module")
def s3():
    with s3_store() as options:
        filesystem = fsspec.filesystem("s3", **options)
        filesystem.mkdir("watched")
        yield filesystem


def read(url, **options):
    with fsspec.open(url, **options) as file:
        return file.read()


def fetch(url):
    with urllib.request.urlopen(url) as reply:
        return reply.read()


def fetch_by_requests(url):
    import requests

    return requests.get(url).content


WEB_READS = {
    "fsspec": read,
    "ssdcache": lambda url: read(f"ssdcache::{url}"),
    "cat": lambda url: fsspec.filesystem("http").cat([url])[url],
}


@pytest.mark.parametrize("reader", WEB_READS.values(), ids=WEB_READS)
def test_a_rewritten_web_file_with_a_derived_name_is_read_again(web, reader):
    step, image = lambda url: reader(url.replace("image", "mask")), f"{web.url}/image"
    for body in (b"old", b"new"):
        web.put("mask", body)
        assert [run(step, image) for _ in range(2)] == [(body, False), (body, True)]


def test_a_missing_web_file_that_appears_is_noticed(web):
    exists = lambda url: fsspec.filesystem("http").cat([f"{url}/a"], on_error="omit")  # noqa: E731
    assert_notices(lambda: web.put("a", b"one"), exists, web.url)


def test_a_filesystem_that_is_made_during_a_miss_is_like_any_other():
    def own_methods():
        filesystem = fsspec.filesystem("http", skip_instance_cache=True)
        return sorted(vars(filesystem)), vars(filesystem)["cat"].__code__.co_name

    assert run(own_methods)[0] == own_methods()


@pytest.mark.parametrize("inputs", [None, __file__], ids=["undeclared", "declared"])
def test_another_thread_sends_no_request_for_the_cache(web, inputs, caplog):
    url, http = web.put("a", b"one"), fsspec.filesystem("http")

    def other_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: (http.cat_file, http.cat_file(url))).result()

    outside = unhashed(other_thread=other_thread, expected=(http.cat_file, b"one"))
    step = lambda: outside.other_thread() == outside.expected  # noqa: E731
    assert [run(step, inputs=inputs) for _ in "12"] == [(True, False), (True, bool(inputs))]
    assert len(web.requests) == (1 if inputs else 2)
    assert ("another thread used fsspec" in caplog.text) != bool(inputs)


def test_a_filesystems_method_that_a_step_gives_to_a_pool_is_recorded(web):
    def load(url):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(fsspec.filesystem("http").cat_file, url).result()

    assert_notices(lambda: web.put("a", b"two"), load, web.put("a", b"one"))


def test_a_url_that_is_only_named_is_not_contacted(web):
    home = web.put("a", b"one")
    assert [hits(lambda url: len(home + url), web.put("b", b"one")) for _ in "12"] == [False, True]
    assert not web.requests


def test_a_file_without_a_version_is_not_stored(web, caplog):
    web.etags = False
    assert_never_stored(caplog, "no ETag", read, web.put("a", b"one") + "?signature=hush")
    assert "hush" not in caplog.text


def fetch_by_socket(url):
    parts = urllib.parse.urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port)) as connection:
        connection.sendall(f"GET {parts.path} HTTP/1.0\r\n\r\n".encode())
        with connection.makefile("rb") as reply:
            return reply.read().rpartition(b"\n")[2]


@pytest.mark.parametrize("client", [fetch, fetch_by_requests, fetch_by_socket])
def test_a_step_that_uses_a_socket_is_never_stored(web, client, caplog):
    assert_never_stored(caplog, "uses a socket", client, web.put("a", b"one"), inputs=[])
    assert len(web.requests) == 2


def test_a_connection_that_is_kept_counts_for_every_later_call(web, caplog):
    port = urllib.parse.urlsplit(web.url).port
    connect = functools.cache(lambda: socket.create_connection(("127.0.0.1", port)))
    assert_never_stored(caplog, "uses a socket", lambda: connect().fileno())
    connect().close()


def test_a_cache_that_never_checks_is_refused(web, caplog):
    assert_never_stored(caplog, "use ssdcache::", read, "simplecache::" + web.put("a", b"one"))


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_a_signed_url_is_not_stored_and_a_new_process_still_hits(web, hybrid_directory):
    url = web.put("a", b"one") + "?signature=hush"
    run(read, url)
    filesystems.known.clear()
    assert hits(read, url)
    assert b"hush" not in stored_bytes(hybrid_directory)


@pytest.mark.parametrize("prefix", ["", "ssdcache::"])
def test_zarr_over_http_hits_until_a_chunk_changes(web, prefix, calls):
    array = zarr.create_array("a.zarr", shape=(4,), chunks=(2,), dtype=int)
    same = dh.step(lambda x: called("same") or x, cache=True)

    def publish_and_run():
        for file in filter(Path.is_file, Path("a.zarr").rglob("*")):
            web.put(str(file), file.read_bytes())
        calls.clear()
        x = da.from_zarr(f"{prefix}{web.url}/a.zarr").map_blocks(same, meta=np.empty(0, int))
        return dh.optimize(x)[0].compute().tolist(), calls["same"]

    array[:2] = 1
    assert [publish_and_run() for _ in range(2)] == [([1, 1, 0, 0], 2), ([1, 1, 0, 0], 0)]
    array[3] = 2  # a chunk that was missing
    assert publish_and_run() == ([1, 1, 0, 2], 1)
    array[0] = 3
    assert publish_and_run() == ([3, 1, 0, 2], 1)


def test_the_scheduler_can_prefetch_for_a_cached_step_unless_it_will_hit(web):
    urls = [f"ssdcache::{web.put(name, b'one')}" for name in "ab"]
    bag = db.from_sequence(urls, npartitions=2).map(dh.step(read, cache=True))

    def prefetched():
        tasks = dict(collections_to_expr(dh.optimize(bag)).optimize().__dask_graph__())
        return sorted(each.path for task in tasks.values() for each in reads_of(task, tasks.get))

    assert prefetched() == urls
    dh.optimize(bag)[0].compute()
    assert prefetched() == []


def cached(s3):
    return fsspec.filesystem("ssdcache", fs=s3)


def read_local_copy(filesystem, path):
    with filesystem.local_path(path) as local:
        return Path(local).read_bytes()


def read_by_open_local(options, path):
    return Path(fsspec.open_local(f"ssdcache::s3://{path}", s3=options)).read_bytes()


S3_READS = {
    "options": lambda fs: lambda path: read(f"s3://{path}", **fs.storage_options),
    "ssdcache": lambda fs: lambda path: read(f"ssdcache::s3://{path}", s3=fs.storage_options),
    "cat": lambda fs: lambda path: fs.cat(path),
    "glob": lambda fs: lambda path: fs.cat(f"{path}*"),
    "listing": lambda fs: lambda path: fs.ls(path.rpartition("/")[0]),
    "size": lambda fs: lambda path: fs.size(path),
    "sizes": lambda fs: lambda path: fs.sizes([path]),
    "any character": lambda fs: lambda path: fs.cat(f"{path[:-1]}?"),
    "range": lambda fs: lambda path: fs.cat(f"{path[:-1]}[a-c]"),
    "local path": lambda fs: partial(read_local_copy, cached(fs)),
    "open_local": lambda fs: partial(read_by_open_local, fs.storage_options),
    "bound open": lambda fs: lambda path, open_with=fs.open: open_with(path).read(),
}


def put_unseen(s3, key, body):
    """As another program would, so that the filesystem's own listing does not know."""
    s3.call_s3("put_object", Bucket="watched", Key=key, Body=body)


@pytest.mark.parametrize("reader", S3_READS.values(), ids=S3_READS)
def test_a_rewritten_s3_object_with_a_derived_name_is_noticed(s3, reader):
    s3.pipe("watched/d/a", b"old")
    s3.ls("watched/d")
    step = partial(lambda read, name: read(name.lower()), reader(s3))
    assert_notices(partial(put_unseen, s3, "d/a", b"longer"), step, "WATCHED/D/A")
    assert run(step, "WATCHED/D/A")[0] == step("WATCHED/D/A")


S3_LISTINGS = {
    "walk": lambda fs, top: list(fs.walk(top)),
    "glob": lambda fs, top: fs.expand_path(f"{top}/*/*"),
    "matching folders": lambda fs, top: fs.expand_path(f"{top}/d*", True),
    "brackets": lambda fs, top: fs.find(f"{top}/d[1]"),
}


@pytest.mark.parametrize("wrap", [lambda fs: fs, cached], ids=["plain", "ssdcache"])
@pytest.mark.parametrize("names", S3_LISTINGS.values(), ids=S3_LISTINGS)
def test_a_new_s3_object_is_noticed_however_its_folder_was_listed(s3, wrap, names):
    top = f"watched/{uuid.uuid4().hex}"
    s3.pipe_file(f"{top}/d[1]/a", b"old")
    step = partial(names, wrap(s3), top)
    assert_notices(lambda: wrap(s3).pipe_file(f"{top}/d[1]/b", b"new"), step)
    assert run(step)[0] == step()


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("writes a file", lambda fs: fs.copy("watched/source", "watched/target")),
        ("writes a file", lambda fs: cached(fs).touch("watched/target")),
        ("uses S3FileSystem.metadata", lambda fs: fs.metadata("watched/source")),
    ],
)
def test_a_step_that_asks_more_of_s3_than_its_files_is_not_stored(s3, caplog, words, step):
    s3.pipe("watched/source", b"old")
    assert_never_stored(caplog, words, step, s3)


def test_a_steps_own_coroutine_on_fsspecs_loop_needs_inputs(s3, caplog):
    async def fetch_all():
        return await s3._cat_file("watched/awaited")

    def step():
        return fsspec.asyn.sync(s3.loop, fetch_all)

    s3.pipe("watched/awaited", b"old")
    assert_never_stored(caplog, "list the files in inputs=", step)
    assert_notices(partial(put_unseen, s3, "awaited", b"new"), step, inputs="s3://watched/awaited")


def test_a_declared_glob_covers_what_is_in_the_folders_that_it_matches(s3):
    s3.pipe("watched/stores/a.zarr/0", b"old")
    options = dict(s3.storage_options)
    change = partial(put_unseen, s3, "stores/a.zarr/0", b"new")
    assert_notices(change, lambda: len(options), inputs="s3://watched/stores/*.zarr")


def test_a_filesystems_method_that_is_held_needs_inputs(s3, caplog):
    s3.pipe("watched/m", b"old")
    assert_never_stored(caplog, "reaches S3FileSystem.cat_file", s3.cat_file, "watched/m")
    change = partial(put_unseen, s3, "m", b"new")
    assert_notices(
        change, partial(lambda fs, cat: cat("watched/m"), s3, s3.cat_file), inputs="s3://watched/m"
    )


def test_a_declared_url_is_looked_up_with_the_steps_options(s3):
    s3.pipe("watched/declared/a", b"old")
    options = dict(s3.storage_options)
    change = partial(put_unseen, s3, "declared/b", b"new")
    assert_notices(change, lambda: len(options), inputs="s3://watched/declared")


def test_credentials_are_not_stored_and_a_new_process_still_hits(s3, hybrid_directory):
    s3.pipe("watched/c", b"one")
    options = dict(s3.storage_options)
    step = lambda name: read(f"s3://watched/{name}", **options)  # noqa: E731
    run(step, "c")
    filesystems.known.clear()
    assert hits(step, "c")
    assert options["secret"].encode() not in stored_bytes(hybrid_directory)


def test_a_record_takes_its_filesystem_to_another_worker(s3):
    s3.pipe("watched/t", b"one")
    source = input_versions.InputSource(input_versions.PATH, "watched/t", filesystems.describe(s3))
    sent = pickle.dumps(Record({source: input_versions.current_version(source)}))
    filesystems.known.clear()
    assert pickle.loads(sent).first_change() is None


@pytest.mark.parametrize(
    "options",
    [lambda who: {"headers": {"Authorization": who}}, lambda who: {"params": [("sig", who)]}],
)
def test_every_option_of_a_filesystem_counts_and_none_is_stored(web, options, hybrid_directory):
    url = web.put("a", b"one")
    web.put("a?sig=hush-ann", b"one"), web.put("a?sig=hush-bob", b"one")
    ann, bob = (fsspec.filesystem("http", **options(who)) for who in ("hush-ann", "hush-bob"))
    load = lambda fs: fs.cat_file(url)  # noqa: E731
    assert [hits(load, each) for each in (ann, ann, bob)] == [False, True, False]
    assert b"hush" not in stored_bytes(hybrid_directory)


@pytest.mark.parametrize("prefix", ["", "ssdcache::"])
def test_a_rewritten_chunk_on_s3_is_read_again(s3, prefix):
    url, options = f"s3://watched/z{len(prefix)}", s3.storage_options
    writer = zarr.create_array(url, shape=(2,), dtype=int, storage_options=options)
    options = {"s3": options} if prefix else options
    reader = zarr.open_array(prefix + url, mode="r", storage_options=options)
    for value in (1, 2, 0):  # The last deletes the chunk.
        writer[:] = value
        assert [run(lambda: reader[0]) for _ in range(2)] == [(value, False), (value, True)]


def test_a_local_file_behind_ssdcache_is_read_again(tmp_path):
    for text in ("old", "new"):
        write("a", text)
        assert run(read, f"ssdcache::file://{tmp_path}/a")[0] == text.encode()
