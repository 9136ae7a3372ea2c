"""From layers to the tasks that the requested keys need, each with what it does and its size."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import concatenate_axes
from dask.blockwise import Blockwise, blockwise_token
from dask.highlevelgraph import HighLevelGraph
from dask.order import order
from dask.typing import Key

from dask_hybrid.core._compat import (
    Alias,
    DataNode,
    GraphNode,
    List,
    NestedContainer,
    Task,
    TaskRef,
    _execute_subgraph,
    _identity_cast,
    parse_input,
)
from dask_hybrid.core.graph.fused import Program, toposort
from dask_hybrid.core.graph.view import as_node
from dask_hybrid.optimizer.arrays import operations
from dask_hybrid.optimizer.arrays.operations import ArrayFacts, Kind, Operation, Recognizer


class LeftToDask(Exception):
    """Dask's own optimizer must make the tasks of `graph`."""

    def __init__(self, graph: HighLevelGraph) -> None:
        self.graph = graph


@dataclass(eq=False)
class Origin:
    """The layer that a task comes from.

    Attributes
    ----------
    facts
        None unless it makes a NumPy array of a known size.
    fuses
        Whether Dask would fuse it with the one blockwise layer that reads it.
    inner
        The bytes of an array that each task makes on its way, if that is larger than its inputs.
    """

    name: str
    count: int
    facts: ArrayFacts | None
    fuses: bool = False
    inner: int = 0


@dataclass(slots=True, eq=False)
class Node:
    """A task, the keys that it reads in their order, and its result's shape, or an estimate.

    A result that a cluster holds has no task. No selection passes a shape that is not `is_exact`.
    """

    task: Any
    needs: tuple[Key, ...]
    operation: Operation
    origin: Origin
    shape: tuple[int, ...] = ()
    nbytes: int = 0
    is_exact: bool = False

    def sized(self, shape: tuple[int, ...], is_exact: bool = True) -> Node:
        if self.origin.facts:
            self.is_exact = is_exact
            self.shape, self.nbytes = shape, math.prod(shape) * self.origin.facts.itemsize
        return self


_NOWHERE = Origin("", 1, None)


def derived(key: Any, mark: str) -> tuple[Any, ...]:
    """A new key for a task that is made from that of `key`.

    It keeps the chunk's place, by which Dask orders tasks that are otherwise alike. It must not
    keep the name: in a joint graph, the layer of that name would put a whole chunk under the key.
    """
    name, *place = key if type(key) is tuple else (key,)
    return f"{name}-0", *place, mark


def sliced_shape(shape: Sequence[int], index: tuple[Any, ...]) -> tuple[int, ...]:
    lengths, sliced = iter(shape), []
    for each in index:
        if each is None:
            sliced.append(1)
        elif type(each) is slice:
            sliced.append(len(range(next(lengths, 1))[each]))
        else:
            next(lengths, 1)
    return (*sliced, *lengths)


