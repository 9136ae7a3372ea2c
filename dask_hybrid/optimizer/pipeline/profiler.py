"""Getting the `Findings` for a chain: from the profiles on disk, or else from a `survey`.

A survey runs where the data is: ahead of the run and within a deadline if a `Sample` can be had,
and otherwise inside one task of the real run, for the next plan.
"""

from __future__ import annotations

import contextvars
import copy
import json
import logging
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dask_hybrid.core import config
from dask_hybrid.core._compat import DataNode, GraphNode, TaskRef
from dask_hybrid.core.graph.fused import run_tasks, upstream
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, RunsTasks
from dask_hybrid.core.storage.records import RecordFolder
from dask_hybrid.devices.current import current_client, current_worker
from dask_hybrid.functions.hybrid import Hybrid, hybrids_in
from dask_hybrid.functions.step import Step
from dask_hybrid.optimizer.pipeline.measurement import (
    OUT_OF_BUDGET,
    Measurement,
    measure,
    profile_of_call,
    try_order,
)
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.planner import (
    UNTRIED,
    Findings,
    Order,
    Profile,
    Rule,
    decide,
    segments,
)

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_VERSION, _MOST_RECORDS = 3, 4096
_TOPIC = "dask-hybrid-profiles"
_GRACE = 1.25  # times the budget, for the call that was running when it ended
_ROUND_TRIP = 1.0  # seconds beyond that for a worker to import, answer and be heard


def survey(
    ops: Sequence[Op],
    rules: Sequence[Rule],
    partitions: Iterable[Any],
    budget: float,
    *,
    known: Findings | None = None,
    into: Measurement | None = None,
    **options: Any,
) -> Findings:
    """Measure `ops` on a sample of `partitions`, and try the orders that `decide` will ask about.

    Parameters
    ----------
    ops, rules
        The last operations of a trusted chain, or all of them, and the rules of the whole chain.
    budget, into
        The seconds after which no step starts, and what `measure` fills in.
    known
        Earlier findings, which win over the new ones, so that plans and cache entries stay put.
    **options
        As for `decide`.
    """
    began, start = perf_counter(), len(rules) - len(ops)
    measure(ops, partitions, budget, found := into or Measurement([None] * len(ops)))
    findings = _joined(known or Findings([None] * len(rules)), found)

    def trial(order: Order) -> str | None:
        if not found.samples or order[:start] != tuple(range(start)):
            return UNTRIED
        tail, left = [index - start for index in order[start:]], budget - (perf_counter() - began)
        return findings.trials.setdefault(order, try_order(ops, tail, found.samples, left))

    decide(rules, findings, trial=trial, **options)
    return findings


def _joined(known: Findings, found: Measurement) -> Findings:
    start = len(known.profiles) - len(found.profiles)
    profiles = list(map(_settled, known.profiles, [None] * start + found.profiles))
    seconds = known.source_seconds or (0.0 if start else found.source_seconds * found.share)
    return Findings(profiles, seconds, dict(known.trials), found.problem)


def _settled(old: Profile | None, new: Profile | None) -> Profile | None:
    return old if old and (old.finished or not new) else new


@dataclass(frozen=True)
class ProfileRecord:
    """What is kept about one step in one place of a pipeline."""

    profile: Profile | None = None
    source_seconds: float = 0.0  # if it is the first of its chain
    #: If it is the last: the orders of the chain that were tried, and their faults.
    trials: dict[Order, str | None] = field(default_factory=dict)
    exhausted: float = 0.0  # a budget that was too small for a survey which started here

    def joined(self, new: ProfileRecord) -> ProfileRecord:
        """A finished profile is never replaced, so that plans stay put."""
        return ProfileRecord(
            _settled(self.profile, new.profile),
            self.source_seconds or new.source_seconds,
            self.trials | new.trials,
            max(self.exhausted, new.exhausted),
        )

    def encode(self) -> dict[str, Any]:
        return asdict(self) | {"trials": list(self.trials.items())}

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> ProfileRecord:
        profile = Profile(**fields["profile"]) if fields["profile"] else None
        amounts = [profile.seconds, profile.size_in, profile.size_out] if profile else []
        if not all(0 <= amount < 1e30 for amount in (*amounts, fields["source_seconds"])):
            raise ValueError("not a measurement")
        trials = {tuple(order): fault for order, fault in fields["trials"]}
        return cls(profile, fields["source_seconds"], trials, float(fields["exhausted"]))


