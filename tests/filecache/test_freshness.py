import errno
import multiprocessing
import os
import pickle
import time

import fsspec
import pytest
from dask.tokenize import tokenize

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.version_lookup import version_on
from tests.filecache.conftest import current_version

MB = 1 << 20


def test_by_default_each_process_checks_once(web, cached, fork):
    url, fs = web.put("a", b"old"), cached()
    fs.cat_file(url)
    assert fork(lambda: [fs.cat_file(url), fs.cat_file(url)]).result() == [b"old"] * 2
    assert (web.count("HEAD"), web.count("GET")) == (1, 1)
    web.put("a", b"new")
    assert fs.cat_file(url) == b"old"
    assert fork(lambda: fs.cat_file(url)).result() == b"new"
    assert fs.cat_file(url) == b"new"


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


def test_other_credentials_are_checked_for_themselves(web, cached):
    url = web.put("a", b"secret")
    cached().cat_file(url)
    web.faults = [403, 403]
    with pytest.raises(Exception, match="403"):
        cached(client_kwargs={"trust_env": False}).cat_file(url)


def test_a_prefetch_checks_for_readers_that_are_already_running(web, cached, fork):
    url, fs, arrived = web.put("a", b"old"), cached(), multiprocessing.get_context("fork").Event()
    started = multiprocessing.get_context("fork").Event()
    reader = fork(lambda: (started.set(), arrived.wait(), fs.cat_file(url))[-1])
    assert started.wait(30)
    fs.prefetch([url, web.put("b", b"old")]).wait()
    arrived.set()
    assert (reader.result(), web.count("HEAD")) == (b"old", 0)
    later = web.put("b", b"new")
    assert fork(lambda: fs.cat_file(later)).result() == b"new"


@pytest.mark.parametrize("check", ["once", "never", "1 hour"])
def test_asking_for_the_version_brings_the_next_read_up_to_it(web, cached, check):
    url, fs = web.put("a", b"old"), cached(check=check)
    first = version_on(fs, url)
    fs.cat_file(url)
    assert current_version(url) == current_version(f"ssdcache::{url}") == first
    web.put("a", b"new")
    assert current_version(f"ssdcache::{url}") != first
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


def test_what_a_process_remembers_is_bounded(web, monkeypatch):
    monkeypatch.setattr(freshness, "_MOST_OBSERVATIONS", 200)
    for number in range(1000):
        freshness.invalidate(bytes(number))
    assert len(freshness._observations) <= 200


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


def read(url):
    with fsspec.open(f"ssdcache::{url}") as file:
        return file.read()


def test_a_url_that_is_opened_again_is_checked_again(web):
    for data in (b"old", b"new", b"3rd"):
        assert read(web.put("a", data)) == data


OPENINGS = {
    "ls": lambda fs, root: fs.ls(root),
    "glob": lambda fs, root: fs.glob(f"{root}/*"),
    "find": lambda fs, root: fs.find(root),
    "walk": lambda fs, root: list(fs.walk(root)),
    "cat": lambda fs, root: fs.cat(f"{root}/*"),
    "prefetch": lambda fs, root: fs.prefetch(f"{root}/*").wait(),
    "info": lambda fs, root: fs.info(f"{root}/a"),
    "invalidate_cache": lambda fs, root: fs.invalidate_cache(root),
    "url": lambda fs, root: fsspec.url_to_fs(f"ssdcache::file://{root}"),
}


@pytest.mark.parametrize("how", OPENINGS)
def test_opening_a_data_set_has_its_files_checked_and_no_others(tmp_path, how):
    fs = fsspec.filesystem("ssdcache", target_protocol="file")
    paths = [tmp_path / "set/a", tmp_path / "set/b", tmp_path / "set2/a"]
    for data in (b"old", b"new"):
        for path in paths:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
            assert fs.cat_file(path) == b"old"
    OPENINGS[how](fs, str(tmp_path / "set"))
    assert (fs.cat_file(paths[0]), fs.cat_file(paths[2])) == (b"new", b"old")


def test_a_filesystem_pickles_alike_until_it_opens_something(web):
    fs, _ = fsspec.url_to_fs(f"ssdcache::{web.url}/set")
    pickled = pickle.dumps(fs)
    other, _ = fsspec.url_to_fs(f"ssdcache::{web.url}/other")
    assert pickle.dumps(fs) == pickle.dumps(pickle.loads(pickled)) == pickled
    assert other == fs and tokenize(other) == tokenize(fs)


def test_openings_that_are_forgotten_are_still_honoured(web, cached, monkeypatch):
    monkeypatch.setattr(freshness, "_MOST_OPENINGS", 5)
    url, fs = web.put("a", b"old"), cached()
    fs.cat_file(url)
    fs.invalidate_cache(web.put("a", b"new"))
    for number in range(20):
        fs.invalidate_cache(f"{web.url}/other{number}")
    assert len(freshness._opened_at) <= 6 and fs.cat_file(url) == b"new"
