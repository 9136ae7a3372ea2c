"""Load a result, or else compute and store it.

The stream calls `load_or_compute` itself. In a graph, a `CachedTask` does. It holds the upstream
tasks that only it needs. Others stay in the graph, as tasks of this kind that store nothing and
pass on a `Traced` value, so that an entry's fingerprint and record cover all that it was made from.
"""

from __future__ import annotations

import logging
import os
import sys
import uuid
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dask_hybrid.core import display
from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.fused import Subgraph, toposort
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, RunsTasks
from dask_hybrid.core.graph.reading import rewired
from dask_hybrid.core.hashing.hasher import Mentions, Tables, gather
from dask_hybrid.core.hashing.objects import settings_among, settings_digest
from dask_hybrid.devices.calls import to_host
from dask_hybrid.devices.current import running
from dask_hybrid.functions.observing import observer
from dask_hybrid.optimizer.resultcache.entries import Entries, Label, Location, NotStoredError
from dask_hybrid.optimizer.resultcache.filesystems import Strings
from dask_hybrid.optimizer.resultcache.fingerprints import (
    Fingerprint,
    Fingerprinter,
    mentions_of,
    rule_for,
)
from dask_hybrid.optimizer.resultcache.hooks import recorded
from dask_hybrid.optimizer.resultcache.input_versions import (
    PATH,
    Checked,
    InputSource,
    NoVersionError,
    Record,
    concurrently,
    current_version,
)
from dask_hybrid.optimizer.resultcache.recorder import Recorder, observed_by

logger = logging.getLogger(__name__)


class Traced(NamedTuple):
    """A value, with what it was made from.

    Nothing made from it is stored if it has no digest, or its record has a refusal.
    """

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

    def strings() -> set[str]:
        return mentions_of(each.fingerprint for each in segments.values()).possible_secrets()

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
    with observed_by(None):  # This may be inside another computation's recording.
        found = entries.load(fingerprint.digest, lambda r: not r.first_change(strings, known))
    return found and _passed_on(Traced(found[0], fingerprint.digest, found[1]))


def look_up(
    digests: Mapping[bytes, bool], entries: Entries, strings: Strings = tuple
) -> dict[bytes, Record]:
    """The records of the entries that exist, for planning.

    Those that `digests` marks True are checked. One that is stale or has no value has a refusal.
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
    recording = Recorder(Mentions(), sys._getframe(), names)
    for name in names:
        recording.safely(recording.read_input, name)
    return Declaration(names, recording.record.as_part(however_short=True))


def versions_in(mentions: Mentions) -> set[str]:
    """The user's functions and the stored arrays, each as words and a version, for a `Label`."""
    code = (f"the code of {name} {digest[:4].hex()}" for name, digest in mentions.functions)
    return {*code, *(f"{words} {'x'.join(map(str, shape))}" for words, shape in mentions.shapes)}


def warn_once(reason: str) -> None:
    """Say why something is not cached, once however many partitions it concerns."""
    message = f"A result is computed but not cached: {reason}"
    display.warn_once(logger, message, topic=reason.partition(", such as")[0])


def _passed_on(result: Traced) -> Traced:
    """A step or its loader may itself compute through the cache, and then depends on the same."""
    if isinstance(outer := observer.get(), Recorder):
        for record in (outer.record, *(outer.loaders_running() or ())):
            record.absorb(result.record)
    return result


def _made_from(inputs: Sequence[Traced], refusal: str | None) -> tuple[Record, set[str]]:
    record = Record(refusal=refusal)
    for each in inputs:
        record.absorb(each.record)
    return record, {name for each in inputs for name in each.functions}


def _compute(segment: Segment, inputs: Sequence[Traced], entries: Entries) -> Traced:
    values, (digest, notes, refusal) = [each.value for each in inputs], segment.fingerprint
    record, functions = _made_from(inputs, refusal)
    if not all(each.digest for each in inputs):
        digest = None
    if digest and not record.refusal:
        mentions = gather(notes)
        value = _record(segment, values, mentions, record)
        functions.update(versions_in(mentions))
    else:
        value = segment.compute(*values)
    if isinstance(value, Incomplete):
        return Traced(value.value, None, record)
    if running.resident:  # The entry may be read by a worker that has no GPU.
        value = to_host(value)
    if segment.name:
        with observed_by(None):
            _store(digest, value, record, Label(segment.name, sorted(functions)), entries)
    return Traced(value, digest, record, tuple(functions))


