"""Passing what Python and fsspec report to the recording that the thread belongs to.

An audit hook sees files, folders, databases, pickles, sockets and processes. fsspec has no such
events, so while any recording is open, a filesystem's methods are intercepted where they are looked
up, and so is the source from which NumPy seeds a generator. Any thread but the recording's own gets
the very same methods as before, and no request is sent on its account.
"""

from __future__ import annotations

import asyncio
import glob
import inspect
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, wraps
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import stringify_path

from dask_hybrid.core.hashing import distributions
from dask_hybrid.core.hashing.hasher import Mentions
from dask_hybrid.functions.observing import in_other_threads, observer
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.input_versions import (
    CODE,
    CONTENT,
    LISTING,
    MATCHES,
    PATH,
    TREE,
    TREES,
    InputSource,
)
from dask_hybrid.optimizer.resultcache.recorder import LEAVES_FILE, Recorder, Shared, observed_by

#: Takes the recording, the records of the loaders that are running, and the event's arguments.
Handler = Callable[..., None]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_WRITE = "write"
_STATUS = ("info", "exists", "isfile", "isdir", "size", "ukey", "checksum", "modified")
_EXPANDING = ("cat", "get", "expand_path", "local_path")  # These take a glob too.
# Other methods call these, unless they run on fsspec's event loop.
_FSSPEC_METHODS = {
    **dict.fromkeys(("open", "open_async", "open_many", "cat_file", "cat_ranges"), PATH),
    **dict.fromkeys(("get_file", "sizes", "lexists", "created", *_STATUS, *_EXPANDING), PATH),
    **dict.fromkeys(("find", "walk", "du"), TREES),
    **dict.fromkeys(("pipe", "pipe_file", "put", "put_file", "touch"), _WRITE),
    **dict.fromkeys(("copy", "cp_file", "mv", "rm", "rm_file"), _WRITE),
    "glob": TREE,
    "ls": LISTING,
}
_FSSPEC_METHODS |= {f"_{name}": kind for name, kind in _FSSPEC_METHODS.items()}
_GLOB = re.compile(r"[*[]|^(?!https?://).*\?")  # On the web, ``?`` starts a query.

# These threads and pools get their work with its context or already recorded, or run other tasks.
_THREADS_OF_OTHERS = ("zarr", "Dask-", "versions", "ssdcache")
_RUNNERS_OF_OTHERS = ("dask.local", "dask_hybrid.stream", "distributed", "socketserver")

_lock = threading.RLock()
_open: set[Recorder] = set()
_CACHING_LOOKUP = CachingFileSystem.__getattribute__
_SEEDS: Any = np.random.bit_generator
_ENTROPY = _SEEDS.randbits


@contextmanager
def recorded(
    mentions: Mentions, *, root: FrameType, declared: Sequence[str] | None = None, step: Any = None
) -> Iterator[Recorder]:
    """Record what the body reads. The recording's ``record`` is complete once that has ended.

    Parameters
    ----------
    mentions
        Those of the code that the body runs, and of its data.
    root
        The frame that runs the body. Those that called it, such as an import's, play no part.
    declared
        The ``inputs=`` that cover all the code, if any. The caller records their versions.
    step
        The step that messages blame, if all the code is one step's.
    """
    recording = Recorder(mentions, root, declared, step)
    recording.safely(recording.start)
    try:
        with observed_by(recording):
            _set_open(add=[recording])
            yield recording
    finally:
        _set_open(remove=[recording])
        recording.safely(recording.finish)
        recording.loaders.release()


def _set_open(*, add: Sequence[Recorder] = (), remove: Sequence[Recorder] = ()) -> None:
    """The hooks are in place only while a recording is open, but for one that cannot be removed."""
    with _lock:
        was_open = bool(_open)
        _open.update(add)
        _open.difference_update(remove)
        if _open and not was_open:
            _add_audit_hook()
            AbstractFileSystem.__getattribute__ = _intercepting(object.__getattribute__)
            CachingFileSystem.__getattribute__ = _intercepting(_CACHING_LOOKUP)
            _SEEDS.randbits = _entropy
        elif was_open and not _open:
            del AbstractFileSystem.__getattribute__
            CachingFileSystem.__getattribute__ = _CACHING_LOOKUP
            _SEEDS.randbits = _ENTROPY


def _send(handler: Handler, /, *args: Any, is_read: bool = True) -> None:
    def handle(recording: Recorder) -> None:
        if (shared := recording.loaders_running()) is not None:
            handler(recording, shared, *args)

    for recording in _listeners(is_read=is_read):
        recording.safely(handle, recording)


def _listeners(*, is_read: bool) -> list[Recorder]:
    """The recordings that this thread may be working for."""
    current: Any = observer.get()
    if current is None and observer in copy_context():
        return []  # This is a recording's own work.
    # `current_thread` would leave an entry behind for a thread that Python did not start.
    ident = threading.get_ident()
    thread = next((each for each in threading.enumerate() if each.ident == ident), None)
    name = thread.name if thread else ""
    if name == "fsspecIO":
        return []  # What it does has been recorded already.
    if current is not None:
        return [current] if current.is_open else []
    # Nothing reports who starts a thread, or gives it work.
    found = [each for each in list(_open) if each.may_use(thread, is_read=is_read)]
    if not found or name.startswith(_THREADS_OF_OTHERS):
        return []
    return [] if any(module.startswith(_RUNNERS_OF_OTHERS) for module in _callers()) else found


