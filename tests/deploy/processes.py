"""Real commands on loopback, and tasks that tell where they ran."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from distributed import get_worker

ROOT = Path(__file__).parents[2]


@contextmanager
def running(*arguments, log, env=None):
    """`python -m ARGUMENTS`, with its output in the file `log`."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        )
    try:
        yield process
    finally:
        process.kill()  # its workers end with it
        process.wait()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def listening(pid=None):
    """The addresses on which a process listens."""
    found = psutil.Process(pid).net_connections()
    return {connection.laddr for connection in found if connection.status == "LISTEN"}


def worker_name(*args):
    return get_worker().name


def facts(dask_worker):
    from dask_hybrid import config
    from dask_hybrid.deploy.node import allocator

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
