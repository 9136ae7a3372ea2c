"""Copies between the host and one GPU, counted and timed."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from time import perf_counter
from typing import Any

from dask_hybrid.devices.current import current_worker
from dask_hybrid.devices.libraries import Library
from dask_hybrid.devices.metadata import note

PINNED_FROM = 2**20  # bytes; a smaller download is not faster into pinned memory


class Link:
    """Each copy runs on the calling thread's stream, and has ended when its call returns.

    A download into pinned memory is about twice as fast. The libraries reuse such buffers once
    they are dropped, but the system cannot swap them, so at most `pinned_limit` bytes are in use.
    """

    def __init__(self, pinned_limit: int) -> None:
        self.totals: Counter[str] = Counter()  # upload_bytes, upload_seconds, download_bytes, ...
        self._pinned_left = pinned_limit
        self._lock = threading.RLock()  # a finalizer may run while its thread holds this

    def upload(self, library: Library, value: Any) -> Any:
        started = perf_counter()
        with library.stream():
            moved = library.to_device(value)
        self._count("upload", library.nbytes(moved), started)
        return moved

    def download(self, library: Library, value: Any, *, may_pin: bool = True) -> Any:
        started, nbytes = perf_counter(), library.nbytes(value)
        pinned = may_pin and library.has_arrays and PINNED_FROM <= nbytes <= self._pinned_left
        with library.stream():
            host = library.to_host(value, pinned=pinned)
        if pinned:
            self._charge_pinned(nbytes)
            weakref.finalize(host, self._charge_pinned, -nbytes)
        self._count("download", nbytes, started)
        return host

    def download_in_order(self, library: Library, value: Any) -> Any:
        """Download what the kernels on the current stream are still writing."""
        library.synchronize()
        return self.download(library, value, may_pin=False)

    def _charge_pinned(self, nbytes: int) -> None:
        with self._lock:
            self._pinned_left -= nbytes

    def _count(self, direction: str, nbytes: int, started: float) -> None:
        amounts = {f"{direction}_bytes": nbytes, f"{direction}_seconds": perf_counter() - started}
        with self._lock:
            self.totals.update(amounts)
        note(current_worker(), **amounts)
