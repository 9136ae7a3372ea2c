"""A file descriptor that threads can share without a lock."""

from __future__ import annotations

import os
from collections.abc import Callable


class Descriptor:
    """Closed with its last reference, so that no thread uses a number that has been reissued."""

    number = -1

    def __init__(self, path: str, flags: int) -> None:
        self.number = os.open(path, flags)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)
