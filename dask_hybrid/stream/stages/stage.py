"""A group of steps that run in one place, as a function of a load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask_hybrid.pipeline.ops import Op, rules_for
from dask_hybrid.stream.stages.blocks import Key, Load
from dask_hybrid.stream.stages.runner import StageOptions, StageRunner, Steps, bytes_of

if TYPE_CHECKING:
    from dask_hybrid.pipeline.caching import ChainCache


@dataclass(eq=False)
class PipelineStage:
    """The steps that run in one place.

    Attributes
    ----------
    memo
        Takes the first steps through the result cache.
    select_at
        The step before which to drop the samples that are another rank's or already consumed:
        the first from which on each sample is on its own.
    survey
        The step before which a load may profile some steps, those steps, and the budget.
    """

    steps: Steps
    manner: StageOptions
    first: bool = False
    last: bool = False
    on_device: bool = False
    memo: ChainCache | None = None
    select_at: int | None = None
    survey: tuple[int, Sequence[Op], float] | None = None

    def __call__(self, load: Load, *inputs: Any) -> Load:
        shared = dict(zip(load.inputs, inputs, strict=False))
        for _ in range(self.manner.retries + 1):
            done = load.fresh()
            for parcel in done.parcels:
                self._carry(
                    StageRunner(parcel, done.costs, self.manner, self.on_device), done, shared
                )
            if not any(parcel.failures for parcel in done.parcels):
                break
        return done

    def _carry(self, trip: StageRunner, load: Load, shared: dict[Key, Any]) -> None:
        parcel, at = trip.parcel, 0
        if self.memo:
            from dask_hybrid.stream.stages.caching import fill

            at = fill(self.memo, trip, self.steps, shared)
        elif self.first:
            trip.read(shared)
        stops = {self.select_at, self.survey[0] if self.survey and load.survey else None}
        for stop in sorted(stop for stop in stops if stop is not None):
            trip.run(self.steps[at:stop])
            at = stop
            if stop == self.select_at:
                trip.select()
            if self.survey and stop == self.survey[0] and load.survey and parcel.values:
                from dask_hybrid.pipeline.profiling.survey import survey

                _, ops, budget = self.survey
                sample = parcel.values if self.manner.by_rows else [parcel.values]
                rules = rules_for(ops, check=False)
                load.findings = survey(ops, rules, sample, budget, cache=False)
                load.survey = False
        trip.run(self.steps[at:])
        if self.last:
            trip.pack()
        parcel.piece = parcel.piece._replace(tasks={})
        parcel.nbytes = bytes_of(parcel.values) + (0 if parcel.keys is None else parcel.keys.nbytes)
