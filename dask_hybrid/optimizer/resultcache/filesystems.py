"""Naming an fsspec filesystem in an entry, and finding it again to check that entry.

An entry holds no credentials, only their hashes. To check it, a process uses a filesystem that it
has already met, or else makes one with the credentials that it finds among the task's own strings
and the environment.
"""

from __future__ import annotations

import hashlib
import json
import os
import pkgutil
import re
from collections.abc import Callable, Iterable
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem

from dask_hybrid.core.hashing.errors import UnhashableError, kind_of, redact

#: Gives the strings among which to look for a credential.
Strings = Callable[[], Iterable[str]]

# Who asks, and how patiently, does not change what is read. Temporary keys change hourly.
_INCIDENTAL = re.compile(
    "key$|secret|token|passw|credential|auth|cookie|^loop$|^asynchronous$|^cache_storage$", re.I
)
_CONCEALED = re.compile(r"<concealed ([0-9a-f]{64})>")

#: What this process knows: filesystems by their `identity`, and credentials by their hash.
known: dict[str, Any] = {}
os.register_at_fork(after_in_child=known.clear)  # An asynchronous filesystem does not survive it.


def protocols(filesystem: Any) -> set[str]:
    protocol = filesystem.protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)


def origin(filesystem: Any) -> Any:
    """The filesystem behind ``ssdcache::``, or else `filesystem`."""
    return origin(filesystem.fs) if "ssdcache" in protocols(filesystem) else filesystem


def underlying(filesystem: Any, path: str) -> tuple[Any, str]:
    """The filesystem and the path whose version decides what `path` reads as.

    None is the local filesystem.
    """
    if isinstance(filesystem, CachingFileSystem):
        raise UnhashableError(
            f"fsspec's {type(filesystem).__name__} may serve an old copy of a file; use ssdcache::"
        )
    kinds = protocols(filesystem)
    if hasattr(filesystem, "sync_fs"):
        return underlying(filesystem.sync_fs, path)
    if "file" in kinds:
        return None, path.removeprefix("file://")
    if "dir" in kinds:
        return underlying(filesystem.fs, filesystem._join(path))
    if isinstance(filesystem, AbstractArchiveFileSystem) and hasattr(filesystem.of, "fs"):
        return underlying(filesystem.of.fs, filesystem.of.path)
    if isinstance(filesystem, AbstractArchiveFileSystem) or "reference" in kinds:
        raise UnhashableError(
            f"the files behind a {type(filesystem).__name__} cannot be traced; read them by URL"
        )
    if getattr(filesystem, "asynchronous", False):  # It belongs to zarr's event loop.
        options = {k: v for k, v in filesystem.storage_options.items() if k != "loop"}
        filesystem = type(filesystem)(*filesystem.storage_args, **options | {"asynchronous": False})
    return filesystem, path and filesystem._strip_protocol(path)


def essential_options(value: Any) -> Any:
    """Those of a filesystem's options that decide which objects it reads."""
    if isinstance(value, dict):
        kept = (name for name in value if not _INCIDENTAL.search(name))
        return sorted((name, essential_options(value[name])) for name in kept)
    if hasattr(value, "storage_options"):
        return kind_of(value), essential_options(value.storage_options)
    return value if isinstance(value, str | int | float | None) else kind_of(value)


def remember(filesystem: Any) -> str:
    """Keep `filesystem` for checking entries; its identity, which new credentials leave alone."""
    essentials = essential_options(filesystem), [*map(essential_options, filesystem.storage_args)]
    identity = _hash(repr(essentials))
    known[identity] = filesystem
    return identity


def describe(filesystem: Any) -> str:
    """Text without credentials, from which `find` gives the filesystem."""
    protocol = origin(filesystem).protocol
    name = protocol if isinstance(protocol, str) else protocol[0]
    return json.dumps([name, remember(filesystem), _encode(filesystem)])


def find(description: str, strings: Strings) -> Any:
    """The filesystem of a description. Raises LookupError if its credentials are unknown."""
    _, identity, encoded = json.loads(description)
    if identity not in known:
        known[identity] = _decode(encoded, strings)
    return known[identity]


def conceal_url(path: str) -> str:
    """`path`, or if it holds a password or a query, text from which `reveal` gives it."""
    return path if redact(path) == path else _conceal(path) + redact(path)


def reveal(text: str, strings: Strings) -> str:
    """The text behind a concealed one. Raises LookupError if it is nowhere to be found."""
    if not (match := _CONCEALED.match(text)):
        return text
    if match[1] not in known:
        for candidate in (*strings(), *os.environ.values()):
            for each in {candidate, candidate.removeprefix("ssdcache::")}:
                if _hash(each) == match[1]:
                    known[match[1]] = each
    return known[match[1]]


def url_of(description: str, path: str) -> str:
    """A path on a described filesystem, as messages show it."""
    path = _CONCEALED.sub("", path)
    return path if "://" in path else f"{json.loads(description)[0]}://{path}"


def needed_for(description: str, path: str) -> list[str]:
    """The keys in `known` with which another process can look up `path`."""
    return [json.loads(description)[1], *_CONCEALED.findall(path)]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _conceal(text: str) -> str:
    known[_hash(text)] = text
    return f"<concealed {_hash(text)}>"


def _encode(value: Any, *, secret: bool = False) -> Any:
    if isinstance(value, AbstractFileSystem):
        options = {k: v for k, v in value.storage_options.items() if k != "loop"}
        parts = _encode(value.storage_args, secret=True), _encode(options)
        return {"<filesystem>": [f"{type(value).__module__}:{type(value).__qualname__}", *parts]}
    if isinstance(value, dict):
        return {
            str(name): _encode(each, secret=secret or _is_secret(str(name)))
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_encode(each, secret=secret) for each in value]
    if isinstance(value, str | os.PathLike):
        return _conceal(os.fspath(value)) if secret else conceal_url(os.fspath(value))
    return value if isinstance(value, int | float | None) else {"<object>": kind_of(value)}


def _is_secret(option: str) -> bool:
    return option != "cache_storage" and bool(
        _INCIDENTAL.search(option) or "connection_s" in option
    )


def _decode(value: Any, strings: Strings) -> Any:
    if isinstance(value, str):
        return reveal(value, strings)
    if isinstance(value, list):
        return [_decode(each, strings) for each in value]
    if not isinstance(value, dict):
        return value
    if "<object>" in value:
        raise LookupError(value["<object>"])
    if "<filesystem>" in value:
        name, arguments, options = _decode(value["<filesystem>"], strings)
        return pkgutil.resolve_name(name)(*arguments, **options)
    return {name: _decode(each, strings) for name, each in value.items()}
