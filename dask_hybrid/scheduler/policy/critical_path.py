"""The longest path after each task, at the durations of the fastest device.

The lengths are worked out again when the durations change, a slice at a time, so that they cost
time in proportion to the graph and never hold the event loop for long.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from dask_hybrid.scheduler.policy.tasks import Task, TaskKind, set_tail

HANDOVER = 0.003  # seconds from the end of a task to the start of one that waited for it
TOLERANCE = 1.2  # a duration that changes by less than this factor leaves the lengths as they are
SLICE = 2000  # tasks measured in one round of dispatch
REST = 5e-5  # seconds between two passes, for each task that they cover


class Cost(NamedTuple):
    """A kind of task on the pool that is fastest at it."""

    seconds: float
    pool: str | None  # None if it runs wherever its input is
    output_seconds: float  # to move its result to the other pool


class Node:
    """A task's place in its graph, whether the policy manages the task or not."""

    __slots__ = ("consumer", "done", "kind", "successors", "tail", "task")

    def __init__(self, kind: TaskKind) -> None:
        self.kind = kind
        self.successors: list[Node] = []
        self.tail = 0.0
        self.task: Task | None = None
        self.consumer: Node | None = None  # the hybrid task that gets its result
        self.done = False


class CriticalPath:
    """`cost` gives a kind's present `Cost`."""

    def __init__(self, cost: Callable[[TaskKind], Cost]) -> None:
        self._cost = cost
        self._nodes: list[Node] = []  # each after its predecessors
        self._measured = 0  # how many of them have a length
        self._costs: dict[TaskKind, Cost] = {}  # on which the lengths rest
        self._is_stale = False
        self._pass: Iterator[Node] | None = None
        self._rested_at = 0.0
        self._finished = 0  # since the finished were last dropped

    def add(self, kind: TaskKind, predecessors: Iterable[Node] = ()) -> Node:
        node = Node(kind)
        for earlier in predecessors:
            earlier.successors.append(node)
        self._nodes.append(node)
        return node

    def measure_new(self, *, extends: bool) -> None:
        """Measure what was added. With `extends`, some of it follows tasks that were there."""
        for node in reversed(self._nodes[self._measured :]):
            self._measure(node)
        self._measured = len(self._nodes)
        self._is_stale |= extends

    def invalidate(self) -> None:
        self._is_stale = bool(self._nodes)

    def notice(self, kind: TaskKind) -> None:
        """Have the lengths follow a kind whose duration may have changed."""
        if (old := self._costs.get(kind)) is not None and not self._is_stale:
            new = self._cost(kind)
            ratio = sum(_weights(new)) / sum(_weights(old))
            self._is_stale = not 1 / TOLERANCE < ratio < TOLERANCE

    def advance(self, now: float) -> bool:
        """Measure the next slice, if a pass is due; whether any length may have changed."""
        if self._pass is None:
            if not self._is_stale or now < self._rested_at:
                return False
            self._nodes = [node for node in self._nodes if not node.done]
            self._measured = len(self._nodes)
            self._pass, self._is_stale = reversed(self._nodes[:]), False
            self._costs.clear()
        nodes = list(islice(self._pass, SLICE))
        for node in nodes:
            self._measure(node)
        if len(nodes) < SLICE:
            self._pass, self._rested_at = None, now + REST * len(self._nodes)
        return True

    @property
    def is_measuring(self) -> bool:
        return self._pass is not None

    def finished(self, node: Node) -> None:
        node.done, node.task, node.consumer = True, None, None
        node.successors = []
        self._finished += 1
        if self._finished > len(self._nodes) // 2 and self._measured == len(self._nodes):
            self._nodes = [node for node in self._nodes if not node.done]
            self._measured, self._finished = len(self._nodes), 0
            if not self._nodes:
                self._costs.clear()

    def _measure(self, node: Node) -> None:
        own, tail = self._known(node.kind), 0.0
        for later in node.successors:
            if later.done:
                continue
            cost = self._known(later.kind)
            crosses = own.pool and cost.pool and own.pool != cost.pool
            edge = HANDOVER + (own.output_seconds if crosses else 0.0)
            tail = max(tail, edge + cost.seconds + later.tail)
            if node.consumer is None and later.kind.signature.functions:
                node.consumer = later
            elif node.consumer is None and later.kind.rearranges:
                node.consumer = later.consumer
        node.tail = tail
        if node.task is not None and node.task.tail != tail:
            set_tail(node.task, tail)

    def _known(self, kind: TaskKind) -> Cost:
        return self._costs.get(kind) or self._costs.setdefault(kind, self._cost(kind))


def _weights(cost: Cost) -> tuple[float, ...]:
    return cost.seconds, cost.output_seconds, HANDOVER
