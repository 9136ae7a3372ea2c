"""What the scheduler runs on each worker to learn its device and which results stay on it."""

from __future__ import annotations

import asyncio
import sys
from dataclasses import asdict
from itertools import islice
from typing import Any

from distributed import Worker, WorkerPlugin

from dask_hybrid.devices import libraries
from dask_hybrid.devices.current import worker_device
from dask_hybrid.devices.notes import TOPIC, send

_DEVICE_PACKAGES = ("cupy", "cupyx", "cudf", "rmm", "pylibcudf")
_WRAPPERS = ("torch", "xarray")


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
            if task.state == "memory" and _package(task.type) in _DEVICE_PACKAGES:
                send(worker, "on-device", key=key)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish != "memory" or start == "flight" or not libraries.imported():
            return
        kind = self.worker.state.tasks[key].type
        # The type is enough for most; reading the value might bring it back from disk.
        if _package(kind) in _DEVICE_PACKAGES or (
            (_package(kind) in _WRAPPERS or issubclass(kind or object, tuple | list | dict))
            and _lives_on_device(self.worker.data[key], depth=3)
        ):
            send(self.worker, "on-device", key=key)


def _package(kind: type | None) -> str:
    return (getattr(kind, "__module__", None) or "").partition(".")[0]


def _lives_on_device(value: Any, depth: int) -> bool:
    """A glance, as it runs on the event loop: a long list is judged by its first items."""
    if _package(type(value)) in _DEVICE_PACKAGES or libraries.on_device(value):
        return True
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(value, xarray.Dataset):
        value = [variable._data for variable in value.variables.values()]
    elif xarray and isinstance(value, xarray.DataArray):
        value = [value.variable._data]
    elif isinstance(value, dict):
        value = list(islice(value.values(), 16))
    elif not isinstance(value, tuple | list):
        return False
    return depth > 0 and any(_lives_on_device(part, depth - 1) for part in value[:16])
