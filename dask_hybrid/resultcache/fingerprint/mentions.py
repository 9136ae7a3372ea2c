"""What a walk finds besides a digest: the things that may point outside the objects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dask_hybrid.resultcache.fingerprint.bindings import Binding
    from dask_hybrid.resultcache.fingerprint.loaders import SetupUse
    from dask_hybrid.resultcache.fingerprint.record import Guard

#: The code lists folders, so "." and "*" are meant as paths.
LISTS_FOLDERS = "lists folders"
#: The code reads the environment, so any string may name a variable.
READS_ENVIRONMENT = "reads the environment"
#: The code gives a filesystem options of its own, so a URL alone does not say where it points.
CONFIGURES_STORAGE = "configures storage"
STORAGE_SETTINGS = frozenset(
    {"storage_options", "endpoint_url", "client_kwargs", "account_name", "anon"}
)


class Mentions:
    """The finds in one object. Shared, by identity, by everything that holds that object."""

    def __init__(self) -> None:
        self.strings: set[str] = set()  # each may name a file
        self.places: list[tuple[Any, str]] = []  # each does: (filesystem or None, path)
        self.filesystems: list[Any] = []  # on which the strings may be paths
        self.options: list[dict[str, Any]] = []  # `storage_options` for the URLs among them
        self.habits: set[str] = set()
        self.suffixes: set[str] = set()  # which the code may put on a path that it is given
        self.bindings: list[Binding] = []
        self.guards: list[Guard] = []
        self.uninstalled: set[str] = set()
        self.loads = False  # whether the code evidently reads files
        self.setups: list[SetupUse] = []
        self.memos: list[Any] = []  # functions under `lru_cache` that read files

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def sets_context(self) -> bool:
        """Whether this changes the meaning of strings that other objects mention."""
        return bool(self.filesystems or self.options or self.habits or self.suffixes)

    def absorb(self, other: Mentions) -> None:
        self.strings |= other.strings
        self.places += other.places
        self.filesystems += other.filesystems
        self.options += other.options
        self.habits |= other.habits
        self.suffixes |= other.suffixes
        self.bindings += other.bindings
        self.uninstalled |= other.uninstalled
        self.guards += other.guards
        self.loads |= other.loads
        self.setups += other.setups
        self.memos += other.memos
