"""Chains of delayed calls as single tasks, for `dh.install`, which measures nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import cache
from typing import Any

from dask.utils import ensure_dict

from dask_hybrid.core._compat import GraphNode, Task, TaskRef
from dask_hybrid.core.graph.program import Program
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import upstream
from dask_hybrid.core.graph.view import tasks_of
from dask_hybrid.functions.hybrid import Finder


def fuse_delayed(
    graph: Mapping[Any, Any], keys: Sequence[Key], known: Container[Key]
) -> dict[Key, GraphNode]:
    """The tasks that make `keys`. Those that the scheduler has `known` keep their keys too."""
    tasks = upstream(tasks_of(ensure_dict(graph)), keys)
    uses = Counter(need for task in tasks.values() for need in task.dependencies)
    uses.update(keys)
    finder = Finder()

    @cache
    def may_join(key: Key) -> bool:
        # The scheduler places a hybrid call on its own, and a worker awaits a coroutine.
        task = tasks[key]
        return type(task) is Task and not (task.is_coro or finder.search(task))

    chains: dict[Key, list[Key]] = {}
    for key, task in tasks.items():
        chains[key] = [key]
        if len(task.dependencies) == 1:
            (need,) = task.dependencies
            is_private = uses[need] == 1 and need in tasks and need not in known
            if is_private and may_join(key) and may_join(need):
                chains[key] = chains.pop(need)
                chains[key].append(key)
    return {key: _as_one(chain, tasks) for key, chain in chains.items()}


def _as_one(chain: Sequence[Any], tasks: Mapping[Key, GraphNode]) -> GraphNode:
    if len(chain) == 1:
        return tasks[chain[0]]
    inputs = list(tasks[chain[0]].dependencies)
    program = Program(((key, tasks[key]) for key in chain), inputs)
    return Task(chain[-1], program, *map(TaskRef, inputs))
