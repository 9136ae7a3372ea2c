"""What a computation can read, the version that it has now, and the `Record` of what one did read.

An entry is a hit only while its record is true. A file's version is that of
`dask_hybrid.core.storage.versions`, which the file cache goes by too.
"""

from __future__ import annotations

import glob
import hashlib
import os
import pkgutil
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from dask_hybrid.core import config
from dask_hybrid.core.hashing import describe_error, distributions
from dask_hybrid.core.storage.versions import SpecialFileError, path_version
from dask_hybrid.optimizer.resultcache import filesystems
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprinter

T = TypeVar("T")
R = TypeVar("R")

#: A file's content, or that something is a folder, or that nothing is there.
PATH = "path"
#: The names in a folder, and the versions of its files.
LISTING = "listing"
#: The same for everything under a folder, or for all that a glob matches.
TREE = "tree"
#: As `TREE`, which on a remote filesystem leaves out what is in the folders that a glob matches.
TREES = "trees"
#: As `PATH`, but an empty file is as good as none.
CONTENT = "content"
#: Which paths a glob matches.
MATCHES = "matches"
#: Whether a folder holds a name, of which only the hash is kept. Made by `absent_name`.
NAME = "name"
#: A library, or the user's class or function as ``module:name``, that a pickle refers to.
CODE = "code"
VARIABLE, ENVIRONMENT, WORKING_DIRECTORY = "variable", "environment", "working directory"
COMMAND_LINE = "command line"
#: The versions of a `PATH` that is not a file.
FOLDER, SPECIAL = "folder", "special"

MOST_FILES = 200_000
# Running the code changes these, and no step reads them.
_BYPRODUCTS = ("__pycache__", ".git", ".ipynb_checkpoints", "dask-scratch-space")
_SHELLS = ("_", "OLDPWD", "PWD", "SHLVL")  # variables that a shell keeps for itself
_STORE = re.compile(r"/ssdcache-v\d+-\d+(/|$)")  # the folder of both caches


class NoVersionError(Exception):
    """A change to a source would go unnoticed. The message says why, and what to do."""


class InputSource(NamedTuple):
    kind: str
    name: str  # A relative path stays one, so it means another file in another directory.
    filesystem: str = ""  # from `filesystems.describe`, unless it is local

    @property
    def label(self) -> str:
        """What messages call it."""
        if self.filesystem:
            return filesystems.url_of(self.filesystem, self.name)
        if self.kind == NAME:
            return f"a name in {os.path.abspath(os.path.dirname(self.name))}"
        if self.kind == CODE:
            return f"the code of {self.name}"
        if self.kind in (VARIABLE, ENVIRONMENT, WORKING_DIRECTORY, COMMAND_LINE):
            return f"${self.name}" if self.name else f"the {self.kind}"
        return os.path.abspath(self.name)


def current_version(source: InputSource, strings: filesystems.Strings = tuple) -> str | None:
    """A string that changes whenever `source` does; None if there is nothing.

    Raises
    ------
    NoVersionError
    """
    try:
        if not source.filesystem:
            return _LOCAL[source.kind](source.name)
        filesystem = filesystems.find(source.filesystem, strings)
        path = filesystems.reveal(source.name, strings)
        if source.kind == PATH:
            return _remote_path(filesystem, path)
        return _remote_files(filesystem, path, source.kind)
    except NoVersionError as error:
        raise NoVersionError(f"{error}, such as {source.label}") from None
    except Exception as error:  # A filesystem can raise anything.
        raise NoVersionError(
            f"an input's version cannot be looked up, such as {source.label}"
            f" ({describe_error(error)})"
        ) from None


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item. The first failure is raised, and cancels what has not begun."""
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(min(len(items), config.get("cache.connections")), "versions")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def absent_name(path: str) -> InputSource:
    """The first part of `path` that does not exist. It is hashed, as it may be a password."""
    folder, name = os.path.split(path)
    while folder and not os.path.lexists(folder):
        folder, name = os.path.split(folder)
    return InputSource(NAME, os.path.join(folder or ".", _digest([name])))


def is_in_cache(path: str) -> bool:
    """Whether `path` is a copy in the file cache, for which its source's version stands."""
    return _STORE.search(path) is not None


def _local_path(path: str) -> str | None:
    try:
        return path_version(path).text
    except IsADirectoryError:
        return FOLDER
    except SpecialFileError:
        return SPECIAL
    except ValueError:  # a string that no path can be
        return None
    except OSError as error:
        return "denied" if isinstance(error, PermissionError) else None


def _local_content(path: str) -> str | None:
    return _local_path(path) if os.path.exists(path) and os.path.getsize(path) else None


def _entries(folder: str) -> Iterator[tuple[str, str | None]]:
    """The path and the version of each thing in a local folder."""
    home = config.directory()
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        is_home = name == home.name and os.path.realpath(path) == os.path.realpath(home)
        if not (name in _BYPRODUCTS or is_in_cache(f"/{name}") or is_home):
            yield path, _local_path(path)


def _local_listing(folder: str) -> str | None:
    try:
        return _digest(list(_entries(folder)))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return _local_path(folder)


def _matches(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, recursive=True, include_hidden=True))


