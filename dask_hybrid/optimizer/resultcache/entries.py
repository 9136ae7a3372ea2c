"""Results on this node's disk, each with its record.

An entry is written atomically, and holds, with little-endian numbers: ``DHRESULT``; the format's
version and the number of sections, in 4 bytes each; the sections' lengths, in 8 bytes each; the
sections, each from a multiple of 64; and a CRC-32 of the key and all that. The sections are the
label and the record as JSON, the value's pickle, and that pickle's out-of-band buffers.

A long record that many chunks share is an entry of its own. So is the reason why a result was not
stored, in that result's place. Entries of versions 1 and 2 are never loaded, since their keys cover
less.
"""

from __future__ import annotations

import json
import logging
import mmap
import os
import pickle
import re
import socket
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import numpy as np

from dask_hybrid.core import config
from dask_hybrid.core.hashing import describe_error
from dask_hybrid.core.storage.store import Blob, Blobs
from dask_hybrid.devices.current import current_worker
from dask_hybrid.optimizer.resultcache.input_versions import Record

logger = logging.getLogger(__name__)

_MAGIC, _VERSION = b"DHRESULT", 3
_HEADER = struct.Struct("<8sII")  # magic, version, number of sections
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64
# A smaller entry is read: a map holds a file descriptor, and a process gets few of those.
_MAP_FROM = 1 << 20
_DAMAGE = OSError, ValueError, TypeError, AttributeError, LookupError, struct.error
_PARTICULARS = re.compile(r"(, such as| \(\w+: ).*", re.DOTALL)
_MOST_PARTS = 256
_HOST = socket.gethostname()

_parts: dict[str, Record] = {}  # those that were last read; a digest always means the same


class Label(NamedTuple):
    """What an entry is of, for people: a name, and what `versions_in` says it was made from."""

    name: str
    functions: list[str] | None  # None for a part of a record or a refusal, which is no result


