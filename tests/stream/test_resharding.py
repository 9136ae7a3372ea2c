from functools import partial

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_hybrid as dh
from tests.stream.pipelines import collection, epoch, numbers, saved

SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=24)
KNOWN = st.sampled_from(["bag", "cacheable", "array", "frame"])
MEMORY = st.sampled_from([1, 1500, "1 GB"])
quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def ranks(source, world_size, batch_size, state=None, **options):
    make = partial(dh.stream, source, batch_size, world_size=world_size, **options)
    loaders = [make(rank=rank) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def train(loaders, count=None):
    """The samples of each rank's next `count` batches."""
    return [numbers(epoch(loader, count)) for loader in loaders]


@quick
@given(KNOWN, SIZES, st.booleans(), MEMORY, st.data())
def test_each_sample_comes_once_however_often_ranks_and_batches_change(
    kind, sizes, shuffle, memory_limit, data
):
    source, state, seen = collection(kind, sizes), None, []
    options = {"shuffle": shuffle, "memory_limit": memory_limit, "pad": False}
    for count in [*data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)), None]:
        world_size, batch_size = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 5))
        loaders = ranks(source, world_size, batch_size, state, **options)
        seen += [number for own in train(loaders, count) for number in own]
        if not (running := [loader for loader in loaders if loader.epoch == 0]):
            break
        # A rank without padding may have ended early, and its state is then the next epoch's.
        state = saved(data.draw(st.sampled_from(running)))
    assert sorted(seen) == list(range(sum(sizes)))


@pytest.mark.slow
@quick
@given(st.sampled_from(["bag", "cacheable", "array", "lazy", "filtered"]), SIZES, MEMORY, st.data())
def test_one_ranks_state_gives_every_rank_the_very_same_batches(kind, sizes, memory_limit, data):
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "drop_last")}
    counts = st.integers(1, 20)
    options["batches_per_epoch"] = data.draw(
        counts if kind in ("lazy", "filtered") else st.none() | counts
    )
    make = partial(
        ranks, collection(kind, [6, 6, 6, *sizes]), 3, 2, memory_limit=memory_limit, **options
    )
    whole, stopped = list(map(epoch, make())), make()[data.draw(st.integers(0, 2))]
    count = data.draw(st.integers(1, len(stopped)))
    epoch(stopped, count)
    assert list(map(epoch, make(saved(stopped)))) == [batches[count:] for batches in whole]


@pytest.mark.parametrize(
    ("size", "drop_last", "shares", "distinct"),
    [(4, False, [25, 26, 26], 101), (5, False, [26, 26, 26], 101), (4, True, [24, 24, 24], 96)],
)
def test_new_ranks_get_as_many_batches_and_repeat_only_for_that(size, drop_last, shares, distinct):
    source = collection("array", [10] * 10 + [1])
    options = {"shuffle": True, "drop_last": drop_last}
    before = ranks(source, 4, 3, **options)
    seen = train(before, 2)
    after = train(ranks(source, 3, size, saved(before[3]), **options))
    assert list(map(len, after)) == shares
    assert len({number for own in seen + after for number in own}) == distinct


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(("first", "then", "shares"), [(2, 3, [4, 4]), (3, 4, [2, 3])])
def test_another_batch_size_decides_anew_whether_a_rank_repeats(first, then, shares, ordered):
    source = collection("array", [4, 4, 3])
    after = ranks(source, 2, then, ordered=ordered)
    for old, new in zip(ranks(source, 2, first, ordered=ordered), after, strict=True):
        epoch(old, 1)
        new.load_state_dict(saved(old))
    assert list(map(len, train(after))) == shares


def test_ranks_agree_on_the_groups_although_their_samples_differ_in_size():
    sized = dh.step(lambda number: (number, np.zeros(1 + number**2, "u1")))
    source = collection("bag", [4] * 40).pluck(0).map(sized)
    options = {
        "shuffle": True,
        "memory_limit": 400_000,
        "optimize": False,
        "collate": lambda s: {"number": np.array([n for n, _ in s])},
    }
    before = ranks(source, 2, 4, **options)
    seen = train(before, 7) + train(ranks(source, 4, 2, saved(before[0]), **options))
    assert sorted(number for own in seen for number in own) == list(range(160))


def test_a_counted_epoch_keeps_the_part_that_is_left():
    source = collection("array", [10] * 12)
    before = ranks(source, 2, 5, shuffle=True, batches_per_epoch=12)
    seen = train(before, 4)
    after = train(ranks(source, 4, 5, saved(before[1]), shuffle=True, batches_per_epoch=6))
    assert sorted(number for own in seen + after for number in own) == list(range(120))


def test_a_single_ranks_unordered_state_can_be_divided():
    source = collection("array", [5] * 8)
    (before,) = ranks(source, 1, 4, ordered=False, shuffle=True)
    seen = train([before], 3) + train(
        ranks(source, 2, 2, saved(before), ordered=False, shuffle=True)
    )
    assert sorted(number for own in seen for number in own) == list(range(40))


def test_the_batch_size_may_change_where_the_length_is_unknown():
    source = collection("filtered", [50, 50])
    (before,) = ranks(source, 1, 3, shuffle=True)
    (first,), (rest,) = train([before], 5), train(ranks(source, 1, 40, saved(before), shuffle=True))
    assert [first + rest] == train(ranks(source, 1, 3, shuffle=True))


@pytest.mark.parametrize(
    ("source", "options", "world_size", "reason"),
    [
        (collection("lazy", [9] * 6), {"batches_per_epoch": 4}, 3, "number of samples is unknown"),
        (da.arange(54), {"ordered": False}, 3, "world_size=2.*world_size=3.*ordered=False"),
        (da.arange(54), {"ordered": False}, 2, "rank 0, and this is rank 1.*state of its own"),
    ],
)
def test_what_one_state_cannot_tell_is_refused_in_mid_epoch_only(
    source, options, world_size, reason
):
    loader = dh.stream(source, 2, rank=0, world_size=2, **options)
    other = dh.stream(source, 2, rank=1, world_size=world_size, **options)
    next(iter(loader))
    with pytest.raises(ValueError, match=rf"{reason}.*set_epoch\(0\)"):
        other.load_state_dict(saved(loader))
    list(loader)
    other.load_state_dict(saved(loader))
    assert (other.epoch, len(list(other))) == (2, len(other))
