"""Running stages on this machine, in threads or in processes, for a stream without a client.

loky runs the processes, and payloads pass through files in memory. loky's own pipe takes four times
as long for a batch of images, and is left broken by a worker that is killed while it writes.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import logging
import math
import mmap
import multiprocessing.util
import os
import pickle
import queue
import signal
import stat
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import IO, Any, NamedTuple

import cloudpickle
import dask.config
import dask.local
import loky
import numpy as np
import psutil
from dask.delayed import Delayed
from threadpoolctl import ThreadpoolController

from dask_hybrid.core import allocator
from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.stream.datasets import Copies, dump_with
from dask_hybrid.stream.prefetcher import PROCESS_BANDWIDTH, Placement, Submit
from dask_hybrid.stream.sources.source import Reads, copy_ahead
from dask_hybrid.stream.stage import TRANSFER, Payload, PipelineStage, StageToken

logger = logging.getLogger(__name__)

_EXIT_GRACE = 1.0  # seconds
_futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
_ATTEMPTS = 4  # as many as a Dask cluster gives a task whose worker dies
# With one hash seed, new interpreters agree on the order of a set, as Dask's workers do.
_SET_TO_ONE = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED")
_LARGE_ARRAY = 64 << 10  # bytes from which a result's array is not copied out of its file
_ALIGNMENT = 64
_PARENT_CHECK = 0.2  # seconds
_PR_SET_PDEATHSIG = 1
_open_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()


class NotPicklableError(Exception):
    """A stage, a payload or a result cannot pass between processes."""


class DaemonThreads:
    """Runs calls first in, first out. `ThreadPoolExecutor` would let a slow step block Ctrl-C."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._serve, name="dask-hybrid-pool", daemon=True).start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        _futures.add(future)
        self._calls.put((future, partial(function, *arguments)))
        return future

    def close(self) -> None:
        """Cancel the calls that have not begun. The threads end after the others."""
        with suppress(queue.Empty):
            while call := self._calls.get_nowait():
                call[0].cancel()
        for _ in range(self.count):
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            _complete(*call)
            del call


class CallingThread:
    """As `DaemonThreads`, but the consumer makes each call while it waits for a batch."""

    on_consumer: Callable[[Callable[[], None]], None]

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.on_consumer(partial(_complete, future, partial(function, *arguments), Exception))
        return future

    def close(self) -> None:
        """Calls end with their pass."""


def _complete(
    future: Future[Any], function: Callable[[], Any], caught: Any = BaseException
) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except caught as error:
            future.set_exception(error)


@atexit.register
def _let_short_calls_end() -> None:
    """Native code that is cut off by the interpreter's end may abort the process."""
    wait([future for future in list(_futures) if not future.cancel()], _EXIT_GRACE)


