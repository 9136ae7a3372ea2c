"""The filesystem that ``ssdcache::`` reads, as this process is connected to it.

All questions about names and sizes go through `Target`, so that they are answered afresh, and the
copies are brought into line with the answers. Only within one call into Dask or fsspec does a
listing answer for its files: see `_this_call`.
"""

from __future__ import annotations

import asyncio
import glob
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from dask_hybrid.filecache import freshness, offline
from dask_hybrid.filecache.downloader import get_downloader
from dask_hybrid.filecache.offline import Infos
from dask_hybrid.filecache.settings import RemoteFile, Settings
from dask_hybrid.filecache.sources import generic
from dask_hybrid.filecache.sources.base import FileSource, class_names, on_shared_loop, reconnected

PREFIX = "ssdcache::"
_WEB_GLOB = re.compile(r"https?://[^/]*/[^?]*[*[]")  # There, "?" starts a query.
_MOST_LOCATED = 100_000
_PLANNERS = "dask_hybrid.filecache.", "fsspec.", "pyarrow.", "dask.bytes.", "dask.dataframe."
# The questions that an object's type answers, each with the types for which it is yes.
_TYPES = {"exists": ("file", "directory"), "isfile": ("file",), "isdir": ("directory",)}
# By the name of the filesystem's class, the sources that need nothing but the filesystem.
_SOURCES = {
    "AzureBlobFileSystem": "clouds:AzureSource",
    "GCSFileSystem": "clouds:GCSSource",
    "HfFileSystem": "clouds:HuggingFaceSource",
    "HTTPFileSystem": "http:HTTPSource",
    "LocalFileSystem": "generic:MountSource",
}

# By process and filesystem, since all who read one must take turns at the same source.
_generic_sources: WeakValueDictionary[tuple[int, int], FileSource] = WeakValueDictionary()


def without_prefix(path: Any) -> Any:
    """A path or a list of them, as the target takes it. A trailing slash stays."""
    if type(path) is not str:
        if isinstance(path, list | tuple):
            return [without_prefix(item) for item in path]
        path = stringify_path(path)
    return path.removeprefix(PREFIX).removeprefix("ssdcache://")


def has_wildcards(path: str) -> bool:
    if path.startswith(("http://", "https://")):
        return _WEB_GLOB.match(path) is not None
    return glob.has_magic(path)


def _this_call() -> dict[Target, Infos]:
    """Each target's latest listing in this call into a reader of Dask's or fsspec's.

    They list a folder, and then ask for each file's type, size and checksum in turn. A listing
    from within the call has every change that was complete before it. It is kept among the call's
    own variables, so that it ends with the call, and no other thread or later call can have it.
    """
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith(_PLANNERS):
        frame = frame.f_back
    return frame.f_locals.setdefault("<ssdcache listings>", {})


