"""A name that exists is never a pattern."""

from contextlib import nullcontext, suppress
from pathlib import Path

import fsspec
import pytest

NAMES = ("scan[1].tif", "scan1.tif", "run[2]/a.tif", "run2/a.tif")


@pytest.fixture(params=["file", "memory", "s3"])
def folder(request, cached, tmp_path):
    if request.param == "s3":
        fs = cached("s3", **request.getfixturevalue("s3_options"))
        root = f"{request.getfixturevalue('bucket')}/in"
    else:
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


def test_a_pattern_in_such_a_folder_deletes_nothing_elsewhere(folder):
    fs, root = folder
    fs.pipe_file(f"{root}/run2/b.png", b"kept")
    with pytest.raises(FileNotFoundError):
        fs.rm(f"{root}/run[2]/*.png")
    assert fs.cat_file(f"{root}/run2/b.png") == b"kept"


def test_a_name_that_a_transaction_writes_is_no_pattern_later_in_it(folder):
    fs, root = folder
    with fs.transaction:
        for name in ("scan[0-1].tif", "scan[1-2].tif"):
            fs.pipe_file(f"{root}/{name}", b"new")
        fs.rm(f"{root}/scan[0-1].tif")
        fs.mv(f"{root}/scan[1-2].tif", f"{root}/moved")
    assert contents(fs, root) == {name: name for name in NAMES} | {"moved": "new"}


@pytest.mark.parametrize(("source", "into"), [("scan[1].tif", "scan[1].tif"), ("*.tif", "")])
def test_a_move_to_the_same_place_keeps_the_files(folder, source, into):
    fs, root = folder
    fs.mv(f"{root}/{source}", f"{root}/{into}")
    assert contents(fs, root) == {name: name for name in NAMES}


@pytest.mark.parametrize("pattern", ["*", "s*"])
def test_a_move_keeps_a_destination_that_its_pattern_matches(folder, pattern):
    fs, root = folder
    fs.makedirs(f"{root}/sub", exist_ok=True)
    fs.mv(f"{root}/{pattern}", f"{root}/sub/")
    moved = NAMES if pattern == "*" else NAMES[:2]
    assert contents(fs, root) == {f"sub/{name}" if name in moved else name: name for name in NAMES}


@pytest.mark.parametrize("pattern", ["*", "*.tif"])
def test_a_move_into_a_folder_that_is_missing_loses_nothing(folder, pattern):
    fs, root = folder
    fs.pipe_file(f"{root}/a", b"a")
    with suppress(FileNotFoundError):  # Some filesystems make the folder.
        fs.mv(f"{root}/{pattern}", f"{root}/missing/", recursive=True)
    assert sorted(contents(fs, root).values()) == sorted([*NAMES, "a"])


@pytest.mark.parametrize(
    ("source", "into"),
    [(["run*/a.tif"], ""), (["run*/a.tif"], "run2/"), ("**/*.tif", "run2/")],
)
def test_a_move_that_would_overwrite_its_own_files_is_refused(folder, source, into):
    fs, root = folder
    fs.pipe_file(f"{root}/a.tif", b"a")
    source = f"{root}/{source}" if isinstance(source, str) else [f"{root}/{source[0]}"]
    with pytest.raises(ValueError, match="Nothing was moved"):
        fs.mv(source, f"{root}/{into}")
    assert contents(fs, root) == {name: name for name in NAMES} | {"a.tif": "a"}


def test_such_a_local_folder_is_moved_with_its_links_and_permissions(cached, tmp_path):
    for name in ("run[1]", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "run[1]/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "run[1]/private").touch(0o600)
    cached("file").mv(f"{tmp_path}/run[1]", f"{tmp_path}/moved")
    assert (tmp_path / "moved/link").is_symlink()
    assert (tmp_path / "moved/private").stat().st_mode & 0o777 == 0o600


def test_a_move_passes_over_an_empty_folder_of_an_object_store(cached, s3_options, bucket):
    fs = cached("s3", **s3_options)
    fs.fs.call_s3("put_object", Bucket=bucket, Key="in/empty/")
    fs.pipe({f"{bucket}/in/{name}": b"x" for name in "ab"})
    fs.mv(f"{bucket}/in/*", f"{bucket}/out/", recursive=True)
    assert contents(fs, bucket) == {"out/a": "x", "out/b": "x"}


def test_of_two_files_that_are_fetched_to_one_name_the_last_stays(cached, tmp_path):
    sources = {f"{tmp_path}/a/x": b"a" * 20_000_000, f"{tmp_path}/b/x": b"b"}
    fs = cached("file", auto_mkdir=True)
    fs.pipe(sources)
    fs.get(list(sources), f"{tmp_path}/saved/")
    assert (tmp_path / "saved/x").read_bytes()[:2] == b"b"


def test_such_a_folder_is_never_fetched_to_outside_its_destination(cached, tmp_path):
    fs, root = cached("memory"), f"{tmp_path}/run[1]"
    fs.pipe_file(f"{root}/../mine", b"theirs")
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(ValueError, match="outside"):
        fs.get(root, f"{tmp_path}/saved", recursive=True)
    assert (tmp_path / "mine").read_text() == "mine"
    fs.rm_file(f"{root}/../mine")


@pytest.mark.parametrize("how", ["rm", "mv"])
def test_what_lies_below_maxdepth_is_left(folder, how):
    fs, root = folder
    for name in ("run2/deep", "to"):
        fs.makedirs(f"{root}/{name}", exist_ok=True)
    fs.pipe_file(f"{root}/run2/deep/b", b"kept")
    arguments = [f"{root}/run?"] if how == "rm" else [f"{root}/run?", f"{root}/to/"]
    getattr(fs, how)(*arguments, recursive=True, maxdepth=2)
    assert contents(fs, f"{root}/run2") == {"deep/b": "kept"}


@pytest.mark.parametrize("name", ["a", "a[1]"])
def test_a_pattern_deletes_a_link_and_not_what_it_leads_to(cached, tmp_path, name):
    for folder in ("in/sub", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    try:
        cached("file").rm(f"{tmp_path}/in/*", recursive=True)
        assert not list((tmp_path / "in").iterdir())
    except OSError as error:  # Older releases of fsspec refuse to delete a link to a folder.
        assert "symbolic link" in str(error)
    assert (tmp_path / "elsewhere" / name).exists()


@pytest.mark.parametrize("in_transaction", [False, True])
def test_such_a_local_file_is_uploaded(folder, tmp_path, in_transaction):
    fs, root = folder
    for name in NAMES[:2]:
        (tmp_path / name).write_text(f"local {name}")
    with fs.transaction if in_transaction else nullcontext():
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
