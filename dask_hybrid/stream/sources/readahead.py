"""Finding the ``ssdcache::`` files that pieces will read, and copying them ahead."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dask_hybrid.graph import files
from dask_hybrid.graph.files import PREFIX, Read

if TYPE_CHECKING:
    from dask_hybrid.stream.sources.dataset import Dataset

Reads = list[Read]
_PROBED = 8  # pieces in which to look for a file before giving up


def reads_of(dataset: Dataset, pieces: Sequence[int]) -> list[tuple[int, Reads]]:
    """What each of `pieces` reads through the cache, as far as its data and tasks show it."""
    opener = files.opener_of(op.call for op in dataset.ops)
    found: list[tuple[int, Reads]] = []
    for count, index in enumerate(pieces):
        if count == _PROBED and not found:
            break
        if dataset.elements is not None:
            parts = [dataset.elements[place] for place in dataset.places(index).tolist()]
        else:
            piece = dataset.piece(index)
            hubs = (key for key in piece.inputs if key in dataset.upstream.hubs)
            graphs = [piece.tasks, *(dataset.upstream.recipe(key)[0] for key in hubs)]
            parts = [task for tasks in graphs for task in tasks.values()]
        if reads := files.reads_of(parts, dataset.upstream.tasks.get, opener):
            found.append((index, reads))
    return found


def copy_ahead(reads: Reads) -> Callable[[], None]:
    """Start copying to this node, in order. Returns a function that stops it."""
    from fsspec.core import url_to_fs

    filesystems: dict[str, Any] = {}

    def filesystem_of(read: Read) -> Any:
        if read.fs is not None:
            return read.fs
        key = repr((read.options, read.path.partition("://")[0]))
        if key not in filesystems:
            filesystems[key] = url_to_fs(read.path, **dict(read.options))[0]
        return filesystems[key]

    handles = [
        filesystem.prefetch([read.path.removeprefix(PREFIX) for read in run])
        for filesystem, run in itertools.groupby(reads, filesystem_of)
    ]

    def stop() -> None:
        for handle in handles:
            handle.cancel()

    return stop
