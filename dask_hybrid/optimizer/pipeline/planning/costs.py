"""What the planner knows about a chain of steps, and what it expects each plan to cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

#: Another order gives other values, which a gain within the noise of a sample does not justify.
LEAST_GAIN = 0.03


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
    items: float = 1.0  # elements that enter it; 1 for a step that takes a whole partition
    obstacle: str | None = None  # what it was seen to do that rules out caching at or after it
    chance: str | None = None  # why it may be random, which rules out the points that nobody forces
    storable: bool = True  # False for a result that can be read only once
    finished: bool = True  # False: it outran the budget, so `seconds` is a lower bound

    @property
    def growth(self) -> float:
        """Output over input."""
        ratio = max(self.size_out, 1.0) / max(self.size_in, 1.0)
        # Small differences are mostly the noise of estimating Python objects.
        return 1.0 if 0.98 < ratio < 1.02 else ratio


@dataclass(frozen=True)
class Prices:
    """The cost of the result cache, in seconds for one partition."""

    runs: int = 5  # one writes and the others read
    write_overhead: float = 4e-3
    read_overhead: float = 2e-3
    write_speed: float = 0.5e9  # bytes a second
    read_speed: float = 1.5e9
    # Each step inside a cache entry is one more whose edit loses it. This share of the chain's
    # time, spread over its steps, makes the earlier of two equally good points win.
    edit_risk: float = 0.02

    def write(self, size: float) -> float:
        return self.write_overhead + size / self.write_speed

    def read(self, size: float) -> float:
        return self.read_overhead + size / self.read_speed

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

    def cost(self, order: Sequence[int], cached: int = 0) -> float:
        """Mean seconds a run, with the result of the first `cached` steps in the cache."""
        steps = self.walk(order)
        before = self.source_seconds + sum(seconds for seconds, _ in steps[:cached])
        after = sum(seconds for seconds, _ in steps[cached:])
        if not cached:
            return before + after
        upkeep = self.prices.upkeep(steps[cached - 1][1])
        return before / self.prices.runs + upkeep + self.risk * cached + after
