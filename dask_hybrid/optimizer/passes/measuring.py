"""The pass that has the real run measure what could not be sampled ahead, for the next plan."""

from __future__ import annotations

from collections.abc import Mapping

from dask_hybrid.core._compat import Task, TaskRef
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.pipeline.profiling.jobs import ProfiledTask, ProfilingJob
from dask_hybrid.optimizer.pipeline.profiling.profiler import Profiler
from dask_hybrid.optimizer.stages import Stage


def measure_in_the_run(
    graph: MutableGraph,
    names: Mapping[Stage, str],
    jobs: Mapping[Stage, ProfilingJob],
    profiler: Profiler,
) -> None:
    """Make one task of each of these stages time itself under that name, or run that job."""
    names, jobs = dict(names), dict(jobs)
    if not profiler.budget or not (jobs or names):
        return
    for key, task in graph.tasks.items():
        stage = graph.stage[key]
        if (stage in jobs or stage in names) and key not in graph.changed:
            inputs = tuple(task.dependencies)
            name, job = names.pop(stage, ""), jobs.pop(stage, None)
            function = ProfiledTask(
                task, inputs, stage.callees.steps, name, profiler.store.path, job
            )
            references = map(TaskRef, inputs)
            graph.tasks[key] = Task(key, function, *references, _data_producer=task.data_producer)
    if profiler.client:
        profiler.store.listen(profiler.client)
