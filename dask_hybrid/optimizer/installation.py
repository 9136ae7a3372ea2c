"""`dh.install`: the rewrites that change no value, for every ``compute`` and ``persist``.

Dask's ``array_optimize`` setting would also reach ``to_delayed``, whose caller computes the chunks
one by one, and would make the settings unfit for the JSON in which clusters pass them on. So the
optimizers are swapped in the expression that Dask makes of one call's collections.
"""

from __future__ import annotations

import threading
from collections import ChainMap, Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import dask
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import ensure_dict

from dask_hybrid.core import _compat
from dask_hybrid.core._compat import GraphNode, Task, TaskRef
from dask_hybrid.core.graph.fused import Program, toposort, upstream
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.core.graph.view import tasks_of
from dask_hybrid.functions.hybrid import Finder


class Installation:
    """What `install` returns. As a context manager, it ends with its block."""

    _count = 0  # of those in force. Blocks may overlap, in several threads.
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._change_count(1)

    @classmethod
    def _change_count(cls, by: int) -> None:
        with cls._lock:
            cls._count += by
            _compat.watch_optimizing(_swap_optimizers if cls._count else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._change_count(-1)

    def __repr__(self) -> str:
        return "<dask-hybrid's rewrites are installed>"


def install() -> Installation:
    """Speed up every ``compute`` and ``persist`` of Dask arrays and xarray objects from now on.

    Elementwise operations run in cache-sized tiles, tiny tasks are merged, and selections are made
    first. The results have the same bits. ``compute`` also fuses chains of delayed calls. Your own
    functions are never profiled, cached or moved.

    It holds for all threads of this process. On a cluster, the scheduler and the workers need
    dask-hybrid installed, and no call of this function.

    Examples
    --------
    >>> dh.install()
    >>> ((x - x.mean()) / x.std()).sum().compute()

    >>> with dh.install():  # only here
    ...     temperature.groupby("time.month").mean().compute()
    """
    return Installation()


def _swap_optimizers(graphs: list[Any], caller: FrameType) -> None:
    """`graphs` has an expression for each kind of collection in one call of `caller`."""
    if caller.f_code.co_name not in ("compute", "persist"):
        return
    # This is how users keep annotations, which Dask's fusion drops as ours does.
    if dask.config.get("optimization.fuse.active", None) is False:
        return
    # Another call could share a delayed task with one that returns at once, or retry a whole chain.
    is_alone = caller.f_code is dask.compute.__code__ and len(graphs) == 1
    is_alone = is_alone and "retries" not in {**caller.f_locals["kwargs"], **dask.get_annotations()}
    for graph in graphs:
        stock = graph.low_level_optimizer
        home = getattr(stock, "__module__", None)
        if home == "dask.array.optimization" or (home == "dask.delayed" and is_alone):
            graph.low_level_optimizer = _Optimizer(stock)


@dataclass(frozen=True)
class _Optimizer:
    """Stands in for `stock`. Dask calls it in this process, or in the scheduler's."""

    stock: Any
    is_on_scheduler: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Optimizer, (self.stock, True)

    def __call__(self, graph: HighLevelGraph, keys: Any) -> Mapping[Any, Any]:
        requested = list(flatten([keys]))
        schedulers = _compat.schedulers_here() if self.is_on_scheduler else []
        known = ChainMap(*(each.tasks for each in schedulers))
        if self.stock.__module__ == "dask.delayed":
            if any(layer.annotations for layer in graph.layers.values()):
                return self.stock(graph, requested)
            return _fuse_chains(graph, requested, known)

        from dask_hybrid.optimizer.arrays import rewriting

        def locate(key: Key) -> Hashable:
            return next(iter(tuple(getattr(known.get(key), "who_has", None) or ())), None)

        try:
            shared = {name for each in schedulers for name in _wanted_layers(graph, each)}
            rewritten = rewriting.rewrite(
                graph, requested, locate if self.is_on_scheduler else None, shared=shared
            )
        except rewriting.LeftToDask as left:
            return self.stock(left.graph, keys)
        if len(schedulers) != 1:  # With several, which one is asking cannot be told.
            return rewritten.tasks
        return _as_scheduled(rewritten.tasks, requested, known, rewritten.futures)


def _wanted_layers(graph: HighLevelGraph, scheduler: Any) -> Iterable[str]:
    """The layers of which a client holds results. Their keys must stay, so that those are used."""
    for name, layer in graph.layers.items():
        if name in scheduler.task_groups and graph.dependencies.get(name):
            tasks = map(scheduler.tasks.get, layer.get_output_keys())
            if any(task and task.who_wants for task in tasks):
                yield name


def _as_scheduled(
    tasks: dict[Any, Any], keys: list[Key], known: Mapping[Key, Any], held: Container[Key]
) -> dict[Any, Any]:
    """`tasks`, but for a key that the scheduler has already, its task there and what that needs.

    Another graph is merged in another way, and the scheduler warns if a key's inputs change.
    """
    if not any(key in known for key in tasks):
        return tasks
    found: dict[Key, Any] = {}

    def needs(key: Key) -> Iterable[Key]:
        if key in held:
            return ()
        found[key] = getattr(known.get(key), "run_spec", None) or tasks.get(key)
        return () if found[key] is None else found[key].dependencies

    toposort(keys, needs)
    # The scheduler goes on meanwhile, and may have forgotten one.
    return tasks if any(task is None for task in found.values()) else found


def _fuse_chains(
    graph: Mapping[Any, Any], keys: Sequence[Key], known: Container[Key]
) -> dict[Key, GraphNode]:
    """Chains of delayed calls as single tasks. What the scheduler has `known` keeps its key."""
    tasks = upstream(tasks_of(ensure_dict(graph)), keys)
    uses = Counter(need for task in tasks.values() for need in task.dependencies)
    uses.update(keys)
    finder = Finder()

    @cache
    def may_join(key: Key) -> bool:
        # The scheduler places a hybrid call on its own, and a worker awaits a coroutine.
        task = tasks[key]
        return type(task) is Task and not (task.is_coro or finder.search(task))

    chains: dict[Key, list[Key]] = {}
    for key, task in tasks.items():
        chains[key] = [key]
        if len(task.dependencies) == 1:
            (need,) = task.dependencies
            is_private = uses[need] == 1 and need in tasks and need not in known
            if is_private and may_join(key) and may_join(need):
                chains[key] = chains.pop(need)
                chains[key].append(key)
    return {key: _as_one(chain, tasks) for key, chain in chains.items()}


def _as_one(chain: Sequence[Any], tasks: Mapping[Key, GraphNode]) -> GraphNode:
    if len(chain) == 1:
        return tasks[chain[0]]
    inputs = list(tasks[chain[0]].dependencies)
    program = Program(((key, tasks[key]) for key in chain), inputs)
    return Task(chain[-1], program, *map(TaskRef, inputs))
