"""Keeping producers from running ahead of the tasks that consume their results."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from dask_hybrid.scheduler.policy.tasks import Task, TaskSet

MIN_THROTTLE_BYTES = 2 * 2**20  # bytes that are never worth holding a task back for
PIECES_A_SLOT = 1.5  # one in use, and enough in hand to hide a transfer
GROWTH = 4  # a task whose result is this many times its input is a producer in its own right


@dataclass(eq=False)
class Intermediates:
    """The intermediates in memory that descend from one task set."""

    keys: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)  # oldest first
    nbytes: float = 0.0
    piece: float = 0.0  # about the largest of them


class Backpressure:
    """`awaits` says whether a result cannot be used up before more of a task set has run."""

    def __init__(
        self, awaits: Callable[[Hashable, TaskSet], bool] = lambda key, task_set: False
    ) -> None:
        self._awaits = awaits
        self.pieces: dict[Hashable, tuple[Intermediates, float]] = {}
        self._produced: WeakKeyDictionary[TaskSet, Intermediates] = WeakKeyDictionary()
        self._output: WeakKeyDictionary[TaskSet, float] = WeakKeyDictionary()

    def consumed_by(self, inputs: Iterable[Hashable]) -> float:
        return sum(self.pieces[key][1] for key in inputs if key in self.pieces)

    def stored(
        self, key: Hashable, nbytes: float, inputs: Iterable[Hashable], task_set: TaskSet | None
    ) -> None:
        """Count an intermediate against the producer that it descends from, if any."""
        owned = [self.pieces[name] for name in inputs if name in self.pieces]
        produced, largest = max(owned, key=lambda piece: piece[1], default=(None, 0.0))
        if task_set is not None:
            self._output[task_set] = nbytes
            if nbytes > GROWTH * largest:
                produced = self._produced.get(task_set) or self._produced.setdefault(
                    task_set, Intermediates()
                )
        if produced is not None:
            self.freed(key)
            self.pieces[key] = produced, nbytes
            produced.keys[key] = None
            produced.nbytes += nbytes
            produced.piece = max(nbytes, 0.99 * produced.piece)

    def freed(self, key: Hashable) -> None:
        if piece := self.pieces.pop(key, None):
            del piece[0].keys[key]
            piece[0].nbytes -= piece[1]

    def is_awaited(self, task: Task) -> bool:
        """Whether holding `task` back would only keep earlier results in memory for longer."""
        keys = self._produced[task.task_set].keys
        return bool(keys) and self._awaits(next(iter(keys)), task.task_set)

    def is_unsized(self, task: Task) -> bool:
        """Whether `task` makes an intermediate, and none like it has yet shown how large."""
        return task.feeds and task.task_set not in self._output

    def is_full(self, task: Task, slots: int) -> bool:
        """Whether `task` is a producer whose earlier results already fill the window."""
        produced = self._produced.get(task.task_set) if task.feeds else None
        if (
            produced is None
            or (output := self._output[task.task_set]) <= GROWTH * task.inputs.consumes
        ):
            return False
        limit = max(MIN_THROTTLE_BYTES, (math.ceil(PIECES_A_SLOT * slots) + 1) * produced.piece)
        return produced.nbytes + task.task_set.sent * max(output, produced.piece) >= limit
