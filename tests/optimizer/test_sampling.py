import json
import threading
from functools import partial

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from dask.utils import M
from distributed import get_worker

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import unhashed
from tests.optimizer.steps import called, chain, crop, expensive, planned, smooth, undeclared

pytestmark = pytest.mark.usefixtures("calls", "auto")
DATA = np.arange(1000.0)


def test_a_profile_holds_time_size_and_selectivity_for_a_whole_partition():
    widen = dh.step(lambda n: called("widen", 0.001) or np.full(100, n))
    bag = db.range(32, npartitions=1).map(widen).filter(dh.step(lambda x: x[0] % 4 == 0))
    *_, first, second = dh.explain(bag).chains[0].before
    assert (first.seconds, first.size) == (pytest.approx(0.032), 32 * 800)
    assert (second.selectivity, second.size) == (0.25, 8 * 800)


def test_no_step_starts_after_the_budget(calls):
    slow = dh.step(lambda x: called("slow", 20) or x, movable=True)
    assert "the profile budget ran out" in str(dh.explain(chain(1, *[slow] * 5)))
    assert calls["slow"] == 2


def test_a_second_plan_runs_nothing(calls):
    bag = db.from_sequence([DATA] * 40, npartitions=4).map(smooth).map(crop)
    dh.optimize(bag)
    assert 0 < calls["smooth"] <= 10
    calls.clear()
    assert planned(bag)[1:] == ["crop", "smooth"]
    assert not calls


def test_a_rebuilt_graph_finds_its_profiles_though_its_keys_are_new(calls):
    def build():
        return dask.delayed(list)([chain(DATA + n, smooth, crop) for n in range(8)])

    dh.optimize(build())
    calls.clear()
    for _ in range(5):
        dh.optimize(build())
    assert not calls


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"version": 3}', '{"version": 2}', '{"version": 99}']
)
def test_a_damaged_profile_is_measured_again(hybrid_directory, damage):
    value = chain(DATA, dh.step(np.copy, cache=False), smooth, crop)
    dh.optimize(value)
    for file in (hybrid_directory / "profiles").iterdir():
        assert json.loads(file.read_text())["version"] == 3
        file.write_text(damage)
    assert planned(value)[1:] == ["crop", "smooth"]


def test_an_unwritable_directory_costs_only_the_keeping(tmp_path):
    (tmp_path / "file").touch()
    with dask.config.set({"hybrid.directory": tmp_path / "file"}):
        (fast,) = dh.optimize(db.from_sequence([DATA]).map(expensive).map(smooth).map(crop))
        assert fast.compute()[0][-1] == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(DATA, undeclared, expensive, smooth, crop),
        lambda: chain(DATA, expensive, undeclared, smooth, crop, undeclared)[:1],
        lambda: db.from_sequence([DATA] * 3).map(undeclared).map(smooth).map(crop),
        lambda: (
            db.from_sequence([DATA] * 3).map_partitions(lambda p: map(undeclared, p)).map(expensive)
        ),
        lambda: db.from_sequence([DATA] * 3).map(lambda x: expensive(undeclared(x))),
        lambda: db.from_sequence([1, 2, 3]).filter(undeclared).map(expensive),
        lambda: (
            db.from_sequence([1, 2, 3]).groupby(undeclared, shuffle="tasks").pluck(0).map(expensive)
        ),
        lambda: (
            da.ones(4, chunks=2)
            .map_overlap(undeclared, 1, meta=DATA)
            .map_blocks(expensive, meta=DATA)
        ),
        lambda: (
            da.ones(4, chunks=2)
            .map_blocks(np.vectorize(undeclared, [float]), meta=DATA)
            .map_blocks(expensive, meta=DATA)
        ),
        lambda: chain(dask.delayed(undeclared)(dask.delayed(expensive)(1)) + 1, expensive),
    ],
)
def test_an_undeclared_function_runs_exactly_as_often_as_without_the_optimizer(calls, make):
    collection = make()
    calls.clear()
    collection.compute()
    expected = calls["undeclared"]
    for _ in range(2):
        calls.clear()
        dh.explain(collection)
        (fast,) = dh.optimize(collection)
        assert calls["undeclared"] == 0
        fast.compute()
        assert calls["undeclared"] == expected > 0


