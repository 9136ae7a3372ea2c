"""The far side of the cache: bytes together with their version, from any fsspec filesystem."""

from __future__ import annotations

from fsspec import AbstractFileSystem

from dask_hybrid.filecache.sources.base import Source


def source_for(fs: AbstractFileSystem, connections: int = 10) -> Source:
    # By class name, so that neither aiohttp nor botocore is imported for the other's sake.
    families = {cls.__name__ for cls in type(fs).__mro__}
    if "HTTPFileSystem" in families:
        from dask_hybrid.filecache.sources.web import WebSource

        return WebSource(fs)
    if "S3FileSystem" in families:
        from dask_hybrid.filecache.sources.s3 import S3Source

        return S3Source(fs, connections)
    from dask_hybrid.filecache.sources.blocking import AnySource, MountSource

    return MountSource(fs) if "LocalFileSystem" in families else AnySource(fs)
