"""Reducing a graph of Python objects to a digest, in which shared objects are hashed once.

On its way, the hasher notes what may point outside the objects, such as paths and libraries. The
result cache has `gather` sort those only on a miss, so noting one must cost next to nothing.
"""

from __future__ import annotations

import hashlib
import marshal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType
from typing import Any, ClassVar, NamedTuple

from dask_hybrid.core.hashing import UnhashableError, describe_error, kind_of
from dask_hybrid.core.hashing.snapshots import CONTAINERS, Snapshot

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
    #: Stored arrays, each as words for its shape, and that.
    shapes: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)  # of the code's long tables
    docstrings: list[tuple[str, str]] = field(default_factory=list)  # the user's, by their owners
    #: For each function that may evaluate a string, the globals that the string could name.
    scopes: list[set[str]] = field(default_factory=list)
    thread_settings: list[tuple[str, Any]] = field(default_factory=list)  # in a `threading.local`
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


#: Describes one object to the hasher, by calling its `add`, `tag` and `raw`.
Rule = Callable[["Hasher", Any], None]

#: The mark of code that reads docstrings. They count only where there is some.
READS_DOCSTRINGS = object()
#: That of a `threading.local`. What the code itself sets there, each thread has made for itself.
HOLDS_THREAD_LOCAL = object()
LONGEST_PATH = 4096
# Remembering a small container costs more than hashing it again.
_SMALL, _SHALLOW = 16, 6
LONG = 64  # items, from which a collection of plain values is hashed in one call
SAMPLE = 200  # items that `settings_digest` looks at. A longer table gets a `Snapshot`.
# Items, from which a table of strings is hashed once in a run. Each task would take 0.3 ms or more.
_LASTING = 2048
_MOST_LASTING = 8  # A worker may unpickle a copy of a table for each task.
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_SEQUENCES = frozenset({tuple, list})


class Inline(NamedTuple):
    """A rule for objects that are never shared and form no cycle, such as tasks."""

    rule: Rule


class Hashed(NamedTuple):
    digest: bytes
    notes: Notes


class _Marked(bytes):
    """A digest with the marks in it."""

    marks: Iterable[int]


class _Summary(NamedTuple):
    digest: bytes
    notes: Notes
    cycle: tuple[int, ...]  # the other objects on a cycle with this one
    subject: Any  # kept alive, so that its id is not used again
    marks: Iterable[int]  # see `Hasher.mark`


#: The long tables of strings that code holds, by id. Tasks may share one.
Tables = dict[int, tuple[Snapshot, _Summary]]


class _Frame:
    """The description of one object, in the making."""

    __slots__ = ("depth", "is_fixed", "is_held", "low", "marks", "notes", "parts", "position")

    def __init__(self, position: int, is_held: bool = False) -> None:
        self.is_held = is_held  # by a callable
        self.is_fixed = False
        self.parts: list[bytes] = []
        self.notes: Notes = []
        self.marks: dict[int, int] = {}  # by each id, its number here
        self.position = self.low = position
        self.depth = 0


