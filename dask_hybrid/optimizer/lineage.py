"""What follows for a stage from all that is upstream of it."""

from __future__ import annotations

from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from dask_hybrid.core._compat import DataNode, GraphNode, Task
from dask_hybrid.core.graph.subgraph import toposort
from dask_hybrid.optimizer.pipeline.ops import HELD_BY_CLUSTER
from dask_hybrid.optimizer.pipeline.profiling.names import ProfileNamer, rough_name
from dask_hybrid.optimizer.stages import Stage, Stages

_SCALARS = frozenset({int, float, str})


class Lineage:
    """Answers for any stage, each worked out once and only when asked."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self.namer = ProfileNamer()
        self._names: dict[Stage, str] = {}
        self._rough: dict[Stage, str] = {}
        self._obstacles: dict[Stage, str | None] = {}
        #: Obstacles to caching that only a fingerprint or a sample shows.
        self.discovered: dict[Stage, str] = {}

    @cached_property
    def _unrepeatable(self) -> set[Stage]:
        found: set[Stage] = set()
        for stage in self._stages.all:
            if not stage.op.trusted or stage.rigid or not found.isdisjoint(stage.inputs):
                found.add(stage)
        return found

    @cached_property
    def _random(self) -> set[Stage]:
        found: set[Stage] = set()
        for stage in self._stages.all:
            if any(s.random for s in stage.callees.steps) or not found.isdisjoint(stage.inputs):
                found.add(stage)
        return found

    @cached_property
    def _before_shuffle(self) -> set[Stage]:
        found: set[Stage] = set()
        for stage in reversed(self._stages.all):
            if stage.is_shuffle or stage in found:
                found.update(stage.inputs)
        return found

    def can_rerun(self, stage: Stage) -> bool:
        """Whether `stage` and all upstream of it may be run an extra time."""
        return stage not in self._unrepeatable

    def is_repeatable(self, stage: Stage) -> bool:
        """Whether such an extra run also gives the same values."""
        return self.can_rerun(stage) and stage not in self._random

    def feeds_shuffle(self, stage: Stage) -> bool:
        return stage in self._before_shuffle

    def obstacle(self, stage: Stage) -> str | None:
        """Why the results of `stage` cannot be cached. Ask once those upstream are planned."""
        for each in self._unknown(stage, self._obstacles):
            self._obstacles[each] = self.obstacle_above(each) or self.own_obstacle(each)
        return self._obstacles[stage]

    def obstacle_above(self, stage: Stage) -> str | None:
        found = next(filter(None, map(self.obstacle, stage.inputs)), None)
        return found or (HELD_BY_CLUSTER if stage.external else None)

    def own_obstacle(self, stage: Stage) -> str | None:
        return stage.op.cache_obstacle or self.discovered.get(stage)

    def name(self, stage: Stage) -> str:
        """The name of the stage's profile. It changes with its code, arguments and input."""
        if not stage.op.trusted:
            return self._rough_name(stage)
        for each in self._unknown(stage, self._names, only_trusted=True):
            inputs = map(self.name, each.inputs)
            self._names[each], refusal = self.namer.name(
                each.op, self._representative(each), inputs
            )
            if refusal:
                self.discovered[each] = refusal
        return self._names[stage]

    def _representative(self, stage: Stage) -> GraphNode:
        """The same task of the stage in every process, though keys and their order are random."""
        tasks = self._stages.graph.tasks
        if len(stage.members) < 2:
            return stage.task
        keys: list[Any] = stage.members
        if all(type(key) is tuple and all(type(i) is int for i in key[1:]) for key in keys):
            return tasks[min(keys, key=lambda key: key[1:])]
        return min(map(tasks.__getitem__, keys), key=_sort_key)

    def _rough_name(self, stage: Stage) -> str:
        for each in self._unknown(stage, self._rough):
            functions = (*each.callees.unknown, *each.callees.steps)
            inputs = (self._rough[above] for above in each.inputs)
            self._rough[each] = rough_name(each.op.name, functions, inputs)
        return self._rough[stage]

    def _unknown(
        self, stage: Stage, known: dict[Stage, Any], *, only_trusted: bool = False
    ) -> list[Stage]:
        if stage in known:
            return []
        return toposort(
            [stage],
            lambda each: [
                above
                for above in each.inputs
                if above not in known and (above.op.trusted or not only_trusted)
            ],
        )


def _sort_key(value: Any, depth: int = 4) -> str:
    """A quick description of a task's arguments, which mostly tells it from its like."""
    if type(value) is Task and _SCALARS.issuperset(map(type, value.args)) and not value.kwargs:
        return repr(value.args)
    if isinstance(value, str | bytes):
        return repr(value[:200])
    if isinstance(value, int | float | PurePath | slice):
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return repr((value.shape, value.flat[:: max(1, value.size // 16)].tobytes()))
    if isinstance(value, Task):
        value = [*value.args, *value.kwargs.values()]
    elif isinstance(value, dict):
        value = list(islice(value.values(), 8))
    elif hasattr(type(value), "iloc"):
        return repr(np.asarray(value.iloc[:1]).tolist())
    elif isinstance(value, DataNode):
        value = [value.value]
    elif not isinstance(value, list | tuple):
        value = [] if callable(value) else list(getattr(value, "__dict__", {}).values())
    return ",".join(_sort_key(part, depth - 1) for part in value[:8]) if depth else ""
