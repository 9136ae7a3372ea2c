"""What a step reads on this machine through Python."""

import argparse
import contextlib
import glob
import os
import pickle
import shutil
import sqlite3
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import cloudpickle
import dask
import dask.bag as db
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest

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
    "for update": lambda path: open(path, "r+").close(),
    "NumPy": lambda path: np.fromfile(path, "u1"),
    "pandas": pd.read_csv,
    "fsspec": lambda path: fsspec.filesystem("file").cat(path),
    "mapper": lambda path: fsspec.get_mapper(os.path.dirname(path))[os.path.basename(path)],
    "size": os.path.getsize,
    "time": lambda path: Path(path).stat().st_mtime,
    "listing": lambda path: [each.stat().st_size for each in os.scandir(os.path.dirname(path))],
    "thread": on_a_thread,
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


def test_a_step_that_computes_through_the_cache_depends_on_what_that_read():
    write("a")
    inner = dh.step(lambda name: read(name.lower()), cache=True)

    def outer(name):
        return dh.optimize(dask.delayed(inner)(name))[0].compute()

    outer("A")
    assert_notices(lambda: rewrite("a"), outer, "A")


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


@pytest.mark.parametrize(
    "probe", [try_to_read, os.path.exists, os.path.lexists, lambda path: os.access(path, os.R_OK)]
)
def test_a_missing_file_that_appears_is_noticed(probe):
    assert_notices(lambda: write(MASK), lambda image: probe(mask_of(image)), "data/images/a1.txt")


@pytest.mark.parametrize(
    "look",
    [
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


def test_moving_a_link_between_folders_is_noticed():
    os.mkdir("a"), os.mkdir("b"), os.symlink("a", "latest")
    move = lambda: [os.unlink("latest"), os.symlink("b", "latest")]  # noqa: E731
    assert_notices(move, os.path.realpath, "latest")


def test_a_file_that_the_step_makes_once_and_then_reads_counts():
    def load(name):
        if not os.path.exists(name.lower()):
            write(name.lower())
        return read(name.lower())

    assert_notices(lambda: write("a", "corrected"), load, "A")


def test_a_folder_that_the_step_makes_once_and_then_lists_counts():
    def names(folder):
        os.makedirs(folder, exist_ok=True)
        return os.listdir(folder)

    assert_notices(lambda: write("labels/a"), names, "labels")


def test_a_folder_whose_name_starts_as_the_caches_does_is_an_input():
    write("ssdcache-videos/a")
    assert_notices(lambda: rewrite("ssdcache-videos/a"), read, "ssdcache-videos/a")


def test_a_step_that_changes_the_working_directory_is_not_stored(caplog):
    def probe():
        with contextlib.chdir(".."):
            return os.path.exists("a")

    assert_never_stored(caplog, "changes the working directory", probe)


def test_a_function_of_os_that_was_imported_by_name_hides_nothing(caplog):
    stat = os.stat
    write("a")
    assert_never_stored(caplog, "holds os.stat itself", lambda name: stat(name.lower()), "A")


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
        assert run(count, "A") == ((0,), False)
        assert hits(count, "A") or journal == "wal"  # A reader may touch the log.
        writer.execute("insert into t values (1)")
        assert run(count, "A") == ((1,), False)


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
    "long list": lambda: [*map(str, range(100)), MASK],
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

    def step(log):
        loguru.logger.trace("called")
        with open(log, "a") as file:
            file.write("called")
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as scratch:
            shutil.copy(scratch.name, folder)
            return [read(Path(folder, name)) for name in os.listdir(folder)]

    write("calls.log")
    try:
        run(step, "calls.log")
        write("calls.log", "more"), loguru.logger.trace("more")
        assert hits(step, "calls.log")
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
        write(name, then)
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


def test_the_spies_pass_for_what_they_replace_and_leave_afterwards():
    before = os.stat, threading.Thread.start, dict(vars(fsspec.AbstractFileSystem))
    os.symlink("absent", "link")

    def step():
        shutil.copy2("link", "copy", follow_symlinks=False)
        return pickle.loads(pickle.dumps(os.stat)).__name__, os.stat in os.supports_fd

    assert run(step)[0] == ("stat", True)
    assert os.stat is before[0]
    assert (threading.Thread.start, dict(vars(fsspec.AbstractFileSystem))) == before[1:]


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
