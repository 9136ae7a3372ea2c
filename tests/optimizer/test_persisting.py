"""``dh.cache`` on every kind of collection."""

import dataclasses
import json
import logging
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner

import dask_hybrid as dh
from dask_hybrid.cli import main
from tests.optimizer.resultcache.runs import unhashed
from tests.optimizer.steps import called

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch, calls):
    monkeypatch.chdir(tmp_path)


def double(value):
    called("double")
    return value * 2


def days(start, count):
    values = np.arange(count * 4.0).reshape(count, 4)
    dates = pd.date_range(start, periods=count)
    return xr.Dataset({"t": (("time", "x"), values)}, {"time": dates}).chunk(time=10)


def array():
    return da.arange(24.0, chunks=8).reshape(6, 4).map_blocks(double, meta=np.empty((0, 0)))


def frame():
    table = dd.from_pandas(pd.DataFrame({"k": [1, 2, 3] * 4, "v": range(12)}), npartitions=3)
    return table.map_partitions(double, meta=table._meta)


def doubled(data):
    return xr.apply_ufunc(double, data, dask="parallelized", output_dtypes=[float])


def climatology():
    pytest.importorskip("flox")
    return doubled(days("2000-01-01", 60).t).groupby("time.month").mean()


def assert_same(one, other):
    if isinstance(one, xr.DataArray | xr.Dataset):
        xr.testing.assert_identical(one, other)
    elif isinstance(one, pd.DataFrame | pd.Series):
        dd.assert_eq(one, other, check_index=False, sort_results=True)
    else:
        np.testing.assert_equal(one, other)


