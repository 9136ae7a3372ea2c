"""What ``setup=`` has loaded in this process."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dask.tokenize import tokenize

from dask_hybrid.declare.bodies import Sealed
from dask_hybrid.devices.current import current_worker
from dask_hybrid.devices.notes import note, send
from dask_hybrid.devices.residence import entered, free_device_memory

if TYPE_CHECKING:
    from distributed import Worker

# These live here because a script's own globals are rebuilt with every task.
_loaded: dict[tuple[Hashable, str], Any] = {}
_locks: dict[tuple[Hashable, str], threading.Lock] = {}


class Setup:
    """A function that loads something once in each process, for each device."""

    def __init__(self, load: Sealed, token: str | None = None) -> None:
        self.load = load
        self._token = token

    @property
    def token(self) -> str:
        """Its name on the cluster, which changes with its code and the globals that it reads."""
        return self._token or tokenize(self.load.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return Setup, (self.load, self.token)

    def value(self, device: str) -> Any:
        """What it loaded for `device`. A failure is not kept, so the next caller tries again."""
        key = self._token or self, device
        try:
            return _loaded[key]
        except KeyError:
            started = perf_counter()
        with _locks.setdefault(key, threading.Lock()):
            if (value := _loaded.get(key, _loaded)) is _loaded:
                load: Callable[[str], Any] = self.load.load()
                with entered(device, resident=False):
                    value = _loaded[key] = load(device)
        note(current_worker(), setup=perf_counter() - started)
        return value

    def release(self, devices: tuple[str, ...]) -> None:
        release(self._token or self, devices)


def release(token: Hashable, devices: tuple[str, ...], dask_worker: Worker | None = None) -> None:
    """Drop what `token` loaded in this process. Tasks that are using it keep it until they end."""
    held = [device for device in devices if _loaded.pop((token, device), _loaded) is not _loaded]
    if held:
        gc.collect()
    if "cuda" in held:
        free_device_memory()
    if dask_worker is not None:
        send(dask_worker, "released", token=token, devices=devices)
