"""Seeing what Python reads, and telling the recording that the reading thread belongs to.

An audit hook sees files, folders, databases, programs and HTTP requests. The rest raises no audit
event, so it is replaced by spies, for as long as any recording in the process is open: ``os.stat``
and its like, the environment, imports, fsspec's methods, the known native readers, and the global
generators. Threads and thread pools pass on the recording of whoever gives them work.
"""

from __future__ import annotations

import asyncio
import importlib
import inspect
import os
import pkgutil
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial, wraps
from types import MethodType, ModuleType
from typing import Any

import fsspec
import numpy as np
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.utils import stringify_path

from dask_hybrid.core.hashing.errors import redact
from dask_hybrid.functions.observing import observer
from dask_hybrid.optimizer.resultcache import filesystems, input_versions
from dask_hybrid.optimizer.resultcache.input_versions import (
    LISTING,
    PATH,
    TREE,
    InputSource,
    NoVersionError,
)
from dask_hybrid.optimizer.resultcache.invalidation import Record
from dask_hybrid.optimizer.resultcache.recording import native, randomness
from dask_hybrid.optimizer.resultcache.recording.reads import bytes_to_read
from dask_hybrid.optimizer.resultcache.recording.recorder import HiddenReader, Recorder

#: Takes the recording, the records of the loaders that are running, and the event's arguments.
Handler = Callable[..., None]
Shared = Sequence[Record]

_FSSPEC_METHODS = {
    **dict.fromkeys(("open", "open_async", "cat", "cat_file", "cat_ranges", "get"), PATH),
    **dict.fromkeys(("get_file", "info", "exists", "isfile", "isdir", "size", "ukey"), PATH),
    **dict.fromkeys(("checksum", "modified"), PATH),
    **dict.fromkeys(("find", "glob", "du"), TREE),
    "ls": LISTING,
}
_FSSPEC_METHODS |= {f"_{name}": kind for name, kind in _FSSPEC_METHODS.items()}
_ABSENT: Any = object()

_lock = threading.RLock()
_open: list[Recorder] = []
#: By the id of an object and the name of its attribute: the object, the original and the spy.
_replaced: dict[tuple[int, str], tuple[Any, Any, Any]] = {}


@contextmanager
def installed(recording: Recorder) -> Iterator[None]:
    """Send `recording` the events of this thread, and of the threads that it gives work to."""
    with _lock:
        if not _open:
            _add_audit_hook()
            _install_spies()
        _open.append(recording)
        _spy_on_readers()
    token = observer.set(recording)
    try:
        yield
    finally:
        observer.reset(token)
        with _lock:
            _open.remove(recording)
            while _replaced and not _open:
                (_, name), (owner, original, spy) = _replaced.popitem()
                if vars(owner).get(name) is spy:
                    delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def hidden_readers(functions: Iterable[Any]) -> dict[int, HiddenReader]:
    """By id, those of `functions` that are readers, and were taken before a spy could stand in."""
    readers = [*native.imported_readers(), *((os, name, f"os.{name}") for name in _OS_SPIES)]
    spies = ((_replaced.get((id(owner), name)), title) for owner, name, title in readers)
    known = {id(each[1]): HiddenReader(title, each[2]._tell) for each, title in spies if each}
    found = {}
    for each in functions:
        if id(each) in known:
            found[id(each)] = known[id(each)]
        elif _is_filesystem_reader(each):
            tell = partial(_tell_fsspec, each.__self__, each.__name__)
            title = f"{type(each.__self__).__name__}.{each.__name__.lstrip('_')}"
            found[id(each)] = HiddenReader(title, tell)
    return found