class LocalExecutor:
    """With no `workers`, it works in the calling thread."""

    separates_hybrids = False

    def __init__(self, workers: int, processes: ProcessPool | None) -> None:
        self.bandwidth = PROCESS_BANDWIDTH if processes else math.inf
        self.copies: Copies = {}
        self._workers = workers
        self._processes = processes
        # With one thread more, a process has its next task while its last result is being read.
        self._threads = DaemonThreads(workers + bool(processes)) if workers else CallingThread()
        self._thread_slots = threading.Semaphore(max(workers, 1))
        self._is_picklable = True

    def begin_pass(self, on_consumer: Callable[[Callable[[], None]], None]) -> None:
        if isinstance(self._threads, CallingThread):
            self._threads.on_consumer = on_consumer

    def capacity(self) -> int:
        return self._workers + 1

    def prepare(self, stages: Sequence[PipelineStage], placement: Placement, name: str) -> Submit:
        (stage,) = stages
        pickled = None
        if self._processes and self._is_picklable:
            try:
                # A Dataset sees the environment as it is now, as under a DataLoader that forks.
                environment = self._processes.environment() if self.copies else {}
                pickled = _pickled(stage, name, self.copies, environment)
            except NotPicklableError as problem:
                self._fall_back_to_threads(problem)
        return partial(self._threads.submit, self._run, stage, pickled)

    def compute_shared(
        self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any], placement: Placement
    ) -> Future[Any]:
        def compute() -> Any:
            graph = {**tasks, **{key: DataNode(key, each.result()) for key, each in inputs.items()}}
            last: Any = next(reversed(tasks))
            if not self._workers:
                return dask.local.get_sync(graph, last)
            with closing(DaemonThreads(min(self._workers, len(tasks)))) as threads:
                return dask.local.get_async(threads.submit, threads.count, graph, last)

        # It is submitted before the tasks that wait for it, so those cannot take all the threads.
        return self._threads.submit(compute)

    def compute_whole(self, partitions: list[Delayed]) -> list[Any]:
        raise ValueError(
            "This collection has a peer-to-peer shuffle, or tasks that are kept to different "
            "workers, so streaming it needs a distributed Client."
        )

    def copy_ahead(self, reads: Sequence[tuple[int, Reads]], job: int) -> Callable[[], None]:
        return copy_ahead([read for _, each in reads for read in each], job)

    def close(self) -> None:
        self._threads.close()
        if self._processes:
            self._processes.close()

    def _run(
        self,
        stage: PipelineStage,
        pickled: PickledStage | None,
        payload: Payload,
        inputs: Sequence[Future[Any]],
    ) -> Payload:
        values = [each.result() for each in inputs]
        if self._processes and pickled and self._is_picklable:
            try:
                return self._processes.run(pickled, payload, values)
            except NotPicklableError as problem:
                self._fall_back_to_threads(problem)
        if (stage.steps or not stage.is_last) and not stage.options.has_dataset:
            payload.blocks = [replace(each, piece=each.piece.copied()) for each in payload.blocks]
        with self._thread_slots:
            return stage(payload, *values)

    def _fall_back_to_threads(self, problem: NotPicklableError) -> None:
        if self._is_picklable:
            self._is_picklable = False
            logger.warning("The stream runs in threads, since it cannot be pickled (%s).", problem)


class _Mapping(mmap.mmap):
    """Of a `MemoryFile`. `datasets` tells it from the user's own maps by its type."""


class MemoryFile:
    """A file that children can open by its `path`. On Linux it leaves nothing behind."""

    forks = 0  # of this process

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._file: Any = os.fdopen(os.memfd_create("dask-hybrid-stream"), "r+b")
            self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            self.path = self._file.name
        self._mapping: _Mapping | None = None
        weakref.finalize(self, self._file.close)

    def view(self, size: int) -> np.ndarray:
        """Its first `size` bytes. The pages and their mapping are kept, as fresh ones are slow."""
        if self._mapping is None or not size <= len(self._mapping) <= 4 * size:
            os.truncate(self._file.fileno(), size)
            self._mapping = _Mapping(self._file.fileno(), size)
        return np.frombuffer(self._mapping, np.uint8, size)


os.register_at_fork(before=lambda: setattr(MemoryFile, "forks", MemoryFile.forks + 1))


class PickledStage(NamedTuple):
    token: StageToken
    file: MemoryFile


def _pickled(
    stage: PipelineStage, name: str, copies: Copies, environment: dict[str, str | None]
) -> PickledStage:
    file = MemoryFile()
    with open(file.path, "r+b") as opened, _pickling():
        pickle.dump((os.getcwd(), environment), opened)
        dump_with(copies, stage, opened)
    return PickledStage(StageToken.new(name), file)


