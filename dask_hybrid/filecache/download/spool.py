"""Taking an object in one request, from a source that lacks ranges, lengths or versions.

Two requests to such a source could not be joined safely, so the reader waits for the whole body.
"""

from __future__ import annotations

import os
import tempfile
from contextlib import aclosing
from typing import IO

from dask_hybrid.filecache.download.transfer import pieces
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.filecache.sources.base import PIECE, Reply
from dask_hybrid.storage.entry import Copy, write
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.schema import FILE
from dask_hybrid.storage.space import SpaceBudget

_IN_MEMORY = 32 << 20


async def spool(
    remote: Remote, reply: Reply, checked: float, room: SpaceBudget
) -> Copy | IO[bytes]:
    """The whole body: in the cache, or where that fails for a read, in a temporary file."""
    store = remote.settings.store
    copy: Copy | None = None
    spill = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
    size, charged = 0, reply.version.size or 0

    def give_up(problem: StoreUnavailableError) -> None:
        nonlocal copy
        if room.want:
            remote.source.typical_size = max(size, charged, remote.source.typical_size)
            raise problem
        store.warn(problem)
        for at in range(0, size if copy else 0, PIECE):
            assert copy is not None
            spill.write(copy.read(at, min(at + PIECE, size)))
        abandon()

    def abandon() -> None:
        nonlocal copy
        if copy:
            copy.close()
            store.remove(copy.entry.id)
            copy = None

    try:
        try:
            copy = store.begin(remote.key, FILE, charged, room)
        except StoreUnavailableError as problem:
            give_up(problem)
        async with aclosing(pieces(remote, reply)) as body:
            async for piece in body:
                try:
                    if copy and (end := size + len(piece)) > charged:
                        # In steps that grow, but never past the limit for the step's own sake.
                        step = max(end, min(end + end // 16, room.max_size or end + end // 16))
                        store.extend(copy, charged, step, room)
                        charged = step
                    if copy:
                        if os.fstat(copy.fd).st_size < size:
                            raise StoreUnavailableError(f"{copy.entry.path} was truncated")
                        write(copy.fd, size, [piece])
                except StoreUnavailableError as problem:
                    give_up(problem)
                if not copy:
                    spill.write(piece)
                size += len(piece)
        if copy:
            try:
                os.ftruncate(copy.fd, size)
                entry = copy.entry._replace(size=size, tag=reply.version.tag, checked=checked)
                copy.entry = store.finish(entry)
                remote.source.typical_size = size
                spill.close()
                return copy
            except StoreUnavailableError as problem:
                give_up(problem)
        return spill
    except BaseException:
        abandon()
        spill.close()
        raise
