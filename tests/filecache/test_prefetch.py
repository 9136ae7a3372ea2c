import multiprocessing
import random

import fsspec
import pytest

from dask_hybrid.filecache import prefetch
from tests.servers import until

KB, MB = 4096, 1 << 20


@pytest.fixture(autouse=True)
def strict_order(monkeypatch):
    """On a busy machine, a file could otherwise lose its turn for being slow."""
    monkeypatch.setattr(prefetch, "_GRACE", 600)


@pytest.fixture
def data_set(web, noise):
    return lambda count, size, name="d": [
        web.put(f"{name}/{i:03}", noise(size, i)) for i in range(count)
    ]


def test_prefetch_returns_at_once_and_gives_files_as_they_arrive(web, cached, data_set):
    urls, fs, hold = data_set(6, KB), cached(), web.hold("d/000")
    handle = fs.prefetch([*urls, f"{web.url}/missing"])
    arrivals = iter(handle)
    assert {next(arrivals) for _ in range(5)} == set(urls[1:])
    assert not handle.wait(0.01)
    hold.release.set()
    assert next(arrivals) == urls[0]
    with pytest.raises(FileNotFoundError, match="missing"):
        next(arrivals)
    assert handle.wait() and handle.progress() == (7, 7, 6 * KB, False)
    assert {path: type(e) for path, e in handle.errors.items()} == {
        f"{web.url}/missing": FileNotFoundError
    }
    asked = len(web.requests)
    assert len(fs.cat(urls)) == 6 and len(web.requests) == asked


def test_many_small_calls_keep_their_order(web, cached, data_set):
    urls, fs = data_set(20, KB), cached(connections=1)
    random.Random(0).shuffle(urls)
    handles = [fs.prefetch(urls[i : i + 2]) for i in range(0, 20, 2)]
    assert all(handle.wait() for handle in handles)
    assert [f"{web.url}/{name}" for _, name, _ in web.requests] == urls


def test_a_large_object_is_copied_as_parallel_ranges(web, cached, noise):
    url, fs = web.put("a", noise(4 * MB)), cached()
    holds = [web.hold("a", offset * MB) for offset in (1, 2, 3)]
    handle = fs.prefetch(url)
    assert all(hold.reached.wait(30) for hold in holds)
    for hold in holds:
        hold.release.set()
    assert handle.wait() and handle.progress().bytes == web.sent == 4 * MB
    assert fs.is_cached(url) and fs.cat_file(url) == noise(4 * MB)


def test_a_waiting_read_goes_before_the_prefetch(web, cached, data_set, noise):
    urls, fs = data_set(10, KB), cached(connections=4)
    holds = [web.hold(f"d/{i:03}") for i in range(3)]
    handle = fs.prefetch(urls)
    assert all(hold.reached.wait(30) for hold in holds)
    assert fs.cat_file(urls[9]) == noise(KB, 9)
    assert len(web.requests) == 4
    handle.cancel()


def test_globs_and_folders_are_expanded(web, cached, data_set, tmp_path):
    urls = data_set(12, KB)
    assert sorted(cached().prefetch(f"ssdcache::{web.url}/d/00*")) == urls[:10]
    paths = [tmp_path / "in" / name for name in ("a[1]", "sub/b")]
    paths[1].parent.mkdir(parents=True)
    for path in paths:
        path.write_bytes(b"x")
    fs = cached("file")
    assert sorted(fs.prefetch(tmp_path / "in")) == list(map(str, paths))
    assert list(fs.prefetch(paths[0])) == [str(paths[0])]
    assert fs.prefetch([]).wait()
    nothing = fs.prefetch(tmp_path / "*.none")
    assert nothing.wait() and len(nothing.errors) == 1
    with pytest.raises(TypeError, match="path"):
        fs.prefetch(3)


def test_cancelling_stops_the_copies_and_frees_the_window(web, cached, data_set):
    urls, fs = data_set(30, 10 * KB), cached(max_size=50 * KB, connections=2)
    handle = fs.prefetch(urls)
    until(lambda: handle.progress().paused)
    handle.cancel()
    assert handle.wait() and list(handle) == urls[:5]
    other = fs.prefetch(data_set(5, 10 * KB, "e"))
    assert other.wait() and not other.errors
    assert len(web.requests) == 11


@pytest.mark.parametrize(
    ("size", "ranges"), [(10 * KB, True), (300 * KB, True), (3 * MB, False)], ids=str
)
def test_the_window_follows_a_reader_in_another_process(web, cached, data_set, fork, size, ranges):
    web.ranges, count = ranges, 24 if ranges else 8
    urls, fs = data_set(count, size), cached(max_size=4 * size, connections=32 if ranges else 1)
    go = multiprocessing.get_context("fork").Event()

    def read():
        go.wait()
        for url in urls:
            until(lambda url=url: fs.is_cached(url))
            assert fs.cat_file(url) == web.objects[url[-5:]]
            assert fs.stats()["bytes"] <= 4 * size

    reader = fork(read)
    handle = fs.prefetch(urls)
    until(lambda: handle.progress().paused and handle.progress().done == 4)
    assert fs.stats()["evictions"] == 0
    go.set()
    reader.result()
    assert handle.wait() and not handle.errors
    assert web.sent <= (count + (not ranges)) * size


def test_a_read_of_the_footer_leaves_a_file_yet_to_be_read(web, cached, data_set):
    urls, fs = data_set(3, 100 * KB), cached(max_size=200 * KB, timeout=1, connections=1)
    handle = fs.prefetch(urls)
    until(lambda: handle.progress().paused)
    fs.cat_file(urls[0], -8)
    assert not handle.wait()
    assert fs.is_cached(urls[0])
    fs.cat_file(urls[0])
    until(handle.done)


