"""This process's place in a data-parallel job. `Stream` asks whenever a pass begins."""

from __future__ import annotations

import os
import re
import sys

from dask.system import CPU_COUNT

from dask_hybrid.stream.trainers import data_parallel_place

# Rank, ranks in all, and ranks on this node: torchrun, Open MPI, MPICH and srun. A Slurm batch
# script has SLURM_NTASKS too, though it is one process, so only a step's count will do.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, with the launcher's values for those that were left out."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        if (launched := _launched_as()) is None and (rank or world_size):
            raise ValueError(
                "Give both rank= and world_size=: neither torch.distributed nor a launcher's "
                "environment supplies the other."
            )
        default_rank, default_size = launched or (0, 1)
        rank, world_size = default_rank if rank is None else rank, world_size or default_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}, but must be from 0 and below world_size, {world_size}.")
    return rank, world_size


def _launched_as() -> tuple[int, int] | None:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return data_parallel_place(group.get_rank(), group.get_world_size())
    for rank, size, _ in _LAUNCHERS:
        if os.environ.get(rank) and os.environ.get(size) and _started_this_process(rank):
            return data_parallel_place(_number(rank), _number(size))
    return None


def _started_this_process(launcher: str) -> bool:
    """By Lightning's signs, since a shell in a pod or in a Slurm step has those variables too."""
    if launcher == "RANK":
        return "TORCHELASTIC_RUN_ID" in os.environ or "LOCAL_RANK" in os.environ
    if launcher == "OMPI_COMM_WORLD_RANK" or "MPI_LOCALNRANKS" in os.environ:  # by mpiexec itself
        return True
    return os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")


def own_cores(world_size: int) -> int:
    """This rank's part of the node's cores."""
    if not os.environ.get("LOCAL_WORLD_SIZE") and os.environ.get("SLURM_STEP_NUM_TASKS"):
        given = os.environ.get("SLURM_CPUS_PER_TASK", "")
        if given.isdigit():
            return max(1, min(int(given), CPU_COUNT))
    # Slurm writes "4(x2),3".
    counts = (re.match(r"\s*(\d+)", os.environ.get(name, "")) for _, _, name in _LAUNCHERS)
    here = next((int(count[1]) for count in counts if count), world_size)
    return max(1, CPU_COUNT // max(1, here))


def refuse_in_torch_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise RuntimeError(
            "dh.stream cannot run inside a DataLoader's worker processes: each would yield every "
            "sample. It has workers of its own, so loop over it directly, or use num_workers=0."
        )


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(
            f"The environment has {name}={os.environ[name]!r}, which is not a whole number. "
            "Correct it, or pass rank= and world_size=."
        ) from None
