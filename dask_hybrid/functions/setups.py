"""What ``setup=`` has loaded in this process."""

from __future__ import annotations

import asyncio
import gc
import hashlib
import threading
import uuid
from collections.abc import Iterable
from functools import cached_property
from time import perf_counter
from types import FunctionType
from typing import TYPE_CHECKING, Any

from dask_hybrid.devices.calls import entered
from dask_hybrid.devices.current import current_worker
from dask_hybrid.devices.libraries import free_cached_blocks
from dask_hybrid.devices.metadata import note, send
from dask_hybrid.functions.bodies import Sealed
from dask_hybrid.functions.observing import loading

if TYPE_CHECKING:
    from distributed import Client, Worker

_NOTHING: Any = object()


class _Shelf:
    """What one setup loaded, by device."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.locks = {"cpu": threading.Lock(), "cuda": threading.Lock()}


# By token. They live here because a script's own globals are rebuilt with every task.
_shelves: dict[str, _Shelf] = {}


class Setup:
    """A function that loads something once in each process, for each device."""

    def __init__(self, load: Sealed, token: str | None = None) -> None:
        self.load = load
        self._token = token  # fixed once it has travelled
        self._own = None if token else _Shelf()  # until then, what it loads goes when it goes

    @property
    def token(self) -> str:
        """Its name on the cluster, which changes with its code and the globals that it reads."""
        if self._token is not None:
            return self._token
        return f"{self.family}@{self._digest() if self._first_digest else ''}"

    @cached_property
    def family(self) -> str:
        """What its tokens share with those of the definitions that it replaced in a notebook."""
        if self._token is not None:
            return self._token.rpartition("@")[0]
        source = self.load.source
        if isinstance(source, FunctionType) and "<" not in source.__qualname__:
            return f"{source.__module__}.{source.__qualname__}" + (
                "" if self._first_digest else uuid.uuid4().hex
            )
        return self._first_digest or uuid.uuid4().hex

    @cached_property
    def _first_digest(self) -> str | None:
        """None if it pickles differently every time, which would have it load every time."""
        self._digest()  # the first pickling of a class changes the class
        return digest if (digest := self._digest()) == self._digest() else None

    def _digest(self) -> str:
        pickled = self.load.portable()
        assert isinstance(pickled, bytes)
        return hashlib.blake2b(pickled, digest_size=12).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        # A setup that mentions its own hybrid function cannot hold its own digest.
        return Setup, (self.load, None if self.load.is_being_sealed else self.token)

    @property
    def shelf(self) -> _Shelf:
        return self._own or _shelves.get(self.token) or _shelves.setdefault(self.token, _Shelf())

    def value(self, device: str) -> Any:
        """What it loaded for `device`. A failure is not kept, so the next caller tries again."""
        shelf = self.shelf
        if (value := shelf.values.get(device, _NOTHING)) is not _NOTHING:
            return value
        load, started = self.load.load(), perf_counter()
        with shelf.locks[device]:
            if (value := shelf.values.get(device, _NOTHING)) is _NOTHING:
                with entered(device), loading(shelf):
                    value = load(device)
                shelf.values[device] = value
        note(current_worker(), setup=perf_counter() - started)
        return value

    def release(self, devices: tuple[str, ...]) -> None:
        """Drop what it loaded in this process. Calls that are using it keep it until they end."""
        _empty([self.shelf], devices)


def release_versions(family: str, devices: tuple[str, ...]) -> list[str]:
    """Drop what any setup of `family` that came to this process has loaded; their tokens."""
    tokens = [token for token in list(_shelves) if token.rpartition("@")[0] == family]
    _empty((_shelves[token] for token in tokens), devices)
    return tokens


async def release_on_workers(client: Client, family: str, devices: tuple[str, ...]) -> None:
    await client.run(_release_on_worker, family, devices)


async def _release_on_worker(family: str, devices: tuple[str, ...], dask_worker: Worker) -> None:
    for token in await asyncio.to_thread(release_versions, family, devices):
        send(dask_worker, "released", token=token, devices=devices)


def _empty(shelves: Iterable[_Shelf], devices: tuple[str, ...]) -> None:
    held = [d for s in shelves for d in devices if s.values.pop(d, _NOTHING) is not _NOTHING]
    if held:
        gc.collect()  # models are full of cycles
    if "cuda" in held:
        free_cached_blocks()
