"""The reorder pass: putting the tasks of each chain in the planned order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from dask_hybrid.core._compat import Task
from dask_hybrid.core.graph.reading import enforcement, rewired, unenforced
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.stages import Stage


def reorder(
    graph: MutableGraph, stages: Sequence[Stage], order: Sequence[int], ends: list[Any]
) -> None:
    """Run `stages` in `order`, in each partition. `ends` are the keys of their last tasks.

    The keys stay in their places, and the tasks move between them with their annotations.
    """
    moved = [place for place, index in enumerate(order) if place != index]
    for end in ends:
        keys: list[Hashable] = [end]
        for _ in range(len(stages) - moved[0]):
            keys += graph.tasks[keys[-1]].dependencies
        at = {len(stages) - 1 - i: key for i, key in enumerate(keys)}
        tasks = {place: graph.tasks[at[place]] for place in range(moved[0], len(stages))}
        notes = {place: graph.annotations.pop(at[place], None) for place in moved}
        for place in range(moved[0], moved[-1] + 1):
            index, key = order[place], at[place]
            task = rewired(unenforced(tasks[index]), key, {at[index - 1]: at[place - 1]})
            if set(order[: place + 1]) == set(range(place + 1)):
                task = _checked_like(task, tasks[place])
            graph.tasks[key], graph.stage[key] = task, stages[index]
            if annotations := notes.get(index):
                graph.annotations[key] = annotations
            graph.changed.add(key)


def _checked_like(task: Any, original: Any) -> Any:
    """A dataframe's `meta` holds again where the same steps have run as were written there."""
    if not (keywords := enforcement(original)):
        return task
    check = {"_func": task.func, "_meta": keywords["_meta"]}
    return Task(task.key, original.func, *task.args, **task.kwargs, **check)
