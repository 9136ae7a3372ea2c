"""Grouping tasks into stages, so that each decision is made once for all partitions.

`Lineage` adds what follows for a stage from all that is upstream of it.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import iscoroutinefunction
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.blockwise import Blockwise

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.view import Annotations, Graph
from dask_hybrid.core.graph.walking import start_of
from dask_hybrid.core.hashing.code import code_digest
from dask_hybrid.optimizer.pipeline.callees import NOTHING, Callees, PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op, order_error, read_op, without_keys

if TYPE_CHECKING:
    from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

_ON_CLUSTER = "its input is held by the cluster and has no fingerprint; optimize before persist"
_SCALARS = frozenset({int, float, str})


@dataclass(eq=False)
class Stage:
    """Tasks that call the same functions on like inputs: a layer, or one link of many chains."""

    key: Key  # of the task that stands for them all
    task: GraphNode
    callees: Callees
    annotations: Annotations | None
    layer: Blockwise | None = None  # if they are unbuilt
    members: list[Key] = field(default_factory=list)  # if they are built
    inputs: dict[Stage, None] = field(default_factory=dict)
    consumers: dict[Stage, None] = field(default_factory=dict)
    requested: bool = False
    external: bool = False  # some read data that a cluster holds
    previous: Stage | None = None  # the stage that feeds it one to one, and feeds nothing else

    @cached_property
    def op(self) -> Op:
        return read_op(self.key, self.task, self.callees)

    @property
    def size(self) -> int:
        return len(self.layer if self.layer is not None else self.members)

    @property
    def is_data(self) -> bool:
        return isinstance(self.task, DataNode | Alias)

    @cached_property
    def is_shuffle(self) -> bool:
        """Whether it is part of a P2P shuffle, which the scheduler knows by its keys."""
        callees = getattr(self.task, "func", None), *self.callees.unknown
        modules = (str(getattr(each, "__module__", None)) for each in callees)
        return any(module.startswith("distributed.shuffle") for module in modules)

    @cached_property
    def rigid(self) -> bool:
        """Whether the scheduler or the worker treats the task in a way of its own."""
        task = self.task
        if not isinstance(task, Task) or isinstance(task, NestedContainer):
            return False
        return type(task) is not Task or iscoroutinefunction(task.func) or self.is_shuffle

    @cached_property
    def as_plumbing(self) -> Stage:
        """The stage of a task that a pass adds beside these, and that only passes a value on."""
        return Stage(self.key, Alias(self.key), NOTHING, None, self.layer, self.members)  # type: ignore[arg-type]

    def keys(self) -> Sequence[Key]:
        return self.members if self.layer is None else sorted(self.layer.get_output_keys())


class _Unbuilt(NamedTuple):
    layer: str
    kind: type = Blockwise  # so that it equals no key


class Stages:
    """The stages of a graph, each after its inputs."""

    def __init__(self, graph: Graph, scanner: PurityScanner) -> None:
        self.graph, self._scanner = graph, scanner
        self._families: dict[Any, list[Key]] | None = None
        self._needs: dict[Any, Sequence[Any]] = {}
        roots = dict.fromkeys(map(self._node, sorted(graph.requested, key=str)))
        nodes = toposort([root for root in roots if root is not None], self._find_needs)
        if not self._group(nodes, by_name=True):
            self._group(nodes, by_name=False)
        for root in roots:
            if root is not None:
                self._of[root].requested = True
        uses = Counter(need for needs in self._needs.values() for need in needs)
        for stage in self.all:
            if self._is_linked(stage, uses):
                (stage.previous,) = stage.inputs

    def of(self, key: Key) -> Stage:
        return self._of.get(key) or self._of[self._node(key)]

    def extend(self, ops: Sequence[Op], annotations: Annotations | None) -> list[Stage]:
        """Add stages without tasks, for `ops` that a stream applies to each requested result."""
        inputs = [stage for stage in self.all if stage.requested]
        external = any(self._node(key) is None for key in self.graph.requested)
        for op in ops:
            stage = Stage(op.name, DataNode(op.name, op.subject), Callees(op.inner), annotations)
            stage.op, stage.inputs, stage.external = op, dict.fromkeys(inputs), external
            self.all.append(stage)
            inputs, external = [stage], False
        return self.all[-len(ops) :]

    def runs(self) -> list[list[Stage]]:
        """The longest one-to-one chains. Every stage is in one."""
        ends: dict[Stage, list[Stage]] = {}
        for stage in self.all:
            run = ends.pop(stage.previous) if stage.previous else []
            run.append(stage)
            ends[stage] = run
        return list(ends.values())

    def _node(self, key: Any) -> Any:
        if self.graph.layer_of(key) is not None:
            return _Unbuilt(key[0])
        return key if key in self.graph.tasks else None

    def _find_needs(self, node: Any) -> Sequence[Any]:
        if type(node) is not _Unbuilt:
            needs = list(map(self._node, self.graph.tasks[node].dependencies))
        else:
            layer, needs = self.graph.unbuilt[node.layer], []
            for value, index in layer.indices:
                if isinstance(value, TaskRef):
                    needs.append(self._node(value.key))
                elif index is not None and value not in layer.io_deps:
                    needs += self._family(value)  # type: ignore[arg-type]
        self._needs[node] = needs
        return [need for need in needs if need is not None]

    def _family(self, name: str) -> Sequence[Any]:
        if name in self.graph.unbuilt:
            return [_Unbuilt(name)]
        if self._families is None:
            self._families = defaultdict(list)
            for key in itertools.chain(self.graph.tasks, self.graph.futures):
                if type(key) is tuple and key:
                    self._families[key[0]].append(self._node(key))
        return self._families.get(name) or [None]

    def _group(self, nodes: list[Any], *, by_name: bool) -> bool:
        """False if the stages would form a cycle."""
        graph = self.graph
        numbers: dict[Any, int] = {}
        likeness: dict[Any, Any] = {None: -1}
        callees: dict[Any, Callees] = {}
        for node in nodes:
            signature: Any = node
            if type(node) is not _Unbuilt:
                task = graph.tasks[node]
                found = callees[node] = self._scanner.scan(task)
                family = node[0] if type(node) is tuple and node else None
                # The partitions of one collection must all get one order, whatever feeds them.
                whole = by_name and family is not None and found.steps
                inputs = None if whole else frozenset(likeness[n] for n in self._needs[node])
                notes = graph.annotations.get(node)
                signature = family, inputs, _likeness(task, found), notes and _placement(notes)
            likeness[node] = numbers.setdefault(signature, len(numbers))

        # Delayed chains that start alike and go different ways are separate from the start.
        futures: dict[Any, set[int]] = defaultdict(set)
        for node in reversed(nodes):
            if not isinstance(node, tuple):
                signature = (
                    likeness[node],
                    frozenset(futures.pop(node, ())),
                    node in graph.requested,
                )
                likeness[node] = numbers.setdefault(signature, len(numbers))
            for need in self._needs[node]:
                if not isinstance(need, tuple):
                    futures[need].add(likeness[node])

        stages: dict[int, Stage] = {}
        self._of: dict[Any, Stage] = {}
        for node in nodes:
            if (stage := stages.get(likeness[node])) is None:
                stage = stages[likeness[node]] = self._new_stage(node, callees.get(node))
            self._of[node] = stage
            if stage.layer is None:
                stage.members.append(node)
            for need in self._needs[node]:
                if need is None:
                    stage.external = True
                else:
                    stage.inputs[self._of[need]] = self._of[need].consumers[stage] = None
        self.all: list[Stage] = toposort(stages.values(), lambda stage: stage.inputs)
        place = {stage: i for i, stage in enumerate(self.all)}
        return all(place[each] < place[stage] for stage in self.all for each in stage.inputs)

    def _new_stage(self, node: Any, callees: Callees | None) -> Stage:
        graph, layer, key = self.graph, None, node
        if type(node) is _Unbuilt:
            layer = graph.unbuilt[node.layer]
            key = (node.layer, *[0] * len(layer.output_indices))
        task = graph.task(key)
        assert task is not None
        callees = callees or self._scanner.scan(task)
        return Stage(key, task, callees, graph.annotations_of(key), layer)

    def _is_linked(self, stage: Stage, uses: Counter[Any]) -> bool:
        if len(stage.inputs) != 1 or stage.external or len(stage.task.dependencies) != 1:
            return False
        (source,) = stage.inputs
        if source.requested or len(source.consumers) != 1 or source.size != stage.size:
            return False
        needs = [self.graph.tasks[key].dependencies for key in stage.members]
        if any(len(each) != 1 for each in needs) or len(set(needs)) != len(needs):
            return False
        return all(uses[key] == 1 for key in source.members)


def _likeness(task: GraphNode, callees: Callees) -> tuple[Any, ...]:
    """Equal for tasks that may be treated alike. A closure made in a loop counts by its code."""
    function = getattr(task, "func", None)
    while type(function) is partial:
        function = function.func
    return (
        type(task),
        id(getattr(function, "__code__", function)),
        min(len(task.dependencies), 2),
        callees.steps,
        callees.hybrids,
        *(id(getattr(each, "__code__", each)) for each in callees.unknown),
        bool(callees.library),
        callees.one_shot,
    )


def _placement(annotations: Annotations) -> str:
    # A priority may differ for each task, and says nothing about what the task is.
    return repr([item for item in annotations.items() if item[0] != "priority"])


def check_after(stages: Sequence[Stage]) -> None:
    """Raise ValueError if a step is upstream of one that it must follow, and downstream of none."""
    if not any(step.after for stage in stages for step in stage.callees.steps):
        return
    functions = [
        stage.op.function if stage.op.step or not stage.callees.steps else stage.callees.steps[0]
        for stage in stages
    ]
    found: dict[int, set[Stage]] = {}
    for stage, function in zip(stages, functions, strict=True):
        for predecessor in (each for step in stage.callees.steps[:1] for each in step.after):
            if id(predecessor) not in found:
                found[id(predecessor)] = {stages[i] for i in predecessor.find(functions)}
            named = found[id(predecessor)]
            if not named or _nearest(stage.inputs, "inputs", named):
                continue
            if late := _nearest([stage], "consumers", named):
                raise order_error(function, functions[stages.index(late)], functions)


def _nearest(start: Iterable[Stage], direction: str, wanted: set[Stage]) -> Stage | None:
    queue = list(start)
    seen = set(queue)
    for stage in queue:
        if stage in wanted:
            return stage
        further = [each for each in getattr(stage, direction) if each not in seen]
        seen.update(further)
        queue += further
    return None


class Lineage:
    """Answers for any stage, each worked out once and only when asked."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._names: dict[Stage, str] = {}
        self._obstacles: dict[Stage, str | None] = {}
        #: Obstacles to caching that only a fingerprint or a sample shows.
        self.discovered: dict[Stage, str] = {}

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        # A graph with no step is planned without the time that this takes to import.
        from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

        return Fingerprinter()

    @cached_property
    def _unrepeatable(self) -> set[Stage]:
        return self._at_or_behind(lambda stage: not stage.op.trusted or stage.rigid)

    @cached_property
    def _random(self) -> set[Stage]:
        return self._at_or_behind(lambda stage: any(step.random for step in stage.callees.steps))

    @cached_property
    def _before_shuffle(self) -> set[Stage]:
        fed = (each for stage in self._stages.all if stage.is_shuffle for each in stage.inputs)
        return set(toposort(fed, lambda stage: stage.inputs))

    def _at_or_behind(self, applies: Callable[[Stage], bool]) -> set[Stage]:
        found: set[Stage] = set()
        for stage in self._stages.all:
            if not found.isdisjoint(stage.inputs) or applies(stage):
                found.add(stage)
        return found

    def can_rerun(self, stage: Stage) -> bool:
        """Whether `stage` and all upstream of it may be run an extra time."""
        return stage not in self._unrepeatable

    def is_repeatable(self, stage: Stage) -> bool:
        """Whether such an extra run also gives the same values."""
        return self.can_rerun(stage) and stage not in self._random

    def feeds_shuffle(self, stage: Stage) -> bool:
        return stage in self._before_shuffle

    def obstacle(self, stage: Stage) -> str | None:
        """Why the results of `stage` cannot be cached. Ask once those upstream are planned."""
        for each in _unknown(stage, self._obstacles):
            self._obstacles[each] = self.obstacle_above(each) or self.own_obstacle(each)
        return self._obstacles[stage]

    def obstacle_above(self, stage: Stage) -> str | None:
        found = next(filter(None, map(self.obstacle, stage.inputs)), None)
        return found or (_ON_CLUSTER if stage.external else None)

    def own_obstacle(self, stage: Stage) -> str | None:
        return stage.op.cache_obstacle or self.discovered.get(stage)

    def name(self, stage: Stage) -> str:
        """The name of the stage's profile. It changes with its code, arguments and input."""
        for each in _unknown(stage, self._names):
            inputs = sorted(self._names[above] for above in each.inputs)
            parts = self._digest(each), inputs
            self._names[each] = hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
        return self._names[stage]

    def _digest(self, stage: Stage) -> bytes | str:
        if stage in self._exact:
            digest, _, refusal = self.fingerprinter.of(without_keys(self._representative(stage)))
            if digest:
                return digest
            self.discovered[stage] = f"{stage.op.name} cannot be fingerprinted: {refusal}"
        return stage.op.name + code_digest(*stage.callees.unknown, *stage.callees.steps)

    @cached_property
    def _exact(self) -> set[Stage]:
        """The steps, and what is trusted on the way to them. Only the code of the rest counts.

        An undeclared function's state may change with every call, and data is slow to hash.
        """
        steps = (stage for stage in self._stages.all if stage.callees.steps and stage.op.trusted)
        return set(toposort(steps, lambda stage: [s for s in stage.inputs if s.op.trusted]))

    def _representative(self, stage: Stage) -> GraphNode:
        """The same task of the stage in every process, though keys and their order are random."""
        tasks = self._stages.graph.tasks
        if len(stage.members) < 2:
            return stage.task
        keys: list[Any] = stage.members
        if all(type(key) is tuple and all(type(i) is int for i in key[1:]) for key in keys):
            return tasks[min(keys, key=lambda key: key[1:])]
        return min(map(tasks.__getitem__, keys), key=_sort_key)


