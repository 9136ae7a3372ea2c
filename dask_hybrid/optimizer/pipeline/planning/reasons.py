"""The reason for each move that the planner made or refused, as `explain` shows it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from dask_hybrid.core.display.formatting import abridged, duration
from dask_hybrid.optimizer.pipeline.planning.costs import LEAST_GAIN, CostModel, Profile, Rule
from dask_hybrid.optimizer.pipeline.planning.search import segments


class PlanReason(NamedTuple):
    """One move that was made or refused."""

    topic: str  # "profile", "reorder", "cache" or "fuse"
    made: bool
    text: str


def order_reasons(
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
                names = abridged([rules[j].name for j in passed])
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
    if rule.fixed_because:
        return rule.fixed_because
    if not rule.movable:
        return "it shrinks the data, but is not declared movable"
    if profile is None or not profile.finished:
        return "it has not been measured yet"
    if len(part) == 1:
        return "neither of its neighbours can move"
    if profile.growth < 1 and (earlier := [rules[j].name for j in sorted(rule.after) if j in part]):
        return f"it must come after {', '.join(earlier)}"
    if needless:
        return f"the best other order gains under {LEAST_GAIN:.0%}"
    return "no permitted place is cheaper"


def cache_reasons(
    model: CostModel,
    rules: Sequence[Rule],
    profiles: Sequence[Profile | None],
    order: Sequence[int],
    stops: Sequence[int],
    steps: Sequence[tuple[float, float]],
    is_auto: bool,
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
            elif not (is_auto or rule.cache):
                why = 'nobody asked for it; see cache=True and cache="auto"'
            elif profile is None:
                why = "it has not been measured yet"
            elif not profile.storable:
                why = "its result is an iterator; return a list"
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
