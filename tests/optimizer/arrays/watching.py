"""What a test can see of a computation from outside."""

import tracemalloc

import dask
import numpy as np
from dask.callbacks import Callback

import dask_hybrid as dh


def run(*collections):
    """The results, and how many tasks made them."""
    ran = []
    with Callback(pretask=lambda key, *_: ran.append(key)):
        return dask.compute(*collections, scheduler="sync"), len(ran)


def compare(collection):
    """Check that the rewrites change no bit. Returns the tasks that ran without and with them."""
    (expected,), before = run(collection)
    with dh.install():
        (got,), after = run(collection)
    assert type(got) is type(expected)
    np.testing.assert_array_equal(got, expected, strict=True)
    return before, after


def peak_bytes(collection, *, warm=True):
    """The most that computing it allocates; if `warm`, once the thread has its buffers."""
    if warm:
        run(collection)
    tracemalloc.start()
    try:
        run(collection)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
