"""A map-style Dataset gives what looking up each index in turn gives, as under DataLoader.

Each worker imports this module, so it imports what is slow only where that is needed.
"""

import gzip
import importlib
import inspect
import io
import mmap
import os
import random
import socket
import sqlite3
import subprocess
import sys
import tarfile
import threading
import weakref
import zipfile
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import dask
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import logged

LINES = [f"{n} Grüße aus Köln" for n in range(200)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
OFFSETS = np.cumsum([0, *(len(line.encode()) + 1 for line in LINES)]).tolist()


@pytest.fixture(autouse=True)
def by_default(alone):
    with dask.config.set(scheduler=None, num_workers=1):
        yield


def flat(loader):
    return [sample for batch in loader for sample in batch.tolist()]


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


def in_npz(folder):
    np.savez(folder / "lines.npz", lines=LINES)
    return Dataset(lambda held, n: str(held["lines"][n]), np.load(folder / "lines.npz"))


def read_at(descriptor, n):
    return os.pread(descriptor, OFFSETS[n + 1] - OFFSETS[n] - 1, OFFSETS[n]).decode()


def reopened(descriptor, n):
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        return line(file, n)


def mapped(descriptor, n):
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as whole:
        return whole[OFFSETS[n] : OFFSETS[n + 1] - 1].decode()


def by_descriptor(lookup, folder):
    dataset = Dataset(lookup, os.open(written(folder), os.O_RDONLY))
    weakref.finalize(dataset, os.close, dataset.held)
    return dataset


class OpensADescriptor(Dataset):
    """Only its making shows the descriptor: its use has none of the usual names."""

    def __init__(self, folder):
        super().__init__(self.line, os.open(written(folder), os.O_RDONLY))
        weakref.finalize(self, os.close, self.held)

    @staticmethod
    def line(held, n):
        with io.FileIO(held, "r", False) as file:
            return line(file, n)


class CleansUp(Dataset):
    def __del__(self):
        self.held.unlink(missing_ok=True)


def with_a_cleanup(folder):
    return CleansUp(lambda held, n: held.read_text("utf-8").splitlines()[n], written(folder))


def by_hash(_):
    return Dataset(lambda held, n: held[hash(str(n))], {hash(str(n)): LINES[n] for n in range(200)})


def in_hdf5(folder):
    import h5py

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
    "descriptor": partial(by_descriptor, read_at),
    "reopened descriptor": partial(by_descriptor, reopened),
    "mapped descriptor": partial(by_descriptor, mapped),
    "own descriptor": OpensADescriptor,
    "hash": by_hash,
    "gzip": in_gzip,
    "zip": in_zip,
    "tar": in_tar,
    "npz": in_npz,
    "hdf5": in_hdf5,
    "sqlite": in_sqlite,
    "socket": behind_a_socket,
}


@pytest.fixture(scope="module")
def cluster():
    from distributed import Client

    from tests.clusters import LOCAL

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
        assert os.getpid() not in flat(loader) and not logged(caplog)
    flat(dh.stream(in_sqlite(tmp_path)))
    assert "calling thread alone" in caplog.text and "sqlite3.Connection" in caplog.text


@dataclass
class Settings:
    size: int = 3


class WithALibrarysCleanup:
    """As a Hugging Face Dataset, which has no ``__getstate__``."""

    __del__ = inspect.isclass  # any harmless function that is not the user's

    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("make", [Settings, WithALibrarysCleanup])
def test_a_harmless_id_or_cleanup_keeps_its_workers(make):
    with dh.stream(Dataset(lambda *_: os.getpid(), make()), num_workers=1) as loader:
        assert os.getpid() not in flat(loader)


def test_a_workers_copy_never_deletes_the_originals_files(tmp_path):
    with dh.stream(with_a_cleanup(tmp_path), 200) as loader:
        assert [flat(loader) for _ in range(3)] == [LINES] * 3


def test_new_workers_agree_on_the_order_of_a_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    dataset = Dataset(lambda held, n: list(held)[n], set(LINES))
    with (
        open(__file__),  # so that they are not forked
        dh.stream(dataset, 200) as one,
        dh.stream(dataset, 200) as other,
    ):
        assert flat(one) == flat(other)


def test_naming_a_function_is_no_option_for_which_workers_import_a_library():
    def legendre(*_):
        return "numpy.polynomial" in sys.modules

    legendre.__name__ = "lookup"
    importlib.import_module("numpy.polynomial.legendre")
    with open(__file__), dh.stream(Dataset(legendre), 200) as loader:  # a file, so as not to fork
        assert not any(flat(loader))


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


OWN_CODE = """
import dataclasses, functools, types, typing
import {name}.settings
from {name} import settings

@functools.lru_cache
def memoized(n): return settings.SCALE + memoized(n - 1) if n else 0
@functools.cache
def singleton(): return types.SimpleNamespace(scale=1)
@settings.traced
def by_singleton(n): return n * singleton().scale
def by_import(n):
    import {name}.settings
    return n * {name}.settings.SCALE
def by_relative_import(n):
    from .settings import scaled
    return scaled(n)
def by_assigned_global(n):
    settings.load()
    return n * settings.LOADED
@dataclasses.dataclass
class by_class_of_sample:
    n: int
    def __post_init__(self): self.n *= SCALE
    def __int__(self): return self.n
def by_relative_path(n):
    with open("scale") as file: return n * int(file.read())
"""


