"""The fuse pass: fewer tasks, cut where the work changes device."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import dask.config
from dask.utils import key_split

from dask_hybrid.core import config, history
from dask_hybrid.core._compat import Alias, DataNode, Task, TaskRef
from dask_hybrid.core.display import duration
from dask_hybrid.core.durations import Curve
from dask_hybrid.core.graph.fused import Subgraph, Unfusable, dependents
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.functions.hybrid import Hybrid, hybrid
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.pipeline.planner import PlanReason
from dask_hybrid.optimizer.stages import BLOCKWISE, Graph, Stage

if TYPE_CHECKING:
    from distributed import Client

#: Two tasks this long gain nothing from fusing, and lose their own progress and recovery.
LONG = 0.1
#: The share of all tasks that fusing must save to pay for rewriting the graph.
LEAST_SAVED = 0.05
#: Seconds under which a task is shorter than a round trip to the scheduler.
BRIEF = 0.01
_MANY = 16  # tasks for each thread
_LINK = 12e9  # bytes a second between host and device
_HONOURED = {"resources", "workers", "allow_other_workers", "retries", "priority"}


class Fusion:
    """The rules of fusing, and their application."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.device = graph, Preference().device

    def refusal(self, first: Stage, second: Stage) -> str | None:
        """Why a task of `first` must not join the task of `second` that it feeds, if so."""
        if first.rigid or second.rigid:
            return "Dask runs one of them in a way of its own"
        devices = self.device(first), self.device(second)
        if None not in devices and (devices[0] != devices[1] or "mixed" in devices):
            if "cpu" not in devices:
                return "one of them wraps its hybrid function in code that needs host arrays"
            host = first if devices[0] == "cpu" else second
            return f"{host.op.name} would occupy a GPU"
        if first.is_delayed and devices == ("cpu", "cpu"):
            if not first.op.trusted and (first.annotations or {}).get("retries"):
                return f"a retry of {second.op.name} would run {first.op.name} again"
            if min(_seconds(first), _seconds(second)) >= LONG:
                return f"each takes over {duration(LONG)}, so there is nothing to gain"
        return None

    def dask_fuses(self, first: Stage, second: Stage) -> bool:
        """Whether these neighbours would be one task without this pass."""
        if first.rigid or second.rigid:
            return False
        return not second.is_delayed or self._restores(first.key, [second.key])

    def gains(self, stages: Collection[Stage], *, keeps_annotations: bool) -> bool:
        """Whether this pass would do anything that Dask would not."""
        saved = 0
        for stage in stages:
            if (
                keeps_annotations
                and not stage.is_delayed
                and _HONOURED & set(stage.annotations or ())
            ):
                return True
            for source in stage.inputs:
                if source.requested or len(source.consumers) > 1 or source.size != stage.size:
                    continue
                if source.is_data or stage.is_data or source.rigid or stage.rigid:
                    continue
                devices = {self.device(source), self.device(stage)}
                fused = self.dask_fuses(source, stage)
                if devices == {"gpu"} or (fused and devices != {"cpu"}):
                    return True
                others = [each for each in stage.inputs if each is not source]
                linear = all(each.is_data or each in source.inputs for each in others)
                alike = source.annotations == stage.annotations
                if not fused and linear and alike and not self.refusal(source, stage):
                    saved += source.size
        return saved > LEAST_SAVED * sum(stage.size for stage in stages)

    def reason(self, first: Stage, second: Stage) -> PlanReason | None:
        """Why neighbours stay apart, if they do."""
        why = self.refusal(first, second)
        if not why and first.annotations != second.annotations and not first.is_data:
            why = "their annotations differ"
        if why:
            return PlanReason(
                "fuse", False, f"{first.op.name} and {second.op.name} stay apart: {why}"
            )
        return None

    def apply(
        self,
        graph: MutableGraph,
        shared: Collection[Key],
        client: Client | None,
        *,
        only_restore: bool,
    ) -> None:
        """Fuse `graph` but for the keys that are `shared`.

        With `only_restore`, just put together what Dask had fused before.
        """
        users = dependents(graph.tasks)
        head: dict[Key, Key] = {}
        members: dict[Key, list[Key]] = defaultdict(list)
        leader: dict[Key, Stage] = {}  # a group's member that is not data, if it has one
        cut: dict[Key, Key] = {}  # the groups that feed only one other
        for key in reversed(graph.tasks):
            stage, group = graph.stage[key], key
            mine = users.get(key)
            is_kept = key in graph.requested or key in shared
            if mine and not is_kept and len({head[user] for user in mine}) == 1:
                joined = head[mine[0]]
                if only_restore:
                    joins = self._restores(key, mine)
                else:
                    joins = self._joins(graph, key, mine, users, leader[joined])
                if joins:
                    group = joined
                else:
                    cut[key] = joined
            head[key] = group
            members[group].append(key)
            if group not in leader or (leader[group].is_data and not stage.is_data):
                leader[group] = stage

        devices = {key: "cpu" if only_restore else self.device(leader[key]) for key in members}
        beside_gpu = {
            key
            for pair in cut.items()
            if {devices[end] for end in pair} in ({"cpu", "gpu"}, {"cpu", "mixed"})
            for key in pair
            if devices[key] == "cpu"
        }
        stages = {key: [graph.stage[each] for each in keys] for key, keys in members.items()}
        fused: dict[Key, Any] = {}
        for key in reversed(members):
            task, stage = graph.tasks[key], leader[key]
            kind = Unfusable if devices[key] in ("gpu", "mixed") else Task
            marked = key in beside_gpu and _seconds(*stages[key], unmeasured=BRIEF) >= BRIEF
            may_be_lazy = key in cut and type(key) is tuple and stage.op.kind == "block"
            if len(members[key]) > 1 or (
                (marked or may_be_lazy) and not stage.rigid and not stage.is_data
            ):
                subgraph = graph.subgraph(members[key][::-1], on_device=devices[key] == "gpu")
                if marked and not subgraph.hybrids:
                    subgraph.hybrids = (host_marker(),)
                produces = any(each.data_producer for each in subgraph.tasks.values())
                task = kind(key, subgraph, *map(TaskRef, subgraph.inputs), _data_producer=produces)  # type: ignore[arg-type]
            elif kind is Unfusable and type(task) is Task:
                task = Unfusable(key, task.func, *task.args, **task.kwargs)
            fused[key] = task
        graph.tasks = fused
        if client and not only_restore:
            _skip_the_queue(graph, stages, client)

    def _restores(self, key: Key, users: list[Key]) -> bool:
        origin = self._graph.origin(key)
        return origin not in (None, BLOCKWISE) and all(
            self._graph.origin(user) == origin for user in users
        )

    def _joins(
        self,
        graph: MutableGraph,
        key: Key,
        mine: list[Key],
        users: Mapping[Key, list[Key]],
        leader: Stage,
    ) -> bool:
        task, stage, user = graph.tasks[key], graph.stage[key], mine[0]
        if self.refusal(stage, leader if graph.stage[user].is_data else graph.stage[user]):
            return False
        if self.device(stage) not in (None, self.device(leader)) and not leader.is_data:
            return False
        if graph.annotations.get(key) != graph.annotations.get(user) and type(task) is not DataNode:
            return False
        if self.device(stage) == "gpu":
            # With two such inputs, joining both would put parallel work on one GPU.
            return len(mine) == 1 and not any(
                other != key
                and other in graph.tasks
                and len(users[other]) == 1
                and self.device(graph.stage[other]) == "gpu"
                for other in graph.tasks[user].dependencies
            )
        if self._restores(key, mine) or all(
            self._graph.origin(each) == BLOCKWISE and graph.stage[each].size == stage.size
            for each in (key, *mine)
        ):
            return True
        # It must not have to wait for anything that it did not wait for before.
        needs = graph.tasks[user].dependencies
        return (
            len(mine) == 1
            and len(needs) <= len(task.dependencies) + 8
            and all(
                other == key
                or other in task.dependencies
                or (type(graph.tasks.get(other)) is DataNode and not isinstance(task, Alias))
                for other in needs
            )
        )


