import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import dask.bag as db
import dask.config
import numpy as np
import psutil
import pytest

import dask_hybrid as dh
from dask_hybrid.stream import local
from tests.servers import until
from tests.stream.pipelines import flat


@pytest.fixture(autouse=True)
def by_default(alone):
    with dask.config.set(scheduler=None, num_workers=1):
        yield


def test_a_bag_runs_in_processes_that_are_replaced_when_killed(tmp_path):
    marker = tmp_path / "died"

    def work(x):
        if x == 5 and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return x, os.getpid(), np.full(100_000, x, "u1")

    with dh.stream(db.range(12, 4).map(work), 6) as loader:
        numbers, pids, images = map(np.concatenate, zip(*loader, strict=True))
    assert numbers.tolist() == images[:, -1].tolist() == list(range(12))
    assert len({os.getpid(), int(marker.read_text()), pids[5]}) == 3
    assert not any(map(psutil.pid_exists, pids.tolist()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_batches_stay_as_they_were_however_many_the_loop_keeps_and_in_a_forked_child():
    def mappings():
        return sum("memfd:dask-hybrid" in each.path for each in psutil.Process().memory_maps(False))

    earlier = mappings()  # of other tests' batches, until the garbage collector comes to them
    bag = db.range(60, 60).map(lambda x: np.full(100_000, x, "u1"))
    with dh.stream(bag, 1, memory_limit="1 MB") as loader:
        kept = [batch[:, 5:] for batch in loader if batch[0, 0] % 2]
        assert [np.unique(batch).item() for batch in kept] == list(range(1, 60, 2))
        assert mappings() - earlier < 20
        del kept
        batch, (gate, opener) = next(batches := iter(loader)), os.pipe()
        if not (child := os.fork()):
            os.read(gate, 1)
            os._exit(int(batch.any()))
        del batch
        assert sum(each.all() for each in batches) == 59
    os.write(opener, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(gate)
    os.close(opener)


def test_a_step_that_always_crashes_is_an_error(monkeypatch):
    monkeypatch.setattr(local, "_ATTEMPTS", 1)
    with pytest.raises(RuntimeError, match=r"died 1 times.*from partition 0"):
        list(dh.stream(db.range(2, 1).map(os._exit)))


@pytest.mark.parametrize("what", ["step", "result"])
def test_what_cannot_be_pickled_runs_in_threads(what, caplog):
    lock = threading.Lock()
    step = (lambda x: lock) if what == "step" else (lambda x: threading.Lock())
    with dh.stream(db.range(3, 1).map(step)) as loader:
        assert len(flat(loader)) == 3
    assert "runs in threads" in caplog.text


def test_a_script_needs_no_main_guard_and_may_exit_in_mid_epoch(tmp_path):
    (tmp_path / "steps.py").write_text("def double(x): return 2 * x")
    (tmp_path / "train.py").write_text(
        "import dask.bag as db, dask_hybrid as dh, steps\n"
        "batches = iter(dh.stream(db.range(9999, 99).map(steps.double).map(lambda x: x + 1), 3))\n"
        "print(next(batches))\n"
    )
    run = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert (run.stdout, run.stderr, run.returncode) == ("[1 3 5]\n", "", 0)


STUCK = """
import ctypes, os, signal, sys, threading, time, dask, dask.bag as db, dask_hybrid as dh

def stuck(number):
    print(os.getpid(), flush=True)
    if sys.argv[1] == "forked":
        ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # as a shell may leave it
if sys.argv[1] == "spawned":
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
dask.config.set(scheduler="threads" if sys.argv[1] == "threads" else None, num_workers=1)
batches = iter(dh.stream(db.range(4, 1).map(stuck)))
next(batches)
"""


@pytest.mark.parametrize(
    ("pool", "stop"),
    [("threads", signal.SIGINT), ("spawned", signal.SIGINT), ("forked", signal.SIGKILL)],
)
def test_a_signal_ends_the_loop_and_its_workers_in_the_middle_of_a_step(pool, stop):
    command = [sys.executable, "-c", STUCK, pool]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as loop:
        try:
            worker = psutil.Process(int(loop.stdout.readline()))
            assert (worker.cmdline() == command) == (pool != "spawned")
            # Python overlooks a signal that comes just as a thread begins to wait for a lock.
            until(lambda: loop.status() == psutil.STATUS_SLEEPING)
            loop.send_signal(stop)
            # The pipes close only when every process that has them is gone.
            _, errors = loop.communicate(timeout=60)
        finally:
            for process in (worker, loop):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == (stop == signal.SIGINT)


def test_workers_do_not_share_a_file_that_the_consumer_has_open(tmp_path):
    (tmp_path / "numbers").write_bytes(bytes(range(8)))
    (tmp_path / "steps.py").write_text(
        "file = open('numbers', 'rb', buffering=0)\ndef read(_): return file.read(1)[0]"
    )
    (tmp_path / "train.py").write_text(
        "import dask.bag as db, dask_hybrid as dh, steps\n"
        "print(list(dh.stream(db.range(4, 1).map(steps.read))), steps.read(0))\n"
    )
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert output == "[array([0, 1, 2, 3])] 0\n"


RANK = """
import multiprocessing, os, sys, dask, dask.bag as db, dask_hybrid as dh

def where(_):
    return os.getpid()

def train():
    global loader  # so that it is open when the process ends
    dask.config.set(num_workers=1)
    loader = dh.stream(db.range(4, 1).map(where))
    print(os.getpid() not in next(iter(loader)))

if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[1]).Process(target=train).start()
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_rank_that_multiprocessing_started_has_workers_and_ends(method, tmp_path):
    (tmp_path / "train.py").write_text(RANK)
    command = [sys.executable, tmp_path / "train.py", method]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as script:
        try:
            assert script.communicate(timeout=60) == ("True\n", "")
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in (*script.children(recursive=True), script):
                    process.kill()
