"""With flox and bottleneck, xarray's groups and windows run on the device, and give its values."""

from random import Random

import dask.array as da
import flox
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_hybrid as dh
from tests.devices.acceleration.running import assert_same, checked, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = np.random.default_rng(0).normal(280, 5, (400, 4, 6))
VALUES[::17, 2, 3] = VALUES[:70, 1, 1] = VALUES[:, 0, 0] = np.nan
DAYS = xr.DataArray(VALUES, {"time": pd.date_range("2001", periods=400)}, ("time", "lat", "lon"))
GROUPINGS = {
    "seasons": lambda t: t.chunk(time=150).groupby("time.season"),
    "cohorts of months": lambda t: t.chunk(time=100).groupby("time.month"),
    "resampled": lambda t: t.chunk(time=(181, 219)).resample(time="MS"),
    "windows": lambda t: t.chunk(time=200).rolling(time=15, center=True, min_periods=3),
}


@pytest.mark.parametrize("reduction", ["sum", "count", "mean", "var", "std", "min", "max"])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_all_of_it_runs_on_the_device(client, grouping, reduction):
    with xr.set_options(use_bottleneck=True):
        done = checked(client, getattr(GROUPINGS[grouping](DAYS), reduction)())
    slight = ("gathers the result", "from nothing", "too small")
    assert [why for why in done.on_host.values() if not any(s in why for s in slight)] == []
    assert done.on_device and done.uploaded < 1.2 * VALUES.nbytes


def reduction(random, dtypes):
    """A call of flox, with gaps in its values and in its labels."""
    generator, dtype = np.random.default_rng(random.randrange(2**32)), random.choice(dtypes)
    values = (generator.integers(-40, 40, (3, 4, 12)) / 4).astype(dtype)
    if values.dtype.kind == "f":
        special = random.choice([np.nan, np.nan, np.inf, -np.inf])
        values[generator.random(values.shape) < random.choice([0, 0.1, 0.8])] = special
    labels = generator.integers(0, random.choice([1, 3, 9]), random.choice([12, 12, (4, 12)]))
    labels = np.where(
        generator.random(labels.shape) < random.choice([0, 0, 0.3, 1]), np.nan, labels
    )
    name = random.choice(["", "nan"]) + random.choice(["sum", "mean", "var", "std", "min", "max"])
    name = random.choice([name] * 6 + ["count"])
    chunks = random.choice([12, 12, 5])
    options = {
        "expected_groups": np.arange(random.choice([2, 10])),
        "fill_value": random.choice([np.nan, -1]),
        "min_count": random.choice([None, None, 2]),
        "engine": random.choice([None, "flox", "numpy"]),
        "method": random.choice([None, "map-reduce", "cohorts"]),
        "axis": random.choice([None, -1]),
        "finalize_kwargs": {"ddof": random.choice([0, 1])} if name[-3:] in "varstd" else None,
    }
    labels = np.sort(labels) if random.random() < 0.3 else labels
    return flox.groupby_reduce(da.from_array(values, (3, 4, chunks)), labels, func=name, **options)[
        0
    ]


def test_random_reductions_agree_with_flox(client, request):
    sweep, moved = request.config.option.sweep, 0
    for seed in range(30 + 10 * sweep):
        try:
            x = reduction(
                Random(seed), ["f8"] if seed < 30 else ["f8", "f4", "i8", "i2", "u1", "?"]
            )
            expected = x.compute(scheduler="sync")
        except (ValueError, NotImplementedError, AssertionError, OverflowError, AttributeError):
            continue  # flox has refused it, or has found nothing to compute
        done = run(client, x)
        assert_same(done.result, expected)
        assert not [why for why in done.on_host.values() if "failed" in why], seed
        moved += not {"chunk_reduce", "_reduce_blockwise"} & done.on_host.keys()
    assert moved >= 15


def test_other_reductions_stay_on_the_host_and_keep_no_others_there(client):
    months = DAYS.chunk(time=-1).groupby("time.month")
    assert "median" in checked(client, months.median()).on_host["_reduce_blockwise"]
    assert not client.cluster.scheduler.plugins["hybrid"].manager.accelerator.host_only


@pytest.mark.parametrize(("name", "dtype"), [("mean", "i8"), ("var", "i8"), ("max", "i1")])
def test_a_result_that_its_integers_cannot_hold_is_left_to_flox(client, name, dtype):
    x, labels = da.from_array(VALUES[:, 3].T.astype("i4"), (3, -1)), np.arange(400) % 4
    result = flox.groupby_reduce(x, labels, func=name, dtype=dtype, method="blockwise")[0]
    try:
        expected = result.compute(scheduler="sync")
    except Exception as error:  # some of flox's engines refuse it
        with pytest.raises(type(error)):
            run(client, result)
    else:
        assert_same(run(client, result).result, expected)


def numpy_only(total):
    assert type(total) is np.ndarray
    return total * 2


@pytest.mark.parametrize("finalize", [numpy_only, np.ndarray.copy])  # the last has no module
@pytest.mark.parametrize("method", ["map-reduce", "blockwise"])
def test_a_users_own_aggregation_gets_numpy(client, method, finalize):
    plan = flox.Aggregation("sum", chunk="sum", combine="sum", finalize=finalize, fill_value=0)
    x, labels = da.from_array(VALUES[:, 3].T, (6, 200)), np.arange(400) // 100
    done = checked(client, flox.groupby_reduce(x, labels, func=plan, method=method)[0])
    assert any("custom" in why for why in done.on_host.values())


@pytest.mark.parametrize("name", ["var", "nanstd", "nanmean", "nanlen"])
def test_a_users_own_aggregation_of_named_reductions_gives_floxs_values(client, name):
    plan = flox.Aggregation("peak", chunk=name, combine="sum", fill_value=7, final_dtype=float)
    x, labels = da.from_array(VALUES[:, 0].T, (6, 200)), np.arange(400) % 4
    options = {"method": "map-reduce", "engine": "numpy"}
    checked(client, flox.groupby_reduce(x, labels, func=plan, **options)[0])


def test_partial_variances_from_the_device_can_be_combined_on_the_host(client):
    variance = GROUPINGS["seasons"](DAYS).var().data
    keys = [key for key in variance.dask if "-chunk-" in key[0]]
    client.unregister_scheduler_plugin("hybrid")
    client.register_plugin(dh.HybridScheduler(accelerate=True, plain="gpu"))
    partial_results = client.get(variance.dask, keys, sync=False)
    graph = {**variance.dask, **dict(zip(keys, client.gather(partial_results), strict=True))}
    on_host = da.Array(graph, variance.name, variance.chunks, meta=variance._meta)
    assert dh.status(client).to_dict()["gpu_share"] > 0
    assert_same(on_host.compute(scheduler="sync"), variance.compute(scheduler="sync"))
