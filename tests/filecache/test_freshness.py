import errno
import itertools
import multiprocessing
import os
import pickle
import time

import fsspec
import numpy as np
import pytest
import zarr
from dask.tokenize import tokenize

from dask_hybrid.filecache.version_lookup import version_on
from tests.filecache.conftest import current_version
from tests.filecache.origins import respond

MB = 1 << 20


def test_by_default_an_open_sees_every_change_before_it(web, cached):
    url, fs = web.put("a", b"old"), cached()
    assert [fs.cat_file(url), fs.cat_file(url)] == [b"old"] * 2
    assert (web.count("GET"), web.count("HEAD")) == (1, 1)
    assert fs.cat_file(web.put("a", b"new")) == b"new"
    for data in (b"old", b"new"):
        with fsspec.open(f"ssdcache::{web.put('a', data)}") as file:
            assert file.read() == data


def test_a_partial_zarr_write_keeps_what_another_writer_stored(tmp_path):
    elsewhere = zarr.create_array(tmp_path / "z", data=np.full(3, -1), chunks=(3,))
    here = zarr.open_array(f"ssdcache::file://{tmp_path}/z", mode="r+")
    here[0] = 1
    assert here[0] == 1
    elsewhere[1] = 2
    here[2] = 3
    assert elsewhere[:].tolist() == [1, 2, 3]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("size", [10, MB])
def test_a_prefetch_vouches_for_one_open(web, cached, noise, is_stored, size):
    url, fs = web.put("a", noise(size)), cached()
    if is_stored:
        fs.cat_file(url)
    assert fs.prefetch(url).wait() and fs.prefetch(url).wait()
    asked = len(web.requests)
    web.put("a", b"new")
    assert (fs.cat_file(url), len(web.requests)) == (noise(size), asked)
    assert fs.cat_file(url) == b"new"


@pytest.mark.parametrize("how", ["cancel", "invalidate_cache", "check always", "prefetch again"])
def test_a_prefetchs_check_can_be_set_aside(web, cached, how):
    url, fs = web.put("a", b"old"), cached(connections=2)
    (handle := fs.prefetch(url)).wait()
    web.put("a", b"new")
    if how == "prefetch again":  # whose own check has yet to be made
        hold = web.hold("slow")
        fs.prefetch([web.put("slow", b"slow"), url])
        assert hold.reached.wait(30)
    elif how == "check always":
        fs = cached(check="always")
    else:
        handle.cancel() if how == "cancel" else fs.invalidate_cache()
    assert fs.cat_file(url) == b"new"


def test_a_read_that_overtakes_the_prefetch_has_had_its_one_use(web, cached):
    url, fs, hold = web.put("a", b"old"), cached(connections=2), web.hold("slow")
    fs.cat_file(url)
    handle = fs.prefetch([web.put("slow", b"slow"), url])
    assert hold.reached.wait(30) and fs.cat_file(url) == b"old"
    hold.release.set()
    assert handle.wait() and fs.cat_file(web.put("a", b"new")) == b"new"


def test_files_that_were_given_local_paths_are_checked_at_their_next_open(web):
    urls = [f"ssdcache::{web.put(name, b'old')}" for name in "ab"]
    fs = fsspec.url_to_fs(urls[0])[0]
    fsspec.open_local(urls)
    assert fs.prefetch(web.put("last", b"")).wait()  # It comes after open_local's own.
    assert fs.cat_file(web.put("b", b"new")) == b"new"


@pytest.mark.parametrize("check", ["once", "never"])
def test_a_copy_that_was_on_its_way_during_a_write_is_not_trusted(web, cached, check):
    url, fs, hold = web.put("a", b"old"), cached(check=check), web.hold("a")
    handle = fs.prefetch(url)
    assert hold.reached.wait(30)
    fs.pop_from_cache(web.put("a", b"new"))  # as every write does
    hold.release.set()
    assert handle.wait() and fs.cat_file(url) == b"new"


def test_always_never_and_a_time_to_live(web, cached, fork, monkeypatch):
    url = web.put("a", b"old")
    cached().cat_file(url)
    web.put("a", b"new")
    assert fork(lambda: cached(check="never").cat_file(url)).result() == b"old"
    assert fork(lambda: cached(check="1 hour").cat_file(url)).result() == b"old"
    assert cached(check="always").cat_file(url) == b"new"
    web.put("a", b"3rd")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3601)
    assert cached(check="1 hour").cat_file(url) == b"3rd"


