"""How to spread chunks over the workers when they are read round after round.

Once it has moved, a chunk is free to read where it is. So only the durations without copies count.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from dask_hybrid.scheduler.policy.split import earliest
from dask_hybrid.scheduler.policy.state import PolicyState
from dask_hybrid.scheduler.policy.tasks import TaskKind
from dask_hybrid.scheduler.policy.timing import CAUTION, learned
from dask_hybrid.scheduler.policy.workers import OVERHEAD, WorkerModel


class ChunkRate(NamedTuple):
    """How fast one worker gets through the chunks that it holds."""

    threads: int
    seconds: float  # for each chunk
    resident: float = math.inf  # chunks that fit on its device
    uploading: float = 0.0  # seconds for each further one
    most: float = math.inf  # chunks that fit in its memory

    def time_for(self, chunks: int) -> float:
        kept = min(chunks, self.resident)
        waves = math.ceil(kept / self.threads)
        return waves * self.seconds + (chunks - kept) * self.uploading / self.threads

    def chunks_by(self, time: float) -> int:
        chunks = self.threads * int(time / self.seconds)
        if chunks > self.resident:
            left = time - self.time_for(int(self.resident))
            chunks = int(self.resident) + int(left * self.threads / self.uploading)
        return int(min(chunks, self.most))


def pace_of(
    state: PolicyState, worker: WorkerModel, kinds: Mapping[TaskKind, float], nbytes: float
) -> ChunkRate | None:
    """None if `worker` cannot run all of `kinds`, which are weighted by how often each reads."""
    if not all(state.suits(k, worker.hardware) and state.allows(k, worker) for k in kinds):
        return None
    total = 0.0
    for kind, weight in kinds.items():
        duration = learned(state, kind, nbytes, worker.hardware)
        is_doubtful = worker.pool == "cpu" and not duration.is_measured
        total += weight * duration.seconds * (CAUTION / 2 if is_doubtful else 1)
    seconds = total / sum(kinds.values()) * worker.pace + OVERHEAD
    threads, most = worker.threads, max(worker.host_room // max(nbytes, 1), 1)
    if worker.pool != "gpu":
        return ChunkRate(threads, seconds, most=most)
    uploading = (seconds + nbytes / state.link_rate) * threads / (threads + worker.overlap)
    resident = worker.device_room // max(nbytes, 1)
    return ChunkRate(threads, seconds, resident, max(seconds, uploading), most)


def quotas(paces: Mapping[str, ChunkRate], chunks: int) -> dict[str, int]:
    """The most chunks that each worker should hold, for the shortest round."""
    if sum(pace.most for pace in paces.values()) < chunks:  # they will spill, whoever has them
        paces = {address: pace._replace(most=math.inf) for address, pace in paces.items()}
    least = min(pace.seconds for pace in paces.values())
    time = earliest(lambda t: sum(pace.chunks_by(t) for pace in paces.values()) >= chunks, least)
    return {address: pace.chunks_by(time) for address, pace in paces.items()}


def plan_moves(
    paces: Mapping[str, ChunkRate], held: Mapping[str, int], least_gain: float
) -> list[tuple[str, str]]:
    """From where to where single chunks should go, if that shortens a round by `least_gain` of it.

    `held` counts each worker's chunks. One without a pace should keep none.
    """
    allowed = quotas(paces, sum(held.values()))
    if all(address in paces for address in held):
        now = max(paces[address].time_for(chunks) for address, chunks in held.items())
        best = max(paces[address].time_for(chunks) for address, chunks in allowed.items())
        if best > (1 - least_gain) * now:
            return []
    room = {address: quota - held.get(address, 0) for address, quota in allowed.items()}
    surplus = {address: chunks - allowed.get(address, 0) for address, chunks in held.items()}
    moves = []
    # In turns, so that the first few moves use as many links as there are.
    while sources := [address for address, chunks in surplus.items() if chunks > 0]:
        for source in sources:
            target = max(room, key=room.__getitem__)
            surplus[source] -= 1
            room[target] -= 1
            moves.append((source, target))
    return moves
