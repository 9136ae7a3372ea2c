"""Versions of local files, folders and globs."""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterator

from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable

MOST_FILES = 200_000
# Running the code changes these, and no step reads them.
_BYPRODUCTS = frozenset({"__pycache__", ".git", ".ipynb_checkpoints", "dask-scratch-space"})
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES)
_TICK_NS = 12_000_000  # Linux stamps files from a clock that ticks every 1 to 10 ms
_COARSE_TICK_NS = 1_000_000_000 + _TICK_NS  # Lustre and some NFS servers keep whole seconds


def version(path: str, skip: Collection[str] = ()) -> str | None:
    """The version of a file, a folder or all that a glob matches; None if there is nothing.

    Folders in `skip` are left out.
    """
    result, wait = _look(path, skip)
    if wait:
        # A second write within the tick of the first would leave every timestamp as it is.
        time.sleep(wait)
        result, _ = _look(path, skip)
    return result


def replaced_while_open(paths: Collection[str]) -> str | None:
    """One of `paths` whose predecessor this process still has open, and so may be reading."""
    try:
        descriptors = os.listdir("/proc/self/fd")
    except OSError:
        return None
    for descriptor in descriptors:
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue
        old = target.removesuffix(" (deleted)")
        if old != target and os.path.isfile(old):
            for path in paths:
                if f"{old}/".startswith(f"{os.path.realpath(path)}/"):
                    return old
    return None


def _look(path: str, skip: Collection[str]) -> tuple[str | None, float]:
    """The version, and the seconds until a further write is sure to change it."""
    status = _status(path)
    if status and stat.S_ISREG(status.st_mode) and not path.startswith(("/proc/", "/sys/")):
        return _stamp(status), _unsettled(status)
    if status and not stat.S_ISDIR(status.st_mode):
        if path == os.devnull:
            return None, 0
        raise Unfingerprintable(
            f"{path} is a device, pipe or kernel file, which has no version; read it outside the"
            " step and pass the value"
        )
    if not status and not glob.has_magic(path):
        return None, 0
    stamps, wait = [], 0.0
    for root in [path] if status else glob.iglob(path, recursive=True, include_hidden=True):
        for name, found in _tree(root, skip):
            if stat.S_ISDIR(found.st_mode):
                stamps.append(name)
            else:
                stamps.append(f"{name}\0{_stamp(found)}")
                wait = max(wait, _unsettled(found))
            if len(stamps) > MOST_FILES:
                raise Unfingerprintable(
                    f"{path} holds more than {MOST_FILES:,} files, too many to watch; pass the"
                    " step the files that it reads"
                )
    if not stamps:
        return None, 0
    return hashlib.sha256(os.fsencode("\0".join(sorted(stamps)))).hexdigest()[:32], wait


def _tree(root: str, skip: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    pending, visited = [root], set()
    while pending:
        path = pending.pop()
        status = _status(path)
        if status is None:
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield path, status
            continue
        real = os.path.realpath(path)
        if path != root and (os.path.basename(real) in _BYPRODUCTS or real in skip):
            continue
        yield f"{path}\0{real}", status
        if real not in visited:  # links may form a loop
            visited.add(real)
            try:
                pending += (os.path.join(path, name) for name in sorted(os.listdir(path)))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise Unfingerprintable(f"{path} cannot be listed: {error.strerror}") from None


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except ValueError:  # a string that no path can be
        return None
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise Unfingerprintable(f"{path} cannot be examined: {error.strerror}") from None


def _stamp(status: os.stat_result) -> str:
    # Unlike mtime, ctime cannot be put back. The device number differs between NFS clients.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def _unsettled(status: os.stat_result) -> float:
    tick = _TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    age = time.time_ns() - status.st_ctime_ns
    return (tick - age) / 1e9 if -tick < age < tick else 0
