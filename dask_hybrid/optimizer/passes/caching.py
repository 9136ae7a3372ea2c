"""The cache pass: one load-or-compute task for each partition of each cache point.

Such a task holds the upstream tasks that only it needs, since a pruned graph could not recompute
a miss. Those that are shared, that can run side by side, or that belong on another device or
worker stay in the graph, and pass on what they were made from. If the entry is known to exist they
leave the graph and travel along as a recipe, so that a hit runs nothing.
"""

from __future__ import annotations

import asyncio
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from tlz import groupby

from dask_hybrid.core._compat import DataNode, GraphNode, Task, TaskRef
from dask_hybrid.core.display import counted, listing
from dask_hybrid.core.graph.files import reads_of
from dask_hybrid.core.graph.fused import dependents, toposort, upstream
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.view import placement_of
from dask_hybrid.core.hashing.hasher import Tables
from dask_hybrid.core.storage import StoreUnavailableError
from dask_hybrid.devices.current import current_client
from dask_hybrid.optimizer.mutable_graph import MutableGraph, renamed
from dask_hybrid.optimizer.resultcache.cache import (
    CachedTask,
    Declaration,
    Part,
    Recipe,
    current_records,
    fingerprints_of,
    look_up,
    parts_behind,
    trace_of,
    trace_of_shuffle,
    value_of,
    versions_in,
    with_value,
)
from dask_hybrid.optimizer.resultcache.entries import Entries, Location
from dask_hybrid.optimizer.resultcache.fingerprints import Fingerprint, Fingerprinter, mentions_of
from dask_hybrid.optimizer.resultcache.reach import named_files
from dask_hybrid.optimizer.stages import Stage

Device = Callable[[Stage], str | None]

_MOST_REASONS = 3  # for the misses of one name
_MOST_LABELS = 256  # of one name, from which to tell what changed


@dataclass
class CacheLayout:
    """What the pass made of a graph. Its keys are those that the results had before.

    Attributes
    ----------
    points
        The results that are stored, with their names.
    parts
        All the work at and upstream of those, each part after its inputs.
    tasks
        For the results that still have a task of their own: its key now, and its function.
    """

    points: dict[Key, str]
    parts: dict[Key, Part] = field(default_factory=dict)
    tasks: dict[Key, tuple[Key, CachedTask]] = field(default_factory=dict)
    stages: dict[Key, Stage] = field(default_factory=dict)
    location: Location = field(default_factory=Location)

    def fingerprints(
        self, keys: Iterable[Key], fingerprinter: Fingerprinter
    ) -> dict[Key, Fingerprint]:
        """Those of `keys` and of all upstream, as this process sees the code and the data now."""
        return fingerprints_of(parts_behind(keys, self.parts), {}, fingerprinter)


def insert_cache_points(
    graph: MutableGraph,
    points: dict[Key, str],
    device: Device,
    declared: Mapping[Key, Declaration] = {},
) -> CacheLayout:
    """Make `points` go through the cache, under their names. Tasks join only if `device` is equal.

    `declared` has for a task the ``inputs=`` of the collection that it is a part of.
    """
    layout, region = CacheLayout(points), upstream(graph.tasks, points)
    shuffling = tasks_of_shuffles(region)
    task_of, part_of = _group(graph, region, points, shuffling, device)
    members = groupby(part_of.__getitem__, region)
    parts: dict[Key, dict[Key, Part]] = defaultdict(dict)
    for key in filter(members.__contains__, region):
        stage = layout.stages[key] = graph.stage[key]
        work = graph.subgraph(members[key], on_device=device(stage) == "gpu")
        layout.parts[key] = Part(work, points.get(key), declared.get(key), key in shuffling)
        # Shared data stays as it is.
        if not (key in shuffling or isinstance(region[task_of[key]], DataNode)):
            parts[task_of[key]][key] = layout.parts[key]

    functions = {key: _cached_task(own, layout.location) for key, own in parts.items()}
    token = uuid.uuid4().hex[:8]  # All changed keys get a longer one in the end.
    users: list[Any] = [*functions.values(), *(layout.parts[key] for key in shuffling)]
    traced = {need for each in users for need in each.inputs if need in functions}
    new_keys = {key: renamed(key, token) for key in (*traced, *shuffling)}
    _trace_shuffles(graph, layout, shuffling, new_keys, token)
    recipes = _recipes_for_tables(graph, region, task_of, token)
    for key, function in functions.items():
        function.is_traced = key in traced
        layout.tasks[key] = new_keys.get(key, key), function
        inputs = [new_keys.get(need, need) for need in function.inputs]
        inputs += [recipes[key]] if key in recipes else []
        reads = any(task.data_producer for task in function.subgraph()[0].values())
        _put_task(graph, key, new_keys.get(key, key), function, inputs, is_reader=reads)
    # Under its old key, a result that was persisted before a file changed would be used again.
    graph.changed.update(functions)
    graph.cull()
    return layout