def _record(segment: Segment, values: Sequence[Any], mentions: Mentions, record: Record) -> Any:
    """Compute `segment`, and add what it reads to `record`."""
    for why in mentions.forbidding:  # The graph does not show a step that a function calls.
        record.refuse(f"{why}; cache what comes before it")
    assigned: set[str] = set().union(*mentions.assigned)
    # Only the user's code has settings, and it may alter its data.
    code = [each for each in segment.code if mentions.functions and not isinstance(each, DataNode)]
    before = settings_digest(code, assigned, rule_for)
    names = segment.declared and segment.declared.names
    with recorded(mentions, root=sys._getframe(), declared=names) as recording:
        recording.knows_all_code = not values
        value = segment.compute(*values)
    record.absorb(recording.record)
    record.refuse(_replaced(recording.record))
    record.absorb(segment.declared.record if segment.declared else Record())
    edited = [table for table in mentions.snapshots if table.is_edited()]
    edited = settings_among(edited, [*segment.code, *values], assigned, rule_for)
    if edited or settings_digest(code, assigned, rule_for) != before:
        record.refuse("a constant or an argument was altered while the step ran")
    return value


def _store(
    digest: bytes | None, value: Any, record: Record, label: Label, entries: Entries
) -> None:
    def objection() -> str | None:
        # A part that has changed costs only a miss later, which is less than checking it here.
        change = Record(record.versions).first_change()
        return change and f"an input changed while it was in use, such as when {change}"

    try:
        if record.refusal:
            raise NotStoredError(record.refusal)
        if digest:
            entries.store(digest, value, record, label, objection)
    except NotStoredError as error:
        warn_once(str(error))
        if digest:
            entries.store_refusal(digest, label.name, str(error))


def _replaced(record: Record) -> str | None:
    """Why not to store, if this process may have read the predecessor of one of the files."""
    sources = list(record.versions)  # A thread that the step started may still be adding one.
    paths = {os.path.realpath(s.name) for s in sources if s.kind == PATH and not s.filesystem}
    for descriptor in os.listdir("/proc/self/fd") if paths and os.path.isdir("/proc/self") else ():
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue
        if (old := target.removesuffix(" (deleted)")) != target and old in paths:
            return f"the process still has an input open that was replaced since, such as {old}"
    return None


class Part(NamedTuple):
    """The tasks of a `Segment` in a graph. It has the same `name` and `declared`."""

    work: Subgraph
    name: str | None = None
    declared: Declaration | None = None
    is_shuffle: bool = False  # one task of a P2P shuffle, which stays as it is

    @property
    def inputs(self) -> tuple[Key, ...]:
        return self.work.inputs


@dataclass(eq=False)
class Recipe(HoldsHybrids):
    """What the partitions of one run share: upstream work that was left out of the graph since
    they expect hits, and what a process has checked or hashed for one of them.

    It is the function of one task, whose result is a fresh copy with the digests of that moment.
    """

    parts: dict[Key, Part] = field(default_factory=dict)  # each after its inputs
    digests: dict[Key, Fingerprint] = field(default_factory=dict)
    checked: Checked = field(default_factory=dict)
    tables: Tables = field(default_factory=dict)
    hybrids: tuple[Any, ...] = ()  # It calls none.

    def __call__(self) -> Recipe:
        found = fingerprints_of(self.parts, {})
        digests = {key: each._replace(notes=[]) for key, each in found.items()}
        return Recipe(self.parts, digests)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.parts, self.digests)


