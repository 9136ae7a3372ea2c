"""Random graphs, against plain Dask and against every permitted order."""

import itertools
import operator
import random
from functools import partial, reduce

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_hybrid as dh
from tests.optimizer.steps import called

pytestmark = pytest.mark.usefixtures("calls")
PRIME = 1_000_003


def mix(x, *others, salt):
    """No two of these commute."""
    return (x * (salt + 2) + salt + sum((i + 2) * each for i, each in enumerate(others))) % PRIME


def stranger(*values, salt):
    called(f"stranger {salt}")
    return mix(*values, salt=salt)


def random_function(rng):
    salt = rng.randrange(1000)
    function = partial(mix, salt=salt)
    return rng.choice(
        [
            partial(stranger, salt=salt),
            dh.hybrid(function),
            dh.step(function),
            dh.step(function, cache=True),
            dh.step(function, cache=True),
            dh.step(dh.hybrid(function), cache=True),
        ]
    )


def grow(rng, kind, nodes):
    """One more operation, mostly on the latest result."""
    x, y = rng.choice([nodes[-1], nodes[-1], rng.choice(nodes)]), rng.choice(nodes)
    f, meta = random_function(rng), np.empty(0, int)
    if kind == "delayed":
        choices = [lambda: dask.delayed(f)(x)] * 3 + [
            lambda: dask.delayed(f)(x, y),
            lambda: dask.delayed(f)(x, x, 3),
            lambda: dask.delayed({"k": [x, y]})["k"][1],
            lambda: x + y,
        ]
    elif kind == "bag":
        choices = [lambda: x.map(f)] * 3 + [
            lambda: x.map(f, y),
            lambda: x.map(f, x),
            lambda: x.map(f, y.sum()),
            lambda: x.map(lambda n: [n]).flatten(),
            lambda: db.zip(x, y).starmap(f),
            lambda: db.zip(x, y).pluck(1),
        ]
    else:
        choices = [lambda: x.map_blocks(f, meta=meta)] * 3 + [
            lambda: da.map_blocks(f, x, y, meta=meta),
            lambda: (x + y) % PRIME,
            lambda: (x - y.max()) % PRIME,
            lambda: x.cumsum(0) % PRIME,
            lambda: x[::-1],
            lambda: x.rechunk(3).map_overlap(f, 1, meta=meta).rechunk(2),
        ]
    with dask.annotate(**rng.choice([{}, {}, {}, {"priority": 1}])):
        return rng.choice(choices)()


@pytest.mark.parametrize("kind", ["delayed", "bag", "array"])
@pytest.mark.parametrize("seed", range(12))
def test_with_nothing_movable_results_and_side_effects_are_plain_dasks(calls, kind, seed):
    rng = random.Random(f"{kind}{seed}")
    sources = {
        "delayed": [dask.delayed(5), dask.delayed(int)(7)],
        "bag": [db.range(6, npartitions=3), db.from_sequence(range(6, 12), npartitions=3)],
        "array": [da.arange(6, chunks=2), da.from_array(np.arange(6, 12), chunks=2)],
    }
    nodes = sources[kind]
    for _ in range(rng.randrange(3, 10)):
        nodes.append(grow(rng, kind, nodes))
    wanted = [nodes[-1], *rng.sample(nodes, rng.randrange(3))]
    calls.clear()
    # Dask's own fusion hands one lazy partition to both sides of x.map(f, x).
    expected = dask.compute(*wanted, optimize_graph=False)
    effects = dict(calls)
    for switches in ({}, {}, {"fuse": kind == "bag"}, {"cache": False}):
        calls.clear()
        fast = dh.optimize(*wanted, **switches)
        unchanged = all(map(operator.is_, fast, wanted))
        results = dask.compute(*fast, optimize_graph=not unchanged)
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, value, strict=True)
        assert calls == effects


