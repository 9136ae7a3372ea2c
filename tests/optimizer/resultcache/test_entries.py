import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pandas as pd
import pytest

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import assert_never_stored, hits, run
from tests.optimizer.steps import called


def entry_files(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return [each for each in files if each.read_bytes()[:8] == b"DHRESULT"]


def overwrite(file, data):
    file.chmod(0o600)
    file.write_bytes(data)


def test_a_value_comes_back_as_it_was():
    def make():
        arrays = [
            np.arange(6).reshape(2, 3).T,
            np.arange(9)[::2],
            np.empty(0),
            np.array(["a"], "O"),
        ]
        return pd.DataFrame({"a": [1.5, 2], "b": ["x", "y"]}), arrays, None, lambda: 3

    run(make)
    (frame, arrays, nothing, function), is_hit = run(make)
    pd.testing.assert_frame_equal(frame, make()[0])
    np.testing.assert_equal(arrays, make()[1])
    assert (nothing, function(), is_hit) == (None, 3, True)


@pytest.mark.parametrize(("size", "mapped"), [(10, False), (200_000, True)])
def test_arrays_are_aligned_and_writing_to_them_leaves_the_entry_alone(size, mapped):
    cached = dh.cache(dask.delayed(lambda: [np.ones(3, "u1"), np.ones(size)])())
    cached.compute()
    _, array = cached.compute()
    assert array.ctypes.data % 64 == 0
    array[:] = 7
    assert (cached.compute()[1] == 1).all()
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    assert isinstance(owner, mmap.mmap) == mapped


def test_a_flipped_byte_or_a_cut_anywhere_is_a_miss(hybrid_directory, calls):
    cached = dh.cache(dask.delayed(lambda: called("made") or np.arange(3))())
    cached.compute()
    sound = entry_files(hybrid_directory)[0].read_bytes()
    flipped = [sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :] for i in range(0, len(sound), 7)]
    for count, damaged in enumerate([*flipped, b"", sound[:10], sound[:-1], sound + b"\0"], 2):
        (file,) = entry_files(hybrid_directory)
        overwrite(file, damaged)
        assert dh.explain(cached).entries[0] == 1
        assert (cached.compute().tolist(), calls["made"]) == ([0, 1, 2], count)


def test_an_entry_under_another_name_is_a_miss(hybrid_directory):
    run(abs, 1), run(abs, 2)
    first, second = entry_files(hybrid_directory)
    overwrite(first, second.read_bytes())
    assert [run(abs, n)[0] for n in (1, 2)] == [1, 2]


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
    values = dh.cache(dask.delayed(np.ones)(200_000))
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: values.compute().sum(), range(12))) == {200_000}
