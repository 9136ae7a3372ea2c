"""A map-style Dataset gives what looking up each index in turn gives, as under DataLoader."""

import gzip
import importlib
import os
import socket
import sqlite3
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import cache

import dask
import h5py
import numpy as np
import pytest
from distributed import Client

import dask_hybrid as dh
from tests.clusters import LOCAL
from tests.stream.pipelines import flat

LINES = [f"{n} Grüße aus Köln" for n in range(200)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
OFFSETS = np.cumsum([0, *(len(line.encode()) + 1 for line in LINES)]).tolist()


@pytest.fixture(autouse=True)
def by_default(alone):
    with dask.config.set(scheduler=None):
        yield


class Dataset:
    def __init__(self, lookup, held=None):
        self.lookup, self.held, self.count = lookup, held, len(LINES)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.lookup(self.held, index)


def line(file, index):
    file.seek(OFFSETS[index])
    os.sched_yield()
    text = file.readline().strip()
    return text if isinstance(text, str) else text.decode()


class OpensLate(Dataset):
    def __getitem__(self, index):
        self.held = self.held or self.lookup.open("rb", buffering=0)
        return line(self.held, index)


@cache
def opened(path):
    return path.open("rb", buffering=0)


def written(folder):
    (folder / "lines").write_bytes(TEXT)
    return folder / "lines"


def in_gzip(folder):
    (folder / "lines.gz").write_bytes(gzip.compress(TEXT))
    return Dataset(line, gzip.open(folder / "lines.gz"))


def in_zip(folder):
    with zipfile.ZipFile(folder / "lines.zip", "w") as archive:
        for n, text in enumerate(LINES):
            archive.writestr(str(n), text)
    return Dataset(lambda held, n: held.read(str(n)).decode(), zipfile.ZipFile(archive.filename))


def in_tar(folder):
    with tarfile.open(folder / "lines.tar", "w") as archive:
        archive.add(written(folder), "lines")
    held = tarfile.open(archive.name)  # noqa: SIM115
    return Dataset(lambda held, n: line(held.extractfile("lines"), n), held)


def in_hdf5(folder):
    with h5py.File(folder / "lines.h5", "w") as file:
        file["lines"] = LINES
    return Dataset(lambda held, n: held[n].decode(), h5py.File(folder / "lines.h5")["lines"])


def in_sqlite(folder):
    connection = sqlite3.connect(folder / "lines.db")
    connection.execute("create table lines (text)")
    connection.executemany("insert into lines values (?)", zip(LINES))
    query = "select text from lines where rowid = ? + 1"
    return Dataset(lambda held, n: held.execute(query, [n]).fetchone()[0], connection)


def behind_a_socket(_):
    ours, theirs = socket.socketpair()

    def lookup(held, n):
        theirs.send(LINES[n].encode())
        return held.recv(100).decode()

    return Dataset(lookup, ours)


def in_a_cache_of_files(folder):
    opened(path := written(folder))  # as a look at the first sample leaves it
    return Dataset(lambda held, n: line(opened(held), n), path)


WAYS = {
    "text file": lambda folder: Dataset(line, written(folder).open(encoding="utf-8")),
    "unbuffered file": lambda folder: Dataset(line, written(folder).open("rb", buffering=0)),
    "writable file": lambda folder: Dataset(line, written(folder).open("r+b", buffering=0)),
    "file opened late": lambda folder: OpensLate(written(folder)),
    "cache of files": in_a_cache_of_files,
    "gzip": in_gzip,
    "zip": in_zip,
    "tar": in_tar,
    "hdf5": in_hdf5,
    "sqlite": in_sqlite,
    "socket": behind_a_socket,
}


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 1, "threads_per_worker": 3, "set_as_default": False, **LOCAL}
    with Client(**options) as client:
        yield client


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("where", ["processes", "threads", "cluster"])
@pytest.mark.parametrize("way", WAYS)
def test_every_sample_is_the_right_one(way, where, tmp_path, request):
    scheduler = request.getfixturevalue("cluster") if where == "cluster" else where
    dataset = WAYS[way](tmp_path)
    with (
        dask.config.set(scheduler=scheduler),
        dh.stream(dataset, 16) as train,
        dh.stream(dataset, 16) as validation,
    ):
        batches = list(zip(train, validation, strict=True))
        assert dataset[7] == LINES[7]
    assert [flat(each) for each in zip(*batches, strict=True)] == [LINES, LINES]


