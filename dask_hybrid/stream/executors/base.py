"""What the prefetcher needs of an executor, and the form in which stages travel to workers."""

from __future__ import annotations

import pickle
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol

import cloudpickle

from dask_hybrid.core.graph.protocols import HoldsHybrids, Key
from dask_hybrid.stream.sources.datasets import DatasetPickler
from dask_hybrid.stream.stages.blocks import Payload
from dask_hybrid.stream.stages.stage import PipelineStage

if TYPE_CHECKING:
    from dask.delayed import Delayed

    from dask_hybrid.core._compat import GraphNode
    from dask_hybrid.stream.sources.readahead import Reads

#: Starts a task on a payload, given the handles of its shared inputs.
Submit = Callable[[Payload, Sequence[Any]], Future[Payload]]
#: The annotations that say where a task runs.
Placement = dict[str, Any]

#: Bytes a second from a worker to the consumer, until some have been measured.
CLUSTER_BANDWIDTH, PROCESS_BANDWIDTH = 0.5e9, 1e9

_KEPT_STAGES = 16
_loaded: OrderedDict[str, tuple[str, PipelineStage]] = OrderedDict()  # in a worker
_loading = threading.Lock()
_in_dataset = threading.Lock()


class NotPicklableError(Exception):
    """A stage, a payload or a result cannot pass between processes."""


class Capacity(NamedTuple):
    busy: int  # tasks in flight that keep every worker busy
    most: int  # tasks in flight that are of any use


class StageExecutor(Protocol):
    """Cancelling a future, or dropping a handle, frees what is behind it."""

    bandwidth: float  # bytes a second from a worker to the consumer
    separates_hybrids: bool  # whether hybrid steps gain from tasks of their own

    def begin_pass(self, on_consumer: Callable[[Callable[[], None]], None]) -> None:
        """`on_consumer` has the consumer's thread make a call while it waits for a batch."""

    def capacity(self) -> Capacity: ...

    def prepare(self, stages: Sequence[PipelineStage], placement: Placement, name: str) -> Submit:
        """Take the stages as they are now. A later call with this `name` replaces them."""

    def compute_shared(
        self, tasks: dict[Key, GraphNode], inputs: dict[Key, Any], placement: Placement
    ) -> Any:
        """Start `tasks`, and return a handle to the last one's result."""

    def compute_whole(self, partitions: list[Delayed]) -> list[Any]:
        """Start all of a graph as it is, and return handles to `partitions`."""

    def copy_ahead(self, reads: Sequence[tuple[int, Reads]], job: int) -> Callable[[], None]:
        """Start copying what these pieces of `job` read. Returns a function that stops it."""

    def close(self) -> None: ...


def dump_stage(stage: PipelineStage, file: IO[bytes]) -> None:
    if stage.options.has_dataset:
        DatasetPickler(file).dump(stage)
    else:
        cloudpickle.dump(stage, file, protocol=5)


class StageToken(NamedTuple):
    """Names a pickled stage, so that a worker unpickles it once an epoch and not once a task."""

    name: str
    version: str

    @classmethod
    def new(cls, name: str) -> StageToken:
        return cls(name, uuid.uuid4().hex)

    def load(self, read: Callable[[], Any]) -> PipelineStage:
        with _loading:
            if self.name not in _loaded or _loaded[self.name][0] != self.version:
                _loaded.pop(self.name, None)  # first, since it may hold a large Dataset
                _loaded[self.name] = self.version, read()
                if len(_loaded) > _KEPT_STAGES:
                    _loaded.popitem(last=False)
            return _loaded[self.name][1]


@dataclass
class StageTask(HoldsHybrids):
    """A stage as the function of a cluster's task.

    If it is too large to send with each, `pickled` is None, and that is the last argument.
    """

    token: StageToken
    pickled: bytes | None
    hybrids: tuple[Any, ...]

    def __call__(self, payload: Payload, *inputs: Any) -> Payload:
        if self.pickled is None:
            *shared, pickled = inputs
        else:
            shared, pickled = list(inputs), self.pickled
        stage = self.token.load(partial(pickle.loads, pickled))
        # A Dataset may open a file at its first sample, which the threads would then share.
        with _in_dataset if stage.options.has_dataset else nullcontext():
            return stage(payload, *shared)
