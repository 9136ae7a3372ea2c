import random
from functools import reduce

import dask
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import called, expensive, planned, tasks_of

pd = pytest.importorskip("pandas")
dd = pytest.importorskip("dask.dataframe")
pytestmark = pytest.mark.usefixtures("calls", "auto")
TABLE = pd.DataFrame({"a": range(400), "b": np.linspace(0, 1, 400), "c": "text"})


@dh.step(movable=True)
def enrich(frame):
    called("enrich", len(frame) * 2e-4)
    return frame.assign(d=frame.a * 2, rows=len(frame))


@dh.step(movable=True)
def select(frame):
    return frame[frame.a % 10 == 0]


def audit(frame):
    called("audit")
    return frame


def frame():
    return dd.from_pandas(TABLE, npartitions=2)


def test_a_filter_moves_before_a_step_that_adds_columns():
    df = frame().map_partitions(enrich).map_partitions(select)
    (fast,) = dh.optimize(df)
    assert (type(fast), fast.divisions) == (type(df), df.divisions)
    dd.assert_eq(fast, df.assign(rows=20))
    assert dh.optimize(df.rows.max())[0].compute() == 20


@pytest.mark.parametrize(
    "use",
    [
        lambda df, y: y,
        lambda df, y: df.assign(y=y),
        lambda df, y: df[y > 100].b + y,
        lambda df, y: (y - y.mean()).map_partitions(expensive, meta=("a", float)),
        lambda df, y: df.assign(y=y % 3).groupby("y").b.sum(),
        lambda df, y: df.assign(y=-y).set_index("y"),
        lambda df, y: df.merge(y.to_frame("y"), left_on="a", right_on="y"),
        lambda df, y: dd.concat([df.b, y], axis=1),
        lambda df, y: y.sum(),
    ],
)
def test_a_cached_step_gives_dasks_results_wherever_it_is_used(calls, use):
    df = frame()
    result = use(df, df.a.map_partitions(dh.step(expensive, cache=True), meta=("a", int)))
    expected = result.compute()
    dd.assert_eq(dh.optimize(result)[0], expected)
    calls.clear()
    dd.assert_eq(dh.optimize(result)[0], expected)
    assert not calls


def test_frames_that_are_optimized_together_keep_their_own_values():
    column = frame().a
    doubled = column.map_partitions(dh.step(expensive, cache=True), meta=("a", int))
    results = dask.compute(*dh.optimize(doubled, column))
    assert [each.sum() for each in results] == [2 * TABLE.a.sum(), TABLE.a.sum()]


def test_a_step_over_elements_is_cached_too(calls):
    series = dd.from_pandas(TABLE.a[:2], npartitions=1).map(expensive, meta=("a", int))
    dh.optimize(series)[0].compute()
    calls.clear()
    assert (dh.optimize(series)[0].compute().tolist(), calls) == ([0, 2], {})


def test_the_reader_still_reads_only_the_columns_in_use(tmp_path, monkeypatch):
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    frame().to_parquet(tmp_path / "table")
    table = dd.read_parquet(tmp_path / "table")
    (fast,) = dh.optimize(table.a.map_partitions(expensive) + table.b)
    read = ArrowDatasetEngine._arrow_table_to_pandas.__func__
    columns = set()
    monkeypatch.setattr(
        ArrowDatasetEngine,
        "_arrow_table_to_pandas",
        classmethod(
            lambda cls, t, *a, **k: columns.update(t.column_names) or read(cls, t, *a, **k)
        ),
    )
    dd.assert_eq(fast, TABLE.a * 2 + TABLE.b)
    assert "a" in columns and "c" not in columns


@pytest.mark.parametrize("kind", ["csv", "parquet", "json"])
def test_a_rewritten_file_is_seen(calls, tmp_path, kind):
    path = tmp_path / f"table.{kind}"

    def total(value=None):
        if value:
            lines = {"orient": "records", "lines": True} if kind == "json" else {}
            getattr(pd.DataFrame({"a": [value]}), f"to_{kind}")(path, index=False, **lines)
        column = getattr(dd, f"read_{kind}")(path).a
        column = column.map_partitions(expensive, meta=("a", int))
        calls.clear()
        return dh.optimize(column.sum())[0].compute()

    assert total(1) == 2
    assert (total(), calls) == (2, {})
    assert total(4) == 8


