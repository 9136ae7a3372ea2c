"""Who is fetching what, so that each byte crosses the network once.

A claim is a POSIX lock on some bytes of one empty file: the kernel releases it when its process
dies, and a forked child does not inherit it. Claims only save work. Two processes that fetch the
same block write the same bytes, so nothing is wrong when a claim is lost or ignored.
"""

from __future__ import annotations

import fcntl
import os

from dask_hybrid.storage.descriptor import Descriptor

Span = tuple[int, int]  # offset and length in the file of claims


def of_key(key: bytes) -> Span:
    return int.from_bytes(key[:7]), 1


def of_blocks(entry_id: int, first: int, stop: int) -> Span:
    return (1 << 61) + (entry_id % (1 << 32) << 28) + first, stop - first


class Claims:
    """Claims against other processes. Threads of one process must agree among themselves."""

    def __init__(self, path: str | None = None) -> None:
        self._file = Descriptor(path, os.O_RDWR) if path else None

    def take(self, span: Span) -> bool:
        """False if another process has any of `span`."""
        return self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, span)

    def release(self, span: Span) -> None:
        self._lock(fcntl.LOCK_UN, span)

    def _lock(self, operation: int, span: Span) -> bool:
        try:
            if self._file:
                fcntl.lockf(self._file.number, operation, span[1], span[0])
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            pass  # Without locking, everyone fetches for themselves.
        return True
