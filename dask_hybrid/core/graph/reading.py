"""Reading what a Dask task does: the forms that bags, arrays, dataframes and delayed give it.

Dask may have fused it already, with steps hidden inside. That is the state of a collection that was
passed to `delayed`, as xarray's ``to_zarr`` does.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import tlz
from dask.bag.core import map_chunk, reify, starmap_chunk
from dask.utils import funcname, key_split

from dask_hybrid.core._compat import (
    Alias,
    DataNode,
    GraphNode,
    NestedContainer,
    Task,
    TaskRef,
    _execute_subgraph,
    _identity_cast,
)
from dask_hybrid.core.graph.fused import drained
from dask_hybrid.core.graph.protocols import Key

Kind = Literal["map", "filter", "flatten", "block"]
_BUILDERS = (NestedContainer.to_container, _identity_cast, list, tuple, set, dict)


class _NotPlain(Exception):
    """An argument that has to be computed."""


@dataclass(frozen=True)
class Bound:
    """A function of one element, with its other arguments in place."""

    function: Callable[..., Any]
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    keywords: dict[str, Any]
    star: bool = False

    def __call__(self, element: Any) -> Any:
        if self.star:
            return self.function(*element, **self.keywords)
        return self.function(*self.before, element, *self.after, **self.keywords)


@dataclass(frozen=True)
class Rejects:
    predicate: Callable[[Any], Any]

    def __call__(self, element: Any) -> bool:
        return not self.predicate(element)


@dataclass(frozen=True, eq=False)
class Block:
    """A task as a function of its one input, or else of a dict of its inputs by key."""

    task: GraphNode

    def __call__(self, value: Any) -> Any:
        inputs = self.task.dependencies
        result = self.task(dict.fromkeys(inputs, value) if len(inputs) == 1 else value)
        return drained(self.task.key, result)


class Form(NamedTuple):
    """The shape of a task. `call` is None for a block, and `function` for a compound."""

    kind: Kind
    function: Any = None
    call: Callable[[Any], Any] | None = None


def form_of_task(task: GraphNode) -> Form:
    if type(task) is not Task:
        return Form("block")
    if (inner := _reified(task)) is not None and (found := by_element(inner)):
        return found
    task = unenforced(task)
    if all(map(_is_plain, task.args)) and all(map(_is_plain, task.kwargs.values())):
        return Form("block", task.func)
    return Form("block")


def _reified(task: Task) -> Task | None:
    if (task.func is reify or task.func is list) and len(task.args) == 1:
        return task.args[0] if type(task.args[0]) is Task else None
    return None


def by_element(inner: Task) -> Form | None:
    """The form of a bag's lazy operation on the elements of one partition, if `inner` is one."""
    func, args = inner.func, inner.args
    if len(inner.dependencies) != 1 or inner.kwargs:
        return None
    try:
        if func is map_chunk and args[2] is None and isinstance(args[1], Task):
            streams = args[1].args
            (place,) = (i for i, stream in enumerate(streams) if _is_reference(stream))
            others = [_repeated(stream) for stream in streams if not _is_reference(stream)]
            function, keywords = _literal(args[0]), _literal(args[3]) or {}
            bound = Bound(function, tuple(others[:place]), tuple(others[place:]), keywords)
            return Form("map", function, bound if others or keywords else function)
        if func is tlz.concat and _is_reference(args[0]):
            return Form("flatten", None, tlz.identity)
        if len(args) < 2 or not _is_reference(args[1]):
            return None
        first = _literal(args[0]) if func is not tlz.pluck else _unquoted(args[0])
        if func is starmap_chunk:
            return Form("map", first, Bound(first, (), (), _literal(args[2]) or {}, star=True))
        if func is tlz.pluck:
            return Form("map", None, Bound(_pluck, (first,), tuple(map(_literal, args[2:])), {}))
        if callable(first) and (func is filter or func is tlz.remove):
            return Form("filter", first, first if func is filter else Rejects(first))
    except (_NotPlain, ValueError):
        pass
    return None


def _pluck(index: Any, element: Any, *default: Any) -> Any:
    return next(tlz.pluck(index, [element], *default))


