import random

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import get_worker

import dask_hybrid as dh
from tests.optimizer.arrays.watching import compare, run
from tests.optimizer.steps import called, chain, undeclared

VALUES = np.random.default_rng(0).random((60, 60))


def program():
    x = da.from_array(VALUES, 10)
    return (x[1:] * 2 + x[:-1]).sum(0)


def tasks():
    return run(program())[1]


def test_a_block_puts_back_what_was_there_before_it():
    stock = tasks()
    with dh.install():
        rewritten = tasks()
        with dh.install():
            pass
        assert tasks() == rewritten < stock
        dask.config.serialize(dask.config.config)  # as a cluster does for its workers
    assert tasks() == stock


def test_blocks_may_overlap_as_those_of_two_threads_do():
    stock = tasks()
    first, second = dh.install(), dh.install()
    first.__exit__()
    assert tasks() < stock
    second.__exit__()
    assert tasks() == stock


def test_the_users_own_choices_come_first():
    def tasks_with(**settings):
        with dask.config.set(settings):
            return tasks()

    choices = [{"array_optimize": lambda graph, keys: graph}, {"optimization.fuse.active": False}]
    expected = [tasks_with(**each) for each in choices]
    with dh.install():
        assert [tasks_with(**each) for each in choices] == expected


def test_persist_keeps_the_keys_and_chunks(client):
    for scheduler in ("sync", client):
        with dh.install():
            held = program().persist(scheduler=scheduler)
        assert set(held.dask) == set(program().__dask_keys__())
        np.testing.assert_array_equal(held.compute(scheduler=scheduler), program().compute())


def test_xarray_objects_are_rewritten_and_written_to_zarr(tmp_path):
    field = xr.DataArray(da.from_array(VALUES, 10), dims=("y", "x"))
    data = xr.Dataset({"mean": field.rolling(y=3).mean(), "slope": field.diff("x").mean("x")})
    (expected,), before = run(data)
    with dh.install():
        (got,), after = run(data)
        data.chunk(20).to_zarr(tmp_path, consolidated=False)
        xr.testing.assert_identical(xr.open_zarr(tmp_path, consolidated=False).load(), expected)
    xr.testing.assert_identical(got, expected)
    assert after < before / 2


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x @ x.T + 1,
        lambda x: da.linalg.qr(x.rechunk((20, -1))[:, :9])[1],
        lambda x: da.blockwise(lambda c: c.sum(1), "i", x + 1, "ij", concatenate=True, dtype=float),
        lambda x: x.map_blocks(lambda c, k: c * k, dask.delayed(3), dtype=float) + 1,
        lambda x: x.map_blocks(lambda c, k=1: c * k, k=dask.delayed(3), dtype=float) + 1,
        lambda x: da.modf(x * 9)[1].topk(3).argmax(0),
    ],
)
def test_dasks_other_forms_of_task_still_run(make):
    compare(make(da.from_array(VALUES, 25)))


def test_a_p2p_rechunk_still_runs(client):
    x = (da.from_array(VALUES, (10, -1)) * 2 + 1).rechunk((-1, 10), method="p2p")
    with dh.install():
        np.testing.assert_array_equal(x[:, :15].compute(scheduler=client), VALUES[:, :15] * 2 + 1)


def where(chunk):
    return chunk * 0 + get_worker().name


def test_annotations_reach_the_scheduler_as_before(client):
    with dask.annotate(resources={"LICENSE": 1}):
        placed = da.ones(40, chunks=1).map_blocks(where, meta=np.empty(0))
        calls = [chain(n, abs, where) for n in range(20)]
    with dh.install():
        assert set(dask.compute(*calls, scheduler=client)) == {1}
        with dask.config.set({"optimization.fuse.active": False}):
            assert set(placed.compute(scheduler=client)) == {1}


def test_steps_are_neither_measured_nor_moved_nor_cached(calls, hybrid_directory):
    first = dh.step(lambda c: called("first") or c + 1, movable=True, cache=True)
    second = dh.step(lambda c: called("second") or c[:1] * 2, movable=True)
    meta = np.empty(0)
    x = da.ones(8, chunks=4).map_blocks(first, meta=meta).map_blocks(second, meta=meta, chunks=(1,))
    with dh.install():
        assert [x.compute().tolist() for _ in range(2)] == [[4, 4]] * 2
    assert calls == {"first": 4, "second": 4}
    assert not list(hybrid_directory.iterdir())


def test_chains_of_delayed_calls_are_fused(calls):
    shared = chain(0, undeclared, undeclared)
    ends = [chain(shared, *[undeclared] * 5) for _ in range(3)]
    with dh.install():
        assert run(dask.delayed(sum)(ends)) == ((21,), 5)
    assert calls["undeclared"] == 17


def test_a_delayed_call_that_an_array_shares_runs_once():
    draw = dask.delayed(random.random)()
    array = (
        da.concatenate([da.from_delayed(dask.delayed(np.full)(1, draw), (1,), float) for _ in "ab"])
        * 2
    )
    with dh.install():
        negated, doubled = dask.compute(-draw, array, scheduler="sync")
    assert doubled.tolist() == [-2 * negated] * 2


def test_calls_on_a_cluster_share_a_delayed_task_as_before(client):
    draw = dask.delayed(random.random)()
    with dh.install():
        held = client.compute(draw)
        later = client.compute(-draw)
        assert (+draw).compute(scheduler=client) == held.result() == -later.result()


def test_a_retry_does_not_run_an_earlier_call_again(client, calls):
    def flaky(x):
        called("flaky")
        if not hasattr(worker := get_worker(), "has_tried"):
            worker.has_tried = True
            raise OSError
        return x

    with dh.install():
        assert chain(0, undeclared, flaky).compute(scheduler=client, retries=2) == 1
    assert calls["undeclared"] == 1 < calls["flaky"]
