"""What the consumer waited for, and the other figures of `Stream.stats`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dask_hybrid.pipeline.ops import Op
from dask_hybrid.stream.batching.producer import BatchProducer
from dask_hybrid.stream.stages.blocks import CACHE, COLLATE, PLANNING, READ, TRANSFER, Costs
from dask_hybrid.stream.stages.planning import CONSUMER, POOL, Route, places_of

_COUNTS = ("skipped", "skipped_partitions", "cache_hits", "cache_misses")


class StreamStats:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.costs = Costs()  # of the passes that have ended
        self._ops = ops
        self._waited: dict[int | str, float] = {}
        self._blame: Mapping[int | str, float] = {READ: 1.0}
        self._batches = self._samples = 0

    def wait(self, seconds: float, blame: Mapping[int | str, float]) -> None:
        """Share a wait among what went into the batch that ended it, by the time that each took."""
        if not any(blame.values()):
            blame = self._blame
        elif PLANNING not in blame:
            self._blame = blame
        total = sum(blame.values())
        for on, part in blame.items():
            self._waited[on] = self._waited.get(on, 0.0) + seconds * part / total

    def count(self, samples: int) -> None:
        self._batches += 1
        self._samples += samples

    def summary(
        self, route: Route | None, feeder: BatchProducer | None, width: int
    ) -> dict[str, Any]:
        costs = Costs({PLANNING: self._waited.get(PLANNING, 0.0)})
        for each in [self.costs, *([feeder.costs] if feeder else [])]:
            costs.add(each)
        route = route or Route(tuple(range(len(self._ops))))
        places = dict(zip(route.order, places_of(route, self._ops), strict=True))
        rows = [(PLANNING, CONSUMER), (READ, POOL), (CACHE, POOL), *places.items()]
        steps: dict[str, dict[str, Any]] = {}
        names: Counter[str] = Counter()
        waited = dict(self._waited)
        for on, place in (*rows, (TRANSFER, CONSUMER), (COLLATE, CONSUMER)):
            if on in places or on in costs.seconds:
                name = self._ops[on].name if isinstance(on, int) else f"({on})"
                names[name] += 1
                steps[name if names[name] == 1 else f"{name} #{names[name]}"] = {
                    "seconds": costs.seconds.get(on, 0.0),
                    "waited": waited.get(on, 0.0),
                    "place": place,
                }
        # Planning happens once, so it says nothing about what to make faster.
        lasting = {name: row["waited"] for name, row in steps.items() if name != f"({PLANNING})"}
        return {
            "batches": self._batches,
            "samples": self._samples,
            "waited": sum(waited.values()),
            "waited_on": max(lasting, key=lasting.__getitem__) if self._batches else None,
            "steps": steps,
            **{name: costs.counts[name] for name in _COUNTS},
            "parallelism": width,
            "running": feeder.running if feeder else 0,
            "buffered": feeder.held if feeder else 0,
        }