def _recipes_for_tables(
    graph: MutableGraph, region: Mapping[Key, GraphNode], task_of: Mapping[Key, Key], token: str
) -> dict[Key, Key]:
    """A `Recipe` for each task whose code holds a long table, which a run then hashes only once."""

    @cache
    def holds_table(stage: Stage) -> bool:
        tables: Tables = {}
        if stage.size > 1 and stage.callees.has_user_code:
            Fingerprinter(tables).of(stage.task)
        return bool(tables)

    holders = {task_of[key] for key in region if holds_table(graph.stage[key])}
    if not holders:
        return {}
    name, stage = f"recipe-{token}", graph.stage[next(iter(holders))]
    graph.tasks[name], graph.stage[name] = Task(name, Recipe()), stage.as_plumbing
    # One that waited for it would not have its files copied ahead.
    holders -= {task_of[key] for key in _prefetching(graph, region)}
    return dict.fromkeys(holders, name)


def tasks_of_shuffles(tasks: Mapping[Key, GraphNode]) -> set[Key]:
    """The keys of the P2P barriers, of the tasks that send to them, and of those that receive."""
    barriers = {key for key, task in tasks.items() if type(task).__name__ == "P2PBarrierTask"}
    senders = (need for key in barriers for need in tasks[key].dependencies)
    receivers = (key for key, task in tasks.items() if not barriers.isdisjoint(task.dependencies))
    return {*barriers, *senders, *receivers} if barriers else set()


def _trace_shuffles(
    graph: MutableGraph,
    layout: CacheLayout,
    shuffling: Collection[Key],
    new_keys: Mapping[Key, Key],
    token: str,
) -> None:
    """A shuffle moves bare values, so what they were made from goes around it."""

    def put(key: Any, stage: Stage, function: Callable[..., Any], *needs: Any) -> None:
        graph.tasks[key] = Task(key, function, *map(TaskRef, needs))
        graph.stage[key] = stage.as_plumbing

    for key in shuffling:
        part, stage = layout.parts[key], graph.stage[key]
        traces = [renamed(need, f"trace-{token}") for need in (key, *part.inputs)]
        put(traces[0], stage, partial(trace_of_shuffle, part.work), *traces[1:])
        put(new_keys[key], stage, with_value, traces[0], key)
        for need, trace in zip(part.inputs, traces[1:], strict=True):
            if need not in shuffling:
                put(trace, stage, trace_of, new_keys.get(need, need))


def skip_upstream_of_hits(
    graph: MutableGraph, layout: CacheLayout, fingerprinter: Fingerprinter
) -> None:
    """Where some node has the entry, take what only a miss would need out of the graph."""
    ends = {new: key for key, (new, _) in layout.tasks.items() if key in layout.points}
    # Data counts too, since each task that reads it would hash it again.
    deep = {key: None for key in ends.values() if layout.tasks[key][1].inputs}
    candidates = dict.fromkeys([*deep, *map(ends.__getitem__, _prefetching(graph, ends))])
    found = layout.fingerprints(candidates, fingerprinter)
    digests = {key: digest for key in candidates if (digest := found[key].digest)}
    strings = cache(lambda: mentions_of(found.values()).possible_secrets())
    # A stale entry would have each partition repeat the shared work, so those must be checked.
    wanted = {digest: key in deep for key, digest in digests.items()}
    held = set(current_records(wanted, layout.location.entries(), strings))
    missing = {digest: check for digest, check in wanted.items() if digest not in held}
    if missing and (client := current_client()) and not client.asynchronous:
        held.update(*client.run(_held_here, missing, layout.location, on_error="ignore").values())
    hits = {layout.tasks[key][0]: key for key, digest in digests.items() if digest in held}
    if not hits:
        return

    users = dependents(layout.parts, "inputs")
    recipes: dict[Stage, _SharedWork] = defaultdict(_SharedWork)

    def needs(key: Key) -> Iterable[Key]:
        if key in hits:
            shared = recipes[layout.stages[hits[key]]]
            if _expect_hit(graph, layout, hits[key], users, shared):
                return ()
        return graph.tasks[key].dependencies if key in graph.tasks else ()

    toposort(graph.requested, needs)  # A hit behind another hit is never reached.
    for stage, shared in recipes.items():
        graph.tasks[shared.key] = Task(shared.key, shared.recipe)
        graph.stage[shared.key] = stage.as_plumbing
    graph.cull()


