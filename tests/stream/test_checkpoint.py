import json
import pickle
import subprocess
import sys
from functools import cache, partial

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_hybrid as dh
from dask_hybrid.core.hashing import distributions
from dask_hybrid.stream import signature
from dask_hybrid.stream.old_states import legacy_signature
from tests.stream.pipelines import collection, epoch, flat, numbers, saved, tagged

KINDS = st.sampled_from(["bag", "cacheable", "lazy", "flattened", "filtered", "array", "frame"])
SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=12)


def in_stages(make, stops):
    """One epoch, from a new stream after each of `stops` batches; and the last stream."""
    loader, batches = make(), []
    for count in stops:
        running = iter(loader)
        taken = epoch(running, count)
        batches += taken
        if len(taken) < count:
            return batches, loader
        state, loader = saved(loader), make()
        loader.load_state_dict(state)
    return batches + epoch(loader), loader


@settings(max_examples=35, deadline=None, derandomize=True, database=None)
@given(KINDS, SIZES, st.integers(1, 6), st.lists(st.integers(0, 4), max_size=4), st.data())
def test_resuming_any_number_of_times_gives_the_very_same_batches(kind, sizes, size, stops, data):
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "drop_last")}
    options["batches_per_epoch"] = data.draw(st.none() | st.integers(1, 12))
    if kind in ("bag", "array", "frame"):
        options |= {"world_size": 2, "rank": data.draw(st.integers(0, 1))}
    options["memory_limit"] = data.draw(st.sampled_from([1, 2000, "1 GB"]))
    make = partial(dh.stream, collection(kind, sizes), size, **options)
    whole = make()
    batches, resumed = in_stages(make, stops)
    assert batches == epoch(whole)
    assert epoch(resumed) == epoch(whole)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(KINDS, SIZES, st.integers(1, 6), st.lists(st.integers(0, 4), max_size=4), st.booleans())
def test_resuming_out_of_order_gives_the_remaining_samples(kind, sizes, size, stops, shuffle):
    make = partial(dh.stream, collection(kind, sizes), size, ordered=False, shuffle=shuffle)
    assert sorted(numbers(in_stages(make, stops)[0])) == list(range(sum(sizes)))


def test_a_filter_that_is_not_repeatable_repeats_no_sample():
    bag = db.range(200, 4).filter(lambda _: np.random.default_rng().random() < 0.5).map(tagged)
    seen = numbers(in_stages(partial(dh.stream, bag, 3, shuffle=True), [2] * 8)[0])
    assert len(seen) == len(set(seen)) > 48


def test_consumed_samples_and_finished_partitions_are_not_computed_again():
    read, mapped = [], []

    def part(i):
        read.append(i)
        return list(range(10 * i, 10 * i + 10))

    bag = db.from_delayed([dask.delayed(part)(i) for i in range(6)])
    make = partial(dh.stream, bag.map(lambda x: mapped.append(x) or x), 5)
    batches = iter(loader := make())
    for _ in range(5):
        next(batches)
    state = saved(loader)
    list(batches)
    read.clear()
    mapped.clear()
    (loader := make()).load_state_dict(state)
    assert flat(loader) == sorted(mapped) == list(range(25, 60))
    assert sorted(read) == [2, 3, 4, 5]


@pytest.mark.parametrize("source", [db.range(20_000, 200), da.arange(20_000, chunks=100)])
def test_a_state_stays_small(source):
    loader = dh.stream(source, 100, shuffle=True, ordered=False)
    assert max(len(json.dumps(loader.state_dict())) for _ in loader) < 1000


def test_each_pass_is_the_next_epoch_and_a_state_after_a_break_keeps_its_place():
    make = partial(dh.stream, collection("bag", [12]), 4, shuffle=True)
    whole = make()
    epochs = [epoch(whole) for _ in range(3)]
    loader = make()
    assert epoch(loader, 1) == epochs[0][:1]
    state = saved(loader)
    assert epoch(loader) == epochs[1]
    assert epoch(pickle.loads(cloudpickle.dumps(loader))) == epochs[2]
    loader.load_state_dict(state)
    loader.set_epoch(loader.epoch)
    assert epoch(loader) == epochs[0][1:]
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert epoch(loader) == epochs[2]


def scaled(x, by=1):
    return x * by


BAG = db.range(20, 2).map(scaled)


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (BAG, {"batches_per_epoch": 5}, "batches_per_epoch=None, and this stream has"),
        (BAG, {"seed": 1}, "seed=0"),
        (BAG, {"shuffle": True}, "shuffle=False"),
        (dh.mix([BAG, BAG]), {}, r"weights=None, and this has \[1.0, 1.0\]"),
        (da.arange(20), {}, "of a Dask bag"),
        (db.range(21, 2).map(scaled), {}, "20 samples, and this has 21"),
        (db.range(20, 4).map(scaled), {}, "partitioned differently"),
        (db.range(20, 2).map(abs), {}, "steps.*scaled.*abs"),
        (db.range(20, 2).map(scaled, by=2), {}, "its arguments changed"),
        (db.from_sequence(range(1, 21), 10).map(scaled), {}, "other data"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused_with_the_reason(source, options, reason):
    loader = dh.stream(source, **{"batch_size": 4, **options})
    with pytest.raises(ValueError, match=reason):
        loader.load_state_dict(saved(dh.stream(BAG, 4)))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"version": 4}, "version 4"),
        ({"batches": 2, "layout": None}, "damaged: it lacks a layout"),
        ({"layout": {"shuffle": "well"}}, "damaged: its shuffle"),
        ({"epoch": -1}, "damaged: epoch"),
        ({"finished": [[3, 1]]}, "damaged.*'finished'"),
        ({"partial": {"0:1": "zz"}}, "damaged.*'partial'"),
        *(({name: 7}, f"damaged.*'{name}'") for name in ("settings", "remaining", "plan", "data")),
        ({"plan": {}}, "lacks 'order'"),
        ({"plan": {"order": [1], "cached": [], "near": 0, "next_order": None}}, "do not permit"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, reason):
    loader = dh.stream(BAG, 4)
    with pytest.raises(ValueError, match=reason):
        loader.load_state_dict(saved(loader) | damage)
    assert flat(loader) == list(range(20))


