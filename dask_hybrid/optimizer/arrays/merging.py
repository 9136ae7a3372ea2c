"""Merging the tasks that are too small to be worth scheduling.

Small units are dealt into groups in depth-first order, so that a group holds neighbouring chunks.
Each group has a level above those of the groups that it reads, so no cycle can arise. A unit whose
size does not tell its time, such as a read or a user's function, always stays a task of its own.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from dask.typing import Key

from dask_hybrid.optimizer.arrays.expansion import Origin
from dask_hybrid.optimizer.arrays.layers import SPARE_BYTES
from dask_hybrid.optimizer.arrays.operations import Kind
from dask_hybrid.optimizer.arrays.units import Unit, Units

# Work is counted in the bytes that are passed over, at about a nanosecond each.
_CALL = 2**13  # what any call of NumPy's costs
_SMALL = 2**21  # about what a cluster spends on scheduling a task
#: Less work than threads spend on that, and fewer bytes than are worth a task to avoid sending.
LIGHT = 2**17
_SPREAD = 16  # groups among which a layer is divided at least: all that a scheduler can keep busy

#: For a result that a cluster holds, its worker. None if it is not finished.
Locator = Callable[[Key], Hashable]


@dataclass(eq=False, slots=True)
class Group:
    """Tasks that will run as one.

    Attributes
    ----------
    place, serves
        Where its large inputs are, and for which requested keys it runs. Its units agree on both.
    held, halos
        The bytes of its inputs, and of its light results that go to tasks of their own.
    weight
        The bytes that its inputs were made from. Their other readers may have to wait for it.
    counts
        How many units it has of each layer, not counting light ones. None if it takes no more.
    """

    level: int
    place: Hashable = None
    serves: Hashable = None
    counts: Counter[Origin] | None = None
    work: float = 0
    held: int = 0
    halos: int = 0
    weight: float = 0
    members: list[Key] = field(default_factory=list)
    inputs: dict[Key, None] = field(default_factory=dict)


def merge(
    units: Units, requested: Collection[Key], locate: Locator | None, *, separately: bool
) -> dict[Key, Group]:
    """The group of each unit. `rewrite` describes the arguments."""
    dealer = _Dealer(units, locate)
    served = _served(units, requested) if len(requested) > 1 and (locate or separately) else {}
    may_fail: set[Key] = set()  # On a cluster, one key's failure must not spread to the others.
    for key, unit in units.all.items():
        if not may_fail.isdisjoint(unit.inputs):
            may_fail.add(key)
        if dealer.work[key] <= _SMALL:
            dealer.deal(key, unit, served.get(key) if separately or key in may_fail else None)
        elif dealer.isolate(key, unit).place is None and dealer.work[key] == math.inf:
            may_fail.add(key)
    return dealer.groups


def _served(units: Units, requested: Collection[Key]) -> dict[Key, int]:
    """For each unit, a label that is equal only where the same requested keys need it."""
    served = {key: -1 - number for number, key in enumerate(requested)}
    labels: dict[frozenset[int], int] = {}
    for key in reversed(units.all):
        found = {served[each] for each in (key, *units.readers[key]) if each in served}
        is_one = len(found) == 1
        served[key] = found.pop() if is_one else labels.setdefault(frozenset(found), len(labels))
    return served


class _Dealer:
    def __init__(self, units: Units, locate: Locator | None) -> None:
        self._nodes, self._readers, self._locate = units.nodes, units.readers, locate
        self._open: dict[Hashable, Group] = {}
        self.groups: dict[Key, Group] = {}
        self.work = {key: self._work(unit) for key, unit in units.all.items()}
        # Each reader's part of the chunks behind a result, not counting those in memory anyway.
        self._weights: dict[Key, float] = {}
        for key, unit in units.all.items():
            node, behind = self._nodes[key], sum([self._weights[need] for need in unit.inputs])
            is_made = node.task is not None and node.operation.kind is not Kind.DATA
            self._weights[key] = max(node.nbytes * is_made, behind) / (len(self._readers[key]) or 1)

    def _work(self, unit: Unit) -> float:
        nodes, work = self._nodes, 0
        if nodes[unit.members[-1]].operation.kind is Kind.DATA:
            return math.inf
        for key in unit.members:
            node = nodes[key]
            kind, _, passes = node.operation
            if kind > Kind.BRIEF:
                return math.inf
            size = node.nbytes
            if kind > Kind.SLICE:
                size = max(size, node.origin.inner, sum([nodes[x].nbytes for x in node.needs]))
            work += (size + _CALL) * passes
        return work

    def isolate(self, key: Key, unit: Unit) -> Group:
        """Give `unit` a group of its own."""
        node = self._nodes[key]
        if node.task is None:
            group = Group(0, self._locate(key) if self._locate else None)
        elif node.operation.kind is Kind.DATA:
            group = Group(0, None if self._locate else "in this process")
        else:
            group = Group(1 + max([self.groups[need].level for need in unit.inputs], default=0))
        self._add(group, key, unit)
        return group

    def deal(self, key: Key, unit: Unit, serves: Hashable) -> None:
        """Put `unit` with its latest input, or else with other units of the next level."""
        node, work = self._nodes[key], self.work[key]
        below = {self.groups[need] for need in unit.inputs}
        level = max([each.level for each in below], default=0)
        latest = [each for each in below if each.level == level]
        place = self._place(unit)
        is_halo = node.nbytes <= LIGHT and any(self.work[x] > _SMALL for x in self._readers[key])
        halo, kind = node.nbytes * is_halo, (level + 1, place, serves)
        for group in (latest[0] if len(latest) == 1 else None, self._open.get(kind)):
            if (
                group is not None
                and group.counts is not None
                and group.serves == serves
                and place in (None, group, group.place)
                and group.work + work <= SPARE_BYTES
                and group.halos + halo <= LIGHT  # Its readers can then all take its whole result.
                and (work <= LIGHT or group.counts[node.origin] * _SPREAD < node.origin.count)
                and self._can_hold(group, unit)
            ):
                break
        else:
            group = self._open[kind] = Group(*kind, Counter())
        group.work += work
        group.halos += halo
        if work > LIGHT:
            group.counts[node.origin] += 1  # type: ignore[index]
        self._add(group, key, unit)

    def _place(self, unit: Unit) -> Hashable:
        """Where a unit would best run: at its largest input, unless that is cheap to move."""
        # A copy of a persisted chunk would stay in memory, however small it is.
        sizes = {
            key: node.nbytes
            for key in unit.inputs
            if (node := self._nodes[key]).nbytes > LIGHT or node.task is None
        }
        if not sizes:
            return None
        source = self.groups[max(sizes, key=sizes.__getitem__)]
        return source if source.place is None else source.place

    def _new_inputs(self, group: Group, unit: Unit) -> list[Key]:
        return [k for k in unit.inputs if k not in group.inputs and self.groups[k] is not group]

    def _can_hold(self, group: Group, unit: Unit) -> bool:
        more = sum([self._nodes[key].nbytes for key in self._new_inputs(group, unit)])
        weight = self._new_weight(group, unit)
        return (more <= LIGHT or group.held + more <= SPARE_BYTES) and (
            not weight or group.weight + weight <= SPARE_BYTES
        )

    def _new_weight(self, group: Group, unit: Unit) -> float:
        return sum([self._weights[key] for key in unit.inputs if self.groups[key] is not group])

    def _add(self, group: Group, key: Key, unit: Unit) -> None:
        group.weight += self._new_weight(group, unit)
        for need in self._new_inputs(group, unit):
            group.inputs[need] = None
            group.held += self._nodes[need].nbytes
        group.members += unit.members
        self.groups[key] = group