def _group(
    graph: MutableGraph,
    region: dict[Key, GraphNode],
    points: Collection[Key],
    shuffling: Collection[Key],
    device: Device,
) -> tuple[dict[Key, Key], dict[Key, Key]]:
    """For each task, the result in whose task it will run, and the one in whose part."""
    users = dependents(graph.tasks)
    task_of: dict[Key, Key] = {}
    part_of: dict[Key, Key] = {}

    def is_data(key: Key) -> bool:
        return isinstance(region.get(key), DataNode)

    @cache
    def has_several_inputs(key: Key) -> bool:
        return sum(not is_data(need) for need in region[key].dependencies) > 1

    def may_join(key: Key, owner: Key) -> bool:
        if key in shuffling or owner in shuffling:
            return False
        if is_data(key):
            return True
        stage, goal = graph.stage[key], graph.stage[owner]
        # One of several inputs runs beside the others, if it is a delayed call or is reduced.
        is_parallel = type(key) is not tuple or stage.size > goal.size
        return (
            not (is_parallel and any(map(has_several_inputs, users[key])))
            and device(stage) in (device(goal), None)
            and graph.annotations.get(key) == graph.annotations.get(owner)
        )

    for key in reversed(region):
        task_of[key] = part_of[key] = key
        owners = {task_of.get(user) for user in users.get(key, ())}
        owner = owners.pop() if len(owners) == 1 and key not in graph.requested else None
        if owner is not None and may_join(key, owner):
            task_of[key] = owner
            parts = {part_of[user] for user in users[key]}
            if len(parts) == 1 and key not in points:
                part_of[key] = parts.pop()
    return task_of, part_of


def _cached_task(parts: dict[Key, Part], location: Location) -> CachedTask:
    inputs = {need: None for part in parts.values() for need in part.inputs if need not in parts}
    hybrids = {each: None for part in parts.values() for each in part.work.hybrids}
    return CachedTask(parts, tuple(inputs), location, tuple(hybrids))


def _put_task(
    graph: MutableGraph,
    key: Any,
    new_key: Any,
    function: CachedTask,
    inputs: Sequence[Any],
    *,
    is_reader: bool = False,
) -> None:
    graph.tasks[new_key] = Task(new_key, function, *map(TaskRef, inputs), _data_producer=is_reader)
    if new_key not in graph.stage:
        graph.stage[new_key], graph.stage[key] = graph.stage[key], graph.stage[key].as_plumbing
        graph.tasks[key] = Task(key, value_of, TaskRef(new_key))
        graph.changed.add(new_key)
        if key in graph.annotations:
            graph.annotations[new_key] = graph.annotations.pop(key)


def _prefetching(graph: MutableGraph, keys: Iterable[Key]) -> list[Key]:
    """Those of `keys` whose files the scheduler would copy ahead, judged by one of each stage."""
    reads: dict[Stage, bool] = {}
    for key in keys:
        if graph.stage[key] not in reads:
            reads[graph.stage[key]] = bool(reads_of(graph.tasks[key], graph.tasks.get))
    return [key for key in keys if reads[graph.stage[key]]]


async def _held_here(wanted: dict[bytes, bool], location: Location) -> list[bytes]:
    return list(await asyncio.to_thread(current_records, wanted, location.entries(on_worker=True)))


@dataclass
class _SharedWork:
    """The recipe of one stage's partitions, as it grows."""

    key: str = field(default_factory=lambda: f"recipe-{uuid.uuid4().hex}")
    recipe: Recipe = field(default_factory=Recipe)
    stages: set[Stage] = field(default_factory=set)