@dataclass(frozen=True)
class ProfileStore:
    """The records in a folder. One that is damaged is absent, and a failure to write is logged."""

    folder: RecordFolder[ProfileRecord]

    def get(self, name: str) -> ProfileRecord:
        return self.folder.get(name) or ProfileRecord()

    def put(self, records: Mapping[str, ProfileRecord]) -> None:
        """Add to what is known."""
        fields = {name: self.get(name).joined(new).encode() for name, new in records.items()}
        try:
            self.folder.put(fields)
        except OSError as error:
            logger.info("Cannot keep profiles in %s: %s", self.folder.path, error)

    def publish(self, records: Mapping[str, ProfileRecord]) -> None:
        """Send `records` from a running task to the process that planned it."""
        if worker := current_worker():
            encoded = {name: record.encode() for name, record in records.items()}
            worker.log_event(_TOPIC, {"records": json.dumps(encoded)})
        if worker is None or self.folder.path.parent.is_dir():
            self.put(records)

    def receive(self, event: tuple[float, dict[str, Any]]) -> None:
        """Keep what a worker has published, since it may not see this folder."""
        sent = json.loads(event[1]["records"])
        self.put({name: ProfileRecord.decode(sent[name]) for name in filter(str.isalnum, sent)})


@dataclass
class Sample:
    """How to make the input of a step for a few partitions."""

    tasks: dict[Key, GraphNode]
    needs: Sequence[Sequence[Key]]  # the keys of each partition's inputs
    share: float  # how much of the time that a partition takes to arrive a cache hit saves
    placement: dict[str, Any] | None  # None: nowhere will do
    hybrids: tuple[Hybrid, ...]

    @property
    def held(self) -> list[Key]:
        """The keys that it needs from the cluster."""
        needs = [*self.needs, *(task.dependencies for task in self.tasks.values())]
        return list({key: None for each in needs for key in each if key not in self.tasks})

    def partitions(self, held: dict[Key, Any]) -> Iterator[Any]:
        graph = {key: DataNode(key, value) for key, value in held.items()} | self.tasks
        for keys in self.needs:
            values: dict[Key, Any] = {}
            if tasks := {key: self._copied(task) for key, task in upstream(graph, keys).items()}:
                run_tasks(tasks, values, keep=set(keys))
            yield values[keys[0]] if len(keys) == 1 else {key: values[key] for key in keys}

    def _copied(self, task: GraphNode) -> GraphNode:
        """What a step changes in place must not be the graph's own data."""
        try:
            return _copy(task, self.hybrids)
        except TypeError:
            if isinstance(task, DataNode):
                raise
            return task  # It holds something like an open HDF5 file, which is only read.


def _copy(value: Any, hybrids: Iterable[Hybrid]) -> Any:
    return copy.deepcopy(value, {id(each): each for each in hybrids})


@dataclass(eq=False)
class Job(HoldsHybrids):
    """A `survey` of the last steps of a chain, in a form that can travel to their data."""

    hybrids: tuple[Hybrid, ...]
    ops: Sequence[Op]
    rules: Sequence[Rule]
    names: Sequence[str]  # of the whole chain's profiles
    known: Findings
    options: dict[str, Any]
    store: ProfileStore
    budget: float  # that of the whole call

    @property
    def start(self) -> int:
        return len(self.rules) - len(self.ops)

    def __call__(self, sample: Sample, budget: float, *held: Any) -> Findings:
        """Survey `sample`, and return what is known when the budget ends.

        A step cannot be interrupted. One that is still running is recorded as at least that slow,
        and its thread publishes the true figure if the process lives to see it.
        """
        progress = Measurement([None] * len(self.ops), share=sample.share)
        abandoned = threading.Event()
        done: list[Findings] = []
        # A step finds its worker through one or the other, depending on Dask's version.
        context = contextvars.copy_context()
        local = getattr(sys.modules.get("distributed.utils"), "thread_state", threading.local())
        state, began = dict(vars(local)), perf_counter()

        def work() -> None:
            vars(local).update(state)
            partitions = sample.partitions(dict(zip(sample.held, held, strict=True)))
            done.append(self.run(partitions, budget, progress))
            if abandoned.is_set():
                self.store.publish(self.records(done[0]))

        thread = threading.Thread(None, context.run, "dask-hybrid-profile", [work], daemon=True)
        thread.start()
        thread.join(budget * _GRACE)
        abandoned.set()
        return done[0] if done else _joined(self.known, progress.so_far(perf_counter() - began))

    def run(self, partitions: Iterable[Any], budget: float, into: Measurement) -> Findings:
        try:
            ops = [replace(op, call=_copy(op.call, self.hybrids)) for op in self.ops]
            how = {"known": self.known, "into": into, **self.options}
            return survey(ops, self.rules, partitions, budget, **how)
        except Exception as error:
            problem = f"the sample cannot be examined ({type(error).__name__}: {error})"
            return replace(self.known, problem=problem)

    def records(self, findings: Findings) -> dict[str, ProfileRecord]:
        records = [ProfileRecord(profile) for profile in findings.profiles]
        records[0] = replace(records[0], source_seconds=findings.source_seconds)
        records[-1] = replace(records[-1], trials=findings.trials)
        if findings.problem == OUT_OF_BUDGET:  # Any other cause, such as a missing file, may pass.
            records[self.start] = replace(records[self.start], exhausted=self.budget)
        return dict(zip(self.names, records, strict=True))


