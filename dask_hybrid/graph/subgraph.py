"""Several tasks that run as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask_hybrid._compat import GraphNode, Task
from dask_hybrid.devices.residence import keep_on_device
from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.graph.reading import drained

Key = Hashable
_NOTE = "Raised by the step "


class Program:
    """A function of `inputs` that runs `tasks` in their order and returns the last one's result.

    Parameters
    ----------
    names
        The user's name for each task, which an exception is given as a note.
    lazy
        Bag tasks whose elements go to the next task one at a time, as Dask's own fusion has it.
    on_device
        The tasks are hybrid calls, whose results stay on the GPU until the last.
    hybrids
        Those that the tasks call, kept where the scheduler finds them at once.
    """

    def __init__(
        self,
        tasks: dict[Key, GraphNode],
        inputs: tuple[Key, ...],
        names: Sequence[str],
        *,
        lazy: frozenset[Key] = frozenset(),
        on_device: bool = False,
        hybrids: tuple[Hybrid, ...] = (),
    ) -> None:
        self.hybrids = hybrids
        self.tasks = tasks
        self.inputs = inputs
        self.names = tuple(names)
        self.lazy = lazy
        self.on_device = on_device

    @property
    def __name__(self) -> str:
        return "-".join(self.names if len(self.names) < 4 else (self.names[0], self.names[-1]))

    def subgraph(self) -> tuple[dict[Key, GraphNode], tuple[Key, ...]]:
        """Lets the scheduler find the files that it will read."""
        return self.tasks, self.inputs

    def __call__(self, *values: Any) -> Any:
        # The partitions of a cuDF collection are on the device, and must stay there.
        if self.on_device and not any(type(v).__module__.startswith("cudf") for v in values):
            return keep_on_device(self._run, values)
        return self._run(values)

    def _run(self, arguments: Sequence[Any]) -> Any:
        values = dict(zip(self.inputs, arguments, strict=True))
        last_use = {need: key for key, task in self.tasks.items() for need in task.dependencies}
        for name, (key, task) in zip(self.names, self.tasks.items(), strict=True):
            try:
                if key in self.lazy:
                    values[key] = _named(task.args[0](values), name)  # type: ignore[attr-defined]
                else:
                    values[key] = task(values)
            except Exception as error:
                _blame(error, name)
                raise
            for need in task.dependencies:
                if last_use[need] == key:
                    del values[need]
        return drained(key, values[key])

    def __repr__(self) -> str:
        return f"<fused {', '.join(self.names)}>"


class Unfusable(Task):
    """A task that Dask's own fusion leaves alone, also after further operations."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def _named(elements: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        yield from elements
    except Exception as error:
        _blame(error, name)
        raise


def _blame(error: Exception, name: str) -> None:
    if not any(str(note).startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        try:
            error.add_note(f"{_NOTE}{name}, in a task that dh.optimize fused.")
        except (AttributeError, TypeError):  # a frozen exception
            return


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


def evaluate(tasks: Mapping[Key, GraphNode], keys: Sequence[Key]) -> list[Any]:
    """Compute `keys` from a complete graph, in this thread."""
    order = toposort(keys, lambda key: tasks[key].dependencies)
    uses = Counter([*keys, *(need for key in order for need in tasks[key].dependencies)])
    values: dict[Key, Any] = {}
    for key in order:
        values[key] = tasks[key](values)
        for need in tasks[key].dependencies:
            uses[need] -= 1
            if not uses[need]:
                del values[need]
    return [values[key] for key in keys]
