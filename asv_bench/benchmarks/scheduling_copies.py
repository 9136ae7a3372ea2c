"""A graph over a slow store with no call to prefetch, on worker processes.

The link is emulated (20 ms a request, 200 MB/s), and so is the work on each file.
"""

import logging
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import fsspec
from distributed import Client, Nanny, Scheduler, SpecCluster

import dask_hybrid as dh

from .emulated import LOOPBACK, SETTINGS
from .figures import main, tracked
from .scale import QUICK
from .slow_server import slow_server

FILES, SIZE, WORK = 12 if QUICK else 400, 200_000, 0.02


def process(url):
    with fsspec.open(url) as file:
        size = len(file.read())
    time.sleep(WORK)
    return size


def one_pass(client, prefix, names=range(FILES)):
    tasks = [dask.delayed(process)(f"{prefix}/{name}") for name in names]
    start = time.perf_counter()
    assert client.gather(client.compute(tasks)) == [SIZE] * len(tasks)
    return time.perf_counter() - start


@contextmanager
def nodes(caches, url):
    """One single-threaded worker for each of `caches`, with its imports done."""
    common = {"nthreads": 1, "host": "127.0.0.1", "silence_logs": logging.ERROR}
    workers = {
        i: {
            "cls": Nanny,
            "options": common | {"config": {"hybrid": {"cache": {"directory": str(cache)}}}},
        }
        for i, cache in enumerate(caches)
    }
    with (
        SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK}) as cluster,
        Client(cluster) as client,
    ):
        client.run(process, f"ssdcache::{url}/spare")
        yield client


def copies():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, dask.config.set(SETTINGS):
        root = Path(scratch, "store")
        (root / "copy").mkdir(parents=True)
        for name in [*range(FILES), "spare"]:
            (root / str(name)).write_bytes(data := os.urandom(SIZE))
            (root / "copy" / str(name)).write_bytes(data)
        with slow_server(root) as server:
            cached = f"ssdcache::{server.url}"
            with nodes([Path(scratch, "one")] * 2, server.url) as client:
                local = one_pass(client, root)
                undriven = one_pass(client, f"{cached}/copy")
                client.register_plugin(dh.HybridScheduler())
                driven = one_pass(client, cached)
            with nodes([Path(scratch, name) for name in "ab"], server.url) as client:
                client.register_plugin(dh.HybridScheduler())
                sent = [server.sent]
                for names in (range(FILES), range(FILES)[::-1]):
                    one_pass(client, cached, names)
                    sent.append(server.sent)
    return {
        "without the plugin: time over local disk": undriven / local,
        "time over local disk": driven / local,
        "two nodes: copies sent in the first pass": (sent[1] - sent[0]) / (FILES * SIZE),
        "two nodes: copies sent in the second pass": (sent[2] - sent[1]) / (FILES * SIZE),
    }


Copies = tracked(
    copies,
    [
        "without the plugin: time over local disk",
        "time over local disk",
        "two nodes: copies sent in the first pass",
        "two nodes: copies sent in the second pass",
    ],
)

if __name__ == "__main__":
    main(Copies)
