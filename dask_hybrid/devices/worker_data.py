"""A GPU worker's ``worker.data``: Dask's own store, and beside it the results on the device."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from distributed.spill import SpilledSize

from dask_hybrid.devices.arrays import DeviceArray, downloaded
from dask_hybrid.devices.containers import convert, holds, is_namedtuple, is_small_container, leaves
from dask_hybrid.devices.execution import OnDevice
from dask_hybrid.devices.gpu import GPU
from dask_hybrid.devices.memory import Residency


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
        self._nbytes: dict[Hashable, int] = {}  # of `device_only`, as Dask counts them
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
        residency = self.device_only[key] = Residency(key)
        self._nbytes[key] = deferred.host_bytes
        for leaf in leaves(deferred.result):
            if isinstance(leaf, DeviceArray):
                leaf.on_download = lambda: self._settle_soon(key)
        self.gpu.memory.keep_result(residency, deferred.result)
        deferred.result = None  # Dask's event may outlive the key

    def __delitem__(self, key: Hashable) -> None:
        if self._nbytes.pop(key, None) is None:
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
        return SpilledSize(memory + (0 if self.gpu.emulated else sum(self._nbytes.values())), disk)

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

    def _settle_soon(self, key: Hashable) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._settle, key)

    def _settle(self, key: Hashable) -> None:
        """Hand a result that has been downloaded over to Dask's store."""
        residency = self.device_only.get(key)
        if residency is None or holds(residency.result, _is_on_device_only):
            return
        self.host[key] = convert(residency.result, _host_copy, drain=False)
        del self._nbytes[key]
        self._copies[key] = self.device_only.pop(key)
        self.gpu.memory.stored_on_host(residency)


def _is_on_device_only(leaf: Any) -> bool:
    return isinstance(leaf, DeviceArray) and leaf.host is None


def _host_copy(leaf: Any) -> Any:
    return leaf.host if isinstance(leaf, DeviceArray) else leaf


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
        deferred.result = result
        arrays = [leaf for leaf in leaves(result) if isinstance(leaf, DeviceArray)]
        rest = convert(result, lambda x: None if isinstance(x, DeviceArray) else x, drain=False)
        deferred.host_bytes = sum(array.nbytes for array in arrays)
        deferred.host_bytes += 0 if rest is None else sizeof(rest)
        empty = deferred.view(np.ndarray)
        if isinstance(result, DeviceArray):
            return empty
        if is_namedtuple(result):
            return result._make([empty] * len(result))
        return {None: empty} if type(result) is dict else type(result)([empty])

    @classmethod
    def behind(cls, value: Any) -> DeferredResult | None:
        if is_small_container(value) and value:
            value = value.get(None) if type(value) is dict else value[0]
        return value.base if type(value) is np.ndarray and isinstance(value.base, cls) else None
