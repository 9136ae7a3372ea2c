"""Selections first: a task whose readers all slice its chunk computes only the part that they need.

Later sums round by the layout of their input, so every selection keeps the layout that Dask gives
it. Dask copies a selection of at most half a chunk, and only those are moved.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence, Sized
from itertools import zip_longest
from typing import Any

from dask.array import chunk
from dask.blockwise import Blockwise
from dask.core import reverse_dict
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key
from tlz import keyfilter

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import Alias, DataNode, Task, TaskRef
from dask_hybrid.core.graph.fused import dependents, selected, window
from dask_hybrid.core.graph.view import specimens
from dask_hybrid.optimizer.arrays import operations
from dask_hybrid.optimizer.arrays.expansion import Node, derived, sliced_shape
from dask_hybrid.optimizer.arrays.layers import layer_order
from dask_hybrid.optimizer.arrays.operations import Kind, Recognizer

#: For each axis of a chunk, the part that is needed, or None for all.
Box = tuple[range | None, ...]

_GETTERS = operations.READING | {id(chunk.getitem)}
# Any other object's `__getitem__` is the user's code, which must be asked for whole chunks.
_STORES = ("h5netcdf", "h5py", "netCDF4", "numpy", "xarray", "zarr")


def selected_layers(graph: HighLevelGraph, kept: Collection[Any]) -> set[str]:
    """The blockwise layers that a selection may reach, which Dask must not fuse."""
    readers, recognizer = reverse_dict(graph.dependencies), Recognizer()
    passing: set[str] = set()
    found: set[str] = set()
    for name in reversed(layer_order(graph)):
        layer = graph.layers[name]
        is_reached = name not in kept and readers[name] and readers[name] <= passing
        if not isinstance(layer, Blockwise):
            first = next(iter(specimens(name, layer)), None)
            if is_reached or getattr(first, "func", None) is chunk.getitem:
                passing.add(name)
        elif is_reached:
            found.add(name)
            kind = recognizer.of(layer.task).kind
            if kind < Kind.BRIEF:
                passing.add(name)
    return found


def join_slices(nodes: dict[Key, Node], requested: Collection[Key]) -> None:
    """Make one slice of two in a row, and of a read and its slice, exactly where Dask does.

    It decides which bytes are read, and whether a result is a view.
    """
    getters = {key for key, node in nodes.items() if id(getattr(node.task, "func", 0)) in _GETTERS}
    if not any(need in getters for key in getters for need in nodes[key].needs):
        return
    users, alone = dependents(nodes, "needs"), set()
    for key in reversed(nodes):
        # Dask's linear fusion goes down from the results, and gives up on a shared task it meets.
        is_shared = len(users[key]) != 1 or key in requested
        if is_shared and any(len(nodes[x].needs) == 1 and x not in alone for x in users[key]):
            alone.add(key)
    for key in [key for key in nodes if key in getters and key not in alone]:
        if len(nodes[key].needs) != 1 or (need := nodes[key].needs[0]) not in getters:
            continue
        if len(users[need]) == 1 and need not in requested and _join(nodes[need], nodes[key]):
            del nodes[need]
            getters.remove(key)


def _join(first: Node, second: Node) -> bool:
    source, *rest = first.task.args
    if type(second.task.args[0]) not in (TaskRef, Alias):
        return False
    source = source if isinstance(source, TaskRef | _compat.GraphNode) else DataNode(None, source)
    inner = {
        "first": Task("first", first.task.func, source, *rest),
        "second": Task("second", second.task.func, TaskRef("first"), *second.task.args[1:]),
    }
    _compat._optimize_slices({"both": Task("both", _compat._execute_subgraph, inner)})
    if type(inner["second"]) is not Alias:
        return False
    joined = inner["first"]
    # Dask drops the keywords. A lock must stay, and changes no value.
    keywords = keyfilter("lock".__eq__, first.task.kwargs) if len(joined.args) == 2 else {}
    second.task = Task(
        second.task.key,
        joined.func,
        *joined.args,
        _data_producer=first.task.data_producer,
        **keywords,
    )
    second.needs = first.needs
    if first.operation.kind is not Kind.SLICE or not operations.is_basic(joined.args[1]):
        second.operation = max(first.operation, second.operation, operations.BRIEF)
    return True


def select_first(nodes: dict[Key, Node], requested: Collection[Key]) -> dict[Key, Node]:
    """`nodes`, in which the tasks that only serve selections have shrunk, under new keys."""
    wanted: dict[Key, Box | None] = dict.fromkeys(requested)
    asks: dict[Key, list[Box | None]] = {}  # what a task that changes needs of each input
    for key, node in reversed(nodes.items()):
        box = wanted[key]
        boxes = _inputs_for(node, box, nodes) if box else None
        if boxes is None:
            wanted[key] = None
            if node.operation.kind is Kind.SLICE and (box := _selection(node, nodes, wanted)):
                boxes = [box]
        if boxes is None:
            for need in node.needs:
                wanted[need] = None
            continue
        asks[key] = boxes
        for need, box in zip(node.needs, boxes, strict=True):
            wanted[need] = _hull(wanted[need], box) if need in wanted else box
    if not any(wanted[key] for key in asks):
        return nodes

    result: dict[Key, Node] = {}
    for key, node in nodes.items():
        if box := wanted[key]:
            inputs = zip(node.needs, asks[key], strict=True)
            names = {need: _part(need, ask, wanted[need], result) for need, ask in inputs}
            result[_name(key, box)] = _narrowed(node, _name(key, box), box, names)
        elif key in asks and (made := wanted[node.needs[0]]):
            source = _name(node.needs[0], made)
            index = _within(node.task.args[1], nodes[node.needs[0]].shape, made)
            task = Task(key, selected, TaskRef(source), index)
            result[key] = Node(task, (source,), operations.BRIEF, node.origin).sized(node.shape)
        else:
            result[key] = node
    return result


def _name(key: Any, box: Box | None) -> Any:
    if box is None:
        return key
    text = ",".join(f"{each.start}:{each.stop}:{each.step}" if each else ":" for each in box)
    return derived(key, text)


def _fitted(box: Sequence[range | None], shape: Sequence[int]) -> Box | None:
    """`box` for an array that is broadcast to it, or None if that is all of the array."""
    pairs = zip(box[len(box) - len(shape) :], shape, strict=False)
    fitted = tuple(each if each and len(each) < length else None for each, length in pairs)
    return fitted if len(shape) <= len(box) and any(fitted) else None


def _selection(node: Node, nodes: Mapping[Key, Node], wanted: Mapping[Key, Any]) -> Box | None:
    """What a slice needs of its input, if Dask would copy it."""
    if len(node.needs) != 1 or wanted.get(node.needs[0], True) is None:
        return None
    shape, index = nodes[node.needs[0]].shape, [x for x in node.task.args[1] if x is not None]
    is_copied = node.task.func is chunk.getitem and 0 < 2 * math.prod(node.shape) <= math.prod(
        shape
    )
    if not (is_copied and node.is_exact and nodes[node.needs[0]].is_exact):
        return None
    if len(index) != len(shape) or type(node.task.args[0]) is Task:
        return None
    box = []
    for each, length in zip(index, shape, strict=True):
        part = range(length)[each if type(each) is slice else slice(each, each + 1)]
        if not part or part.step < 0:
            return None
        # NumPy drops an axis of length 1, and may then sum in another order.
        box.append(part if len(part) > 1 else range(max(part.start - 1, 0), max(part.start + 1, 2)))
    return _fitted(box, shape)


def _inputs_for(node: Node, box: Box, nodes: Mapping[Key, Node]) -> list[Box | None] | None:
    """What `node` needs of each input to make `box`, or None if it can only make all."""
    kind, axes = node.operation.kind, node.operation.axes
    shapes = [nodes[need].shape for need in node.needs]
    inner = list(zip(box, node.shape, strict=True))  # what each axis of the inputs must have
    if not node.is_exact:
        return None
    if kind is Kind.READ:
        return [None] * len(shapes) if _is_store(node, nodes) else None
    if not Kind.ALIAS <= kind <= Kind.REDUCTION or not _reads_only_chunks(node, nodes):
        return None
    if kind is Kind.SLICE:
        index = node.task.args[1]
        if len(index) != len(box) or any(each not in (None, slice(None)) for each in index):
            return None
        inner = [part for part, each in zip(inner, index, strict=True) if each is not None]
    elif kind is Kind.TRANSPOSE:
        inner = [inner[axes.index(axis)] for axis in range(len(box))]
    elif kind is Kind.REDUCTION and len(box) < max(map(len, shapes)):
        for axis in sorted(axes):
            inner.insert(axis, (None, 1))
    elif kind is Kind.JOIN:
        joined = (i for s in shapes for i, n in enumerate(s) if n != node.shape[i])
        if any(len(s) != len(box) for s in shapes) or any(box[i] for i in joined):
            return None
    if kind is not Kind.BROADCAST and not _fills(shapes, inner):
        return None
    return [_fitted([part for part, _ in inner], shape) for shape in shapes]


def _fills(shapes: Sequence[Sequence[int]], axes: Sequence[tuple[range | None, int]]) -> bool:
    """Whether `shapes` broadcast to the lengths of those `axes` that are cut.

    A declared shape may be wrong: that of a gufunc's first result lacks the core dimensions.
    """
    lengths = [max(each) for each in zip_longest(*map(reversed, shapes), fillvalue=1)]
    pairs = zip(reversed(axes), lengths, strict=False)
    return len(axes) == len(lengths) and all(n == length for (part, n), length in pairs if part)


def _reads_only_chunks(node: Node, nodes: Mapping[Key, Node]) -> bool:
    """Whether no array is written into the task itself, where it would not shrink."""
    task = node.task
    constants = (*getattr(task, "args", ()), *getattr(getattr(task, "func", None), "slots", ()))
    if node.operation.kind not in (Kind.SLICE, Kind.BROADCAST, Kind.JOIN):
        for each in constants:
            if isinstance(each, DataNode | Sized):
                return False
    return bool(node.needs) and all(nodes[need].is_exact for need in node.needs)


def _is_store(node: Node, nodes: Mapping[Key, Node]) -> bool:
    store, index = node.task.args[:2]
    store = nodes[store.key].task if isinstance(store, TaskRef) else store
    store = store.value if isinstance(store, DataNode) else store
    return (
        type(store).__module__.partition(".")[0] in _STORES
        and type(index) is tuple
        and len(index) == len(node.shape)
        and all(type(x) is slice and None not in (x.start, x.stop) and not x.step for x in index)
    )


def _hull(first: Box | None, second: Box | None) -> Box | None:
    if first is None or second is None:
        return None
    hull = tuple(
        a if a == b else range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else None
        for a, b in zip(first, second, strict=True)
    )
    return hull if any(hull) else None


def _slice(part: range | None, made: range | None = None) -> slice:
    """Where `part` is in an axis of which only `made` exists."""
    if part is None or part == made:
        return slice(None)
    offset = made.start if made else 0
    return slice(part.start - offset, part.stop - offset, part.step)


def _within(index: tuple[Any, ...], shape: Sequence[int], made: Box) -> tuple[Any, ...]:
    """A selection's `index`, for an input of `shape` of which only `made` exists."""
    axes, shifted = zip(shape, made, strict=True), []
    for each in index:
        length, part = (0, None) if each is None else next(axes)
        if part:
            chosen = range(length)[each]
            each = chosen - part.start if type(each) is int else _slice(chosen, part)
        shifted.append(each)
    return tuple(shifted)


