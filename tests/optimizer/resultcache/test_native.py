"""Reads that leave no record in Python, and ``inputs=``."""

import ctypes
import multiprocessing
import os
import pkgutil
import sqlite3
import subprocess
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import bokeh
import dask
import dask.bag as db
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import tornado
import xarray as xr
from PIL import ImageFont

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import (
    assert_never_stored,
    assert_notices,
    hits,
    rewrite,
    run,
    write,
)
from tests.optimizer.steps import logged

cv2 = pytest.importorskip("cv2")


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
    "mtx": (lambda path: scipy.io.mmwrite(path, np.eye(2)), lambda path: scipy.io.mmread(path)),
}


@pytest.fixture(params=FORMATS)
def pair(request):
    """An image's path, and a native reader. Its mask is beside it."""
    writer, reader = FORMATS[request.param]
    image = f"image.{request.param}"
    writer(image), writer(mask_of(image))
    return image, reader


def test_a_native_reader_is_stored_only_with_inputs_and_its_arguments_then_count(pair, caplog):
    image, reader = pair
    assert_never_stored(caplog, "list them in inputs=", reader, image)
    assert_notices(lambda: rewrite(image), reader, image, inputs=[])


def test_a_derived_mask_counts_once_it_is_declared(pair):
    image, reader = pair

    def load(path, unused=None):
        return reader(path), reader(mask_of(path))

    change = partial(rewrite, mask_of(image))
    assert_notices(change, load, image, 1, inputs=lambda path: [mask_of(path)])


def read_in_c(path):
    return ctypes.CDLL(None).access(os.fsencode(path), os.R_OK)


def imported_late(path):
    import h5py

    return h5py.is_hdf5(path)


REACHES = {
    "by name": lambda path, imread=cv2.imread: imread(path) is None,
    "imported late": imported_late,
    "ctypes": read_in_c,
    "package data": lambda path: path or pkgutil.get_data("tests", path),
    "SQLite": lambda path: sqlite3.connect(":memory:").close(),
    "pandas": lambda path: path or pd.read_parquet(path),
    "a reader chosen by name": lambda path: path or getattr(pd, f"read_{path}")(path),
    "a font": lambda path: path or ImageFont.truetype(path),
    "xarray's groups": lambda path: path or xr.open_groups(path),
    "Dask": lambda path: path or dd.read_parquet(path, filesystem="arrow"),
    "an unknown compiled package": lambda path: tornado.version,
    "a package that requires one": lambda path: bokeh.__version__,
}


@pytest.mark.parametrize("function", REACHES.values(), ids=REACHES)
def test_however_code_reaches_a_native_reader_it_needs_inputs(function, caplog):
    assert_never_stored(caplog, "list them in inputs=", function, "absent")


def test_the_rest_of_a_library_that_has_readers_needs_none():
    shrink = lambda: (cv2.resize(np.ones((4, 4)), (2, 2)), pa.array([1]))  # noqa: E731
    assert [hits(shrink), hits(shrink)] == [False, True]


def test_the_inputs_of_one_step_do_not_vouch_for_another(caplog):
    first = dask.delayed(dh.step(lambda: cv2.imread("absent") is None))()
    assert_never_stored(caplog, "reaches cv2.imread", abs, first, inputs=[])


@pytest.mark.parametrize("place", ["images", "http://127.0.0.1:1/a.png", None])
def test_no_inputs_is_not_believed_of_a_folder_a_url_or_a_table(place, caplog):
    table = [f"images/{n}.png" for n in range(70)]
    write(table[0])
    load = lambda where: False if table else cv2.imread(where)  # noqa: E731
    if place:
        table.clear(), table.append(1)
    assert_never_stored(caplog, "list those that it reads", load, place, inputs=[])


def test_a_native_writer_is_never_stored(caplog):
    save = lambda: cv2.imwrite("out" + str(1) + ".png", np.ones((2, 2), "u1"))  # noqa: E731
    assert_never_stored(caplog, "would not write the file", save, inputs=[])


