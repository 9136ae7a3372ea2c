"""A GPU worker's ``worker.data``: Dask's own store, and beside it the results on the device.

Users' own device data is in Dask's store. A task that is given such data must run on a GPU worker,
and the data can move only to one.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import cuda_serialize, dask_serialize
from distributed.spill import SpilledSize

from dask_hybrid.core.graph.walking import start_of
from dask_hybrid.devices import libraries
from dask_hybrid.devices.arrays import DeviceArray, device_arrays_in, downloaded, map_device_arrays
from dask_hybrid.devices.containers import is_small_container
from dask_hybrid.devices.execution import OnDevice
from dask_hybrid.devices.gpu import GPU
from dask_hybrid.devices.libraries import is_instance
from dask_hybrid.devices.memory import Residency

_DEVICE_PACKAGES = ("cupy", "cupyx", "cudf", "cuml", "cugraph", "rmm", "pylibcudf", "dask_cuda")


class WorkerData(MutableMapping[Hashable, Any]):
    """Reading a key gives NumPy, wherever the value is. Use it on the worker's event loop.

    A result on the device enters `host`, which Dask counts and spills, only once something has
    downloaded it. Reading such a key would block the loop, so await `download` first.

    Parameters
    ----------
    host
        The store that the worker had, such as Dask's or dask-cuda's spilling one.
    """

    def __init__(self, host: MutableMapping[Any, Any], gpu: GPU) -> None:
        self.host = host
        self.gpu = gpu
        self.device_only: dict[Hashable, Residency] = {}
        self._copies: dict[Hashable, Residency] = {}  # of the values in `host`
        self._lent: set[Hashable] = set()
        self._loop = asyncio.get_running_loop()

    def __getitem__(self, key: Hashable) -> Any:
        if (residency := self.device_only.get(key)) is None:
            return self.host[key]
        if key in self._lent:
            self._lent.remove(key)
            return OnDevice(residency.result)
        return downloaded(residency.result)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if key in self:
            del self[key]
        if (deferred := DeferredResult.behind(value)) is None:
            self.host[key] = value
            return
        residency = self.device_only[key] = Residency(key, host_bytes=deferred.host_bytes)
        for array in device_arrays_in(deferred.result):
            array.on_download = lambda: self._settle_soon(key)
        self.gpu.memory.keep_result(residency, deferred.result)
        deferred.result = None  # Dask's event may outlive the key

    def __delitem__(self, key: Hashable) -> None:
        if key not in self.device_only:
            del self.host[key]
        if residency := self.device_only.pop(key, None) or self._copies.pop(key, None):
            self.gpu.memory.release(residency)

    def __contains__(self, key: object) -> bool:
        return key in self.device_only or key in self.host

    def __iter__(self) -> Iterator[Hashable]:
        return chain(self.host, self.device_only)

    def __len__(self) -> int:
        return len(self.host) + len(self.device_only)

    def __getattr__(self, name: str) -> Any:
        # Dask's memory monitor and dask-cuda look for `fast`, `evict` and more.
        return getattr(vars(self).get("host"), name)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    @property
    def spilled_total(self) -> SpilledSize:
        """Dask subtracts the first figure from its managed memory, to get what is in RAM."""
        memory, disk = getattr(self.host, "spilled_total", (0, 0))
        if not self.gpu.emulated:
            memory += sum(residency.host_bytes for residency in self.device_only.values())
        return SpilledSize(memory, disk)

    def lend(self, keys: Iterable[Hashable]) -> None:
        """Let the next read of each key give a result as it is, `OnDevice`."""
        self._lent = {key for key in keys if key in self.device_only}
        for key in self._lent:
            self.gpu.memory.touch(self.device_only[key])

    def residency_of(self, key: Hashable) -> Residency:
        """Where the device keeps copies of a value in `host`, which is about to be used."""
        residency = self._copies.get(key) or self._copies.setdefault(key, Residency(key))
        self.gpu.memory.touch(residency)
        return residency

    async def download(self, keys: Iterable[Hashable]) -> None:
        """Bring these results to the host, without blocking the event loop."""
        if results := [self.device_only[key].result for key in keys if key in self.device_only]:
            await asyncio.to_thread(downloaded, results)

    def is_users_device_data(self, key: Hashable, kind: type) -> bool:
        """Whether the value in `host`, which is of type `kind`, lives on the GPU."""
        # The type is enough for most; reading the value might bring it back from disk.
        return _is_device_type(kind) or (
            _may_wrap(kind) and key in self.host and _lives_on_device(self.host[key], depth=3)
        )

    def _settle_soon(self, key: Hashable) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._settle, key)

    def _settle(self, key: Hashable) -> None:
        """Hand a result that has been downloaded over to Dask's store."""
        residency = self.device_only.get(key)
        if residency is None or any(x.host is None for x in device_arrays_in(residency.result)):
            return
        self.host[key] = map_device_arrays(residency.result, lambda array: array.host)
        self._copies[key] = self.device_only.pop(key)
        self.gpu.memory.stored_on_host(residency)


