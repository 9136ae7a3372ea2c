"""The programs whose stored data is in `samples/`.

Histories and stream states hold digests of this code, so an edit to a function here needs new
samples from the release. See `write_samples.py`.
"""

import time
from functools import partial

import dask.array as da
import dask.bag as db
import numpy as np

import dask_hybrid as dh

# The copies came from a server on this port. Nothing listens there when they are read again.
PORT = 47113
COPIES = {"table.csv": b"a,b\n1,2\n3,4\n", "ramp.bin": bytes(range(256)) * 8}


def url_of(name):
    return f"ssdcache::http://127.0.0.1:{PORT}/{name}"


@dh.hybrid
def blur(x):
    time.sleep(0.01)
    return x + 1


def scaled(factor):
    def double(x):
        return 2 * x

    def scale(x):
        return double(x) * factor

    return dh.hybrid(cpu=partial(scale), gpu="numpy:negative", arrays=None)


HYBRIDS = {"blur": blur, "scale": scaled(3)}


@dh.step(cache=True)
def square(number):
    return number * number


@dh.step(movable=True)
def widen(number, width=4):
    time.sleep(0.002)
    return np.full(width, number, "float64")


@dh.step(movable=True, random=True)
def add_noise(sample):
    return sample + dh.rng().normal(size=np.shape(sample))


def is_even(number):
    return number % 2 == 0


def shifted(by):
    return lambda number: number + by


def squares():
    return db.from_sequence(range(6), npartitions=2).map(square).map(widen).map(add_noise)


def _frame():
    import dask.dataframe as dd
    import pandas as pd

    return dd.from_pandas(pd.DataFrame({"n": range(40), "half": np.arange(40) / 2}), npartitions=4)


def _sequence():
    return db.from_sequence(range(60), npartitions=5).map(widen, width=2).map(add_noise)


def _records():
    return db.from_sequence([{"n": n, "at": (n, 0.5)} for n in range(40)], npartitions=3).pluck("n")


def _filtered():
    return db.range(90, npartitions=6).map(shifted(2)).filter(is_even).map(add_noise)


def _array():
    rows = da.arange(120, chunks=24).reshape(60, 2)
    return rows.map_blocks(blur, dtype=int).map_blocks(add_noise, dtype=float)


# Each stream's collection and options.
STREAMS = {
    "sequence": (_sequence, {"shuffle": True, "seed": 3}),
    "records": (_records, {"drop_last": True}),
    "filtered": (_filtered, {"shuffle": True}),
    "array": (_array, {"shuffle": True, "seed": 1}),
    "frame": (_frame, {"shuffle": True}),
    "second-rank": (_sequence, {"shuffle": True, "rank": 1, "world_size": 2}),
    "counted": (_sequence, {"shuffle": True, "batches_per_epoch": 11}),
}


def stream(name):
    collection, options = STREAMS[name]
    return dh.stream(collection(), batch_size=7, **options)


def as_lists(batch):
    if isinstance(batch, dict):
        return {name: column.tolist() for name, column in batch.items()}
    return batch.tolist()
