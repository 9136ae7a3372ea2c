"""The log of one computation's reads and writes. The hooks call it, with recording switched off."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.input_versions import (
    LISTING,
    PATH,
    SPECIAL,
    WORKING_DIRECTORY,
    InputSource,
    NoVersionError,
    concurrently,
    current_version,
    is_in_cache,
)
from dask_hybrid.optimizer.resultcache.invalidation import Record

#: The records of the loaders that a read belongs to as well.
Shared = Sequence[Record]

# Libraries look at these to learn about the machine.
_MACHINE = re.compile(r"/(proc|sys)/|/dev/(null|zero|tty|std|pts/|nvidia|dri/)")


class ReadLog:
    """Turns reads into a `Record`. What the computation made itself is no input.

    `named` are the strings in its code and its arguments.
    """

    def __init__(self, named: Collection[str]) -> None:
        self.record = Record()
        self._named = named
        self._written: dict[str, bool] = {}  # by absolute path, whether all of it is new
        self._descriptions: dict[int, tuple[Any, str]] = {}

    def add(self, source: InputSource, shared: Shared = ()) -> str | None:
        """Record the version that `source` has now, unless it has been read before."""
        versions = self.record.versions
        if source not in versions:
            versions[source] = current_version(source)
        for record in shared:
            record.versions[source] = versions[source]
        return versions[source]

    def read(self, path: str, kind: str = PATH, shared: Shared = ()) -> None:
        """Record a local file, folder or glob."""
        absolute = os.path.abspath(path)
        if _MACHINE.match(f"{absolute}/"):
            is_special = path in self._named and absolute != os.devnull
        elif is_in_cache(absolute) or self._is_own(absolute):
            return
        else:
            is_special = self.add(InputSource(kind, path), shared) == SPECIAL
            # A library may have made a relative name absolute.
            if path == absolute and path not in self._named and _is_under_cwd(path):
                self.add(InputSource(WORKING_DIRECTORY, ""), shared)
        if is_special and kind != LISTING:
            raise NoVersionError(
                f"{path} is a device, pipe or kernel file, which has no version; read it outside"
                " and pass the value"
            )

    def read_remote(self, filesystem: Any, paths: Sequence[str], kind: str, shared: Shared) -> None:
        """Record paths on a filesystem that `filesystems.underlying` gave."""
        if id(filesystem) not in self._descriptions:
            self._descriptions[id(filesystem)] = filesystem, filesystems.describe(filesystem)
        description = self._descriptions[id(filesystem)][1]
        sources = [InputSource(kind, filesystems.conceal_url(path), description) for path in paths]
        concurrently(lambda source: self.add(source, shared), sources)

    def wrote(self, path: str, *, anew: bool) -> None:
        absolute = os.path.abspath(path)
        if not (_MACHINE.match(absolute) or is_in_cache(absolute)):
            self._written.setdefault(absolute, anew)

    def left_behind(self) -> str | None:
        """A file or a folder that it wrote, and did not remove."""
        return next(filter(os.path.lexists, list(self._written)), None)

    def _is_own(self, absolute: str) -> bool:
        while self._written and absolute.strip("/"):
            if self._written.get(absolute):
                return True
            absolute = os.path.dirname(absolute)
        return False


def _is_under_cwd(path: str) -> bool:
    return path.startswith(os.path.join(os.getcwd(), ""))
