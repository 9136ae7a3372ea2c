"""Where the calling code runs: its worker's device, its task, and its client.

The scheduler tells a GPU worker about a task in `Hints`, and the task answers through `note`.
"""

from __future__ import annotations

import logging
import platform
import sys
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.config

from dask_hybrid.core import config
from dask_hybrid.devices.libraries import LIBRARIES, Library

if TYPE_CHECKING:
    from distributed import Client, Worker

logger = logging.getLogger(__name__)

EVERY_LIBRARY = frozenset(LIBRARIES)

# The name of our task metadata, of the scheduler's annotation, and of the workers' event topic.
TOPIC = "dask-hybrid"


@dataclass(frozen=True)
class Device:
    """What a worker computes on."""

    pool: str  # "cpu" or "gpu"
    model: str
    libraries: frozenset[str | None] = frozenset()  # those that can use its GPU
    emulated: bool = False
    problem: str | None = None  # why an advertised GPU is of no or little use


_lock = threading.Lock()
_devices: weakref.WeakKeyDictionary[Worker, Device] = weakref.WeakKeyDictionary()


def device() -> str:
    """The device of the calling task, spelt as PyTorch does: ``"cuda"`` or ``"cpu"``.

    It is ``"cuda"`` in a task on a worker with a usable GPU, unless a hybrid function is running
    its CPU body there. An emulated GPU computes on the host, so it is ``"cpu"``.

    Examples
    --------
    >>> dh.device()
    'cpu'
    """
    if running.device is not None:
        return running.device
    here = worker_device(current_worker())
    return "cuda" if here.pool == "gpu" and not here.emulated else "cpu"


class _Running(threading.local):
    """The hybrid body or setup that this thread is in."""

    device: str | None = None
    pool: str | None = None  # of the body, which on an emulated GPU is not that of the device
    library: Library | None = None
    resident = False  # whether the caller of a hybrid function takes DeviceArrays
    task: Any = None  # a `gpu.RunningTask`, on a GPU worker that has the worker plugin


running = _Running()


@contextmanager
def entered(
    device: str | None,
    pool: str | None = None,
    library: Library | None = None,
    *,
    resident: bool = False,
) -> Iterator[None]:
    """Set, for this thread, what `dh.device` answers and what hybrid calls are made from."""
    before = running.device, running.pool, running.library, running.resident
    running.device, running.pool, running.library = device, pool, library
    running.resident = resident
    try:
        yield
    finally:
        running.device, running.pool, running.library, running.resident = before


def current_worker() -> Worker | None:
    """The worker whose task this is. Several may share a process."""
    if module := sys.modules.get("distributed.worker"):
        with suppress(ValueError, AttributeError):  # another thread may still be importing it
            return module.get_worker()
    return None


def worker_device(worker: Worker | None) -> Device:
    """What `worker` computes on. The first call for a GPU worker tries the GPU, which is slow."""
    if worker is None:
        return Device("cpu", _cpu_model())
    if worker not in _devices:
        with _lock:
            if worker not in _devices:
                _devices[worker] = found = _examine(worker)
                if found.problem:
                    logger.warning("Worker %s %s", worker.address, found.problem)
    return _devices[worker]


@cache
def local_gpu() -> Device:
    """This process's GPU, for functions that insist on one where there is no worker."""
    return _probe()


def is_gpu_resource(name: str) -> bool:
    return str(name).lower() == "gpu"


def _examine(worker: Worker) -> Device:
    emulated = config.get("emulate-gpu")
    resources = worker.state.total_resources
    advertised = any(is_gpu_resource(name) and amount > 0 for name, amount in resources.items())
    # dask-cuda sets no resource, but always installs plugins of its own.
    dask_cuda = any(type(p).__module__.startswith("dask_cuda") for p in worker.plugins.values())
    if not (advertised or dask_cuda):
        return Device("cpu", _cpu_model(), emulated=emulated)
    return Device("gpu", "emulated GPU", EVERY_LIBRARY, True) if emulated else _probe()