PROGRAMS = {
    "array": array,
    "anomaly": lambda: (x := array()) - x.mean(0),
    "overlap": lambda: array().map_overlap(np.negative, depth=1, boundary="reflect"),
    "flox": climatology,
    "resample": lambda: doubled(days("2000-01-01", 30).t).resample(time="7D").std(),
    "dataset": lambda: doubled(days("2000-01-01", 20)).assign(u=lambda data: data.t.sum("time")),
    "frame": frame,
    "groupby": lambda: frame().groupby("k").v.sum(),
    "merge": lambda: frame().merge(frame(), on="k", broadcast=False).v_x,
    "scalar": lambda: frame().v.sum(),
    "bag": lambda: db.range(6, npartitions=3).map(double).filter(bool),
    "item": lambda: db.range(6, npartitions=3).map(double).sum(),
    "delayed": lambda: dask.delayed(sum)([dask.delayed(double)(n) for n in range(3)]),
    "cached twice": lambda: dh.cache(array()).sum(0),
    "frame cached twice": lambda: dh.cache(frame()).v.sum(),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_hit_has_the_same_values_and_runs_nothing_upstream(program, calls, caplog):
    first = dh.cache(program())
    assert isinstance(first, type(program())) and not calls
    expected = program().compute()
    assert_same(first.compute(), expected)
    calls.clear()
    for again in (first, dh.cache(program())):
        assert_same(again.compute(), expected)
    with dh.install():
        assert_same(dh.cache(program()).compute(), expected)
    assert not calls and not caplog.text.count("not cached")


@pytest.mark.parametrize("is_installed", [False, True])
def test_further_operations_compute_and_store_only_the_chunks_that_they_need(is_installed, calls):
    def run():
        return np.exp(dh.cache(array())[:2] / 50).sum().compute()

    expected = np.exp(np.arange(8) / 25).sum()
    with dh.install() if is_installed else dask.config.set():
        assert ([run(), run()], calls["double"]) == (pytest.approx([expected] * 2), 1)


SHUFFLES = {
    "rechunk": lambda: (
        da.from_zarr("a.zarr", "t")
        .map_blocks(double, meta=np.empty((0, 0)))
        .rechunk((-1, 2), method="p2p")
    ),
    "merge": lambda: (
        (table := dd.from_dask_array(da.from_zarr("a.zarr", "t"), columns=list("abcd")))
        .map_partitions(double, meta=table._meta)
        .merge(table, on="a", shuffle_method="p2p", broadcast=False)
        .shuffle("b_x", shuffle_method="p2p")
        .c_y
    ),
}


@pytest.mark.parametrize("program", SHUFFLES.values(), ids=SHUFFLES)
def test_a_result_behind_a_p2p_shuffle_hits_until_a_file_changes(program, client, calls):
    for factor in (1, 2):
        (days("2000-01-01", 30) * factor).to_zarr("a.zarr", mode="w")
        expected = program().compute()
        assert_same(dh.cache(program()).compute(), expected)
        calls.clear()
        assert_same(dh.cache(program()).compute(), expected)
        assert not calls


def test_an_entry_that_goes_after_planning_is_computed_again_behind_a_shuffle(client):
    days("2000-01-01", 30).to_zarr("a.zarr")
    cached = dh.cache(SHUFFLES["rechunk"]())
    expected = cached.compute()
    (planned,) = dask.optimize(cached)
    command("clear", "--results")
    assert_same(planned.compute(), expected)


@pytest.mark.parametrize("name", ["array", "frame", "bag"])
def test_a_stream_reads_a_cached_collection_and_resumes_once_it_is_stored(name, calls):
    def stream():
        return dh.stream(dh.cache(PROGRAMS[name]()), batch_size=2)

    with stream() as first:
        batches = iter(first)
        next(batches)
        state, rest = first.state_dict(), list(batches)
    calls.clear()
    with stream() as second:
        second.load_state_dict(state)
        np.testing.assert_equal(list(second), rest)
    assert rest and not calls


def test_persisted_inputs_count_by_their_values(client, calls):
    for values in ([1, 2], [1, 2], [1, 3]):
        held = db.from_sequence(values, npartitions=2).map(abs).persist()
        assert dh.cache(held.map(double)).compute() == [2 * each for each in values]
    assert calls["double"] == 3


def test_annotations_still_place_the_work(client):
    from distributed import get_worker

    with dask.annotate(resources={"LICENSE": 1}):
        names = [dask.delayed(lambda n: get_worker().name)(n) for n in range(4)]
    assert dh.cache(dask.delayed(set)(names)).compute() == {1}


@pytest.mark.parametrize(
    "read",
    [lambda: doubled(xr.open_zarr("a.zarr").t), lambda: doubled(xr.open_zarr("a.zarr").t * 2 + 1)],
)
def test_after_an_append_to_zarr_only_the_new_chunks_are_computed(read, calls):
    days("2000-01-01", 35).to_zarr("a.zarr")
    dh.cache(read()).compute()
    days("2000-02-05", 10).load().to_zarr("a.zarr", append_dim="time")
    calls.clear()
    result = dh.cache(read()).compute()
    assert calls["double"] == 2  # the short chunk that was filled up, and the new one
    assert_same(result, read().compute())


def test_a_selection_from_the_end_moves_with_an_append():
    def last():
        return xr.open_zarr("a.zarr", chunks=None).t[-2:].chunk()

    days("2000-01-01", 10).to_zarr("a.zarr")
    dh.cache(last()).compute()
    days("2000-01-11", 5).to_zarr("a.zarr", append_dim="time")
    assert_same(dh.cache(last()).compute(), last().compute())


@pytest.mark.parametrize(
    ("columns", "filtered", "computed"),
    [(["v"], None, 1), (["v"], "v", 1), (["v", "day"], None, 3), (["v"], "day", 1)],
)
def test_a_new_partition_folder_leaves_the_others_unless_its_category_is_read(
    columns, filtered, computed, calls
):
    def add(day):
        os.makedirs(f"table/day={day}")
        pd.DataFrame({"v": [day], "w": [0]}).to_parquet(f"table/day={day}/0.parquet")

    def read():
        table = dd.read_parquet("table", filters=filtered and [(filtered, ">", 0)])[columns]
        return table.map_partitions(lambda part: double(part.v), meta=("v", int))

    add(1), add(2)
    dh.cache(read()).compute()
    add(3), calls.clear()
    assert (dh.cache(read()).compute().tolist(), calls["double"]) == ([2, 4, 6], computed)


def test_a_new_partition_folder_leaves_the_others_if_its_column_has_a_plain_type(calls):
    typed = {"partitioning": {"flavor": "hive", "schema": pa.schema([("day", pa.int64())])}}
    for day in (1, 2, 3):
        os.makedirs(f"table/day={day}")
        pd.DataFrame({"v": [10]}).to_parquet(f"table/day={day}/0.parquet")
        table = dd.read_parquet("table", dataset=typed)
        found = dh.cache(table.map_partitions(double, meta=table._meta)).compute()
        assert (found.day.tolist(), calls["double"]) == ([2, 4, 6][:day], day)


SORTS = {
    "set_index": lambda table: table.set_index("k"),
    "sort_values": lambda table: table.sort_values("k"),
    "by date": lambda table: table.assign(t=dd.to_datetime(table.k)).sort_values("t"),
    "both": lambda table: table.assign(w=-table.k).set_index("w").sort_values("k"),
}


@pytest.mark.parametrize("sort", SORTS.values(), ids=SORTS)
def test_a_hit_behind_a_sort_does_not_compute_its_input_to_plan_it(sort, calls):
    def program():
        # Its token is new each time, as in a new process, and Dask samples partitions this long.
        parts = [dask.delayed(pd.read_csv)(f"{n}.csv") for n in range(2)]
        table = dd.from_delayed(parts, meta={"k": int, "v": int})
        return sort(table.map_partitions(double, meta=table._meta))

    for start in (0, 1000):
        keys = start + np.random.default_rng(0).permutation(600)
        for n in range(2):
            pd.DataFrame({"k": keys[n::2], "v": keys[n::2]}).to_csv(f"{n}.csv", index=False)
        for is_miss in (True, False):
            calls.clear()
            values = dh.cache(program()).compute().v.tolist()
            assert (values, bool(calls)) == (sorted(2 * keys), is_miss)


@pytest.mark.parametrize("name", SORTS)
def test_data_that_was_in_order_is_sorted_once_it_no_longer_is(name, tmp_path):
    files = [str(tmp_path / f"{n}.csv") for n in range(2)]

    def write(*parts):
        for file, keys in zip(files, parts, strict=True):
            pd.DataFrame({"k": keys, "v": keys}).to_csv(file, index=False)

    write([1, 2], [3, 4])
    table = SORTS[name](dd.from_map(pd.read_csv, files))
    cached = dh.cache(table)
    assert cached.compute().v.tolist() == [1, 2, 3, 4]
    write([7, 2], [9, 1])
    assert dh.cache(table).compute().v.tolist() == [1, 2, 7, 9]
    if name in ("sort_values", "by date"):  # These promise no divisions.
        assert cached.compute().v.tolist() == [1, 2, 7, 9]


@pytest.mark.parametrize(
    "node", [lambda data: data.mean(), lambda data: data.assign(u=data.t.chunk(time=20))]
)
def test_a_tree_is_cached_whatever_its_chunks(node):
    tree = xr.DataTree.from_dict({"/a": node(days("2000-01-01", 20))})
    xr.testing.assert_identical(dh.cache(tree).compute(), tree.compute())
    planned, held = dh.explain(dh.cache(tree)).entries
    assert planned == held > 0


def test_each_node_of_a_tree_is_cached(calls):
    def tree():
        small = xr.Dataset({"n": 1}, attrs={"by": "me"})
        return xr.DataTree.from_dict({"/": small, "/a/b": doubled(days("2000-01-01", 20))})

    expected = tree().compute()
    for runs in (2, 0):
        calls.clear()
        xr.testing.assert_identical(dh.cache(tree()).compute(), expected)
        assert calls["double"] == runs
    assert dh.explain(dh.cache(tree())).hits == ("t: 2 of 2 chunks hit",)


@pytest.mark.parametrize(
    ("program", "name"),
    [
        (lambda: frame()[["k", "v"]], "k+v"),
        (lambda: frame().assign(a=1, b=2), "k+v+a+..."),
        (lambda: frame().v + 1, "v"),
        (lambda: frame().v * frame().k, "double"),
        (lambda: array() + 1, "double"),
        (lambda: da.ones(2) + 1, "add"),
    ],
)
def test_a_result_without_a_name_is_called_after_its_data_or_its_last_function(program, name):
    assert dh.explain(dh.cache(program())).hits[0].startswith(f"{name}: ")


@pytest.mark.parametrize("kind", [str, Path])
def test_a_long_table_is_hashed_once_in_a_run_and_an_edit_to_it_is_noticed(kind, calls):
    class Labels(dict):
        def __reduce_ex__(self, protocol):
            called("hash")
            return dict, (dict(self),)

    labels = Labels({kind(f"{n}.txt"): n for n in range(3000)})
    Path("5.txt").touch()
    cached = dh.cache(db.range(20, npartitions=20).map(lambda n: labels[kind(f"{n}.txt")]))
    for value in (7, 8):
        labels[kind("19.txt")] = value
        calls.clear()
        assert cached.compute()[-1] == value
        assert calls["hash"] <= 3  # to plan, to run, and to see that it is unedited
    assert not dh.explain(cached).files


@dataclasses.dataclass
class Row:
    label: int


@dataclasses.dataclass
class Alike:
    label: int = dataclasses.field(compare=False)


NAMES = [f"name {n}" for n in range(3000)]
#: How to make a table, to read an entry far from its start, and to set that.
TABLES = {
    "dict": (
        lambda: dict.fromkeys(NAMES, 0),
        lambda t: t["name 2500"],
        lambda t, v: t.update({"name 2500": v}),
    ),
    "renamed": (
        lambda: dict.fromkeys([*NAMES, "0"]),
        lambda t: int(next(reversed(t))),
        lambda t, v: t.popitem() and t.setdefault(str(v)),
    ),
    "list": (
        lambda: ["0"] * 3000,
        lambda t: int(t[2500]),
        lambda t, v: t.__setitem__(2500, str(v)),
    ),
    "numbers": (lambda: [0] * 3000, lambda t: t[2500], lambda t, v: t.__setitem__(2500, v)),
    "shorter": (
        lambda: [[[0]] for _ in range(300)],
        lambda t: t[250][0][0],
        lambda t, v: t[250][0].__setitem__(0, v),
    ),
    "records": (
        lambda: {name: Row(0) for name in NAMES},
        lambda t: t["name 2500"].label,
        lambda t, v: setattr(t["name 2500"], "label", v),
    ),
    "equal records": (
        lambda: {name: Alike(0) for name in NAMES},
        lambda t: t["name 2500"].label,
        lambda t, v: t.update({"name 2500": Alike(v)}),
    ),
    "arrays": (
        lambda: {name: np.zeros(2) for name in NAMES},
        lambda t: t["name 2500"][0],
        lambda t, v: t["name 2500"].fill(v),
    ),
    "frame": (
        lambda: pd.DataFrame({"name": NAMES, "v": 0}),
        lambda t: t.iat[2500, 1],
        lambda t, v: t.iat.__setitem__((2500, 1), v),
    ),
}


@pytest.mark.parametrize(("make", "get", "put"), TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_table_that_is_edited_in_mid_run_is_not_stored_as_the_old(make, get, put, is_reduced):
    table, edits = make(), [None, 1, None]
    elsewhere = unhashed(act=lambda: edits and (value := edits.pop()) and put(table, value))
    values = db.range(3, npartitions=3).map(lambda _: elsewhere.act() or get(table))
    cached = dh.cache(values.sum() if is_reduced else values)
    assert np.sum(cached.compute()) == 2
    put(table, 0)
    assert np.sum(cached.compute()) == 0


def test_a_long_table_that_the_code_fills_itself_is_no_edit():
    class Stemmer:
        def __init__(self):
            self.memo = dict.fromkeys(NAMES, "name")

        def __call__(self, word):
            return self.memo.setdefault(word, word[:3])

    def program():
        return dh.cache(db.from_sequence(["running"]).map(Stemmer()))

    assert program().compute() == ["run"]
    assert dh.explain(program()).entries == (1, 1)


def test_the_cache_is_linear_in_the_files_that_every_chunk_depends_on():
    stored = zarr.create_array("a.zarr", data=np.arange(1, 61), chunks=(1,))
    x = da.from_zarr("a.zarr")
    cached = dh.cache(x - x.max())
    assert_same(cached.compute(), np.arange(-59, 1))
    assert dh.explain(cached).entries == (60, 60)
    (row,) = json.loads(command("results", "--json"))
    assert row["chunks"] == 60 and row["bytes"] < 60 * 4000  # All the names take 7 kB.
    stored[5] = 200
    assert dh.explain(cached).entries == (60, 0)


def read_hdf5(name):
    called("read")
    with h5py.File(f"{name}.h5") as file:
        return int(file["v"][0])


def test_a_native_reader_needs_inputs(calls, caplog):
    def run(**options):
        return dh.cache(db.from_sequence(["a"]).map(read_hdf5).sum(), **options).compute()

    for value in (1, 2):
        with h5py.File("a.h5", "w") as file:
            file["v"] = [value]
        calls.clear()
        assert ([run(), run()], calls["read"]) == ([value] * 2, 2)
        assert ([run(inputs="*.h5"), run(inputs="*.h5")], calls["read"]) == ([value] * 2, 3)
    assert caplog.text.count("read_hdf5 reaches h5py") == 1


def write_hdf5(value):
    with h5py.File("a.h5", "w") as file:
        file["v"] = [value]


@pytest.mark.parametrize("is_step", [False, True])
def test_only_a_steps_empty_inputs_stand_for_its_arguments(is_step, calls):
    def read(path):
        return read_hdf5(path[:-3])

    paths = db.from_sequence(["a"]).map("{}.{}".format, "h5")
    values = paths.map(dh.step(read, inputs=[]) if is_step else read)
    for value in (1, 2):
        write_hdf5(value)
        assert [dh.cache(values, inputs=[]).compute() for _ in range(2)] == [[value]] * 2
    assert calls["read"] == (2 if is_step else 4)


def test_a_misspelt_input_leaves_no_stale_result(caplog):
    for value in (1, 2):
        write_hdf5(value)
        assert dh.cache(dask.delayed(read_hdf5)("a"), inputs="*.hdf5").compute() == value
    assert "*.hdf5" in caplog.text


def test_correcting_inputs_leaves_no_stale_result_upstream():
    Path("wrong.h5").touch()
    inner = dh.cache(db.from_sequence(["a"]).map(read_hdf5))
    for value, inputs in enumerate(["wrong.h5", "a.h5"]):
        write_hdf5(value)
        assert dh.cache(inner.sum(), inputs=inputs).compute() == value


@pytest.mark.parametrize(
    "total",
    [lambda: int(xr.open_zarr("a.zarr").t.sum()), lambda: int(da.from_zarr("a.zarr", "t").sum())],
)
def test_what_a_function_computes_on_the_cluster_is_not_stored(total, client):
    days("2000-01-01", 1).to_zarr("a.zarr")
    assert dh.cache(dask.delayed(total)()).compute() == 6
    zarr.open_array("a.zarr/t")[:] = 1
    assert dh.cache(dask.delayed(total)()).compute() == 4


def test_a_declared_database_counts_with_its_log():
    def count():
        with closing(sqlite3.connect("a")) as database:
            return database.execute("select count(*) from t").fetchone()[0]

    with closing(sqlite3.connect("a", isolation_level=None)) as writer:
        writer.executescript("pragma journal_mode=wal; create table t (n)")
        for rows in range(3):
            assert dh.cache(dask.delayed(count)(), inputs="a").compute() == rows
            writer.execute("insert into t values (1)")


def test_a_collection_that_is_kept_does_not_go_stale():
    cached = dh.cache(db.from_sequence(["a", "b"]).map(lambda name: Path(name).read_text()).max())
    for text in ("x", "y"):
        Path("a").write_text(text), Path("b").write_text("b")
        assert [cached.compute(), cached.compute()] == [text, text]


@pytest.mark.parametrize("options", [{"random": True}, {"cache": False}])
def test_nothing_is_stored_behind_a_step_that_forbids_it(options, calls, caplog):
    cached = dh.cache(db.range(1, npartitions=1).map(dh.step(double, **options)).map(abs))
    assert ([cached.compute(), cached.compute()], calls["double"]) == ([[0], [0]], 2)
    assert "call dh.cache on what comes before it" in caplog.text


@pytest.mark.parametrize("options", [{"random": True}, {"cache": False}])
def test_nor_behind_a_function_that_calls_such_a_step(options, calls):
    def run(inner):
        return dh.cache(dask.delayed(lambda: inner(1))()).compute()

    run(dh.step(double))
    assert ([run(dh.step(double, **options)) for _ in range(2)], calls["double"]) == ([2, 2], 3)


def test_the_setting_switches_off_a_step_on_a_lazy_collection(calls):
    with dask.config.set({"hybrid.optimizer.cache": False}):
        for _ in range(2):
            dh.step(lambda data: data.sum(), cache=True)(array()).compute()
    assert calls["double"] == 6


def test_a_step_that_is_called_on_a_lazy_collection_caches_its_results(calls, caplog):
    both = dh.step(lambda data: (data.mean("time"), data.max()), cache=True)
    for _ in range(2):
        calls.clear()
        mean, most = both(doubled(days("2000-01-01", 20).t))
        assert (mean.compute()[0], most.compute()) == (36 * 2 + 4, 158)
    assert not calls
    assert dh.step(lambda data: data.compute(), cache=True)(dask.delayed(abs)(-1)) == 1
    assert "computes its lazy argument itself" in caplog.text


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        (np.ones(2), {}, "ndarray is not one"),
        (xr.DataArray([1]), {}, "before compute"),
        (dask.delayed(abs)(1), {"name": 3}, "name="),
        (dask.delayed(abs)(1), {"inputs": 3}, "inputs="),
    ],
)
def test_bad_arguments_say_what_is_wanted(value, options, words):
    with pytest.raises(TypeError, match=words):
        dh.cache(value, **options)


