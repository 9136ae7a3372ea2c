"""Finding the cheapest order and cache point of a chain.

The bytes that enter a step depend on which steps came before it and not on their order, so this
is a shortest path through the sets of finished steps. Up to ten neighbouring movable steps, every
set is visited. Up to 32, each length keeps the sets whose lower bound is least. Beyond that, the
steps are sorted by Smith's rule, as far as their constraints allow.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask_hybrid.optimizer.pipeline.planning.costs import CostModel, Rule

_EXACT, _SEARCHED = 10, 32
_EFFORT = 250_000  # sets kept, times the cube of the steps


class SearchResult(NamedTuple):
    cost: float
    order: tuple[int, ...]
    cached: int = 0  # how many steps of `order` come before the cache point; 0: there is none


def segments(movable: Sequence[bool]) -> list[range]:
    """The runs of movable steps. Each other step is a run of its own."""
    starts = [i for i in range(len(movable)) if not (i and movable[i] and movable[i - 1])]
    return [range(a, b) for a, b in zip(starts, [*starts[1:], len(movable)], strict=False)]


def search(
    model: CostModel, rules: Sequence[Rule], movable: Sequence[bool], points: Sequence[bool]
) -> tuple[SearchResult, SearchResult | None]:
    """The best plan with no cache point, and the best with one right after a step in `points`."""
    parts = segments(movable)
    volumes, plain = [1.0], []
    for part in parts:
        plain.append(_Segment(model, rules, part, volumes[-1]).best(None))
        volume = volumes[-1]
        for index in part:
            volume *= model.growth[index]
        volumes.append(volume)
    orders = [choice.order if choice else tuple(p) for choice, p in zip(plain, parts, strict=True)]
    costs = [choice.cost if choice else 0.0 for choice in plain]
    written = tuple(index for order in orders for index in order)

    best: tuple[float, range, SearchResult] | None = None
    before, after = model.source_seconds, sum(costs)
    for part, volume, cost in zip(parts, volumes, costs, strict=False):
        after -= cost
        if any(points[i] for i in part) and (
            inside := _Segment(model, rules, part, volume).best(points)
        ):
            total = before / model.prices.runs + model.risk * part.start + inside.cost + after
            if best is None or total < best[0]:
                best = total, part, inside
        if any(rules[index].blocks_cache for index in part):
            break
        before += cost

    uncached = SearchResult(model.cost(written), written)
    if best is None:
        return uncached, None
    _, part, inside = best
    order = (*written[: part.start], *inside.order, *written[part.stop :])
    cached = part.start + inside.cached
    return uncached, SearchResult(model.cost(order, cached), order, cached)


class _Path(NamedTuple):
    cost: float
    volume: float
    order: tuple[int, ...]
    cached: int


class _Segment:
    """One run of steps that may trade places, numbered from 0."""

    def __init__(self, model: CostModel, rules: Sequence[Rule], part: range, volume: float) -> None:
        self.model, self.part, self.volume = model, part, volume
        self.rate = model.rate[part.start : part.stop]
        self.growth = model.growth[part.start : part.stop]
        self.after = [[j - part.start for j in rules[i].after if j in part] for i in part]
        self.needs = [sum(1 << j for j in earlier) for earlier in self.after]
        self.blocks = [bool(rules[i].blocks_cache) for i in part]
        # With no constraints, this order is the best one (Smith's rule).
        self.ranked = sorted(
            range(len(part)), key=lambda i: (self.growth[i] - 1) / max(self.rate[i], 1e-300)
        )

    def best(self, points: Sequence[bool] | None) -> SearchResult | None:
        """The cheapest order; given `points`, the cheapest that has a cache point."""
        if len(self.part) > _SEARCHED:
            return self._sorted(points)
        start = {0: _Path(0.0, self.volume, (), 0)}
        # `ahead` holds paths that have yet to reach their cache point.
        ahead, behind = (start, {}) if points else ({}, start)
        for _ in self.part:
            behind = self._extend(behind, None, behind_too={})
            ahead = self._extend(ahead, points, behind_too=behind)
            ahead, behind = self._prune(ahead, 1 / self.model.prices.runs), self._prune(behind, 1)
        if not behind:
            return None
        (path,) = behind.values()
        return SearchResult(path.cost, tuple(self.part[i] for i in path.order), path.cached)

    def _sorted(self, points: Sequence[bool] | None) -> SearchResult | None:
        rank = {i: place for place, i in enumerate(self.ranked)}
        urged = dict(rank)  # A step is as urgent as the most urgent one that waits for it.
        for i in reversed(range(len(self.part))):
            for j in self.after[i]:
                urged[j] = min(urged[j], urged[i])
        priorities: list[dict[int, Any]] = [{i: i for i in rank}, rank, urged]
        if points:  # Also with all that may be cached first.
            priorities += [{i: (self.blocks[i], each[i]) for i in each} for each in priorities]
        found = (self._priced(self._by_priority(each), points) for each in priorities)
        return min(filter(None, found), key=lambda each: each.cost, default=None)

    def _by_priority(self, priority: dict[int, Any]) -> list[int]:
        waiting = [len(earlier) for earlier in self.after]
        followers: list[list[int]] = [[] for _ in self.part]
        for i, earlier in enumerate(self.after):
            for j in earlier:
                followers[j].append(i)
        ready = sorted((priority[i], i) for i, count in enumerate(waiting) if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for i in followers[order[-1]]:
                waiting[i] -= 1
                if not waiting[i]:
                    heapq.heappush(ready, (priority[i], i))
        return order

    def _priced(self, order: list[int], points: Sequence[bool] | None) -> SearchResult | None:
        """The cost of `order`; given `points`, with the best of those that it can reach."""
        model, volume, spent, blocked = self.model, self.volume, 0.0, False
        savings = []  # for each cache point: what it adds to the cost, and its place
        for count, i in enumerate(order, 1):
            spent += self.rate[i] * volume
            volume *= self.growth[i]
            blocked = blocked or self.blocks[i]
            if points and points[self.part[i]] and not blocked:
                upkeep = model.prices.upkeep(model.unit[self.part[i]] * volume)
                saved = spent * (1 - 1 / model.prices.runs)
                savings.append((upkeep + model.risk * count - saved, count))
        if points and not savings:
            return None
        added, cached = min(savings, default=(0.0, 0))
        return SearchResult(spent + added, tuple(self.part[i] for i in order), cached)

    def _extend(
        self, paths: dict[int, _Path], points: Sequence[bool] | None, behind_too: dict[int, _Path]
    ) -> dict[int, _Path]:
        model = self.model
        weight, risk = (1 / model.prices.runs, model.risk) if points else (1.0, 0.0)
        nudge = model.written * 1e-12  # among equals, the order nearest to the written one wins
        longer: dict[int, _Path] = {}
        for done, path in paths.items():
            for i, needs in enumerate(self.needs):
                now = done | 1 << i
                if now == done or needs & ~done or (points and self.blocks[i]):
                    continue
                cost = path.cost + weight * self.rate[i] * path.volume + risk
                cost += nudge * (done >> i).bit_count()
                volume = path.volume * self.growth[i]
                if now not in longer or cost < longer[now].cost:
                    longer[now] = _Path(cost, volume, (*path.order, i), path.cached)
                if points and points[self.part[i]]:
                    cost += model.prices.upkeep(model.unit[self.part[i]] * volume)
                    if now not in behind_too or cost < behind_too[now].cost:
                        order = (*path.order, i)
                        behind_too[now] = _Path(cost, volume, order, len(order))
        return longer

    def _prune(self, paths: dict[int, _Path], weight: float) -> dict[int, _Path]:
        width = max(2, _EFFORT // len(self.part) ** 3)
        if len(self.part) <= _EXACT or len(paths) <= width:
            return paths

        def bound(item: tuple[int, _Path]) -> float:
            done, path = item
            cost, volume = path.cost, path.volume * weight
            for i in self.ranked:
                if not done >> i & 1:
                    cost += self.rate[i] * volume
                    volume *= self.growth[i]
            return cost

        return dict(heapq.nsmallest(width, paths.items(), key=bound))
