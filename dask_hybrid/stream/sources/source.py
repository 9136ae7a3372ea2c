"""The form in which the rest of the stream sees whatever it reads: pieces, and their tasks.

A piece is a partition, except where the elements are at hand, as in a list of paths. Those are cut
into pieces of about a batch, since steps may make them far larger.

A task that only one partition needs travels with it. A *shared* one, which several need, is
computed on its first use in an epoch and held until its last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof

from dask_hybrid.core._compat import Alias, DataNode, GraphNode, Task, TaskRef
from dask_hybrid.core.graph import files
from dask_hybrid.core.graph.files import Read
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.view import placement_of, resolve, tasks_of
from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.stream import seeding
from dask_hybrid.stream.order import Layout, permutation
from dask_hybrid.stream.stage import Piece

_SMALL = 100_000  # bytes of shared data that may as well go with every task
_FEW_INPUTS = 4  # a task with more gathers work that is not worth repeating
_SMALLEST_CUT = 32  # elements
Reads = list[Read]
_PROBED = 8  # pieces in which to look for a file before giving up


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
        with (
            seeding.global_generators_borrowed(self.consumer) as isolated,
            seeding.tasks_seeded([self.task], self.path, isolated=isolated),
            Seeded(*self.path),
        ):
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


class ArrayWork(NamedTuple):
    """The `keys` of a source's partitions after its first `steps`, which are Dask's own.

    `inputs` names the layers of `graph` that come from the user's arrays.
    """

    graph: HighLevelGraph
    keys: Sequence[Any]
    inputs: Collection[str]
    steps: int = 0


@dataclass(frozen=True, eq=False)
class Source:
    """
    Attributes
    ----------
    kind
        What it is, for messages and states.
    by_rows
        A partition is a chunk or a table, and not a list of samples.
    sizes
        How many elements each partition has, if that is known.
    sizes_in_version_1
        Whether a state of version 1 knew them too.
    elements
        Those of all partitions, if they are at hand.
    sample_bytes
        What a sample takes, if the metadata tells.
    needs_processes
        Its work is Python's, which threads would not speed up.
    identity
        The keys and values that say which data this is, where the partitions' tasks are ours.
    name
        That of the Dask collection, under which `explain` finds the stream's cache entries.
    arrays
        What the array rewrites may speed up, if its data is Dask arrays.
    dataset
        The map-style Dataset that its one step looks samples up in.
    """

    kind: str
    graph: SourceGraph = field(default_factory=SourceGraph)
    ops: Sequence[Op] = ()
    by_rows: bool = False
    sizes: Sequence[int] | None = None
    sizes_in_version_1: bool = True
    elements: Sequence[object] | None = None
    sample_bytes: int | None = None
    needs_processes: bool = False
    identity: tuple[Sequence[Key], object] | None = None
    name: str | None = None
    arrays: ArrayWork | None = None
    dataset: Any = None

    @property
    def regroups(self) -> bool:
        """Whether a step makes samples that are not the source's elements."""
        kinds = {op.kind for op in self.ops}
        return "flatten" in kinds or ("block" in kinds and not self.by_rows)

    @property
    def why_no_length(self) -> str | None:
        if self.sizes is None or self.regroups:
            return "the number of samples is not known before they are read, or before persist()"
        if any(op.kind == "filter" for op in self.ops):
            return "a filter makes the number of samples unknown, unless persist() follows it"
        return None


def describe_kind(kind: str) -> str:
    return f"Dask {kind}" if kind in ("bag", "array", "dataframe") else kind


def piece_size_for(batch_size: int, *, of_dataset: bool = False) -> int:
    """Whole batches, so that a batch is a view of one block."""
    if of_dataset:  # Its samples may be huge, and it has no partitions by which to say so.
        return batch_size
    return batch_size * -(-_SMALLEST_CUT // batch_size)


@dataclass(frozen=True, eq=False)
class Pieces:
    """The pieces of a source in one epoch."""

    source: Source
    layout: Layout
    seed: int
    epoch: int

    def __len__(self) -> int:
        if self.source.elements is None:
            return len(self.source.graph.keys)
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Piece:
        elements = self.source.elements
        if elements is None:
            return self.source.graph.piece(index)
        start, stop = self._bounds[index : index + 2]
        places = np.arange(start, stop) if self._deal is None else np.sort(self._deal[start:stop])
        partitions = np.searchsorted(self._partition_starts, places, side="right") - 1
        origins = np.stack([partitions, places - self._partition_starts[partitions]], axis=1)
        data = DataNode("elements", [elements[place] for place in places.tolist()])
        return Piece(int(partitions[0]), {data.key: data}, origins=origins)

    @property
    def sizes(self) -> Sequence[int] | None:
        """How many samples each has before any filter, if that is known."""
        source = self.source
        if source.regroups or (self.layout.version == 1 and not source.sizes_in_version_1):
            return None
        return source.sizes if source.elements is None else np.diff(self._bounds).tolist()

    @cached_property
    def _partition_starts(self) -> np.ndarray:
        return np.array([0, *accumulate(self.source.sizes or ())])

    @cached_property
    def _bounds(self) -> list[int]:
        starts, step = self._partition_starts.tolist(), self.layout.piece_size
        if self.layout.shuffle == "elements" and self.layout.version > 2 and len(starts) == 2:
            # The short piece comes last, or each batch after it would be copied together from two.
            sizes = np.full(-(-starts[-1] // step), step)
            sizes[permutation(len(sizes), self.seed, self.epoch)[-1:]] -= -starts[-1] % step
            return [0, *accumulate(sizes.tolist())]
        return [*(at for a, b in pairwise(starts) for at in range(a, b, step)), starts[-1]]

    @cached_property
    def _deal(self) -> np.ndarray | None:
        if self.layout.shuffle == "elements":
            return permutation(self._bounds[-1], self.seed, self.epoch, 1)
        # The same for every seed and epoch, so that cached pieces stay of use.
        return permutation(self._bounds[-1], 0) if self.layout.has_groups else None


def reads_by_piece(pieces: Pieces, indices: Sequence[int]) -> list[tuple[int, Reads]]:
    """What each of these pieces reads through the cache, as far as its data and tasks show it."""
    source = pieces.source
    graph, opener = source.graph, files.opener_of(op.call for op in source.ops)
    found: list[tuple[int, Reads]] = []
    for count, index in enumerate(indices):
        if count == _PROBED and not found:
            break
        piece = pieces[index]
        if source.elements is not None:
            parts = piece.data
        else:
            shared = (graph.subgraph(key)[0] for key in piece.inputs if key in graph.shared)
            parts = [task for tasks in (piece.tasks, *shared) for task in tasks.values()]
        if reads := files.reads_of(parts, graph.tasks.get, opener):
            found.append((index, reads))
    return found


def copy_ahead(reads: Reads, job: int) -> Callable[[], None]:
    """Start copying to this node, in order, for `job`. Returns a function that stops it."""
    from dask_hybrid.filecache.prefetch import announce  # slow to import

    handles = announce(reads, job)

    def stop() -> None:
        for handle in handles:
            handle.cancel()

    return stop
