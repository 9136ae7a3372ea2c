import itertools
from functools import partial
from itertools import islice

import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_hybrid as dh
from dask_hybrid.stream import producer
from tests.stream.pipelines import collection, epoch, flat, lazy_bag, saved

WEB, BOOKS = db.range(300, 5), da.arange(1000, 1040, chunks=8)


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_batch_has_the_weights_until_a_source_runs_out(shuffle):
    loader = dh.stream(dh.mix([WEB, BOOKS], weights=[3, 1]), 8, shuffle=shuffle, drop_last=True)
    batches = list(loader)
    assert [int((batch >= 1000).sum()) for batch in batches] == [2] * len(loader) == [2] * 20
    assert len(set(np.concatenate(batches))) == 160


def test_in_a_counted_epoch_a_source_that_runs_out_starts_over():
    drawn = flat(dh.stream(dh.mix([WEB, lazy_bag([[1000, 1001], [1002]])]), 4, batches_per_epoch=6))
    assert (drawn[::2], drawn[1::2]) == (list(range(12)), [1000, 1001, 1002] * 4)


@pytest.mark.parametrize("empty", [[], BOOKS[BOOKS < 0], WEB.filter(lambda number: False)])
def test_an_empty_source_is_named(empty):
    with pytest.raises(ValueError, match=r"Source 1 of the mixture.* is empty"):
        list(dh.stream(dh.mix([WEB, empty]), 4))


def test_a_state_that_has_lost_one_sources_place_is_refused():
    loader = dh.stream(dh.mix([WEB, BOOKS]), 4)
    next(iter(loader))
    (state := saved(loader))["sources"][0]["layout"] = None
    with pytest.raises(ValueError, match="damaged: it lacks a layout"):
        loader.load_state_dict(state)


