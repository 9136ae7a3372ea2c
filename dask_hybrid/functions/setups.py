"""What ``setup=`` has loaded in this process."""

from __future__ import annotations

import asyncio
import dis
import gc
import hashlib
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from time import monotonic, perf_counter
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from dask_hybrid.core.hashing.code import analyse, closed_over
from dask_hybrid.devices import libraries
from dask_hybrid.devices.current import entered, note, running, send
from dask_hybrid.functions.bodies import Sealed
from dask_hybrid.functions.observing import loading

if TYPE_CHECKING:
    from distributed import Client, Worker

IDLE = 60.0  # seconds without a call, after which a copy makes way for another version's
_RUN = uuid.uuid4().hex[:12]  # a script that is run again may find other files than this one did
_NOTHING: Any = object()


class _Version(NamedTuple):
    """A setup as it was once it had loaded, by which its own process tells an edit."""

    token: str | None
    variables: list[Any]


class _Shelf:
    """What one setup loaded, by device."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.locks = {"cpu": threading.Lock(), "cuda": threading.Lock()}
        self.used = monotonic()
        self.version: _Version | None = None
        self._forgetting = threading.RLock()

    def forget(self, version: _Version) -> None:
        """Many threads notice one edit, and the last must not drop what the first has loaded."""
        with self._forgetting:
            if self.version is version:
                _empty([self], ("cpu", "cuda"))


# By token. They live here because a script's own globals are rebuilt with every task.
_shelves: dict[str, _Shelf] = {}
_loaded_at_home: WeakSet[Setup] = WeakSet()  # those that this process defined or imported


class Setup:
    """A function that loads something once in each process, for each device."""

    def __init__(self, load: Sealed, token: str | None = None) -> None:
        self.load = load
        self._token = token  # fixed once it has travelled
        self._own = None if token else _Shelf()  # until then, what it loads goes when it goes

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
        if (was := shelf.version) and not all(map(_is_same, was.variables, self._variables())):
            shelf.forget(was)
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
                shelf.values[device], shelf.version = value, self._version() if self._own else None
        note(setup=perf_counter() - started)
        return value

    def renewed_token(self) -> str | None:
        """Its token, or None if it cannot be pickled. What an older version loaded here is dropped.

        A cluster sees any edit by the token. Here that is too slow to take at each call.
        """
        was, token = self._own and self._own.version, self._token_if_picklable()
        if was and was.token and was.token != token:
            self.shelf.forget(was)
        return token

    def _version(self) -> _Version:
        """Take it after loading, which may change the setup's own variables."""
        self._token_if_picklable()  # the first pickling of a class changes the class
        return _Version(self._token_if_picklable(), self._variables())

    def _token_if_picklable(self) -> str | None:
        with suppress(Exception):
            return self.token
        return None

    def _variables(self) -> list[Any]:
        """What the names in its own code stand for now."""
        if not isinstance(load := self.load.source, FunctionType):
            return []
        enclosing = closed_over(load)
        return [enclosing.get(name, load.__globals__.get(name)) for name in self._names]

    @cached_property
    def _names(self) -> list[str]:
        """The variables that it reads. One that it assigns, such as a counter, is no setting."""
        code = self.load.load().__code__
        read = {*code.co_freevars, *(dotted[0] for dotted in analyse(code).globals)}
        stores = ("STORE_GLOBAL", "STORE_DEREF")
        return list(read - {op.argval for op in dis.get_instructions(code) if op.opname in stores})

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


def _is_same(old: Any, new: Any) -> bool:
    """A loop may make an equal path or number in each round."""
    is_plain = type(old) is type(new) and isinstance(old, str | int | float | PurePath)
    return old is new or (is_plain and old == new)


def _family_of(token: str) -> str:
    return token.partition("@")[0]


def _versions(family: str) -> dict[str, _Shelf]:
    return {token: shelf for token, shelf in list(_shelves.items()) if _family_of(token) == family}


def _empty(shelves: Iterable[_Shelf], devices: tuple[str, ...]) -> None:
    held = []
    for shelf in shelves:
        held += [each for each in devices if shelf.values.pop(each, _NOTHING) is not _NOTHING]
        if not shelf.values:
            shelf.version = None  # its variables may hold the model too
    if held:
        gc.collect()  # models are full of cycles
    if "cuda" in held:
        libraries.free_cached_blocks()
