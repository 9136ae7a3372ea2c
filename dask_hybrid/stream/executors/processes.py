"""The worker processes of the local executor, which loky runs.

Payloads pass through files in memory. loky's own pipe takes four times as long for a batch of
images, and is left broken by a worker that is killed while it writes.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import math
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
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import cloudpickle
import dask.config
import loky
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

from dask_hybrid.stream.executors.base import NotPicklableError, StageToken, dump_stage
from dask_hybrid.stream.stages.blocks import TRANSFER, Payload
from dask_hybrid.stream.stages.stage import PipelineStage

logger = logging.getLogger(__name__)

_ATTEMPTS = 4  # as many as a Dask cluster gives a task whose worker dies
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# glibc must not hand every image's memory back to the system, only to fault it in for the next.
_MALLOC_OPTIONS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 256 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
}
_KEPT_BYTES = 64 << 20  # of a memory file between tasks, since fresh pages are slow
_PARENT_CHECK = 0.2  # seconds
_PR_SET_PDEATHSIG = 1
_open_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()


class MemoryFile:
    """A file that children can open by its `path`. On Linux it leaves nothing behind."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._file: Any = os.fdopen(os.memfd_create("dask-hybrid-stream"))
            self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            self.path = self._file.name
        weakref.finalize(self, self._file.close)


class PickledStage(NamedTuple):
    token: StageToken
    file: MemoryFile


class ProcessPool:
    """`run` blocks, so each task in flight needs a thread. Make the pool before those."""

    def __init__(self, workers: int) -> None:
        self._workers, self._owner = workers, os.getpid()
        self._settings = {"hybrid": dask.config.get("hybrid", {})}
        self._lock = threading.Lock()
        self._closed = False
        self._executor = self._start()
        # Each lives as long as the pool, so no child can write into a file that took its number.
        self._idle_files: queue.SimpleQueue[MemoryFile] = queue.SimpleQueue()
        _open_pools.add(self)
        _close_pools_at_exit(self._owner)

    def pickled(self, stage: PipelineStage, name: str) -> PickledStage:
        _dump(stage, (file := MemoryFile()).path, dump_stage)
        return PickledStage(StageToken.new(name), file)

    def run(self, stage: PickledStage, payload: Payload, inputs: list[Any]) -> Payload:
        """Raises what the stage raised. When a worker dies, all are replaced and it runs again."""
        try:
            file = self._idle_files.get_nowait()
        except queue.Empty:
            file = MemoryFile()
        try:
            for _ in range(_ATTEMPTS):
                executor = self._executor
                try:
                    return _exchange(executor, stage, file, payload, inputs)
                except loky.BrokenProcessPool as error:
                    death = error
                    self._replace(executor)
        finally:
            self._idle_files.put(file)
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

    def _start(self) -> Any:
        environment = {name: "1" for name in _THREAD_COUNTS if name not in os.environ}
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
        mode = os.fstat(descriptor).st_mode
        is_left_open = os.get_inheritable(descriptor) and (
            stat.S_ISFIFO(mode) or os.isatty(descriptor) or _is_null_device(descriptor)
        )
        return descriptor > 2 and not is_left_open
    return False


def _is_null_device(descriptor: int) -> bool:
    return os.path.samestat(os.fstat(descriptor), os.stat(os.devnull))


def _exchange(
    executor: Any, stage: PickledStage, file: MemoryFile, payload: Payload, inputs: list[Any]
) -> Payload:
    _dump((payload, inputs), file.path)
    executor.submit(_run_in_worker, stage.token, stage.file.path, file.path).result()
    began = time.perf_counter()
    result = _load(file.path)
    if os.path.getsize(file.path) > _KEPT_BYTES:
        os.truncate(file.path, _KEPT_BYTES)
    if isinstance(result, BaseException):
        raise result
    result.costs.spend(TRANSFER, 2 * (time.perf_counter() - began))  # Writing took as long.
    return result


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
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for name, option in _MALLOC_OPTIONS.items():
            # A nanny leaves this value in the process that started it.
            if os.environ.get(name, "65536") == "65536":
                mallopt(*option)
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


def _run_in_worker(token: StageToken, stage_path: str, path: str) -> None:
    stage = token.load(lambda: _load(stage_path))
    payload, inputs = _load(path)
    try:
        result: Payload | Exception = stage(payload, *inputs)
    except Exception as error:
        error.add_note(f"In the worker process:\n{traceback.format_exc()}")
        result = error
    sys.stdout.flush()
    _dump(result, path)


_dump_payload = partial(cloudpickle.dump, protocol=5)


def _dump(value: Any, path: str, dump: Any = _dump_payload) -> None:
    with open(path, "r+b") as file:
        try:
            dump(value, file)
        except Exception as error:
            raise NotPicklableError(f"{type(error).__name__}: {error}") from None


def _load(path: str) -> Any:
    with open(path, "rb") as file:
        try:
            return pickle.load(file)
        except Exception as error:
            raise NotPicklableError(f"{type(error).__name__}: {error}") from None