def _expect_hit(
    graph: MutableGraph,
    layout: CacheLayout,
    key: Key,
    users: dict[Key, list[Key]],
    shared: _SharedWork,
) -> bool:
    """Make the task of `key` need nothing but the recipe, if one worker can do all of a miss."""
    parts, recipe = layout.parts, shared.recipe
    new_key, function = layout.tasks[key]
    order = toposort([key], lambda each: [k for k in parts[each].inputs if k not in recipe.parts])
    shared.stages.update(layout.stages[each] for each in order)
    stages = toposort(shared.stages, lambda stage: stage.inputs)
    hybrids = (*function.hybrids, *(each for stage in stages for each in stage.callees.hybrids))
    pinned = [each for each in hybrids if each.pool]
    placement = placement_of([graph.annotations.get(new_key), *(s.annotations for s in stages)])
    if placement is None or len({each.pool for each in pinned}) > 1:
        return False
    if placement:
        graph.annotations[new_key] = {**graph.annotations.get(new_key, {}), **placement}

    own = {key}
    for each in reversed(order):
        if own.issuperset(users[each]):
            own.add(each)
    recipe.parts |= {each: parts[each] for each in order if each not in own}
    hit = _cached_task({each: parts[each] for each in order if each in own}, layout.location)
    has_recipe = len(graph.tasks[new_key].dependencies) > len(function.inputs)
    inputs = [shared.key] if hit.inputs or has_recipe else []
    hybrids = tuple(dict.fromkeys([*function.hybrids, *pinned]))
    hit = replace(hit, inputs=(), hybrids=hybrids, is_traced=function.is_traced, expects_hit=True)
    _put_task(graph, key, new_key, hit, inputs)
    return True


# How many results are stored on this node, and why the others are not: for `explain` and the log.


class CacheFacts(NamedTuple):
    entries: tuple[int, int] = (0, 0)  # how many there are, and how many this node holds
    files: frozenset[str] = frozenset()
    lines: tuple[str, ...] = ()  # one for each name: its hits, and the reasons for its misses


def facts_of(layouts: Iterable[CacheLayout], fingerprinter: Fingerprinter) -> CacheFacts:
    outcomes: dict[str, Counter[str | None]] = defaultdict(Counter)
    total, files = 0, set[str]()
    why: str | None
    for layout in layouts:
        entries, found = (
            layout.location.entries(),
            layout.fingerprints(layout.points, fingerprinter),
        )
        mentions = mentions_of(found.values())
        digests = {key: digest for key in layout.points if (digest := found[key].digest)}
        records = look_up(dict.fromkeys(digests.values(), True), entries, mentions.possible_secrets)
        why_absent = cache(partial(_why_absent, versions_in(mentions), entries))
        for key, name in layout.points.items():
            if key not in digests:
                why = found[key].refusal or "its input is on the cluster, so only the run can tell"
            else:
                why = record.refusal if (record := records.get(digests[key])) else why_absent(name)
            outcomes[name][why] += 1
        current = [record for record in records.values() if not record.refusal]
        files.update(file for record in current for file in record.files)
        files.update(named_files(mentions) if len(current) < len(set(digests.values())) else ())
        total += len(digests)
    held = sum(each[None] for each in outcomes.values())
    lines = tuple(_line(name, counts) for name, counts in outcomes.items())
    return CacheFacts((total, held), frozenset(files), lines)


def _why_absent(versions: set[str], entries: Entries, name: str) -> str:
    """Judged by the entries of that name that were used last."""
    stored: list[list[str]] = []
    with suppress(StoreUnavailableError):
        labels = (label for _, label in entries.labelled() if label and label.name == name)
        stored += islice((x.functions for x in labels if x.functions is not None), _MOST_LABELS)
    if not stored:
        return "nothing is stored under this name"
    known = set[str]().union(*stored)
    new, old = ({each.rpartition(" ")[0] for each in group} for group in (versions - known, known))
    if new & old:
        return f"{listing(sorted(new & old))} changed"
    return "no run has stored it with this data, these constants and these libraries"


def _line(name: str, counts: Counter[str | None]) -> str:
    parts = [f"{name}: {counts[None]:,} of {counted(counts.total(), 'chunk')} hit"]
    misses = [(why, count) for why, count in counts.most_common() if why]
    parts += [f"{count:,} missed, as {why}" for why, count in misses[:_MOST_REASONS]]
    if rest := sum(count for _, count in misses[_MOST_REASONS:]):
        parts.append(f"{rest:,} missed for other reasons")
    return "; ".join(parts)
