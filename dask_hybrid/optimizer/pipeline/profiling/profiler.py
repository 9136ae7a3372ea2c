"""Getting the findings for a chain: from the store where it has them, else from a sample."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dask_hybrid.core import config
from dask_hybrid.core._compat import TaskRef
from dask_hybrid.core.graph.client import current_client
from dask_hybrid.functions.hybrid import hybrids_in
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.planning.costs import Rule
from dask_hybrid.optimizer.pipeline.planning.planner import ChainPlan
from dask_hybrid.optimizer.pipeline.planning.search import segments
from dask_hybrid.optimizer.pipeline.profiling.jobs import ProfilingJob, SampleSource
from dask_hybrid.optimizer.pipeline.profiling.measurement import OUT_OF_BUDGET
from dask_hybrid.optimizer.pipeline.profiling.store import ProfileRecord, ProfileStore, part_of
from dask_hybrid.optimizer.pipeline.profiling.survey import UNTRIED, Findings, Order, decide

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

#: The input of the step at a position, given the plan of the steps before it; None if it is not
#: to be had ahead of the run.
SourceFactory = Callable[[int, ChainPlan | None], SampleSource | None]
_ROUND_TRIP = 1.0  # seconds beyond the budget for a worker to import, answer and be heard


def warn_of_obstacles(findings: Findings) -> None:
    """Say once that a step was seen to do what rules out caching it."""
    for profile in findings.profiles:
        if profile and profile.obstacle:
            from dask_hybrid.optimizer.resultcache.cache import warn_once

            warn_once(profile.obstacle)


class Profiler:
    """Spends one call's profile budget."""

    def __init__(self) -> None:
        client = current_client()
        self.client = None if client is None or client.asynchronous else client
        self.store = ProfileStore(config.directory() / "profiles")
        self.budget = self._left = config.get("optimizer.profile-budget")

    def findings(
        self,
        ops: Sequence[Op],
        rules: Sequence[Rule],
        names: Sequence[str],
        source: SourceFactory,
        options: dict[str, Any],
    ) -> tuple[Findings, tuple[int, ProfilingJob] | None]:
        """All that `decide` needs for a chain of trusted `ops`, as far as it can be had now.

        The second value is the survey that is left for the real run to take, if any, with the
        position of its first step.
        """
        asked = []
        while True:
            findings, start, order = self._recall(rules, names, options)
            if start is None:
                return findings, None
            job = self._job(ops, rules, names, findings, start, order, options)
            pending, record = (start, job), self.store.get(names[start])
            # A larger budget is worth another try.
            retries = record.problem == OUT_OF_BUDGET and record.budget < self.budget
            problem = None if retries else record.problem
            if not problem and self._left <= 0:
                problem = OUT_OF_BUDGET
            if problem or (start, order) in asked:
                return replace(findings, problem=problem or findings.problem), pending
            asked.append((start, order))
            head = None
            if start:
                earlier = self._recall(rules[:start], names[:start], options)[0]
                head = decide(rules[:start], earlier, **options)
            if (found := source(start, head)) is None and start and (found := source(0, None)):
                job = self._job(ops, rules, names, findings, 0, order, options)
            if found is None or not (records := self._take(job, found)):
                return findings, pending
            self.store.put(records)

    def _recall(
        self, rules: Sequence[Rule], names: Sequence[str], options: dict[str, Any]
    ) -> tuple[Findings, int | None, Order | None]:
        """What is known; where the first gap is; and the order that lacks a trial."""
        records = [self.store.get(name) for name in names]
        seconds = records[0].source_seconds if records else None
        problem = next((record.problem for record in records if record.problem), None)
        findings = Findings([record.profile for record in records], seconds or 0.0, {}, problem)
        runs = segments([rule.movable for rule in rules])
        untried: list[tuple[int, Order]] = []

        def trial(order: Order) -> str | None:
            faults = []
            for run in runs:
                if part := part_of(order, run):
                    faults.append(records[run.stop - 1].trials.get(part, UNTRIED))
                    if faults[-1] is UNTRIED:
                        untried.append((run.start, order))
            findings.trials[order] = next(filter(None, faults), None)
            return findings.trials[order]

        if any(len(run) > 1 for run in runs):
            decide(rules, findings, trial=trial, **options)
        for run in runs:
            profiles = findings.profiles[run.start : run.stop]
            if any(profile and not profile.storable for profile in profiles):
                if None in findings.profiles:
                    findings.problem = "an earlier step returns an iterator"
                break
            if None in profiles or (len(run) > 1 and not all(p and p.finished for p in profiles)):
                return findings, min([run.start, *(start for start, _ in untried)]), None
        return (findings, *untried[0]) if untried else (findings, None, None)

    def _job(
        self,
        ops: Sequence[Op],
        rules: Sequence[Rule],
        names: Sequence[str],
        findings: Findings,
        start: int,
        order: Order | None,
        options: dict[str, Any],
    ) -> ProfilingJob:
        tail = [
            replace(rule, after=frozenset(i - start for i in rule.after if i >= start))
            for rule in rules[start:]
        ]
        if any(rule.blocks_cache for rule in rules[:start]):
            options = options | {"cache": False}
        hybrids = {each: None for op in ops[start:] for each in hybrids_in(op.function or op.call)}
        return ProfilingJob(
            tuple(hybrids),
            ops[start:],
            tail,
            names[start:],
            findings.profiles[start:],
            not start,
            order and tuple(index - start for index in order[start:]),
            options,
            self.store.path,
            self.budget,
        )

    def _take(self, job: ProfilingJob, source: SampleSource) -> dict[str, ProfileRecord] | None:
        job = replace(job, hybrids=(*job.hybrids, *source.hybrids))
        began = perf_counter()
        try:
            if self.client and self.client.nthreads():
                return self._take_on_cluster(self.client, job, source)
            return None if source.held else job(source, self._left)
        finally:
            self._left -= perf_counter() - began

    def _take_on_cluster(
        self, client: Client, job: ProfilingJob, source: SampleSource
    ) -> dict[str, ProfileRecord] | None:
        if source.placement is None:
            return None
        self.store.listen(client)
        future = None
        try:
            future = client.submit(
                job,
                source,
                self._left,
                *map(TaskRef, source.held),  # type: ignore[arg-type]
                key=f"profile-{uuid.uuid4().hex}",
                priority=2**20,
                retries=0,
                **source.placement,
            )
            return future.result(timeout=self._left * 1.25 + _ROUND_TRIP)
        except Exception as error:  # The real run will meet the cause, if it lasts, and say so.
            logger.info("Cannot profile %s on the cluster: %r", job.ops[0].name, error)
            return None
        finally:
            if future is not None:
                future.release()