def _as_path(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else None


def _callers() -> Iterator[str]:
    """The modules on this thread's stack."""
    return (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))


# The audit hook


@cache
def _add_audit_hook() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _open and event in _AUDITED:
            is_read = event in _LISTINGS or (event == "open" and not args[2] & _WRITING)
            _send(_AUDITED[event], *args, is_read=is_read)

    sys.addaudithook(hook)


def _on_open(recording: Recorder, shared: Shared, file: Any, mode: Any, flags: int) -> None:
    if (path := _as_path(file)) is None:
        # Spawning raises no event of its own, but multiprocessing and loky open the child's pipe.
        if any(".popen_" in module for module in _callers()):
            _on_process(recording, shared)
    elif os.path.isdir(path):
        # The events of what is opened inside it will not say where. A temporary file says no more.
        if not flags & os.O_RDWR:
            recording.read(path, LISTING, shared)
    else:
        anew = bool(flags & (os.O_TRUNC | os.O_EXCL))
        if flags & _WRITING:
            recording.wrote(path, anew=anew)
        if not (anew or flags & os.O_WRONLY):
            recording.read(path, PATH, shared)


def _on_listing(recording: Recorder, shared: Shared, folder: Any) -> None:
    path = os.readlink(f"/proc/self/fd/{folder}") if isinstance(folder, int) else _as_path(folder)
    recording.read(path or ".", LISTING, shared)


def _on_glob(recording: Recorder, shared: Shared, pattern: Any, _: Any, root: Any, __: Any) -> None:
    """The listings alone would miss a part without wildcards, which is only looked for."""
    whole = os.path.join(glob.escape(_as_path(root) or ""), os.fsdecode(str(pattern)))
    stem = whole
    while glob.has_magic(os.path.basename(stem)):
        stem = os.path.dirname(stem)
    if stem:
        recording.read(stem, TREE if stem == whole else MATCHES, shared)


def _on_path_glob(recording: Recorder, shared: Shared, root: Any, pattern: Any) -> None:
    _on_glob(recording, shared, pattern, True, root, None)


def _on_path_rglob(recording: Recorder, shared: Shared, root: Any, _: Any) -> None:
    _on_path_glob(recording, shared, root, "*")  # It lists all the folders, if the first exists.


def _on_link(recording: Recorder, shared: Shared, target: Any, link: Any, *_: Any) -> None:
    """What is read through a link that the step made would pass for the step's own file."""
    path = os.path.join(os.path.dirname(os.fsdecode(link)), os.fsdecode(target))
    recording.read(os.path.realpath(path), TREE, shared)
    recording.wrote(os.fsdecode(link), anew=True)


def _on_move(recording: Recorder, shared: Shared, source: Any, target: Any, *_: Any) -> None:
    recording.read(os.fsdecode(source), PATH, shared)
    recording.wrote(os.fsdecode(target), anew=True)


def _on_mkdir(recording: Recorder, shared: Shared, folder: Any, *_: Any) -> None:
    if (path := _as_path(folder)) and not os.path.exists(path):
        recording.wrote(path, anew=True)


def _on_chdir(recording: Recorder, shared: Shared, *_: Any) -> None:
    recording.refuse("changes the working directory; join the folder to its paths", shared)


def _on_database(recording: Recorder, shared: Shared, database: Any) -> None:
    path = (_as_path(database) or "").removeprefix("file:").partition("?")[0]
    if os.path.isfile(path):
        recording.read(path, PATH, shared)
        # Changes wait in this log. A mere reader creates an empty one, and removes it again.
        recording.add(InputSource(CONTENT, f"{path}-wal"), shared)
    elif path not in ("", ":memory:"):
        recording.wrote(path, anew=True)


def _on_unpickling(recording: Recorder, shared: Shared, module: str, name: str) -> None:
    """A saved model runs the code that its class has now, which the step need not name."""
    code = module.partition(".")[0] if distributions.version(module) else f"{module}:{name}"
    recording.add(InputSource(CODE, code), shared)


def _on_process(recording: Recorder, shared: Shared, *_: Any) -> None:
    what = "starts another process, whose reads are not seen; run it outside, and read its output"
    recording.refuse(what, shared)


def _on_socket(recording: Recorder, shared: Shared, *_: Any) -> None:
    if "fsspec.spec" not in _callers():  # one of its files, whose version is recorded
        what = "uses a socket, whose answers cannot be checked; use fsspec, or pass them in"
        recording.refuse(what, shared)