def test_what_needs_one_thread_says_why_and_a_lock_needs_none(tmp_path, caplog):
    with dh.stream(Dataset(lambda *_: os.getpid(), threading.Lock()), num_workers=1) as loader:
        assert os.getpid() not in flat(loader) and not caplog.text
    flat(dh.stream(in_sqlite(tmp_path)))
    assert "calling thread alone" in caplog.text and "sqlite3.Connection" in caplog.text


def test_a_memory_map_stays_one_in_processes_on_this_machine(cluster, tmp_path):
    def lookup(held, n):
        return held[n], held.flags.writeable, os.getppid()

    dataset = Dataset(lookup, np.asarray(np.memmap(written(tmp_path), mode="r", offset=3))[7::2])
    with dask.config.set(scheduler=cluster, num_workers=1), dh.stream(dataset, 200) as loader:
        ((values, are_copies, parents),) = loader
    assert bytes(values) == TEXT[10::2][:200]
    assert not are_copies.any() and set(parents) == {os.getpid()}


def test_a_scripts_own_open_file_is_not_copied(tmp_path):
    script = f"""
import dask_hybrid as dh
FILE = open("lines", encoding="utf-8")
class Lines:
    def __len__(self): return 200
    def __getitem__(self, n): return FILE.seek({OFFSETS}[n]) * 0 or FILE.readline().strip()
assert [line for batch in dh.stream(Lines()) for line in batch] == {LINES}
"""
    subprocess.run([sys.executable, "-c", script], cwd=written(tmp_path).parent, check=True)


@pytest.mark.parametrize("where", ["by default", "cluster"])
def test_each_epoch_sees_the_present_settings_and_length(where, tmp_path, monkeypatch, request):
    name = tmp_path.name
    (tmp_path / f"{name}.py").write_text(
        "import enum, types\n"
        "Split, CONFIG = enum.Enum('Split', 'TRAIN'), types.SimpleNamespace(scale=1)\n"
        "def scaled(n, split=Split.TRAIN): return n * CONFIG.scale * (split is Split.TRAIN)\n"
        "class Numbers:\n"
        "    OFFSET, count = 0, 2\n"
        "    def __len__(self): return self.count\n"
        "    def __getitem__(self, n): return scaled(n) + self.OFFSET\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module, scheduler = importlib.import_module(name), None
    if where == "cluster":
        scheduler = request.getfixturevalue("cluster")
    with dask.config.set(scheduler=scheduler), dh.stream(numbers := module.Numbers(), 2) as loader:
        assert flat(loader) == [0, 1]
        module.CONFIG.scale, module.Numbers.OFFSET, numbers.count = 10, 5, 3
        assert (len(loader), flat(loader)) == (2, [5, 15, 25])
        with dh.stream(numbers, num_workers=0) as second:
            second.load_state_dict(loader.state_dict())
            assert flat(second) == [5, 15, 25]


class MakesItsGeneratorLate(Dataset):
    def __init__(self, seed):
        self.seed, self.held, self.count = seed, None, 9

    def __getitem__(self, _):
        self.held = self.held or np.random.default_rng(self.seed)
        return self.held.random()


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: Dataset(lambda held, _: held.random(), np.random.default_rng(seed)),
        lambda seed: Dataset(lambda held, _: held.rand(), np.random.RandomState(seed)),
        MakesItsGeneratorLate,
    ],
)
def test_its_own_seed_counts(make):
    one, again, other = (flat(dh.stream(make(seed), num_workers=0)) for seed in (1, 1, 2))
    assert one == again and set(one).isdisjoint(other)


def test_num_workers_chooses_this_machine_and_0_the_calling_thread(cluster):
    dataset = Dataset(lambda *_: (os.getppid(), threading.get_ident()))
    with dask.config.set(scheduler=cluster):
        with dh.stream(dataset, 200, num_workers=1) as loader:
            assert set(next(iter(loader))[0]) == {os.getpid()}
        assert set(next(iter(dh.stream(dataset, 200, num_workers=0)))[1]) == {threading.get_ident()}