def test_a_method_called_on_a_delayed_object_is_undeclared():
    rows = [1, 2, 3]
    (fast,) = dh.optimize(chain(dask.delayed(rows, traverse=False).pop(), expensive))
    assert rows == [1, 2, 3]
    assert fast.compute() == 6


def test_a_method_with_side_effects_is_not_run_for_a_sample(tmp_path):
    (tmp_path / "a").touch()
    for method in (M.unlink, partial(M.rename, target=tmp_path / "b")):
        dh.explain(db.from_sequence([tmp_path / "a"]).map(method).map(dh.step(repr)))
        assert (tmp_path / "a").exists()


def test_dasks_writers_are_not_run_for_a_sample():
    target = np.zeros(4)
    stored = da.store(da.ones(4, chunks=2), target, compute=False, return_stored=True, lock=False)
    assert "store" in str(dh.explain(stored.map_blocks(expensive, meta=DATA)))
    assert not target.any()


def test_steps_behind_an_undeclared_function_are_planned_from_the_first_real_run():
    bag = db.from_sequence([DATA] * 2).map(undeclared).map(smooth).map(crop)
    assert "the first real run measures it" in str(dh.explain(bag))
    assert dh.optimize(bag)[0].compute()[0][0] == -999
    assert dh.optimize(bag)[0].compute()[0][0] == -9
    assert all(row.seconds is not None for row in dh.explain(bag).chains[0].before[1:])


def test_workers_send_what_they_measure_to_the_client(client, monkeypatch):
    # As on a cluster with no shared disk.
    monkeypatch.setattr("pathlib.Path.is_dir", lambda path: path.name == "profiles")
    bag = db.from_sequence([DATA] * 2).map(undeclared).map(smooth).map(crop)
    dh.optimize(bag)[0].compute()
    client.submit(int, pure=False).result()  # messages arrive in order
    assert planned(bag)[2:] == ["crop", "smooth"]


def test_the_sample_is_taken_on_the_cluster_where_the_step_may_run(client, calls):
    where = dh.step(lambda x: called(f"on {get_worker().name}") or x)
    with dask.annotate(resources={"LICENSE": 1}):
        value = chain(1, where)
    dh.explain(value)
    assert list(calls) == ["on 1"]


def test_persisted_data_can_be_sampled(client):
    bag = db.from_sequence([DATA] * 2).persist().map(smooth).map(crop)
    (fast,) = dh.optimize(bag)
    del bag
    assert fast.compute()[0][0] == -9


def test_a_step_that_changes_its_argument_does_not_change_the_graphs_data():
    @dh.step(cache=False)
    def bump(x):
        x += 1
        return x

    for collection in (
        db.from_sequence([np.zeros(1)]).map(bump),
        da.from_array(np.zeros(2), chunks=1).map_blocks(bump, meta=DATA),
        chain(np.zeros(1), bump),
        dask.delayed(np.concatenate)([chain(np.zeros(1), bump)] * 2).sum() / 2,
    ):
        dh.explain(collection)
        assert np.ravel(collection.compute())[0] == 1


def test_an_iterator_in_the_graph_is_not_used_up():
    total = chain((n for n in range(4)), dh.step(sum), expensive)
    assert dh.optimize(total)[0].compute() == 12


def test_a_step_that_fails_on_the_sample_fails_in_the_run_and_not_in_the_plan():
    broken = chain(0, dh.step(lambda x: 1 / x), expensive)
    assert "failed on the sample with ZeroDivisionError" in str(dh.explain(broken))
    (fast,) = dh.optimize(broken)
    with pytest.raises(ZeroDivisionError):
        fast.compute()


def test_planning_does_not_wait_for_a_step_that_outruns_the_budget():
    release = threading.Event()
    outside = unhashed(wait=release.wait)
    with dask.config.set({"hybrid.optimizer.profile-budget": "100ms"}):
        (row,) = dh.explain(chain(1, dh.step(lambda _: outside.wait(60)))).chains[0].after
    release.set()
    for thread in threading.enumerate():  # Its recording must not reach into the next test.
        if thread.name == "dask-hybrid-profile":
            thread.join(30)
    assert row.at_least


def test_a_budget_of_zero_measures_nothing(calls):
    with dask.config.set({"hybrid.optimizer.profile-budget": "0s"}):
        dh.optimize(chain(1, expensive))[0].compute()
    assert calls == {"expensive": 1}
