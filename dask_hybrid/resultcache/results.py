"""Results on this node's disk, under their fingerprints. docs/result-cache.md has the format."""

from __future__ import annotations

import logging
import mmap
import os
import pickle
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, BinaryIO, TypeVar

import cloudpickle

from dask_hybrid.resultcache.fingerprint import Fingerprint
from dask_hybrid.storage.blobs import Blobs

logger = logging.getLogger("dask_hybrid.optimizer.results")  # the documented name

T = TypeVar("T")
Folder = str | os.PathLike[str] | None
Size = int | str | None

_MAGIC, _VERSION = b"DHRESULT", 1
_HEADER = struct.Struct("<8sII")  # magic, version, number of sections
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64
# A smaller entry is read: a map holds a file descriptor, and a process gets few of those.
_MAP_FROM = 1 << 20


def load(digest: str, *, directory: Folder = None, max_size: Size = None) -> Any:
    """The value stored under `digest`. Large arrays in it are mapped copy-on-write.

    Raises KeyError if there is none, or if it is damaged.
    """
    blobs = Blobs(directory, max_size)
    try:
        file = blobs.open(_key(digest))
        if file is not None:
            with file:
                payload, *buffers = _sections(_contents(file), digest)
            return pickle.loads(payload, buffers=buffers)
    except (OSError, MemoryError) as error:
        logger.debug("Cannot read the result %s: %r", digest, error)
    except Exception as error:  # unpickling can raise anything
        logger.info("Dropping the result %s: %r", digest, error)
        blobs.discard(_key(digest))
    raise KeyError(digest)


def contains(digest: str, *, directory: Folder = None, max_size: Size = None) -> bool:
    """Whether this node has an entry. It may yet prove damaged, or be evicted."""
    return _key(digest) in Blobs(directory, max_size)


def load_or_compute(
    fingerprint: Fingerprint,
    compute: Callable[[], T],
    *,
    directory: Folder = None,
    max_size: Size = None,
) -> T:
    """The stored value if there is one, else that of ``compute()``, which is then stored.

    If `fingerprint` no longer describes the inputs and the code, before or after computing,
    the cache is left alone. So it is if the value cannot be stored.

    Parameters
    ----------
    directory, max_size : optional
        In place of this process's ``hybrid.cache.directory`` and ``hybrid.cache.max-size``.
    """
    change = fingerprint.change()
    if change is None:
        try:
            return load(fingerprint.local_digest, directory=directory, max_size=max_size)
        except KeyError:
            pass
    value = compute()
    if change is None:
        try:
            change = _store(fingerprint, value, Blobs(directory, max_size))
        except Exception as error:  # pickling can raise anything
            change = f"it cannot be stored ({type(error).__name__}: {error})"
    if change:
        _report(change)
    return value


def _store(fingerprint: Fingerprint, value: Any, blobs: Blobs) -> str | None:
    """Returns why the value was not stored, if it was not."""
    if isinstance(value, Iterator):
        return "it is an iterator, which has yet to read its inputs"
    buffers: list[pickle.PickleBuffer] = []
    payload = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    entry = _entry(
        [memoryview(payload), *(each.raw() for each in buffers)], fingerprint.local_digest
    )
    # Only now, since a lazy image or a mapped array reads its file as it is pickled and summed.
    if change := fingerprint.change():
        return change
    if not blobs.put(_key(fingerprint.local_digest), entry):
        return "it does not fit; see hybrid.cache.max-size and hybrid.cache.min-free"
    return None


@lru_cache(maxsize=32)
def _report(reason: str) -> None:
    """Says each thing once, however many partitions it concerns."""
    logger.warning("A result was computed but not cached: %s", reason)


def _key(digest: str) -> str:
    return f"result-{_VERSION}-{digest}"


def _entry(sections: list[memoryview], digest: str) -> list[bytes | memoryview]:
    table = b"".join(_LENGTH.pack(section.nbytes) for section in sections)
    pieces: list[bytes | memoryview] = [_HEADER.pack(_MAGIC, _VERSION, len(sections)) + table]
    end = len(pieces[0])
    for section in sections:
        padding = -end % _ALIGNMENT
        pieces += [bytes(padding), section]
        end += padding + section.nbytes
    return [*pieces, _checksum(pieces, digest)]


def _checksum(pieces: Iterable[bytes | memoryview], digest: str) -> bytes:
    # Seeded with the digest, so that a sound entry under the wrong name fails too.
    checksum = zlib.crc32(digest.encode())
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return _CHECKSUM.pack(checksum)


def _contents(file: BinaryIO) -> memoryview:
    import numpy as np

    size = os.fstat(file.fileno()).st_size
    if size >= _MAP_FROM:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    view = spare[-spare.ctypes.data % _ALIGNMENT :].data[:size]
    return view[: file.readinto(view)]  # type: ignore[attr-defined]


def _sections(contents: memoryview, digest: str) -> list[memoryview]:
    magic, version, count = _HEADER.unpack_from(contents)
    if (magic, version) != (_MAGIC, _VERSION):
        raise ValueError("not an entry of this format")
    body = contents[: -_CHECKSUM.size]
    if contents[len(body) :] != _checksum([body], digest):
        raise ValueError("the checksum does not match")
    sections, end = [], _HEADER.size + count * _LENGTH.size
    for (length,) in _LENGTH.iter_unpack(body[_HEADER.size : end]):
        start = end + -end % _ALIGNMENT
        end = start + length
        sections.append(body[start:end])
    return sections