def test_all_of_a_datasets_code_sees_the_present_settings(tmp_path, monkeypatch):
    (package := tmp_path / tmp_path.name).mkdir()
    (package / "__init__.py").touch()
    (package / "code.py").write_text(OWN_CODE.format(name=package.name))
    (package / "settings.py").write_text(
        "import functools\n"
        "SCALE = LOADED = 0\n"
        "def traced(function): return functools.wraps(function)(lambda n: function(n))\n"
        "def scaled(n): return n * SCALE\n"
        "def load():\n"
        "    global LOADED\n"
        "    LOADED = SCALE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    code = importlib.import_module(f"{package.name}.code")
    ways = [*(each for name, each in vars(code).items() if name.startswith("by_")), code.memoized]
    dataset = Dataset(lambda held, n: ([way(n) for way in held], os.getpid()), ways)
    with open(__file__), dh.stream(dataset, 200, collate=list) as loader:  # so as not to fork
        for scale in (2, 3):
            code.SCALE = code.settings.SCALE = code.singleton().scale = scale
            (folder := tmp_path / str(scale)).mkdir()
            (folder / "scale").write_text(str(scale))
            monkeypatch.chdir(folder)
            (batch,) = loader
            values, pid = batch[10]
            assert list(map(int, values)) == [10 * scale] * 7 and pid != os.getpid()


def test_a_class_that_only_a_worker_has_arrives_whole():
    def lookup(_, n):
        return NamedTuple("Row", [("number", int), ("pid", int)])(n, os.getpid())

    with dh.stream(Dataset(lookup), 200, collate=list) as loader:
        (rows,) = loader
    assert rows[7].number == 7 and rows[7].pid != os.getpid()


def test_a_dataset_that_forwards_attributes_to_its_array_is_no_array():
    class Wrapper(Dataset):
        def __getattr__(self, name):
            return getattr(self.held, name)

    dataset = Wrapper(lambda held, n: held[n] - held[n].min(), np.arange(400).reshape(200, 2))
    assert flat(dh.stream(dataset, num_workers=0)) == [[0, 1]] * 200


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


@pytest.mark.parametrize(
    ("make", "reseed"),
    [
        (random.Random, random.Random.seed),
        (np.random.RandomState, np.random.RandomState.seed),
        (
            np.random.default_rng,
            lambda held, seed: setattr(held.bit_generator, "state", np.random.PCG64(seed).state),
        ),
    ],
)
def test_a_generator_that_is_reseeded_in_place_counts_with_its_new_seed(make, reseed):
    def samples(held):
        return flat(dh.stream(Dataset(lambda held, _: held.random(), held), num_workers=0))

    first = samples(generator := make(1))
    assert samples(generator) == first
    reseed(generator, 2)
    assert samples(generator) == samples(make(2)) != first


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: dh.rng().random()])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_lookup_that_draws_or_fails_is_not_made_again(draw, num_workers):
    def counted(asked, n):
        asked.append(n)
        return asked.count(n) + (draw() if n == 120 else 0) + 0 // (n - 160)

    with dh.stream(Dataset(counted, []), 10, num_workers=num_workers, on_error="skip") as loader:
        assert list(map(int, flat(loader))) == [1] * 199


def test_in_the_calling_thread_lookups_come_in_order():
    dataset = Dataset(lambda left, _: left.pop(0), list(range(200)))
    assert flat(dh.stream(dataset, 7, num_workers=0)) == list(range(200))


def test_draws_do_not_depend_on_the_number_of_workers():
    def samples(num_workers):
        dataset = Dataset(lambda *_: np.random.rand() + random.random() + dh.rng().random())
        with dh.stream(dataset, 7, shuffle=True, num_workers=num_workers) as loader:
            return flat(loader)

    assert samples(1) == samples(2)


