"""Where the producer's thread and the consumer meet."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Stopped(Exception):
    """Unwinds the producer's thread once the consumer has left."""


class Handoff(Generic[T]):
    """A queue on which the producer can also wait for other news, such as a task's end."""

    def __init__(self) -> None:
        self.consumer_waits = False
        self._ready: deque[T] = deque()
        self._calls: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._has_news = self._stopped = self._ended = False
        self._error: BaseException | None = None

    def get(self) -> T | None:
        """For the consumer: the next item, or None at the end. Raises what ended the producer."""
        while True:
            with self._changed:
                while not (self._ready or self._ended or self._stopped or self._calls):
                    self.consumer_waits = True
                    self._changed.wait()
                self.consumer_waits = False
                if self._ready:
                    self.wake()
                    return self._ready.popleft()
                if self._ended or self._stopped:
                    break
            self._calls.popleft()()
        if self._error:
            raise self._error
        return None

    def on_consumer(self, call: Callable[[], None]) -> None:
        """Have the consumer make `call` when it next finds nothing ready."""
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()

    def stop(self) -> None:
        """For the consumer. It does not wait, since the garbage collector may call it anywhere."""
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self.wake()

    def ready(self) -> list[T]:
        with self._changed:
            return list(self._ready)

    def put(self, item: T) -> None:
        with self._changed:
            self.check_stopped()
            self._ready.append(item)
            self._changed.notify_all()

    def end(self, error: BaseException | None) -> None:
        with self._changed:
            self._ended, self._error = True, error
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._has_news = True
            self._changed.notify_all()

    def wait(self, timeout: float | None) -> bool:
        """For the producer: wait for `wake`, and say whether it came."""
        with self._changed:
            woken = self._changed.wait_for(lambda: self._has_news, timeout)
            self._has_news = False
        self.check_stopped()
        return woken

    def check_stopped(self) -> None:
        if self._stopped:
            raise Stopped
