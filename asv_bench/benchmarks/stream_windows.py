"""A shuffled epoch of overlapping patches from a local zarr store, against xbatcher.

Both have two threads. xbatcher reads the store without Dask, which is its faster way. It is left
out if it is not installed.
"""

import importlib.util
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from unittest.mock import patch

import dask.config
import numpy as np

import dask_hybrid as dh

from .figures import main, tracked
from .scale import QUICK

SHAPE, CHUNKS, BATCH = (4 if QUICK else 32, 192, 384), (8, 96, 96), 32
WINDOW, STRIDE = {"time": 2, "lat": 64, "lon": 64}, {"time": 1, "lat": 32, "lon": 32}
FIGURES = ["stream over xbatcher", "reads of a chunk, stream", "reads of a chunk, xbatcher"]


def _with_stream(store):
    import xarray

    weather = xarray.open_zarr(store, consolidated=False)
    with dask.config.set(num_workers=2):
        for batch in dh.stream(weather, BATCH, window=WINDOW, stride=STRIDE, shuffle=True):
            yield batch["heat"]


def _with_xbatcher(store):
    import xarray
    import xbatcher

    weather = xarray.open_zarr(store, consolidated=False, chunks=None)
    overlap = {dim: WINDOW[dim] - STRIDE[dim] for dim in WINDOW}
    patches = xbatcher.BatchGenerator(weather.heat, WINDOW, overlap)
    order = np.random.default_rng(0).permutation(len(patches)).tolist()

    def batch(start):
        return np.stack([patches[index].values for index in order[start : start + BATCH]])

    with ThreadPoolExecutor(2) as threads:
        yield from threads.map(batch, range(0, len(order), BATCH))


def _epoch(batches_of, folder):
    """Its seconds, how often it read a chunk on average, and a mark of each patch."""
    from zarr.storage import LocalStore

    reads = Counter()

    # A subclass would not do: Dask's tokenizing pickles it, which gives it a copy of `reads`.
    def counted(store, key, *args, get=LocalStore.get, **kwargs):
        reads[key] += 1
        return get(store, key, *args, **kwargs)

    with patch.object(LocalStore, "get", counted):
        began = time.perf_counter()
        batches = batches_of(folder)
        marks = [mark for batch in batches for mark in batch[:, 0, 0, 0] + batch[:, -1, -1, -1]]
        seconds = time.perf_counter() - began
    return seconds, fmean(n for key, n in reads.items() if "/c/" in key), sorted(marks)


def patches():
    """Target: a chunk is read at most twice."""
    import xarray

    with tempfile.TemporaryDirectory() as folder:
        values = np.random.default_rng(0).normal(280, 10, SHAPE).astype("f4")
        weather = xarray.Dataset({"heat": (tuple(WINDOW), values)})
        weather.chunk(dict(zip(WINDOW, CHUNKS, strict=True))).to_zarr(folder, consolidated=False)
        seconds, reads, marks = _epoch(_with_stream, folder)
        their_seconds, their_reads, their_marks = np.nan, np.nan, marks
        if importlib.util.find_spec("xbatcher"):
            their_seconds, their_reads, their_marks = _epoch(_with_xbatcher, folder)
    if marks != their_marks:
        raise AssertionError("the two gave different patches")
    return dict(zip(FIGURES, (their_seconds / seconds, reads, their_reads), strict=True))


Patches = tracked(patches, FIGURES)

if __name__ == "__main__":
    main(Patches)
