import threading
from functools import partial

import dask.array as da
import dask.bag as db
import dask.config
import numpy as np
import pytest

import dask_hybrid as dh
from tests.clusters import cluster
from tests.optimizer.steps import called
from tests.stream.pipelines import flat, saved


@dh.step(cache=False)
def load(number):
    return np.full(20_000, number, "u1")


@dh.step(movable=True)
def costly(image):
    called("costly", image.size * 1e-6)
    return image + 1


@dh.step(movable=True, random=True)
def crop(image):
    return image[:4] + dh.rng().integers(100, dtype="u1")


@dh.step(cache=True)
def parse(path):
    with open(path) as file:
        return int(file.read())


@dh.step(random=True)
def noisy(number):
    return number + dh.rng().random()


@pytest.mark.usefixtures("calls")
def test_a_stream_is_optimized_unless_told_not_to_and_draws_do_not_depend_on_the_plan():
    bag = db.range(4, 2).map(load).map(costly).map(crop)
    fast, plain = dh.stream(bag), dh.stream(bag, optimize=False)
    assert (saved(fast)["plan"]["order"], saved(plain)["plan"]["order"]) == ([0, 2, 1], [0, 1, 2])
    assert flat(fast) == flat(plain)
    with dask.config.set({"hybrid.optimizer.reorder": False}):
        assert saved(dh.stream(bag))["plan"]["order"] == [0, 1, 2]
    fast.load_state_dict(saved(plain))
    assert saved(fast)["plan"]["order"] == [0, 1, 2]


@pytest.mark.usefixtures("calls")
def test_steps_behind_an_undeclared_one_are_measured_in_the_run_and_move_between_epochs():
    seen = []
    bag = db.range(4, 2).map(lambda x: seen.append(x) or x).map(load).map(costly).map(crop)
    loader = dh.stream(bag, 1)
    for _ in loader:
        plan = saved(loader)["plan"]
        assert (plan["order"], plan["next_order"]) == ([0, 1, 2, 3], [0, 1, 3, 2])
    assert sorted(seen) == [0, 1, 2, 3]
    list(loader)
    assert saved(loader)["plan"]["order"] == [0, 1, 3, 2]


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{i}.txt" for i in range(8)]
    for number, path in enumerate(paths):
        path.write_text(str(number))
    return paths


@pytest.mark.parametrize("shuffle", [False, True])
def test_later_epochs_hit_the_cache_but_draw_anew_and_see_changed_files(files, shuffle):
    loader = dh.stream(db.from_sequence(files, 4).map(parse).map(noisy), shuffle=shuffle)
    first, second = flat(loader), flat(loader)
    assert sorted(map(int, first)) == sorted(map(int, second)) == list(range(8))
    assert not set(first) & set(second)
    assert (loader.stats()["cache_misses"], loader.stats()["cache_hits"]) == (2, 2)
    files[0].write_text("9")
    assert sorted(map(int, flat(loader))) == [*range(1, 8), 9]
    assert loader.stats()["cache_hits"] == 3


def test_a_piece_with_a_skipped_sample_is_not_cached(files):
    files[1].write_text("?")
    make = partial(dh.stream, db.from_sequence(files, 8).map(parse), 4)
    assert flat(make(on_error="skip")) == [0, *range(2, 8)]
    other_rank = make(on_error="skip", rank=1, world_size=2, batches_per_epoch=1)
    assert (flat(other_rank), other_rank.stats()["skipped"]) == ([4, 5, 6, 7], 0)
    with pytest.raises(ValueError, match="parse failed"):
        flat(make())


def test_a_step_that_draws_only_now_and_then_is_not_replayed():
    @dh.step(cache=True)
    def rarely(x):
        return dh.rng().random() if x == 499 else x

    loader = dh.stream(db.range(500, 1).map(rarely), 500)
    assert flat(loader)[-1] != flat(loader)[-1]


def test_chunks_are_cached_by_their_contents_and_arguments():
    scale = dh.step(lambda block, by: block * by, cache=True)
    for data, by, hits in (([1, 2], 2, 0), ([1, 2], 2, 2), ([1, 3], 2, 1), ([1, 2], 3, 0)):
        loader = dh.stream(da.from_array(np.array(data), 1).map_blocks(scale, by, dtype=int))
        assert (flat(loader), loader.stats()["cache_hits"]) == ([x * by for x in data], hits)


@pytest.mark.usefixtures("reported_costs")
@pytest.mark.parametrize(
    ("declare", "seconds", "dtype", "place"),
    [
        (dh.step, 1e-6, float, "consumer"),
        (dh.step, 0.1, float, "cpu"),
        (dh.step, 1e-6, "u1", "cpu"),
        (lambda function: function, 1e-6, float, "cpu"),
    ],
    ids=["cheap", "dear", "no larger", "undeclared"],
)
async def test_only_a_cheap_declared_step_that_enlarges_the_data_goes_next_to_the_consumer(
    declare, seconds, dtype, place
):
    def widen(image):
        called("widen", seconds)
        return image.astype(dtype)

    with dask.config.set(scheduler=None):
        async with cluster(cpus=1, gpus=0, plugin=False):
            loader = dh.stream(db.range(2, 1).map(load).map(costly).map(declare(widen)))
            assert [len(batch) async for batch in loader] == [2]
    assert loader.stats()["steps"]["widen"]["place"] == place


def test_a_step_gives_the_same_next_to_the_consumer_and_is_moved_only_between_epochs():
    @dh.step(random=True)
    def where(sample):
        return sample[0], dh.rng().random(), threading.current_thread().name

    bag = db.range(6, 3).map(load).map(where)
    loader = dh.stream(bag, 2, collate=list)
    state = saved(loader)
    expected = [sample[:2] for batch in loader for sample in batch]
    state["plan"]["near"] = 1
    loader.load_state_dict(state)
    found = [sample for batch in loader for sample in batch]
    assert found == [(*sample, "dask-hybrid-stream") for sample in expected]
    assert loader.stats()["steps"]["where"]["place"] == "cpu"
