"""The pass that has the real run measure what could not be sampled ahead, for the next plan."""

from __future__ import annotations

from dask_hybrid._compat import Task, TaskRef
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.planning import MOST_TIMED, GraphPlan
from dask_hybrid.pipeline.profiling.jobs import ProfiledTask


def measure_in_the_run(draft: MutableGraph, plan: GraphPlan) -> None:
    """Make one task of each stage that lacks a profile time itself, or survey its chain."""
    profiler = plan.profiler
    pending = [decision.pending for decision in plan.decisions if decision.pending]
    jobs = dict(sorted(pending, key=lambda each: -each[0].size)[:MOST_TIMED])
    names = {stage: name for stage, name in plan.timed.items() if stage not in plan.profiles}
    if not profiler.budget or not (jobs or names):
        return
    for key, task in draft.tasks.items():
        stage = draft.stage[key]
        if (stage in jobs or stage in names) and key not in draft.changed:
            inputs = tuple(task.dependencies)
            name, job = names.pop(stage, ""), jobs.pop(stage, None)
            function = ProfiledTask(
                task, inputs, stage.callees.steps, name, profiler.store.path, job
            )
            references = map(TaskRef, inputs)
            draft.tasks[key] = Task(key, function, *references, _data_producer=task.data_producer)
    if profiler.client:
        profiler.store.listen(profiler.client)
