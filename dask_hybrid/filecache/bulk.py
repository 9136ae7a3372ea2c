"""Reading many ranges or files at once, and saving objects as local files."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, TypeVar

from fsspec.callbacks import Callback
from fsspec.utils import isfilelike

from dask_hybrid.filecache.reader import Reader
from dask_hybrid.filecache.settings import Remote
from dask_hybrid.storage.errors import ObjectChangedError

if TYPE_CHECKING:
    from dask_hybrid.filecache.filesystem import SSDCacheFileSystem

T = TypeVar("T")

_CHUNK = 4 << 20


def side_by_side(function: Callable[[T], Any], items: Sequence[T], threads: int) -> list[Any]:
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, thread_name_prefix="ssdcache") as pool:
        return list(pool.map(function, items))


def read_ranges(
    locate: Callable[[str], Remote], ranges: list[tuple[str, Any, Any]], on_error: str
) -> list[Any]:
    """The bytes of each ``(path, start, end)``. All those of one path are of one version."""
    versions: dict[str, Any] = {}

    def read(item: tuple[str, Any, Any]) -> bytes | Exception:
        path, start, end = item
        try:
            with closing(Reader(locate, path)) as reader:
                data = reader.read(start, end)
                if versions.setdefault(path, reader.found.version) != reader.found.version:
                    raise ObjectChangedError(f"{path} changed while it was being read")
                return data
        except Exception as error:
            if on_error == "raise":
                raise
            return error

    return side_by_side(read, ranges, locate(ranges[0][0]).settings.connections) if ranges else []


def save(fs: SSDCacheFileSystem, path: str, destination: Any, callback: Callback) -> None:
    """Write an object to a local path or an open file; for a folder, make one."""
    if path.endswith("/") and not isfilelike(destination):
        return os.makedirs(destination, exist_ok=True)
    try:
        reader = Reader(fs._locate, path)
    except (FileNotFoundError, IsADirectoryError):
        if isfilelike(destination) or not fs.isdir(path):
            raise
        return os.makedirs(destination, exist_ok=True)
    with closing(reader), ExitStack() as stack:
        data = reader.read(0, _CHUNK)
        callback.set_size(reader.size)
        if not isfilelike(destination):
            if os.path.exists(destination) and _same_file(fs._locate(path).path, destination):
                raise shutil.SameFileError(f"{path} and {destination} are the same file.")
            os.makedirs(os.path.dirname(os.path.abspath(destination)), exist_ok=True)
            destination = stack.enter_context(open(destination, "wb"))
        at = 0
        while data:
            destination.write(data)
            callback.relative_update(len(data))
            at += len(data)
            data = reader.read(at, at + _CHUNK)


def _same_file(path: str, other: str) -> bool:
    return os.path.isabs(path) and os.path.exists(path) and os.path.samefile(path, other)
