import os
import signal
import subprocess
import sys
import threading

import dask.bag as db
import dask.config
import numpy as np
import psutil
import pytest

import dask_hybrid as dh
from dask_hybrid.stream.executors import local
from tests.stream.pipelines import flat


@pytest.fixture(autouse=True)
def by_default(alone):
    with dask.config.set(scheduler=None, num_workers=1):
        yield


def test_a_bag_runs_in_processes_that_are_replaced_when_killed(tmp_path):
    marker = tmp_path / "died"

    def work(x):
        if x == 5 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x, os.getpid(), np.full(100_000, x, "u1")

    with dh.stream(db.range(12, 4).map(work), 6) as loader:
        numbers, pids, images = map(np.concatenate, zip(*loader, strict=True))
    assert numbers.tolist() == images[:, -1].tolist() == list(range(12))
    assert len(set(pids) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, pids.tolist()))


def test_a_step_that_always_crashes_is_an_error(monkeypatch):
    monkeypatch.setattr(local, "_ATTEMPTS", 1)
    with pytest.raises(RuntimeError, match="died on the samples from partition 0"):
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
