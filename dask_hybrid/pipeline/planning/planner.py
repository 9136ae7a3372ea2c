"""Choosing the order and the cache points of one chain of steps, with reasons. No I/O, no Dask."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dask_hybrid.pipeline.planning.costs import CostModel, Prices, Profile, Rule
from dask_hybrid.pipeline.planning.search import search, segments

# Another order gives other values, which a gain within the noise of a sample does not justify.
LEAST_GAIN = 0.03


class PlanReason(NamedTuple):
    """One move that was made or refused."""

    topic: str  # "profile", "reorder", "cache" or "fuse"
    made: bool
    text: str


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
    cache: bool = True,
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
        False switches that pass off.
    pinned
        Positions that must stay, such as those whose move failed its trial.
    """
    model = CostModel(profiles, source_seconds, prices or Prices())
    rules = [_with_findings(rule, profile) for rule, profile in zip(rules, profiles, strict=True)]
    measured = [profile is not None and profile.finished for profile in profiles]
    movable = [
        reorder and rule.movable and not rule.fixed_because and measured[i] and i not in pinned
        for i, rule in enumerate(rules)
    ]
    storable = [cache and (profile is None or profile.storable) for profile in profiles]
    forced = [ok and rule.cache is True for rule, ok in zip(rules, storable, strict=True)]
    points = [
        ok and rule.cache is not False and profile is not None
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
        reasons += _order_reasons(rules, profiles, order, cached, movable, pinned, needless)
    if cache:
        reasons += _cache_reasons(model, rules, profiles, order, stops, steps)
    first = total + sum(model.prices.write(steps[n - 1][1]) for n in stops)
    return ChainPlan(order, stops, tuple(reasons), tuple(steps), model.written, first, later)


def _with_findings(rule: Rule, profile: Profile | None) -> Rule:
    if profile and profile.drew and not rule.blocks_cache:
        return replace(rule, blocks_cache=f"{rule.name} calls dh.rng(); declare it random=True")
    return rule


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


def _order_reasons(
    rules: Sequence[Rule],
    profiles: Sequence[Profile | None],
    order: Sequence[int],
    cached: int,
    movable: Sequence[bool],
    pinned: Collection[int],
    needless: bool,
) -> list[PlanReason]:
    place = {index: n for n, index in enumerate(order)}
    reasons = []
    for part in segments(movable):
        for i in part:
            rule, profile = rules[i], profiles[i]
            passed = [j for j in range(part.start, i) if place[j] > place[i]]
            if passed and profile:
                why = _why_earlier(
                    i, passed, profiles, rules, place[i] < cached <= place[passed[0]]
                )
                names = ", ".join(rules[j].name for j in passed)
                reasons.append(
                    PlanReason("reorder", True, f"{rule.name} moves before {names}: {why}")
                )
            elif not rule.movable and not (profile and profile.growth < 1 and i and movable[i - 1]):
                continue
            elif place[i] > i:
                why = "later steps gain more from going first"
                if profile and profile.growth > 1:
                    why = f"it multiplies the data by {profile.growth:.3g}"
                reasons.append(PlanReason("reorder", True, f"{rule.name} moves later: {why}"))
            elif i not in pinned:
                why = _why_stays(i, rules, profile, part, needless)
                reasons.append(PlanReason("reorder", False, f"{rule.name} stays: {why}"))
    return reasons


def _why_earlier(
    i: int,
    passed: Sequence[int],
    profiles: Sequence[Profile | None],
    rules: Sequence[Rule],
    into_cache: bool,
) -> str:
    profile = profiles[i]
    assert profile
    if profile.selectivity is not None and profile.growth < 1:
        return f"it keeps {share(profile.selectivity)} of the elements"
    if profile.growth < 1:
        return f"it shrinks the data to {share(profile.growth)}"
    if into_cache:
        return "there its result can be cached"
    for j in passed:
        if (other := profiles[j]) and other.growth > profile.growth:
            return f"{rules[j].name} multiplies the data by {other.growth:.3g}"
    return "the whole order is cheaper that way"


def _why_stays(
    i: int, rules: Sequence[Rule], profile: Profile | None, part: range, needless: bool
) -> str:
    rule = rules[i]
    if not rule.movable:
        return "it shrinks the data, but is not declared movable"
    if rule.fixed_because:
        return rule.fixed_because
    if profile is None or not profile.finished:
        return "it has not been measured yet"
    if len(part) == 1:
        return "neither of its neighbours can move"
    if profile.growth < 1 and (earlier := [rules[j].name for j in sorted(rule.after) if j in part]):
        return f"it must come after {', '.join(earlier)}"
    if needless:
        return f"the best other order gains under {LEAST_GAIN:.0%}"
    return "no permitted place is cheaper"


def _cache_reasons(
    model: CostModel,
    rules: Sequence[Rule],
    profiles: Sequence[Profile | None],
    order: Sequence[int],
    stops: Sequence[int],
    steps: Sequence[tuple[float, float]],
) -> list[PlanReason]:
    reasons = []
    spent, blocked = model.source_seconds, None
    for n, (index, (seconds, size)) in enumerate(zip(order, steps, strict=True), 1):
        rule, profile = rules[index], profiles[index]
        spent += seconds
        read = model.prices.read(size)
        if rule.blocks_cache and not blocked:
            blocked = rule.blocks_cache
            why = f"nothing is cached at or after {rule.name}: {blocked}"
            reasons.append(PlanReason("cache", False, why))
        elif n in stops:
            why = f"reading it takes {duration(read)} a partition, and making it {duration(spent)}"
            if rule.cache:
                why = "it has cache=True"
            elif n != stops[-1]:
                why = f"this keeps {duration(spent)} a partition when a later step is edited"
            reasons.append(PlanReason("cache", True, f"{rule.name} is cached: {why}"))
        elif rule.cache is not False and (rule.cache or not blocked):
            if blocked:
                why = f"it has cache=True, but {blocked}"
            elif profile is None:
                why = "it has not been measured yet"
            elif not profile.storable:
                why = "its result is an iterator"
            elif stops:
                why = f"the point after {rules[order[stops[-1] - 1]].name} is better"
                if rules[order[stops[-1] - 1]].cache:
                    why = f"{rules[order[stops[-1] - 1]].name} has cache=True"
            else:
                write = duration(model.prices.write(size))
                why = (
                    f"making it takes {duration(spent)} a partition, against {write} to write "
                    f"and {duration(read)} to read"
                )
            reasons.append(PlanReason("cache", False, f"{rule.name} is not cached: {why}"))
    return reasons


def share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.0095 else "under 1%"


def duration(seconds: float) -> str:
    """A time to three digits."""
    for limit, unit in ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms")):
        if seconds >= limit * 0.9995:
            return f"{seconds / limit:.3g} {unit}"
    return f"{round(seconds * 1e6):.3g} us"
