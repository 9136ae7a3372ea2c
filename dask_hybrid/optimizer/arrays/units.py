"""Joining tasks that only feed each other, as Dask's own fusion does, for `merging`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dask.typing import Key

from dask_hybrid.optimizer.arrays.expansion import Node
from dask_hybrid.optimizer.arrays.operations import Kind

_LONGEST_VIEW = 8  # A view of a view is copied into each reader, which must stay linear.


class Unit(NamedTuple):
    """Tasks in their order, of which others read only the last, and the units that they read."""

    members: list[Key]
    inputs: tuple[Key, ...]


class Units:
    """The graph of `nodes`, in units.

    Attributes
    ----------
    all
        By the key of the last task, each after its inputs.
    readers
        The units that read each.
    kept
        Keys that must remain keys.
    views
        Aliases and slices that copy nothing are in no unit, since each reader can make its own.
        For each, the keys from the chunk that it is a view of up to its own.
    """

    def __init__(self, nodes: Mapping[Key, Node], kept: Collection[Key]) -> None:
        self.nodes, self.kept = nodes, set(kept)
        for key, node in nodes.items():
            if node.operation.kind is Kind.FIXED and node.task is not None:
                self.kept.update((key, *node.needs))
        self.views: dict[Key, tuple[Key, ...]] = {}
        needs = self._see_through_views()
        heads = self._heads(needs)
        members: dict[Key, list[Key]] = defaultdict(list)
        self.all: dict[Key, Unit] = {}
        self.readers: dict[Key, list[Key]] = defaultdict(list)
        for key, inputs in needs.items():
            members[head := heads.get(key, key)].append(key)
            if head is key:
                if len(members[key]) > 1:
                    read = (need for each in members[key] for need in needs[each])
                    inputs = tuple({need: None for need in read if need not in heads})
                self.all[key] = Unit(members.pop(key), inputs)
                for need in inputs:
                    self.readers[need].append(key)

    def _see_through_views(self) -> dict[Key, tuple[Key, ...]]:
        """What each task needs that is no view."""
        nodes, views, found = self.nodes, self.views, {}
        for key, node in nodes.items():
            kind, needs = node.operation.kind, node.needs
            if kind <= Kind.SLICE and len(needs) == 1 and key not in self.kept:
                path = views.get(needs[0], needs)
                is_view = kind is Kind.ALIAS or 0 < nodes[needs[0]].nbytes < 2 * node.nbytes
                if is_view and len(path) <= _LONGEST_VIEW:
                    views[key] = (*path, key)
                    continue
            if not views.keys().isdisjoint(needs):
                needs = tuple({views[need][0] if need in views else need: None for need in needs})
            found[key] = needs
        return found

    def _heads(self, needs: Mapping[Key, tuple[Key, ...]]) -> dict[Key, Key]:
        """For each task that joins its reader, the last of its unit."""
        reader: dict[Key, Key | None] = {}
        for key, inputs in needs.items():
            for need in inputs:
                reader[need] = None if need in reader else key
        reads = Counter(need for node in self.nodes.values() for need in node.needs)
        shared = {self.views.get(key, (key,))[0] for key, count in reads.items() if count > 1}
        heads: dict[Key, Key] = {}
        for key in reversed(needs):
            node, user = self.nodes[key], reader.get(key)
            kind = node.operation.kind
            if user is None or key in self.kept or kind is Kind.FIXED:
                continue
            if kind is Kind.USERS and key in shared:  # Dask keeps its key, for other graphs too.
                continue
            if kind is Kind.DATA or node.origin.fuses or len(needs[user]) == 1:
                heads[key] = heads.get(user, user)
        return heads
