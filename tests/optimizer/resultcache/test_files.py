"""What a step reads on this machine through Python."""

import argparse
import asyncio
import contextlib
import contextvars
import functools
import getpass
import glob
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from multiprocessing.pool import ThreadPool
from pathlib import Path

import cloudpickle
import dask
import dask.bag as db
import dask.dataframe as dd
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import dask_hybrid as dh
from dask_hybrid.optimizer.resultcache import input_versions
from tests.optimizer.resultcache.runs import (
    assert_never_stored,
    assert_notices,
    hits,
    rewrite,
    run,
    unhashed,
    write,
)
from tests.optimizer.steps import called

MASK = "data/masks/a1.txt"


def mask_of(image):
    return image.replace("images", "masks")


def read(path):
    return Path(path).read_text()


def on_a_thread(path):
    thread = threading.Thread(target=read, args=[path])
    thread.start()
    thread.join()


def on_a_pool(kind, path):
    with kind(1) as pool:
        return list(pool.map(read, [path]))


async def on_the_loops_pool(path):
    await asyncio.get_running_loop().run_in_executor(None, read, path)


def in_open_folder(path):
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    os.close(os.open(os.path.basename(path), os.O_RDONLY, dir_fd=folder))
    os.close(folder)


def through_own_link(path):
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.path.abspath(path), f"{folder}/link")
        return read(f"{folder}/link")


READS = {
    "dir_fd": in_open_folder,
    "own link": through_own_link,
    "open": read,
    "bytes": lambda path: os.close(os.open(os.fsencode(path), os.O_RDONLY)),
    "NumPy": lambda path: np.fromfile(path, "u1"),
    "pandas": pd.read_csv,
    "fsspec": lambda path: fsspec.filesystem("file").cat(path),
    "mapper": lambda path: fsspec.get_mapper(os.path.dirname(path))[os.path.basename(path)],
    "size by fsspec": lambda path: fsspec.filesystem("file").size(path),
    "glob": lambda path: glob.glob(path.replace("masks", "*")),
    "Path.glob": lambda path: list(Path().glob(path.replace("masks", "*"))),
    "thread": on_a_thread,
    "asyncio": lambda path: asyncio.run(on_the_loops_pool(path)),
    "executor": lambda path: on_a_pool(ThreadPoolExecutor, path),
    "pool": lambda path: on_a_pool(ThreadPool, path),
}


@pytest.mark.parametrize("reader", READS.values(), ids=READS)
def test_an_edit_to_a_file_with_a_derived_name_is_noticed(reader):
    write(MASK)
    assert_notices(
        lambda: rewrite(MASK), lambda image: reader(mask_of(image)), "data/images/a1.txt"
    )


def test_a_pool_that_others_started_reads_for_whoever_gives_it_work():
    write("a"), write("b")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        outside = unhashed(pool=pool)

        def step(name):
            return outside.pool.submit(read, name.lower()).result()

        run(step, "B")
        assert_notices(lambda: rewrite("a"), step, "A")
        assert hits(step, "B")


def test_the_inputs_of_a_step_that_is_called_in_another_thread_count():
    write("a")
    size = dh.step(lambda name: os.path.getsize(name.lower()), inputs=lambda name: name.lower())

    def outer(name):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(size, name).result()

    assert_notices(lambda: rewrite("a"), outer, "A")


