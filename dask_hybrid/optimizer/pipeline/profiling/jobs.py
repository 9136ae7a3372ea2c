"""The tasks that take a survey: ahead of the run and within a deadline, or during the run."""

from __future__ import annotations

import contextvars
import copy
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, RunsTasks
from dask_hybrid.core.graph.subgraph import evaluate, upstream
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.step import Step
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.planning.costs import Profile, Rule
from dask_hybrid.optimizer.pipeline.profiling.measurement import (
    OUT_OF_BUDGET,
    Measurement,
    profile_of_call,
)
from dask_hybrid.optimizer.pipeline.profiling.store import ProfileRecord, publish, to_records
from dask_hybrid.optimizer.pipeline.profiling.survey import Findings, Order, survey

LARGEST_SAMPLE = 1000  # tasks that may be run to get one
_GRACE = 0.25  # of the budget, for the call that was running when it ended


@dataclass
class SampleSource:
    """How to make the input of a chain for a few partitions."""

    tasks: dict[Key, GraphNode]
    #: For each partition, the key of its input, or a list of keys if it has not exactly one.
    picks: Sequence[Any]
    share: float = 1.0  # see `survey`
    placement: dict[str, Any] | None = field(default_factory=dict)  # None: nowhere will do
    hybrids: tuple[Hybrid, ...] = ()

    @property
    def held(self) -> list[Key]:
        """The keys that it needs from the cluster."""
        picks = (key for pick in self.picks for key in (pick if type(pick) is list else [pick]))
        needs = (key for task in self.tasks.values() for key in task.dependencies)
        return [key for key in dict.fromkeys([*picks, *needs]) if key not in self.tasks]

    def partitions(self, held: dict[Key, Any]) -> Iterator[Any]:
        graph = {key: DataNode(key, value) for key, value in held.items()} | self.tasks
        for pick in self.picks:
            keys = pick if type(pick) is list else [pick]
            needed = upstream(graph, keys)
            values = evaluate({k: _copy_task(t, self.hybrids) for k, t in needed.items()}, keys)
            yield dict(zip(keys, values, strict=True)) if type(pick) is list else values[0]


def _copy_task(task: GraphNode, hybrids: Iterable[Hybrid]) -> GraphNode:
    """What a step changes in place must not be the graph's own data."""
    try:
        return _copy(task, hybrids)
    except TypeError:
        if isinstance(task, DataNode):
            raise
        return task  # It holds something like an open HDF5 file, which is only read.


def _copy(value: Any, hybrids: Iterable[Hybrid]) -> Any:
    return copy.deepcopy(value, {id(each): each for each in hybrids})


@dataclass(eq=False)
class ProfilingJob(HoldsHybrids):
    """The survey of some steps, in a form that can travel to their data."""

    hybrids: tuple[Hybrid, ...]
    ops: Sequence[Op]
    rules: Sequence[Rule]
    names: Sequence[str]  # of their profiles
    known: Sequence[Profile | None]
    first: bool  # the steps start their chain
    also_try: Order | None
    options: dict[str, Any]
    folder: Path
    budget: float  # that of the whole call

    def __call__(self, source: SampleSource, budget: float, *held: Any) -> dict[str, ProfileRecord]:
        """Survey a sample from `source`, and return what is known when the budget ends.

        A step cannot be interrupted. One that is still running is recorded as at least that slow,
        and its thread publishes the true figure if the process lives to see it.
        """
        progress = Measurement([None] * len(self.ops))
        done: list[dict[str, ProfileRecord]] = []
        abandoned = threading.Event()
        # A step finds its worker through one or the other, depending on Dask's version.
        context = contextvars.copy_context()
        local = getattr(sys.modules.get("distributed.utils"), "thread_state", threading.local())
        state = dict(vars(local))

        def work() -> None:
            vars(local).update(state)
            partitions = source.partitions(dict(zip(source.held, held, strict=True)))
            done.append(self.run(partitions, budget, progress=progress, source_share=source.share))
            if abandoned.is_set():
                publish(done[0], self.folder)

        began = perf_counter()
        thread = threading.Thread(
            target=context.run, args=[work], name="dask-hybrid-profile", daemon=True
        )
        thread.start()
        thread.join(budget * (1 + _GRACE))
        abandoned.set()
        if done:
            return done[0]
        profiles, seconds = list(progress.profiles), progress.source_seconds
        running = progress.running
        if running and not profiles[running[0]]:
            index, start, size = running
            profiles[index] = Profile(perf_counter() - start, size, size, finished=False)
        elif not any(profiles):  # still reading
            profiles[0], seconds = Profile(0, 1, 1, finished=False), perf_counter() - began
        findings = Findings(profiles, seconds * source.share, {}, OUT_OF_BUDGET)
        return self._records(findings)

    def run(self, partitions: Iterable[Any], budget: float, **how: Any) -> dict[str, ProfileRecord]:
        try:
            ops = [replace(op, call=_copy(op.call, self.hybrids)) for op in self.ops]
            findings = survey(
                ops,
                self.rules,
                partitions,
                budget,
                known=self.known,
                also_try=self.also_try,
                **how,
                **self.options,
            )
        except Exception as error:
            problem = f"the sample cannot be examined ({type(error).__name__}: {error})"
            findings = Findings([None] * len(self.ops), problem=problem)
        return self._records(findings)

    def _records(self, findings: Findings) -> dict[str, ProfileRecord]:
        return dict(
            zip(
                self.names,
                to_records(findings, self.rules, self.budget, first=self.first),
                strict=True,
            )
        )


@dataclass(eq=False)
class ProfiledTask(RunsTasks):
    """A task of the real run that also measures: itself, or the `job` whose steps it starts."""

    task: GraphNode
    inputs: tuple[Key, ...]
    steps: tuple[Step, ...]  # those that it calls
    name: str  # of its profile
    folder: Path
    job: ProfilingJob | None = None

    def subgraph(self) -> tuple[dict[Key, GraphNode], tuple[Key, ...]]:
        return {self.task.key: self.task}, self.inputs

    def __call__(self, *values: Any) -> Any:
        inputs = dict(zip(self.inputs, values, strict=True))
        if self.job is None:
            result, profile = profile_of_call(self.task, inputs, self.steps)
            publish({self.name: ProfileRecord(profile)}, self.folder)
            return result
        if self.job.ops[0].kind != "block" and isinstance(values[0], Iterator):
            inputs = {self.inputs[0]: list(values[0])}
        if not any(isinstance(value, Iterator) for value in inputs.values()):
            sample = inputs[self.inputs[0]] if len(inputs) == 1 else inputs
            publish(self.job.run([sample], self.job.budget, finish_one=True), self.folder)
        return self.task(inputs)