class DeferredResult(np.ndarray):
    """Carries a result on the device from its task to `WorkerData`.

    Dask reports the type of what a task returns, which must be the type that the client will get.
    So the task returns an empty NumPy array, or a container with one, whose base is this.
    """

    result: Any
    host_bytes: int

    @classmethod
    def standing_for(cls, result: Any) -> Any:
        deferred = cls(0)
        deferred.result = result = map_device_arrays(result, DeviceArray.compacted)
        deferred.host_bytes = sum(array.nbytes for array in device_arrays_in(result))
        empty = deferred.view(np.ndarray)
        if isinstance(result, DeviceArray):
            return empty
        deferred.host_bytes += sizeof(map_device_arrays(result, lambda array: 0))
        if hasattr(result, "_make"):
            return result._make([empty] * len(result))
        return {None: empty} if type(result) is dict else type(result)([empty])

    @classmethod
    def behind(cls, value: Any) -> DeferredResult | None:
        if is_small_container(value) and value:
            value = value.get(None) if type(value) is dict else value[0]
        return value.base if type(value) is np.ndarray and isinstance(value.base, cls) else None


def register_serializers() -> None:
    """Let device data travel, by pickle, where Dask's own serializers would fail.

    Dask's for CuPy imports RMM or Numba, and its for tensors calls ``numpy()``. Pickle goes through
    the host too, and needs nothing registered where the data arrives.
    """
    if "cupy" in sys.modules and not (find_spec("rmm") or find_spec("numba")):
        for family in (dask_serialize, cuda_serialize):
            for package in ("cupy", "cupyx"):
                family.register_lazy(package, lambda: None)
    if (torch := sys.modules.get("torch")) is not None:
        usual = dask_serialize.dispatch(torch.Tensor)
        if getattr(usual, "__module__", None) != __name__:
            dask_serialize.register(torch.Tensor, lambda t: _decline() if t.is_cuda else usual(t))


def _decline() -> NoReturn:
    raise NotImplementedError  # Dask goes on to its next serializer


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
    if _is_device_type(type(value)) or any(lib.on_device(value) for lib in libraries.imported()):
        return True
    if is_instance(value, "torch.nn", "Module"):
        value = start_of(value.parameters(), 16)
    elif is_dataclass(type(value)):
        value = [getattr(value, field.name, None) for field in fields(value)]
    elif is_instance(value, "xarray", "Dataset"):
        value = [variable._data for variable in value.variables.values()]
    elif is_instance(value, "xarray", "DataArray"):
        value = [value.variable._data]
    elif isinstance(value, dict):
        value = start_of(value.values(), 16)
    elif not isinstance(value, tuple | list):
        return False
    return depth > 0 and any(_lives_on_device(part, depth - 1) for part in value[:16])