class Hasher:
    """Hashes objects by the rules that `rule_for` gives for their types.

    It does not notice a change to an object that it has seen, so make a new one for each task or
    plan. It is not thread-safe. Hashers that are given the same `tables` hash those only once.

    Every part of a description carries its kind and its length, so no two run together. Cycles
    are found as in Tarjan's algorithm. A reference into an unfinished cycle is written as a
    distance, and only the object by which the cycle was entered is remembered. A digest thus does
    not depend on what was hashed before.
    """

    #: The globals and attributes that are left out.
    skipped: Collection[str] = ()
    #: Whether annotations, libraries' private attributes and credentials count, as they must for a
    #: result. A stream's saved state holds digests without them.
    is_exact = False
    #: If a subclass has one, it keeps here what `mark_fixed` vouches for, for the whole process.
    fixed: ClassVar[dict[int, _Summary] | None] = None

    def __init__(
        self, rule_for: Callable[[type], Rule | Inline], tables: Tables | None = None
    ) -> None:
        self._tables = {} if tables is None else tables
        self._rule_for = rule_for
        self._rules: dict[type, Rule | Inline] = {}
        self._done: dict[int, _Summary] = {}
        self._refused: dict[int, tuple[str, Any]] = {}
        self._open: dict[int, tuple[int, Any]] = {}
        self._frame = _Frame(0)
        #: While a task is hashed: the digests of the results that it refers to, by key.
        self.references: dict[Any, bytes] = {}

    def hash(self, *objects: Any, salt: bytes = b"") -> Hashed:
        """The digest of `objects`, and of the code and constants that they use.

        Raises
        ------
        UnhashableError
            If something about them could change without changing the digest.
        """
        frame = self._frame = _Frame(0)
        try:
            for each in objects:
                self.add(each)
            if id(HOLDS_THREAD_LOCAL) in frame.marks:
                found = gather(frame.notes)
                own: set[str] = set().union(*found.assigned)
                self.add([each for each in found.thread_settings if each[0] not in own])
        except RecursionError:
            raise UnhashableError(
                f"an object is nested too deeply for Python's limit of {sys.getrecursionlimit()}"
                " calls; pass flatter data"
            ) from None
        if id(READS_DOCSTRINGS) in frame.marks:
            self.add(sorted(set(gather(frame.notes).docstrings)))
        return Hashed(hashlib.sha256(b"".join([salt, *frame.parts])).digest(), frame.notes)

    def counted_version(self, module: str, version: str) -> str:
        """What counts as the version of a library's module. A subclass may put another for it."""
        return version

    def mark_fixed(self) -> None:
        """The object in hand is a library's, and its description cannot change."""
        self._frame.is_fixed = True

    def mark(self, value: Any) -> None:
        """Have it count where else `value` appears, as ``is`` tells it from its equals."""
        if self.is_exact:
            self._add_marks([id(value)])

    def _add_marks(self, marks: Iterable[int]) -> None:
        numbers = self._frame.marks
        self._frame.parts += (b"o%d;" % numbers.setdefault(each, len(numbers)) for each in marks)

    def note(self, field: str, value: Any) -> None:
        """Have `value` appear in that field of the object's `Mentions`."""
        self._frame.notes.append((field, value))

    def note_string(self, text: str) -> None:
        self._frame.notes.append(text)

    def tag(self, text: str) -> None:
        """Add text that is not data, and so names no file."""
        self.raw(text.encode("utf-8", "surrogatepass"))

    def raw(self, data: Any) -> None:
        """Add bytes, or any contiguous buffer of them."""
        if len(data) > 256:
            self._frame.parts.append(b"#" + hashlib.sha256(data).digest())
        else:
            self._frame.parts.append(b"r%d:%b" % (len(data), data))

    def add(self, value: Any) -> None:
        frame, cls = self._frame, type(value)
        if cls is str and len(value) <= LONGEST_PATH:
            data = value.encode("utf-8", "surrogatepass")
            frame.parts.append(b"s%d:%b" % (len(data), data))
            frame.notes.append(value)
        elif cls is int:
            frame.parts.append(b"i%x;" % value)
        elif value is None or cls is bool or cls is float:
            frame.parts.append(b"v%a;" % value)
        elif (cls is tuple or cls is list) and len(value) <= _SMALL and frame.depth < _SHALLOW:
            frame.parts.append(b"%b%d:" % (b"t" if cls is tuple else b"l", len(value)))
            frame.depth += 1
            for item in tuple(value):
                self.add(item)
            frame.depth -= 1
        else:
            rule = self._rules.get(cls) or self._rules.setdefault(cls, self._rule_for(cls))
            if isinstance(rule, Inline):
                rule.rule(self, value)
            else:
                self._add_shared(value, rule)

    def add_at_once(self, items: Collection[Any]) -> bool:
        """Add a long collection of plain values, such as a vocabulary. False if it is not one."""
        if len(items) < LONG:
            return False
        items = flat = list(items)
        kinds = set(map(type, flat))
        if kinds <= _SEQUENCES:
            flat = list(chain.from_iterable(items))
            kinds = set(map(type, flat))
        if not kinds <= _PLAIN:
            return False
        # Later versions of the format depend on which objects are shared or interned.
        self._frame.parts.append(b"m" + hashlib.sha256(marshal.dumps(items, 2)).digest())
        if str in kinds:
            self.note("collections", flat)
        return True

    def digest_of(self, value: Any, *, notes: Notes | None = None) -> bytes:
        """The digest of `value`, which is kept out of the current description.

        The notes on it go to `notes`, if that is given.
        """
        frame = self._frame
        kept = frame.parts, frame.notes, frame.depth
        frame.parts, frame.notes = [], frame.notes if notes is None else notes
        try:
            self.add(value)
            return hashlib.sha256(b"".join(frame.parts)).digest()
        finally:
            frame.parts, frame.notes, frame.depth = kept

    def digest_apart(self, value: Any) -> bytes:
        """As `digest_of`, for one of several parts whose order differs between processes.

        It does not depend on the marks of the others. `add_digests` adds it with its own.
        """
        frame = self._frame
        outer, frame.marks = frame.marks, {}
        try:
            digest = self.digest_of(value)
            if frame.marks:
                digest = _Marked(digest)
                digest.marks = frame.marks
            return digest
        finally:
            frame.marks = outer

    def add_digests(self, *digests: bytes) -> None:
        self.raw(b"".join(digests))
        for digest in digests:
            if type(digest) is _Marked:
                self._add_marks(digest.marks)

    def add_quietly(self, value: Any) -> None:
        """Add a value whose strings are known to name no input."""
        self.raw(self.digest_of(value, notes=[]))

    def add_under(self, notes: Notes, value: Any) -> None:
        """Add a value, and keep the notes on it together in the empty list `notes`."""
        frame = self._frame
        outer, frame.notes = frame.notes, notes
        outer.append(notes)
        try:
            self.add(value)
        finally:
            frame.notes = outer

    def _add_shared(self, value: Any, rule: Rule) -> None:
        frame, key = self._frame, id(value)
        if self.fixed and (known := self.fixed.get(key)):
            frame.parts.append(known.digest)
            frame.notes.append(known.notes)
            return
        if key in self._open:
            position = self._open[key][0]
            frame.low = min(frame.low, position)
            frame.parts.append(b"^%d;" % (frame.position - position))
            return
        summary = self._done.get(key)
        if (table := self._tables.get(key)) and table[0].length == len(value):
            summary = summary if table[0].is_outdated else table[1]
        if summary is None or (summary.cycle and not self._open.keys().isdisjoint(summary.cycle)):
            summary = self._summarize(value, rule)
        frame.parts.append(summary.digest)
        if summary.marks:
            self._add_marks(summary.marks)
        if summary.notes:
            frame.notes.append(summary.notes)

    def _summarize(self, value: Any, rule: Rule) -> _Summary:
        key, outer, references = id(value), self._frame, self.references
        if key in self._refused:
            raise UnhashableError(self._refused[key][0])
        position = len(self._open) + 1
        self._open[key] = position, value
        frame = self._frame = _Frame(position, outer.is_held or callable(value))
        if callable(value):
            frame.notes = Held()
        self.references = {}  # A summary is used again, so it must not depend on them.
        try:
            rule(self, value)
        except Exception as error:
            self._close(position)
            if isinstance(error, RecursionError):
                raise
            reason = str(error) if isinstance(error, UnhashableError) else _failure(value, error)
            self._refused[key] = reason, value
            raise UnhashableError(reason) from None
        finally:
            self._frame, self.references = outer, references
        digest = b"@" + hashlib.sha256(b"".join(frame.parts)).digest()
        if frame.low < position:
            outer.low = min(outer.low, frame.low)
            return _Summary(digest, frame.notes, (), value, frame.marks)
        summary = _Summary(digest, frame.notes, self._close(position)[:-1], value, frame.marks)
        if outer.is_held and self.is_exact and _length(value) >= LONG:
            summary = self._as_table(summary)
        (self.fixed if frame.is_fixed and self.fixed is not None else self._done)[key] = summary
        return summary

    def _as_table(self, summary: _Summary) -> _Summary:
        """Its strings name the files of all the tasks, so they must not count for each."""
        notes: Notes = []
        strings, seen, groups = [], set(), [summary.notes]
        for note in chain.from_iterable(groups):
            if type(note) is str:
                strings.append(note)
            elif id(note) not in seen and note[:1] != ("paths",):
                seen.add(id(note))
                (groups if type(note) is list else notes).append(note)
        notes += [("collections", strings)] * bool(strings)
        table, has_strings = summary.subject, any(note[:1] == ("collections",) for note in notes)
        is_table = has_strings or isinstance(table, CONTAINERS)  # and no model's weights
        if len(table) <= SAMPLE or summary.cycle or not is_table:
            return summary._replace(notes=notes)
        cls, rule_for, digest = type(self), self._rule_for, summary.digest
        snapshot = Snapshot(table, lambda: cls(rule_for)._summary_digest(table) == digest)
        notes = [note for note in notes if note[:1] != ("snapshots",)]  # It covers its parts.
        summary = summary._replace(notes=[*notes, ("snapshots", snapshot)])
        if has_strings and len(table) >= _LASTING:
            if len(self._tables) >= _MOST_LASTING:
                self._tables.clear()
            self._tables[id(table)] = snapshot, summary
        return summary

    def _summary_digest(self, value: Any) -> bytes:
        self.hash(value)
        return self._frame.parts[0]

    def _close(self, position: int) -> tuple[int, ...]:
        return tuple([self._open.popitem()[0] for _ in range(len(self._open) - position + 1)])


def _length(value: Any) -> int:
    """That of a container, an array or a table, and 0 for anything else."""
    if isinstance(value, CONTAINERS):
        return len(value)
    is_array = kind_of(value).startswith(("numpy.", "pandas.")) and isinstance(value, Sized)
    return len(value) if is_array and getattr(value, "shape", None) else 0


def _failure(value: Any, error: Exception) -> str:
    return (
        f"the state of a {kind_of(value)} cannot be read ({describe_error(error)}); pass the data"
        " or the path that it is made from"
    )
