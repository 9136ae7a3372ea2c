"""What one worker on each node does with its cache when the scheduler asks."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import fsspec

from dask_hybrid.core.graph.files import Read
from dask_hybrid.filecache.prefetch.prefetcher import Prefetch

logger = logging.getLogger(__name__)

SMALL = 32 * 2**20  # bytes up to which a file is copied whole for a few of its columns

_orders: dict[str, list[Prefetch]] = {}
_totals: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()  # of each worker's past orders


async def holds(reads: list[Read]) -> list[bool]:
    """Which of `reads` this node has a copy of."""
    return await asyncio.to_thread(_holds, reads)


async def copy(orders: dict[str, list[Read]], ended: list[str], dask_worker: Any) -> dict[str, int]:
    """Start `orders`, give up the `ended` ones, and tell how far all have come."""
    await asyncio.to_thread(_start, orders)
    past = _totals.setdefault(dask_worker, Counter())
    for name in ended:
        for handle in _orders.pop(name, ()):
            past.update(_progress(handle, ended=True))
            handle.cancel()
    totals = past.copy()
    for handle in [handle for handles in _orders.values() for handle in handles]:
        totals.update(_progress(handle, ended=False))
    return {name: totals[name] for name in ("files_done", "files", "bytes_done")}


def _progress(handle: Prefetch, ended: bool) -> dict[str, int]:
    progress = handle.progress()
    done = progress.total if ended else progress.done
    return {"files_done": done, "files": progress.total, "bytes_done": progress.bytes}


def _start(orders: dict[str, list[Read]]) -> None:
    for name, reads in orders.items():
        for _, alike in groupby(reads, key=_source):
            run = list(alike)
            try:
                fs = _filesystem(run[0])
                # A table's files are of a size, so one of them speaks for the rest.
                if not (run[0].is_partial and fs.size(run[0].path) > SMALL):
                    _orders.setdefault(name, []).append(fs.prefetch([read.path for read in run]))
            except Exception as error:
                # The task will meet the same error, and raise it to its user.
                logger.debug("Not copying ahead: %r", error)


def _source(read: Read) -> Any:
    """What reads that one filesystem can serve have in common."""
    scheme_and_host = read.path.split("/", 3)[:3]
    return read.fs or scheme_and_host, read.options, read.is_partial


def _filesystem(read: Read) -> Any:
    return read.fs or fsspec.url_to_fs(read.path, **dict(read.options))[0]


def _holds(reads: list[Read]) -> list[bool]:
    held: list[bool] = []
    for _, alike in groupby(reads, key=_source):
        run = list(alike)
        try:
            fs = _filesystem(run[0])
            held += [fs.is_cached(read.path) for read in run]
        except Exception:
            held += [False] * len(run)
    return held
