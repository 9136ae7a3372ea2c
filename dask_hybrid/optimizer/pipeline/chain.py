"""The linear chain at the end of a collection, for the stream, which runs the steps itself.

``plan_for(extract(collection))`` gives the chain's order and cache points.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from dask.blockwise import Blockwise
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_hybrid.core._compat import GraphNode, convert_legacy_task
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.subgraph import upstream
from dask_hybrid.core.graph.view import spread, tasks_of
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.ops import HELD_BY_CLUSTER, Op, read_op, rules_for
from dask_hybrid.optimizer.pipeline.planning.planner import ChainPlan
from dask_hybrid.optimizer.pipeline.profiling.jobs import LARGEST_SAMPLE, SampleSource
from dask_hybrid.optimizer.pipeline.profiling.names import ProfileNamer
from dask_hybrid.optimizer.pipeline.profiling.profiler import Profiler, warn_of_obstacles
from dask_hybrid.optimizer.pipeline.profiling.survey import Findings, decide


@dataclass(frozen=True)
class LinearChain:
    """A collection as a source and the operations that follow it.

    Partition ``i`` of the collection is partition ``i`` of the source with each of `ops` applied.
    For an array, ``i`` counts the chunks in C order.

    Attributes
    ----------
    ops : tuple of Op
        As written; trusted or not. Each is the same for every partition.
    partitions : tuple of Delayed
        The source. They share one graph, which Dask has already optimized.
    results : tuple of list
        The keys that each of `ops` makes, in a bag or an array.
    """

    ops: tuple[Op, ...]
    partitions: tuple[Delayed, ...]
    results: tuple[list[Any], ...] = ()


def extract(collection: Any) -> LinearChain:
    """Split a bag, an array or a dataframe before its last run of one-to-one operations."""
    if hasattr(collection, "expr"):
        return _from_frame(collection)
    graph = collection.__dask_graph__()
    keys = list(flatten(collection.__dask_keys__()))
    scanner, known = PurityScanner(), graph.get_all_external_keys()
    ops: list[Op] = []
    results = []
    while (found := _last_layer(graph, keys, known)) is not None:
        task, inputs = found
        op = read_op(keys[0], task, scanner.scan(task))
        if op.kind == "block" and not isinstance(graph.layers[keys[0][0]], Blockwise):
            break
        ops.append(op)
        results.append(keys)
        keys = inputs
    name = f"source-{collection.name}"
    optimized = collection.__dask_optimize__(graph.cull_layers([keys[0][0]]), keys)
    source = HighLevelGraph.from_collections(name, dict(optimized))
    partitions = tuple(Delayed(key, source, layer=name) for key in keys)
    return LinearChain(tuple(reversed(ops)), partitions, tuple(reversed(results)))


def name_of_collection(collection: Any) -> str | None:
    """Dask's name for a bag, an array or a dataframe, and None for anything else."""
    if not hasattr(type(collection), "__dask_keys__") or isinstance(collection, Delayed):
        return None
    name = (
        collection._name if hasattr(type(collection), "expr") else getattr(collection, "name", None)
    )
    return name if type(collection).__module__.startswith("dask") else None


def plan_for(chain: LinearChain, **options: Any) -> tuple[ChainPlan, Findings]:
    """The plan for all of a chain, from kept profiles or else from a sample.

    The sample runs on the current client, if there is one. Nothing at or behind an untrusted
    operation is measured, so it stays as written. `options` are those of `plan_chain`.
    """
    keys = [partition.key for partition in chain.partitions]
    tasks, scanner = tasks_of(chain.partitions[0].dask), PurityScanner()
    count = sum(1 for _ in takewhile(lambda op: op.trusted, chain.ops))
    picks = spread(keys, 8 if all(op.kind != "block" for op in chain.ops[:count]) else 2)
    source_ops = {
        key: read_op(key, task, scanner.scan(task)) for key, task in upstream(tasks, keys).items()
    }
    names, refusal = _profile_names(chain.ops[:count], upstream(tasks, keys[:1]), source_ops)

    rules = rules_for(chain.ops)
    needs = (need for key in source_ops for need in tasks[key].dependencies)
    obstacles = (op.cache_obstacle for op in source_ops.values())
    obstacle = next(filter(None, obstacles), refusal)
    if not all(key in tasks for key in (*keys, *needs)):
        obstacle = HELD_BY_CLUSTER
    if obstacle:  # It binds whichever step ends up first.
        rules = [replace(rule, blocks_cache=obstacle) for rule in rules]

    def source(start: int, head: ChainPlan | None) -> SampleSource | None:
        needed = upstream(tasks, picks)
        if start or len(needed) > LARGEST_SAMPLE or not all(source_ops[k].trusted for k in needed):
            return None
        return SampleSource(needed, picks)

    findings, _ = Profiler().findings(chain.ops[:count], rules[:count], names, source, options)
    mode = options.get("cache", "auto")
    if mode == "auto" or (mode and any(rule.cache for rule in rules)):
        warn_of_obstacles(findings)
    rest = len(rules) - count
    findings.profiles += [None] * rest
    tail = tuple(range(count, len(rules)))
    findings.trials = {order + tail: fault for order, fault in findings.trials.items()}
    return decide(rules, findings, **options), findings


def _profile_names(
    ops: Sequence[Op], source: Mapping[Key, GraphNode], source_ops: Mapping[Key, Op]
) -> tuple[list[str], str | None]:
    """The names of `ops` behind the tasks of `source`, and why those have no digest, if so."""
    namer, refusal = ProfileNamer(), None
    found: dict[Key, str] = {}
    name = ""
    for key, task in source.items() if len(source) <= LARGEST_SAMPLE else ():
        inputs = [found.get(need, "") for need in task.dependencies]
        name, why = namer.name(source_ops[key], task, inputs)
        found[key], refusal = name, refusal or why
    names = []
    for op in ops:
        name, _ = namer.name(op, op.subject, [name])
        names.append(name)
    return names, refusal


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


def _from_frame(frame: Any) -> LinearChain:
    from dask.dataframe.dask_expr import new_collection

    from dask_hybrid.core._compat import MapPartitions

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
    return LinearChain(tuple(reversed(ops)), tuple(new_collection(expr).to_delayed()))
