"""A name that exists is never a pattern."""

from pathlib import Path

import fsspec
import pytest

NAMES = ("scan[1].tif", "scan1.tif", "run[2]/a.tif", "run2/a.tif")


@pytest.fixture(params=["file", "memory"])
def folder(request, cached, tmp_path):
    fs, root = cached(request.param), f"{tmp_path}/in"
    for name in NAMES:
        fs.makedirs(fs._parent(f"{root}/{name}"), exist_ok=True)
        fs.pipe_file(f"{root}/{name}", name.encode())
    yield fs, root
    fs.rm(root, recursive=True)


def contents(fs, root):
    return {path.removeprefix(f"{root}/"): fs.cat_file(path).decode() for path in fs.find(root)}


def test_such_a_file_is_read(folder, tmp_path):
    fs, root = folder
    path = f"{root}/scan[1].tif"
    with fs.local_path(path) as local:
        assert Path(local).read_text() == "scan[1].tif"
    assert fs.cat(path) == b"scan[1].tif" and fs.cat([path]) == {path: b"scan[1].tif"}
    assert fs.glob(path) == list(fs.prefetch(path)) == [path]
    fs.get(path, str(tmp_path / "saved"))
    assert (tmp_path / "saved").read_text() == "scan[1].tif"
    assert fs.glob(f"{root}/scan[12].tif") == [f"{root}/scan1.tif"]


def test_such_a_folder_is_listed(folder, tmp_path):
    fs, root = folder
    inside = [f"{root}/run[2]/a.tif"]
    assert fs.glob(f"{root}/run[2]/*.tif") == list(fs.prefetch(f"{root}/run[2]")) == inside
    fs.get(f"{root}/run[2]", str(tmp_path / "saved"), recursive=True)
    assert (tmp_path / "saved/a.tif").read_text() == "run[2]/a.tif"


def test_they_alone_are_copied_moved_and_deleted(folder):
    fs, root = folder
    fs.copy(f"{root}/scan[1].tif", f"{root}/copied")
    fs.mv(f"{root}/run[2]", f"{root}/moved", recursive=True)
    fs.rm(f"{root}/scan[1].tif")
    kept = {name: name for name in ("scan1.tif", "run2/a.tif")}
    assert contents(fs, root) == kept | {"copied": "scan[1].tif", "moved/a.tif": "run[2]/a.tif"}


def test_such_a_local_file_is_uploaded(folder, tmp_path):
    fs, root = folder
    for name in NAMES[:2]:
        (tmp_path / name).write_text(f"local {name}")
    fs.put(str(tmp_path / "scan[1].tif"), f"{root}/one")
    fs.put([str(tmp_path / "scan[1].tif")], f"{root}/run2/")
    assert fs.cat_file(f"{root}/one") == b"local scan[1].tif"
    assert fs.cat_file(f"{root}/run2/scan[1].tif") == b"local scan[1].tif"


def test_such_a_url_is_opened(web):
    for name in NAMES[:2]:
        web.put(name, name.encode())
    (file,) = fsspec.open_files(f"ssdcache::{web.url}/scan[1].tif")
    with file as opened:
        assert opened.read() == b"scan[1].tif"


def test_a_name_is_no_pattern_just_because_its_server_failed_once(web, cached):
    web.put("d/scan1.tif", b"other")
    url, web.faults = web.put("d/scan[1].tif", b"this"), [503]
    assert cached().cat(url) == b"this"
