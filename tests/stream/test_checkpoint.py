import json
import pickle
import subprocess
import sys
from functools import partial

import cloudpickle
import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_hybrid as dh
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


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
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
        ({"version": 3}, "version 3"),
        ({"layout": {"shuffle": "well"}}, "damaged: its shuffle"),
        ({"epoch": -1}, "damaged: epoch"),
        ({"finished": [[3, 1]]}, "damaged"),
        ({"partial": {"0:1": "zz"}}, "damaged"),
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
sources = lambda folder: [
    db.read_text(f"{folder}/*.txt").map(lambda line: line in {"a", "b", "c"}),
    db.read_text(f"{folder}/*.txt", blocksize=4),
    dd.read_parquet(f"{folder}/table"),
    dd.read_csv(f"{folder}/*.txt", header=None),
    da.from_zarr(f"{folder}/array") + 1,
    (da.from_zarr(f"{folder}/array"), np.arange(4), list("abcd")),
    (x := da.from_array(np.arange(8), 2)) - x.mean(),
    dd.from_pandas(pd.DataFrame({"a": list("xyz")}), 2).map_partitions(lambda table: table),
    db.from_delayed([dask.delayed(lambda i: [i])(i) for i in range(3)]),
    db.from_sequence([{"tags": {"a", "b", "c"}, "x": np.ones(2)}]),
]
"""


def test_a_state_loads_in_another_process_but_not_once_the_files_change(tmp_path):
    def write(value):
        (tmp_path / "a.txt").write_text(f"{value}\n{value}\n{value}\n")
        pd.DataFrame({"a": [value] * 3}).to_parquet(tmp_path / "table")
        da.full(4, value, chunks=2).to_zarr(str(tmp_path / "array"), mode="w")

    write(1)
    script = f"""{SOURCES}
import json, sys, dask_hybrid as dh
print(json.dumps([dh.stream(each).state_dict() for each in sources(sys.argv[1])]))"""
    states = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    exec(SOURCES, names := {"__name__": "__main__"})
    for source, state in zip(names["sources"](tmp_path), states, strict=True):
        dh.stream(source).load_state_dict(state)
    write(2)
    for source, state in zip(names["sources"](tmp_path)[:6], states, strict=False):
        with pytest.raises(ValueError, match="files that have changed"):
            dh.stream(source).load_state_dict(state)
