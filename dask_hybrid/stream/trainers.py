"""What a trainer that runs the loop knows and needs. `Stream` asks whenever a pass begins.

A loader cannot learn enough from Lightning's calls. After a checkpoint from an epoch's end, which
is the default, Lightning does not load the loader's state. It names the epoch to a sampler's
``set_epoch``, but from a loader without a length it has by then fetched a batch, and it stays one
batch ahead. So the stream looks for the trainer among its callers.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINERS = {f"{package}.trainer.trainer" for package in _PACKAGES}
_FETCHERS = {f"{package}.loops.fetchers" for package in _PACKAGES}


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


def data_parallel_place(rank: int, world_size: int) -> tuple[int, int]:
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
