"""The handle that `prefetch` returns."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dask_hybrid.storage.errors import logger


class Progress(NamedTuple):
    """How far a prefetch has come."""

    done: int  # files that have arrived or failed
    total: int  # files in all; it grows as globs are listed
    bytes: int  # copied so far
    paused: bool  # the cache is full of files that are yet to be read


class Prefetch:
    """Copies going on in the background. They go on whether or not the handle is kept.

    Iterating over it gives each path as its copy arrives, without those that fail.

    Examples
    --------
    >>> for path in fs.prefetch("s3://bucket/images/*.jpg"):  # doctest: +SKIP
    ...     train(fs.cat_file(path))
    """

    def __init__(self, total: int, patience: float, on_cancel: Callable[[Prefetch], None]) -> None:
        self._total, self._patience, self._on_cancel = total, patience, on_cancel
        self._bytes = self._failed = 0
        self._arrived: list[str] = []
        self._errors: dict[str, Exception] = {}
        self._cancelled = False
        self._paused_since: Callable[[], float | None] = lambda: None
        self._changed = threading.Condition()
        self._pid = os.getpid()

    def __repr__(self) -> str:
        done, total, _, paused = self.progress()
        state = ", cancelled" if self._cancelled else ", paused" if paused else ""
        return f"<Prefetch: {done} of {total} files, {self._failed} failed{state}>"

    def __iter__(self) -> Iterator[str]:
        given = 0
        while True:
            with self._here():
                while given == len(self._arrived) and not self.done():
                    self._changed.wait()
                fresh = self._arrived[given:]
            if not fresh:
                return
            given += len(fresh)
            yield from fresh

    @property
    def errors(self) -> dict[str, Exception]:
        """Why each file that failed did so. Reading it tries again."""
        return self._errors.copy()

    def progress(self) -> Progress:
        paused = not self.done() and self._paused_since() is not None
        return Progress(len(self._arrived) + self._failed, self._total, self._bytes, paused)

    def done(self) -> bool:
        """Whether each file has arrived or failed, or the rest were cancelled."""
        return self._cancelled or len(self._arrived) + self._failed >= self._total

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until `done`, and say whether it is. Failures do not raise: see `errors`.

        More than fits cannot finish until something reads it. So this also gives up, with a
        warning, once the prefetch has been paused for ``hybrid.cache.timeout``.
        """
        began = time.monotonic()
        with self._here():
            while not self.done():
                now, paused = time.monotonic(), self._paused_since()
                if timeout is not None and now - began >= timeout:
                    return False
                if paused is not None and 0 < self._patience <= now - max(paused, began):
                    logger.warning(
                        "The prefetch is paused: the cache is full of files that are yet to be "
                        "read. It goes on when they are. To hold them all, raise max_size."
                    )
                    return False
                self._changed.wait(0.1 if timeout is None else min(0.1, began + timeout - now))
        return True

    def cancel(self) -> None:
        """Stop copying, and let the files that have arrived be evicted like any others."""
        with self._here():
            self._cancelled = True
            self._changed.notify_all()
        self._on_cancel(self)

    def _here(self) -> threading.Condition:
        if self._pid != os.getpid():
            raise RuntimeError("A prefetch can be followed only in the process that started it.")
        return self._changed

    def _settle(self, path: str, error: Exception | None = None) -> None:
        with self._changed:
            if error:
                self._errors[path] = error
                self._failed += 1
            else:
                self._arrived.append(path)
            self._changed.notify_all()
