"""What can go wrong inside the cache.

None of these is a FileNotFoundError, which zarr would read as an empty chunk.
"""

from __future__ import annotations

import errno
import logging

logger = logging.getLogger("dask_hybrid.filecache")

_warned: set[tuple[str, str]] = set()


def warn_once(directory: str, topic: str, message: str) -> None:
    """Log `message`, unless this process has warned of `topic` for `directory` before."""
    if (directory, topic) not in _warned:
        _warned.add((directory, topic))
        logger.warning(message)


class StoreUnavailableError(Exception):
    """The disk store cannot serve this request, so the caller goes without it."""


class CacheFullError(StoreUnavailableError):
    """There is no room until files that are open, or yet to be read, have been read."""


class CorruptEntryError(StoreUnavailableError):
    """A copy was truncated or removed behind the cache's back."""


class ObjectChangedError(OSError):
    """The object is no longer the version that was opened."""

    def __init__(self, message: str = "The object changed while it was being read") -> None:
        super().__init__(errno.ESTALE, f"{message}; open it again.")

    def __reduce__(self) -> tuple:
        return OSError, self.args
