"""Copying the ``ssdcache::`` files that pieces will read ahead of them, for the prefetcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dask_hybrid.core.graph import files
from dask_hybrid.core.graph.files import Read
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


def copy_ahead(reads: Reads, job: int) -> Callable[[], None]:
    """Start copying to this node, in order, for `job`. Returns a function that stops it."""
    from dask_hybrid.filecache.prefetch import announce  # slow to import

    handles = announce(reads, job)

    def stop() -> None:
        for handle in handles:
            handle.cancel()

    return stop
