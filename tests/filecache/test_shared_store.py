import errno
import logging
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import psutil
import pytest
from click.testing import CliRunner

from dask_hybrid.cli import main
from dask_hybrid.core.storage import mounts
from dask_hybrid.core.storage.copies import BLOCK
from dask_hybrid.core.storage.store import Blobs
from tests.servers import until

MB = 1 << 20


def clear(folder):
    assert not CliRunner().invoke(main, ["cache", "clear", "--directory", str(folder)]).exit_code


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


def test_processes_share_each_download(web, cached, noise, fork):
    sizes = [1000, 200_000, 3 * MB] * 3
    urls, fs = [web.put(str(i), noise(size, i)) for i, size in enumerate(sizes)], cached()

    def read(prefetch):
        fs.prefetch(urls if prefetch else [])
        return all(fs.cat_file(url) == web.objects[url[-1]] for url in urls)

    children = [fork(lambda i=i: read(i % 2)) for i in range(4)]
    assert all(child.result() for child in children)
    assert web.sent == sum(sizes)


def test_processes_that_evict_each_others_files_read_rightly(web, cached, noise, fork, copies):
    urls = [web.put(str(i), noise(50_000 * (i + 1), i)) for i in range(10)]
    fs = cached(max_size=MB)

    def read(rng):
        for url in rng.choices(urls, k=40):
            start = rng.choice([0, 0, rng.randrange(500_000)])
            assert fs.cat_file(url, start) == web.objects[url[-1]][start:]
            assert fs.stats()["bytes"] <= MB

    for child in [fork(lambda i=i: read(random.Random(i))) for i in range(3)]:
        child.result()
    assert fs.stats()["evictions"] > 0
    assert sum(p.stat().st_blocks * 512 - 4096 for p in copies()) <= fs.stats()["bytes"]


def test_copies_in_progress_and_results_count_against_the_limit(web, cached, noise, tmp_path):
    fs, hold = cached(max_size=3 * MB), web.hold("a", MB)
    handle = fs.prefetch(web.put("a", noise(2 * MB)))
    assert hold.reached.wait(30)
    blobs = Blobs(tmp_path / "cache", 3 * MB)
    assert not blobs.put("large", [bytes(2 * MB)])
    assert blobs.put("small", [bytes(MB)])
    assert fs.stats()["bytes"] == 3 * MB
    handle.cancel()


