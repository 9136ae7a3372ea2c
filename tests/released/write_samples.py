"""Writes one sample of each stored format, with whichever dask-hybrid is imported.

`samples/v1` is the work of commit 56131ea on Python 3.11. To write it again, copy this folder
into a checkout of that commit, and there run ``python -m tests.released.write_samples FOLDER``.
`samples/v2` is the work of f07b50e, but for the history, whose format is that of version 1.
`samples/v2-old-digests` has the streams of 2f9f33c: version 2, with the digests of version 1.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import dask
import fsspec
import numpy as np

import dask_hybrid as dh
from tests.clusters import cluster
from tests.released import programs


async def write_history():
    async with cluster(1, 1) as made:
        for function in programs.HYBRIDS.values():
            for worker in 3 * [*made.cpus, *made.gpus]:
                await made.client.submit(function, np.ones(4), workers=worker.address, pure=False)


def write_copies(served):
    for name, data in programs.COPIES.items():
        (served / name).write_bytes(data)
        os.utime(served / name, (1e9, 1e9))
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", programs.PORT), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        for name in programs.COPIES:
            with fsspec.open(programs.url_of(name)) as file:
                file.read()
        # After a reboot, the cache drops what was written in the last two minutes of its use.
        time.sleep(125)
        with fsspec.open(programs.url_of("table.csv")) as file:
            file.read()
        server.shutdown()
    fsspec.filesystem("ssdcache", target_protocol="http").stats()


def stream_state(name):
    """A state from the middle of the second epoch, and the batches that followed it."""
    with programs.stream(name) as stream:
        list(stream)
        batches = iter(stream)
        next(batches), next(batches)
        return {"state": stream.state_dict(), "rest": [programs.as_lists(b) for b in batches]}


def pack_cache(cache, archive):
    (root,) = cache.iterdir()
    with closing(sqlite3.connect(root / "current" / "index")) as index:
        index.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(root, "root", filter=lambda entry: entry.replace(uname="", gname="", deep=False))


def main(out):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as served:
        home = Path(scratch)
        with dask.config.set({"hybrid.directory": home, "scheduler": "threads"}):
            dask.compute(*dh.optimize(programs.squares()))
            write_copies(Path(served))
        shutil.copytree(home / "profiles", out / "profiles")
        pack_cache(home / "cache", out / "cache.tar.gz")
        with dask.config.set({"hybrid.directory": home}):
            asyncio.run(write_history())
        shutil.copytree(home / "history", out / "history")
        with dask.config.set({"hybrid.directory": home, "scheduler": "threads"}):
            states = {name: stream_state(name) for name in programs.STREAMS}
        (out / "streams.json").write_text(json.dumps(states) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
