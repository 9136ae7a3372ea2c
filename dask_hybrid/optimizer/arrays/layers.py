"""Fusing blockwise layers, before they are expanded into tasks.

Elementwise layers and the reduction after them become one `Formula`. Dask's own fusion does the
rest, so a user's function runs no more often than it does without us.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dask.blockwise import Blockwise, blockwise_token
from dask.core import reverse_dict
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core._compat import GraphNode, Task, TaskRef
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.view import specimens
from dask_hybrid.optimizer.arrays.operations import (
    ArrayFacts,
    chunk_bytes,
    facts_of,
    is_elementwise,
    reduction_of,
)
from dask_hybrid.optimizer.arrays.tiles import Formula, Reduction
from dask_hybrid.optimizer.pipeline.callees import PurityScanner

#: Bytes that a rewrite may add to what one thread holds.
SPARE_BYTES = 2**24


class Formulas(NamedTuple):
    """A graph in which each formula is one layer.

    Attributes
    ----------
    members
        The layers that each formula is made of, by the name of its last.
    shared
        Inputs that several calls read, and that Dask would therefore not fuse with their reader.
    """

    graph: HighLevelGraph
    members: dict[str, list[str]]
    shared: set[str]


def layer_order(graph: HighLevelGraph) -> list[str]:
    names = toposort(graph.layers, lambda name: graph.dependencies.get(name, ()))
    return [name for name in names if name in graph.layers]


def fuse_formulas(graph: HighLevelGraph, kept: Collection[Any]) -> Formulas:
    """`graph` with its formulas as single layers. The layers named in `kept` remain."""
    order, dependents = layer_order(graph), reverse_dict(graph.dependencies)
    terms: dict[str, Any] = {x: graph.layers[x] for x in order if _is_term(x, graph.layers[x])}
    uses = Counter(source for layer in terms.values() for source in _inputs(layer))
    shared = {name for name in uses if uses[name] > 1 or len(dependents.get(name, ())) > 1}
    made, users = _fused_in(graph, order if terms else (), terms, shared)
    head: dict[str, str] = {}
    held: dict[str, int] = {}  # the bytes of a formula's inputs that its own task makes
    for name, layer in reversed(terms.items()):
        heads = {head.get(each) for each in dependents[name]}
        joined = heads.pop() if len(heads) == 1 and name not in kept else None
        sizes = [made.get(source, 0) for source in _inputs(layer)]
        # A formula makes all its inputs first, and a user's function may reuse its result's memory.
        beside = (x for each in dependents[name] if joined for x in _inputs(terms[each]))
        if (
            joined
            and _may_join(layer, terms[joined])
            and not any(users[x] & ~users[name] for x in beside)
        ):
            # Dask would free each after its use, and hold two at most.
            total = held[joined] - made.get(name, 0) + sum(sizes)
            if total <= max(held[joined], 2 * chunk_bytes(layer) + SPARE_BYTES):
                head[name], held[joined] = joined, total
                continue
        head[name], held[name] = name, sum(sizes)

    members: dict[str, list[str]] = defaultdict(list)
    for name in terms:
        members[head[name]].append(name)
    members = {
        name: _in_order(each, terms) for name, each in members.items() if _gains(each, terms)
    }
    layers, dependencies = dict(graph.layers), dict(graph.dependencies)
    for name, names in members.items():
        formula = _formula([terms[each] for each in names])
        for each in names:
            del layers[each], dependencies[each]
        layers[name], dependencies[name] = formula, set(_inputs(formula))
    return Formulas(HighLevelGraph(layers, dependencies), members, shared)


def _inputs(layer: Blockwise) -> list[Any]:
    return [source for source, index in layer.indices if index is not None]


def _is_term(name: str, layer: Any) -> bool:
    """Whether this is one call for each chunk, whose inputs line up as in NumPy's broadcasting."""
    if type(layer) is not Blockwise or layer.output != name or layer.output_blocks:
        return False
    task, out = layer.task, layer.output_indices
    tokens = [blockwise_token(i) for i in range(len(layer.indices))]
    return (
        bool(is_elementwise(task.func, len(task.args), task.kwargs) or _reduction(layer))
        and not (layer.io_deps or layer.new_axes)
        and isinstance(facts_of(layer), ArrayFacts)
        and [type(each) is TaskRef and each.key for each in task.args] == tokens
        and len(task.dependencies) == len(tokens)
        and all(
            not isinstance(source, GraphNode | TaskRef)
            if index is None
            else index == out[len(out) - len(index) :]
            for source, index in layer.indices
        )
    )