def _unknown(stage: Stage, known: Container[Stage]) -> list[Stage]:
    """`stage` and those upstream of it, each after its inputs, as far as they are not `known`."""
    roots = [] if stage in known else [stage]
    return toposort(roots, lambda each: [above for above in each.inputs if above not in known])


def _sort_key(value: Any, depth: int = 4) -> str:
    """A quick description of a task's arguments, which mostly tells it from its like."""
    if type(value) is Task and _SCALARS.issuperset(map(type, value.args)) and not value.kwargs:
        return repr(value.args)
    if isinstance(value, str | bytes):
        return repr(value[:200])
    if isinstance(value, int | float | PurePath | slice):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return repr((value.shape, value.flat[:: max(1, value.size // 16)].tobytes()))
    if isinstance(value, Task):
        value = [*value.args, *value.kwargs.values()]
    elif isinstance(value, dict):
        value = start_of(value.values(), 8)
    elif hasattr(type(value), "iloc"):
        return repr(np.asarray(value.iloc[:1]).tolist())
    elif isinstance(value, DataNode):
        value = [value.value]
    elif not isinstance(value, list | tuple):
        value = [] if callable(value) else start_of(getattr(value, "__dict__", {}).values(), 8)
    return ",".join(_sort_key(part, depth - 1) for part in value[:8]) if depth else ""