class Expansion:
    """Builds the tasks of `graph` on demand.

    Parameters
    ----------
    written
        The graph before it was fused, on which Dask has noted the arrays' chunks.
    fusing
        The layers for which `Origin.fuses` holds.
    """

    def __init__(
        self, graph: HighLevelGraph, written: HighLevelGraph, fusing: Collection[str]
    ) -> None:
        self._written, self._recognizer = written, Recognizer()
        self._fused_away = written.layers.keys() - graph.layers.keys()
        self._blockwise: dict[Any, _BlockwiseTasks] = {}
        self._tasks: dict[Key, Any] = {}
        self._origins: dict[Key, Origin] = {}
        for name, layer in graph.layers.items():
            facts = operations.facts_of(written.layers[name])
            origin = Origin(name, len(layer), None if isinstance(facts, str) else facts)
            origin.fuses = name in fusing
            if isinstance(layer, Blockwise):
                origin.inner = self._inner_bytes(name)
            if isinstance(layer, Blockwise) and _is_regular(layer):
                self._blockwise[layer.output] = _BlockwiseTasks(layer, origin, self._recognizer)
            else:
                tasks: Any = getattr(layer, "mapping", layer)
                self._tasks.update(tasks)
                self._origins.update(dict.fromkeys(tasks, origin))

    def _inner_bytes(self, name: str) -> int:
        layers, below = self._written.layers, self._written.dependencies
        inside = toposort([name], lambda each: self._fused_away.intersection(below.get(each, ())))
        inputs = {need for each in inside for need in below.get(each, ())}.difference(inside)
        made = max(operations.chunk_bytes(layers[each]) for each in inside)
        read = (operations.chunk_bytes(layers[each]) for each in inputs if each in layers)
        return made if made > max(read, default=0) else 0

    def __contains__(self, key: Any) -> bool:
        """For tasks in Dask's old form, where any value that equals a key stands for its result."""
        if key in self._tasks:
            return True
        layer = self._blockwise.get(key[0]) if type(key) is tuple and key else None
        return layer is not None and layer.has(key)

    def nodes(self, requested: Sequence[Key]) -> dict[Key, Node]:
        """All that `requested` needs, each after its needs, and neighbouring chunks together."""
        done: dict[Key, Node] = {}
        entered: dict[Key, Node] = {}
        stack = list(reversed(requested))
        while stack:
            if (key := stack[-1]) in done:
                stack.pop()
                continue
            is_new = key not in entered
            node = entered[key] = self._node(key) if is_new else entered[key]
            if missing := [need for need in node.needs if need not in done]:
                if not is_new:  # a cycle
                    raise LeftToDask(self._written)
                stack += reversed(missing)
            else:
                done[stack.pop()] = entered.pop(key).sized(*_shape(key, node, done))
        return done

    def _node(self, key: Any) -> Node:
        if (origin := self._origins.get(key)) is None:
            family = key[0] if type(key) is tuple else key
            if (layer := self._blockwise.get(family)) is not None:
                return layer.node(key)
            if family in self._fused_away:  # The layers hid a dependency.
                raise LeftToDask(self._written)
            return Node(None, (), operations.FIXED, _NOWHERE)
        task = as_node(key, self._tasks[key], self)
        if type(task) is Alias:
            if task.target == key:
                return Node(None, (), operations.FIXED, origin)
            return Node(task, (task.target,), operations.ALIAS, origin)
        if type(task) is DataNode:
            return Node(task, (), operations.DATA, origin)
        if type(task) is not Task:
            return Node(task, tuple(task.dependencies), operations.FIXED, origin)
        needs: dict[Key, None] = {}
        is_flat = _gather(task.args, needs) & _gather(task.kwargs.values(), needs)
        operation = self._recognizer.of_flat(task) if is_flat else self._recognizer.of(task)
        return Node(task, tuple(needs), _trusted(operation, origin), origin)


def _trusted(operation: Operation, origin: Origin) -> Operation:
    """Any operation on chunks of another type may call the user's code."""
    return operation if origin.facts or operation.kind > Kind.USERS else operations.USERS


def _gather(arguments: Iterable[Any], needs: dict[Key, None]) -> bool:
    """Add the keys that `arguments` read to `needs`, and say whether they are free of functions."""
    is_flat = True
    for each in arguments:
        if isinstance(each, TaskRef):
            needs[each.key] = None
        elif isinstance(each, Alias):
            needs[each.target] = None
        elif isinstance(each, Task):
            is_flat &= _gather(each.args, needs)
            if not isinstance(each, NestedContainer) and each.func is not _identity_cast:
                _gather(each.kwargs.values(), needs)
                is_flat = False
        elif type(each) in (tuple, list):
            is_flat &= not any(map(callable, each))
        else:
            is_flat &= not (callable(each) or type(each) is dict)
    return is_flat


def _shape(key: Any, node: Node, done: Mapping[Key, Node]) -> tuple[tuple[int, ...], bool]:
    """Its shape, and whether that is exact. A layer may hold tasks that make other arrays."""
    kind, origin = node.operation.kind, node.origin
    if origin.facts is None:
        return (), False
    chunks, largest, _, is_exact = origin.facts
    source = done[node.needs[0]] if len(node.needs) == 1 else None
    if type(key) is tuple and key[0] == origin.name and len(key) == len(chunks) + 1:
        return tuple([lengths[i] for lengths, i in zip(chunks, key[1:], strict=True)]), is_exact
    if kind is Kind.ALIAS and source and source.is_exact:
        return source.shape, True
    if kind is Kind.SLICE and source:
        return sliced_shape(source.shape, node.task.args[1]), source.is_exact
    if kind is Kind.DATA:
        return getattr(node.task.value, "shape", ()), type(node.task.value) is np.ndarray
    return largest, False


