"""The nanny of one worker process, which decides the GPUs that the process sees.

`pools.LocalPool` names `cpu_nanny` and `gpu_nanny` in the specifications of its workers.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

import dask.config
from distributed import Nanny, Worker, WorkerPlugin
from distributed.core import Status

from dask_hybrid.core import allocator
from dask_hybrid.deploy.machine import VISIBLE
from dask_hybrid.deploy.options import CUDA_OPTIONS, RMM_USERS

POLL = 0.001

# The environment belongs to the process, whose clusters may each have an event loop of their own.
_environment_lock = threading.Lock()

logger = logging.getLogger(__name__)

_RMM_OPTIONS = "rmm_pool_size", "rmm_async", "rmm_managed_memory"


def cpu_nanny(scheduler: str | None, **options: Any) -> Nanny:
    """A worker that sees no GPU, so that no library takes memory on one."""
    return PoolNanny(scheduler, devices=(), **options)


def gpu_nanny(
    scheduler: str | None, *, devices: tuple[str, ...], emulated: bool, **options: Any
) -> Nanny:
    """A worker for the first of `devices`: dask-cuda's, if that is installed."""
    options["resources"] = {"GPU": 1, **options.get("resources", {})}
    cuda_options = {name: options.pop(name) for name in CUDA_OPTIONS if name in options}
    if emulated or not find_spec("dask_cuda"):
        return PoolNanny(scheduler, devices=devices[:1], **options)
    # As in dask-cuda's own clusters, the other GPUs stay visible for transfers over NVLink.
    return DaskCudaNanny(scheduler, devices=devices, cuda_options=cuda_options, **options)


class PoolNanny(Nanny):
    """A nanny whose worker process has its `env` from the start, and sees only `devices`.

    Dask's nanny applies `env` after the new process has imported the user's script. That is too
    late if the script starts CUDA. So this one lends `env` to our own process, for the new one to
    inherit, during the few milliseconds that spawning takes.
    """

    def __init__(self, scheduler: str | None, *, devices: tuple[str, ...], **options: Any) -> None:
        super().__init__(scheduler, **options)
        self.devices = devices
        self.env[VISIBLE] = ",".join(devices)
        is_single = isinstance(self.preload, str | os.PathLike)
        self.preload = [os.fspath(self.preload)] if is_single else list(self.preload)
        # Dask takes one list of arguments for all preloads, or a list for each.
        if not self.preload_argv or isinstance(self.preload_argv[0], str):
            self.preload_argv = [self.preload_argv or [] for _ in self.preload]
        self.add_preload(allocator.__name__, [])

    def add_preload(self, module: str, arguments: list[str]) -> None:
        self.preload = [*self.preload, module]
        self.preload_argv = [*self.preload_argv, arguments]

    async def instantiate(self) -> Status:
        """Start the worker process. Dask also calls this for every restart."""
        if dask.config.get("distributed.worker.multiprocessing-method") != "spawn":
            # A fork server would keep the first worker's environment for all the others.
            return await super().instantiate()
        # These are part of `env`. Dask would set them in our own process, and leave them there.
        self.pre_spawn_env = {}
        async with AsyncExitStack() as loan:
            await loan.enter_async_context(_exclusive_environment())
            if self.status in (Status.closing, Status.closed):  # while it waited for its turn
                return self.status
            loan.enter_context(_inherited_by_children(self.env))
            watcher = asyncio.create_task(self._end_once_spawned(loan))
            try:
                return await super().instantiate()
            finally:
                watcher.cancel()

    async def _end_once_spawned(self, loan: AsyncExitStack) -> None:
        """Another thread spawns the process. The workers then import and connect side by side."""
        while self.pid is None:
            await asyncio.sleep(POLL)
        await loan.aclose()