def test_a_step_that_computes_through_the_cache_depends_on_what_that_read():
    write("a")
    inner = dh.step(lambda name: read(name.lower()), cache=True)

    def outer(name):
        return dh.optimize(dask.delayed(inner)(name))[0].compute()

    outer("A")
    assert_notices(lambda: rewrite("a"), outer, "A")


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_step_is_not_stored_if_what_it_computes_through_the_cache_is_not(scheduler):
    def outer(name):
        inner = dask.delayed(subprocess.check_output)(["cat", name.lower()])
        return dh.cache(inner).compute(scheduler=scheduler)

    for text in ("one", "two"):
        write("a", text)
        assert run(outer, "A") == (text.encode(), False)


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_loader_that_computes_through_the_cache_loads_again(scheduler):
    @functools.cache
    def table():
        return dh.cache(dask.delayed(lambda: read("A".lower()))()).compute(scheduler=scheduler)

    def step(number):
        return table() * number

    for text in ("one", "two"):
        write("a", text)
        assert [run(step, number)[0] for number in (1, 2)] == [text, text * 2]


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_an_edit_to_a_file_that_a_manifest_lists_is_noticed(form, calls):
    load = dh.step(lambda path: called("load") or read(path), cache=True)
    for part in range(2):
        files = [f"labels/{part}-{i}" for i in range(15)]
        for file in files:
            write(file)
        getattr(pd.DataFrame({"label": files}), f"to_{form}")(f"{part}.{form}")
    labels = getattr(dd, f"read_{form}")(f"*.{form}").label.to_bag().map(load)
    for _ in range(2):
        assert (dh.optimize(labels)[0].compute()[27], calls["load"]) == ("one", 30)
    write("labels/1-12", "two")
    assert dh.optimize(labels)[0].compute()[27] == "two"


LISTINGS = {
    "listdir": os.listdir,
    "glob": lambda folder: glob.glob(f"{folder}/*"),
    "Path.glob": lambda folder: list(Path(folder).glob("*")),
    "walk": lambda folder: list(os.walk(os.path.dirname(folder))),
    "fwalk": lambda folder: [files for _, _, files, _ in os.fwalk(folder)],
    "fsspec": lambda folder: fsspec.filesystem("file").ls(folder),
}


@pytest.mark.parametrize("lister", LISTINGS.values(), ids=LISTINGS)
@pytest.mark.parametrize("change", [lambda: write("data/masks/new"), lambda: os.unlink(MASK)])
def test_a_change_in_a_listed_folder_is_noticed(lister, change):
    write(MASK)
    assert_notices(change, lambda folder: lister(mask_of(folder)), "data/images")


def try_to_read(path):
    with contextlib.suppress(FileNotFoundError):
        return read(path)


def test_a_missing_file_that_appears_is_noticed():
    load = lambda image: try_to_read(mask_of(image))  # noqa: E731
    assert_notices(lambda: write(MASK), load, "data/images/a1.txt")


GLOBS = {
    "Path.glob": lambda: list(Path("data", "masks").glob("*")),
    "Path.rglob": lambda: list(Path("data", "masks").rglob("*")),
    "glob": lambda: glob.glob("*/masks/*"),
}


@pytest.mark.parametrize("find", GLOBS.values(), ids=GLOBS)
def test_a_folder_that_a_glob_did_not_find_is_noticed_once_it_appears(find):
    os.mkdir("data")
    assert_notices(lambda: write(MASK), find)


@pytest.mark.parametrize("path", ["out/day/_SUCCESS", "data/_SUCCESS", "a.png", "done"])
def test_an_argument_that_a_step_looked_for_in_vain_is_noticed_once_it_appears(path):
    os.mkdir("data")
    assert_notices(lambda: write(path), os.path.exists, path, inputs=[])


@pytest.mark.parametrize("text", ["bob:hush@db.example.com", "hush.pw1", "hush/K7MD/bPxR"])
@pytest.mark.parametrize("function", [len, os.path.exists])
def test_a_secret_that_reads_as_a_path_is_not_stored(text, function, hybrid_directory):
    assert [hits(function, text, inputs=[]) for _ in range(2)] == [False, True]
    files = [file for file in hybrid_directory.rglob("*") if file.is_file()]
    assert not any(b"hush" in file.read_bytes() for file in files)


def try_to_load(path):
    try:
        return np.loadtxt(path)
    except OSError:
        return None


PROBES = {
    "a reader that asks first": try_to_load,
    "exists": os.path.exists,
    "size": lambda path: os.path.lexists(path) and os.path.getsize(path),
    "Path": lambda path: Path(path).is_file(),
    "access": lambda path, access=os.access: access(path, os.R_OK),
    "link": os.path.realpath,
}


