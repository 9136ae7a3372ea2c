"""Versions of files, folders and globs on fsspec filesystems."""

from __future__ import annotations

import glob
import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import fsspec

from dask_hybrid.resultcache.fingerprint import local, names
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable, redact

_LIST_FROM = 8  # files asked of one folder, after which listing it is likely to be quicker
_NEVER_FRESH = {"blockcache", "cached", "filecache", "simplecache"}
_HAVE_BUCKETS = {"s3", "gs", "gcs", "abfs", "az", "oss"}
_TAGS = ("ETag", "etag", "generation", "md5Hash", "sha", "blob_id")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "modificationTime", "created")
_members: dict[str, set[str]] = {}  # of each folder behind ssdcache::, when last listed


class Place(NamedTuple):
    filesystem: Any
    path: str
    #: A string that merely travels with the filesystem, and may be no path at all.
    guessed: bool = False

    @property
    def url(self) -> str:
        return redact(self.filesystem.unstrip_protocol(self.path))

    @property
    def key(self) -> tuple[int, str]:
        return id(self.filesystem), self.path


def protocols(filesystem: Any) -> set[str]:
    protocol = filesystem.protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)


def underlying(filesystem: Any, path: str) -> tuple[Any, str]:
    """The place whose version decides what `path` reads as. None is the local filesystem."""
    from fsspec.archive import AbstractArchiveFileSystem

    kinds = protocols(filesystem)
    if hasattr(filesystem, "sync_fs"):
        return underlying(filesystem.sync_fs, path)
    if "file" in kinds:
        return None, path.removeprefix("file://")
    if "dir" in kinds:
        return underlying(filesystem.fs, filesystem._join(path))
    if isinstance(filesystem, AbstractArchiveFileSystem) and hasattr(filesystem.of, "fs"):
        return underlying(filesystem.of.fs, filesystem.of.path)
    if kinds & _NEVER_FRESH or hasattr(filesystem, "_check_cache"):
        raise Unfingerprintable(
            f"fsspec's {type(filesystem).__name__} may serve an old copy of a file; use ssdcache::"
        )
    if isinstance(filesystem, AbstractArchiveFileSystem) or "reference" in kinds:
        raise Unfingerprintable(
            f"the files behind a {type(filesystem).__name__} cannot be traced; read them by URL"
        )
    if getattr(filesystem, "asynchronous", False):  # it belongs to zarr's event loop
        options = {k: v for k, v in filesystem.storage_options.items() if k != "loop"}
        options["asynchronous"] = False
        filesystem = type(filesystem)(*filesystem.storage_args, **options)
    return filesystem, path and filesystem._strip_protocol(path)


def serves(filesystem: Any, url: str) -> bool:
    return url.partition(":")[0] in protocols(filesystem) | protocols(_origin(filesystem))


def place_at(url: str, options: dict[str, Any]) -> Place:
    while url.startswith(("zip:", "tar:", "libarchive:")) and "::" in url:
        url = url.partition("::")[2]  # the archive's version covers its members
    if not names.is_url(url):
        return Place(None, url.removeprefix("file://"))
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except Exception as error:
        raise _unreachable(url, error) from None
    filesystem, path = underlying(filesystem, path)
    return Place(filesystem, path if "%" in path else names.without_fields(path))


def place_on(filesystem: Any, url: str) -> Place:
    return Place(filesystem, names.without_fields(filesystem._strip_protocol(url)))


def guess(filesystem: Any, text: str) -> Place | None:
    """`text` as a path on `filesystem`, if it could be one."""
    origin = _origin(filesystem)
    if _is_web(origin) or "\n" in text or not names.has_word(text):
        return None
    if protocols(origin) & _HAVE_BUCKETS and not re.match(r"/?[\w.-]{3,}/", text):
        return None
    path = filesystem._strip_protocol(names.without_fields(text))
    return Place(filesystem, path, guessed=True) if names.looks_like_path(text) else None


def version(filesystem: Any, path: str) -> str | None:
    """The version of a file, a folder or all that a glob matches; None if there is nothing.

    Asks afresh, and makes ``ssdcache::`` serve what it finds.
    """
    return _version(Place(filesystem, path), refresh_cache=True)


class Lookups:
    """The versions found in one planning run."""

    def __init__(self) -> None:
        self._versions: dict[tuple[int, str], str | Unfingerprintable | None] = {}
        self._asked: Counter[tuple[int, str]] = Counter()
        self._alive: dict[int, Any] = {}

    def unknown(self, places: Iterable[Place]) -> list[Place]:
        """Those of `places` that must be asked for one by one, once busy folders are listed."""
        wanted = {place.key: place for place in places if place.key not in self._versions}
        for place in wanted.values():
            self._alive[id(place.filesystem)] = place.filesystem
            folder = Place(place.filesystem, place.path.rpartition("/")[0])
            self._asked[folder.key] += 1
            if self._asked[folder.key] == _LIST_FROM and not _is_web(_origin(place.filesystem)):
                self._list(folder)
        return [place for key, place in wanted.items() if key not in self._versions]

    def prepare(self, place: Place) -> None:
        if place.key not in self._versions:
            try:
                self._versions[place.key] = _version(place, refresh_cache=False)
            except Unfingerprintable as refusal:
                self._versions[place.key] = refusal

    def version(self, place: Place) -> str | None:
        self.prepare(place)
        found = self._versions[place.key]
        if isinstance(found, Unfingerprintable):
            raise Unfingerprintable(str(found))
        return found

    def _list(self, folder: Place) -> None:
        origin = _origin(folder.filesystem)
        if not folder.path or not protocols(origin) & _HAVE_BUCKETS:
            return  # elsewhere, a listing may describe a file differently
        with suppress(Exception):  # listing may be forbidden where reading is not
            origin.invalidate_cache()
            for entry in origin.ls(folder.path, detail=True):
                if entry["type"] == "file" and (stamp := _stamp(entry)):
                    self._versions.setdefault((id(folder.filesystem), entry["name"]), stamp)