@pytest.mark.parametrize(
    "use",
    [
        lambda df: df.map_partitions(enrich).map_partitions(select),
        lambda df: df.assign(y=df.a.map_partitions(expensive)),
        lambda df: df.map_partitions(enrich).map_partitions(select).set_index("b"),
        lambda df: df.set_index("b").map_partitions(enrich).map_partitions(select),
    ],
)
def test_an_undeclared_function_runs_no_more_often_than_under_dask(calls, use):
    counts = []
    for optimize in (lambda x: [x], dh.optimize, dh.optimize):
        # Dask remembers the divisions of a sort, so each round has data of its own.
        source = dd.from_pandas(TABLE.assign(n=len(counts)), npartitions=2)
        result = use(source.map_partitions(audit, meta=source._meta))
        calls.clear()
        (fast,) = optimize(result)
        assert calls["audit"] == 0
        fast.compute()
        counts.append(calls["audit"])
    assert max(counts) == counts[0]


def test_a_frame_with_nothing_to_gain_comes_back_unchanged():
    for df in (frame().a + 1, frame().map_partitions(dh.step(audit, cache=False))):
        assert dh.optimize(df)[0] is df


def draw(frame):
    return frame.assign(b=random.random())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([enrich, select, draw], []),
        ([dh.step(lambda frame: frame, cache=True), draw], [audit]),
        ([dh.hybrid(draw), audit], [audit]),
        ([dh.hybrid(lambda frame: frame), dh.hybrid(draw)], []),
        ([draw], [audit, enrich, select]),
    ],
)
def test_an_undeclared_function_runs_once_for_two_dataframes(before, after):
    shared = reduce(dd.DataFrame.map_partitions, before, frame())
    last = reduce(dd.DataFrame.map_partitions, after, shared).b
    (fast,) = dh.optimize(last)
    assert fast is not last
    one, other = dask.compute(shared.b, fast)
    assert set(one) == set(other)


def test_hybrid_steps_are_fused_apart_from_the_reader():
    one, other = dh.hybrid(lambda s: s + 1), dh.hybrid(lambda s: s * 2)
    series = (frame().a + 1).map_partitions(one).map_partitions(other)
    (fast,) = dh.optimize(series)
    assert len(tasks_of(fast)) == 4
    dd.assert_eq(fast, series)


def test_frames_and_their_steps_work_on_a_cluster(client):
    source = frame().persist()
    offset = dask.delayed(int)(1)
    shifted = source.a.map_partitions(dh.step(lambda s, by: s + by), offset, meta=("a", int))
    df = source.map_partitions(enrich).map_partitions(select)
    assert planned(df)[-2:] == ["select", "enrich"]
    fast, total = dh.optimize(df.shuffle("a"), shifted.sum())
    assert (len(fast.compute()), total.compute()) == (40, TABLE.a.sum() + 400)


@pytest.mark.parametrize("write", [False, True])
def test_xarray_objects_keep_their_labels_and_hit_the_cache(calls, tmp_path, write):
    xr = pytest.importorskip("xarray")
    source = xr.DataArray(np.arange(4.0), {"t": list("abcd")}, name="v").chunk(2)
    doubled = xr.apply_ufunc(expensive, source, dask="parallelized", output_dtypes=[float])
    dataset = xr.Dataset({"v": doubled, "w": source + 1})
    expected = dataset.compute()
    for name in "first", "second":
        if write:
            lazy = dataset.drop_vars("t").to_zarr(
                tmp_path / name, compute=False, consolidated=False
            )
            calls.clear()
            dh.optimize(lazy)[0].compute()
            result = xr.open_zarr(tmp_path / name, consolidated=False).assign_coords(t=source.t)
        else:
            calls.clear()
            result, array = dh.optimize(dataset, doubled)
            xr.testing.assert_identical(array.compute(), expected.v)
        xr.testing.assert_identical(result.compute(), expected)
    assert not calls
