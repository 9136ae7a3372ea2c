import os
import pickle
import zipfile
from pathlib import Path

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from dask._task_spec import DataNode, Task, convert_legacy_graph
from dask.array.core import getter

from dask_hybrid.resultcache.fingerprint import (
    Fingerprinter,
    Unfingerprintable,
    fingerprint,
    local,
    revalidate,
)


def rewrite(path):
    """Other bytes, with the same size and modification time."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        first = file.read(1)
        file.seek(0)
        file.write(bytes([first[0] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_watches(make, file):
    before = pickle.loads(pickle.dumps(fingerprint(*make())))
    assert fingerprint(*make()) == before
    assert revalidate(before.inputs)
    rewrite(file)
    assert not revalidate(before.inputs)
    assert fingerprint(*make()).digest != before.digest


NAMINGS = {
    "relative": lambda: "data/a1.txt",
    "absolute": lambda: os.path.abspath("data/a1.txt"),
    "line of a list": lambda: "data/a1.txt\r\n",
    "Path": lambda: Path("data/a1.txt"),
    "this folder": lambda: Path(),
    "bytes": lambda: b"data/a1.txt",
    "folder": lambda: "data",
    "glob": lambda: "d*/*.txt",
    "recursive glob": lambda: "**/a1.txt",
    "template": lambda: "data/a{}.txt",
    "percent template": lambda: "data/a%01d.txt",
    "home": lambda: "~/data/a1.txt",
    "variable": lambda: "$HOME/data/a1.txt",
    "file URL": lambda: Path("data/a1.txt").absolute().as_uri(),
    "dict key": lambda: {"data/a1.txt": 1},
    "set": lambda: {"data/a1.txt"},
    "string array": lambda: np.array(["data/a1.txt"]),
    "column": lambda: pd.DataFrame({"path": ["data/a1.txt"]}),
    "OpenFile": lambda: fsspec.open("data/a1.txt"),
    "OpenFiles": lambda: fsspec.open_files("data/*"),
    "mapper": lambda: fsspec.get_mapper("data"),
    "DirFileSystem": lambda: fsspec.filesystem("dir", path="data", target_protocol="file"),
    "DirEntry": lambda: list(os.scandir("data")),
    "chained": lambda: fingerprint("data/a1.txt"),
    "chained without files": lambda: fingerprint("data/a1.txt", files=False),
}


@pytest.mark.parametrize("name", NAMINGS.values(), ids=NAMINGS)
def test_a_named_file_is_watched(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("data").mkdir()
    Path("data/a1.txt").write_text("one")
    assert_watches(lambda: [name()], "data/a1.txt")


CODE = {
    "literal": ("def step(x): return open('w1.txt').read()", "w1.txt"),
    "constant": ("P = 'w1.txt'\ndef step(x): return open(P).read()", "w1.txt"),
    "f-string": ("def step(i): return open(f'w{i:01d}.txt').read()", "w1.txt"),
    "suffix": ("def step(name): return open(name + '.txt').read()", "w1.txt"),
    "prefix": ("P = '../w'\ndef step(i): return open(P + str(i) + '.txt').read()", "../w1.txt"),
    "parent": ("import os\nstep = lambda x: open(os.path.join('..', 'w1.txt'))", "../w1.txt"),
    "listing": ("import os\ndef step(x): return [open(f) for f in os.listdir('.')]", "w1.txt"),
    "environment": ("import os\ndef step(x): return open(os.getenv('WEIGHTS'))", "w1.txt"),
    "appended and read": ("P = 'w1.txt'\ndef step(x): return open(P, 'a'), open(P)", "w1.txt"),
    "beside the code": (
        "from pathlib import Path\ndef step(x): return open(Path(__file__).parent / 'w1.txt')",
        "../code/w1.txt",
    ),
}


@pytest.mark.parametrize(("source", "file"), CODE.values(), ids=CODE)
def test_a_file_that_the_code_names_is_watched(project, source, file, monkeypatch):
    monkeypatch.setenv("WEIGHTS", "".join(["w1", ".txt"]))
    project.write(job=source)
    Path(file).write_text("one")
    assert_watches(lambda: [project.load().step], file)


@pytest.mark.parametrize(
    ("derived", "given", "file"),
    [
        ("Path(p).with_suffix('.txt')", "d/a.png", "d/a.txt"),
        ("p.replace('.png', '.txt')", "d/a.png", "d/a.txt"),
        ("p + '.txt'", "d/a.png", "d/a.png.txt"),
        ("f'{p}.txt'", "d/b", "d/b.txt"),
    ],
)
def test_a_file_that_differs_from_an_argument_by_its_suffix_is_watched(
    project, derived, given, file
):
    project.write(job=f"from pathlib import Path\ndef step(p): return open({derived}).read()")
    Path("d").mkdir()
    for name in ("d/a.png", file):
        Path(name).write_text("one")
    assert_watches(lambda: [project.load().step, fingerprint(given)], file)


def test_the_name_of_a_keyword_is_not_that_of_a_file(project):
    Path("out").write_text("one")
    project.write(job="def step(f, x): return f(x, out=x)")
    assert not fingerprint(project.load().step).inputs


def test_separators_and_the_middle_of_a_path_name_nothing(project):
    project.write(job="def step(a, b): return a.split('/'), a.split('.'), f'{a}/usr/{b}', '.*'")
    Path(".hidden").touch()
    assert fingerprint(project.load().step).inputs == ()


@pytest.mark.parametrize("name", ["later", "later.txt", "late*"])
def test_a_file_that_appears_counts(name):
    before = fingerprint(name)
    assert before.inputs == ()
    Path(name.replace("*", "r")).touch()
    assert "appeared" in before.change()
    assert fingerprint(name) != before


@pytest.mark.parametrize("change", [Path.unlink, lambda file: file.rename("data/sub/b")])
def test_removing_or_renaming_within_a_folder_counts(change):
    Path("data/sub").mkdir(parents=True)
    Path("data/sub/a").touch()
    Path("data/sub/loop").symlink_to("..")
    before = fingerprint("data")
    change(Path("data/sub/a"))
    assert fingerprint("data") != before


def test_moving_a_link_between_twins_counts():
    for name in "ab":
        Path(name).write_text(name)
    Path("latest").symlink_to("a")
    before = fingerprint("latest")
    Path("latest").unlink()
    Path("latest").symlink_to("b")
    assert fingerprint("latest") != before


def test_writes_in_quick_succession_all_count():
    digests = set()
    for digit in range(10):
        Path("a").write_text(str(digit))
        digests.add(fingerprint("a").digest)
    assert len(digests) == 10


def test_a_relative_path_means_another_file_in_another_folder(monkeypatch):
    Path("other").mkdir()
    for name in ("a.txt", "other/a.txt"):
        Path(name).write_text("one")
    planned = fingerprint("a.txt")
    monkeypatch.chdir("other")
    assert not revalidate(planned.inputs)


def test_data_in_the_folder_of_the_cache_is_still_watched(hybrid_directory):
    (hybrid_directory / "a").write_text("one")
    assert_watches(lambda: [hybrid_directory], hybrid_directory / "a")


def test_files_can_be_left_out():
    Path("a.txt").write_text("one")
    before = fingerprint("a.txt", files=False)
    rewrite("a.txt")
    assert fingerprint("a.txt", files=False) == before


def test_what_has_no_version_or_too_many_is_refused(monkeypatch):
    os.mkfifo("pipe")
    with pytest.raises(Unfingerprintable, match="pipe"):
        fingerprint("pipe")
    monkeypatch.setattr(local, "MOST_FILES", 1)
    with pytest.raises(Unfingerprintable, match="too many"):
        fingerprint(Path())


@pytest.mark.parametrize("name", [lambda: "zip://a::a.zip", lambda: fsspec.open("zip://a::a.zip")])
def test_an_archive_stands_for_its_members(name):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a", "one")
    assert_watches(lambda: [name()], "a.zip")


def test_a_map_is_known_by_its_file_and_its_position():
    np.arange(8).tofile("a.bin")
    array = np.memmap("a.bin", int, "r")
    assert fingerprint(array[:4]) != fingerprint(array[4:])
    assert_watches(lambda: [array[:4]], "a.bin")


def whole_task(collection):
    """The graph of a one-partition collection, as one task."""
    graph = convert_legacy_graph(dict(collection.__dask_graph__()))
    return Task.fuse(*graph.values())


FRAME = pd.DataFrame({"a": [1, 2]})
DATASET = xr.Dataset({"v": ("x", [1.0, 2.0], {"scale_factor": 2})})
WRITERS = {
    "csv": lambda: FRAME.to_csv("a.csv"),
    "parquet": lambda: FRAME.to_parquet("a.parquet"),
    "zarr/v/c/0": lambda: DATASET.to_zarr("a.zarr", consolidated=False),
    "nc": lambda: DATASET.to_netcdf("a.nc", engine="h5netcdf"),
}
READERS = {
    "read_text": ("csv", lambda: db.read_text("*.csv")),
    "read_text in blocks": ("csv", lambda: db.read_text("a.csv", blocksize=100)),
    "read_csv": ("csv", lambda: dd.read_csv("a.csv").optimize()),
    "read_parquet": ("parquet", lambda: dd.read_parquet("a.parquet").optimize()),
    "read_parquet by arrow": (
        "parquet",
        lambda: dd.read_parquet(os.path.abspath("a.parquet"), filesystem="arrow").optimize(),
    ),
    "from_zarr": ("zarr/v/c/0", lambda: da.from_zarr("a.zarr", "v")),
    "open_zarr": ("zarr/v/c/0", lambda: xr.open_zarr("a.zarr", consolidated=False).v.data),
    "open_dataset": ("nc", lambda: xr.open_dataset("a.nc", engine="h5netcdf", chunks={}).v.data),
    "h5py": ("nc", lambda: da.from_array(h5py.File("a.nc")["v"], lock=True)),
}


@pytest.mark.parametrize(("kind", "read"), READERS.values(), ids=READERS)
def test_the_file_behind_a_reader_is_watched(kind, read):
    WRITERS[kind]()
    task = whole_task(read())
    assert fingerprint(whole_task(read())) == fingerprint(task)
    assert [each.url for each in fingerprint(task).inputs] == [os.path.abspath(f"a.{kind}")]
    assert_watches(lambda: [task], f"a.{kind}")


def node(array):
    return Fingerprinter().of(DataNode("", array))


def test_a_zarr_array_that_is_used_whole_is_watched_whole():
    array = zarr.create_array("a.zarr", data=np.ones(4), chunks=(2,))
    assert_watches(lambda: [Task(None, len, DataNode("", node(array)))], "a.zarr/c/1")


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (4, 2)}], ids=str)
@pytest.mark.parametrize("given", [lambda array: array, lambda array: DataNode("", node(array))])
def test_a_slice_of_a_zarr_array_watches_the_chunks_that_it_reads(layout, given):
    array = zarr.create_array("a.zarr", name="v", shape=(8, 2), chunks=(2, 2), dtype=int, **layout)

    def top():
        return fingerprint(Task(None, getter, given(array), (slice(0, 3), slice(None))))

    empty = top()
    array[4:] = 1
    assert top() == empty
    array[2] = 1
    assert empty.change()
    assert top() != empty


@pytest.mark.parametrize("store", ["a.zarr", "memory://watched.zarr", {}], ids=str)
def test_a_rewritten_zarr_chunk_counts(store):
    array = zarr.create_array(store, shape=(4,), chunks=(2,), dtype=int, overwrite=True)
    array[:] = 1
    before = fingerprint(array)
    assert fingerprint(array) == before
    array[3] = 2
    assert fingerprint(array) != before


def test_the_sources_of_a_virtual_hdf5_dataset_are_watched():
    with h5py.File("source.h5", "w") as source, h5py.File("view.h5", "w") as view:
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource(source.create_dataset("v", data=[1, 2]))
        view.create_virtual_dataset("v", layout)
        with pytest.raises(Unfingerprintable, match="open for writing"):
            fingerprint(view["v"])
    with h5py.File("view.h5") as view:
        assert_watches(lambda: [view["v"], view], "source.h5")


def test_an_open_handle_on_a_replaced_file_is_not_trusted():
    WRITERS["nc"]()
    with xr.open_dataset("a.nc", engine="h5netcdf", chunks={}) as old:
        os.unlink("a.nc")
        WRITERS["nc"]()
        assert "old file open" in fingerprint(whole_task(old.v.data)).change()