_LISTINGS: dict[str, Handler] = {
    **dict.fromkeys(("os.listdir", "os.scandir"), _on_listing),
    "glob.glob/2": _on_glob,
    "pathlib.Path.glob": _on_path_glob,
    "pathlib.Path.rglob": _on_path_rglob,
}
_AUDITED: dict[str, Handler] = _LISTINGS | {
    "open": _on_open,
    "os.mkdir": _on_mkdir,
    "os.symlink": _on_link,
    **dict.fromkeys(("os.link", "os.rename"), _on_move),
    "os.chdir": _on_chdir,
    "sqlite3.connect": _on_database,
    "pickle.find_class": _on_unpickling,
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), _on_socket),
    **dict.fromkeys(("socket.bind", "socket.gethostbyname", "http.client.send"), _on_socket),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), _on_process),
    **dict.fromkeys(("os.fork", "os.forkpty", "_posixsubprocess.fork_exec"), _on_process),
}


# A step that is called in another thread


def _on_step(recording: Recorder, shared: Shared, step: Any, args: Any, kwargs: Any) -> None:
    recording.note_arguments(step, args, kwargs)


in_other_threads.append(lambda *call: _send(_on_step, *call) if _open else None)


# fsspec. Each filesystem overrides other methods, and an asynchronous one sets its own on each
# instance, so the only place to meet them all is where they are looked up.


def _intercepting(original: Callable[[Any, str], Any]) -> Any:
    def look_up(filesystem: Any, name: str) -> Any:
        method = original(filesystem, name)
        if not _is_unseen(filesystem, name, method):
            return method
        recording: Any = observer.get()
        if recording is None:
            _send(Recorder.read_unseen)
            return method
        # A filesystem that is being made keeps what it looks up, and compares it with the defaults.
        if not recording.is_open or (shared := recording.safely(recording.loaders_running)) is None:
            return method
        if _listeners(is_read=True):
            return _intercepted(filesystem, name, method)
        # A step's own coroutine is on fsspec's event loop, which must not wait for a version.
        caller = sys._getframe(1).f_locals.get("self")
        if not isinstance(caller, AbstractFileSystem | AbstractBufferedFile):
            recording.read_unseen(shared)
        return method

    return look_up


def _is_unseen(filesystem: Any, name: str, method: Any) -> bool:
    """Whether this attribute reaches files with no other event to show it."""
    if type(filesystem).__name__ == "LocalFileSystem":
        return name in _STATUS
    if name in _FSSPEC_METHODS:
        return getattr(method, "__func__", None) is not AbstractFileSystem.walk  # It calls `ls`.
    is_function = type(method) in (FunctionType, MethodType) and hasattr(method, "__wrapped__")
    return is_function and inspect.iscoroutinefunction(method.__wrapped__)


def _intercepted(filesystem: Any, name: str, method: Any) -> Any:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        _send(_on_fsspec, filesystem, name, args, kwargs)
        with observed_by(None):
            return method(*args, **kwargs)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        await asyncio.to_thread(_send, _on_fsspec, filesystem, name, args, kwargs)
        with observed_by(None):
            return await method(*args, **kwargs)

    return wraps(method)(asynchronous if inspect.iscoroutinefunction(method) else blocking)


def _on_fsspec(
    recording: Recorder, shared: Shared, filesystem: Any, name: str, args: Any, kwargs: Any
) -> None:
    method, kind = name.lstrip("_"), _FSSPEC_METHODS.get(name)
    if kind is None:
        what = f"{type(filesystem).__name__}.{method}, whose answers cannot be checked"
        recording.refuse(f"uses {what}; do that outside, and pass the value", shared)
        return
    if method == "open_many":
        (files,) = args
        filesystem, args = files.fs, ([file.path for file in files], files.mode)
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if kind == _WRITE or (method.startswith("open") and "r" not in mode):
        recording.refuse(LEAVES_FILE)
        return
    named = (kwargs[each] for each in ("path", "rpath", "url", "paths") if each in kwargs)
    given = args[0] if args else next(named)
    paths = [stringify_path(each) for each in (given if isinstance(given, list) else [given])]
    places = [filesystems.underlying(filesystem, path) for path in paths]
    is_recursive = kwargs.get("recursive") or any(each is True for each in args)
    if method in _EXPANDING and (is_recursive or any(_GLOB.search(path) for _, path in places)):
        kind = TREES
    elif method == "expand_path":  # It only gives the names back.
        return
    kind = PATH if isinstance(filesystem, AbstractArchiveFileSystem) else kind
    if places:
        recording.read_on(places[0][0], [path for _, path in places], kind, shared)
    if method.startswith("get"):
        recording.wrote(str(args[1] if len(args) > 1 else kwargs["lpath"]), anew=True)


def _entropy(bits: int) -> int:
    if isinstance(recording := observer.get(), Recorder):
        # A RandomState asks even if it has a seed, and so does a generator that is being copied.
        caller = sys._getframe(1)
        is_copy = caller.f_globals.get("__name__") == "numpy.random._pickle"
        if (
            is_copy
            or "RandomState" in caller.f_code.co_names
            or recording.holds(np.random.RandomState)
        ):
            recording.note_chance()
        else:
            recording.note_draw("a generator that has no seed")
    return _ENTROPY(bits)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _set_open(remove=list(_open))


os.register_at_fork(after_in_child=_after_fork)
