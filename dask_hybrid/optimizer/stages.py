"""Grouping tasks into stages, so that each decision is made once for all partitions.

`dh.cache`, `dh.optimize` and the stream's plan all read a graph through `Stages`.
"""

from __future__ import annotations

import itertools
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from dask.blockwise import Blockwise, optimize_blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from tlz import groupby

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key, family
from dask_hybrid.core.graph.reading import is_fused, unfuse, unwrapped
from dask_hybrid.core.graph.view import Annotations, as_node, resolve, specimens
from dask_hybrid.functions.step import step_of
from dask_hybrid.optimizer.pipeline.callees import NOTHING, Callees, PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op, read_op
from dask_hybrid.optimizer.pipeline.planner import Profile

#: The origin of tasks from blockwise layers, which Dask fuses also where they have several inputs.
BLOCKWISE = "blockwise"


class Elementwise(MaterializedLayer):
    """The tasks of a dataframe's blockwise expression."""


class Graph:
    """The tasks behind `requested`, of which those of blockwise layers stay unbuilt.

    Attributes
    ----------
    tasks
        Those that are built. `task` builds a single one of a layer in `unbuilt`.
    annotations
        By key, or by name for a blockwise layer.
    origins
        For a task taken out of a fused one, the key of that; or else `BLOCKWISE`, or nothing.
    futures
        Results that a cluster already holds.
    """

    def __init__(
        self, graph: HighLevelGraph, requested: Collection[Key], scanner: PurityScanner
    ) -> None:
        self.requested, self._scanner = set(requested), scanner
        self.tasks: dict[Key, GraphNode] = {}
        self.unbuilt: dict[str, Blockwise] = {}
        self.annotations: dict[Key, Annotations] = {}
        self.origins: dict[Key, Key] = {}
        self.futures: dict[Key, Any] = {}
        for layer in graph.layers.values():
            if _can_wait(layer):
                self.unbuilt[layer.output] = layer  # type: ignore[attr-defined, assignment]
            else:
                for key, task in getattr(layer, "mapping", layer).items():
                    self._add(key, task, layer, graph)

    def _add(self, key: Key, task: Any, layer: Layer, graph: HighLevelGraph) -> None:
        if isinstance(task, TaskRef) and task.key == key:
            self.futures[key] = task
            return
        if not isinstance(task, GraphNode):
            task = as_node(key, task, graph.get_all_external_keys())
        if isinstance(task, Alias) and task.target == key:
            return
        if isinstance(layer, Blockwise | Elementwise):
            self.origins[key] = BLOCKWISE
        task = unwrapped(task)
        parts = [(key, task)]
        if is_fused(task) and self._scanner.scan(task).has_declared:
            parts = list(unfuse(key, task))
        elif _takes_literal(key, task) and (step := step_of(task.func)) and step.movable:
            parts = _split_input(key, task)
        if len(parts) > 1:
            self.origins.update((part, key) for part, _ in parts)
        self.tasks.update(parts)
        if layer.annotations:
            values = resolve(layer.annotations, key)
            self.annotations.update((part, values) for part, _ in parts)

    def layer_of(self, key: Key) -> Blockwise | None:
        """The unbuilt layer that makes `key`, if one does."""
        return self.unbuilt.get(key[0]) if type(key) is tuple and key else None

    def task(self, key: Key, *, build_layer: bool = False) -> GraphNode | None:
        """The task that makes `key`; None if it is outside the graph."""
        if (layer := self.layer_of(key)) is None:
            return self.tasks.get(key)
        if not build_layer and not layer.is_materialized():
            layer = layer.cull({key}, ())[0]  # type: ignore[assignment]
        return layer[key]  # type: ignore[index]

    def origin(self, key: Key) -> Key | None:
        return BLOCKWISE if self.layer_of(key) is not None else self.origins.get(key)

    def annotations_of(self, key: Key) -> Annotations | None:
        if (layer := self.layer_of(key)) is None:
            return self.annotations.get(key)
        return layer.annotations and resolve(layer.annotations, key)


def _takes_literal(key: Key, task: Any) -> bool:
    """Whether this is ``delayed(function)(data)``."""
    is_call = type(key) is not tuple and type(task) is Task and not task.dependencies
    return is_call and bool(task.args) and not isinstance(task.args[0], GraphNode)


def _split_input(key: Key, task: Task) -> list[tuple[Key, GraphNode]]:
    """Give the first argument a key of its own, so that the function can move."""
    data, *others = task.args
    name = f"input-{uuid.uuid4().hex}"
    call = Task(key, task.func, TaskRef(name), *others, **task.kwargs)
    return [(name, DataNode(name, data)), (key, call)]


def _can_wait(layer: Layer) -> bool:
    return (
        isinstance(layer, Blockwise)
        and layer.output_blocks is None
        and not any(each.produces_keys for each in layer.io_deps.values())
        and not any(
            isinstance(value, GraphNode) and value.dependencies for value, _ in layer.indices
        )
        and all(isinstance(k, str) and k.startswith("__dask") for k in layer.task.dependencies)
        and len(layer) > 0
    )


def _fuse_pure_layers(
    graph: HighLevelGraph, requested: Collection[Key], scanner: PurityScanner
) -> HighLevelGraph:
    """Let Dask fuse the blockwise layers that hold nothing of the user's, as it would anyway."""
    blockwise = {name: it for name, it in graph.layers.items() if isinstance(it, Blockwise)}
    if len(blockwise) < 2:
        return graph
    keep = set(map(family, requested))
    for name, layer in blockwise.items():
        if layer.annotations or scanner.has_user_code(*specimens(name, layer)):
            keep |= {name, *graph.dependencies[name]}
    fused = optimize_blockwise(graph, keys=list(keep))
    for name, layer in fused.layers.items():
        if name in blockwise and layer is not blockwise[name]:
            layer.annotations = None  # a new layer takes those of an enclosing dask.annotate
    return fused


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
    is_delayed: bool = False  # a delayed object needs it, so Dask would not fuse it
    profile: Profile | None = None  # of one task, once the plan has found one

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
    """The stages of a graph, each after its inputs. The layers in `kept` are in no fused one."""

    def __init__(
        self,
        layers: HighLevelGraph,
        requested: Collection[Key],
        scanner: PurityScanner,
        kept: Collection[str] = (),
    ) -> None:
        layers = _fuse_pure_layers(layers, [*requested, *kept], scanner)
        self.graph, self._scanner = Graph(layers, requested, scanner), scanner
        self._needs: dict[Any, Sequence[Any]] = {}
        roots = dict.fromkeys(map(self._node, sorted(self.graph.requested, key=str)))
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
        return [_Unbuilt(name)] if name in self.graph.unbuilt else self._families.get(name, [None])

    @cached_property
    def _families(self) -> dict[Any, list[Key]]:
        keys = itertools.chain(self.graph.tasks, self.graph.futures)
        named = groupby(family, (key for key in keys if type(key) is tuple))
        return {name: list(map(self._node, each)) for name, each in named.items()}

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
                name = node[0] if type(node) is tuple and node else None
                # The partitions of one collection must all get one order, whatever feeds them.
                whole = by_name and name is not None and found.steps
                inputs = None if whole else frozenset(likeness[n] for n in self._needs[node])
                notes = graph.annotations.get(node)
                signature = name, inputs, _likeness(task, found), notes and _placement(notes)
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
