"""What travels between the stream and its workers."""

from __future__ import annotations

import copy
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dask_hybrid.core._compat import DataNode, GraphNode
from dask_hybrid.core.graph.protocols import Key
from dask_hybrid.optimizer.pipeline.measurement import size_of
from dask_hybrid.stream.order.splits import BlockSpec, ids_for
from dask_hybrid.stream.stages.failures import Failure

if TYPE_CHECKING:
    from dask_hybrid.optimizer.pipeline.planner import Findings

#: What takes time: a step, by its position as written, or one of the names below.
Activity = int | str
READ, CACHE, COLLATE, TRANSFER, PLANNING = "read", "cache", "collate", "transfer", "planning"


class Piece(NamedTuple):
    """How to get one piece of the source."""

    partition: int
    tasks: dict[Key, GraphNode]  # each after its inputs; the last one makes the piece
    inputs: tuple[Key, ...] = ()  # the results that they share with other pieces
    #: Partition and position of each element, where the piece is not a whole partition.
    origins: np.ndarray | None = None

    @property
    def data(self) -> Any:
        """The piece itself, if it needs no computing; or else None."""
        last = next(reversed(self.tasks.values()), None)
        return last.value if isinstance(last, DataNode) else None

    def origin(self, position: int) -> tuple[int, int]:
        if self.origins is None:
            return self.partition, position
        return tuple(self.origins[position].tolist())

    def copied(self) -> Piece:
        """With a copy of its data: a step may change its argument, and the next epoch reads it."""
        if self.data is not None:
            key = next(reversed(self.tasks))
            with suppress(TypeError):  # such as open files
                return self._replace(tasks={key: DataNode(key, copy.deepcopy(self.data))})
        return self


@dataclass
class SampleBlock:
    """The samples of one split, on their way through the steps.

    A chunk or a table is a single value until the last stage ends. Then `values` become the samples
    in their order, stacked if possible, and `keys` their sort keys.
    """

    spec: BlockSpec
    piece: Piece
    ids: list[int] = field(default_factory=list)
    values: Any = field(default_factory=list)
    keys: np.ndarray = field(default_factory=lambda: ids_for(0))
    failures: list[Failure] = field(default_factory=list)
    nbytes: int = 0


@dataclass
class Costs:
    """Totals of time, of the bytes that entered and left each step, and of events."""

    seconds: dict[Activity, float] = field(default_factory=dict)
    bytes_in: dict[int, float] = field(default_factory=dict)
    bytes_out: dict[int, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def spend(self, on: Activity, seconds: float) -> None:
        self.seconds[on] = self.seconds.get(on, 0.0) + seconds

    def add(self, other: Costs) -> None:
        for name, ours in vars(self).items():
            for key, amount in list(getattr(other, name).items()):
                ours[key] = ours.get(key, 0) + amount


@dataclass
class Payload:
    """The argument and the result of one task.

    Attributes
    ----------
    inputs
        The keys of the task's further arguments.
    max_bytes
        Once its blocks have grown to this size, the task leaves out the others.
    survey
        Whether to profile the steps that could not be profiled ahead, into `findings`.
    job
        Under which the ``ssdcache::`` files of this pass were announced; 0 if there are none.
    """

    blocks: list[SampleBlock]
    inputs: tuple[Key, ...] = ()
    max_bytes: float = math.inf
    survey: bool = False
    job: int = 0
    findings: Findings | None = None
    costs: Costs = field(default_factory=Costs)

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def __sizeof__(self) -> int:  # for the worker's memory manager
        return self.nbytes

    def copied(self) -> Payload:
        """A copy to work on, since Dask may run a task again on the same arguments."""
        blocks = [replace(block, failures=list(block.failures)) for block in self.blocks]
        return replace(self, blocks=blocks, costs=copy.deepcopy(self.costs))


def bytes_of(value: Any) -> int:
    try:
        return int(size_of(value))
    except Exception:  # the user's own containers and properties
        return 0
