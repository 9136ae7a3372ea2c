"""The cache pass: one load-or-compute task for each partition of each cache point.

Such a task holds the upstream tasks that only it needs, since a pruned graph could not recompute
a miss. Those that are shared, that can run side by side, or that belong on another device or
worker, stay in the graph, unless the entry is known to exist: then they travel along as a recipe,
and a hit runs nothing.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from dask_hybrid._compat import DataNode, GraphNode, Task, TaskRef
from dask_hybrid.graph.subgraph import toposort
from dask_hybrid.graph.view import placement_of
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.stages import Stage
from dask_hybrid.resultcache.cached import Cached, Location, Recipe, fingerprint_task, present
from dask_hybrid.resultcache.fingerprint import Fingerprint, Fingerprinter, Unfingerprintable
from dask_hybrid.resultcache.literals import Literals

if TYPE_CHECKING:
    from distributed import Client

Key = Hashable


class Fingerprints:
    """Those of a draft's results as of now, each taken once.

    `guarded` ones also notice, when they are checked, an argument that was changed in place.
    Once one proves to have a remote input, those behind `likely` are all looked up at once.
    """

    def __init__(
        self,
        tasks: Mapping[Key, GraphNode],
        fingerprinter: Fingerprinter,
        *,
        guarded: bool = False,
        likely: Collection[Key] = (),
    ) -> None:
        self._guarded = guarded
        self._likely = likely
        self._tasks = dict(tasks)
        self._fingerprinter = fingerprinter
        self._found: dict[Key, Fingerprint] = {}

    def of(self, key: Key) -> Fingerprint:
        def unknown(key: Key) -> list[Key]:
            if key not in self._tasks:
                raise Unfingerprintable("an input is held by the cluster")
            return [need for need in self._tasks[key].dependencies if need not in self._found]

        for each in () if key in self._found else toposort([key], unknown):
            task = self._tasks[each]
            found = fingerprint_task(task, self._found, self._fingerprinter)
            if self._guarded and (guard := Literals.of(each, task)):
                found = replace(found, guards=(*found.guards, guard))
            self._found[each] = found
            if self._likely and any(file.filesystem is not None for file in found.inputs):
                self._look_ahead()
        return self._found[key]

    def _look_ahead(self) -> None:
        tasks, likely, self._likely = self._tasks, self._likely, ()
        upstream = toposort(likely, lambda key: [k for k in tasks[key].dependencies if k in tasks])
        # A task with inputs may get its storage options from them.
        roots = (tasks[key] for key in upstream if not tasks[key].dependencies)
        self._fingerprinter.look_ahead(roots)


class Caching:
    """Rewrites `draft` so that the results of the stages in `points` go through the cache.

    `device` says what a stage runs on; tasks are joined only where that is equal.
    """

    def __init__(
        self,
        draft: MutableGraph,
        points: Collection[Stage],
        device: Callable[[Stage], str | None],
        fingerprinter: Fingerprinter,
    ) -> None:
        self.draft = draft
        wanted = [key for key in draft.tasks if draft.stage[key] in points]
        self.fingerprints = Fingerprints(draft.tasks, fingerprinter, guarded=True, likely=wanted)
        self.keys: list[Key] = []
        self.refusals: list[str] = []
        self._device = device
        self._location = Location()
        self._users = {key: set(users) for key, users in draft.dependents().items()}
        for key in wanted:
            try:
                self._cache(key)
            except Unfingerprintable as refusal:  # of this partition; the first one had passed
                self.refusals.append(str(refusal))
        # Under its old key, a result persisted before a file changed would be stored as new.
        tasks = draft.tasks
        points_left = (key for key in self.keys if key in tasks)
        draft.changed.update(toposort(points_left, lambda key: tasks[key].dependencies))

    def _cache(self, key: Key) -> None:
        draft = self.draft
        inside, device = self._private(key), self._device(draft.stage[key])
        program = draft.program(inside, on_device=device == "gpu")
        known = {k: self.fingerprints.of(k) for k in program.inputs if not self._is_data(k)}
        cached = Cached(program.hybrids, program, known, self._location)
        for each in inside[:-1]:
            del draft.tasks[each]
        for need in program.inputs:
            self._users[need].difference_update(inside)
            self._users[need].add(key)
        draft.tasks[key] = Task(key, cached, *map(TaskRef, program.inputs))  # type: ignore[arg-type]
        self.keys.append(key)

    def _is_data(self, key: Key) -> bool:
        return isinstance(self.draft.tasks.get(key), DataNode)

    def _private(self, point: Key) -> list[Key]:
        """`point`, after the tasks upstream that only it needs and that may join it."""
        tasks, inside = self.draft.tasks, {point}
        waiting: dict[Key, int] = {}
        queue = [point]
        for key in queue:
            several = sum(not self._is_data(need) for need in tasks[key].dependencies) > 1
            for need in tasks[key].dependencies:
                if need not in tasks or (several and self._is_parallel(need, point)):
                    continue
                waiting[need] = waiting.get(need, len(self._users[need])) - 1
                free = not waiting[need] and need not in self.draft.requested
                if free and self._is_alike(need, point):
                    inside.add(need)
                    queue.append(need)
        return toposort([point], lambda key: [k for k in tasks[key].dependencies if k in inside])

    def _is_parallel(self, key: Key, point: Key) -> bool:
        """Whether one of several inputs is a delayed call, or one of many that `point` reduces."""
        stage = self.draft.stage
        return not self._is_data(key) and (
            type(key) is not tuple or stage[key].size > stage[point].size
        )

    def _is_alike(self, key: Key, point: Key) -> bool:
        stage, notes = self.draft.stage, self.draft.annotations
        together = self._device(stage[key]) in (self._device(stage[point]), None)
        return self._is_data(key) or (together and notes.get(key) == notes.get(point))

    def skip_upstream_of_hits(self, client: Client | None) -> None:
        """Take out of the graph what only a miss would need, for entries that some node has."""
        draft = self.draft
        digests = {}
        for key in self.keys:
            if key in draft.tasks and draft.tasks[key].func.known:  # type: ignore[attr-defined]
                try:
                    digests[key] = self.fingerprints.of(key).digest
                except Unfingerprintable:
                    continue
        hits = self._present(digests.values(), client)
        before = dict(draft.tasks)
        shared: dict[Stage, tuple[Key, Recipe, set[Stage]]] = {}
        for key, digest in digests.items():
            if digest in hits:
                if draft.stage[key] not in shared:
                    shared[draft.stage[key]] = f"recipe-{uuid.uuid4().hex}", Recipe({}), set()
                self._expect_hit(key, before, *shared[draft.stage[key]])
        for stage, (name, recipe, _) in shared.items():
            draft.tasks[name] = DataNode(name, recipe)
            draft.stage[name] = replace(stage, key=name, task=draft.tasks[name], annotations=None)
        draft.cull()

    def _expect_hit(
        self, key: Key, tasks: dict[Key, GraphNode], name: Key, shared: Recipe, seen: set[Stage]
    ) -> None:
        draft = self.draft
        cached: Cached = tasks[key].func  # type: ignore[attr-defined]
        own = {key}

        def needs(each: Key) -> Iterable[Key]:
            return [need for need in tasks[each].dependencies if need not in shared.tasks]

        upstream = toposort([k for k in cached.known if k not in shared.tasks], needs)
        for each in reversed(upstream):
            if self._users[each] <= own:
                own.add(each)
        seen.update(draft.stage[each] for each in upstream)
        stages = toposort(seen, lambda stage: stage.inputs)
        # A miss must be able to do all of it on one worker.
        notes = [draft.annotations.get(key), *(stage.annotations for stage in stages)]
        hybrids = [*cached.hybrids, *(each for stage in stages for each in stage.callees.hybrids)]
        pinned = tuple(dict.fromkeys(each for each in hybrids if each.pool))
        placement = placement_of(notes)
        if placement is None or len({each.pool for each in pinned}) > 1:
            return
        if placement:
            draft.annotations[key] = {**draft.annotations.get(key, {}), **placement}
        shared.tasks.update((each, tasks[each]) for each in upstream if each not in own)
        recipe = Recipe({each: tasks[each] for each in upstream if each in own})
        cached = replace(cached, recipe=recipe, hybrids=(*cached.hybrids, *pinned))
        draft.tasks[key] = Task(key, cached, *map(TaskRef, [*cached.arguments, name]))  # type: ignore[arg-type]

    def _present(self, digests: Iterable[str], client: Client | None) -> set[str]:
        wanted = list(digests)
        found = set(present(wanted, self._location))
        if client and (wanted := [digest for digest in wanted if digest not in found]):
            answers = client.run(present, wanted, self._location, on_error="ignore")
            found.update(*answers.values())
        return found
