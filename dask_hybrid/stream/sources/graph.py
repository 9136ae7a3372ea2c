"""The tasks that make a source's partitions. The prefetcher takes each piece's tasks from here.

A task that only one partition needs travels with it. A *shared* one, which several need, is
computed on its first use in an epoch and held until its last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dask.delayed import Delayed
from dask.sizeof import sizeof

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, Task, TaskRef
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import toposort
from dask_hybrid.core.graph.view import placement_of, resolve, tasks_of
from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.stream.stages import seeding
from dask_hybrid.stream.stages.blocks import Piece

_SMALL = 100_000  # bytes of shared data that may as well go with every task
_FEW_INPUTS = 4  # a task with more gathers work that is not worth repeating


@dataclass(eq=False)
class SourceGraph:
    """
    Attributes
    ----------
    futures
        Results that a cluster already holds.
    placement
        The annotations that say where the tasks run. None if no one worker can run them all.
    rereads
        A task without side effects that at most this many partitions need is run for each.
    """

    partitions: Sequence[Delayed] = ()
    tasks: dict[Key, GraphNode] = field(default_factory=dict)
    futures: dict[Key, Any] = field(default_factory=dict)
    placement: dict[str, Any] | None = field(default_factory=dict)
    retries: int = 0
    rereads: int = 1

    @cached_property
    def keys(self) -> list[Key]:
        return [partition.key for partition in self.partitions]

    @cached_property
    def order(self) -> list[Key]:
        """All the keys, each after its inputs."""
        return toposort(self.keys, self.inputs_of)

    @cached_property
    def numbers(self) -> dict[Key, int]:
        """A name for each task that, unlike its key, is the same in every process."""
        return {key: number for number, key in enumerate(self.order)}

    @cached_property
    def is_computed_whole(self) -> bool:
        """Whether a cluster must compute the partitions, together and as they are."""
        # A peer-to-peer shuffle places its own outputs, and each can be fetched only once.
        is_p2p = any(str(key).startswith("shuffle-barrier") for key in self.order)
        return is_p2p or self.placement is None

    @cached_property
    def shared(self) -> set[Key]:
        return set(self.keys) if self.is_computed_whole else self._find_shared()

    def piece(self, partition: int) -> Piece:
        key = self.keys[partition]
        if key in self.shared or key not in self.tasks:
            return Piece(partition, {f"partition-{partition}": Alias("", key)}, (key,))  # type: ignore[arg-type]
        return Piece(partition, *self.subgraph(key))

    def subgraph(self, key: Key) -> tuple[dict[Key, GraphNode], tuple[Key, ...]]:
        """The tasks that make `key`, in order, and the shared results and futures they read."""

        def is_input(each: Key) -> bool:
            return each != key and (each in self.shared or each not in self.tasks)

        order = toposort([key], lambda each: () if is_input(each) else self.inputs_of(each))
        tasks = {each: self.tasks[each] for each in order if not is_input(each)}
        return tasks, tuple(filter(is_input, order))

    def inputs_of(self, key: Key) -> Iterable[Key]:
        inputs = self.tasks[key].dependencies if key in self.tasks else ()
        # The tasks of a partition draw from one generator, so their order must not be a set's.
        return sorted(inputs, key=str) if len(inputs) > 1 else inputs

    def _find_shared(self) -> set[Key]:
        shared: set[Key] = set()
        scanner = PurityScanner()
        repeatable: dict[Key, bool] = {}
        # Who would run each task: partitions, by their numbers, and shared tasks.
        users: defaultdict[Key, set[int | Key]] = defaultdict(set)
        for number, key in enumerate(self.keys):
            users[key].add(number)
        for key in reversed(self.order):
            owners = users.pop(key)
            if (task := self.tasks.get(key)) is None:
                continue
            if len(owners) > 1 and not (isinstance(task, DataNode) and sizeof(task.value) < _SMALL):
                # In x - x.mean(), reading a chunk again beats holding all of x.
                reads = sum(type(owner) is int for owner in owners)
                if not (0 < reads <= self.rereads and self._can_repeat(key, scanner, repeatable)):
                    shared.add(key)
                    owners = {(key,)}
            for need in task.dependencies:
                users[need] |= owners
        return shared

    def _can_repeat(self, key: Key, scanner: PurityScanner, known: dict[Key, bool]) -> bool:
        def undecided_inputs(each: Key) -> list[Key]:
            inputs = list(self.inputs_of(each))
            return [k for k in inputs if k not in known] if len(inputs) <= _FEW_INPUTS else []

        for each in toposort([key], undecided_inputs):
            callees, inputs = scanner.scan(self.tasks.get(each)), list(self.inputs_of(each))
            pure = not (callees.unknown or callees.one_shot or any(s.random for s in callees.steps))
            known[each] = pure and len(inputs) <= _FEW_INPUTS and all(known[k] for k in inputs)
        return known[key]


def graph_of(
    partitions: Sequence[Delayed], collections: Sequence[Any], *, rereads: int = 1
) -> SourceGraph:
    """The graph of `partitions`, which were made from `collections`."""
    annotations = [each for collection in collections for each in annotations_of(collection)]
    graph = SourceGraph(
        partitions,
        tasks_of(partitions[0].dask) if partitions else {},
        placement=placement_of(annotations),
        retries=max((each.get("retries") or 0 for each in annotations), default=0),
        rereads=rereads,
    )
    if any(key not in graph.tasks for key in graph.order):
        from distributed import futures_of

        graph.futures = {future.key: future for future in futures_of(list(collections))}
    return graph


def annotations_of(collection: Any) -> list[Any]:
    if hasattr(collection, "expr"):  # A dataframe has none.
        return []
    layers = getattr(collection.__dask_graph__(), "layers", {}).values()
    annotated = (layer for layer in layers if layer.annotations and len(layer))
    return [resolve(layer.annotations, next(iter(layer))) for layer in annotated]


@dataclass
class _SeededTask:
    task: Task
    inputs: tuple[Key, ...]
    path: tuple[int, ...]
    consumer: tuple[str, int] = field(default_factory=seeding.process_id)

    def __call__(self, *values: Any) -> Any:
        with seeding.global_generators_borrowed(self.consumer) as isolated, Seeded(*self.path):
            seeding.seed_tasks([self.task], self.path, isolated=isolated)
            return self.task(dict(zip(self.inputs, values, strict=True)))


class SharedDependencies:
    """The shared results of one pass over some partitions, as handles from an executor.

    Parameters
    ----------
    path
        The seed, the epoch and the cycle, from which their tasks draw.
    compute
        Starts some tasks, given the handles of their inputs.
    """

    def __init__(
        self,
        graph: SourceGraph,
        path: tuple[int, ...],
        compute: Callable[[dict[Key, GraphNode], dict[Key, Any]], Any],
    ) -> None:
        self._graph, self._path, self._compute = graph, path, compute
        self._held: dict[Key, Any] = {}
        self._uses: Counter[Key] = Counter()

    def expect(
        self, partitions: Sequence[int], compute_whole: Callable[[list[Delayed]], list[Any]]
    ) -> None:
        """Count how often these partitions will use each result."""
        graph = self._graph
        self._uses.update(key for each in partitions for key in graph.piece(each).inputs)
        if graph.is_computed_whole:
            wanted = [graph.partitions[each] for each in dict.fromkeys(partitions)]
            self._held = dict(zip((p.key for p in wanted), compute_whole(wanted), strict=True))
            return
        for key in toposort(list(self._uses), self._unstarted_inputs):
            if key in graph.shared:
                self._uses.update(graph.subgraph(key)[1])

    def take(self, keys: Sequence[Key]) -> list[Any]:
        """Handles for the inputs of one piece."""
        for key in toposort(keys, self._unstarted_inputs):
            if key in self._graph.shared and key not in self._held:
                tasks, inputs = self._graph.subgraph(key)
                tasks = {name: self._seeded(name, task) for name, task in tasks.items()}
                self._held[key] = self._compute(tasks, {name: self._use(name) for name in inputs})
        return list(map(self._use, keys))

    def _seeded(self, key: Key, task: GraphNode) -> GraphNode:
        if not isinstance(task, Task):
            return task
        inputs = tuple(task.dependencies)
        seeded = _SeededTask(task, inputs, (*self._path, self._graph.numbers[key], 0, 1))
        return Task(key, seeded, *map(TaskRef, inputs))  # type: ignore[arg-type]

    def _unstarted_inputs(self, key: Key) -> Sequence[Key]:
        if key in self._held or key not in self._graph.shared:
            return ()
        return self._graph.subgraph(key)[1]

    def _use(self, key: Key) -> Any:
        if key not in self._held:
            return self._graph.futures[key]
        self._uses[key] -= 1
        return self._held[key] if self._uses[key] else self._held.pop(key)
