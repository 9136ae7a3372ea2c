"""The digests of data and files that a stream's state of version 1 holds.

They are needed only to tell that such a state is of the data in hand, so they must stay as they
were written.
"""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from dask_hybrid._compat import DataNode, GraphNode
from dask_hybrid.graph.files import zarr_slices
from dask_hybrid.graph.protocols import Key
from dask_hybrid.hashing import distributions
from dask_hybrid.hashing.errors import UnhashableError, redact
from dask_hybrid.hashing.hasher import Hasher
from dask_hybrid.hashing.mentions import gather
from dask_hybrid.resultcache import filesystems
from dask_hybrid.resultcache.fingerprints import rule_for
from dask_hybrid.resultcache.recording.names import is_url, local_paths, locate
from dask_hybrid.resultcache.sources import concurrently

_SCHEME = f"1 {distributions.PYTHON}".encode()
_TAGS = ("ETag", "etag", "generation", "md5Hash", "sha", "blob_id")
_TIMES = ("LastModified", "last_modified", "mtime", "updated", "modificationTime", "created")

Place = tuple[Any, str]  # a filesystem, where None is the local one, and a path


class _ItemByItemHasher(Hasher):
    def add_at_once(self, items: Collection[Any]) -> bool:
        return False


class LegacyDigests:
    """The digests for one signature."""

    def __init__(self) -> None:
        self._hasher = _ItemByItemHasher(rule_for)

    def of_value(self, value: Any) -> str:
        """The digest of data such as an array or a table, or else the name of its type."""
        try:
            return self._hasher.hash(value, salt=_SCHEME).digest.hex()
        except UnhashableError:
            return type(value).__name__

    def files(self, readers: Iterable[tuple[Key, GraphNode]]) -> dict[Key, list[Any]]:
        """For each of Dask's own tasks, in order, the files behind it, with their versions."""
        tasks = dict(readers)
        behind: dict[Key, dict[Place, None]] = {}
        for key, task in tasks.items():
            if all(need in behind for need in task.dependencies):
                with suppress(UnhashableError):
                    inherited = (place for need in task.dependencies for place in behind[need])
                    behind[key] = dict.fromkeys([*inherited, *self._places(task, tasks)])
        places = list({place: None for each in behind.values() for place in each})
        versions = dict(zip(places, concurrently(_url_and_version, places), strict=True))
        return {
            key: sorted({found for place in each if (found := versions[place])})
            for key, each in behind.items()
            if not isinstance(tasks[key], DataNode)
        }

    def _places(self, task: GraphNode, tasks: dict[Key, GraphNode]) -> Iterator[Place]:
        mentions = gather(self._hasher.hash(task).notes)
        yield from mentions.handles
        for text in mentions.strings:
            if is_url(text):
                yield locate(text, mentions)
            elif "/" in text:
                yield from ((fs, fs._strip_protocol(text)) for fs in mentions.filesystems)
        words = (text for text in mentions.strings if text.isalnum())
        yield from ((None, path) for path in (*words, *local_paths(mentions.strings)))
        for array, keys in zarr_slices(task, tasks.get):
            store = array.store
            for name in (f"{array.path}/{key}".lstrip("/") for key in keys):
                if hasattr(store, "fs"):
                    yield filesystems.underlying(store.fs, f"{store.path}/{name}")
                elif hasattr(store, "root"):
                    yield None, str(store.root / name)


def _url_and_version(place: Place) -> tuple[str, str] | None:
    filesystem, path = place
    try:
        if filesystem is None:
            url, version = os.path.abspath(path), _local_version(path)
        else:
            url, version = redact(filesystem.unstrip_protocol(path)), _remote_version(*place)
    except Exception:  # A string that is no path can raise anything.
        return None
    return (url, version) if version else None


def _local_version(path: str) -> str | None:
    if os.path.isfile(path):
        return _stamp(path)
    pending = (
        [path] if os.path.exists(path) else glob.glob(path, recursive=True, include_hidden=True)
    )
    stamps = []
    for each in pending:
        if os.path.isdir(each):
            stamps.append(f"{each}\0{os.path.realpath(each)}")
            pending += [os.path.join(each, name) for name in os.listdir(each)]
        else:
            stamps.append(f"{each}\0{_stamp(each)}")
    return (
        hashlib.sha256(os.fsencode("\0".join(sorted(stamps)))).hexdigest()[:32] if stamps else None
    )


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def _remote_version(filesystem: Any, path: str) -> str | None:
    from dask_hybrid.filecache.versions import version_on

    origin = filesystems.origin(filesystem)
    if "http" in filesystems.protocols(origin):
        return version_on(filesystem, path)
    origin.invalidate_cache()
    stamps = {name: _listed_stamp(entry) for name, entry in origin.find(path, detail=True).items()}
    if list(stamps) in ([], [path]):
        return stamps.get(path)
    return hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest()


def _listed_stamp(entry: dict[str, Any]) -> str:
    if tag := next(filter(None, map(entry.get, _TAGS)), None):
        return f"{tag} {entry.get('size')}".replace('"', "")
    if "ino" in entry:  # the local filesystem, behind ssdcache::
        return _stamp(entry["name"])
    time: Any = next(filter(None, map(entry.get, _TIMES)), None)
    return f"{time.timestamp() if hasattr(time, 'timestamp') else time} {entry.get('size')}"
