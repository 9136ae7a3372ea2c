"""From groups to the tasks that Dask runs.

A group with several outputs returns a tuple. A reader that needs little of it gets its part from a
task of its own, so that the rest is neither sent nor kept in memory.
"""

from __future__ import annotations

import hashlib
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from dask.typing import Key

from dask_hybrid.core._compat import GraphNode, Task, TaskRef, Tuple
from dask_hybrid.core.graph.program import Program
from dask_hybrid.core.graph.protocols import family
from dask_hybrid.optimizer.arrays.merging import LIGHT, Group
from dask_hybrid.optimizer.arrays.operations import DATA, Kind
from dask_hybrid.optimizer.arrays.units import Units

_Steps = list[tuple[Key, Any]]


def assemble(units: Units, groups: Mapping[Key, Group]) -> dict[Key, GraphNode]:
    outputs: dict[Group, list[Key]] = defaultdict(list)
    for key, group in groups.items():
        if key in units.kept or any(groups[each] is not group for each in units.readers[key]):
            outputs[group].append(key)
    assembly = _Assembly(units, groups)
    for group in sorted(outputs, key=operator.attrgetter("level")):
        assembly.add(group, outputs[group])
    return assembly.tasks


class _Assembly:
    def __init__(self, units: Units, groups: Mapping[Key, Group]) -> None:
        self.tasks: dict[Key, GraphNode] = {}
        self._units, self._nodes, self._groups = units, units.nodes, groups
        self._keys: dict[Group, Key] = {}
        self._tuples: dict[Group, tuple[dict[Key, int], int]] = {}  # positions, and all bytes

    def add(self, group: Group, outputs: list[Key]) -> None:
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
        # They keep the chunk's place, by which Dask orders tasks that are otherwise alike.
        place = first[1:] if type(first) is tuple else ()
        key: Any = family(first), *place, _digest(outputs, list(sources.values()))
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
