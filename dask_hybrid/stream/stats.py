"""What the consumer waited for, and the other figures of `Stream.stats`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dask_hybrid.stream.batching.producer import BatchProducer
from dask_hybrid.stream.planning import CONSUMER, POOL, as_written, places_of
from dask_hybrid.stream.source_pipeline import SourcePipeline
from dask_hybrid.stream.stages.blocks import (
    CACHE,
    COLLATE,
    PLANNING,
    READ,
    TRANSFER,
    Activity,
    Costs,
)

#: An activity, with the number of its source.
Work = tuple[int, Activity]
_COUNTS = ("skipped", "skipped_partitions", "cache_hits", "cache_misses")
_OWN_WORK = {READ: POOL, CACHE: POOL, TRANSFER: CONSUMER, COLLATE: CONSUMER, PLANNING: CONSUMER}


class StreamStats:
    def __init__(self, pipelines: Sequence[SourcePipeline]) -> None:
        self._pipelines = pipelines
        self._costs = [Costs() for _ in pipelines]  # of the passes that have ended
        self._waited: defaultdict[Work, float] = defaultdict(float)
        self._latest: Mapping[Work, float] = {(0, READ): 1.0}
        self._batches = self._samples = 0

    def add_planning(self, seconds: float) -> None:
        self._costs[0].spend(PLANNING, seconds)
        self._waited[0, PLANNING] += seconds

    def add_wait(self, seconds: float, causes: Mapping[Work, float]) -> None:
        """Share a wait among what went into the batch that ended it, by the time that each took."""
        if any(causes.values()):
            self._latest = causes
        total = sum(self._latest.values())
        for work, part in self._latest.items():
            self._waited[work] += seconds * part / total

    def add_batch(self, samples: int) -> None:
        self._batches += 1
        self._samples += samples

    def add_pass(self, producer: BatchProducer) -> None:
        for total, costs in zip(self._costs, producer.costs, strict=True):
            total.add(costs)

    def summary(self, producer: BatchProducer | None) -> dict[str, Any]:
        totals = [Costs() for _ in self._pipelines]
        for each in (self._costs, *([producer.costs] if producer else [])):
            for total, costs in zip(totals, each, strict=True):
                total.add(costs)
        waited, names = dict(self._waited), Counter[str]()
        steps: dict[str, dict[str, Any]] = {}
        for name, place, works in self._rows(totals):
            names[name] += 1
            steps[name if names[name] == 1 else f"{name} #{names[name]}"] = {
                "seconds": sum(totals[source].seconds.get(on, 0.0) for source, on in works),
                "waited": sum(waited.get(work, 0.0) for work in works),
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
            **{name: sum(total.counts[name] for total in totals) for name in _COUNTS},
            "parallelism": sum(pipeline.throttle.parallelism for pipeline in self._pipelines),
            "running": producer.running if producer else 0,
            "buffered": producer.buffered if producer else 0,
        }

    def _rows(self, totals: Sequence[Costs]) -> Iterator[tuple[str, str, list[Work]]]:
        """The name, the place and the work of each row, in the order of the work."""

        def own_work(*activities: str) -> Iterator[tuple[str, str, list[Work]]]:
            for on in activities:
                if on == PLANNING or any(on in total.seconds for total in totals):
                    yield f"({on})", _OWN_WORK[on], [(n, on) for n in range(len(totals))]

        yield from own_work(PLANNING, READ, CACHE)
        for source, pipeline in enumerate(self._pipelines):
            ops, plan = pipeline.source.ops, pipeline.plan or as_written(pipeline.source)
            for index, place in zip(plan.order, places_of(plan, ops), strict=True):
                yield ops[index].name, place, [(source, index)]
        yield from own_work(TRANSFER, COLLATE)
