"""The order and the cache points that `dh.explain` shows for steps of known costs."""

from functools import reduce
from types import SimpleNamespace

import dask
import dask.bag as db
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import called

pytestmark = pytest.mark.usefixtures("calls", "auto")
MB = 10**6


def step(name, seconds, growth=1, **options):
    """It takes `seconds` for each MB that enters it. The data only claims to have a size."""

    def run(data):
        called(name, seconds * data.nbytes / MB)
        return SimpleNamespace(nbytes=round(data.nbytes * growth))

    run.__name__ = name
    return dh.step(run, **options)


def explained(*steps, **switches):
    bag = reduce(db.Bag.map, steps, db.from_sequence([SimpleNamespace(nbytes=MB)]))
    return dh.explain(bag, **switches)


def plan(*steps, **switches):
    """The steps in their planned order, with a star after each that is cached."""
    (chain,) = explained(*steps, **switches).chains
    return " ".join(row.name + "*" * row.cached for row in chain.after[1:])


def test_a_steps_predicted_time_follows_what_enters_it():
    (chain,) = explained(
        step("blur", 1, movable=True), step("crop", 0.2, 0.1, movable=True), cache=False
    ).chains
    assert [(row.name, row.seconds, row.size) for row in (*chain.before[1:], *chain.after[1:])] == [
        ("blur", pytest.approx(1), MB),
        ("crop", pytest.approx(0.2), MB / 10),
        ("crop", pytest.approx(0.2), pytest.approx(MB / 10)),
        ("blur", pytest.approx(0.1), pytest.approx(MB / 10)),
    ]


def test_order_and_cache_point_are_chosen_together():
    # Alone, the crop would go first; with a cache, the slow step goes before it and runs once.
    steps = step("crop", 0.001, 0.5, movable=True, random=True), step("slow", 2, movable=True)
    assert plan(*steps, cache=False) == "crop slow"
    assert plan(*steps) == "slow* crop"


def test_the_cost_of_reading_moves_the_cache_point_before_a_step_that_enlarges():
    assert plan(step("slow", 1), step("enlarge", 0.1, 5000)) == "slow* enlarge"
    assert plan(step("enlarge", 0.1, 5000)) == "enlarge"


@pytest.mark.parametrize(("seconds", "expected"), [(0.001, "slow* last"), (0.2, "slow* last*")])
def test_a_cheap_last_step_stays_outside_the_entry_and_a_dear_one_gets_a_second(seconds, expected):
    assert plan(step("slow", 1), step("last", seconds)) == expected


def test_cache_true_forces_even_an_unmeasured_step():
    with dask.config.set({"hybrid.optimizer.profile-budget": 0}):
        assert plan(step("forced", 0, cache=True), step("slow", 1)) == "forced* slow"


def test_a_forced_step_moves_ahead_of_a_random_one_to_be_cached():
    noise = step("noise", 1e-4, movable=True, random=True)
    assert plan(noise, step("forced", 1e-4, movable=True, cache=True)) == "forced* noise"


def test_a_gain_within_noise_moves_nothing():
    pair = step("blur", 0.01, movable=True), step("crop", 0.001, 0.5, movable=True)
    assert plan(*pair, cache=False) == "crop blur"
    steps = *pair, step("fixed", 2)
    assert plan(*steps, cache=False) == "blur crop fixed"
    text = str(explained(*steps, cache=False))
    assert "crop stays: the best other order gains under 3%" in text
