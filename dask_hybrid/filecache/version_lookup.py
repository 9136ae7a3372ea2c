"""The version of an object on any fsspec filesystem, as it is now. The result cache asks."""

from __future__ import annotations

from typing import Any

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.local import LocalFileSystem

from dask_hybrid.core.storage.versions import file_version
from dask_hybrid.filecache.downloader import get_downloader
from dask_hybrid.filecache.filesystem import SSDCacheFileSystem
from dask_hybrid.filecache.settings import parse_options
from dask_hybrid.filecache.target import Target


def version_on(fs: AbstractFileSystem, path: str) -> str | None:
    """A string that changes whenever the object does, asked of its source afresh.

    None if the source offers nothing trustworthy. It raises as reading would, such as
    FileNotFoundError. After a call for an ``ssdcache::`` filesystem, this process reads no older
    version, whatever ``hybrid.cache.check`` says.
    """
    fs = getattr(fs, "sync_fs", fs)  # zarr wraps a blocking filesystem.
    if isinstance(fs, LocalFileSystem):
        return file_version(fs._strip_protocol(path)).text
    if _may_be_behind(fs):
        return None
    is_cached = isinstance(fs, SSDCacheFileSystem)
    remote, downloader = _target_of(fs).locate(path), get_downloader()
    try:
        version = downloader.run(downloader.version(remote))
    except BaseException:
        if is_cached:
            remote.store.doubt([remote.key])
        raise
    if is_cached:
        entry = remote.stored_entry()
        if not (entry and version.matches(entry.version)):
            remote.store.outdate([remote.key])
    return version.text


def listed_version(fs: AbstractFileSystem, info: dict[str, Any]) -> str | None:
    """`version_on` without a request, from a file's entry in a fresh ``ls`` or ``find`` of `fs`.

    None if the entry does not tell, as for a local file. Then ask `version_on`.
    """
    fs = getattr(fs, "sync_fs", fs)
    if _may_be_behind(fs):
        return None
    return _target_of(fs).source.listed_version(info).text


def _may_be_behind(fs: AbstractFileSystem) -> bool:
    """Whether `fs` is another cache, or an archive, and so reads what it saw earlier."""
    return not isinstance(fs, SSDCacheFileSystem) and (
        isinstance(fs, AbstractArchiveFileSystem)
        or "target_protocol" in fs.storage_options
        or hasattr(fs, "cached_files")
    )


def _target_of(fs: AbstractFileSystem) -> Target:
    if isinstance(fs, SSDCacheFileSystem):
        return fs._target
    settings, _ = parse_options({})
    return Target(fs, settings)
