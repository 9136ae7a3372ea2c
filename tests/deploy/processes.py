"""Real commands on loopback, and tasks that tell where they ran."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
from distributed import Worker, get_worker

ROOT = Path(__file__).parents[2]


@contextmanager
def running(*arguments, log, env=None):
    """`python -m ARGUMENTS`, with its output in the file `log`."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": python_path(), **(env or {})},
        )
    try:
        yield process
    finally:
        process.kill()  # its workers end with it
        process.wait()


def python_path(*folders):
    """PYTHONPATH for a process that imports the tests, and the same Dask as this one."""
    paths = [*folders, ROOT, os.environ.get("PYTHONPATH")]
    return os.pathsep.join(str(path) for path in paths if path)


def start_workers_in_this_process(monkeypatch):
    """Make `HybridCluster` start its workers without nannies, which saves a second for each."""

    def start(address, devices=None, emulated=None, silence_logs=None, config=None, **options):
        return Worker(address, resources={"GPU": 1} if devices else {}, **options)

    for name in ("cpu_nanny", "gpu_nanny"):
        monkeypatch.setattr(f"dask_hybrid.deploy.pools.{name}", start)


def listening(pid=None):
    """The addresses on which a process listens."""
    found = psutil.Process(pid).net_connections()
    return {connection.laddr for connection in found if connection.status == "LISTEN"}


def worker_name(*args):
    return get_worker().name


def facts(dask_worker):
    from dask_hybrid.core import allocator, config

    return {
        "name": dask_worker.name,
        "pid": os.getpid(),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "threads": dask_worker.state.nthreads,
        "memory": dask_worker.memory_manager.memory_limit,
        "lifetime": dask_worker.lifetime,
        "resources": dask_worker.state.total_resources,
        "cache": str(config.cache_directory()),
        "tuned": allocator.tuned,
    }


def by_name(replies):
    return {reply["name"]: reply for reply in replies.values()}
