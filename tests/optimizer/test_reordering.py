import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import called, chain, crop, planned, smooth, undeclared

pytestmark = pytest.mark.usefixtures("calls")
DATA = np.arange(1000.0)
MOVED, WRITTEN = DATA[:10] - 9, DATA[:10] - 999
movable = dh.step(movable=True, cache=False)


def bag_of(*functions):
    bag = db.from_sequence([DATA, DATA], npartitions=2)
    for function in functions:
        bag = bag.map(function)
    return bag


def array():
    x = da.from_array(np.tile(DATA, 2), chunks=1000).map_blocks(smooth, meta=DATA)
    return x.map_blocks(crop, chunks=(10,), meta=DATA)


def first(collection, **switches):
    (fast,) = dh.optimize(collection, **switches)
    return np.ravel(fast.compute())[:10]


@pytest.mark.parametrize(
    "make",
    [
        array,
        lambda: bag_of(smooth, crop),
        lambda: chain(DATA, smooth, crop),
        lambda: dask.delayed(np.copy)(array()),  # Dask has fused these already
        lambda: dask.delayed(np.copy)(bag_of(smooth, crop)),
        lambda: array().to_delayed()[1],
    ],
)
def test_a_shrinking_step_goes_first(make):
    np.testing.assert_array_equal(first(make()), MOVED)
    np.testing.assert_array_equal(first(make(), fuse=False), MOVED)
    np.testing.assert_array_equal(first(make(), reorder=False), WRITTEN)


def test_the_setting_switches_reordering_off():
    with dask.config.set({"hybrid.optimizer.reorder": False}):
        np.testing.assert_array_equal(first(array()), WRITTEN)
    with pytest.raises(ValueError, match="reorder is 'maybe'"):
        dh.optimize(array(), reorder="maybe")


def test_a_selective_filter_goes_first(calls):
    @movable
    def slow(n):
        called("slow", 0.001)
        return n

    rare = movable(lambda n: n % 10 == 0)
    (fast,) = dh.optimize(db.range(100, npartitions=2).map(slow).filter(rare))
    calls.clear()
    assert fast.compute() == list(range(0, 100, 10))
    assert calls["slow"] == 10


def test_a_filter_that_keeps_none_of_the_sample_still_goes_first():
    slow = movable(lambda n: called("slow", 0.001) or n)
    bag = db.range(20, npartitions=1).map(slow).remove(movable(bool)).map(slow)
    bag = bag.filter(dh.step(bool, movable=True, cache=False)).map(movable(abs))
    assert planned(bag)[1] == "bool"
    assert dh.optimize(bag)[0].compute() == []


def test_a_bag_of_many_partitions_is_sampled_in_a_few_and_rewritten_whole(calls):
    many = db.from_sequence([DATA] * 40, npartitions=40)
    idle = many.map(movable(np.negative)).map(movable(np.negative))
    assert dh.optimize(idle)[0] is idle
    (fast,) = dh.optimize(many.map(smooth).map(crop).map(min))
    assert calls["smooth"] <= 10
    assert fast.compute() == [-9] * 40


def test_steps_move_with_their_arguments():
    take = movable(lambda x, count, *, start: x[start : start + count])
    np.testing.assert_array_equal(first(bag_of(smooth).map(take, 10, start=5)), MOVED)


@pytest.mark.parametrize("barrier", [dh.step(np.copy, cache=False), undeclared, np.copy])
def test_nothing_moves_past_a_step_that_is_not_movable(barrier):
    np.testing.assert_array_equal(first(bag_of(smooth, barrier, crop)), barrier(WRITTEN))


def test_nothing_moves_past_a_result_that_is_requested_or_shared():
    middle = chain(DATA, smooth)
    end = chain(middle, crop)
    for other in (middle, middle.sum()):
        np.testing.assert_array_equal(dask.compute(*dh.optimize(end, other))[0], WRITTEN)


def test_each_branch_of_a_shared_input_is_reordered():
    source = chain(DATA, dh.step(np.copy, cache=False))
    ends = chain(source, smooth, crop), chain(source, movable(np.negative), smooth, crop)
    one, other = dask.compute(*dh.optimize(*ends))
    np.testing.assert_array_equal(one, MOVED)
    np.testing.assert_array_equal(other, -DATA[:10])


