"""Reading a graph: which tasks to manage, and what the policy must know of their place in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from dask.typing import Key

from dask_hybrid.core.durations import Signature
from dask_hybrid.core.graph.files import Read, is_data, reads_of
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.devices.acceleration.recognition import only_rearranges
from dask_hybrid.devices.current import is_gpu_resource
from dask_hybrid.functions.hybrid import Finder, Hybrid
from dask_hybrid.scheduler.acceleration import Accelerator
from dask_hybrid.scheduler.policy.work import Job, Task, TaskKind

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState, WorkerState

SHARED_URL = 8
MANY_KINDS = 16
FEW_TASKS = 8  # among many prefixes, those with no more tasks than this are learned together
NEAR = 3  # a task with more inputs than this gathers unrelated work


class Restriction(NamedTuple):
    """A user's ``workers=``, ``resources=`` and ``allow_other_workers=``."""

    workers: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()
    resources: tuple[tuple[str, float], ...] = ()
    loose: bool = False

    @classmethod
    def of(cls, ts: TaskState) -> Restriction | None:
        if not (ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions):
            return None
        return cls(
            frozenset(ts.worker_restrictions or ()),
            frozenset(ts.host_restrictions or ()),
            tuple((ts.resource_restrictions or {}).items()),
            bool(ts.loose_restrictions),
        )

    def apply(self, ts: TaskState) -> None:
        ts.worker_restrictions = set(self.workers) or None
        ts.host_restrictions = set(self.hosts) or None
        ts.resource_restrictions = dict(self.resources) or None
        ts.loose_restrictions = self.loose

    @property
    def pins(self) -> bool:
        """Whether the user has already chosen the pool or the very worker."""
        if any(is_gpu_resource(name) or name.lower() == "cpu" for name, _ in self.resources):
            return True
        return len(self.workers) == 1 and not self.hosts and not self.loose

    def is_supplied_by(self, worker: WorkerState) -> bool:
        return all(worker.resources.get(name, -1) >= amount for name, amount in self.resources)

    def addresses(self, scheduler: Scheduler) -> frozenset[str]:
        """The running workers that it allows, by Dask's rules."""
        hosts = {scheduler.coerce_hostname(host) for host in self.hosts}
        strict = frozenset(
            worker.address
            for worker in scheduler.running
            if self.is_supplied_by(worker)
            and (
                not (self.workers or hosts)
                or worker.address in self.workers
                or worker.host in hosts
            )
        )
        return strict if strict or not self.loose else frozenset(scheduler.workers)


_UNRESTRICTED = Restriction()


@dataclass(eq=False, slots=True)
class TaskRecord:
    """A task of interest, for as long as the scheduler knows its key."""

    kind: TaskKind
    managed: bool = True
    barrier: Key | None = None
    reads: list[Read] | None = None
    library: str | None = None  # that of its hybrid function, or of the one that it slices for
    destination: str | None = None  # the worker where its persisted result will probably be used
    may_repeat: bool = True  # until a trial of it has failed
    was_ready: bool = False  # in an earlier attempt
    job: Job | None = None
    task: Task | None = None  # the attempt under way
    written: tuple[Any, ...] | None = None  # its restrictions, while they are ours

    @property
    def saved(self) -> Restriction:
        """The user's own restrictions."""
        return cast(Restriction, self.kind.restriction or _UNRESTRICTED)


