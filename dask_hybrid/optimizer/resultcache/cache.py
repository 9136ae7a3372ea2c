"""Load a result, or else compute and store it. The optimizer's tasks and the stream call this."""

from __future__ import annotations

import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import toposort
from dask_hybrid.core.hashing.mentions import Mentions, gather
from dask_hybrid.core.hashing.settings import settings_digest
from dask_hybrid.devices.calls import to_host
from dask_hybrid.devices.current import running
from dask_hybrid.functions.observing import observer
from dask_hybrid.optimizer.resultcache.entries import Entries, Label, NotStoredError
from dask_hybrid.optimizer.resultcache.filesystems import Strings
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprint, rule_for
from dask_hybrid.optimizer.resultcache.input_versions import (
    PATH,
    InputSource,
    NoVersionError,
    concurrently,
    current_version,
)
from dask_hybrid.optimizer.resultcache.invalidation import Checked, Record
from dask_hybrid.optimizer.resultcache.recording.hooks import recorded
from dask_hybrid.optimizer.resultcache.recording.recorder import Recorder

logger = logging.getLogger("dask_hybrid.optimizer.results")  # the documented name

_MOST_WARNINGS = 256
_warned: set[str] = set()


class Traced(NamedTuple):
    """A value, with what it was made from. Without a digest, nothing made from it is stored."""

    value: Any
    digest: bytes | None
    record: Record
    functions: tuple[str, ...] = ()  # as a `Label` has them


class Incomplete(NamedTuple):
    """A result that must not be stored, such as one that lacks a sample that failed."""

    value: Any


class Declaration(NamedTuple):
    """The ``inputs=`` of a whole collection, and their versions from before any of it ran."""

    names: Sequence[str]
    record: Record


class Segment(NamedTuple):
    """A part of a computation, up to a result that is stored or that several parts need."""

    fingerprint: Fingerprint
    needs: Sequence[Key]
    compute: Callable[..., Any]  # takes the values of `needs`, and may return an `Incomplete`
    code: Sequence[Any]  # its functions and their arguments, which the user may alter as it runs
    name: str | None  # that under which its result is stored, if it is
    declared: Declaration | None = None


def load_or_compute(
    segments: Mapping[Key, Segment], inputs: Mapping[Key, Traced], entries: Entries
) -> Traced:
    """The result of the last of `segments`, each of which comes after those that it needs.

    It starts from the latest results that have a current entry, and stores the later ones.
    """
    output, results = list(segments)[-1], dict(inputs)

    @cache
    def strings() -> set[str]:
        return gather([each.fingerprint.notes for each in segments.values()]).possible_secrets()

    def missing(key: Key) -> Sequence[Key]:
        if key not in results and segments[key].name:
            hit = load(segments[key].fingerprint, entries, strings)
            results.update({key: hit} if hit else {})
        return () if key in results else segments[key].needs

    order = [key for key in toposort([output], missing) if key not in results]
    uses = Counter(need for key in order for need in segments[key].needs)
    for key in order:
        segment = segments[key]
        results[key] = _compute(segment, [results[need] for need in segment.needs], entries)
        uses.subtract(segment.needs)
        for need in segment.needs:
            if not uses[need]:
                del results[need]
    return _passed_on(results[output])


def load(
    fingerprint: Fingerprint,
    entries: Entries,
    strings: Strings,
    known: Checked | None = None,
) -> Traced | None:
    """The stored result, if all that it was made from is unchanged.

    `Record.first_change` describes `strings` and `known`.
    """
    if fingerprint.digest is None:
        return None
    token = observer.set(None)  # This may be inside another computation's recording.
    try:
        found = entries.load(fingerprint.digest, lambda r: not r.first_change(strings, known))
    finally:
        observer.reset(token)
    return found and _passed_on(Traced(found[0], fingerprint.digest, found[1]))


def look_up(
    digests: Mapping[bytes, bool], entries: Entries, strings: Strings = tuple
) -> dict[bytes, Record]:
    """The records of the entries that exist, for planning.

    Those that `digests` marks True are checked, and one that is stale has why as its refusal.
    """
    found = {digest: record for digest in digests if (record := entries.record_of(digest))}
    checked = [record for digest, record in found.items() if digests[digest]]
    known: Checked = {}

    def ask(source: InputSource) -> None:
        try:
            known[source] = current_version(source, strings)
        except NoVersionError:
            known[source] = "unknown"

    concurrently(ask, list({s for record in checked for s in record.versions if s.filesystem}))
    for record in checked:
        record.refuse(record.first_change(strings, known))
    return found