@pytest.mark.parametrize("order", ["every other", "backwards"])
def test_readers_that_stray_from_the_order_never_hang(web, cached, data_set, order):
    urls, fs = data_set(60, 10 * KB), cached(max_size=50 * KB)
    handle = fs.prefetch(urls)
    until(lambda: handle.progress().paused)
    for url in urls[::2] if order == "every other" else urls[::-1]:
        assert fs.cat_file(url) == web.objects[url[-5:]]
    until(lambda: handle.progress().done > 30)
    handle.cancel()


def test_a_read_never_hangs_behind_two_paused_prefetches_of_its_file(web, cached, data_set):
    urls, fs = data_set(2, 10 * KB), cached(max_size=10 * KB)
    assert fs.prefetch(urls[0]).wait()
    handle = fs.prefetch([urls[1]] * 2)
    until(lambda: handle.progress().paused)
    assert fs.cat_file(urls[1]) == web.objects["d/001"]
    handle.cancel()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("prefetch", [False, True])
def test_passes_over_twice_the_cache_hit_about_half(web, cached, data_set, prefetch, shuffle):
    urls, fs, rng = data_set(60, KB), cached(max_size=30 * KB), random.Random(0)
    for number in range(3):
        if shuffle:
            rng.shuffle(urls)
        sent = web.sent
        handle = fs.prefetch(urls if prefetch else [])
        for url in urls:
            until(lambda url=url: not prefetch or fs.is_cached(url))
            fs.cat_file(url)
        assert handle.wait()
        assert web.sent - sent <= (37 * KB if number else 60 * KB)


def test_a_copy_that_is_evicted_while_it_is_checked_is_fetched_again(web, cached):
    url, fs = web.put("a", b"data"), cached()
    fs.cat_file(url)
    web.route = lambda handler, name: (handler.command == "HEAD" and fs.clear_cache(), name)[1]
    assert fs.prefetch(url).wait() and fs.is_cached(url)


def test_a_new_data_set_displaces_an_old_one(web, cached, data_set):
    fs, old, new = cached(max_size=10 * KB), data_set(10, KB), data_set(10, KB, "e")
    for urls, passes in ((old, 2), (new, 1), (old, 3)):
        for url in urls * passes:
            fs.cat_file(url)
        assert all(map(fs.is_cached, urls))


def test_the_window_of_a_dead_process_is_released(web, cached, data_set, fork):
    urls, fs = data_set(4, 10 * KB), cached(max_size=20 * KB)
    prefetcher = fork(lambda: fs.prefetch(urls[:3]).wait())
    until(lambda: all(map(fs.is_cached, urls[:2])))
    fs.cat_file(urls[3])
    assert not fs.is_cached(urls[3])
    prefetcher.kill()
    fs.cat_file(urls[3])
    assert fs.is_cached(urls[3])


@pytest.mark.parametrize("cause", ["too large", "full disk", "no folder"])
def test_a_loop_gets_the_files_that_cannot_be_cached(web, noise, tmp_path, cause):
    (tmp_path / "file").touch()
    options = {
        "too large": {"max_size": KB},
        "full disk": {"min_free": "1000 PB"},
        "no folder": {"cache_storage": tmp_path / "file" / "cache"},
    }[cause]
    large, small = web.put("large", noise(MB)), web.put("small", b"x")
    handle = fsspec.filesystem("ssdcache", target_protocol="http", **options).prefetch(
        [large, small]
    )
    assert sorted(handle) == [large, small]
    assert "not cached" in str(handle.errors[large])


def test_a_loop_that_reads_nothing_gets_more_files_than_fit(web, cached, data_set, monkeypatch):
    monkeypatch.setattr(prefetch, "_STALLED", 0.01)
    urls = data_set(40, KB)
    handle = cached(max_size=3 * KB).prefetch(urls)
    assert sorted(handle) == urls
    handle.cancel()


def test_a_prefetch_mends_a_damaged_copy(web, cached, copies):
    url, fs = web.put("a", b"data"), cached(check="never")
    fs.cat_file(url)
    copies()[0].write_bytes(b"junk")
    assert not fs.is_cached(url)
    assert fs.prefetch(url).wait() and fs.is_cached(url)


def test_reading_one_small_column_moves_the_window(web, cached, data_set):
    urls, fs = data_set(2, MB), cached(max_size=MB, connections=1)
    handle = fs.prefetch(urls)
    until(lambda: handle.progress().paused)
    fs.cat_file(urls[0], 5000, 6000)
    assert handle.wait() and fs.is_cached(urls[1])


def test_a_paused_prefetch_of_unknown_lengths_does_not_keep_asking(web, cached, data_set):
    web.ranges = web.lengths = False
    urls, fs = data_set(3, MB), cached(max_size=3 * MB // 2, connections=1)
    handle = fs.prefetch(urls)
    for url in urls[:2]:
        until(lambda url=url: fs.is_cached(url) and handle.progress().paused)
        fs.cat_file(url)
    until(handle.done)
    assert not handle.errors and len(web.requests) <= 7


def test_a_slow_file_does_not_hold_up_the_others_in_a_full_cache(
    web, cached, data_set, monkeypatch
):
    monkeypatch.setattr(prefetch, "_GRACE", 0.05)
    fs = cached(max_size=4 * KB)
    fs.cat(data_set(4, KB, "old"))
    urls, hold = data_set(4, KB), web.hold("d/000")
    arrivals = iter(fs.prefetch(urls))
    assert {next(arrivals) for _ in range(3)} == set(urls[1:])
    hold.release.set()
    assert list(arrivals) == urls[:1]
