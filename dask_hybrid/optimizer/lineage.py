"""What follows for a stage from all that is upstream of it."""

from __future__ import annotations

import hashlib
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_hybrid._compat import DataNode, GraphNode, Task
from dask_hybrid.graph.reading import rewired
from dask_hybrid.graph.subgraph import toposort
from dask_hybrid.hashing.code import code_digest
from dask_hybrid.optimizer.stages import Stage, Stages
from dask_hybrid.pipeline.ops import Op, cache_obstacle

if TYPE_CHECKING:
    from dask_hybrid.resultcache.fingerprint import Fingerprinter

_SCALARS = frozenset({int, float, str})
HELD = "its input is held by the cluster, and so has no fingerprint"


class Lineage:
    """Answers for any stage, each worked out once and only when asked."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._names: dict[Stage, str] = {}
        self._rough: dict[Stage, str] = {}
        self._obstacles: dict[Stage, str | None] = {}
        #: Obstacles to caching that only a fingerprint or a sample shows.
        self.discovered: dict[Stage, str] = {}

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        from dask_hybrid.resultcache.fingerprint import Fingerprinter

        return Fingerprinter()

    @cached_property
    def _tainted(self) -> set[Stage]:
        found: set[Stage] = set()
        for stage in self._stages.all:
            if not stage.op.trusted or stage.rigid or not found.isdisjoint(stage.inputs):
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
        return stage not in self._tainted

    def feeds_shuffle(self, stage: Stage) -> bool:
        return stage in self._before_shuffle

    def obstacle(self, stage: Stage) -> str | None:
        """Why the results of `stage` cannot be cached. Ask once those upstream are planned."""
        for each in self._unknown(stage, self._obstacles):
            self._obstacles[each] = self.obstacle_above(each) or self.own_obstacle(each)
        return self._obstacles[stage]

    def obstacle_above(self, stage: Stage) -> str | None:
        found = next(filter(None, map(self.obstacle, stage.inputs)), None)
        return found or (HELD if stage.external else None)

    def own_obstacle(self, stage: Stage) -> str | None:
        op = stage.op
        return cache_obstacle(op.name, op.trusted, op.inner) or self.discovered.get(stage)

    def name(self, stage: Stage) -> str:
        """The stage's name in the ledger. It changes with its code, its arguments and its input."""
        if not stage.op.trusted:
            return self._rough_name(stage)
        for each in self._unknown(stage, self._names, stop_at_strangers=True):
            above = sorted(map(self.name, each.inputs))
            digest, refusal = self._digest(each.op, self._representative(each))
            if refusal:
                self.discovered[each] = f"{each.op.name} cannot be fingerprinted: {refusal}"
            self._names[each] = _hash(digest, above)
        return self._names[stage]

    def _representative(self, stage: Stage) -> GraphNode:
        """The same task of the stage in every process, though keys and their order are random."""
        tasks = self._stages.graph.tasks
        if len(stage.members) < 2:
            return stage.task
        keys: list[Any] = stage.members
        if all(type(key) is tuple and all(type(i) is int for i in key[1:]) for key in keys):
            return tasks[min(keys, key=lambda key: key[1:])]
        return min(map(tasks.__getitem__, keys), key=_outline)

    def _digest(self, op: Op, subject: Any) -> tuple[str, str | None]:
        from dask_hybrid.resultcache.fingerprint import Unfingerprintable

        if needs := getattr(subject, "dependencies", None):
            subject = rewired(subject, None, dict.fromkeys(needs, DataNode("", None)))
        try:
            return self.fingerprinter.of(subject, files=False).digest, None
        except Unfingerprintable as refusal:
            return op.name + code_digest(*op.inner), str(refusal)

    def _rough_name(self, stage: Stage) -> str:
        """An undeclared function's state may change with every call, so only its code counts."""
        for each in self._unknown(stage, self._rough):
            code = code_digest(*each.callees.unknown, *each.callees.steps)
            self._rough[each] = _hash(each.op.name, code, sorted(map(self._rough.get, each.inputs)))  # type: ignore[type-var]
        return self._rough[stage]

    def _unknown(
        self, stage: Stage, known: dict[Stage, Any], *, stop_at_strangers: bool = False
    ) -> list[Stage]:
        if stage in known:
            return []
        return toposort(
            [stage],
            lambda each: [
                above
                for above in each.inputs
                if above not in known and (above.op.trusted or not stop_at_strangers)
            ],
        )


def _outline(value: Any, depth: int = 4) -> str:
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
    return ",".join(_outline(part, depth - 1) for part in value[:8]) if depth else ""


def _hash(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