class ProcessPool:
    """`run` blocks, so each task in flight needs a thread. Make the pool before those."""

    def __init__(self, workers: int) -> None:
        self._workers, self._owner = workers, os.getpid()
        self._settings = {"hybrid": dask.config.get("hybrid", {})}
        self._lock = threading.Lock()
        self._closed = False
        self._variables = set(os.environ)  # all that the workers may have got from this process
        self._executor = self._start()
        self._idle_files: list[MemoryFile] = []
        # A loop that keeps its batches gets copies, or it would run out of file descriptors.
        self._most_lent = 2 * workers + 8
        self._lent: set[MemoryFile] = set()
        _open_pools.add(self)
        _close_pools_at_exit(self._owner)

    def environment(self) -> dict[str, str | None]:
        """This process's, with None for the variables that it no longer has."""
        self._variables.update(os.environ)
        return {name: os.environ.get(name) for name in self._variables}

    def run(self, stage: PickledStage, payload: Payload, inputs: list[Any]) -> Payload:
        """Raises what the stage raised. When a worker dies, all are replaced and it runs again."""
        try:
            file = self._idle_files.pop()
        except IndexError:
            file = MemoryFile()
        try:
            spans = self._attempts(stage, file, payload, inputs)
        except BaseException:
            # Were it closed, a child might yet write into a file that took its number.
            self._idle_files.append(file)
            raise
        return self._result_in(file, spans)

    def _attempts(
        self, stage: PickledStage, file: MemoryFile, payload: Payload, inputs: list[Any]
    ) -> list[slice]:
        for _ in range(_ATTEMPTS):
            with open(file.path, "r+b") as opened, _pickling():
                cloudpickle.dump((payload, inputs), opened, protocol=5)
            executor = self._executor
            try:
                task = executor.submit(_run_in_worker, stage.token, stage.file.path, file.path)
                return task.result()
            except loky.BrokenProcessPool as error:
                death = error
                self._replace(executor)
        raise RuntimeError(
            f"Worker processes died {_ATTEMPTS} times while the samples from partition "
            f"{payload.blocks[0].piece.partition} on were being prepared. A step may be crashing "
            'or running out of memory; dask.config.set(scheduler="sync") runs the steps in this '
            "process."
        ) from death

    def close(self) -> None:
        if os.getpid() == self._owner:  # A forked copy must leave the original's children alone.
            with self._lock:
                self._closed = True
                self._executor.shutdown(kill_workers=True)
                self._idle_files.clear()

    def _result_in(self, file: MemoryFile, spans: list[slice]) -> Payload:
        """Its large arrays are views of `file`, which is used again once they are all gone."""
        began, whole = time.perf_counter(), file.view(spans[-1].stop)
        pickled, *arrays = (whole[span] for span in spans)
        if len(self._lent) >= self._most_lent:
            arrays = [each.copy() for each in arrays]
        self._lent.add(file)
        weakref.finalize(whole, _give_back, file, MemoryFile.forks, self._lent, self._idle_files)
        with _pickling():
            result = _ResultUnpickler(io.BytesIO(pickled.data), buffers=arrays).load()
        if isinstance(result, BaseException):
            raise result
        result.costs.spend(TRANSFER, time.perf_counter() - began)
        return result

    def _start(self) -> Any:
        environment = {name: "1" for name in _SET_TO_ONE if name not in os.environ}
        libraries = _libraries_if_safe_to_fork()
        on_main_thread = threading.current_thread() is threading.main_thread()
        executor = loky.ProcessPoolExecutor(
            self._workers,
            context=multiprocessing.get_context("fork") if libraries else None,
            initializer=_set_up_worker,
            initargs=(self._owner, on_main_thread, self._settings, environment, libraries),
            env=environment,
        )
        executor.submit(int)  # so that they start now, while the consumer plans
        return executor

    def _replace(self, broken: Any) -> None:
        with self._lock:
            if self._executor is broken and not self._closed:
                logger.warning("A worker process of the stream died; new ones take over.")
                broken.shutdown(kill_workers=True)
                self._executor = self._start()