@pytest.mark.parametrize("probe", PROBES.values(), ids=PROBES)
def test_code_that_only_examines_files_needs_inputs(probe, caplog):
    load, image = lambda image: probe(mask_of(image)), "data/images/a1.txt"
    assert_never_stored(caplog, "list them in inputs=", load, image)
    os.makedirs(folder := os.path.dirname(MASK))
    assert_notices(lambda: write(MASK, "1"), load, image, inputs=folder)


def under_another_name(name):
    from os import environ as variables

    return variables.get(name)


@pytest.mark.parametrize(
    "look",
    [
        under_another_name,
        lambda name: getpass.getuser(),
        lambda name: os.environ.get(name),
        os.getenv,
        lambda name: name in os.environ,
        lambda name: os.environb.get(name.encode()),
        lambda name: os.path.expandvars(f"${name}"),
        lambda name: dict(os.environ),
    ],
)
def test_an_environment_variable_that_was_read_is_noticed(look, monkeypatch):
    assert_notices(lambda: monkeypatch.setenv("GAIN", "2"), lambda name: look(name.upper()), "gain")


@pytest.mark.parametrize("look", [lambda: Path.home(), lambda: pd.read_csv("~/a")])
def test_another_home_folder_is_noticed(look, tmp_path, monkeypatch):
    write("one/a"), write("two/a")
    monkeypatch.setenv("HOME", str(tmp_path / "one"))
    assert_notices(lambda: monkeypatch.setenv("HOME", str(tmp_path / "two")), look)


def test_another_time_zone_is_noticed_by_code_that_takes_local_times(monkeypatch):
    assert_notices(lambda: monkeypatch.setenv("TZ", "UTC+3"), lambda: datetime.fromtimestamp(0))


def test_nothing_of_the_hooks_stays_after_a_miss():
    def snapshot():
        owners = fsspec.AbstractFileSystem, np.random.bit_generator, np.random.mtrand
        return [dict(vars(each)) for each in owners], sys.getprofile()

    before = snapshot()
    assert run(lambda: np.random.default_rng(0).integers(1)) == (0, False)
    assert snapshot() == before


def test_the_environment_that_was_pickled_with_a_step_counts(monkeypatch):
    for gain in "12":
        with monkeypatch.context() as client:
            client.setenv("GAIN", gain)
            environ = pickle.loads(cloudpickle.dumps(os.environ))
        assert run(lambda environ=environ: environ["GAIN"]) == (gain, False)


def test_other_variables_do_not_count_and_values_are_not_stored(monkeypatch, hybrid_directory):
    monkeypatch.setenv("TOKEN", "hush-hush")
    run(lambda: len(os.environ["TOKEN"]))
    monkeypatch.setenv("UNRELATED", "1")
    assert hits(lambda: len(os.environ["TOKEN"]))
    files = [file for file in hybrid_directory.rglob("*") if file.is_file()]
    assert not any(b"hush-hush" in file.read_bytes() for file in files)


@pytest.mark.parametrize("path_of", [str.lower, lambda name: os.path.abspath(name.lower())])
def test_a_relative_path_means_another_file_in_another_folder(path_of, monkeypatch):
    write("a"), write("other/a")
    assert_notices(lambda: monkeypatch.chdir("other"), lambda name: read(path_of(name)), "A")


def test_moving_a_link_between_twins_is_noticed():
    write("a"), write("b")
    Path("latest").symlink_to("a")
    assert_notices(lambda: [os.unlink("latest"), os.symlink("b", "latest")], read, "latest")


def replaced_in_one_go(path):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        pass
    os.replace(file.name, path)


WRITES = {
    "new": write,
    "append": lambda path: open(path, "a").close(),
    "NumPy": lambda path: np.save(path, 1),
    "renamed": replaced_in_one_go,
    "fsspec": lambda path: fsspec.filesystem("memory").pipe(path, b""),
    "zarr": lambda path: zarr.save_array(path, np.ones(1), mode="w"),
}


@pytest.mark.parametrize("writer", WRITES.values(), ids=WRITES)
def test_a_step_that_leaves_a_file_is_not_stored(writer, caplog):
    assert_never_stored(caplog, "writes a file", lambda n: writer(f"out{n}"), 1, inputs=[])


