"""Reads that leave no record in Python, and ``inputs=``."""

import ctypes
import importlib
import mmap
import os
import subprocess
from functools import partial
from pathlib import Path

import dask
import dask.bag as db
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_hybrid as dh
from dask_hybrid.optimizer.resultcache.recording import native
from tests.optimizer.resultcache.runs import (
    assert_never_stored,
    assert_notices,
    hits,
    rewrite,
    run,
    unhashed,
    write,
)

cv2 = pytest.importorskip("cv2")
counts_bytes = pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/io"), reason="the kernel does not count a thread's reads"
)


def mask_of(image):
    return str(image).replace("image", "mask")


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["v"] = [1]


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["v"][:]


FORMATS = {
    "png": (lambda path: cv2.imwrite(path, np.ones((2, 2), "u1")), lambda path: cv2.imread(path)),
    "h5": (write_hdf5, read_hdf5),
    "parquet": (lambda path: pq.write_table(pa.table({"v": [1]}), path), pq.read_table),
}


@pytest.fixture(params=FORMATS)
def pair(request):
    """An image's path, and a native reader. Its mask is beside it."""
    writer, reader = FORMATS[request.param]
    image = f"image.{request.param}"
    writer(image), writer(mask_of(image))
    return image, reader


def test_a_named_file_counts(pair):
    image, reader = pair
    assert_notices(lambda: rewrite(image), reader, image)


def test_a_derived_mask_is_not_stored_until_it_is_declared(pair, caplog):
    image, reader = pair

    def load(path, unused=None):
        return reader(path), reader(mask_of(path))

    assert_never_stored(caplog, "dh.step(inputs=...), such as mask.", load, image)
    change = partial(rewrite, mask_of(image))
    assert_notices(change, load, image, 1, inputs=lambda path: [mask_of(path)])


def test_a_mask_that_python_looked_for_counts(pair):
    image, reader = pair
    load = lambda path: os.path.exists(mask_of(path)) and reader(mask_of(path))  # noqa: E731
    assert_notices(partial(rewrite, mask_of(image)), load, image)


def test_a_missing_mask_that_appears_is_noticed():
    load = lambda path: cv2.imread(mask_of(path)) is None  # noqa: E731
    assert [run(load, "image.png") for _ in range(2)] == [(True, False), (True, True)]
    cv2.imwrite("mask.png", np.ones((2, 2), "u1"))
    assert run(load, "image.png") == (False, False)


def test_a_folder_that_a_reader_is_given_counts_whole():
    os.mkdir("table")
    add = lambda name: pq.write_table(pa.table({"v": [1]}), f"table/{name}")  # noqa: E731
    add("0")
    assert_notices(partial(add, "1"), pq.read_table, "table")


def test_the_profile_sees_it_so_explain_gives_the_advice_and_it_works(caplog):
    for name in ("image.png", "mask.png"):
        cv2.imwrite(name, np.ones((2, 2), "u1"))

    def load(path):
        return cv2.imread(mask_of(path))

    def explain(**options):
        return dh.explain(db.from_sequence(["image.png"]).map(dh.step(load, cache=True, **options)))

    with dask.config.set({"hybrid.optimizer.profile-budget": "30s"}):
        assert explain().entries == (0, 0)
        assert "load calls cv2.imread on a file that no argument" in str(explain())
        assert explain(inputs=mask_of).entries == (1, 0)
    assert not caplog.text


def test_a_reader_that_was_imported_by_name_needs_declared_inputs_unless_it_is_the_step(caplog):
    imread = cv2.imread
    cv2.imwrite("image.png", np.ones((2, 2), "u1"))
    assert_never_stored(caplog, "holds cv2.imread itself", lambda path: imread(path), "image.png")
    assert_notices(lambda: rewrite("image.png"), lambda path: imread(path), "image.png", inputs=[])
    image = dask.delayed(dh.step(imread, cache=True))("image.png")
    dh.optimize(image)[0].compute()
    assert dh.explain(image).entries == (1, 1)


def read_in_c(path):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 18)
    fd = libc.open(os.fsencode(path), os.O_RDONLY)
    count = libc.read(fd, buffer, len(buffer))
    libc.close(fd)
    return buffer.raw[:count]


@counts_bytes
@pytest.mark.parametrize(("size", "calls_made"), [(100_000, 1), (3, 2)])
def test_bytes_that_nothing_explains_are_a_sign(size, calls_made, caplog):
    write("mask", "x" * size)
    load = dh.step(lambda name: read_in_c(mask_of(name)), cache=True)
    bag = db.from_sequence(["image"] * calls_made, npartitions=1).map(load)
    dh.optimize(bag)[0].compute()
    assert dh.explain(bag).entries == (1, 0)
    assert "reads from files that Python did not open" in caplog.text


@counts_bytes
@pytest.mark.parametrize("other", ["data/a.idx", "tables/t"])
def test_with_an_unknown_reader_sidecars_and_named_folders_count(other):
    write("data/a.bin", "x" * 100_000), write(other)
    load = lambda path, tables: read_in_c(path)  # noqa: E731
    assert_notices(partial(rewrite, other), load, "data/a.bin", Path("tables"))


def map_in_c(path):
    """A reader that gives no sign at all."""
    libc = ctypes.CDLL(None)
    if (fd := libc.open(os.fsencode(path), os.O_RDONLY)) < 0:
        return None
    try:
        return mmap.mmap(fd, 0, prot=mmap.PROT_READ)[:]
    finally:
        os.close(fd)


