"""Merging the tasks that are too small to be worth scheduling.

Tasks that only feed each other are joined into units, as in Dask's own fusion. Small units are
dealt into groups in depth-first order, so that a group holds neighbouring chunks. Each group has a
level above those of the groups that it reads, so no cycle can arise. A unit whose size does not
tell its time, such as a read or a user's function, always stays a task of its own.

A group with several outputs becomes a task that returns a tuple. A reader that needs little of it
gets its part from a task of its own, so that the rest is neither sent nor kept in memory.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask.typing import Key

from dask_hybrid.core._compat import GraphNode, Task, TaskRef, Tuple
from dask_hybrid.core.graph.fused import Program
from dask_hybrid.core.graph.protocols import family
from dask_hybrid.optimizer.arrays.expansion import Node, Origin, derived
from dask_hybrid.optimizer.arrays.layers import SPARE_BYTES
from dask_hybrid.optimizer.arrays.operations import DATA, Kind

_LONGEST_VIEW = 8  # A view of a view is copied into each reader, which must stay linear.

# Work is counted in the bytes that are passed over, at about a nanosecond each.
_CALL = 2**13  # what any call of NumPy's costs
_SMALL = 2**21  # about what a cluster spends on scheduling a task
#: Less work than threads spend on that, and fewer bytes than are worth a task to avoid sending.
LIGHT = 2**17
_SPREAD = 16  # groups among which a layer is divided at least: all that a scheduler can keep busy

#: For a result that a cluster holds, its worker. None if it is not finished.
Locator = Callable[[Key], Hashable]

_Steps = list[tuple[Key, Any]]


class Unit(NamedTuple):
    """Tasks in their order, of which others read only the last, and the units that they read."""

    members: list[Key]
    inputs: tuple[Key, ...]


class Units:
    """The graph of `nodes`, in units.

    Attributes
    ----------
    all
        By the key of the last task, each after its inputs.
    readers
        The units that read each.
    kept
        Keys that must remain keys.
    views
        Aliases and slices that copy nothing are in no unit, since each reader can make its own.
        For each, the keys from the chunk that it is a view of up to its own.
    """

    def __init__(self, nodes: Mapping[Key, Node], kept: Collection[Key]) -> None:
        self.nodes, self.kept = nodes, set(kept)
        for key, node in nodes.items():
            if node.operation.kind is Kind.FIXED and node.task is not None:
                self.kept.update((key, *node.needs))
        self.views: dict[Key, tuple[Key, ...]] = {}
        needs = self._see_through_views()
        heads = self._heads(needs)
        members: dict[Key, list[Key]] = defaultdict(list)
        self.all: dict[Key, Unit] = {}
        self.readers: dict[Key, list[Key]] = defaultdict(list)
        for key, inputs in needs.items():
            members[head := heads.get(key, key)].append(key)
            if head is key:
                if len(members[key]) > 1:
                    read = (need for each in members[key] for need in needs[each])
                    inputs = tuple({need: None for need in read if need not in heads})
                self.all[key] = Unit(members.pop(key), inputs)
                for need in inputs:
                    self.readers[need].append(key)

    def _see_through_views(self) -> dict[Key, tuple[Key, ...]]:
        """What each task needs that is no view."""
        nodes, views, found = self.nodes, self.views, {}
        for key, node in nodes.items():
            kind, needs = node.operation.kind, node.needs
            if kind <= Kind.SLICE and len(needs) == 1 and key not in self.kept:
                path = views.get(needs[0], needs)
                is_view = kind is Kind.ALIAS or 0 < nodes[needs[0]].nbytes < 2 * node.nbytes
                if is_view and len(path) <= _LONGEST_VIEW:
                    views[key] = (*path, key)
                    continue
            if not views.keys().isdisjoint(needs):
                needs = tuple({views[need][0] if need in views else need: None for need in needs})
            found[key] = needs
        return found

    def _heads(self, needs: Mapping[Key, tuple[Key, ...]]) -> dict[Key, Key]:
        """For each task that joins its reader, the last of its unit."""
        reader: dict[Key, Key | None] = {}
        for key, inputs in needs.items():
            for need in inputs:
                reader[need] = None if need in reader else key
        reads = Counter(need for node in self.nodes.values() for need in node.needs)
        shared = {self.views.get(key, (key,))[0] for key, count in reads.items() if count > 1}
        heads: dict[Key, Key] = {}
        for key in reversed(needs):
            node, user = self.nodes[key], reader.get(key)
            kind = node.operation.kind
            if user is None or key in self.kept or kind is Kind.FIXED:
                continue
            if kind is Kind.USERS and key in shared:  # Dask keeps its key, for other graphs too.
                continue
            if kind is Kind.DATA or node.origin.fuses or len(needs[user]) == 1:
                heads[key] = heads.get(user, user)
        return heads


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
) -> dict[Key, GraphNode]:
    """The tasks that run `units`, in groups. `rewrite` describes the arguments."""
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
    return _Assembly(units, dealer.groups).tasks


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


class _Assembly:
    def __init__(self, units: Units, groups: Mapping[Key, Group]) -> None:
        self.tasks: dict[Key, GraphNode] = {}
        self._units, self._nodes, self._groups = units, units.nodes, groups
        self._keys: dict[Group, Key] = {}
        self._tuples: dict[Group, tuple[dict[Key, int], int]] = {}  # positions, and all bytes
        outputs: dict[Group, list[Key]] = defaultdict(list)
        for key, group in groups.items():
            if key in units.kept or any(groups[each] is not group for each in units.readers[key]):
                outputs[group].append(key)
        for group in sorted(outputs, key=operator.attrgetter("level")):
            self._add(group, outputs[group])

    def _add(self, group: Group, outputs: list[Key]) -> None:
        """Make the task of `group`, after those of its inputs."""
        nodes, first = self._nodes, outputs[0]
        if nodes[first].task is None:
            self._keys[group] = first
            return
        sources, steps = self._inputs(group)
        steps += self._steps(group)
        if len(steps) == 1 and all(name == key for name, key in sources.items()):
            self._keys[group], self.tasks[first] = first, nodes[first].task
            return
        # A scheduler warns if a key comes again with other inputs, so most tasks get new keys.
        key: Any = derived(first, _digest(outputs, list(sources.values())))
        kinds = (nodes[each].operation.kind for each in group.members)
        if len(outputs) > 1:
            key = f"merged-{family(group.members[0])}-{group.level}", *key[1:]
            steps.append((key, Tuple(*map(TaskRef, outputs))))
            positions = {output: i for i, output in enumerate(outputs)}
            self._tuples[group] = positions, sum([nodes[each].nbytes for each in outputs])
            for each in self._units.kept.intersection(outputs):
                self.tasks[each] = Task(each, operator.getitem, TaskRef(key), positions[each])
        elif first in self._units.kept or Kind.USERS in kinds:
            key = first
        self._keys[group] = key
        program, references = Program(steps, list(sources)), map(TaskRef, sources.values())
        # A scheduler sends a producer to any worker, which a constant gives no reason for.
        makers = (nodes[k] for k in group.members if not sources or nodes[k].operation != DATA)
        produces = any(node.task.data_producer for node in makers)
        self.tasks[key] = Task(key, program, *references, _data_producer=produces)

    def _steps(self, group: Group) -> _Steps:
        """The group's tasks, each after the views that it reads."""
        nodes, views = self._nodes, self._units.views
        steps: dict[Key, Any] = {}
        for key in group.members:
            for need in nodes[key].needs:
                if need in views:
                    for each in views[need][1:]:
                        steps[each] = nodes[each].task
            steps[key] = nodes[key].task
        return list(steps.items())

    def _inputs(self, group: Group) -> tuple[dict[Key, Key], _Steps]:
        """The key that the task reads for each of its own names, and the steps that unpack them."""
        sources: dict[Key, Key] = {}
        parts: dict[Group, list[Key]] = defaultdict(list)
        for need in group.inputs:
            source = self._groups[need]
            if need in self._units.kept:
                sources[need] = need
            elif source in self._tuples:
                parts[source].append(need)
            else:
                sources[need] = self._keys[source]
        steps: _Steps = []
        for source, needs in parts.items():
            key, positions = self._part(source, needs)
            sources[key] = key
            whole = TaskRef(key)
            steps += [(n, Task(None, operator.getitem, whole, positions[n])) for n in needs]
        return sources, steps

    def _part(self, source: Group, needs: list[Key]) -> tuple[Key, dict[Key, int]]:
        """The key of a tuple that has `needs` and little else, and their positions in it."""
        whole, (positions, total) = self._keys[source], self._tuples[source]
        needed = sum([self._nodes[need].nbytes for need in needs])
        if total - needed <= max(needed / 8, LIGHT):
            return whole, positions
        chosen = [positions[need] for need in needs]
        key = f"part-{family(whole)}", _digest(whole, chosen)
        picked = Tuple(*(Task(None, operator.getitem, TaskRef(whole), each) for each in chosen))
        self.tasks[key] = Task(key, Program([(key, picked)], [whole]), TaskRef(whole))
        return key, {need: i for i, need in enumerate(needs)}


def _digest(*values: Any) -> str:
    return hashlib.md5(repr(values).encode(), usedforsecurity=False).hexdigest()
