"""The planner's search, against brute force and theory.

These call it directly: `dh.explain` would profile hundreds of chains, and cannot price an order
that it did not choose. test_planner.py has what users see.
"""

import itertools
import random

import pytest

from dask_hybrid.optimizer.pipeline.planner import (
    LEAST_GAIN,
    RUNS,
    CostModel,
    Findings,
    Profile,
    Rule,
    decide,
    search,
)


def plan_of(rules, profiles, source_seconds=0.0, **options):
    return decide(rules, Findings(profiles, source_seconds), trial=lambda order: None, **options)


def cost_of(model, order, cached=0):
    """Mean seconds a run, with the result of the first `cached` steps in the cache."""
    seconds, sizes = zip(*model.walk(order), strict=True)
    if not cached:
        return model.source_seconds + sum(seconds)
    before = (model.source_seconds + sum(seconds[:cached])) / RUNS
    upkeep = model.upkeep(sizes[cached - 1])
    return before + upkeep + model.risk * cached + sum(seconds[cached:])


def profiles_of(*steps, size=1e6):
    """From (seconds as written, growth) for each step."""
    profiles = []
    for seconds, growth in steps:
        profiles.append(Profile(seconds, size, size := size * growth))
    return profiles


def random_chain(rng, length, movable=0.85, after=0.15):
    rules = [
        Rule(
            f"s{i}",
            movable=rng.random() < movable,
            after=frozenset(j for j in range(i) if rng.random() < after),
            blocks_cache="random" if rng.random() < 0.2 else None,
        )
        for i in range(length)
    ]
    steps = [(10 ** rng.uniform(-4, 0), rng.choice([0.1, 0.5, 1, 1, 3, 8])) for _ in rules]
    return rules, profiles_of(*steps)


def permitted(rules):
    for order in itertools.permutations(range(len(rules))):
        swapped = ((a, b) for i, a in enumerate(order) for b in order[i + 1 :] if a > b)
        if all(
            b not in rules[a].after and all(rule.movable for rule in rules[b : a + 1])
            for a, b in swapped
        ):
            yield order


def brute_force(rules, model):
    return min(
        cost_of(model, order, cached)
        for order in permitted(rules)
        for cached in range(len(rules) + 1)
        if not any(rules[i].blocks_cache for i in order[:cached])
    )


@pytest.mark.parametrize("length", range(1, 8))
def test_the_plan_matches_brute_force(length):
    rng = random.Random(length)
    for _ in range(12 if length == 7 else 40):
        rules, profiles = random_chain(rng, length)
        source = rng.choice([0, 0.01, 1])
        model = CostModel(Findings(profiles, source))
        best = brute_force(rules, model)
        movable = [rule.movable for rule in rules]
        found = [search(model, rules, movable, points) for points in ((), range(length))]
        assert min(choice.cost for choice in found if choice) == pytest.approx(best)

        plan = plan_of(rules, profiles, source_seconds=source)
        cost = cost_of(model, plan.order, max(plan.cached, default=0))
        assert cost == pytest.approx(best) or (not plan.moved and cost * (1 - LEAST_GAIN) < best)
        assert not plan.moved or plan.order in permitted(rules)


@pytest.mark.parametrize("length", [20, 200])
def test_free_steps_get_the_provably_best_order(length):
    rules, profiles = random_chain(random.Random(0), length, movable=1, after=0)
    model = CostModel(Findings(profiles))
    by_rank = sorted(range(length), key=lambda i: (model.growth[i] - 1) / model.rate[i])
    plan = plan_of(rules, profiles, cache=False)
    assert cost_of(model, plan.order) == pytest.approx(cost_of(model, by_rank))


@pytest.mark.parametrize("length", [20, 200])
def test_constrained_steps_keep_their_constraints(length):
    rules, profiles = random_chain(random.Random(1), length, movable=1, after=2 / length)
    plan = plan_of(rules, profiles, source_seconds=10)
    order = plan.order
    assert plan.cached and not any(rules[i].blocks_cache for i in order[: plan.cached[-1]])
    assert order != tuple(range(length)) == tuple(sorted(order))
    assert all(order.index(j) < order.index(i) for i in order for j in rules[i].after)
