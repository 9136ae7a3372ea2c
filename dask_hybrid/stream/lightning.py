"""Recognising that a Lightning trainer runs the loop. `Stream` asks whenever a pass begins.

A loader cannot learn enough from Lightning's calls. After a checkpoint from an epoch's end, which
is the default, Lightning does not load the loader's state. It names the epoch to a sampler's
``set_epoch``, but from a loader without a length it has by then fetched a batch, and it stays one
batch ahead. So the stream looks for the trainer among its callers.
"""

from __future__ import annotations

import inspect
import math
from typing import NamedTuple

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINERS = {f"{package}.trainer.trainer" for package in _PACKAGES}
_FETCHERS = {f"{package}.loops.fetchers" for package in _PACKAGES}


class TrainerLoop(NamedTuple):
    epoch: int
    is_training: bool  # and not validating, testing or predicting
    fetches_ahead: bool
    most_batches: float  # after which it ends a training epoch


def calling_trainer() -> TrainerLoop | None:
    fetches_ahead, frame = False, inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__")
        # A fetcher that asks for a batch while it makes its iterator stays ahead by that one.
        fetches_ahead |= module in _FETCHERS and frame.f_code.co_name == "__iter__"
        if module in _TRAINERS and (trainer := frame.f_locals.get("self")) is not None:
            most = trainer.num_training_batches if trainer.training else math.inf
            # As for a sampler. After a checkpoint, `current_epoch` lags until the loop has begun.
            epoch = trainer.fit_loop.epoch_progress.current.processed
            return TrainerLoop(epoch, trainer.training, fetches_ahead, most)
    return None