def test_the_floor_of_free_disk_is_kept_by_evicting(web, noise, tmp_path, copies, monkeypatch):
    def small_disk(path):
        free = 5 * MB - sum(copy.stat().st_blocks * 512 for copy in copies())
        return os.statvfs_result((1, 1, 5 * MB, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "statvfs", small_disk)
    fs = fsspec.filesystem(
        "ssdcache", target_protocol="http", cache_storage=tmp_path / "cache", min_free="2.5 MiB"
    )
    urls = [web.put(str(i), noise(MB, i)) for i in range(4)]
    for url in urls:
        fs.cat_file(url)
    assert list(map(fs.is_cached, urls)) == [False, False, True, True]


def test_an_open_file_is_not_evicted(web, cached, noise, fork):
    first, second = (web.put(name, noise(100_000)) for name in "ab")
    fs = cached(max_size=150_000)
    with fs.open(first) as file:
        assert fork(lambda: fs.cat_file(second)).result() == file.read()
        assert fs.is_cached(first) and not fs.is_cached(second)


def test_a_local_path_stays_until_its_process_exits(web, cached, noise, fork, tmp_path):
    first, second = web.put("a.nc", noise(MB)), web.put("b", noise(MB, 1))
    fs, paths = cached(max_size=MB), multiprocessing.get_context("fork").SimpleQueue()
    options = {"cache_storage": tmp_path / "cache", "max_size": MB}
    holder = fork(
        lambda: (paths.put(fsspec.open_local(f"ssdcache::{first}", **options)), signal.pause())
    )
    path = Path(paths.get())
    fs.cat_file(second)
    clear(tmp_path / "cache")
    assert (path.name, path.read_bytes()) == ("a.nc", noise(MB))
    holder.kill()
    fs.cat_file(second)
    assert fs.is_cached(second) and not path.exists()


def test_local_paths_are_given_for_globs_and_for_what_does_not_fit(web, noise):
    for i in range(3):
        web.put(f"d/{i}", noise(MB * i, i))
    paths = fsspec.open_local(f"ssdcache::{web.url}/d/*", max_size=MB)
    assert [Path(path).read_bytes() for path in paths] == [noise(MB * i, i) for i in range(3)]


@pytest.mark.parametrize("how", ["read", "prefetch", "without ranges"])
def test_after_kill_in_mid_copy_the_next_read_is_right(web, cached, noise, fork, copies, how):
    web.ranges = how != "without ranges"
    url, fs, hold = web.put("a", noise(3 * MB)), cached(), web.hold("a", 2 * MB)
    victim = fork(lambda: fs.prefetch(url).wait() if how == "prefetch" else fs.cat_file(url))
    assert hold.reached.wait(30)
    until(copies)
    victim.kill()
    hold.release.set()
    assert fs.cat_file(url) == noise(3 * MB)
    assert fs.stats()["bytes"] == 3 * MB
    assert [path.stat().st_size for path in copies()] == [3 * MB]


@pytest.mark.parametrize("offset", [0, 5 * BLOCK])
def test_a_stopped_process_does_not_hold_up_readers_for_ever(web, cached, noise, fork, offset):
    url, hold = web.put("a", noise(MB)), web.hold("a", offset)
    stopped = fork(lambda: cached().cat_file(url))
    assert hold.reached.wait(30)
    os.kill(stopped.process.pid, signal.SIGSTOP)
    until(lambda: psutil.Process(stopped.process.pid).status() == psutil.STATUS_STOPPED)
    hold.release.set()
    assert cached(timeout=0.2, retries=50).cat_file(url) == noise(MB)


def inflict(harm, copy, cache):
    if harm == "purge":
        shutil.rmtree(cache)
    elif harm == "overwrite":
        with copy.open("r+b") as file:
            file.write(b"junk")
    elif harm == "truncate":
        os.truncate(copy, 1000)
    else:
        copy.unlink()


@pytest.mark.parametrize("harm", ["truncate", "overwrite", "delete", "purge"])
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("while_open", [True, False])
def test_harm_to_a_copy_never_shows(web, cached, noise, copies, tmp_path, harm, whole, while_open):
    url, fs = web.put("a", noise(MB)), cached()
    fs.cat_file(url, 0, None if whole else 10)
    with fs.open(url) as file:
        if not while_open:
            file.close()
        inflict(harm, copies()[0], tmp_path / "cache")
        assert not while_open or file.read() == noise(MB)
    assert fs.cat_file(url) == noise(MB)
    assert fs.is_cached(url) and len(copies()) == 1


@pytest.mark.parametrize("harm", ["truncate", "overwrite", "purge"])
@pytest.mark.parametrize("lengths", [True, False])
def test_harm_to_a_body_on_its_way_never_shows(web, cached, noise, copies, tmp_path, harm, lengths):
    web.ranges, web.lengths = False, lengths
    url, fs, hold = web.put("a", noise(3 * MB)), cached(), web.hold("a", 2 * MB)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fs.cat_file, url)
        assert hold.reached.wait(30)
        until(lambda: any(noise(2 * MB) in path.read_bytes() for path in copies()))
        until(lambda: copies()[0].stat().st_mtime.is_integer())  # The last write is over.
        inflict(harm, copies()[0], tmp_path / "cache")
        hold.release.set()
        assert hash(reading.result()) == hash(fs.cat_file(url)) == hash(noise(3 * MB))


@pytest.mark.parametrize("cause", ["too large", "below the floor", "unwritable", "disk fills"])
def test_what_cannot_be_stored_is_read_through_with_one_warning(
    web, noise, tmp_path, caplog, fork, cause
):
    (tmp_path / "file").touch()
    options = {
        "too large": {"max_size": 1000},
        "below the floor": {"min_free": "1000 PB"},
        "unwritable": {"cache_storage": tmp_path / "file" / "cache"},
    }.get(cause, {})
    urls = [web.put(str(i), noise(2 * MB, i)) for i in range(2)]

    def read():
        if cause == "disk fills":  # The kernel refuses writes past this size, even root's.
            resource.setrlimit(resource.RLIMIT_FSIZE, (MB, MB))
        fs = fsspec.filesystem("ssdcache", target_protocol="http", **options)
        assert [fs.cat_file(url) for url in urls] == [noise(2 * MB, i) for i in range(2)]
        handle = fs.prefetch(urls)
        assert handle.wait() and set(handle.errors) == set(urls)
        return warnings_in(caplog)

    (warning,) = fork(read).result()
    assert "bypassed" in warning


def test_a_prefetch_that_fails_to_write_never_vouches_for_the_next_copy(web, cached, monkeypatch):
    def over_quota(*args):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    first, second, fs = web.put("a", b"aaaa"), web.put("b", b"bbbb"), cached()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", over_quota)
        handle = fs.prefetch(first)
        assert handle.wait() and "quota" in str(handle.errors[first])
    assert (fs.cat_file(second), fs.cat_file(first)) == (b"bbbb", b"aaaa")