def _unquoted(value: Any) -> Any:
    quoted = isinstance(value, Task) and type(value.func).__name__ == "literal"
    return value.func() if quoted else _literal(value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, TaskRef | Alias)


def _repeated(stream: Any) -> Any:
    if not isinstance(stream, Task) or stream.func is not itertools.repeat:
        raise _NotPlain
    return _literal(stream.args[0])


def _literal(value: Any) -> Any:
    if not isinstance(value, GraphNode | TaskRef):
        return value
    if isinstance(value, TaskRef) or value.dependencies or not _is_plain(value):
        raise _NotPlain
    return value({})


def _is_plain(value: Any) -> bool:
    """Whether evaluating this argument calls nothing."""
    if not isinstance(value, Task):
        return True
    builds = any(value.func is each for each in _BUILDERS)
    return builds and all(map(_is_plain, value.args))


def enforcement(task: GraphNode) -> Mapping[str, Any] | None:
    """The keywords of a dataframe task that checks its function's result against `meta`."""
    if isinstance(task, Task) and "_meta" in task.kwargs and "_func" in task.kwargs:
        return task.kwargs if funcname(task.func) == "apply_and_enforce" else None
    return None


def unenforced(task: Any) -> Any:
    """`task` without that check, which holds only where the step was written."""
    if not (keywords := enforcement(task)):
        return task
    others = {name: value for name, value in keywords.items() if name not in ("_func", "_meta")}
    return Task(task.key, keywords["_func"], *task.args, **others)


def rewired(task: GraphNode, key: Key, inputs: dict[Any, Any]) -> GraphNode:
    """`task` under another key, reading other keys, or nodes, in place of some of its inputs."""
    if isinstance(task, Alias):
        target = inputs.get(task.target, task.target)
        return target if isinstance(target, GraphNode) else Alias(key, target)  # type: ignore[arg-type]
    if isinstance(task, DataNode):
        return DataNode(key, task.value)
    if isinstance(task, NestedContainer):  # these keep no key
        return Task(key, tlz.identity, task.substitute(inputs))
    return task.substitute(inputs, key=key)  # type: ignore[arg-type]


def unwrapped(task: GraphNode) -> GraphNode:
    """`task` without the identity function in which `delayed` wraps a collection's tasks."""
    while (
        type(task) is Task and getattr(task.func, "__qualname__", "") == "ProhibitReuse._identity"
    ):
        inner = task.args[0]
        inner = Alias(inner.key) if isinstance(inner, TaskRef) else inner
        task = rewired(
            inner if isinstance(inner, GraphNode) else DataNode(None, inner), task.key, {}
        )
    return task


def is_fused(task: GraphNode) -> bool:
    return type(task) is Task and task.func is _execute_subgraph


def unfuse(key: Key, task: Any) -> Iterator[tuple[Key, GraphNode]]:
    """The tasks inside a fused one, under keys that are unique in the graph. The last has `key`."""
    inner, output, names = task.args[:3]
    family, place = (key[0], key[1:]) if type(key) is tuple else ("", (key,))
    renames: dict[Any, Any] = {}
    for number, name in enumerate(inner):
        label = name[0] if type(name) is tuple else name
        # Equal for the same part of every chunk's task, so that they form one stage.
        origin = (family, label if family else key_split(label))
        mark = hashlib.md5(repr(origin).encode(), usedforsecurity=False).hexdigest()
        renames[name] = (f"{key_split(label)}-{mark}", *place, number)
    renames[output] = key
    for name, value in zip(names, task.args[3:], strict=True):
        if isinstance(value, TaskRef | Alias):
            renames[name] = value.key if isinstance(value, TaskRef) else value.target
        elif isinstance(value, GraphNode) and not isinstance(value, DataNode):
            renames[name] = (f"argument-{family}", *place, len(renames))
            yield renames[name], rewired(value, renames[name], {})
        else:
            renames[name] = value if isinstance(value, DataNode) else DataNode(None, value)
    for name in sorted(inner, key=lambda name: name == output):
        part = unwrapped(rewired(inner[name], renames[name], renames))
        if is_fused(part):
            yield from unfuse(renames[name], part)
        elif type(part) is Task and by_element(part):  # Dask made it lazy
            yield renames[name], Task(renames[name], reify, part)
        else:
            yield renames[name], part
