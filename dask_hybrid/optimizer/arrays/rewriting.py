"""The array rewrites in their order, and an account of what they did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dask.blockwise import Blockwise, optimize_blockwise
from dask.core import reverse_dict
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key
from dask.utils import format_bytes, key_split

from dask_hybrid.core._compat import GraphNode
from dask_hybrid.core.display import counted, listing
from dask_hybrid.core.graph.protocols import family
from dask_hybrid.optimizer.arrays.expansion import Expansion, LeftToDask, Node
from dask_hybrid.optimizer.arrays.layers import Formulas, fuse_formulas
from dask_hybrid.optimizer.arrays.merging import Locator, Units, merge
from dask_hybrid.optimizer.arrays.operations import NO_ARRAY, Kind, facts_of
from dask_hybrid.optimizer.arrays.selections import join_slices, select_first, selected_layers
from dask_hybrid.optimizer.pipeline.planner import PlanReason

_WHY_APART = {
    Kind.READ: "a read may be slow, however small",
    Kind.SLOW: "its size does not tell its time",
    Kind.USERS: "it is not known to be Dask's or NumPy's, and gets whole chunks",
}


@dataclass
class Rewritten:
    """The new tasks, and the stages that led to them. `whole` is before any selection moved."""

    tasks: dict[Key, GraphNode]
    written: HighLevelGraph
    formulas: Formulas
    whole: dict[Key, Node]
    units: Units

    @property
    def futures(self) -> dict[Key, Any]:
        held = {key: node.origin.name for key, node in self.whole.items() if node.task is None}
        return {key: self.written.layers[name][key] for key, name in held.items() if name}

    @property
    def counts(self) -> tuple[int, int]:
        """About how many tasks Dask's own fusion would leave, and how many these are."""
        held = sum(node.task is None for node in self.whole.values())
        return len(self.units.all) + len(self.units.views) - held, len(self.tasks)

    def reasons(self) -> list[PlanReason]:
        """What was done, and what stopped it."""
        return [
            *tile_reasons(self.formulas),
            *self._selections(),
            *self._merges(),
            *self._refusals(),
        ]

    def _selections(self) -> Iterator[PlanReason]:
        nodes = self.units.nodes
        shrunk = [node for key, node in self.whole.items() if key not in nodes]
        if shrunk:
            made = [n for key, n in nodes.items() if key not in self.whole and n.operation.passes]
            before, after = (
                format_bytes(sum(node.nbytes for node in each if node.operation.kind > Kind.JOIN))
                for each in (shrunk, made)
            )
            names = _names(node.origin.name for node in shrunk)
            yield PlanReason("select", True, f"{names}: {after} are computed, and not {before}")
        stops = (
            nodes[need].origin.name
            for key, node in nodes.items()
            for need in node.needs
            if nodes[need].operation.kind in (Kind.BRIEF, Kind.SLOW, Kind.USERS)
            and 2 * node.nbytes <= nodes[need].nbytes
            and (key not in self.whole or node.origin.name.startswith("getitem-"))
        )
        if names := _names(stops):
            yield PlanReason("select", False, f"{names} can only make whole chunks")

    def _merges(self) -> Iterator[PlanReason]:
        before, after = self.counts
        if after < before:
            yield PlanReason("merge", True, f"{counted(before, 'task')} become {after:,}")

    def _refusals(self) -> Iterator[PlanReason]:
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, layer in self.written.layers.items():
            if isinstance(why := facts_of(layer), str) and why != NO_ARRAY:
                names["arrays", f"left alone, as {why}"].append(name)
        for node in self.units.nodes.values():
            if node.origin.facts and (why := _WHY_APART.get(node.operation.kind, "")):
                names["merge", f"one task for each chunk, as {why}"].append(node.origin.name)
        for (topic, why), found in names.items():
            yield PlanReason(topic, False, f"{_names(found)}: {why}")


def tile_reasons(formulas: Formulas) -> Iterator[PlanReason]:
    for names in dict.fromkeys(map(_names, formulas.members.values())):
        yield PlanReason("tile", True, f"{names}: one pass over each chunk")


def _names(layers: Iterable[str]) -> str:
    return listing(list(dict.fromkeys(map(key_split, dict.fromkeys(layers)))))


def rewrite(
    graph: HighLevelGraph,
    keys: Sequence[Key],
    locate: Locator | None = None,
    *,
    separately: bool = False,
    shared: Collection[Any] = (),
) -> Rewritten:
    """Tasks that give `keys` the same bits as `graph` does.

    Parameters
    ----------
    locate
        Given by the scheduler of a cluster.
    separately
        Whether one of `keys` may be computed without the others, for which it must then not pay.
    shared
        The names of other keys that must remain.
    """
    kept = {*map(family, keys), *shared}
    formulas = fuse_formulas(graph, kept)
    if any(type(layer).__module__.startswith("distributed") for layer in graph.layers.values()):
        raise LeftToDask(formulas.graph)  # A P2P rechunk culls and orders its own tasks.
    selected = selected_layers(formulas.graph, kept)
    fused = optimize_blockwise(formulas.graph, [*kept, *formulas.shared, *selected])
    whole = Expansion(fused, graph, _fusing(fused, selected) - formulas.shared).nodes(keys)
    requested = dict.fromkeys([*keys, *(key for key in whole if shared and family(key) in shared)])
    join_slices(whole, requested)
    units = Units(select_first(whole, requested), requested)
    tasks = merge(units, requested, locate, separately=separately)
    return Rewritten(tasks, graph, formulas, whole, units)


def _fusing(graph: HighLevelGraph, selected: Collection[str]) -> set[str]:
    """The layers that Dask would fuse with the blockwise layer that reads them, and has not."""
    found = set()
    for name, readers in reverse_dict(graph.dependencies).items():
        if len(readers) == 1 and (name in selected or not graph.dependencies.get(name)):
            reader = graph.layers[next(iter(readers))]
            if isinstance(reader, Blockwise) and len(graph.layers.get(name, ())) == len(reader):
                found.add(name)
    return found