def _version(place: Place, *, refresh_cache: bool) -> str | None:
    filesystem, path, origin = place.filesystem, place.path, _origin(place.filesystem)
    try:
        if _is_web(origin):
            return _web_version(place)
        origin.invalidate_cache()
        files = _files(origin, path)
        if not (files or place.guessed or refresh_cache) and protocols(origin) & _HAVE_BUCKETS:
            # Without its bucket, this is probably not the server that the step reads from.
            origin.info(path.partition("/")[0])
        if refresh_cache and origin is not filesystem:
            _refresh(place, set(files))
    except Unfingerprintable:
        raise
    except Exception as error:
        if place.guessed and isinstance(error, PermissionError):
            return None  # the step could not read it either
        raise _unreachable(place.url, error) from None
    stamps = {name: _stamp(entry) for name, entry in files.items()}
    if None in stamps.values():
        raise _unversioned(place)
    if list(stamps) == [path]:
        return stamps[path]
    if len(stamps) > local.MOST_FILES:
        raise Unfingerprintable(
            f"{place.url} holds more than {local.MOST_FILES:,} files, too many to watch; pass"
            " the step the files that it reads"
        )
    return hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest() if stamps else None


def _files(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
    if not path.strip("/*"):
        raise Unfingerprintable(
            f"the code builds {min(protocols(filesystem))}:// URLs as it runs, so they cannot be"
            " watched; pass them as arguments or as the elements of the collection"
        )
    try:
        found = {path: filesystem.info(path)}
    except FileNotFoundError:
        found = filesystem.glob(path, detail=True) if glob.has_magic(path) else {}
    files: dict[str, dict[str, Any]] = {}
    for name, entry in found.items():
        is_folder = entry["type"] == "directory"
        files.update(filesystem.find(name, detail=True) if is_folder else {name: entry})
    return files


def _refresh(place: Place, paths: set[str]) -> None:
    """Tell ``ssdcache::`` of these files, and of those that are gone: zarr deletes empty chunks."""
    from dask_hybrid.filecache.versions import version_on
    from dask_hybrid.resultcache.fingerprint.inputs import concurrently

    def ask(path: str) -> None:
        with suppress(FileNotFoundError):
            version_on(place.filesystem, path)

    earlier = _members.get(place.url, set())
    concurrently(ask, list(paths | earlier) or [place.path])
    if earlier or paths - {place.path}:
        _members[place.url] = paths


def _web_version(place: Place) -> str:
    from dask_hybrid.filecache.versions import version_on

    address = place.path.partition("?")[0]
    found = None
    if address.count("/") > 2 and not address.endswith("/") and "*" not in place.path:
        with suppress(FileNotFoundError):
            found = version_on(place.filesystem, place.path)
            if found is None:
                raise _unversioned(place)
    if found is None:
        # HTTP has no listings, so what is not a file may be the start of many files' names.
        raise Unfingerprintable(
            f"{place.url} is not a file, and the files under it cannot be listed; pass the step"
            " whole URLs"
        )
    return found


def _stamp(entry: dict[str, Any]) -> str | None:
    if tag := next(filter(None, map(entry.get, _TAGS)), None):
        return f"{tag} {entry.get('size')}".replace('"', "")
    time = next(filter(None, map(entry.get, _TIMES)), None)
    if hasattr(time, "timestamp"):
        time = time.timestamp()  # type: ignore[union-attr]
    if time and "ino" in entry:  # the local filesystem, behind ssdcache::
        return local.version(entry["name"])
    return f"{time} {entry.get('size')}" if time else None


def _origin(filesystem: Any) -> Any:
    return _origin(filesystem.fs) if "ssdcache" in protocols(filesystem) else filesystem


def _is_web(filesystem: Any) -> bool:
    return "http" in protocols(filesystem)


def _unversioned(place: Place) -> Unfingerprintable:
    return Unfingerprintable(
        f"{place.url} has no ETag or modification time, so a change would go unnoticed; copy it"
        " to storage that has one"
    )


def _unreachable(url: str, error: Exception) -> Unfingerprintable:
    cause = redact(f"{type(error).__name__}: {error}")[:200]
    return Unfingerprintable(f"the version of {redact(url)} cannot be looked up ({cause})")
