"""Doing without the source, under ``check="never"``. The reader and the target ask.

To open a data set, its reader lists folders and looks for files that are not there. So the store
keeps each listing, and each miss, beside the copies. They are used only while the source is down,
and a question that they cannot answer fails: zarr would take a wrong "no such file" for an empty
chunk. See `_is_unwritten`.
"""

from __future__ import annotations

import asyncio
import json
import re
import time
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from fsspec.utils import glob_translate

from dask_hybrid.core.storage import StoreUnavailableError
from dask_hybrid.core.storage.copies import FILE, LISTING, Copy, Entry
from dask_hybrid.filecache import freshness
from dask_hybrid.filecache.downloader import get_downloader
from dask_hybrid.filecache.settings import RemoteFile

Infos = dict[str, dict[str, Any]]  # by name

_SILENCE = 5.0  # seconds after which a source is down; clients retry for minutes by themselves
_STAYS_DOWN = 60.0  # seconds for which it is then not asked about anything that is remembered


def is_down(remote: RemoteFile) -> bool:
    """Whether the source gives no answer about this object, or has lately given none."""
    source, host = remote.source, urlsplit(remote.path).netloc
    if time.monotonic() < source.down_until.get(host, 0):
        return True
    try:
        get_downloader().run(asyncio.wait_for(source.version(remote.path), _SILENCE))
    except Exception as error:
        if source.retry_after(error) is not None:
            source.down_until[host] = time.monotonic() + _STAYS_DOWN
            return True
    return False


def copy(remote: RemoteFile) -> Copy | None:
    """Open a copy that the source is not there to confirm, or raise if the file was missing."""
    if remote.settings.check != "never":
        return None
    entry = remote.stored_entry()
    if not (entry or _is_unwritten(remote)) or not is_down(remote):
        return None
    if not entry or entry.kind != FILE:
        raise FileNotFoundError(remote.path)
    return remote.store.open(entry)


def _is_unwritten(remote: RemoteFile) -> bool:
    """Whether a listing shows that a part of a zarr store, never asked for, was not there.

    A listing may be old, and a web page may leave out any link. So it speaks for metadata only
    beside other metadata, and for a chunk only if it has the very metadata that the reader has.
    """
    if not (tree := _tree_above(remote)) or remote.path in tree:
        return False
    folder, _, name = remote.path.rpartition("/")
    if name in freshness.ZARR_METADATA:
        return any(f"{folder}/{each}" in tree for each in freshness.ZARR_METADATA)
    agreements = [
        entry.tag and entry.tag == tree.get(path, {}).get("version")
        for path, entry in freshness.zarr_metadata_above(remote).items()
    ]
    return remote.source.lists_all and bool(agreements) and all(agreements)


def keep_listing(remote: RemoteFile, method: str, infos: Infos) -> None:
    """Remember what ``ls``, ``glob`` or a whole ``find`` gave for this path."""
    folder = remote.path.rstrip("/").rpartition("/")[0]
    shared, version = re.split(r"[*?[]", folder)[0], remote.source.listed_version
    # No host, and no query of a URL, comes onto the disk.
    rows = [
        (name.removeprefix(shared), info.get("type", "file"), info.get("size"), version(info).tag)
        for name, info in infos.items()
        if name.startswith(shared) and not ("://" in shared and "?" in name)
    ]
    with suppress(StoreUnavailableError):
        data = json.dumps([len(shared), rows]).encode()
        remote.store.put(
            remote.listing_key(method, remote.path), LISTING, [data], remote.settings.budget
        )


def listing(remote: RemoteFile, method: str) -> Infos | None:
    """What ``ls``, ``glob`` or ``find`` would give for this path, if that is known."""
    path = remote.path.rstrip("/")
    if found := _kept(remote, method, path):
        return found
    if not (tree := _kept(remote, "find", path) or _tree_above(remote)):
        return None
    below = {"ls": f"{re.escape(path)}/[^/]+$", "find": f"{re.escape(path)}/."}
    pattern = re.compile(below.get(method) or glob_translate(path))
    return {name: info for name, info in tree.items() if pattern.match(name)}


def info(remote: RemoteFile) -> dict[str, Any] | None:
    """The type and size of what is at this path, if that is known. Nothing there has type None."""
    path = remote.path.rstrip("/")
    entry = remote.stored_entry()
    if entry and entry.kind == FILE:
        return {"name": path, "type": "file", "size": entry.size, "version": entry.tag}
    if inside := _kept(remote, "ls", path) or _kept(remote, "find", path):
        return inside.get(path, {"name": path, "type": "directory", "size": 0})
    absent = {"name": path, "type": None}
    if (tree := _tree_above(remote)) is not None:
        return tree.get(path, absent)
    return absent if entry or _kept(remote, "glob", path) is not None else None


def _tree_above(remote: RemoteFile) -> Infos | None:
    """All that is in the nearest folder above the object that was once listed to the bottom."""
    return next(filter(None, (_kept(remote, "find", each) for each in remote.folders)), None)


def _kept(remote: RemoteFile, method: str, path: str) -> Infos | None:
    with suppress(StoreUnavailableError):
        if entry := remote.store.lookup(remote.listing_key(method, path)):
            return _loaded(entry, path, is_tree=method == "find")
    return None


@lru_cache(16)
def _loaded(entry: Entry, path: str, is_tree: bool) -> Infos:
    with closing(Copy(entry)) as file:
        length, rows = json.loads(file.read(0, entry.size))
    infos: Infos = {}
    for rest, kind, size, tag in rows:
        name = path[:length] + rest
        folder = name.rstrip("/")
        infos[folder] = {"name": name, "type": kind, "size": size, "version": tag}
        while len(folder := folder.rpartition("/")[0]) > len(path) and is_tree:
            infos.setdefault(folder, {"name": folder, "type": "directory", "size": 0})
    return infos
