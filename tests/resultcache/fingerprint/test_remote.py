import hashlib
import pickle
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dask
import fsspec
import pytest
import zarr
from dask._task_spec import Dict, Task

import dask_hybrid as dh
from dask_hybrid.resultcache import results
from dask_hybrid.resultcache.fingerprint import (
    Fingerprinter,
    Unfingerprintable,
    fingerprint,
    remote,
    revalidate,
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0][1:]
        if name.startswith("together"):
            self.server.barrier.wait(30)
        body = self.server.files.get(name)
        self.send_response(404 if body is None else 200)
        if body and name != "unversioned":
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    filesystem = fsspec.filesystem("s3", key="dummy", secret="hush", endpoint_url=endpoint)
    filesystem.mkdir("watched")
    yield filesystem
    server.stop()


def read(url, **options):
    with fsspec.open(url, **options) as file:
        return file.read()


@pytest.mark.parametrize("prefix", ["", "ssdcache::"])
def test_a_rewritten_web_file_is_read_again(web, prefix):
    url = f"{prefix}{web.url}/a"
    for body in (b"old", b"new"):
        web.files["a"] = body
        planned = pickle.loads(pickle.dumps(fingerprint(url)))
        assert results.load_or_compute(planned, partial(read, url)) == body
        assert results.load(planned.digest) == body
    web.files["a"] = b"end"
    assert results.load_or_compute(planned, partial(read, url)) == b"end"


@pytest.mark.parametrize(
    ("name", "reason"), [("unversioned", "no ETag"), ("folder", "not a file"), ("", "not a file")]
)
def test_a_url_without_a_version_is_refused(web, name, reason):
    web.files["unversioned"] = b"one"
    with pytest.raises(Unfingerprintable, match=reason) as refusal:
        fingerprint(f"{web.url}/{name}?signature=hush")
    assert "hush" not in str(refusal.value)


def test_credentials_are_not_shown(web):
    web.files["a"] = b"one"
    found = fingerprint(web.url.replace("//", "//me:hush@") + "/a?signature=hush")
    assert [each.url for each in found.inputs] == [f"{web.url}/a?..."]
    assert "hush" not in repr(found)


def test_many_urls_are_looked_up_at_once(web):
    web.barrier = threading.Barrier(4)  # the server answers only when four are asking
    web.files.update({f"together{i}": b"one" for i in range(4)})
    urls = [f"{web.url}/together{i}" for i in range(4)]
    assert len(fingerprint(urls).inputs) == 4
    shared = Fingerprinter()
    shared.look_ahead(urls)
    assert all(shared.of(url).inputs for url in urls)


def test_planning_looks_up_the_urls_of_separate_tasks_at_once(web, monkeypatch):
    urls = [f"{web.url}/task{i}" for i in range(9)]
    web.files.update({f"task{i}": b"%d" % i for i in range(9)})
    threads, version = [], remote._version

    def spy(place, **options):
        threads.append(threading.current_thread())
        return version(place, **options)

    monkeypatch.setattr(remote, "_version", spy)
    parts = [dask.delayed(dh.step(read))(url) for url in urls]
    with dask.config.set({"hybrid.optimizer.profile-budget": "0s"}):
        (fast,) = dh.optimize(dask.delayed(dh.step(b"".join, cache=True))(parts))
    assert len(threads) >= len(urls)
    assert threads.count(threading.current_thread()) <= len(threads) / len(urls)
    assert fast.compute(scheduler="sync") == b"012345678"


def test_a_cache_that_never_checks_is_refused(web):
    with pytest.raises(Unfingerprintable, match="use ssdcache::"):
        fingerprint(f"simplecache::{web.url}/a")


S3_NAMINGS = {
    "URL": lambda fs: ["s3://watched/d/a", {"storage_options": fs.storage_options}],
    "task": lambda fs: [
        Task(None, read, "s3://watched/d/a", Dict(storage_options=Dict(fs.storage_options)))
    ],
    "prefix": lambda fs: ["s3://watched/d", fs.storage_options],
    "glob": lambda fs: ["s3://watched/d/*", fs],
    "filesystem and path, chained": lambda fs: [fingerprint(fs.cat), fingerprint("watched/d/a")],
    "OpenFile": lambda fs: [fsspec.open("ssdcache::s3://watched/d/a", s3=fs.storage_options)],
}


@pytest.mark.parametrize("name", S3_NAMINGS.values(), ids=S3_NAMINGS)
def test_a_rewritten_s3_object_counts(s3, name):
    s3.pipe("watched/d/a", b"old")
    before = fingerprint(*name(s3))
    assert revalidate(before.inputs)
    s3.call_s3("put_object", Bucket="watched", Key="d/a", Body=b"new")  # unseen by the listing
    assert not revalidate(before.inputs)
    assert fingerprint(*name(s3)) != before


def test_a_listing_gives_the_versions_that_single_requests_give(s3):
    paths = [f"watched/many/{i}" for i in range(9)]
    s3.pipe(dict.fromkeys(paths, b"one"))
    listed = fingerprint(s3, paths)
    assert len(listed.inputs) == 9
    assert revalidate(listed.inputs)


def test_new_credentials_keep_the_digest(s3):
    other = fsspec.filesystem("s3", **s3.storage_options | {"secret": "another"})
    assert fingerprint(other) == fingerprint(s3)


@pytest.mark.parametrize("prefix", ["", "ssdcache::"])
def test_a_rewritten_chunk_on_s3_is_read_again(s3, prefix):
    url, options = f"s3://watched/z{len(prefix)}", s3.storage_options
    writer = zarr.create_array(url, shape=(2,), dtype=int, storage_options=options)
    options = {"s3": options} if prefix else options
    reader = zarr.open_array(prefix + url, mode="r", storage_options=options)
    for value in (1, 2, 0):  # the last deletes the chunk
        writer[:] = value
        planned = fingerprint(reader)
        results.load_or_compute(planned, lambda: reader[0])
        assert results.load(planned.digest) == value


def test_a_local_file_behind_ssdcache_is_read_again(tmp_path):
    url = f"ssdcache::file://{tmp_path}/a"
    for body in (b"old", b"new"):
        (tmp_path / "a").write_bytes(body)
        assert results.load_or_compute(fingerprint(url), partial(read, url)) == body


def test_a_url_whose_server_only_the_code_knows_is_refused(project):
    project.write(job="def step(url, port): return read(url, endpoint_url=port)")
    with pytest.raises(Unfingerprintable, match="own storage options"):
        fingerprint(project.load().step, "memory://watched/a")
