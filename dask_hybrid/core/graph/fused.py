"""Running several tasks as one, in this thread.

A `Subgraph` keeps its tasks and their names, for the user's steps. A `Program` is a flat list of
calls, quick to pickle and to run, for the array rewrites. Workers import this module for their
first fused task, so it imports little.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.utils import apply, funcname

from dask_hybrid.core._compat import (
    Alias,
    DataNode,
    Dict,
    GraphNode,
    List,
    Task,
    TaskRef,
    _execute_subgraph,
)
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, RunsTasks

_NOTE = "Raised by the step "

#: A function, the slots of its arguments, its keywords, the slot of its result, and the slots that
#: no later call reads. It is a plain tuple, as a named one takes twice as long to pickle.
Call = tuple[Callable[..., Any], tuple[int, ...], dict[str, Any], int, list[int]]
_NODES = (GraphNode, TaskRef)


def toposort(roots: Iterable[Any], needs: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`roots` and all that they need, each after its needs. Depth first, to keep memory low."""
    done: dict[Any, None] = {}
    entered = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in entered:
            entered.add(node)
            stack.append((node, True))
            stack += [(need, False) for need in needs(node) if need not in entered]
    return list(done)


def upstream(tasks: Mapping[Key, GraphNode], keys: Iterable[Key]) -> dict[Key, GraphNode]:
    """Those of `tasks` that make `keys`, each after its inputs."""
    order = toposort(keys, lambda key: tasks[key].dependencies if key in tasks else ())
    return {key: tasks[key] for key in order if key in tasks}


def dependents(nodes: Mapping[Any, Any], attribute: str = "dependencies") -> dict[Any, list[Any]]:
    """For any key, those of `nodes` that list it in that attribute, in their order."""
    found: dict[Any, list[Any]] = defaultdict(list)
    for key, node in nodes.items():
        for need in getattr(node, attribute):
            found[need].append(key)
    return found


def run_tasks(
    tasks: Mapping[Key, Any],
    values: dict[Key, Any],
    *,
    keep: Container[Key] = (),
    names: Mapping[Key, str] | None = None,
    lazy: Collection[Key] = (),
) -> Any:
    """Run `tasks` in their order, and return the last one's result.

    Parameters
    ----------
    values
        The tasks' inputs. Each result is added, and each value removed after its last use.
    keep
        The keys that stay in `values` all the same.
    names
        The user's name for each task, which an exception is given as a note.
    lazy
        Bag tasks whose elements go to the next task one at a time, as Dask's own fusion has it.
    """
    last_use = {need: key for key, task in tasks.items() for need in task.dependencies}
    for key, task in tasks.items():
        try:
            if key in lazy:
                values[key] = _noting_errors(task.args[0](values), names and names[key])
            else:
                values[key] = task(values)
        except Exception as error:
            _add_note(error, names and names[key])
            raise
        for need in task.dependencies:
            if last_use[need] == key and need not in keep:
                del values[need]
    return values[key]


def drained(key: Key, result: Any) -> Any:
    """A bag's partition may be lazy, and could then be neither measured, stored nor sent."""
    return list(result) if type(key) is tuple and isinstance(result, Iterator) else result


@dataclass(eq=False, repr=False)
class Subgraph(RunsTasks, HoldsHybrids):
    """A function of `inputs` that runs `tasks`. `run_tasks` describes `names` and `lazy`."""

    tasks: dict[Key, GraphNode]
    inputs: tuple[Key, ...]
    names: dict[Key, str]
    lazy: frozenset[Key] = frozenset()
    hybrids: tuple[Any, ...] = ()

    @property
    def __name__(self) -> str:
        names = list(self.names.values())
        return "-".join(names if len(names) < 4 else (names[0], names[-1]))

    @property
    def output(self) -> Key:
        return next(reversed(self.tasks))

    def subgraph(self) -> tuple[Mapping[Key, GraphNode], Sequence[Key]]:
        return self.tasks, self.inputs

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self.inputs, arguments, strict=True))
        return drained(self.output, run_tasks(self.tasks, values, names=self.names, lazy=self.lazy))

    def __repr__(self) -> str:
        return f"<fused {', '.join(self.names.values())}>"


