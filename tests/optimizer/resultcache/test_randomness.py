import functools
import random
import statistics
import threading

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import dask_hybrid as dh
from tests.optimizer.resultcache.runs import assert_never_stored, hits, run, unhashed
from tests.optimizer.steps import called, chain, expensive, logged

HELD = np.random.default_rng(0)


def torch_draw():
    import torch

    return torch.nn.functional.dropout(torch.ones(8)).numpy()


DRAWS = {
    "NumPy": lambda: np.random.rand(),
    "NumPy, imported by name": lambda normal=np.random.normal: normal(),
    "SciPy, imported by name": lambda norm=scipy.stats.norm: norm.rvs(),
    "SciPy": lambda: scipy.stats.norm.rvs(),
    "pandas": lambda: pd.Series([1, 2]).sample(1),
    "random": lambda: random.random(),
    "random's other functions": lambda: random.choice([1, 2]),
    "statistics": lambda: statistics.NormalDist().samples(1),
    "PyTorch": torch_draw,
    "dh.rng": lambda: dh.rng().random(),
    "no seed": lambda: np.random.default_rng().random(),
    "no seed, imported by name": lambda make=np.random.default_rng: make().random(),
    "held": lambda: HELD.random(),
    "spawned": lambda: HELD.spawn(1)[0].random(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_step_that_draws_is_not_stored_and_warns_once(name, caplog):
    if name == "PyTorch":
        pytest.importorskip("torch")
    assert_never_stored(caplog, "treated as random", DRAWS[name])


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_step_that_advances_a_generator_that_it_was_given_is_not_stored(make, caplog):
    assert_never_stored(caplog, "holds or was given", lambda given: given[0].random(), [make(0)])


def test_a_lazy_step_is_watched_while_its_items_are_taken():
    lazily = dh.step(lambda part: (random.random() for _ in part), cache=True)
    bag = db.range(2, npartitions=1).map_partitions(lazily)
    assert dh.optimize(bag)[0].compute() != dh.optimize(bag)[0].compute()


class Noise:
    def add_to(self, value):
        return value + np.random.rand()


MAKERS = {
    "an object": (Noise, lambda noise: noise.add_to(1)),
    "a function": (lambda: Noise().add_to, lambda add: add(1)),
    "an iterator": (lambda: (random.random() for _ in "1"), lambda items: list(items)),
}


@pytest.mark.parametrize(("make", "use"), MAKERS.values(), ids=MAKERS)
def test_a_draw_by_what_an_earlier_cached_step_made_is_seen(make, use):
    value = chain(1, dh.step(lambda _: make(), cache=True), dh.step(use, cache=True))
    assert dh.optimize(value)[0].compute() != dh.optimize(value)[0].compute()


@pytest.mark.parametrize("loader", ["functools.cache", "setup"])
def test_loading_does_not_hide_a_draw_of_the_step(loader):
    load = functools.cache(lambda: 1)
    if loader == "setup":
        load = dh.hybrid(lambda model: model, setup=lambda _: 1)
    assert not any(hits(lambda: np.random.rand() + load()) for _ in range(2))


@pytest.mark.parametrize("count", [0, 1])
def test_the_call_that_first_imports_pytorch_is_stored_unless_it_draws(count):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as unfinished:
        outside = unhashed(finish_import=unfinished.undo)
        step = lambda: [outside.finish_import(), torch.rand(count)]  # noqa: E731
        unfinished.delattr(torch, "compile")
        assert [hits(step) for _ in range(2)] == [False, not count]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_the_step_seeds_itself_is_no_chance(make):
    assert [hits(lambda seed: make(seed).random(), 1) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("name", ["NumPy", "random", "PyTorch"])
def test_another_threads_draws_are_not_the_steps(name):
    if name == "PyTorch":
        pytest.importorskip("torch")
    asked, done = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: [asked.wait(30), DRAWS[name](), done.set()])
    other.start()
    outside = unhashed(meanwhile=lambda: [asked.set(), done.wait(30)])
    assert [hits(lambda: outside.meanwhile()) for _ in range(2)] == [False, True]
    other.join()


@pytest.mark.parametrize("name", ["NumPy", "random"])
def test_nor_are_they_in_a_cached_array(name, calls):
    def meanwhile():
        other = threading.Thread(target=DRAWS[name])
        other.start()
        other.join()

    outside = unhashed(meanwhile=meanwhile)
    step = dh.step(lambda x: called("step") or outside.meanwhile() or x)
    for _ in range(2):
        assert dh.cache(da.ones(1).map_blocks(step, meta=np.ones(0))).compute() == 1
    assert calls["step"] == 1


def test_watching_leaves_a_seeded_sequence_as_it_is():
    expected = np.random.RandomState(1).normal(size=3).tolist()
    np.random.seed(1)
    first = np.random.normal()
    assert [first, run(lambda: np.random.normal())[0], np.random.normal()] == expected


@pytest.mark.parametrize("streamed", [False, True])
def test_what_precedes_it_is_cached_and_its_draws_stay_fresh(streamed, calls, caplog, auto):
    augment = dh.step(lambda n: called("augment", 0.01) or n + np.random.rand())
    bag = db.range(4, npartitions=2).map(expensive).map(augment)
    draws = set()
    with dask.config.set({"hybrid.optimizer.profile-budget": "30s"}):
        for _ in range(2):
            calls.clear()
            draws.update(*(dh.stream(bag) if streamed else dask.compute(*dh.optimize(bag))))
    assert (len(draws), calls["expensive"]) == (8, 0)
    (warning,) = logged(caplog)
    assert "NumPy's global generator" in warning


UNSEEDED = {
    "RandomState": lambda n: np.random.RandomState().normal(),
    "seed=None": lambda n, seed=None: np.random.RandomState(seed).normal(),
    "PCG64": lambda n: np.random.Generator(np.random.PCG64()).normal(),
    "Random": lambda n: random.Random().random(),
}


@pytest.mark.parametrize("draw", UNSEEDED.values(), ids=UNSEEDED)
def test_no_point_is_chosen_behind_a_generator_without_a_seed(draw, auto):
    bag = db.range(2, npartitions=1).map(expensive).map(dh.step(draw)).map(expensive)
    with dask.config.set({"hybrid.optimizer.profile-budget": "30s"}):
        assert dh.optimize(bag)[0].compute() != dh.optimize(bag)[0].compute()
        assert [row.cached for row in dh.explain(bag).chains[0].after[-3:]] == [True, False, False]


@pytest.mark.parametrize("is_before", [True, False])
def test_a_request_for_another_result_does_not_vouch_for_a_generator(is_before, auto):
    asked, draw = dh.step(lambda n: n, cache=True), dh.step(UNSEEDED["RandomState"])
    bag = db.range(2, npartitions=2)
    if is_before:
        bag = bag.map(asked).map(draw).repartition(1).map(expensive)
    else:  # This request cannot be honoured.
        bag = bag.map(draw).map(expensive).map(dh.step(lambda n: n, cache=False)).map(asked)
    with dask.config.set({"hybrid.optimizer.profile-budget": "30s"}):
        assert dh.optimize(bag)[0].compute() != dh.optimize(bag)[0].compute()


def test_a_step_that_is_declared_random_gets_no_warning(caplog, auto):
    augment = dh.step(lambda n: np.random.rand(), random=True)
    with dask.config.set({"hybrid.optimizer.profile-budget": "30s"}):
        dh.optimize(db.range(2, npartitions=1).map(expensive).map(augment))[0].compute()
    assert not logged(caplog)
