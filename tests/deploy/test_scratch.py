import os

import dask.config
import pytest

from dask_hybrid.core import config
from dask_hybrid.core.storage import mounts
from dask_hybrid.deploy import machine


@pytest.fixture
def place(tmp_path, monkeypatch):
    """The cache's parent folder, on a node whose mounts are `tmp_path`'s folders."""
    kinds = {"nfs": "nfs4", "ram": "tmpfs", "ssd": "ext4", "spill": "xfs"}
    table = [("/", "ext4"), *((str(tmp_path / name), kind) for name, kind in kinds.items())]
    monkeypatch.setattr(mounts, "mounts", lambda: table)

    def place(home="spill", cache=None, local=None, **environ):
        for name, value in environ.items():
            monkeypatch.setenv(name, str(tmp_path / value))
        settings = {"hybrid.directory": str(tmp_path / home), "hybrid.cache.directory": cache}
        with dask.config.set(settings):
            machine.place_cache(local and str(tmp_path / local))
            return os.path.relpath(config.cache_directory().parent, tmp_path)

    return place


def test_a_workstation_keeps_its_default(place):
    assert place(TMPDIR="ssd") == "spill"


def test_a_job_uses_its_scratch(place):
    assert place(SLURM_JOB_ID="1", TMPDIR="ssd") == "ssd"


def test_a_network_home_is_avoided_even_behind_a_link(place, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "nfs")
    assert place(home="link", TMPDIR="ssd") == "ssd"


@pytest.mark.parametrize(("local", "chosen"), [("spill", "spill"), ("nfs", "ssd"), ("ram", "ssd")])
def test_the_local_directory_is_used_if_it_is_a_local_disk(place, local, chosen):
    assert place(local=local, TMPDIR="ssd") == chosen


def test_a_chosen_folder_is_expanded_here(place):
    assert place(cache="${FAST}/c", FAST="ram", SLURM_JOB_ID="1", TMPDIR="ssd") == "ram"


def test_a_variable_that_the_node_lacks_does_not_become_a_folder(place, caplog):
    assert place(cache="$NO_SUCH_NAME/c", TMPDIR="ssd") == "ssd"
    assert "$NO_SUCH_NAME, which is not set" in caplog.text


@pytest.mark.parametrize("taken_by", ["a link", "a file", "another user"])
def test_a_name_in_the_scratch_folder_that_is_not_ours_is_passed_over(
    tmp_path, monkeypatch, caplog, taken_by
):
    taken = tmp_path / f"dask-hybrid-{os.getuid()}"
    if taken_by == "another user":
        taken.mkdir()
        users = iter([os.geteuid() + 1, os.geteuid()] * 2)
        monkeypatch.setattr(os, "geteuid", lambda: next(users))
    else:
        taken.symlink_to(tmp_path) if taken_by == "a link" else taken.touch()
    for _ in ("one worker", "the next"):
        with dask.config.set({"hybrid.cache.directory": None}):
            machine.place_cache(str(tmp_path))
            assert config.cache_directory() == tmp_path / f"{taken.name}-1"
            assert config.cache_directory().stat().st_mode & 0o777 == 0o700
    assert f"Not using {taken} " in caplog.text