class Target:
    def __init__(self, fs: AbstractFileSystem, settings: Settings) -> None:
        self.settings = settings
        self._given_fs = fs
        self._source = source_for(on_shared_loop(fs), settings.connections)
        self._pid = os.getpid()
        self._located: dict[str, RemoteFile] = {}  # It saves a tenth of the time of a hit.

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

    def locate(self, path: Any) -> RemoteFile:
        source = self.source
        if type(path) is str and (known := self._located.get(path)) and known.source is source:
            return known
        stripped = self.strip(path)
        remote = RemoteFile(source, stripped, source.key(stripped), self.settings)
        if len(self._located) < _MOST_LOCATED:
            self._located[stripped] = remote
        return remote

    def pattern(self, path: Any) -> str | None:
        """The glob that `path` stands for, or None. A name that exists is never a pattern."""
        path = without_prefix(path)
        if not has_wildcards(path) or self._exists(path):
            return None
        parts = path.split("/")
        for depth in range(len(parts) - 1, 0, -1):  # Nor is a folder's.
            folder = "/".join(parts[:depth])
            if "[" in parts[depth - 1] and has_wildcards(folder) and self._exists(folder):
                return "/".join([glob.escape(folder), *parts[depth:]])
        return path

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call one of the target's own methods, with none of the listings that it remembers."""
        source = self.source
        with source.lock:
            source.forget_listings()
            result = getattr(source.fs, method)(*args, **kwargs)
            if method == "walk" and source.max_connections:  # It must not outlast the lock.
                return iter(list(result))
            return result

    def ask(self, method: str, path: Any, **kwargs: Any) -> Any:
        """Answer ``info``, ``exists``, ``isfile``, ``isdir``, ``checksum`` or ``ukey``."""
        remote = self.locate(path)
        if not kwargs and (answer := self._from_listing(method, remote.path)) is not None:
            return answer
        if (
            self.settings.check == "never"
            and (info := offline.info(remote))
            and offline.is_down(remote)
        ):
            return _answer(method, info)
        is_plain = method in _TYPES and not kwargs
        if is_plain and (answer := remote.source.quick_answer(method, remote.path)) is not None:
            return answer
        asked, answer = time.time(), self.call(method, without_prefix(path), **kwargs)
        if method == "info":
            self._observe([{**answer, "name": remote.path}], asked)
        return answer

    def listing(self, method: str, path: Any, **kwargs: Any) -> Any:
        """What ``ls``, ``find`` or ``glob`` gives with ``detail=True``."""
        remote = self.locate(path)
        is_plain = remote.source.is_remote and not any(kwargs.values())
        if is_plain and self.settings.check == "never":
            known = offline.listing(remote, method)
            if known is not None and offline.is_down(remote):
                wanted = ("file",) if method == "find" else _TYPES["exists"]
                known = {info["name"]: info for info in known.values() if info["type"] in wanted}
                return list(known.values()) if method == "ls" else known
        asked, found = time.time(), self.call(method, without_prefix(path), detail=True, **kwargs)
        infos = found if isinstance(found, dict) else {info["name"]: info for info in found}
        self._observe(infos.values(), asked)
        if is_plain and infos:
            offline.keep_listing(remote, method, infos)
        if remote.source.is_remote:
            _this_call()[self] = {name: info for name, info in infos.items() if info}
        return found

    def glob(self, path: Any, **kwargs: Any) -> Infos:
        path = without_prefix(path)
        if has_wildcards(path) and not (path := self.pattern(name := path)):
            return {self.strip(name): self.ask("info", name)}
        return self.listing("glob", path, **kwargs)

    def files_in(self, name: str) -> list[str] | None:
        """The files that a glob, or a folder with a trailing slash, stands for; else None."""
        if pattern := self.pattern(name):
            found = self.listing("glob", pattern)
        elif name.endswith("/"):
            found = self.listing("find", name)
        else:
            return None
        return sorted(path for path, info in found.items() if info["type"] != "directory")

    def write(self, changed: Iterable[str], method: str, *args: Any, **kwargs: Any) -> Any:
        """`call` a method that writes or deletes the paths in `changed`."""
        try:
            return self.call(method, *args, **kwargs)
        finally:  # A write that failed may have been partly done.
            self.outdate(changed)

    def outdate(self, paths: Iterable[str]) -> None:
        """Forget all that is known of objects that have been written or deleted."""
        _this_call().clear()
        remotes = [self.locate(path) for path in paths]
        self.settings.store.outdate([remote.key for remote in remotes])
        freshness.forget_listings(remotes)

    def _exists(self, path: str) -> bool:
        with suppress(Exception):  # Listing it will raise, if the trouble is real.
            if self.ask("exists", path):
                return True
        remote, downloader = self.locate(path), get_downloader()
        if "[" not in path or not remote.source.has_ranges:
            return False
        if self.settings.check == "never" and offline.is_down(remote):
            return False
        # `exists` also says no when it has failed, and `a[1]` as a pattern is another file.
        try:
            return bool(downloader.run(downloader.version(remote)))
        except Exception as error:
            if remote.source.retry_after(error) is not None:
                raise
        return False

    def _observe(self, infos: Iterable[Mapping[str, Any]], asked: float) -> None:
        files = (info for info in infos if info.get("type") == "file")
        version = self.source.listed_version
        freshness.observe(((self.locate(info["name"]), version(info)) for info in files), asked)

    def _from_listing(self, method: str, path: str) -> Any:
        """The answer from this call's listing, or None."""
        infos, fs = _this_call().get(self, {}), self.source.fs
        if path not in infos:
            return None
        # A filesystem's own checksum may not be made from its `info`.
        if method in ("checksum", "ukey") and (
            getattr(type(fs), method) is not getattr(AbstractFileSystem, method)
        ):
            return self.source.listed_digest(method, infos[path])
        if method not in _TYPES and infos[path].get("size") is None:
            self._add_sizes(infos)
        return _answer(method, infos[path]) if path in infos else None

    def _add_sizes(self, infos: Infos) -> None:
        """Ask at once for all the sizes that a listing lacks, as a web page of links does."""
        unsized = [name for name, info in infos.items() if info.get("size") is None]
        upcoming = iter([name for name in unsized if infos.pop(name)["type"] == "file"])
        found: Infos = {}

        async def work() -> None:
            for name in upcoming:
                with suppress(Exception):  # It is asked again by itself.
                    found[name] = await self.source.fs._info(name)

        async def all_at_once() -> None:
            await asyncio.gather(*(work() for _ in range(self.settings.connections)))

        asked = time.time()
        if self.source.fs.async_impl:
            get_downloader().run(all_at_once())
        self._observe(found.values(), asked)
        infos |= {name: info for name, info in found.items() if info.get("size") is not None}


def _answer(method: str, info: dict[str, Any]) -> Any:
    """The answer to a question of `Target.ask`, as fsspec would make it from `info`."""
    if method in _TYPES:
        return info["type"] in _TYPES[method]
    if not info["type"]:
        raise FileNotFoundError(info["name"])
    if method == "info":
        return dict(info)
    return getattr(AbstractFileSystem, method)(SimpleNamespace(info=lambda _: info), info["name"])


def source_for(fs: AbstractFileSystem, connections: int = 10) -> FileSource:
    """The source that reads `fs`, which must be usable in this process: see `reconnected`."""
    # By name, and imported late, so that no client library is loaded for another's sake.
    names = class_names(fs)
    if "S3FileSystem" in names:
        from dask_hybrid.filecache.sources.s3 import S3Source

        return S3Source(fs, connections)
    for kind in names & _SOURCES.keys():
        return resolve_name(f"dask_hybrid.filecache.sources.{_SOURCES[kind]}")(fs)
    name = os.getpid(), id(fs)
    return _generic_sources.get(name) or _generic_sources.setdefault(name, _generic(fs))


def _generic(fs: AbstractFileSystem) -> FileSource:
    if "FTPFileSystem" in class_names(fs):
        return generic.FTPSource(fs)
    if generic.is_archive_by_url(fs):
        return generic.ArchiveSource(fs, source_for(fs.of.fs), fs.of.path)
    return generic.GenericSource(fs)