def _seconds(*stages: Stage, unmeasured: float = 0.0) -> float:
    """The time of one task of each of `stages`."""
    return sum(s.profile.seconds if s.profile else unmeasured for s in stages if not s.is_data)


def host() -> None:
    """Never called."""


@cache
def host_marker() -> Hybrid:
    """Held by a task to make `HybridScheduler` keep it on the CPU pool, while there is one.

    Left to Dask, the work that was split from a GPU task would follow its data back there.
    """
    return hybrid(host, arrays=None).on("cpu")


class Preference:
    """A hybrid function prefers the GPU unless it is kept off it or has been slower there."""

    def __init__(self) -> None:
        self.device = cache(self._device)

    def _device(self, stage: Stage) -> str | None:
        """None for data, which goes with anything, "gpu" for a hybrid call that prefers the GPU,
        "mixed" for other code that makes such calls, and "cpu" for the rest.
        """
        if stage.is_data:
            return None
        if not any(map(self._prefers_gpu, stage.callees.hybrids)):
            return "cpu"
        # Only a bare call can be handed an array that is still on the device.
        return "gpu" if stage.op.hybrid and stage.op.kind in ("map", "block") else "mixed"

    def _prefers_gpu(self, function: Hybrid) -> bool:
        if function.pool:
            return function.pool == "gpu"
        name = f"{function.__name__}:{function.code}"
        cpu, gpu = self._curves.get((name, "cpu")), self._curves.get((name, "gpu"))
        if not (cpu and gpu and (sizes := cpu.points.keys() & gpu.points.keys())):
            return True
        on_cpu, on_gpu = cpu.points[max(sizes)], gpu.points[max(sizes)]
        # Fusing saves the upload and the download, so they do not count against it.
        return on_gpu.seconds - 2 * on_gpu.nbytes / _LINK <= on_cpu.seconds

    @cached_property
    def _curves(self) -> dict[tuple[str, str], Curve]:
        """The scheduler's latest durations for each hybrid function that ran with no other."""
        learned = history.load(history.folder()) if config.get("history") else []
        return {
            (model.functions[0], hardware.pool): curve
            for model, hardware, curve in learned
            if len(model.functions) == 1
        }


