"""Copies that the first release got wrong are not served. See `write_untrusted.py`."""

import os
import tarfile
from pathlib import Path

import fsspec
import pytest

from tests.released.write_untrusted import MEMBER, MEMBER_URL, WEAK_URL, open_url, tar_in_memory

SAMPLES = Path(__file__).parent / "samples" / "v1"


def unpack(name, cache):
    with tarfile.open(SAMPLES / name) as tar:
        tar.extractall(cache, filter="data")
    (cache / "root").rename(cache / f"ssdcache-v1-{os.getuid()}")
    return fsspec.filesystem("ssdcache", target_protocol="file", cache_storage=cache).stats()


@pytest.mark.parametrize("check", ["once", "never"])
def test_a_member_of_a_tar_file_is_read_again(tmp_path, check):
    assert unpack("untrusted.tar.gz", tmp_path)["files"] == 2
    (stored,) = (p for p in tmp_path.glob("*/g-*/*") if p.stat().st_size == len(MEMBER))
    assert hash(stored.read_bytes()) != hash(MEMBER)
    with tar_in_memory():
        fs, path = open_url(MEMBER_URL, tmp_path, check=check)
        assert hash(fs.cat_file(path)) == hash(MEMBER)


def test_ranges_that_were_joined_under_a_weak_etag_are_dropped(tmp_path):
    assert unpack("untrusted.tar.gz", tmp_path)["files"] == 2
    fs, path = open_url(WEAK_URL, tmp_path, check="never")
    assert not fs.is_cached(path) and fs.stats()["files"] == 1


def test_old_entries_are_charged_their_disk_blocks(tmp_path):
    stats = unpack("cache.tar.gz", tmp_path)
    assert stats["bytes"] < stats["disk_bytes"] == 4 * 4096
