"""A user's script on standalone processes, of which the scheduler and the CPU workers lack CuPy."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import dask_hybrid

FILES = {
    "with_cupy.py": """
from simulation.standins import cupy_standin

cupy_standin.install()
""",
    "without_cupy.py": """
import sys

sys.modules["cupy"] = sys.modules["cupyx"] = None
""",
    "kernels.py": """
import cupy as cp
from cupyx.scipy import ndimage

import dask_hybrid as dh

OFFSET = 1


class Shift:
    def apply(self, x):
        return x + OFFSET


def shift(x):
    return Shift().apply(x)


@dh.hybrid
def two_bodies(x):
    return dh.device(), shift(x)


@two_bodies.gpu
def _(x):
    return dh.device(), cp.add(ndimage.median_filter(x, 1), 1)


@dh.hybrid
def one_body(x):
    assert isinstance(x, cp.ndarray) == (dh.device() == "cuda")
    return dh.device(), cp.get_array_module(x).add(x, 1)


def on_cpu(x):
    return dh.device(), shift(x)


def on_gpu(x):
    return dh.device(), cp.add(x, 1)


undecorated = dh.hybrid(cpu=on_cpu, gpu=on_gpu)
""",
    "pipeline.py": """
import dask_hybrid as dh
import kernels


@dh.hybrid
def indirect(x):
    return dh.device(), kernels.shift(x)
""",
    "script.py": """
import functools, json, os, sys, time
from pathlib import Path

import with_cupy

import cupy as cp
import numpy as np
from distributed import Client, get_worker

import dask_hybrid as dh
import kernels, pipeline

LOG = Path("loads.txt")


@dh.hybrid
def recursive(x, n=1):
    return recursive(x + 1, n - 1) if n else (dh.device(), x)


@recursive.gpu
def _(x, n=1):
    return recursive(cp.add(x, 1), n - 1) if n else (dh.device(), x)


@dh.hybrid
def careless(x):
    return cp.add(x, 1)


@functools.lru_cache
def weights():
    return 1


def load(device):
    if not Path("weights").exists():
        raise OSError("no weights")
    with LOG.open("a") as log:
        print(get_worker().name, device, file=log)
    return weights()


def slow(model, x):
    time.sleep(0.05)
    return get_worker().name


def loads():
    lines = sorted(LOG.read_text().splitlines())
    LOG.unlink()
    return lines


def error_of(future):
    return repr(future.exception())


found = {}
with Client(scheduler_file="scheduler.json", timeout=60) as client:
    client.wait_for_workers(3, timeout=60)
    client.register_plugin(dh.HybridScheduler())
    x = np.ones(1)
    imported = kernels.two_bodies, kernels.one_body, kernels.undecorated, pipeline.indirect
    for f in recursive, *imported:
        results = client.gather([client.submit(f.on(pool), x) for pool in ("cpu", "gpu")])
        found[f.__name__] = [(device, y.tolist()) for device, y in results]
    found["careless"] = error_of(client.submit(careless.on("cpu"), x))

    model = dh.hybrid(slow, setup=load)
    found["failed setup"] = error_of(client.submit(model, 0, workers="cpu-0"))
    Path("weights").touch()
    for round in "first", "after release":
        for _ in range(2):
            names = ["cpu-0", "cpu-1", "gpu"] * 2
            client.gather([client.submit(model, x, workers=name, pure=False) for name in names])
        found[round] = loads()
        model.release()

    capped = dh.hybrid(slow, setup=load, cpu_copies=1).on("cpu")
    found["capped"] = sorted(set(client.gather(client.map(capped, range(16))))), loads()
    client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.plugins["hybrid"].validate())
Path("found.json").write_text(json.dumps(found))
""",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    paths = [folder, Path(__file__).parents[2], Path(dask_hybrid.__file__).parents[1]]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DASK_HYBRID__DIRECTORY": str(folder)}
    options = {"cwd": folder, "env": os.environ | env}
    worker = "worker --no-nanny --nthreads 2"
    with ExitStack() as stack:
        for command in [
            "scheduler --port 0 --preload without_cupy",
            f"{worker} --name cpu-0 --preload without_cupy",
            f"{worker} --name cpu-1 --preload without_cupy",
            f"{worker} --name gpu --resources GPU=1 --preload with_cupy",
        ]:
            command += " --host 127.0.0.1 --scheduler-file scheduler.json"
            command += " --no-dashboard --dashboard-address 127.0.0.1:0"
            process = subprocess.Popen([sys.executable, "-m", "dask", *command.split()], **options)
            stack.enter_context(process)
            stack.callback(process.kill)
        subprocess.run([sys.executable, "script.py"], check=True, timeout=100, **options)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", ["recursive", "two_bodies", "one_body", "on_cpu", "indirect"])
def test_code_that_imports_cupy_runs_on_workers_that_lack_it(found, name):
    assert found[name] == [["cpu", [2]], ["cuda", [2]]]


def test_a_cpu_body_that_really_needs_cupy_fails_its_task_and_not_its_worker(found):
    assert "uses cupy, which this worker lacks" in found["careless"]


def test_a_script_s_setup_runs_once_a_process_after_a_failure_and_after_a_release(found):
    assert "no weights" in found["failed setup"]
    assert found["first"] == found["after release"] == ["cpu-0 cpu", "cpu-1 cpu", "gpu cuda"]


def test_cpu_copies_caps_the_processes_that_load(found):
    (worker,), loads = found["capped"]
    assert loads == [f"{worker} cpu"]