def test_the_profile_sees_it_so_explain_gives_the_advice_and_it_works(caplog):
    for name in ("image.png", "mask.png"):
        cv2.imwrite(name, np.ones((2, 2), "u1"))

    def load(path):
        return cv2.imread(mask_of(path))

    def explain(**options):
        return dh.explain(db.from_sequence(["image.png"]).map(dh.step(load, cache=True, **options)))

    with dask.config.set({"hybrid.optimizer.profile-budget": "30s"}):
        assert explain().entries == (0, 0)
        assert "load reaches cv2.imread" in str(explain())
        assert explain(inputs=mask_of).entries == (1, 0)
    assert not logged(caplog)


def test_a_file_beside_the_code_counts(project):
    project.write(job="import os\nstep = lambda: os.path.join(os.path.dirname(__file__), 'w.bin')")
    write(project.root / "w.bin")
    assert_notices(partial(rewrite, project.root / "w.bin"), project.load().step)


def spawn():
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    child.kill()
    child.join()


@pytest.mark.parametrize(
    "start", [lambda: subprocess.call(["true"]), lambda: os.system(":"), spawn]
)
def test_a_step_that_starts_a_process_is_never_stored(start, caplog):
    assert_never_stored(caplog, "starts another process", start, inputs=[])


def test_a_pool_of_processes_that_is_kept_may_have_started_them_earlier(caplog):
    pool = cache(lambda: ProcessPoolExecutor(1))
    assert_never_stored(caplog, "uses concurrent.ProcessPoolExecutor", lambda: bool(pool()))


@pytest.mark.parametrize(
    "inputs",
    [
        "masks/a.png",
        Path("masks"),
        "masks/*.png",
        "**/a.png",
        [lambda: None, lambda: (name for name in ["masks/a.png"])],
        lambda **kwargs: Path("manifest").read_text().split(),
    ],
)
def test_inputs_are_paths_folders_globs_lists_or_functions(inputs):
    write("masks/a.png"), write("manifest", "masks/a.png")
    assert_notices(lambda: rewrite("masks/a.png"), abs, 1, inputs=inputs)


@pytest.mark.parametrize(
    "inputs",
    ["mask/*.png", "mask/**", "mask", ["masks", Path("a.png")], "memory://a", lambda n: f"{n}.png"],
)
def test_a_misspelt_input_stores_nothing(inputs, caplog):
    write("masks/a.png")
    assert_never_stored(caplog, "inputs= names what does not exist", abs, 1, inputs=inputs)


def test_a_loader_is_renewed_also_while_an_input_is_missing():
    def rewritten(value):
        with h5py.File("models/a.h5", "w") as file:
            file["x"] = value
        return run(lambda name: model(name), "a", inputs=["models", "overrides/*"])

    @cache
    def model(name):
        with h5py.File(f"models/{name}.h5") as file:
            return int(file["x"][()])

    Path("models").mkdir()
    assert [rewritten(1), rewritten(2)] == [(1, False), (2, False)]


def test_a_file_that_only_some_samples_have_is_noticed_through_a_glob():
    write("1.png")
    assert_notices(lambda: write("1.mask"), abs, 1, inputs=lambda n: f"{n}.*")


def test_a_file_that_comes_to_match_a_declared_glob_is_noticed():
    write("masks/a.png")
    assert_notices(lambda: write("masks/b.png"), abs, 1, inputs="masks/*.png")


def test_declaring_other_inputs_does_not_find_the_old_entry():
    write("a")
    run(abs, 1, inputs=[])
    assert not hits(abs, 1, inputs=["a"])


@pytest.mark.parametrize("inputs", [lambda n: 1 / 0, lambda n: n])
def test_inputs_that_fail_cost_only_the_caching(inputs, caplog):
    assert_never_stored(caplog, "must give paths, globs or URLs", abs, 1, inputs=inputs)