def _may_join(layer: Blockwise, last: Blockwise) -> bool:
    """With fewer chunks than `last`, `layer` would be computed several times."""
    return (
        len(layer) == len(last) and layer.annotations == last.annotations and not _reduction(layer)
    )


def _reduction(layer: Blockwise) -> Reduction | None:
    task = layer.task
    return reduction_of(task.func, task.kwargs) if len(task.args) == 1 else None


def _fused_in(
    graph: HighLevelGraph, order: Sequence[str], terms: Mapping[str, Any], shared: Collection[str]
) -> tuple[dict[str, int], dict[str, int]]:
    """The chunk size of each layer that would be fused into a formula's task, such as a read, and
    the layers of users' code that would run in one task with each layer, as a set of bits.
    """
    made: dict[str, int] = {}
    scanner, users = PurityScanner(), defaultdict[str, int](int)
    for number, name in enumerate(order):
        layer = graph.layers[name]
        if not isinstance(layer, Blockwise) or (name in shared and name not in terms):
            continue
        if name not in shared and (name not in terms or any(x in made for x in _inputs(layer))):
            made[name] = chunk_bytes(layer)
        for source in _inputs(layer):
            users[name] |= users[source]
        if name not in terms and scanner.has_user_code(*specimens(name, layer)):
            users[name] |= 1 << number
    return made, users


def _in_order(names: Sequence[str], terms: Mapping[str, Blockwise]) -> list[str]:
    """The deepest operand first, so that few results wait for their use."""
    depth: dict[str, int] = {}
    inputs: dict[str, list[str]] = {}
    for name in names:
        inputs[name] = sorted(
            filter(depth.__contains__, _inputs(terms[name])), key=depth.__getitem__
        )
        depth[name] = 1 + (depth[inputs[name][-1]] if inputs[name] else 0)
    return toposort(names[-1:], inputs.__getitem__)


def _gains(names: Sequence[str], terms: Mapping[str, Blockwise]) -> bool:
    """Whether these layers make a temporary array that tiles would avoid."""
    reduction = _reduction(terms[names[-1]])
    return len(names) > 1 or bool(reduction and (reduction.skips_nan or reduction.moments == 2))


def _formula(layers: Sequence[Blockwise]) -> Blockwise:
    last, inside = layers[-1], {layer.output for layer in layers}
    tasks: list[tuple[str, Task]] = []
    numblocks: dict[str, Sequence[int]] = {}
    for layer in layers:
        arguments = [
            source if index is None else TaskRef(source)  # type: ignore[arg-type]
            for source, index in layer.indices
        ]
        tasks.append((layer.output, Task(None, layer.task.func, *arguments, **layer.task.kwargs)))
        numblocks |= {each: layer.numblocks[each] for each in _inputs(layer) if each not in inside}
    out = last.output_indices
    function = Formula(tasks, list(numblocks), _reduction(last))
    fused = Blockwise(
        last.output,
        out,
        Task(last.output, function, *(TaskRef(blockwise_token(i)) for i in range(len(numblocks)))),
        [(source, out[len(out) - len(counts) :]) for source, counts in numblocks.items()],
        numblocks,
    )
    fused.annotations, fused.collection_annotations = last.annotations, last.collection_annotations
    return fused
