"""What planning costs: where there is nothing to gain, on large graphs, and for long chains."""

import gc
import tempfile
import time
from contextlib import contextmanager
from functools import partial, reduce

import dask
import dask.array as da
import dask.bag as db
import numpy as np

import dask_hybrid as dh

from .figures import in_new_process, main, tracked
from .scale import QUICK

STEPS = 20 if QUICK else 300
TASKS = 200 if QUICK else 2000
SMALL, LARGE = (200, 2000) if QUICK else (10_000, 100_000)


def increment(x):
    return x + 1


cheap, kept = dh.step(increment), dh.step(increment, cache=True)
META = np.empty(0)


def frame():
    import dask.dataframe as dd
    import pandas as pd

    table = dd.from_pandas(pd.DataFrame({"a": range(TASKS * 10)}), npartitions=TASKS // 10)
    return [(table.a + 1).sum()]


# Tiny tasks, so that planning weighs as much as it can.
NOTHING_TO_GAIN = {
    "bag": lambda: [db.range(TASKS * 10, npartitions=TASKS).map(increment).sum()],
    "bag with a step": lambda: [db.range(TASKS * 10, npartitions=TASKS).map(cheap).sum()],
    "dataframe": frame,
    "delayed array": lambda: [dask.delayed(len)(da.ones(TASKS * 10, chunks=10) + 1)],
    "delayed steps": lambda: [dask.delayed(cheap)(n) for n in range(TASKS)],
    "delayed sum": lambda: [dask.delayed(sum)([dask.delayed(increment)(n) for n in range(TASKS)])],
    "delayed": lambda: [dask.delayed(increment)(n) for n in range(TASKS)],
}


def chains(tasks):
    return [
        reduce(lambda x, _: dask.delayed(increment)(x), range(10), n) for n in range(tasks // 10)
    ]


REWRITTEN = {
    "fused chains": chains,
    "cached array": lambda tasks: [da.ones(tasks // 2, chunks=1).map_blocks(kept, meta=META)],
}


def timed(function, *args, **options):
    gc.collect()
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


@contextmanager
def no_profiles():
    with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
        yield


def loss(make):
    """The graph comes back as it is, so its planning time is all that it can lose."""
    dh.optimize(*make())  # for the profiles
    collections = make()
    planning, same = timed(dh.optimize, *collections)
    assert all(new is old for new, old in zip(same, collections, strict=True))
    return 100 * planning / timed(dask.compute, *make(), scheduler="threads")[0]


def no_gain():
    """Target: at most 5."""
    with no_profiles():
        return {name: loss(make) for name, make in NOTHING_TO_GAIN.items()}


GROWTH = [f"{name}, {size:,} tasks" for name in REWRITTEN for size in (SMALL, LARGE)]


def growth():
    times = []
    with no_profiles():
        for make in REWRITTEN.values():
            dh.optimize(*make(20))
            times += [1e6 * timed(dh.optimize, *make(size))[0] / size for size in (SMALL, LARGE)]
    return dict(zip(GROWTH, times, strict=True))


def scaled(values, size):
    return np.resize(values, size) + 1


def seconds_to_plan(steps):
    """Each step gives its result another size, so that there are orders to choose between."""
    bag = db.from_sequence([np.ones(1000)] * 8, npartitions=2)
    for size in np.random.default_rng(0).integers(500, 2000, steps):
        bag = bag.map(dh.step(partial(scaled, size=int(size)), movable=True))
    with no_profiles():
        return timed(dh.optimize, bag)[0]


def seconds_for_long_chains():
    return [seconds_to_plan(steps) for steps in (STEPS, STEPS, STEPS // 4, STEPS * 4)]


LONG = [f"{STEPS} steps, first call", *(f"{n} steps" for n in (STEPS, STEPS // 4, STEPS * 4))]


def long_chains():
    """Profiling and planning movable steps. Target: near linear."""
    return dict(zip(LONG, in_new_process(seconds_for_long_chains), strict=True))


NoGain = tracked(no_gain, NOTHING_TO_GAIN, "percent of the run")
Growth = tracked(growth, GROWTH, "microseconds a task")
LongChains = tracked(long_chains, LONG, "seconds")

if __name__ == "__main__":
    main(NoGain, Growth, LongChains)
