"""The log of one computation's reads. The hooks call it, with recording switched off."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.input_versions import (
    FOLDER,
    LISTING,
    PATH,
    SPECIAL,
    InputSource,
    NoVersionError,
    concurrently,
    current_version,
    is_in_cache,
)
from dask_hybrid.optimizer.resultcache.invalidation import Record, Versions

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


def server_of(url: str) -> str:
    """The protocol, and the host or the bucket."""
    return "/".join(url.split("/")[:3])


def _forms(url: str) -> tuple[str, str]:
    """A URL as a filesystem may give it: with its protocol, and without."""
    bare = url.rpartition("::")[2]
    return bare, bare.partition("://")[2] or bare


class ReadLog:
    """Turns reads and writes into a `Record`.

    A file that the computation only writes is no input. One that it makes and reads is, if it is
    left behind, since the next run may find it there.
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
        self._reads_of_own: list[tuple[InputSource, Sequence[Record]]] = []
        self._unread: dict[str, list[InputSource]] = {}  # only named or examined so far
        self._descriptions: dict[int, tuple[Any, str]] = {}
        self._ahead: dict[tuple[str, str], Versions] = {}
        self._remote_paths: set[str] = set()
        self._named_remote_files: set[str] = set()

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
        elif self._counts_now(InputSource(PATH, path), absolute, shared_with):
            self._read.add(absolute)
            if self.add(InputSource(PATH, path), shared_with) == SPECIAL:
                self._refuse_special(path)

    def examined(self, path: str, shared_with: Sequence[Record] = (), kind: str = PATH) -> None:
        source, absolute = InputSource(kind, path), os.path.abspath(path)
        if self._counts_now(source, absolute, shared_with):
            self.add(source, shared_with)
            self._unread.setdefault(absolute, []).append(source)

    def listed(self, path: str, shared_with: Sequence[Record] = ()) -> None:
        absolute = os.path.abspath(path)
        if self._counts_now(InputSource(LISTING, path), absolute, shared_with):
            self._read.add(absolute)
            self.add(InputSource(LISTING, path), shared_with)

    def wrote(self, path: str, *, anew: bool) -> None:
        absolute = os.path.abspath(path)
        if absolute not in self._read:
            for source in self._unread.pop(absolute, ()):
                self.record.versions.pop(source, None)
            if anew:
                self._own.add(absolute)

    def add_leftovers(self) -> None:
        """At the end: record what the computation made, then read, and did not remove."""
        for source, shared_with in self._reads_of_own:
            path = os.path.abspath(source.name)
            if os.path.lexists(path if path in self._own else os.path.dirname(path)):
                self.add(source, shared_with)

    def accounts_for(self, path: str) -> bool:
        """Whether a change to this file is noticed already, or is the computation's own doing."""
        absolute = os.path.abspath(path)
        in_listing = os.path.dirname(absolute) in self._read and not os.path.isdir(path)
        known = absolute in self._read or absolute in self._unread
        return known or in_listing or is_in_cache(absolute) or self._is_own(absolute)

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
        self._remote_paths.update(paths)
        self._look_up(filesystem, paths, kind, shared_with, retries)

    def named_remote(self, filesystem: Any, path: str) -> None:
        """Record a path that is only named."""
        versions = self._look_up(filesystem, [path], PATH, (), 0)
        is_index_page = path.endswith("/") or ("://" in path and path == server_of(path))
        if not (is_index_page or None in versions or FOLDER in versions):
            self._named_remote_files.add(path)

    def has_remote(self, url: str) -> bool:
        """Whether `url` was read, or is a named file with a version."""
        known = self._remote_paths, self._named_remote_files
        return any(form in paths for form in _forms(url) for paths in known)

    def has_read_from_server_of(self, url: str) -> bool:
        starts = _forms(f"{server_of(url)}/")
        return any(path.startswith(starts) for path in list(self._remote_paths))

    def _look_up(
        self,
        filesystem: Any,
        paths: Sequence[str],
        kind: str,
        shared_with: Sequence[Record],
        retries: int | None,
    ) -> list[str | None]:
        self.explained_bytes = float("inf")  # Sockets and the file cache count as reading too.
        if not (self._looks_up_remote or shared_with):
            return []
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
        return [self.record.versions[each] for each in sources]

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

    def _counts_now(
        self, source: InputSource, absolute: str, shared_with: Sequence[Record]
    ) -> bool:
        if _MACHINE.match(f"{absolute}/") or is_in_cache(absolute):
            return False
        if is_own := self._is_own(absolute):
            self._reads_of_own.append((source, shared_with))
        return not is_own

    def _is_own(self, absolute: str) -> bool:
        if absolute in self._own:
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