def resize(x, *, salt, shrink):
    called("resize", x.size * 2e-6)
    return mix(x[: len(x) // 2] if shrink else x, salt=salt)


def test_with_movable_steps_results_are_those_of_a_permitted_order():
    moved = 0
    for seed in range(12):
        rng = random.Random(seed)
        steps, follows = [], []
        for i in range(rng.randrange(2, 6)):
            follows.append([j for j in range(i) if rng.random() < 0.2])
            function = partial(resize, salt=rng.randrange(1000), shrink=rng.random() < 0.5)
            after = [steps[j] for j in follows[i]]
            steps.append(dh.step(function, movable=rng.random() < 0.85, after=after))
        data = [np.arange(1024) + n for n in range(2)]
        orders = [
            order
            for order in itertools.permutations(range(len(steps)))
            if all(
                b not in follows[a] and all(each.movable for each in steps[b : a + 1])
                for a, b in itertools.combinations(order, 2)
                if a > b
            )
        ]
        outcomes = [
            [reduce(lambda x, i: steps[i].__wrapped__(x), order, x).tolist() for x in data]
            for order in orders
        ]
        if seed % 2:
            collection = reduce(db.Bag.map, steps, db.from_sequence(data))
        else:
            ends = [reduce(lambda x, f: dask.delayed(f)(x), steps, dask.delayed(x)) for x in data]
            collection = dask.delayed(list)(ends)
        result = [each.tolist() for each in dh.optimize(collection)[0].compute()]
        moved += outcomes.index(result) > 0
    assert moved


def write_sources(values):
    """The same numbers as zarr, netCDF, Parquet and text, in two chunks each."""
    dataset = xr.Dataset({"v": (("time", "x"), values)}, {"time": range(len(values))})
    dataset.chunk(time=2).to_zarr("a.zarr", mode="w", consolidated=False)
    for i, part in enumerate(np.split(values, 2)):
        dataset.isel(time=slice(2 * i, 2 * i + 2)).to_netcdf(f"{i}.nc", engine="scipy")
        pd.DataFrame({"v": part.ravel()}).to_parquet(f"{i}.parquet")
        np.savetxt(f"{i}.txt", part.ravel(), "%d")


def on_blocks(f, *fields):
    return xr.apply_ufunc(f, *fields, dask="parallelized", output_dtypes=[int])


def on_partitions(f, series):
    return series.map_partitions(f, meta=("v", int))


# Each reader, and the operations that may follow. In several, all partitions share an input.
READERS = {
    "zarr": (
        lambda: xr.open_zarr("a.zarr", consolidated=False).v,
        FIELD_OPERATIONS := [
            lambda f, x, y: on_blocks(f, x),
            lambda f, x, y: on_blocks(f, x - y.max("time")),
            lambda f, x, y: on_blocks(f, x, y.sum("time")),
            lambda f, x, y: x.shift(time=1, fill_value=0) + y,
            lambda f, x, y: x.cumsum("time") % PRIME,
        ],
    ),
    "netCDF": (lambda: xr.open_mfdataset("*.nc", engine="scipy").v, FIELD_OPERATIONS),
    "parquet": (
        lambda: dd.read_parquet("*.parquet").v,
        [
            lambda f, x, y: on_partitions(f, x),
            lambda f, x, y: on_partitions(f, x - y.max()),
            lambda f, x, y: x.cumsum() % PRIME,
        ],
    ),
    "text": (
        lambda: db.read_text("*.txt").map(int),
        [lambda f, x, y: x.map(f), lambda f, x, y: x.map(f, y.sum())],
    ),
}


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("seed", range(3))
def test_behind_real_readers_results_are_plain_dasks_also_after_an_edit(
    reader, seed, tmp_path, monkeypatch
):
    def build():
        rng = random.Random(f"{reader}{seed}")
        read, operations = READERS[reader]
        nodes = [read()]
        for operation in [*rng.choices(operations, k=3), operations[1]]:
            function = partial(mix, salt=rng.randrange(1000))
            step = dh.step(function, cache=True if len(nodes) == 4 else rng.choice([None, True]))
            nodes.append(operation(step, nodes[-1], rng.choice(nodes)))
        return nodes[-1], rng.choice(nodes)

    monkeypatch.chdir(tmp_path)
    values = np.arange(12).reshape(4, 3)
    for edit in range(2):
        values[3, 0] += 100 * edit
        write_sources(values)
        wanted = build()
        expected = dask.compute(*wanted, optimize_graph=False)
        for _ in range(2):
            np.testing.assert_equal(
                list(map(np.asarray, dask.compute(*dh.optimize(*wanted)))),
                list(map(np.asarray, expected)),
            )
        planned, held = dh.explain(*wanted).entries
        assert planned == held > 0
        xr.backends.file_manager.FILE_CACHE.clear()
