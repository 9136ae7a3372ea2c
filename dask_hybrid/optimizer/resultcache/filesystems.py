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
import socket
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem

from dask_hybrid.core.hashing import UnhashableError, kind_of, redact

#: Gives the strings among which to look for a credential.
Strings = Callable[[], Iterable[str]]

_PLUMBING = re.compile("^(loop|asynchronous|cache_storage)$")
_INCIDENTAL = re.compile(
    f"key$|secret|token|passw|credential|auth|cookie|{_PLUMBING.pattern}", re.I
)
# Any other option may be a secret, whatever it is called.
_PUBLIC = ("target_protocol", "fo", "cache_storage", "check", "endpoint_url", "region_name")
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
    """A filesystem's options without its credentials, which a stream's state must outlast."""
    if isinstance(value, dict):
        kept = (name for name in value if not _INCIDENTAL.search(name))
        return sorted((name, essential_options(value[name])) for name in kept)
    if hasattr(value, "storage_options"):
        return kind_of(value), essential_options(value.storage_options)
    return value if isinstance(value, str | int | float | None) else kind_of(value)


def remember(filesystem: Any) -> str:
    """Keep `filesystem` for checking entries; its identity, a hash of all its options."""
    identity = _hash(repr(_outline(filesystem)))
    known[identity] = filesystem
    return identity


def _outline(value: Any) -> Any:
    if isinstance(value, AbstractFileSystem):
        options = {k: v for k, v in value.storage_options.items() if not _PLUMBING.match(k)}
        return kind_of(value), _outline(value.storage_args), _outline(options)
    if isinstance(value, dict):
        return sorted((str(name), _outline(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return [_outline(each) for each in value]
    if isinstance(value, str | bytes | int | float | None):
        return value
    try:
        return cloudpickle.dumps(value)
    except Exception:  # Pickling can raise anything. `known` keeps the object, and so its id.
        return socket.gethostname(), os.getpid(), id(value)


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


def environment() -> dict[str, str]:
    """A copy of `os.environ`, whose own `copy` fails if another thread deletes a variable."""
    return {name: value for name in list(os.environ) if (value := os.getenv(name)) is not None}


def reveal(text: str, strings: Strings) -> str:
    """The text behind a concealed one. Raises LookupError if it is nowhere to be found."""
    if not (match := _CONCEALED.match(text)):
        return text
    if match[1] not in known:
        for candidate in (*strings(), *environment().values()):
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


def _encode(value: Any, *, secret: bool = True) -> Any:
    if isinstance(value, AbstractFileSystem):
        options = {k: v for k, v in value.storage_options.items() if k != "loop"}
        parts = _encode(value.storage_args), _encode(options)
        return {"<filesystem>": [f"{type(value).__module__}:{type(value).__qualname__}", *parts]}
    if isinstance(value, dict):
        return {str(name): _encode(v, secret=name not in _PUBLIC) for name, v in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(each, secret=secret) for each in value]
    if isinstance(value, str | os.PathLike):
        return _conceal(os.fspath(value)) if secret else conceal_url(os.fspath(value))
    return value if isinstance(value, int | float | None) else {"<object>": kind_of(value)}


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
