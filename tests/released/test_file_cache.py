"""The releases' copies are used, but for those that the first got wrong: see `write_untrusted`."""

import os
import tarfile
from pathlib import Path

import fsspec
import pytest

from dask_hybrid.core.storage import mounts
from tests.released import programs
from tests.released.write_untrusted import MEMBER, MEMBER_URL, WEAK_URL, open_url, tar_in_memory
from tests.servers import web_store

SAMPLES = Path(__file__).parent / "samples"


def unpack(name, cache, release="v1"):
    with tarfile.open(SAMPLES / release / name) as tar:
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


@pytest.mark.parametrize("disk", ["ext4", "nfs4"])
@pytest.mark.parametrize("release", ["v1", "v2"])
def test_copies_are_confirmed_and_not_fetched_again(tmp_path, monkeypatch, release, disk):
    monkeypatch.setattr(mounts, "mounts", lambda: [("/", disk)])
    assert unpack("cache.tar.gz", tmp_path, release)["results"] == 2
    with web_store() as proxy:  # It answers for the server that the copies came from.
        proxy.objects, proxy.etags, proxy.modified = programs.COPIES, False, 1e9
        for name, data in programs.COPIES.items():
            fs, path = open_url(programs.url_of(name), tmp_path, proxy=proxy.url)
            assert fs.cat_file(path) == data
    assert [method for method, _, _ in proxy.requests] == ["HEAD", "HEAD"]