def analyze_graph(
    tasks: Iterable[TaskState],
    scheduler: Scheduler,
    plain: str,
    on_device: Container[Key],
    known: Mapping[Key, TaskRecord],
    live: int,
    destinations: Mapping[TaskState, str],
    accelerator: Accelerator | None,
) -> tuple[dict[TaskState, TaskRecord], list[TaskState]]:
    """Hybrid tasks, what feeds and slices them, readers of cached files, and tasks kept to a pool.

    `known` are the records of earlier graphs, and `live` is how many kinds the policy has now.
    `destinations` says where to run tasks that persist data for hybrid work to come.
    The tasks that the `accelerator` selects count as hybrid.
    Besides their records, it returns all of the graph's tasks, each after its inputs.
    """
    tasks = [ts for ts in tasks if ts.run_spec is not None and ts.priority]
    finder = Finder()
    found = {ts: inside for ts in tasks if Hybrid.alive and (inside := finder.search(ts.run_spec))}
    pools = {ts: plain for ts in tasks if ts not in found} if plain != "any" else {}
    movable = accelerator.select(tasks, found) if accelerator else {}
    for ts in movable:
        found.setdefault(ts, ())
        if plain == "cpu":
            pools.pop(ts, None)
    if on_device:
        pools |= {ts: "gpu" for ts in tasks if any(dep.key in on_device for dep in ts.dependencies)}
    reads = _reads(tasks, scheduler)
    continues = known and any(dep.key in known for ts in tasks for dep in ts.dependencies)
    if not (found or pools or reads or destinations or continues):
        return {}, []
    tasks = _in_order([*tasks, *_unstarted_inputs(found, set(tasks), known)])
    barriers = _barriers(tasks)
    feeding = _feeding(tasks, found)
    libraries = _rearranging(tasks, found, known)
    merges = live + len({ts.prefix for ts in tasks}) > MANY_KINDS
    kinds: dict[object, TaskKind] = {}
    records = {}
    for ts in tasks:
        saved = Restriction.of(ts)
        if ts not in found:
            is_producer = ts in feeding and (not ts.dependencies or scheduler.is_rootish(ts))
            wanted = is_producer or ts in reads or ts in libraries or ts in destinations
            if saved or not ((wanted and not is_unmanageable(ts)) or ts in pools):
                continue
        prefix, functions = ts.prefix.name, found.get(ts, ())
        # Keys named after files or samples make a prefix each, of which little could be learned.
        is_one_of_many = merges and live + len(kinds) >= MANY_KINDS and ts not in movable
        if is_one_of_many and len(ts.prefix) <= FEW_TASKS:
            prefix = "-".join(function.__name__ for function in functions) or "other"
        rearranges = ts in libraries and ts not in found
        # Sending a slice to a CPU worker would cost a download, and save the GPU nothing.
        pool = None if rearranges and pools.get(ts) == "cpu" else pools.get(ts)
        key = prefix, functions, pool, saved, rearranges, movable.get(ts)
        if key not in kinds:
            kinds[key] = kind_of(*key)
        managed = not (is_unmanageable(ts) or (saved and saved.pins))
        barrier = barriers[ts].key if ts in barriers else None
        destination = None if ts in found or ts in feeding else destinations.get(ts)
        records[ts] = TaskRecord(
            kinds[key], managed, barrier, reads.get(ts), libraries.get(ts), destination
        )
    return records, tasks


def _in_order(tasks: list[TaskState]) -> list[TaskState]:
    """Dask's order is topological within a submission, and keys that it knew keep their place."""
    tasks.sort(key=lambda ts: ts.priority[1:])  # type: ignore[index]
    among = set(tasks)
    return toposort(tasks, lambda ts: among.intersection(ts.dependencies))


def _unstarted_inputs(
    hybrid: Iterable[TaskState], new: Container[TaskState], known: Container[Key]
) -> set[TaskState]:
    """Chunks that were persisted a moment ago, and can still be read where they will be used."""
    return {
        dep
        for ts in hybrid
        for dep in ts.dependencies
        if dep.state in ("queued", "no-worker") and dep not in new and dep.key not in known
    }


def _rearranging(
    ordered: list[TaskState],
    hybrid: Mapping[TaskState, tuple[Hybrid, ...]],
    known: Mapping[Key, TaskRecord],
) -> dict[TaskState, str | None]:
    """Hybrid tasks and the slices and joins that touch them, with the library that each feeds."""
    libraries = {ts: inside[0].arrays if inside else "cupy" for ts, inside in hybrid.items()}
    for ts in reversed(ordered):
        if ts not in libraries and ts.dependencies:
            after = next((later for later in ts.dependents if later in libraries), None)
            if after is not None and only_rearranges(ts.run_spec):
                libraries[ts] = libraries[after]
    for ts in ordered:
        if ts not in libraries:
            follows = any(dep in libraries or dep.key in known for dep in ts.dependencies)
            if follows and only_rearranges(ts.run_spec):
                libraries[ts] = None
    return libraries