class Unfusable(Task):
    """A task that Dask's own fusion leaves alone, also after further operations."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def _noting_errors(elements: Iterable[Any], name: Any) -> Iterator[Any]:
    try:
        yield from elements
    except Exception as error:
        _add_note(error, name)
        raise


def _add_note(error: Exception, name: Any) -> None:
    if name and not any(str(note).startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        with suppress(AttributeError, TypeError):  # a frozen exception
            error.add_note(f"{_NOTE}{name}, in a task that dh.optimize fused.")


class Program(RunsTasks):
    """A function of `inputs` that runs `tasks` in their order, and returns the last one's result.

    Dask's own fused tasks sort their parts anew on every call, which takes longer than most small
    chunks do.

    Attributes
    ----------
    slots
        A place for each value: first the inputs, and then constants and results as they come up.
    elementwise
        How many of the first calls are known to work on each element apart.
    """

    elementwise = 0

    def __init__(self, tasks: Iterable[tuple[Key, Any]], inputs: Sequence[Key]) -> None:
        self.arity = len(inputs)
        self.slots: list[Any] = [None] * len(inputs)
        self.calls: list[Call] = []
        slot_of = {key: slot for slot, key in enumerate(inputs)}
        for key, task in tasks:
            self.output = slot_of[key] = self._add(task, slot_of)
        read = {self.output}
        for _, operands, _, _, spent in reversed(self.calls):
            for slot in operands:
                if slot not in read:
                    read.add(slot)
                    spent.append(slot)

    def _add(self, node: Any, slot_of: Mapping[Key, int]) -> int:
        if isinstance(node, Task):
            if any(isinstance(value, _NODES) for value in node.kwargs.values()):
                node = Task(None, apply, node.func, List(list(node.args)), Dict(node.kwargs))
            operands = tuple([self._add(each, slot_of) for each in node.args])
            self.calls.append((node.func, operands, node.kwargs, len(self.slots), []))
            node = None
        elif isinstance(node, TaskRef):
            return slot_of[node.key]
        elif isinstance(node, Alias):
            return slot_of[node.target]
        elif isinstance(node, DataNode):
            node = node.value
        self.slots.append(node)
        return len(self.slots) - 1

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        """The slots at the start of a run."""
        return [*inputs, *self.slots[self.arity :]]

    def __call__(self, *inputs: Any) -> Any:
        values = self.values(inputs)
        run_calls(self.calls, values)
        return values[self.output]

    def subgraph(self) -> tuple[Mapping[Key, GraphNode], Sequence[Key]]:
        inputs = [("slot", slot) for slot in range(self.arity)]
        arguments: list[Any] = [*map(TaskRef, inputs)]
        arguments += [
            DataNode(None, value) if isinstance(value, _NODES) else value
            for value in self.slots[self.arity :]
        ]
        tasks: dict[Key, GraphNode] = {}
        for function, operands, keywords, result, _ in self.calls:
            key = ("slot", result)
            task = Task(key, function, *[arguments[slot] for slot in operands], **keywords)
            if function is List.to_container and result != self.output:
                arguments[result] = task
            else:
                tasks[key], arguments[result] = task, TaskRef(key)
        value = arguments[self.output]
        tasks["output"] = (Alias if isinstance(value, TaskRef) else DataNode)("output", value)
        return tasks, inputs

    def __repr__(self) -> str:
        return f"<fused {', '.join(funcname(call[0]) for call in self.calls[:8])}>"


def run_calls(calls: Iterable[Call], values: list[Any]) -> None:
    """Make `calls` in turn, with `values` as their slots."""
    for function, operands, keywords, result, spent in calls:
        values[result] = function(*[values[slot] for slot in operands], **keywords)
        for slot in spent:
            values[slot] = None


def as_dask_fuses(task: Task) -> Task:
    """`task`, and if it runs a program, in the form of Dask's own fused tasks."""
    if not isinstance(task.func, Program):
        return task
    tasks, inputs = task.func.subgraph()
    return Task(task.key, _execute_subgraph, tasks, "output", tuple(inputs), *task.args)


def window(value: Any, index: tuple[slice, ...]) -> Any:
    """A view of a part of `value`, or of each array in a reduction's partial result."""
    if type(value) is dict:
        return {name: array[index] for name, array in value.items()}
    # A user's function may return a list, or less than it declared, for NumPy to broadcast.
    array = value if hasattr(value, "shape") else np.asarray(value)
    axes = zip(index[max(len(index) - array.ndim, 0) :], array.shape, strict=False)
    parts = tuple(part if length > 1 else slice(None) for part, length in axes)
    return array[parts] if parts else value


def selected(value: Any, index: tuple[Any, ...]) -> Any:
    """A part of `value`, which is copied, as Dask's slicing copies a small part of an array."""
    part = value[index]
    return part.copy() if isinstance(part, np.ndarray) else part
