"""What the tasks of one GPU worker share, and one task's part in it."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dask_hybrid.core import config
from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray
from dask_hybrid.devices.containers import Position, leaves, numbered_leaves
from dask_hybrid.devices.current import worker_device
from dask_hybrid.devices.errors import is_fatal
from dask_hybrid.devices.libraries import Library
from dask_hybrid.devices.libraries.base import Launch, is_numeric
from dask_hybrid.devices.libraries.emulated import Emulated
from dask_hybrid.devices.memory import DeviceMemory, Residency
from dask_hybrid.devices.metadata import Hints
from dask_hybrid.devices.slots import Slots
from dask_hybrid.devices.transfers import Link

if TYPE_CHECKING:
    from distributed import Worker

USUAL_HOST_MEMORY = 8 * 2**30  # for a worker without a memory limit


class GPU:
    """One worker's GPU.

    The worker runs more tasks at once than it has threads, so that their copies overlap. Of
    users' code, `kernel_slots` admits as many bodies as there are threads, and
    `host_slots` as many other functions.

    Attributes
    ----------
    launched
        The tasks whose kernels are queued or running.
    peaks
        The device memory that a body has needed, by its code and the size of its arguments.
    failing
        The code of the functions that have failed here and then succeeded on the CPU.
    host_only
        The kinds of Dask's own calls that have done so, each with the reason.
    suspects
        Once a fatal error has made the GPU unusable, the tasks that may have caused it.
    """

    def __init__(self, threads: int, host_memory: int, emulated: bool) -> None:
        self.threads = threads
        self.link = Link(pinned_limit=0 if emulated else host_memory // 8)
        self.memory = DeviceMemory(config.get("gpu.memory-limit"))
        self.kernel_slots, self.host_slots = Slots(threads), Slots(threads)
        self.launched: set[RunningTask] = set()
        self._idle_streams: dict[Library, list[Any]] = defaultdict(list)
        self.peaks: dict[Hashable, float] = {}
        self.failing: set[str] = set()
        self.host_only: dict[str, str] = {}
        self.falls_back = config.get("gpu.on-error") == "cpu"
        self.suspects: set[Hashable] | None = None
        self.emulated: Emulated | None = None
        if emulated:
            self.emulated = Emulated(config.get("gpu.emulated-bandwidth"), host_memory // 4)
        self._lock = threading.Lock()

    @property
    def is_lost(self) -> bool:
        return self.suspects is not None

    def storage_for(self, library: Library) -> Library:
        """The library that holds the device arrays of a body that uses `library`."""
        return self.emulated if self.emulated and library.has_arrays else library

    @contextmanager
    def launching(self, library: Library) -> Iterator[Launch]:
        """Queue kernels on a slot's stream. The next body's follow them, so they need no wait."""
        if self.emulated:
            yield Launch()
            return
        idle = self._idle_streams[library]
        with self._lock:
            stream = idle.pop() if idle else library.kernel_stream()
        try:
            with library.launching(stream) as launch:
                yield launch
        finally:
            idle.append(stream)

    def diagnose(self, error: BaseException) -> None:
        """Find out whether `error` has left the GPU unusable.

        Call it before giving up a slot, so that the task that raised counts as a suspect.
        """
        if self.is_lost or self.emulated:
            return
        running = [*self.host_slots.holders, *self.launched]
        if _has_broken_context(error):
            with self._lock:
                if self.suspects is None:
                    self.suspects = {task.key for task in running}  # type: ignore[attr-defined]


def _has_broken_context(error: BaseException) -> bool:
    # A library may word the error its own way, as cuBLAS does, so the device has the last word.
    active = [library for library in libraries.imported() if library.is_active()]
    for library in active:
        try:
            library.synchronize()
            return False
        except Exception as answer:
            if is_fatal(answer):
                return True
    return not active and is_fatal(error)


_gpus: weakref.WeakKeyDictionary[Worker, GPU] = weakref.WeakKeyDictionary()


def gpu_of(worker: Worker | None) -> GPU:
    """The GPU of a GPU worker, or this process's where there is no worker."""
    if worker is None:
        return _local_gpu()
    if worker not in _gpus:
        memory = worker.memory_manager.memory_limit or USUAL_HOST_MEMORY
        _gpus.setdefault(worker, GPU(worker.state.nthreads, memory, worker_device(worker).emulated))
    return _gpus[worker]


@cache
def _local_gpu() -> GPU:
    return GPU(1, USUAL_HOST_MEMORY, emulated=False)


class Origin(NamedTuple):
    """Where a host array lies in one of a task's inputs."""

    residency: Residency
    position: Position
    array: Any  # held so that its id stays its own


