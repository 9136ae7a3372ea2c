"""What a file's version is, and the version of a local file. Both caches go by it.

`dask_hybrid.filecache.version_lookup` looks up the version of a remote object.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
import time
from typing import BinaryIO, NamedTuple

from dask_hybrid.core.storage.mounts import filesystem, is_network

_SECOND_NS = 1_000_000_000
_LONGEST_TICK_NS = 12_000_000  # A server stamps files from a clock that ticks every 1 to 10 ms.
# Linux stamps files from CLOCK_REALTIME_COARSE, for which Python has no name.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
# Since Linux 6.13, these give a write a precise time if the last one's has been looked at.
_STAMPED_FINELY = ("ext4", "xfs", "btrfs", "tmpfs")
_WITHOUT_ACCESS = getattr(os, "O_PATH", os.O_RDONLY)

_is_remote: dict[int, bool] = {}  # by device


class Version(NamedTuple):
    """One state of a file. Without a tag, it cannot be told from any other."""

    tag: str | None
    size: int | None

    @property
    def text(self) -> str | None:
        """A string that changes whenever the file does; None without a tag."""
        return None if self.tag is None else f"{self.tag}:{self.size}"

    def matches(self, other: Version) -> bool:
        """Whether the two are known to be the same. One of them may lack its size."""
        same_size = self.size == other.size or None in (self.size, other.size)
        return self.tag is not None and self.tag == other.tag and same_size


class SpecialFileError(OSError):
    """The path is a device, a pipe, a socket or a kernel file, none of which has a version."""


def file_version(path: str | os.PathLike[str]) -> Version:
    """The version of a local file, which any later write changes.

    A second write within the clock tick of the first would leave every timestamp as it is. So for
    a file that has only just been written, this waits until the tick is over: milliseconds, or a
    second on a filesystem that keeps whole seconds.

    Raises
    ------
    OSError
        As `open` would, such as FileNotFoundError and IsADirectoryError, or `SpecialFileError`.
    """
    # Closing a file drops the process's POSIX locks on it, which SQLite depends on. A filesystem
    # with a block device has no server to ask, so there it is enough to open the path alone.
    on_disk = os.major(_regular(path, os.stat(path)).st_dev) != 0
    fd = os.open(path, (_WITHOUT_ACCESS if on_disk else os.O_RDONLY) | os.O_NONBLOCK)
    try:
        return _settled_version(path, fd)
    finally:
        os.close(fd)


def path_version(path: str) -> Version:
    """As `file_version`, without opening the file: closing it would drop this process's locks."""
    status = _regular(path, os.stat(path))
    if status.st_dev not in _is_remote:
        _is_remote[status.st_dev] = is_network(path)
    if is_remote := _is_remote[status.st_dev]:
        _ask_server(path)
        status = os.stat(path)
    if _wait_out_tick(path, status.st_ctime_ns):
        if is_remote:
            _ask_server(path)
        status = os.stat(path)
    return _version(status)


def _ask_server(path: str) -> None:
    """Renew the attributes that NFS has cached, with Linux's ``statx(AT_STATX_FORCE_SYNC)``."""
    import ctypes

    if statx := getattr(ctypes.CDLL(None), "statx", None):
        at_cwd, force_sync, basic_stats = -100, 0x2000, 0x7FF
        statx(at_cwd, os.fsencode(path), force_sync, basic_stats, ctypes.create_string_buffer(256))


def open_file(path: str | os.PathLike[str]) -> tuple[BinaryIO, Version]:
    """The file, open for unbuffered reading, and its `file_version`."""
    _regular(path, os.stat(path))  # Even opening a pipe or a device has effects.
    file = open(path, "rb", buffering=0, opener=_open_at_once)  # noqa: SIM115
    try:
        return file, _settled_version(path, file.fileno())
    except BaseException:
        file.close()
        raise


def version_of_open_file(fd: int) -> Version:
    """The version that an open file has now, to tell whether it was written while being read."""
    return _version(os.fstat(fd))


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _settled_version(path: str | os.PathLike[str], fd: int) -> Version:
    # From an open file, since NFS answers `stat` from its cache but asks the server on `open`.
    status = _regular(path, os.fstat(fd))
    if _wait_out_tick(path, status.st_ctime_ns):
        status = os.fstat(fd)
    return _version(status)


def _wait_out_tick(path: str | os.PathLike[str], changed_ns: int) -> bool:
    """Wait until a write would be stamped later than `changed_ns`. Whether there was any need."""

    def age() -> int:
        return time.clock_gettime_ns(_FILE_CLOCK) - changed_ns

    # Lustre and some NFS servers keep whole seconds.
    tick = _LONGEST_TICK_NS + (0 if changed_ns % _SECOND_NS else _SECOND_NS)
    if not -tick < age() < tick:
        return False
    if tick == _LONGEST_TICK_NS and not is_network(path):
        if _kernel_version() >= (6, 13) and filesystem(path) in _STAMPED_FINELY:
            return False
        tick = 1  # This kernel stamped it, so its clock need only move on.
    while -_SECOND_NS < age() < tick:
        time.sleep(0.001)
    return True


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _regular(path: str | os.PathLike[str], status: os.stat_result) -> os.stat_result:
    name = os.fspath(path)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
    if not stat.S_ISREG(status.st_mode) or name.startswith(("/proc/", "/sys/")):
        raise SpecialFileError(f"{name} is a device, pipe or kernel file, which has no version")
    return status


def _version(status: os.stat_result) -> Version:
    # Unlike mtime, ctime cannot be put back. The device number differs between NFS clients.
    return Version(f"{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}", status.st_size)
