"""Telling whether the process behind a prefetch, or a path from ``open_local``, is still alive.

Each such process keeps a lock on a folder of its own. Unlike a process id, that is never reused
and means the same in every container. Call these inside a transaction.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress


class Owner:
    """This process, as the others see it."""

    def __init__(self, root: str) -> None:
        self.id = int.from_bytes(os.urandom(7))
        self.folder = os.path.join(root, "owners", str(self.id))
        self._fd = -1

    def appear(self) -> None:
        if self._fd < 0 or not os.path.isdir(self.folder):
            self.close()
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            self._fd = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._fd, fcntl.LOCK_SH)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def reap_dead_owners(root: str, known: set[int]) -> Iterator[int]:
    """Delete the folders of dead processes, and yield their ids, with those of `known` gone."""
    parent = os.path.join(root, "owners")
    with suppress(FileNotFoundError):
        known = known | {int(name) for name in os.listdir(parent) if re.fullmatch(r"\d+", name)}
    for owner in known:
        path = os.path.join(parent, str(owner))
        if not _alive(path):
            shutil.rmtree(path, ignore_errors=True)
            yield owner


def _alive(path: str) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
