"""The linear chain at the end of a collection, for a caller that runs the steps itself.

``plan_for(extract(collection))`` is the whole path to a plan. Its parts can be used alone::

    rules = rules_for(ops)                             # ops.py; raises for a broken `after`
    findings = survey(ops, rules, partitions, budget)  # surveying.py; call it where the data is
    plan = decide(rules, findings)                     # no I/O: .order, .cached, .reasons

Run a step as ``with Seeded(seed, epoch, *sample, position_as_written): op.call(value)``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from dask.blockwise import Blockwise
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid._compat import GraphNode, convert_legacy_task
from dask_hybrid.graph.purity import PurityScanner
from dask_hybrid.graph.reading import read_op
from dask_hybrid.graph.view import Graph, placement_of
from dask_hybrid.optimizer.lineage import HELD, Lineage
from dask_hybrid.optimizer.mutable_graph import MutableGraph, TooLarge
from dask_hybrid.optimizer.stages import Stages, spread
from dask_hybrid.pipeline.ops import Op, rules_for
from dask_hybrid.pipeline.planner import ChainPlan
from dask_hybrid.pipeline.profiler import Profiler
from dask_hybrid.pipeline.sampling import LARGEST_SAMPLE, SampleSource
from dask_hybrid.pipeline.surveying import Findings, decide


@dataclass(frozen=True)
class Linear:
    """A collection as a source and the operations that follow it.

    Partition ``i`` of the collection is partition ``i`` of the source with each of `ops` applied.
    For an array, ``i`` counts the chunks in C order.

    Attributes
    ----------
    ops : tuple of Op
        As written; trusted or not. Each is the same for every partition.
    partitions : tuple of Delayed
        The source. They share one graph, which Dask has already optimized.
    """

    ops: tuple[Op, ...]
    partitions: tuple[Delayed, ...]


def extract(collection: Any) -> Linear:
    """Split a bag, an array or a dataframe before its last run of one-to-one operations."""
    if hasattr(collection, "expr"):
        return _from_frame(collection)
    graph = collection.__dask_graph__()
    keys = list(flatten(collection.__dask_keys__()))
    scanner, known = PurityScanner(), graph.get_all_external_keys()
    ops: list[Op] = []
    while (found := _last_layer(graph, keys, known)) is not None:
        task, inputs = found
        op = read_op(keys[0], task, scanner.scan(task))
        if op.kind == "block" and not isinstance(graph.layers[keys[0][0]], Blockwise):
            break
        ops.append(op)
        keys = inputs
    name = f"source-{collection.name}"
    optimized = collection.__dask_optimize__(graph.cull_layers([keys[0][0]]), keys)
    source = HighLevelGraph.from_collections(name, dict(optimized))
    return Linear(tuple(reversed(ops)), tuple(Delayed(key, source, layer=name) for key in keys))


def plan_for(chain: Linear, **options: Any) -> tuple[ChainPlan, Findings]:
    """The plan for all of a chain, from kept profiles or else from a sample.

    The sample runs on the current client, if there is one. Nothing at or behind an untrusted
    operation is measured, so it stays as written. `options` are those of `plan_chain`.
    """
    rules = rules_for(chain.ops)
    graph = dict(chain.partitions[0].dask)
    keys = [partition.key for partition in chain.partitions]
    stages = Stages(Graph(HighLevelGraph.from_collections("source", graph), keys, PurityScanner()))
    lineage = Lineage(stages)
    first = stages.of(keys[0]) if stages.graph.task(keys[0]) else None
    names = lineage.names_after(first, chain.ops)
    obstacle = lineage.obstacle(first) if first else HELD
    if obstacle:  # It binds whichever step ends up first.
        rules = [replace(rule, blocks_cache=obstacle) for rule in rules]
    count = sum(1 for _ in takewhile(lambda op: op.trusted, chain.ops))

    def source(start: int, head: ChainPlan | None) -> SampleSource | None:
        if start or (first and not lineage.can_rerun(first)):
            return None
        picks = spread(keys, 8 if all(op.kind != "block" for op in chain.ops[:count]) else 2)
        try:
            draft = MutableGraph(stages, picks, LARGEST_SAMPLE)
        except TooLarge:
            return None
        return SampleSource(draft.tasks, picks, placement=placement_of(draft.annotations.values()))

    findings = Profiler().findings(chain.ops[:count], rules[:count], names[:count], source, options)
    rest = len(rules) - count
    findings.profiles += [None] * rest
    tail = tuple(range(count, len(rules)))
    findings.trials = {order + tail: fault for order, fault in findings.trials.items()}
    return decide(rules, findings, **options), findings


def _last_layer(
    graph: HighLevelGraph, keys: list[Any], known: set[Any]
) -> tuple[GraphNode, list[Any]] | None:
    """The first task of the layer that makes `keys`, and their inputs, if it is one-to-one."""
    name = keys[0][0]
    layer, below = graph.layers.get(name), graph.dependencies.get(name, ())
    if layer is None or len(below) != 1 or len(layer) != len(keys):
        return None
    (source,) = below
    if isinstance(layer, Blockwise):
        if layer.io_deps:
            return None
        needs = layer.cull(set(keys), ())[1]
        task = layer.cull({keys[0]}, ())[0][keys[0]]
        if any(len(needs[key]) != 1 for key in keys):
            return None
        inputs = [next(iter(needs[key])) for key in keys]
    else:
        task = convert_legacy_task(keys[0], layer[keys[0]], known)
        inputs = [(source, *key[1:]) for key in keys]
        if not isinstance(task, GraphNode) or task.dependencies != {inputs[0]}:
            return None
    if len(set(inputs)) != len(keys) or not all(
        type(k) is tuple and k[0] == source for k in inputs
    ):
        return None
    return task, inputs


def _from_frame(frame: Any) -> Linear:
    from dask.dataframe.dask_expr import new_collection

    from dask_hybrid._compat import MapPartitions

    scanner = PurityScanner()
    expr = frame.expr.simplify()  # so that the reader still reads only the columns in use
    ops: list[Op] = []
    while (
        type(expr) is MapPartitions
        and [each._name for each in expr.dependencies()] == [expr.frame._name]
        and not expr._has_partition_info
    ):
        task = expr._task((expr._name, 0), 0)
        ops.append(read_op(task.key, task, scanner.scan(task)))
        expr = expr.frame
    return Linear(tuple(reversed(ops)), tuple(new_collection(expr).to_delayed()))
