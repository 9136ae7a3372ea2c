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
    """The intermediates in memory that descend from one batch."""

    keys: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)  # oldest first
    nbytes: float = 0.0
    piece: float = 0.0  # about the largest of them


class Backpressure:
    """`awaits` says whether a result cannot be used up before more of a batch has run."""

    def __init__(
        self, awaits: Callable[[Hashable, TaskSet], bool] = lambda key, batch: False
    ) -> None:
        self._awaits = awaits
        self.pieces: dict[Hashable, tuple[Intermediates, float]] = {}
        self._stocks: WeakKeyDictionary[TaskSet, Intermediates] = WeakKeyDictionary()
        self._output: WeakKeyDictionary[TaskSet, float] = WeakKeyDictionary()

    def consumed_by(self, inputs: Iterable[Hashable]) -> float:
        return sum(self.pieces[key][1] for key in inputs if key in self.pieces)

    def stored(
        self, key: Hashable, nbytes: float, inputs: Iterable[Hashable], batch: TaskSet | None
    ) -> None:
        """Count an intermediate against the producer that it descends from, if any."""
        owned = [self.pieces[name] for name in inputs if name in self.pieces]
        stock, largest = max(owned, key=lambda piece: piece[1], default=(None, 0.0))
        if batch is not None:
            self._output[batch] = nbytes
            if nbytes > GROWTH * largest:
                stock = self._stocks.get(batch) or self._stocks.setdefault(batch, Intermediates())
        if stock is not None:
            self.freed(key)
            self.pieces[key] = stock, nbytes
            stock.keys[key] = None
            stock.nbytes += nbytes
            stock.piece = max(nbytes, 0.99 * stock.piece)

    def freed(self, key: Hashable) -> None:
        if piece := self.pieces.pop(key, None):
            del piece[0].keys[key]
            piece[0].nbytes -= piece[1]

    def is_awaited(self, task: Task) -> bool:
        """Whether holding `task` back would only keep its batch's results in memory for longer."""
        keys = self._stocks[task.batch].keys
        return bool(keys) and self._awaits(next(iter(keys)), task.batch)

    def is_unsized(self, task: Task) -> bool:
        """Whether `task` makes an intermediate, and none of its batch has yet shown how large."""
        return task.feeds and task.batch not in self._output

    def is_light(self, task: Task) -> bool:
        """Whether the results of `task`'s batch take no memory worth saving."""
        output = self._output.get(task.batch)
        return output is not None and output * task.batch.total < MIN_THROTTLE_BYTES

    def is_full(self, task: Task, slots: int) -> bool:
        """Whether `task` is a producer whose earlier results already fill the window."""
        stock = self._stocks.get(task.batch) if task.feeds else None
        if stock is None or (output := self._output[task.batch]) <= GROWTH * task.consumes:
            return False
        limit = max(MIN_THROTTLE_BYTES, (math.ceil(PIECES_A_SLOT * slots) + 1) * stock.piece)
        return stock.nbytes + task.batch.sent * max(output, stock.piece) >= limit
