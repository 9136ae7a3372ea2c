"""Choosing the order and the cache points of one chain of steps, and saying why.

`decide` is the way in, for the optimizer and the stream. Nothing here imports Dask or does I/O.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from dask_hybrid.core.display import abridged, duration

#: Another order gives other values, which a gain within the noise of a sample does not justify.
LEAST_GAIN = 0.03
UNTRIED = "it has not been tried on a sample yet"
_EXACT = 10  # neighbouring movable steps, of which every subset is visited

Order = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """What may be done with one step. Positions count from 0, in the order as written."""

    name: str
    movable: bool = False
    after: frozenset[int] = frozenset()  # positions that must come first
    cache: bool | None = None  # True forces a cache point here; False rules out this point only
    blocks_cache: str | None = None  # why nothing may be cached at or after it, if so
    fixed_because: str | None = None  # why it cannot move although it was declared movable


@dataclass(frozen=True)
class Profile:
    """One step as measured in the order as written, for one partition."""

    seconds: float
    size_in: float  # bytes
    size_out: float
    selectivity: float | None = None  # the share of elements that a filter keeps
    obstacle: str | None = None  # what in its code rules out caching at or after it
    doubt: str | None = None  # what it did on the sample that rules out points which nobody forces
    storable: bool = True  # False for a result that can be read only once
    finished: bool = True  # False: it outran the budget, so `seconds` is a lower bound

    @property
    def growth(self) -> float:
        """Output over input."""
        ratio = max(self.size_out, 1.0) / max(self.size_in, 1.0)
        # Small differences are mostly the noise of estimating Python objects.
        return 1.0 if 0.98 < ratio < 1.02 else ratio


@dataclass
class Findings:
    """What samples showed about a chain. It is small, and holds none of the data."""

    profiles: list[Profile | None]
    source_seconds: float = 0.0  # to make one partition of its input, which a hit saves too
    #: The orders that were tried, each with what was wrong with it, or None.
    trials: dict[Order, str | None] = field(default_factory=dict)
    problem: str | None = None  # why some profiles are missing


@dataclass(frozen=True)
class Prices:
    """The cost of the result cache, in seconds for one partition."""

    hashing: float = 0.0  # beyond the usual, for steps that hold much data
    runs: int = 5  # one writes and the others read
    write_overhead: float = 4e-3
    read_overhead: float = 2e-3
    write_speed: float = 0.5e9  # bytes a second
    read_speed: float = 1.5e9
    # Each step inside a cache entry is one more whose edit loses it. This share of the chain's
    # time, spread over its steps, makes the earlier of two equally good points win.
    edit_risk: float = 0.02

    def write(self, size: float) -> float:
        return self.hashing + self.write_overhead + size / self.write_speed

    def read(self, size: float) -> float:
        return self.hashing + self.read_overhead + size / self.read_speed

    def upkeep(self, size: float) -> float:
        """Writing and reading, averaged over the runs."""
        return (self.write(size) + (self.runs - 1) * self.read(size)) / self.runs


class CostModel:
    """The cost of any order of one chain.

    As in cedar (Zhao et al., 2024), a step's time is proportional to the bytes that enter it,
    and it multiplies them by a constant. A step with no profile is free and changes nothing.
    """

    def __init__(
        self, profiles: Sequence[Profile | None], source_seconds: float, prices: Prices
    ) -> None:
        self.prices = prices
        self.source_seconds = source_seconds
        self.growth = [profile.growth if profile else 1.0 for profile in profiles]
        self.rate: list[float] = []  # seconds, were the step to run first
        self.unit: list[float] = []  # bytes that a volume of 1 stands for after this step
        volume = 1.0
        for profile, growth in zip(profiles, self.growth, strict=True):
            self.rate.append(profile.seconds / volume if profile else 0.0)
            volume = min(max(volume * growth, 1e-100), 1e100)
            self.unit.append(profile.size_out / volume if profile else 0.0)
        self.written = source_seconds + sum(profile.seconds for profile in profiles if profile)
        self.risk = prices.edit_risk * self.written / max(len(profiles), 1)

    def walk(self, order: Sequence[int]) -> list[tuple[float, float]]:
        """The seconds and the output bytes of each step of `order`."""
        volume, steps = 1.0, []
        for index in order:
            seconds = self.rate[index] * volume
            volume *= self.growth[index]
            steps.append((seconds, self.unit[index] * volume))
        return steps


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


def decide(
    rules: Sequence[Rule],
    findings: Findings,
    *,
    trial: Callable[[Order], str | None] = lambda order: UNTRIED,
    **options: Any,
) -> ChainPlan:
    """The best plan whose order passed its trial. `options` are those of `plan_chain`.

    A run of movable steps whose new order fails falls back to the order as written. `trial` is
    asked what is wrong with an order that `findings` do not know.
    """

    def fault(order: Order) -> str | None:
        return findings.trials[order] if order in findings.trials else trial(order)

    pinned: set[int] = set()
    refusals: list[PlanReason] = []
    while True:
        plan = plan_chain(rules, findings, pinned=pinned, **options)
        if not plan.moved or not (whole := fault(plan.order)):
            return replace(plan, reasons=(*refusals, *plan.reasons))
        faults = {}
        for run in segments([rule.movable for rule in rules]):
            if (part := plan.order[run.start : run.stop]) != tuple(run):
                faults[run] = fault((*range(run.start), *part, *range(run.stop, len(rules))))
        for run in [run for run in faults if faults[run]] or faults:
            pinned.update(run)
            names = abridged([rules[i].name for i in plan.order[run.start : run.stop]])
            text = f"the order {names} is refused: {faults[run] or whole}"
            refusals.append(PlanReason("reorder", False, text))


def plan_chain(
    rules: Sequence[Rule],
    findings: Findings,
    *,
    reorder: bool = True,
    cache: bool | str = "auto",
    pinned: Collection[int] = (),
    prices: Prices | None = None,
) -> ChainPlan:
    """The cheapest permitted order and cache point, chosen together.

    Parameters
    ----------
    rules, findings
        Of the steps as written. One whose profile is None stays where it is, and is a cache point
        only if it forces one.
    reorder, cache
        False switches that pass off. Only ``cache="auto"`` has points that no step forces.
    pinned
        Positions that must stay, such as those whose move failed its trial.
    """
    profiles = findings.profiles
    model = CostModel(profiles, findings.source_seconds, prices or Prices())
    rules = [
        replace(rule, blocks_cache=rule.blocks_cache or obstacle)
        for rule, obstacle in zip(rules, obstacles_in(profiles, rules, cache), strict=True)
    ]
    measured = [profile is not None and profile.finished for profile in profiles]
    movable = [
        reorder and rule.movable and not rule.fixed_because and measured[i] and i not in pinned
        for i, rule in enumerate(rules)
    ]
    storable = [bool(cache) and (profile is None or profile.storable) for profile in profiles]
    forced = [ok and rule.cache is True for rule, ok in zip(rules, storable, strict=True)]
    points = {
        i
        for i, rule in enumerate(rules)
        if cache == "auto" and storable[i] and rule.cache is not False and profiles[i]
    }

    def choose(movable: Sequence[bool]) -> Choice:
        for wanted in reversed([i for i, is_forced in enumerate(forced) if is_forced]):
            if found := search(model, rules, movable, {wanted}):
                return found
        plain = search(model, rules, movable)
        assert plain
        found = search(model, rules, movable, points) if points else None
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
    total = model.source_seconds + sum(seconds for seconds, _ in steps)
    later = total
    if cached:
        later = model.prices.read(steps[cached - 1][1]) + sum(s for s, _ in steps[cached:])
    reasons = []
    if reorder:
        reasons += _order_reasons(rules, profiles, order, cached, movable, pinned, needless)
    if cache:
        reasons += _cache_reasons(model, rules, profiles, order, stops, steps, cache == "auto")
    first = total + sum(model.prices.write(steps[n - 1][1]) for n in stops)
    return ChainPlan(order, stops, tuple(reasons), tuple(steps), model.written, first, later)


def obstacles_in(
    profiles: Sequence[Profile | None], rules: Sequence[Rule], cache: bool | str
) -> list[str | None]:
    """What each step's profile has against caching.

    The steps up to a result that is asked for, and can be stored, are judged as they run.
    """
    asked = 0
    for count, (rule, profile) in enumerate(zip(rules, profiles, strict=True), 1):
        if rule.blocks_cache or (profile and profile.obstacle):
            break
        if rule.cache and (profile is None or profile.storable):
            asked = count
    return [
        each.obstacle or (each.doubt if cache == "auto" and i >= asked else None) if each else None
        for i, each in enumerate(profiles)
    ]


def _cache_points(
    model: CostModel,
    order: Sequence[int],
    cached: int,
    steps: Sequence[tuple[float, float]],
    forced: Sequence[bool],
    points: Collection[int],
) -> tuple[int, ...]:
    if not cached:
        return ()
    stops = {cached, *(n for n in range(1, cached) if forced[order[n - 1]])}
    if not forced[order[cached - 1]]:
        whole = model.source_seconds + sum(seconds for seconds, _ in steps[:cached])
        spent = model.source_seconds
        for n, (seconds, size) in enumerate(steps[: cached - 1], 1):
            spent += seconds
            if (
                order[n - 1] in points
                and spent > whole / 2
                and model.prices.write(size) < spent / 4
            ):
                stops.add(n)
                break
    return tuple(sorted(stops))


def segments(movable: Sequence[bool]) -> list[range]:
    """The runs of movable steps. Each other step is a run of its own."""
    starts = [i for i in range(len(movable)) if not (i and movable[i] and movable[i - 1])]
    return [range(a, b) for a, b in zip(starts, [*starts[1:], len(movable)], strict=False)]


class Choice(NamedTuple):
    cost: float  # mean seconds a run
    order: Order
    cached: int = 0  # how many steps of `order` come before the cache point; 0: there is none


def search(
    model: CostModel, rules: Sequence[Rule], movable: Sequence[bool], points: Collection[int] = ()
) -> Choice | None:
    """The cheapest order. Given `points`, the cheapest with a cache point right after one of them.

    The bytes that enter a step depend on which steps came before it and not on their order, so this
    is a shortest path through the sets of finished steps, which are bit masks.
    """
    runs = model.prices.runs
    nudge = model.written * 1e-12  # among equals, the order nearest to the written one wins
    # By the finished steps and whether the cache point is still ahead: the way, and the volume.
    start = Choice(model.source_seconds / (runs if points else 1), ())
    paths = {(0, bool(points)): (start, 1.0)}
    for part in segments(movable):
        next_steps = _moves(model, rules, part)
        for _ in part:
            shorter, paths = paths, {}
            for (done, ahead), (path, volume) in shorter.items():
                for i in next_steps(done):
                    if ahead and rules[i].blocks_cache:
                        continue
                    seconds, after = model.rate[i] * volume, volume * model.growth[i]
                    cost = path.cost + (seconds / runs + model.risk if ahead else seconds)
                    cost += nudge * (done >> i).bit_count()
                    ways = [(ahead, cost, path.cached)]
                    if ahead and i in points:
                        upkeep = model.prices.upkeep(model.unit[i] * after)
                        ways.append((False, cost + upkeep, len(path.order) + 1))
                    for is_ahead, cost, cached in ways:
                        state = done | 1 << i, is_ahead
                        if state not in paths or cost < paths[state][0].cost:
                            paths[state] = Choice(cost, (*path.order, i), cached), after
    return next((path for (_, ahead), (path, _) in paths.items() if not ahead), None)


def _moves(model: CostModel, rules: Sequence[Rule], part: range) -> Callable[[int], Sequence[int]]:
    """Which steps of `part` to try next, given those that are finished."""
    needs = {i: sum(1 << j for j in rules[i].after) for i in part}

    if len(part) <= _EXACT:
        return lambda done: [i for i in part if not (done >> i & 1 or needs[i] & ~done)]
    # A longer run tries three orders: as written, sorted, and sorted with what may be cached first.
    before: dict[int, set[int]] = {}  # each step with all that it waits for
    for i in part:
        before[i] = {i}.union(*(before[j] for j in rules[i].after if j in part))
    cacheable = [i for i in part if not any(rules[j].blocks_cache for j in before[i])]
    others = [i for i in part if i not in cacheable]
    first = _sorted(model, cacheable, before) + _sorted(model, others, before)
    moves: dict[int, list[int]] = {}
    for order in (part, _sorted(model, part, before), first):
        done = (1 << part.start) - 1
        for i in order:
            moves.setdefault(done, []).append(i)
            done |= 1 << i
    return moves.__getitem__


def _sorted(model: CostModel, steps: Collection[int], before: dict[int, set[int]]) -> list[int]:
    """By Smith's rule, which is exact if no step waits. One that does counts with its needs."""

    @lru_cache(None)
    def rank(group: frozenset[int]) -> float:
        seconds, volume = 1e-300, 1.0
        for i in sorted(group):
            seconds, volume = seconds + model.rate[i] * volume, volume * model.growth[i]
        return (volume - 1) / seconds

    waiting = {i: frozenset(before[i].intersection(steps)) for i in steps}
    order: list[int] = []
    while waiting:
        best = min(waiting.values(), key=rank)
        step = min((waiting[i] for i in sorted(best) if len(waiting[i]) == 1), key=rank)
        order += step
        waiting = {i: g - step if step <= g else g for i, g in waiting.items() if g != step}
    return order


class PlanReason(NamedTuple):
    """One move that was made or refused."""

    topic: str  # "profile", "reorder", "cache" or "fuse"
    made: bool
    text: str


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


def _cache_reasons(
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
