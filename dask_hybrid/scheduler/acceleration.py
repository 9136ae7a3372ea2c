"""Decides which of Dask's own array tasks the policy places as if they were hybrid.

Tasks that may move and feed one another form a region, which is judged as a whole: a cheap
operation is worth a GPU if its input is there already, and not otherwise. A region that has been
seen to gain nothing is left to Dask, and so costs nothing. Within the others the policy places each
task.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dask.typing import Key

from dask_hybrid.core import _compat
from dask_hybrid.core.durations import MOST_SIGNATURES, Hardware, Point, Signature
from dask_hybrid.core.graph.fused import Program
from dask_hybrid.devices.acceleration.recognition import (
    OPERATORS,
    HostCall,
    TaskOperations,
    operations_of,
)
from dask_hybrid.scheduler.policy.work import TaskKind
from dask_hybrid.scheduler.workers import WorkerTracker

if TYPE_CHECKING:
    from distributed.scheduler import TaskState

# In a `Signature`, a task's movable operations count as one function of this name.
ARRAY_OPERATIONS = "array operations"
MIN_GAIN = 1.1
PLACING = 0.001  # seconds that a task costs more when the policy places it
OUTGROWN = 2  # a declined region is taken up once its tasks have taken this many times as long,
JITTER = 1.0  # and these seconds more, which a busy machine would not explain
LIGHT_BYTES, LIGHT_SECONDS = 2**16, 0.005  # of input, and of work

SHARED = "the plan gave these tasks to CPU workers"
NO_GAIN = "with its copies, a GPU was no faster on this chain of operations"
NO_GPU = "no GPU worker can use CuPy"


@dataclass(eq=False, slots=True)
class Region:
    """Connected tasks that may move.

    `declined` says why they are left to Dask, if they are. `overrun` is how many seconds they have
    since taken beyond what would still support that.
    """

    batches: list[Batch] = field(default_factory=list)
    declined: str | None = None
    overrun: float = 0.0


@dataclass(eq=False, slots=True)
class Batch:
    """The tasks of one group that are made of the same operations.

    `signature` is None if none of these may move. `cpu_seconds` is what declining assumed of each.
    """

    operations: TaskOperations
    signature: Signature | None
    sample: TaskState | None
    keys: list[Key] = field(default_factory=list)
    region: Region | None = None
    cpu_seconds: float = 0.0

    @property
    def name(self) -> str:
        return ", ".join(sorted(self.operations.movable))


class Accelerator:
    """The scheduler's part of ``accelerate=True``.

    Parameters
    ----------
    always
        Use the GPU whatever has been learned.
    verify
        The share of the tasks on a GPU that are also computed on the host.

    Attributes
    ----------
    host_only
        The kinds of calls that GPU workers have found they must leave on the host, and why.
    on_host
        The seconds for which each operation has run on the host.
    """

    def __init__(self, tracker: WorkerTracker, *, always: bool, verify: float) -> None:
        self.tracker = tracker
        self.policy = tracker.policy
        self.always = always
        self.verify = verify
        self.batches: dict[Key, Batch] = {}
        self.host_only: dict[str, str] = {}
        self.on_host: Counter[HostCall] = Counter()
        self._due: set[Region] = set()  # declined, on grounds that no longer hold
        self._awaits_gpu = False  # whether a region may have been declined for lack of one
        self._sent: Counter[Signature] = Counter()

    def select(self, tasks: Iterable[TaskState], hybrid: Container[TaskState]) -> dict[Any, str]:
        """The tasks for the policy to place, each with its entry for `Signature.functions`."""
        tasks = list(tasks)
        batches = self._classify(ts for ts in tasks if ts.key not in self.batches)
        for region in _regions(batches):
            if not (self.always or any(_touches(batch, hybrid) for batch in region.batches)):
                region.declined = self._judge(region)
            self._awaits_gpu |= region.declined == NO_GPU
        for batch in batches:
            batch.sample = None
        return {
            ts: batch.signature.functions[0]
            for ts in tasks
            if (batch := self.batches[ts.key]).signature
            and not (batch.region and batch.region.declined)
        }

    def _classify(self, tasks: Iterable[TaskState]) -> list[Batch]:
        """Reads one task of each form. The worker checks every call, so a slip costs only time."""
        found: dict[Hashable, Batch] = {}
        for ts in tasks:
            form = ts.group, _form(ts.run_spec)
            if (batch := found.get(form)) is None:
                operations = operations_of(ts.run_spec)
                # Arithmetic on anything but a collection's chunks is seldom on large arrays.
                is_arithmetic = operations.movable <= OPERATORS and not isinstance(ts.key, tuple)
                moves = operations.movable and (self.always or not is_arithmetic)
                signature = _signature(ts, operations) if moves else None
                batch = found[form] = Batch(operations, signature, ts)
            batch.keys.append(ts.key)
            self.batches[ts.key] = batch
        return list(found.values())

    def _judge(self, region: Region) -> str | None:
        """Why to leave `region` to Dask. One that is mostly unmeasured is tried."""
        if not (gpus := self._gpus()):
            return NO_GPU if self.tracker.is_settled else None
        cpus = {w.hardware for w in self.tracker.workers.values() if w.pool == "cpu"}
        on_cpu = on_gpu = unknown = 0.0
        for batch in region.batches:
            if batch.signature is None:
                continue
            cpu, gpu = self._fastest(batch.signature, cpus), self._fastest(batch.signature, gpus)
            count = len(batch.keys)
            if (either := cpu or gpu) is None:
                unknown += count * PLACING
                continue
            batch.cpu_seconds = either.seconds
            if cpu is None or gpu is None:
                unknown += count * either.seconds
            else:
                on_cpu += count * cpu.seconds
                on_gpu += count * (MIN_GAIN * (gpu.seconds + self._copying(batch, gpu)) + PLACING)
        return NO_GAIN if unknown < on_cpu <= on_gpu else None

    def _fastest(self, signature: Signature, classes: Iterable[Hardware]) -> Point | None:
        """The measurements that can be relied on, at the size of input that was seen last."""
        durations, points = self.policy.state.durations, []
        nbytes = durations.typical_size(signature)
        for hardware in classes:
            curve = durations.find(signature, hardware)
            if curve and (point := curve.nearest(nbytes)):
                # A first call compiles. An earlier run's refusal may have been for its dtype.
                is_current = point.kernel or signature in self.policy.journal.totals
                if hardware.pool == "cpu" or (point.warm and is_current):
                    points.append(point)
        return min(points, key=lambda point: point.seconds, default=None)

    def _copying(self, batch: Batch, point: Point) -> float:
        """A task's seconds on copies. Persisted data moves once for many rounds, and is free."""
        assert batch.sample is not None

        def is_outside(ts: TaskState) -> bool:
            return getattr(self.batches.get(ts.key), "region", None) is not batch.region

        enters = any(is_outside(ts) and not ts.who_wants for ts in batch.sample.dependencies)
        leaves = any(map(is_outside, batch.sample.dependents))
        nbytes = enters * point.nbytes + leaves * point.output
        return point.delay + nbytes / self.policy.state.link_rate

    def reconsidered(self) -> list[Key]:
        """The keys of regions that were declined, and should be placed by the policy after all."""
        if self._awaits_gpu and self._gpus():
            self._awaits_gpu = False
            regions = (batch.region for batch in self.batches.values())
            self._due.update(region for region in regions if region and region.declined == NO_GPU)
        due, self._due = self._due, set()
        for region in due:
            region.declined = None
        return [key for region in due for batch in region.batches for key in batch.keys]

    def _gpus(self) -> set[Hardware]:
        workers = self.tracker.workers.values()
        return {w.hardware for w in workers if w.pool == "gpu" and "cupy" in w.hardware.libraries}

    def is_light(self, ts: TaskState, kind: TaskKind) -> bool:
        """Whether a ready task is one of Dask's operations on small arrays, and nothing else.

        Such are the last steps of a reduction. To plan for them takes longer than to run them.
        """
        batch = self.batches.get(ts.key)
        if not (batch and batch.signature) or batch.operations.kept or kind.restriction:
            return False
        latest = self.policy.state.durations.latest(kind.signature)
        is_brief = latest is None or latest.seconds < LIGHT_SECONDS
        # An input that many tasks share is being broadcast, and their results may be large.
        is_alone = all(len(dep.dependents) == 1 for dep in ts.dependencies)
        return is_brief and 0 < ts.get_nbytes_deps() <= LIGHT_BYTES and is_alone

    def hints(self, kind: TaskKind) -> dict[str, Any]:
        """The fields of `devices.current.Hints` for a task on its way to a GPU worker."""
        signature, codes = kind.signature, self.policy.state.failing_in(kind)
        if not (is_accelerated(signature) or kind.rearranges) or code_in(signature) in codes:
            return {}
        if len(self._sent) > MOST_SIGNATURES:
            self._sent.clear()
        self._sent[signature] += 1
        # The first of each kind, and then at even steps.
        is_sample = (
            bool(self.verify) and (self._sent[signature] - 1) * self.verify % 1 < self.verify
        )
        return {
            "accelerate": "always" if self.always else "large",
            "host_only": self.host_only,
            "verify": is_sample,
        }

    def finished(self, ts: TaskState, kind: TaskKind, seconds: float) -> None:
        """Account for a task that ran on the host, and whose worker told nothing of its calls."""
        if (batch := self.batches.get(ts.key)) is None:
            return
        if functions := [name.rpartition(":")[0] for name in kind.signature.functions]:
            names = (batch.name if name == ARRAY_OPERATIONS else name for name in functions)
            self.ran_on_host(", ".join(names), SHARED, seconds)
        elif batch.signature and batch.region:
            self.ran_on_host(batch.name, batch.region.declined or SHARED, seconds)
            batch.region.overrun += seconds - OUTGROWN * batch.cpu_seconds
            if batch.region.declined == NO_GAIN and batch.region.overrun > JITTER:
                self._due.add(batch.region)
        elif batch.operations.kept:
            self.ran_on_host(*batch.operations.kept, seconds)

    def ran_on_host(self, operation: str, reason: str, seconds: float) -> None:
        if len(self.on_host) > MOST_SIGNATURES:
            self.on_host = Counter(dict(self.on_host.most_common(MOST_SIGNATURES // 2)))
        self.on_host[HostCall(operation, reason)] += seconds  # type: ignore[assignment]

    def forget(self, key: Key) -> None:
        self.batches.pop(key, None)
        if not self.batches:
            self._due.clear()


def is_accelerated(signature: Signature) -> bool:
    return code_in(signature) is not None


def code_in(signature: Signature) -> str | None:
    """What stands for its array operations where a hybrid function has its code."""
    entries = (function.rpartition(":") for function in signature.functions)
    return next((code for name, _, code in entries if name == ARRAY_OPERATIONS), None)


def _form(task: Any) -> Hashable:
    """Cheap to read, and seldom equal for tasks of one group that have different operations."""
    func = getattr(task, "func", None)
    if func is _compat._execute_subgraph:
        return len(task.args[0])
    if isinstance(func, Program):
        return len(func.calls)
    return type(func).__name__, getattr(func, "__code__", None) or getattr(func, "__name__", None)


def _signature(ts: TaskState, operations: TaskOperations) -> Signature:
    code = hashlib.sha256(" ".join(sorted(operations.movable)).encode()).hexdigest()[:16]
    return Signature(ts.prefix.name, (f"{ARRAY_OPERATIONS}:{code}",))


def _touches(batch: Batch, hybrid: Container[TaskState]) -> bool:
    ts = batch.sample
    assert ts is not None
    return any(other in hybrid for other in (ts, *ts.dependencies, *ts.dependents))


def _regions(batches: list[Batch]) -> list[Region]:
    """The connected parts of the new `batches` that move, or that only slice and join."""
    by_group: dict[Any, list[Batch]] = defaultdict(list)
    for batch in batches:
        assert batch.sample is not None
        is_link = batch.operations.kept is None and batch.sample.dependencies
        if batch.signature or is_link:
            by_group[batch.sample.group].append(batch)
    neighbours = defaultdict(set)
    for group in by_group:
        for other in group.dependencies & by_group.keys():
            neighbours[group].add(other)
            neighbours[other].add(group)
    regions = []
    while by_group:
        region, reached = Region(), [next(iter(by_group))]
        while reached:
            if members := by_group.pop(group := reached.pop(), None):
                region.batches += members
                reached += neighbours[group]
        for batch in region.batches:
            batch.region = region
        if any(batch.signature for batch in region.batches):
            regions.append(region)
    return regions