def test_all_chunks_get_one_order_whatever_feeds_them():
    x = da.concatenate([da.arange(1000.0), da.from_array(DATA) * 1]).map_blocks(smooth, meta=DATA)
    (fast,) = dh.optimize(x.map_blocks(crop, chunks=(10,), meta=DATA))
    np.testing.assert_array_equal(fast.compute(), np.tile(MOVED, 2))


@pytest.mark.parametrize("target", [smooth, "smooth", smooth.__wrapped__, [abs, smooth]])
def test_after_is_respected(target):
    bag = bag_of(smooth, dh.step(crop, movable=True, after=target))
    np.testing.assert_array_equal(first(bag), WRITTEN)
    assert "crop stays: it must come after smooth" in str(dh.explain(bag))


@pytest.mark.parametrize("between", [(), (undeclared,)])
def test_an_after_that_the_written_order_breaks_names_both_steps(between):
    early = dh.step(crop, movable=True, after=smooth)
    with pytest.raises(ValueError, match="crop is declared with after=smooth, but is written"):
        dh.optimize(bag_of(early, *between, smooth))


def test_a_cycle_in_after_names_its_steps():
    a, b = dh.step(np.sin, after=np.tan), dh.step(np.cos, after=np.sin)
    with pytest.raises(ValueError, match="cycle: sin after tan after cos after sin"):
        dh.optimize(chain(1, a, b, dh.step(np.tan, after=b)))


def test_a_step_may_be_used_again_after_one_that_follows_it():
    flip = dh.step(np.flip, after=crop)
    np.testing.assert_array_equal(first(bag_of(crop, flip, crop)), DATA[9::-1])


def slowly(function):
    return movable(lambda x: called("slow", x.size * 2e-5) or function(x))


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: x + x[500], "raised IndexError"),
        (lambda x: np.sqrt(np.full_like(x, x.size - 500)), "brings in NaN"),
        (lambda x: np.ones_like(x) / (x.size - 10), "brings in infinity"),
        (lambda x: x[::2], r"shape from (10,) to (5,)"),
        (lambda x: x.astype("f4" if x.size < 500 else "f8"), "dtype from float64 to float32"),
        (lambda x: list(x) if x.size < 500 else x, "type from ndarray to"),
    ],
)
def test_an_order_that_fails_its_trial_falls_back(function, fault):
    bag = bag_of(slowly(function), crop)
    np.testing.assert_array_equal(first(bag), function(DATA)[:10])
    assert fault in str(dh.explain(bag))


def test_a_failed_trial_holds_back_only_its_own_run_of_steps():
    grow = dh.step(lambda x: np.resize(x, 1000), cache=False)
    bag = bag_of(slowly(lambda x: x + x[500]), crop, grow, smooth, crop)
    assert planned(bag)[1:] == ["<lambda>", "crop", "<lambda>", "crop", "smooth"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: array().map_blocks(np.copy),
        lambda: bag_of(smooth, crop, np.copy),
        lambda: chain(DATA, smooth, crop, np.copy),
    ],
)
def test_an_original_keeps_its_values_beside_a_reordered_chain_that_was_fused(make):
    original = make()
    (fast,) = dh.optimize(original)
    written, moved = dask.compute(original, fast)
    np.testing.assert_array_equal(np.ravel(written)[:10], WRITTEN)
    np.testing.assert_array_equal(np.ravel(moved)[:10], MOVED)


@pytest.mark.parametrize("make", [array, lambda: bag_of(smooth, crop)])
def test_a_persisted_original_does_not_supply_its_values(client, make):
    original = make().persist()
    np.testing.assert_array_equal(first(make()), MOVED)
    np.testing.assert_array_equal(np.ravel(original.compute())[:10], WRITTEN)


def test_steps_before_a_p2p_rechunk_stay(client):
    x = array().rechunk(5, method="p2p").map_blocks(dh.step(np.copy, cache=True))
    np.testing.assert_array_equal(first(x), WRITTEN)
    assert "feeds a P2P" in str(dh.explain(x))