def _part(key: Key, box: Box | None, made: Box | None, nodes: dict[Key, Node]) -> Key:
    """The key of `box` of a chunk, of which only `made` exists. It adds a view if need be."""
    name = _name(key, box)
    if box and name not in nodes:
        source = nodes[_name(key, made)]
        index = tuple(map(_slice, box, made or [None] * len(box)))
        task = Task(name, window, TaskRef(_name(key, made)), index)
        shape = sliced_shape(source.shape, index)
        nodes[name] = Node(task, (_name(key, made),), operations.ALIAS, source.origin).sized(shape)
    return name


def _narrowed(node: Node, name: Any, box: Box, names: dict[Any, Any]) -> Node:
    task, kind = node.task, node.operation.kind
    shape = sliced_shape(node.shape, tuple(map(_slice, box)))
    if kind is Kind.ALIAS:
        task = Alias(name, names[task.target])
    else:
        task = task.substitute(names, key=name)
    if kind in (Kind.READ, Kind.BROADCAST):
        first, second, *rest = task.args
        if kind is Kind.READ:
            axes = zip(second, box, strict=True)
            second = tuple(_slice(range(x.start, x.stop)[_slice(part)]) for x, part in axes)
        arguments = first, second if kind is Kind.READ else shape, *rest
        task = Task(name, task.func, *arguments, _data_producer=task.data_producer, **task.kwargs)
    return Node(task, tuple(names.values()), node.operation, node.origin).sized(shape)
