"""File locks through which the processes that share a store agree.

The kernel releases a lock when its process dies, so nothing here needs a timeout or a process id.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple


class SharedDescriptor:
    """A file descriptor that threads can share without a lock.

    It is closed with its last reference, so that no thread uses a number that has been reissued.
    """

    number = -1

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class Claim(NamedTuple):
    """The bytes of the file of claims that stand for one piece of work."""

    offset: int
    length: int

    @classmethod
    def on_key(cls, key: bytes) -> Claim:
        return cls(int.from_bytes(key[:7]), 1)

    @classmethod
    def on_blocks(cls, entry_id: int, blocks: range) -> Claim:
        return cls((1 << 61) + (entry_id % (1 << 32) << 28) + blocks.start, len(blocks))


class Claims:
    """Which process is fetching what, so that each byte crosses the network once.

    A claim is a POSIX lock, which a forked child does not inherit, and which the threads of one
    process share. Claims only save work: two processes that fetch the same block write the same
    bytes, so nothing is wrong when a claim is lost or ignored.
    """

    def __init__(self, path: str | None = None) -> None:
        self._file = SharedDescriptor(os.open(path, os.O_RDWR)) if path else None

    def take(self, claim: Claim) -> bool:
        """False if another process has any part of `claim`."""
        return self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, claim)

    def release(self, claim: Claim) -> None:
        self._lock(fcntl.LOCK_UN, claim)

    def _lock(self, operation: int, claim: Claim) -> bool:
        try:
            if self._file:
                fcntl.lockf(self._file.number, operation, claim.length, claim.offset)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            pass  # Without locking, everyone fetches for themselves.
        return True


class Owner:
    """This process as the owner of prefetch requests, vouchers and pinned copies.

    It shows that it is alive by a lock on a folder of its own. Unlike a process id, that is never
    reused and means the same in every container.
    """

    def __init__(self) -> None:
        self.id = int.from_bytes(os.urandom(7))
        self.folder = ""
        #: How often it has pinned each entry.
        self.pins: Counter[int] = Counter()
        self._fd = -1

    def register(self, root: str) -> None:
        """Make the folder and lock it, unless that is done. Call it inside a transaction."""
        if self._fd < 0 or not os.path.isdir(self.folder):
            self.close()
            self.folder = os.path.join(root, "owners", str(self.id))
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            self._fd = os.open(self.folder, os.O_RDONLY)
            fcntl.flock(self._fd, fcntl.LOCK_SH)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def reap_dead_owners(root: str, known: set[int]) -> Iterator[int]:
    """Delete the folders of dead owners, and yield their ids. Call it inside a transaction.

    An owner in `known` that has no folder counts as dead.
    """
    parent = os.path.join(root, "owners")
    with suppress(FileNotFoundError):
        known = known | {int(name) for name in os.listdir(parent) if name.isdecimal()}
    for owner in known:
        if not is_alive(root, owner):
            shutil.rmtree(os.path.join(parent, str(owner)), ignore_errors=True)
            yield owner


def is_alive(root: str, owner: int) -> bool:
    try:
        fd = os.open(f"{root}/owners/{owner}", os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
