"""What the tasks of one GPU worker share, one task's part in it, and how a call is launched.

Users' code runs on the worker's own threads, and on whichever stream is current there, just as
under plain Dask. A task that overlaps others lives on a helper thread. There it copies, waits for
its kernels and runs Dask's own code, and it hands each of the user's functions to a worker's
thread.
"""

from __future__ import annotations

import contextvars
import math
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from dask_hybrid.core import config
from dask_hybrid.core.graph.protocols import TakesDeviceArrays, declares
from dask_hybrid.core.graph.purity import Purity, called_by, purity_of
from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray, Link, bytes_needed, device_arrays_in
from dask_hybrid.devices.containers import Position, leaves, numbered_leaves
from dask_hybrid.devices.current import (
    Hints,
    current_worker,
    note,
    report_of,
    running,
    running_key,
    worker_device,
)
from dask_hybrid.devices.errors import is_fatal, is_out_of_memory
from dask_hybrid.devices.libraries import Emulated, Library, is_numeric
from dask_hybrid.devices.memory import DeviceMemory, Residency

if TYPE_CHECKING:
    from distributed import Worker

T = TypeVar("T")

USUAL_HOST_MEMORY = 8 * 2**30  # for a worker without a memory limit
CLOSING_CHECK = 0.2  # seconds between a waiting helper thread's looks at whether its worker closes
LATELY = 0.25  # seconds; without it, a stencil of `scheduling_movement` takes 2% longer
MOST_PEAKS = 10_000
UNKNOWN_PEAK = 3  # a call that has not run yet is expected to need this many times its arguments

# The times in a task's report that are spent on nothing else, so that a caller's leave them out.
_IDLE = ("setup", "wait_seconds")
_COPYING = (*_IDLE, "upload_seconds", "download_seconds")
_APART = (*_COPYING, "kernel_seconds", "host_seconds")


class GPU:
    """One worker's GPU.

    Attributes
    ----------
    busy
        The tasks that are in users' code, or whose kernels are queued or running.
    peaks
        The device memory that a call has needed, by its `DeviceCall.kind` and its arguments' size.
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
        self.busy: list[RunningTask] = []
        self.peaks: dict[Hashable, float] = {}
        self.failing: set[str] = set()
        self.host_only: dict[str, str] = {}
        self.falls_back = config.get("gpu.on-error") == "cpu"
        self.suspects: set[Hashable] | None = None
        self.emulated: Emulated | None = None
        if emulated:
            self.emulated = Emulated(config.get("gpu.emulated-bandwidth"), host_memory // 4)
        self.turns = threading.Semaphore(threads)
        self.host_work_at = -math.inf  # when a plain function last asked for a thread
        self.queueing = threading.Lock()  # or calls would be timed with each other's kernels

    @property
    def is_lost(self) -> bool:
        return self.suspects is not None

    def storage_for(self, library: Library) -> Library:
        """The library that holds the device arrays of a body that uses `library`."""
        return self.emulated if self.emulated and library.name else library

    def diagnose(self, error: BaseException) -> None:
        """Find out whether `error`, which this thread has met, has left the GPU unusable."""
        if self.is_lost or self.emulated:
            return
        suspects = {task.key for task in (*self.busy, running.task) if task}
        if _has_broken_context(error) and self.suspects is None:
            self.suspects = suspects


def _has_broken_context(error: BaseException) -> bool:
    # A library may word the error its own way, as cuBLAS does, so the device has the last word.
    for library in (active := libraries.active()):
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


def _has_side_effects(function: Any, depth: int = 6) -> bool:
    """Apart from those of hybrid functions, whose bodies may run twice."""
    if declares(function, TakesDeviceArrays) and function.takes_device_arrays():
        return False
    if not depth or purity_of(function) is Purity.UNKNOWN:
        return True
    return any(_has_side_effects(f, depth - 1) for f in called_by(function) if callable(f))


class Origin(NamedTuple):
    """Where a host array lies in one of a task's inputs."""

    residency: Residency
    position: Position
    array: Any  # held so that its id stays its own


