from itertools import combinations

import dask.array as da
import dask.bag as db
import dask.config
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import called
from tests.servers import until
from tests.stream.pipelines import collection, epoch, flat, lazy_bag

LABELS = np.repeat(np.arange(20), 200)
ROW_BYTES = 16  # a label and its sort key


def classes_per_batch(loader):
    return np.mean([len(set(batch)) for batch in loader])


@pytest.mark.parametrize(
    "source",
    [
        da.from_array(LABELS, chunks=200),
        lazy_bag(LABELS.reshape(20, -1).tolist()),
        db.from_sequence(LABELS.tolist(), 200),
        db.from_sequence(LABELS.tolist(), 200).map(dh.step(abs)),
        db.from_sequence(LABELS.reshape(20, -1).tolist(), 1).flatten(),
    ],
)
def test_data_sorted_by_class_is_mixed_as_by_a_full_shuffle(source):
    assert classes_per_batch(dh.stream(source, 32, shuffle=True)) > 15.5  # of 16.1


@pytest.mark.parametrize(("chunks", "classes"), [(0, 4), (5, 5), (10, 10), (12, 10)])
def test_the_buffer_decides_how_many_chunks_are_mixed(chunks, classes):
    source, size = da.from_array(LABELS, chunks=200), chunks * 200 * ROW_BYTES
    by_limit = dh.stream(source, 200, shuffle=True, memory_limit=2 * size)
    with dask.config.set({"hybrid.stream.shuffle-buffer": size}):
        by_setting = dh.stream(source, 200, shuffle=True)
    assert classes_per_batch(by_limit) == classes_per_batch(by_setting) == classes


@pytest.mark.parametrize("kind", ["bag", "cacheable", "array"])
def test_who_shares_a_batch_changes_with_the_seed_and_the_epoch(kind):
    def pairs(loader):
        return {
            pair for batch in epoch(loader) for pair in combinations(sorted(n for n, _ in batch), 2)
        }

    source = collection(kind, [32] * 30)
    loader = dh.stream(source, 32, shuffle=True)
    first = pairs(loader)
    for other in (pairs(loader), pairs(dh.stream(source, 32, shuffle=True, seed=1))):
        assert len(first & other) / len(first) < 0.06  # A full shuffle gives 0.032.


@pytest.mark.parametrize("kind", ["cacheable", "lazy"])
def test_the_order_depends_on_neither_workers_nor_plan(kind):
    def order(workers, **options):
        source = collection(kind, [3, 9, 1, 14] * 6)
        with dask.config.set(num_workers=workers):
            return epoch(dh.stream(source, 5, shuffle=True, memory_limit=2500, **options))

    assert order(1) == order(5) == order(2, optimize=False)


def test_a_group_that_is_copied_in_several_steps_resumes_in_any_of_them():
    source = da.arange(60, chunks=10)[:, None] + da.zeros(20_000, int)

    def make():
        return dh.stream(
            source,
            7,
            shuffle=True,
            memory_limit="30 MB",
            collate=lambda rows: np.array([row[-1] for row in rows]),
        )

    loader = make()
    states, batches = zip(*((loader.state_dict(), b.tolist()) for b in loader), strict=True)
    assert sorted(np.concatenate(batches)) == list(range(60))
    for done, state in enumerate(states, 1):
        (resumed := make()).load_state_dict(state)
        assert flat(resumed) == [number for batch in batches[done:] for number in batch]


@pytest.mark.usefixtures("reported_costs")
def test_a_larger_group_is_prepared_while_the_one_before_is_consumed():
    prepared = []

    @dh.step(cache=False)
    def note(number):
        called("note", 1)  # so that each piece is a task
        prepared.append(number)
        return number

    # Groups of 4, 8, 16 and 32 pieces, each of one batch.
    bag = db.from_sequence(range(60 * 32), 32).map(dh.step(abs)).map(note)
    with dh.stream(bag, 32, shuffle=True, optimize=False, num_workers=2) as loader:
        batches = iter(loader)
        for _ in range(4 + 8 + 1):
            next(batches)
        until(lambda: len(prepared) == 60 * 32)