def _local_tree(pattern: str) -> str | None:
    roots = [pattern]
    if not os.path.lexists(pattern):
        roots = _matches(pattern)
    found, entered = [(root, _local_path(root)) for root in roots], set()
    for path, version in found:
        # Links may form a loop.
        if version == FOLDER and (real := os.path.realpath(path)) not in entered:
            entered.add(real)
            found += _entries(path)
            _check_count(found)
    return _digest(found) if any(version for _, version in found) else None


def _local_name(hashed: str) -> str | None:
    folder, digest = os.path.split(hashed)
    try:
        status = os.stat(folder)
        # A folder that has just changed may change again within the same tick of its clock.
        names = _names_in if time.time() - status.st_ctime > 2 else _names_in.__wrapped__
        state = status.st_dev, status.st_ino, status.st_ctime_ns
        return "present" if digest in names(folder, state) else None
    except OSError:
        return None


@lru_cache(maxsize=16)
def _names_in(folder: str, state: tuple[int, ...]) -> set[str]:
    return {_digest([name]) for name in os.listdir(folder)}


def _code(name: str) -> str | None:
    if ":" not in name:
        return distributions.version(name)
    try:
        found = Fingerprinter().of(pkgutil.resolve_name(name))
    except (ImportError, AttributeError):  # Old pickles name modules of Python 2.
        return None
    if found.digest is None:
        raise NoVersionError(found.refusal)
    return found.digest.hex()


def _variable(name: str) -> str | None:
    return None if (value := os.getenv(name)) is None else _digest([value])


def _environment(_: str) -> str:
    return _digest(sorted(v for v in filesystems.environment().items() if v[0] not in _SHELLS))


_LOCAL: dict[str, Callable[[str], str | None]] = {
    PATH: _local_path,
    CONTENT: _local_content,
    LISTING: _local_listing,
    TREE: _local_tree,
    TREES: _local_tree,
    MATCHES: lambda pattern: _digest(_matches(pattern)),
    NAME: _local_name,
    CODE: _code,
    VARIABLE: _variable,
    ENVIRONMENT: _environment,
    WORKING_DIRECTORY: lambda _: os.getcwd(),
    COMMAND_LINE: lambda _: _digest(sys.argv[1:]),
}


def _remote_path(filesystem: Any, path: str) -> str | None:
    """It asks afresh, and makes ``ssdcache::`` serve what it finds."""
    from dask_hybrid.filecache.version_lookup import version_on

    origin = filesystems.origin(filesystem)
    origin.invalidate_cache(path)  # Otherwise the read would go by an old listing's size.
    is_web = "http" in filesystems.protocols(origin)
    try:
        if version := version_on(filesystem, path):
            return version
    except IsADirectoryError:
        return FOLDER
    except FileNotFoundError:
        return None
    if not is_web and origin.isdir(path):
        return FOLDER
    raise NoVersionError(
        "a file has no ETag or modification time, so copy it to storage that has one"
    )


def _remote_files(filesystem: Any, path: str, kind: str) -> str | None:
    from dask_hybrid.filecache.version_lookup import listed_version

    origin = filesystems.origin(filesystem)
    origin.invalidate_cache()
    try:
        if kind == LISTING:
            entries = origin.ls(path, detail=True)
        elif not glob.has_magic(path):
            entries = list(origin.find(path, detail=True).values())
        else:
            entries = list(origin.glob(path, detail=True).values())
            entries += _beyond_matches(origin, path, entries) if kind == TREES else ()
    except FileNotFoundError:
        return None
    if kind != LISTING and not entries and (glob.has_magic(path) or not origin.isdir(path)):
        return None
    _check_count(entries)
    files = [entry for entry in entries if entry["type"] != "directory"]
    versions = {entry["name"]: listed_version(origin, entry) for entry in files}
    unlisted = [name for name, version in versions.items() if version is None]
    asked = concurrently(lambda name: _remote_path(origin, name), unlisted)
    versions.update(zip(unlisted, asked, strict=True))
    return _digest(sorted((entry["name"], versions.get(entry["name"]) or "") for entry in entries))


def _beyond_matches(filesystem: Any, pattern: str, matches: list[Any]) -> list[Any]:
    """The files in the folders that match, or under the pattern itself: a name may hold ``[1]``."""
    folders = {entry["name"] for entry in matches if entry["type"] == "directory"}
    roots = [folder for folder in folders if os.path.dirname(folder) not in folders]
    roots += [] if "*" in pattern else [pattern]
    matched = {entry["name"] for entry in matches}
    below = (entry for root in roots for entry in filesystem.find(root, detail=True).values())
    return [entry for entry in below if entry["name"] not in matched]


def _check_count(entries: Sequence[Any]) -> None:
    if len(entries) > MOST_FILES:
        raise NoVersionError(
            f"a folder holds over {MOST_FILES:,} files, so list those that the step reads in"
            " inputs="
        )


def _digest(items: list[Any]) -> str:
    return hashlib.sha256(ascii(items).encode()).hexdigest()[:32]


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
            if source.kind in (PATH, LISTING, TREE, TREES) and version not in (None, FOLDER)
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
                    return f"{source.label} changed"
            found = concurrently(lambda source: current_version(source, strings), remote)
        except NoVersionError as error:
            return str(error)
        now.update(zip(remote, found, strict=True))
        return next((f"{s.label} changed" for s in remote if now[s] != self.versions[s]), None)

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


def _arrive(versions: Versions, refusal: str | None, parts: Any, known: dict[str, Any]) -> Record:
    filesystems.known.update(known)
    return Record(versions, refusal, parts)
