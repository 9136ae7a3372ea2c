import json
import operator
import os
from functools import partial
from pathlib import Path

import dask.array as da
import dask.bag as db
import dask.config
import dask.dataframe as dd
import flox
import numpy as np
import pandas as pd
import pytest
import scipy.io
import tlz
import xarray as xr
from dask.utils import M

import dask_hybrid as dh

BAG = db.from_sequence([Path("a")])
ARRAY = da.ones((4, 4), chunks=2)
FRAME = dd.from_pandas(pd.DataFrame({"a": range(4), "s": list("abab")}), npartitions=2)
FIELD = xr.DataArray(ARRAY, {"x": range(4)}, dims=["x", "y"])


def unknown_in(collection):
    """The operations that the optimizer would not run an extra time."""
    if hasattr(type(collection), "expr"):  # A table without a step is left to Dask.
        collection = collection.map_partitions(dh.step(tlz.identity), meta=collection._meta)
    with dask.config.set({"hybrid.optimizer.profile-budget": 0}):  # Nor may it if this fails.
        reasons = dh.explain(collection).reasons
    return [each.text for each in reasons if "never sampled, moved or cached" in each.text]


@pytest.mark.parametrize(
    "function",
    [
        *(M.unlink, M.touch, M.close, M.commit, M.rename, partial(M.replace, "b"), Path.unlink),
        *(os.remove, print, operator.setitem, operator.iadd, operator.methodcaller("unlink")),
        *(np.save, np.random.shuffle, np.random.seed, np.ndarray.fill, np.ndarray.sort, np.seterr),
        *(pd.DataFrame.to_html, pd.DataFrame.insert, pd.set_option, scipy.io.mmwrite, [].append),
        *(xr.Dataset.to_zarr, da.to_npy_stack, partial(np.add, 1, out=np.ones(1)), tlz.first),
        *(tlz.compose(M.unlink, abs), np.vectorize(M.unlink), partial(map, M.rename)),
    ],
)
def test_what_is_not_on_the_list_may_have_side_effects(function):
    assert unknown_in(BAG.map(function))


def test_a_tables_method_is_pure_on_a_partition_and_not_on_its_elements():
    assert not unknown_in(FRAME.map_partitions(M.rename, columns={"a": "b"}))
    assert unknown_in(FRAME.s.apply(M.rename, args=["b"], meta=FRAME.s._meta))


@pytest.mark.parametrize(
    "make",
    [
        lambda: BAG.map(str).map(M.lower).map(str.split).flatten().map(json.dumps).frequencies(),
        lambda: BAG.groupby(bool, shuffle="tasks").pluck(0).accumulate(operator.add),
        lambda: (ARRAY - ARRAY.mean(0)).T[::-1].rechunk(3).cumsum(0).astype("f4") @ ARRAY,
        lambda: da.pad(ARRAY, 1, "reflect").map_overlap(np.sin, 1).reshape(-1)[[1, 2]].std(),
        lambda: da.random.default_rng(0).normal(size=4) + da.linalg.norm(ARRAY),
        lambda: FRAME[FRAME.a > 1].assign(u=FRAME.s.str.upper()).groupby("u").a.agg(["sum", "std"]),
        lambda: FRAME.merge(FRAME, on="a", shuffle_method="tasks").fillna(0).to_bag(),
        lambda: (
            (FIELD.groupby("x") - FIELD.groupby("x").mean()).rolling(y=2).mean().where(FIELD > 0)
        ),
    ],
)
def test_dasks_own_operations_are_on_the_list(make):
    assert not unknown_in(make())


@pytest.mark.parametrize("name", ["sum", "count", "std", "max", "median", "first", "cumsum"])
def test_so_are_flox_and_bottleneck(name):
    with xr.set_options(use_bottleneck=True):
        grouped = FIELD.rolling(y=2).mean().chunk(x=-1 if name == "median" else 1)
        assert not unknown_in(getattr(grouped.assign_coords(x=[0, 0, 1, 1]).groupby("x"), name)())


@pytest.mark.parametrize("part", ["chunk", "combine", "finalize", "numpy"])
def test_a_users_own_aggregation_for_flox_may_have_side_effects(part):
    def logged(*args, **kwargs):
        os.write(1, b"called")

    def reduced(function):
        parts = {"numpy": "sum", "chunk": "sum", "combine": "sum", part: function}
        plan = flox.Aggregation("logged", fill_value=0, **parts)
        method = "blockwise" if part == "numpy" else "map-reduce"
        return flox.groupby_reduce(ARRAY, np.array([0, 0, 1, 1]), func=plan, method=method)[0]

    assert unknown_in(reduced(logged))
    assert not unknown_in(reduced(np.copy))
