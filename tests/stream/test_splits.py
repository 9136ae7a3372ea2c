from collections import Counter
from functools import partial

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_hybrid as dh
from tests.optimizer.steps import logged
from tests.stream.pipelines import collection, epoch, flat, lazy_bag, numbers

SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=6)
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@quick
@given(st.sampled_from(["bag", "array"]), SIZES, st.integers(1, 5), st.integers(1, 4), st.data())
def test_ranks_get_as_many_batches_of_disjoint_samples(kind, sizes, size, ranks, data):
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "drop_last", "ordered")}
    source, total = collection(kind, sizes), sum(sizes)
    loaders = [dh.stream(source, size, rank=r, world_size=ranks, **options) for r in range(ranks)]
    epochs = [epoch(loader) for loader in loaders]
    assert set(map(len, epochs)) == set(map(len, loaders)) == {len(epochs[0])}
    assert {len(batch) for batches in epochs for batch in batches[:-1]} <= {size}
    seen = Counter(number for batches in epochs for number in numbers(batches))
    if options["drop_last"]:
        assert len(seen) == seen.total() == total - total % (size * ranks)
    else:
        assert sorted(seen) == list(range(total))
        would_lack_a_batch = not total // ranks % size
        assert seen.total() - total == -total % ranks * would_lack_a_batch


@quick
@given(st.sampled_from(["lazy", "flattened", "filtered"]), SIZES, st.integers(1, 3), st.booleans())
def test_ranks_of_unknown_length_divide_the_samples_and_repeat_only_their_own(
    kind, sizes, ranks, shuffle
):
    source, total = collection(kind, [size + 2 for size in sizes]), sum(sizes) + 2 * len(sizes)
    options = {"world_size": ranks, "batches_per_epoch": total, "shuffle": shuffle}
    owned = []
    for rank in range(ranks):
        batches = epoch(dh.stream(source, 1, rank=rank, **options))
        assert len(batches) == total
        own = set(numbers(batches))
        assert len(set(numbers(batches)[: len(own)])) == len(own)
        assert len({draw for batch in batches for _, draw in batch}) == total
        owned += own
    assert sorted(owned) == list(range(total))


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (collection("filtered", [4]), {}, "a filter"),
        (collection("bag", [4]), {"on_error": "skip"}, "skip"),
        (collection("lazy", [4]), {}, "not known before they are read"),
        (da.arange(4)[da.arange(4) > 1], {}, "not known before they are read"),
    ],
)
def test_an_unknown_length_has_no_len_and_several_ranks_need_a_count(source, options, reason):
    with pytest.raises(TypeError, match=reason):
        len(dh.stream(source, **options))
    with pytest.raises(ValueError, match=f"batches_per_epoch.*{reason}"):
        dh.stream(source, rank=0, world_size=2, **options)
    assert len(dh.stream(source, rank=0, world_size=2, batches_per_epoch=3, **options)) == 3