def _skip_the_queue(
    graph: MutableGraph, groups: Mapping[Key, Sequence[Stage]], client: Client
) -> None:
    """Let the scheduler send many small fused chains to the workers at once.

    Fusing turns them into root tasks, which Dask hands out a few at a time so that their results
    do not pile up. A brief one then mostly waits for the round trip. Where all results are held
    until the end anyway, nothing is lost by lifting that. Without it, the chains of the
    `optimizer_fusion` benchmark take over 1.5 times as long.
    """
    users = dependents(graph.tasks)
    crowds: dict[tuple[Key | None, str], list[Key]] = defaultdict(list)
    for key, stages in groups.items():
        task = graph.tasks[key]
        is_root = not task.dependencies and type(getattr(task, "func", None)) is Subgraph
        if not (is_root and stages[0].is_delayed and _seconds(*stages) < BRIEF):
            continue
        is_plain = not any(stage.callees.hybrids or stage.annotations for stage in stages)
        if is_plain and (key in graph.requested or len(users[key]) == 1):
            user = None if key in graph.requested else users[key][0]
            crowds[user, key_split(key)].append(key)
    large = [keys for keys in crowds.values() if len(keys) > _MANY]
    threads = sum(client.nthreads().values()) if large else 0
    for keys in large:
        if 0 < threads * _MANY < len(keys):
            _give_dependencies(graph, keys)


def _give_dependencies(graph: MutableGraph, keys: Sequence[Any]) -> None:
    """Dask queues no group of tasks that has a few dependencies, so one task gets empty ones.

    A restriction to the workers would do the same, and would outlive them.
    """
    for key in keys:
        if graph.tasks[key].data_producer:  # These are queued whatever their group.
            graph.tasks[key] = Task(key, graph.tasks[key].func)  # type: ignore[attr-defined]
    count = dask.config.get("distributed.scheduler.rootish-taskgroup-dependencies", 5)
    name, key = f"unqueue-{uuid.uuid4().hex}", keys[0]
    empty: dict[Any, Any] = {(name, i): DataNode((name, i), None) for i in range(count)}
    function = replace(graph.tasks[key].func, inputs=tuple(empty))  # type: ignore[attr-defined]
    graph.tasks[key] = Task(key, function, *map(TaskRef, empty))
    graph.tasks = empty | graph.tasks
    graph.stage.update(dict.fromkeys(empty, graph.stage[key].as_plumbing))
