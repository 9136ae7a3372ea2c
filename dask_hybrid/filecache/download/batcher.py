"""Doing the same small job for many coroutines at once. The downloader and the prefetcher use it.

For a small object, a query or a transaction of its own would cost more than its download.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """Gathers items until a turn of the event loop brings no more, and calls `function` once.

    `function` returns a result for each item. Await a call with one item for that item's result.
    """

    def __init__(self, function: Callable[[list[T]], Sequence[R]]) -> None:
        self._function = function
        self._pending: dict[asyncio.Future[R], T] = {}

    def __call__(self, item: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        if not self._pending:
            loop.call_soon(self._run, 0)
        future = loop.create_future()
        self._pending[future] = item
        return future

    def _run(self, counted: int) -> None:
        if len(self._pending) > counted:
            asyncio.get_running_loop().call_soon(self._run, len(self._pending))
            return
        batch = {future: item for future, item in self._pending.items() if not future.cancelled()}
        self._pending = {}
        try:
            results = self._function(list(batch.values())) if batch else []
        except Exception as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, result in zip(batch, results, strict=True):
                future.set_result(result)