REACHABLE = {
    "folder": (lambda n: os.path.join("data", f"{n}.bin"), 1, "data/1.bin"),
    "Path": (lambda n, root=Path("data"): root / str(n), 1, "data/1"),
    "folder as argument": (lambda root: f"{root}/usr/a", "data", "data/usr/a"),
    "f-string": (lambda n: f"data/part-{n}", 1, "data/part-1"),
    "template": ("data/{:02d}.bin".format, 1, "data/01.bin"),
    "suffix": (lambda n: f"{n}.bin", 1, "1.bin"),
    "sidecar": (lambda path: Path(path).with_suffix(".idx"), "images/a.png", "images/a.idx"),
    "word": (lambda _: "weights", 1, "weights"),
    "variable": (lambda n: f"{os.environ['ROOT']}/{n}", 1, "data/1"),
}


@pytest.mark.parametrize("is_there", [True, False])
@pytest.mark.parametrize(("path_of", "argument", "file"), REACHABLE.values(), ids=REACHABLE)
def test_with_an_unlisted_library_all_that_the_names_reach_counts(
    path_of, argument, file, is_there, monkeypatch
):
    monkeypatch.setenv("ROOT", "data")
    write("images/a.png"), os.makedirs("data")
    if is_there or file == "weights":
        write(file)
    assert_notices(lambda: write(file, "two"), lambda x: map_in_c(path_of(x)), argument)


def test_declared_inputs_narrow_that_again():
    write("data/a")
    load, inputs = lambda name: map_in_c(f"data/{name}"), lambda name: f"data/{name}"
    run(load, "a", inputs=inputs)
    write("data/b")
    assert hits(load, "a", inputs=inputs)


def test_the_rest_of_a_path_is_not_taken_for_a_folder():
    load = dh.step(lambda root: map_in_c(f"{root}/usr") or map_in_c(root + "/etc"), cache=True)
    call = dask.delayed(load)("absent")
    dh.optimize(call)[0].compute()
    assert (dh.explain(call).entries, dh.explain(call).files) == ((1, 1), ())


def test_only_compiled_libraries_that_are_not_listed_may_read_unseen():
    assert not native.may_read_unseen(["numpy.linalg", "zlib", "loguru", "cv2", "absent"])
    assert native.may_read_unseen(["numpy", "tornado.web"])


def test_a_file_beside_the_code_counts(project):
    project.write(job="import os\nstep = lambda: os.path.join(os.path.dirname(__file__), 'w.bin')")
    write(project.root / "w.bin")
    assert_notices(partial(rewrite, project.root / "w.bin"), project.load().step)


@counts_bytes
def test_a_few_bytes_in_a_first_call_make_the_named_folder_count():
    write("model/a", "old")
    outside = unhashed(read=read_in_c)
    call = partial(run, lambda folder: outside.read(f"{folder}/a"), "model")
    assert [call() for _ in range(2)] == [(b"old", False), (b"old", True)]
    write("model/a", "new")
    assert call() == (b"new", False)


def test_a_reader_that_the_step_imports_is_watched(project, monkeypatch, caplog):
    project.write(late_reader="def read(path): return 1")
    monkeypatch.setitem(native.READERS, "late_reader", "read")
    outside = unhashed(imported=importlib.import_module)
    write("a")
    run(lambda name: outside.imported("late_reader").read(name.lower()), "A")
    assert "calls late_reader.read on a file that no argument" in caplog.text


@counts_bytes
def test_an_import_hides_no_bytes_and_adds_none(project, caplog):
    project.write(first="#" * 100_000, second="")
    outside = unhashed(imported=importlib.import_module)
    run(lambda: outside.imported("first").__name__)
    assert not caplog.text.count("not cached")
    write("a", "x" * 100_000)
    run(lambda name: outside.imported("second") and read_in_c(name.lower()), "A")
    assert "reads from files that Python did not open" in caplog.text


def test_another_process_is_a_sign(caplog):
    write("mask")
    load = lambda name: subprocess.check_output(["cat", mask_of(name)])  # noqa: E731
    assert_never_stored(caplog, "starts another process", load, "image")
    assert_notices(lambda: rewrite("mask"), load, "image", inputs=mask_of)


@pytest.mark.parametrize(
    "inputs",
    [
        "masks/a.png",
        Path("masks"),
        "masks/*.png",
        "**/a.png",
        ["absent", lambda: None, lambda: (name for name in ["masks/a.png"])],
        lambda **kwargs: Path("manifest").read_text().split(),
    ],
)
def test_inputs_are_paths_folders_globs_lists_or_functions(inputs):
    write("masks/a.png"), write("manifest", "masks/a.png")
    assert_notices(lambda: rewrite("masks/a.png"), abs, 1, inputs=inputs)


def test_a_file_that_comes_to_match_a_declared_glob_is_noticed():
    assert_notices(lambda: write("masks/b.png"), abs, 1, inputs="masks/*.png")


def test_declaring_other_inputs_does_not_find_the_old_entry():
    run(abs, 1, inputs=[])
    assert not hits(abs, 1, inputs=["a"])


@pytest.mark.parametrize("inputs", [lambda n: 1 / 0, lambda n: n])
def test_inputs_that_fail_cost_only_the_caching(inputs, caplog):
    assert_never_stored(caplog, "must give paths, globs or URLs", abs, 1, inputs=inputs)
