"""Running several tasks as one, in this thread.

Workers import this module for their first fused task, so it imports little.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dask_hybrid.core._compat import GraphNode, Task
from dask_hybrid.core.graph.protocols import HoldsHybrids, Key, RunsTasks

_NOTE = "Raised by the step "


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


def evaluate(tasks: Mapping[Key, GraphNode], keys: Sequence[Key]) -> list[Any]:
    """Compute `keys` from a complete graph."""
    values: dict[Key, Any] = {}
    if keys:
        run_tasks(upstream(tasks, keys), values, keep=set(keys))
    return [values[key] for key in keys]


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
