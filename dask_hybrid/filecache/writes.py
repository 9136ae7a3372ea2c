"""Writes through the filesystem. They go to the target, and drop the copies that they outdate.

Inside a transaction they are held back here, as most targets would make some of them at once.
"""

from __future__ import annotations

import glob
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.utils import other_paths

from dask_hybrid.filecache.settings import temporary_folder
from dask_hybrid.filecache.target import Target, has_wildcards


class DeferredWrite:
    """A write that a transaction makes when it is committed."""

    def __init__(self, write: Callable[[], object]) -> None:
        self.commit = write

    def discard(self) -> None:
        """Nothing has happened yet."""


class StagedFile(io.BufferedWriter):
    """A file that is written inside a transaction. It stays on the local disk until `commit`."""

    def __init__(self, target: Target, path: str, mode: str, options: dict[str, Any]) -> None:
        if "+" in mode:
            raise ValueError(f"A transaction cannot open {path} with mode {mode}; use wb or ab.")
        self.path = path
        self._target, self._target_mode, self._options = target, mode, options
        fd, self._staged_at = tempfile.mkstemp(dir=temporary_folder(os.getpid()))
        super().__init__(io.FileIO(fd, "w"))

    def commit(self) -> None:
        self.close()
        with (
            open(self._staged_at, "rb") as staged,
            WriteThroughFile(self._target, self.path, self._target_mode, self._options) as file,
        ):
            shutil.copyfileobj(staged, file)
        self.discard()

    def discard(self) -> None:
        self.close()
        os.unlink(self._staged_at)


def _delegated(name: str) -> Any:
    def method(self: WriteThroughFile, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return getattr(self._file, name)(*args, **kwargs)

    return method


class WriteThroughFile(io.BufferedIOBase):
    """The target's own file, open for writing. Closing it drops the copy."""

    _file: Any = None
    readable, writable, seekable = map(_delegated, ("readable", "writable", "seekable"))
    read, write, seek, tell = map(_delegated, ("read", "write", "seek", "tell"))
    truncate = _delegated("truncate")

    def __init__(self, target: Target, path: str, mode: str, options: dict[str, Any]) -> None:
        self._target, self._path, self._lock = target, path, target.source.lock
        self._file = target.call("open", path, mode, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def flush(self) -> None:
        if not self._file.closed:
            with self._lock:
                self._file.flush()

    def close(self) -> None:
        if self._file is not None and not self.closed:
            try:
                with self._lock:
                    self._file.__exit__(None, None, None)  # Unlike `close`, some commit only here.
            finally:
                self._target.outdate([self._path])
                super().close()


def planned_copies(
    method: str, fs: AbstractFileSystem, source: Any, destination: Any, **options: Any
) -> list[tuple[str, str]]:
    """Source and destination of each file and folder that `fs` would `get`, `put` or `copy`."""
    local = fsspec.filesystem("file")
    origin, into = {"get": (fs, local), "put": (local, fs), "copy": (fs, fs)}[method]
    if isinstance(source, str) and has_wildcards(source) and origin.exists(source):
        # fsspec would take this name for a pattern, and so the destination for a folder.
        names = [origin._strip_protocol(source)]
        if origin.isdir(source):
            found = origin.find(source, maxdepth=options["maxdepth"], withdirs=True)
            names = sorted({*names, *found}) if options["recursive"] else []
        is_folder = destination.endswith("/") or into.isdir(destination)
        nested = is_folder and not source.endswith("/")
        copies = other_paths(names, into._strip_protocol(destination), nested) if names else []
        return list(zip(names, copies, strict=True))
    if method == "put" and isinstance(source, list) and isinstance(destination, str):
        source = [glob.escape(name) if os.path.exists(name) else name for name in source]
    dry_run = _DryRun(fs)
    getattr(AbstractFileSystem, method)(dry_run, source, destination, **options)
    return dry_run.pairs


class _DryRun:
    """Stands in for a filesystem, and notes what it is asked to copy."""

    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs = fs
        self.pairs: list[tuple[str, str]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)

    def cp_file(self, source: str, destination: str, **kwargs: Any) -> None:
        self.pairs.append((source, destination))

    get_file = put_file = cp_file
