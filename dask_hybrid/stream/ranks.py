"""What the launcher and the trainer say: this process's rank, and how the loop is run.

`Stream` asks whenever a pass begins. A loader cannot learn enough from Lightning's calls. After a
checkpoint from an epoch's end, which is the default, Lightning does not load the loader's state. It
names the epoch to a sampler's ``set_epoch``, but from a loader without a length it has by then
fetched a batch, and it stays one batch ahead. So the stream looks for the trainer among its
callers.
"""

from __future__ import annotations

import inspect
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.system import CPU_COUNT

# Rank, ranks in all, and ranks on this node: torchrun, Open MPI, MPICH and srun. A Slurm batch
# script has SLURM_NTASKS too, though it is one process, so only a step's count will do.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINERS = {f"{package}.trainer.trainer" for package in _PACKAGES}
_FETCHERS = {f"{package}.loops.fetchers" for package in _PACKAGES}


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
        return _data_parallel_place(group.get_rank(), group.get_world_size())
    for rank, size, _ in _LAUNCHERS:
        if os.environ.get(rank) and os.environ.get(size) and _started_this_process(rank):
            return _data_parallel_place(_number(rank), _number(size))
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


class TrainerLoop(NamedTuple):
    epoch: int
    is_training: bool  # and not validating, testing or predicting
    fetches_ahead: bool
    most_batches: float  # after which it ends a training epoch


def calling_trainer() -> TrainerLoop | None:
    trainer, fetches_ahead = _lightning()
    if trainer is None:
        return None
    most = trainer.num_training_batches if trainer.training else math.inf
    # As for a sampler. After a checkpoint, `current_epoch` lags until the loop has begun.
    epoch = trainer.fit_loop.epoch_progress.current.processed
    return TrainerLoop(epoch, trainer.training, fetches_ahead, most)


def _lightning() -> tuple[Any, bool]:
    """The trainer among the callers, and whether it fetches a batch ahead."""
    fetches_ahead, frame = False, inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__")
        # A fetcher that asks for a batch while it makes its iterator stays ahead by that one.
        fetches_ahead |= module in _FETCHERS and frame.f_code.co_name == "__iter__"
        if module in _TRAINERS and (trainer := frame.f_locals.get("self")) is not None:
            return trainer, fetches_ahead
    return None, False


def _data_parallel_place(rank: int, world_size: int) -> tuple[int, int]:
    """Processes that hold parts of one model need the same batches, and so count as one rank."""
    if (trainer := _lightning()[0]) is not None:
        sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return sampler["rank"], sampler["num_replicas"]
    state = _accelerator_state()
    mesh = state.get("ds_device_mesh") or state.get("device_mesh")
    names = mesh.mesh_dim_names if mesh else ()
    together = math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)  # type: ignore[index]
    return rank // together, world_size // together


def _accelerator_state() -> dict[str, Any]:
    """Empty until the program has made an ``Accelerator``."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState._shared_state if module else {}


def gathers_batches() -> bool:
    """Accelerate's ``gather_for_metrics`` needs batches of one size from all ranks."""
    return bool(_accelerator_state())


@dataclass(eq=False)
class GatheredBatch:
    """What Accelerate reads of a loader: at its end, it keeps the first `remainder` samples."""

    end_of_dataloader: bool = False
    remainder: int = -1


@contextmanager
def shown_to_accelerate() -> Iterator[GatheredBatch]:
    batch = GatheredBatch()
    if not gathers_batches():
        yield batch
        return
    state = sys.modules["accelerate.state"].GradientState()
    state._add_dataloader(batch)
    try:
        yield batch
    finally:
        state._remove_dataloader(batch)