def test_explain_and_the_log_say_what_hit_and_why_the_rest_missed(caplog):
    def program(edited=False):
        def load(name):
            return Path(name).read_text()

        if edited:

            def load(name):
                return Path(name).read_text().upper()

        return dh.cache(db.from_sequence(["a", "b"], npartitions=2).map(load), name="texts")

    Path("a").write_text("a"), Path("b").write_text("b")
    assert "2 missed, as nothing is stored under this name" in str(dh.explain(program()))
    program().compute()
    assert dh.explain(program()).hits == ("texts: 2 of 2 chunks hit",)
    assert "load changed" in dh.explain(program(edited=True)).hits[0]
    Path("b").write_text("new")
    with caplog.at_level(logging.INFO, "dask_hybrid.optimizer.resultcache.cache"):
        assert program().compute() == ["a", "new"]
    assert f"texts: 1 of 2 chunks hit; 1 missed, as {Path('b').absolute()} changed" in caplog.text


@pytest.mark.parametrize(
    ("reduce", "said"), [(abs, "3 of 4 chunks hit"), (np.sum, "0 of 1 chunk hit")]
)
def test_explain_names_the_zarr_array_that_was_appended_to(reduce, said):
    def program():
        return dh.cache(reduce(doubled(xr.open_zarr("a.zarr").t)))

    days("2000-01-01", 30).to_zarr("a.zarr")
    program().compute()
    days("2000-01-31", 10).to_zarr("a.zarr", append_dim="time")
    assert dh.explain(program()).hits == (
        f"t: {said}; 1 missed, as the shape of the zarr array t changed",
    )


