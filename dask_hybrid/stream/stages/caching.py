"""The first steps of a stream, through the result cache."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING, Any

from dask_hybrid.pipeline.caching import ChainCache, Incomplete
from dask_hybrid.stream.stages.blocks import CACHE, Key

if TYPE_CHECKING:
    from dask_hybrid.stream.stages.runner import StageRunner, Steps

LAYOUT = "stream-1"  # a piece's codes and values


def fill(cache: ChainCache, trip: StageRunner, steps: Steps, shared: dict[Key, Any]) -> int:
    """Give the trip's parcel its values, and say how many of `steps` they have been through."""
    parcel, costs = trip.parcel, trip.costs
    began, before = perf_counter(), sum(costs.seconds.values())

    def compute(value: Any, start: int, stop: int) -> Any:
        if start:
            parcel.codes, parcel.values = value
        else:
            trip.read(shared)
        trip.run(steps[start:stop])
        value = parcel.codes, parcel.values
        return Incomplete(value) if parcel.failures or trip.drew else value

    inputs = {key: shared[key] for key in parcel.piece.inputs}
    (parcel.codes, parcel.values), hit = cache.load_or_compute(parcel.piece.tasks, inputs, compute)
    costs.counts["cache_hits" if hit else "cache_misses"] += 1
    costs.spend(CACHE, perf_counter() - began - (sum(costs.seconds.values()) - before))
    return cache.points[-1]