def test_a_deleted_object_is_missing_and_its_copy_goes(web, cached):
    url, fs = web.put("a", b"old"), cached(check="always")
    fs.cat_file(url)
    del web.objects["a"]
    with pytest.raises(FileNotFoundError):
        fs.cat_file(url)
    assert not fs.is_cached(url)


@pytest.mark.parametrize("max_size", [None, 1000])
@pytest.mark.parametrize("deleted", [False, True])
def test_an_open_file_never_mixes_two_versions(web, cached, noise, max_size, deleted):
    url, fs = web.put("a", noise(2 * MB)), cached(max_size=max_size)
    with fs.open(url) as file:
        file.read(10)
        web.put("a", None if deleted else noise(2 * MB, 1))
        with pytest.raises(OSError, match="changed while") as caught:
            file.read()
    assert caught.value.errno == errno.ESTALE
    web.put("a", noise(2 * MB, 1))
    assert fs.cat_file(url) == noise(2 * MB, 1)


def test_a_file_in_memory_that_is_changed_in_place_is_read_anew(cached, tmp_path):
    fs, memory, path = cached("memory"), fsspec.filesystem("memory"), f"{tmp_path}/a"
    memory.pipe_file(path, b"old")
    assert fs.cat_file(path) == b"old"
    with memory.open(path, "r+b") as file:
        file.write(b"new")
    assert fs.cat_file(path) == b"new"
    memory.rm(path)


def test_ranges_of_a_file_without_a_version_never_mix_two(web, cached):
    web.etags, editions = False, itertools.count()

    def rewrite(handler, name):
        web.put(name, bytes([next(editions)] * 2))
        return name

    web.route = rewrite
    first, second = cached(connections=1).cat_ranges([web.put("a", b"..")] * 2, [0, 1], [1, 2])
    assert first == second


def test_a_read_that_has_seen_nothing_moves_to_the_new_version(web, cached, noise):
    url, fs = web.put("a", noise(2 * MB)), cached()
    fs.cat_file(url, 0, 10)
    web.put("a", noise(3 * MB, 1))
    assert fs.cat_file(url) == noise(3 * MB, 1)


def test_a_reader_keeps_its_version_while_others_get_the_new_one(web, cached, noise):
    url, fs = web.put("a", noise(MB)), cached(check="always")
    fs.cat_file(url)
    with fs.open(url) as file:
        web.put("a", noise(MB, 1))
        assert fs.cat_file(url) == noise(MB, 1)
        assert fs.stats()["bytes"] == 2 * MB
        assert file.read() == noise(MB)
    assert fs.stats()["bytes"] == MB


