"""The record of what a computation read. An entry holds one, and is a hit only while it is true."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.input_versions import (
    FOLDER,
    LISTING,
    PATH,
    TREE,
    InputSource,
    NoVersionError,
    concurrently,
    current_version,
)

Versions = dict[InputSource, str | None]
#: What one run has looked up: the version of a source, and by its digest, how a part has changed.
Checked = dict[Any, str | None]
_LONG = 16  # sources or parts, from which a record that is passed on becomes one part


@dataclass
class Record:
    """Sources, each with the version that it had just before it was read.

    Every chunk behind a reduction or a shuffle depends on all the files. So that their entries
    stay short, they refer to long records as `parts`, which are stored and checked once.
    """

    versions: Versions = field(default_factory=dict)
    refusal: str | None = None  # why the result must not be stored
    parts: dict[str, Record] = field(default_factory=dict)  # by digest; they have none themselves

    @property
    def files(self) -> list[str]:
        """The files that it read and the folders that it listed, as `explain` shows them."""
        return [
            source.label
            for each in (self, *self.parts.values())
            for source, version in each.versions.items()
            if source.kind in (PATH, LISTING, TREE) and version not in (None, FOLDER)
        ]

    def refuse(self, reason: str | None) -> None:
        self.refusal = self.refusal or reason

    def absorb(self, other: Record) -> None:
        """Add the record of a result that this one's was made from."""
        self.refuse(other.refusal)
        self.parts |= other.parts
        for source, version in list(other.versions.items()):
            if self.versions.setdefault(source, version) != version:
                self.refuse(f"an input changed while it was in use, such as {source.label}")

    def as_part(self, *, however_short: bool = False) -> Record:
        """The same record, for many results to absorb."""
        own, parts = Record(dict(self.versions), self.refusal), self.parts
        if len(parts) > _LONG:
            for part in parts.values():
                own.absorb(part)
            parts = {}
        if len(own.versions) < (1 if however_short else _LONG):
            return self
        digest = hashlib.sha256(ascii(sorted(own.versions.items())).encode()).hexdigest()[:32]
        return Record({}, own.refusal, parts | {digest: Record(own.versions)})

    def first_change(
        self, strings: filesystems.Strings = tuple, known: Checked | None = None
    ) -> str | None:
        """What is no longer as it was recorded, if anything.

        Parameters
        ----------
        strings
            Gives the strings among which a remote filesystem's credentials may be.
        known
            Versions that need not be looked up again. Those that are get added.
        """
        now = {} if known is None else known
        for digest, part in self.parts.items():
            if digest not in now:
                now[digest] = part.first_change(strings, now)
            if now[digest]:
                return now[digest]
        remote = []
        try:
            for source, version in list(self.versions.items()):
                if source not in now:
                    if source.filesystem:
                        remote.append(source)
                        continue
                    now[source] = current_version(source)
                if now[source] != version:
                    return changed(source)
            found = concurrently(lambda source: current_version(source, strings), remote)
        except NoVersionError as error:
            return str(error)
        now.update(zip(remote, found, strict=True))
        return next((changed(each) for each in remote if now[each] != self.versions[each]), None)

    def encode(self) -> dict[str, list[Any]]:
        """Its own sources, for JSON."""
        by_filesystem: dict[str, list[Any]] = {}
        for source, version in self.versions.items():
            rows = by_filesystem.setdefault(source.filesystem, [])
            rows.append([source.kind, source.name, version])
        return by_filesystem

    @classmethod
    def decode(cls, data: dict[str, list[Any]]) -> Record:
        return cls(
            {
                InputSource(kind, name, filesystem): version
                for filesystem, rows in data.items()
                for kind, name, version in rows
            }
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # The worker that it travels to must be able to check it, so it takes its filesystems along.
        remote = (source for source in self.versions if source.filesystem)
        keys = {
            key for each in remote for key in filesystems.needed_for(each.filesystem, each.name)
        }
        known = {key: filesystems.known[key] for key in keys if key in filesystems.known}
        return _arrive, (self.versions, self.refusal, self.parts, known)


def changed(source: InputSource) -> str:
    return f"{source.label} changed"


def _arrive(versions: Versions, refusal: str | None, parts: Any, known: dict[str, Any]) -> Record:
    filesystems.known.update(known)
    return Record(versions, refusal, parts)
