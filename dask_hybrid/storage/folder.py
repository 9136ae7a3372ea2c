"""The cache's own folder, and the generations inside it.

::

    <directory>/ssdcache-v1-<uid>/     private to the user; nothing outside it is ever deleted
        current -> g-<random>
        g-<random>/                    index, reads, claims, and one file for each entry
        owners/<id>/                   one for each process that prefetches or holds local paths

A generation is replaced whole when its index is lost, so that a process which still has the old
index open can never mistake a new file for one that it knows.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dask_hybrid.storage.errors import warn_once
from dask_hybrid.storage.mounts import filesystem, is_network

FORMAT = 1
BOOKS = ("index", "reads", "claims")


def root_in(directory: str) -> str:
    return os.path.join(directory, f"ssdcache-v{FORMAT}-{os.getuid()}")


@contextmanager
def locked(root: str) -> Iterator[None]:
    """Make `root` if need be, check that it is private, and keep other processes out of it."""
    directory = os.path.dirname(root)
    os.makedirs(directory, mode=0o700, exist_ok=True)
    with suppress(FileExistsError):
        os.mkdir(root, 0o700)
    fd = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{root} belongs to another user")
        if stat.S_IMODE(status.st_mode) & 0o077:
            os.fchmod(fd, 0o700)
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def current_generation(root: str) -> str | None:
    """The folder of the generation in use, or None if there is none or it has lost a book."""
    try:
        home = os.path.join(root, os.readlink(os.path.join(root, "current")))
    except OSError:
        return None
    return home if all(os.path.exists(os.path.join(home, name)) for name in BOOKS) else None


def new_generation(root: str) -> str:
    """Delete every generation, and return the folder of an empty one that is not yet current."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(root, "current"))
    for name in os.listdir(root):
        if re.fullmatch("g-[0-9a-f]{16}", name):
            shutil.rmtree(os.path.join(root, name), ignore_errors=True)
    home = os.path.join(root, f"g-{os.urandom(8).hex()}")
    os.mkdir(home, 0o700)
    for name in BOOKS:
        os.close(os.open(os.path.join(home, name), os.O_CREAT | os.O_WRONLY, 0o600))
    return home


def make_current(home: str) -> None:
    root, name = os.path.split(home)
    os.symlink(name, os.path.join(root, "current"))


def warn_if_remote(directory: str) -> None:
    if is_network(directory):
        kind = filesystem(directory)
        warn_once(
            directory,
            "network",
            f"The cache folder {directory} is on a network filesystem ({kind}), where it is slow "
            "and must not be shared between nodes. Set hybrid.cache.directory to a local disk.",
        )


def boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""