class _ResultUnpickler(pickle.Unpickler):
    """cloudpickle would give the user's classes a worker's methods, whose globals are copies."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)

        def set_unless_defined_here(cls: type, state: Any) -> None:
            with suppress(AttributeError):
                if attrgetter(cls.__qualname__)(sys.modules.get(cls.__module__)) is cls:
                    return
            found(cls, state)

        return set_unless_defined_here if name == "_class_setstate" else found


def _give_back(file: MemoryFile, forks: int, lent: set[MemoryFile], idle: list[MemoryFile]) -> None:
    lent.discard(file)
    if forks == MemoryFile.forks:  # Otherwise a child may still be reading a batch in it.
        idle.append(file)


@cache
def _close_pools_at_exit(pid: int) -> None:
    """Once in each process, ahead of all that waits for the workers.

    loky does so in a hook that comes before `atexit`'s. A process that `multiprocessing` started,
    as ``torch.multiprocessing.spawn`` does, joins its children earlier still.
    """

    def close_all() -> None:
        for pool in list(_open_pools):
            pool.close()

    threading._register_atexit(close_all)  # type: ignore[attr-defined]
    multiprocessing.util.Finalize(None, close_all, exitpriority=100)


def _libraries_if_safe_to_fork() -> ThreadpoolController | None:
    """The thread pools of this process, if a fork of it could share no lock, file or socket.

    A fork starts at once, where a new interpreter takes a second or more to import the steps.
    """
    if sys.platform != "linux" or threading.active_count() > 1:
        return None
    if any(_may_be_used_by_steps(int(name)) for name in os.listdir("/proc/self/fd")):
        return None
    libraries = ThreadpoolController()
    # OpenBLAS stops its threads for a fork. Those of OpenMP, CUDA and others would be lost.
    pools = libraries.select(internal_api="openblas").info()
    stoppable = sum(pool["num_threads"] - 1 for pool in pools)
    return libraries if psutil.Process().num_threads() <= 1 + stoppable else None


def _may_be_used_by_steps(descriptor: int) -> bool:
    """Shells and launchers leave pipes and terminals open. Python's own are not inheritable."""
    with suppress(OSError):  # The listing had one itself.
        is_stream = stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFCHR)
        return descriptor > 2 and not (is_stream and os.get_inheritable(descriptor))
    return False


def _set_up_worker(
    parent: int,
    from_main_thread: bool,
    settings: dict[str, Any],
    environment: dict[str, str],
    libraries: ThreadpoolController | None,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_without, args=[parent], daemon=True).start()
    # That thread cannot run while a step holds the GIL. Linux can send a signal instead, but it
    # does so when the thread that started the worker ends.
    if from_main_thread and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    dask.config.update(dask.config.config, settings)
    # loky would take a model that a step loads for a leak, and restart the worker.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    allocator.keep_freed()
    if libraries:  # It was forked.
        gc.freeze()  # A collection would copy every page of the parent's objects.
        os.environ.update(environment)
        np.random.seed()
        if "OMP_NUM_THREADS" in environment:
            libraries.limit(limits=1)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)


def _exit_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK)
    os._exit(1)


def _run_in_worker(token: StageToken, stage_path: str, path: str) -> list[slice]:
    """Returns where in the file the pickled result is, and each of its large arrays."""
    with open(path, "r+b") as file:
        with _pickling():
            stage = token.load(partial(_load_stage, stage_path))
            payload, inputs = pickle.load(file)
        try:
            result: Payload | Exception = stage(payload, *inputs)
        except Exception as error:
            error.add_note(f"In the worker process:\n{traceback.format_exc()}")
            result = error
        sys.stdout.flush()
        return _write_result(result, file)


def _write_result(result: Payload | Exception, file: IO[bytes]) -> list[slice]:
    arrays: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_ARRAY:
            return True
        arrays.append(buffer.raw())
        return False

    with _pickling():
        pickled = cloudpickle.dumps(result, protocol=5, buffer_callback=is_small)
    spans = []
    file.seek(0)
    for part in (pickled, *arrays):
        start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        spans.append(slice(start, start + file.write(part)))
    return spans


def _load_stage(path: str) -> PipelineStage:
    with open(path, "rb") as file:
        folder, environment = pickle.load(file)
        os.chdir(folder)
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        return pickle.load(file)


@contextmanager
def _pickling() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NotPicklableError(f"{type(error).__name__}: {error}") from None
