"""The first steps of a linear chain, through the result cache. The stream calls this."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from dask_hybrid._compat import DataNode, GraphNode
from dask_hybrid.devices.current import current_worker
from dask_hybrid.graph.protocols import Key
from dask_hybrid.graph.reading import Block
from dask_hybrid.pipeline.ops import Op
from dask_hybrid.resultcache import results
from dask_hybrid.resultcache.cached import Location, fingerprint_task
from dask_hybrid.resultcache.fingerprint import Fingerprint, Fingerprinter, Unfingerprintable

logger = logging.getLogger(__name__)


class Incomplete(NamedTuple):
    """A result that must not be stored, such as one that lacks a sample that failed."""

    value: Any


class _Unfit(Exception):
    pass


@dataclass(eq=False)
class ChainCache:
    """One epoch's use of the cache by a chain. It travels to where the steps run.

    Parameters
    ----------
    ops
        The chain, in the order in which it runs.
    points
        The result of ``ops[:n]`` is cached, for each n here, in rising order.
    layout
        Names the form of the values, so that entries of another form are not found.
    """

    ops: Sequence[Op]
    points: Sequence[int]
    layout: str
    location: Location = field(default_factory=Location)
    _steps: dict[int, Fingerprint] = field(default_factory=dict)

    def load_or_compute(
        self,
        tasks: Mapping[Key, GraphNode],
        inputs: Mapping[Key, Any],
        compute: Callable[[Any, int, int], Any],
    ) -> tuple[Any, bool]:
        """One piece of the source after ``ops[:points[-1]]``, and whether it was a hit.

        Parameters
        ----------
        tasks, inputs
            What makes the piece: tasks in order, and the values that they read from others.
        compute
            ``compute(value, start, stop)`` takes `value` through ``ops[start:stop]``, in this
            thread. With a `start` of 0 it first runs `tasks`, and `value` is None. It may wrap its
            result in `Incomplete`.
        """
        try:
            prints = self._fingerprints(tasks, inputs)
        except Unfingerprintable as refusal:
            _report(self.ops[self.points[-1] - 1].name, str(refusal))
            value = compute(None, 0, self.points[-1])
            return value.value if isinstance(value, Incomplete) else value, False
        where = self.location.here(on_worker=current_worker() is not None)
        computed = []

        def through(level: int) -> Any:
            def run() -> Any:
                computed.append(level)
                start = self.points[level - 1] if level else 0
                value = compute(through(level - 1) if level else None, start, self.points[level])
                if isinstance(value, Incomplete):
                    raise _Unfit(value.value)
                return value

            try:
                return results.load_or_compute(prints[level], run, **where)
            except _Unfit as unfit:
                return unfit.args[0]

        return through(len(self.points) - 1), not computed

    def _fingerprints(
        self, tasks: Mapping[Key, GraphNode], inputs: Mapping[Key, Any]
    ) -> list[Fingerprint]:
        taker = Fingerprinter()
        found = {key: taker.of(DataNode("", value)) for key, value in inputs.items()}
        for key, task in tasks.items():
            found[key] = fingerprint_task(task, found, taker)
        prints, done = [found[key]], 0
        for point in self.points:
            for n in range(done, point):
                if n not in self._steps:
                    self._steps[n] = _of_step(self.ops[n], taker)
            steps = map(self._steps.get, range(done, point))
            prints.append(taker.of(self.layout, prints[-1], *steps))
            done = point
        return prints[1:]


def _of_step(op: Any, taker: Fingerprinter) -> Fingerprint:
    if not isinstance(op.call, Block):
        return taker.of(op.kind, op.call)
    blank = dict.fromkeys(op.call.task.dependencies, taker.of(None))
    return fingerprint_task(op.call.task, blank, taker)


@lru_cache(maxsize=32)
def _report(name: str, reason: str) -> None:
    logger.warning("%s was computed but not cached: %s", name, reason)
