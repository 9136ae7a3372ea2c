"""Where a task's inputs are, and where persisted data should be.

No single round would repay moving a chunk, so placement never does. But data that has been read
twice will probably be read again, and `Migrator` moves it to the workers that suit it, in the
background. State that each round replaces cannot move ahead, so the task that replaces it is sent
away instead. When data of the same prefix is persisted again, it is read where it will be needed.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from dask.typing import Key

from dask_hybrid.scheduler.policy.cluster import PolicyState, WorkerModel, learned
from dask_hybrid.scheduler.policy.plan import ChunkRate, chunk_rates, quotas
from dask_hybrid.scheduler.policy.work import NO_INPUTS, Inputs, Task, TaskKind

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState, WorkerState

PORTABLE = 64 * 1024  # bytes of input that are not worth keeping a task near
_ARRAYS = ("numpy.ndarray", "tuple", "list", "dict")

# The part of a round's time that moves must save: to begin, and to go on. Noise saves less.
GAIN_TO_BEGIN, GAIN_TO_GO_ON = 0.1, 0.02
PLAN_COST = 2e-4  # seconds between two plans, for each chunk
LEAD = 0.15  # seconds, a little more than those between two ticks
GIVE_UP = 60.0  # seconds after which a move that has not ended is forgotten
MOST_REMEMBERED = 100


class DataLocations:
    def __init__(self, scheduler: Scheduler, state: PolicyState) -> None:
        self.scheduler = scheduler
        self.state = state
        self.migrator = Migrator(scheduler, state)
        self.resident: dict[Key, set[str]] = {}  # the workers whose device has each key

    def __bool__(self) -> bool:
        return bool(self.resident or self.migrator.chunks)

    def inputs_of(self, ts: TaskState, kind: TaskKind, *, again: bool) -> Inputs:
        """Call it as the task becomes ready. To do so `again` is no second use of its data."""
        if not ts.dependencies:
            return NO_INPUTS
        nbytes = ts.get_nbytes_deps()
        main = max(ts.dependencies, key=type(ts).get_nbytes if kind.rearranges else _own_bytes)
        if kind.rearranges:
            # Slicing anything but an array may be reading it, which is not for one worker alone.
            is_near = (
                str(main.type).removeprefix("builtins.") in _ARRAYS or main.key in self.resident
            )
        else:
            is_near = nbytes > PORTABLE or main.key in self.resident
        if not is_near:
            return Inputs(nbytes)
        own_bytes = sum(map(_own_bytes, ts.dependencies))
        homes = tuple(worker.address for worker in islice(main.who_has or (), 8))
        if own_bytes <= PORTABLE:
            return Inputs(nbytes, own_bytes, homes)
        workers = filter(None, map(self.state.workers.get, homes))
        place = "gpu" if any(worker.pool == "gpu" for worker in workers) else "cpu"
        if not self.resident.get(main.key, set()).isdisjoint(homes):
            place = "device"
        destination = None
        if kind.signature.functions and self._is_kept(main) and not again:
            others = [dep for dep in ts.dependencies if dep is not main and self._is_kept(dep)]
            destination = self.migrator.read([main, *others], kind)
        return Inputs(nbytes, own_bytes, homes, place, destination=destination)

    def _is_kept(self, ts: TaskState) -> bool:
        """Whether a large result is persisted, or was when the task that reads it was submitted."""
        if ts.actor:
            return False  # another worker would get only a handle on it
        is_own = ts.get_nbytes() > PORTABLE and len(ts.waiters or ()) <= 4
        return is_own and (bool(ts.who_wants) or ts.key in self.migrator.chunks)

    def finished(self, ts: TaskState, task: Task, worker: WorkerModel) -> None:
        if task.inputs.place is None or not self.migrator.chunks:
            return
        main = max(ts.dependencies, key=type(ts).get_nbytes)
        if ts.who_wants and 2 * ts.get_nbytes() >= task.inputs.own_bytes:
            self.migrator.replaced(main, ts)
        if not worker.has_input_of(task) and len(task.inputs.homes) == 1:
            self.migrator.fetched(main.key, task.inputs.homes[0], worker.address)

    def update(self, address: str, changes: Iterable[tuple[Key, bool]]) -> None:
        """Hear from a GPU worker which keys its device has gained and lost."""
        for key, is_resident in changes:
            if is_resident and getattr(self.scheduler.tasks.get(key), "state", None) == "memory":
                self.resident.setdefault(key, set()).add(address)
            elif key in self.resident:
                self.resident[key].discard(address)
                if not self.resident[key]:
                    del self.resident[key]

    def without_device_copy(self, ts: TaskState) -> set[WorkerState] | None:
        """The workers that could drop a result and cause no new upload. None if that is any."""
        if resident := self.resident.get(ts.key):
            running = self.scheduler.running  # a retiring worker's copy is the one to drop
            return {w for w in ts.who_has or () if w.address not in resident or w not in running}
        return None

    def forget(self, key: Key) -> None:
        self.resident.pop(key, None)
        self.migrator.forget(key)


def _own_bytes(ts: TaskState) -> float:
    """An input that many tasks share crosses once for all of them."""
    return ts.get_nbytes() / len(ts.waiters or (ts,))


@dataclass(eq=False)
class Chunk:
    """The persisted inputs of one task, the largest first."""

    parts: list[TaskState]
    dataset: Dataset
    read_at: float
    reads: int = 1
    key_reads: int = 0  # of those, since it was last replaced
    is_replaced: bool = False  # whether each read makes its successor
    destination: str | None = None
    source: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.get_nbytes() for part in self.parts)


@dataclass(eq=False)
class Dataset:
    """The chunks of one collection, and the kinds of task that have read them lately."""

    name: str
    origin: str  # the prefix of the tasks that read it in
    chunks: dict[Chunk, None] = field(default_factory=dict)
    kinds: dict[TaskKind, float] = field(default_factory=lambda: defaultdict(float))
    nbytes: float = 0.0  # of a chunk, when it was last planned
    period: float = 0.0  # seconds between two reads of a chunk
    planned_at: float = 0.0
    is_moving: bool = False

    def age_kinds(self) -> None:
        """Their weights are halved with every round, so that a kind that has stopped drops out."""
        if (total := sum(self.kinds.values())) > 2 * len(self.chunks):
            recent = {kind: n / 2 for kind, n in self.kinds.items() if n > total / 20}
            self.kinds = defaultdict(float, recent or self.kinds)


class Migrator:
    def __init__(self, scheduler: Scheduler, state: PolicyState) -> None:
        self.scheduler = scheduler
        self.state = state
        self.chunks: dict[Key, Chunk] = {}  # by the key of the largest part
        self._datasets: dict[str, Dataset] = {}
        self._reread: set[Dataset] = set()
        self._under_way: dict[Chunk, float] = {}  # and since when
        self._by_origin: OrderedDict[str, Dataset] = OrderedDict()  # they outlast their chunks

    def read(self, parts: list[TaskState], kind: TaskKind) -> str | None:
        """Note that a task is about to read persisted data; where to send it, if anywhere."""
        now, main = monotonic(), parts[0]
        if (chunk := self.chunks.get(main.key)) is None:
            name = main.prefix.name
            if (dataset := self._datasets.get(name)) is None:
                dataset = self._datasets[name] = Dataset(name, _origin(main).prefix.name)
            chunk = self.chunks[main.key] = Chunk(parts, dataset, now)
            dataset.chunks[chunk] = None
        else:
            dataset = chunk.dataset
            dataset.period = max(now - chunk.read_at, 0.9 * dataset.period)
            chunk.parts, chunk.read_at, chunk.reads = parts, now, chunk.reads + 1
            self._reread.add(dataset)
        dataset.kinds[kind] += 1
        chunk.key_reads += 1
        chunk.is_replaced &= chunk.key_reads == 1
        if chunk in self._under_way:
            return None
        destination, chunk.destination = chunk.destination, None
        return destination

    def fetched(self, key: Key, source: str, target: str) -> None:
        """A task has fetched a chunk. Dask will drop one copy, which should be the old one."""
        manager, chunk = self.scheduler.extensions.get("amm"), self.chunks.get(key)
        if chunk and chunk.destination is None and manager and manager.running:
            chunk.source, chunk.destination = source, target
            self._under_way[chunk] = monotonic()

    def replaced(self, old: TaskState, new: TaskState) -> None:
        """A task has made persisted data like its input, which it was the first to read."""
        chunk = self.chunks.get(old.key)
        if (
            chunk is None
            or chunk.key_reads > 1
            or chunk in self._under_way
            or new.key in self.chunks
        ):
            return
        self.chunks[new.key] = self.chunks.pop(old.key)
        chunk.parts, chunk.key_reads, chunk.is_replaced = [new], 0, True

    def forget(self, key: Key) -> None:
        if chunk := self.chunks.pop(key, None):
            del chunk.dataset.chunks[chunk]
            self._under_way.pop(chunk, None)
            if not chunk.dataset.chunks:
                del self._datasets[chunk.dataset.name]
                self._reread.discard(chunk.dataset)

    def tick(self) -> None:
        now = monotonic()
        for chunk in list(self._under_way):
            self._follow(chunk, now)
        for dataset in list(self._reread):
            if now - dataset.planned_at >= PLAN_COST * len(dataset.chunks):
                dataset.planned_at = now
                self._plan(dataset, now)

    def _plan(self, dataset: Dataset, now: float) -> None:
        state = self.state
        live = [c for c in dataset.chunks if now - c.read_at <= 2 * dataset.period + 0.2]
        at: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in live:
            if (home := self._home(chunk)) is not None:
                at[home].append(chunk)
        if not any(chunk.reads > 1 for chunk in live) or not at:
            self._reread.discard(dataset)
            return
        dataset.nbytes = sum(chunk.nbytes for chunk in live) / len(live)
        dataset.age_kinds()
        self._by_origin[dataset.origin] = dataset
        if len(self._by_origin) > MOST_REMEMBERED:
            self._by_origin.popitem(last=False)
        rates = self._rates(dataset)
        # A worker that cannot be judged yet keeps what it has.
        held = {address: len(chunks) for address, chunks in at.items() if address in rates}
        gain = GAIN_TO_GO_ON if dataset.is_moving else GAIN_TO_BEGIN
        moves = plan_moves(rates, held, gain) if held else []
        dataset.is_moving = bool(moves)
        for source, target in moves:
            moved = next(filter(self._can_move, reversed(at[source])), None)
            if moved is None:
                continue
            # A task's own transfer would wait behind these, so a link gets them one at a time.
            if moved.is_replaced or state.workers[target].link_wait(source, now) < LEAD:
                at[source].remove(moved)
                self._start(moved, source, target, now)

    def _rates(self, dataset: Dataset) -> dict[str, ChunkRate]:
        state, kinds, nbytes = self.state, dataset.kinds, dataset.nbytes
        return {
            at: rate
            for at, rate in chunk_rates(state, kinds, nbytes).items()
            if all(learned(state, k, nbytes, state.workers[at].hardware).is_measured for k in kinds)
        }

    def destinations_for(self, tasks: list[TaskState]) -> dict[TaskState, str]:
        """Where to read those of `tasks` that persist data like some that had to be moved."""
        reads = defaultdict(list)
        for ts in tasks if self._by_origin else ():
            is_read = ts.who_wants and len(ts.dependencies) <= 1 and ts.state != "memory"
            if is_read and ts.prefix.name in self._by_origin:
                reads[ts.prefix.name].append(ts)
        destinations: dict[TaskState, str] = {}
        for name, chunks in reads.items():
            last, seconds = self._by_origin[name], chunks[0].prefix.duration_average
            # Slow reads are better done on every core, and moved afterwards.
            if 0 <= seconds < last.nbytes / self.state.bandwidth and (rates := self._rates(last)):
                places = Counter(quotas(rates, len(chunks))).elements()
                destinations.update(zip(chunks, places, strict=False))
        return destinations

    def _home(self, chunk: Chunk) -> str | None:
        """Where a chunk is, or is going. Of several copies, that on a GPU worker counts."""
        if chunk.destination in self.state.workers:
            return chunk.destination
        holders = (self.state.workers.get(ws.address) for ws in chunk.parts[0].who_has or ())
        best = max(filter(None, holders), key=lambda worker: worker.pool == "gpu", default=None)
        return best.address if best else None

    @staticmethod
    def _can_move(chunk: Chunk) -> bool:
        return chunk.destination is None and all(part.state == "memory" for part in chunk.parts)

    def _start(self, chunk: Chunk, source: str, target: str, now: float) -> None:
        chunk.source, chunk.destination = source, target
        if not chunk.is_replaced:
            self._under_way[chunk] = now
            self.state.workers[target].use_link(source, chunk.nbytes / self.state.bandwidth, now)
            receiver = self.scheduler.workers[target]
            if keys := [part.key for part in chunk.parts if receiver not in (part.who_has or ())]:
                self.scheduler.request_acquire_replicas(target, keys, stimulus_id="hybrid-migrate")

    def _follow(self, chunk: Chunk, now: float) -> None:
        """Once a chunk has arrived, drop its old copy. Dask might otherwise drop the new one."""
        workers = self.scheduler.workers
        source, target = workers.get(chunk.source or ""), workers.get(chunk.destination or "")
        is_recent = now - self._under_way[chunk] < GIVE_UP
        # A retiring worker counts on the old copy, and would take the only other one with it.
        if source and target in self.scheduler.running and is_recent:
            if not all(target in (part.who_has or ()) for part in chunk.parts):
                return
            waiters = (waiter for part in chunk.parts for waiter in part.waiters or ())
            if any(waiter.processing_on is source for waiter in waiters):
                return
            if keys := [part.key for part in chunk.parts if source in (part.who_has or ())]:
                self.scheduler.request_remove_replicas(
                    source.address, keys, stimulus_id="hybrid-migrate"
                )
        del self._under_way[chunk]
        chunk.source = chunk.destination = None


def _origin(ts: TaskState) -> TaskState:
    """The task that made a chunk, or the one before if that only replaced a chunk of its size."""
    alike = (dep for dep in ts.dependencies if dep.get_nbytes() == ts.get_nbytes())
    return next(alike, ts)


def plan_moves(
    rates: Mapping[str, ChunkRate], held: Mapping[str, int], least_gain: float
) -> list[tuple[str, str]]:
    """From where to where single chunks should go, if that shortens a round by `least_gain` of it.

    `held` counts each worker's chunks. One without a rate should keep none.
    """
    allowed = quotas(rates, sum(held.values()))
    if all(address in rates for address in held):
        now = max(rates[address].time_for(chunks) for address, chunks in held.items())
        best = max(rates[address].time_for(chunks) for address, chunks in allowed.items())
        if best > (1 - least_gain) * now:
            return []
    room = {address: quota - held.get(address, 0) for address, quota in allowed.items()}
    surplus = {address: chunks - allowed.get(address, 0) for address, chunks in held.items()}
    moves = []
    # In turns, so that the first few moves use as many links as there are.
    while sources := [address for address, chunks in surplus.items() if chunks > 0]:
        for source in sources:
            target = max(room, key=room.__getitem__)
            surplus[source] -= 1
            room[target] -= 1
            moves.append((source, target))
    return moves
