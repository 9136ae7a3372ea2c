"""A leg as a task's function."""

from __future__ import annotations

import pickle
import threading
import uuid
from collections import OrderedDict
from typing import Any

import cloudpickle

from dask_hybrid.functions.hybrid import Hybrid
from dask_hybrid.stream.stages.blocks import Load
from dask_hybrid.stream.stages.stage import PipelineStage

_KEPT = 8
_opened: OrderedDict[str, PipelineStage] = OrderedDict()
_lock = threading.Lock()


class Shipped:
    """Pickled once an epoch and unpickled once a worker, rather than at every hop of every task."""

    def __init__(self, leg: PipelineStage, hybrids: tuple[Hybrid, ...] = ()) -> None:
        self.hybrids = hybrids  # for the scheduler to find
        self.token = uuid.uuid4().hex
        self.pickled: bytes | None = cloudpickle.dumps(leg)

    def open(self) -> PipelineStage:
        assert self.pickled
        with _lock:
            if self.token not in _opened:
                _opened[self.token] = pickle.loads(self.pickled)
                if len(_opened) > _KEPT:
                    _opened.popitem(last=False)
            return _opened[self.token]

    def __call__(self, load: Load, *inputs: Any) -> Load:
        if self.pickled is None:  # too large to send each time, so it is another task's result
            return inputs[-1](load, *inputs[:-1])
        return self.open()(load, *inputs)
