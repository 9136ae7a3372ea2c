"""The tasks behind the source's partitions.

A task that only one partition needs travels with it. A *hub*, which several need, is computed on
its first use in an epoch and held until its last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dask.delayed import Delayed
from dask.sizeof import sizeof

from dask_hybrid._compat import Alias, DataNode, GraphNode, Task, TaskRef
from dask_hybrid.functions.step import Seeded
from dask_hybrid.graph.subgraph import toposort
from dask_hybrid.graph.view import tasks_of
from dask_hybrid.pipeline.callees import PurityScanner
from dask_hybrid.stream.stages.blocks import Key, Piece

_SMALL = 100_000  # bytes of shared data that may as well go with every task
_NARROW = 4  # a task with more inputs gathers work that is not worth repeating


class Upstream:
    """
    Attributes
    ----------
    futures
        Results that a cluster already holds.
    at_once
        Whether the partitions must be computed by the cluster, together and as they are.
    """

    def __init__(self, collection: Any, partitions: Sequence[Delayed], *, at_once: bool) -> None:
        self.partitions = partitions
        self.keys: list[Key] = [partition.key for partition in partitions]
        self.tasks = tasks_of(partitions[0].dask)
        self.order = toposort(self.keys, self._needs)
        self.futures: dict[Key, Any] = {}
        if any(key not in self.tasks for key in self.order):
            from distributed import futures_of

            self.futures = {future.key: future for future in futures_of(collection)}
        # A peer-to-peer shuffle places its own outputs, and each can be fetched only once.
        self.at_once = at_once or any(str(key).startswith("shuffle-barrier") for key in self.order)
        self._scanner = PurityScanner()
        self._repeatable: dict[Key, bool] = {}
        self.hubs = set(self.keys) if self.at_once else self._find_hubs()

    @cached_property
    def numbers(self) -> dict[Key, int]:
        """A name for each task that, unlike its key, is the same in every process."""
        return {key: number for number, key in enumerate(self.order)}

    def piece(self, partition: int) -> Piece:
        key = self.keys[partition]
        if key in self.hubs or key not in self.tasks:
            return Piece(partition, {f"partition-{partition}": Alias("", key)}, (key,))  # type: ignore[arg-type]
        return Piece(partition, *self.recipe(key))

    def recipe(self, key: Key) -> tuple[dict[Key, GraphNode], tuple[Key, ...]]:
        """The tasks that make `key`, in order, and the hubs and futures that they need."""

        def is_input(each: Key) -> bool:
            return each != key and (each in self.hubs or each not in self.tasks)

        order = toposort([key], lambda each: () if is_input(each) else self._needs(each))
        tasks = {each: self.tasks[each] for each in order if not is_input(each)}
        return tasks, tuple(filter(is_input, order))

    def _needs(self, key: Key) -> Iterable[Key]:
        needs = self.tasks[key].dependencies if key in self.tasks else ()
        # The tasks of a partition draw from one generator, so their order must not be a set's.
        return sorted(needs, key=str) if len(needs) > 1 else needs

    def _find_hubs(self) -> set[Key]:
        hubs: set[Key] = set()
        users: defaultdict[Key, set[tuple[bool, Key]]] = defaultdict(set)
        for number, key in enumerate(self.keys):
            users[key].add((True, number))
        for key in reversed(self.order):
            owners = users.pop(key)
            if key not in self.tasks:
                continue
            task = self.tasks[key]
            # In x - x.mean(), reading a chunk again beats holding all of x.
            if len(owners) > 1 and not (
                (isinstance(task, DataNode) and sizeof(task.value) < _SMALL)
                or (sum(is_partition for is_partition, _ in owners) == 1 and self._can_repeat(key))
            ):
                hubs.add(key)
                owners = {(False, key)}
            for need in task.dependencies:
                users[need] |= owners
        return hubs

    def _can_repeat(self, key: Key) -> bool:
        known = self._repeatable

        def unknown(each: Key) -> list[Key]:
            needs = list(self._needs(each))
            return [need for need in needs if need not in known] if len(needs) <= _NARROW else []

        for each in toposort([key], unknown):
            traits, needs = self._scanner.scan(self.tasks.get(each)), list(self._needs(each))
            pure = not (traits.unknown or traits.one_shot or any(s.random for s in traits.steps))
            known[each] = pure and len(needs) <= _NARROW and all(known[need] for need in needs)
        return known[key]


@dataclass
class _Seeding:
    task: Task
    needs: tuple[Key, ...]
    path: tuple[int, ...]

    def __call__(self, *values: Any) -> Any:
        with Seeded(*self.path):
            return self.task(dict(zip(self.needs, values, strict=True)))


class SharedDependencies:
    """The hubs of one pass over `partitions`. `start` begins one, and returns a handle to it.

    `path` is the seed, the epoch and the lap, from which their tasks draw.
    """

    def __init__(
        self,
        upstream: Upstream,
        partitions: Sequence[int],
        path: tuple[int, ...],
        start: Callable[[dict[Key, GraphNode], dict[Key, Any]], Any],
        start_all: Callable[[list[Delayed]], list[Any]],
    ) -> None:
        self._upstream, self._path, self._start = upstream, path, start
        self._held: dict[Key, Any] = {}
        self._uses: Counter[Key] = Counter()
        if not upstream.hubs:
            return
        self._uses.update(key for each in partitions for key in upstream.piece(each).inputs)
        if upstream.at_once:
            wanted = [upstream.partitions[each] for each in dict.fromkeys(partitions)]
            self._held = dict(zip((each.key for each in wanted), start_all(wanted), strict=True))
        else:
            for hub in toposort(list(self._uses), self._missing):
                if hub in upstream.hubs:
                    self._uses.update(upstream.recipe(hub)[1])

    def take(self, keys: Sequence[Key]) -> list[Any]:
        """Handles for the inputs of one piece."""
        for hub in toposort(keys, self._missing):
            if hub in self._upstream.hubs and hub not in self._held:
                tasks, needs = self._upstream.recipe(hub)
                tasks = {key: self._seeded(key, task) for key, task in tasks.items()}
                self._held[hub] = self._start(tasks, {need: self._use(need) for need in needs})
        return list(map(self._use, keys))

    def _seeded(self, key: Key, task: GraphNode) -> GraphNode:
        if not isinstance(task, Task):
            return task
        needs = tuple(task.dependencies)
        seeded = _Seeding(task, needs, (*self._path, self._upstream.numbers[key], 0, 1))
        return Task(key, seeded, *map(TaskRef, needs))  # type: ignore[arg-type]

    def _missing(self, key: Key) -> Sequence[Key]:
        if key in self._held or key not in self._upstream.hubs:
            return ()
        return self._upstream.recipe(key)[1]

    def _use(self, key: Key) -> Any:
        if key not in self._held:
            return self._upstream.futures[key]
        self._uses[key] -= 1
        return self._held[key] if self._uses[key] else self._held.pop(key)
