"""Dataframes: the part of their expressions up to the last step becomes tasks, and back.

Dask simplifies the whole expression first, so readers keep their column and row pushdown, and
what follows the last step stays an expression.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.config
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr.io.io import FromGraph
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import get_default_shuffle_method, key_split

from dask_hybrid.core._compat import (
    BaseSetIndexSortValues,
    FrameExpr,
    _DelayedExpr,
    _ExprSequence,
    find_divisions,
    is_valid_blockwise_op,
    optimize_until,
)
from dask_hybrid.core.graph.fused import toposort
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.optimizer.pipeline.callees import PurityScanner
from dask_hybrid.optimizer.pipeline.planner import PlanReason
from dask_hybrid.optimizer.stages import Elementwise


class Optimized(FromGraph):
    """Finished tasks, which have this expression's own keys."""

    @property
    def _name(self) -> str:  # type: ignore[override]
        return self.operand("name_prefix")

    def _layer(self) -> dict[Any, Any]:
        layer = self.operand("layer")
        return dict(layer.planned() if hasattr(layer, "planned") else layer)

    def _tree_repr_lines(self, indent: int = 0, recursive: bool = True) -> list[str]:
        return [f"{' ' * indent}{self}"]

    def __str__(self) -> str:
        return f"Optimized({key_split(self._name)})"


@dataclass
class LoweredFrames:
    """The dataframes of one call, whose expressions up to `outputs` have been made into `graph`."""

    collections: Sequence[Any]
    roots: Sequence[FrameExpr]  # their simplified expressions
    outputs: Sequence[FrameExpr]
    lowered: Sequence[FrameExpr]  # the outputs, as they make tasks
    graph: HighLevelGraph
    keys: list[Key]

    @property
    def inner_keys(self) -> set[Key]:
        """Those of `keys` that are no partitions of `collections`, but only lead to them."""
        roots = {root._name for root in self.roots}
        pairs = zip(self.outputs, self.lowered, strict=True)
        return {k for output, x in pairs if output._name not in roots for k in x.__dask_keys__()}

    def rebuild(self, tasks: Mapping[Key, Any], renames: Mapping[Key, Key]) -> list[Any]:
        new: dict[str, FrameExpr] = {}
        for output, lowered in zip(self.outputs, self.lowered, strict=True):
            if isinstance(output, _DelayedExpr):
                continue
            keys = [renames[key] for key in lowered.__dask_keys__()]
            needed = toposort(keys, lambda key: getattr(tasks.get(key), "dependencies", ()))
            layer = {key: tasks[key] for key in needed if key in tasks}
            new[output._name] = _finished(layer, output._meta, lowered.divisions, keys)
        for expr in _upstream(self.roots):
            if expr._name not in new and any(x._name in new for x in expr.dependencies()):
                new[expr._name] = _with_inputs(expr, new)
        return [
            new_collection(new[root._name]) if root._name in new else collection
            for root, collection in zip(self.roots, self.collections, strict=True)
        ]


def lower_frames(
    collections: Sequence[Any], scanner: PurityScanner
) -> tuple[LoweredFrames | None, list[PlanReason]]:
    """The tasks up to the last steps, if there are any, and why other steps are left out."""
    last, reasons = _last_steps([each.expr for each in collections], scanner)
    if not last:
        return None, reasons
    whole = optimize_until(_ExprSequence(*(each.expr for each in collections)), "tuned-logical")
    roots = list(whole.operands)
    last, reasons = _last_steps(roots, scanner)
    region = {expr._name for expr in _upstream(last)}
    outside = (expr for expr in _upstream(roots) if expr._name not in region)
    used = [*roots, *(need for expr in outside for need in expr.dependencies())]
    outputs = list({each._name: each for each in used if each._name in region}.values())
    if not outputs:
        return None, reasons
    lowered, graph = _lowered(outputs)
    keys = [key for expr in lowered for key in expr.__dask_keys__()]
    return LoweredFrames(collections, roots, outputs, lowered, graph, keys), reasons


def lower_whole(
    frames: Sequence[Any], compute: Callable[..., Sequence[Any]]
) -> tuple[list[FrameExpr], HighLevelGraph]:
    """The expressions that make the partitions of `frames`, and their graph.

    Dask would also join small files, and one more file would then change every partition. To plan
    a sort, it computes the quantiles of the sort's input, for which it is given `compute`.
    """

    def quantiles_of(sort: Any, quantiles: Any, *extremes: Any) -> Sequence[Any]:
        # Dask takes the seed from a token, which often differs in the next process.
        plain = {"random_state": 0, "upsample": float(sort.upsample)}
        seeded = new_collection(quantiles.expr.substitute_parameters(plain))
        found, *ends = compute(seeded, *extremes)
        if "by" in sort._parameters and not sort.frame.known_divisions:
            # Told that the partitions overlap, sort_values shuffles, which suits later data too.
            ends = [ends[0].iloc[[0] * len(ends[0])]] * 2
        return found, *ends

    roots = _ExprSequence(*(each.expr for each in frames)).simplify().operands
    new: dict[str, FrameExpr] = {}
    for old in _upstream(roots):
        expr = _with_inputs(old, new) if any(x._name in new for x in old.dependencies()) else old
        if isinstance(expr, BaseSetIndexSortValues):
            if not isinstance(expr.upsample, _Unique):
                expr = expr.substitute_parameters({"upsample": _Unique(expr.upsample)})
            find_divisions(expr, partial(quantiles_of, expr))
        if expr is not old:
            new[old._name] = expr
    return _lowered([new.get(root._name, root) for root in roots])


