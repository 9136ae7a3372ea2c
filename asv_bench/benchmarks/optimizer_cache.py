"""What the result cache costs on a miss and on a hit, beside joblib.Memory and a zarr store."""

import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import dask.bag as db
import numpy as np

import dask_hybrid as dh

from .figures import in_new_process, main, tracked
from .scale import QUICK

FILES, PARTITIONS = 32, 2 if QUICK else 50
FIGURES = ["miss, over stock Dask", "hit, all told", "hit, over one that checks no file"]


def size_of(path):
    return len(Path(path).read_bytes())


def milliseconds(bag):
    """For each partition."""
    start = time.perf_counter()
    result = bag.compute(scheduler="sync")
    seconds = time.perf_counter() - start
    assert len(result) == FILES * PARTITIONS
    return 1e3 * seconds / PARTITIONS


def costs():
    with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
        paths = [f"{home}/{n}.bin" for n in range(FILES * PARTITIONS)]
        for path in paths:
            Path(path).write_bytes(bytes(1000))
        files = db.from_sequence(paths, FILES).map(dh.step(size_of, cache=True))
        numbers = db.from_sequence(range(len(paths)), FILES).map(dh.step(abs, cache=True))
        (cached,), (without_files,) = dh.optimize(files), dh.optimize(numbers)
        milliseconds(without_files)
        stock, miss = milliseconds(files), milliseconds(cached)
        assert dh.explain(files).entries == (PARTITIONS, PARTITIONS)
        hit = milliseconds(cached)
        return miss - stock, hit, hit - milliseconds(without_files)


def record():
    """Target: a hit costs under 5 ms beyond reading the entry."""
    return dict(zip(FIGURES, in_new_process(costs), strict=True))


def chunk_of(number, size, seconds):
    """A chunk, which takes that much of a core's time beside filling it."""
    chunk, end = np.arange(size, dtype=float) + number[0], time.thread_time() + seconds
    while time.thread_time() < end:
        np.sin(chunk[:100_000])
    return chunk


def timed(make):
    """The seconds to build an array and to sum it."""
    start = time.perf_counter()
    make().sum().compute(scheduler="threads", num_workers=2)
    return time.perf_counter() - start


def side_by_side(count, size, seconds):
    """The seconds of each way to keep `count` chunks: to fill it, and to read it again."""
    import joblib
    import zarr

    def array(function=chunk_of):
        numbers = da.arange(count, chunks=1)
        return numbers.map_blocks(function, size, seconds, chunks=(size,), meta=np.empty(0))

    with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
        remembered = joblib.Memory(f"{home}/joblib", verbose=0).cache(chunk_of)

        def written():
            store = zarr.create_array(
                f"{home}/zarr", shape=(count * size,), chunks=(size,), dtype=float, compressors=None
            )
            array().to_zarr(store, scheduler="threads", num_workers=2)
            return da.from_zarr(f"{home}/zarr")

        timed(lambda: dh.cache(da.ones(2).map_blocks(chunk_of, 1, 0, meta=np.empty(0))))  # imports
        ways = {
            "dh.cache": [lambda: dh.cache(array())] * 2,
            "joblib": [lambda: array(remembered)] * 2,
            "zarr": [written, lambda: da.from_zarr(f"{home}/zarr")],
        }
        found = {"uncached": timed(array)}
        for way, (fill, read) in ways.items():
            found[f"{way} miss"], found[f"{way} hit"] = timed(fill), min(timed(read) for _ in "12")
        assert dh.explain(dh.cache(array())).entries == (count, count)
        return found


WAYS = "dh.cache", "joblib", "zarr"
CHUNKS = [
    *(f"{way}: a hit on 16 MB, ms" for way in WAYS),
    *(f"{way}: a hit on 800 B, ms" for way in WAYS),
    *(f"{way}: a miss of 50 ms and 1 MB, over uncached" for way in WAYS),
    "large hits, over zarr",
]


def chunks():
    """Targets: large hits as fast as zarr, small ones in 1 ms, misses within 1.1 of uncached."""
    few, many = (2, 4) if QUICK else (24, 500)
    large = in_new_process(side_by_side, few, 2_000_000, 0)
    small = in_new_process(side_by_side, many, 100, 0)
    slow = in_new_process(side_by_side, few, 125_000, 0.05)
    figures = [
        *(1e3 * large[f"{way} hit"] / few for way in WAYS),
        *(1e3 * small[f"{way} hit"] / many for way in WAYS),
        *(slow[f"{way} miss"] / slow["uncached"] for way in WAYS),
        large["dh.cache hit"] / large["zarr hit"],
    ]
    return dict(zip(CHUNKS, figures, strict=True))


def table_costs(count):
    """The milliseconds of a miss and of a hit, for each partition of 100 of `count` paths."""
    labels = {f"images/{n}.png": n % 10 for n in range(count)}
    bag = db.from_sequence(labels, 100).map(lambda path: labels[path])
    with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
        return [1e3 * timed(lambda: dh.cache(bag)) / bag.npartitions for _ in "12"]


TABLE = ["a miss", "a hit"]


def table():
    """A function holds a table of all its paths, and that grows tenfold. Target: about 1."""
    table_costs(100)  # imports
    small, large = map(table_costs, (2500, 5000) if QUICK else (5000, 50_000))
    return {name: b / a for name, a, b in zip(TABLE, small, large, strict=True)}


Table = tracked(table, TABLE, "times the time for each partition")
Chunks = tracked(chunks, CHUNKS, "as named")
Record = tracked(record, FIGURES, "milliseconds a partition")

if __name__ == "__main__":
    main(Record, Chunks, Table)
