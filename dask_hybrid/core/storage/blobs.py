"""Values by key in the disk store, under its limits. The result cache keeps its results here."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from dask_hybrid.core import config
from dask_hybrid.core.storage import StoreUnavailableError
from dask_hybrid.core.storage.copies import BLOB, COMPLETE, Copy
from dask_hybrid.core.storage.index import HIT
from dask_hybrid.core.storage.store import SpaceBudget, store_at


class Blob(NamedTuple):
    digest: bytes
    path: str  # It may be evicted at any time.
    size: int
    used: float


class Blobs:
    """Immutable values on this node's disk, shared by all its processes and threads.

    A full, read-only or purged disk never raises: values are merely not stored, or not found.

    Parameters
    ----------
    directory, max_size
        By default ``hybrid.cache.directory`` and ``hybrid.cache.max-size``.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, max_size: int | str | None = None
    ) -> None:
        self._arguments = directory, max_size
        chosen = config.get("cache.directory", directory, argument="directory")
        self._store = store_at(chosen or config.cache_directory())
        self._budget = SpaceBudget(
            config.get("cache.max-size", max_size, argument="max_size"),
            config.get("cache.min-free"),
        )

    def __reduce__(self) -> tuple:
        return Blobs, self._arguments  # The defaults are those of the node where it lands.

    def open(self, key: str) -> BinaryIO | None:
        """A real file of just the value, or None. It is not evicted while open or mapped."""
        if (copy := self._open(key)) is None:
            return None
        self._store.index.record_read(_digest(key), HIT)
        self._store.index.apply_backlog()
        fd, copy.fd = copy.fd, -1
        return open(fd, "rb", buffering=0)

    def put(self, key: str, buffers: Sequence[bytes | memoryview]) -> bool:
        """Store the buffers, joined, in place of any earlier value. Whether they were stored."""
        views = [memoryview(buffer) for buffer in buffers]
        flat = [v.cast("B") if v.c_contiguous else v.tobytes() for v in views if v.nbytes]
        try:
            self._store.put(_digest(key), BLOB, flat, self._budget)
        except StoreUnavailableError as problem:
            self._store.warn_of_bypass(problem)
            return False
        return True

    def discard(self, key: str) -> None:
        """Forget `key`, if it is there. Files that are open stay valid."""
        self._store.discard([_digest(key)])

    def listing(self) -> list[Blob]:
        """All that is stored, the last used first. Raises `StoreUnavailableError`."""
        sql = "SELECT key, id, size, used FROM entries WHERE kind = ? AND state = ? ORDER BY -used"
        with self._store.index.transaction() as db:
            rows = db.execute(sql, (BLOB, COMPLETE)).fetchall()
            return [Blob(key, self._store.index.path(id_), *rest) for key, id_, *rest in rows]

    def remove(self, blobs: Sequence[Blob]) -> None:
        self._store.discard([blob.digest for blob in blobs])

    def __contains__(self, key: str) -> bool:
        if (copy := self._open(key)) is None:
            return False
        copy.close()
        return True

    def _open(self, key: str) -> Copy | None:
        digest = _digest(key)
        try:
            entry = self._store.lookup(digest)
            return self._store.open(digest, entry) if entry else None
        except StoreUnavailableError:
            return None


def _digest(key: str) -> bytes:
    data = key.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, person=b"blob").digest()