class _Unique(float):
    """A sort's ``upsample`` that equals no other, so that the sort gets divisions of its own.

    Dask remembers them by that and by the column's name, which stays when its files change.
    """

    def __init__(self, value: float) -> None:
        self._token = uuid.uuid4().hex

    def __repr__(self) -> str:
        return self._token

    def __eq__(self, other: object) -> bool:
        return repr(other) == self._token

    def __hash__(self) -> int:
        return hash(self._token)


def _with_inputs(expr: FrameExpr, new: Mapping[str, FrameExpr]) -> FrameExpr:
    operands = (new.get(x._name, x) if isinstance(x, FrameExpr) else x for x in expr.operands)
    return type(expr)(*operands)


def frame_from_layer(layer: Mapping[Any, Any], like: FrameExpr, keys: Sequence[Any]) -> Any:
    """A dataframe, series or scalar whose partitions are `keys` of `layer`."""
    return new_collection(_finished(layer, like._meta, like.divisions, keys))


def _finished(layer: Any, meta: Any, divisions: Any, keys: Sequence[Any]) -> Optimized:
    # Dask takes expressions with one token for the same, whatever their names.
    return Optimized(layer, meta, divisions, keys, keys[0][0], _determ_token=keys[0][0])


def _lowered(outputs: Sequence[FrameExpr]) -> tuple[list[FrameExpr], HighLevelGraph]:
    method = get_default_shuffle_method()
    # A shuffle through the local disk would lose rows if a cluster were started later.
    with dask.config.set({"dataframe.shuffle.method": method.replace("disk", "tasks")}):
        lowered = _ExprSequence(*outputs).lower_completely().simplify().operands
    layers, below = {}, {}
    for expr in _upstream(lowered):
        below[expr._name] = {need._name for need in expr.dependencies()}
        if isinstance(expr, Optimized) and isinstance(expr.operand("layer"), Layer):
            layers[expr._name] = expr.operand("layer")
            continue
        kind = Elementwise if is_valid_blockwise_op(expr) else MaterializedLayer
        layers[expr._name] = kind(expr._layer())
        layers[expr._name].annotations = None
    return lowered, HighLevelGraph(layers, below)


def _last_steps(
    roots: Sequence[FrameExpr], scanner: PurityScanner
) -> tuple[list[FrameExpr], list[PlanReason]]:
    """The expressions that call a step or a hybrid function, and can be made into tasks now.

    So too the undeclared functions that follow in the same partition. As expressions over new
    inputs they would get new keys, and run again beside a dataframe that shares them.
    """
    found, reasons = [], []
    users_code: set[str] = set()  # runs at or upstream of these
    sorted_late: set[str] = set()
    in_step: set[str] = set()  # a step, and what follows it partition by partition
    for expr in _upstream(roots):
        callees = scanner.scan(*(x for x in expr.operands if not isinstance(x, FrameExpr)))
        above = {need._name for need in expr.dependencies()}
        if callees.has_user_code or isinstance(expr, _DelayedExpr) or above & users_code:
            users_code.add(expr._name)
        # To make the tasks of a sort, Dask computes its input.
        sorts = isinstance(expr, BaseSetIndexSortValues) and above & users_code
        if sorts or above & sorted_late:
            sorted_late.add(expr._name)
        if callees.has_declared or (above & in_step and is_valid_blockwise_op(expr)):
            in_step.add(expr._name)
        if expr._name not in sorted_late:
            found += [expr] if expr._name in in_step and callees.has_user_code else []
        elif callees.steps:
            text = (
                f"{callees.steps[0].__name__} is left as it is: it follows a sort, which Dask "
                "cannot plan without running your functions"
            )
            reasons.append(PlanReason("profile", False, text))
    return found, reasons


def _upstream(roots: Sequence[FrameExpr]) -> list[FrameExpr]:
    """`roots` and all behind them, each after its inputs. Expressions overload ``==``."""
    exprs = {expr._name: expr for expr in roots}

    def needs(name: str) -> list[str]:
        found = {need._name: need for need in exprs[name].dependencies()}
        exprs.update(found)
        return list(found)

    return [exprs[name] for name in toposort(list(exprs), needs)]
