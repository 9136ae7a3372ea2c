"""The arrays of an emulated GPU, whatever library a body uses."""

from __future__ import annotations

import threading
import time
from typing import Any

from dask_hybrid.devices.libraries.base import Library, is_numeric


class Emulated(Library):
    """NumPy arrays stand for device arrays, and each copy takes the time that a link would.

    Nothing is really copied, since the host's memory is no faster than the link that it emulates.
    """

    has_arrays = True

    def __init__(self, bandwidth: float, capacity: int) -> None:
        self._bandwidth = bandwidth
        self._capacity = capacity
        self._upward, self._downward = threading.Lock(), threading.Lock()

    def can_upload(self, value: Any) -> bool:
        return is_numeric(value)

    def to_device(self, value: Any) -> Any:
        with self._upward:
            time.sleep(value.nbytes / self._bandwidth)
        return value

    def to_host(self, value: Any, *, pinned: bool = False) -> Any:
        with self._downward:
            time.sleep(value.nbytes / self._bandwidth)
        return value

    def can_keep(self, value: Any) -> bool:
        return is_numeric(value) and value.ndim > 0  # NumPy's own stay arrays

    def copy(self, value: Any) -> Any:
        return value

    def available_bytes(self) -> int:
        return self._capacity