def _reads(tasks: list[TaskState], scheduler: Scheduler) -> dict[TaskState, list[Read]]:
    def lookup(key: Key) -> object:
        return getattr(scheduler.tasks.get(key), "run_spec", None)

    reads = {
        ts: found
        for ts in tasks
        if len(ts.dependencies) <= NEAR or all(is_data(dep.run_spec) for dep in ts.dependencies)
        if ts.run_spec and (found := reads_of(ts.run_spec, lookup))
    }
    # A URL that many tasks are given is a store or a huge file, of which each wants a part.
    named = Counter(read.path for found in reads.values() for read in found if read.fs is None)
    own = {ts: [r for r in found if named[r.path] <= SHARED_URL] for ts, found in reads.items()}
    return {ts: found for ts, found in own.items() if found}


def kind_of(
    prefix: str,
    functions: tuple[Hybrid, ...],
    pool: str | None,
    saved: Restriction | None,
    rearranges: bool,
    operations: str | None = None,
) -> TaskKind:
    """`operations` stands for those of Dask's own that may move, if any do."""
    entries = {f"{f.__name__}:{f.code}" for f in functions} | (
        {operations} if operations else set()
    )
    pools = {function.pool for function in functions} | {pool}
    caps = [function.cpu_copies for function in functions if function.cpu_copies is not None]
    return TaskKind(
        Signature(prefix, tuple(sorted(entries))),
        pool="gpu" if "gpu" in pools else "cpu" if "cpu" in pools else None,
        libraries=frozenset(f.arrays for f in functions if f.pool == "gpu"),
        setups=tuple(sorted({f.setup.token for f in functions if f.setup})),
        cpu_copies=min(caps, default=None),
        restriction=saved,
        rearranges=rearranges,
    )


def is_unmanageable(ts: TaskState) -> bool:
    """Actors cannot wait in no-worker, and a P2P shuffle sets its outputs' restrictions itself."""
    return bool(ts.actor or _is_shuffle_barrier(ts) or shuffle_barriers(ts))


def shuffle_barriers(ts: TaskState) -> list[TaskState]:
    return [dep for dep in ts.dependencies if _is_shuffle_barrier(dep)]


def _is_shuffle_barrier(ts: TaskState) -> bool:
    return isinstance(ts.key, str) and ts.key.startswith("shuffle-barrier")


def _barriers(ordered: list[TaskState]) -> dict[TaskState, TaskState]:
    """For each task, the last unfinished one that it and many others wait for.

    An iteration's new centres are an example. Work behind one cannot fill slots that are idle now.
    """
    siblings = Counter(ts.prefix for ts in ordered)
    position = {ts: i for i, ts in enumerate(ordered)}
    last: dict[TaskState, TaskState] = {}
    passed_on: dict[TaskState, TaskState] = {}
    for ts in ordered:
        if passed_on and (above := [passed_on[d] for d in ts.dependencies if d in passed_on]):
            last[ts] = passed_on[ts] = max(above, key=position.__getitem__)
        fan = len(ts.dependents)
        # With many like it, each feeds only its own part of the graph.
        if (
            fan >= 4
            and ts.state != "memory"
            and fan > (len(ts.group) if fan >= 16 else siblings[ts.prefix])
        ):
            passed_on[ts] = ts
    return last


def _feeding(ordered: list[TaskState], hybrid: Container[TaskState]) -> set[TaskState]:
    """The tasks whose result meets hybrid work."""
    # A plain task's result may also lie waiting beside a hybrid task's, as y does in f(x) + y.
    near: set[TaskState] = set()
    for ts in ordered:
        if ts in hybrid or (len(ts.dependencies) <= NEAR and not near.isdisjoint(ts.dependencies)):
            near.add(ts)
    feeding: set[TaskState] = set()
    for ts in reversed(ordered):
        if any(later in feeding or later in near for later in ts.dependents):
            feeding.add(ts)
    return feeding