def _is_regular(layer: Blockwise) -> bool:
    """Whether `_BlockwiseTasks` can build its tasks. Dask builds those of any other."""
    tokens = set(map(blockwise_token, range(len(layer.indices))))
    given = (index for source, index in layer.indices if index and source in layer.io_deps)
    return layer.task.dependencies <= tokens and all(
        set(index) <= set(layer.output_indices) for index in given
    )


class _BlockwiseTasks:
    """The tasks of one blockwise layer, which all share one function."""

    def __init__(self, layer: Blockwise, origin: Origin, recognizer: Recognizer) -> None:
        self._layer, self._origin = layer, origin
        by_token = {blockwise_token(i): each for i, each in enumerate(layer.indices)}
        task = layer.task
        if (
            len(task.dependencies) != len(task.args)
            or not all(type(each) is TaskRef for each in task.args)
            or task.func is _execute_subgraph
        ):
            tokens = [token for token in by_token if token in task.dependencies]
            function = Program(_steps(task), tokens)
            task = Task(None, function, *map(TaskRef, tokens), _data_producer=task.data_producer)
        self._task, self._sources = task, [by_token[each.key] for each in task.args]
        constants = [source for source, index in self._sources if index is None]
        self._operation = _trusted(recognizer.of(task, constants), origin)
        self._place = {name: i + 1 for i, name in enumerate(layer.output_indices)}
        gathers = any(index and not self._place.keys() >= set(index) for _, index in self._sources)
        if gathers and self._operation.kind < Kind.BRIEF:
            self._operation = operations.BRIEF

    def has(self, key: tuple[Any, ...]) -> bool:
        layer = self._layer
        return len(key) == len(layer.output_indices) + 1 and all(
            key[i] in range(layer.dims[name]) for name, i in self._place.items()
        )

    def node(self, key: tuple[Any, ...]) -> Node:
        arguments = [
            source if index is None else self._argument(source, index, key)
            for source, index in self._sources
        ]
        like, needs = self._task, {}  # type: ignore[var-annotated]
        task = Task(key, like.func, *arguments, _data_producer=like.data_producer, **like.kwargs)
        _gather(arguments, needs)
        return Node(task, tuple(needs), self._operation, self._origin)

    def _argument(self, source: Any, index: Sequence[str], key: tuple[Any, ...]) -> Any:
        layer, place = self._layer, self._place
        counts = zip(index, layer.numblocks[source], strict=True)
        if all(name in place for name in index):
            block = tuple([key[place[name]] if count > 1 else 0 for name, count in counts])
            if source in layer.io_deps:
                value = layer.io_deps[source].get(block, block)
                return value if operations.is_basic(value) else parse_input(value)
            return TaskRef((source, *block))
        choices: list[Any] = []
        for name, count in counts:
            if name in place:
                choices.append(key[place[name]] if count > 1 else 0)
            else:  # The function gets all chunks along this axis.
                repeats = 1 if layer.concatenate else layer.dims[name]
                choices.append(list(range(count)) if count > 1 else [0] * repeats)
        chunks = _nested((source,), choices)
        axes = [i for i, name in enumerate(index) if name not in place]
        return Task(None, concatenate_axes, chunks, axes) if layer.concatenate else chunks


def _nested(head: tuple[Any, ...], choices: Sequence[Any]) -> GraphNode | TaskRef:
    if not choices:
        return TaskRef(head)
    if type(choices[0]) is list:
        return List(*(_nested((*head, each), choices[1:]) for each in choices[0]))
    return _nested((*head, choices[0]), choices[1:])


def _steps(task: Task) -> list[tuple[Key, Any]]:
    """The parts of a task that Dask may have fused, in the order in which Dask would run them."""
    if task.func is not _execute_subgraph:
        return [("result", task)]
    inner, output, names, *arguments = task.args
    ranks = order({**inner, **{name: DataNode(name, None) for name in names}})
    keys = sorted(inner, key=lambda key: (key == output, ranks[key]))
    return [*zip(names, arguments, strict=True), *((key, inner[key]) for key in keys)]
