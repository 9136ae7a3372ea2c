import io
import os
import pickle
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from dask_hybrid.core.storage.copies import BLOCK
from tests.servers import until

MB = 1 << 20


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * MB + 5])
def test_an_object_crosses_the_network_once(web, cached, noise, size):
    url, fs = web.put("a", noise(size)), cached()
    assert fs.cat_file(url) == noise(size)
    asked = len(web.requests) + 1  # its check
    with fs.open(url) as file:
        assert (file.size, file.read(), file.read()) == (size, noise(size), b"")
    assert (web.sent, len(web.requests), fs.is_cached(url)) == (size, asked, True)
    stats = fs.stats()
    assert [stats[k] for k in ("files", "hits", "misses")] == [1, 1, 1]
    assert stats["bytes"] == stats["bytes_fetched"] == size


@pytest.mark.parametrize("max_size", [None, 1000])
def test_any_seeks_and_reads_agree_with_a_real_file(web, cached, noise, max_size):
    data, rng = noise(2 * MB + 17), random.Random(1)
    model = io.BytesIO(data)
    with cached(max_size=max_size).open(web.put("a", data)) as file:
        for _ in range(200):
            if rng.random() < 0.3:
                move = rng.choice([(rng.randrange(len(data) + 9), 0), (-rng.randrange(MB), 2)])
                assert file.seek(*move) == model.seek(*move)
            count = rng.choice([0, 1, 100, 40_000, 300_000])
            ours, theirs = bytearray(count), bytearray(count)
            assert file.read(count) == model.read(count)
            assert file.readline() == model.readline()
            assert (file.readinto(ours), ours) == (model.readinto(theirs), theirs)
            assert file.tell() == model.tell()


def test_ranges_are_slices(web, cached, noise):
    data = noise(MB)
    url, fs = web.put("a", data), cached()
    cuts = [(None, 5), (5, None), (-7, None), (3, -3), (9, 9), (9, 2), (2 * MB, None), (-2 * MB, 4)]
    starts, ends = map(list, zip(*cuts, strict=True))
    assert fs.cat_ranges([url] * len(cuts), starts, ends) == [data[a:b] for a, b in cuts]
    assert web.sent == MB
    good, bad = fs.cat_ranges([url, url + "x"], 0, 3)
    assert good == data[:3] and isinstance(bad, FileNotFoundError)
    assert fs.cat([url, url + "x"], on_error="omit") == {url: data}
    with pytest.raises(FileNotFoundError):
        fs.cat([url, url + "x"])


def test_a_footer_and_a_column_do_not_pull_in_the_file(web, cached, noise):
    data = noise(MB) * 40
    url, fs = web.put("a", data), cached(max_size=50 * MB)
    with fs.open(url) as file:
        file.seek(-8, os.SEEK_END)
        assert file.read() == data[-8:]
        file.seek(7 * MB + 3)
        assert file.read(MB + 9) == data[7 * MB + 3 : 8 * MB + 12]
    assert fs.stats()["bytes"] == web.sent <= MB + 3 * BLOCK
    assert not fs.is_cached(url)


def test_a_read_does_not_wait_for_the_rest_of_a_copy_in_progress(web, cached, noise):
    data = noise(6 * MB)
    url, fs = web.put("a", data), cached(connections=2)
    hold = web.hold("a", 5 * BLOCK)
    handle = fs.prefetch(url)
    assert hold.reached.wait(30)
    with fs.open(url) as file:
        assert file.read(5 * BLOCK) == data[: 5 * BLOCK]
        assert fs.cat_file(url, -100) == data[-100:]
        assert not handle.done()
        hold.release.set()
        assert file.read() == data[5 * BLOCK :]
    assert handle.wait() and web.sent == len(data)


def test_a_sequential_reader_is_read_ahead_of(web, cached, noise):
    with cached().open(web.put("a", noise(8 * MB))) as file:
        for _ in range(4):
            file.read(BLOCK)
        until(lambda: web.sent > MB)


def test_threads_share_one_download(web, cached, noise):
    url, fs = web.put("a", noise(3 * MB)), cached()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(fs.cat_file, [url] * 8)) == {noise(3 * MB)}
    assert web.sent == 3 * MB


def test_a_file_pickles_as_its_url_and_position(web, cached, noise):
    url, fs = web.put("a", noise(MB)), cached()
    with fs.open(url) as file:
        file.read(10)
        pickled = pickle.dumps(file)
    assert len(pickled) < 1000
    with pickle.loads(pickled) as file:
        assert file.read() == noise(MB)[10:]
    web.put("a", noise(MB, 1))
    cached(check="always").cat_file(url)
    with pytest.raises(OSError, match="has changed"):
        pickle.loads(pickled)


def test_text_compression_and_archives_stack_on_it(web, noise):
    web.put("a.txt", "é\r\nb\n".encode())
    with fsspec.open(f"ssdcache::{web.url}/a.txt", "rt") as file:
        assert list(file) == ["é\n", "b\n"]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("big", noise(8 * MB))
        zipped.writestr("small", b"inside")
    with fsspec.open(f"zip://small::ssdcache::{web.put('a.zip', archive.getvalue())}") as file:
        assert file.read() == b"inside"
    assert web.sent < MB


def test_get_saves_files_and_fills_the_cache(web, cached, noise, tmp_path):
    urls, fs = [web.put(f"d/{i}", noise(5 * MB * i, i)) for i in range(2)], cached()
    fs.get(urls, str(tmp_path / "out") + "/")
    assert [(tmp_path / "out" / str(i)).read_bytes() for i in range(2)] == [b"", noise(5 * MB, 1)]
    assert all(map(fs.is_cached, urls))
    with pytest.raises(FileNotFoundError):
        fs.get_file(f"{web.url}/missing", tmp_path / "none")
    assert not (tmp_path / "none").exists()
