"""The task at a cache point: it loads its result, or else computes and stores it.

It holds the upstream tasks that only it needs. Other upstream tasks stay in the graph, as tasks of
this kind that store nothing and pass on a `Traced` value, so that an entry's fingerprint and record
cover all that it was made from.
"""

from __future__ import annotations

import uuid
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, RunsTasks
from dask_hybrid.core.graph.reading import rewired
from dask_hybrid.core.graph.subgraph import Subgraph, toposort
from dask_hybrid.core.hashing.mentions import gather
from dask_hybrid.optimizer.resultcache.cache import (
    Declaration,
    Segment,
    Traced,
    load,
    load_or_compute,
)
from dask_hybrid.optimizer.resultcache.entries import Location
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprint, Fingerprinter
from dask_hybrid.optimizer.resultcache.invalidation import Checked, Record


@dataclass(eq=False)
class Recipe(HoldsHybrids):
    """Upstream work that several partitions share, left out of the graph since they expect hits.

    It is the function of one task, whose result is a copy with the digests of that moment.
    """

    subgraphs: dict[Key, Subgraph] = field(default_factory=dict)  # each after its inputs
    points: dict[Key, str] = field(default_factory=dict)
    digests: dict[Key, Fingerprint] = field(default_factory=dict)
    declared: dict[Key, Declaration] = field(default_factory=dict)
    #: So that a run checks each shared file once in a process, and not once for each partition.
    checked: Checked = field(default_factory=dict)
    hybrids: tuple[Any, ...] = ()  # It calls none.

    def __call__(self) -> Recipe:
        found = fingerprints_of(self.subgraphs, {})
        digests = {key: each._replace(notes=[]) for key, each in found.items()}
        return Recipe(self.subgraphs, self.points, digests, self.declared)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.subgraphs, self.points, self.digests, self.declared)


@dataclass(eq=False)
class CachedTask(RunsTasks, HoldsHybrids):
    """A function of `inputs` that gives the result of the last of `subgraphs`.

    Attributes
    ----------
    subgraphs
        By the key of their result, each after its inputs.
    points
        The keys of those whose results are stored, with the names to store them under.
    inputs
        The keys of its arguments, which are data or `Traced` values.
    declared
        By key, the ``inputs=`` of the collection that a subgraph is a part of.
    is_traced
        It returns a `Traced` value, for another task of this kind.
    expects_hit
        Some node had the entry when this was planned. Its only argument is then a `Recipe`, and it
        makes all of its inputs itself if it misses.
    """

    subgraphs: dict[Key, Subgraph]
    points: dict[Key, str]
    inputs: tuple[Key, ...]
    location: Location
    hybrids: tuple[Any, ...] = ()
    declared: dict[Key, Declaration] = field(default_factory=dict)
    is_traced: bool = False
    expects_hit: bool = False

    @property
    def output(self) -> Key:
        return next(reversed(self.subgraphs))

    @property
    def __name__(self) -> str:
        return f"cached-{self.subgraphs[self.output].__name__}"

    def subgraph(self) -> tuple[Mapping[Key, GraphNode], Sequence[Key]]:
        if self.expects_hit:  # A hit reads no file, so none should be prefetched.
            return {}, ()
        parts = self.subgraphs.values()
        return {key: task for part in parts for key, task in part.tasks.items()}, self.inputs

    def __call__(self, *arguments: Any) -> Any:
        if self.expects_hit:
            result = self._load_or_recompute(arguments[0] if arguments else Recipe())
        else:
            result = self._run(self.subgraphs, Recipe(), arguments)
        return result._replace(record=result.record.as_part()) if self.is_traced else result.value

    def _run(
        self, subgraphs: Mapping[Key, Subgraph], recipe: Recipe, arguments: Sequence[Any]
    ) -> Traced:
        fingerprinter = Fingerprinter()
        inputs: dict[Key, Traced] = {}
        given: dict[Key, Fingerprint] = {}
        for key, value in zip(self.inputs, arguments, strict=True):
            if isinstance(value, Traced):
                inputs[key], given[key] = value, Fingerprint(value.digest)
            else:
                given[key] = fingerprinter.of_data(value)
                inputs[key] = Traced(value, given[key].digest, Record())
        found = fingerprints_of(subgraphs, given, fingerprinter)
        segments = {}
        for key, part in subgraphs.items():
            notes = [
                found[key].notes,
                *(given[need].notes for need in part.inputs if need in given),
            ]
            code = [task for task in part.tasks.values() if not isinstance(task, DataNode)]
            fingerprint = found[key]._replace(notes=notes)
            name = self.points.get(key) or recipe.points.get(key)
            declared = self.declared.get(key) or recipe.declared.get(key)
            segments[key] = Segment(fingerprint, part.inputs, part, code, name, declared)
        return load_or_compute(segments, inputs, self.location.entries())

    def _load_or_recompute(self, recipe: Recipe) -> Traced:
        parts = ChainMap(self.subgraphs, recipe.subgraphs)

        def all_needed() -> dict[Key, Subgraph]:
            return {key: parts[key] for key in toposort([self.output], lambda k: parts[k].inputs)}

        def strings() -> set[str]:
            found = fingerprints_of(all_needed(), {})
            return gather([each.notes for each in found.values()]).possible_secrets()

        fingerprint = fingerprints_of(self.subgraphs, recipe.digests)[self.output]
        hit = load(fingerprint, self.location.entries(), strings, recipe.checked)
        # The recipe's digests are of another process's code, so they must not name a new entry.
        if hit:
            return hit
        if any(isinstance(part, Relayed) for part in all_needed().values()):
            return self._ask_cluster(all_needed())
        return self._run(all_needed(), recipe, ())

    def _ask_cluster(self, subgraphs: Mapping[Key, Subgraph]) -> Traced:
        """One task cannot run a P2P shuffle, so it submits the tasks as they were written."""
        from distributed import worker_client

        tasks = {key: task for part in subgraphs.values() for key, task in part.tasks.items()}
        key = f"again-{uuid.uuid4().hex}"  # The output's own key is that of this very task.
        tasks[key] = rewired(tasks.pop(self.output), key, {})
        with worker_client() as client:
            value = client.get(tasks, key)
        return Traced(value, None, Record())


class Relayed(Subgraph):
    """One task of a P2P shuffle, which stays as it is. `trace` stands beside it."""

    def trace(self, *inputs: Traced) -> Traced:
        """What the task's result is made from, given the same of its inputs."""
        given = {
            key: Fingerprint(each.digest) for key, each in zip(self.inputs, inputs, strict=True)
        }
        found = Fingerprinter().of_tasks(self.tasks, given)
        record = Record(refusal=found.refusal)
        for each in inputs:
            record.absorb(each.record)
        functions = tuple({name for each in inputs for name in each.functions})
        return Traced(None, found.digest, record.as_part(), functions)


def fingerprints_of(
    subgraphs: Mapping[Key, Subgraph],
    inputs: Mapping[Key, Fingerprint],
    fingerprinter: Fingerprinter | None = None,
) -> dict[Key, Fingerprint]:
    """Those of the results of `subgraphs`, which are in order."""
    fingerprinter = fingerprinter or Fingerprinter()
    found: dict[Key, Fingerprint] = {}
    known = ChainMap(found, inputs)  # type: ignore[arg-type]
    for key, part in subgraphs.items():
        # A result that the cluster holds counts by its value, which only the task sees.
        found.update((need, Fingerprint(None)) for need in part.inputs if need not in known)
        found[key] = fingerprinter.of_tasks(part.tasks, known)
    return found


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
