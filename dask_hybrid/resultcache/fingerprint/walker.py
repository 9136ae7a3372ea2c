"""Reducing a graph of Python objects to a digest, in which shared objects are hashed once."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from dask_hybrid.resultcache.fingerprint.bindings import Snapshot
from dask_hybrid.resultcache.fingerprint.mentions import Mentions
from dask_hybrid.resultcache.fingerprint.names import LONGEST
from dask_hybrid.resultcache.fingerprint.record import Deferred, Fingerprint
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable, kind_of, redact

#: Describes one object to the walker, by calling its `add`, `tag` and `raw`.
Rule = Callable[["Walker", Any], None]

# Remembering a small container costs more than hashing it again.
_SMALL, _SHALLOW = 16, 6
_MOST_SHARED = 32


class Inline(NamedTuple):
    """A rule for objects that are never shared and form no cycle, such as tasks."""

    rule: Rule


class _Summary(NamedTuple):
    digest: bytes
    mentions: tuple[Mentions, ...]
    chained: tuple[Fingerprint, ...]
    cycle: tuple[int, ...]  # the other objects on a cycle with this one
    subject: Any  # kept alive, so that its id is not used again


class _Frame:
    """The description of one object, in the making."""

    __slots__ = ("chained", "depth", "low", "mentions", "parts", "position", "shared")

    def __init__(self, position: int) -> None:
        self.parts: list[bytes] = []
        self.mentions = Mentions()
        self.shared: dict[Mentions, None] = {}
        self.chained: list[Fingerprint] = []
        self.position = self.low = position
        self.depth = 0

    def all_mentions(self) -> tuple[Mentions, ...]:
        if len(self.shared) > _MOST_SHARED:
            for each in self.shared:
                self.mentions.absorb(each)
            self.shared.clear()
        return (self.mentions, *self.shared) if self.mentions else tuple(self.shared)


class Walker:
    """Every part of a description carries its kind and its length, so no two run together.

    Cycles are found as in Tarjan's algorithm. A reference into an unfinished cycle is written
    as a distance, and only the object by which the cycle was entered is remembered. A digest
    thus does not depend on what was walked before.
    """

    def __init__(self, rule_for: Callable[[type], Rule | Inline]) -> None:
        self._rule_for = rule_for
        self._rules: dict[type, Rule | Inline] = {}
        self._done: dict[int, _Summary] = {}
        self._refused: dict[int, tuple[str, Any]] = {}
        self._open: dict[int, tuple[int, Any]] = {}
        self._frame = _Frame(0)
        #: While inside a fused task: what its inner keys stand for.
        self.scope: dict[Any, Any] = {}

    @property
    def mentions(self) -> Mentions:
        return self._frame.mentions

    def watch_if_argument(self, value: Any) -> None:
        """Notice if an argument is altered later. What code holds is watched with the code."""
        if self._frame.position == 1:
            self.mentions.guards.append(Snapshot(f"a {kind_of(value)} argument", value))

    @property
    def has_seen_loading(self) -> bool:
        """Whether the object in hand, as far as it has been described, reads files."""
        return any(each.loads for each in (self._frame.mentions, *self._frame.shared))

    def walk(
        self, objects: tuple[Any, ...]
    ) -> tuple[bytes, tuple[Mentions, ...], list[Fingerprint]]:
        frame = self._frame = _Frame(0)
        try:
            for each in objects:
                self.add(each)
        except RecursionError:
            raise Unfingerprintable(
                f"an object is nested too deeply for Python's limit of {sys.getrecursionlimit()}"
                " calls; pass flatter data"
            ) from None
        return b"".join(frame.parts), frame.all_mentions(), frame.chained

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
        if cls is str and len(value) <= LONGEST:
            data = value.encode("utf-8", "surrogatepass")
            frame.parts.append(b"s%d:%b" % (len(data), data))
            if value:
                frame.mentions.strings.add(value)
        elif cls is int:
            frame.parts.append(b"i%x;" % value)
        elif value is None or cls is bool or cls is float:
            frame.parts.append(b"v%a;" % value)
        elif (cls is tuple or cls is list) and len(value) <= _SMALL and frame.depth < _SHALLOW:
            frame.parts.append(b"%b%d:" % (b"t" if cls is tuple else b"l", len(value)))
            frame.depth += 1
            for item in value:
                self.add(item)
            frame.depth -= 1
        elif cls is Fingerprint or cls is Deferred:
            frame.parts.append(b"F%b;" % value.digest.encode())
            frame.chained.append(value)
        else:
            rule = self._rules.get(cls) or self._rules.setdefault(cls, self._rule_for(cls))
            if isinstance(rule, Inline):
                rule.rule(self, value)
            else:
                self._add_shared(value, rule)

    def digest_of(self, describe: Rule, value: Any, *, mention: bool = True) -> bytes:
        """The digest of what `describe` adds, which is kept out of the current description.

        With ``mention=False``, the strings in it are not taken as the names of files.
        """
        frame = self._frame
        kept = frame.parts, frame.mentions, frame.shared, frame.depth
        frame.parts = []
        if not mention:
            frame.mentions, frame.shared = Mentions(), {}
        try:
            describe(self, value)
            return hashlib.sha256(b"".join(frame.parts)).digest()
        finally:
            frame.parts, frame.mentions, frame.shared, frame.depth = kept

    def add_quietly(self, value: Any) -> None:
        """Add a value whose strings are known to name no file."""
        self.raw(self.digest_of(Walker.add, value, mention=False))

    def add_apart(self, value: Any) -> tuple[bytes, tuple[Mentions, ...]]:
        """Add a value, and return its own digest and mentions."""
        frame = self._frame
        kept = frame.mentions, frame.shared
        frame.mentions, frame.shared = Mentions(), {}
        try:
            digest, mentions = self.digest_of(Walker.add, value), frame.all_mentions()
        finally:
            frame.mentions, frame.shared = kept
        frame.parts.append(digest)
        frame.shared.update(dict.fromkeys(mentions))
        return digest, mentions

    def _add_shared(self, value: Any, rule: Rule) -> None:
        frame, key = self._frame, id(value)
        if key in self._open:
            position = self._open[key][0]
            frame.low = min(frame.low, position)
            frame.parts.append(b"^%d;" % (frame.position - position))
            return
        summary = self._done.get(key)
        if summary is None or (summary.cycle and not self._open.keys().isdisjoint(summary.cycle)):
            summary = self._summarize(value, rule)
        frame.parts.append(summary.digest)
        for each in summary.mentions:
            frame.shared[each] = None
        frame.chained += summary.chained

    def _summarize(self, value: Any, rule: Rule) -> _Summary:
        key, outer, scope = id(value), self._frame, self.scope
        if key in self._refused:
            raise Unfingerprintable(self._refused[key][0])
        position = len(self._open) + 1
        self._open[key] = position, value
        frame = self._frame = _Frame(position)
        self.scope = {}
        try:
            rule(self, value)
        except Exception as error:
            self._close(position)
            if isinstance(error, RecursionError):
                raise
            reason = str(error) if isinstance(error, Unfingerprintable) else _failure(value, error)
            self._refused[key] = reason, value
            raise Unfingerprintable(reason) from None
        finally:
            self._frame, self.scope = outer, scope
        digest = b"@" + hashlib.sha256(b"".join(frame.parts)).digest()
        if frame.low < position:
            outer.low = min(outer.low, frame.low)
            return _Summary(digest, frame.all_mentions(), tuple(frame.chained), (), value)
        cycle = self._close(position)[:-1]
        summary = _Summary(digest, frame.all_mentions(), tuple(frame.chained), cycle, value)
        self._done[key] = summary
        return summary

    def _close(self, position: int) -> tuple[int, ...]:
        return tuple([self._open.popitem()[0] for _ in range(len(self._open) - position + 1)])


def _failure(value: Any, error: Exception) -> str:
    return (
        f"the state of a {kind_of(value)} cannot be read"
        f" ({type(error).__name__}: {redact(str(error))[:200]}); pass the data or the path"
        " that it is made from"
    )