@pytest.mark.parametrize(
    ("finish", "said"), [(lambda bag: bag, "1 of 2 chunks"), (db.Bag.sum, "0 of 1 chunk")]
)
def test_explain_says_why_a_result_was_not_stored_until_it_is(finish, said):
    def load(name):
        if Path("mode").read_text() == name:
            Path("hush.txt").write_text("left")
        return 1

    cached = dh.cache(finish(db.from_sequence("ab", npartitions=2).map(load)), name="x")
    Path("mode").write_text("b")
    cached.compute()
    assert dh.explain(cached).hits == (
        f"x: {said} hit; 1 missed, as the last run stored nothing: the code of load writes a file,"
        " which a hit would not do; return the data instead",
    )
    Path("mode").write_text("neither")
    cached.compute()
    assert "missed" not in dh.explain(cached).hits[0]


def test_a_run_that_stores_nothing_leaves_the_stored_result(monkeypatch, calls):
    def load():
        if os.environ.get("DUMP"):
            Path("dump.txt").write_text("left")
        return called("load")

    cached = dh.cache(dask.delayed(load)())
    for dump in ("", "yes", ""):
        monkeypatch.setenv("DUMP", dump)
        cached.compute()
        Path("dump.txt").unlink(missing_ok=True)
    assert calls["load"] == 2


def test_it_does_not_wait_for_the_planning_or_the_profiler_to_be_imported():
    code = "import sys, dask_hybrid as dh; dh.cache; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.rpartition(".")[2] for name in modules if name.startswith("dask_hybrid.optimizer")}
    assert "persisting" in ours and ours.isdisjoint({"driver", "planning", "profiler"})


def command(*arguments):
    result = CliRunner().invoke(main, ["cache", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def test_results_are_listed_and_cleared_by_name_and_downloads_stay():
    Path("download").write_text("kept")
    command("fetch", str(Path("download").absolute()))
    for name in ("first", "second", "third"):
        dh.cache(array(), name=name).compute()
    assert [line.split()[:2] for line in command("results").splitlines()[1:]] == [
        [name, "3"] for name in ("third", "second", "first")
    ]
    command("clear", "second")
    assert [dh.explain(dh.cache(array(), name=n)).entries[1] for n in ("first", "second")] == [3, 0]
    assert "No result is named" in CliRunner().invoke(main, ["cache", "clear", "second"]).output
    command("clear", "--results")
    assert command("results") == "No results.\n"
    assert "1 whole" in command("stats")
