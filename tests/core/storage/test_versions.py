import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from dask_hybrid.core.storage import mounts
from dask_hybrid.core.storage.versions import SpecialFileError, Version, file_version, open_file


@pytest.mark.parametrize("as_on_an_old_kernel", [False, True])
def test_every_write_changes_the_version_even_with_the_old_size_and_time(
    tmp_path, monkeypatch, as_on_an_old_kernel
):
    if as_on_an_old_kernel:
        monkeypatch.setattr("dask_hybrid.core.storage.versions._kernel_version", lambda: (5, 15))
    path, versions = tmp_path / "a", set()
    for number in range(20):
        path.write_bytes(bytes([number]))
        os.utime(path, (1e9, 1e9))
        versions.add(file_version(path))
    file, version = open_file(path)
    file.close()
    assert len(versions) == 20 and version == file_version(path)


def test_a_servers_clock_tick_is_waited_out(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "mounts", lambda: [("/", "nfs4")])
    path = tmp_path / "a"
    path.write_bytes(b"x")
    file_version(path)
    assert time.time_ns() - path.stat().st_ctime_ns > 10_000_000


def test_a_stale_answer_from_stat_is_not_believed(tmp_path, monkeypatch):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    before, status = file_version(path), path.stat()
    path.write_bytes(b"new")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *args, **kwargs: status)
        assert file_version(path) != before


@pytest.mark.parametrize("ask", [file_version, open_file])
def test_what_is_not_a_regular_file_is_refused_without_blocking(tmp_path, ask):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", os.devnull, "/proc/self/status"):
        with pytest.raises(SpecialFileError):
            ask(path)
    with pytest.raises(IsADirectoryError):
        ask(tmp_path)
    with pytest.raises(FileNotFoundError):
        ask(tmp_path / "missing")


def test_a_database_keeps_its_lock(tmp_path):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("the temporary folder is not on a block device")
    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN EXCLUSIVE')"
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("BEGIN EXCLUSIVE")
        file_version(tmp_path / "db")
        other = subprocess.run([sys.executable, "-c", write, tmp_path / "db"], capture_output=True)
    assert b"locked" in other.stderr


def test_versions_match_only_by_a_tag():
    assert Version("a", 1).matches(Version("a", None))
    assert not Version("a", 1).matches(Version("a", 2))
    assert not Version(None, 1).matches(Version(None, 1))
    assert Version(None, 1).text is None