@dataclass(eq=False)
class RunningTask:
    """A task while it runs on a GPU worker.

    Attributes
    ----------
    report
        See `current.note`.
    overlaps, has_thread
        Whether it lives on a helper thread, and whether it is now on one of the worker's own.
    is_brief
        Whether the last tasks like it took next to no time.
    origins
        By id, the host arrays among its inputs that still equal any copy on the device.
    called
        The plain functions that it has begun.
    host_operations
        With ``accelerate=True``, the seconds of each operation that ran on the host, and why.
    """

    gpu: GPU
    key: Hashable
    hints: Hints
    report: dict[str, Any] = field(default_factory=dict)
    overlaps: bool = False
    has_thread: bool = True
    is_brief: bool = False
    has_seceded: bool = False
    has_launched: bool = False
    origins: dict[int, Origin] = field(default_factory=dict)
    called: list[Any] = field(default_factory=list)
    host_operations: Counter[tuple[str, str]] = field(default_factory=Counter)
    began: float = 0.0
    _turns: list[threading.Semaphore] = field(default_factory=list)
    _exposed: list[Origin] = field(default_factory=list)
    _uploads: dict[int, tuple[Any, DeviceArray]] = field(default_factory=dict)  # by id

    @classmethod
    def here(cls) -> RunningTask:
        """This thread's task. One that the worker plugin does not run gets a makeshift."""
        if running.task:
            return running.task
        worker, key = current_worker(), running_key()
        state = worker.state.tasks.get(key) if worker else None
        hints = Hints.read(state.annotations if state else None)
        return cls(gpu_of(worker), key, hints, report_of(worker, key))

    @property
    def has_side_effects(self) -> bool:
        """Whether starting it again could repeat any."""
        return any(map(_has_side_effects, self.called))

    # Threads and times

    def take_turn(self) -> None:
        """Wait for the last body's kernels here, if plain functions have use for the thread.

        If not, a body waits on the thread, from where it starts sooner. One that is there already
        takes no turn, as those with a turn may be waiting for that thread.
        """
        is_shared = perf_counter() - self.gpu.host_work_at < LATELY
        if is_shared and not (self.has_thread or self.has_seceded):
            self.gpu.turns.acquire()
            self._turns.append(self.gpu.turns)

    def end_turn(self) -> None:
        """Any thread may call it."""
        with suppress(IndexError):
            self._turns.pop().release()

    def secede(self) -> None:
        """Give up its turn and its memory for good, as it now waits for other tasks."""
        self.has_seceded = True
        self.end_turn()
        self.gpu.memory.unreserve(self)

    def on_thread(self, call: Callable[[], T]) -> T:
        """The result of `call`, from one of the worker's own threads."""
        if self.has_thread and self in self.gpu.busy:  # users' code is calling
            return call()
        if self.has_thread:
            return self._occupy(call)
        from distributed.utils import set_thread_state, thread_state

        worker, asked = current_worker(), perf_counter()
        state, resident = dict(vars(thread_state)), running.resident
        calls = [call]  # the pool must not keep a failed call's arrays
        assert worker is not None

        def visit() -> T:
            """Make this thread the task's for a while: to us, to `secede` and to the profiler."""
            running.task, running.resident, self.has_thread = self, resident, True
            note(wait_seconds=perf_counter() - asked)
            with worker.active_threads_lock:
                worker.active_threads[threading.get_ident()] = self.key  # type: ignore[assignment]
            try:
                with set_thread_state(**state):
                    return self._occupy(calls.pop())
            finally:
                with worker.active_threads_lock:
                    del worker.active_threads[threading.get_ident()]
                running.task, running.resident, self.has_thread = None, False, False

        pool: Any = worker.executors["default"]
        future = pool.submit(contextvars.copy_context().run, visit)
        # A worker that closes drops its queued calls without a word, and then waits for us.
        while not future.done() and not (pool._shutdown and future.cancel()):
            with suppress(TimeoutError):
                future.exception(CLOSING_CHECK)
        return future.result()

    def _occupy(self, call: Callable[[], T]) -> T:
        started = self.clock(_IDLE)
        self.gpu.busy.append(self)
        try:
            return call()
        finally:
            self.gpu.busy.remove(self)
            note(thread_seconds=self.clock(_IDLE) - started)

    def on_host(self, call: Callable[[], T]) -> T:
        """As `on_thread`, for work that is the host's apart from the hybrid calls that it makes."""
        started, self.gpu.host_work_at = self.clock(_APART), perf_counter()
        result = self.on_thread(call)
        note(host_seconds=self.clock(_APART) - started)
        return result

    def clock(self, without: tuple[str, ...] = (*_COPYING, "kernel_seconds")) -> float:
        """A clock that stands still for the times of those names. By default, the host's work."""
        return perf_counter() - sum(filter(None, map(self.report.get, without)))

    # Its inputs' copies on the device

    def begin(self, inputs: list[tuple[Residency, Any]]) -> None:
        """`inputs` are from the host's store, each with where its device copies would be."""
        self.began = perf_counter()
        self.origins = {
            id(leaf): Origin(residency, position, leaf)
            for residency, value in inputs
            for position, leaf in numbered_leaves(value)
            if is_numeric(leaf)
        }

    def end(self) -> None:
        """An exception's traceback may keep this object for long."""
        self.origins, self.called, self._exposed, self._uploads = {}, [], [], {}

    def resident(self, library: Library | None, array: Any) -> DeviceArray | None:
        """The device's copy of an array, if it has one: in `library`, or else in any."""
        if type(array) is DeviceArray:
            return array if library in (None, array.library) else None
        if origin := self.origins.get(id(array)):
            for (owner, position), copy in list(origin.residency.arrays.items()):
                if position == origin.position and library in (None, owner):
                    return copy
        known = self._uploads.get(id(array))
        return known[1] if known and library in (None, known[1].library) else None

    def upload(self, library: Library, array: Any) -> DeviceArray:
        """An array on the device, to be read. If it is an input, it stays there for later tasks."""
        if (copy := self.resident(library, array)) is not None:
            return copy
        gpu, origin = self.gpu, self.origins.get(id(array))
        if origin is None or not array.ndim:
            host = array.to_host() if type(array) is DeviceArray else array
            return DeviceArray(gpu.link.upload(library, host), library, gpu.link)
        with origin.residency.uploading:  # tasks that share an input upload it once
            if (copy := self.resident(library, array)) is None:
                started = perf_counter()
                copy = DeviceArray(gpu.link.upload(library, array), library, gpu.link)
                note(input_upload_seconds=perf_counter() - started)
                gpu.memory.keep_copy(origin.residency, origin.position, copy)
            return copy

    def upload_once(self, library: Library, array: Any) -> DeviceArray:
        """As `upload`, and for this task's later calls. Of a broadcast, only the values move."""
        if (copy := self.resident(library, array)) is not None:
            return copy
        if 0 in getattr(array, "strides", ()):
            values = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            copy = self.upload(library, values)
            copy = copy.view(np.broadcast_to(copy.array, array.shape))
        else:
            copy = self.upload(library, array)
        self._uploads[id(array)] = array, copy
        return copy

    def distrust(self, value: Any) -> None:
        """A plain function may write into `value`, so its device copies no longer count."""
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


