"""What a distributed scheduler must be told for fused tasks to pay off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from dask_hybrid.functions.hybrid import Hybrid, hybrid
from dask_hybrid.optimizer.mutable_graph import MutableGraph
from dask_hybrid.optimizer.stages import Stage

if TYPE_CHECKING:
    from distributed import Client

Key = Hashable
#: Seconds under which a task is shorter than a round trip to the scheduler.
BRIEF = 0.01
_MANY = 16  # tasks for each thread


def host() -> None:
    """Never called."""


@cache
def host_marker() -> Hybrid:
    """Held by a task to make `HybridScheduler` keep it on the CPU pool, while there is one.

    Left to Dask, the work that was split from a GPU task would follow its data back there.
    """
    return hybrid(host, arrays=None).on("cpu")


def skip_the_queue(
    draft: MutableGraph,
    groups: Mapping[Key, Sequence[Stage]],
    seconds: Mapping[Stage, float],
    client: Client,
) -> None:
    """Let the scheduler send many small fused chains to the workers at once.

    Fusing turns them into root tasks, which Dask hands out a few at a time so that their results
    do not pile up. A brief one then mostly waits for the round trip. Where all results are held
    until the end anyway, nothing is lost by a loose restriction to every worker, which lifts that.
    """
    users = draft.dependents()
    crowds: dict[Key | None, list[Key]] = defaultdict(list)
    for key, stages in groups.items():
        plain = not any(stage.callees.hybrids or stage.annotations for stage in stages)
        if plain and len(stages) > 1 and sum(seconds.get(stage, 0) for stage in stages) < BRIEF:
            if key in draft.requested:
                crowds[None].append(key)
            elif len(users[key]) == 1:
                crowds[users[key][0]].append(key)
    if all(len(keys) <= _MANY for keys in crowds.values()):
        return
    threads = client.nthreads()
    anywhere = {"workers": sorted(threads), "allow_other_workers": True}
    for keys in crowds.values():
        if threads and len(keys) > _MANY * sum(threads.values()):
            roots = (key for key in keys if not draft.tasks[key].dependencies)
            draft.annotations.update(
                (key, anywhere) for key in roots if key not in draft.annotations
            )
