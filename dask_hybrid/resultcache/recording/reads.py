"""The log of one computation's reads. The hooks call it, with recording switched off."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from dask_hybrid.resultcache import filesystems
from dask_hybrid.resultcache.record import Record, Versions
from dask_hybrid.resultcache.sources import (
    LISTING,
    PATH,
    SPECIAL,
    InputSource,
    NoVersionError,
    concurrently,
    current_version,
    is_in_cache,
)

# Libraries look at these to learn about the machine.
_MACHINE = re.compile(r"/(proc|sys)/|/dev/(null|zero|tty|pts/|nvidia|dri/)")
_MACHINE_FILE_SIZE = 1 << 19  # Such files claim to be empty.
_BUFFER = 8192
_MOST_AHEAD = 1024  # versions of remote files that are looked up before they are asked for


def bytes_to_read(path: str) -> int:
    """The most that a reader takes from a file, which includes reading its start again."""
    if _MACHINE.match(path):
        return _MACHINE_FILE_SIZE
    try:
        size = os.path.getsize(path)
    except (OSError, ValueError):
        return 0
    return 2 * size + 3 * min(size, _BUFFER)


class ReadLog:
    """Turns reads and writes into a `Record`.

    A file that the computation made itself is no input, and nor is one that it only appends to.
    The methods' `shared_with` are the records of the loaders that the read belongs to as well.

    Attributes
    ----------
    explained_bytes
        How much reading the files that were opened account for.
    """

    def __init__(self, strings: Callable[[], Iterable[str]], *, remote: bool) -> None:
        self.record = Record()
        self.explained_bytes: float = 0
        self._strings, self._looks_up_remote = strings, remote
        # These hold absolute paths.
        self._own: set[str] = set()
        self._read: set[str] = set()
        self._unread: dict[str, list[InputSource]] = {}  # only named or examined so far
        self._descriptions: dict[int, tuple[Any, str]] = {}
        self._ahead: dict[tuple[str, str], Versions] = {}
        self._remote_paths: set[str] = set()

    def add(self, source: InputSource, shared_with: Sequence[Record] = ()) -> str | None:
        """Record the version that `source` has now, unless it has been read before."""
        versions = self.record.versions
        if source not in versions:
            versions[source] = current_version(source)
        for record in shared_with:
            record.versions[source] = versions[source]
        return versions[source]

    def opened(self, path: str, shared_with: Sequence[Record] = ()) -> None:
        self.explained_bytes += bytes_to_read(path)
        absolute = os.path.abspath(path)
        if _MACHINE.match(absolute):
            if path in self._strings() and absolute != os.devnull:
                self._refuse_special(path)
        elif not self._is_no_input(absolute):
            self._read.add(absolute)
            if self.add(InputSource(PATH, path), shared_with) == SPECIAL:
                self._refuse_special(path)

    def examined(self, path: str, shared_with: Sequence[Record] = ()) -> None:
        absolute = os.path.abspath(path)
        if not (_MACHINE.match(absolute) or self._is_no_input(absolute)):
            self.add(InputSource(PATH, path), shared_with)
            self._unread.setdefault(absolute, []).append(InputSource(PATH, path))

    def listed(self, path: str, shared_with: Sequence[Record] = ()) -> None:
        absolute = os.path.abspath(path)
        if not (_MACHINE.match(f"{absolute}/") or self._is_no_input(absolute)):
            self._read.add(absolute)
            self.add(InputSource(LISTING, path), shared_with)

    def wrote(self, path: str, *, anew: bool) -> None:
        absolute = os.path.abspath(path)
        if absolute not in self._read:
            for source in self._unread.pop(absolute, ()):
                self.record.versions.pop(source, None)
            if anew:
                self._own.add(absolute)

    def accounts_for(self, path: str) -> bool:
        """Whether a change to this file is noticed already, or is the computation's own doing."""
        absolute = os.path.abspath(path)
        in_listing = os.path.dirname(absolute) in self._read and not os.path.isdir(path)
        known = absolute in self._read or absolute in self._unread
        return known or in_listing or self._is_no_input(absolute)

    def remote(
        self,
        filesystem: Any,
        paths: Sequence[str],
        kind: str,
        shared_with: Sequence[Record] = (),
        *,
        retries: int | None = None,
    ) -> None:
        """Record paths on a filesystem that `filesystems.underlying` gave."""
        self.explained_bytes = float("inf")  # Sockets and the file cache count as reading too.
        self._remote_paths.update(paths)
        if not (self._looks_up_remote or shared_with):
            return
        if id(filesystem) not in self._descriptions:
            self._descriptions[id(filesystem)] = filesystem, filesystems.describe(filesystem)
        description = self._descriptions[id(filesystem)][1]
        sources = [InputSource(kind, filesystems.conceal_url(path), description) for path in paths]
        ahead = self._look_ahead(filesystem, description, paths[0]) if kind == PATH else {}

        def look_up(source: InputSource) -> None:
            known = source in ahead
            version = ahead[source] if known else current_version(source, retries=retries)
            self.record.versions.setdefault(source, version)

        concurrently(look_up, [each for each in sources if each not in self.record.versions])
        for record in shared_with:
            record.versions.update((each, self.record.versions[each]) for each in sources)

    def has_remote(self, url: str) -> bool:
        bare = url.rpartition("::")[2]
        return bare in self._remote_paths or bare.partition("://")[2] in self._remote_paths

    def _look_ahead(self, filesystem: Any, description: str, path: str) -> Versions:
        """Once one named file is read from a server, the others there are looked up at once.

        Asking for each just before it is read would add a round trip to every file.
        """
        root = re.match(r"(\w+://)?/?[^/]*/?", path)[0]  # type: ignore[index]
        if (description, root) not in self._ahead:
            ahead = self._ahead[description, root] = {}
            paths = {text[text.index(root) :] for text in self._strings() if root in text}

            def look_up(path: str) -> None:
                source = InputSource(PATH, filesystems.conceal_url(path), description)
                with suppress(NoVersionError):
                    ahead[source] = current_version(source, retries=0)

            if path in paths and 1 < len(paths) <= _MOST_AHEAD:
                concurrently(look_up, list(paths))
        return self._ahead[description, root]

    def _is_no_input(self, absolute: str) -> bool:
        if is_in_cache(absolute) or absolute in self._own:
            return True
        while self._own and (absolute := os.path.dirname(absolute)).strip("/"):
            if absolute in self._own:
                return True
        return False

    def _refuse_special(self, path: str) -> None:
        raise NoVersionError(
            f"{path} is a device, pipe or kernel file, which has no version; read it outside the"
            " step and pass the value"
        )
