"""The size-limited disk store that the file cache and the result cache share, and its errors.

None of those is a FileNotFoundError, which zarr would read as an empty chunk.
"""

from __future__ import annotations

import logging

logger = logging.getLogger("dask_hybrid.filecache")


class StoreUnavailableError(Exception):
    """The disk store cannot serve this request, so the caller goes without it."""


class CacheFullError(StoreUnavailableError):
    """There is no space until files that are open, or yet to be read, have been read."""

    def __init__(self) -> None:
        super().__init__("the cache is full of files that are in use or yet to be read")


class CorruptEntryError(StoreUnavailableError):
    """A copy was changed or removed behind the cache's back."""
