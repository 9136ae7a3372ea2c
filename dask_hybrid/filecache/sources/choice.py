"""Which source reads a filesystem. `target` asks."""

from __future__ import annotations

import os
from weakref import WeakValueDictionary

from fsspec import AbstractFileSystem

from dask_hybrid.filecache.sources import generic
from dask_hybrid.filecache.sources.base import FileSource, class_names

# By process and filesystem, since all who read one must take turns at the same source.
_generic_sources: WeakValueDictionary[tuple[int, int], FileSource] = WeakValueDictionary()


def source_for(fs: AbstractFileSystem, connections: int = 10) -> FileSource:
    """The source that reads `fs`, which must be usable in this process: see `reconnected`."""
    # By name, and imported late, so that no client library is loaded for another's sake.
    names = class_names(fs)
    if "HTTPFileSystem" in names:
        from dask_hybrid.filecache.sources.http import HTTPSource

        return HTTPSource(fs)
    if "S3FileSystem" in names:
        from dask_hybrid.filecache.sources.s3 import S3Source

        return S3Source(fs, connections)
    if not names.isdisjoint(("GCSFileSystem", "AzureBlobFileSystem", "HfFileSystem")):
        from dask_hybrid.filecache.sources import clouds

        if "GCSFileSystem" in names:
            return clouds.GCSSource(fs)
        return clouds.HuggingFaceSource(fs) if "HfFileSystem" in names else clouds.AzureSource(fs)
    if "LocalFileSystem" in names:
        return generic.MountSource(fs)
    name = os.getpid(), id(fs)
    return _generic_sources.get(name) or _generic_sources.setdefault(name, _generic(fs))


def _generic(fs: AbstractFileSystem) -> FileSource:
    if "FTPFileSystem" in class_names(fs):
        return generic.FTPSource(fs)
    if generic.is_archive_by_url(fs):
        return generic.ArchiveSource(fs, source_for(fs.of.fs), fs.of.path)
    return generic.GenericSource(fs)
