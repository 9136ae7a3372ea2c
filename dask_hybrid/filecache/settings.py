"""The filesystem's options, checked, and one object to be read under them.

`filesystem` makes the settings, and every module below it is handed a `RemoteFile`.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from dask_hybrid.core import config
from dask_hybrid.core.storage.copies import Entry
from dask_hybrid.core.storage.store import SpaceBudget, Store, store_at
from dask_hybrid.filecache.sources.base import FileSource

_OWN = ("cache_storage", "max_size", "min_free", "check", "connections", "retries", "timeout")
# Options of fsspec's own caches. Those that cannot work here have the remedy.
_ADOPTED = ("check_files", "expiry_time", "cache_check")
_LOCAL_PATHS = "For a local path with the file's own name, use fsspec.open_local or fs.local_path."
_REFUSED = {
    "same_names": _LOCAL_PATHS,
    "cache_mapper": _LOCAL_PATHS,
    "compression": "Copies are stored as they come: give compression to fsspec.open or fs.open.",
    "cache_storage_mode": "The cache's folder is always private, with mode 0o700.",
    **dict.fromkeys(
        ("simplecache", "filecache", "blockcache"), 'Put the cache\'s options under "ssdcache".'
    ),
}
_KNOWN = (*_OWN, *_ADOPTED, *_REFUSED)


class Settings(NamedTuple):
    store: Store
    budget: SpaceBudget
    check: str | float
    connections: int
    retries: int
    timeout: float


class RemoteFile(NamedTuple):
    source: FileSource
    path: str
    key: bytes  # its name in the store
    settings: Settings

    @property
    def store(self) -> Store:
        return self.settings.store

    @property
    def connections(self) -> int:
        return self.source.max_connections or self.settings.connections

    @property
    def folders(self) -> Iterator[str]:
        """Those that it is in, the nearest first."""
        path = self.path.rstrip("/")
        while path := path.rpartition("/")[0]:
            yield path

    def stored_entry(self) -> Entry | None:
        return self.settings.store.lookup(self.key)

    def listing_key(self, method: str, path: str) -> bytes:
        """The name in the store of what ``ls``, ``find`` or ``glob`` gave for a path beside it."""
        return self.source.key(f"{method}\0{path.rstrip('/')}")


def parse_options(options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The settings that the filesystem's options give, and the options that are its target's."""
    for name, value in options.items():
        _refuse_if_unsupported(name, value)

    def setting(name: str) -> Any:
        return config.get(f"cache.{name.replace('_', '-')}", options.get(name), argument=name)

    settings = Settings(
        store_at(cache_folder(options.get("cache_storage"), "cache_storage")),
        SpaceBudget(setting("max_size"), setting("min_free")),
        _check(options),
        setting("connections"),
        setting("retries"),
        setting("timeout"),
    )
    return settings, {name: value for name, value in options.items() if name not in _KNOWN}


def cache_folder(given: Any, argument: str) -> str:
    """The folder that the user has `given` as `argument`, or else the configured one."""
    if isinstance(given, list | tuple):
        if len(given) != 1:
            raise ValueError(f"{argument} is {given!r}; it must be one folder, on a local disk.")
        (given,) = given
    if given == "TMP":
        return temporary_folder(os.getpid())
    return str(config.get("cache.directory", given, argument=argument) or config.cache_directory())


@cache
def temporary_folder(pid: int) -> str:
    """A folder that lasts until the process exits."""
    path = tempfile.mkdtemp(prefix="ssdcache-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:
            shutil.rmtree(path, ignore_errors=True)

    return path


def _refuse_if_unsupported(name: str, value: Any) -> None:
    if name in _REFUSED and value and (name, value) != ("cache_storage_mode", 0o700):
        raise ValueError(
            f"ssdcache does not support {name}. {_REFUSED[name]} "
            "If the option is the target's, put it in target_options."
        )
    if name in _KNOWN:
        return
    from difflib import get_close_matches  # Late, as every import delays the first copy.

    if close := get_close_matches(name, _OWN + _ADOPTED, cutoff=0.8):
        raise TypeError(
            f"ssdcache has no option {name}. Did you mean {close[0]}? "
            "If it is the target's, put it in target_options."
        )


def _check(options: Mapping[str, Any]) -> str | float:
    # `cache_check` has nothing to do: it spaces out the rereading of an index that here is shared.
    chosen = [name for name in ("check_files", "expiry_time") if options.get(name)]
    if not chosen:
        return config.get("cache.check", options.get("check"), argument="check")
    if options.get("check") is not None:
        raise ValueError(f"check and {chosen[0]} both say when to check a copy; give only one.")
    if "check_files" in chosen:
        return "always"
    return config.get("cache.check", options["expiry_time"], argument="expiry_time")
