"""The tasks that the passes rewrite."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dask_hybrid.core._compat import Alias, GraphNode, Task
from dask_hybrid.core.graph.fused import Subgraph, toposort, upstream
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, declares, family
from dask_hybrid.core.graph.reading import enforcement, form_of_task, rewired, unenforced
from dask_hybrid.core.graph.view import Annotations
from dask_hybrid.devices.calls import DeviceSubgraph
from dask_hybrid.optimizer.stages import Stage, Stages


class TooLargeError(Exception):
    """More tasks are needed than the limit allows."""


class MutableGraph:
    """The built tasks behind `requested`, each after its inputs.

    Attributes
    ----------
    stage, annotations
        Those of the task that now has each key.
    changed
        Keys whose value may differ from that of the original graph's key.
    """

    def __init__(
        self, stages: Stages, requested: Collection[Key], limit: int | None = None
    ) -> None:
        graph = stages.graph
        found: dict[Key, GraphNode] = {}

        def needs(key: Key) -> Iterable[Key]:
            if limit is not None and len(found) > limit:
                raise TooLargeError
            if (task := graph.task(key, build_layer=limit is None)) is None:
                return ()
            found[key] = task
            return task.dependencies

        self.requested, self.futures = dict.fromkeys(requested), graph.futures
        self.tasks = {key: found[key] for key in toposort(requested, needs) if key in found}
        self.stage: dict[Key, Stage] = {key: stages.of(key) for key in self.tasks}
        self.annotations: dict[Key, Annotations] = {
            key: notes
            for key, stage in self.stage.items()
            if stage.annotations and (notes := graph.annotations_of(key))
        }
        self.changed: set[Key] = set()

    def cull(self) -> None:
        self.tasks = upstream(self.tasks, self.requested)

    def subgraph(self, keys: Sequence[Key], *, on_device: bool = False) -> Subgraph:
        """The tasks of `keys`, which are in order, as one function."""
        tasks = {key: self.tasks[key] for key in keys}
        stages = [self.stage[key] for key in keys]
        needs = [need for task in tasks.values() for need in task.dependencies]
        lazy: list[Key] = []
        if any(stage.op.kind != "block" for stage in stages):
            flows = {key for key, task in tasks.items() if form_of_task(task).kind != "block"}
            fed = (need for key in flows for need in tasks[key].dependencies)
            lazy = [key for key in fed if key in flows and needs.count(key) == 1]
        hybrids = {each: None for stage in stages for each in stage.callees.hybrids}
        for task in tasks.values():  # A cache point holds those of the tasks that it took in.
            if declares(function := getattr(task, "func", None), HoldsHybrids):
                hybrids.update(dict.fromkeys(function.hybrids))  # type: ignore[union-attr]
        # A function with arrays=None takes its arguments as they are, so they must not change.
        on_device = on_device and all(each.arrays for each in hybrids)
        return (DeviceSubgraph if on_device else Subgraph)(
            tasks,
            tuple(dict.fromkeys(need for need in needs if need not in tasks)),
            {key: self.stage[key].op.name for key in keys},
            lazy=frozenset(lazy),
            hybrids=tuple(hybrids),
        )

    def reorder(self, stages: Sequence[Stage], order: Sequence[int], ends: list[Any]) -> None:
        """Run `stages` in `order`, in each partition. `ends` are the keys of their last tasks.

        The keys stay in their places, and the tasks move between them with their annotations.
        """
        moved = [place for place, index in enumerate(order) if place != index]
        for end in ends:
            keys: list[Key] = [end]
            for _ in range(len(stages) - moved[0]):
                keys += self.tasks[keys[-1]].dependencies
            at = {len(stages) - 1 - i: key for i, key in enumerate(keys)}
            tasks = {place: self.tasks[at[place]] for place in range(moved[0], len(stages))}
            notes = {place: self.annotations.pop(at[place], None) for place in moved}
            for place in range(moved[0], moved[-1] + 1):
                index, key = order[place], at[place]
                task = rewired(unenforced(tasks[index]), key, {at[index - 1]: at[place - 1]})
                if set(order[: place + 1]) == set(range(place + 1)):
                    task = _checked_like(task, tasks[place])
                self.tasks[key], self.stage[key] = task, stages[index]
                if annotations := notes.get(index):
                    self.annotations[key] = annotations
                self.changed.add(key)

    def spread_changes(self) -> None:
        """Mark all that follows a changed key as changed, before fusion hides that key."""
        for key, task in upstream(self.tasks, self.requested).items() if self.changed else ():
            # A shuffle is known to the scheduler by its keys.
            if not self.changed.isdisjoint(task.dependencies) and not self.stage[key].is_shuffle:
                self.changed.add(key)

    def rename(self, token: str, shared: Collection[Key]) -> dict[Key, Key]:
        """Give new keys to all that changed, but for what is `shared`; the old to the new.

        Otherwise a persisted original would silently supply its values.
        """
        if not self.changed:
            return {}
        stale = {key for key in self.changed if key in self.tasks or key in self.requested}
        # A collection has one name for all its keys.
        families = {family(key) for key in self.requested if key in stale}
        stale.update(key for key in self.requested if family(key) in families)
        renames = {key: renamed(key, token) for key in stale if key not in shared}
        self.tasks = {
            renames.get(key, key): (
                rewired(task, renames.get(key, key), renames)
                if key in stale or not stale.isdisjoint(task.dependencies)
                else task
            )
            for key, task in self.tasks.items()
        }
        self.annotations = {renames.get(k, k): notes for k, notes in self.annotations.items()}
        for key in filter(stale.__contains__, self.requested):
            new = renames.setdefault(key, renamed(key, token))
            if new not in self.tasks:  # shared, or held by a cluster
                self.tasks[new] = Alias(new, key)  # type: ignore[arg-type]
        return renames


def _checked_like(task: Any, original: Any) -> Any:
    """A dataframe's `meta` holds again where the same steps have run as were written there."""
    if not (keywords := enforcement(original)):
        return task
    check = {"_func": task.func, "_meta": keywords["_meta"]}
    return Task(task.key, original.func, *task.args, **task.kwargs, **check)


def renamed(key: Any, token: str) -> Any:
    return (f"{key[0]}-{token}", *key[1:]) if type(key) is tuple and key else f"{key}-{token}"