def test_a_folder_whose_name_starts_as_the_caches_does_is_an_input():
    write("ssdcache-videos/a")
    assert_notices(lambda: rewrite("ssdcache-videos/a"), read, "ssdcache-videos/a")


def test_a_step_that_changes_the_working_directory_is_not_stored(caplog):
    def probe():
        with contextlib.chdir(".."):
            return 1

    assert_never_stored(caplog, "changes the working directory", probe)


def test_writes_in_quick_succession_all_count():
    for digit in "0123456789":
        write("a", digit)
        assert run(read, "a")[0] == digit


def test_a_member_of_an_archive_that_is_already_open_counts_by_the_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a", "one")
    filesystem = fsspec.filesystem("zip", fo="a.zip")
    assert_notices(lambda: rewrite("a.zip"), lambda name: filesystem.cat(name), "a")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_that_the_step_opens_is_noticed(journal):
    def count(name):
        with contextlib.closing(sqlite3.connect(name.lower())) as database:
            return database.execute("select count(*) from t").fetchone()

    with contextlib.closing(sqlite3.connect("a", isolation_level=None)) as writer:
        writer.executescript(f"pragma journal_mode={journal}; create table t (n)")
        assert run(count, "A", inputs=[]) == ((0,), False)
        assert hits(count, "A", inputs=[]) or journal == "wal"  # A reader may touch the log.
        writer.execute("insert into t values (1)")
        assert run(count, "A", inputs=[]) == ((1,), False)


NAMINGS = {
    "relative": lambda: MASK,
    "absolute": lambda: os.path.abspath(MASK),
    "line of a list": lambda: f"{MASK}\r\n",
    "Path": lambda: Path(MASK),
    "bytes": lambda: MASK.encode(),
    "home": lambda: f"~/{MASK}",
    "variable": lambda: f"$HOME/{MASK}",
    "file URL": lambda: Path(MASK).absolute().as_uri(),
    "dict key": lambda: {MASK: 1},
    "string array": lambda: np.array([MASK]),
    "column": lambda: pd.DataFrame({"path": [MASK]}),
    "OpenFile": lambda: fsspec.open(MASK),
    "map": lambda: np.memmap(MASK, "u1", "r"),
}


@pytest.mark.parametrize("name", NAMINGS.values(), ids=NAMINGS)
def test_a_file_that_an_argument_names_counts_though_no_read_is_seen(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(MASK)
    assert_notices(lambda: rewrite(MASK), lambda _: 1, name())


@pytest.mark.parametrize("step", [lambda: len(MASK), lambda: "data/masks/a1.txt"[0:].title()])
def test_a_file_that_a_constant_or_the_code_names_counts(step):
    write(MASK)
    assert_notices(lambda: rewrite(MASK), step)


def test_a_file_that_an_earlier_step_names_counts():
    write(MASK)
    derive = dh.step(mask_of)
    assert_notices(lambda: rewrite(MASK), len, dask.delayed(derive)("data/images/a1.txt"))


def test_a_folder_or_a_word_that_is_only_mentioned_does_not_count(tmp_path):
    settings = argparse.Namespace(out=str(tmp_path), logs=Path("logs"), home="https://127.0.0.1:1")
    vocabulary = {word: i for i, word in enumerate(["/", ".", "..", "*", "logs", "log", "/usr"])}

    def step(text):
        os.makedirs(settings.logs, exist_ok=True)
        return vocabulary[text], settings.out

    write("logs/old"), write("log")
    run(step, "logs")
    write("1.ckpt"), write("logs/new"), write("log", "more")
    assert hits(step, "logs")


def test_a_tokenizer_is_no_obstacle_and_its_vocabulary_counts():
    tokenizers = pytest.importorskip("tokenizers")
    words = ["?", ".", "/", "data", "*", *(f"##{i}" for i in range(100))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?")
    )
    os.mkdir("data")
    assert_notices(lambda: tokenizer.add_tokens(["new"]), lambda: len(tokenizer.to_str()))
    write("data/more")
    assert hits(lambda: len(tokenizer.to_str()))


def test_logs_and_scratch_files_are_no_inputs():
    loguru = pytest.importorskip("loguru")
    sink = loguru.logger.add("loguru.log", rotation="1 MB", watch=True, level="TRACE")

    def step():
        loguru.logger.trace("called")
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as scratch:
            shutil.copy(scratch.name, folder)
            return [read(Path(folder, name)) for name in os.listdir(folder)]

    try:
        run(step)
        loguru.logger.trace("more")
        assert hits(step)
    finally:
        loguru.logger.remove(sink)


def test_a_loggers_decorator_hides_no_read():
    loguru = pytest.importorskip("loguru")
    write("a")
    assert_notices(lambda: rewrite("a"), loguru.logger.catch(lambda name: read(name.lower())), "A")


def test_a_cache_inside_a_listed_folder_does_not_invalidate_itself():
    with dask.config.set({"hybrid.directory": "inside"}):
        assert_notices(lambda: write("a"), lambda: len(list(os.walk("."))) > 0)


@pytest.mark.parametrize("then", ["new", "one"])
def test_nothing_is_stored_if_an_input_changes_while_the_step_runs(then, caplog):
    def overtaken(name):
        seen = read(name)
        contextvars.Context().run(write, name, then)  # as another program would
        return seen

    write("a")
    assert_never_stored(caplog, "an input changed while it was in use", overtaken, "a")


def test_a_pipe_has_no_version(caplog):
    os.mkfifo("pipe")
    step = lambda: os.close(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK))  # noqa: E731
    assert_never_stored(caplog, "device, pipe or kernel file", step)