class DeviceCall:
    """A hybrid function's body or one of Dask's own calls, on its way to the device.

    Attributes
    ----------
    storage
        The library that holds its device arrays.
    kind
        Calls of one kind on arguments of one size need about the same memory.
    operands
        The arrays that it reads there, wherever they are now.
    """

    task: RunningTask
    storage: Library
    kind: Hashable
    operands: list[Any]
    is_users_code = False

    def load(self) -> None:
        """Do what takes memory for good, before the budget is set."""

    def prepare(self, frugal: bool) -> Callable[[], Any]:
        """Upload the arguments, and give the call. If `frugal`, memory counts and not time.

        The call queues its kernels and returns its result, with `DeviceArray`s in it. It is held
        until they have ended, and so is all that it holds.
        """
        raise NotImplementedError

    def can_repeat(self) -> bool:
        """After a failure, whether the arguments are what they were."""
        return True

    def launch(self) -> Any:
        """The finished result. If memory runs out, it has a second try alone on the device."""
        gpu, self.task.has_launched = self.task.gpu, True
        for frugal in (False, True):
            try:
                return self._attempt(frugal)
            except Exception as error:
                gpu.diagnose(error)
                if not is_out_of_memory(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the failed call's arrays
                gpu.memory.clear()
                if frugal or not self.can_repeat():
                    raise

    def _attempt(self, frugal: bool) -> Any:
        task, storage, gpu = self.task, self.storage, self.task.gpu
        self.load()
        there = [task.resident(storage, operand) for operand in self.operands]
        pairs = zip(self.operands, there, strict=True)
        absent = sum([storage.nbytes(operand) for operand, copy in pairs if copy is None])
        nbytes = absent + bytes_needed(copy for copy in there if copy is not None)
        shape = self.kind, nbytes.bit_length()
        expected = absent + gpu.peaks.get(shape, UNKNOWN_PEAK * nbytes)
        peaks = [2 * expected if frugal else 0] if frugal or shape not in gpu.peaks else None
        del there, pairs  # they would keep what is evicted
        asked = task.clock(_COPYING)
        if not task.has_seceded:  # it may go on to wait for other tasks
            gpu.memory.measure(storage)
            gpu.memory.reserve(task, math.inf if frugal else expected, has_thread=task.has_thread)
        try:
            note(wait_seconds=task.clock(_COPYING) - asked)
            if frugal:
                gpu.memory.clear()
            result = self._run(self.prepare(frugal), peaks)
            kept = bytes_needed(device_arrays_in(result))
            if task is running.task:
                gpu.memory.charge(task.key, kept)
        finally:
            task.end_turn()
            gpu.memory.unreserve(task)
        if peaks:
            if len(gpu.peaks) > MOST_PEAKS:
                gpu.peaks.clear()
            # The result and a copy, if no hook saw them, and a body's copies of its arguments.
            gpu.peaks[shape] = max(*peaks, 2 * kept) + nbytes * self.is_users_code
        gpu.memory.trim()
        return result

    def _run(self, call: Callable[[], Any], peaks: list[float] | None) -> Any:
        """Queue the kernels, and wait for them where that keeps nothing else from running."""
        task, gpu = self.task, self.task.gpu
        started = task.clock(_COPYING)
        if self.is_users_code:
            task.take_turn()
            result, seconds, start, end = task.on_thread(partial(self._queue, call, peaks))
        else:
            with gpu.queueing:
                result, seconds, start, end = self._queue(call, peaks)
        if end is not None:
            gpu.busy.append(task)
            try:
                end.synchronize()
            finally:
                gpu.busy.remove(task)
                task.end_turn()
            seconds = max(seconds, self.storage.seconds_between(start, end))
        # The rest of the time went on the kernels of earlier calls.
        note(kernel_seconds=seconds, wait_seconds=max(task.clock(_COPYING) - started - seconds, 0))
        if task is running.task:
            task.report["kernel_ended"] = perf_counter() - task.began
        return result

    def _queue(self, call: Callable[[], Any], peaks: list[float] | None) -> Any:
        storage, started = self.storage, self.task.clock(_COPYING)
        try:
            with storage.watch_peak(peaks.append) if peaks else nullcontext():
                if (start := storage.mark()) is not None and self.is_users_code:
                    # Its own streams would not wait for its arguments, nor for the last call to
                    # be done with the buffers of their setup.
                    start.synchronize()
                    if self.task.gpu.threads == 1:  # with more, sharing the device is its cost
                        note(wait_seconds=self.task.clock(_COPYING) - started)
                result, end = call(), storage.mark()
        except BaseException:
            with suppress(Exception):
                storage.synchronize()  # or its arrays would be reused while kernels read them
            raise
        return result, self.task.clock(_COPYING) - started, start, end
