"""Jobs over thousands of small objects that are already cached, as a multiple of local disk's time.

Settings are the defaults, so every file is checked in every run. The link is emulated, with 20 ms
to each answer. It speaks plain HTTP, where each check is a request, and S3, which has listings.
"""

import logging
import tempfile
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask
import dask.bag as db
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

import dask_hybrid as dh

from .emulated import SETTINGS
from .figures import main, tracked
from .scale import QUICK
from .slow_server import slow_server

COUNT = 20 if QUICK else 2000  # objects of about 80 kB
WORK = 0.002  # seconds, emulated, that the stream's step spends on each


def write(root):
    values = np.random.default_rng(0).random((COUNT, 100, 100))
    xr.Dataset({"t": (("time", "y", "x"), values)}).to_zarr(
        root / "grid.zarr", encoding={"t": {"chunks": (1, 100, 100)}}
    )
    for folder in ("table", "samples"):
        (root / folder).mkdir()
    for number, each in enumerate(values):
        frame = pd.DataFrame(each.reshape(-1, 4), columns=list("abcd"))
        frame.to_parquet(root / f"table/{number:05}.parquet")
        (root / f"samples/{number:05}").write_bytes(each.tobytes())


def open_zarr(root, options):
    return float(xr.open_zarr(f"{root}/grid.zarr", storage_options=options).t.mean())


def read_parquet(root, options):
    return float(dd.read_parquet(f"{root}/table/", storage_options=options).sum().compute().a)


def load(url, storage_options):
    with fsspec.open(url, **storage_options) as file:
        sample = np.frombuffer(file.read())
    time.sleep(WORK)
    return sample[:100]


def stream(root, options):
    urls = db.from_sequence([f"{root}/samples/{number:05}" for number in range(COUNT)], 20)
    samples = urls.map(partial(load, storage_options=options or {}))
    with dh.stream(samples, 50, shuffle=True, optimize=False) as batches:
        return round(sum(float(batch.sum()) for batch in batches), 3)


JOBS = open_zarr, read_parquet, stream
SOURCES = "http", "s3"
NAMES = [f"{job.__name__}, {source}" for job in JOBS for source in SOURCES]


def over_local_disk(scheduler):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    figures = {}
    with tempfile.TemporaryDirectory() as scratch, slow_server(scratch) as server:
        write(root := Path(scratch, "bucket"))
        s3 = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
        places = {
            "local": (root, None),
            "http": (f"ssdcache::{server.url}/bucket", None),
            "s3": ("ssdcache::s3://bucket", {"ssdcache": {}, "s3": s3}),
        }
        with dask.config.set({**SETTINGS, "hybrid.directory": f"{scratch}/home"}), scheduler():
            for job in JOBS:
                if len({job(*place) for place in places.values()}) > 1:  # It fills the cache.
                    raise AssertionError(f"{job.__name__} misread its files")
                local, *cached = (seconds(job, *place) for place in places.values())
                for source, each in zip(SOURCES, cached, strict=True):
                    figures[f"{job.__name__}, {source}"] = each / local
    return figures


def seconds(job, root, options):
    began = time.perf_counter()
    job(root, options)
    return time.perf_counter() - began


@contextmanager
def workers(plugin=False):
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as c:
        if plugin:
            c.register_plugin(dh.HybridScheduler())
        yield


def threads():
    return over_local_disk(partial(dask.config.set, scheduler="threads"))


def cluster():
    return over_local_disk(workers)


def plugin():
    return over_local_disk(partial(workers, plugin=True))


# Target for each: at most 1.15.
Threads, Cluster, Plugin = (tracked(measure, NAMES) for measure in (threads, cluster, plugin))

if __name__ == "__main__":
    main(Threads, Cluster, Plugin)
