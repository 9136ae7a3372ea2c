"""Writes through the filesystem. They go to the target, and drop the copies that they outdate.

Inside a transaction they are held back here, as most targets would make some of them at once.
"""

from __future__ import annotations

import glob
import io
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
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


def transfer(
    fs: Any, method: str, source: Any, destination: Any, recursive: bool, kwargs: dict[str, Any]
) -> Any:
    """Have the target of `fs` `put`, `copy` or `mv`, as it may be faster at it."""
    target, is_move = fs._target, method == "mv"
    # A local move takes a whole folder even when it is not asked to.
    options = {"recursive": recursive or is_move, "maxdepth": kwargs.get("maxdepth")}
    pairs = planned_copies("copy" if is_move else method, fs, source, destination, **options)
    # A mount renames, which keeps links and permissions, and it takes no name for a pattern.
    is_rename = is_move and not target.source.is_remote and isinstance(source, str)
    if not _any_wildcards(source) or (is_rename and not target.pattern(source)):
        changed = [path for pair in pairs for path in (pair if is_move else pair[1:])]
        return target.write(changed, method, source, destination, recursive=recursive, **kwargs)
    if is_move:
        moves = {target.strip(old): target.strip(new) for old, new in pairs}
        is_whole = options["maxdepth"] is None and not isinstance(destination, list)
        return _remove_found(fs, _copy_for_move(target, moves, kwargs), True, is_whole)
    # The target takes two lists as they are, and a lone name perhaps for a pattern.
    old, new = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return target.write(new, method, old, new, recursive=recursive, **kwargs)


def _copy_for_move(target: Target, moves: dict[str, str], kwargs: dict[str, Any]) -> set[str]:
    """Copy, and give the names that may go. The pattern may by then match the copies too."""
    moving = {old for old, new in moves.items() if old != new}
    arrivals = Counter(moves.values())
    if clashes := [old for old in moving if arrivals[moves[old]] > 1 or moves[old] in moves]:
        raise ValueError(
            f"Nothing was moved: {min(clashes)} would overwrite another file of the same move, at "
            f"{moves[min(clashes)]}. Move them separately, or to another folder."
        )

    def copy(names: Iterable[str], on_error: str) -> None:
        old = sorted(names)
        new = [moves[name] for name in old]
        target.write(new, "copy", old, new, **kwargs | {"on_error": on_error})

    # An object store has no folder to copy. But a file that is passed over would be lost.
    leaves = moving - _folders_above(target, moving)
    copy(moving - leaves, "ignore")
    try:
        copy(leaves, "raise")
    except FileNotFoundError:  # Empty folders are rare, and finding them costs a request a name.
        if not target.source.is_remote:
            raise
        copy((name for name in leaves if not target.ask("isdir", name)), "raise")
    return moving.difference(moves.values(), _folders_above(target, moves.values()))


def _folders_above(target: Target, paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in target.locate(path).folders}


def remove(fs: Any, path: Any, recursive: bool, maxdepth: int | None) -> Any:
    """Have the target of `fs` `rm` a name, a pattern or a list of them."""
    options, found = {"recursive": recursive, "maxdepth": maxdepth}, []
    if _any_wildcards(path):
        return _remove_found(fs, set(fs.expand_path(path, **options)), recursive, maxdepth is None)
    with suppress(FileNotFoundError):
        found = fs.expand_path(path, **options)
    names = path if isinstance(path, list) else [path]
    return fs._target.write([*names, *found], "rm", path, **options)


def _remove_found(fs: Any, found: set[str], recursive: bool, is_whole: bool) -> Any:
    """Delete these names, and nothing else. With `is_whole`, no folder holds any others."""
    target = fs._target

    def outside(folders: set[str]) -> list[str]:
        return sorted(name for name in found if folders.isdisjoint(target.locate(name).folders))

    if found and is_whole and not any(map(has_wildcards, found)):
        names = outside(found) if recursive else sorted(found)
        return target.write(found, "rm", names, recursive=recursive)
    # One by one, as the target might take them for patterns, or go deeper from each.
    folders = set(filter(fs.isdir, found))
    links = {name for name in folders if fs.info(name).get("islink")}
    for name in reversed(outside(links)):
        if name in links or name not in folders:
            target.write([name], "rm_file", name)
        elif fs.exists(name) and not (recursive and fs.ls(name)):
            target.write([], "rmdir", name)


def _any_wildcards(paths: str | list[str]) -> bool:
    return any(map(has_wildcards, [paths] if isinstance(paths, str) else paths))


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
        if astray := [name for name in names if ".." in name.removeprefix(names[0]).split("/")]:
            raise ValueError(
                f"{astray[-1]} could be copied to outside {destination}. Copy it by itself."
            )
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