@dataclass(eq=False)
class ProfiledTask(RunsTasks):
    """A task of the real run that also measures: itself, or the `job` whose steps it starts."""

    task: GraphNode
    inputs: tuple[Key, ...]
    steps: tuple[Step, ...]  # those that it calls
    job: Job | str  # or the name of its own profile
    store: ProfileStore

    def subgraph(self) -> tuple[dict[Key, GraphNode], tuple[Key, ...]]:
        return {self.task.key: self.task}, self.inputs

    def __call__(self, *values: Any) -> Any:
        inputs, job = dict(zip(self.inputs, values, strict=True)), self.job
        if isinstance(job, str):
            result, profile = profile_of_call(self.task, inputs, self.steps)
            self.store.publish({job: ProfileRecord(profile)})
            return result
        if job.ops[0].kind != "block" and isinstance(values[0], Iterator):
            inputs = {self.inputs[0]: list(values[0])}
        if not any(isinstance(value, Iterator) for value in inputs.values()):
            sample = inputs[self.inputs[0]] if len(inputs) == 1 else inputs
            found = Measurement([None] * len(job.ops), finish_one=True)
            self.store.publish(job.records(job.run([sample], job.budget, found)))
        return self.task(inputs)


class Profiler:
    """Spends one call's profile budget. `options` are those of `decide`."""

    def __init__(self, **options: Any) -> None:
        client, self._options = current_client(), options
        self.client = None if client is None or client.asynchronous else client
        path = config.directory() / "profiles"
        self.store = ProfileStore(RecordFolder(path, _VERSION, ProfileRecord.decode, _MOST_RECORDS))
        self.budget = self._left = config.get("optimizer.profile-budget")

    def findings(
        self,
        ops: Sequence[Op],
        rules: Sequence[Rule],
        names: Sequence[str],
        sample_at: Callable[[int, Findings], Sample | None],
    ) -> tuple[Findings, Job | None]:
        """All that can be known now of a chain of trusted `ops`, and what is left for the real run.

        `sample_at` gives the input of the step at a position, if it is to be had ahead of the run.
        """
        records = [self.store.get(name) for name in names]
        known = Findings(
            [r.profile for r in records], records[0].source_seconds, records[-1].trials
        )

        def job_from(start: int) -> Job:
            hybrids = (each for op in ops[start:] for each in hybrids_in(op.function or op.call))
            fields = ops[start:], rules, names, known, self._options, self.store, self.budget
            return Job(tuple(dict.fromkeys(hybrids)), *fields)

        begun: set[int] = set()
        while (start := self._first_unknown(rules, known)) is not None:
            job = job_from(start)
            if self._left <= 0 or self.store.get(names[start]).exhausted >= self.budget:
                return replace(known, problem=OUT_OF_BUDGET), job
            if start in begun or known.problem not in (None, OUT_OF_BUDGET):
                return known, job
            begun.add(start)
            sample, taken = sample_at(start, known), job
            if sample is None and start:
                sample, taken = sample_at(0, known), job_from(0)
            if sample is None or (found := self._take(taken, sample)) is None:
                return known, job
            self.store.put(taken.records(known := found))
        if None in known.profiles:
            known.problem = "an earlier step returns an iterator"
        return known, None

    def listen(self) -> None:
        if self.client:
            self.client.subscribe_topic(_TOPIC, self.store.receive)

    def _first_unknown(self, rules: Sequence[Rule], known: Findings) -> int | None:
        """Where a survey must start, to measure what has no profile and to try the best order."""
        starts: list[int] = []

        def note(order: Order) -> None:
            starts.append(next(place for place, index in enumerate(order) if place != index))

        runs = segments([rule.movable for rule in rules])
        if len(runs) < len(rules):
            decide(rules, known, trial=note, **self._options)
        for run in runs:
            profiles = known.profiles[run.start : run.stop]
            if any(profile and not profile.storable for profile in profiles):
                break
            if None in profiles or (len(run) > 1 and not all(p and p.finished for p in profiles)):
                starts.append(run.start)
        return min(starts, default=None)

    def _take(self, job: Job, sample: Sample) -> Findings | None:
        job, began = replace(job, hybrids=(*job.hybrids, *sample.hybrids)), perf_counter()
        try:
            if self.client and self.client.nthreads():
                return self._take_on_cluster(self.client, job, sample)
            return None if sample.held else job(sample, self._left)
        finally:
            self._left -= perf_counter() - began

    def _take_on_cluster(self, client: Client, job: Job, sample: Sample) -> Findings | None:
        if sample.placement is None:
            return None
        self.listen()
        how = {"key": f"profile-{uuid.uuid4().hex}", "priority": 2**20, **sample.placement}
        held, future = map(TaskRef, sample.held), None  # type: ignore[arg-type]
        try:
            future = client.submit(job, sample, self._left, *held, retries=0, **how)
            return future.result(timeout=self._left * _GRACE + _ROUND_TRIP)
        except Exception as error:  # The real run will meet the cause, if it lasts, and say so.
            logger.info("Cannot profile %s on the cluster: %r", job.ops[0].name, error)
            return None
        finally:
            if future is not None:
                future.release()
