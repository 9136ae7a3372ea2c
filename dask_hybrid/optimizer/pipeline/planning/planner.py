"""Choosing the order and the cache points of one chain of steps, from their profiles."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from dask_hybrid.optimizer.pipeline.planning.costs import (
    LEAST_GAIN,
    CostModel,
    Prices,
    Profile,
    Rule,
)
from dask_hybrid.optimizer.pipeline.planning.reasons import PlanReason, cache_reasons, order_reasons
from dask_hybrid.optimizer.pipeline.planning.search import search


@dataclass(frozen=True)
class ChainPlan:
    """How to run a chain. Steps are named by their position as written; costs are a partition's."""

    order: tuple[int, ...]
    #: Cache the result of ``order[:n]`` for each n here. The last saves most; the earlier ones
    #: keep an expensive start when the later steps are edited.
    cached: tuple[int, ...] = ()
    reasons: tuple[PlanReason, ...] = ()
    predicted: tuple[tuple[float, float], ...] = ()  # seconds and output bytes, along `order`
    written_seconds: float = 0.0
    first_seconds: float = 0.0  # a run that fills the cache
    later_seconds: float = 0.0  # a run that hits it

    @property
    def moved(self) -> bool:
        return self.order != tuple(range(len(self.order)))


def plan_chain(
    rules: Sequence[Rule],
    profiles: Sequence[Profile | None],
    *,
    source_seconds: float = 0.0,
    reorder: bool = True,
    cache: bool | str = "auto",
    pinned: Collection[int] = (),
    prices: Prices | None = None,
) -> ChainPlan:
    """The cheapest permitted order and cache point, chosen together.

    Parameters
    ----------
    rules, profiles
        One of each a step, as written. A step whose profile is None stays where it is, and is a
        cache point only if it forces one.
    source_seconds
        What a partition costs before the first step, which a hit saves too.
    reorder, cache
        False switches that pass off. Only ``cache="auto"`` has points that no step forces.
    pinned
        Positions that must stay, such as those whose move failed its trial.
    """
    model = CostModel(profiles, source_seconds, prices or Prices())
    rules = [
        replace(rule, blocks_cache=rule.blocks_cache or obstacle_in(profile, rules, cache))
        for rule, profile in zip(rules, profiles, strict=True)
    ]
    measured = [profile is not None and profile.finished for profile in profiles]
    movable = [
        reorder and rule.movable and not rule.fixed_because and measured[i] and i not in pinned
        for i, rule in enumerate(rules)
    ]
    storable = [bool(cache) and (profile is None or profile.storable) for profile in profiles]
    forced = [ok and rule.cache is True for rule, ok in zip(rules, storable, strict=True)]
    points = [
        ok and cache == "auto" and rule.cache is not False and profile is not None
        for rule, profile, ok in zip(rules, profiles, storable, strict=True)
    ]

    def choose(movable: Sequence[bool]) -> tuple[float, tuple[int, ...], int]:
        for wanted in reversed([i for i, is_forced in enumerate(forced) if is_forced]):
            if found := search(model, rules, movable, [i == wanted for i in range(len(rules))])[1]:
                return found
        plain, found = search(model, rules, movable, points)
        return found if found and found.cost < plain.cost else plain

    cost, order, cached = best = choose(movable)
    needless = False
    if order != tuple(range(len(rules))):
        written = choose([False] * len(rules))
        honours = [sum(forced[i] for i in o[:n]) for _, o, n in (written, best)]
        if needless := cost > written[0] * (1 - LEAST_GAIN) and honours[0] >= honours[1]:
            cost, order, cached = written

    steps = model.walk(order)
    stops = _cache_points(model, order, cached, steps, forced, points)
    total = source_seconds + sum(seconds for seconds, _ in steps)
    later = total
    if cached:
        later = model.prices.read(steps[cached - 1][1]) + sum(s for s, _ in steps[cached:])
    reasons = []
    if reorder:
        reasons += order_reasons(rules, profiles, order, cached, movable, pinned, needless)
    if cache:
        reasons += cache_reasons(model, rules, profiles, order, stops, steps, cache == "auto")
    first = total + sum(model.prices.write(steps[n - 1][1]) for n in stops)
    return ChainPlan(order, stops, tuple(reasons), tuple(steps), model.written, first, later)


def obstacle_in(profile: Profile | None, rules: Sequence[Rule], cache: bool | str) -> str | None:
    """What a step's profile has against caching. Asking for it vouches for the step's seeds."""
    is_unasked = cache == "auto" and not any(rule.cache for rule in rules)
    if profile is None:
        return None
    return profile.obstacle or (profile.chance if is_unasked else None)


def _cache_points(
    model: CostModel,
    order: Sequence[int],
    cached: int,
    steps: Sequence[tuple[float, float]],
    forced: Sequence[bool],
    points: Sequence[bool],
) -> tuple[int, ...]:
    if not cached:
        return ()
    stops = {cached, *(n for n in range(1, cached) if forced[order[n - 1]])}
    if not forced[order[cached - 1]]:
        whole = model.source_seconds + sum(seconds for seconds, _ in steps[:cached])
        spent = model.source_seconds
        for n, (seconds, size) in enumerate(steps[: cached - 1], 1):
            spent += seconds
            if points[order[n - 1]] and spent > whole / 2 and model.prices.write(size) < spent / 4:
                stops.add(n)
                break
    return tuple(sorted(stops))
