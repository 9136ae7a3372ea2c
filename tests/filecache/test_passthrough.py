import os
import subprocess
import sys

import dask.config
import fsspec
import pytest
from fsspec.tests import abstract


class Mounted(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, cached):
        return cached("file", auto_mkdir=True)

    @pytest.fixture
    def fs_path(self, tmp_path_factory):
        return str(tmp_path_factory.mktemp("target"))


class TestCopy(abstract.AbstractCopyTests, Mounted):
    pass


class TestGet(abstract.AbstractGetTests, Mounted):
    pass


class TestPut(abstract.AbstractPutTests, Mounted):
    pass


class TestPipe(abstract.AbstractPipeTests, Mounted):
    pass


class TestOpen(abstract.AbstractOpenTests, Mounted):
    pass


def write(fs, path):
    with fs.open(path, "wb") as file:
        file.write(b"new")


def in_transaction(fs, path):
    with fs.transaction:
        write(fs, path)
        assert fs.cat_file(path) == b"old"


WRITES = {
    "open": lambda fs, root, local: write(fs, f"{root}/d/a"),
    "transaction": lambda fs, root, local: in_transaction(fs, f"{root}/d/a"),
    "text": lambda fs, root, local: fs.write_text(f"{root}/d/a", "new"),
    "pipe": lambda fs, root, local: fs.pipe({f"{root}/d/a": b"new"}),
    "put": lambda fs, root, local: fs.put(f"{local}/", f"{root}/d", recursive=True),
    "put_file": lambda fs, root, local: fs.put_file(f"{local}/a", f"{root}/d/a"),
    "copy": lambda fs, root, local: fs.cp(f"{root}/e/*", f"{root}/d/"),
    "mv": lambda fs, root, local: fs.mv(f"{root}/e/a", f"{root}/d/a"),
    "rm": lambda fs, root, local: fs.rm(f"{root}/d", recursive=True),
    "rm_file": lambda fs, root, local: fs.rm_file(f"{root}/d/a"),
}


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("target", ["file", "s3"])
def test_a_write_or_delete_drops_the_copy(request, cached, tmp_path, target, how):
    if target == "s3":
        root = request.getfixturevalue("bucket")
        fs = cached("s3", check="never", **request.getfixturevalue("s3_options"))
    else:
        root, fs = tmp_path / "root", cached("file", check="never", auto_mkdir=True)
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "a").write_bytes(b"new")
    fs.pipe({f"{root}/d/a": b"old", f"{root}/e/a": b"new"})
    assert fs.cat_file(f"{root}/d/a") == b"old" and fs.is_cached(f"{root}/d/a")
    WRITES[how](fs, root, tmp_path / "local")
    assert not fs.is_cached(f"{root}/d/a")
    if how.startswith("rm"):
        with pytest.raises(FileNotFoundError):
            fs.cat_file(f"{root}/d/a")
    else:
        assert fs.cat_file(f"{root}/d/a") == b"new"


def test_a_write_reaches_a_process_that_has_the_old_copy_open(cached, tmp_path, fork):
    path, fs = tmp_path / "a", cached("file")
    path.write_bytes(b"old")
    with fs.open(path) as file:
        fork(lambda: write(fs, path)).result()
        assert (fs.cat_file(path), file.read()) == (b"new", b"old")


def test_urls_keep_their_target(tmp_path):
    for url in (f"ssdcache::file://{tmp_path}/a", "ssdcache::http://127.0.0.1:1/a?b=c"):
        fs, path = fsspec.core.url_to_fs(url)
        assert fs.unstrip_protocol(path) == url and fs._strip_protocol(url) == path
    with fsspec.open_files(f"ssdcache::{tmp_path}/new/*.txt", "wt", num=2) as files:
        for file in files:
            file.write("text")
    assert (tmp_path / "new" / "1.txt").read_text() == "text"


def test_settings_apply_to_new_filesystems_and_arguments_override_them(tmp_path):
    def limit(**options):
        return fsspec.filesystem("ssdcache", target_protocol="file", **options).stats()["max_size"]

    assert limit() is None
    with dask.config.set({"hybrid.cache.max-size": "10 GB"}):
        assert (limit(), limit(max_size="1kB")) == (10**10, 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs one filesystem"),
        ({"target_protocol": "file", "max_size": "lots"}, "max_size is 'lots'"),
        ({"target_protocol": "file", "check": "often"}, "check is 'often'"),
        ({"target_protocol": "file", "maxsize": 1}, "Did you mean max_size"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fsspec.filesystem("ssdcache", **options)


def test_the_prefix_needs_no_import_and_brings_no_distributed(web):
    script = (
        "import sys, fsspec\n"
        "with fsspec.open(sys.argv[1]) as file: print(file.read(), 'distributed' in sys.modules)\n"
        "file.fs.prefetch(sys.argv[2])"
    )
    web.hold("slow")
    urls = [f"ssdcache::{web.put(name, b'data')}" for name in ("a", "slow")]
    done = subprocess.run([sys.executable, "-c", script, *urls], capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == (f"b'data' False{os.linesep}", "", 0)