def test_one_source_twice_gets_two_orders_and_its_own_draws():
    source = collection("bag", [20])
    (batch,) = epoch(dh.stream(dh.mix([source, source]), 40, shuffle=True))
    assert [number for number, _ in batch[::2]] != [number for number, _ in batch[1::2]]
    assert len({draw for _, draw in batch}) == 40


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["bag", "lazy"]), st.lists(st.floats(0.1, 3), min_size=3, max_size=3), st.data()
)
def test_a_mixture_resumes_with_the_very_same_batches_on_any_rank(kind, weights, data):
    mixture = dh.mix(
        [collection(kind, [9, 4, 7]), collection("bag", [30]), collection("cacheable", [5] * 5)],
        weights,
    )
    count = data.draw(st.none() | st.integers(1, 15))
    world_size = data.draw(st.integers(1, 2)) if count or kind == "bag" else 1
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "drop_last")}
    make = partial(dh.stream, mixture, 3, world_size=world_size, batches_per_epoch=count, **options)
    saving, whole = make(rank=world_size - 1), epoch(make(rank=0))
    states = [saved(saving) for _ in saving]
    assert len(states) == len(whole)
    assert (kind == "lazy" and not count) or len(whole) == len(saving)
    for done in {1, len(whole) // 2 + 1, len(whole)}:
        (resumed := make(rank=0)).load_state_dict(states[done - 1])
        assert epoch(resumed) == whole[done:]


@pytest.mark.parametrize("shuffle", [False, True])
def test_another_ranks_state_knows_that_a_source_has_started_over(shuffle):
    mixture = dh.mix([collection("bag", [5, 4]), collection("bag", [30])], [2, 1])
    make = partial(dh.stream, mixture, 3, world_size=2, batches_per_epoch=9, shuffle=shuffle)
    saving, whole = make(rank=1), epoch(make(rank=0))
    for done, state in enumerate([saved(saving) for _ in saving], 1):
        (resumed := make(rank=0)).load_state_dict(state)
        assert epoch(resumed) == whole[done:]


def test_a_rank_with_fewer_samples_resumes_from_the_last_state_of_one_with_more():
    mixture = dh.mix([range(5), range(100, 120)])
    make = partial(dh.stream, mixture, 3, world_size=3, pad=False)
    saving = make(rank=2)
    (resumed := make(rank=0)).load_state_dict([saved(saving) for _ in saving][-1])
    assert not list(resumed)


def test_other_ranks_go_on_with_the_weights_and_repeat_nothing():
    make = partial(dh.stream, dh.mix([WEB, BOOKS], weights=[3, 1]), shuffle=True, drop_last=True)
    before = [make(8, rank=rank, world_size=2) for rank in range(2)]
    seen = [batch for loader in before for batch in islice(loader, 2)]
    for rank in range(4):
        (loader := make(4, rank=rank, world_size=4)).load_state_dict(saved(before[0]))
        seen += list(loader)
    assert all((batch >= 1000).mean() == 0.25 for batch in seen)
    assert len(set(np.concatenate(seen))) == len(np.concatenate(seen)) == 160


@pytest.fixture
def far_draws(monkeypatch):
    """Many batches are drawn at once, however slow the machine."""
    monkeypatch.setattr(producer, "_DRAWN_SECONDS", 1e6)


@pytest.mark.parametrize("drop_last", [False, True])
def test_many_sources_take_turns_and_resume_after_any_batch(drop_last, far_draws):
    sources = [np.arange(first, 203, 40) for first in range(40)]
    make = partial(dh.stream, dh.mix(sources), 6, drop_last=drop_last, num_workers=0)
    saving = make()
    states = [saved(saving) for _ in saving]
    for done in range(0, len(states) + 1, 3):
        resumed = make()
        if done:
            resumed.load_state_dict(states[done - 1])
        assert flat(resumed) == list(range(6 * done, 198 if drop_last else 203))


def fails_at_50(number):
    return {}[number] if number == 50 else number


def test_a_failure_comes_after_the_batches_before_it(far_draws):
    mixture = dh.mix([db.range(100, 100).map(fails_at_50), np.arange(100)])
    batches = iter(dh.stream(mixture, 2, num_workers=0, optimize=False))
    assert [batch.tolist() for batch in islice(batches, 50)] == [[n, n] for n in range(50)]
    with pytest.raises(KeyError):
        next(batches)


@pytest.mark.parametrize("order", [1, -1])
def test_a_failure_beyond_the_end_of_the_epoch_is_never_seen(order, far_draws):
    mixture = dh.mix([db.range(100, 100).map(fails_at_50), np.arange(49)][::order])
    assert max(flat(dh.stream(mixture, 2, num_workers=0, optimize=False))) <= 49


def test_a_batch_has_the_types_of_its_own_samples(far_draws):
    words = dh.mix([np.array(["a"] * 40), np.array(["bbb"] * 40)])
    assert [batch.dtype for batch in dh.stream(words, 1, num_workers=0)] == ["U1", "U3"] * 40
    numbers = dh.mix([da.arange(40), da.ma.masked_equal(da.arange(40), 7)])
    masked = map(np.ma.isMaskedArray, dh.stream(numbers, 1, num_workers=0))
    assert list(masked) == [False, True] * 40


@pytest.mark.parametrize(("nbytes", "tick"), [(2**18, 1e-6), (1, 1.0)], ids=["large", "slow"])
def test_large_or_slow_samples_are_not_drawn_ahead(nbytes, tick, monkeypatch):
    drawn, slicer = [], producer._slicer

    def counting(parts, places):
        drawn.append(sum(map(len, places)))
        return slicer(parts, places)

    monkeypatch.setattr(producer, "_slicer", counting)
    monkeypatch.setattr(producer, "perf_counter", itertools.count(step=tick).__next__)
    mixture = dh.mix([da.ones((20, size), dtype="u1", chunks=(1, -1)) for size in (nbytes, 1)])
    list(dh.stream(mixture, 1, num_workers=0, memory_limit=2**21))
    assert drawn == [1] * 40


def test_the_memory_limit_holds_when_samples_grow_inside_a_draw(far_draws):
    made = []

    def grow(number):
        made.append(100_000 if number >= 20 else 10)
        return np.zeros(made[-1], "u1")

    mixture = dh.mix([lazy_bag([[n] for n in range(60)]).map(grow)] * 4)
    for batch in dh.stream(mixture, 1, num_workers=0, memory_limit="4 MB"):
        made.remove(batch.size)
        assert sum(made) <= 4e6
    assert not made


def test_stats_name_the_steps_of_every_source():
    loader = dh.stream(dh.mix([WEB.map(abs), WEB.map(int), WEB.map(lambda x: 1 / 0)], [1, 1, 0]))
    list(loader)
    assert [name for name in loader.stats()["steps"] if "(" not in name] == ["abs", "int"]


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        (WEB, None, "takes a list"),
        ([], None, "takes a list"),
        ([dh.mix([WEB])], None, "cannot take a mixture"),
        ([WEB, BOOKS], [1], "must be 2 numbers"),
        ([WEB, BOOKS], "31", "must be 2 numbers"),
        ([WEB, BOOKS], [1, -1], "not negative"),
        ([WEB, BOOKS], [0, 0], "not all 0"),
        ([WEB, BOOKS], [1, np.nan], "finite"),
    ],
)
def test_bad_arguments_are_named(sources, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dh.mix(sources, weights)
