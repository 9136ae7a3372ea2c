"""What planning costs: where there is nothing to gain, on large graphs, and for long chains."""

import gc
import random
import tempfile
import time
from functools import reduce

import dask
import dask.array as da
import dask.bag as db
import numpy as np

import dask_hybrid as dh
from dask_hybrid.pipeline.planning.costs import Profile, Rule
from dask_hybrid.pipeline.planning.planner import plan_chain

from .scale import QUICK

REPEATS = 1 if QUICK else 2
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
    "array": lambda: [(da.ones(TASKS * 10, chunks=10) + 1).sum()],
    "array with a step": lambda: [
        da.ones(TASKS * 10, chunks=10).map_blocks(cheap, meta=META).sum()
    ],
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


def least(function):
    """The shortest of a few times, and the result."""
    times = []
    for _ in range(REPEATS):
        gc.collect()
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def loss(make):
    """The graph comes back as it is, so its planning time is all that it can lose."""
    collections = make()
    planning, same = least(lambda: dh.optimize(*collections))
    assert all(new is old for new, old in zip(same, collections, strict=True))
    fresh = [make() for _ in range(REPEATS)]
    return 100 * planning / least(lambda: dask.compute(*fresh.pop(), scheduler="threads"))[0]


def growth(make):
    """Time for a task in the large graph over that in the small one, and the former."""
    small, large = make(SMALL), make(LARGE)
    each = least(lambda: dh.optimize(*large))[0] / LARGE
    return each / (least(lambda: dh.optimize(*small))[0] / SMALL), each


def twenty_steps():
    """The slowest of several random chains, in seconds."""
    rng, times = random.Random(0), []
    for density in (0, 0.03, 0.1, 0.2):
        size, rules, profiles = 1e6, [], []
        for i in range(20):
            after = frozenset(j for j in range(i) if rng.random() < density)
            rules.append(Rule(str(i), movable=True, after=after))
            profiles.append(
                Profile(rng.uniform(0.001, 1), size, size := size * rng.uniform(0.2, 2))
            )
        times.append(least(lambda: plan_chain(rules, profiles))[0])  # noqa: B023
    return max(times)


def figures():
    with tempfile.TemporaryDirectory() as home, dask.config.set({"hybrid.directory": home}):
        return {
            "loss": {name: loss(make) for name, make in NOTHING_TO_GAIN.items()},
            "growth": {name: growth(make) for name, make in REWRITTEN.items()},
            "twenty": twenty_steps(),
        }


class Planning:
    timeout = 600

    def setup_cache(self):
        return figures()

    def track_worst_loss_with_nothing_to_gain(self, found):
        """Target: at most 5."""
        return max(found["loss"].values())

    track_worst_loss_with_nothing_to_gain.unit = "percent of the run"

    def track_growth_to_100_000_tasks(self, found):
        """1 is linear."""
        return max(ratio for ratio, _ in found["growth"].values())

    track_growth_to_100_000_tasks.unit = "time a task, over that at 10,000"

    def track_twenty_movable_steps(self, found):
        """Target: under 1."""
        return found["twenty"]

    track_twenty_movable_steps.unit = "seconds"


if __name__ == "__main__":
    found = figures()
    for name, percent in found["loss"].items():
        print(f"nothing to gain, {name}: planning is {percent:.1f}% of the run")
    for name, (ratio, each) in found["growth"].items():
        print(f"{name}: {each * 1e6:.0f} us a task at {LARGE:,}, {ratio:.2f}x that at {SMALL:,}")
    print(f"twenty movable steps: {found['twenty']:.2f} s")