def test_a_file_opened_before_a_fork_reads_on_in_both(web, cached, noise, fork):
    with cached().open(web.put("a", noise(2 * MB))) as file:
        file.read(10)
        assert fork(lambda: file.read(MB)).result() == noise(2 * MB)[10 : MB + 10]
        assert file.read() == noise(2 * MB)[10:]


def test_the_folder_is_private_has_no_secrets_and_spares_other_files(web, cached, tmp_path, fork):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "mine").write_text("keep")
    options = {"cache_storage": tmp_path / "cache", "headers": {"Authorization": "hunter2"}}
    url = web.put("a", b"data") + "?token=hunter2"
    fs = cached(**options)
    with fsspec.open_files(f"ssdcache::{url}", expand=False, **options) as (file,):
        assert Path(file.name).read_bytes() == fs.cat_file(url) == b"data"
    (root,) = (tmp_path / "cache").glob("ssdcache-*")
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    # In a child, since closing the index's file would drop this process's locks on it.
    stored = fork(lambda: [bytes(p) + p.read_bytes() for p in root.rglob("*") if p.is_file()])
    assert b"hunter2" not in b"".join(stored.result())
    clear(tmp_path / "cache")
    assert (tmp_path / "cache" / "mine").read_text() == "keep"


def test_a_folder_on_a_network_filesystem_gets_one_warning(
    web, cached, tmp_path, caplog, monkeypatch
):
    table = [("/", "ext4"), (str(tmp_path), "nfs4"), (str(tmp_path / "ssd"), "xfs")]
    monkeypatch.setattr(mounts, "mounts", lambda: table)
    for name in ("ssd", "cache", "cache"):
        cached(cache_storage=tmp_path / name).cat_file(web.put("a", b"data"))
    (warning,) = warnings_in(caplog)
    assert "nfs4" in warning and str(tmp_path / "cache") in warning


def test_nodes_that_share_a_network_folder_keep_their_copies_apart(
    web, cached, tmp_path, fork, monkeypatch
):
    monkeypatch.setattr(mounts, "mounts", lambda: [(str(tmp_path), "nfs4")])
    urls = [web.put(name, name.encode()) for name in "ab"]

    def on(host, url):
        socket.gethostname = lambda: host
        assert cached().cat_file(url) == web.objects[url[-1]]
        return [each for each in urls if cached().is_cached(each)]

    for host, url in 2 * [*zip("xy", urls, strict=True)]:
        assert fork(lambda host=host, url=url: on(host, url)).result() == [url]
    assert len(list(tmp_path.glob("cache/**/g-*/index"))) == web.count("GET") == 2


def test_a_local_folder_is_kept_when_the_hosts_name_changes(web, cached, fork, monkeypatch):
    url = web.put("a", b"data")
    fork(lambda: cached().cat_file(url)).result()
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    assert cached().is_cached(url)


def test_an_index_whose_log_was_cut_anywhere_is_recovered(web, cached, tmp_path, fork):
    url = web.put("a", b"data")
    fork(lambda: cached().cat_file(url)).result()
    (log,) = tmp_path.glob("cache/*/g-*/index-wal")
    for length in range(0, log.stat().st_size, 2500):
        copy = shutil.copytree(tmp_path / "cache", tmp_path / str(length), symlinks=True)
        os.truncate(copy / log.relative_to(tmp_path / "cache"), length)
        fs = cached(cache_storage=copy)
        assert list(fs.prefetch(url)) == [url] and fs.is_cached(url) and fs.cat_file(url) == b"data"


def test_an_index_whose_log_is_cut_while_in_use_is_replaced(web, cached, tmp_path):
    fs, urls = cached(), [web.put(name, b"data") for name in "abc"]
    fs.stats()
    read = "import fsspec, sys; fsspec.open_local(sys.argv[2], cache_storage=sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", read, tmp_path / "cache", f"ssdcache::{urls[0]}"], check=True
    )
    os.truncate(next(tmp_path.glob("cache/*/g-*/index-wal")), 0)
    assert [fs.cat_file(url) for url in urls] == [b"data"] * 3 and fs.is_cached(urls[-1])


def test_hits_leak_no_descriptors_and_keep_the_journal_short(web, cached, tmp_path):
    url, fs = web.put("a", b"data"), cached(check="never")
    fs.cat_file(url)
    before = psutil.Process().num_fds()
    for _ in range(5000):
        fs.open(url).read()
    assert psutil.Process().num_fds() <= before
    assert next(tmp_path.glob("cache/*/g-*/reads")).stat().st_size < 100_000
    assert fs.stats()["hits"] == 5000


def test_many_folders_do_not_exhaust_descriptors(tmp_path):
    before = psutil.Process().num_fds()
    for number in range(60):
        Blobs(tmp_path / str(number)).put("k", [b"x"])
    assert psutil.Process().num_fds() < before + 100
    assert "k" in Blobs(tmp_path / "0")
