"""Copying the ``ssdcache::`` files that pieces will read ahead of them, for the prefetcher."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from dask_hybrid.core.graph import files
from dask_hybrid.core.graph.files import PREFIX, Read
from dask_hybrid.stream.sources.source import Pieces

Reads = list[Read]
_PROBED = 8  # pieces in which to look for a file before giving up


def reads_by_piece(pieces: Pieces, indices: Sequence[int]) -> list[tuple[int, Reads]]:
    """What each of these pieces reads through the cache, as far as its data and tasks show it."""
    source = pieces.source
    graph, opener = source.graph, files.opener_of(op.call for op in source.ops)
    found: list[tuple[int, Reads]] = []
    for count, index in enumerate(indices):
        if count == _PROBED and not found:
            break
        piece = pieces[index]
        if source.elements is not None:
            parts = piece.data
        else:
            shared = (graph.subgraph(key)[0] for key in piece.inputs if key in graph.shared)
            parts = [task for tasks in (piece.tasks, *shared) for task in tasks.values()]
        if reads := files.reads_of(parts, graph.tasks.get, opener):
            found.append((index, reads))
    return found


def urls_of(reads: Reads) -> list[str]:
    """Those that a step may open by their URL, and not through a filesystem that it keeps."""
    return [read.path for read in reads if read.path.startswith(PREFIX)]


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
