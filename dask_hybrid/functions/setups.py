"""What ``setup=`` has loaded in this process."""

from __future__ import annotations

import asyncio
import gc
import hashlib
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from operator import is_not
from time import monotonic, perf_counter
from types import FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from dask_hybrid.core.hashing.code import closed_over
from dask_hybrid.devices import libraries
from dask_hybrid.devices.current import entered, note, running, send
from dask_hybrid.functions.bodies import Sealed
from dask_hybrid.functions.observing import loading

if TYPE_CHECKING:
    from distributed import Client, Worker

IDLE = 60.0  # seconds without a call, after which a copy makes way for another version's
_RUN = uuid.uuid4().hex[:12]  # a script that is run again may find other files than this one did
_NOTHING: Any = object()


class _Shelf:
    """What one setup loaded, by device."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.locks = {"cpu": threading.Lock(), "cuda": threading.Lock()}
        self.used = monotonic()


# By token. They live here because a script's own globals are rebuilt with every task.
_shelves: dict[str, _Shelf] = {}
_loaded_at_home: WeakSet[Setup] = WeakSet()  # those that this process defined or imported


class Setup:
    """A function that loads something once in each process, for each device."""

    def __init__(self, load: Sealed, token: str | None = None) -> None:
        self.load = load
        self._token = token  # fixed once it has travelled
        self._own = None if token else _Shelf()  # until then, what it loads goes when it goes
        self._loaded_as: tuple[str | None, list[Any]] = None, []  # its token and `_variables`

    @property
    def token(self) -> str:
        """Its name on the cluster, which changes with its code, its globals and each run."""
        if self._token is not None:
            return self._token
        return f"{self.family}@{self._digest() if self._first_digest else ''}+{_RUN}"

    @cached_property
    def family(self) -> str:
        """What its tokens share with those of the definitions that it replaced in a notebook."""
        if self._token is not None:
            return _family_of(self._token)
        source, digest = self.load.source, None
        with suppress(Exception):  # one that cannot be pickled still serves this process
            digest = self._first_digest
        if isinstance(source, FunctionType) and "<" not in source.__qualname__:
            return f"{source.__module__}.{source.__qualname__}{'' if digest else uuid.uuid4().hex}"
        return digest or uuid.uuid4().hex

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
        shelf.used = monotonic()
        if self._own and any(map(is_not, self._loaded_as[1], self._variables())):
            self.release(("cpu", "cuda"))
        if (value := shelf.values.get(device, _NOTHING)) is not _NOTHING:
            return value
        load = partial(self._load, self.load.load(), shelf, device)
        return running.task.on_thread(load) if running.task else load()

    def _load(self, load: Any, shelf: _Shelf, device: str) -> Any:
        started = perf_counter()
        with shelf.locks[device]:
            if (value := shelf.values.get(device, _NOTHING)) is _NOTHING:
                if self._own:
                    _loaded_at_home.add(self)
                else:
                    versions = _versions(self.family).values()
                    _empty((each for each in versions if shelf.used - each.used > IDLE), (device,))
                with entered(device), loading(shelf):
                    value = load(device)
                # Bodies may run on other streams than it did.
                for library in libraries.active() if device == "cuda" else ():
                    with suppress(RuntimeError):  # one that cannot use this GPU
                        library.synchronize()
                if self._own:  # Only now, as it may have changed its own variables.
                    self._loaded_as = self._token_if_picklable(), self._variables()
                shelf.values[device] = value
        note(setup=perf_counter() - started)
        return value

    def forget_if_edited(self) -> None:
        """A cluster sees any edit by the token. Here that is too slow to take at each call."""
        if self._loaded_as[0] and self._loaded_as[0] != self._token_if_picklable():
            self.release(("cpu", "cuda"))

    def _token_if_picklable(self) -> str | None:
        with suppress(Exception):
            return self.token
        return None

    def _variables(self) -> list[Any]:
        """What the names in its own code stand for now."""
        if not isinstance(load := self.load.source, FunctionType):
            return []
        return [*map(load.__globals__.get, load.__code__.co_names), *closed_over(load).values()]

    def release(self, devices: tuple[str, ...]) -> None:
        """Drop what it loaded in this process. Calls that are using it keep it until they end."""
        _empty([self.shelf], devices)


def release(name: str, devices: tuple[str, ...]) -> list[str]:
    """Drop what the setup with this token, or any of this family, has loaded here; their tokens.

    One that a worker has imported for itself knows nothing of runs, and goes with its family.
    """
    family = _family_of(name)
    shelves = {token: s for token, s in _versions(family).items() if name in (token, family)}
    at_home = [setup.shelf for setup in list(_loaded_at_home) if setup.family == family]
    _empty([*shelves.values(), *at_home], devices)
    return list(shelves) if name == family else [name]


async def release_on_workers(client: Client, family: str, devices: tuple[str, ...]) -> None:
    await client.run(release_on_worker, [family], devices)


async def release_on_worker(
    names: Iterable[str], devices: tuple[str, ...], dask_worker: Worker
) -> None:
    """`release` each, and tell the scheduler."""
    for name in names:
        for token in await asyncio.to_thread(release, name, devices):
            send(dask_worker, "released", token=token, devices=devices)


def _family_of(token: str) -> str:
    return token.partition("@")[0]


def _versions(family: str) -> dict[str, _Shelf]:
    return {token: shelf for token, shelf in list(_shelves.items()) if _family_of(token) == family}


def _empty(shelves: Iterable[_Shelf], devices: tuple[str, ...]) -> None:
    held = [d for s in shelves for d in devices if s.values.pop(d, _NOTHING) is not _NOTHING]
    if held:
        gc.collect()  # models are full of cycles
    if "cuda" in held:
        libraries.free_cached_blocks()