class DaskCudaNanny(PoolNanny):
    """Starts a worker with dask-cuda's plugins, spilling and preload.

    dask-cuda offers those only within nannies of its own, so they are copied from one that is
    never started.
    """

    def __init__(
        self, scheduler: str | None, *, cuda_options: dict[str, Any], **options: Any
    ) -> None:
        super().__init__(scheduler, **options)
        self._cuda_options = cuda_options
        self._given = options

    async def start_unsafe(self) -> Self:
        model = await self._dask_cudas_nanny()
        await model.close()
        self.config = self.config | model.config | self._given.get("config", {})
        plugins = [*model.worker_kwargs["plugins"], *self.worker_kwargs.get("plugins", ())]
        if should_share_rmm(self._cuda_options):
            plugins.append(ShareRmmPool())
        self.worker_kwargs = model.worker_kwargs | self.worker_kwargs | {"plugins": plugins}
        for module in model.preload:
            self.add_preload(module, model.preload_argv)
        return await super().start_unsafe()

    async def _dask_cudas_nanny(self) -> Nanny:
        try:
            from dask_cuda import CUDAWorker
        except ImportError as error:
            raise ImportError(
                f"dask-cuda is installed but cannot be imported ({error}). Repair it, or uninstall "
                "it to get plain GPU workers."
            ) from error

        async with _exclusive_environment():
            # It makes one nanny for each GPU that is visible.
            with _visible(self.devices[0]):
                (nanny,) = CUDAWorker(
                    self.scheduler_addr,
                    nthreads=self.nthreads,
                    memory_limit=self.memory_manager.memory_limit or 0,
                    local_directory=self._given.get("local_directory"),
                    dashboard=False,
                    preload_nanny=[],
                    **self._cuda_options,
                ).nannies
        return nanny


@asynccontextmanager
async def _exclusive_environment() -> AsyncIterator[None]:
    while not _environment_lock.acquire(blocking=False):
        await asyncio.sleep(POLL)
    try:
        yield
    finally:
        _environment_lock.release()


@contextmanager
def _inherited_by_children(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for new processes, but not in the `os.environ` that other threads read."""
    try:
        for name, value in variables.items():
            os.putenv(name, value)
        yield
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


@contextmanager
def _visible(device: str) -> Iterator[None]:
    before = os.environ.get(VISIBLE)
    os.environ[VISIBLE] = device
    try:
        yield
    finally:
        if before is None:
            del os.environ[VISIBLE]
        else:
            os.environ[VISIBLE] = before


def should_share_rmm(cuda_options: Mapping[str, Any]) -> bool:
    """Whether dask-cuda's options set up RMM without saying which libraries are to use it."""
    has_chosen = cuda_options.get(RMM_USERS) is not None
    return any(map(cuda_options.get, _RMM_OPTIONS)) and not has_chosen


def has_unshared_rmm_pool(worker: Worker) -> bool:
    """Whether the worker has a pool of dask-cuda's that no library was told to use."""
    return ShareRmmPool.name not in worker.plugins and any(
        getattr(plugin, "initial_pool_size", None) and not getattr(plugin, "external_lib_list", ())
        for plugin in worker.plugins.values()
    )


class ShareRmmPool(WorkerPlugin):
    """Switches each installed library to RMM.

    ``rmm_pool_size`` reserves GPU memory that CuPy and PyTorch use only when told to. dask-cuda's
    own option for this stops the worker if a library is missing, has no CUDA support, or has
    allocated already.
    """

    name = "hybrid-rmm-pool"

    def setup(self, worker: Worker) -> None:
        from dask_cuda.plugins import enable_rmm_memory_for_library

        for library in filter(find_spec, ("cupy", "torch")):
            try:
                if library == "cupy" or import_module("torch").cuda.is_available():
                    enable_rmm_memory_for_library(library)
            except Exception as error:
                logger.warning(
                    "%s cannot use RMM's pool (%s: %s), so it has only the GPU memory that the "
                    "pool leaves. Put nothing on the GPU while your script is imported, or lower "
                    "rmm_pool_size.",
                    library,
                    type(error).__name__,
                    error,
                )
