"""What a distributed scheduler must be told for fused tasks to pay off."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import dask.config
from dask.utils import key_split

from dask_hybrid.core._compat import DataNode, Task, TaskRef
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import Subgraph
from dask_hybrid.functions.hybrid import Hybrid, hybrid
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.stages import Stage

if TYPE_CHECKING:
    from distributed import Client

#: Seconds under which a task is shorter than a round trip to the scheduler.
BRIEF = 0.01
_MANY = 16  # tasks for each thread


def host() -> None:
    """Never called."""


@cache
def host_marker() -> Hybrid:
    """Held by a task to make `HybridScheduler` keep it on the CPU pool, while there is one.

    Left to Dask, the work that was split from a GPU task would follow its data back there.
    """
    return hybrid(host, arrays=None).on("cpu")


def skip_the_queue(
    graph: MutableGraph,
    groups: Mapping[Key, Sequence[Stage]],
    seconds: Mapping[Stage, float],
    client: Client,
) -> None:
    """Let the scheduler send many small fused chains to the workers at once.

    Fusing turns them into root tasks, which Dask hands out a few at a time so that their results
    do not pile up. A brief one then mostly waits for the round trip. Where all results are held
    until the end anyway, nothing is lost by lifting that.
    """
    users = graph.dependents()
    crowds: dict[tuple[Key | None, str], list[Key]] = defaultdict(list)
    for key, stages in groups.items():
        is_plain = not any(stage.callees.hybrids or stage.annotations for stage in stages)
        is_brief = sum(seconds.get(stage, 0) for stage in stages) < BRIEF
        task = graph.tasks[key]
        is_root = not task.dependencies and type(getattr(task, "func", None)) is Subgraph
        if is_plain and is_brief and is_root and (key in graph.requested or len(users[key]) == 1):
            user = None if key in graph.requested else users[key][0]
            crowds[user, key_split(key)].append(key)
    large = [keys for keys in crowds.values() if len(keys) > _MANY]
    threads = sum(client.nthreads().values()) if large else 0
    for keys in large:
        if 0 < threads * _MANY < len(keys):
            _give_dependencies(graph, keys)


def _give_dependencies(graph: MutableGraph, keys: Sequence[Any]) -> None:
    """Dask queues no group of tasks that has a few dependencies, so one task gets empty ones.

    A restriction to the workers would do the same, and would outlive them.
    """
    for key in keys:
        if graph.tasks[key].data_producer:  # These are queued whatever their group.
            graph.tasks[key] = Task(key, graph.tasks[key].func)  # type: ignore[attr-defined]
    count = dask.config.get("distributed.scheduler.rootish-taskgroup-dependencies", 5)
    name, key = f"unqueue-{uuid.uuid4().hex}", keys[0]
    empty: dict[Any, Any] = {(name, i): DataNode((name, i), None) for i in range(count)}
    function = replace(graph.tasks[key].func, inputs=tuple(empty))  # type: ignore[attr-defined]
    graph.tasks[key] = Task(key, function, *map(TaskRef, empty))
    graph.tasks = empty | graph.tasks
    graph.stage.update(dict.fromkeys(empty, graph.stage[key].as_plumbing))
