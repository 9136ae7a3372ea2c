"""The links of a linear chain, and the rules that the user's declarations put on them.

`extract` finds the chain at the end of a collection, for the stream, which runs the links itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.blockwise import Blockwise
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import key_split

from dask_hybrid.core._compat import DataNode, GraphNode, convert_legacy_task
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.purity import is_dasks_own
from dask_hybrid.core.graph.reading import Block, Kind, form_of_task, rewired, unenforced
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.functions.step import Step, name_of, step_of, wrappers
from dask_hybrid.optimizer.pipeline.callees import Callees, PurityScanner
from dask_hybrid.optimizer.pipeline.planner import Rule

_NOT_A_STEP = "only a step that the collection calls directly can move"
_UNDECLARED = "is not declared with dh.step, so it may have side effects"


@dataclass(frozen=True)
class Op:
    """One operation of a chain, with all its other arguments bound.

    Attributes
    ----------
    kind
        What `call` does. ``"map"``: an element to an element. ``"filter"``: an element to
        whether it is kept. ``"flatten"``: an element to several. ``"block"``: a whole partition
        or chunk to another.
    function
        The function as the user gave it, if the operation is one call of it.
    trusted
        It is a declared step or Dask's own, so it may be run an extra time or skipped.
    fixed_because
        Why it cannot trade places, whatever was declared.
    """

    name: str
    kind: Kind
    call: Callable[[Any], Any]
    function: Any = None
    trusted: bool = False
    fixed_because: str | None = None
    inner: tuple[Step, ...] = ()  # every step that it calls, directly or not
    untrusted_because: str = _UNDECLARED

    @property
    def step(self) -> Step | None:
        return step_of(self.function)

    @property
    def hybrid(self) -> Hybrid | None:
        return next((each for each in wrappers(self.function) if isinstance(each, Hybrid)), None)

    @property
    def subject(self) -> Any:
        """All that decides what it does, for a fingerprint."""
        return (
            without_keys(self.call.task) if isinstance(self.call, Block) else (self.kind, self.call)
        )

    @property
    def cache_obstacle(self) -> str | None:
        """Why nothing may be cached at or after it, if so."""
        if not self.trusted:
            return f"{self.name} {self.untrusted_because}"
        return next(filter(None, (each.forbids_caching for each in self.inner)), None)

    def apply(self, partition: Any) -> Any:
        """Run it on a whole partition."""
        if self.kind == "block":
            return self.call(partition)
        # Not with `map` and `filter`, which would take a step's StopIteration for the end.
        if self.kind == "flatten":
            return [item for element in partition for item in self.call(element)]
        if self.kind == "filter":
            return [element for element in partition if self.call(element)]
        return [self.call(element) for element in partition]


def read_op(key: Key, task: GraphNode, callees: Callees) -> Op:
    """The operation that `task` is. `callees` are those that `PurityScanner` found in it."""
    kind, function, call = form_of_task(task)
    if step_of(function):
        unknown: tuple[Any, ...] = ()
    else:
        unknown = callees.unknown + (() if type(key) is tuple else callees.library)
    named = callees.steps or callees.hybrids or unknown
    if step_of(function) or any(each is function for each in named):
        name = name_of(function)
    else:
        name = name_of(named[0]) if named else key_split(key)
    fixed = None
    if len(task.dependencies) != 1:
        fixed = "it has several inputs" if task.dependencies else "it starts the chain"
    trusted = not unknown and not callees.one_shot
    call = call or Block(unenforced(task) if callees.steps else task)
    why = _UNDECLARED
    if not unknown:
        why = "is given an iterator, which can be read only once; give it a list"
    elif all(map(is_dasks_own, unknown)):
        why = "is an operation of Dask's that may have side effects"
    return Op(name, kind, call, function, trusted, fixed, callees.steps, why)


def without_keys(subject: Any) -> Any:
    """A task with nothing in place of its inputs, whose keys differ from run to run."""
    needs = subject.dependencies if isinstance(subject, GraphNode) else ()
    return rewired(subject, None, dict.fromkeys(needs, DataNode("", None))) if needs else subject


def rules_for(ops: Sequence[Op], *, check: bool = True) -> list[Rule]:
    """The planner's rules for a chain. Pass ``check=False`` if it is only part of a pipeline.

    Raises
    ------
    ValueError
        If `after` has a cycle, or the order as written breaks it.
    """
    functions = [op.function for op in ops]
    rules = []
    for i, op in enumerate(ops):
        step = op.step
        after: set[int] = set()
        for predecessor in step.after if step else ():
            found = predecessor.find(functions)
            after.update(j for j in found if j < i)
            if check and found and min(found) >= i:
                raise order_error(op.function, functions[found[-1]], functions)
        rules.append(
            Rule(
                op.name,
                movable=bool(step and step.movable),
                after=frozenset(after),
                cache=step.cache if step else next((s.cache for s in op.inner[:1]), False),
                blocks_cache=op.cache_obstacle,
                fixed_because=op.fixed_because if step else _NOT_A_STEP,
            )
        )
    return rules


def order_error(early: Any, late: Any, functions: Sequence[Any]) -> ValueError:
    """The error for a step that is written before one that it must follow."""
    trails = [[early, late]]
    seen = {id(late)}
    for trail in trails:
        if trail[-1] is early:
            names = " after ".join(map(name_of, trail))
            return ValueError(f"The steps' after= form a cycle: {names}. Remove one of them.")
        step = step_of(trail[-1])
        for predecessor in step.after if step else ():
            for found in (functions[i] for i in predecessor.find(functions)):
                if id(found) not in seen:
                    seen.add(id(found))
                    trails.append([*trail, found])
    return ValueError(
        f"{name_of(early)} is declared with after={name_of(late)}, but is written before it. "
        "Swap them, or change after=."
    )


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