SOURCES = """
import dask, dask.array as da, dask.bag as db, dask.dataframe as dd, numpy as np, pandas as pd
import xarray as xr
sources = lambda folder: [
    db.read_text(f"{folder}/*.txt").map(lambda line: line in {"a", "b", "c"}),
    db.read_text(f"{folder}/*.txt", blocksize=4),
    dd.read_parquet(f"{folder}/table"),
    dd.read_csv(f"{folder}/*.txt", header=None),
    da.from_zarr(f"{folder}/array") + 1,
    (da.from_zarr(f"{folder}/array"), np.arange(4), list("abcd")),
    db.read_text(f"ssdcache::file://{folder}/a.txt"),
    xr.open_dataset(f"{folder}/a.nc", engine="h5netcdf", chunks={}).a.data,
    (x := da.from_array(np.arange(8), 2)) - x.mean(),
    dd.from_pandas(pd.DataFrame({"a": list("xyz")}), 2).map_partitions(lambda table: table),
    db.from_delayed([dask.delayed(lambda i: [i])(i) for i in range(3)]),
    db.from_sequence([{"tags": {"a", "b", "c"}, "x": np.ones(2)}]),
]
"""


def write_sources(folder, value):
    (folder / "a.txt").write_text(f"{value}\n{value}\n{value}\n")
    pd.DataFrame({"a": [value] * 3}).to_parquet(folder / "table")
    da.full(4, value, chunks=2).to_zarr(str(folder / "array"), mode="w")
    xr.Dataset({"a": ("t", [value] * 3)}).to_netcdf(folder / "new.nc", engine="h5netcdf")
    (folder / "new.nc").replace(folder / "a.nc")


def sources_in(folder):
    exec(SOURCES, names := {"__name__": "__main__"})
    return names["sources"](folder)


def check_states_load_until_the_files_change(states, folder):
    for source, state in zip(sources_in(folder), states, strict=True):
        dh.stream(source).load_state_dict(state)
    write_sources(folder, 2)
    for source, state in zip(sources_in(folder)[:8], states, strict=False):
        with pytest.raises(ValueError, match="files that have changed"):
            dh.stream(source).load_state_dict(state)


def test_a_state_loads_in_another_process_but_not_once_the_files_change(tmp_path):
    write_sources(tmp_path, 1)
    script = f"""{SOURCES}
import json, sys, dask_hybrid as dh
print(json.dumps([dh.stream(each).state_dict() for each in sources(sys.argv[1])]))"""
    states = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    check_states_load_until_the_files_change(states, tmp_path)


def test_a_state_with_the_old_digests_loads_but_not_once_the_files_change(tmp_path, monkeypatch):
    write_sources(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(signature, "signature", partial(legacy_signature, state_version=2))
        states = [saved(dh.stream(source)) for source in sources_in(tmp_path)]
    monkeypatch.setattr(distributions, "_own_version", lambda: "a later dask-hybrid")
    monkeypatch.setattr(distributions, "_version", cache(distributions._version.__wrapped__))
    check_states_load_until_the_files_change(states, tmp_path)


def test_a_state_loads_after_the_libraries_are_upgraded(tmp_path, monkeypatch):
    write_sources(tmp_path, 1)
    states = [saved(dh.stream(source)) for source in sources_in(tmp_path)]
    installed = distributions.version
    monkeypatch.setattr(distributions, "version", lambda name: installed(name) and "newer")
    for source, state in zip(sources_in(tmp_path), states, strict=True):
        dh.stream(source).load_state_dict(state)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: da.from_array(np.full(4, n), 2),
        lambda n: da.ones(4, chunks=2) + n,
        lambda n: (np.arange(4), np.full(4, n)),
        lambda n: [{"x": np.full(2, n), "unhashable": iter(range(3)), "file": sys.stdin}],
        lambda n: db.from_delayed([dask.delayed(range)(n)]),
    ],
)
def test_a_state_is_refused_when_one_value_of_its_source_differs(make):
    state = saved(dh.stream(make(1)))
    dh.stream(make(1)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"other data|arguments changed"):
        dh.stream(make(2)).load_state_dict(state)


def test_a_folder_with_the_name_of_a_column_does_not_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = dd.from_pandas(pd.DataFrame({"logs": [1, 2]}), 1)
    state = saved(dh.stream(table["logs"] + 1))
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "run.txt").write_text("loss")
    dh.stream(table["logs"] + 1).load_state_dict(state)


@pytest.mark.parametrize(
    "damage",
    [{"remaining": []}, {"remaining": [[0, 999]]}, {"finished": [[0, 999]]}, {"partial": {}}],
)
def test_a_state_whose_parts_disagree_is_refused(damage):
    loader = dh.stream(BAG, 3)
    next(iter(loader))
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(saved(loader) | damage)
