"""What the record of reads costs a partition of 32 local files: on a miss, and on a hit."""

import tempfile
import time
from pathlib import Path

import dask
import dask.bag as db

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


Record = tracked(record, FIGURES, "milliseconds a partition")

if __name__ == "__main__":
    main(Record)
