"""Sorting the functions inside a task: declared steps, hybrid functions, pure ones, and the rest.

The optimizer and the stream ask before they run a task an extra time, or skip it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.utils import apply

from dask_hybrid.core._compat import Alias, Task, TaskRef
from dask_hybrid.core.graph.purity import (
    Purity,
    called_by,
    is_frame_reader,
    misapplied,
    purity_of,
    writes_to_argument,
)
from dask_hybrid.core.graph.walking import TaskWalker, held_by, start_of
from dask_hybrid.functions.hybrid import Finder, Hybrid
from dask_hybrid.functions.step import Step, step_of


class Callees(NamedTuple):
    """What a task calls, beyond Dask's pure operations."""

    steps: tuple[Step, ...] = ()
    hybrids: tuple[Hybrid, ...] = ()
    unknown: tuple[Any, ...] = ()  # these may have side effects
    library: tuple[Any, ...] = ()  # trusted only in the tasks of a collection
    one_shot: bool = False  # it holds an iterator, which a second run would find empty

    @property
    def has_declared(self) -> bool:
        return bool(self.steps or self.hybrids)

    @property
    def has_user_code(self) -> bool:
        return bool(self.steps or self.hybrids or self.unknown)

    @property
    def may_vary(self) -> bool:
        """Whether a second run could give other values, or have effects again."""
        return bool(self.unknown) or any(step.random for step in self.steps)

    def joined(self, other: Callees) -> Callees:
        if self is NOTHING or other is NOTHING:
            return other if self is NOTHING else self
        return Callees(
            _union(self.steps, other.steps),
            _union(self.hybrids, other.hybrids),
            _union(self.unknown, other.unknown),
            _union(self.library, other.library),
            self.one_shot or other.one_shot,
        )


NOTHING = Callees()
_ONE_SHOT = Callees(one_shot=True)


class PurityScanner(TaskWalker):
    """Looks at each callable once. Keep it for one graph only."""

    ignored = TaskWalker.ignored | {np.dtype}

    def __init__(self) -> None:
        self._found = NOTHING
        # By id. Each callable is kept alive, so that its id is not used again.
        self._seen: dict[int, tuple[Any, Callees]] = {}
        self._finder = Finder()

    def scan(self, *items: Any) -> Callees:
        outer, self._found = self._found, NOTHING
        self.walk(items)
        found, self._found = self._found, outer
        if found.library and all(map(is_frame_reader, items)):
            return found._replace(library=())
        return found

    def has_user_code(self, *items: Any) -> bool:
        return self.scan(*items).has_user_code

    def visit_task(self, task: Task, depth: int) -> None:
        outer, self._found = self._found, NOTHING
        super().visit_task(task, depth)
        found = self._found
        if task.func is apply and isinstance(task.args[0], TaskRef | Alias):
            found = found.joined(Callees(unknown=(apply,)))
        if found.library:
            writes = writes_to_argument(task.kwargs) and not found.steps
            unsafe = found.library if writes else misapplied(task.func, found.library)
            found = found.joined(Callees(unknown=unsafe)) if unsafe else found
        self._found = outer.joined(found)

    def visit_data(self, value: Any, depth: int) -> None:
        # Data is passed to functions and not called, so its start tells enough.
        if isinstance(value, list | tuple | dict):
            super().visit_items(value.values() if isinstance(value, dict) else value, depth)
        else:
            self.walk((value,), depth)

    def visit_items(self, items: Iterable[Any], depth: int) -> None:
        items = start_of(items, sys.maxsize)
        if not self.ignored.issuperset(map(type, items)):
            self.walk(items, depth)

    def visit(self, item: Any, depth: int) -> None:
        if callable(item):
            if (seen := self._seen.get(id(item))) is None:
                self._seen[id(item)] = item, NOTHING  # Recursion ends here.
                seen = self._seen[id(item)] = item, self._examine(item)
            self._found = self._found.joined(seen[1])
        elif isinstance(item, Iterator):
            self._found = self._found.joined(_ONE_SHOT)

    def _examine(self, function: Any) -> Callees:
        given = self.scan(*held_by(function)) if type(function) is partial else NOTHING
        if step := step_of(function):
            # The promise covers whatever is passed to a step, unless that is declared otherwise.
            steps = _union((step,), given.steps)
            return Callees(steps, self._finder.search(function), one_shot=given.one_shot)
        if type(function) is partial:
            writes = writes_to_argument(function.keywords)
            return given.joined(Callees(unknown=given.library)) if writes else given
        purity = purity_of(function)
        if purity is Purity.UNKNOWN:
            return Callees(hybrids=self._finder.search(function), unknown=(function,))
        inside = self.scan(*called_by(function))
        return inside if purity is Purity.PURE else inside.joined(Callees(library=(function,)))


def _union(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> tuple[Any, ...]:
    """By identity, since a callable need not be hashable."""
    return tuple({id(each): each for each in (*ours, *theirs)}.values()) if theirs else ours