def _probe() -> Device:
    models: dict[str | None, str] = {}
    faults: dict[str | None, str] = {}
    for name, library in LIBRARIES.items():
        if name and not library.imported() and find_spec(name) is None:
            continue
        try:
            models[name] = library.probe()
        except Exception as error:
            faults[name] = f"{name or 'driver'}: {type(error).__name__}: {error}"
    reasons = [fault for name, fault in faults.items() if name or not models]
    if "cupy" not in models and "cupy" not in faults:
        reasons.insert(0, "CuPy is not installed")
    remedy = _remedy(models.keys(), faults.keys())
    if not models or ("cupy" in faults and list(models) == [None]):
        problem = f"advertises a GPU but cannot use it ({'; '.join(reasons)}), so it counts as "
        return Device("cpu", _cpu_model(), problem=f"{problem}a CPU worker. {remedy}")
    partly = None
    if "cupy" in faults or list(models) == [None]:
        partly = (
            f"cannot use its GPU with CuPy ({'; '.join(reasons)}), so it counts as a CPU worker "
            f"for functions that need CuPy. {remedy}"
        )
    return Device("gpu", next(iter(models.values())), frozenset({None, *models}), problem=partly)


def _remedy(working: Collection[str | None], failing: Collection[str | None]) -> str:
    """What to do about the libraries that cannot use the GPU. None stands for the driver."""
    steps = ["Check nvidia-smi there."] if None in failing else []
    if "cupy" in failing:
        steps.append(
            "CuPy needs a CUDA toolkit that suits the driver: load your site's, or "
            "`pip install 'cupy-cuda12x[ctk]'` (cupy-cuda13x for CUDA 13)."
        )
    elif "cupy" not in working:
        steps.append("Install dask-hybrid's cuda12 or cuda13 extra, for CuPy and its toolkit.")
    return " ".join(steps)


@cache
def _cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


class Hints(NamedTuple):
    """The scheduler's annotation on a task.

    Attributes
    ----------
    movable
        A CPU worker could run it instead.
    overlap
        How many tasks beyond the worker's threads may run while it does.
    upload_for
        The library into which to upload an input that it slices or joins, as that is read again.
    failing
        The code of its functions that must run their CPU body.
    alone
        It may have caused a fatal error, so no other task runs beside it.
    accelerate
        Dask's own array operations in it use the device: ``"always"``, or only for ``"large"``
        arrays and those that are there already.
    host_only
        The kinds of such calls that stay on the host, each with the reason.
    verify
        Those that use the device are also made on the host, and compared.
    """

    movable: bool = False
    overlap: int = 0
    upload_for: str | None = None
    failing: tuple[str, ...] = ()
    alone: bool = False
    accelerate: str | None = None
    host_only: Mapping[str, str] = MappingProxyType({})
    verify: bool = False

    @classmethod
    def read(cls, annotations: Mapping[str, Any] | None) -> Hints:
        return cls(**(annotations or {}).get(TOPIC, {}))


def report_of(worker: Worker | None, key: Any) -> dict[str, Any]:
    """What reaches the scheduler with the result of this attempt at `key`."""
    if worker is None or (task := worker.state.tasks.get(key)) is None:
        return {}
    if task.metadata is None:
        task.metadata = {}
    report = task.metadata.get(TOPIC)
    if report is None or report["run"] != task.run_id:
        report = task.metadata[TOPIC] = {"run": task.run_id}
    return report


def note(**amounts: float) -> None:
    """Add to the running task's report.

    ``setup`` is seconds spent loading, and ``fallback`` says that the duration is no measure of
    the worker's device. ``gpu_calls`` counts GPU bodies, and ``fed_calls`` those that got device
    data. ``accelerated_calls`` and ``verified_calls`` count Dask's own operations on the device.
    The names that end in ``_seconds`` and ``_bytes`` divide up the task's time and copies.
    """
    report = running.task.report if running.task else report_of(current_worker(), running_key())
    for name, amount in amounts.items():
        report[name] = report.get(name, 0) + amount


def running_key() -> Any:
    """The key of this thread's task, if any."""
    module = sys.modules.get("distributed.worker")  # which is slow to import
    return getattr(getattr(module, "thread_state", None), "key", None)


def send(worker: Worker, action: str, **details: Any) -> None:
    worker.log_event(TOPIC, {"action": action, "worker": worker.address, **details})


def current_client() -> Client | None:
    """The client that `dask.compute` would use, blocking or not; None with a local scheduler."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    chosen = dask.config.get("scheduler", None)
    if isinstance(owner := getattr(chosen, "__self__", chosen), distributed.Client):
        return owner
    if not chosen or str(chosen).lower() in ("distributed", "dask.distributed"):
        with suppress(ValueError):
            return distributed.get_client()
    return None
