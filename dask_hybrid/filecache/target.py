"""The filesystem that ``ssdcache::`` reads, as this process is connected to it.

All the `SSDCacheFileSystem` objects that have the same options share one `Target`. Their questions
about names and sizes go through it, so that none is answered from a listing that the target made
before the data set was opened.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from fsspec import AbstractFileSystem
from fsspec.transaction import Transaction
from fsspec.utils import stringify_path

from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.reader import Reader
from dask_hybrid.filecache.settings import RemoteFile, Settings
from dask_hybrid.filecache.sources import source_for
from dask_hybrid.filecache.sources.base import FileSource, on_shared_loop, reconnected
from dask_hybrid.filecache.url_loop import UrlLoop

PREFIX = "ssdcache::"
_WILDCARD = re.compile(r"[*?[]")
_WEB_GLOB = re.compile(r"https?://[^/]*/[^?]*[*[]")  # There, "?" starts a query.
_MOST_LOCATED = 100_000
_LONG_LISTING = 16  # files; see `Target.has_current_listing`
_PAUSE = 1.0  # seconds without a call after which a listing is no longer current


def without_prefix(path: Any) -> Any:
    """A path or a list of them, as the target takes it. A trailing slash stays."""
    if type(path) is not str:
        if isinstance(path, list | tuple):
            return [without_prefix(item) for item in path]
        path = stringify_path(path)
    return path.removeprefix(PREFIX).removeprefix("ssdcache://")


@dataclass
class Opening:
    """The last time that a URL was opened as a data set, as other processes are told of it.

    All the filesystems made from that URL share one, since Dask may put an earlier filesystem in
    the place of an equal one.
    """

    path: str | None  # None for a filesystem that was not made from a URL
    #: New at each opening. A process that has not met it checks its copies.
    token: bytes | None = None


class Target:
    def __init__(self, fs: AbstractFileSystem, settings: Settings) -> None:
        self.settings = settings
        self._given_fs = fs
        self._source = source_for(on_shared_loop(fs), settings.connections)
        self._pid = os.getpid()
        self._located: dict[str, RemoteFile] = {}  # It saves a tenth of the time of a hit.
        # fsspec's idiom is to open URLs inside `with fs.transaction`, so its state is shared too.
        self.transaction: Transaction | None = None
        self.in_transaction = False
        #: No listing that the target remembers is older than this.
        self.listed_at = 0.0
        self._listing_serves_until = 0.0
        self.openings: WeakValueDictionary[str | None, Opening] = WeakValueDictionary()
        self.url_loop = UrlLoop(self.locate)

    @property
    def source(self) -> FileSource:
        """The source. A forked child connects anew, so as not to share sockets and files."""
        if self._pid != os.getpid():
            self._source = source_for(reconnected(self._given_fs), self.settings.connections)
            self._pid = os.getpid()
        return self._source

    def strip(self, path: Any) -> Any:
        """A path or a list of them in the target's own form."""
        if isinstance(path, list):
            return [self.strip(item) for item in path]
        return self._given_fs._strip_protocol(without_prefix(path))

    def is_glob(self, path: str) -> bool:
        path = without_prefix(path)
        if path.startswith(("http://", "https://")):
            return _WEB_GLOB.match(path) is not None
        return _WILDCARD.search(path) is not None

    def files_in(self, pattern: str, asked: float) -> list[str]:
        """The files that a glob, or a folder with a trailing slash, stands for at time `asked`."""
        freshness.record_opening(self.root_of(pattern), asked)
        found = self.call(
            "find" if pattern.endswith("/") else "glob", self.strip(pattern), detail=True
        )
        self.observe(found.values(), asked)
        return sorted(path for path, info in found.items() if info["type"] != "directory")

    def root_of(self, path: Any) -> str:
        """`path` in the target's form, or for a glob, the folder that has all its matches."""
        path = self.strip(path) if path else ""
        if self.is_glob(path):
            path = _WILDCARD.split(path)[0].rpartition("/")[0]
        return path.rstrip("/")

    def locate(self, path: Any) -> RemoteFile:
        source = self.source
        if type(path) is str and (known := self._located.get(path)) and known.source is source:
            return known
        path = self.strip(path)
        remote = RemoteFile(source, path, source.key(path), self.settings)
        if len(self._located) < _MOST_LOCATED:
            self._located[path] = remote
        return remote

    def reader(self, path: Any, opened_at: float) -> Reader:
        self._listing_serves_until = 0
        if not opened_at:
            return Reader(self.locate, path)
        return Reader(lambda path: self.locate(path)._replace(opened_at=opened_at), path)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call one of the target's own methods."""
        source, now = self.source, time.time()
        with source.lock:
            if not freshness.latest_opening() <= self.listed_at <= now:
                source.forget_listings()
                self.listed_at = now
            result = getattr(source.fs, method)(*args, **kwargs)
            if now < self._listing_serves_until:
                self._listing_serves_until = time.time() + _PAUSE
            if method == "walk" and source.max_connections:  # It must not outlast the lock.
                return iter(list(result))
            return result

    def observe(self, listing: Iterable[Mapping[str, Any]], at: float) -> None:
        """Bring copies into line with what the target has said of these files."""
        files = [info for info in listing if info.get("type") == "file"]
        for info in files:
            freshness.observe_listing(
                self.locate(info["name"]), at, self.source.listed_version(info)
            )
        if len(files) > _LONG_LISTING:
            self._listing_serves_until = time.time() + _PAUSE

    def has_current_listing(self) -> bool:
        """Whether a long listing has only just been made, and may answer for each of its files.

        Dask's readers list a folder, and then ask for the size of each file in turn.
        """
        return self.settings.check != "always" and time.time() < self._listing_serves_until

    def drop(self, paths: Iterable[str]) -> None:
        """Forget the copies of objects that have been written or deleted."""
        keys = [self.locate(path).key for path in paths]
        for key in keys:
            freshness.invalidate(key)
        self.settings.store.discard(keys)