def current_records(
    digests: Mapping[bytes, bool], entries: Entries, strings: Strings = tuple
) -> dict[bytes, Record]:
    """As `look_up`, without those that are stale."""
    found = look_up(digests, entries, strings)
    return {digest: record for digest, record in found.items() if not record.refusal}


def declaration_of(names: Sequence[str]) -> Declaration:
    """The versions that a collection's ``inputs=`` have now."""
    recording = Recorder(Mentions(), sys._getframe(), names, remote=True)
    for name in names:
        recording.safely(recording.read_input, name)
    return Declaration(names, recording.record.as_part(however_short=True))


def functions_in(mentions: Mentions) -> list[str]:
    """The user's functions as a `Label` has them."""
    return sorted({f"{name} {digest[:4].hex()}" for name, digest in mentions.functions})


def warn_once(reason: str) -> None:
    """Say why something is not cached, once however many partitions it concerns."""
    topic = reason.partition(", such as")[0]
    if topic not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(topic)
        logger.warning("A result is computed but not cached: %s", reason)


def _passed_on(result: Traced) -> Traced:
    """A step may itself compute through the cache, and then depends on all that this read."""
    if isinstance(outer := observer.get(), Recorder):
        outer.record.absorb(Record(result.record.versions, parts=result.record.parts))
    return result


def _compute(segment: Segment, inputs: Sequence[Traced], entries: Entries) -> Traced:
    values, (digest, notes, refusal) = [each.value for each in inputs], segment.fingerprint
    record, functions = Record(refusal=refusal), set[str]()
    for each in inputs:
        record.absorb(each.record)
        functions.update(each.functions)
    if record.refusal is None and all(each.digest for each in inputs):
        mentions = gather(notes)
        value = _record(segment, values, mentions, record)
        functions.update(functions_in(mentions))
    else:
        value, digest = segment.compute(*values), None
    if isinstance(value, Incomplete):
        return Traced(value.value, None, record)
    if running.resident:  # The entry may be read by a worker that has no GPU.
        value = to_host(value)
    if segment.name and record.refusal:
        warn_once(record.refusal)
    elif segment.name and digest:
        _store(digest, value, record, Label(segment.name, sorted(functions)), entries)
    return Traced(value, None if record.refusal else digest, record, tuple(functions))


def _record(segment: Segment, values: Sequence[Any], mentions: Mentions, record: Record) -> Any:
    """Compute `segment`, and add what it reads to `record`."""
    for why in mentions.forbidding:  # The graph does not show a step that a function calls.
        record.refuse(f"{why}; cache what comes before it")
    assigned: set[str] = set().union(*mentions.assigned)
    code = segment.code if mentions.functions else ()  # Only the user's code has settings.
    before = settings_digest(code, assigned, rule_for)
    names = segment.declared and segment.declared.names
    with recorded(mentions, root=sys._getframe(), declared=names) as recording:
        value = segment.compute(*values)
    record.absorb(recording.record)
    record.refuse(_replaced(recording.record))
    record.absorb(segment.declared.record if segment.declared else Record())
    if settings_digest(code, assigned, rule_for) != before:
        record.refuse("a constant or an argument was altered while the step ran")
    return value


def _store(digest: bytes, value: Any, record: Record, label: Label, entries: Entries) -> None:
    def objection() -> str | None:
        # A part that has changed costs only a miss later, which is less than checking it here.
        change = Record(record.versions).first_change()
        return change and f"an input changed while it was in use, such as when {change}"

    token = observer.set(None)
    try:
        entries.store(digest, value, record, label, objection)
    except NotStoredError as error:
        warn_once(str(error))
    finally:
        observer.reset(token)


def _replaced(record: Record) -> str | None:
    """Why not to store, if this process may have read the predecessor of one of the files."""
    paths = {
        os.path.realpath(s.name) for s in record.versions if s.kind == PATH and not s.filesystem
    }
    for descriptor in os.listdir("/proc/self/fd") if paths and os.path.isdir("/proc/self") else ():
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue
        if (old := target.removesuffix(" (deleted)")) != target and old in paths:
            return f"the process still has an input open that was replaced since, such as {old}"
    return None