def test_a_declared_folder_of_too_many_files_is_refused(caplog, monkeypatch):
    monkeypatch.setattr(input_versions, "MOST_FILES", 1)
    write(MASK)
    assert_never_stored(caplog, "list those that the step reads", int, inputs="data")


def test_a_constant_that_is_altered_while_the_step_runs_is_not_stored_as_the_old(caplog):
    settings = {"gain": 1}
    another_thread = unhashed(alter=lambda: settings.update(gain=2))
    assert run(lambda: another_thread.alter() or settings["gain"]) == (2, False)
    assert "altered while the step ran" in caplog.text


def test_another_thread_finds_everything_as_it_was_while_a_miss_runs():
    memory = fsspec.filesystem("memory")

    def snapshot():
        modules = os, os.path, random, np.random, threading.Thread, ThreadPoolExecutor, h5py.File
        return [dict(vars(each)) for each in (*modules, type(os.environ))], memory.cat_file

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(snapshot).result()
        outside = unhashed(is_same=lambda: pool.submit(snapshot).result() == before)
        assert run(lambda: outside.is_same()) == (True, False)


def test_a_version_is_taken_without_opening_the_file(monkeypatch):
    write("a")
    opened, really_open = [], os.open
    monkeypatch.setattr(os, "open", lambda p, *a, **k: opened.append(p) or really_open(p, *a, **k))
    assert_notices(lambda: rewrite("a"), len, "a")
    assert "a" not in opened


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_table_of_all_the_paths_does_not_tie_each_partition_to_them_all(is_argument, calls):
    labels = {f"images/{n}.txt": n for n in range(70)}
    for path in labels:
        write(path)
    look_up = lambda path, table: called("load") or (read(path), table[path])  # noqa: E731
    load = dh.step(look_up if is_argument else lambda path: look_up(path, labels), cache=True)
    bag = db.from_sequence(labels, partition_size=10).map(load, *[labels] * is_argument)
    for expected in (70, 80):
        assert (len(dh.optimize(bag)[0].compute()), calls["load"]) == (70, expected)
        rewrite("images/0.txt")


def test_tasks_that_run_side_by_side_have_their_own_records(calls):
    outside = unhashed()

    def load(name):
        called("load")
        outside.barrier.wait(30)
        return read(name.lower())

    write("a"), write("b")
    bag = db.from_sequence("AB", npartitions=2).map(dh.step(load, cache=True))
    for parties in (2, 1):
        outside.barrier = threading.Barrier(parties)
        dh.optimize(bag)[0].compute(scheduler="threads", num_workers=2)
        rewrite("a")
    assert calls["load"] == 3