@dataclass(eq=False)
class CachedTask(RunsTasks, HoldsHybrids):
    """A function of `inputs` that gives the result of the last of `parts`.

    Attributes
    ----------
    parts
        By the key of their result, each after its inputs.
    inputs
        The keys of its arguments, which are data or `Traced` values. A `Recipe` may follow them.
    is_traced
        It returns a `Traced` value, for another task of this kind.
    expects_hit
        Some node had the entry when this was planned. It then has no `inputs`, and makes them
        itself if it misses.
    """

    parts: dict[Key, Part]
    inputs: tuple[Key, ...]
    location: Location
    hybrids: tuple[Any, ...] = ()
    is_traced: bool = False
    expects_hit: bool = False

    @property
    def output(self) -> Key:
        return next(reversed(self.parts))

    @property
    def __name__(self) -> str:
        return f"cached-{self.parts[self.output].work.__name__}"

    def subgraph(self) -> tuple[Mapping[Key, GraphNode], Sequence[Key]]:
        if self.expects_hit:  # A hit reads no file, so none should be prefetched.
            return {}, ()
        return _tasks_of(self.parts), self.inputs

    def __call__(self, *arguments: Any) -> Any:
        recipe = arguments[-1] if len(arguments) > len(self.inputs) else Recipe()
        if self.expects_hit:
            result = self._load_or_recompute(recipe)
        else:
            result = self._run(self.parts, recipe, arguments)
        return result._replace(record=result.record.as_part()) if self.is_traced else result.value

    def _run(self, parts: Mapping[Key, Part], recipe: Recipe, arguments: Sequence[Any]) -> Traced:
        fingerprinter = Fingerprinter(recipe.tables)
        inputs: dict[Key, Traced] = {}
        given: dict[Key, Fingerprint] = {}
        for key, value in zip(self.inputs, arguments, strict=False):
            if isinstance(value, Traced):
                inputs[key], given[key] = value, Fingerprint(value.digest)
            else:
                given[key] = fingerprinter.of_data(value)
                inputs[key] = Traced(value, given[key].digest, Record())
        found = fingerprints_of(parts, given, fingerprinter)
        segments = {}
        for key, (work, name, declared, _) in parts.items():
            data = [given[need].notes for need in work.inputs if need in given]
            fingerprint = found[key]._replace(notes=[found[key].notes, *data])
            code = list(work.tasks.values())
            segments[key] = Segment(fingerprint, work.inputs, work, code, name, declared)
        return load_or_compute(segments, inputs, self.location.entries())

    def _load_or_recompute(self, recipe: Recipe) -> Traced:
        def all_needed() -> dict[Key, Part]:
            return parts_behind([self.output], ChainMap(self.parts, recipe.parts))

        def strings() -> set[str]:
            return mentions_of(fingerprints_of(all_needed(), {}).values()).possible_secrets()

        fingerprinter = Fingerprinter(recipe.tables)
        fingerprint = fingerprints_of(self.parts, recipe.digests, fingerprinter)[self.output]
        # The recipe's digests are of another process's code, so they must not name a new entry.
        if hit := load(fingerprint, self.location.entries(), strings, recipe.checked):
            return hit
        if any(part.is_shuffle for part in all_needed().values()):
            return self._ask_cluster(_tasks_of(all_needed()))
        return self._run(all_needed(), recipe, ())

    def _ask_cluster(self, tasks: dict[Key, GraphNode]) -> Traced:
        """One task cannot run a P2P shuffle, so it submits the tasks as they were written."""
        from distributed import worker_client

        key = f"again-{uuid.uuid4().hex}"  # The output's own key is that of this very task.
        tasks[key] = rewired(tasks.pop(self.output), key, {})
        with worker_client() as client:
            return Traced(client.get(tasks, key), None, Record())


def _tasks_of(parts: Mapping[Key, Part]) -> dict[Key, GraphNode]:
    return {key: task for part in parts.values() for key, task in part.work.tasks.items()}


def parts_behind(keys: Iterable[Key], parts: Mapping[Key, Part]) -> dict[Key, Part]:
    """Those of `parts` that make `keys`, each after its inputs."""
    order = toposort(keys, lambda key: filter(parts.__contains__, parts[key].inputs))
    return {key: parts[key] for key in order}


def fingerprints_of(
    parts: Mapping[Key, Part],
    inputs: Mapping[Key, Fingerprint],
    fingerprinter: Fingerprinter | None = None,
) -> dict[Key, Fingerprint]:
    """Those of the results of `parts`, which are in order."""
    fingerprinter = fingerprinter or Fingerprinter()
    found: dict[Key, Fingerprint] = {}
    known = ChainMap(found, inputs)  # type: ignore[arg-type]
    for key, part in parts.items():
        # A result that the cluster holds counts by its value, which only the task sees.
        found.update((need, Fingerprint(None)) for need in part.inputs if need not in known)
        found[key] = fingerprinter.of_tasks(part.work.tasks, known)
    return found


def trace_of_shuffle(work: Subgraph, *inputs: Traced) -> Traced:
    """The task beside one of a shuffle, which says what that one's result is made from."""
    given = {key: Fingerprint(each.digest) for key, each in zip(work.inputs, inputs, strict=True)}
    found = Fingerprinter().of_tasks(work.tasks, given)
    record, functions = _made_from(inputs, found.refusal)
    return Traced(None, found.digest, record.as_part(), tuple(functions))


def value_of(traced: Traced) -> Any:
    """The task that gives a traced result to the tasks that know nothing of the cache."""
    return traced.value


def trace_of(value: Any) -> Traced:
    """The task that lets go of a value, and keeps what it was made from."""
    if isinstance(value, Traced):
        return value._replace(value=None)
    return Traced(None, Fingerprinter().of_data(value).digest, Record())


def with_value(trace: Traced, value: Any) -> Traced:
    """The task that joins the two again."""
    return trace._replace(value=value)
