"""What the hasher meets besides a digest: the things that may point outside the objects.

The result cache looks at these only on a miss, so noting one must cost next to nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

#: Strings, pairs of a field of `Mentions` and a value for it, and the notes of shared objects.
Notes = list[Any]


@dataclass
class Mentions:
    """The notes on some objects, sorted."""

    strings: set[str] = field(default_factory=set)
    #: Long collections of plain values, which may hold more strings.
    collections: list[Any] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)  # from `Path` objects
    homes: list[str] = field(default_factory=list)  # the folders of code that uses `__file__`
    #: The files that open handles read, each as a filesystem (None is the local one) and a path.
    handles: list[tuple[Any, str]] = field(default_factory=list)
    folders: list[tuple[Any, str]] = field(default_factory=list)  # the same, for whole folders
    filesystems: list[Any] = field(default_factory=list)
    options: list[dict[str, Any]] = field(default_factory=list)  # for filesystems
    generators: list[Any] = field(default_factory=list)  # of random numbers
    memos: list[Any] = field(default_factory=list)  # functions under `lru_cache`
    setups: list[Any] = field(default_factory=list)  # those of hybrid functions
    #: Functions that fill a global or an attribute on first use.
    lazy_loaders: list[CodeType] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)  # modules
    callables: list[Any] = field(default_factory=list)  # those of libraries, held directly
    #: For each function, the globals and attributes that it changes as it works.
    assigned: list[set[str]] = field(default_factory=list)

    def all_strings(self) -> set[str]:
        collected = (item for items in self.collections for item in items if type(item) is str)
        return self.strings.union(collected)


def gather(notes: Iterable[Any]) -> Mentions:
    found, seen, pending = Mentions(), set(), [notes]
    while pending:
        for note in pending.pop():
            if type(note) is str:
                found.strings.add(note)
            elif type(note) is tuple:
                getattr(found, note[0]).append(note[1])
            elif id(note) not in seen:
                seen.add(id(note))
                pending.append(note)
    return found