class Spy:
    """A function that tells the recording of each call, and in all else passes for the original."""

    def __init__(self, original: Any, tell: Callable[..., None], home: tuple[Any, str]) -> None:
        self.__wrapped__, self._tell, self._home = original, tell, home

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if observer.get() is not None:
            self._tell(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and inspect.isfunction(self.__wrapped__)
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    # shutil looks for `os.stat` in sets such as `os.supports_follow_symlinks`.
    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == getattr(other, "__wrapped__", other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __mro_entries__(self, bases: Any) -> tuple[Any, ...]:
        return (self.__wrapped__,)

    def __reduce__(self) -> tuple[Any, ...]:
        owner, name = self._home
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{name}",)
        return getattr, (owner, name)


def _replace(owner: Any, name: str, make: Callable[[Any, str], Any]) -> None:
    if (id(owner), name) not in _replaced:
        spy = make(owner, name)
        _replaced[id(owner), name] = owner, vars(owner).get(name, _ABSENT), spy
        setattr(owner, name, spy)


def _spy(handler: Handler, owner: Any, name: str) -> Spy:
    return Spy(getattr(owner, name), partial(_send, handler), (owner, name))


def _send(handler: Handler, /, *args: Any, **kwargs: Any) -> None:
    current = observer.get()
    if not isinstance(current, Recorder) or threading.current_thread().name == "fsspecIO":
        return
    # A thread that outlived the recording that started it may now be working for any other.
    for recording in [current] if current.is_open else list(_open):
        recording.safely(_handle, recording, handler, args, kwargs)


def _handle(recording: Recorder, handler: Handler, args: Any, kwargs: Any) -> None:
    shared = recording.loaders_running()
    if shared is not None:
        handler(recording, shared, *args, **kwargs)
    elif handler is _on_open and (path := _as_path(args[0])):
        recording.log.explained_bytes += bytes_to_read(path) // 2
        if args[2] & (os.O_WRONLY | os.O_RDWR):
            recording.log.wrote(path, anew=False)


def _as_path(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else None


# The audit hook


@cache
def _add_audit_hook() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in _AUDITED and observer.get() is not None:
            _send(_AUDITED[event], *args)

    sys.addaudithook(hook)


def _on_open(recording: Recorder, shared: Shared, file: Any, mode: Any, flags: int) -> None:
    if (path := _as_path(file)) is None:
        return
    anew = bool(flags & (os.O_TRUNC | os.O_EXCL))
    if anew or flags & os.O_WRONLY:
        recording.log.wrote(path, anew=anew)
        if flags & os.O_RDWR:
            recording.log.explained_bytes = float("inf")  # It may read back all that it writes.
    else:
        recording.log.opened(path, shared)


def _on_listing(recording: Recorder, shared: Shared, folder: Any) -> None:
    path = _path_of_descriptor(folder) if isinstance(folder, int) else _as_path(folder)
    recording.log.listed(path or ".", shared)


def _on_link(recording: Recorder, shared: Shared, target: Any, link: Any, *_: Any) -> None:
    """What is read through a link that the step made would pass for the step's own file."""
    path = os.path.join(os.path.dirname(os.fsdecode(link)), os.fsdecode(target))
    if os.path.isdir(path):
        recording.read(None, [os.path.realpath(path)], TREE, shared)
    else:
        recording.log.opened(os.path.realpath(path), shared)


def _on_hard_link(recording: Recorder, shared: Shared, target: Any, *_: Any) -> None:
    recording.log.opened(os.fsdecode(target), shared)


def _on_chdir(recording: Recorder, *_: Any) -> None:
    raise NoVersionError("a step changes the working directory; join the folder to its paths")


def _on_mkdir(recording: Recorder, shared: Shared, folder: Any, *_: Any) -> None:
    if (path := _as_path(folder)) and not os.path.exists(path):
        recording.log.wrote(path, anew=True)


def _on_database(recording: Recorder, shared: Shared, database: Any) -> None:
    path = (_as_path(database) or "").removeprefix("file:").partition("?")[0]
    if os.path.isfile(path):
        recording.log.opened(path, shared)
        # Changes wait in this log. A mere reader creates an empty one, and removes it again.
        recording.log.add(InputSource(input_versions.CONTENT, f"{path}-wal"), shared)


def _on_program(recording: Recorder, shared: Shared, *_: Any) -> None:
    recording.use_network()
    recording.note_unseen_read("starts another process, whose reads are not seen", shared)


def _on_connection(recording: Recorder, shared: Shared, socket: Any, address: Any) -> None:
    if isinstance(address, tuple):
        recording.use_network()
    else:  # a socket of this machine's, such as a driver's
        recording.log.explained_bytes = float("inf")


def _on_request(recording: Recorder, shared: Shared, connection: Any, data: Any) -> None:
    """A GET by urllib, requests or anything else that is built on ``http.client``."""
    host, port = connection._tunnel_host or connection.host, connection._tunnel_port
    # A link-local address is a cloud's service for credentials.
    if not isinstance(data, bytes) or not data.startswith(b"GET ") or host.startswith("169.254."):
        return
    url = data.split(b" ", 2)[1].decode()
    if url.startswith("/"):
        scheme = "https" if connection.default_port == 443 else "http"
        port = port or connection.port
        server = f"[{host}]" if ":" in host else host
        url = f"{scheme}://{server}{'' if port == connection.default_port else f':{port}'}{url}"
    try:
        recording.log.remote(fsspec.filesystem("http"), [url], PATH, shared, retries=0)
    except NoVersionError:
        what = "fetches a URL whose version cannot be looked up"
        recording.note_unseen_read(what, shared, example=redact(url))


_AUDITED: dict[str, Handler] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "os.mkdir": _on_mkdir,
    "os.symlink": _on_link,
    "os.link": _on_hard_link,
    "os.chdir": _on_chdir,
    "sqlite3.connect": _on_database,
    "http.client.send": _on_request,
    "socket.connect": _on_connection,
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"), _on_program),
}


# The spies


def _install_spies() -> None:
    for name, handler in _OS_SPIES.items():
        _replace(os, name, partial(_spy, handler))
    _replace(os, "open", partial(_spy, _on_relative_open))
    _replace(importlib._bootstrap, "_find_and_load", _importing)  # type: ignore[attr-defined]
    _replace(type(os.environ), "__getitem__", partial(_spy, _on_variable))
    _replace(
        type(os.environ),
        "__iter__",
        partial(_spy, partial(_on_global, input_versions.VARIABLE_NAMES)),
    )

    _replace(threading.Thread, "start", _passing_start)
    _replace(ThreadPoolExecutor, "submit", _passing_submit)

    _replace(AbstractFileSystem, "__getattribute__", _intercepting_lookup)
    _replace(CachingFileSystem, "__getattribute__", _intercepting_lookup)
    # What a filesystem reads to configure itself, such as credentials, is no input.
    _replace(type(AbstractFileSystem), "__call__", lambda *at: _unrecorded(getattr(*at)))

    # Every other function of the module draws through these two methods of its generator.
    for owner in (random, random._inst):  # type: ignore[attr-defined]
        for name in ("random", "getrandbits"):
            _replace(owner, name, partial(_draw_spy, _on_python_draw))
    _replace(np.random, "default_rng", partial(_draw_spy, _on_new_generator))
    _replace(np.random.bit_generator, "randbits", partial(_draw_spy, _on_entropy))
    randomness.report_numpy_draws(partial(_draw, "NumPy's global generator"))


def _spy_on_readers() -> None:
    with _lock:
        for owner, name, title in native.imported_readers() if _open else ():
            _replace(owner, name, partial(_spy, partial(_on_native_reader, title)))


def _importing(owner: Any, name: str) -> Callable[..., Any]:
    """What an import reads is no input, and it may bring readers that the step goes on to call."""
    original = getattr(owner, name)

    def find_and_load(*args: Any) -> Any:
        if not isinstance(recording := observer.get(), Recorder):
            return original(*args)
        module = recording.unrecorded(original, *args)
        _spy_on_readers()
        return module

    return find_and_load


def _path_of_descriptor(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _on_status(
    kind: str, recording: Recorder, shared: Shared, path: Any, *_: Any, **options: Any
) -> None:
    if name := _as_path(path):
        if (folder := options.get("dir_fd")) is not None:
            name = os.path.join(_path_of_descriptor(folder), name)
        recording.log.examined(name, shared, kind)


def _on_relative_open(
    recording: Recorder, shared: Shared, path: Any, flags: int, *_: Any, **options: Any
) -> None:
    """The audit event does not say which folder the path is relative to."""
    if (folder := options.get("dir_fd")) is not None:
        path = os.path.join(_path_of_descriptor(folder), os.fsdecode(path))
        _on_open(recording, shared, path, None, flags)


def _on_global(kind: str, recording: Recorder, shared: Shared, *_: Any) -> None:
    recording.log.add(InputSource(kind, ""), shared)


_OS_SPIES: dict[str, Handler] = {
    **dict.fromkeys(("stat", "lstat", "access"), partial(_on_status, PATH)),
    "readlink": partial(_on_status, input_versions.LINK),
    "getcwd": partial(_on_global, input_versions.WORKING_DIRECTORY),
}


def _on_variable(recording: Recorder, shared: Shared, environment: Any, name: Any) -> None:
    if isinstance(name, str | bytes):
        recording.log.add(InputSource(input_versions.VARIABLE, os.fsdecode(name)), shared)


def _on_native_reader(
    title: str, recording: Recorder, shared: Shared, /, *args: Any, **options: Any
) -> None:
    filesystem = options.get("filesystem")
    kind = getattr(filesystem, "type_name", "local")
    if kind not in ("local", "subtree") and not kind.startswith("py::"):
        recording.note_unseen_read(f"reads through pyarrow's {type(filesystem).__name__}", shared)
        return
    values = [*args, *options.values()]
    writes = any(isinstance(each, str) and each in ("w", "w-", "w+", "x") for each in values)
    for value in values:
        paths = value if isinstance(value, list | tuple) else [value]
        if found := [os.fspath(each) for each in paths if isinstance(each, str | os.PathLike)]:
            for path in found:
                if writes:
                    recording.log.wrote(path, anew=True)
                else:
                    recording.read_natively(title, path, shared)
            return
        if hasattr(value, "read") and not any(value is each for each in args[:1]):
            return  # a file that Python opened


def _draw_spy(tell: Callable[..., None], owner: Any, name: str) -> Spy:
    return Spy(getattr(owner, name), tell, (owner, name))


def _draw(generator: str) -> None:
    current = observer.get()
    if isinstance(current, Recorder) and threading.current_thread().name != "fsspecIO":
        current.note_draw(generator)


def _on_python_draw(*_: Any) -> None:
    _draw("Python's global generator")


def _on_new_generator(seed: Any = None) -> None:
    if seed is None:
        _draw("a generator that has no seed")


def _on_entropy(*_: Any) -> None:
    """``RandomState(0)`` asks for entropy too, so only `default_rng` by another name counts."""
    current, function = observer.get(), inspect.unwrap(np.random.default_rng)
    if isinstance(current, Recorder) and any(f is function for f in current.mentions.callables):
        _on_new_generator()


def _in_recording(
    recording: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = observer.set(recording)
    try:
        return function(*args, **kwargs)
    finally:
        observer.reset(token)


def _unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _in_recording(None, function, *args, **kwargs)


def _passing_start(owner: Any, name: str) -> Callable[..., Any]:
    original = getattr(owner, name)

    def start(thread: Any) -> None:
        if (recording := observer.get()) is not None:
            thread.run = partial(_in_recording, recording, thread.run)
        original(thread)

    return start


def _passing_submit(owner: Any, name: str) -> Callable[..., Any]:
    original = getattr(owner, name)

    def submit(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A thread that this starts will go on to do the work of others.
        work = partial(_in_recording, observer.get(), function)
        return _in_recording(None, original, pool, work, *args, **kwargs)

    return submit


# fsspec. Each filesystem overrides other methods, and an asynchronous one sets its own on each
# instance, so the only place to meet them all is where they are looked up.


def _intercepting_lookup(owner: Any, name: str) -> Callable[..., Any]:
    original = getattr(owner, name)

    def look_up(filesystem: Any, name: str) -> Any:
        method = original(filesystem, name)
        if name not in _FSSPEC_METHODS or observer.get() is None or _is_local(type(filesystem)):
            return method
        return _intercepted(filesystem, name, method)

    return look_up


def _is_local(cls: type) -> bool:
    """Python's own events show what such a filesystem reads."""
    return cls.__name__ == "LocalFileSystem"


def _intercepted(filesystem: Any, name: str, method: Any) -> Any:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        _tell_fsspec(filesystem, name, *args, **kwargs)
        return _in_recording(None, method, *args, **kwargs)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        await asyncio.to_thread(partial(_tell_fsspec, filesystem, name, *args, **kwargs))
        token = observer.set(None)
        try:
            return await method(*args, **kwargs)
        finally:
            observer.reset(token)

    return wraps(method)(asynchronous if inspect.iscoroutinefunction(method) else blocking)


def _tell_fsspec(filesystem: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
    _send(_on_fsspec, filesystem, name, args, kwargs)


def _on_fsspec(
    recording: Recorder, shared: Shared, filesystem: Any, name: str, args: Any, kwargs: Any
) -> None:
    named = (kwargs[each] for each in ("path", "rpath", "url", "paths") if each in kwargs)
    given = args[0] if args else next(named)
    paths = [stringify_path(each) for each in (given if isinstance(given, list) else [given])]
    method, kind = name.lstrip("_"), _FSSPEC_METHODS[name]
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if not paths or (method.startswith("open") and "r" not in mode):
        return
    if method in ("cat", "get") and (kwargs.get("recursive") or any("*" in p for p in paths)):
        kind = TREE
    places = [filesystems.underlying(filesystem, path) for path in paths]
    kind = PATH if isinstance(filesystem, AbstractArchiveFileSystem) else kind
    recording.read(places[0][0], [path for _, path in places], kind, shared)


def _is_filesystem_reader(function: Any) -> bool:
    filesystem = getattr(function, "__self__", None)
    if not isinstance(filesystem, AbstractFileSystem) or _is_local(type(filesystem)):
        return False
    # `open` goes on to look up `_open`.
    return function.__name__ in _FSSPEC_METHODS and function.__name__ != "open"


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
