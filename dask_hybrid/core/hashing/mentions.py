"""What the hasher meets besides a digest: the things that may point outside the objects.

The result cache looks at these only on a miss, so noting one must cost next to nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

#: Strings, pairs of a field of `Mentions` and a value for it, and the notes of shared objects.
Notes = list[Any]


class Held(list[Any]):
    """The notes on a callable, as opposed to those on the data that it is given."""


class Declared(Held):
    """The notes on a step that has ``inputs=``, which vouches for all that its code reaches."""


@dataclass
class Reach:
    """What some code could call, as far as its text shows."""

    libraries: set[str] = field(default_factory=set)  # modules
    names: set[str] = field(default_factory=set)  # the globals and attributes in the user's code
    callables: list[Any] = field(default_factory=list)  # those of libraries, held directly
    #: By package, the attributes that the code takes of it. ``*`` stands for any of `names`.
    members: dict[str, set[str]] = field(default_factory=dict)

    def add(self, kind: str, value: Any) -> None:
        if kind == "libraries":
            self.libraries.add(value)
        elif kind == "names":
            self.names |= value
        elif kind == "members":
            self.members.setdefault(value[0].partition(".")[0], set()).update(value[1:])
        else:
            self.callables.append(value)


@dataclass
class Mentions:
    """The notes on some objects, sorted."""

    strings: set[str] = field(default_factory=set)
    #: Long collections of plain values, which may hold more strings: in the data, and in the code.
    collections: list[Any] = field(default_factory=list)
    tables: list[Any] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # from `Path` objects
    homes: list[str] = field(default_factory=list)  # the folders of code that uses `__file__`
    #: The files that open handles read, each as a filesystem (None is the local one) and a path.
    handles: list[tuple[Any, str]] = field(default_factory=list)
    folders: list[tuple[Any, str]] = field(default_factory=list)  # the same, for whole folders
    filesystems: list[Any] = field(default_factory=list)
    options: list[dict[str, Any]] = field(default_factory=list)  # for filesystems
    credentials: list[str] = field(default_factory=list)  # the strings in such options
    generators: list[Any] = field(default_factory=list)  # of random numbers
    memos: list[Any] = field(default_factory=list)  # functions under `lru_cache`
    setups: list[Any] = field(default_factory=list)  # those of hybrid functions
    #: Functions that fill a global or an attribute on first use.
    lazy_loaders: list[CodeType] = field(default_factory=list)
    #: The user's functions, each as its name and the digest of its own code.
    functions: list[tuple[str, bytes]] = field(default_factory=list)
    forbidding: list[str] = field(default_factory=list)  # each a step's `forbids_caching`
    #: For each function, the globals and attributes that it changes as it works.
    assigned: list[set[str]] = field(default_factory=list)
    #: For each function, the environment variables that it reads. "" stands for any.
    environment: list[set[str]] = field(default_factory=list)
    reach: Reach = field(default_factory=Reach)
    undeclared: Reach = field(default_factory=Reach)  # that of the code which is not `Declared`

    def all_strings(self) -> set[str]:
        return self.strings.union(strings_in(self.collections), strings_in(self.tables))

    def possible_secrets(self) -> set[str]:
        """The strings among which the originals of an entry's hashed credentials may be."""
        return self.all_strings().union(self.credentials)


def strings_in(collections: Iterable[Any]) -> Iterator[str]:
    return (item for items in collections for item in items if type(item) is str)


def gather(notes: Iterable[Any]) -> Mentions:
    found, seen = Mentions(), set()
    pending: list[tuple[Iterable[Any], type]] = [(notes, list)]
    while pending:
        group, owner = pending.pop()
        for note in group:
            if type(note) is str:
                found.strings.add(note)
            elif type(note) is tuple:
                _sort(found, owner, *note)
            elif (id(note), owner) not in seen:
                seen.add((id(note), owner))
                pending.append((note, type(note) if issubclass(type(note), owner) else owner))
    return found


def _sort(found: Mentions, owner: type, kind: str, value: Any) -> None:
    if kind in ("libraries", "names", "members", "callables"):
        found.reach.add(kind, value)
        if owner is not Declared:
            found.undeclared.add(kind, value)
    elif kind == "collections" and owner is not list:
        found.tables.append(value)
    else:
        getattr(found, kind).append(value)
