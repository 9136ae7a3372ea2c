import mmap
import pickle
import shutil

import dask.config
import numpy as np
import pytest

from dask_hybrid.core.storage import index as index_module
from dask_hybrid.core.storage.store import Blobs, store_at


def value(blobs, key):
    file = blobs.open(key)
    if file is None:
        return None
    with file:
        return file.read()


def only_copy(directory):
    (path,) = (
        p for p in directory.glob("*/g-*/*") if not p.name.startswith(("index", "reads", "claims"))
    )
    return path


def test_buffers_of_any_layout_are_stored_joined(tmp_path):
    blobs = Blobs(tmp_path)
    array = np.arange(12.0).reshape(3, 4)
    assert blobs.put("k", [b"head", memoryview(array), b"", memoryview(array.T)])
    assert value(blobs, "k") == b"head" + array.tobytes() + array.T.tobytes()
    assert "k" in blobs and "other" not in blobs
    assert blobs.put("k", []) and value(blobs, "k") == b""
    blobs.discard("k")
    assert blobs.open("k") is None


def test_a_mapped_value_is_neither_evicted_nor_spoilt(tmp_path):
    blobs = Blobs(tmp_path, max_size=6000)
    blobs.put("a", [b"a" * 1000])
    with blobs.open("a") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert not blobs.put("b", [b"b" * 1000])
    blobs.discard("a")
    assert mapped[:] == b"a" * 1000
    mapped.close()
    assert blobs.put("b", [b"b" * 1000])
    assert store_at(tmp_path).stats()["bytes"] == 1000


def test_a_value_that_cannot_be_stored_does_not_leave_the_old_one(tmp_path):
    blobs = Blobs(tmp_path, max_size="4 KiB")
    assert blobs.put("k", [b"old"])
    assert not blobs.put("k", [bytes(4097)])
    assert "k" not in blobs


def test_the_floor_of_free_disk_and_an_unusable_folder_refuse_values(tmp_path):
    with dask.config.set({"hybrid.cache.min-free": "1000 PB"}):
        assert not Blobs(tmp_path).put("k", [b"x"])
    (tmp_path / "file").touch()
    blobs = Blobs(tmp_path / "file" / "cache")
    assert not blobs.put("k", [b"x"])
    assert blobs.open("k") is None


def test_a_truncated_value_is_a_miss_and_is_cleared(tmp_path):
    blobs = Blobs(tmp_path)
    blobs.put("k", [b"0123456789"])
    only_copy(tmp_path).write_bytes(b"01234")
    assert blobs.open("k") is None
    assert store_at(tmp_path).stats()["bytes"] == 0


@pytest.mark.parametrize("harm", ["purge", "lose index", "garble index", "empty index"])
def test_the_store_starts_afresh_when_its_books_are_harmed(tmp_path, harm):
    blobs = Blobs(tmp_path / "c")
    blobs.put("old", [b"old"])
    (index,) = tmp_path.glob("c/*/g-*/index")
    if harm == "purge":
        shutil.rmtree(tmp_path / "c")
    elif harm == "lose index":
        index.unlink()
    else:
        store_at(tmp_path / "c").index.disconnect()
        index.write_bytes(b"rubbish" * 999 if harm == "garble index" else b"")
    assert blobs.open("old") is None
    assert blobs.put("new", [b"new"])
    assert only_copy(tmp_path / "c").read_bytes() == b"new"


def test_a_reboot_drops_only_what_may_not_have_reached_the_disk(tmp_path, monkeypatch):
    blobs, index = Blobs(tmp_path), store_at(tmp_path).index
    blobs.put("settled", [b"settled"])
    with index.transaction() as db:
        db.execute("UPDATE entries SET written = written - 1000")
    blobs.put("recent", [b"recent"])
    index.disconnect()
    monkeypatch.setattr(index_module, "_boot_id", lambda: "another")
    assert "recent" not in blobs
    assert value(blobs, "settled") == only_copy(tmp_path).read_bytes() == b"settled"


def test_a_pickled_store_takes_the_defaults_of_where_it_lands(tmp_path):
    pickled = pickle.dumps(Blobs())
    with dask.config.set({"hybrid.cache.directory": tmp_path}):
        pickle.loads(pickled).put("k", [b"x"])
    assert "k" in Blobs(tmp_path)