@dataclass(eq=False)
class RunningTask:
    """A task while it runs on a GPU worker that has the worker plugin.

    Attributes
    ----------
    inputs
        The inputs from the host's store that may have a copy on the device, and where it would be.
    seconds
        How long it has waited for slots, and held each kind.
    on_host
        With ``accelerate=True``, the seconds of each operation that ran on the host, and why.
    """

    gpu: GPU
    key: Hashable
    priority: Any
    hints: Hints
    inputs: list[tuple[Residency, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    on_host: Counter[tuple[str, str]] = field(default_factory=Counter)
    began: float = 0.0
    kernel_ended: float | None = None  # seconds after that
    _origins: dict[int, Origin] | None = None
    _exposed: list[Origin] = field(default_factory=list)
    _uploads: dict[int, tuple[Any, DeviceArray]] = field(default_factory=dict)  # by id
    _seceded: bool = False

    @contextmanager
    def holding(self, name: str, amount: float = 1) -> Iterator[None]:
        """Take a ``"kernel"`` or ``"host"`` slot, or `amount` bytes of ``"memory"``."""
        gpu = self.gpu
        slots = self._slots()[name]
        if self in slots.holders or self._seceded:
            yield
            return
        asked = perf_counter()
        try:
            if name == "memory":
                gpu.memory.reserve(self, amount, self.priority)
            else:
                slots.acquire(self, amount, self.priority)
            began = self._add("wait", asked)
            if name == "kernel":
                gpu.launched.add(self)
            try:
                yield
            finally:
                self._add(name, began)
        except Exception as error:
            gpu.diagnose(error)
            raise
        finally:
            slots.release(self)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """From asking for a kernel slot until the kernels have ended."""
        try:
            yield
        except Exception as error:
            self.gpu.diagnose(error)
            raise
        finally:
            self.gpu.launched.discard(self)
            self.kernel_ended = perf_counter() - self.began

    def timed_on_host(self, operation: tuple[str, str], call: Callable[[], Any]) -> Any:
        """The result of `call`, whose time in a host slot is put down to `operation`."""
        before = self.seconds.get("host", 0.0)
        result = call()
        self.on_host[operation] += self.seconds.get("host", 0.0) - before  # type: ignore[assignment]
        return result

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Count the block as waiting, so that it is no part of the task's learned duration."""
        before, started = dict(self.seconds), perf_counter()
        yield
        self.seconds = before
        self._add("wait", started)

    def secede(self) -> None:
        """Give up every slot for good, as the task now waits for other tasks."""
        self._seceded = True
        for slots in self._slots().values():
            slots.release(self)

    def resident(self, library: Library | None, array: Any) -> DeviceArray | None:
        """The device's copy of a host array among the inputs, in `library` or else in any."""
        if origin := self.origins.get(id(array)):
            for (owner, position), copy in list(origin.residency.arrays.items()):
                if position == origin.position and library in (None, owner):
                    return copy
        return None

    def upload(self, library: Library, array: Any) -> tuple[DeviceArray, bool]:
        """A host array on the device, and whether it is kept there for later tasks."""
        gpu, origin = self.gpu, self.origins.get(id(array))
        if origin is None or not library.has_arrays or not array.ndim:
            return DeviceArray(gpu.link.upload(library, array), library, gpu.link), False
        with origin.residency.uploading:  # tasks that share an input upload it once
            if (copy := self.resident(library, array)) is not None:
                return copy, True
            started = perf_counter()
            copy = DeviceArray(gpu.link.upload(library, array), library, gpu.link)
            self._add("input_upload", started)
            return copy, gpu.memory.keep_copy(origin.residency, origin.position, copy)

    def uploaded(self, library: Library, array: Any) -> DeviceArray | None:
        """The `resident` copy, or the one that `upload_once` has made."""
        if id(array) in self._uploads:
            return self._uploads[id(array)][1]
        return self.resident(library, array)

    def upload_once(self, library: Library, array: np.ndarray) -> DeviceArray:
        """A copy for this task's calls to read. Of a broadcast array, only its values move."""
        if (copy := self.uploaded(library, array)) is not None:
            return copy
        values = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if values.size < array.size:
            copy = self.upload(library, values)[0].broadcast_to(array.shape)
        else:
            copy = self.upload(library, array)[0]
        self._uploads[id(array)] = array, copy
        return copy

    def distrust(self, value: Any) -> None:
        """Users' code gets `value` and may write into it, so its device copies no longer count."""
        self._uploads.clear()
        if self.origins:
            for leaf in leaves(value):
                if origin := self.origins.pop(id(leaf), None):
                    self._exposed.append(origin)

    def drop_changed_copies(self, result: Any) -> None:
        """Code that returns the memory of its input has probably written into it."""
        if copied := [origin for origin in self._exposed if origin.residency.arrays]:
            returned = [leaf for leaf in leaves(result) if isinstance(leaf, np.ndarray)]
            for origin in copied:
                if any(np.may_share_memory(origin.array, array) for array in returned):
                    self.gpu.memory.drop_copies(origin.residency)

    def forget_inputs(self) -> None:
        """An exception's traceback may keep this object for long."""
        self.inputs, self._exposed, self._origins, self._uploads = [], [], None, {}

    @property
    def origins(self) -> dict[int, Origin]:
        """By id, the host arrays among the inputs that still equal any copy on the device."""
        if self._origins is None:
            self._origins = {
                id(leaf): Origin(residency, position, leaf)
                for residency, value in self.inputs
                for position, leaf in numbered_leaves(value)
                if is_numeric(leaf)
            }
        return self._origins

    def _slots(self) -> dict[str, Slots]:
        gpu = self.gpu
        return {
            "kernel": gpu.kernel_slots,
            "host": gpu.host_slots,
            "memory": gpu.memory.reservations,
        }

    def _add(self, name: str, since: float) -> float:
        now = perf_counter()
        self.seconds[name] = self.seconds.get(name, 0.0) + now - since
        return now
