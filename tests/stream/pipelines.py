"""Small collections whose samples say which they are."""

import json
from itertools import islice

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd

import dask_hybrid as dh


@dh.step(random=True)
def tagged(number):
    return number, dh.rng().random()


@dh.step(random=True)
def tagged_rows(block):
    return np.stack([block, dh.rng().random(len(block))], axis=1)


def lazy_bag(parts):
    """A bag whose elements are not at hand."""
    return db.from_delayed([dask.delayed(sorted, pure=True)(part) for part in parts])


def collection(kind, sizes):
    """The numbers from 0, in partitions of `sizes`."""
    bounds = np.cumsum([0, *sizes]).tolist()
    parts = [list(range(start, start + size)) for start, size in zip(bounds, sizes, strict=False)]
    if kind == "array":
        numbers = da.from_array(np.arange(bounds[-1]), chunks=(tuple(sizes),))
        return numbers.map_blocks(tagged_rows, new_axis=1, chunks=(tuple(sizes), 2), dtype=float)
    if kind == "frame":
        table = pd.DataFrame({"number": range(bounds[-1])})
        return dd.from_pandas(table, npartitions=len(sizes))
    bag = db.Bag({("numbers", i): part for i, part in enumerate(parts)}, "numbers", len(parts))
    if kind == "lazy":
        bag = lazy_bag(parts)
    elif kind == "flattened":
        bag = db.from_sequence(parts, partition_size=2).flatten()
    elif kind == "filtered":
        bag = bag.filter(dh.step(lambda number: number >= 0))
    elif kind == "cacheable":
        bag = bag.map(dh.step(abs))
    return bag.map(tagged)


def samples(batch):
    """Each sample's number and draw."""
    if isinstance(batch, dict):
        return [(number, 0) for number in batch["number"].tolist()]
    if isinstance(batch, tuple):
        return list(zip(batch[0].tolist(), batch[1].tolist(), strict=True))
    return [(int(number), draw) for number, draw in batch.tolist()]


def epoch(loader, count=None):
    return [samples(batch) for batch in islice(loader, count)]


def numbers(batches):
    return [number for batch in batches for number, _ in batch]


def flat(loader):
    return [sample for batch in loader for sample in batch.tolist()]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))