class Batched:
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 10

    def __getitems__(self, indices):
        self.asked.append(indices)
        return [index + 0 // (index - 9) for index in indices]


def test_getitems_alone_will_do_and_is_asked_once_for_each_batch():
    with pytest.raises(ZeroDivisionError, match=r"__getitems__ failed on the indices \[8, 9\]"):
        flat(dh.stream(dataset := Batched(), 4, num_workers=0))
    assert dataset.asked == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_getitems_is_asked_once_for_each_sample_that_may_be_skipped():
    loader = dh.stream(dataset := Batched(), 4, num_workers=0, on_error="skip")
    assert (flat(loader), loader.stats()["skipped"]) == (list(range(9)), 1)
    assert dataset.asked == [[n] for n in range(10)]


class Both(Dataset):
    def __getitems__(self, indices):
        return self.held(indices)


def test_getitems_may_give_an_array_of_samples_but_no_finished_batch():
    assert flat(dh.stream(Both(None, np.array), num_workers=0)) == list(range(200))
    with pytest.raises(TypeError, match="__getitems__ = None"):
        flat(dh.stream(dataset := Both(lambda _, n: n, lambda n: {"x": n}), num_workers=0))
    dataset.__getitems__ = None
    assert flat(dh.stream(dataset, num_workers=0)) == list(range(200))


@pytest.mark.parametrize("shuffle", [False, True])
def test_getitems_draws_the_same_after_resuming_within_a_piece(shuffle):
    def loader():
        dataset = Both(None, lambda indices: dh.rng().random(len(indices)))
        return dh.stream(dataset, 8, shuffle=shuffle, num_workers=0, rank=1, world_size=2)

    next(batches := iter(first := loader()))
    (resumed := loader()).load_state_dict(first.state_dict())
    assert flat(resumed) == flat(batches)


def test_getitems_alone_will_do_in_pytorchs_classes():
    data = pytest.importorskip("torch.utils.data")
    subset = data.Subset(type("Rows", (Batched, data.Dataset), {})(), [7, 1, 9])
    with pytest.raises(ZeroDivisionError, match=r"indices \[0, 1, 2\]"):
        flat(dh.stream(subset, 3, num_workers=0))
    assert flat(dh.stream(subset, 2, num_workers=0, drop_last=True)) == [7, 1]


async def test_async_for_keeps_a_connection_in_its_thread(tmp_path):
    assert [line async for batch in dh.stream(in_sqlite(tmp_path)) for line in batch] == LINES


@pytest.mark.parametrize("where", ["by default", "cluster"])
def test_workers_see_the_options_that_are_set_on_libraries(where, monkeypatch, request):
    def lookup(*_):
        from PIL import ImageFile

        return ImageFile.LOAD_TRUNCATED_IMAGES, os.environ.get("AUGMENT")

    from PIL import ImageFile

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    scheduler = request.getfixturevalue("cluster") if where == "cluster" else None
    with dask.config.set(scheduler=scheduler), dh.stream(Dataset(lookup), 200) as loader:
        assert not next(iter(loader))[0].any()
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        monkeypatch.setenv("AUGMENT", "yes")
        options, variables = next(iter(loader))
    assert options.all() and set(variables) == {None if scheduler else "yes"}


def test_a_variable_that_is_unset_is_so_in_the_next_epoch(monkeypatch):
    monkeypatch.setenv("AUGMENT", "yes")
    with dh.stream(Dataset(lambda *_: "AUGMENT" in os.environ), 200) as loader:
        assert all(flat(loader))
        monkeypatch.delenv("AUGMENT")
        assert not any(flat(loader))


def test_a_cluster_gets_no_secret_that_the_dataset_does_not_name(cluster, tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text(
        "import os, toolz\n"
        "FOLDER, DATABASE = os.environ['FOLDER'], 'db://me:' + os.environ['PASSWORD']\n"
        "toolz.api_key = os.environ['PASSWORD']\n"
    )
    (tmp_path / "with_settings.py").write_text(
        "import own_settings, toolz\n"
        "from os import environ\n"
        "def lookup(*_):\n"
        "    return own_settings.FOLDER, repr([vars(own_settings), environ, vars(toolz)])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("toolz.api_key", None, raising=False)
    monkeypatch.setenv("FOLDER", "/data/pictures")
    monkeypatch.setenv("PASSWORD", "open sesame")
    (dataset := Dataset(importlib.import_module("with_settings").lookup)).count = 1
    with dask.config.set(scheduler=cluster):
        (((folder,), (seen,)),) = dh.stream(dataset)
    assert folder == "/data/pictures" and "sesame" not in seen
    with dh.stream(dataset, num_workers=1) as loader:
        ((_, (seen,)),) = loader
    assert seen.count("sesame") == 3


def test_what_a_datasets_module_does_on_import_is_done_in_workers(cluster, tmp_path, monkeypatch):
    (tmp_path / "with_a_type.py").write_text(
        "import mimetypes\n"
        "mimetypes.add_type('image/scan', '.scan')\n"
        "def lookup(*_): return mimetypes.guess_type('a.scan')[0]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cluster.run(lambda folder: sys.path.append(folder), str(tmp_path))
    with dask.config.set(scheduler=cluster):
        loader = dh.stream(Dataset(importlib.import_module("with_a_type").lookup), 200)
        assert set(flat(loader)) == {"image/scan"}


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_is_made_of_one_batchs_lookups(shuffle):
    asked = []
    dataset = Dataset(lambda _, n: asked.append(n) or n)
    batch = next(iter(dh.stream(dataset, 3, shuffle=shuffle, num_workers=0, memory_limit=1)))
    assert sorted(batch) == asked[:3]


def test_num_workers_chooses_this_machine_and_0_the_calling_thread(cluster):
    dataset = Dataset(lambda *_: (os.getppid(), threading.get_ident()))
    with dask.config.set(scheduler=cluster):
        with dh.stream(dataset, 200, num_workers=1) as loader:
            assert set(next(iter(loader))[0]) == {os.getpid()}
        assert set(next(iter(dh.stream(dataset, 200, num_workers=0)))[1]) == {threading.get_ident()}
