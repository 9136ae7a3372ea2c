import logging
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest

from dask_hybrid.resultcache import results
from dask_hybrid.resultcache.fingerprint import fingerprint
from dask_hybrid.storage.blobs import Blobs


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results._report.cache_clear()


def never():
    raise AssertionError("a hit must run nothing")


def stored(value, **settings):
    key = fingerprint("key")
    assert results.load_or_compute(key, lambda: value, **settings) is value
    return key


def test_a_hit_runs_nothing():
    frame = pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]})
    arrays = [np.arange(6).reshape(2, 3).T, np.arange(9)[::2], np.empty(0), np.array(["a"], "O")]
    key = stored({"frame": frame, "arrays": arrays, "nothing": None, "function": lambda: 3})
    value = results.load_or_compute(key, never)
    pd.testing.assert_frame_equal(value["frame"], frame)
    np.testing.assert_equal(value["arrays"], arrays)
    assert (value["nothing"], value["function"]()) == (None, 3)


def test_a_miss_is_a_key_error():
    assert not results.contains("0" * 64)
    with pytest.raises(KeyError):
        results.load("0" * 64)


@pytest.mark.parametrize(("size", "mapped"), [(10, False), (200_000, True)])
def test_arrays_are_aligned_and_writing_to_them_leaves_the_entry_alone(size, mapped):
    key = stored([np.ones(3, "u1"), np.ones(size)])
    _, array = results.load(key.digest)
    assert array.ctypes.data % 64 == 0
    array[:] = 7
    assert (results.load(key.digest)[1] == 1).all()
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    assert isinstance(owner, mmap.mmap) == mapped


def test_every_flipped_byte_and_every_cut_is_a_miss():
    key, blobs = stored(np.arange(3)), Blobs()
    name = results._key(key.digest)
    with blobs.open(name) as file:
        sound = file.read()
    flipped = [sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :] for i in range(0, len(sound), 3)]
    for damaged in [*flipped, b"", sound[:10], sound[:-1], sound + b"\0"]:
        assert blobs.put(name, [damaged])
        with pytest.raises(KeyError):
            results.load(key.digest)
    assert results.load_or_compute(key, lambda: 5) == results.load(key.digest) == 5


def test_an_entry_under_another_name_is_a_miss():
    with Blobs().open(results._key(stored(1).digest)) as file:
        Blobs().put(results._key("other"), [file.read()])
    with pytest.raises(KeyError):
        results.load("other")


def test_a_plan_that_is_run_after_its_input_changed_neither_reads_nor_writes(caplog):
    file = Path("a.txt")
    file.write_text("old")
    key = fingerprint(file)
    results.load_or_compute(key, file.read_text)
    file.write_text("new")
    assert results.load_or_compute(key, file.read_text) == "new"
    assert results.load(key.digest) == "old"
    assert "a.txt changed" in caplog.text


def test_an_input_that_changes_and_changes_back_during_the_work_stores_nothing():
    file = Path("a.txt")
    file.write_text("old")
    key = fingerprint(file)

    def compute():
        file.write_text("new")
        seen = file.read_text()
        file.write_text("old")
        return seen

    assert results.load_or_compute(key, compute) == "new"
    assert not results.contains(key.digest)


def test_a_cache_inside_a_watched_folder_does_not_invalidate_itself():
    with dask.config.set({"hybrid.cache.directory": "inside"}):
        Path("a").touch()
        results.load_or_compute(fingerprint(Path()), lambda: 1)
        assert results.load_or_compute(fingerprint(Path()), never) == 1


@pytest.mark.parametrize("value", [threading.Lock(), iter([1]), np.ones(100_000)], ids=type)
def test_a_value_that_cannot_be_stored_is_returned_with_one_warning(value, caplog):
    with caplog.at_level(logging.WARNING, results.logger.name):
        for _ in range(2):
            assert not results.contains(stored(value, max_size="100 kB").digest)
    assert caplog.text.count("computed but not cached") == 1


def test_a_failure_is_raised_as_it_is_and_not_stored():
    key = fingerprint("key")
    with pytest.raises(KeyError, match="mine") as caught:
        results.load_or_compute(key, lambda: {}["mine"])
    assert caught.value.__context__ is None
    assert not results.contains(key.digest)


def test_the_directory_can_be_given(tmp_path):
    key = stored(1, directory=tmp_path / "ssd")
    assert not results.contains(key.digest)
    assert results.load(key.digest, directory=tmp_path / "ssd") == 1


def test_racing_writers_and_readers_see_whole_values():
    key = fingerprint("key")

    def total(_):
        return results.load_or_compute(key, lambda: np.ones(200_000)).sum()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(total, range(12))) == {200_000}