@pytest.mark.parametrize("kind", ["bag", "array", "lazy", "filtered"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_without_padding_each_sample_comes_once(kind, shuffle):
    source, options = collection(kind, [5, 1, 7, 4]), {"pad": False, "shuffle": shuffle}
    loaders = [dh.stream(source, 5, rank=r, world_size=3, **options) for r in range(3)]
    epochs = list(map(epoch, loaders))
    assert sorted(number for each in epochs for number in numbers(each)) == list(range(17))
    if kind in ("bag", "array"):
        assert list(map(len, loaders)) == list(map(len, epochs)) == [1, 2, 2]


def test_a_rank_that_repeats_its_samples_warns_with_the_counts(caplog):
    make = partial(dh.stream, lazy_bag([range(10), range(10, 100)]), 5, batches_per_epoch=10)
    list(make(rank=1, world_size=2))
    assert not logged(caplog)
    list(make(rank=0, world_size=2))
    assert (
        "Rank 0 has 10 samples, but batches_per_epoch=10 asks for 50, so it repeats 40"
        in caplog.text
    )


def test_batches_per_epoch_repeats_nothing_that_it_need_not():
    def sizes(count, **options):
        return list(map(len, dh.stream(db.range(10, 2), 4, batches_per_epoch=count, **options)))

    assert (sizes(2), sizes(3), sizes(4)) == ([4, 4], [4, 4, 2], [4, 4, 4, 4])
    assert sizes(3, drop_last=True) == [4, 4, 4]


def test_a_rank_without_samples_says_so_rather_than_spin():
    loader = dh.stream(
        db.range(4, 2).filter(lambda x: x < 2), rank=1, world_size=2, batches_per_epoch=1
    )
    with pytest.raises(ValueError, match="Rank 1 has no samples"):
        list(loader)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rank_runs_the_steps_on_its_own_samples_only(shuffle):
    read = []
    bag = db.range(90, 3).map(lambda x: read.append(x) or x)
    assert sorted(flat(dh.stream(bag, 5, rank=1, world_size=2, shuffle=shuffle))) == sorted(read)
    assert len(read) == 45


@pytest.mark.parametrize("kind", ["bag", "lazy", "array", "frame", "flattened"])
def test_the_order_depends_on_seed_and_epoch_and_mixes_partitions(kind):
    source = collection(kind, [20] * 10)
    loader = dh.stream(source, 20, shuffle=True, seed=1)
    first, second = epoch(loader), epoch(loader)
    assert sorted(numbers(first)) == sorted(numbers(second)) == list(range(200))
    assert numbers(first) != numbers(second)
    assert numbers(epoch(dh.stream(source, 20, shuffle=True, seed=2))) != numbers(first)
    again = dh.stream(source, 20, shuffle=True, seed=1)
    again.set_epoch(1)
    assert epoch(again) == second
    assert min(len({number // 20 for number, _ in batch}) for batch in first) >= 3
    within = [number for number in numbers(first) if number < 20]
    assert within != sorted(within)
    assert numbers(epoch(dh.stream(source, 20))) == list(range(200))


def test_drop_last_drops_other_samples_in_each_epoch():
    loader = dh.stream(da.arange(10), 7, shuffle=True, drop_last=True)
    assert len({sample for _ in range(8) for sample in flat(loader)}) == 10


def test_a_draw_depends_on_seed_epoch_sample_and_step_alone():
    def draw(sample):
        return (*sample, dh.rng().random())

    def draws(epoch=0, size=4, **options):
        step = dh.step(draw, random=True)
        bag = db.from_sequence([(i,) for i in range(80)], 40).map(step).map(step)
        loader = dh.stream(bag, size, collate=list, **options)
        loader.set_epoch(epoch)
        return {sample for batch in loader for sample in batch}

    plain = draws()
    assert len({each for sample in plain for each in sample[1:]}) == 160
    assert draws(size=7, shuffle=True, ordered=False, optimize=False) == plain
    assert draws(rank=0, world_size=2) | draws(rank=1, world_size=2) == plain
    assert not plain & (draws(epoch=1) | draws(seed=1))


def test_a_function_of_a_bags_partition_gets_all_of_it():
    bag = db.range(200, 2).map(abs).map_partitions(lambda part: (sum(part), -1)).map(abs)
    assert flat(dh.stream(bag, 3)) == [4950, 1, 14950, 1]
    assert sorted(flat(dh.stream(bag, 3, shuffle=True))) == [1, 1, 4950, 14950]


def test_random_steps_inside_the_source_are_seeded_too():
    noisy = db.from_delayed([dask.delayed(lambda: [dh.rng().random()])() for _ in range(2)])
    for source in (noisy, noisy.repartition(4)):
        loader = dh.stream(source)
        first = flat(loader)
        assert first == flat(dh.stream(source))
        assert len({*first, *flat(loader)}) == 4


@pytest.mark.parametrize("empty", [db.from_sequence([]), da.zeros((0, 2)), lazy_bag([[], []])])
def test_an_empty_collection_has_no_batches(empty):
    assert list(dh.stream(empty, shuffle=True)) == []


def test_chunks_that_break_the_promised_length_are_an_error():
    shorter = da.arange(8, chunks=4).map_blocks(lambda block: block[1:], dtype=np.int64)
    with pytest.raises(ValueError, match=r"gave 3 rows.*promises 4.*chunks="):
        list(dh.stream(shorter))
