"""The version of an object as its source has it now, for whatever must notice a change."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from dask_hybrid import config
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.download.downloader import downloader
from dask_hybrid.filecache.download.transfer import ask_version
from dask_hybrid.filecache.filesystem import SSDCacheFileSystem
from dask_hybrid.filecache.sources import source_for
from dask_hybrid.filecache.sources.base import Source, Version
from dask_hybrid.filecache.sources.blocking import version_of_file
from dask_hybrid.storage.errors import StoreUnavailableError


def current_version(
    url_or_path: str | os.PathLike[str], storage_options: dict[str, Any] | None = None
) -> str | None:
    """A string that changes whenever the object does, asked of its source afresh.

    None if the source offers nothing trustworthy, or for a local folder; FileNotFoundError if
    there is no such object. After a call for an ``ssdcache::`` URL, this process reads no older
    version, whatever ``hybrid.cache.check`` says.
    """
    url = os.fspath(url_or_path)
    if "://" not in url and "::" not in url:
        return _text(version_of_file(os.path.expanduser(url)))
    return version_on(*fsspec.core.url_to_fs(url, **(storage_options or {})))


def version_on(fs: AbstractFileSystem, path: str) -> str | None:
    """`current_version` for a path on a filesystem."""
    fs = getattr(fs, "sync_fs", fs)  # zarr wraps a blocking filesystem.
    if not isinstance(fs, SSDCacheFileSystem):
        if isinstance(fs, LocalFileSystem):
            return _text(version_of_file(fs._strip_protocol(path)))
        if "target_protocol" in fs.storage_options or hasattr(fs, "cached_files"):
            return None  # Another cache, or an archive, reads what it saw earlier.
        retries, timeout = config.get("cache.retries"), config.get("cache.timeout")
        return _text(_ask(source_for(fs), fs._strip_protocol(path), retries, timeout))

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
        if entry and version.tag and not version.matches(entry.tag, entry.size):
            settings.store.remove(entry.id)
    return _text(version)


def _ask(source: Source, path: str, retries: int, timeout: float) -> Version:
    return downloader().run(ask_version(source, path, retries, timeout))


def _text(version: Version) -> str | None:
    return None if version.tag is None else f"{version.tag}:{version.size}"
