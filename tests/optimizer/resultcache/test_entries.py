import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pandas as pd
import pytest

from dask_hybrid.core.storage.store import Blobs
from dask_hybrid.optimizer.resultcache import entries
from dask_hybrid.optimizer.resultcache.entries import Entries, Label
from dask_hybrid.optimizer.resultcache.input_versions import PATH, InputSource, Record
from tests.optimizer.resultcache.runs import assert_never_stored, hits, run

KEY = bytes(32)
RECORD = Record({InputSource(PATH, "a.txt"): "1"})


def store(value):
    Entries(Blobs()).store(KEY, value, RECORD, Label("test", []))


def load(key=KEY):
    return Entries(Blobs()).load(key, lambda record: True)


def test_a_value_comes_back_with_its_record():
    frame = pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]})
    arrays = [np.arange(6).reshape(2, 3).T, np.arange(9)[::2], np.empty(0), np.array(["a"], "O")]
    assert load() is None
    store({"frame": frame, "arrays": arrays, "nothing": None, "function": lambda: 3})
    value, record = load()
    pd.testing.assert_frame_equal(value["frame"], frame)
    np.testing.assert_equal(value["arrays"], arrays)
    assert (value["nothing"], value["function"]()) == (None, 3)
    assert record == Entries(Blobs()).record_of(KEY) == RECORD


@pytest.mark.parametrize(("size", "mapped"), [(10, False), (200_000, True)])
def test_arrays_are_aligned_and_writing_to_them_leaves_the_entry_alone(size, mapped):
    store([np.ones(3, "u1"), np.ones(size)])
    _, array = load()[0]
    assert array.ctypes.data % 64 == 0
    array[:] = 7
    assert (load()[0][1] == 1).all()
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    assert isinstance(owner, mmap.mmap) == mapped


def test_every_flipped_byte_and_every_cut_is_a_miss():
    store(np.arange(3))
    blobs, name = Blobs(), entries._key(KEY)
    with blobs.open(name) as file:
        sound = file.read()
    flipped = [sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :] for i in range(0, len(sound), 3)]
    for damaged in [*flipped, b"", sound[:10], sound[:-1], sound + b"\0"]:
        assert blobs.put(name, [damaged])
        Entries(blobs).record_of(KEY)
        assert load() is None


def test_an_entry_under_another_name_is_a_miss():
    store(1)
    with Blobs().open(entries._key(KEY)) as file:
        Blobs().put(entries._key(b"other"), [file.read()])
    assert load(b"other") is None


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: threading.Lock(), "cannot be pickled"),
        (lambda: iter([1]), "is an iterator"),
        (lambda: np.ones(100_000), "does not fit"),
    ],
)
def test_a_value_that_cannot_be_stored_is_returned_with_one_warning(make, words, caplog):
    with dask.config.set({"hybrid.cache.max-size": "100 kB"}):
        assert_never_stored(caplog, words, make)


def test_a_failure_is_raised_as_it_is():
    with pytest.raises(KeyError, match="mine") as caught:
        run(lambda: {}["mine"])
    assert caught.value.__context__ is None


def test_the_directory_can_be_given(tmp_path):
    with dask.config.set({"hybrid.cache.directory": tmp_path / "ssd"}):
        assert [hits(abs, 1), hits(abs, 1)] == [False, True]
    assert not hits(abs, 1)


def test_racing_writers_and_readers_see_whole_values():
    def total(_):
        store(np.ones(200_000))
        return found[0].sum() if (found := load()) else None  # Another writer may be at it.

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(total, range(12))) - {None} == {200_000}
