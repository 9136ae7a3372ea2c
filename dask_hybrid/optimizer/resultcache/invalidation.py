"""The record of what a computation read. An entry holds one, and is a hit only while it is true."""

from __future__ import annotations

import json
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


@dataclass
class Record:
    """Sources, each with the version that it had just before it was read."""

    versions: Versions = field(default_factory=dict)
    refusal: str | None = None  # why the result must not be stored

    @property
    def files(self) -> list[str]:
        """The files that it read and the folders that it listed, as `explain` shows them."""
        return [
            source.label
            for source, version in self.versions.items()
            if source.kind in (PATH, LISTING, TREE) and version not in (None, FOLDER)
        ]

    def refuse(self, reason: str | None) -> None:
        self.refusal = self.refusal or reason

    def absorb(self, other: Record) -> None:
        """Add the record of a result that this one's was made from."""
        self.refuse(other.refusal)
        for source, version in list(other.versions.items()):
            if self.versions.setdefault(source, version) != version:
                self.refuse(changed(source))

    def first_change(
        self, strings: filesystems.Strings = tuple, known: Versions | None = None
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

    def encode(self) -> bytes:
        by_filesystem: dict[str, list[Any]] = {}
        for source, version in self.versions.items():
            rows = by_filesystem.setdefault(source.filesystem, [])
            rows.append([source.kind, source.name, version])
        return json.dumps(by_filesystem).encode()

    @classmethod
    def decode(cls, data: bytes) -> Record:
        return cls(
            {
                InputSource(kind, name, filesystem): version
                for filesystem, rows in json.loads(data).items()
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
        return _arrive, (self.versions, self.refusal, known)


def changed(source: InputSource) -> str:
    return f"an input changed while it was in use, such as {source.label}"


def _arrive(versions: Versions, refusal: str | None, known: dict[str, Any]) -> Record:
    filesystems.known.update(known)
    return Record(versions, refusal)
