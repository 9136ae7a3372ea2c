"""What the scheduler runs on each worker to learn its device and which results stay on it."""

from __future__ import annotations

import asyncio
import sys
from dataclasses import asdict, fields, is_dataclass
from itertools import islice
from typing import Any

from distributed import Worker, WorkerPlugin

from dask_hybrid.devices import libraries
from dask_hybrid.devices.current import worker_device
from dask_hybrid.devices.metadata import TOPIC, send

_DEVICE_PACKAGES = ("cupy", "cupyx", "cudf", "cuml", "cugraph", "rmm", "pylibcudf", "dask_cuda")


async def describe(dask_worker: Worker) -> dict[str, Any]:
    """The fields of the worker's `Device`."""
    device = await asyncio.to_thread(worker_device, dask_worker)
    if device.pool == "gpu":
        await dask_worker.plugin_add(DeviceData(), name=TOPIC, catch_errors=False)
    return asdict(device) | {"libraries": list(device.libraries)}


class DeviceData(WorkerPlugin):
    """Tells the scheduler of each result that lives on the GPU, before it hears of the result."""

    def setup(self, worker: Worker) -> None:
        self.worker = worker
        for key, task in worker.state.tasks.items():
            if task.state == "memory":
                self._report(key)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish == "memory" and start != "flight":
            self._report(key)

    def _report(self, key: Any) -> None:
        kind, data = self.worker.state.tasks[key].type or object, self.worker.data
        # The type is enough for most; reading the value might bring it back from disk.
        if _is_device_type(kind) or (
            _may_wrap(kind) and key in data and _lives_on_device(data[key], depth=3)
        ):
            send(self.worker, "on-device", key=key)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_device_type(kind: type) -> bool:
    # Every tensor has the attribute, on whichever device.
    is_array = hasattr(kind, "__cuda_array_interface__") and not hasattr(kind, "is_cuda")
    return is_array or _package(kind) in _DEVICE_PACKAGES


def _may_wrap(kind: type) -> bool:
    return bool(libraries.imported()) and (
        issubclass(kind, tuple | list | dict)
        or is_dataclass(kind)
        or any(_package(base) in ("torch", "xarray") for base in kind.__mro__)
    )


def _lives_on_device(value: Any, depth: int) -> bool:
    """A glance, as it runs on the event loop: a long list is judged by its first items."""
    if _is_device_type(type(value)) or libraries.on_device(value):
        return True
    if isinstance(value, _class("torch.nn", "Module")):
        value = list(islice(value.parameters(), 16))
    elif is_dataclass(type(value)):
        value = [getattr(value, field.name, None) for field in fields(value)]
    elif isinstance(value, _class("xarray", "Dataset")):
        value = [variable._data for variable in value.variables.values()]
    elif isinstance(value, _class("xarray", "DataArray")):
        value = [value.variable._data]
    elif isinstance(value, dict):
        value = list(islice(value.values(), 16))
    elif not isinstance(value, tuple | list):
        return False
    return depth > 0 and any(_lives_on_device(part, depth - 1) for part in value[:16])


def _class(module: str, name: str) -> Any:
    """For isinstance, without importing anything."""
    return getattr(sys.modules.get(module), name, ())