class NotStoredError(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Location:
    """The cache settings of the process that planned. Those that it starts may not have them."""

    host: str = field(default_factory=lambda: _HOST)
    directory: Path = field(default_factory=config.cache_directory)
    max_size: int | None = field(default_factory=lambda: config.get("cache.max-size"))

    def entries(self, *, on_worker: bool = False) -> Entries:
        """The entries that this process uses. A worker's own settings come first."""
        on_worker = on_worker or current_worker() is not None
        if self.host != _HOST or (on_worker and config.get("cache.directory")):
            return Entries(Blobs())
        return self._planned

    @cached_property
    def _planned(self) -> Entries:
        return Entries(Blobs(self.directory, self.max_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, (self.host, self.directory, self.max_size)


class Entries:
    """Entries by digest. One that is damaged is dropped, and counts as absent."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def load(
        self, digest: bytes, is_current: Callable[[Record], bool]
    ) -> tuple[Any, Record] | None:
        """The value and its record, unless there is no entry or `is_current` rejects it.

        Large arrays in the value are mapped copy-on-write.
        """
        try:
            if (file := self._blobs.open(_key(digest))) is None:
                return None
            with file:
                contents = _contents(file)
            described, payload, *buffers = (contents[a:b] for a, b in _spans(contents))
            record = self._record(json.loads(bytes(described)))
            if record.refusal or not is_current(record):
                return None
            if contents[-_CHECKSUM.size :] != _checksum([contents[: -_CHECKSUM.size]], digest):
                raise ValueError("the checksum does not match")
            return pickle.loads(payload, buffers=buffers), record
        except (OSError, MemoryError) as error:
            logger.debug("Cannot read the result %s: %r", digest.hex(), error)
        except Exception as error:  # Unpickling can raise anything.
            logger.info("Dropping the result %s: %r", digest.hex(), error)
            self._blobs.discard(_key(digest))
        return None

    def record_of(self, digest: bytes) -> Record | None:
        """An entry's record alone, for planning. The entry may yet prove damaged."""
        with suppress(*_DAMAGE):
            if file := self._blobs.open(_key(digest)):
                with file:
                    return self._record(_description(file))
        return None

    def labelled(self) -> Iterator[tuple[Blob, Label | None]]:
        """All entries, the last used first. One that is damaged or an older release's has no label.

        Raises
        ------
        StoreUnavailableError
        """
        for blob in self._blobs.listing():
            label = None
            with suppress(*_DAMAGE), open(blob.path, "rb") as file:
                label = Label(*_description(file)["label"])
            yield blob, label

    def remove(self, blobs: Sequence[Blob]) -> None:
        self._blobs.remove(blobs)

    def store(
        self,
        digest: bytes,
        value: Any,
        record: Record,
        label: Label,
        objection: Callable[[], str | None] = lambda: None,
    ) -> None:
        """Store `value`, unless `objection` gives a reason not to.

        Raises
        ------
        NotStoredError
        """
        if isinstance(value, Iterator):
            raise NotStoredError("it is an iterator, which has yet to read its inputs")
        buffers: list[pickle.PickleBuffer] = []
        try:
            payload = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        except Exception as error:  # Pickling can raise anything.
            raise NotStoredError(f"it cannot be pickled ({describe_error(error)})") from None
        described: Any = {"label": label, "read": record.encode(), "parts": list(record.parts)}
        described["refusal"] = record.refusal
        sections = [memoryview(json.dumps(described).encode()), memoryview(payload)]
        entry = _entry([*sections, *(each.raw() for each in buffers)], digest)
        # Only now, since a lazy image or a mapped array reads its file as it is pickled and summed.
        if reason := objection():
            raise NotStoredError(reason)
        for name, part in record.parts.items():
            if _key(own := _digest_of_part(name, label.name)) not in self._blobs:
                self.store(own, None, part, Label(label.name, None))
        if not self._blobs.put(_key(digest), entry):
            raise NotStoredError(
                "it does not fit; see hybrid.cache.max-size and hybrid.cache.min-free"
            )

    def store_refusal(self, digest: bytes, name: str, reason: str) -> None:
        """Keep `reason` for `explain`, without the names and errors that may hold a secret.

        A stored value stays: it is a hit again once its inputs are back as they were.
        """
        record = Record(refusal=f"the last run stored nothing: {_PARTICULARS.sub('', reason)}")
        if (old := self.record_of(digest)) is None or (old.refusal and old != record):
            with suppress(NotStoredError):
                self.store(digest, None, record, Label(name, None))

    def _record(self, described: dict[str, Any]) -> Record:
        record = Record.decode(described["read"])
        record.refuse(described.get("refusal"))
        for name in described["parts"]:
            if (part := _parts.get(name)) is None:
                found = self.load(_digest_of_part(name, described["label"][0]), lambda _: True)
                if found is None:
                    raise FileNotFoundError(f"the part {name} of its record")
                if len(_parts) > _MOST_PARTS:
                    _parts.clear()
                part = _parts[name] = found[1]
            record.parts[name] = part
        return record


def _digest_of_part(part: str, name: str) -> bytes:
    return f"{part} {name}".encode()  # Clearing one name must leave the others whole.


def _description(file: BinaryIO) -> dict[str, Any]:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        start, end = _spans(contents)[0]
        return json.loads(contents[start:end])


def _key(digest: bytes) -> str:
    return f"result-{_VERSION}-{digest.hex()}"


def _entry(sections: list[memoryview], digest: bytes) -> list[bytes | memoryview]:
    table = b"".join(_LENGTH.pack(section.nbytes) for section in sections)
    pieces: list[bytes | memoryview] = [_HEADER.pack(_MAGIC, _VERSION, len(sections)) + table]
    end = len(pieces[0])
    for section in sections:
        padding = -end % _ALIGNMENT
        pieces += [bytes(padding), section]
        end += padding + section.nbytes
    return [*pieces, _checksum(pieces, digest)]


def _checksum(pieces: Iterable[bytes | memoryview], digest: bytes) -> bytes:
    # Seeded with the digest, so that a sound entry under the wrong name fails too.
    checksum = zlib.crc32(digest)
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return _CHECKSUM.pack(checksum)


def _contents(file: BinaryIO) -> memoryview:
    size = os.fstat(file.fileno()).st_size
    if size >= _MAP_FROM:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    view = spare[-spare.ctypes.data % _ALIGNMENT :].data[:size]
    return view[: file.readinto(view)]  # type: ignore[attr-defined]


def _spans(contents: Any) -> list[tuple[int, int]]:
    magic, version, count = _HEADER.unpack(contents[: _HEADER.size])
    if (magic, version) != (_MAGIC, _VERSION):
        raise ValueError("not an entry of this format")
    spans, end = [], _HEADER.size + count * _LENGTH.size
    for (length,) in _LENGTH.iter_unpack(contents[_HEADER.size : end]):
        start = end + -end % _ALIGNMENT
        end = start + length
        spans.append((start, end))
    return spans
