"""The first steps of a stream, through the result cache."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dask_hybrid._compat import DataNode
from dask_hybrid.devices.current import current_worker
from dask_hybrid.graph.reading import Block
from dask_hybrid.resultcache import results
from dask_hybrid.resultcache.cached import Location, fingerprint_task
from dask_hybrid.resultcache.fingerprint import Fingerprint, Fingerprinter, Unfingerprintable
from dask_hybrid.stream.stages.blocks import CACHE, Key

if TYPE_CHECKING:
    from dask_hybrid.stream.stages.runner import StageRunner, Steps

logger = logging.getLogger(__name__)

_FORMAT = "stream-1"  # a piece's codes and values


class _Unfit(Exception):
    """A result that must not be stored: a sample is missing from it, or it depends on chance."""


@dataclass(eq=False)
class Memo:
    """One epoch's use of the cache. Each of `points` is a number of steps whose result is kept."""

    points: tuple[int, ...]
    location: Location = field(default_factory=Location)
    # Taken where the steps run, once an epoch. Every load checks that they still hold.
    _steps: dict[int, Fingerprint] = field(default_factory=dict)

    def fill(self, trip: StageRunner, steps: Steps, shared: dict[Key, Any]) -> int:
        """Give the trip's parcel its values, and say how many of `steps` they have been through."""
        parcel, costs = trip.parcel, trip.costs
        began, before = perf_counter(), sum(costs.seconds.values())
        try:
            prints = self._fingerprints(trip, steps, shared)
        except Unfingerprintable as refusal:
            _report(steps[self.points[-1] - 1][1].name, str(refusal))
            trip.read(shared)
            return 0
        where = self.location.here(on_worker=current_worker() is not None)
        computed = []

        def through(level: int) -> None:
            def compute() -> tuple[list[int], list[Any]]:
                computed.append(level)
                if level:
                    through(level - 1)
                else:
                    trip.read(shared)
                trip.run(steps[self.points[level - 1] if level else 0 : self.points[level]])
                if parcel.failures or trip.drew:
                    raise _Unfit
                return parcel.codes, parcel.values

            try:
                parcel.codes, parcel.values = results.load_or_compute(
                    prints[level], compute, **where
                )
            except _Unfit:
                return

        through(len(self.points) - 1)
        costs.counts["cache_misses" if computed else "cache_hits"] += 1
        costs.spend(CACHE, perf_counter() - began - (sum(costs.seconds.values()) - before))
        return self.points[-1]

    def _fingerprints(
        self, trip: StageRunner, steps: Steps, shared: dict[Key, Any]
    ) -> list[Fingerprint]:
        piece, taker = trip.parcel.piece, Fingerprinter()
        found = {key: taker.of(DataNode("", shared[key])) for key in piece.inputs}
        for key, task in piece.tasks.items():
            found[key] = fingerprint_task(task, found, taker)
        prints, done = [found[key]], 0
        for point in self.points:
            for n in range(done, point):
                if n not in self._steps:
                    self._steps[n] = _of_step(steps[n][1], taker)
            prints.append(taker.of(_FORMAT, prints[-1], *map(self._steps.get, range(done, point))))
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