def test_a_mounted_file_rewritten_with_its_old_size_and_time_is_noticed(cached, tmp_path):
    path, fs = tmp_path / "a", cached("file", check="always")
    path.write_bytes(b"old")
    before, version = path.stat(), current_version(path)
    fs.cat_file(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fs.cat_file(path) == b"new"
    assert version != current_version(path) == current_version(f"ssdcache::file://{path}")


def test_a_size_from_info_is_never_newer_than_the_bytes(web, cached):
    url, fs = web.put("a", b"old"), cached()
    fs.cat_file(url)
    web.put("a", b"longer")
    assert (fs.size(url), fs.cat_file(url)) == (6, b"longer")


@pytest.mark.parametrize("check", ["once", "never", "1 hour"])
def test_other_credentials_are_checked_for_themselves(web, cached, check):
    url = web.put("a", b"secret")
    assert cached().prefetch(url).wait()
    web.faults = [403] * 4
    with pytest.raises(Exception, match="403"):
        cached(check=check, client_kwargs={"trust_env": False}).cat_file(url)


@pytest.mark.parametrize("how", ["ls", "prefetch"])
def test_a_key_that_may_only_list_does_not_read_anothers_copy(web, cached, how):
    names = [f"bucket/{number:02}" for number in range(40)]
    web.objects = dict.fromkeys(names, b"secret")
    etag = web.etag("", b"secret")
    keys = (f"<Key>{name[7:]}</Key><Size>6</Size><ETag>{etag}</ETag>" for name in names)
    page = f"<ListBucketResult><Contents>{'</Contents><Contents>'.join(keys)}</Contents>"

    def route(handler, name):
        if "list-type" in handler.path:
            return respond(handler, f"{page}</ListBucketResult>")
        return name if "=owner/" in handler.headers["Authorization"] else respond(handler, "", 403)

    web.route = route
    owner, guest = (
        cached("s3", endpoint_url=web.url, key=key, secret="dummy") for key in ("owner", "guest")
    )
    owner.cat(names)
    guest.ls("bucket", detail=True) if how == "ls" else guest.prefetch(names).wait()
    with pytest.raises(PermissionError):
        guest.cat_file(names[0])


def test_a_prefetch_checks_for_readers_that_are_already_running(web, cached, fork):
    url, fs, arrived = web.put("a", b"old"), cached(), multiprocessing.get_context("fork").Event()
    started = multiprocessing.get_context("fork").Event()
    reader = fork(lambda: (started.set(), arrived.wait(), fs.cat_file(url))[-1])
    assert started.wait(30)
    fs.prefetch([url, web.put("b", b"old")]).wait()
    arrived.set()
    assert (reader.result(), web.count("HEAD")) == (b"old", 0)
    assert fs.cat_file(web.put("a", b"new")) == b"new"  # That was its one use.
    later = web.put("b", b"new")
    assert fork(lambda: fs.cat_file(later)).result() == b"new"


def test_a_prefetch_vouches_for_nothing_once_its_process_has_ended(web, cached, fork):
    url, fs = web.put("a", b"old"), cached()
    fs.is_cached(url)  # A process clears up after the dead when it first uses the cache.
    assert fork(lambda: fs.prefetch(url).wait()).result()
    assert fs.cat_file(web.put("a", b"new")) == b"new"


@pytest.mark.parametrize("check", ["once", "never", "1 hour"])
def test_asking_for_the_version_brings_the_next_read_up_to_it(web, cached, check):
    url, fs = web.put("a", b"old"), cached(check=check)
    first = version_on(fs, url)
    assert fs.prefetch(url).wait()
    assert current_version(url) == current_version(f"ssdcache::{url}") == first
    web.put("a", b"new")
    assert version_on(fs, url) != first
    assert fs.cat_file(url) == b"new"
    del web.objects["a"]
    for ask in (lambda: version_on(fs, url), lambda: fs.cat_file(url)):
        with pytest.raises(FileNotFoundError):
            ask()


def test_there_is_no_version_where_none_can_be_trusted(web, tmp_path):
    url = web.put("a", b"data")
    assert current_version(f"simplecache::{url}") is None
    web.etags = False
    assert current_version(url) is None
    with pytest.raises(FileNotFoundError):
        current_version(tmp_path / "missing")


def test_any_filesystem_with_versions_in_its_info_is_checked(cached, noise, tmp_path):
    memory, fs, path = fsspec.filesystem("memory"), cached("memory", check="always"), str(tmp_path)
    for seed in range(2):
        memory.pipe_file(path, noise(MB, seed))
        assert fs.cat_file(path) == noise(MB, seed) and fs.is_cached(path)
    memory.rm(path)


def test_a_clock_that_is_set_back_does_not_vouch_for_a_copy(web, cached, monkeypatch):
    url, fs, now = web.put("a", b"old"), cached(check="always"), time.time
    fs.cat_file(url)
    web.put("a", b"new")
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    assert fs.cat_file(url) == b"new"


def test_a_call_with_options_of_its_own_goes_to_the_source(web, cached):
    url, fs = web.put("a", b"old"), cached()
    fs.cat_file(url)
    web.put("a", b"new")
    assert fs.cat_file(url, params={"revision": 2}) == b"new"


def test_a_filesystem_is_the_same_whatever_url_it_was_made_from(web):
    fs, other = (fsspec.url_to_fs(f"ssdcache::{web.url}/{name}")[0] for name in "ab")
    assert pickle.loads(pickle.dumps(other)) == fs and tokenize(other) == tokenize(fs)
