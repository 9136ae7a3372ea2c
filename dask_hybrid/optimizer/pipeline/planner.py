"""Choosing the order and the cache points of one chain of steps, and saying why.

`decide` is the way in, for the optimizer and the stream. Nothing here imports Dask or does I/O.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from dask_hybrid.core.display import abridged, duration

#: Another order gives other values, which a gain within the noise of a sample does not justify.
LEAST_GAIN = 0.03
UNTRIED = "it has not been tried on a sample yet"
_EXACT = 10  # neighbouring movable steps, of which every subset is visited
RUNS = 5  # over which a cache point must pay: one writes and the others read
# Each step inside a cache entry is one more whose edit loses it. This share of the chain's time,
# spread over its steps, makes the earlier of two equally good points win.
_EDIT_RISK = 0.02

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
    hashing: float = 0.0  # seconds for a fingerprint beyond the usual, if the steps hold much data


class CostModel:
    """The cost of any order of one chain, and of the result cache, in seconds for one partition.

    As in cedar (Zhao et al., 2024), a step's time is proportional to the bytes that enter it,
    and it multiplies them by a constant. A step with no profile is free and changes nothing.
    """

    def __init__(self, findings: Findings) -> None:
        profiles = findings.profiles
        self.source_seconds, self._hashing = findings.source_seconds, findings.hashing
        self.growth = [profile.growth if profile else 1.0 for profile in profiles]
        self.rate: list[float] = []  # seconds, were the step to run first
        self.unit: list[float] = []  # bytes that a volume of 1 stands for after this step
        volume = 1.0
        for profile, growth in zip(profiles, self.growth, strict=True):
            self.rate.append(profile.seconds / volume if profile else 0.0)
            volume = min(max(volume * growth, 1e-100), 1e100)
            self.unit.append(profile.size_out / volume if profile else 0.0)
        self.written = self.source_seconds + sum(each.seconds for each in profiles if each)
        self.risk = _EDIT_RISK * self.written / max(len(profiles), 1)

    def walk(self, order: Sequence[int]) -> list[tuple[float, float]]:
        """The seconds and the output bytes of each step of `order`."""
        volume, steps = 1.0, []
        for index in order:
            seconds = self.rate[index] * volume
            volume *= self.growth[index]
            steps.append((seconds, self.unit[index] * volume))
        return steps

    def write(self, size: float) -> float:
        return self._hashing + 4e-3 + size / 0.5e9

    def read(self, size: float) -> float:
        return self._hashing + 2e-3 + size / 1.5e9

    def upkeep(self, size: float) -> float:
        """Writing and reading, averaged over the runs."""
        return (self.write(size) + (RUNS - 1) * self.read(size)) / RUNS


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


def decide(
    rules: Sequence[Rule],
    findings: Findings,
    *,
    reorder: bool = True,
    cache: bool | str = "auto",
    trial: Callable[[Order], str | None] = lambda order: UNTRIED,
) -> ChainPlan:
    """The cheapest permitted order that passed its trial and its cache points, chosen together.

    Parameters
    ----------
    rules, findings
        Of the steps as written. One whose profile is None stays where it is, and is a cache point
        only if it forces one.
    reorder, cache
        False switches that pass off. Only ``cache="auto"`` has points that no step forces.
    trial
        Asked what is wrong with an order that `findings` do not know. A run of movable steps whose
        new order fails falls back to the order as written.
    """

    def fault(order: Order) -> str | None:
        return findings.trials[order] if order in findings.trials else trial(order)

    pinned: set[int] = set()
    refusals: list[PlanReason] = []
    while True:
        plan = _Planner(rules, findings, reorder, cache, pinned).plan()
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


class _Planner:
    """Chooses an order and its cache points, in which the positions that are `pinned` stay."""

    def __init__(
        self,
        rules: Sequence[Rule],
        findings: Findings,
        reorder: bool,
        cache: bool | str,
        pinned: Collection[int],
    ) -> None:
        self.reorder, self.cache, self.pinned = reorder, cache, pinned
        self.profiles, self.model = findings.profiles, CostModel(findings)
        self.rules = [
            replace(rule, blocks_cache=rule.blocks_cache or obstacle)
            for rule, obstacle in zip(rules, obstacles_in(self.profiles, rules, cache), strict=True)
        ]
        self.movable: list[bool] = []
        self.forced: set[int] = set()
        self.points: set[int] = set()  # where a result may be cached unasked
        for i, (rule, profile) in enumerate(zip(rules, self.profiles, strict=True)):
            is_free = reorder and rule.movable and not rule.fixed_because and i not in pinned
            self.movable.append(is_free and profile is not None and profile.finished)
            if cache and rule.cache and (profile is None or profile.storable):
                self.forced.add(i)
            if cache == "auto" and rule.cache is not False and profile and profile.storable:
                self.points.add(i)

        chosen, self.needless = self._cheapest(self.movable), False
        if chosen.order != tuple(range(len(rules))):
            written = self._cheapest([False] * len(rules))
            honoured = [len(self.forced.intersection(o[:n])) for _, o, n in (written, chosen)]
            if chosen.cost > written.cost * (1 - LEAST_GAIN) and honoured[0] >= honoured[1]:
                chosen, self.needless = written, True
        self.order, self.cached, self.steps = (
            chosen.order,
            chosen.cached,
            self.model.walk(chosen.order),
        )
        # The seconds that it takes to make the result of ``order[:n]``, for each n.
        self.spent = list(accumulate((s for s, _ in self.steps), initial=self.model.source_seconds))

    def _cheapest(self, movable: Sequence[bool]) -> Choice:
        for wanted in sorted(self.forced, reverse=True):
            if found := search(self.model, self.rules, movable, {wanted}):
                return found
        plain = search(self.model, self.rules, movable)
        assert plain
        found = search(self.model, self.rules, movable, self.points) if self.points else None
        return found if found and found.cost < plain.cost else plain

    def plan(self) -> ChainPlan:
        model, steps, cached, stops = self.model, self.steps, self.cached, self._stops()
        first = self.spent[-1] + sum(model.write(steps[n - 1][1]) for n in stops)
        later = self.spent[-1]
        if cached:
            later = model.read(steps[cached - 1][1]) + sum(s for s, _ in steps[cached:])
        reasons = [*self._order_reasons()] if self.reorder else []
        reasons += self._cache_reasons(stops) if self.cache else ()
        return ChainPlan(self.order, stops, (*reasons,), (*steps,), model.written, first, later)

    def _stops(self) -> tuple[int, ...]:
        """The chosen cache point, the forced ones before it, and one with most of the cost."""
        if not self.cached:
            return ()
        earlier = dict(enumerate(self.order[: self.cached - 1], 1))
        stops = {self.cached, *(n for n, index in earlier.items() if index in self.forced)}
        if self.order[self.cached - 1] not in self.forced:
            for n, index in earlier.items():
                is_cheap = self.model.write(self.steps[n - 1][1]) < self.spent[n] / 4
                if (
                    index in self.points
                    and self.spent[n] > self.spent[self.cached] / 2
                    and is_cheap
                ):
                    stops.add(n)
                    break
        return tuple(sorted(stops))

    def _order_reasons(self) -> Iterator[PlanReason]:
        place = {index: n for n, index in enumerate(self.order)}
        for part in segments(self.movable):
            for i in part:
                rule, growth = self.rules[i], self.model.growth[i]
                if passed := [j for j in range(part.start, i) if place[j] > place[i]]:
                    why = self._why_earlier(i, passed, place[i] < self.cached <= place[passed[0]])
                    names = abridged([self.rules[j].name for j in passed])
                    yield PlanReason("reorder", True, f"{rule.name} moves before {names}: {why}")
                elif place[i] > i:
                    why = "later steps gain more from going first"
                    if growth > 1:
                        why = f"it multiplies the data by {growth:.3g}"
                    yield PlanReason("reorder", True, f"{rule.name} moves later: {why}")
                elif i not in self.pinned and (
                    rule.movable or (growth < 1 and i and self.movable[i - 1])
                ):
                    yield PlanReason(
                        "reorder", False, f"{rule.name} stays: {self._why_stays(i, part)}"
                    )

    def _why_earlier(self, i: int, passed: Sequence[int], into_cache: bool) -> str:
        profile, growth = self.profiles[i], self.model.growth
        if profile and profile.selectivity is not None and growth[i] < 1:
            return f"it keeps {share(profile.selectivity)} of the elements"
        if growth[i] < 1:
            return f"it shrinks the data to {share(growth[i])}"
        if into_cache:
            return "there its result can be cached"
        for j in passed:
            if growth[j] > growth[i]:
                return f"{self.rules[j].name} multiplies the data by {growth[j]:.3g}"
        return "the whole order is cheaper that way"

    def _why_stays(self, i: int, part: range) -> str:
        rule = self.rules[i]
        if rule.fixed_because:
            return rule.fixed_because
        if not rule.movable:
            return "it shrinks the data, but is not declared movable"
        if not self.movable[i]:
            return "it has not been measured yet"
        if len(part) == 1:
            return "neither of its neighbours can move"
        earlier = [self.rules[j].name for j in sorted(rule.after) if j in part]
        if earlier and self.model.growth[i] < 1:
            return f"it must come after {', '.join(earlier)}"
        if self.needless:
            return f"the best other order gains under {LEAST_GAIN:.0%}"
        return "no permitted place is cheaper"

    def _cache_reasons(self, stops: Sequence[int]) -> Iterator[PlanReason]:
        blocked = None
        for n, index in enumerate(self.order, 1):
            rule, making = self.rules[index], duration(self.spent[n])
            if rule.blocks_cache and not blocked:
                blocked = rule.blocks_cache
                why = f"nothing is cached at or after {rule.name}: {blocked}"
                yield PlanReason("cache", False, why)
            elif n in stops:
                read = duration(self.model.read(self.steps[n - 1][1]))
                why = f"reading it takes {read} a partition, and making it {making}"
                if rule.cache:
                    why = "it has cache=True"
                elif n != self.cached:
                    why = f"this keeps {making} a partition when a later step is edited"
                yield PlanReason("cache", True, f"{rule.name} is cached: {why}")
            elif rule.cache is not False and (rule.cache or not blocked):
                why = f"it has cache=True, but {blocked}" if blocked else self._why_not_cached(n)
                yield PlanReason("cache", False, f"{rule.name} is not cached: {why}")

    def _why_not_cached(self, n: int) -> str:
        index, size = self.order[n - 1], self.steps[n - 1][1]
        if not (self.cache == "auto" or self.rules[index].cache):
            return 'nobody asked for it; see cache=True and cache="auto"'
        if (profile := self.profiles[index]) is None:
            return "it has not been measured yet"
        if not profile.storable:
            return "its result is an iterator; return a list"
        if self.cached:
            last = self.rules[self.order[self.cached - 1]]
            if last.cache:
                return f"{last.name} has cache=True"
            return f"the point after {last.name} is better"
        making = duration(self.spent[n])
        write, read = duration(self.model.write(size)), duration(self.model.read(size))
        return f"making it takes {making} a partition, against {write} to write and {read} to read"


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
    nudge = model.written * 1e-12  # among equals, the order nearest to the written one wins
    # By the finished steps and whether the cache point is still ahead: the way, and the volume.
    start = Choice(model.source_seconds / (RUNS if points else 1), ())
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
                    cost = path.cost + (seconds / RUNS + model.risk if ahead else seconds)
                    cost += nudge * (done >> i).bit_count()
                    ways = [(ahead, cost, path.cached)]
                    if ahead and i in points:
                        upkeep = model.upkeep(model.unit[i] * after)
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


def share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.0095 else "under 1%"
