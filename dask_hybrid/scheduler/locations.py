"""Where a task's inputs are: on which workers, and whether on their GPUs."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from dask.typing import Key

from dask_hybrid.scheduler.migration import Migrator
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import NO_INPUTS, Inputs, Task, TaskKind
from dask_hybrid.scheduler.policy.workers import WorkerModel

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import TaskState, WorkerState

PORTABLE = 64 * 1024  # bytes of input that are not worth keeping a task near
_ARRAYS = ("numpy.ndarray", "tuple", "list", "dict")


class DataLocations:
    def __init__(self, scheduler: Scheduler, state: PolicyState) -> None:
        self.scheduler = scheduler
        self.state = state
        self.migrator = Migrator(scheduler, state)
        self.resident: dict[Key, set[str]] = {}  # the workers whose device has each key

    def __bool__(self) -> bool:
        return bool(self.resident or self.migrator)

    def inputs_of(self, ts: TaskState, kind: TaskKind) -> Inputs:
        """Call it once, as the task becomes ready."""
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
        if kind.signature.functions and self._is_kept(main):
            others = [dep for dep in ts.dependencies if dep is not main and self._is_kept(dep)]
            destination = self.migrator.read([main, *others], kind)
        return Inputs(nbytes, own_bytes, homes, place, destination=destination)

    def _is_kept(self, ts: TaskState) -> bool:
        """Whether a large result is persisted, or was when the task that reads it was submitted."""
        is_own = ts.get_nbytes() > PORTABLE and len(ts.waiters or ()) <= 4
        return is_own and (bool(ts.who_wants) or self.migrator.knows(ts.key))

    def finished(self, ts: TaskState, task: Task, worker: WorkerModel) -> None:
        if task.inputs.place is None or not self.migrator:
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

    def clear(self) -> None:
        self.resident.clear()
        self.migrator.clear()


def _own_bytes(ts: TaskState) -> float:
    """An input that many tasks share crosses once for all of them."""
    return ts.get_nbytes() / len(ts.waiters or (ts,))
