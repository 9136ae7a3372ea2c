"""The version of an object on any fsspec filesystem, as it is now. The result cache asks."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from dask_hybrid import config
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.downloader import downloader
from dask_hybrid.filecache.download.transfer import ask_version
from dask_hybrid.filecache.filesystem import SSDCacheFileSystem
from dask_hybrid.filecache.sources import source_for
from dask_hybrid.filecache.sources.base import Source
from dask_hybrid.storage.errors import StoreUnavailableError
from dask_hybrid.storage.versions import Version, file_version


def version_on(fs: AbstractFileSystem, path: str) -> str | None:
    """A string that changes whenever the object does, asked of its source afresh.

    None if the source offers nothing trustworthy. It raises as reading would, such as
    FileNotFoundError. After a call for an ``ssdcache::`` filesystem, this process reads no older
    version, whatever ``hybrid.cache.check`` says.
    """
    fs = getattr(fs, "sync_fs", fs)  # zarr wraps a blocking filesystem.
    if not isinstance(fs, SSDCacheFileSystem):
        if isinstance(fs, LocalFileSystem):
            return file_version(fs._strip_protocol(path)).text
        if "target_protocol" in fs.storage_options or hasattr(fs, "cached_files"):
            return None  # Another cache, or an archive, reads what it saw earlier.
        retries, timeout = config.get("cache.retries"), config.get("cache.timeout")
        return _ask(source_for(fs), fs._strip_protocol(path), retries, timeout).text

    source, path, key, settings = fs._locate(path)
    asked = time.time()
    try:
        version = _ask(source, path, settings.retries, settings.timeout)
    except BaseException:
        freshness.invalidate(key)
        raise
    freshness.record(key, freshness.Sighting(asked, version, source.viewer))
    with suppress(StoreUnavailableError):
        entry = settings.store.lookup(key)
        if entry and version.tag and not version.matches(Version(entry.tag, entry.size)):
            settings.store.remove(entry.id)
    return version.text


def listed_version(fs: AbstractFileSystem, info: dict[str, Any]) -> str | None:
    """`version_on` without a request, from a file's entry in a fresh ``ls`` or ``find`` of `fs`.

    None if the entry does not tell, as for a local file. Then ask `version_on`.
    """
    fs = getattr(fs, "sync_fs", fs)
    source = (
        fs._locate(info["name"]).source if isinstance(fs, SSDCacheFileSystem) else source_for(fs)
    )
    return source.listed_version(info).text


def _ask(source: Source, path: str, retries: int, timeout: float) -> Version:
    return downloader().run(ask_version(source, path, retries, timeout))
