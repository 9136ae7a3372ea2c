import logging
import threading
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.array.core import slices_from_chunks
from distributed import futures_of, wait
from scipy import ndimage, special

import dask_hybrid as dh
from tests.optimizer.arrays.watching import compare, peak_bytes, run
from tests.optimizer.steps import called

VALUES = np.random.default_rng(0).random((240, 240))


def image(chunks=30):
    return da.from_array(VALUES, chunks, name=False)


def shifted(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:]


def anomalies():
    days = {"time": pd.date_range("2001-01-01", periods=240)}
    months = xr.DataArray(image(), days, ("time", "x")).groupby("time.month")
    return (months - months.mean()).sum("x").data


@pytest.mark.parametrize(
    "make",
    [
        lambda: shifted(image()).sum(),
        lambda: image().map_overlap(ndimage.uniform_filter, 2, boundary="reflect").max(),
        lambda: image().rechunk((240, 7)).cumsum(1),
        anomalies,
    ],
    ids=["slices", "overlap", "rechunk", "groupby"],
)
def test_tiny_tasks_are_merged(make):
    before, after = compare(make())
    assert after < before / 4


def test_slow_tasks_on_small_chunks_all_run_at_once():
    together = threading.Barrier(16, timeout=60)

    def slow(chunk):
        together.wait()
        return chunk

    x = image(60)
    result = (x + 1).map_overlap(slow, 1, meta=x._meta)[1:].sum()
    with dh.install():
        assert result.compute(scheduler="threads", num_workers=16) == pytest.approx(
            (VALUES + 1)[1:].sum()
        )


def test_merged_tasks_do_not_pile_up_chunks():
    x = da.ones((160 * 128, 512), chunks=(128, 512))  # 84 MB
    total = (x[1:] - x[:-1]).sum()
    with dh.install():
        assert peak_bytes(total) < 2**25


@pytest.mark.parametrize(
    "make",
    [
        lambda x: abs(x - x.mean(1, keepdims=True)),
        lambda x: x.map_overlap(np.negative, {0: 1}, boundary="none", meta=x._meta),
        lambda x: x.cumsum(1),
    ],
    ids=["rows", "overlap", "scan"],
)
def test_large_chunks_do_not_wait_for_merged_tasks_of_other_chunks(make):
    x = da.ones((48, 2**20), chunks=(1, 2**19)).map_blocks(np.copy)  # 400 MB
    result = make(x).max()
    before = peak_bytes(result, warm=False)
    with dh.install():
        assert peak_bytes(result, warm=False) < before + 2**26


def test_slow_special_functions_keep_a_task_for_each_chunk():
    x = da.linspace(0.1, 0.9, 64, chunks=2)
    assert compare(special.nctdtrit(5, 1, x).sum())[1] > 32
    assert compare(x.map_blocks(partial(special.nctdtrit, 5, 1)).sum())[1] > 32


def test_a_persisted_result_is_not_computed_again(client):
    def draw(chunk):
        return chunk + np.random.random()

    mean = da.ones((40, 40), chunks=10).map_blocks(draw, meta=np.empty((0, 0))).mean(0)
    with dh.install():
        wait(held := client.persist(mean))
        again = (mean * 1)[2:5].compute(scheduler=client)
    np.testing.assert_array_equal(again, held.compute(scheduler=client)[2:5])


def test_a_chunk_that_is_computed_alone_pays_for_no_other(calls):
    x = image().map_blocks(lambda chunk: called("read") or chunk, meta=np.empty((0, 0)))
    y = shifted(x)
    del x
    run(y.blocks[0, 0])
    alone = calls.pop("read")
    (fast,) = dh.optimize(y)
    assert fast is not y
    run(fast.blocks[0, 0])
    assert calls.pop("read") == alone
    with dh.install():
        run(y.to_delayed()[0, 0])
    assert calls.pop("read") == alone


def test_one_chunks_failure_reaches_only_those_that_need_it(client):
    def fragile(chunk, block_id=None):
        if block_id == (0, 0):
            raise OSError("bad chunk")
        return chunk

    y = shifted(image(80).map_blocks(fragile, meta=np.empty((0, 0))))
    bad = np.zeros(VALUES.shape, bool)
    bad[:80, :80] = True
    blocks = zip(np.ndindex(y.numblocks), slices_from_chunks(y.chunks), strict=True)
    expected = {block for block, index in blocks if shifted(bad)[index].any()}
    with dh.install():
        wait(futures := futures_of(client.persist(y)))
    assert {future.key[1:] for future in futures if future.status == "error"} == expected
    assert 0 < len(expected) < 10


def test_persisted_chunks_stay_on_their_workers(client):
    client.sync(client.cluster.scheduler.extensions["stealing"].stop)  # It copies chunks too.
    x = client.persist(da.random.default_rng(0).random((640, 64), chunks=(10, 64)))
    wait(x)
    with dh.install():
        (total,) = dask.compute((x * 2 + 1).sum(), scheduler=client)
    assert {len(workers) for workers in client.who_has(futures_of(x)).values()} == {1}
    assert total == (x * 2 + 1).sum().compute(scheduler=client)


def test_graphs_that_overlap_do_not_disturb_the_scheduler(client, caplog):
    wait(x := client.persist(image(80)))
    y = shifted(x)
    expected = shifted(VALUES)
    with dh.install(), caplog.at_level(logging.WARNING, "distributed.scheduler"):
        logging.getLogger("distributed.scheduler").addHandler(caplog.handler)
        try:
            held = client.persist([y * 2, y.sum(0)])  # Alone, each is merged in another way.
            held += [client.persist(each) for each in (y * 2, y.sum(0), y[5:].T)]
            results = dask.compute(*held, scheduler=client)
        finally:
            logging.getLogger("distributed.scheduler").removeHandler(caplog.handler)
    np.testing.assert_array_equal(results[2], expected * 2)
    np.testing.assert_array_equal(results[4], expected[5:].T)
    assert "run_spec" not in caplog.text
