"""Finding the hybrid functions inside a task, for the scheduler, the optimizer and the stream.

Annotations do not survive Dask's optimisation, so the task itself is searched.
"""

from __future__ import annotations

from types import BuiltinFunctionType
from typing import Any

import numpy as np

from dask_hybrid.core.graph.protocols import HoldsHybrids, declares
from dask_hybrid.core.graph.walking import TaskWalker, reachable_from
from dask_hybrid.functions.hybrid import Hybrid


def hybrids_in(task: Any) -> tuple[Hybrid, ...]:
    """The hybrid functions that a task or a callable would call."""
    return Finder().search(task)


class Finder(TaskWalker):
    """Searches many tasks, and each callable that they share once. Keep it for one graph only."""

    ignored = TaskWalker.ignored | {type, BuiltinFunctionType, np.ufunc}

    def __init__(self) -> None:
        self._found: dict[Hybrid, None] = {}
        # By id. Each callable is kept alive, so that its id is not used again.
        self._searched: dict[int, tuple[Any, dict[Hybrid, None]]] = {}

    def search(self, task: Any) -> tuple[Hybrid, ...]:
        self._found = {}
        self.walk((task,))
        return tuple(self._found)

    def visit(self, item: Any, depth: int) -> None:
        if searched := self._searched.get(id(item)):
            self._found.update(searched[1])
        elif isinstance(item, Hybrid):
            self._found[item] = None
        elif depth and callable(item):
            outer, self._found = self._found, {}
            self._searched[id(item)] = item, self._found  # Recursion ends here.
            inside = item.hybrids if declares(item, HoldsHybrids) else reachable_from(item)
            self.walk(inside, depth - 1)
            outer.update(self._found)
            self._found = outer
